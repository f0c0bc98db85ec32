//! `lockstream bench`.

mod agents;
mod http;
mod ranks;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::ExitResult;
use super::launch::LaunchArgs;
use crate::bench::{DrawnAcceptance, Operation, Profile, StepBench, Stopwatch, median, picture};
use crate::distributed::no_hooks;
use crate::engine::{Budget, Options};
use crate::error::Result;
use crate::executor::ExecutorOptions;
use crate::scheduler::Limits;
use crate::speculative::{Algorithm, Speculation};
use ranks::TimedRanks;

/// Timed runs behind each median.
const RUNS: usize = 15;

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of requests in a decode step
    #[arg(long, num_args = 1.., value_delimiter = ',', default_value = "1,8,64", value_parser = counts(), value_name = "COUNT")]
    batch_size: Vec<usize>,
    /// The tokens that each request has read before
    #[arg(long, default_value_t = 8192, value_parser = counts(), value_name = "TOKENS")]
    input_len: usize,
    /// Accept drafts at random, at a rate for each position, since random weights accept none
    #[arg(long, num_args = 1.., value_delimiter = ',', conflicts_with = "agents", value_name = "RATE")]
    acceptance: Vec<f32>,
    /// Stream replies from a whole server on loopback, in place of timing steps
    #[arg(long, conflicts_with = "agents")]
    http: bool,
    /// The tokens in each of those replies
    #[arg(long, default_value_t = 512, requires = "http", value_parser = counts(), value_name = "TOKENS")]
    output_len: usize,
    /// Draw one layer's launches at the first batch size, as SVG
    #[arg(long, conflicts_with_all = ["agents", "http"], value_name = "FILE")]
    timeline: Option<PathBuf>,
    /// Time one rank of --tp-size with its peers absent [default: if there are too few cards for all]
    #[arg(long, conflicts_with_all = ["agents", "http"])]
    one_rank: bool,
    #[command(flatten)]
    load: agents::Flags,
    #[command(flatten)]
    launch: LaunchArgs,
}

fn counts() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 24)
}

pub fn run(args: &Args) -> ExitResult {
    match args.load.agents {
        Some(count) => agents::run(count.into(), &args.load, &args.launch),
        None => time_steps(args),
    }
}

