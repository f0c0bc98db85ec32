//! The ranks that share a model, and the symmetric buffers through which they exchange results.
//!
//! A rank writes into the others' buffers and reads only its own, since a write over PCIe does not
//! wait for an answer.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lockstream_graphs::Buffer;
use parking_lot::{Condvar, Mutex};

use super::{AbortFlag, Device, Matrix, Network, Share};
use crate::error::Result;
use crate::format::params::{BARRIER_BLOCKS, SYMMETRIC_HEADER};

/// How soon a rank that waits on the CPU notices the abort flag.
const ABORT_POLL: Duration = Duration::from_millis(20);
/// A rank without peers waits only for its own arrival.
const ABSENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Where the symmetric buffers lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// Each on its rank's GPU, which the others must be able to write.
    PeerMemory,
    HostMemory,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::HostMemory { "host memory" } else { "peer memory" })
    }
}

/// The largest message of each kind, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct SymmetricLayout {
    /// A sum up to this size takes one kernel, and a larger one the copy engines.
    pub one_shot: usize,
    pub reduced: usize,
    /// All the ranks' parts together.
    pub gathered: usize,
}

impl SymmetricLayout {
    /// Where a rank's one-shot message lies at an epoch.
    pub fn one_shot_at(&self, epoch: u32, sender: Share) -> usize {
        SYMMETRIC_HEADER as usize
            + (epoch as usize % 2 * sender.ranks + sender.rank) * self.one_shot
    }

    /// Where a reduce-scatter's slices arrive.
    pub fn scattered_at(&self, ranks: usize) -> usize {
        SYMMETRIC_HEADER as usize + 2 * ranks * self.one_shot
    }

    /// Where an all-gather's parts arrive.
    pub fn gathered_at(&self, ranks: usize) -> usize {
        self.scattered_at(ranks) + self.reduced
    }

    fn bytes(&self, ranks: usize) -> usize {
        self.gathered_at(ranks) + self.reduced.max(self.gathered)
    }
}

struct SymmetricBuffer {
    memory: Buffer,
    /// What the header is to a kernel: the latest epoch at which each rank has arrived.
    arrivals: Mutex<Vec<u32>>,
    arrived: Condvar,
}

/// One rank's place in its tensor-parallel group.
pub struct Communicator {
    pub share: Share,
    pub layout: SymmetricLayout,
    /// How long a collective waits for another rank.
    pub timeout: Duration,
    pub abort_flag: Arc<AbortFlag>,
    /// The collectives that each block has begun.
    pub epochs: Matrix<u32>,
    /// Of a launch that waits for the other ranks. It is the same on all.
    pub most_blocks: usize,
    /// If the group spans machines. It then has no symmetric buffers, and no one-shot kernel.
    pub network: Option<Network>,
    /// On the network, a sum up to this size takes one all-gather, and a larger one two collectives.
    pub gathered_sum: usize,
    /// Whether the other ranks are [absent](Self::with_absent_peers).
    is_alone: bool,
    buffers: Vec<Arc<SymmetricBuffer>>,
    /// On the CPU, a program holds what it declares for all of its run, which would keep the other
    /// ranks out. So it declares these, which are never touched, and gets the same order.
    proxies: Vec<Buffer>,
}

impl Communicator {
    /// A communicator for each device, which together are a group.
    pub fn form(
        devices: &[Device],
        layout: SymmetricLayout,
        route: Route,
        timeout: Duration,
    ) -> Result<Vec<Self>> {
        let (ranks, bytes) = (devices.len(), layout.bytes(devices.len()));
        let name = |rank| format!("symmetric buffer {rank}");
        let allocate = |rank: usize| -> Result<_> {
            let make = if route == Route::HostMemory { Matrix::on_host } else { Matrix::zeros };
            let memory: Matrix<u8> = make(&devices[rank], &name(rank), 1, bytes)?;
            let (arrivals, arrived) = (Mutex::new(vec![0; ranks]), Condvar::new());
            Ok(Arc::new(SymmetricBuffer { memory: memory.row(0), arrivals, arrived }))
        };
        let shared: Vec<_> = (0..ranks).map(allocate).collect::<Result<_>>()?;
        let abort_flag = Arc::new(AbortFlag::new(&devices[0])?);
        let communicator = |(rank, device): (usize, &Device)| {
            let proxied = 0..if device.kernels().is_some() { 0 } else { ranks };
            let proxy = |rank| Ok(Buffer::host(&name(rank), bytes)?);
            Ok(Self {
                share: Share { rank, ranks },
                layout,
                timeout,
                abort_flag: Arc::clone(&abort_flag),
                epochs: Matrix::zeros(device, "epochs", 1, BARRIER_BLOCKS as usize)?,
                most_blocks: most_blocks(devices),
                network: None,
                gathered_sum: 0,
                is_alone: false,
                buffers: shared.clone(),
                proxies: proxied.map(proxy).collect::<Result<_>>()?,
            })
        };
        let communicators = devices.iter().enumerate().map(communicator).collect();
        // A buffer is zeroed on its own rank's queue, which another's first write must not overtake.
        devices.iter().try_for_each(Device::synchronize)?;
        communicators
    }

