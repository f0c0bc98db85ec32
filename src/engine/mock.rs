//! A stand-in for the runner, which panics at any step that breaks the contract of [`Execute`].
//!
//! It keeps each request's history only in its pages, and each draw is a hash of that history,
//! so a page that is shared or lost changes the tokens.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Execute, Finish, Input, Limits, Request, Run, STEPS_IN_FLIGHT, Sampling, Step, Token};
use crate::error::Result;
use crate::format::{Family, PAGE_TOKENS};

pub const LIMITS: Limits =
    Limits { vocab: 50, context: 1024, slots: 4, pages: 8, prefill_tokens: 64, prefill_draws: 2 };

/// Under this seed, the logits are not finite after every eighth position.
pub const NON_FINITE_SEED: u64 = 13;

pub fn request(prompt_tokens: usize, max_new_tokens: usize) -> Request {
    Request {
        prompt: (0..LIMITS.vocab as u32).cycle().take(prompt_tokens).collect(),
        sampling: Sampling::GREEDY,
        max_new_tokens: Some(max_new_tokens),
        ..Request::default()
    }
}

/// What a request is due, worked out with no scheduler, slot or page. `None` is a failure.
pub fn reply_alone(request: &Request, limits: Limits) -> (Vec<Token>, Option<Finish>) {
    let mut history: Vec<_> = request.prompt.iter().map(|&id| (id, Family::Prefill)).collect();
    let mut reply = Vec::new();
    while Some(reply.len()) != request.max_new_tokens && history.len() < limits.context {
        let Some(token) = draw(&history, request.sampling, limits) else { return (reply, None) };
        let id = token.id;
        history.push((id, Family::Decode));
        reply.push(token);
        if request.stop_ids.contains(&id) {
            return (reply, Some(Finish::Stop));
        }
    }
    (reply, Some(Finish::Length))
}

/// A token, and the kernels that it went through.
type Entry = (u32, Family);

fn draw(history: &[Entry], sampling: Sampling, limits: Limits) -> Option<Token> {
    if sampling.seed == NON_FINITE_SEED && history.len().is_multiple_of(8) {
        return None;
    }
    let mut hasher = DefaultHasher::new();
    (history, sampling.seed).hash(&mut hasher);
    let hash = hasher.finish();
    // The log probability shows a wrong history where a small vocabulary would hide it.
    let logprob = -((hash >> 40) as f32);
    Some(Token { id: (hash % limits.vocab as u64) as u32, logprob, top: Vec::new() })
}

pub struct Mock {
    limits: Limits,
    slots: Vec<SlotState>,
    pages: Vec<[Entry; PAGE_TOKENS]>,
    in_flight: VecDeque<Submitted>,
}

#[derive(Clone, Default)]
struct SlotState {
    table: Vec<u32>,
    length: usize,
    last_drawn: Option<u32>,
}

struct Submitted {
    /// The slot of each run, with all the pages that the run reads or writes.
    touched: Vec<(u32, Vec<u32>)>,
    draws: Vec<Option<Token>>,
}

impl Mock {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            slots: vec![SlotState::default(); limits.slots],
            pages: vec![[(u32::MAX, Family::Prefill); PAGE_TOKENS]; limits.pages],
            in_flight: VecDeque::new(),
        }
    }

    /// Writes a run's tokens into its pages and returns how many there were.
    fn append(&mut self, run: &Run, family: Family) -> usize {
        let touched = || self.in_flight.iter().flat_map(|step| &step.touched);
        let slot = &mut self.slots[run.slot as usize];
        if run.start == 0 {
            assert!(touched().all(|(slot, _)| *slot != run.slot), "a slot is reused in flight");
            *slot = SlotState::default();
        }
        assert_eq!(run.start, slot.length, "a run does not continue its slot");
        let tokens = match &run.input {
            Input::Tokens(tokens) => tokens.clone(),
            Input::LastDrawn => vec![slot.last_drawn.take().expect("the slot has a fresh draw")],
        };
        slot.length += tokens.len();
        assert!(!tokens.is_empty() && slot.length < self.limits.context);

        for (index, &page) in (run.start / PAGE_TOKENS..).zip(&run.pages) {
            if index == slot.table.len() {
                assert!(touched().all(|(_, pages)| !pages.contains(&page)), "a page is in flight");
                slot.table.push(page);
            }
            assert_eq!(slot.table[index], page, "a page has moved");
        }
        assert_eq!(slot.table.len(), slot.length.div_ceil(PAGE_TOKENS));
        assert_eq!(run.pages, slot.table[run.start / PAGE_TOKENS..]);
        for (position, &id) in (run.start..).zip(&tokens) {
            let page = slot.table[position / PAGE_TOKENS] as usize;
            self.pages[page][position % PAGE_TOKENS] = (id, family);
        }
        tokens.len()
    }

    fn draw(&mut self, slot: u32, sampling: Sampling) -> Option<Token> {
        let slot = &mut self.slots[slot as usize];
        let entries = slot.table.iter().flat_map(|&page| self.pages[page as usize]);
        let token = draw(&entries.take(slot.length).collect::<Vec<_>>(), sampling, self.limits);
        slot.last_drawn = Some(token.as_ref().map_or(0, |token| token.id));
        token
    }
}

impl Execute for Mock {
    fn submit(&mut self, step: &Step) -> Result<()> {
        assert!(self.in_flight.len() < STEPS_IN_FLIGHT && !step.runs.is_empty());
        let slots: HashSet<_> = step.runs.iter().map(|run| run.slot).collect();
        assert_eq!(slots.len(), step.runs.len(), "a slot has two runs");

        let tokens: usize = step.runs.iter().map(|run| self.append(run, step.family)).sum();
        let draws: Vec<_> =
            step.runs.iter().filter_map(|run| Some(self.draw(run.slot, run.draw?))).collect();
        match step.family {
            Family::Prefill => {
                assert!(tokens <= self.limits.prefill_tokens);
                assert!(draws.len() <= self.limits.prefill_draws);
            }
            Family::Decode => assert_eq!((tokens, draws.len()), (slots.len(), slots.len())),
        }
        let table = |slot: u32| (slot, self.slots[slot as usize].table.clone());
        let touched = slots.into_iter().map(table).collect();
        self.in_flight.push_back(Submitted { touched, draws });
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Option<Token>>> {
        Ok(self.in_flight.pop_front().expect("a step is in flight").draws)
    }
}
