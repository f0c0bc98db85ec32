//! A model in mid-conversation, whose steps can be replayed and timed.

use std::time::Duration;

use bytemuck::Zeroable;
use half::bf16;

use super::profile::Profile;
use super::ranks::{Rank, time_together};
use super::stopwatch::{Stopwatch, median};
use crate::Recording;
use crate::device::{KernelSpec, Matrix, Program};
use crate::distributed::in_parallel;
use crate::engine::Options;
use crate::error::{Error, Result};
use crate::executor::PrefetchTrial;
use crate::format::{Family, INDEX_RATIO, MAX_DRAFTS, PAGE_TOKENS, Row, SampleRequest, Sampled};
use crate::kernels::memory::random_bits;
use crate::kernels::{comm, sampling, speculative};
use crate::kv_cache::Tiers;
use crate::models::{Checkpoint, Forward, Model};
use crate::scheduler::{DraftLimits, Limits};

/// A model with the state of one random prompt in each of its slots.
///
/// Tokens are random too, and differ from slot to slot, so that they spread over the experts.
pub struct StepBench {
    pub(super) ranks: Vec<Rank>,
    pub(super) prompt: usize,
    /// What reading the prompt took, the first time.
    pub cold_prompt: Duration,
    /// Pages for each slot: the prompt's, and one that decode steps go round in.
    pages: usize,
    tokens: u64,
}

/// One size of step, ready to run: the forward pass and a greedy sample for each request.
pub struct Timed {
    pub(super) ranks: Vec<RankStep>,
    pub(super) runs: usize,
    /// What a rank sends to the others in a run, and also what it receives.
    pub sent_bytes: usize,
}

pub(super) struct RankStep {
    pub program: Program,
    pub rows: Matrix<Row>,
    pub samples: Matrix<SampleRequest>,
    pub sampled: Matrix<Sampled>,
}

/// The steps that read the prompt. None has padding, which absent peers would hand back as real rows.
pub struct Prefill {
    chunk: Timed,
    rest: Option<Timed>,
    /// What a rank sends to the others for the whole prompt.
    pub sent_bytes: usize,
}

impl Timed {
    fn rows(&self) -> usize {
        self.ranks[0].rows.rows()
    }
}

impl StepBench {
    /// Loads the model, reads a prompt in the first slot and copies its state to the others. It
    /// has its drafter only if the options name it.
    ///
    /// There is a stopwatch for each of the options' ranks, or one for a rank with absent peers.
    pub fn new(
        watches: &[Stopwatch],
        checkpoint: &Checkpoint,
        options: &Options,
        slots: usize,
        prompt: usize,
    ) -> Result<Self> {
        let config = checkpoint.config();
        // Grids follow the longest context, so it is the one that a server would have.
        let context = options.context_length.unwrap_or(config.max_position_embeddings);
        let pages = (prompt + PAGE_TOKENS).div_ceil(PAGE_TOKENS);
        if prompt == 0 || slots == 0 || prompt + PAGE_TOKENS > context {
            return Err(Error::Options(format!(
                "cannot time {slots} requests of {prompt} tokens: it takes at least one of each, \
                 and {PAGE_TOKENS} more tokens within the context length of {context}"
            )));
        }
        let depth = if options.speculation.algorithm.has_weights() { MAX_DRAFTS } else { 0 };
        let limits = Limits {
            vocab: config.vocab_size,
            context,
            slots,
            pages: slots * pages,
            prefill_tokens: chunk_rows(options, prompt),
            prefill_samples: 1,
            tiers: Tiers::default(),
            drafts: DraftLimits { depth, is_fixed: false, rows: slots * (1 + depth) },
        };
        let ranks = Rank::load_all(watches, checkpoint, options, limits)?;
        let mut bench = Self { ranks, prompt, cold_prompt: Duration::ZERO, pages, tokens: 0 };
        let mut steps = bench.prefill_steps(options)?;
        bench.cold_prompt = bench.prefill(&mut steps)?;
        bench.ranks.iter().try_for_each(|rank| spread(rank, pages))?;
        Ok(bench)
    }

    pub fn prefill_steps(&mut self, options: &Options) -> Result<Prefill> {
        let rows = chunk_rows(options, self.prompt);
        let (chunk, left) = (self.step(Family::Prefill, rows, options)?, self.prompt % rows);
        let rest = (left > 0).then(|| self.step(Family::Prefill, left, options)).transpose()?;
        let sent_bytes =
            self.prompt / rows * chunk.sent_bytes + rest.as_ref().map_or(0, |rest| rest.sent_bytes);
        Ok(Prefill { chunk, rest, sent_bytes })
    }

