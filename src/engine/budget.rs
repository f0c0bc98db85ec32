//! Decides every size before any memory is taken, from a rehearsal on a dry device.

use std::cell::Cell;
use std::fmt;

use super::blueprint::Blueprint;
use super::{Limits, Options};
use crate::device::{Capacity, Device};
use crate::error::{Error, Result};
use crate::format::PAGE_TOKENS;
use crate::model::{Checkpoint, Config};

/// Left free for what the driver allocates by itself: modules, graphs and their arguments.
const DRIVER_RESERVE: usize = 1 << 30;
/// The most requests that can end their prompts in one step.
const PREFILL_DRAWS: usize = 16;
/// A grid's slower axes end at 65,535 blocks, which larger steps can exceed.
const MAX_STEP_ROWS: usize = 32_768;

/// What a device's memory is spent on, in bytes, and the limits that follow.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub limits: Limits,
    pub weights: usize,
    /// Scratch, and the buffers that steps exchange with the host.
    pub scratch: usize,
    /// Windows, compressor tails and page tables.
    pub slots: usize,
    pub pages: usize,
}

impl Budget {
    /// Checks the options and every tensor's shape, and fits the caches into what is left of
    /// `capacity`.
    pub fn new(
        device: &Device,
        capacity: Capacity,
        checkpoint: &Checkpoint,
        options: &Options,
    ) -> Result<Self> {
        let config = checkpoint.config();
        let mut limits = wanted(config, options, device.kernels().is_some())?;
        let (dry, weights) = (device.dry(), Cell::new(0));
        let count = |bytes| weights.set(weights.get() + bytes);
        let rehearsal =
            Blueprint::new(&dry, checkpoint, options, Limits { pages: 1, ..limits }, &count)?;
        let slots =
            rehearsal.cache.slots.buffer().bytes() + rehearsal.cache.page_table.buffer().bytes();
        let page = options.cache_layout(config).page_bytes();
        let fixed = dry.allocated() - page + rehearsal.scratch_bytes();
        let (weights, scratch) = (weights.get(), fixed - weights.get() - slots);

        let share = (capacity.total as f64 * options.mem_fraction) as usize;
        let reserve = if device.kernels().is_some() { DRIVER_RESERVE } else { 0 };
        let allowed = share.min(capacity.free.saturating_sub(reserve));
        // Without a stated context, any pool that holds one prefill step will do.
        let least = options.context_length.unwrap_or(limits.prefill_tokens);
        let least_pages = least.div_ceil(PAGE_TOKENS) * page;
        if fixed + least_pages > allowed {
            return Err(Error::Budget(format!(
                "the model needs {} on {}: {} of weights, {} of scratch, {} for {} running requests \
                 and {} of cache for {least} tokens. It may use {}: --mem-fraction-static is {} of \
                 {}, and {} is free. Beyond the weights, --context-length, --max-running-requests \
                 and --chunked-prefill-size lower the need",
                Size(fixed + least_pages),
                device.name(),
                Size(weights),
                Size(scratch),
                Size(slots),
                limits.slots,
                Size(least_pages),
                Size(allowed),
                options.mem_fraction,
                Size(capacity.total),
                Size(capacity.free),
            )));
        }
        limits.pages = limits.pages.min((allowed - fixed).checked_div(page).unwrap_or(usize::MAX));
        limits.context = limits.context.min(limits.pages * PAGE_TOKENS);
        Ok(Self { limits, weights, scratch, slots, pages: limits.pages * page })
    }
}

/// The limits that the options ask for, were memory no object.
fn wanted(config: &Config, options: &Options, on_gpu: bool) -> Result<Limits> {
    let refuse = |problem: String| Err(Error::Options(problem));
    if !(options.mem_fraction > 0.0 && options.mem_fraction <= 1.0) {
        return refuse(format!("--mem-fraction-static is {}, not in (0, 1]", options.mem_fraction));
    }
    if options.float32 && options.fp8_index_keys {
        return refuse("--dtype float32 rounds nothing, so it excludes --index-k-dtype fp8".into());
    }
    let longest = config.max_position_embeddings;
    for (flag, value, most) in [
        ("--context-length", options.context_length, longest),
        ("--max-total-tokens", options.max_total_tokens, i32::MAX as usize),
        ("--max-running-requests", options.max_running_requests, MAX_STEP_ROWS),
        ("--chunked-prefill-size", options.chunked_prefill_size, MAX_STEP_ROWS),
    ] {
        if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
            return refuse(format!("{flag} is {value}, but must be from 1 to {most}"));
        }
    }
    let total = options.max_total_tokens.unwrap_or(usize::MAX);
    let context = options.context_length.unwrap_or(longest.min(total));
    if context > total {
        return refuse(format!(
            "--context-length is {context}, but --max-total-tokens only {total}"
        ));
    }

    let (slots, chunk) = if on_gpu { (128, 8192) } else { (64, 512) };
    let slots = options.max_running_requests.unwrap_or(slots);
    Ok(Limits {
        vocab: config.vocab_size,
        context,
        slots,
        pages: (slots * context.div_ceil(PAGE_TOKENS)).min(total.div_ceil(PAGE_TOKENS)),
        prefill_tokens: options.chunked_prefill_size.unwrap_or(chunk).min(context),
        prefill_draws: PREFILL_DRAWS.min(slots),
    })
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} of weights, {} of scratch, {} for {} running requests, {} of cache for {} tokens; \
             context length {}",
            Size(self.weights),
            Size(self.scratch),
            Size(self.slots),
            self.limits.slots,
            Size(self.pages),
            self.limits.pages * PAGE_TOKENS,
            self.limits.context,
        )
    }
}

struct Size(usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as f64 / 1e6 {
            megabytes @ ..1000.0 => write!(f, "{megabytes:.1} MB"),
            megabytes => write!(f, "{:.2} GB", megabytes / 1e3),
        }
    }
}
