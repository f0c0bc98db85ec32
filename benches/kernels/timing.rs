//! The method: a graph of several calls on different inputs, replayed with a cold L2.

use std::cell::LazyCell;
use std::rc::Rc;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use half::bf16;
use lockstream::internals::ops::{Recording, linear};
use lockstream::internals::*;

use crate::common::operands::Operands;

pub const BATCHES: [usize; 4] = [1, 8, 32, 128];
/// Queries in a prefill benchmark.
pub const PREFILL_ROWS: usize = 4096;

/// The least that one call must do.
#[derive(Clone, Copy)]
pub enum Work {
    Bytes(usize),
    Flops(usize),
    Tokens(usize),
}

/// The card, and a way to empty its L2.
pub struct Card {
    pub on: Operands,
    flush: Program,
}

impl Card {
    fn open() -> Self {
        let device =
            Device::cuda().unwrap_or_else(|reason| panic!("benchmarks need a GPU: {reason}"));
        let on = Operands::new(&device, 0);
        // Reading 512 MiB leaves nothing of ours in L2, and nothing dirty.
        let weights = on.weights(WeightFormat::Bf16, [1, 1, 1 << 16, 4096], 1.0);
        let (x, mut out) = (on.values(1, 4096), on.zeros::<bf16>(1, 1 << 16));
        let flush = capture(&on, Family::Decode, |rec| linear(rec, &x, &weights, &mut out));
        Self { on, flush }
    }

    /// The card's time for what `queue` queues. The `flushes` before it, about a tenth of a
    /// millisecond each, also keep the card busy until the host has queued everything.
    pub fn time(&self, flushes: usize, queue: impl FnOnce() -> Result<()>) -> Duration {
        (0..flushes).try_for_each(|_| self.flush.run()).unwrap();
        self.on.device.gpu().unwrap().time(queue).unwrap()
    }
}

/// A graph of what `record` records, on one stream.
fn capture(
    on: &Operands,
    family: Family,
    record: impl FnOnce(&mut Recording<bf16>) -> Result<()>,
) -> Program {
    let mut rec = Recording::new(&on.device, family).unwrap();
    record(&mut rec).unwrap();
    let mut options = lockstream_graphs::Options::default();
    options.streams = 1;
    let plan = rec.finish(&options).unwrap();
    let arena = on.device.allocate("scratch", plan.scratch_bytes()).unwrap();
    on.device.bind(plan, &arena, true).unwrap()
}

pub struct Bench {
    criterion: Criterion,
    /// Opened only if a benchmark is selected, so that listing them needs no GPU.
    card: Rc<LazyCell<Card>>,
    table: Vec<String>,
}

impl Bench {
    pub fn new() -> Self {
        let criterion = (Criterion::default().sample_size(15).nresamples(2000))
            .warm_up_time(Duration::from_millis(10))
            .measurement_time(Duration::from_millis(60))
            .configure_from_args();
        Self { criterion, card: Rc::new(LazyCell::new(Card::open)), table: Vec::new() }
    }

    /// Times a graph in which `call` has recorded itself `calls` times, each time on new inputs.
    pub fn calls(
        &mut self,
        id: &str,
        (family, calls): (Family, usize),
        work: Work,
        mut call: impl FnMut(&Operands, &mut Recording<bf16>) -> Result<()>,
    ) {
        let mut graph = None;
        self.measure(id, work, |card| {
            let all = |rec: &mut Recording<bf16>| (0..calls).try_for_each(|_| call(&card.on, rec));
            let graph = graph.get_or_insert_with(|| capture(&card.on, family, all));
            card.time(1, || graph.run()) / calls as u32
        });
    }

    /// Gives `once`'s times to criterion, and notes their median. The first run is not counted.
    pub fn measure(&mut self, id: &str, work: Work, mut once: impl FnMut(&Card) -> Duration) {
        let (family, case) = id.split_once('/').unwrap();
        let (card, mut times) = (self.card.clone(), Vec::new());
        let mut group = self.criterion.benchmark_group(family);
        group.sampling_mode(SamplingMode::Flat).bench_function(case, |bencher| {
            if times.is_empty() {
                once(&card);
            }
            bencher.iter_custom(|runs| {
                (0..runs).map(|_| once(&card)).inspect(|time| times.push(*time)).sum()
            });
        });
        group.finish();

        times.sort();
        let Some(seconds) = times.get(times.len() / 2).map(Duration::as_secs_f64) else { return };
        let rate = match work {
            Work::Bytes(bytes) => format!("{:.0} GB/s", bytes as f64 / seconds / 1e9),
            Work::Flops(flops) => format!("{:.0} TFLOP/s", flops as f64 / seconds / 1e12),
            Work::Tokens(tokens) => format!("{:.0} tokens/s", tokens as f64 / seconds),
        };
        self.table.push(format!("{id}\t{:.2}\t{rate}", seconds * 1e6));
    }

    pub fn print_table(&self) {
        if !self.table.is_empty() {
            println!(
                "benchmark\tmedian_us\trate on {}\n{}",
                self.card.on.device.name(),
                self.table.join("\n")
            );
        }
    }
}

/// Enough calls to hide a graph's own start, within a gigabyte or so of inputs.
pub fn calls_of(bytes: usize) -> usize {
    ((1 << 30) / bytes).clamp(1, 16)
}
