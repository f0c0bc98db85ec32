//! Dense projections.

use std::ptr::null_mut;

use lockstream_graphs::Addresses;

use super::config::{GemmConfig, Problem};
use super::norm::{Norm, rms_norm};
use super::quantise::{Activations, GemmInput, Quantised};
use super::reference::{self, Epilogue};
use super::ring::RingConfig;
use super::sm90::{self, LinearSm90, WgmmaConfig};
use super::weights::Weights;
use crate::device::{KernelSet, Matrix};
use crate::error::Result;
use crate::format::params::{LinearParams, NormLinearParams, ScaleStrides, ScaledLinearParams};
use crate::format::{Activation, Family, Rounding};
use crate::kernels::launches::FEW_ROWS;
use crate::kernels::node::descriptor;
use crate::kernels::recording::Recording;

/// A warp of `norm_linear` holds a whole row and its gains in registers.
const WIDEST_FUSED_NORM: usize = 2048;

descriptor!(Linear { gemm: GemmConfig, groups: usize, float32: bool, first: usize, second: usize });
descriptor!(LinearPrefill { gemm: RingConfig, float32: bool, first: usize, second: usize });

/// Records `out = x * weights^T`, summed in float32.
///
/// If `x` is several times as wide as the weights, its columns are that many groups, and each
/// group meets its own equal share of the weights' rows.
pub fn linear<A: Activation, O: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    weights: &Weights,
    out: &mut Matrix<O>,
) -> Result<()> {
    project(rec, x, None, weights, Epilogue::Plain, vec![out])
}

/// Records up to three projections of one input in one launch. Their weights lie on top of one
/// another, and each of `outs` takes as many of the rows as it is wide.
pub fn linear_parts<A: Activation, O: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    weights: &Weights,
    outs: &mut [Matrix<O>],
) -> Result<()> {
    project(rec, x, None, weights, Epilogue::Plain, outs.iter_mut().collect())
}

/// Records [`rms_norm`] and then [`linear_parts`]. A GPU takes a few decode rows through both in one
/// launch, with the same bits.
pub fn norm_linear<A: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    norm: &Norm,
    weights: &Weights,
    outs: &mut [Matrix<A>],
) -> Result<()> {
    let (shape, [rows, width]) = (weights.shape(), x.shape());
    let is_narrow = width == shape.inputs && width <= WIDEST_FUSED_NORM;
    if rec.family() == Family::Decode
        && rec.has_kernels()
        && is_narrow
        && (1..=FEW_ROWS).contains(&rows)
    {
        let gemm = GemmConfig::choose(Family::Decode, &dense_problem(rec, x, weights, None));
        // The prologue needs whole rows in a block.
        if gemm.cluster_splits == 1 && 32 * rows <= 2 * gemm.threads() {
            return project(rec, x, Some(norm), weights, Epilogue::Plain, Vec::from_iter(outs));
        }
    }
    let normed = rec.scratch("normed rows", rows, width);
    let mut normed = Quantised::new(rec, normed, &[weights]);
    rms_norm(rec, x, norm, &mut normed)?;
    linear_parts(rec, &normed, weights, outs)
}

/// Records the SwiGLU of a gate and an up projection, the two halves of `weights`, clamped at `limit`.
pub fn swiglu<A: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    weights: &Weights,
    limit: f32,
    out: &mut Matrix<A>,
) -> Result<()> {
    project(rec, x, None, weights, Epilogue::Swiglu { limit }, vec![out])
}

fn dense_problem<A: Activation>(
    rec: &Recording<A>,
    x: &Matrix<A>,
    weights: &Weights,
    primitives: Option<KernelSet>,
) -> Problem {
    let (weights, multiprocessors) = (weights.shape(), rec.multiprocessors());
    let groups = x.cols() / weights.inputs;
    Problem { weights, primitives, m: x.rows(), experts: None, groups, multiprocessors }
}

