//! The checker's own account of which addresses an access covers.

use crate::span::Span;

/// The addresses in `start..end`; with a `period`, only the first `width` of every period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub start: u64,
    pub end: u64,
    width: u64,
    period: Option<u64>,
}

impl Footprint {
    /// The footprint of `span` with its first block at `start`, unless it is empty.
    pub fn new(start: u64, span: &Span) -> Option<Self> {
        let (block, stride, count) = (span.block as u64, span.stride as u64, span.count as u64);
        if block == 0 || count == 0 {
            return None;
        }
        let end = start + stride * (count - 1) + block;
        let period = (end - start > block * count).then_some(stride);
        Some(Self { start, end, width: if period.is_some() { block } else { end - start }, period })
    }

    /// Whether the two share an address; with two different periods, whether they might.
    ///
    /// Wound round a circle of one period, each is an arc. Within overlapping extents, they
    /// share an address exactly if the arcs meet.
    pub fn meets(&self, other: &Self) -> bool {
        if self.end <= other.start || other.end <= self.start {
            return false;
        }
        let period = match (self.period, other.period) {
            (Some(period), None) | (None, Some(period)) => period,
            (Some(period), Some(same)) if period == same => period,
            _ => return true,
        };
        let (low, high) = if self.start <= other.start { (self, other) } else { (other, self) };
        let phase = (high.start - low.start) % period;
        phase < low.width || high.width > period - phase
    }

    /// Whether everything that meets `other` is sure to meet this.
    pub fn hides(&self, other: &Self) -> bool {
        match (self.period, other.period) {
            (None, None) => self.start <= other.start && other.end <= self.end,
            _ => self == other,
        }
    }
}
