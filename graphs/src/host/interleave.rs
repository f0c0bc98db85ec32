//! Picks one of the orders that a plan's streams and waits allow.
//!
//! Streams have random priorities, and the highest that can run does. The seed also sets how often
//! the priorities are drawn again: at every launch, which can give any order, or so rarely that one
//! stream runs far ahead of another, which is when a missing wait shows.

use std::collections::VecDeque;

use crate::{Instruction, Plan};

/// The nodes of a plan in an order that a seed picks.
pub(super) struct Interleaving {
    queues: Vec<VecDeque<Instruction>>,
    happened: Vec<bool>,
    /// The streams, from highest priority to lowest.
    ranking: Vec<usize>,
    /// The mean number of launches between two draws of the priorities.
    patience: usize,
    random: SplitMix64,
}

impl Interleaving {
    pub fn new(plan: &Plan, seed: u64) -> Self {
        let mut queues = vec![VecDeque::new(); plan.stream_count()];
        for &instruction in plan.instructions() {
            queues[instruction.stream()].push_back(instruction);
        }
        let mut random = SplitMix64(seed);
        let patience = [1, 4, 32, 1024][random.below(4)];
        let mut ranking: Vec<usize> = (0..queues.len()).collect();
        random.shuffle(&mut ranking);
        Self { queues, happened: vec![false; plan.event_count()], ranking, patience, random }
    }

    fn can_run(&self, stream: usize) -> bool {
        match self.queues[stream].front() {
            Some(Instruction::Wait { event, .. }) => self.happened[*event],
            front => front.is_some(),
        }
    }
}

impl Iterator for Interleaving {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.random.below(self.patience) == 0 {
            self.random.shuffle(&mut self.ranking);
        }
        loop {
            let stream = self.ranking.iter().copied().find(|&stream| self.can_run(stream))?;
            match self.queues[stream].pop_front()? {
                Instruction::Launch { node, .. } => return Some(node),
                Instruction::Record { event, .. } => self.happened[event] = true,
                Instruction::Wait { .. } => {}
            }
        }
    }
}

struct SplitMix64(u64);

impl SplitMix64 {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    fn shuffle(&mut self, items: &mut [usize]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}
