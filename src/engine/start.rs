//! From a checkpoint and launch options to a warm engine.

use std::cell::Cell;

use super::{Blueprint, Budget, DeviceChoice, Engine, Options, Request, Runner, Sampling};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::model::Checkpoint;

impl Engine {
    /// Picks a device, loads the model, compiles and captures its steps, and runs the first ones.
    /// `progress` is told the bytes of weights loaded so far, and their total.
    ///
    /// # Errors
    ///
    /// Before any memory is taken: options that contradict one another, a tensor that is missing or
    /// mis-shaped, and a model that does not fit.
    pub fn start(
        checkpoint: &Checkpoint,
        options: &Options,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self> {
        let device = pick_device(options)?;
        let budget = Budget::new(&device, device.capacity()?, checkpoint, options)?;
        tracing::info!("on {}: {budget}", device.name());

        let loaded = Cell::new(0);
        let blueprint = Blueprint::new(&device, checkpoint, options, budget.limits, &|bytes| {
            loaded.set(loaded.get() + bytes as u64);
            progress(loaded.get(), budget.weights as u64);
        })?;
        let runner = Runner::new(&device, blueprint, options, budget.limits)?;
        let engine = Self::spawn(Box::new(runner), budget.limits)?;

        // One prefill step and one decode step, so that a broken model fails now and not a user.
        engine.generate(Request {
            prompt: vec![0],
            sampling: Sampling::GREEDY,
            max_new_tokens: Some(2.min(budget.limits.context - 1)),
            ..Request::default()
        })?;
        Ok(engine)
    }
}

fn pick_device(options: &Options) -> Result<Device> {
    match options.device {
        DeviceChoice::Cuda if options.float32 => Err(Error::Options(
            "--dtype float32 runs on the CPU only, not with --device cuda".into(),
        )),
        DeviceChoice::Cuda => Device::cuda(),
        DeviceChoice::Auto if !options.float32 => Ok(Device::cuda().unwrap_or_else(|reason| {
            tracing::warn!("running on the CPU, since no GPU is usable: {reason}");
            Device::cpu()
        })),
        DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Device::cpu()),
    }
}
