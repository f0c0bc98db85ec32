//! The FP8 projection on a caller's operands, whose scales no loader has checked.

use std::ptr::{null, null_mut};

use half::bf16;
use lockstream_graphs::{Addresses, HostMemory, Read, Write};

use super::config::{GemmConfig, Problem};
use super::dequantise::{Fp8Rows, dequantise, takes_only_powers};
use super::quantise::Activations;
use super::reference::{self, Epilogue, Rows};
use super::sm90::{self, LinearSm90, WgmmaConfig};
use super::weights::{MAX_GEMM_BYTES, StackShape};
use crate::device::{KernelSet, Matrix};
use crate::error::Result;
use crate::format::params::{
    LinearParams, PackedActivations, PackedWeights, ScaleStrides, ScaledLinearParams,
};
use crate::format::{Activation, Rounding, WeightFormat, from_ue8m0};
use crate::kernels::launches::FEW_ROWS;
use crate::kernels::node::{Node, descriptor, require};
use crate::kernels::recording::Recording;
use crate::kernels::vector::to_floats;

/// With more, a block's float32 scales could take shared memory that its pipeline needs.
pub const MAX_SCALED_INPUTS: usize = 1 << 16;
/// What a pipeline gives up of its shared memory, at most, for rows that its block dequantises.
const MOST_ROW_BYTES: usize = 16 << 10;

descriptor!(ScaledLinear {
    gemm: GemmConfig,
    weights: Format,
    fp8_rows: bool,
    float32: bool,
    first: usize,
    second: usize,
});

/// The types of `cuda/gemm/weight_formats.cuh`.
#[derive(Debug, Clone, Copy, serde::Serialize)]
enum Format {
    Fp8ByteScales,
    Fp8FloatScales,
}

/// A matrix of E4M3 values. Fill it before any plan runs, since kernels fetch it without waiting.
pub struct ScaledWeights {
    pub values: Matrix<u8>,
    pub scales: BlockScales,
}

/// One for each block of 128 x 128 weights. The last blocks may have fewer rows.
pub enum BlockScales {
    Ue8m0(Matrix<u8>),
    Float32(Matrix<f32>),
}

