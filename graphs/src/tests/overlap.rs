//! The overlap arithmetic of the scheduler and of the checker, each against a count of bytes.

use crate::check::Footprint;
use crate::span::Span;

/// Every small span, with a bit set for each byte that it covers.
fn small_spans() -> Vec<(Span, u64)> {
    let mut spans = Vec::new();
    for offset in 0..14 {
        for stride in 1..7 {
            for block in 0..=stride {
                for count in 0..5 {
                    let blocks = (0..count).map(|i| ((1u64 << block) - 1) << (offset + i * stride));
                    spans.push((Span { offset, block, stride, count }, blocks.sum()));
                }
            }
        }
    }
    spans
}

/// The bits from the lowest that is set to the highest.
fn extent(bytes: u64) -> u64 {
    let below_top = u64::MAX.checked_shr(bytes.leading_zeros()).unwrap_or(0);
    below_top & u64::MAX.checked_shl(bytes.trailing_zeros()).unwrap_or(0)
}

fn assert_overlap_rule(overlaps: impl Fn(&Span, &Span) -> bool) {
    let spans = small_spans();
    for &(a, a_bytes) in &spans {
        for &(b, b_bytes) in &spans {
            let both_have_gaps = a_bytes != extent(a_bytes) && b_bytes != extent(b_bytes);
            let shared = if both_have_gaps && a.stride != b.stride {
                extent(a_bytes) & extent(b_bytes)
            } else {
                a_bytes & b_bytes
            };
            assert_eq!(overlaps(&a, &b), shared != 0, "{a:?} and {b:?}");
        }
    }
}

#[test]
fn the_scheduler_is_exact_unless_strides_differ() {
    assert_overlap_rule(Span::overlaps);
}

#[test]
fn the_checker_is_exact_unless_strides_differ() {
    let footprint = |span: &Span| Footprint::new(span.offset as u64, span);
    assert_overlap_rule(|a, b| footprint(a).zip(footprint(b)).is_some_and(|(a, b)| a.meets(&b)));
}
