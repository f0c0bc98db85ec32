//! The indexer's scores and top-k, on the tensors that DeepGEMM's and SGLang's kernels take.

use bytemuck::Pod;

use super::argument::Argument;
use super::call::Call;
use super::devices::Mode;
use super::operands::{Operands, Strided};
use super::tensor::{DType, Tensor};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::{INDEX_DIM, RowFormat};
use crate::kernels::indexer::{
    BlockTable, KeyPages, MAX_SCORES, MAX_TOPK, MqaInputs, PAGE_SIZES, StridedRows, TopkIndices,
    mqa_logits, mqa_select, topk_transform,
};
use crate::kernels::require;

/// The indexer's scores, as DeepGEMM's `fp8_paged_mqa_logits` gives them: a key's scale, times the
/// weighted sum over heads of the positive part of query times key.
///
/// | Tensor | Type and shape |
/// |---|---|
/// | `q` | E4M3 `[batch, next_n, heads, 128]`. Its rows are the `batch * next_n` queries |
/// | `kv_cache` | `uint8` `[pages, page_size, 1, 132]`. A page has 32, 64 or 128 keys in E4M3, and then a float32 scale for each. Pages may be any multiple of 16 bytes apart |
/// | `weights` | float32 `[rows, heads]`, with the queries' scales and any normalisation in them |
/// | `context_lens` | int32 `[batch, next_n]` or `[rows]`: the keys that each row sees |
/// | `block_table` | int32 `[batch, pages]` |
/// | `logits` | float32 `[rows, max_context_len]` |
///
/// **Logits beyond a row's length are left as they are.** A negative length counts as zero, and one
/// beyond `logits` or `block_table` as far as both reach. The pool's last page stands in for one that
/// it lacks. The rows of those two tensors may have any stride, at no cost.
///
/// Products are exact in every mode. In prefill, adjacent rows with the same pages share their keys,
/// whether they are one entry of the batch or several.
pub fn indexer_scores(
    mode: Mode,
    q: &Tensor,
    kv_cache: &Tensor,
    weights: &Tensor,
    context_lens: &Tensor,
    block_table: &Tensor,
    logits: &Tensor,
) -> Result<Call> {
    let tensors = [
        ("q", Some(q)),
        ("kv_cache", Some(kv_cache)),
        ("weights", Some(weights)),
        ("context_lens", Some(context_lens)),
        ("block_table", Some(block_table)),
        ("logits", Some(logits)),
    ];
    Call::new("indexer_scores", mode, tensors, (), record_scores)
}

/// The exact top-k of each row's first `lengths[row]` scores, with SGLang's page transform.
///
/// | Tensor | Type and shape |
/// |---|---|
/// | `scores` | float32 `[rows, max_context_len]`. Rows at multiples of 16 bytes are read fastest |
/// | `lengths` | int32 `[batch, next_n]` or `[rows]`, bounded as in [`indexer_scores`] |
/// | `page_table` | int32 `[batch, pages]` or `[rows, pages]` |
/// | `indices`, `raw_indices` | int32 `[rows, k]`, with `k` up to 4,096 |
///
/// `raw_indices` get the positions in ascending order, and then -1. Of equal scores the lower position
/// wins, and NaN ranks below every number. `indices` get
/// `page_table[position / page_size] * page_size + position % page_size` for each, or -1 if that is
/// negative or beyond int32. Without a table they get the positions, and `page_size` is not used.
pub fn indexer_topk(
    scores: &Tensor,
    lengths: &Tensor,
    page_table: Option<&Tensor>,
    page_size: usize,
    indices: &Tensor,
    raw_indices: Option<&Tensor>,
) -> Result<Call> {
    let tensors = [
        ("scores", Some(scores)),
        ("lengths", Some(lengths)),
        ("page_table", page_table),
        ("indices", Some(indices)),
        ("raw_indices", raw_indices),
    ];
    Call::new("indexer_topk", Mode::Decode, tensors, page_size, record_topk)
}

