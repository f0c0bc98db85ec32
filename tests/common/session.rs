//! A runner driven by hand, so that a test decides what shares a step.

use lockstream::internals::*;

pub struct Session {
    pub runner: Runner,
    pub limits: Limits,
}

/// Room for `slots` requests of `context` positions, with logits for every row of a step.
pub fn limits(config: &Config, slots: usize, context: usize, prefill_tokens: usize) -> Limits {
    let pages = slots * context.div_ceil(PAGE_TOKENS);
    let vocab = config.vocab_size;
    Limits {
        vocab,
        context,
        slots,
        pages,
        prefill_tokens,
        prefill_draws: prefill_tokens,
        tiers: Tiers::default(),
    }
}

impl Session {
    pub fn new(
        device: &Device,
        checkpoint: &Checkpoint,
        options: &Options,
        limits: Limits,
    ) -> Self {
        let blueprint = Blueprint::new(device, checkpoint, options, limits, &|_| ()).unwrap();
        Self { runner: Runner::new(device, blueprint, options, limits).unwrap(), limits }
    }

    /// Fills every page and slot with NaN, so that reading what was never written shows.
    pub fn poison(&mut self, device: &Device) {
        for pool in [&mut self.runner.cache.pages, &mut self.runner.cache.slots] {
            let nan = vec![0xff; pool.buffer().bytes()];
            device.write(pool.buffer_mut(), &nan).unwrap();
        }
    }

    /// A slot's pages descend, and alternate with those of the other slots.
    pub fn page(&self, slot: usize, index: usize) -> usize {
        self.limits.pages - 1 - (index * self.limits.slots + slot)
    }

    pub fn run(&self, slot: usize, start: usize, input: Input, draw: Option<Sampling>) -> Run {
        let length = if let Input::Tokens(tokens) = &input { tokens.len() } else { 1 };
        let pages = start / PAGE_TOKENS..(start + length).div_ceil(PAGE_TOKENS);
        let pages = pages.map(|index| self.page(slot, index) as u32).collect();
        Run {
            slot: slot as u32,
            start,
            input,
            pages,
            earlier_pages: Vec::new(),
            draw,
            scored: false,
            snapshot: None,
        }
    }

    pub fn step(&mut self, family: Family, runs: Vec<Run>) -> Vec<Token> {
        self.runner.submit(&Step { family, runs, awaits_shapes: false }).unwrap();
        self.runner
            .collect()
            .unwrap()
            .into_iter()
            .map(|token| token.expect("finite logits"))
            .collect()
    }

    /// Feeds slot 0 the tokens from `start` on, `chunk` at a time, and gives the logits after those
    /// at `positions`.
    pub fn logits(
        &mut self,
        family: Family,
        (start, tokens): (usize, &[u32]),
        chunk: usize,
        positions: &[usize],
    ) -> Vec<Vec<f32>> {
        let mut logits = Vec::new();
        for (first, tokens) in (start..).step_by(chunk).zip(tokens.chunks(chunk)) {
            let runs = vec![self.run(0, first, Input::Tokens(tokens.to_vec()), None)];
            let inside = positions
                .iter()
                .filter(|position| (first..first + tokens.len()).contains(position));
            let rows: Vec<_> = inside.map(|position| position - first).collect();
            logits.extend(
                self.runner.logits(&Step { family, runs, awaits_shapes: false }, &rows).unwrap(),
            );
        }
        logits
    }
}
