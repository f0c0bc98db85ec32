//! The indexer on the tensors of DeepGEMM's paged MQA logits.

use std::ops::Range;
use std::ptr::null_mut;

use lockstream_graphs::{Addresses, HostMemory, Read, Write};

use super::config::{self, Mqa};
use super::reference;
use super::strided::{BlockTable, StridedRows, TableRead};
use super::topk::{MAX_SCORES, Meeting};
use super::transform::{TopkIndices, Transform, topk_transform};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{
    INDEX_GROUP, INDEX_MAILBOX, MqaKeys, MqaLogitsParams, MqaSelectParams,
};
use crate::format::{Activation, BlockLayout, Family, INDEX_DIM, RowFormat, count_on_device};
use crate::kernels::node::{Node, require};
use crate::kernels::recording::Recording;

/// A page holds whole tiles of keys, and a block's tiles fill whole pages.
pub const PAGE_SIZES: [usize; 3] = [32, 64, 128];

/// A pool of [`RowFormat::KeyFp8`] pages.
#[derive(Clone, Copy)]
pub struct KeyPages<'a> {
    /// From the first page's start to the last one's end, in any shape.
    pub memory: &'a Matrix<u8>,
    pub count: usize,
    /// In bytes.
    pub stride: usize,
}

/// Queries that are rotated and quantised, and the keys that each sees.
#[derive(Clone, Copy)]
pub struct MqaInputs<'a> {
    /// E4M3, `[rows, heads * INDEX_DIM]`.
    pub queries: &'a Matrix<u8>,
    /// `[rows, heads]`.
    pub weights: &'a Matrix<f32>,
    /// `[rows, 1]`.
    pub lengths: &'a Matrix<i32>,
    pub table: BlockTable<'a>,
    pub pages: KeyPages<'a>,
}

impl MqaInputs<'_> {
    fn descriptor(&self) -> Mqa {
        Mqa::new(self.weights.cols(), self.table.page_size)
    }

    /// Calls `record` with the inputs of some of the rows.
    fn with_rows<T>(&self, rows: Range<usize>, record: impl FnOnce(MqaInputs<'_>) -> T) -> T {
        record(MqaInputs {
            queries: &self.queries.view(rows.clone()),
            weights: &self.weights.view(rows.clone()),
            table: self.table.skip_rows(rows.start),
            lengths: &self.lengths.view(rows),
            pages: self.pages,
        })
    }
}

/// The declared operands of a launch that scores keys.
#[derive(Clone, Copy)]
struct Scoring {
    queries: Read<u8>,
    weights: Read<f32>,
    lengths: Read<i32>,
    table: TableRead,
    pages: Read<u8>,
    page_count: usize,
    page_stride: usize,
    scores: Write<f32>,
    score_stride: usize,
    rows: usize,
    capacity: usize,
    skip_up_to: usize,
}

impl Scoring {
    fn declare(
        node: &mut Node<'_>,
        MqaInputs { queries, weights, lengths, table, pages }: MqaInputs<'_>,
        skip_up_to: usize,
        scores: &mut StridedRows<f32>,
    ) -> Result<Self> {
        let (rows, heads, capacity) =
            (scores.rows, weights.cols(), scores.cols.min(table.capacity()));
        node.require(PAGE_SIZES.contains(&table.page_size), || {
            format!("pages have {} keys, but must have one of {PAGE_SIZES:?}", table.page_size)
        })?;
        let page_bytes = BlockLayout::new(RowFormat::KeyFp8, table.page_size).bytes();
        let KeyPages { memory, count, stride } = pages;
        let bytes = memory.buffer().bytes();
        node.require(
            count > 0 && stride.is_multiple_of(16) && (count - 1) * stride + page_bytes <= bytes,
            || {
                format!(
                    "{bytes} bytes are not {count} aligned pages of {page_bytes}, {stride} apart"
                )
            },
        )?;
        node.require((1..=MAX_SCORES).contains(&capacity), || {
            format!("a row may see {capacity} keys, but that must be from 1 to {MAX_SCORES}")
        })?;
        scores.require_stride(node, "logits")?;
        let score_shape = scores.memory.shape();
        Ok(Self {
            queries: node.read("queries", queries, [rows, heads * INDEX_DIM])?,
            weights: node.read("weights", weights, [rows, heads])?,
            lengths: node.read("lengths", lengths, [rows, 1])?,
            table: table.read(node, rows)?,
            pages: node.read_bytes(memory.buffer()),
            page_count: count,
            page_stride: stride,
            scores: node.write("logits", &mut scores.memory, score_shape)?,
            score_stride: scores.stride,
            rows,
            capacity,
            skip_up_to,
        })
    }

