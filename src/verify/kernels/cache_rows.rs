//! The making and keeping of cache rows.

use super::*;

pub fn rows_of(name: &'static str, on: &Operands, pool: &Pool, tolerance: f64) -> Output {
    Output {
        name,
        values: pool.values(&on.device),
        width: pool.rows.layout().format.width(),
        tolerance,
    }
}

/// `size` is the base-two logarithm of the largest gain.
pub fn window_row(on: &Operands, tokens: usize, size: f32) -> Vec<Output> {
    let (kv, rope) = (on.values(tokens, HEAD_DIM), on.rope(tokens));
    let norm = Norm { gains: on.between(1, HEAD_DIM, 0.0, size.exp2()), ..on.norm(HEAD_DIM) };
    let mut fresh =
        on.pool(BlockLayout { format: RowFormat::KvFp8, rows: 1 }, tokens, [].into_iter());
    on.run(Family::Decode, |rec| window_rows(rec, &kv, &norm, &rope, &mut fresh.rows));
    vec![rows_of("fresh", on, &fresh, E4M3)]
}

pub fn ring(
    on: &Operands,
    (spans, padding): &Spans,
    (format, rows): (RowFormat, usize),
) -> Vec<Output> {
    let batch = on.batch(spans, *padding);
    let (fresh, mut ring) = (on.fresh(&batch, format), on.rings(&batch, format, rows));
    on.run(Family::Prefill, |rec| keep_rows(rec, &batch.rows, &fresh.rows, &mut ring.rows));
    vec![rows_of("ring", on, &ring, 0.0)]
}

pub fn pool_entries(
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

pub fn empty_pages(on: &Operands, batch: &Batch, (format, ratio): (RowFormat, usize)) -> Pool {
    on.pool(BlockLayout { format, rows: PAGE_TOKENS / ratio }, batch.page_count(), [].into_iter())
}

/// `kind` is a format and a ratio.
pub fn entries(on: &Operands, (spans, padding): &Spans, kind: (RowFormat, usize)) -> Vec<Output> {
    let tolerance = if kind.0 == RowFormat::KeyBf16 { BF16 } else { E4M3 };
    let batch = on.batch(spans, *padding);
    let mut pages = empty_pages(on, &batch, kind);
    pool_entries(on, &batch, kind, &mut pages);
    vec![rows_of("pages", on, &pages, tolerance)]
}
