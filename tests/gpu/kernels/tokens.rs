use lockstream::internals::checks::tokens::*;
use lockstream::internals::ops::*;

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn a_step_begins_with_its_tokens_pages_and_embeddings() {
    assert_matches_reference(5, (batches(900, 300), widths(7168)), |on, (batch, width)| {
        step_start(on, batch, *width)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn rotations_hold_up_to_the_longest_context() {
    let config = Checkpoint::open_dummy("configs/flash".as_ref()).unwrap().config().clone();
    let shapes = (batches(1 << 20, 50), any::<bool>(), one_of(&[0, 3, 127]));
    assert_matches_reference(12, shapes, |on, &(ref batch, compressed, back)| {
        rotations(on, batch, &config, (compressed, back))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn each_draw_gets_its_row() {
    assert_matches_reference(3, (1..300usize, 1..20usize, widths(7168)), |on, &shape| {
        drawn_rows(on, shape)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn random_fills_are_the_same_bytes() {
    for kind in [RandomKind::F32, RandomKind::Bf16, RandomKind::E4m3, RandomKind::Byte] {
        assert_matches_reference(2, 1..300_000usize, |on, &words| {
            let low = if kind == RandomKind::Byte { 0.0 } else { -200.0 };
            let bytes = on.filled::<u8>(words, 4, Random { kind, low, high: 256.0 });
            let values = bytes.download(&on.device).unwrap().into_iter().map(f32::from).collect();
            vec![Output { name: "bytes", values, width: 4 * words, tolerance: 0.0 }]
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_plain_read_covers_every_word() {
    assert_matches_reference(3, 1..100_000usize, |on, &chunks| {
        let from = on.values::<f32>(chunks, 4);
        let mut folds = on.zeros::<u32>((16 * chunks).div_ceil(FOLD_BYTES), 1);
        on.run(Family::Decode, |rec| read_all(rec, from.buffer(), &mut folds));
        let bytes = folds.download(&on.device).unwrap().into_iter().flat_map(u32::to_le_bytes);
        vec![Output {
            name: "folds",
            values: bytes.map(f32::from).collect(),
            width: 4,
            tolerance: 0.0,
        }]
    });
}
