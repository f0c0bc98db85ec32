//! Any order of arrivals, aborts, steps, copies, shapes and offers, on pools of any size.

use proptest::collection::vec;
use proptest::prelude::*;

use super::world::World;
use crate::cache::Tiers;
use crate::engine::mock::{LIMITS, NON_FINITE_SEED};
use crate::engine::{Limits, Request, Sampling};
use crate::format::PAGE_TOKENS;

/// Each number picks one of whatever there is at the time.
#[derive(Debug, Clone)]
enum Action {
    Add(Request, bool),
    Cancel(usize),
    BreakHandover(usize),
    Flush,
    Submit,
    Shape(bool),
    Collect,
    Copy(usize),
    Reshape(usize),
    Exchange(usize),
    /// So many steps, with all copies, shapes and offers held back.
    Race(usize),
    Turns(usize),
}

/// A length from 1 to `most`: often tiny, and often just short of a page boundary or of `most`.
fn length(most: usize) -> impl Strategy<Value = usize> + Clone {
    let near = |edge: usize| edge.saturating_sub(6)..edge + 2;
    prop_oneof![1..8usize, near(PAGE_TOKENS), near(2 * PAGE_TOKENS), near(most), 1..=most]
        .prop_map(move |length| length.clamp(1, most))
}

prop_compose! {
    fn any_limits(context: usize)(
        slots in 1..7usize,
        spare_pages in 0..6usize,
        prefill_tokens in prop_oneof![20..70usize, 250..600usize],
        prefill_draws in 1..5usize,
        (snapshots, host_pages, host_snapshots, swap_pages) in (0..4usize, 0..9usize, 0..4usize, 0..9usize),
    ) -> Limits {
        let pages = context.div_ceil(PAGE_TOKENS) + spare_pages;
        let tiers = Tiers { snapshots, host_pages, host_snapshots, swap_pages };
        Limits { context, slots, pages, prefill_tokens, prefill_draws, tiers, ..LIMITS }
    }
}

prop_compose! {
    /// Its pages are of two kinds, so prompts often share their beginnings.
    fn any_request(context: usize)(
        prompt_tokens in length(context - 1),
        kinds in vec(prop::bool::weighted(0.3), 5),
        max_new_tokens in prop::option::weighted(0.9, prop_oneof![4 => 0..24usize, 1 => 250..300usize]),
        stop_ids in vec(0..LIMITS.vocab as u32, 0..2),
        scored in prop::option::weighted(0.1, 0..12usize),
        seed in prop_oneof![9 => any::<u64>(), 1 => Just(NON_FINITE_SEED)],
    ) -> Request {
        Request {
            prompt: (0..prompt_tokens).map(|at| kinds[at / PAGE_TOKENS].into()).collect(),
            sampling: Sampling { seed, ..Sampling::GREEDY },
            max_new_tokens: max_new_tokens.map(|most| most.min(context - prompt_tokens)),
            stop_ids,
            score_from: scored.map(|count| prompt_tokens.saturating_sub(count).max(1)),
            ..Request::default()
        }
    }
}

fn any_history() -> impl Strategy<Value = (Vec<Limits>, Vec<(usize, Action)>)> {
    length(4 * PAGE_TOKENS).prop_flat_map(|longest_prompt| {
        let (context, pick) = (longest_prompt + 1, || 0..1000usize);
        let request = (any_request(context), prop::bool::weighted(0.3));
        let action = prop_oneof![
            8 => request.prop_map(|(request, is_shaped)| Action::Add(request, is_shaped)),
            2 => pick().prop_map(Action::Cancel),
            1 => pick().prop_map(Action::BreakHandover),
            1 => Just(Action::Flush),
            20 => Just(Action::Submit),
            10 => any::<bool>().prop_map(Action::Shape),
            20 => Just(Action::Collect),
            8 => pick().prop_map(Action::Copy),
            8 => pick().prop_map(Action::Reshape),
            20 => pick().prop_map(Action::Exchange),
            4 => (1..30usize).prop_map(Action::Race),
            4 => (1..30usize).prop_map(Action::Turns),
        ];
        (vec(any_limits(context), 1..=2), vec((0..2usize, action), 0..300))
    })
}

fn act(world: &mut World, side: usize, action: Action) {
    let recent = |pick: usize| world.outcomes.len().checked_sub(1 + pick % 8).map(|id| id as u64);
    let handovers: Vec<_> = world.handovers.keys().copied().collect();
    let handover = |pick: usize| handovers.get(pick % handovers.len().clamp(1, 6)).copied();
    match action {
        Action::Add(request, is_shaped) => _ = world.add(request, is_shaped),
        Action::Cancel(pick) => recent(pick).into_iter().for_each(|id| world.cancel(side, id)),
        Action::BreakHandover(pick) => {
            handover(pick).into_iter().for_each(|id| world.break_handover(id))
        }
        Action::Flush => world.sides[side].scheduler.flush(),
        Action::Submit => _ = world.submit(side),
        Action::Shape(impatient) => _ = world.shape(side, impatient),
        Action::Collect => _ = world.collect(side),
        Action::Copy(pick) => _ = world.copy(side, pick),
        Action::Reshape(pick) => _ = world.reshape(pick),
        Action::Exchange(pick) => handover(pick).into_iter().for_each(|id| _ = world.exchange(id)),
        Action::Race(steps) => {
            (0..steps).for_each(|_| {
                _ = world.submit(side) | world.shape(side, true) | world.collect(side)
            });
        }
        Action::Turns(turns) => {
            for _ in 0..turns {
                world.turn();
                handovers.iter().for_each(|&id| _ = world.exchange(id));
            }
        }
    }
}

proptest! {
    #[test]
    fn any_history_gives_each_request_the_tokens_it_gets_alone((limits, actions) in any_history()) {
        let mut world = World::new(&limits, []);
        for (side, action) in actions {
            act(&mut world, side % limits.len(), action);
        }
        world.finish();
    }
}
