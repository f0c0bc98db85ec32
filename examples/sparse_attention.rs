//! One decode step of sparse attention, for two requests, over the caller's own paged FP8 cache.

mod common;

use std::array;

use common::{Caller, Outcome};
use lockstream::kernels::*;
use lockstream::{Matrix, bf16};

const HEADS: usize = 16;
const PICKS: usize = 32;

/// A pool of so many blocks of `rows` made-up vectors.
fn cache(caller: &mut Caller, name: &str, blocks: usize, rows: usize) -> Outcome<CacheRows> {
    let layout = BlockLayout::new(RowFormat::KvFp8, rows);
    let mut pool = vec![0; blocks * layout.bytes()];
    for block in pool.chunks_mut(layout.bytes()) {
        (0..rows).for_each(|row| layout.write(block, row, &caller.values(HEAD_DIM, |x| x)));
    }
    Ok(CacheRows::new(&caller.lend(name, layout.bytes(), &pool)?, 0, layout)?)
}

fn attend(caller: &mut Caller) -> Outcome<Vec<f32>> {
    // The requests are at positions 700 and 300. Their pages may lie anywhere in the pool.
    let pages = [[4, 0, 2], [1, 3, 0]];
    let rows = [Row::run(0, 700..701, &pages[0])?, Row::run(1, 300..301, &pages[1])?].concat();
    let rows = caller.lend("rows", 1, &rows)?;
    let table = caller.lend("page table", 3, pages.as_flattened())?;

    let fresh = cache(caller, "this step's vectors", 2, 1)?;
    let mut windows = cache(caller, "windows", 2, WINDOW)?;
    let entries = cache(caller, "entries", 5, PAGE_TOKENS / INDEX_RATIO)?;
    // The indexer would choose these, among the 175 and the 75 entries that the rows can see.
    let picked = [5, 2].map(|apart| array::from_fn::<_, PICKS, _>(|pick| apart * pick as i32));
    let picked = caller.lend("picked", PICKS, picked.as_flattened())?;

    let queries = caller.values(2 * HEADS * HEAD_DIM, bf16::from_f32);
    let queries = caller.lend("queries", HEADS * HEAD_DIM, &queries)?;
    let sinks = caller.lend("sinks", HEADS, &[0.5; HEADS])?;
    let mut out = caller.lend("out", HEADS * HEAD_DIM, &[bf16::ZERO; 2 * HEADS * HEAD_DIM])?;

    caller.replay(|recording| {
        let mut rope: Matrix<f32> = recording.scratch("rope", 2, ROPE_DIM);
        let frequencies = array::from_fn(|pair| 1e4_f32.powf(-2.0 * pair as f32 / ROPE_DIM as f32));
        rope_table(recording, &rows, frequencies, 0, &mut rope)?;
        let keys = Keys::new(&fresh, &windows, &sinks)
            .with_entries(Paged::new(&table, &entries), Some(&picked));
        sparse_attention(recording, &rows, &queries, keys, (&rope, 1e-6), &mut out)?;
        // This overwrites what attention reads, so it waits for it without being told to.
        Ok(keep_rows(recording, &rows, &fresh, &mut windows)?)
    })?;
    Ok(out.download(&caller.device)?.into_iter().map(f32::from).collect())
}

fn main() -> Outcome<()> {
    common::compare(attend, 0.01)
}
