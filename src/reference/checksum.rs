//! Checksums of cache memory.

use super::random::random_bits;
use crate::format::Extent;

pub fn checksum(
    pool: &[u8],
    stride: usize,
    units: &[i32],
    components: &[Extent],
    sums: &mut [u64],
) {
    for (&unit, sums) in units.iter().zip(sums.chunks_exact_mut(components.len())) {
        let Ok(unit) = usize::try_from(unit) else { continue };
        for (extent, sum) in components.iter().zip(sums) {
            let bytes = &pool[unit * stride + extent.offset as usize..][..extent.bytes as usize];
            let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
            *sum =
                words.zip(0..).fold(0, |sum, (word, at)| sum.wrapping_add(random_bits(word, at)));
        }
    }
}
