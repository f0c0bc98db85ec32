//! The rows of a step.

use std::ops::Range;

use super::{PAGE_TOKENS, Row};
use crate::error::{Error, Result};

impl Row {
    /// A row that fills a step up to the size of its graph. It reads and writes no cache.
    pub const PADDING: Self =
        Self { token: 0, position: -1, slot: 0, page: 0, before: 0, after: 0 };

    /// The rows for consecutive `positions` of the request in `slot`, whose row of the page table is
    /// `pages`. Their tokens are zero.
    ///
    /// # Errors
    ///
    /// If the pages end before the positions do.
    pub fn run(slot: i32, positions: Range<usize>, pages: &[i32]) -> Result<Vec<Self>> {
        let Range { start, end } = positions;
        if end > (pages.len() * PAGE_TOKENS).min(i32::MAX as usize) {
            let problem = format!("{} pages do not hold {end} positions", pages.len());
            return Err(Error::Shape { op: "run", problem });
        }
        let row = |position: usize| Self {
            token: 0,
            position: position as i32,
            slot,
            page: pages[position / PAGE_TOKENS],
            before: (position - start) as i32,
            after: (end - 1 - position) as i32,
        };
        Ok(positions.map(row).collect())
    }

    /// Tokens up to and including this one; none for padding.
    pub fn seen(&self) -> usize {
        (self.position + 1).max(0) as usize
    }
}
