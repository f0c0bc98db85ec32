//! Sparse attention of 64 heads over 128 window rows and 512 scattered entries.

use half::bf16;
use lockstream::internals::ops::*;
use lockstream::internals::*;

use crate::common::operands::{EPS, Operands, Span};
use crate::timing::{BATCHES, Bench, PREFILL_ROWS, Work, calls_of};

const HEADS: usize = 64;
const PICKS: usize = 512;
const KEYS: usize = WINDOW + PICKS;

pub fn run(bench: &mut Bench) {
    for batch in BATCHES {
        let spans = vec![Span { start: 8191, length: 1 }; batch];
        let bytes = batch * (KEYS * 584 + 2 * HEADS * HEAD_DIM * 2);
        let (id, calls) = (format!("sparse_decode/h64/b{batch}"), calls_of(4 * bytes));
        bench.calls(&id, (Family::Decode, calls), Work::Bytes(bytes), |on, rec| {
            attend(on, rec, &spans)
        });
    }
    for thousands in [2, 32, 256] {
        let spans =
            [Span { start: INDEX_RATIO * 1024 * thousands - PREFILL_ROWS, length: PREFILL_ROWS }];
        let work = Work::Flops(PREFILL_ROWS * HEADS * KEYS * HEAD_DIM * 4);
        let id = format!("sparse_prefill/h64/k{thousands}K");
        bench.calls(&id, (Family::Prefill, 2), work, |on, rec| attend(on, rec, &spans));
    }
}

fn attend(on: &Operands, rec: &mut Recording<bf16>, spans: &[Span]) -> Result<()> {
    let (batch, format) = (on.batch(spans, 0), RowFormat::KvFp8);
    let (count, picked) = (batch.host.len(), on.upload(PICKS, &on.picks(&batch, PICKS)));
    let pages = on.entries(&batch, format, INDEX_RATIO);
    let keys = Keys {
        fresh: &on.fresh(&batch, format).rows,
        ring: &on.rings(&batch, format, WINDOW).rows,
        entries: Some(Entries {
            paged: Paged { table: &batch.table, pages: &pages.rows },
            picked: Some(&picked),
        }),
        sinks: &on.values(1, HEADS),
    };
    let (queries, mut out) =
        (on.values(count, HEADS * HEAD_DIM), on.zeros(count, HEADS * HEAD_DIM));
    sparse_attention(rec, &batch.rows, &queries, keys, (&on.rope(count), EPS), &mut out)
}
