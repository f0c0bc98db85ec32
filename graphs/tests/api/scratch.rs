use std::time::{Duration, Instant};

use lockstream_graphs::{Buffer, Error, Instruction, Options, Recorder};

use crate::{finish, kernel};

/// Records a kernel from `inputs` to new scratch of `bytes`.
fn produce(recorder: &mut Recorder, inputs: &[&Buffer], bytes: usize) -> Buffer {
    let mut output = recorder.scratch("output", bytes);
    kernel(recorder, "produce", inputs, &mut [&mut output]);
    output
}

fn chain(recorder: &mut Recorder, input: &Buffer, length: usize, bytes: usize) -> Buffer {
    let first = produce(recorder, &[input], bytes);
    (1..length).fold(first, |previous, _| produce(recorder, &[&previous], bytes))
}

#[test]
fn scratch_that_no_node_touches_takes_no_memory() {
    let mut recorder = Recorder::new();
    recorder.scratch("unused", 1 << 30);
    let untouched = recorder.scratch("untouched", 1 << 30);
    produce(&mut recorder, &[&untouched.slice(9..9)], 1);
    assert_eq!(finish(recorder, 4).scratch_bytes(), 256);
}

#[test]
fn a_chain_of_any_length_needs_two_buffers() {
    let mut recorder = Recorder::new();
    chain(&mut recorder, &Buffer::unbacked("input", 4), 100, 1000);
    assert_eq!(finish(recorder, 4).scratch_bytes(), 2 * 1024);
}

#[test]
fn branches_share_scratch_only_on_one_stream() {
    let bytes = |streams| {
        let mut recorder = Recorder::new();
        for _ in 0..3 {
            chain(&mut recorder, &Buffer::unbacked("input", 4), 2, 256);
        }
        finish(recorder, streams).scratch_bytes()
    };
    assert_eq!((bytes(1), bytes(3)), (2 * 256, 6 * 256));
}

#[test]
fn scratch_beyond_the_address_space_is_an_error() {
    let mut recorder = Recorder::new();
    chain(&mut recorder, &Buffer::unbacked("input", 4), 2, 1 << 63);
    assert!(matches!(recorder.finish(&Options::default()), Err(Error::ScratchTooLarge { .. })));
}

const MIB: usize = 1 << 20;

/// Layers of 68 nodes: four attention branches over a page-major cache, one with 500 MiB of
/// scores, then two expert branches.
fn model(layers: usize) -> Recorder {
    let (part, pages) = (256, 2_000_000);
    let page = 3 * layers * part;
    let (cache, positions) = (Buffer::unbacked("cache", page * pages), Buffer::unbacked("at", 4));
    let mut recorder = Recorder::new();
    let rec = &mut recorder;
    let mut hidden = produce(rec, &[&positions], 8 * MIB);
    for layer in 0..layers {
        let normed = chain(rec, &hidden, 6, 2 * MIB);
        let [window, compressed, keys] = [0, 1, 2].map(|component| {
            let mut rows = cache.strided((3 * layer + component) * part, part, page, pages);
            let new = chain(rec, &normed, 5, MIB);
            kernel(rec, "append", &[&new, &positions], &mut [&mut rows]);
            rows
        });
        let query = chain(rec, &normed, 6, 16 * MIB);
        let index_query = chain(rec, &normed, 4, 4 * MIB);
        let scores = produce(rec, &[&index_query, &keys, &positions], 500 * MIB);
        let picked = chain(rec, &scores, 2, MIB);
        let attended = produce(rec, &[&query, &picked, &window, &compressed], 16 * MIB);
        let normed = chain(rec, &attended, 12, 2 * MIB);
        let experts = [chain(rec, &normed, 5, 4 * MIB), chain(rec, &normed, 12, 24 * MIB)];
        hidden = produce(rec, &[&hidden, &experts[0], &experts[1]], 8 * MIB);
    }
    recorder
}

#[test]
fn the_arena_of_a_deep_model_stays_near_its_live_set() {
    for streams in [1, 2, 4, 8] {
        let bytes = finish(model(43), streams).scratch_bytes();
        assert!((500 * MIB..570 * MIB).contains(&bytes), "{bytes} bytes on {streams} streams");
    }
}

#[test]
fn every_layer_of_a_deep_model_costs_the_same_few_waits() {
    let waits = |layers| {
        let plan = finish(model(layers), 8);
        plan.instructions().iter().filter(|i| matches!(i, Instruction::Wait { .. })).count()
    };
    // Four side branches in attention and one among the experts, each forked and joined.
    assert_eq!((waits(1), waits(43)), (10, 430));
}

#[test]
fn a_deep_model_is_planned_without_a_noticeable_pause() {
    let recorder = model(43);
    let start = Instant::now();
    finish(recorder, 4);
    // Loose enough for a debug build on a busy machine; visiting each page would take minutes.
    assert!(start.elapsed() < Duration::from_secs(5), "{:?}", start.elapsed());
}
