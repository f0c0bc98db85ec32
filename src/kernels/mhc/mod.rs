//! Manifold-constrained hyper-connections (mHC): how a sublayer reads the four copies of the residual
//! (pre-mix), and writes its result back (post-mix).

mod between;
pub mod cases;
mod reference;
mod residual;

use std::ptr::{null, null_mut};

use half::bf16;
use lockstream_graphs::{Addresses, HostMemory, Read, Write};

use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{EmbedParams, HcPreMixParams, HcProjectParams, HcSinkhornParams};
use crate::format::{Activation, HC_GATES, HC_MULT, HC_PARTIALS, HC_SLICE};
use crate::kernels::gemm::quantise::{CodesWrite, Encodings};
use crate::kernels::gemm::{GemmInput, Norm};
use crate::kernels::node::{Launch, Node, descriptor, optional};
use crate::kernels::recording::Recording;
pub use between::{mix, mix_into, mix_residual};
use reference::Mixing;
use residual::CELLS;
pub use residual::{PostMix, Residual, SeparateGates, SeparatePostMix, Sum, hc_post_mix};

/// What the output gates reach in the model.
pub const POST_MULTIPLIER: f32 = 2.0;

descriptor!(HcProject {
    width: usize,
    n: usize,
    terms: usize,
    extra: bool,
    by_rank: bool,
    separate: bool
});
descriptor!(HcPreMix {
    width: usize,
    norm: bool,
    norm_eps: bool,
    gates: bool,
    separate: bool,
    encodings: Encodings
});
descriptor!(HcSinkhorn { width: usize, separate: bool });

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
    /// Channels in a copy of the residual.
    pub fn width(&self) -> usize {
        self.projection.cols() / HC_MULT
    }

    /// The width of what [`hc_project`] leaves for each token.
    pub fn partials(&self) -> usize {
        self.width() / HC_SLICE * HC_PARTIALS
    }

    fn declare_mixing(&self, node: &mut Node<'_>, outputs: usize) -> Result<MixingRead> {
        node.require_multiple("the width", self.width(), HC_SLICE)?;
        Ok(MixingRead {
            scale: node.read("scale", &self.scale, [1, if outputs == HC_MULT { 1 } else { 3 }])?,
            base: node.read("base", &self.base, [1, outputs.max(HC_MULT)])?,
            width: self.width(),
            eps: self.eps,
            hc_eps: self.hc_eps,
        })
    }

    fn declare_norm(&self, node: &mut Node<'_>, norm: Option<&Norm>) -> Result<NormRead> {
        let (gains, eps) = norm.map(|norm| norm.declare(node, self.width())).transpose()?.unzip();
        let eps = eps.unwrap_or(self.eps);
        Ok(NormRead { gains, eps, has_own_eps: eps != self.eps })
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

/// The norm that may follow a pre-mix.
#[derive(Clone, Copy)]
struct NormRead {
    gains: Option<Read<bf16>>,
    eps: f32,
    has_own_eps: bool,
}

/// Where [`hc_sinkhorn`] leaves the gates.
pub enum NewGates<'a> {
    /// In a row of [`HC_GATES`] for each token.
    Joined(&'a mut Matrix<f32>),
    /// `eps` takes the place of `hc_eps`, and `post_multiplier` that of [`POST_MULTIPLIER`].
    Separate { gates: &'a mut SeparateGates, eps: f32, post_multiplier: f32 },
}

impl NewGates<'_> {
    fn declare(
        self,
        node: &mut Node<'_>,
        hc: &HyperConnection,
        partials: &Matrix<f32>,
    ) -> Result<GatesWrite> {
        let (count, rounds) = (partials.rows(), hc.sinkhorn_rounds);
        let mut mixing = hc.declare_mixing(node, HC_MULT + HC_GATES)?;
        let partials = node.read("partials", partials, [count, hc.partials()])?;
        let (gates, comb, post_multiplier) = match self {
            Self::Joined(gates) => {
                (node.write("gates", gates, [count, HC_GATES])?, None, POST_MULTIPLIER)
            }
            Self::Separate { gates, eps, post_multiplier } => {
                mixing.hc_eps = eps;
                let post = node.write("post", &mut gates.post, [count, HC_MULT])?;
                (post, Some(node.write("comb", &mut gates.comb, [count, CELLS])?), post_multiplier)
            }
        };
        Ok(GatesWrite { mixing, partials, gates, comb, post_multiplier, rounds })
    }
}

/// What a launch that makes the gates has declared for them.
#[derive(Clone, Copy)]
struct GatesWrite {
    mixing: MixingRead,
    partials: Read<f32>,
    gates: Write<f32>,
    comb: Option<Write<f32>>,
    post_multiplier: f32,
    rounds: usize,
}

impl GatesWrite {
    const ABSENT: HcSinkhornParams = HcSinkhornParams {
        partials: null(),
        scale: null(),
        base: null(),
        gates: null_mut(),
        eps: 0.0,
        hc_eps: 0.0,
        rounds: 0,
        comb: null_mut(),
        post_multiplier: 0.0,
    };

    fn params(self, a: &Addresses) -> HcSinkhornParams {
        HcSinkhornParams {
            partials: a.read(self.partials),
            scale: a.read(self.mixing.scale),
            base: a.read(self.mixing.base),
            gates: a.write(self.gates),
            eps: self.mixing.eps,
            hc_eps: self.mixing.hc_eps,
            rounds: self.rounds as i32,
            comb: self.comb.map_or(null_mut(), |comb| a.write(comb)),
            post_multiplier: self.post_multiplier,
        }
    }

    /// On the CPU.
    fn make(self, m: &HostMemory<'_>) {
        let gates = m.write(self.gates);
        let of_tokens: Vec<_> = match self.comb {
            Some(comb) => gates.chunks_mut(HC_MULT).zip(m.write(comb).chunks_mut(CELLS)).collect(),
            None => gates.chunks_mut(HC_GATES).map(|all| all.split_at_mut(HC_MULT)).collect(),
        };
        let (partials, mixing, gates) =
            (m.read(self.partials), self.mixing.view(m), of_tokens.into_iter());
        reference::hc_sinkhorn(partials, &mixing, self.rounds, self.post_multiplier, gates);
    }
}

/// Records the projection of the residual, left in `partials` for [`hc_pre_mix`] and [`hc_sinkhorn`].
///
/// The residual's post-mix comes first, in the same pass.
pub fn hc_project<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    residual: &mut Residual<'_, A>,
    partials: &mut Matrix<f32>,
) -> Result<()> {
    let (count, width, outputs) = (residual.values().rows(), hc.width(), hc.projection.rows());
    let multiprocessors = rec.multiprocessors();
    let mut node = rec.node("hc_project");
    node.require_multiple("the width", width, HC_SLICE)?;
    node.require(outputs < HC_PARTIALS, || format!("{outputs} outputs are more than 24"))?;
    let weights = node.read("projection", &hc.projection, [outputs, HC_MULT * width])?;
    let residual = residual.declare(&mut node, width)?;
    let partials = node.write("partials", partials, [count, hc.partials()])?;

    // Two blocks fit an SM, and each reads its weights once however many tokens it walks over.
    let slices = width / HC_SLICE;
    let walkers = (2 * multiprocessors / slices).clamp(1, count.div_ceil(16));
    let (extra, separate) = (residual.extra.is_some(), residual.is_separate());
    let (terms, by_rank) = (residual.each, residual.own.is_some());
    let descriptor = HcProject { width, n: outputs, terms, extra, by_rank, separate };
    node.finish(
        Launch::new([slices, walkers], HC_SLICE, descriptor),
        move |a| HcProjectParams {
            weights: a.read(weights),
            outputs: optional(a, residual.terms),
            extra: optional(a, residual.extra),
            gates: optional(a, residual.gates),
            residual: residual.residual(a),
            partials: a.write(partials),
            count: count as i32,
            separate: residual.separate(a),
            own: optional(a, residual.own),
            rank: residual.rank as i32,
        },
        move |m| {
            reference::hc_project(m.read(weights), residual.updated(m), m.write(partials), width);
        },
    )
}

