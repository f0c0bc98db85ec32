//! Finds which nodes must precede which: read after write, write after read, write after write.

use std::collections::HashMap;

use crate::node::Node;
use crate::span::Span;

/// The accesses to one allocation that a later access may still have to follow directly.
#[derive(Default)]
struct History {
    reads: Vec<(Span, usize)>,
    writes: Vec<(Span, usize)>,
}

/// For each node, the earlier nodes that it depends on, ascending.
/// Edges that a covering write implies are left out.
pub(super) fn predecessors(nodes: &[Node]) -> Vec<Vec<usize>> {
    let mut histories: HashMap<usize, History> = HashMap::new();
    let mut all = Vec::with_capacity(nodes.len());
    for (index, node) in nodes.iter().enumerate() {
        let mut found = Vec::new();
        for access in node.touches() {
            let span = access.buffer.span;
            let history = histories.entry(access.buffer.allocation_id()).or_default();
            let mut follow = |&(earlier, node): &(Span, usize)| {
                let overlaps = span.overlaps(&earlier);
                if overlaps {
                    found.push(node);
                }
                !(overlaps && access.writes && span.covers(&earlier))
            };
            history.writes.retain(&mut follow);
            if access.writes {
                history.reads.retain(&mut follow);
                history.writes.push((span, index));
            } else {
                history.reads.push((span, index));
            }
        }
        found.sort_unstable();
        found.dedup();
        all.push(found);
    }
    all
}
