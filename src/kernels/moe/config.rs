//! How decode's GEMM over repacked experts is cut into blocks and warps; `cuda/moe/decode.cuh`
//! explains the terms.
//!
//! Only the stretch shapes a result's bits, so it follows from the weights alone.

use crate::format::WeightFormat;
use crate::format::repacked::{BAND, FRAGMENT_K};
use crate::kernels::gemm::weights::StackShape;
use crate::kernels::node::{Launch, descriptor};

const LONGEST_STRETCH: usize = 512;
/// With a longer K, the sums of its stretches would not fit shared memory.
const LONGEST_SPLIT_K: usize = 8192;
/// The most stretches of a tile, 4.4 KB each, that a multiprocessor holds at once.
const WHOLE_STRETCHES: usize = 24;

descriptor!(pub DecodeConfig {
    format: WeightFormat, n: usize, k: usize, gated: bool, block_m: usize, n_tiles: usize,
    n_warps: usize, stretch: usize, warp_splits: usize, block_k: usize, stages: usize,
});

impl DecodeConfig {
    /// For `groups` of up to `block_m` rows.
    pub fn choose(
        weights: StackShape,
        block_m: usize,
        groups: usize,
        multiprocessors: usize,
    ) -> Self {
        let StackShape { format, halves, outputs: n, inputs: k, .. } = weights;
        let stretch = LONGEST_STRETCH.min(1 << k.trailing_zeros());
        let tiles_each = groups * halves * n / (2 * BAND) / multiprocessors;
        // A multiprocessor needs a dozen warps or more to dequantise as fast as memory delivers, so few
        // tiles are split along K. With many, taller warps and wider stages take fewer instructions.
        let (n_tiles, most_splits, fragments, stages) = match (k, block_m, tiles_each) {
            (_, 17.., _) => (2, 1, 1, 3),
            (_, 9.., _) => (2, 1, 2, 2),
            (..=LONGEST_STRETCH, _, ..80) => (1, 1, 2, 2),
            (..=LONGEST_STRETCH, ..) => (2, 1, 2, 2),
            (_, _, 64..) => (2, 1, 2, 3),
            _ if k > LONGEST_SPLIT_K => (1, 1, 1, 4),
            (_, ..=2, ..4) => (1, 8, 1, 4),
            (_, ..=2, ..8) => (1, 4, 1, 4),
            (_, ..=2, ..10) => (2, 4, 1, 3),
            (_, _, ..16) => (1, 2, 1, 4),
            _ => (2, 2, 1, 3),
        };
        let divides = |splits: &usize| (k / stretch).is_multiple_of(*splits);
        let warp_splits = (2..=most_splits).rfind(divides).unwrap_or(1);
        Self {
            format,
            n,
            k,
            gated: halves == 2,
            block_m,
            n_tiles,
            n_warps: (4 / warp_splits).max(1),
            stretch,
            warp_splits,
            block_k: stretch.min(fragments * FRAGMENT_K),
            stages,
        }
    }

    /// For the choices of one token, with all their weights in shared memory at once, if they are so
    /// few. Each warp then has one stretch, as its only stage.
    pub fn whole(weights: StackShape, choices: usize, multiprocessors: usize) -> Option<Self> {
        let config = Self::choose(weights, 1, choices, multiprocessors);
        let warp_splits = config.k / config.stretch;
        let stretches = choices * weights.halves * config.n / (2 * BAND) * warp_splits;
        let fits = config.stretch == LONGEST_STRETCH
            && warp_splits <= 8
            && stretches <= WHOLE_STRETCHES * multiprocessors;
        let (n_warps, block_k) = ((4 / warp_splits).max(1), config.stretch);
        fits.then_some(Self { n_tiles: 1, n_warps, warp_splits, block_k, stages: 1, ..config })
    }

    fn block_n(&self) -> usize {
        BAND * self.n_tiles * self.n_warps * if self.gated { 1 } else { 2 }
    }

    /// The launch of a kernel whose `descriptor` has this GEMM in it.
    pub fn launch<D>(&self, groups: usize, descriptor: D) -> Launch<D> {
        let threads = 32 * self.n_warps * self.warp_splits;
        Launch::new([self.n / self.block_n(), groups], threads, descriptor)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn tiles_divide_the_weights_and_stretches_are_alike_for_every_batch_and_gpu(
        (halves, n, k) in (1..=2usize, 1..64usize, 1..=128usize),
        (m_bits, groups, multiprocessors) in (0..=5u32, 1..400usize, 1..200usize),
    ) {
        let weights = StackShape { format: WeightFormat::Mxfp4, count: 1, halves, outputs: 128 * n, inputs: 128 * k };
        let config = DecodeConfig::choose(weights, 1 << m_bits, groups, multiprocessors);
        proptest::prop_assert_eq!(config.stretch, DecodeConfig::choose(weights, 1, 1, 132).stretch);
        let left = [config.n % config.block_n(), config.k % (config.stretch * config.warp_splits), config.stretch % config.block_k];
        proptest::prop_assert_eq!(left, [0; 3]);
        if let Some(whole) = DecodeConfig::whole(weights, groups % 8 + 1, multiprocessors) {
            let shape = (whole.stretch, whole.block_k * whole.warp_splits, whole.n % whole.block_n());
            proptest::prop_assert_eq!(shape, (config.stretch, config.k, 0));
        }
    }
}
