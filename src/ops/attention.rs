//! Sparse attention with a sink.

use std::ops::Range;

use lockstream_graphs::Read;

use super::cache_rows::{PagedRead, RowsRead};
use super::recording::{Launch, Node, optional};
use super::{CacheRows, Paged, Recording};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{self, AttentionOddsParams, AttentionValuesParams, KeyTile, OddsTile};
use crate::format::{Activation, BlockLayout, Family, HEAD_DIM, ROPE_DIM, Row, RowFormat, WINDOW};
use crate::reference;

const KEY_TILE: usize = params::KEY_TILE as usize;
const VALUE_WARPS: usize = 4;
/// The most scratch that odds take. More rows than fit are attended a slab at a time.
const ODDS_BYTES: usize = 512 << 20;

/// Everything that a layer's queries attend to.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub(crate) fresh: &'a CacheRows,
    pub(crate) ring: &'a CacheRows,
    pub(crate) entries: Option<Entries<'a>>,
    pub(crate) sinks: &'a Matrix<f32>,
}

#[derive(Clone, Copy)]
pub(crate) struct Entries<'a> {
    pub paged: Paged<'a>,
    pub picked: Option<&'a Matrix<i32>>,
}

impl<'a> Keys<'a> {
    /// The sliding window alone.
    ///
    /// | Operand | Holds |
    /// |---|---|
    /// | `fresh` | A block of one [`RowFormat::KvFp8`] row for each token of the step |
    /// | `ring` | A block of [`WINDOW`] such rows for each slot, from before this step. Position `p` is row `p % WINDOW` |
    /// | `sinks` | `[1, heads]`: one more logit for each head, which has no value |
    pub fn new(fresh: &'a CacheRows, ring: &'a CacheRows, sinks: &'a Matrix<f32>) -> Self {
        Self { fresh, ring, entries: None, sinks }
    }

    /// Adds compressed entries. `picked` has each row's choice of them, with -1 for none. Without
    /// it, every entry that the row can see counts.
    pub fn with_entries(self, paged: Paged<'a>, picked: Option<&'a Matrix<i32>>) -> Self {
        Self { entries: Some(Entries { paged, picked }), ..self }
    }
}

/// Records attention for queries as they were projected. Each head is normalised with `eps` and
/// rotated by `rope` on its way in, and rotated back on its way out.
///
/// `queries` and `out` are `[rows, heads * HEAD_DIM]`, and `rope` is from
/// [`rope_table`](super::rope_table). A cached vector is both key and value, for all heads.
pub fn sparse_attention<A: Activation>(
    rec: &mut Recording<A>,
    rows: &Matrix<Row>,
    queries: &Matrix<A>,
    keys: Keys<'_>,
    (rope, eps): (&Matrix<f32>, f32),
    out: &mut Matrix<A>,
) -> Result<()> {
    let call = Call { rows, queries, keys, rope, eps };
    if !rec.has_kernels() {
        return call.on_host(rec, out);
    }
    let (count, tiles) = (rows.rows(), call.tiles());
    let widths = [tiles * size_of::<KeyTile>(), tiles * call.head_tiles() * size_of::<OddsTile>()];
    let slabs = (count * (widths[0] + widths[1])).div_ceil(ODDS_BYTES).max(1);
    let slab = count.div_ceil(slabs).max(1);
    let mut scratch = widths.map(|width| rec.scratch("attention odds", slab, width));
    for first in (0..count.max(1)).step_by(slab) {
        let own = first..count.min(first + slab);
        call.odds(rec, own.clone(), &mut scratch)?;
        call.values(rec, own, &scratch, out)?;
    }
    Ok(())
}

struct Call<'a, A> {
    rows: &'a Matrix<Row>,
    queries: &'a Matrix<A>,
    keys: Keys<'a>,
    rope: &'a Matrix<f32>,
    eps: f32,
}

/// The reads that every node of a call declares. The second kernel reaches the caches too, through
/// the addresses that the first one leaves.
#[derive(Clone, Copy)]
struct Sources {
    rows: Read<Row>,
    rope: Read<f32>,
    sinks: Read<f32>,
    fresh: RowsRead,
    ring: RowsRead,
    paged: Option<PagedRead>,
    picked: Option<Read<i32>>,
}

