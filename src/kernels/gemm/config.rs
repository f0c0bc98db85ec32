//! How a GEMM is cut into blocks and warps; `cuda/gemm/accumulators.cuh` explains the terms. The
//! main loops size their own pipelines, within a budget of shared memory.
//!
//! Only split-K shapes a result's bits, so it follows from the weights alone. Everything else follows
//! the batch and the GPU.

use super::weights::StackShape;
use crate::device::{KernelSet, MAX_SHARED_BYTES};
use crate::format::{Family, WeightFormat};
use crate::kernels::launches::FEW_ROWS;
use crate::kernels::node::{Launch, descriptor};

/// In prefill, `block_m` is a power of two in this range.
pub const PREFILL_BLOCK_M: [usize; 2] = [16, 128];
/// The blocks for each multiprocessor, where one takes many long tiles in turn. With a single one, a
/// multiprocessor that another stream holds would delay the whole launch by as long.
pub const WAVES: usize = 4;
/// Up to this many experts, a launch is over before it has found its stride.
pub const FEW_EXPERTS: usize = 12;
/// What decode's kernels keep in shared memory beside the GEMM's own.
const KERNEL_SHARED_BYTES: usize = 256;

/// The weights of one block of `Gemv`. With more blocks than SMs, memory would idle while they all
/// compute, and a pipeline is faster.
const GEMV_BLOCK_BYTES: usize = 64 << 10;

/// The work that one launch covers.
#[derive(Debug, Clone, Copy)]
pub struct Problem {
    pub weights: StackShape,
    /// The set whose block-scaled instructions take the activations; `None` if they are bf16.
    pub primitives: Option<KernelSet>,
    /// Rows of activations. For experts, those of a group, which one block takes.
    pub m: usize,
    /// Matrices that are expected to get any; `None` for a dense projection.
    pub experts: Option<usize>,
    /// Input groups, none of which a block may straddle.
    pub groups: usize,
    pub multiprocessors: usize,
}

impl Problem {
    /// Blocks that start early land unevenly on the SMs, so where they have more to do than to wait
    /// for their weights, it takes more of them to spread the work.
    fn enough_busy_blocks(&self) -> usize {
        self.multiprocessors * 7 / 5
    }
}

descriptor!(pub GemmConfig {
    prefill: bool, format: WeightFormat, n: usize, k: usize, gated: bool,
    block_m: usize, n_tiles: usize, n_warps: usize, m_warps: usize,
    cluster_splits: usize, warp_splits: usize, shared_budget: usize,
    ragged: bool, primitives: Option<KernelSet>, gemv: Option<Gemv>,
});

descriptor!(pub Gemv { octets: usize, ahead: usize, stages_x: bool });

impl GemmConfig {
    pub fn choose(family: Family, problem: &Problem) -> Self {
        let StackShape { format, halves, outputs, inputs, .. } = problem.weights;
        let smallest = Self {
            prefill: family == Family::Prefill,
            format,
            n: outputs,
            k: inputs,
            gated: halves == 2,
            block_m: problem.m.next_power_of_two(),
            n_tiles: 1,
            n_warps: 1,
            m_warps: 1,
            cluster_splits: 1,
            warp_splits: 1,
            shared_budget: MAX_SHARED_BYTES,
            ragged: problem.experts.is_some(),
            primitives: problem.primitives,
            gemv: None,
        };
        if smallest.prefill { smallest.for_prefill(problem) } else { smallest.for_decode(problem) }
    }

    fn for_prefill(self, problem: &Problem) -> Self {
        let block_m = self.block_m.clamp(PREFILL_BLOCK_M[0], PREFILL_BLOCK_M[1]);
        // Dequantising is shared by all the rows of a warp. Without it, a square warp loads the least.
        let (m_warps, heights): (_, &[_]) = match (self.primitives, block_m) {
            (Some(_), 128) => (2, &[(4, 2), (2, 2), (1, 2)]),
            _ => (1, &[(2, 8), (2, 4), (1, 4), (1, 2)]),
        };
        let enough = problem.multiprocessors * 2 / 3;
        let config = Self { block_m, m_warps, ..self }.tallest(heights, problem, enough);
        // So few outputs, as the router's, leave only the rows to spread over the GPU.
        let is_narrow =
            self.primitives.is_none() && problem.m > block_m && config.blocks(problem) < enough;
        if is_narrow { Self { block_m: 32, ..config } } else { config }
    }