/// What [`scaled_linear`] multiplies.
#[derive(Clone, Copy)]
pub enum ScaledInput<'a> {
    Bf16(&'a Matrix<bf16>),
    Fp8(&'a Fp8Rows),
}

/// Records `out = x * weights^T`. With scales that are powers of two, it has the bits of
/// [`linear`](super::linear).
///
/// Any other scale costs each value at most one rounding to bf16, or counts as NaN where SM120's
/// instructions are in use. A weight's scale beyond 2^48 always counts as NaN.
pub fn scaled_linear<O: Activation>(
    rec: &mut Recording<bf16>,
    x: ScaledInput<'_>,
    weights: &ScaledWeights,
    out: &mut Matrix<O>,
) -> Result<()> {
    let [n, k] = weights.values.shape();
    let fits = (1..=MAX_SCALED_INPUTS).contains(&k) && (1..MAX_GEMM_BYTES).contains(&(n * k));
    require("scaled_linear", fits && k.is_multiple_of(128) && out.rows() > 0, || {
        format!("{} rows cannot be multiplied by weights of {:?}", out.rows(), [n, k])
    })?;
    let x = match x {
        ScaledInput::Bf16(x) => return of_bf16(rec, x, Rounding::Fp8, weights, out),
        ScaledInput::Fp8(x) => x,
    };
    let mut gemm = Gemm::new(rec, weights, out.rows(), weights.set_in(rec));
    if !(rec.has_kernels() && gemm.make_room_for_fp8_rows()) {
        let x = dequantise(rec, x)?;
        return of_bf16(rec, &x, Rounding::None, weights, out);
    }
    let mut node = rec.node("scaled_linear");
    let x = x.declare(&mut node, [out.rows(), k])?;
    let access = Access::declare(&mut node, weights, out)?;
    gemm.launch(node, access, true, move |a| access.params(a, x.packed(a), x.scale_strides))
}

/// `rounding` is what becomes of `x` where the block-scaled instructions are in use.
fn of_bf16<O: Activation>(
    rec: &mut Recording<bf16>,
    x: &Matrix<bf16>,
    rounding: Rounding,
    weights: &ScaledWeights,
    out: &mut Matrix<O>,
) -> Result<()> {
    let (k, is_block_scaled) = (weights.values.cols(), takes_only_powers(rec));
    let rounding = weights.set_in(rec).map_or(Rounding::None, |_| rounding);
    let x = Activations::rounded(rec, x, rounding, WeightFormat::Fp8, false)?;
    let gemm = Gemm::new(rec, weights, out.rows(), x.primitives());
    let mut node = rec.node("scaled_linear");
    let x = x.declare(&mut node, [out.rows(), k])?;
    let access = Access::declare(&mut node, weights, out)?;
    if node.is_kernel() {
        let strides = ScaleStrides { row: 0, block: 0 };
        return gemm.launch(node, access, false, move |a| access.params(a, x.packed(a), strides));
    }
    node.host(move |m| {
        let weights = access.dequantised(m, is_block_scaled);
        let x = Rows { values: m.read(x.x), width: k, rounding: x.rounding };
        reference::linear(x, &weights, k, Epilogue::Plain, m.write(access.out));
    })
}

impl ScaledWeights {
    fn shape(&self) -> StackShape {
        let [outputs, inputs] = self.values.shape();
        StackShape { format: WeightFormat::Fp8, count: 1, halves: 1, outputs, inputs }
    }

    /// The set that multiplies them by FP8 activations, if any.
    fn set_in(&self, rec: &Recording<bf16>) -> Option<KernelSet> {
        rec.scaled_set().filter(|&set| set != KernelSet::Sm90 || sm90::fits(self.shape(), 1))
    }
}

struct Gemm {
    problem: Problem,
    config: GemmConfig,
}

impl Gemm {
    fn new(
        rec: &Recording<bf16>,
        weights: &ScaledWeights,
        m: usize,
        primitives: Option<KernelSet>,
    ) -> Self {
        let (weights, multiprocessors) = (weights.shape(), rec.multiprocessors());
        let problem = Problem { weights, primitives, m, experts: None, groups: 1, multiprocessors };
        Self { problem, config: GemmConfig::choose(rec.family(), &problem) }
    }

    fn launch<O: Activation>(
        &self,
        node: Node<'_>,
        access: Access<O>,
        fp8_rows: bool,
        params: impl Fn(&Addresses) -> ScaledLinearParams + Send + Sync + 'static,
    ) -> Result<()> {
        let Self { problem, config } = self;
        if problem.primitives != Some(KernelSet::Sm90) {
            return node
                .kernel(config.launch(problem, access.descriptor(*config, fp8_rows)), params);
        }
        let format = match access.format {
            Format::Fp8ByteScales => sm90::Format::Fp8,
            Format::Fp8FloatScales => sm90::Format::Fp8FloatScales,
        };
        let gemm = WgmmaConfig { format, float_x_scales: fp8_rows, ..WgmmaConfig::choose(problem) };
        LinearSm90 { gemm, float32: O::EXACT, first: gemm.n, second: 0 }
            .finish(node, problem, params)
    }

    /// Whether the kernel can take FP8 rows itself. Many are better dequantised once for all blocks.
    fn make_room_for_fp8_rows(&mut self) -> bool {
        let Self { problem, config } = self;
        if config.primitives.is_some() || config.gemv.is_some() {
            *config = config.with_shared_rows();
            return true;
        }
        let bytes = config.block_m * config.k * size_of::<bf16>();
        let fits = !config.prefill && problem.m <= FEW_ROWS && bytes <= MOST_ROW_BYTES;
        if fits {
            config.shared_budget -= bytes;
        }
        fits
    }
}

/// A node's declared accesses to the weights and the result.
#[derive(Clone, Copy)]
struct Access<O> {
    format: Format,
    values: Read<u8>,
    scales: Read<u8>,
    out: Write<O>,
    rows: usize,
    k: usize,
}

impl<O: Activation> Access<O> {
    fn declare(node: &mut Node<'_>, weights: &ScaledWeights, out: &mut Matrix<O>) -> Result<Self> {
        let ([n, k], rows) = (weights.values.shape(), out.rows());
        let (format, shape, scales) = match &weights.scales {
            BlockScales::Ue8m0(all) => (Format::Fp8ByteScales, all.shape(), all.buffer()),
            BlockScales::Float32(all) => (Format::Fp8FloatScales, all.shape(), all.buffer()),
        };
        let due = WeightFormat::Fp8.scale_shape(n, k);
        node.require(shape == due, || format!("`scales` is {shape:?} but must be {due:?}"))?;
        let (values, scales) = (node.read_bytes(weights.values.buffer()), node.read_bytes(scales));
        Ok(Self { format, values, scales, out: node.write("out", out, [rows, n])?, rows, k })
    }

    fn descriptor(self, gemm: GemmConfig, fp8_rows: bool) -> ScaledLinear {
        let (weights, float32) = (self.format, O::EXACT);
        ScaledLinear { gemm, weights, fp8_rows, float32, first: gemm.n, second: 0 }
    }

    fn params(
        self,
        a: &Addresses,
        x: PackedActivations,
        scale_strides: ScaleStrides,
    ) -> ScaledLinearParams {
        let (values, scales) = (a.read(self.values), a.read(self.scales));
        let linear = LinearParams {
            weights: PackedWeights { values, scales, factors: null() },
            x,
            out: [a.write(self.out).cast(), null_mut(), null_mut()],
            count: self.rows as i32,
            limit: f32::INFINITY,
        };
        ScaledLinearParams { linear, scale_strides }
    }

    /// The weights, as the kernel multiplies by them.
    fn dequantised(self, memory: &HostMemory<'_>, is_block_scaled: bool) -> Vec<f32> {
        let (codes, bytes) = (memory.read(self.values), memory.read(self.scales));
        let scale = |row: usize, block: usize| {
            let at = row / 128 * (self.k / 128) + block;
            let scale = match self.format {
                Format::Fp8ByteScales => from_ue8m0(bytes[at]),
                Format::Fp8FloatScales => bytemuck::pod_read_unaligned(&bytes[4 * at..][..4]),
            };
            let scale = if is_block_scaled { reference::as_ue8m0(scale) } else { scale };
            if scale.abs() > from_ue8m0(WeightFormat::LARGEST_SCALE) { f32::NAN } else { scale }
        };
        let mut weights = vec![bf16::ZERO; codes.len()];
        reference::dequantise(codes, self.k, scale, &mut weights);
        to_floats(&weights)
    }
}