fn time_steps(args: &Args) -> ExitResult {
    let slots = args.batch_size.iter().copied().max().unwrap_or(1);
    let options = Options { max_running_requests: Some(slots), ..args.launch.options() };
    let drawn = (!args.acceptance.is_empty())
        .then(|| DrawnAcceptance::new(&args.acceptance))
        .transpose()?;
    if args.http {
        let model =
            args.launch.start(&options, drawn.map_or(no_hooks(), |drawn| Arc::new(drawn)))?;
        let (prompt, reply) = (args.input_len, args.output_len);
        writeln!(
            io::stdout(),
            "Replies of {reply} tokens after one shared prompt of {prompt}, at temperature 1.{}",
            args.drawn_note()
        )?;
        return http::Load { prompt, reply }.time(model, &args.batch_size);
    }
    if options.executor.float32 {
        return Err("bench times the GPU kernels' precision, so it takes no --dtype float32".into());
    }
    let ranks = TimedRanks::open(&options, args.one_rank)?;
    let (device, mut options) = (&ranks.devices[0], ranks.options.clone());
    if device.gpu().is_none() && args.timeline.is_some() {
        return Err("--timeline draws a GPU's launches, so it excludes --device cpu".into());
    }
    let checkpoint = args.launch.source()?.checkpoint;
    let watches = ranks.devices.iter().map(Stopwatch::new).collect::<Result<Vec<_>>>()?;
    // Refuses what a server would refuse, before the weights are loaded.
    let Budget { drafter, limits, .. } = Budget::new(device, ranks.room, &checkpoint, &options)?;
    let load = |algorithm, options: &Options| {
        let speculation = Speculation { algorithm, ..options.speculation };
        let options = Options { speculation, ..options.clone() };
        StepBench::new(&watches, &checkpoint, &options, slots, args.input_len)
    };
    let mut bench = load(Algorithm::None, &options)?;

    let (mut out, limit) = (io::stdout(), watches[0].read_limit()?);
    if let Some(note) = ranks.note() {
        writeln!(out, "{note}\n")?;
    }
    if let Some(limit) = limit {
        writeln!(out, "{} reads {:.0} GB/s.\n", device.name(), limit / 1e9)?;
    }
    if let Some(trial) = bench.try_prefetch(&options)? {
        writeln!(out, "For a few requests, {trial}.\n")?;
        options.executor.prefetch_window = trial.window();
    }
    time_prefill(&mut bench, &options, args.input_len)?;
    time_decode(&mut bench, &options, &args.batch_size, limit)?;
    if device.gpu().is_some() {
        show_profiles(&mut bench, &options, args, device.name())?;
    }

    // Random prompts give prompt lookup nothing to draft.
    if drafter.has_weights() {
        drop(bench);
        writeln!(out, "\nDecode with drafts from {drafter}.{}", args.drawn_note())?;
        let mut bench = load(drafter, &options)?;
        time_drafts(&mut bench, &options, limits, &args.batch_size, drawn)?;
        let (batch, depth) = (args.batch_size[0], limits.most_drafts(args.batch_size[0]));
        if device.gpu().is_some() && depth > 0 {
            let [drafting, verifying] = bench.profile_speculation(batch, depth, &options)?;
            show_operations(&format!("drafting {depth} for batch {batch}"), &drafting)?;
            show_operations("their verification", &verifying)?;
        }
    }
    Ok(())
}

fn time_prefill(bench: &mut StepBench, options: &Options, tokens: usize) -> ExitResult {
    let (mut out, mut steps) = (io::stdout(), bench.prefill_steps(options)?);
    let time = median(1, || bench.prefill(&mut steps))?;
    let (rate, took) = (tokens as f64 / time.as_secs_f64(), millis(time));
    write!(out, "Prefill of {tokens} tokens: {took:.1} ms, {rate:.0} tokens/s.")?;
    if options.parallelism.ranks > 1 {
        let sent = steps.sent_bytes as f64;
        let (megabytes, rate) = (sent / 1e6, sent / time.as_secs_f64() / 1e9);
        write!(
            out,
            " A rank sends {megabytes:.3} MB and receives as much, at {rate:.1} GB/s each way."
        )?;
    }
    Ok(writeln!(out, "\n")?)
}

