//! The nodes that collectives are made of: copies, barriers and additions.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use lockstream_graphs::{Addresses, Buffer, HostMemory, Read, Write};

use super::group::GroupWrite;
use super::reference;
use crate::device::{Communicator, Matrix, Share};
use crate::error::Result;
use crate::format::Activation;
use crate::format::params::{AddPartialsParams, AllReduceParams, Partials};
use crate::kernels::mhc::Sum;
use crate::kernels::node::{Launch, Node, descriptor, optional};
use crate::kernels::recording::Recording;

pub(super) const THREADS: usize = 256;
const UNHELD: &str = "a program declares a symmetric buffer's stand-in, and does not hold that";

descriptor!(AllReduce { ranks: usize, terms: usize, extra: bool });
descriptor!(AddPartials { terms: usize, extra: bool });

/// This rank's message in a sum of this shape.
pub(super) fn message_of<A: Activation>(
    rec: &mut Recording<A>,
    sum: &Sum<A>,
    [rows, width]: [usize; 2],
) -> Result<Matrix<A>> {
    if sum.extra.is_none() && sum.terms.shape() == [rows, width] {
        return Ok(sum.terms.share());
    }
    let mut message = rec.scratch("message", rows, width);
    add_terms(rec, sum, &mut message)?;
    Ok(message)
}

pub(super) fn add_terms<A: Activation>(
    rec: &mut Recording<A>,
    sum: &Sum<A>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let mut node = rec.node("add_partials");
    let terms = PartialsRead::declare(&mut node, sum, out)?;
    add_partials(node, terms, None, out)
}

/// Adds the ranks' slices in the scattered part of this rank's symmetric buffer. `out` is one row.
pub(super) fn add_received<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Communicator,
    out: &mut Matrix<A>,
) -> Result<()> {
    let ranks = comm.share.ranks;
    let (start, bytes) = (comm.layout.scattered_at(ranks), ranks * out.buffer().bytes());
    let mut node = rec.node("add_partials").in_lockstep(bytes);
    let (terms, received) = read_received(&mut node, comm, start..start + bytes)?;
    let terms = PartialsRead { terms, extra: None, each: ranks, width: out.cols(), rows: 1 };
    add_partials(node, terms, received, out)
}

/// Fills `to` from this rank's symmetric buffer.
pub(super) fn receive<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Communicator,
    start: usize,
    to: &mut Buffer,
) -> Result<()> {
    let mut node = rec.node("receive").in_lockstep(to.bytes());
    let (from, received) = read_received(&mut node, comm, start..start + to.bytes())?;
    let to = node.write_bytes(to);
    match received {
        Some(received) => node.host(move |m| m.write(to).copy_from_slice(&contents(&received))),
        None => node.copy(from, to),
    }
}

/// [`send`], and a wait for the other ranks to have done so.
pub(super) fn exchange<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Arc<Communicator>,
    start: usize,
    message: impl Fn(usize) -> Buffer,
) -> Result<()> {
    send(rec, comm, start, message)?;
    barrier::<A>(rec.node("all_reduce"), comm, None)
}

/// Copies what `message` gives for each rank into its symmetric buffer, where the senders' messages lie one
/// after another from `start` on.
pub(super) fn send<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Arc<Communicator>,
    start: usize,
    message: impl Fn(usize) -> Buffer,
) -> Result<()> {
    send_to(rec, comm, comm.share.ranks, start, message)
}

/// The same for the first so many `receivers`. Each rank begins with its neighbour, so that no GPU's link
/// has all of them at once, and ends with itself.
pub(super) fn send_to<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Arc<Communicator>,
    receivers: usize,
    start: usize,
    message: impl Fn(usize) -> Buffer,
) -> Result<()> {
    let Share { rank, ranks } = comm.share;
    for receiver in (1..=receivers).map(|step| (rank + step) % ranks) {
        let (message, [owner, sender]) = (message(receiver), comm.destination(receiver));
        let place = start + sender * message.bytes()..start + (sender + 1) * message.bytes();
        let name = if receiver == rank { "send_to_self" } else { "send" };
        let mut node = rec.node(name).in_lockstep(message.bytes());
        let from = node.read_bytes(&message);
        let to = node.write_bytes(&mut comm.declared(owner, Some(place.clone())));
        if node.is_kernel() {
            node.copy(from, to)?;
        } else {
            let comm = Arc::clone(comm);
            node.host(move |m| deliver(&comm, owner, place.start, m.read(from)))?;
        }
    }
    Ok(())
}

/// Comes before an all-gather, since the collective before may have ended in the same part of the
/// buffers. By following `message`, it stays on the critical path; a barrier off it moves all
/// collectives to a side stream.
pub(super) fn barrier_after<A: Activation>(
    rec: &mut Recording<A>,
    comm: &Arc<Communicator>,
    message: &Buffer,
) -> Result<()> {
    let mut node = rec.node("all_reduce");
    node.read_bytes(message);
    barrier::<A>(node, comm, None)
}

