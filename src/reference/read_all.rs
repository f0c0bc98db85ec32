//! Reading a buffer and nothing more.

use rayon::prelude::*;

pub fn read_all(from: &[u8], fold_bytes: usize, folds: &mut [u32]) {
    from.par_chunks(fold_bytes).zip(folds).for_each(|(bytes, fold)| {
        *fold = bytes.as_chunks().0.iter().fold(0, |fold, &word| fold ^ u32::from_le_bytes(word));
    });
}