    fn params(&self, addresses: &Addresses) -> MqaLogitsParams {
        let lengths = addresses.read(self.lengths);
        let page_table = self.table.entries.address(addresses);
        MqaLogitsParams {
            keys: MqaKeys {
                lengths,
                page_table,
                pages: addresses.read(self.pages),
                page_stride: self.page_stride as i64,
                capacity: self.capacity as u32,
                last_page: count_on_device(self.page_count - 1),
                first_row: self.table.first_row as u32,
                next_n: self.table.next_n as u32,
                table_width: self.table.entries.stride as i32,
                skip_up_to: self.skip_up_to as i32,
                row_count: self.rows as i32,
            },
            early_lengths: lengths,
            early_page_table: page_table,
            queries: addresses.read(self.queries),
            head_weights: addresses.read(self.weights),
            scores: addresses.write(self.scores),
            score_width: self.score_stride as i32,
        }
    }

    /// Scores on the CPU, and gives each row's scores as far as its length.
    fn on_host<'a>(&self, memory: &'a HostMemory<'_>) -> Vec<&'a [f32]> {
        let (queries, weights) = (memory.read(self.queries), memory.read(self.weights));
        let (heads, pages_of) = (weights.len() / self.rows, self.table.on_host(memory));
        let pool = reference::KeyPool {
            bytes: memory.read(self.pages),
            page_size: self.table.page_size,
            page_stride: self.page_stride,
            last_page: self.page_count - 1,
        };
        let rows = memory.write(self.scores).chunks_mut(self.score_stride);
        let rows = rows.zip(memory.read(self.lengths)).enumerate();
        Vec::from_iter(rows.map(|(row, (scores, &length))| {
            let scores = &mut scores[..reference::bounded_length(length, self.capacity)];
            if scores.len() > self.skip_up_to {
                let query = &queries[row * heads * INDEX_DIM..][..heads * INDEX_DIM];
                let weights = &weights[row * heads..][..heads];
                reference::mqa_logits(query, weights, pool, pages_of(row), scores);
            }
            &*scores
        }))
    }
}

/// Records the first `lengths[row]` logits of each row, as far as `logits` and the table reach,
/// unless they number `skip_up_to` or fewer. The other places are left as they are.
pub fn mqa_logits<A: Activation>(
    rec: &mut Recording<A>,
    inputs: MqaInputs<'_>,
    skip_up_to: usize,
    logits: &mut StridedRows<f32>,
) -> Result<()> {
    let (is_prefill, multiprocessors) = (rec.family() == Family::Prefill, rec.multiprocessors());
    let descriptor = Mqa { primitives: rec.scaled_set(), ..inputs.descriptor() };
    let mut node = rec.node(if is_prefill { "mqa_logits_prefill" } else { "mqa_logits" });
    let scoring = Scoring::declare(&mut node, inputs, skip_up_to, logits)?;
    let launch = match is_prefill {
        true => config::prefill(
            [scoring.rows, scoring.capacity],
            descriptor.primitives,
            descriptor,
            multiprocessors,
        ),
        false => config::dealt(scoring.rows, descriptor, multiprocessors),
    };
    node.finish(launch, move |a| scoring.params(a), move |m| drop(scoring.on_host(m)))
}

