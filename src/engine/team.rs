//! Forms a worker's ranks into a team, on the first route that passes a test.
//!
//! Cards can advertise peer access that hangs or loses writes, as they do behind an IOMMU or a PCIe
//! switch with ACS. So no route is trusted before it has carried known data, in time.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use half::bf16;

use super::budget::Size;
use super::{Limits, Options};
use crate::device::lull::Launching;
use crate::device::{Device, MailboxLayout, Matrix, Member, Program, Route};
use crate::error::{Error, Result};
use crate::format::{Activation, Family};
use crate::model::Config;
use crate::ops::{self, Recording, Sum};

/// How long a rank waits for another in the test.
const TEST_PATIENCE: Duration = Duration::from_secs(5);
/// A message of the test is rows of this many values: one, and then enough for the copy engines.
const TEST_WIDTH: usize = 128;
const MOST_TEST_ROWS: usize = 1 << 14;

/// A member for each device, and the route that they use. One rank needs no team.
pub fn form_team(
    devices: &[Device],
    config: &Config,
    options: &Options,
    limits: Limits,
) -> Result<Option<(Vec<Arc<Member>>, Route)>> {
    if devices.len() == 1 {
        return Ok(None);
    }
    let attempt = |route| {
        set_peer_access(devices, route != Route::HostMemory)?;
        let members = Member::form(devices, layout(config, options, limits), route, TEST_PATIENCE)?;
        let members: Vec<_> = members.into_iter().map(Arc::new).collect();
        let times = test(devices, &members)?;
        let memory = if route == Route::HostMemory { "host" } else { "peer" };
        tracing::info!("{} ranks add through {memory} memory: {times}", devices.len());
        // A late rank is thus named before the watchdog can blame the step.
        let patient = |own: Arc<Member>| Arc::new(own.with_patience(options.watchdog_timeout / 2));
        Ok(Some((members.into_iter().map(patient).collect(), route)))
    };
    let route = options.parallelism.route;
    let mut outcome = attempt(route);
    if let Err(cause) = &outcome
        && route != Route::HostMemory
    {
        tracing::warn!(
            "peer access does not work, so the ranks use host memory, which is slower: {cause}. An \
             IOMMU or ACS can cause this. --disable-peer-access skips the attempt, as \
             NCCL_P2P_DISABLE does for NCCL"
        );
        outcome = attempt(Route::HostMemory);
    }
    outcome.map_err(|cause: Error| {
        Error::Device(format!("the ranks cannot exchange results through host memory: {cause}"))
    })
}

/// The first rank's place, with the memory of the others left out.
pub(super) fn team_on_paper(
    device: &Device,
    config: &Config,
    options: &Options,
    limits: Limits,
) -> Result<Option<Arc<Member>>> {
    if options.parallelism.ranks == 1 {
        return Ok(None);
    }
    let others = (1..options.parallelism.ranks).map(|_| device.dry());
    let devices: Vec<_> = [device.clone()].into_iter().chain(others).collect();
    let layout = layout(config, options, limits);
    let members = Member::form(&devices, layout, Route::PeerMemory, Duration::ZERO)?;
    Ok(members.into_iter().next().map(Arc::new))
}

fn layout(config: &Config, options: &Options, limits: Limits) -> MailboxLayout {
    let row = config.hidden_size * if options.float32 { 4 } else { 2 };
    let reduced = limits.prefill_tokens.max(limits.slots) * row;
    let one_shot = options.parallelism.one_shot_bytes / (options.parallelism.ranks - 1);
    let gathered = limits.prefill_draws.max(limits.slots) * limits.vocab * size_of::<f32>();
    MailboxLayout { one_shot: reduced.min(one_shot / row * row), reduced, gathered }
}

fn set_peer_access(devices: &[Device], on: bool) -> Result<()> {
    let cards = || devices.iter().filter_map(Device::gpu);
    cards().try_for_each(|own| cards().try_for_each(|other| own.set_peer_access(other, on)))
}

/// Says how long its messages took. The small one comes first: its kernel gives up by itself, which a
/// copy cannot.
fn test(devices: &[Device], members: &[Arc<Member>]) -> Result<String> {
    let row = TEST_WIDTH * size_of::<bf16>();
    let mut times = Vec::new();
    for rows in [1, MOST_TEST_ROWS.min(members[0].layout.reduced / row)] {
        let trial = |(device, member)| Trial::new(device, member, rows).map(Arc::new);
        let trials: Vec<_> = devices.iter().zip(members).map(trial).collect::<Result<_>>()?;
        let ((report, reports), _launching) = (mpsc::channel(), Launching::begin());
        for trial in &trials {
            let (trial, report) = (Arc::clone(trial), report.clone());
            // Not joined, since one that hangs must not hang the start.
            thread::spawn(move || {
                let outcome = trial.run();
                drop(trial); // Or its memory might be freed during the next trial, which that would stall.
                drop(report.send(outcome));
            });
        }
        // All are heard before any is judged, for the same reason.
        let hung = |_| Error::Device("a copy between the ranks never ended".into());
        let hear = |_| reports.recv_timeout(4 * TEST_PATIENCE).map_err(hung);
        let outcomes: Vec<_> = trials.iter().map(hear).collect::<Result<_>>()?;
        let slowest = outcomes
            .into_iter()
            .try_fold(Duration::ZERO, |most, own| own.map(|own| own.max(most)))?;
        times.push(format!("{} in {slowest:.0?}", Size(rows * row)));
    }
    Ok(times.join(", "))
}

/// One rank's part in adding a message.
struct Trial {
    device: Device,
    member: Arc<Member>,
    program: Program,
    message: Matrix<bf16>,
    out: Matrix<bf16>,
}

impl Trial {
    fn new(device: &Device, member: &Arc<Member>, rows: usize) -> Result<Self> {
        let message = Matrix::zeros(device, "test message", rows, TEST_WIDTH)?;
        let mut out = Matrix::zeros(device, "test sum", rows, TEST_WIDTH)?;
        let mut rec = Recording::new(device, Family::Decode)?;
        ops::all_reduce(&mut rec, member, &Sum { terms: message.share(), extra: None }, &mut out)?;
        let program = rec.bind_in_line()?;
        Ok(Self { device: device.clone(), member: Arc::clone(member), program, message, out })
    }

    /// Each round has other values, so that stale ones show. Gives the time of the fastest.
    fn run(&self) -> Result<Duration> {
        let (share, count) = (self.member.share, self.out.rows() * TEST_WIDTH);
        let mut fastest = Duration::MAX;
        for round in 0..4 {
            // Eight of these add up exactly.
            let value = |rank, at: usize| ((7 * at + 13 * rank + 5 * round) % 31) as f32;
            let own: Vec<_> = (0..count).map(|at| bf16::round(value(share.rank, at))).collect();
            self.message.share().overwrite(&self.device, &own)?;
            let began = Instant::now();
            self.program.run()?;
            self.device.synchronize()?;
            fastest = fastest.min(began.elapsed());
            self.member.check()?;
            for (at, got) in self.out.download(&self.device)?.into_iter().enumerate() {
                let due: f32 = (0..share.ranks).map(|rank| value(rank, at)).sum();
                if got.widen() != due {
                    let wrong = format!("rank {} got the sum {got}, not {due}", share.rank);
                    return Err(self.member.halt.raise(Error::Device(wrong)));
                }
            }
        }
        Ok(fastest)
    }
}