/// Waits for every rank, and on the way adds a small message over them if there is one.
pub(super) fn barrier<A: Activation>(
    node: Node<'_>,
    comm: &Arc<Communicator>,
    work: Option<(&Sum<A>, &mut Matrix<A>)>,
) -> Result<()> {
    let (Share { rank, ranks }, comm) = (comm.share, Arc::clone(comm));
    let bytes = work.as_ref().map_or(0, |(_, out)| out.buffer().bytes());
    let mut node = node.in_lockstep(bytes);
    let declare = |(sum, out): (&Sum<A>, &mut Matrix<A>)| -> Result<(PartialsRead<A>, Write<A>)> {
        let shape = [out.rows(), out.cols()];
        Ok((PartialsRead::declare(&mut node, sum, out)?, node.write("out", out, shape)?))
    };
    let work = work.map(declare).transpose()?;
    let group = GroupWrite::declare(&mut node, &comm)?;

    if !node.is_kernel() {
        return node.host(move |m| {
            let epochs = m.write(group.epochs);
            epochs[0] = epochs[0].wrapping_add(1);
            let Some((terms, out)) = work else { return comm.barrier(epochs[0]) };
            let place = |rank| comm.layout.one_shot_at(epochs[0], Share { rank, ranks });
            let out = m.write(out);
            terms.add(m, m.read(terms.terms), out);
            (0..ranks).for_each(|to| deliver(&comm, to, place(rank), cast_slice(out)));
            comm.barrier(epochs[0]);
            let message =
                |from| contents::<A>(&comm.memory(rank, place(from)..place(from) + bytes));
            let messages = Vec::from_iter((0..ranks).flat_map(message));
            reference::add_partials(&messages, None, out.len(), out);
        });
    }
    let (terms, extra) = work.map_or((1, false), |(terms, _)| (terms.each, terms.extra.is_some()));
    // A waiting block keeps the largest kernels off its multiprocessor, so a bare barrier has only as
    // many as it takes to give each arrival a lane.
    let blocks = if work.is_some() { comm.most_blocks } else { comm.most_blocks.min(ranks) };
    let launch = Launch::new([blocks, 1], 2 * THREADS, AllReduce { ranks, terms, extra });
    node.kernel(launch, move |a| {
        let nothing = Partials { partials: null(), extra: null(), width: 1, values: 0 };
        AllReduceParams {
            sum: work.map_or(nothing, |(terms, _)| terms.params(a)),
            out: work.map_or(null_mut(), |(_, out)| a.write(out).cast()),
            group: group.params(a),
        }
    })
}

/// On the CPU the terms are in `received`, if there is one.
fn add_partials<A: Activation>(
    mut node: Node<'_>,
    terms: PartialsRead<A>,
    received: Option<Buffer>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let out = node.write("out", out, [terms.rows, terms.width])?;
    let descriptor = AddPartials { terms: terms.each, extra: terms.extra.is_some() };
    node.finish(
        Launch::new([(terms.rows * terms.width).div_ceil(8 * THREADS), 1], THREADS, descriptor),
        move |a| AddPartialsParams { sum: terms.params(a), out: a.write(out).cast() },
        move |m| match &received {
            Some(received) => terms.add(m, &contents(received), m.write(out)),
            None => terms.add(m, m.read(terms.terms), m.write(out)),
        },
    )
}

/// `rows` sums, with `each` terms and perhaps one more.
#[derive(Clone, Copy)]
struct PartialsRead<A> {
    terms: Read<A>,
    extra: Option<Read<A>>,
    each: usize,
    rows: usize,
    width: usize,
}

impl<A: Activation> PartialsRead<A> {
    fn declare(node: &mut Node<'_>, sum: &Sum<A>, like: &Matrix<A>) -> Result<Self> {
        let (rows, width) = (like.rows(), like.cols());
        node.require(rows * width <= 1 << 30, || format!("{rows} x {width} values are too many"))?;
        let each = sum.terms.rows() / rows.max(1);
        let extra = node.read_if("extra", sum.extra.as_ref(), [rows, width])?;
        let terms = node.read("terms", &sum.terms, [rows * each, width])?;
        Ok(Self { terms, extra, each, rows, width })
    }

    fn params(self, addresses: &Addresses) -> Partials {
        Partials {
            partials: addresses.read(self.terms).cast(),
            extra: optional(addresses, self.extra),
            width: self.width as i32,
            values: (self.rows * self.width) as i32,
        }
    }

    fn add(self, memory: &HostMemory<'_>, terms: &[A], out: &mut [A]) {
        reference::add_partials(terms, self.extra.map(|extra| memory.read(extra)), self.width, out);
    }
}

/// Declares a read of this rank's symmetric buffer. On the CPU, the bytes are in the buffer that comes too.
pub(super) fn read_received<T: Pod>(
    node: &mut Node<'_>,
    comm: &Communicator,
    place: Range<usize>,
) -> Result<(Read<T>, Option<Buffer>)> {
    let (rank, count) = (comm.share.rank, place.len() / size_of::<T>());
    let declared = Matrix::over(comm.declared(rank, Some(place.clone())), 1, count);
    let received = (!node.is_kernel()).then(|| comm.memory(rank, place));
    Ok((node.read("received", &declared, [1, count])?, received))
}

pub(super) fn deliver(comm: &Communicator, receiver: usize, start: usize, message: &[u8]) {
    let mut place = comm.memory(receiver, start..start + message.len());
    place.with_host_mut(|place| place.copy_from_slice(message)).expect(UNHELD);
}

pub(super) fn contents<T: Pod>(received: &Buffer) -> Vec<T> {
    received.with_host(|bytes| cast_slice(bytes).to_vec()).expect(UNHELD)
}
