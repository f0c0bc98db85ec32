//! Places scratch buffers in an arena.
//!
//! Two buffers may share memory if the schedule already runs every use of one before every use
//! of the other, so sharing never costs a wait. The largest are placed first, each at the lowest
//! offset that is free throughout its life.

use std::cmp::Reverse;

use super::{Clock, Schedule};
use crate::buffer::ALIGN;
use crate::node::Node;
use crate::{Buffer, Error, Result};

pub(crate) struct Placement {
    /// The offset of each scratch buffer in the arena.
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

struct Lifetime {
    scratch: usize,
    /// What has finished before any of its uses starts.
    birth: Clock,
    /// What must have finished for all of its uses to be over.
    death: Clock,
}

impl Lifetime {
    fn over_by(&self, clock: &[usize]) -> bool {
        self.death.iter().zip(clock).all(|(needed, known)| needed <= known)
    }
}

impl Placement {
    pub fn new(nodes: &[Node], scratch: &[Buffer], schedule: &Schedule) -> Result<Self> {
        let lifetimes = lifetimes(nodes, scratch.len(), schedule);
        let rank = |index: usize| (Reverse(scratch[index].bytes()), index);
        // For each buffer, those that are placed before it and may be live at the same time.
        let mut rivals = vec![Vec::new(); scratch.len()];
        for_each_concurrent_pair(&lifetimes, |a, b| {
            if rank(a) < rank(b) { rivals[b].push(a) } else { rivals[a].push(b) }
        });

        let mut order: Vec<usize> = lifetimes.iter().map(|lifetime| lifetime.scratch).collect();
        order.sort_unstable_by_key(|&index| rank(index));
        let mut offsets = vec![0; scratch.len()];
        let mut ends = vec![0; scratch.len()];
        for index in order {
            let bytes = scratch[index].bytes();
            let too_large =
                || Error::ScratchTooLarge { buffer: scratch[index].name().to_owned(), bytes };
            let padded = bytes.checked_next_multiple_of(ALIGN).ok_or_else(too_large)?;
            let taken = rivals[index].iter().map(|&rival| (offsets[rival], ends[rival])).collect();
            offsets[index] = lowest_gap(taken, padded);
            ends[index] = offsets[index].checked_add(padded).ok_or_else(too_large)?;
        }
        Ok(Self { offsets, bytes: ends.into_iter().max().unwrap_or(0) })
    }
}

/// The lifetimes of the scratch buffers that a node touches, in order of first use.
fn lifetimes(nodes: &[Node], scratch_count: usize, schedule: &Schedule) -> Vec<Lifetime> {
    let mut lifetimes = Vec::new();
    let mut positions = vec![None; scratch_count];
    for (node, slot) in nodes.iter().zip(&schedule.slots) {
        for scratch in node.touches().filter_map(|access| access.buffer.scratch_index()) {
            let position = *positions[scratch].get_or_insert_with(|| {
                let (birth, death) = (slot.clock.clone(), vec![0; slot.clock.len()]);
                lifetimes.push(Lifetime { scratch, birth, death });
                lifetimes.len() - 1
            });
            let lifetime = &mut lifetimes[position];
            lower(&mut lifetime.birth, &slot.clock);
            lifetime.death[slot.stream] = slot.position + 1;
        }
    }
    lifetimes
}

/// Visits each pair of buffers of which neither is over before the other begins. A buffer leaves
/// the comparison once it precedes all that are still to come, which keeps a deep plan linear.
fn for_each_concurrent_pair(lifetimes: &[Lifetime], mut visit: impl FnMut(usize, usize)) {
    let mut before_the_rest: Vec<Clock> = lifetimes.iter().map(|life| life.birth.clone()).collect();
    for later in (1..lifetimes.len()).rev() {
        let (front, back) = before_the_rest.split_at_mut(later);
        lower(&mut front[later - 1], &back[0]);
    }
    let mut live: Vec<&Lifetime> = Vec::new();
    for (lifetime, horizon) in lifetimes.iter().zip(&before_the_rest) {
        live.retain(|earlier| !earlier.over_by(horizon));
        for earlier in live.iter().filter(|earlier| !earlier.over_by(&lifetime.birth)) {
            visit(earlier.scratch, lifetime.scratch);
        }
        live.push(lifetime);
    }
}

/// Keeps in `clock` only what `other` knows too.
fn lower(clock: &mut [usize], other: &[usize]) {
    for (known, &limit) in clock.iter_mut().zip(other) {
        *known = limit.min(*known);
    }
}

/// The lowest offset at which `bytes` meet none of the `taken` starts and ends.
fn lowest_gap(mut taken: Vec<(usize, usize)>, bytes: usize) -> usize {
    taken.sort_unstable();
    let mut offset = 0;
    for (start, end) in taken {
        if start.saturating_sub(offset) >= bytes {
            break;
        }
        offset = offset.max(end);
    }
    offset
}
