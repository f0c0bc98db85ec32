//! Splits the dependency graph into chains, longest first.
//!
//! Only an edge within a stream gets a dependent launch, so a chain should stay on one stream.
//! Where several nodes follow one, the one with the longest way ahead continues its chain.

use std::cmp::Reverse;

pub(super) struct Chains {
    next: Vec<Option<usize>>,
    critical: Vec<bool>,
    critical_end: usize,
}

impl Chains {
    pub fn new(predecessors: &[Vec<usize>]) -> Self {
        let count = predecessors.len();
        let mut successors = vec![Vec::new(); count];
        // The number of edges on the longest path from each node.
        let mut height = vec![0; count];
        for node in (0..count).rev() {
            for &earlier in &predecessors[node] {
                successors[earlier].push(node);
                height[earlier] = usize::max(height[earlier], height[node] + 1);
            }
        }

        let rank = |&node: &usize| (Reverse(height[node]), node);
        let mut heads: Vec<usize> = (0..count).collect();
        heads.sort_unstable_by_key(rank);
        let mut next = vec![None; count];
        let mut claimed = vec![false; count];
        for &head in &heads {
            let mut link = Some(head).filter(|&head| !claimed[head]);
            while let Some(node) = link {
                claimed[node] = true;
                link = successors[node].iter().copied().filter(|&n| !claimed[n]).min_by_key(rank);
                next[node] = link;
            }
        }

        let mut critical = vec![false; count];
        let mut critical_end = 0;
        for node in std::iter::successors(heads.first().copied(), |&node| next[node]) {
            critical[node] = true;
            critical_end = node;
        }
        Self { next, critical, critical_end }
    }

    /// The node after `node` in its chain.
    pub fn next(&self, node: usize) -> Option<usize> {
        self.next[node]
    }

    /// Whether `node` is on the longest chain.
    pub fn is_critical(&self, node: usize) -> bool {
        self.critical[node]
    }

    /// The last node of the longest chain.
    pub fn critical_end(&self) -> usize {
        self.critical_end
    }
}