    fn for_decode(self, problem: &Problem) -> Self {
        let (cluster_splits, warp_splits) = split_k(problem);
        let split = Self { cluster_splits, warp_splits, ..self };
        if let Some(config) = split.as_gemv(problem).or_else(|| split.with_square_warps(problem)) {
            return config;
        }
        // With many splits, a stage of more rows would leave no room for a second.
        let block_m = self.block_m.min(if warp_splits > 2 { 32 } else { 64 });
        // With eight splits, 32 rows leave room for two stages and 16 for four. That is worth
        // reading the weights twice as often, if SMs would otherwise be idle.
        let is_sparse = Self { block_m, ..self }.blocks(problem) <= problem.multiprocessors;
        let block_m = if warp_splits == 8 && is_sparse { block_m.min(16) } else { block_m };
        // More tiles share the loads of the activations; more warps shorten a lone token's wait.
        let heights: &[_] = match (problem.experts, warp_splits, block_m) {
            (Some(..=FEW_EXPERTS), ..=2, _) => &[(1, 2)],
            (Some(..=FEW_EXPERTS), ..) => &[(1, 1)],
            (Some(_), ..=2, _) => &[(4, 2), (2, 2), (1, 2)],
            (Some(_), ..) => &[(4, 1), (2, 1), (1, 1)],
            (None, ..=2, ..=8) => &[(1, 4), (1, 2)],
            (None, _, ..=8) => &[(1, 2), (1, 1)],
            (None, ..=2, _) => &[(2, 4), (2, 2), (1, 2)],
            // A taller block would have no room for a second stage either.
            (None, 8, 32) => &[(2, 1), (1, 1)],
            (None, ..) => &[(2, 2), (2, 1), (1, 1)],
        };
        let (sms, busy) = (problem.multiprocessors, problem.experts.is_some() || block_m > 8);
        let enough = if busy { problem.enough_busy_blocks() } else { sms * 2 / 3 };
        let config = Self { block_m, ..split }.tallest(heights, problem, enough);

        // With the whole budget, a block has its weights before its activations are ready. Where
        // blocks must share an SM anyway, smaller ones hide each other's start, and leave room for
        // the kernel that runs beside them.
        let (blocks, bytes) = (config.blocks(problem), problem.weights.matrix_bytes());
        let would_fill_the_gpu = blocks > sms && bytes.div_ceil(sms * MAX_SHARED_BYTES) == 2;
        let is_lone = block_m <= FEW_ROWS && would_fill_the_gpu;
        let budget = match problem.experts {
            Some(..=FEW_EXPERTS) => 30 << 10,
            // The compressors share a launch with `Gemv`, whose blocks are as large anyway.
            None if is_lone && self.format == WeightFormat::Bf16 => 72 << 10,
            None if is_lone => 40 << 10,
            None if would_fill_the_gpu && self.k <= 1024 => MAX_SHARED_BYTES / 2,
            _ if blocks > 2 * sms => MAX_SHARED_BYTES / 2,
            _ => MAX_SHARED_BYTES,
        };
        Self { shared_budget: budget - KERNEL_SHARED_BYTES, ..config }
    }

    /// The same sums with all of a block's weights in shared memory at once, if that suits.
    fn as_gemv(self, problem: &Problem) -> Option<Self> {
        let (m, bytes) = (problem.m, problem.weights.matrix_bytes());
        let (row_bytes, tiles) = (self.k * self.format.bits() / 8, self.k / 64 / self.warp_splits);
        let suits = problem.experts.is_none()
            && m <= FEW_ROWS
            && [WeightFormat::Bf16, WeightFormat::Fp8].contains(&self.format)
            && bytes <= problem.multiprocessors * GEMV_BLOCK_BYTES
            && self.cluster_splits == 1
            && tiles <= 32
            && tiles.is_multiple_of(2);
        let octets = if self.gated || 16 * row_bytes <= GEMV_BLOCK_BYTES { 2 } else { 1 };
        // Such short rows are the shared expert's, and must not swell the routed experts' blocks.
        let (is_short, is_fp8) = (self.k <= 512, self.format == WeightFormat::Fp8);
        // Dequantised weights leave registers for two blocks on an SM. The first projection, with its
        // few outputs, shares its launch with the compressors', and that takes three.
        let is_ahead = is_fp8 && octets == 2 && !is_short && (self.gated || self.n >= 2048);
        let most_threads = if is_short { 128 } else { 256 };
        // Several long rows in shared memory would leave room for fewer blocks.
        let stages_x = m == 1 || self.k < 2048;
        let gemv = Some(Gemv { octets, ahead: if is_ahead { 2 } else { 0 }, stages_x });
        let configs = [4, 2, 1].map(|n_warps| Self { block_m: m, n_warps, gemv, ..self });
        configs.into_iter().filter(|_| suits).find(|config| {
            let rows = 8 * octets * config.n_warps;
            let of_row = 2 * self.k + 16 + 4 * self.warp_splits * rows;
            let fits = rows * row_bytes + m * of_row + 8 * KERNEL_SHARED_BYTES <= MAX_SHARED_BYTES;
            let is_small = rows * row_bytes <= GEMV_BLOCK_BYTES && config.threads() <= most_threads;
            fits && config.keeps_groups(problem) && is_small
        })
    }

