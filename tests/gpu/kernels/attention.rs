use half::bf16;
use lockstream::internals::ops::*;

use super::*;
use crate::common::operands::EPS;

/// The kernel also rounds each key's odds, and the rotated part of the query, to bf16.
const TOLERANCE: f64 = 2.0 * BF16;

#[derive(Debug, Clone)]
struct Shape {
    family: Family,
    heads: usize,
    batch: (Vec<Span>, usize),
}

fn shapes(start: usize) -> impl Strategy<Value = Shape> {
    let heads = prop_oneof![one_of(&[2, 16, 64, 128]), 2..=128usize];
    (families(), heads, batches(start, 40)).prop_map(|(family, heads, batch)| Shape {
        family,
        heads,
        batch,
    })
}

/// `picks` is their number, and the share of them that is -1. `place` may move the entries.
fn attend(
    on: &Operands,
    shape: &Shape,
    ratio: usize,
    picks: Option<(usize, f32)>,
    place: fn(&Operands, Pool) -> Pool,
) -> Vec<Output> {
    let (batch, format) = (on.batch(&shape.batch.0, shape.batch.1), RowFormat::KvFp8);
    let (count, width) = (batch.host.len(), shape.heads * HEAD_DIM);
    let (fresh, ring) = (on.fresh(&batch, format), on.rings(&batch, format, WINDOW));
    let pages = (ratio > 0).then(|| place(on, on.entries(&batch, format, ratio)));
    let picked = picks.map(|(picks, holes)| {
        let punch = |entry| if on.uniform(0.0, 1.0) < holes { -1 } else { entry };
        on.upload(picks, &on.picks(&batch, picks).into_iter().map(punch).collect::<Vec<_>>())
    });
    let entries = pages.as_ref().map(|pages| Entries {
        paged: Paged { table: &batch.table, pages: &pages.rows },
        picked: picked.as_ref(),
    });
    let (queries, rope, sinks) =
        (on.values(count, width), on.rope(count), on.between(1, shape.heads, -2.0, 6.0));
    let keys = Keys { fresh: &fresh.rows, ring: &ring.rows, entries, sinks: &sinks };
    let mut out = on.poisoned::<bf16>(count, width);
    on.run(shape.family, |rec| {
        sparse_attention(rec, &batch.rows, &queries, keys, (&rope, EPS), &mut out)
    });
    vec![Output { width: HEAD_DIM, ..Output::of("out", on, &out, TOLERANCE) }]
}

#[test]
#[ignore = "needs a GPU"]
fn a_window_is_read_from_the_step_and_the_ring() {
    assert_matches_reference(8, shapes(900), |on, shape| {
        attend(on, shape, 0, None, |_, pool| pool)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn picked_entries_are_attended_and_minus_one_adds_nothing() {
    let picks = (one_of(&[20, 64, 512, 1024]), one_of(&[0.0, 0.0, 0.3, 1.0]));
    assert_matches_reference(12, (shapes(6000), picks), |on, (shape, picks)| {
        attend(on, shape, 4, Some(*picks), |_, pool| pool)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_visible_entry_is_attended_up_to_the_longest_context() {
    let shapes = prop_oneof![2 => shapes(3000), 1 => shapes(1 << 20)];
    assert_matches_reference(8, shapes, |on, shape| attend(on, shape, 128, None, |_, pool| pool));
}

#[test]
#[ignore = "needs a GPU"]
fn pages_may_lie_beyond_four_gibibytes() {
    let shape = Shape {
        family: Family::Decode,
        heads: 16,
        batch: (vec![Span { start: 1500, length: 1 }], 0),
    };
    assert_matches_reference(1, Just(shape), |on, shape| {
        attend(on, shape, 4, Some((512, 0.0)), far_apart)
    });
}

/// One long request makes room for the longest context, so odds for all rows would not fit.
#[test]
#[ignore = "needs a GPU"]
fn rows_are_attended_alike_across_slabs() {
    let spans = vec![Span { start: 300, length: 500 }, Span { start: (1 << 20) - 1, length: 1 }];
    let shape = Shape { family: Family::Prefill, heads: 64, batch: (spans, 2) };
    assert_matches_reference(1, Just(shape), |on, shape| {
        attend(on, shape, 128, None, |_, pool| pool)
    });
}
