//! How a matrix product is cut into blocks and warps; `cuda/product.cuh` explains the terms.
//!
//! Only `splits` shapes a result's bits, so it follows from the family and the weights alone.
//! Everything else follows the batch and the card.

use super::recording::Launch;
use super::weights::Shape;
use crate::device::MAX_SHARED_BYTES;
use crate::format::{Family, WeightFormat};

/// Inputs that a warp takes at a time.
const SLAB: usize = 64;

/// The work that one launch covers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Work {
    pub weights: Shape,
    pub family: Family,
    /// Tokens that a matrix is expected to get.
    pub tokens: usize,
    /// Matrices that are expected to get any.
    pub matrices: usize,
    /// Input groups, none of which a block may straddle.
    pub groups: usize,
    pub multiprocessors: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Tiling {
    weights: Shape,
    weight_tiles: usize,
    token_tiles: usize,
    weight_warps: usize,
    token_warps: usize,
    splits: usize,
    depth: usize,
    stages: usize,
}

impl Tiling {
    /// The tallest tile that fits shared memory and still gives every multiprocessor a block.
    pub fn choose(work: Work) -> Self {
        let weights = work.weights;
        let splits = splits(work.family, weights);
        let (heights, widest): (&[_], _) = match work.family {
            Family::Decode => (&[(4, 1), (2, 1), (1, 1)], if splits > 4 { 2 } else { 4 }),
            Family::Prefill => (&[(4, 4), (4, 2), (2, 2), (1, 2)], 16),
        };
        let across = work.tokens.div_ceil(8).next_power_of_two().min(widest);
        // cp.async moves at least four bytes, which is 128 inputs' worth of MXFP4 scales.
        let depth = (SLAB * splits).max(if weights.format.bits() == 4 { 128 } else { 0 });
        let tilings = heights.iter().map(|&(weight_tiles, weight_warps)| Self {
            weights,
            weight_tiles,
            token_tiles: across.min(8),
            weight_warps,
            token_warps: across.div_ceil(8),
            splits,
            depth,
            stages: 2,
        });
        let usable = tilings.filter(|tiling| {
            let group = weights.outputs / work.groups;
            tiling.shared_bytes() <= MAX_SHARED_BYTES
                && (work.groups == 1 || group.is_multiple_of(tiling.block_outputs()))
        });
        let blocks = |tiling: &Self| {
            tiling.output_blocks() * work.tokens.div_ceil(tiling.block_tokens()) * work.matrices
        };
        let mut tiling =
            (usable.clone().find(|tiling| blocks(tiling) >= work.multiprocessors * 7 / 8))
                .or(usable.clone().next_back())
                .expect("the smallest tile always fits");

        // Where a decode launch has blocks to spare, two that share an SM hide each other's start.
        let shared = work.family == Family::Decode && blocks(&tiling) > work.multiprocessors;
        let budget = if shared { MAX_SHARED_BYTES / 2 } else { MAX_SHARED_BYTES };
        let most = (weights.inputs / depth + 1).min(8);
        while tiling.stages < most
            && (Self { stages: tiling.stages + 1, ..tiling }).shared_bytes() <= budget
        {
            tiling.stages += 1;
        }
        tiling
    }

    pub fn block_tokens(&self) -> usize {
        8 * self.token_tiles * self.token_warps
    }

    pub fn output_blocks(&self) -> usize {
        self.weights.outputs.div_ceil(self.block_outputs())
    }

    fn block_rows(&self) -> usize {
        16 * self.weight_tiles * self.weight_warps
    }

    fn block_outputs(&self) -> usize {
        self.block_rows() / self.weights.halves
    }

    /// The size of the kernel's `ProductMemory`, which it asserts.
    fn shared_bytes(&self) -> usize {
        let Shape { format, halves, inputs, .. } = self.weights;
        let (row_scales, block_scales) = match format.scale_block() {
            Some((1, run)) => (self.depth / run, 1),
            Some((_, run)) => (0, inputs / run),
            None => (0, 1),
        };
        let rows = self.block_rows() * (self.depth * format.bits() / 8 + row_scales);
        let padding = halves * 8 * self.weight_warps * row_scales.clamp(4, 16);
        let stage = (self.block_tokens() * self.depth * 2 + rows + padding).next_multiple_of(128);
        let handed = (self.splits - 1) * self.block_rows() * self.block_tokens() * 4;
        (self.stages * stage).max(handed)
            + (self.weight_warps * halves * block_scales).next_multiple_of(128)
    }

    pub fn launch(&self, grid: [usize; 2]) -> Launch {
        Launch::new(grid, 32 * self.weight_warps * self.token_warps * self.splits)
            .shared(self.shared_bytes())
            .define("FORMAT", format_args!("{:?}", self.weights.format))
            .define("INPUTS", self.weights.inputs)
            .define("OUTPUTS", self.weights.outputs)
            .define("GATED", self.weights.halves == 2)
            .define("WEIGHT_TILES", self.weight_tiles)
            .define("TOKEN_TILES", self.token_tiles)
            .define("WEIGHT_WARPS", self.weight_warps)
            .define("TOKEN_WARPS", self.token_warps)
            .define("SPLITS", self.splits)
            .define("DEPTH", self.depth)
            .define("STAGES", self.stages)
    }
}

/// Decode has too few tokens to keep a block's warps busy, so they share the sum instead; the
/// fewer blocks a matrix gives, the more warps each one needs.
fn splits(family: Family, weights: Shape) -> usize {
    let few_blocks = weights.count * weights.halves * weights.outputs <= 2048;
    let wanted = match family {
        Family::Prefill => 1,
        Family::Decode if few_blocks && weights.format == WeightFormat::Fp8 => 8,
        Family::Decode => 4,
    };
    wanted.min(1 << (weights.inputs / SLAB).trailing_zeros())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_tiling_fits_sm120_and_splits_alike_for_every_batch_and_card(
            format in prop::sample::select(vec![
                WeightFormat::Bf16, WeightFormat::Fp8, WeightFormat::Mxfp4, WeightFormat::Nvfp4,
            ]),
            family in prop::sample::select(vec![Family::Prefill, Family::Decode]),
            (halves, groups) in prop::sample::select(vec![(1, 1), (2, 1), (1, 8)]),
            (outputs, inputs) in (1..64usize, 1..130usize),
            (tokens, multiprocessors) in (1..9000usize, 1..200usize),
        ) {
            let (outputs, inputs) = (128 * groups * outputs, 128 * inputs);
            let weights = Shape { format, count: 1, halves, outputs, inputs };
            let work = Work { weights, family, tokens, matrices: 1, groups, multiprocessors };
            let tiling = Tiling::choose(work);
            prop_assert!(tiling.shared_bytes() <= MAX_SHARED_BYTES);
            prop_assert_eq!(inputs % tiling.depth, 0);
            let alone = Tiling::choose(Work { tokens: 1, multiprocessors: 132, ..work });
            prop_assert_eq!(tiling.splits, alone.splits);
        }
    }
}
