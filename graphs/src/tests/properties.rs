//! The planner against the checker and the host runs, on random programs.

use proptest::collection::vec;
use proptest::prelude::*;

use super::random::{Program, assert_order_is_invisible};
use super::{unchecked, wait_positions};
use crate::{Error, Instruction};

fn input() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..512)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1024))]

    #[test]
    fn any_seed_on_any_number_of_streams_gives_the_bytes_of_list_order(
        input in input(), streams in 1..7usize, seeds in vec(any::<u64>(), 6),
    ) {
        assert_order_is_invisible(&input, streams, &seeds);
    }

    #[test]
    fn sharing_scratch_memory_changes_no_byte(input in input(), streams in 1..5usize, seed: u64) {
        let Program { mut plan, mut buffers } = Program::decode(&input, 1);
        let room = 1024;
        plan.placement.bytes = room * plan.placement.offsets.len();
        for (index, offset) in plan.placement.offsets.iter_mut().enumerate() {
            *offset = room * index;
        }
        let apart = buffers.after(&unchecked(plan), 0);
        prop_assert_eq!(Program::decode(&input, streams).results(&[seed]), [apart]);
    }

    #[test]
    fn deleting_any_wait_makes_the_checker_refuse(input in input(), streams in 2..7usize) {
        let mut plan = Program::decode(&input, streams).plan;
        for position in wait_positions(&plan) {
            let wait = plan.instructions.remove(position);
            let verdict = plan.check();
            prop_assert!(
                matches!(
                    verdict,
                    Err(Error::Race { .. } | Error::NotForked { .. } | Error::NotJoined { .. })
                ),
                "without {:?} at {}: {:?}", wait, position, verdict
            );
            plan.instructions.insert(position, wait);
        }
    }

    #[test]
    fn a_plan_keeps_to_its_streams_and_waits_for_every_event(
        input in input(), streams in 1..7usize,
    ) {
        let plan = Program::decode(&input, streams).plan;
        prop_assert!(plan.stream_count() <= streams);
        for event in 0..plan.event_count() {
            let awaits = |stream| plan.instructions.contains(&Instruction::Wait { event, stream });
            prop_assert!((0..streams).any(awaits), "event {} is unused", event);
        }
    }

    #[test]
    fn a_changed_list_that_the_checker_accepts_still_gives_the_same_bytes(
        input in input(), moved: prop::sample::Index, to in 0..3usize,
    ) {
        let expected = Program::decode(&input, 1).results(&[0]).remove(0);
        let Program { mut plan, mut buffers } = Program::decode(&input, 3);
        prop_assume!(!plan.instructions.is_empty());
        let (Instruction::Launch { stream, .. }
            | Instruction::Record { stream, .. }
            | Instruction::Wait { stream, .. }) = moved.get_mut(&mut plan.instructions);
        *stream = to;
        if plan.check().is_ok() {
            let program = unchecked(plan);
            for seed in 0..8 {
                prop_assert_eq!(&buffers.after(&program, seed), &expected);
            }
        }
    }
}
