//! Speculative steps to time, and the acceptance that stands in for a real model's.

use bytemuck::Zeroable;
use half::bf16;
use std::time::Duration;

use super::profile::Profile;
use super::ranks::{Rank, time_together};
use super::steps::{RankStep, StepBench, Timed};
use crate::Recording;
use crate::device::{Device, Matrix, Program};
use crate::distributed::{Hooks, in_parallel};
use crate::engine::Options;
use crate::error::{Error, Result};
use crate::format::{DraftRun, Family, MAX_DRAFTS, PAGE_TOKENS, SampleRequest};
use crate::kernels::speculative::AcceptanceRates;
use crate::speculative::{StandIns, drafter_of, record_drafting};

/// Makes an engine accept drafts at random, since random weights accept none. Its tokens are wrong.
#[derive(Debug, Clone, Copy)]
pub struct DrawnAcceptance(AcceptanceRates);

impl DrawnAcceptance {
    /// The probability of each draft once those before it are accepted. The last holds for the rest.
    pub fn new(rates: &[f32]) -> Result<Self> {
        let is_valid =
            rates.len() <= MAX_DRAFTS && rates.iter().all(|rate| (0.0..=1.0).contains(rate));
        let last = rates.last().filter(|_| is_valid).ok_or_else(|| {
            Error::Options(format!(
                "--acceptance is {rates:?}, but must be 1 to {MAX_DRAFTS} rates from 0 to 1"
            ))
        })?;
        Ok(Self(std::array::from_fn(|index| *rates.get(index).unwrap_or(last))))
    }

    /// What a run with so many drafts yields on average.
    pub fn tokens(&self, depth: usize) -> f64 {
        self.0[..depth].iter().rev().fold(1.0, |later, &rate| 1.0 + f64::from(rate) * later)
    }
}

impl Hooks for DrawnAcceptance {
    fn stand_ins(&self, _: &Device) -> Result<StandIns> {
        Ok(StandIns { drafter: None, drawn_acceptance: Some(self.0) })
    }
}

/// A decode step with drafts, ready to run: drafting, their verification, and acceptance.
pub struct Speculative {
    drafting: Vec<RankDrafting>,
    depth: usize,
    verifying: Timed,
}

struct RankDrafting {
    program: Program,
    runs: Matrix<DraftRun>,
}

impl StepBench {
    /// A step in which each of the first `batch` slots has `depth` drafts from the model's drafter.
    pub fn speculative_step(
        &mut self,
        batch: usize,
        depth: usize,
        options: &Options,
    ) -> Result<Speculative> {
        let mut verifying = self.step(Family::Decode, batch * (1 + depth), options)?;
        let executor = &options.executor;
        let drafting =
            in_parallel(self.ranks.iter_mut().zip(&mut verifying.ranks), |(rank, step)| {
                let (Rank { watch, model, cache, communicator }, RankStep { rows, samples, .. }) =
                    (rank, step);
                let (device, drafter) = (watch.device(), drafter_of(model));
                let runs = Matrix::zeros(device, "drafted runs", batch, 1)?;
                let group = communicator
                    .as_ref()
                    .map(|communicator| options.parallelism.group(communicator));
                let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
                record_drafting(&mut rec, &*drafter, depth, &runs, cache, group, rows, samples)?;
                let program =
                    device.bind_alone(rec.finish(&executor.ordering())?, executor.cuda_graph)?;
                Ok(RankDrafting { program, runs })
            })?;
        Ok(Speculative { drafting, depth, verifying })
    }

    /// Runs the next such step. Its time does not depend on what is accepted.
    pub fn speculate(&mut self, step: &mut Speculative) -> Result<Duration> {
        let Speculative { drafting, depth, verifying } = step;
        let (length, phase) = (1 + *depth, verifying.runs);
        let run = |slot: usize| {
            let start = self.prompt + (phase + 3 * slot) % (PAGE_TOKENS - *depth);
            let [first, last] =
                [start, start + *depth].map(|position| self.row(slot, position, 0, 0));
            DraftRun {
                slot: first.slot,
                token: first.token,
                start: first.position,
                slack: 0,
                end: last.position + 1,
                pages: [first.page, last.page],
                drafts: *depth as i32,
                first_row: (slot * length) as i32,
                first_sample: (slot * length) as i32,
            }
        };
        let all = Vec::from_iter((0..drafting[0].runs.rows()).map(run));
        let sample = |row: usize| SampleRequest {
            row: row as i32,
            slot: (row / length) as i32,
            draft_index: (row % length) as u32,
            ..SampleRequest::zeroed()
        };
        let samples = Vec::from_iter((0..all.len() * length).map(sample));
        for (index, rank) in self.ranks.iter().enumerate() {
            drafting[index].runs.overwrite(rank.device(), &all)?;
            verifying.ranks[index].samples.overwrite(rank.device(), &samples)?;
        }
        let time = time_together(&self.ranks, 16, |rank| {
            drafting[rank].program.run().and_then(|()| verifying.ranks[rank].program.run())
        })?;
        self.finish(verifying, length).map(|()| time)
    }

    /// The last rank's profiles of such a step, on a GPU: of its drafting, and of its verification.
    pub fn profile_speculation(
        &mut self,
        batch: usize,
        depth: usize,
        options: &Options,
    ) -> Result<[Profile; 2]> {
        let record = |bench: &mut Self, options: &_| bench.speculative_step(batch, depth, options);
        let (step, trace) = self.trace(options, record, Self::speculate)?;
        let plan = step.drafting[step.drafting.len() - 1].program.plan();
        let drafting = (0..plan.node_count()).filter(|&node| plan.is_kernel(node)).count();
        Ok([&trace[..=drafting], &trace[drafting..]].map(|part| Profile::new(part, Vec::new())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_rate_holds_for_later_drafts_and_a_rate_is_a_probability() {
        let drawn = DrawnAcceptance::new(&[1.0, 0.5]).unwrap();
        assert_eq!([0, 1, 2, 3].map(|depth| drawn.tokens(depth)), [1.0, 2.0, 2.5, 2.75]);
        for rates in [&[][..], &[80.0], &[f32::NAN], &[0.5; 8]] {
            assert!(DrawnAcceptance::new(rates).unwrap_err().to_string().contains("--acceptance"));
        }
    }
}