/// What [`indexer_scores`] and [`indexer_topk`] give, with `block_table` as the page table.
///
/// The logits lie in the workspace: a row as wide as `block_table` reaches, and up to 512 MiB in all.
/// A row with no more than `k` keys is not scored. In decode, with up to 64 heads, `k` up to 1,024
/// and over 2^18 logits, one launch does both, after one that clears its counters.
#[allow(clippy::too_many_arguments, reason = "they are the callers' own")]
pub fn indexer_select(
    mode: Mode,
    q: &Tensor,
    kv_cache: &Tensor,
    weights: &Tensor,
    context_lens: &Tensor,
    block_table: &Tensor,
    indices: &Tensor,
    raw_indices: Option<&Tensor>,
) -> Result<Call> {
    let tensors = [
        ("q", Some(q)),
        ("kv_cache", Some(kv_cache)),
        ("weights", Some(weights)),
        ("context_lens", Some(context_lens)),
        ("block_table", Some(block_table)),
        ("indices", Some(indices)),
        ("raw_indices", raw_indices),
    ];
    Call::new("indexer_select", mode, tensors, (), record_select)
}

fn record_scores(operands: &mut Operands, arguments: [Argument; 6], (): ()) -> Result<()> {
    let [inputs @ .., logits] = &arguments;
    let checked = Checked::new(operands, inputs)?;
    let (inputs, [_, width]) = (checked.inputs(), logits.sizes(["rows", "max_context_len"])?);
    let mut out = strided_rows(operands, logits, DType::F32, [checked.rows(), width])?;
    logits.require_writable()?;
    let capacity = width.min(inputs.table.capacity());
    require_capacity(logits, capacity)?;
    if checked.rows() * capacity == 0 {
        return Ok(());
    }
    mqa_logits(&mut operands.recording, inputs, 0, &mut out)
}

fn record_topk(operands: &mut Operands, arguments: [Argument; 5], page_size: usize) -> Result<()> {
    let [scores, lengths, page_table, indices, raw_indices] = &arguments;
    let [rows, width] = scores.sizes(["rows", "max_context_len"])?;
    let values = strided_rows(operands, scores, DType::F32, [rows, width])?;
    let [batch, next_n] = match *lengths.shape()? {
        [batch, next_n] if batch * next_n == rows => [batch, next_n],
        _ => [rows, 1],
    };
    let counts = read_lengths(operands, lengths, [batch, next_n])?;
    let mut paging = None;
    if page_table.is_given() {
        require("indexer_topk", (1..=i32::MAX as usize).contains(&page_size), || {
            format!("`page_size` is {page_size} but must be from 1 to 2^31 - 1")
        })?;
        let [seen, pages] = page_table.sizes(["batch", "pages"])?;
        let [batch, next_n] = if seen == rows { [rows, 1] } else { [batch, next_n] };
        paging = Some((strided_rows(operands, page_table, DType::I32, [batch, pages])?, next_n));
    }
    let table =
        paging.as_ref().map(|(entries, next_n)| BlockTable::new(entries, page_size, *next_n));
    require_capacity(scores, table.map_or(width, |table| width.min(table.capacity())))?;
    let mut out = write_indices(operands, indices, raw_indices, rows)?;
    if rows == 0 {
        return Ok(());
    }
    topk_transform(&mut operands.recording, &values, &counts, table, &mut out)
}

fn record_select(operands: &mut Operands, arguments: [Argument; 7], (): ()) -> Result<()> {
    let [inputs @ .., indices, raw_indices] = &arguments;
    let (checked, [.., block_table]) = (Checked::new(operands, inputs)?, inputs);
    require_capacity(block_table, checked.inputs().table.capacity())?;
    let mut out = write_indices(operands, indices, raw_indices, checked.rows())?;
    if checked.rows() == 0 {
        return Ok(());
    }
    mqa_select(&mut operands.recording, checked.inputs(), &mut out)
}

/// The tensors that scores are made from.
struct Checked {
    queries: Matrix<u8>,
    weights: Matrix<f32>,
    lengths: Matrix<i32>,
    table: StridedRows<i32>,
    next_n: usize,
    pool: Strided,
    pages: usize,
    page_size: usize,
}

