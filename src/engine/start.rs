//! From a checkpoint and launch options to a warm engine.

use std::cell::Cell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::sync::Arc;

use super::budget::Size;
use super::handovers::{Role, Route};
use super::inspector::Inspector;
use super::worker::Worker;
use super::{
    Backend, Blueprint, Budget, DeviceChoice, Disaggregation, Engine, Mode, Options, Request,
    Runner,
};
use crate::cache::Areas;
use crate::device::{Capacity, Device};
use crate::error::{Error, Result};
use crate::model::{Checkpoint, Model};
use crate::transfer::{Decode, DeviceCopies, Endpoint, Listener, Peers, Prefill, Tcp, Transport};
use crate::vitals::Vitals;

/// One worker, before it has any memory.
struct Post {
    device: Device,
    options: Options,
    budget: Budget,
}

/// Starts engines for one checkpoint. All workers on a device share one copy of its weights.
pub struct Launcher<'a> {
    checkpoint: &'a Checkpoint,
    progress: &'a dyn Fn(u64, u64),
    /// Each copy with its size, by its card; the CPU is `None`.
    resident: BTreeMap<Option<usize>, (Model, usize)>,
}

impl Engine {
    /// Picks a device, loads the model, compiles and captures its steps, and runs the first ones.
    /// `progress` is told the bytes of weights loaded so far, and their total.
    ///
    /// # Errors
    ///
    /// Before any memory is taken: options that contradict one another, a bootstrap port that is in
    /// use, a tensor that is missing or mis-shaped, and a model that does not fit.
    pub fn start(
        checkpoint: &Checkpoint,
        options: &Options,
        progress: &dyn Fn(u64, u64),
    ) -> Result<Self> {
        Launcher::new(checkpoint, progress).start(options)
    }
}

impl<'a> Launcher<'a> {
    pub fn new(checkpoint: &'a Checkpoint, progress: &'a dyn Fn(u64, u64)) -> Self {
        Self { checkpoint, progress, resident: BTreeMap::new() }
    }

    /// [`Engine::start`].
    pub fn start(&mut self, options: &Options) -> Result<Engine> {
        let (checkpoint, split) = (self.checkpoint, &options.disaggregation);
        let peers = Peers::new(&split.allowed_peers)?;
        let socket = (split.mode == Mode::Prefill).then(|| bootstrap_socket(split)).transpose()?;
        let transport = network_transport(split.backend)?;
        let posts = self.posts(options)?;
        self.load(&posts)?;

        let vitals = Vitals::new(options.watchdog_timeout);
        let (mut workers, mut all_areas) = (Vec::new(), Vec::new());
        for Post { device, options, budget } in &posts {
            let (model, _) = &self.resident[&card_of(device)];
            let blueprint = Blueprint::of(device, model, options, budget.limits)?;
            let areas = Areas::allocate(
                device,
                &blueprint.cache,
                budget.limits.tiers,
                options.probe.clone(),
            )?;
            let runner = Box::new(Runner::new(device, blueprint, options, budget.limits)?);
            let limits = (budget.limits, options.max_queued_requests);
            let (mut worker, desk) = Worker::new(runner, limits, Some(&areas), &vitals)?;
            worker.inspector = Inspector::new(&areas, options.cache_canary)?;
            workers.push((worker, desk));
            all_areas.push(Arc::new(areas));
        }

        let endpoint = |areas: &Arc<Areas>| -> Result<Endpoint> {
            let transport = match &all_areas[..] {
                [prefill, decode] => {
                    Box::new(DeviceCopies { prefill: prefill.clone(), decode: decode.clone() })
                }
                _ => transport(areas.clone(), split)?,
            };
            let (model, key, timeout) =
                (checkpoint.fingerprint(), split.key.clone(), split.timeout);
            Ok(Endpoint {
                areas: areas.clone(),
                transport,
                model,
                key,
                timeout,
                vitals: vitals.clone(),
            })
        };
        let roles = match split.mode {
            Mode::Unified => vec![Role::Unified],
            Mode::Prefill => vec![Role::Prefill(Prefill::new(endpoint(&all_areas[0])?)?)],
            Mode::Decode => {
                let (default_port, timeout) = (split.bootstrap_port, split.timeout);
                let route = Route::Network { peers: Arc::new(peers), default_port, timeout };
                vec![Role::Decode(Decode::new(endpoint(&all_areas[0])?)?, route)]
            }
            Mode::Local => {
                let prefill = Prefill::new(endpoint(&all_areas[0])?)?;
                let decode = Decode::new(endpoint(&all_areas[1])?)?;
                vec![Role::Prefill(prefill.clone()), Role::Decode(decode, Route::Local(prefill))]
            }
        };
        let listener = match (&roles[0], socket) {
            (Role::Prefill(prefill), Some(socket)) => Some(Listener::start(prefill, socket)?),
            _ => None,
        };

        let limits = posts.iter().map(|post| post.budget.limits).min_by_key(|own| own.context);
        let limits = limits.expect("there is a worker");
        let workers =
            workers.into_iter().zip(roles).map(|((worker, desk), role)| (worker, desk, role));
        let engine = Engine::run(workers.collect(), limits, vitals, listener)?;
        // One prefill step and one decode step, so that a broken model fails now and not a user.
        let max_new_tokens = Some(2.min(limits.context - 1));
        engine.generate(Request { prompt: vec![0], max_new_tokens, ..Request::default() })?;
        Ok(engine)
    }

