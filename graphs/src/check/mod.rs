//! Proves that a list of instructions has the effect of running its nodes in recording order.
//!
//! The checker shares no logic with the scheduler, its overlap arithmetic included: it sees only
//! the declared accesses, where they lie, and the list.

mod footprint;
mod lockstep;
mod order;

use std::collections::HashMap;

use crate::node::{Access, Node};
use crate::{Error, Instruction, Result};
pub(crate) use footprint::Footprint;
pub(crate) use lockstep::check_across;
use order::Order;

/// Where an access starts. Addresses in different spaces never meet.
pub(crate) struct Location {
    pub space: usize,
    pub address: u64,
}

struct Use<'a> {
    node: usize,
    access: &'a Access,
    space: usize,
    footprint: Footprint,
}

/// Checks `list`. `locate` takes the index of a node and that of one of its accesses.
pub(crate) fn check(
    nodes: &[Node],
    list: &[Instruction],
    locate: impl Fn(usize, usize) -> Location,
) -> Result<()> {
    let order = Order::replay(nodes, list)?;
    lockstep::check_within(nodes, &order)?;
    let mut uses = Vec::new();
    let mut last_user = HashMap::new();
    for (node, Node { accesses, .. }) in nodes.iter().enumerate() {
        for (index, access) in accesses.iter().enumerate() {
            let Location { space, address } = locate(node, index);
            let Some(footprint) = Footprint::new(address, &access.buffer.span) else { continue };
            uses.push(Use { node, access, space, footprint });
            if let Some(scratch) = access.buffer.scratch_index() {
                last_user.insert(scratch, node);
            }
        }
    }
    let checker = Checker { nodes, order, last_user };

    // Uses can clash only within a cluster of extents that overlap one another.
    uses.sort_by_key(|usage| (usage.space, usage.footprint.start));
    let mut rest = uses.as_mut_slice();
    while !rest.is_empty() {
        let (cluster, tail) = rest.split_at_mut(cluster_len(rest));
        cluster.sort_by_key(|usage| usage.node);
        checker.check_cluster(cluster)?;
        rest = tail;
    }
    checker.order.check_forks_and_joins()
}

fn cluster_len(sorted: &[Use<'_>]) -> usize {
    let (space, mut end) = (sorted[0].space, sorted[0].footprint.end);
    let belongs = |usage: &&Use<'_>| {
        let inside = usage.space == space && usage.footprint.start < end;
        end = end.max(usage.footprint.end);
        inside
    };
    sorted.iter().take_while(belongs).count()
}

struct Checker<'a> {
    nodes: &'a [Node],
    order: Order,
    /// The last node, in recording order, that uses each scratch buffer.
    last_user: HashMap<usize, usize>,
}

impl Checker<'_> {
    fn check_cluster(&self, in_recording_order: &[Use<'_>]) -> Result<()> {
        let mut reads: Vec<&Use<'_>> = Vec::new();
        let mut writes: Vec<&Use<'_>> = Vec::new();
        for later in in_recording_order {
            let rival_reads = if later.access.writes { reads.as_slice() } else { &[] };
            for earlier in writes.iter().chain(rival_reads) {
                if earlier.footprint.meets(&later.footprint) {
                    self.check_pair(earlier, later)?;
                }
            }
            if later.access.writes {
                // Whatever meets a hidden use meets this write, which is proven to follow it.
                reads.retain(|earlier| !later.footprint.hides(&earlier.footprint));
                writes.retain(|earlier| !later.footprint.hides(&earlier.footprint));
                writes.push(later);
            } else {
                reads.push(later);
            }
        }
        Ok(())
    }

    /// Checks two uses of the same memory, of which one or both write.
    fn check_pair(&self, earlier: &Use<'_>, later: &Use<'_>) -> Result<()> {
        let name = |usage: &Use<'_>| self.nodes[usage.node].name.clone();
        let (first, second) = (&earlier.access.buffer, &later.access.buffer);

        // Order does not excuse two buffers in one place, unless scratch succeeds dead scratch.
        let succeeds = || match (first.scratch_index(), second.scratch_index()) {
            (Some(dead), Some(_)) => self.last_user[&dead] < later.node,
            _ => false,
        };
        if first.allocation_id() != second.allocation_id() && !succeeds() {
            return Err(Error::Alias {
                first: format!("{first:?}"),
                first_node: name(earlier),
                second: format!("{second:?}"),
                second_node: name(later),
            });
        }
        if self.order.precedes(earlier.node, later.node) {
            return Ok(());
        }

        let offset = |address: u64| second.span.offset + (address - later.footprint.start) as usize;
        let range = offset(earlier.footprint.start.max(later.footprint.start))
            ..offset(earlier.footprint.end.min(later.footprint.end));
        let buffer = second.name().to_owned();
        if self.order.precedes(later.node, earlier.node) {
            return Err(Error::Reversed {
                buffer,
                range,
                earlier: name(earlier),
                later: name(later),
            });
        }
        Err(Error::Race {
            buffer,
            range,
            earlier: name(earlier),
            earlier_stream: self.order.stream_of(earlier.node),
            earlier_writes: earlier.access.writes,
            later: name(later),
            later_stream: self.order.stream_of(later.node),
            later_writes: later.access.writes,
        })
    }
}
