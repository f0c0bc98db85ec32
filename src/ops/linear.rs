//! Dense projections, and the norm between two of them.

use half::bf16;
use lockstream_graphs::Read;

use super::recording::{Launch, Node};
use super::tiling::{Tiling, Work};
use super::{Recording, Weights};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::Activation;
use crate::format::params::{LinearParams, RmsNormParams};
use crate::reference::{self, Epilogue};

/// Records `out = x * weights^T`, summed in float32.
///
/// If `x` is several times as wide as the weights, its columns are that many groups, and each
/// group meets its own equal share of the weights' rows.
pub fn linear<A: Activation, O: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    weights: &Weights,
    out: &mut Matrix<O>,
) -> Result<()> {
    project(rec, x, weights, Epilogue::Plain, out)
}

/// Records the SwiGLU of a gate and an up projection, the two halves of `weights`, clamped at `limit`.
pub fn swiglu<A: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    weights: &Weights,
    limit: f32,
    out: &mut Matrix<A>,
) -> Result<()> {
    project(rec, x, weights, Epilogue::Swiglu { limit }, out)
}

fn project<A: Activation, O: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    weights: &Weights,
    epilogue: Epilogue,
    out: &mut Matrix<O>,
) -> Result<()> {
    let (family, multiprocessors) = (rec.family(), rec.multiprocessors());
    let (shape, tokens, width) = (weights.shape(), x.rows(), x.cols());
    let mut node = rec.node("linear");
    node.require([shape.count, shape.halves] == [1, epilogue.halves()], || {
        format!("{epilogue:?} cannot use {} matrices of {} halves", shape.count, shape.halves)
    })?;
    node.require_multiple("the width of `x`", width, shape.inputs)?;
    let groups = width / shape.inputs;
    if groups > 1 {
        node.require(epilogue == Epilogue::Plain, || "a gated projection has no groups".into())?;
        node.require_multiple("the number of outputs", shape.outputs, 32 * groups)?;
    }
    let x = node.read("x", x, [tokens, width])?;
    let out = node.write("out", out, [tokens, shape.outputs])?;
    let packed = weights.declare(&mut node)?;
    let widener = weights.widener(packed);

    let work = Work { weights: shape, family, tokens, matrices: 1, groups, multiprocessors };
    let tiling = Tiling::choose(work);
    let launch = tiling.launch([tokens.div_ceil(tiling.block_tokens()), tiling.output_blocks()]);
    node.finish(
        launch.define("GROUPS", groups).define("OUTPUT", if O::EXACT { "float" } else { "bf16" }),
        move |a| LinearParams {
            weights: packed.packed(a),
            x: a.read(x).cast(),
            out: a.write(out).cast(),
            count: tokens as i32,
            limit: epilogue.limit(),
        },
        move |m| {
            let weights = widener.matrices(m)(0);
            reference::linear(m.read(x), width, weights, shape.inputs, epilogue, m.write(out));
        },
    )
}

/// The weights of an RMS normalisation.
pub struct Norm {
    /// One row.
    pub gains: Matrix<bf16>,
    pub eps: f32,
}

impl Norm {
    pub(super) fn declare(&self, node: &mut Node<'_>, width: usize) -> Result<(Read<bf16>, f32)> {
        node.require_multiple("the width", width, 32)?;
        Ok((node.read("norm", &self.gains, [1, width])?, self.eps))
    }
}

/// Records the normalisation of each row of `x`.
pub fn rms_norm<A: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    norm: &Norm,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (rows, width) = (x.rows(), x.cols());
    let mut node = rec.node("rms_norm");
    let x = node.read("x", x, [rows, width])?;
    let (norm, eps) = norm.declare(&mut node, width)?;
    let out = node.write("out", out, [rows, width])?;
    node.finish(
        Launch::over_rows(rows, width),
        move |a| RmsNormParams {
            x: a.read(x).cast(),
            norm: a.read(norm).cast(),
            out: a.write(out).cast(),
            eps,
        },
        move |m| reference::rms_norm(m.read(x), m.read(norm), eps, m.write(out)),
    )
}