    /// Each worker's device and budget.
    fn posts(&self, options: &Options) -> Result<Vec<Post>> {
        let first = pick_device(options)?;
        let as_role = |mode| {
            let disaggregation = Disaggregation { mode, ..options.disaggregation.clone() };
            Options { disaggregation, ..options.clone() }
        };
        let (mut roles, mut side_by_side) = (vec![(first.clone(), options.clone())], false);
        if options.disaggregation.mode == Mode::Local {
            let second = match first.gpu() {
                Some(gpu) => {
                    let next = Some(gpu.ordinal() + 1).filter(|&next| next < gpu.cards());
                    Device::card(
                        options.disaggregation.decode_gpu_id.or(next).unwrap_or(gpu.ordinal()),
                    )?
                }
                None => Device::cpu(),
            };
            side_by_side = card_of(&first) == card_of(&second);
            // Decode's queue is the one that clients see.
            let prefill = Options { max_queued_requests: usize::MAX, ..as_role(Mode::Prefill) };
            roles = vec![(first, prefill), (second, as_role(Mode::Decode))];
        }

        let post = |(device, options): (Device, Options)| {
            let workers = 1 + usize::from(side_by_side);
            let mut capacity = device.capacity()?;
            capacity.free += self.resident.get(&card_of(&device)).map_or(0, |&(_, bytes)| bytes);
            let budget = Budget::shared(&device, capacity, workers, self.checkpoint, &options)?;
            if self.resident.is_empty() {
                tracing::info!("{} on {}: {budget}", options.summary(), device.name());
            }
            Ok(Post { device, options, budget })
        };
        let posts: Vec<_> = roles.into_iter().map(post).collect::<Result<_>>()?;
        let host: usize = posts.iter().map(|post| post.budget.host_tier + post.budget.swap).sum();
        let free = Capacity::of_host().free;
        if host > free {
            return Err(Error::Budget(format!(
                "the cache needs {} of host memory, and {} is free; --hicache-size, --hicache-ratio and \
             --context-length lower the need",
                Size(host),
                Size(free),
            )));
        }
        Ok(posts)
    }

    /// Loads the weights onto the devices that lack them.
    fn load(&mut self, posts: &[Post]) -> Result<()> {
        let lacking =
            posts.iter().filter(|post| !self.resident.contains_key(&card_of(&post.device)));
        let cards: BTreeSet<_> = lacking.map(|post| card_of(&post.device)).collect();
        let (loaded, total) = (Cell::new(0), (cards.len() * posts[0].budget.weights) as u64);
        let count = |bytes| {
            loaded.set(loaded.get() + bytes as u64);
            (self.progress)(loaded.get(), total);
        };
        for Post { device, budget, .. } in posts {
            if let Entry::Vacant(place) = self.resident.entry(card_of(device)) {
                place.insert((Model::load(device, self.checkpoint, &count)?, budget.weights));
                // Other workers read them through other streams.
                device.synchronize()?;
            }
        }
        Ok(())
    }
}

fn card_of(device: &Device) -> Option<usize> {
    device.gpu().map(|gpu| gpu.ordinal())
}

fn bootstrap_socket(
    Disaggregation { host, bootstrap_port, .. }: &Disaggregation,
) -> Result<TcpListener> {
    let socket = TcpListener::bind((host.as_str(), *bootstrap_port)).and_then(|socket| {
        tracing::info!("decode workers can call {}", socket.local_addr()?);
        Ok(socket)
    });
    socket.map_err(|cause| {
        Error::Options(format!(
            "cannot listen on {host}:{bootstrap_port} (--disaggregation-bootstrap-port): {cause}"
        ))
    })
}

type MakeTransport = fn(Arc<Areas>, &Disaggregation) -> Result<Box<dyn Transport>>;

/// Refuses a backend that this build or machine lacks.
fn network_transport(backend: Backend) -> Result<MakeTransport> {
    match backend {
        Backend::Tcp => Ok(|areas, _| Ok(Box::new(Tcp::new(areas)?))),
        #[cfg(feature = "nixl")]
        Backend::Nixl => {
            use crate::transfer::Nixl;
            Nixl::check_installed()?;
            Ok(|areas, split| Ok(Box::new(Nixl::new(areas, split.timeout)?)))
        }
        #[cfg(not(feature = "nixl"))]
        Backend::Nixl => Err(Error::Options(
            "--disaggregation-transfer-backend nixl needs a build with `--features nixl`".into(),
        )),
    }
}

/// The device of the only worker, or of the prefill worker.
pub fn pick_device(options: &Options) -> Result<Device> {
    let card = || Device::card(options.base_gpu_id);
    match options.device {
        DeviceChoice::Cuda if options.float32 => Err(Error::Options(
            "--dtype float32 runs on the CPU only, not with --device cuda".into(),
        )),
        DeviceChoice::Cuda => card(),
        DeviceChoice::Auto if !options.float32 => Ok(card().unwrap_or_else(|reason| {
            tracing::warn!("running on the CPU, since no GPU is usable: {reason}");
            Device::cpu()
        })),
        DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Device::cpu()),
    }
}
