//! Hyper-connections: how a sublayer reads the four residual streams, and writes them back.

use lockstream_graphs::{HostMemory, Read};

use super::recording::{Launch, Node, optional};
use super::{Norm, Recording};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{HcCollapseParams, HcGatesParams, HcProjectParams};
use crate::format::{Activation, HC_GATES, HC_PARTS, HC_SLICE, STREAMS};
use crate::reference::{self, Mixing, Update};

/// One hyper-connection: 24 outputs and 3 scales around a sublayer, or 4 and 1 before the head.
pub struct HyperConnection {
    pub projection: Matrix<f32>,
    pub scale: Matrix<f32>,
    pub base: Matrix<f32>,
    pub eps: f32,
    pub hc_eps: f32,
    pub sinkhorn_rounds: usize,
}

impl HyperConnection {
    /// Channels in a stream.
    pub fn width(&self) -> usize {
        self.projection.cols() / STREAMS
    }

    /// The width of what [`hc_project`] leaves for each token.
    pub fn parts(&self) -> usize {
        self.width() / HC_SLICE * HC_PARTS
    }

    fn declare_mixing(&self, node: &mut Node<'_>, outputs: usize) -> Result<MixingRead> {
        node.require_multiple("the width", self.width(), HC_SLICE)?;
        Ok(MixingRead {
            scale: node.read("scale", &self.scale, [1, if outputs == STREAMS { 1 } else { 3 }])?,
            base: node.read("base", &self.base, [1, outputs.max(STREAMS)])?,
            width: self.width(),
            eps: self.eps,
            hc_eps: self.hc_eps,
        })
    }
}

#[derive(Clone, Copy)]
struct MixingRead {
    scale: Read<f32>,
    base: Read<f32>,
    width: usize,
    eps: f32,
    hc_eps: f32,
}

impl MixingRead {
    fn view<'a>(self, memory: &'a HostMemory<'_>) -> Mixing<'a> {
        let Self { scale, base, width, eps, hc_eps } = self;
        Mixing { scale: memory.read(scale), base: memory.read(base), width, eps, hc_eps }
    }
}

/// A sublayer's result, still in the terms that add up to it.
pub struct Sum<A> {
    /// The same number of adjacent rows for each token.
    pub terms: Matrix<A>,
    /// One more row for each token.
    pub extra: Option<Matrix<A>>,
}

/// Records the projection of the streams, left in `parts` for [`hc_collapse`] and [`hc_gates`].
///
/// `update` is the last sublayer's result with its gates. It is written back into the streams
/// first, in the same pass over them.
pub fn hc_project<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    update: Option<(&Sum<A>, &Matrix<f32>)>,
    streams: &mut Matrix<A>,
    parts: &mut Matrix<f32>,
) -> Result<()> {
    let (count, width, outputs) = (streams.rows(), hc.width(), hc.projection.rows());
    let multiprocessors = rec.multiprocessors();
    let mut node = rec.node("hc_project");
    node.require_multiple("the width", width, HC_SLICE)?;
    node.require(outputs < HC_PARTS, || format!("{outputs} outputs are more than 24"))?;
    let weights = node.read("projection", &hc.projection, [outputs, STREAMS * width])?;
    let each = update.map_or(0, |(sum, _)| sum.terms.rows() / count.max(1));
    let terms =
        update.map(|(sum, _)| node.read("terms", &sum.terms, [count * each, width])).transpose()?;
    let extra = update.and_then(|(sum, _)| sum.extra.as_ref());
    let extra = extra.map(|extra| node.read("extra", extra, [count, width])).transpose()?;
    let gates =
        update.map(|(_, gates)| node.read("gates", gates, [count, HC_GATES])).transpose()?;
    let streams = node.write("streams", streams, [count, STREAMS * width])?;
    let parts = node.write("parts", parts, [count, hc.parts()])?;

    // Two blocks fit an SM, and each reads its weights once however many tokens it walks over.
    let slices = width / HC_SLICE;
    let walkers = (2 * multiprocessors / slices).clamp(1, count.div_ceil(16));
    node.finish(
        (Launch::new([slices, walkers], HC_SLICE).define("WIDTH", width))
            .define("OUTPUTS", outputs)
            .define("TERMS", each)
            .define("EXTRA", u8::from(extra.is_some())),
        move |a| HcProjectParams {
            weights: a.read(weights),
            terms: optional(a, terms),
            extra: optional(a, extra),
            gates: optional(a, gates),
            streams: a.write(streams).cast(),
            parts: a.write(parts),
            count: count as i32,
        },
        move |m| {
            let update = terms.zip(gates).map(|(terms, gates)| Update {
                terms: m.read(terms),
                extra: extra.map(|extra| m.read(extra)),
                gates: m.read(gates),
            });
            reference::hc_project(m.read(weights), update, m.write(streams), m.write(parts), width);
        },
    )
}

/// Records a sublayer's input: the weighted sum of the streams, normalised.
pub fn hc_collapse<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    streams: &Matrix<A>,
    parts: &Matrix<f32>,
    norm: &Norm,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, width) = (streams.rows(), hc.width());
    let mut node = rec.node("hc_collapse");
    node.require(norm.eps == hc.eps, || format!("eps is both {} and {}", norm.eps, hc.eps))?;
    let mixing = hc.declare_mixing(&mut node, hc.projection.rows())?;
    let streams = node.read("streams", streams, [count, STREAMS * width])?;
    let parts = node.read("parts", parts, [count, hc.parts()])?;
    let (norm, eps) = norm.declare(&mut node, width)?;
    let out = node.write("out", out, [count, width])?;
    node.finish(
        Launch::over_rows(count, width),
        move |a| HcCollapseParams {
            streams: a.read(streams).cast(),
            parts: a.read(parts),
            scale: a.read(mixing.scale),
            base: a.read(mixing.base),
            norm: a.read(norm).cast(),
            out: a.write(out).cast(),
            eps,
            hc_eps: mixing.hc_eps,
        },
        move |m| {
            let (streams, parts) = (m.read(streams), m.read(parts));
            reference::hc_collapse(streams, parts, &mixing.view(m), m.read(norm), m.write(out));
        },
    )
}

/// Records the gates with which the next [`hc_project`] writes this sublayer's result back.
pub fn hc_gates<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    parts: &Matrix<f32>,
    gates: &mut Matrix<f32>,
) -> Result<()> {
    let (count, rounds) = (parts.rows(), hc.sinkhorn_rounds);
    let mut node = rec.node("hc_gates");
    let mixing = hc.declare_mixing(&mut node, STREAMS + HC_GATES)?;
    let parts = node.read("parts", parts, [count, hc.parts()])?;
    let gates = node.write("gates", gates, [count, HC_GATES])?;
    node.finish(
        Launch::new([count, 1], 32).define("WIDTH", hc.width()),
        move |a| HcGatesParams {
            parts: a.read(parts),
            scale: a.read(mixing.scale),
            base: a.read(mixing.base),
            gates: a.write(gates),
            eps: mixing.eps,
            hc_eps: mixing.hc_eps,
            rounds: rounds as i32,
        },
        move |m| reference::hc_gates(m.read(parts), &mixing.view(m), rounds, m.write(gates)),
    )
}
