use half::bf16;
use lockstream::internals::ops::*;

use super::*;

fn formats() -> impl Strategy<Value = RowFormat> {
    one_of(&[RowFormat::KeyBf16, RowFormat::KeyFp8])
}

fn head_counts() -> impl Strategy<Value = usize> {
    prop_oneof![one_of(&[8, 64]), 1..=128usize]
}

#[test]
#[ignore = "needs a GPU"]
fn queries_are_rotated_and_transformed_as_their_keys_are() {
    assert_matches_reference(6, (1..50usize, head_counts()), |on, &(rows, heads)| {
        let (rope, mut queries) = (on.rope(rows), on.values::<bf16>(rows, heads * INDEX_DIM));
        on.run(Family::Decode, |rec| index_query(rec, &rope, &mut queries));
        vec![Output { width: INDEX_DIM, ..Output::of("queries", on, &queries, BF16) }]
    });
}

fn score(
    on: &Operands,
    (spans, padding): &(Vec<Span>, usize),
    (heads, format, skip): (usize, RowFormat, usize),
    place: fn(&Operands, Pool) -> Pool,
) -> Vec<Output> {
    let batch = on.batch(spans, *padding);
    let (count, pages) = (batch.host.len(), place(on, on.entries(&batch, format, INDEX_RATIO)));
    // Mostly positive weights, so that no score is the small difference of large terms.
    let (heads, weights) =
        (&on.values(count, heads * INDEX_DIM), &on.between(count, heads, -0.3, 1.0));
    let keys = Paged { table: &batch.table, pages: &pages.rows };
    let mut scores = on.poisoned(count, keys.capacity());
    on.run(Family::Decode, |rec| {
        indexer_scores(
            rec,
            &batch.rows,
            IndexQueries { heads, weights, rope: &on.rope(count) },
            keys,
            skip,
            &mut scores,
        )
    });
    vec![Output::of("scores", on, &scores, FLOAT32)]
}

#[test]
#[ignore = "needs a GPU"]
fn each_visible_key_is_scored_and_no_other() {
    let batch = prop_oneof![batches(3000, 400), batches(200_000, 2)];
    assert_matches_reference(
        14,
        (batch, (head_counts(), formats(), one_of(&[0, 0, 64]))),
        |on, (batch, shape)| score(on, batch, *shape, |_, pool| pool),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn keys_may_lie_beyond_four_gibibytes() {
    let batch = (vec![Span { start: 1500, length: 1 }], 0);
    assert_matches_reference(1, Just(batch), |on, batch| {
        score(on, batch, (64, RowFormat::KeyBf16, 0), far_apart)
    });
}

#[derive(Debug, Clone, Copy)]
enum Scores {
    Normal,
    /// All within a few steps of one another, so that the boundary's bin holds the whole row.
    Crowded,
    Equal,
    /// The winners all stand at the end.
    Rising,
    /// A few are so large that all the others share a bin.
    HeavyTailed,
    /// NaN, infinities, both zeros and subnormals.
    Special,
    MostlyNan,
}

#[test]
#[ignore = "needs a GPU"]
fn top_k_is_exact_for_any_scores() {
    use Scores::*;
    let special =
        [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1e-42, -1e-42, -1.0];
    for kind in [Normal, Crowded, Equal, Rising, HeavyTailed, Special, MostlyNan] {
        let batch = prop_oneof![batches(6000, 40), batches(60_000, 3), batches(1 << 20, 2)];
        let shapes = (families(), batch, one_of(&[1, 20, 512, 1024]));
        assert_matches_reference(10, shapes, |on, &(family, (ref spans, padding), picks)| {
            let batch = on.batch(spans, padding);
            let (count, width) = (batch.host.len(), batch.table.cols() * PAGE_TOKENS / INDEX_RATIO);
            let draw = |i: usize| match kind {
                // What lies past the visible keys would win if it were read.
                _ if i % width >= batch.host[i / width].seen() / INDEX_RATIO => f32::INFINITY,
                Normal => on.normal(),
                Crowded => f32::from_bits(0x3f80_0000 + on.below(40) as u32),
                Equal => -2.5,
                Rising => (i % width) as f32,
                HeavyTailed => on.normal() / on.normal(),
                Special => special[on.below(special.len())],
                MostlyNan => {
                    if on.below(500) == 0 {
                        on.normal()
                    } else {
                        f32::NAN
                    }
                }
            };
            let scores = on.upload(width, &(0..count * width).map(draw).collect::<Vec<_>>());
            let mut picked = on.zeros(count, picks);
            on.run(family, |rec| indexer_topk(rec, &batch.rows, &scores, &mut picked));
            vec![Output::exact("picked", on, &picked)]
        });
    }
}

/// Near ties may fall either way on the CPU, so this compares with the two kernels on all rows.
#[test]
#[ignore = "needs a GPU"]
fn selection_in_slabs_picks_what_one_pass_does() {
    let on = Operands::new(&crate::gpu(), 1);
    let batch =
        on.batch(&[Span { start: 9000, length: 700 }, Span { start: (1 << 20) - 1, length: 1 }], 2);
    let (count, pages) = (batch.host.len(), on.entries(&batch, RowFormat::KeyBf16, INDEX_RATIO));
    let (heads, weights) = (&on.values(count, 64 * INDEX_DIM), &on.values(count, 64));
    let queries = IndexQueries { heads, weights, rope: &on.rope(count) };
    let keys = Paged { table: &batch.table, pages: &pages.rows };
    let (mut in_slabs, mut at_once) = (on.zeros(count, 512), on.zeros(count, 512));
    on.run(Family::Prefill, |rec| {
        let mut scores = rec.scratch("scores", count, keys.capacity());
        indexer_scores(rec, &batch.rows, queries, keys, 0, &mut scores)?;
        indexer_topk(rec, &batch.rows, &scores, &mut at_once)?;
        indexer_select(rec, &batch.rows, queries, keys, &mut in_slabs)
    });
    assert!(in_slabs.download(&on.device).unwrap() == at_once.download(&on.device).unwrap());
}