/// Up to here, a launch of its own for top-k takes less time than one that clears the tickets.
const FEW_SCORES: usize = 1 << 18;

/// Records what [`mqa_logits`] and [`topk_transform`] give, in bounded scratch. In decode that is
/// one launch, unless a library's call has few scores.
pub fn mqa_select<A: Activation>(
    rec: &mut Recording<A>,
    inputs: MqaInputs<'_>,
    out: &mut TopkIndices,
) -> Result<()> {
    let (count, topk) = (inputs.lengths.rows(), out.indices.cols());
    let raw_rows = out.raw.as_ref().map_or(count, Matrix::rows);
    let counts = [inputs.queries.rows(), inputs.weights.rows(), out.indices.rows(), raw_rows];
    require("mqa_select", count > 0 && counts == [count; 4], || {
        format!("the queries, weights and indices have {counts:?} rows but `lengths` has {count}")
    })?;
    if inputs.table.capacity() == 0 {
        let no_scores = StridedRows::dense(&rec.scratch("index scores", count, 0));
        return topk_transform(rec, &no_scores, inputs.lengths, None, out);
    }
    // Each row of the groups' maxima is whole quads.
    let width = inputs.table.capacity().next_multiple_of(4 * INDEX_GROUP as usize);
    let is_brief = rec.clears_on_each_run() && count * width <= FEW_SCORES;
    let fuses =
        rec.family() == Family::Decode && config::fuses(inputs.weights.cols(), topk) && !is_brief;
    let at_once = config::rows_at_once(count, width);
    let scratch = rec.scratch("index scores", at_once, width);
    for first in (0..count).step_by(at_once) {
        let part = first..count.min(first + at_once);
        let mut scores = StridedRows::dense(&scratch.view(0..part.len()));
        let mut out = out.view(part.clone());
        inputs.with_rows(part, |inputs| {
            if fuses {
                return in_one_launch(rec, inputs, &mut scores, &mut out);
            }
            mqa_logits(rec, inputs, topk, &mut scores)?;
            topk_transform(rec, &scores, inputs.lengths, Some(inputs.table), &mut out)
        })?;
    }
    Ok(())
}

fn in_one_launch<A: Activation>(
    rec: &mut Recording<A>,
    inputs: MqaInputs<'_>,
    scores: &mut StridedRows<f32>,
    out: &mut TopkIndices,
) -> Result<()> {
    let (rows, topk) = (scores.rows, out.indices.cols());
    let descriptor = Mqa { topk: Some(topk), ..inputs.descriptor() };
    let launch = config::dealt(rows, descriptor, rec.multiprocessors());
    // Mailboxes and tickets lie together, so that a call which must clear them does so once.
    let mail = if config::has_mailboxes(rows) { rows * INDEX_MAILBOX as usize } else { 0 };
    let zeros = rec.zeroed("index mailboxes and tickets", mail + rows, 1)?;
    let meeting = Meeting::with_tickets(rec, zeros.view(mail..mail + rows), scores.cols);

    let mut node = rec.node("mqa_select");
    let scoring = Scoring::declare(&mut node, inputs, topk, scores)?;
    let transform = Transform::declare(&mut node, rows, Some(scoring.table), out)?;
    let (maxima, tickets) = meeting.declare(&mut node)?;
    let mailboxes =
        (mail > 0).then(|| node.write("mailboxes", &mut zeros.view(0..mail), [mail, 1]));
    let mailboxes = mailboxes.transpose()?;
    node.finish(
        launch,
        move |a| MqaSelectParams {
            scoring: scoring.params(a),
            maxima: a.write(maxima),
            tickets: a.write(tickets),
            mailboxes: mailboxes.map_or(null_mut(), |all| a.write(all)),
            transform: transform.params(a),
        },
        move |m| {
            let scores = scoring.on_host(m);
            transform.on_host(m, |row| scores[row]);
        },
    )
}
