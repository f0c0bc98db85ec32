//! The indexer's launches.

use crate::device::KernelSet;
use crate::format::RowFormat;
use crate::format::params::INDEX_DEAL_ROWS;
use crate::kernels::node::{Launch, descriptor};

/// Of a block that scores in decode.
pub const WARPS: usize = 4;
/// Eight warps score in prefill, and four fetch their keys.
const PREFILL_THREADS: usize = 384;
/// Fewer keys take less time than a block's queries do.
const SPLIT_KEYS: usize = 256;
/// Up to here a launch leaves half of each multiprocessor to its neighbours.
const FEW_ROWS: usize = 6;
/// The most scratch that scores take. More rows than fit take several launches.
const SCORE_BYTES: usize = 512 << 20;

descriptor!(pub Prefill { format: RowFormat, heads: usize, projected: bool, primitives: Option<KernelSet> });
descriptor!(pub Decode { format: RowFormat, heads: usize, projected: bool, topk: Option<usize> });
descriptor!(pub Mqa {
    format: RowFormat,
    heads: usize,
    projected: bool,
    page_size: usize,
    primitives: Option<KernelSet>,
    topk: Option<usize>,
});
descriptor!(pub TopK { topk: usize, ragged: Option<bool> });

impl Mqa {
    pub fn new(heads: usize, page_size: usize) -> Self {
        let format = RowFormat::KeyFp8;
        Self { format, heads, projected: false, page_size, primitives: None, topk: None }
    }
}

/// What a decode launch scores.
#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: usize,
    pub heads: usize,
    pub format: RowFormat,
    /// Whether the queries are as projected.
    pub projected: bool,
}

/// Whether one launch can score and select: its registers hold the heads, and its shared memory the
/// groups that the winners lie in.
pub fn fuses(heads: usize, topk: usize) -> bool {
    heads <= 64 && topk <= 1024
}

/// How many of the rows are scored before any is selected from.
pub fn rows_at_once(rows: usize, width: usize) -> usize {
    (SCORE_BYTES / (4 * width.max(1))).clamp(1, rows)
}

/// A mailbox saves a fence, which counts only in a short launch, and takes 16 KB for good.
pub fn has_mailboxes(rows: usize) -> bool {
    rows <= 32
}

/// Decode's scores, and with `topk` its selection too.
pub fn decode(shape: Shape, topk: Option<usize>, multiprocessors: usize) -> Launch<Decode> {
    let Shape { rows, heads, format, projected } = shape;
    dealt(rows, Decode { format, heads, projected, topk }, multiprocessors)
}

/// The grid whose blocks `dealer.cuh` deals to the rows.
pub fn dealt<D>(rows: usize, descriptor: D, multiprocessors: usize) -> Launch<D> {
    let dealt = rows.min(INDEX_DEAL_ROWS as usize);
    let blocks = multiprocessors.max(dealt) * if rows <= FEW_ROWS { 1 } else { 2 };
    let grid = [blocks, rows.div_ceil(INDEX_DEAL_ROWS as usize)];
    Launch::new(grid, 32 * WARPS, descriptor)
}

/// A block's rows share their keys, and it has a multiprocessor to itself. Where the blocks would
/// leave over a tenth of those idle, several take the same rows and split their keys.
pub fn prefill<D>(
    [rows, width]: [usize; 2],
    primitives: Option<KernelSet>,
    descriptor: D,
    multiprocessors: usize,
) -> Launch<D> {
    // `PrefillIndexer::ROWS`: with SM120's instructions a warp's registers hold two rows' queries.
    let blocks =
        rows.div_ceil(if matches!(primitives, None | Some(KernelSet::Sm90)) { 8 } else { 16 });
    let most = (multiprocessors / blocks).max(8).min(width.div_ceil(SPLIT_KEYS));
    let busy_percent =
        |splits: usize| 100 * blocks * splits / (blocks * splits).next_multiple_of(multiprocessors);
    let splits = (1..=most).min_by_key(|&splits| 90usize.saturating_sub(busy_percent(splits)));
    Launch::new([blocks, splits.unwrap_or(1)], PREFILL_THREADS, descriptor)
}

/// Blocks share the pass over a long row, where there are multiprocessors to spare.
pub fn top_k(
    [rows, width]: [usize; 2],
    topk: usize,
    ragged: Option<bool>,
    multiprocessors: usize,
) -> Launch<TopK> {
    let most = if width > 1 << 15 { width / 8192 } else { 1 };
    // One block on each has too few loads in flight. With fewer than two for a row, it is faster whole.
    let blocks = if 2 * rows <= multiprocessors { 2 * multiprocessors / rows.max(1) } else { 1 };
    Launch::new([rows, blocks.min(most)], 256, TopK { topk, ragged })
}
