//! Sparse attention with a sink.

use std::ptr::null_mut;

use super::recording::{Launch, optional};
use super::{CacheRows, Paged, Recording};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{AttentionMergeParams, SparseAttentionParams};
use crate::format::{Activation, BlockLayout, Family, HEAD_DIM, ROPE_DIM, Row, RowFormat, WINDOW};
use crate::reference;

/// Floats in the kernel's `Partial`.
const PARTIAL: usize = HEAD_DIM + 4;

/// Everything that a layer's queries attend to.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    /// The step's own window rows.
    pub fresh: &'a CacheRows,
    /// Each slot's window from before this step.
    pub ring: &'a CacheRows,
    pub entries: Option<Entries<'a>>,
    /// One more logit for each head, which has no value.
    pub sinks: &'a Matrix<f32>,
}

#[derive(Clone, Copy)]
pub struct Entries<'a> {
    pub paged: Paged<'a>,
    /// Each row's choice of entries, -1 for none. Without it, every visible entry counts.
    pub picked: Option<&'a Matrix<i32>>,
}

/// Records attention for queries as they were projected. Each head is normalised with `eps` and
/// rotated by `rope` on its way in, and rotated back on its way out.
pub fn sparse_attention<A: Activation>(
    rec: &mut Recording<A>,
    rows: &Matrix<Row>,
    queries: &Matrix<A>,
    keys: Keys<'_>,
    (rope, eps): (&Matrix<f32>, f32),
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, heads) = (rows.rows(), keys.sinks.cols());
    // Decode has too few rows to fill the card, so a row's keys are split. The number of splits
    // shapes the result's bits, and so must not follow the batch.
    let splits = match rec.family() {
        Family::Decode if rec.has_kernels() => {
            if heads <= 16 {
                10
            } else {
                5
            }
        }
        _ => 1,
    };
    // Two tiles of heads share the widening of a key, but halve the number of blocks.
    let crowded = count * splits * heads.div_ceil(16) > rec.multiprocessors();
    let head_tiles = if heads > 16 && crowded { 2 } else { 1 };
    let mut partials =
        (splits > 1).then(|| rec.scratch("attention splits", count * heads, splits * PARTIAL));

    let format = RowFormat::kv::<A>();
    let ratio = keys.entries.map_or(0, |entries| entries.paged.ratio());
    let picked = keys.entries.and_then(|entries| entries.picked);
    let picks = picked.map_or(0, Matrix::cols);
    let mut node = rec.node("sparse_attention");
    let rows = node.read("rows", rows, [count, 1])?;
    let queries = node.read("queries", queries, [count, heads * HEAD_DIM])?;
    let turns = node.read("rope", rope, [count, ROPE_DIM])?;
    let sinks = node.read("sinks", keys.sinks, [1, heads])?;
    let fresh = keys.fresh.read_fresh(&mut node, format, count)?;
    let ring = keys.ring.read(&mut node, "ring", BlockLayout { format, rows: WINDOW })?;
    let paged =
        keys.entries.map(|entries| entries.paged.read(&mut node, format, ratio)).transpose()?;
    let picked = picked.map(|picked| node.read("picked", picked, [count, picks])).transpose()?;
    let (whole, parts) = match &mut partials {
        Some(partials) => {
            (None, Some(node.write("splits", partials, [count * heads, splits * PARTIAL])?))
        }
        None => (Some(node.write("out", out, [count, heads * HEAD_DIM])?), None),
    };
    node.finish(
        Launch::new([count * heads.div_ceil(16 * head_tiles), splits], HEAD_DIM / 2)
            .shared(shared_bytes(16 * head_tiles))
            .define("HEADS", heads)
            .define("HEAD_TILES", head_tiles)
            .define("SPLITS", splits)
            .define("RATIO", ratio)
            .define("PICKS", picks),
        move |a| SparseAttentionParams {
            rows: a.read(rows),
            page_table: optional(a, paged.map(|paged| paged.table)),
            picked: optional(a, picked),
            queries: a.read(queries).cast(),
            rope: a.read(turns),
            sink: a.read(sinks),
            fresh: a.read(fresh.bytes),
            ring: a.read(ring.bytes),
            pages: optional(a, paged.map(|paged| paged.pages.bytes)),
            out: whole.map_or(null_mut(), |out| a.write(out).cast()),
            partials: parts.map_or(null_mut(), |parts| a.write(parts)),
            fresh_stride: fresh.stride,
            ring_stride: ring.stride,
            page_stride: paged.map_or(0, |paged| paged.pages.stride),
            table_width: paged.map_or(0, |paged| paged.width as i32),
            eps,
        },
        move |m| {
            let entries = paged.map(|paged| {
                let (table, pages) = paged.view(m);
                reference::Entries { table, pages, picked: picked.map(|all| (m.read(all), picks)) }
            });
            let keys = reference::Keys { window: (fresh.view(m), ring.view(m)), entries };
            let (rows, queries) = (m.read(rows), m.read(queries));
            let out = m.write(whole.expect("the CPU does not split"));
            reference::sparse_attention(
                rows,
                queries,
                &keys,
                m.read(sinks),
                m.read(turns),
                eps,
                out,
            );
        },
    )?;
    partials.map_or(Ok(()), |partials| merge(rec, &partials, keys.sinks, rope, out))
}

/// The size of the kernel's `Memory`, which it asserts: 768 addresses of keys, and for each head
/// eight shares of its logits, its odds and eleven more floats.
fn shared_bytes(heads: usize) -> usize {
    768 * 16 + heads * (8 * 40 * 4 + 40 * 2 + 11 * 4)
}

fn merge<A: Activation>(
    rec: &mut Recording<A>,
    partials: &Matrix<f32>,
    sinks: &Matrix<f32>,
    rope: &Matrix<f32>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, heads, splits) = (rope.rows(), sinks.cols(), partials.cols() / PARTIAL);
    let mut node = rec.node("attention_merge");
    let partials = node.read("splits", partials, [count * heads, splits * PARTIAL])?;
    let sinks = node.read("sinks", sinks, [1, heads])?;
    let rope = node.read("rope", rope, [count, ROPE_DIM])?;
    let out = node.write("out", out, [count, heads * HEAD_DIM])?;
    node.finish(
        Launch::new([count * heads, 1], HEAD_DIM / 4)
            .define("HEADS", heads)
            .define("SPLITS", splits),
        move |a| AttentionMergeParams {
            partials: a.read(partials),
            rope: a.read(rope),
            sink: a.read(sinks),
            out: a.write(out).cast(),
        },
        |_| unreachable!("the CPU does not split"),
    )
}