    /// The same sums by four warps of 64 rows and 64 outputs, which load the least for each product, if
    /// two such stages fit and the blocks fill the GPU.
    fn with_square_warps(self, problem: &Problem) -> Option<Self> {
        let (n_warps, shared_budget) =
            (4 / self.warp_splits, MAX_SHARED_BYTES - KERNEL_SHARED_BYTES);
        let config = Self { block_m: 64, n_tiles: 4, n_warps, shared_budget, ..self };
        let suits = problem.experts.is_none()
            && problem.m > 64
            && self.format.bits() == 8
            && matches!((self.cluster_splits, self.warp_splits), (1, 2 | 4))
            && config.keeps_groups(problem)
            && config.blocks(problem) >= problem.enough_busy_blocks();
        suits.then_some(config)
    }

    /// The same for a prologue that makes its rows in shared memory.
    pub fn with_shared_rows(self) -> Self {
        Self { gemv: self.gemv.map(|gemv| Gemv { stages_x: true, ..gemv }), ..self }
    }

    fn keeps_groups(&self, problem: &Problem) -> bool {
        problem.groups == 1 || (self.n / problem.groups).is_multiple_of(self.block_n())
    }

    /// The first of `heights`, each `n_tiles` and `n_warps`, that gives `enough` blocks; or the last.
    fn tallest(self, heights: &[(usize, usize)], problem: &Problem, enough: usize) -> Self {
        let configs = heights.iter().map(|&(n_tiles, n_warps)| Self { n_tiles, n_warps, ..self });
        let mut usable = configs.filter(|config| config.keeps_groups(problem));
        let tallest = usable.clone().find(|config| config.blocks(problem) >= enough);
        tallest.or_else(|| usable.next_back()).expect("a group has a multiple of 32 outputs")
    }

    fn block_n(&self) -> usize {
        let warp_rows = self.gemv.map_or(16 * self.n_tiles, |gemv| 8 * gemv.octets);
        warp_rows * self.n_warps / if self.gated { 2 } else { 1 }
    }

    fn grid(&self, problem: &Problem) -> [usize; 2] {
        let (along_m, along_n) =
            (problem.m.div_ceil(self.block_m), self.n.div_ceil(self.block_n()));
        problem.experts.map_or([along_m * self.cluster_splits, along_n], |groups| [along_n, groups])
    }

    fn blocks(&self, problem: &Problem) -> usize {
        self.grid(problem).iter().product()
    }

    pub fn threads(&self) -> usize {
        32 * self.n_warps * self.m_warps * self.warp_splits
    }

    /// The launch of a kernel whose `descriptor` has this GEMM in it.
    pub(in crate::kernels) fn launch<D>(&self, problem: &Problem, descriptor: D) -> Launch<D> {
        Launch {
            grid: self.grid(problem),
            threads: self.threads(),
            cluster: self.cluster_splits,
            descriptor,
        }
    }
}

/// Decode has too few rows to fill the GPU, so K is shared too: where a matrix has very few rows for
/// its K, among the blocks of a cluster, which costs most of a microsecond; and among a block's warps.
fn split_k(problem: &Problem) -> (usize, usize) {
    let StackShape { format, halves, outputs, inputs, .. } = problem.weights;
    let (blocks, warps) = match (problem.experts, halves * outputs, inputs) {
        (Some(_), _, ..=1024) | (None, 4096.., ..=1024) => (1, 2),
        (Some(_), ..) => (1, 4),
        (None, ..=512, 4096..) => (4, 4),
        (None, ..=4096, 8192..) => (2, 4),
        (None, ..=2048, _) if format == WeightFormat::Fp8 => (1, 8),
        _ => (1, 4),
    };
    // A block takes whole blocks of scales, and a warp whole k-tiles.
    let power_dividing = |value: usize| 1 << value.trailing_zeros();
    let blocks = power_dividing(inputs / 128).min(blocks);
    (blocks, power_dividing(inputs / blocks / 64).min(warps))
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn k_is_split_evenly_and_alike_for_every_batch_and_gpu(
        (format, experts) in proptest::sample::select(vec![
            (WeightFormat::Bf16, None), (WeightFormat::Fp8, None), (WeightFormat::Mxfp4, Some(6)), (WeightFormat::Nvfp4, Some(300)),
        ]),
        (halves, groups) in proptest::sample::select(vec![(1, 1), (2, 1), (1, 8)]),
        (n, k, m, multiprocessors) in (1..64usize, 1..130usize, 1..300usize, 1..200usize),
    ) {
        let weights = StackShape { format, count: 1, halves, outputs: 128 * groups * n, inputs: 128 * k };
        let problem = Problem { weights, primitives: None, m, experts, groups, multiprocessors };
        let [splits, alone] = [problem, Problem { m: 1, multiprocessors: 132, ..problem }].map(|problem| {
            let config = GemmConfig::choose(Family::Decode, &problem);
            [config.cluster_splits, config.warp_splits]
        });
        proptest::prop_assert_eq!((splits, weights.inputs % (64 * splits[0] * splits[1])), (alone, 0));
    }
}
