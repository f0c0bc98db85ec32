//! Number formats and cache row layouts.

/// Which kernels a token goes through. A row's bits depend on its family, never on its batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Family {
    /// Every prompt token.
    Prefill,
    /// Every generated token.
    Decode,
}

/// Positions that one cache page covers.
pub const PAGE_TOKENS: usize = 256;

/// The most alternatives that a draw reports.
pub const MAX_TOP_LOGPROBS: usize = 20;
