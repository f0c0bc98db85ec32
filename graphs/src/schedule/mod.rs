//! Deals nodes to streams and derives the waits between them.
//!
//! Nodes are issued in recording order. Each stream has a clock that says, for every stream, how
//! many of its nodes are known to have finished; a wait that the clock implies is never issued.

mod chains;
mod edges;
mod scratch;

use std::cmp::Reverse;

use crate::Instruction;
use crate::node::Node;
use chains::Chains;
pub(crate) use scratch::Placement;

/// For each stream, a number of its nodes, counted from its first.
type Clock = Vec<usize>;

/// Where a node runs.
struct Slot {
    stream: usize,
    /// How many nodes run before it on its stream.
    position: usize,
    /// What has finished when it starts.
    clock: Clock,
    /// The nodes on other streams that it waits for.
    waits: Vec<usize>,
}

impl Slot {
    fn finished_by(&self, clock: &[usize]) -> bool {
        self.position < clock[self.stream]
    }
}

/// What taking a stream costs a node, from best to worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The stream's tail is the node before this one in its chain.
    Chain,
    /// The tail is a direct predecessor whose own chain has ended.
    Predecessor,
    /// The tail finishes before this node anyway, and its chain has ended.
    Ancestor,
    Unused,
    /// The tail finishes before this node anyway, but the rest of its chain is held up.
    Interrupts,
    /// This node is held up by a tail that it does not depend on.
    Queues,
    QueuesAndInterrupts,
}

pub(crate) struct Schedule {
    slots: Vec<Slot>,
    /// The last node of each stream.
    tails: Vec<Option<usize>>,
    /// The stream of the collective nodes. Unless it is the origin, they have it to themselves.
    collectives: usize,
}

impl Schedule {
    pub fn new(nodes: &[Node], streams: usize) -> Self {
        let mut predecessors = edges::predecessors(nodes);
        let in_lockstep =
            Vec::from_iter((0..nodes.len()).filter(|&at| nodes[at].lockstep.is_some()));
        for pair in in_lockstep.windows(2) {
            if !predecessors[pair[1]].contains(&pair[0]) {
                predecessors[pair[1]].push(pair[0]);
            }
        }
        let chains = Chains::new(&predecessors);
        let tails = vec![None; streams.min(nodes.len()).max(1)];
        // Off the critical path, a collective is meant to run beside it.
        let critical = in_lockstep.iter().all(|&node| chains.is_critical(node));
        let collectives = if critical { 0 } else { tails.len() - 1 };
        let mut schedule = Self { slots: Vec::with_capacity(nodes.len()), tails, collectives };
        for (node, predecessors) in predecessors.iter().enumerate() {
            let stream = match nodes[node].lockstep {
                Some(_) => collectives,
                None => schedule.choose_stream(node, predecessors, &chains),
            };
            schedule.slots.push(schedule.slot_on(stream, predecessors));
            schedule.tails[stream] = Some(node);
        }
        schedule
    }

    /// The launches in recording order, each followed by a record if anything waits for it.
    pub fn instructions(&self, nodes: &[Node], dependent_launch: bool) -> Vec<Instruction> {
        let tails: Vec<usize> = self.tails.iter().flatten().copied().collect();
        let joins = self.slot_on(0, &tails).waits;
        let mut awaited = vec![false; nodes.len()];
        for &node in self.slots.iter().flat_map(|slot| &slot.waits).chain(&joins) {
            awaited[node] = true;
        }

        // A stream whose first node waits for another node forks through that wait.
        let forks = |slot: &Slot| slot.stream != 0 && slot.position == 0 && slot.waits.is_empty();
        const FORK: usize = 0;
        let mut list = Vec::new();
        let mut events = 0;
        if self.slots.iter().any(forks) {
            list.push(Instruction::Record { event: FORK, stream: 0 });
            events += 1;
        }

        let mut event_after = vec![0; nodes.len()];
        let mut tail_is_kernel = vec![false; self.tails.len()];
        for (node, slot) in self.slots.iter().enumerate() {
            let stream = slot.stream;
            let waits = slot.waits.iter().map(|&node| event_after[node]);
            let waits = waits.chain(forks(slot).then_some(FORK));
            list.extend(waits.map(|event| Instruction::Wait { event, stream }));

            let call = nodes[node].kernel();
            let dependent = dependent_launch
                && tail_is_kernel[stream]
                && slot.waits.is_empty()
                && call.is_some_and(|call| call.kernel.waits_for_producers());
            list.push(Instruction::Launch { node, stream, dependent });
            tail_is_kernel[stream] = call.is_some();

            if awaited[node] {
                list.push(Instruction::Record { event: events, stream });
                event_after[node] = events;
                events += 1;
            }
        }
        let join = |&node: &usize| Instruction::Wait { event: event_after[node], stream: 0 };
        list.extend(joins.iter().map(join));
        list
    }

    /// The critical path has the origin stream to itself, so that no wait for a branch and no
    /// branch's launch comes between two of its kernels without need.
    fn choose_stream(&self, node: usize, predecessors: &[usize], chains: &Chains) -> usize {
        if self.tails.len() == 1 || chains.is_critical(node) {
            return 0;
        }
        let needed = self.clock_after(predecessors.iter().copied());
        let cost = |stream: usize| {
            let Some(tail) = self.tails[stream] else { return (Fit::Unused, 0) };
            let next = chains.next(tail);
            let interrupts = next.is_some_and(|next| next > node);
            let fit = match (self.slots[tail].finished_by(&needed), interrupts) {
                _ if next == Some(node) => Fit::Chain,
                (true, false) if predecessors.contains(&tail) => Fit::Predecessor,
                (true, false) => Fit::Ancestor,
                (true, true) => Fit::Interrupts,
                (false, false) => Fit::Queues,
                (false, true) => Fit::QueuesAndInterrupts,
            };
            // The oldest tail is the likeliest to have finished.
            (fit, tail)
        };
        let first = usize::from(node < chains.critical_end());
        let end = self.tails.len() - usize::from(self.collectives > 0);
        (first..end).min_by_key(|&stream| cost(stream)).unwrap_or(0)
    }

    /// The slot at the end of `stream` for a node that follows `predecessors`.
    fn slot_on(&self, stream: usize, predecessors: &[usize]) -> Slot {
        let mut clock = self.clock_after(self.tails[stream]);
        let mut waits = predecessors.to_vec();
        // Only a later node can imply an earlier one, so the latest go first.
        waits.sort_unstable_by_key(|&node| Reverse(node));
        waits.retain(|&node| {
            let needed = !self.slots[node].finished_by(&clock);
            if needed {
                self.advance(&mut clock, node);
            }
            needed
        });
        Slot { stream, position: clock[stream], clock, waits }
    }

    fn clock_after(&self, nodes: impl IntoIterator<Item = usize>) -> Clock {
        let mut clock = vec![0; self.tails.len()];
        for node in nodes {
            self.advance(&mut clock, node);
        }
        clock
    }

    /// Adds to `clock` what is known once `node` has finished.
    fn advance(&self, clock: &mut [usize], node: usize) {
        let slot = &self.slots[node];
        for (known, &implied) in clock.iter_mut().zip(&slot.clock) {
            *known = implied.max(*known);
        }
        clock[slot.stream] = clock[slot.stream].max(slot.position + 1);
    }
}
