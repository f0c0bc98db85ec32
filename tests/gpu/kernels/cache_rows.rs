use lockstream::internals::ops::*;

use super::*;
use crate::common::operands::Batch;

fn rows_of(name: &'static str, on: &Operands, pool: &Pool, tolerance: f64) -> Output {
    Output {
        name,
        values: pool.values(&on.device),
        width: pool.rows.layout().format.width(),
        tolerance,
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_window_row_is_normalised_rotated_and_quantised() {
    assert_matches_reference(8, (1..200usize, -14.0..17.0f32), |on, &(tokens, size)| {
        let (kv, rope) = (on.values(tokens, HEAD_DIM), on.rope(tokens));
        // From below the smallest scale to beyond the largest.
        let norm = Norm { gains: on.between(1, HEAD_DIM, 0.0, size.exp2()), ..on.norm(HEAD_DIM) };
        let mut fresh =
            on.pool(BlockLayout { format: RowFormat::KvFp8, rows: 1 }, tokens, [].into_iter());
        on.run(Family::Decode, |rec| window_rows(rec, &kv, &norm, &rope, &mut fresh.rows));
        vec![rows_of("fresh", on, &fresh, E4M3)]
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_ring_keeps_the_last_rows_of_each_run() {
    let float32 = RowFormat::Float32;
    let rings = one_of(&[
        (RowFormat::KvFp8, WINDOW),
        (float32(2048), 8),
        (float32(512), 8),
        (float32(1024), 128),
    ]);
    assert_matches_reference(
        16,
        (batches(900, 300), rings),
        |on, &((ref spans, padding), (format, rows))| {
            let batch = on.batch(spans, padding);
            let (fresh, mut ring) = (on.fresh(&batch, format), on.rings(&batch, format, rows));
            on.run(Family::Prefill, |rec| keep_rows(rec, &batch.rows, &fresh.rows, &mut ring.rows));
            vec![rows_of("ring", on, &ring, 0.0)]
        },
    );
}

fn pool_entries(
    on: &Operands,
    batch: &Batch,
    (format, ratio): (RowFormat, usize),
    pages: &mut Pool,
) {
    let overlap = compressor_overlap(ratio);
    let span = overlap * format.width();
    let raw = RowFormat::Float32(2 * span);
    let (fresh, tail) = (on.fresh(batch, raw), on.rings(batch, raw, overlap * ratio));
    let pooling =
        Pooling { bias: on.between(ratio, span, -4.0, 4.0), norm: on.norm(format.width()) };
    let rope = on.rope(batch.host.len());
    on.run(Family::Prefill, |rec| {
        compress(rec, &batch.rows, (&fresh.rows, &tail.rows), &pooling, &rope, &mut pages.rows)
    });
}

fn empty_pages(on: &Operands, batch: &Batch, (format, ratio): (RowFormat, usize)) -> Pool {
    on.pool(BlockLayout { format, rows: PAGE_TOKENS / ratio }, batch.page_count(), [].into_iter())
}

#[test]
#[ignore = "needs a GPU"]
fn an_entry_pools_its_group_from_the_step_and_the_tail() {
    use RowFormat::{KeyBf16, KeyFp8, KvFp8};
    for (kind, tolerance) in
        [((KvFp8, 4), E4M3), ((KvFp8, 128), E4M3), ((KeyBf16, 4), BF16), ((KeyFp8, 4), E4M3)]
    {
        assert_matches_reference(8, batches(900, 300), |on, (spans, padding)| {
            let batch = on.batch(spans, *padding);
            let mut pages = empty_pages(on, &batch, kind);
            pool_entries(on, &batch, kind, &mut pages);
            vec![rows_of("pages", on, &pages, tolerance)]
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn entries_may_be_written_beyond_four_gibibytes() {
    assert_matches_reference(1, Just((RowFormat::KvFp8, 4)), |on, &kind| {
        let batch = on.batch(&[Span { start: 0, length: 1500 }], 0);
        let near = empty_pages(on, &batch, kind);
        let (layout, stride) = (near.rows.layout(), near.memory.cols());
        let mut far = far_apart(on, near);
        pool_entries(on, &batch, kind, &mut far);

        let mut bytes = vec![0; far.memory.rows() * stride];
        for (page, bytes) in bytes.chunks_mut(stride).enumerate() {
            on.device
                .read(&far.memory.view(page..page + 1).buffer().slice(0..stride), bytes)
                .unwrap();
        }
        vec![rows_of("pages", on, &Pool::over(on.upload(stride, &bytes), layout), E4M3)]
    });
}
