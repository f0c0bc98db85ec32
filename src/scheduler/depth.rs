//! Picks each decode step's number of drafts: that which should give the most tokens a second.
//!
//! Both the costs and the acceptance rates are measured, and what is not known is taken at its best.
//! Old measurements fade, so a depth that has stopped paying is still tried now and then.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Limits;
use crate::format::MAX_DRAFTS;

/// The steps for which an observed acceptance counts. While no draft is accepted, that grows to the
/// time since the last one was, so that drafts are tried ever more seldom.
const SHORTEST_MEMORY: u64 = 32;
const LONGEST_MEMORY: u64 = 256;
/// The rate that is assumed of the first draft, and the number of steps that this counts as.
const HOPED_RATE: f64 = 0.9;
const HOPE_WEIGHT: f64 = 0.3;
/// A later draft is assumed to do as well as the one before it, and that counts as so many steps.
const LIKENESS_WEIGHT: f64 = 2.0;
/// Until it has been measured, a further draft is taken to add this share to a step's time, or half of
/// what the draft before it added.
const LEAST_GROWTH: f64 = 0.05;
/// A cost is the median of the latest times, since the host sometimes holds a step up.
const FEWEST_TIMES: usize = 3;
const MOST_TIMES: usize = 7;
/// Costs follow the contexts' lengths, so one that so many steps have not renewed is forgotten.
const COST_LIFETIME: u64 = 1024;

pub(super) struct DepthController {
    limits: Limits,
    steps: u64,
    /// The step that last accepted a draft.
    last_success: u64,
    /// What a run of the latest step counts as. Steps count alike, or a large one would linger.
    run_weight: f64,
    costs: BTreeMap<StepKind, Times>,
    /// For each draft of a run.
    tallies: [Tally; MAX_DRAFTS],
}

/// Steps that replay the same graphs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct StepKind {
    requests: usize,
    rows: usize,
    depth: usize,
}

#[derive(Default)]
struct Times {
    latest: VecDeque<Duration>,
    renewed: u64,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// The runs in which all drafts before this one were accepted.
    reached: f64,
    accepted: f64,
}

