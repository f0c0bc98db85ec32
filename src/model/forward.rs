//! The forward pass, written once for both families and every device, as calls to ops.
//!
//! The calls stand in an order that is right on one stream. The scheduler moves what is off the
//! longest chain to others: the window, the compressors, the gates and the shared expert.

use std::collections::BTreeMap;
use std::ops::Range;

use lockstream_graphs::Plan;

use super::weights::{Attention, Compressors, Entrance, Mixture};
use super::{Config, Model};
use crate::cache::{Cache, Compressed, LayerParts};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::{
    Activation, Draw, HC_GATES, HEAD_DIM, INDEX_DIM, ROPE_DIM, Row, RowFormat, STREAMS,
};
use crate::ops::{
    self, CacheRows, IndexQueries, Keys, Paged, Pooling, Recording, Routing, Sum, Weights,
};

impl Model {
    /// Records one step over `rows`, which extends their requests' caches and leaves the logits of
    /// each draw's row in `logits`.
    pub fn forward<A: Activation>(
        &self,
        rec: &mut Recording<A>,
        (rows, draws): (&Matrix<Row>, &Matrix<Draw>),
        cache: &mut Cache,
        logits: &mut Matrix<f32>,
    ) -> Result<()> {
        let (count, hidden) = (rows.rows(), self.config.hidden_size);
        let mut tokens = rec.scratch("tokens", count, 1);
        ops::begin_step(rec, rows, &cache.last_drawn, &mut tokens, &mut cache.page_table)?;
        let mut streams = rec.scratch("streams", count, STREAMS * hidden);
        ops::embed(rec, &tokens, &self.embedding, &mut streams)?;

        let (config, table) = (&self.config, &cache.page_table);
        let mut pass =
            Pass { rec, config, rows, table, streams, pending: None, ropes: BTreeMap::new() };
        for (index, layer) in self.layers.iter().enumerate() {
            pass.sublayer(&layer.attention_entrance, |pass, x| {
                pass.attend(&layer.attention, x, cache.layer(index))
            })?;
            pass.sublayer(&layer.mixture_entrance, |pass, x| pass.mix(&layer.mixture, x, &tokens))?;
        }
        let (x, _) = pass.enter(&self.exit)?;

        let mut drawn_from = rec.scratch("head input", draws.rows(), hidden);
        ops::gather_draws(rec, draws, &x, &mut drawn_from)?;
        ops::linear(rec, &drawn_from, &self.head, logits)
    }

    /// Which nodes of a forward pass are a layer's. Each of its two sublayers begins with an
    /// entrance, and so does the exit.
    pub fn nodes_of_layer(plan: &Plan, layer: usize) -> Range<usize> {
        let mut entrances = (0..).filter(|&node| plan.node_name(node) == "hc_project").step_by(2);
        let mut next = |skipped| entrances.nth(skipped).expect("the range has no end");
        next(layer)..next(0)
    }
}

struct Pass<'a, A> {
    rec: &'a mut Recording<A>,
    config: &'a Config,
    rows: &'a Matrix<Row>,
    table: &'a Matrix<i32>,
    streams: Matrix<A>,
    /// The last sublayer's result and gates, which the next entrance writes back.
    pending: Option<(Sum<A>, Matrix<f32>)>,
    /// Rotation tables, by whether the layer compresses and by how far back they look.
    ropes: BTreeMap<(bool, usize), Matrix<f32>>,
}

