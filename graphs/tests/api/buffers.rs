use std::sync::Barrier;
use std::thread;

use lockstream_graphs::*;

use crate::refusal;

#[test]
fn host_memory_starts_zeroed_and_aligned() {
    let buffer = Buffer::host("logits", 1000).unwrap();
    let seen = buffer.with_host(|bytes| (bytes.as_ptr().addr() % 256, bytes.to_vec())).unwrap();
    assert_eq!(seen, (0, vec![0; 1000]));
}

#[test]
fn an_impossible_allocation_is_an_error() {
    for bytes in [1 << 60, usize::MAX] {
        assert!(matches!(Buffer::host("cache", bytes), Err(Error::OutOfMemory { .. })));
    }
}

#[test]
fn a_view_of_a_view_counts_from_its_parent() {
    let buffer = Buffer::host("row", 8).unwrap();
    buffer.slice(2..8).slice(1..3).with_host_mut(|bytes| bytes.fill(7)).unwrap();
    assert_eq!(buffer.with_host(<[u8]>::to_vec).unwrap(), [0, 0, 0, 7, 7, 0, 0, 0]);
    let strided = buffer.slice(1..8).strided(1, 2, 4, 2);
    assert_eq!(format!("{strided:?}"), "row[2..4, 2 times, 4 apart]");
    assert_eq!(strided.bytes(), 4);
}

#[test]
#[should_panic(expected = "cannot slice 2..5 from the 4 bytes of `row[0..4]`")]
fn a_slice_cannot_leave_its_parent() {
    Buffer::unbacked("row", 8).slice(0..4).slice(2..5);
}

#[test]
#[should_panic(expected = "past the 64 bytes")]
fn blocks_cannot_leave_their_parent_by_overflowing() {
    Buffer::unbacked("cache", 64).strided(0, 1, 1 << 63, 3);
}

#[test]
#[should_panic(expected = "blocks of 8 bytes, 4 apart, overlap")]
fn blocks_cannot_overlap_each_other() {
    Buffer::unbacked("cache", 64).strided(0, 8, 4, 2);
}

#[test]
fn only_contiguous_host_memory_is_lent() {
    assert_eq!(
        refusal(Buffer::unbacked("cache", 8).with_host(|_| ())),
        "`cache` is unbacked, but host memory is needed"
    );
    let strided = Buffer::host("cache", 8).unwrap().strided(0, 1, 2, 4);
    assert!(matches!(strided.with_host(|_| ()), Err(Error::Strided { .. })));
}

#[test]
fn one_view_can_be_copied_to_another_of_the_same_allocation() {
    let pool = Buffer::host("pool", 4).unwrap();
    let (mut from, mut to) = (pool.slice(0..2), pool.slice(2..4));
    from.with_host_mut(|bytes| bytes.fill(9)).unwrap();
    from.with_host(|from| to.with_host_mut(|to| to.copy_from_slice(from))).unwrap().unwrap();
    assert_eq!(pool.with_host(<[u8]>::to_vec).unwrap(), [9; 4]);
}

#[test]
fn a_thread_is_refused_instead_of_waiting_for_itself() {
    let pool = Buffer::host("pool", 4).unwrap();
    let inner = pool.with_host(|_| pool.slice(1..2).with_host_mut(|_| ())).unwrap();
    assert!(matches!(inner, Err(Error::Held { .. })));
}

#[test]
fn readers_do_not_wait_for_each_other() {
    let (buffer, both_inside) = (Buffer::host("weights", 4).unwrap(), Barrier::new(2));
    let read = || buffer.with_host(|bytes| (both_inside.wait(), bytes.len()).1).unwrap();
    let lengths =
        thread::scope(|scope| [scope.spawn(read), scope.spawn(read)].map(|t| t.join().unwrap()));
    assert_eq!(lengths, [4, 4]);
}

#[test]
fn a_panic_releases_the_memory() {
    let mut buffer = Buffer::host("row", 1).unwrap();
    let writer =
        thread::scope(|scope| scope.spawn(|| buffer.with_host_mut(|bytes| bytes[1] = 1)).join());
    assert!(writer.is_err());
    assert_eq!(buffer.with_host(<[u8]>::to_vec).unwrap(), [0]);
}

/// Compiles only if every public type can cross threads.
const _: fn() = || {
    fn shared<T: Send + Sync>() {}
    shared::<(Buffer, Recorder, NodeBuilder<'_>, Plan, Error, Buckets, Options)>();
    shared::<(HostProgram, HostMemory<'_>, Blocks<'_>, BlocksMut<'_>)>();
    shared::<(CudaProgram, Streams, Addresses, Geometry, Read<u8>, Write<u8>)>();
};
