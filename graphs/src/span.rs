//! Strided byte ranges, with the overlap arithmetic that recording and scheduling use.

/// `count` blocks of `block` bytes, `stride` apart, from `offset` in an allocation.
/// The blocks never overlap each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub offset: usize,
    pub block: usize,
    pub stride: usize,
    pub count: usize,
}

impl Span {
    pub fn contiguous(offset: usize, bytes: usize) -> Self {
        Self { offset, block: bytes, stride: bytes, count: 1 }
    }

    pub fn bytes(&self) -> usize {
        self.block * self.count
    }

    pub fn is_empty(&self) -> bool {
        self.bytes() == 0
    }

    pub fn is_contiguous(&self) -> bool {
        self.count <= 1 || self.stride == self.block || self.block == 0
    }

    /// The distance from the first byte to the end of the last block, gaps included.
    pub fn extent(&self) -> usize {
        if self.is_empty() { 0 } else { (self.count - 1) * self.stride + self.block }
    }

    pub fn end(&self) -> usize {
        self.offset + self.extent()
    }

    /// Whether the two share a byte. Exact, except that spans with different strides count as
    /// overlapping whenever their extents do.
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.end().min(other.end()) <= self.offset.max(other.offset) {
            return false;
        }
        match (self.is_contiguous(), other.is_contiguous()) {
            (true, true) => true,
            (true, false) => other.touches(self.offset, self.end()),
            (false, true) => self.touches(other.offset, other.end()),
            (false, false) if self.stride != other.stride => true,
            // Stepping both back by one stride keeps an overlap, so if any block of the
            // later span meets the earlier one, its first does.
            (false, false) if self.offset <= other.offset => {
                self.touches(other.offset, other.offset + other.block)
            }
            (false, false) => other.touches(self.offset, self.offset + self.block),
        }
    }

    /// Whether everything that [`overlaps`](Self::overlaps) `other` is known to overlap this too.
    pub fn covers(&self, other: &Self) -> bool {
        let inside = self.offset <= other.offset && other.end() <= self.end();
        self == other || (inside && self.is_contiguous() && other.is_contiguous())
    }

    /// Whether a block meets `start..end`.
    fn touches(&self, start: usize, end: usize) -> bool {
        let blocks_before = match start.checked_sub(self.offset + self.block) {
            Some(past_first) => past_first / self.stride + 1,
            None => 0,
        };
        blocks_before < self.count && self.offset + blocks_before * self.stride < end
    }
}
