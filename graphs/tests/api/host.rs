use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread;

use lockstream_graphs::{Buffer, Error, HostProgram, Plan, Recorder};

use crate::{finish, kernel, refusal};

fn program(recorder: Recorder) -> HostProgram {
    let plan = finish(recorder, 4);
    let arena = Buffer::host("arena", plan.scratch_bytes()).unwrap();
    plan.on_host(&arena).unwrap()
}

/// Adds 1 to `counter` in two steps, through scratch.
fn increment(counter: &Buffer) -> Plan {
    let mut recorder = Recorder::new();
    let mut next = recorder.scratch("next", 4);
    let mut node = recorder.node("load");
    let (from, to) = (node.read::<u32>(counter), node.write::<u32>(&mut next));
    node.host(move |memory| memory.write(to)[0] = memory.read(from)[0] + 1).unwrap();
    let mut node = recorder.node("store");
    let (from, to) = (node.read::<u32>(&next), node.write::<u32>(&mut counter.slice(0..4)));
    node.host(move |memory| {
        thread::yield_now();
        memory.write(to)[0] = memory.read(from)[0];
    })
    .unwrap();
    finish(recorder, 4)
}

#[test]
fn seeds_reach_every_allowed_order_and_each_repeats_its_own() {
    let (mut recorder, log) = (Recorder::new(), Arc::new(Mutex::new(String::new())));
    let mut chained = Buffer::host("chained", 1).unwrap();
    for name in ["a", "b", "x", "y"] {
        let (mut node, log) = (recorder.node(name), Arc::clone(&log));
        if name < "x" {
            node.write::<u8>(&mut chained);
        }
        node.host(move |_| log.lock().unwrap().push_str(name)).unwrap();
    }
    let program = program(recorder);
    let order = |seed| {
        program.run(seed);
        std::mem::take(&mut *log.lock().unwrap())
    };
    let orders: Vec<String> = (0..500).map(order).collect();
    assert_eq!(orders, (0..500).map(order).collect::<Vec<_>>());
    assert!(orders.iter().all(|order| order.find('a') < order.find('b')));
    assert_eq!(BTreeSet::from_iter(orders).len(), 12);
}

#[test]
fn blocks_reach_their_own_part_of_every_page() {
    let (mut recorder, mut cache) = (Recorder::new(), Buffer::host("cache", 9).unwrap());
    cache.with_host_mut(|bytes| bytes.copy_from_slice(&[1, 0, 0, 2, 0, 0, 3, 0, 0])).unwrap();
    let mut node = recorder.node("widen");
    let from = node.read(&cache.strided(0, 1, 3, 3));
    let to = node.write(&mut cache.strided(1, 2, 3, 3));
    node.host(move |memory| {
        let (from, mut to) = (memory.read_blocks(from), memory.write_blocks(to));
        (0..3).for_each(|page| to.get_mut(page).fill(from.get(page)[0]));
    })
    .unwrap();
    program(recorder).run(0);
    assert_eq!(cache.with_host(<[u8]>::to_vec).unwrap(), [1, 1, 1, 2, 2, 2, 3, 3, 3]);
}

#[test]
#[should_panic(expected = "there is no block 2 in a buffer of 2")]
fn a_block_past_the_declared_ones_is_out_of_reach() {
    let (mut recorder, cache) = (Recorder::new(), Buffer::host("cache", 64).unwrap());
    let mut node = recorder.node("gather");
    let pages = node.read(&cache.strided(0, 4, 8, 2));
    node.host(move |memory| _ = memory.read_blocks(pages).get(2)).unwrap();
    program(recorder).run(0);
}

#[test]
#[should_panic(expected = "fill: `row[0..4]` is taken for writing twice")]
fn a_write_is_handed_out_once_in_a_call() {
    let mut recorder = Recorder::new();
    let mut node = recorder.node("fill");
    let row = node.write::<u8>(&mut Buffer::host("row", 4).unwrap());
    node.host(move |memory| _ = (memory.write(row), memory.write_blocks(row))).unwrap();
    program(recorder).run(0);
}

#[test]
#[should_panic(expected = "`second` uses an access that another node declared")]
fn a_token_serves_only_the_node_that_declared_it() {
    let (mut recorder, mut row) = (Recorder::new(), Buffer::host("row", 4).unwrap());
    let token = recorder.node("first").write::<u8>(&mut row);
    let mut node = recorder.node("second");
    node.read::<u8>(&row);
    node.host(move |memory| memory.write(token).fill(1)).unwrap();
    program(recorder).run(0);
}

#[test]
fn programs_on_several_threads_take_turns_on_shared_memory() {
    let (counter, arena) =
        (Buffer::host("counter", 4).unwrap(), Buffer::host("arena", 256).unwrap());
    let programs = [(); 2].map(|()| increment(&counter).on_host(&arena).unwrap());
    thread::scope(|scope| {
        for program in programs.iter().chain(&programs) {
            scope.spawn(|| (0..100).for_each(|seed| program.run(seed)));
        }
    });
    assert_eq!(counter.with_host(<[u8]>::to_vec).unwrap(), 400u32.to_ne_bytes());
}

#[test]
#[should_panic(expected = "this thread already holds memory that the program uses")]
fn a_run_cannot_change_bytes_that_its_thread_has_borrowed() {
    let (counter, arena) =
        (Buffer::host("counter", 4).unwrap(), Buffer::host("arena", 256).unwrap());
    let program = increment(&counter).on_host(&arena).unwrap();
    counter.with_host(|_| program.run(0)).unwrap();
}

#[test]
fn an_arena_may_share_an_allocation_with_a_buffer_but_no_byte() {
    let pool = Buffer::host("pool", 512).unwrap();
    let counter = pool.slice(0..4);
    assert_eq!(
        refusal(increment(&counter).on_host(&pool)),
        "`pool[0..4]` of `load` shares memory with `next[0..4]` of `load`"
    );
    increment(&counter).on_host(&pool.slice(256..512)).unwrap().run(0);
    assert_eq!(counter.with_host(<[u8]>::to_vec).unwrap(), 1u32.to_ne_bytes());
}

#[test]
fn an_arena_must_be_large_contiguous_and_aligned() {
    let (counter, arena) =
        (Buffer::host("counter", 4).unwrap(), Buffer::host("arena", 1024).unwrap());
    let bind = |arena: Buffer| increment(&counter).on_host(&arena);
    assert_eq!(
        refusal(bind(arena.slice(0..255))),
        "the arena `arena` has 255 bytes but the plan needs 256"
    );
    assert!(matches!(bind(arena.strided(0, 256, 512, 2)), Err(Error::Strided { .. })));
    assert!(matches!(bind(arena.slice(16..1024)), Err(Error::ArenaMisaligned { .. })));
}

#[test]
fn the_host_runs_neither_unbacked_memory_nor_kernels() {
    let arena = Buffer::host("arena", 256).unwrap();
    assert_eq!(
        refusal(increment(&Buffer::unbacked("counter", 4)).on_host(&arena)),
        "`counter` is unbacked, but host memory is needed"
    );
    let mut recorder = Recorder::new();
    kernel(&mut recorder, "gemm", &[], &mut []);
    assert_eq!(
        refusal(finish(recorder, 1).on_host(&arena)),
        "`gemm` cannot run on the host: it was recorded as a kernel"
    );
}
