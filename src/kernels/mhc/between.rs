//! All of mHC between two sublayers, in the launches that suit a step's family.

use super::residual::{PostMix, Residual, Sum};
use super::{HyperConnection, NewGates, hc_pre_mix, hc_project, hc_sinkhorn};
use crate::device::{Communicator, Matrix};
use crate::error::Result;
use crate::format::params::{HcGateLogitsParams, HcMixParams};
use crate::format::{Activation, Family, HC_GATES, HC_MULT, HC_SLICE};
use crate::kernels::comm::{GroupWrite, all_reduce};
use crate::kernels::gemm::{GemmInput, Norm};
use crate::kernels::launches::FEW_ROWS;
use crate::kernels::node::{Launch, descriptor, optional};
use crate::kernels::recording::Recording;

/// With more, a block of `hc_mix` would not have the registers for its weights.
const MOST_WARPS: usize = 8;

descriptor!(HcMix {
    width: usize,
    terms: usize,
    extra: bool,
    ranks: usize,
    separate: bool,
    norm: bool,
    norm_eps: bool
});
descriptor!(HcGateLogits { width: usize, n: usize, at_once: usize });

/// The blocks that share a token in `hc_mix`, if that kernel suits.
fn cluster_of<A: Activation>(rec: &Recording<A>, hc: &HyperConnection) -> Option<usize> {
    let slices = hc.width() / HC_SLICE;
    let cluster = (1..=8).rfind(|blocks| slices.is_multiple_of(*blocks)).expect("1 divides");
    let fits = (1..=MOST_WARPS).contains(&(slices / cluster));
    (rec.family() == Family::Decode && rec.has_kernels() && fits).then_some(cluster)
}

/// Records the post-mix if there is one, and the pre-mix that gives the next sublayer its `input`.
/// Returns the gates of that sublayer's own post-mix; the head has none.
///
/// In decode on a GPU, all that the sublayer waits for is one launch.
pub fn mix<A: Activation>(
    rec: &mut Recording<A>,
    (hc, norm): (&HyperConnection, &Norm),
    post_mix: Option<PostMix<'_, A>>,
    residual: &mut Matrix<A>,
    input: &mut dyn GemmInput<A>,
) -> Result<Option<Matrix<f32>>> {
    let (count, cluster) = (residual.rows(), cluster_of(rec, hc));
    let adds_over = |ranks: &Communicator| {
        let is_small = input.values().buffer().bytes() <= ranks.layout.one_shot;
        is_small && cluster.is_some_and(|cluster| count * cluster <= ranks.most_blocks)
    };
    let reduced;
    let mut post_mix = post_mix;
    if let Some(PostMix { result, gates, ranks: Some(ranks) }) = post_mix
        && !adds_over(ranks)
    {
        let mut terms = rec.scratch("sum over ranks", count, hc.width());
        all_reduce(rec, ranks, result, &mut terms)?;
        reduced = Sum { terms, extra: None };
        post_mix = Some(PostMix { result: &reduced, gates, ranks: None });
    }

    mix_residual(rec, hc, norm, Residual::InPlace { values: residual, post_mix }, input)
}

/// Records the same for any residual whose post-mix needs no all-reduce of its own.
pub fn mix_residual<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    norm: &Norm,
    mut residual: Residual<'_, A>,
    input: &mut dyn GemmInput<A>,
) -> Result<Option<Matrix<f32>>> {
    let count = residual.values().rows();
    let is_head = hc.projection.rows() == HC_MULT;
    let mut gates = (!is_head).then(|| rec.scratch("gates", count, HC_GATES));
    let mut due = gates.as_mut().map(NewGates::Joined);
    let mut partials = pre_mix(rec, hc, Some(norm), &mut residual, input, &mut due)?;
    if let Some(due) = due {
        rec.aside(count, |rec| make_gates(rec, hc, residual.values(), &mut partials, due))?;
    }
    Ok(gates)
}

/// Records the same on one rank and in one chain, with the next post-mix's `gates` where the caller
/// wants them. The head has none.
pub fn mix_into<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    norm: Option<&Norm>,
    mut residual: Residual<'_, A>,
    input: &mut Matrix<A>,
    mut gates: Option<NewGates<'_>>,
) -> Result<()> {
    let mut partials = pre_mix(rec, hc, norm, &mut residual, input, &mut gates)?;
    gates.map_or(Ok(()), |gates| make_gates(rec, hc, residual.values(), &mut partials, gates))
}

/// Returns the projection's partial sums, or room for them, for [`make_gates`]. In prefill it
/// takes the `gates`, and makes them itself.
fn pre_mix<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    norm: Option<&Norm>,
    residual: &mut Residual<'_, A>,
    input: &mut dyn GemmInput<A>,
    gates: &mut Option<NewGates<'_>>,
) -> Result<Matrix<f32>> {
    let mut partials = rec.scratch("partial sums", input.values().rows(), hc.partials());
    if let Some(cluster) = cluster_of(rec, hc) {
        hc_mix(rec, hc, norm, cluster, residual, &mut input.values().share())?;
    } else {
        let gates = gates.take_if(|_| rec.family() == Family::Prefill);
        hc_project(rec, hc, residual, &mut partials)?;
        hc_pre_mix(rec, hc, residual.values(), &partials, norm, input, gates)?;
    }
    Ok(partials)
}

