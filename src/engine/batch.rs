//! A step as the kernels read it.

use bytemuck::Zeroable;

use super::{Input, Limits, Run, Step};
use crate::error::{Error, Result};
use crate::format::params::LAST_DRAWN;
use crate::format::{Draw, Family, MAX_TOP_LOGPROBS, PAGE_TOKENS, Row};

/// A step's rows and draws. Kernels trust their indices, so all are checked here.
pub(super) struct Batch {
    pub family: Family,
    pub rows: Vec<Row>,
    pub draws: Vec<Draw>,
}

impl Batch {
    pub fn new(step: &Step, limits: &Limits) -> Result<Self> {
        let mut batch = Self { family: step.family, rows: Vec::new(), draws: Vec::new() };
        let mut taken = vec![false; limits.slots];
        for run in &step.runs {
            match taken.get_mut(run.slot as usize) {
                Some(taken @ false) => *taken = true,
                _ => {
                    return Err(refusal(
                        run,
                        format!("is repeated, or not below {}", limits.slots),
                    ));
                }
            }
            batch.push(run, limits)?;
        }
        Ok(batch)
    }

    fn push(&mut self, run: &Run, limits: &Limits) -> Result<()> {
        let tokens: Vec<i32> = match &run.input {
            Input::LastDrawn => vec![LAST_DRAWN],
            Input::Tokens(ids) => {
                if let Some(id) = ids.iter().find(|&&id| id as usize >= limits.vocab) {
                    return Err(refusal(run, format!("has the token {id} of {}", limits.vocab)));
                }
                ids.iter().map(|&id| id as i32).collect()
            }
        };
        let (end, first_page) = (run.start + tokens.len(), run.start / PAGE_TOKENS);
        if tokens.is_empty() || end > limits.context {
            return Err(refusal(
                run,
                format!("runs over {}..{end} of {}", run.start, limits.context),
            ));
        }
        let needed = end.div_ceil(PAGE_TOKENS) - first_page;
        if run.pages.len() < needed || run.pages.iter().any(|&page| page as usize >= limits.pages) {
            let problem =
                format!("needs {needed} pages below {}, not {:?}", limits.pages, run.pages);
            return Err(refusal(run, problem));
        }

        let slot = run.slot as i32;
        self.rows.extend((run.start..).zip(tokens).map(|(position, token)| Row {
            token,
            position: position as i32,
            slot,
            page: run.pages[position / PAGE_TOKENS - first_page] as i32,
            before: (position - run.start) as i32,
            after: (end - 1 - position) as i32,
        }));
        self.draws.extend(run.draw.map(|sampling| Draw {
            seed: sampling.seed,
            row: self.rows.len() as i32 - 1,
            slot,
            position: end as i32,
            choice: sampling.choice,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            top_logprobs: sampling.top_logprobs.min(MAX_TOP_LOGPROBS.min(limits.vocab) as u32),
            unused: 0,
        }));
        Ok(())
    }
}

/// A draw that gives a row's logits and samples nothing.
pub(super) fn idle_draw(row: usize) -> Draw {
    Draw { row: row as i32, slot: -1, ..Draw::zeroed() }
}

fn refusal(run: &Run, problem: String) -> Error {
    Error::Engine(format!("a step's run in slot {} {problem}", run.slot))
}