/// Records a sublayer's input: the weighted sum of the residual's copies, through any `norm`. The
/// same launch makes any `gates`, with the bits of [`hc_sinkhorn`].
pub fn hc_pre_mix<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    residual: &Matrix<A>,
    partials: &Matrix<f32>,
    norm: Option<&Norm>,
    input: &mut dyn GemmInput<A>,
    gates: Option<NewGates<'_>>,
) -> Result<()> {
    let (count, width) = (residual.rows(), hc.width());
    let mut node = rec.node("hc_pre_mix");
    let mixing = hc.declare_mixing(&mut node, hc.projection.rows())?;
    let residual = node.read("residual", residual, [count, HC_MULT * width])?;
    let out = node.write("out", &mut input.values().share(), [count, width])?;
    let codes = CodesWrite::declare(&mut node, input)?;
    let gates = gates.map(|gates| gates.declare(&mut node, hc, partials)).transpose()?;
    let partials = node.read("partials", partials, [count, hc.partials()])?;
    let norm = hc.declare_norm(&mut node, norm)?;
    let threads = Launch::over_rows(count, width).threads;
    let blocks = count + gates.map_or(0, |_| count.div_ceil(threads / 32));
    let descriptor = HcPreMix {
        width,
        norm: norm.gains.is_some(),
        norm_eps: norm.has_own_eps,
        gates: gates.is_some(),
        separate: gates.is_some_and(|gates| gates.comb.is_some()),
        encodings: codes.encodings,
    };
    node.finish(
        Launch::new([blocks, 1], threads, descriptor),
        move |a| HcPreMixParams {
            residual: a.read(residual).cast(),
            partials: a.read(partials),
            scale: a.read(mixing.scale),
            base: a.read(mixing.base),
            norm: optional(a, norm.gains),
            out: a.write(out).cast(),
            eps: mixing.eps,
            hc_eps: mixing.hc_eps,
            norm_eps: norm.eps,
            count: count as i32,
            quantised: codes.params(a),
            sinkhorn: gates.map_or(GatesWrite::ABSENT, |gates| gates.params(a)),
        },
        move |m| {
            let (residual, partials) = (m.read(residual), m.read(partials));
            let (mixing, gains) = (mixing.view(m), norm.gains.map(|gains| m.read(gains)));
            reference::hc_pre_mix(residual, partials, &mixing, gains, norm.eps, m.write(out));
            gates.inspect(|gates| gates.make(m));
        },
    )
}