fn make_gates<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    residual: &Matrix<A>,
    partials: &mut Matrix<f32>,
    gates: NewGates<'_>,
) -> Result<()> {
    let has_logits = cluster_of(rec, hc).is_some();
    // Nothing needs the gates until the sublayer ends, so the slower op waits for its long launch.
    let are_logits_slower = has_logits && (2..=FEW_ROWS).contains(&residual.rows());
    if has_logits {
        hc_gate_logits(rec, hc, residual, partials, are_logits_slower)?;
    }
    hc_sinkhorn(rec, hc, partials, gates)?;
    if !are_logits_slower {
        rec.hint_side_branch();
    }
    Ok(())
}

fn hc_mix<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    norm: Option<&Norm>,
    cluster: usize,
    residual: &mut Residual<'_, A>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, width, outputs) = (residual.values().rows(), hc.width(), hc.projection.rows());
    // Each cluster reads the weights, so beyond what the GPU holds at once, one takes several tokens.
    let clusters = count.div_ceil(count.div_ceil(3 * rec.multiprocessors() / cluster + 1).max(1));
    let ranks = match residual {
        Residual::InPlace { post_mix: Some(post_mix), .. } => post_mix.ranks,
        _ => None,
    };
    let mut node = rec.node("hc_mix");
    if ranks.is_some() {
        node = node.in_lockstep(out.buffer().bytes());
    }
    let mixing = hc.declare_mixing(&mut node, outputs)?;
    let weights = node.read("projection", &hc.projection, [outputs, HC_MULT * width])?;
    let norm = hc.declare_norm(&mut node, norm)?;
    let group = ranks.map(|ranks| GroupWrite::declare(&mut node, ranks)).transpose()?;
    let residual = residual.declare(&mut node, width)?;
    node.require(residual.own.is_none(), || "decode has no reduce-scatter".into())?;
    let out = node.write("out", out, [count, width])?;

    let (clusters, ranks) = ranks.map_or((clusters, 1), |ranks| (count, ranks.share.ranks));
    let descriptor = HcMix {
        width,
        terms: residual.each,
        extra: residual.extra.is_some(),
        ranks,
        separate: residual.is_separate(),
        norm: norm.gains.is_some(),
        norm_eps: norm.has_own_eps,
    };
    let launch = Launch::new([clusters * cluster, 1], width / 4 / cluster, descriptor);
    node.kernel(Launch { cluster, ..launch }, move |a| HcMixParams {
        weights: a.read(weights),
        scale: a.read(mixing.scale),
        base: a.read(mixing.base),
        norm: optional(a, norm.gains),
        outputs: optional(a, residual.terms),
        extra: optional(a, residual.extra),
        gates: optional(a, residual.gates),
        residual: residual.residual(a),
        out: a.write(out).cast(),
        group: group.as_ref().map_or(GroupWrite::ABSENT, |group| group.params(a)),
        count: count as i32,
        eps: mixing.eps,
        hc_eps: mixing.hc_eps,
        norm_eps: norm.eps,
        separate: residual.separate(a),
    })
}

fn hc_gate_logits<A: Activation>(
    rec: &mut Recording<A>,
    hc: &HyperConnection,
    residual: &Matrix<A>,
    partials: &mut Matrix<f32>,
    is_long: bool,
) -> Result<()> {
    let (count, width) = (residual.rows(), hc.width());
    // More outputs for a warp take fewer instructions. As spare blocks, it must need no more threads
    // and registers than its launch has: the experts' if it is long, and else a dense GEMM's.
    let (warps, n, at_once) = match count {
        _ if is_long => (4, 1, count.next_power_of_two()),
        ..=8 => (8, 2, count.min(2)),
        _ => (HC_GATES / 4, 4, 4),
    };
    let blocks = (width / HC_SLICE * HC_GATES / n).div_ceil(warps);
    // Each row of the grid reads all the weights, so there are no more than the GPU holds at once.
    let (fours, most) = (count.div_ceil(4), (3 * rec.multiprocessors() / blocks).max(1));
    let grid = [blocks, fours.div_ceil(fours.div_ceil(most).max(1))];
    let node = rec.node("hc_gate_logits");
    let mut node = if is_long { node.long() } else { node };
    let weights = node.read("projection", &hc.projection, [HC_MULT + HC_GATES, HC_MULT * width])?;
    let residual = node.read("residual", residual, [count, HC_MULT * width])?;
    let partials = node.write("partials", partials, [count, hc.partials()])?;
    let descriptor = HcGateLogits { width, n, at_once };
    node.kernel(Launch::new(grid, 32 * warps, descriptor), move |a| HcGateLogitsParams {
        weights: a.read(weights),
        residual: a.read(residual).cast(),
        partials: a.write(partials),
        count: count as i32,
    })
}