impl DepthController {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            steps: 0,
            last_success: 0,
            run_weight: 1.0,
            costs: BTreeMap::new(),
            tallies: Default::default(),
        }
    }

    /// The drafts for each of so many requests.
    pub fn choose(&self, requests: usize) -> usize {
        let most = self.limits.most_drafts(requests);
        if self.limits.drafts.is_fixed || most == 0 {
            return most;
        }
        let cost_at = |depth| self.cost(self.kind(requests, requests * (1 + depth), depth));
        let Some(mut cost) = cost_at(0) else { return 0 };
        let (mut best, mut best_speed, mut added) = (0, cost.recip(), 0.0);
        let (mut rate, mut reached, mut tokens) = (HOPED_RATE, 1.0, 1.0);
        for (depth, tally) in (1..=most).zip(self.tallies) {
            let weight = if depth == 1 { HOPE_WEIGHT } else { LIKENESS_WEIGHT };
            rate = (tally.accepted + weight * rate) / (tally.reached + weight);
            reached *= rate;
            tokens += reached;
            let hoped = (cost * LEAST_GROWTH).max(added / 2.0);
            let measured = cost_at(depth);
            added = measured.map_or(hoped, |measured| measured - cost);
            cost += added;
            if tokens / cost > best_speed {
                (best, best_speed) = (depth, tokens / cost);
            }
            // Depths are tried from the cheapest up, which may rule out the dearer ones.
            if measured.is_none() {
                break;
            }
        }
        best
    }

    /// Takes the time of a decode step, and the number of drafts in each of its runs.
    pub fn observe_step(&mut self, drafts: impl Iterator<Item = usize>, took: Duration) {
        let drafts = Vec::from_iter(drafts);
        let (rows, depth) = (drafts.len() + drafts.iter().sum::<usize>(), drafts.iter().max());
        let kind = self.kind(drafts.len(), rows, depth.copied().unwrap_or(0));
        (self.steps, self.run_weight) = (self.steps + 1, (drafts.len() as f64).recip());
        self.costs.retain(|_, times| self.steps - times.renewed < COST_LIFETIME);
        let times = self.costs.entry(kind).or_default();
        times.latest.push_front(took);
        times.latest.truncate(MOST_TIMES);
        times.renewed = self.steps;
        let memory = (self.steps - self.last_success).clamp(SHORTEST_MEMORY, LONGEST_MEMORY);
        let kept = 1.0 - 1.0 / memory as f64;
        for Tally { reached, accepted } in &mut self.tallies {
            (*reached, *accepted) = (*reached * kept, *accepted * kept);
        }
    }

    /// Takes the outcome of one run of that step.
    pub fn observe_acceptance(&mut self, drafts: usize, accepted: usize) {
        if accepted > 0 {
            self.last_success = self.steps;
        }
        for (index, tally) in self.tallies.iter_mut().enumerate().take(drafts.min(accepted + 1)) {
            tally.reached += self.run_weight;
            tally.accepted += self.run_weight * f64::from(index < accepted);
        }
    }

    fn kind(&self, requests: usize, rows: usize, depth: usize) -> StepKind {
        let bucket =
            |count| self.limits.decode_buckets().find(|&size| size >= count).unwrap_or(count);
        StepKind { requests: bucket(requests), rows: bucket(rows), depth }
    }

    /// In seconds.
    fn cost(&self, kind: StepKind) -> Option<f64> {
        let mut times = Vec::from_iter(self.costs.get(&kind)?.latest.iter().copied());
        times.sort_unstable();
        (times.len() >= FEWEST_TIMES).then(|| times[times.len() / 2].as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::memory::random_bits;
    use crate::scheduler::DraftLimits;
    use crate::scheduler::mock::LIMITS;

    const DEPTH: usize = 5;

    /// Steps whose time grows by `growth` of a plain one with each draft.
    struct Simulation {
        controller: DepthController,
        requests: usize,
        growth: f64,
        draws: u64,
    }

    impl Simulation {
        fn new(requests: usize, growth: f64) -> Self {
            let drafts = DraftLimits { depth: DEPTH, is_fixed: false, rows: 64 * (1 + DEPTH) };
            let controller = DepthController::new(Limits { slots: 64, drafts, ..LIMITS });
            Self { controller, requests, growth, draws: 0 }
        }

        /// The speed over plain steps', as a share of what the best fixed depth gives.
        fn run(&mut self, steps: usize, rate: f64) -> f64 {
            let (mut tokens, mut time) = (0, 0.0);
            for step in 0..steps {
                let depth = self.controller.choose(self.requests);
                let took = 1.0 + self.growth * depth as f64;
                // The host stalls now and then.
                let seen = Duration::from_secs_f64(if step % 37 == 5 { 20.0 } else { took });
                self.controller.observe_step(std::iter::repeat_n(depth, self.requests), seen);
                for _ in 0..self.requests {
                    let is_accepted = |_: &usize| {
                        self.draws += 1;
                        (random_bits(7, self.draws) as f64) < rate * u64::MAX as f64
                    };
                    let accepted = (0..depth).take_while(is_accepted).count();
                    self.controller.observe_acceptance(depth, accepted);
                    tokens += 1 + accepted;
                }
                time += took * self.requests as f64;
            }
            let speed_at = |depth: i32| {
                let tokens: f64 = (0..=depth).map(|drafts| rate.powi(drafts)).sum();
                tokens / (1.0 + self.growth * f64::from(depth))
            };
            tokens as f64 / time / (0..=DEPTH as i32).map(speed_at).fold(0.0, f64::max)
        }
    }

    #[test]
    fn drafts_that_are_never_accepted_or_cost_too_much_lose_under_one_percent() {
        for (growth, rate) in [(0.02, 0.0), (0.2, 0.0), (0.5, 0.0), (1.0, 0.7)] {
            for requests in [1, 64] {
                let share = Simulation::new(requests, growth).run(5000, rate);
                assert!(share > 0.99, "{share} for {requests} at {growth} and {rate}");
            }
        }
    }

    #[test]
    fn the_depth_follows_a_changing_rate_nearly_as_well_as_the_best_fixed_one() {
        for requests in [1, 64] {
            let mut simulation = Simulation::new(requests, 0.2);
            for rate in [0.8, 0.0, 0.95, 0.4] {
                let share = simulation.run(3000, rate);
                assert!(share > 0.93, "{share} for {requests} at {rate}");
            }
        }
    }

    #[test]
    fn a_fixed_depth_is_cut_only_to_fit_the_rows() {
        let drafts = DraftLimits { depth: 3, is_fixed: true, rows: 8 };
        let controller = DepthController::new(Limits { slots: 9, drafts, ..LIMITS });
        assert_eq!(
            [1, 2, 3, 4, 5, 9].map(|requests| controller.choose(requests)),
            [3, 3, 1, 1, 0, 0]
        );
    }
}
