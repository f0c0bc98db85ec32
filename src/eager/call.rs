//! A checked call, and the plans that calls with the same shapes share.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};

use bytemuck::{NoUninit, bytes_of};
use foldhash::fast::RandomState;
use lockstream_graphs::{self as graphs, Bases, Relocatable};
use parking_lot::Mutex;

use super::argument::Argument;
use super::devices::{self, Mode};
use super::operands::Operands;
use super::tensor::{MAX_RANK, Tensor, device_name};
use crate::device::{Device, Gpu};
use crate::error::{Error, Result};
use crate::kernels::require;

/// A prompt's every length is a shape. With more plans than this, all are recorded anew.
const MOST_PLANS: usize = 1 << 14;

/// Where a call's launches go. The CPU ignores it.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Stream {
    /// A `CUstream` or `cudaStream_t` in the primary context of the tensors' GPU.
    pub handle: *mut c_void,
    /// Whether the first launch may begin while earlier kernels still run (programmatic dependent
    /// launch). Several such calls can overlap, so after writing any weights make one without it.
    pub dependent: bool,
}

impl Stream {
    /// CUDA's legacy default stream.
    pub const DEFAULT: Self = Self { handle: null_mut(), dependent: false };
}

/// An op whose arguments have been checked. Nothing happens until it is launched.
#[must_use = "nothing runs until `launch`"]
pub struct Call {
    op: &'static str,
    device: i32,
    addresses: Vec<u64>,
    recorded: Arc<Recorded>,
}

struct Recorded {
    plan: Relocatable,
    device: Device,
    compiled: OnceLock<()>,
}

/// Records an entry point's ops. It is no closure, so it depends on nothing that the key lacks.
pub(super) type Record<S, const N: usize> = fn(&mut Operands, [Argument; N], S) -> Result<()>;

