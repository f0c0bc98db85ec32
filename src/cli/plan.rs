//! `lockstream plan`.

use std::io::{self, Write};

use super::{Outcome, serve, serving};
use crate::device::{Capacity, Device};
use crate::engine::{Blueprint, Budget, DeviceChoice, Limits, Mode, Size};
use crate::format::{Family, PAGE_TOKENS};
use crate::model::Model;

/// An RTX PRO 6000's.
const MULTIPROCESSORS: usize = 188;

#[derive(clap::Args)]
pub struct Args {
    /// The memory of a card
    #[arg(long, default_value_t = 96.0, value_parser = serving::positive, value_name = "GiB")]
    card_memory: f64,
    /// Draw a layer's operations by stream, for Graphviz, in place of the budget
    #[arg(long)]
    dot: bool,
    /// The layer to draw [default: the first with an indexer]
    #[arg(long, requires = "dot", value_name = "INDEX")]
    layer: Option<usize>,
    /// Draw a prefill step in place of a decode step
    #[arg(long, requires = "dot")]
    prefill: bool,
    /// The tokens in the step that is drawn
    #[arg(long, requires = "dot", default_value_t = 1, value_name = "COUNT")]
    rows: usize,
    #[command(flatten, next_help_heading = "As for serve")]
    serve: serve::Args,
}

pub fn run(args: &Args) -> Outcome {
    let options = args.serve.options();
    if options.device == DeviceChoice::Cpu {
        return Err("plan is for a card, so it does not take --device cpu".into());
    }
    if options.disaggregation.mode == Mode::Local {
        return Err("plan is for one worker; give --disaggregation-mode prefill or decode".into());
    }
    let checkpoint = args.serve.launch.configuration()?;
    let (device, config) = (Device::dry_gpu(MULTIPROCESSORS), checkpoint.config());
    let card = (args.card_memory * f64::from(1 << 30)) as usize;
    // A picture is wanted even of a model that does not fit.
    let total = if args.dot { 1 << 50 } else { card };
    let budget = Budget::new(&device, Capacity { total, free: total }, &checkpoint, &options)?;
    if !args.dot {
        return Ok(write!(io::stdout(), "{}", table(&budget, card))?);
    }

    let (ratios, layers) = (&config.compress_ratios, config.num_hidden_layers);
    let layer = args.layer.or(ratios.iter().position(|&ratio| ratio == 4)).unwrap_or(0);
    if layer >= layers {
        return Err(format!("--layer is {layer}, but the model has {layers} layers").into());
    }
    let limits = Limits { pages: 2, ..budget.limits };
    let blueprint = Blueprint::new(&device, &checkpoint, &options, limits, &|_| ())?;
    let family = if args.prefill { Family::Prefill } else { Family::Decode };
    let plan = blueprint.forward(family, args.rows)?;
    Ok(write!(io::stdout(), "{}", plan.dot(Model::nodes_of_layer(plan, layer)))?)
}

fn table(budget: &Budget, card: usize) -> String {
    let Limits { slots, pages, context, tiers, .. } = budget.limits;
    let rows = [
        ("weights", budget.weights, String::new()),
        ("scratch", budget.scratch, String::new()),
        ("slots", budget.slots, format!("{slots} running requests")),
        ("pages", budget.pages, format!("{} tokens, {context} in a request", pages * PAGE_TOKENS)),
        ("snapshots", budget.snapshots, format!("{} places to resume", tiers.snapshots)),
        ("on the card", budget.on_device(), format!("of {}", Size(card))),
        ("host tier", budget.host_tier, format!("{} tokens", tiers.host_pages * PAGE_TOKENS)),
        ("host swap", budget.swap, format!("{} tokens", tiers.swap_pages * PAGE_TOKENS)),
    ];
    let row = |(name, bytes, remark): (&str, usize, String)| {
        format!("{name:12}{:>10}  {remark}", Size(bytes).to_string()).trim_end().to_owned() + "\n"
    };
    rows.map(row).concat()
}