/// Only a GPU has a read `limit`, and other ways to launch a step.
fn time_decode(
    bench: &mut StepBench,
    options: &Options,
    batches: &[usize],
    limit: Option<f64>,
) -> ExitResult {
    let (mut out, has_peers) = (io::stdout(), options.parallelism.ranks > 1);
    let assumption = limit.map_or("", |_| " The share of the limit assumes uniform routing.");
    let sent = if has_peers { "  MB sent" } else { "" };
    let others = "  GB read  of limit | sustained     eager  one stream  no dependent launch";
    writeln!(out, "Decode after that many.{assumption}")?;
    writeln!(out, "batch   step ms  tokens/s{sent}{}", limit.map_or("", |_| others))?;
    for &batch in batches {
        let mut step = bench.decode_step(batch, options)?;
        let time = median(RUNS, || bench.decode(&mut step))?;
        write!(out, "{batch:5} {:9.3} {:9.0}", millis(time), batch as f64 / time.as_secs_f64())?;
        if has_peers {
            write!(out, " {:8.3}", step.sent_bytes as f64 / 1e6)?;
        }
        drop(step);
        if let Some(limit) = limit {
            let mut time_with = |change: fn(&mut ExecutorOptions)| -> Result<f64> {
                let mut options = options.clone();
                change(&mut options.executor);
                let mut step = bench.decode_step(batch, &options)?;
                median(RUNS, || bench.decode(&mut step)).map(millis)
            };
            let eager = time_with(|executor| executor.cuda_graph = false)?;
            let serial = time_with(|executor| executor.multi_stream = false)?;
            let plain = time_with(|executor| executor.dependent_launch = false)?;
            let mut again = bench.decode_step(batch, options)?;
            let sustained = millis(bench.sustained(&mut again)?);
            let bytes = bench.decode_bytes(batch) as f64;
            write!(
                out,
                " {:8.2} {:8.1}% |",
                bytes / 1e9,
                100.0 * bytes / time.as_secs_f64() / limit
            )?;
            write!(out, " {sustained:9.3} {eager:9.3} {serial:11.3} {plain:20.3}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

fn show_profiles(bench: &mut StepBench, options: &Options, args: &Args, gpu: &str) -> ExitResult {
    for (index, batch) in args.batch_size.iter().copied().map(Some).chain([None]).enumerate() {
        let profile = bench.profile(batch, options)?;
        let step =
            batch.map_or("the prompt's last whole chunk".into(), |batch| format!("batch {batch}"));
        if index == 0 {
            let title = format!("A layer with an indexer, {step}, on one stream of {gpu}");
            show_timeline(&title, &profile.timeline(), args.timeline.as_deref())?;
        }
        show_operations(&step, &profile)?;
    }
    Ok(())
}

fn show_operations(step: &str, profile: &Profile) -> ExitResult {
    let mut out = io::stdout();
    writeln!(out, "\nTime by operation, {step}, on one stream:\n      ms  launches  us each")?;
    for operation in profile.by_operation() {
        let (total, launches) = (millis(operation.time), operation.launches);
        let each = 1e3 * total / launches as f64;
        writeln!(out, "{total:8.3} {launches:9} {each:8.2}  {}", operation.name)?;
    }
    Ok(())
}

impl Args {
    /// What must be said of every figure that rests on drawn acceptance.
    fn drawn_note(&self) -> String {
        match &self.acceptance[..] {
            [] => String::new(),
            rates => format!(" Acceptance is drawn at {rates:?}, and is not the model's."),
        }
    }
}

fn show_timeline(title: &str, timeline: &[Operation], file: Option<&Path>) -> ExitResult {
    let (mut out, mut began) = (io::stdout(), Duration::ZERO);
    writeln!(out, "\n{title}:\n   at us  takes us")?;
    for Operation { name, time, .. } in timeline {
        writeln!(out, "{:8.2} {:9.2}  {name}", 1e3 * millis(began), 1e3 * millis(*time))?;
        began += *time;
    }
    let Some(file) = file else { return Ok(()) };
    let written = std::fs::write(file, picture(title, timeline));
    Ok(written.map_err(|cause| format!("cannot write {} (--timeline): {cause}", file.display()))?)
}

/// Times each depth that a server could pick.
fn time_drafts(
    bench: &mut StepBench,
    options: &Options,
    limits: Limits,
    batches: &[usize],
    drawn: Option<DrawnAcceptance>,
) -> ExitResult {
    let mut out = io::stdout();
    writeln!(out, "batch  drafts   step ms{}", drawn.map_or("", |_| "  tokens/s"))?;
    for &batch in batches {
        for depth in 1..=limits.most_drafts(batch) {
            let mut step = bench.speculative_step(batch, depth, options)?;
            let time = median(RUNS, || bench.speculate(&mut step))?;
            let rate = drawn.map(|drawn| batch as f64 * drawn.tokens(depth) / time.as_secs_f64());
            let rate = rate.map(|rate| format!(" {rate:9.0}")).unwrap_or_default();
            writeln!(out, "{batch:5} {depth:7} {:9.3}{rate}", millis(time))?;
        }
    }
    Ok(())
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