    /// A step for one token of each of the first `batch` slots.
    pub fn decode_step(&mut self, batch: usize, options: &Options) -> Result<Timed> {
        let slots = self.ranks[0].cache.slots.rows();
        if !(1..=slots).contains(&batch) {
            return Err(Error::Options(format!("a batch of {batch} is not from 1 to {slots}")));
        }
        self.step(Family::Decode, batch, options)
    }

    pub(super) fn step(
        &mut self,
        family: Family,
        count: usize,
        options: &Options,
    ) -> Result<Timed> {
        let ranks = in_parallel(self.ranks.iter_mut(), |rank| bind(rank, family, count, options))?;
        let sent_bytes = comm::sent_bytes(ranks[0].program.plan(), options.parallelism.ranks);
        Ok(Timed { ranks, runs: 0, sent_bytes })
    }

    pub(super) fn row(&mut self, slot: usize, position: usize, before: usize, after: usize) -> Row {
        self.tokens += 1;
        let vocab = self.ranks[0].model.config().vocab_size;
        Row {
            token: (random_bits(0, self.tokens) % vocab as u64) as i32,
            position: position as i32,
            slot: slot as i32,
            page: (slot * self.pages + position / PAGE_TOKENS) as i32,
            before: before as i32,
            after: after as i32,
        }
    }

    fn run(&self, step: &mut Timed, rows: &[Row]) -> Result<Duration> {
        for (rank, step) in self.ranks.iter().zip(&mut step.ranks) {
            step.rows.overwrite(rank.device(), rows)?;
        }
        let time = time_together(&self.ranks, 16, |rank| step.ranks[rank].program.run())?;
        self.finish(step, 1).map(|()| time)
    }

    /// Counts a run, whose requests have `length` samples each.
    pub(super) fn finish(&self, step: &mut Timed, length: usize) -> Result<()> {
        step.runs += 1;
        let sampled = step.ranks[0].sampled.download(self.ranks[0].device())?;
        if sampled.iter().step_by(length).any(|first| first.token < 0) {
            return Err(Error::Engine("a timed step gave logits that are not finite".into()));
        }
        Ok(())
    }

    /// Reads a new prompt into the first slot.
    pub fn prefill(&mut self, steps: &mut Prefill) -> Result<Duration> {
        let (Prefill { chunk, rest, .. }, prompt) = (steps, self.prompt);
        let rows = chunk.rows();
        let whole = (0..prompt / rows).map(|index| self.chunk(chunk, index * rows));
        let whole = whole.sum::<Result<Duration>>()?;
        let rest = rest.as_mut().map(|rest| self.chunk(rest, prompt / rows * rows));
        Ok(whole + rest.transpose()?.unwrap_or_default())
    }

    fn chunk(&mut self, step: &mut Timed, start: usize) -> Result<Duration> {
        let length = step.rows();
        let rows: Vec<_> = (0..length).map(|i| self.row(0, start + i, i, length - 1 - i)).collect();
        self.run(step, &rows)
    }

    /// Runs the next decode step. Positions advance, and requests are out of phase as they are in
    /// a server, so that some complete a row of compressed KV in every step.
    pub fn decode(&mut self, step: &mut Timed) -> Result<Duration> {
        let (prompt, runs) = (self.prompt, step.runs);
        let row = |slot| self.row(slot, prompt + (runs + 3 * slot) % PAGE_TOKENS, 0, 0);
        let rows: Vec<_> = (0..step.rows()).map(row).collect();
        self.run(step, &rows)
    }

    /// The time of a decode step among two seconds of them, with no pause in which the GPU could
    /// cool. A GPU at its power limit lowers its clock.
    pub fn sustained(&mut self, step: &mut Timed) -> Result<Duration> {
        let runs = self.decode(step)?.as_secs_f64().recip().ceil() as u32;
        let queue = |rank: usize| (0..runs).try_for_each(|_| step.ranks[rank].program.run());
        Ok(median(1, || time_together(&self.ranks, 0, queue))? / runs)
    }

    /// The least that a rank must read in a decode step, if routing is uniform.
    pub fn decode_bytes(&self, batch: usize) -> usize {
        let Rank { model, cache, .. } = self.last();
        let top_k = model.config().index_topk;
        model.bytes_read(batch) + batch * cache.layout().bytes_read(self.prompt, top_k)
    }