impl Call {
    pub(super) fn new<S: NoUninit, const N: usize>(
        op: &'static str,
        mode: Mode,
        tensors: [(&'static str, Option<&Tensor>); N],
        scalars: S,
        record: Record<S, N>,
    ) -> Result<Self> {
        type Plans = HashMap<(&'static str, Mode, Vec<u8>), Arc<Recorded>, RandomState>;
        static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);

        let device = common_device(op, &tensors)?;
        let addresses = tensors.map(|(_, tensor)| tensor.map_or(0, Tensor::address)).to_vec();
        let call = |recorded| Ok(Self { op, device, addresses, recorded });
        let record_on = |device: Device| -> Result<_> {
            let (mut operands, arguments) = Operands::new(op, &device, mode, tensors)?;
            record(&mut operands, arguments, scalars)?;
            Ok(Arc::new(Recorded { plan: operands.finish()?, device, compiled: OnceLock::new() }))
        };
        if let Some(chosen) = devices::chosen() {
            return call(record_on(chosen)?);
        }
        // A plan for the CPU keeps the weights that it has dequantised, so it serves one call.
        if device == Tensor::CPU {
            return call(record_on(devices::open(device, mode)?)?);
        }
        let key = (op, mode, signature(&tensors, bytes_of(&scalars)));
        if let Some(known) = PLANS.lock().get(&key) {
            return call(known.clone());
        }
        let recorded = record_on(devices::open(device, mode)?)?;
        let mut plans = PLANS.lock();
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        // Another thread may have recorded the same meanwhile, and compiled it.
        call(plans.entry(key).or_insert(recorded).clone())
    }

    /// The size of the workspace that [`Self::launch`] needs. It follows the arguments' shapes and
    /// strides, and whether they lie at multiples of 16 bytes.
    pub fn workspace_bytes(&self) -> usize {
        self.recorded.plan.plan().scratch_bytes()
    }

    /// Whether a launch would return at once: on a GPU, with its kernels compiled.
    pub fn is_compiled(&self) -> bool {
        self.device != Tensor::CPU && self.recorded.compiled.get().is_some()
    }

    /// Compiles and loads its kernels, as the first launch otherwise would.
    pub fn compile(&self) -> Result<()> {
        let Recorded { plan, device, compiled } = &*self.recorded;
        if compiled.get().is_none() && device.gpu().is_some() {
            Gpu::keeping_context(|| device.load_kernels_of(plan.plan()))?;
            compiled.get_or_init(|| ());
        }
        Ok(())
    }

    /// Queues the call on `stream`, or runs it on the CPU. The thread's CUDA context stays as it is.
    ///
    /// `workspace` is any dense tensor of [`Self::workspace_bytes`] or more, at a multiple of 256
    /// bytes on the same device. What it holds means nothing before or after.
    ///
    /// # Errors
    ///
    /// If the workspace is unfit, a result shares memory with another argument, or CUDA refuses.
    ///
    /// # Safety
    ///
    /// Each tensor must describe valid memory, and `stream` must be live. Until the call has run,
    /// nothing else may write the tensors, or read the results and the workspace.
    #[allow(unsafe_code, reason = "the one place where a caller's tensors are used")]
    pub unsafe fn launch(&self, stream: Stream, workspace: Option<&Tensor>) -> Result<()> {
        let bases = Bases { parameters: &self.addresses, arena: self.arena(workspace)? };
        self.compile()?;
        let Recorded { plan, device, .. } = &*self.recorded;
        let outcome = match device.gpu() {
            // SAFETY: the caller vouches for the memory.
            None => unsafe { plan.run_on_host(bases) },
            Some(gpu) => Gpu::keeping_context(|| {
                gpu.enter()?;
                // SAFETY: likewise, and for the stream. The context is current, and recording has
                // checked alignments that the plan's key holds.
                Ok(unsafe { plan.launch(bases, stream.handle.cast(), stream.dependent) })
            })?,
        };
        outcome.map_err(|error| match error {
            graphs::Error::Overlap { .. } => {
                Error::Shape { op: self.op, problem: error.to_string() }
            }
            error => error.into(),
        })
    }

    fn arena(&self, workspace: Option<&Tensor>) -> Result<u64> {
        let (op, needed) = (self.op, self.workspace_bytes());
        if needed == 0 {
            return Ok(0);
        }
        let problem = || format!("`workspace` is absent but must have {needed} bytes");
        let workspace = workspace.ok_or_else(|| Error::Shape { op, problem: problem() })?;
        let (bytes, address) = (Argument::writable_bytes(op, workspace)?, workspace.address());
        require(op, workspace.device == self.device, || {
            let [seen, due] = [workspace.device, self.device].map(device_name);
            format!("`workspace` is on {seen} but the other tensors are on {due}")
        })?;
        require(op, bytes >= needed, || {
            format!("`workspace` has {bytes} bytes but must have {needed}")
        })?;
        require(op, address.is_multiple_of(256), || {
            format!("`workspace` is at {address:#x}, not at a multiple of 256")
        })?;
        Ok(address)
    }
}

fn common_device(op: &'static str, tensors: &[(&str, Option<&Tensor>)]) -> Result<i32> {
    let mut given = tensors.iter().filter_map(|&(name, tensor)| Some((name, tensor?.device)));
    let (first, device) = given.next().expect("an op has a tensor that it cannot do without");
    for (name, seen) in given {
        require(op, seen == device, || {
            let [seen, due] = [seen, device].map(device_name);
            format!("`{name}` is on {seen} but `{first}` is on {due}")
        })?;
    }
    Ok(device)
}

/// All that a recording can depend on.
fn signature(tensors: &[(&str, Option<&Tensor>)], scalars: &[u8]) -> Vec<u8> {
    let mut key = Vec::with_capacity(scalars.len() + tensors.len() * size_of::<Tensor>());
    key.extend(scalars);
    for (_, tensor) in tensors {
        let Some(tensor) = tensor else {
            key.push(0);
            continue;
        };
        let Tensor { data, dtype, device, rank, read_only, shape, strides } = tensor;
        key.extend([tensor.alignment() as u8, data.is_null().into(), u8::from(*read_only)]);
        key.extend([dtype.code, dtype.bits]);
        key.extend(bytes_of(&[dtype.lanes.into(), device.cast_unsigned(), *rank]));
        for sizes in [shape, strides] {
            key.extend(bytemuck::cast_slice::<_, u8>(&sizes[..MAX_RANK.min(*rank as usize)]));
        }
    }
    key
}
