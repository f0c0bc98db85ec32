//! The batch sizes that have a graph of their own.

use crate::{Error, Result};

/// The batch sizes that have a graph of their own. A batch is padded to the smallest that fits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buckets {
    sizes: Vec<usize>,
}

impl Buckets {
    /// Takes the sizes in any order; a repeated size counts once.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidBuckets`] if there is no size, or one is zero.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut sizes: Vec<usize> = sizes.into_iter().collect();
        sizes.sort_unstable();
        sizes.dedup();
        match sizes.first() {
            None | Some(0) => Err(Error::InvalidBuckets { sizes }),
            Some(_) => Ok(Self { sizes }),
        }
    }

    /// The sizes, ascending.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The index into [`sizes`](Self::sizes) of the smallest bucket that holds `rows`.
    ///
    /// # Errors
    ///
    /// [`Error::NoBucket`] if `rows` exceeds the largest.
    pub fn fit(&self, rows: usize) -> Result<usize> {
        let index = self.sizes.partition_point(|&size| size < rows);
        if index == self.sizes.len() {
            return Err(Error::NoBucket { rows, largest: self.sizes[index - 1] });
        }
        Ok(index)
    }
}