    /// The last rank's, on a GPU: that of a decode step for `batch`, or without one that of the
    /// prompt's last whole chunk.
    pub fn profile(&mut self, batch: Option<usize>, options: &Options) -> Result<Profile> {
        let record = |bench: &mut Self, options: &Options| match batch {
            Some(batch) => bench.decode_step(batch, options),
            None => bench.step(Family::Prefill, chunk_rows(options, bench.prompt), options),
        };
        let run = |bench: &mut Self, step: &mut Timed| match batch {
            Some(_) => bench.decode(step),
            None => bench.chunk(step, (bench.prompt / step.rows() - 1) * step.rows()),
        };
        let (step, trace) = self.trace(options, record, run)?;
        let (config, plan) =
            (self.last().model.config(), step.ranks[step.ranks.len() - 1].program.plan());
        // Copies are nodes of the plan, and not in the trace.
        let launches_before = |node| (0..node).filter(|&node| plan.is_kernel(node)).count();
        let launches = |layer| {
            let nodes = Model::nodes_of_layer(plan, layer)?;
            Some(launches_before(nodes.start)..launches_before(nodes.end))
        };
        let layers = config.num_hash_layers..config.num_hidden_layers;
        let indexed = layers.filter(|&layer| config.compress_ratios[layer] == INDEX_RATIO);
        Ok(Profile::new(&trace, indexed.filter_map(launches).collect()))
    }

    /// Records a step on one stream with kernels that note their times, and runs it.
    pub(super) fn trace<S>(
        &mut self,
        options: &Options,
        record: impl FnOnce(&mut Self, &Options) -> Result<S>,
        run: impl Fn(&mut Self, &mut S) -> Result<Duration>,
    ) -> Result<(S, Vec<(u64, KernelSpec)>)> {
        let (device, mut options) = (self.last().device().clone(), options.clone());
        options.executor.multi_stream = false;
        let kernels =
            device.kernels().ok_or_else(|| Error::Options("a profile needs a GPU".into()))?;
        kernels.set_traced(true);
        let step = record(self, &options);
        kernels.set_traced(false);
        let (mut step, mut trace) = (step?, Vec::new());
        // The first run only warms up.
        for _ in 0..2 {
            run(self, &mut step)?;
            trace = kernels.take_trace()?;
        }
        Ok((step, trace))
    }

    /// What a server's start-up would try.
    pub fn try_prefetch(&self, options: &Options) -> Result<Option<PrefetchTrial>> {
        let rank = self.last();
        let context = rank.cache.page_table.cols() * PAGE_TOKENS;
        PrefetchTrial::run(rank.device(), &rank.model, &options.executor, context)
    }

    fn last(&self) -> &Rank {
        self.ranks.last().expect("there is a rank")
    }
}

fn chunk_rows(options: &Options, prompt: usize) -> usize {
    options.chunked_prefill_size.unwrap_or(8192).clamp(1, prompt)
}

/// Copies the first slot's state, with its `pages`, to the others.
fn spread(rank: &Rank, pages: usize) -> Result<()> {
    let (device, cache) = (rank.device(), &rank.cache);
    let (slots, width) = (cache.slots.rows(), cache.page_table.cols());
    for (pool, units) in [(&cache.slots, 1), (&cache.pages, pages)] {
        let units_of = |slot: usize| pool.view(slot * units..(slot + 1) * units);
        let state = units_of(0).download(device)?;
        (1..slots).try_for_each(|slot| units_of(slot).overwrite(device, &state))?;
    }
    let page = |i: usize| (i / width * pages + (i % width).min(pages - 1)) as i32;
    cache.page_table.share().overwrite(device, &Vec::from_iter((0..slots * width).map(page)))
}

fn bind(rank: &mut Rank, family: Family, count: usize, options: &Options) -> Result<RankStep> {
    let Rank { watch, model, cache, communicator } = rank;
    let (device, requests) = (watch.device(), if family == Family::Decode { count } else { 1 });
    let sample = |slot| SampleRequest { row: slot, slot, ..SampleRequest::zeroed() };
    let samples = Vec::from_iter((0..requests as i32).map(sample));
    let samples = Matrix::upload(device, "sample requests", 1, &samples)?;
    let rows = Matrix::zeros(device, "rows", count, 1)?;
    let mut sampled = Matrix::zeros(device, "sampled", requests, 1)?;

    let mut rec = Recording::<bf16>::new(device, family)?;
    rec.prefetch_weights(count, options.executor.prefetch_window);
    let mut logits = rec.scratch("logits", requests, model.config().vocab_size);
    let group = communicator.as_ref().map(|communicator| options.parallelism.group(communicator));
    model.forward(&mut rec, &rows, &samples, cache, group, &mut logits)?;
    sampling::sample(&mut rec, &samples, &logits, None, &mut sampled)?;
    speculative::accept(
        &mut rec,
        &samples,
        &rows,
        None,
        None,
        &mut sampled,
        &mut cache.progress(),
    )?;
    let plan = rec.finish(&options.executor.ordering())?;
    let program = device.bind_alone(plan, options.executor.cuda_graph)?;
    Ok(RankStep { program, rows, samples, sampled })
}