/// Only a kernel takes a `prologue`.
fn project<A: Activation, O: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    prologue: Option<&Norm>,
    weights: &Weights,
    epilogue: Epilogue,
    outs: Vec<&mut Matrix<O>>,
) -> Result<()> {
    let (family, shape, [tokens, width]) = (rec.family(), weights.shape(), x.values().shape());
    let is_sm90 = rec.scaled_set() == Some(KernelSet::Sm90);
    let takes_wgmma = is_sm90 && sm90::fits(shape, width / shape.inputs);
    let activations = if is_sm90 && !takes_wgmma {
        Activations::rounded(rec, x.values(), Rounding::None, shape.format, false)?
    } else {
        Activations::new(rec, x, weights)?
    };
    let problem = dense_problem(rec, x.values(), weights, activations.primitives());
    let mut node = rec.node(if prologue.is_some() { "norm_linear" } else { "linear" });
    node.require([shape.count, shape.halves] == [1, epilogue.halves()], || {
        format!("{epilogue:?} cannot use {} matrices of {} halves", shape.count, shape.halves)
    })?;
    node.require_multiple("the width of `x`", width, shape.inputs)?;
    let groups = problem.groups;
    if groups > 1 {
        let single = epilogue == Epilogue::Plain && outs.len() == 1;
        node.require(single, || "only a single plain projection has groups".into())?;
        node.require_multiple("the number of outputs", shape.outputs, 32 * groups)?;
    }
    let x = activations.declare(&mut node, [tokens, width])?;
    let widths: Vec<usize> = outs.iter().map(|out| out.cols()).collect();
    let aligned = widths.iter().rev().skip(1).all(|width| width.is_multiple_of(8));
    let outputs = shape.outputs;
    node.require(widths.len() <= 3 && aligned && widths.iter().sum::<usize>() == outputs, || {
        format!("{outputs} outputs cannot be cut into {widths:?}: at most twice, at multiples of 8")
    })?;
    let declare = |out: &mut Matrix<O>| node.write("out", out, [tokens, out.cols()]);
    let outs = outs.into_iter().map(declare).collect::<Result<Vec<_>>>()?;
    let packed = weights.declare(&mut node)?;
    let (host_weights, host_outs) = (weights.host_weights(packed), outs.clone());

    let (gemm, second) = (GemmConfig::choose(family, &problem), *widths.get(1).unwrap_or(&0));
    let mut descriptor = Linear { gemm, groups, float32: O::EXACT, first: widths[0], second };
    let params = move |a: &Addresses| LinearParams {
        weights: packed.packed(a),
        x: x.packed(a),
        out: std::array::from_fn(|i| outs.get(i).map_or(null_mut(), |&out| a.write(out).cast())),
        count: tokens as i32,
        limit: epilogue.limit(),
    };
    if takes_wgmma && node.is_kernel() {
        let (gemm, scale_strides) =
            (WgmmaConfig::choose(&problem), ScaleStrides { row: 0, block: 0 });
        let kernel = LinearSm90 { gemm, float32: O::EXACT, first: widths[0], second };
        return kernel.finish(node, &problem, move |a| ScaledLinearParams {
            linear: params(a),
            scale_strides,
        });
    }
    let is_prompt = family == Family::Prefill && node.is_kernel();
    if let Some(gemm) = RingConfig::choose(&problem).filter(|_| is_prompt) {
        node.op = "linear_prefill";
        let descriptor = LinearPrefill { gemm, float32: O::EXACT, first: widths[0], second };
        return node.kernel(RingConfig::launch(&problem, descriptor), params);
    }
    if let Some(norm) = prologue {
        let (norm, eps) = norm.declare(&mut node, width)?;
        descriptor.gemm = gemm.with_shared_rows();
        descriptor.gemm.shared_budget -= gemm.block_m * width * size_of::<A>();
        return node.kernel(gemm.launch(&problem, descriptor), move |a| NormLinearParams {
            linear: params(a),
            norm: a.read(norm).cast(),
            eps,
        });
    }
    node.finish(gemm.launch(&problem, descriptor), params, move |m| {
        let mut weights = host_weights.matrices(m)(0);
        for (&out, outputs) in host_outs.iter().zip(&widths) {
            let part = weights.split_off(..shape.halves * outputs * shape.inputs).expect("checked");
            let tokens = reference::Rows { values: m.read(x.x), width, rounding: x.rounding };
            reference::linear(tokens, part, shape.inputs, epilogue, m.write(out));
        }
    })
}