impl Checked {
    fn new(operands: &mut Operands, arguments: &[Argument; 5]) -> Result<Self> {
        let [q, kv_cache, weights, context_lens, block_table] = arguments;
        let [batch, next_n, heads, _] = q.sizes(["batch", "next_n", "heads", "128"])?;
        q.require(heads > 0, || "has no heads".into())?;
        let (rows, bytes) = (batch * next_n, [DType::E4M3, DType::U8]);
        let queries = operands.read(q, &bytes, [&[batch, next_n], &[heads, INDEX_DIM]])?;

        let [pages, page_size, _, _] = kv_cache.sizes(["pages", "page_size", "1", "132"])?;
        kv_cache.require(pages > 0, || "has no pages".into())?;
        kv_cache.require(PAGE_SIZES.contains(&page_size), || {
            format!("has pages of {page_size} keys, but they must have one of {PAGE_SIZES:?}")
        })?;
        let key_bytes = RowFormat::KeyFp8.data_bytes() + RowFormat::KeyFp8.scale_bytes();
        let pool =
            operands.strided(kv_cache, &bytes, [&[pages], &[page_size, 1, key_bytes]], 16)?;

        let [_, table_width] = block_table.sizes(["batch", "pages"])?;
        Ok(Self {
            queries,
            weights: operands.read(weights, &[DType::F32], [&[rows], &[heads]])?,
            lengths: read_lengths(operands, context_lens, [batch, next_n])?,
            table: strided_rows(operands, block_table, DType::I32, [batch, table_width])?,
            next_n,
            pool,
            pages,
            page_size,
        })
    }

    fn rows(&self) -> usize {
        self.queries.rows()
    }

    fn inputs(&self) -> MqaInputs<'_> {
        let Strided { memory, row_stride } = &self.pool;
        MqaInputs {
            queries: &self.queries,
            weights: &self.weights,
            lengths: &self.lengths,
            table: BlockTable::new(&self.table, self.page_size, self.next_n),
            pages: KeyPages { memory, count: self.pages, stride: *row_stride },
        }
    }
}

/// Takes `[batch, next_n]`, or the same in one dimension.
fn read_lengths(
    operands: &mut Operands,
    lengths: &Argument,
    [batch, next_n]: [usize; 2],
) -> Result<Matrix<i32>> {
    let rows = batch * next_n;
    let counts = match lengths.shape()?.len() {
        2 => operands.read::<i32>(lengths, &[DType::I32], [&[batch], &[next_n]])?,
        _ => operands.read(lengths, &[DType::I32], [&[rows], &[]])?,
    };
    Ok(Matrix::over(counts.buffer().slice(0..rows * size_of::<i32>()), rows, 1))
}

fn strided_rows<T: Pod>(
    operands: &Operands,
    argument: &Argument,
    dtype: DType,
    [rows, cols]: [usize; 2],
) -> Result<StridedRows<T>> {
    let Strided { memory, row_stride } =
        operands.strided(argument, &[dtype], [&[rows], &[cols]], size_of::<T>())?;
    let stride = row_stride / size_of::<T>();
    argument.require(i32::try_from(stride).is_ok(), || {
        argument.unfit_strides("have its rows less than 2^31 elements apart")
    })?;
    Ok(StridedRows::new(&memory, [rows, cols], stride, argument.alignment() >= 16))
}

fn require_capacity(argument: &Argument, keys: usize) -> Result<()> {
    argument.require(keys <= MAX_SCORES, || {
        format!("lets a row have {keys} keys, but a row may have {MAX_SCORES}")
    })
}

fn write_indices(
    operands: &mut Operands,
    indices: &Argument,
    raw_indices: &Argument,
    rows: usize,
) -> Result<TopkIndices> {
    let [_, topk] = indices.sizes(["rows", "k"])?;
    indices.require((1..=MAX_TOPK).contains(&topk), || {
        format!("has {topk} columns, but must have from 1 to {MAX_TOPK}")
    })?;
    let mut write = |argument| operands.write(argument, &[DType::I32], [&[rows], &[topk]]);
    let indices = write(indices)?;
    let raw = raw_indices.is_given().then(|| write(raw_indices)).transpose()?;
    Ok(TopkIndices { indices, raw })
}
