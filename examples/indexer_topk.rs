//! The indexer picks a request's best 512 of 2,048 keys, from the caller's own pages.

mod common;

use common::{Caller, Outcome};
use lockstream::kernels::*;
use lockstream::{Matrix, bf16};

const HEADS: usize = 64;
const PAGES: usize = 32;
const PICKS: usize = 512;

fn select(caller: &mut Caller) -> Outcome<Vec<f32>> {
    let pages: Vec<i32> = (0..PAGES as i32).rev().collect();
    let last = PAGES * PAGE_TOKENS - 1;
    let rows = caller.lend("rows", 1, &Row::run(0, last..last + 1, &pages)?)?;
    let table = caller.lend("page table", PAGES, &pages)?;

    // Small integers have exact sums, so the card must pick just what the CPU picks, ties included.
    let whole = |value: f32| (3.0 * value).round();
    let layout = BlockLayout::new(RowFormat::KeyBf16, PAGE_TOKENS / INDEX_RATIO);
    let mut pool = vec![0; PAGES * layout.bytes()];
    for page in pool.chunks_mut(layout.bytes()) {
        (0..layout.rows).for_each(|row| layout.write(page, row, &caller.values(INDEX_DIM, whole)));
    }
    let keys = CacheRows::new(&caller.lend("keys", layout.bytes(), &pool)?, 0, layout)?;
    let heads = caller.values(HEADS * INDEX_DIM, |value| bf16::from_f32(whole(value)));
    let heads = caller.lend("queries", HEADS * INDEX_DIM, &heads)?;
    let weights = caller.values(HEADS, whole);
    let weights = caller.lend("head weights", HEADS, &weights)?;
    // Cosines and sines of no rotation. A model's come from `rope_table`.
    let rope = caller.lend("rope", ROPE_DIM, [[1.0, 0.0]; ROPE_DIM / 2].as_flattened())?;
    let mut picked: Matrix<i32> = caller.lend("picked", PICKS, &[0; PICKS])?;

    caller.replay(|recording| {
        let queries = IndexQueries::new(&heads, &weights, &rope);
        Ok(indexer_select(recording, &rows, queries, Paged::new(&table, &keys), &mut picked)?)
    })?;
    Ok(picked.download(&caller.device)?.into_iter().map(|key| key as f32).collect())
}

fn main() -> Outcome<()> {
    common::compare(select, 0.0)
}
