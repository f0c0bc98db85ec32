use lockstream_graphs::{Buffer, Error, Options, Recorder};

use crate::{finish, refusal};

#[test]
fn a_write_may_not_overlap_another_access_of_its_node() {
    let (mut recorder, hidden) = (Recorder::new(), Buffer::unbacked("hidden", 16));
    let mut node = recorder.node("norm");
    node.read::<u8>(&hidden.slice(0..9));
    node.write::<u8>(&mut hidden.slice(8..16));
    assert_eq!(
        refusal(node.host(|_| ())),
        "norm: the write to `hidden[8..16]` overlaps its access to `hidden[0..9]`; \
         to work in place, declare the write alone"
    );
    assert_eq!(finish(recorder, 4).instructions(), []);
}

#[test]
fn a_node_may_read_twice_and_write_between_the_blocks_it_reads() {
    let (mut recorder, cache) = (Recorder::new(), Buffer::unbacked("cache", 64));
    let mut node = recorder.node("compress");
    node.read::<u8>(&cache.strided(0, 8, 16, 4));
    node.read::<u8>(&cache.slice(0..8));
    node.write::<u8>(&mut cache.strided(8, 8, 16, 4));
    node.host(|_| ()).unwrap();
    assert_eq!(finish(recorder, 4).node_name(0), "compress");
}

#[test]
fn scratch_belongs_to_the_recorder_that_made_it() {
    let foreign = Recorder::new().scratch("scores", 4);
    let mut recorder = Recorder::new();
    let mut node = recorder.node("topk");
    node.read::<f32>(&foreign);
    assert_eq!(refusal(node.host(|_| ())), "topk: `scores` is scratch of another recorder");
}

#[test]
fn a_buffer_must_be_whole_aligned_elements() {
    let (mut recorder, bytes) = (Recorder::new(), Buffer::unbacked("bytes", 64));
    for view in [bytes.slice(2..6), bytes.slice(0..6), bytes.strided(0, 4, 6, 2)] {
        let mut node = recorder.node("sum");
        node.read::<f32>(&view);
        assert!(matches!(node.host(|_| ()), Err(Error::Element { .. })), "{view:?}");
    }
}

#[test]
fn a_plan_needs_a_stream() {
    let mut options = Options::default();
    options.streams = 0;
    assert!(matches!(Recorder::new().finish(&options), Err(Error::NoStreams)));
}
