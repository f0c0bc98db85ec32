//! The order that a list of instructions enforces, found by replaying it on vector clocks.

use std::collections::HashMap;

use crate::node::Node;
use crate::{Error, Instruction, Result};

/// For each stream, the latest of its ticks that is known to be over. A launch is one tick, and
/// the origin's first tick stands for all that was on it before the list began.
type Time = Vec<u32>;

#[derive(Clone)]
struct Stream {
    time: Time,
    /// Whether a kernel was launched here since the last wait, with no host function after it.
    after_kernel: bool,
    /// Whether anything was put on the stream before it followed the origin's first tick.
    ran_unforked: bool,
}

pub(super) struct Order {
    /// The stream of each node, and its time when the node has finished.
    launches: Vec<(usize, Time)>,
    streams: Vec<Stream>,
}

impl Order {
    pub fn replay(nodes: &[Node], list: &[Instruction]) -> Result<Self> {
        let count = list.iter().map(Instruction::stream).max().unwrap_or(0) + 1;
        let idle = Stream { time: vec![0; count], after_kernel: false, ran_unforked: false };
        let mut streams = vec![idle; count];
        streams[0].time[0] = 1;
        let mut events: HashMap<usize, Time> = HashMap::new();
        let mut launches = vec![(0, Time::new()); nodes.len()];
        let mut times_launched = vec![0; nodes.len()];

        for instruction in list {
            let state = &mut streams[instruction.stream()];
            match *instruction {
                Instruction::Launch { node, stream, dependent } => {
                    if dependent {
                        check_dependent(&nodes[node], state)?;
                    }
                    state.time[stream] += 1;
                    state.after_kernel = nodes[node].kernel().is_some();
                    launches[node] = (stream, state.time.clone());
                    times_launched[node] += 1;
                }
                Instruction::Record { event, .. } => {
                    if events.insert(event, state.time.clone()).is_some() {
                        return Err(Error::RepeatedEvent { event });
                    }
                }
                Instruction::Wait { event, stream } => {
                    let Some(recorded) = events.get(&event) else {
                        return Err(Error::UnrecordedEvent { event, stream });
                    };
                    for (tick, recorded) in state.time.iter_mut().zip(recorded) {
                        *tick = u32::max(*tick, *recorded);
                    }
                    state.after_kernel = false;
                }
            }
            state.ran_unforked |= state.time[0] == 0;
        }

        match nodes.iter().zip(times_launched).find(|&(_, times)| times != 1) {
            Some((node, times)) => Err(Error::LaunchCount { node: node.name.clone(), times }),
            None => Ok(Self { launches, streams }),
        }
    }

    pub fn stream_of(&self, node: usize) -> usize {
        self.launches[node].0
    }

    /// Whether `first` is sure to have finished when `second` touches memory.
    pub fn precedes(&self, first: usize, second: usize) -> bool {
        let (stream, time) = &self.launches[first];
        first != second && time[*stream] <= self.launches[second].1[*stream]
    }

    /// Checks that all work lies between the start and the end of the list on the origin stream.
    pub fn check_forks_and_joins(&self) -> Result<()> {
        for (stream, state) in self.streams.iter().enumerate() {
            if state.ran_unforked {
                return Err(Error::NotForked { stream });
            }
            if self.streams[0].time[stream] < state.time[stream] {
                return Err(Error::NotJoined { stream });
            }
        }
        Ok(())
    }
}

/// A dependent launch keeps stream order only if the kernel itself waits for the kernel before it.
fn check_dependent(node: &Node, stream: &Stream) -> Result<()> {
    let reason = if !node.kernel().is_some_and(|call| call.kernel.waits_for_producers()) {
        "it does not wait for its producers"
    } else if !stream.after_kernel {
        "it does not directly follow a kernel on its stream"
    } else {
        return Ok(());
    };
    Err(Error::DependentLaunch { node: node.name.clone(), reason })
}