    /// A communicator for each of this machine's devices, which are the ranks from `first` on.
    pub fn on_network(
        devices: &[Device],
        networks: Vec<Network>,
        first: Share,
        layout: SymmetricLayout,
        timeout: Duration,
    ) -> Result<Vec<Self>> {
        let abort_flag = Arc::new(AbortFlag::new(&devices[0])?);
        let communicator = |((rank, device), network)| {
            Ok(Self {
                share: Share { rank, ..first },
                layout: SymmetricLayout { one_shot: 0, ..layout },
                timeout,
                abort_flag: Arc::clone(&abort_flag),
                epochs: Matrix::zeros(device, "epochs", 1, BARRIER_BLOCKS as usize)?,
                most_blocks: BARRIER_BLOCKS as usize,
                network: Some(network),
                gathered_sum: layout.one_shot,
                is_alone: false,
                buffers: Vec::new(),
                proxies: Vec::new(),
            })
        };
        (first.rank..).zip(devices).zip(networks).map(communicator).collect()
    }

    /// One rank of a group whose other ranks do not exist, for timing it. **Its results are wrong.**
    ///
    /// It has a real rank's plan. But no barrier waits, a peer's one-shot message is zero, and a copy
    /// for a peer comes back as that peer's own, so later kernels get data of the usual kind.
    pub fn with_absent_peers(
        device: &Device,
        share: Share,
        layout: SymmetricLayout,
    ) -> Result<Self> {
        // Epochs are compared by their difference, so this is ahead for a billion barriers.
        const FAR_AHEAD: u32 = 1 << 30;
        let (devices, blocks) = (vec![device.clone(); share.ranks], BARRIER_BLOCKS as usize);
        let mut peers = Self::form(&devices, layout, Route::PeerMemory, ABSENT_TIMEOUT)?;
        let communicator = peers.remove(share.rank);
        let arrivals = FAR_AHEAD.to_ne_bytes().repeat(blocks);
        for peer in peers {
            let start = peer.share.rank * arrivals.len();
            device.write(&mut peer.memory(share.rank, start..start + arrivals.len()), &arrivals)?;
            peer.arrive(FAR_AHEAD);
        }
        Ok(Self { is_alone: true, most_blocks: blocks, ..communicator })
    }

    /// Whether a sum of so many bytes is one exchange, and not a reduce-scatter and an all-gather.
    pub fn adds_in_one_step(&self, bytes: usize) -> bool {
        bytes <= self.layout.one_shot.max(self.gathered_sum)
    }

    /// Where a copy for `receiver` goes: whose symmetric buffer, and which sender's place in it.
    pub fn destination(&self, receiver: usize) -> [usize; 2] {
        if self.is_alone { [self.share.rank, receiver] } else { [receiver, self.share.rank] }
    }

    /// Some bytes of a rank's symmetric buffer.
    pub fn memory(&self, rank: usize, bytes: Range<usize>) -> Buffer {
        self.buffers[rank].memory.slice(bytes)
    }

    /// What a node declares in order to use those bytes, or with `None` the whole buffer.
    pub fn declared(&self, rank: usize, bytes: Option<Range<usize>>) -> Buffer {
        let whole = self.proxies.get(rank).unwrap_or(&self.buffers[rank].memory);
        whole.slice(bytes.unwrap_or(0..whole.bytes()))
    }

    /// On the CPU: tells every rank that this one has reached `epoch`.
    pub fn arrive(&self, epoch: u32) {
        for buffer in &self.buffers {
            buffer.arrivals.lock()[self.share.rank] = epoch;
            buffer.arrived.notify_one();
        }
    }

    /// On the CPU: the latest epoch that this rank has heard of from `sender`.
    pub fn arrival_of(&self, sender: usize) -> u32 {
        self.buffers[self.share.rank].arrivals.lock()[sender]
    }

    /// On the CPU: arrives at `epoch`, and waits until all ranks have.
    pub fn barrier(&self, epoch: u32) {
        self.arrive(epoch);
        let (local, began) = (&self.buffers[self.share.rank], Instant::now());
        let mut arrivals = local.arrivals.lock();
        while let Some(late) = arrivals.iter().position(|at| (at.wrapping_sub(epoch) as i32) < 0) {
            if self.abort_flag.is_raised() || began.elapsed() > self.timeout {
                return self.abort_flag.blame(late);
            }
            local.arrived.wait_for(&mut arrivals, ABORT_POLL);
        }
    }

    /// Whether every collective that has ended so far gave its true result.
    pub fn check(&self) -> Result<()> {
        self.abort_flag.check(self.timeout)
    }
}

/// Prefill's kernels take a whole multiprocessor each. So where ranks share a GPU, those that wait must
/// leave one empty for the last, even with a second worker's ranks beside them.
fn most_blocks(devices: &[Device]) -> usize {
    let allowed_on = |device: &Device| {
        let ordinal = device.ordinal()?;
        let ranks = devices.iter().filter(|other| other.ordinal() == Some(ordinal)).count();
        (ranks > 1).then_some(device.kernels()?.multiprocessors() / (2 * ranks))
    };
    devices.iter().filter_map(allowed_on).fold(BARRIER_BLOCKS as usize, usize::min).max(1)
}