impl<A: Activation> Pass<'_, A> {
    /// Scratch with a row for each token.
    fn scratch<T: bytemuck::Pod>(&mut self, name: &str, cols: usize) -> Matrix<T> {
        self.rec.scratch(name, self.rows.rows(), cols)
    }

    fn project<O: Activation>(
        &mut self,
        name: &str,
        x: &Matrix<A>,
        by: &Weights,
    ) -> Result<Matrix<O>> {
        let mut out = self.scratch(name, by.outputs());
        ops::linear(self.rec, x, by, &mut out)?;
        Ok(out)
    }

    /// Stacked projections of one input, of these widths; a width of zero gives none.
    fn project_parts<O: Activation>(
        &mut self,
        x: &Matrix<A>,
        by: &Weights,
        parts: &[(&str, usize)],
    ) -> Result<Vec<Matrix<O>>> {
        let present = parts.iter().filter(|(_, width)| *width > 0);
        let mut outs: Vec<_> = present.map(|&(name, width)| self.scratch(name, width)).collect();
        ops::linear_parts(self.rec, x, by, &mut outs)?;
        Ok(outs)
    }

    fn rope(&mut self, compressed: bool, back: usize) -> Result<Matrix<f32>> {
        if !self.ropes.contains_key(&(compressed, back)) {
            let mut table = self.scratch("rope", ROPE_DIM);
            let frequencies = self.config.rope_frequencies(compressed);
            ops::rope_table(self.rec, self.rows, frequencies, back, &mut table)?;
            self.ropes.insert((compressed, back), table);
        }
        Ok(self.ropes[&(compressed, back)].view(0..self.rows.rows()))
    }

    /// The normalised input behind an entrance, and the projection that it came from.
    fn enter(&mut self, entrance: &Entrance) -> Result<(Matrix<A>, Matrix<f32>)> {
        let hc = &entrance.connection;
        let (mut x, mut parts) =
            (self.scratch("input", hc.width()), self.scratch("parts", hc.parts()));
        let update = self.pending.as_ref().map(|(result, gates)| (result, gates));
        ops::hc_project(self.rec, hc, update, &mut self.streams, &mut parts)?;
        ops::hc_collapse(self.rec, hc, &self.streams, &parts, &entrance.norm, &mut x)?;
        Ok((x, parts))
    }

    fn sublayer(
        &mut self,
        entrance: &Entrance,
        body: impl FnOnce(&mut Self, &Matrix<A>) -> Result<Sum<A>>,
    ) -> Result<()> {
        let (x, parts) = self.enter(entrance)?;
        let mut gates = self.scratch("gates", HC_GATES);
        ops::hc_gates(self.rec, &entrance.connection, &parts, &mut gates)?;
        self.rec.join_early(&gates);
        self.pending = Some((body(self, &x)?, gates));
        Ok(())
    }

    fn attend(
        &mut self,
        weights: &Attention,
        x: &Matrix<A>,
        mut cache: LayerParts<CacheRows>,
    ) -> Result<Sum<A>> {
        let rope = self.rope(weights.compressors.is_some(), 0)?;
        let (rank, width) = (self.config.q_lora_rank, self.config.num_attention_heads * HEAD_DIM);
        let down =
            self.project_parts(x, &weights.down, &[("low-rank query", rank), ("kv", HEAD_DIM)])?;
        let mut normed = self.scratch("normed query", rank);
        ops::rms_norm(self.rec, &down[0], &weights.query_norm, &mut normed)?;
        let parts = [("queries", width), ("index queries", weights.query_up.outputs() - width)];
        let mut up = self.project_parts(&normed, &weights.query_up, &parts)?.into_iter();
        let (queries, index_queries) = (up.next().expect("there are heads"), up.next());

        let mut fresh = CacheRows::scratch(self.rec, RowFormat::kv::<A>(), self.rows.rows());
        ops::window_rows(self.rec, &down[1], &weights.kv_norm, &rope, &mut fresh)?;
        let picked = match &weights.compressors {
            Some(compressors) => {
                self.compress_and_select(compressors, x, index_queries, &mut cache)?
            }
            None => None,
        };

        let mut keys = Keys::new(&fresh, &cache.window, &weights.sinks);
        if let Some(entries) = &cache.entries {
            keys = keys.with_entries(Paged::new(self.table, &entries.pages), picked.as_ref());
        }
        let mut heads = self.scratch("heads", queries.cols());
        let rotation = (&rope, self.config.rms_norm_eps);
        ops::sparse_attention(self.rec, self.rows, &queries, keys, rotation, &mut heads)?;
        ops::keep_rows(self.rec, self.rows, &fresh, &mut cache.window)?;

        let low = self.project("low-rank output", &heads, &weights.out_down)?;
        Ok(Sum { terms: self.project("attention output", &low, &weights.out_up)?, extra: None })
    }

    /// Extends a layer's entries and index keys, and gives the entries that each row attends to if
    /// the layer picks among them.
    fn compress_and_select(
        &mut self,
        weights: &Compressors,
        x: &Matrix<A>,
        index_queries: Option<Matrix<A>>,
        cache: &mut LayerParts<CacheRows>,
    ) -> Result<Option<Matrix<i32>>> {
        let width = |pooling: &Pooling| 2 * pooling.bias.cols();
        let parts = [
            ("entry inputs", width(&weights.entries)),
            ("index key inputs", weights.index_keys.as_ref().map_or(0, width)),
            ("index head weights", index_queries.as_ref().map_or(0, |all| all.cols() / INDEX_DIM)),
        ];
        let projected = self.project_parts(x, &weights.projection, &parts)?;
        self.compress(
            &weights.entries,
            &projected[0],
            cache.entries.as_mut().expect("the layer compresses"),
        )?;
        let (Some(pooling), Some(cache), Some(mut heads)) =
            (&weights.index_keys, &mut cache.index_keys, index_queries)
        else {
            return Ok(None);
        };
        self.compress(pooling, &projected[1], cache)?;

        let rope = self.rope(true, 0)?;
        if cache.pages.layout().format == RowFormat::KeyFp8 {
            ops::index_query(self.rec, &rope, &mut heads)?;
        }
        let queries = IndexQueries { heads: &heads, weights: &projected[2], rope: &rope };
        let keys = Paged { table: self.table, pages: &cache.pages };
        let mut picked =
            self.scratch("picked entries", self.config.index_topk.min(keys.capacity()));
        ops::indexer_select(self.rec, self.rows, queries, keys, &mut picked)?;
        Ok(Some(picked))
    }

    fn compress(
        &mut self,
        pooling: &Pooling,
        projected: &Matrix<f32>,
        cache: &mut Compressed<CacheRows>,
    ) -> Result<()> {
        // An entry is rotated for the first position of the group that its row ends.
        let rope = self.rope(true, pooling.bias.rows() - 1)?;
        let fresh = CacheRows::of_matrix(projected);
        ops::compress(
            self.rec,
            self.rows,
            (&fresh, &cache.tail),
            pooling,
            &rope,
            &mut cache.pages,
        )?;
        ops::keep_rows(self.rec, self.rows, &fresh, &mut cache.tail)
    }

    fn mix(&mut self, weights: &Mixture, x: &Matrix<A>, tokens: &Matrix<i32>) -> Result<Sum<A>> {
        let Config { num_experts_per_tok: chosen, routed_scaling_factor, .. } = *self.config;
        let logits = self.project("router logits", x, &weights.router)?;
        let mut routing = Routing {
            ids: self.scratch("expert ids", chosen),
            shares: self.scratch("shares", chosen),
        };
        ops::route(
            self.rec,
            tokens,
            &logits,
            &weights.choice,
            routed_scaling_factor,
            &mut routing,
        )?;

        let mut hidden = self.scratch("shared activations", weights.shared_up.outputs());
        ops::swiglu(self.rec, x, &weights.shared_up, weights.experts.limit, &mut hidden)?;
        let shared = self.project("shared output", &hidden, &weights.shared_down)?;
        self.rec.join_early(&shared);

        // A padding row gets no experts and adds up stale memory, which reaches no other row.
        let mut terms = self.rec.scratch("expert results", self.rows.rows() * chosen, x.cols());
        ops::expert_results(self.rec, x, &routing, &weights.experts, &mut terms)?;
        Ok(Sum { terms, extra: Some(shared) })
    }
}