impl<A: Activation> Call<'_, A> {
    fn heads(&self) -> usize {
        self.keys.sinks.cols()
    }

    fn head_tiles(&self) -> usize {
        self.heads().div_ceil(16)
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows.rows(), self.heads() * HEAD_DIM]
    }

    fn picked(&self) -> Option<&Matrix<i32>> {
        self.keys.entries.and_then(|entries| entries.picked)
    }

    /// The most tiles of keys that a row can have.
    fn tiles(&self) -> usize {
        let capacity = self.keys.entries.map_or(0, |entries| entries.paged.capacity());
        (WINDOW + self.picked().map_or(capacity, Matrix::cols)).div_ceil(KEY_TILE)
    }

    fn declare(&self, node: &mut Node<'_>) -> Result<Sources> {
        let (count, format, keys) = (self.rows.rows(), RowFormat::kv::<A>(), self.keys);
        let paged =
            keys.entries.map(|Entries { paged, .. }| paged.read(node, format, paged.ratio()));
        let picked =
            self.picked().map(|picked| node.read("picked", picked, [count, picked.cols()]));
        Ok(Sources {
            rows: node.read("rows", self.rows, [count, 1])?,
            rope: node.read("rope", self.rope, [count, ROPE_DIM])?,
            sinks: node.read("sinks", keys.sinks, [1, self.heads()])?,
            fresh: keys.fresh.read_fresh(node, format, count)?,
            ring: keys.ring.read(node, "ring", BlockLayout { format, rows: WINDOW })?,
            paged: paged.transpose()?,
            picked: picked.transpose()?,
        })
    }

    fn on_host(&self, rec: &mut Recording<A>, out: &mut Matrix<A>) -> Result<()> {
        let (eps, picks) = (self.eps, self.picked().map_or(0, Matrix::cols));
        let mut node = rec.joining_node("sparse_attention");
        let from = self.declare(&mut node)?;
        let queries = node.read("queries", self.queries, self.shape())?;
        let out = node.write("out", out, self.shape())?;
        node.host(move |m| {
            let entries = from.paged.map(|paged| {
                let (table, pages) = paged.view(m);
                reference::Entries {
                    table,
                    pages,
                    picked: from.picked.map(|all| (m.read(all), picks)),
                }
            });
            let keys = reference::Keys { window: (from.fresh.view(m), from.ring.view(m)), entries };
            let (rows, sinks, rope) = (m.read(from.rows), m.read(from.sinks), m.read(from.rope));
            reference::sparse_attention(
                rows,
                m.read(queries),
                &keys,
                sinks,
                rope,
                eps,
                m.write(out),
            );
        })
    }

    /// The numbers of head tiles that a block might take, largest first. More of them share the
    /// widening of a key, and fewer give more blocks.
    fn head_tile_choices(&self) -> impl Iterator<Item = usize> + Clone {
        [4, 2, 1].into_iter().filter(|&own| own <= self.head_tiles().next_power_of_two())
    }

    fn launch(&self, rows: usize, head_tiles: usize, across: usize, warps: usize) -> Launch {
        Launch::new([rows * self.head_tiles().div_ceil(head_tiles), across], 32 * warps)
            .define("HEADS", self.heads())
            .define("HEAD_TILES", head_tiles)
            .define("RATIO", self.keys.entries.map_or(0, |entries| entries.paged.ratio()))
            .define("PICKS", self.picked().map_or(0, Matrix::cols))
    }

    fn odds(
        &self,
        rec: &mut Recording<A>,
        own: Range<usize>,
        scratch: &mut [Matrix<u8>; 2],
    ) -> Result<()> {
        let (tiles, eps, resident_warps) = (self.tiles(), self.eps, 8 * rec.multiprocessors());
        let blocks = |head_tiles: usize| own.len() * self.head_tiles().div_ceil(head_tiles);
        // However long a row may grow, few have more than twenty tiles.
        let fills = |&head_tiles: &usize| blocks(head_tiles) * tiles.min(20) >= resident_warps;
        // Where there are too few tiles for that, each is shared by the four warps of a block.
        let crowded = self.head_tiles() > 1 && 2 * blocks(1) * tiles.min(20) > resident_warps;
        let few = (if crowded { 2 } else { 1 }, 4);
        let (head_tiles, sharers) =
            self.head_tile_choices().find(fills).map_or(few, |own| (own, 1));
        let warps = if head_tiles == 4 { 8 } else { 4 };
        let across = resident_warps * sharers / (blocks(head_tiles) * warps).max(1);
        let across = across.clamp(1, tiles.div_ceil(warps / sharers).min(40));

        let mut node = rec.joining_node("attention_odds");
        let from = self.declare(&mut node)?;
        let queries = node.read("queries", self.queries, self.shape())?;
        let [keys, odds] = scratch.each_mut().map(|matrix| node.write_bytes(matrix.buffer_mut()));
        let launch = self.launch(own.len(), head_tiles, across, warps);
        node.kernel(
            launch.define("SHARERS", sharers).shared(16 * head_tiles * (2 * HEAD_DIM + 48)),
            move |a| AttentionOddsParams {
                rows: a.read(from.rows),
                page_table: optional(a, from.paged.map(|paged| paged.table)),
                picked: optional(a, from.picked),
                queries: a.read(queries).cast(),
                rope: a.read(from.rope),
                fresh: a.read(from.fresh.bytes),
                ring: a.read(from.ring.bytes),
                pages: optional(a, from.paged.map(|paged| paged.pages.bytes)),
                keys: a.write(keys).cast(),
                odds: a.write(odds).cast(),
                fresh_stride: from.fresh.stride,
                ring_stride: from.ring.stride,
                page_stride: from.paged.map_or(0, |paged| paged.pages.stride),
                table_width: from.paged.map_or(0, |paged| paged.width as i32),
                first_row: own.start as i32,
                tiles: tiles as i32,
                eps,
            },
        )
    }

    fn values(
        &self,
        rec: &mut Recording<A>,
        own: Range<usize>,
        scratch: &[Matrix<u8>; 2],
        out: &mut Matrix<A>,
    ) -> Result<()> {
        // Decode has too few rows to fill the card, so a block's warps share a row's keys. That
        // shapes the result's bits, and so must not follow the batch.
        let splits = if rec.family() == Family::Decode { VALUE_WARPS } else { 1 };
        let across = |units: usize| HEAD_DIM / 16 / units * splits / VALUE_WARPS;
        // The most runs of 16 channels, and then the most heads, that give enough blocks.
        let fills = |&(head_tiles, units): &(usize, usize)| {
            let enough = rec.multiprocessors() * if units == 4 { 14 } else { 3 } / 8;
            own.len() * self.head_tiles().div_ceil(head_tiles) * across(units) >= enough
        };
        let choices = self.head_tile_choices().map(|head_tiles| (head_tiles, 4));
        let (head_tiles, units) = choices.chain([(1, 2)]).find(fills).unwrap_or((1, 1));
        let stages = [5, 3, 2][units.ilog2() as usize];
        // The kernel's `Stage` and `Memory`, which it asserts.
        let stage = 32 * KEY_TILE * units + head_tiles * size_of::<OddsTile>() + 2 * KEY_TILE;
        let handed = if splits > 1 { VALUE_WARPS } else { 1 } * head_tiles * units * 1024;
        let shared_bytes =
            (VALUE_WARPS * stages * stage).max(handed) + VALUE_WARPS * head_tiles * 128;
        let tiles = self.tiles();

        let mut node = rec.node("attention_values");
        let from = self.declare(&mut node)?;
        let [keys, odds] = scratch.each_ref().map(|matrix| node.read_bytes(matrix.buffer()));
        let out = node.write("out", out, self.shape())?;
        node.kernel(
            (self.launch(own.len(), head_tiles, across(units), VALUE_WARPS).shared(shared_bytes))
                .define("SPLITS", splits)
                .define("UNITS", units)
                .define("STAGES", stages),
            move |a| AttentionValuesParams {
                rows: a.read(from.rows),
                keys: a.read(keys).cast(),
                odds: a.read(odds).cast(),
                rope: a.read(from.rope),
                sink: a.read(from.sinks),
                out: a.write(out).cast(),
                first_row: own.start as i32,
                tiles: tiles as i32,
            },
        )
    }
}