/// Records the gates with which the next post-mix writes this sublayer's result back.
pub fn hc_sinkhorn<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    partials: &Matrix<f32>,
    gates: NewGates<'_>,
) -> Result<()> {
    let mut node = rec.node("hc_sinkhorn");
    let gates = gates.declare(&mut node, hc, partials)?;
    let descriptor = HcSinkhorn { width: hc.width(), separate: gates.comb.is_some() };
    let launch = Launch::new([partials.rows(), 1], 32, descriptor);
    node.finish(launch, move |a| gates.params(a), move |m| gates.make(m))
}

/// Records starting all four copies of each token's residual as its embedding.
pub fn embed<A: Activation>(
    rec: &mut Recording<A>,
    tokens: &Matrix<i32>,
    table: &Matrix<bf16>,
    residual: &mut Matrix<A>,
) -> Result<()> {
    let (count, width) = (tokens.rows(), table.cols());
    let mut node = rec.node("embed");
    node.require_multiple("the width", width, 8)?;
    let tokens = node.read("tokens", tokens, [count, 1])?;
    let table = node.read("table", table, table.shape())?;
    let residual = node.write("residual", residual, [count, HC_MULT * width])?;
    node.finish(
        Launch::over_rows(count, width),
        move |a| EmbedParams {
            tokens: a.read(tokens),
            table: a.read(table).cast(),
            residual: a.write(residual).cast(),
        },
        move |m| reference::embed(m.read(tokens), m.read(table), m.write(residual), width),
    )
}
