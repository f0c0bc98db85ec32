use lockstream_graphs::{Buffer, Instruction, Plan, Recorder};

use crate::{finish, kernel, refusal};

/// A chain of `work` kernels, and after it in recording order a copy for each tag, which is
/// independent of all else.
fn plan(work: usize, tags: &[u64]) -> Plan {
    let (mut recorder, mut chain) = (Recorder::new(), Buffer::unbacked("chain", 1));
    (0..work).for_each(|_| kernel(&mut recorder, "work", &[], &mut [&mut chain]));
    for &tag in tags {
        let mut node = recorder.node("send");
        node.in_lockstep(tag);
        let from = node.read(&Buffer::unbacked("from", 1));
        let to = node.write(&mut Buffer::unbacked("to", 1));
        node.copy(from, to).unwrap();
        kernel(&mut recorder, "branch", &[], &mut [&mut Buffer::unbacked("own", 1)]);
    }
    finish(recorder, 4)
}

fn streams_of(plan: &Plan, name: &str) -> Vec<usize> {
    let stream = |instruction: &Instruction| match *instruction {
        Instruction::Launch { node, stream, .. } if plan.node_name(node) == name => Some(stream),
        _ => None,
    };
    plan.instructions().iter().filter_map(stream).collect()
}

#[test]
fn collectives_take_the_origin_if_they_are_critical_and_else_a_stream_of_their_own() {
    assert_eq!(streams_of(&plan(1, &[1, 2, 3]), "send"), [0; 3]);
    let beside = plan(5, &[1, 2, 3]);
    assert_eq!(
        (streams_of(&beside, "send"), streams_of(&beside, "work")),
        (vec![3; 3], vec![0; 5])
    );
    assert!(!streams_of(&beside, "branch").contains(&3));
}

#[test]
fn a_list_that_reorders_or_parts_collectives_is_refused() {
    let plan = plan(0, &[1, 2]);
    let launch = |node, stream| Instruction::Launch { node, stream, dependent: false };
    let list = |first, second| [first, second, launch(1, 0), launch(3, 0)];
    plan.check_list(&list(launch(0, 0), launch(2, 0))).unwrap();
    for wrong in [list(launch(2, 0), launch(0, 0)), list(launch(0, 0), launch(2, 1))] {
        let message = refusal(plan.check_list(&wrong));
        assert_eq!(message, "the collective `send` does not follow `send` on the same stream");
    }
}

#[test]
fn plans_must_agree_in_their_collectives_and_in_nothing_else() {
    let check = |other: &[u64]| Plan::check_lockstep(&[plan(1, &[8, 16]), plan(4, other)]);
    check(&[8, 16]).unwrap();
    let swapped = "collective 0 is `send` (16) in plan 1, but `send` (8) in plan 0";
    assert_eq!(refusal(check(&[16, 8])), swapped);
    assert_eq!(refusal(check(&[8])), "collective 1 is absent in plan 1, but `send` (16) in plan 0");
}

#[test]
fn a_copy_moves_its_bytes_and_needs_buffers_of_one_size() {
    let (mut recorder, mut memory) = (Recorder::new(), Buffer::host("memory", 5).unwrap());
    memory.with_host_mut(|bytes| bytes.copy_from_slice(b"ab...")).unwrap();
    let mut copy = |to| {
        let mut node = recorder.node("copy");
        let (from, to) = (node.read(&memory.slice(0..2)), node.write(&mut memory.slice(to)));
        node.copy(from, to)
    };
    assert!(refusal(copy(2..5)).contains("`memory[0..2]` cannot be copied to `memory[2..5]`"));
    copy(3..5).unwrap();
    finish(recorder, 1).on_host(&Buffer::host("arena", 0).unwrap()).unwrap().run(0);
    assert_eq!(memory.with_host(<[u8]>::to_vec).unwrap(), b"ab.ab");
}
