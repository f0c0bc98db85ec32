//! A plan in the making.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::Pod;
use lockstream_graphs::{Buffer, Options, Plan, Recorder};

use super::launches::{Aside, FEW_ROWS, Launches};
use super::node::Node;
use super::prefetch::Prefetches;
use crate::device::{Device, KernelSet, Kernels, Matrix, Program};
use crate::error::{Error, Result};
use crate::format::{Activation, Family};

/// Parts the name of scratch from the rows of the step that it has, if those are a rank's own.
pub(crate) const OF_ROWS: &str = " of rows ";

type FillZeros<A> = fn(&mut Recording<A>, &mut Buffer) -> Result<()>;

/// Collects ops of one kernel family, on activations of type `A`, for one device.
pub struct Recording<A> {
    recorder: Recorder,
    device: Device,
    family: Family,
    zeroed: HashMap<(&'static str, [usize; 2]), Matrix<u32>>,
    /// How to zero scratch, if the plan may own no memory.
    fill_zeros: Option<FillZeros<A>>,
    launches: Launches,
    /// Set while ops are on a rank's own rows of a step. Their scratch has those rows in its name.
    pub(crate) own_rows: Option<Range<usize>>,
    /// Set where two chains of launches share the GPU. The blocks of a dependent launch would then wait
    /// on multiprocessors that the other chain could use, so the plan gets none.
    pub(crate) has_micro_batches: bool,
}

impl<A: Activation> Recording<A> {
    /// An empty recording.
    ///
    /// # Errors
    ///
    /// If `A` is `f32` and the device is a GPU.
    pub fn new(device: &Device, family: Family) -> Result<Self> {
        if A::EXACT && device.kernels().is_some() {
            return Err(Error::Options("float32 runs on the CPU only; add --device cpu".into()));
        }
        let device = device.clone();
        let (recorder, zeroed) = (Recorder::new(), HashMap::new());
        let launches = Launches { is_decode: family == Family::Decode, ..Launches::default() };
        Ok(Self {
            recorder,
            device,
            family,
            zeroed,
            fill_zeros: None,
            launches,
            own_rows: None,
            has_micro_batches: false,
        })
    }

    /// Makes it a plan that owns no memory: what is [zeroed](Self::zeroed) is scratch, which each run
    /// first clears with `fill_zeros`.
    pub(crate) fn without_memory(self, fill_zeros: FillZeros<A>) -> Self {
        Self { fill_zeros: Some(fill_zeros), ..self }
    }

    /// A matrix that lives only while the plan needs it, and holds nothing until it is written.
    pub fn scratch<T: Pod>(&mut self, name: &str, rows: usize, cols: usize) -> Matrix<T> {
        let marked = self.own_rows.as_ref().map(|rows| format!("{name}{OF_ROWS}{rows:?}"));
        let name = marked.as_deref().unwrap_or(name);
        Matrix::over(self.recorder.scratch(name, rows * cols * size_of::<T>()), rows, cols)
    }

    /// Memory of the plan's own that holds zeros between launches, because each kernel that writes it
    /// also restores it. Ops that ask for the same name and shape share it, and so run in turn.
    pub(super) fn zeroed(
        &mut self,
        name: &'static str,
        rows: usize,
        cols: usize,
    ) -> Result<Matrix<u32>> {
        if let Some(known) = self.zeroed.get(&(name, [rows, cols])) {
            return Ok(known.share());
        }
        let zeros = match self.fill_zeros {
            Some(fill_zeros) => {
                let mut scratch = self.scratch(name, rows, cols);
                fill_zeros(self, scratch.buffer_mut())?;
                scratch
            }
            None => Matrix::zeros(&self.device, name, rows, cols)?,
        };
        self.zeroed.insert((name, [rows, cols]), zeros.share());
        Ok(zeros)
    }

    /// Whether each run needs a launch to clear what [`Self::zeroed`] gives.
    pub(super) fn clears_on_each_run(&self) -> bool {
        self.fill_zeros.is_some()
    }

    /// Names the ops that follow, up to the next scope, for [`Plan::scope`].
    pub(crate) fn begin_scope(&mut self, name: String) {
        self.recorder.begin_scope(name);
    }

    /// Tells the planner that the last op is meant to run beside the next few.
    pub(super) fn hint_side_branch(&mut self) {
        match self.launches.held.last_mut() {
            // The next join point may be another micro-batch's, which must not wait for a collective.
            _ if self.own_rows.is_some() => {}
            Some(held) if self.launches.aside.is_some() => held.is_long = true,
            _ => self.recorder.hint_side_branch(),
        }
    }

    /// Whether a step of so many rows is a chain of short launches on a GPU.
    fn has_few(&self, rows: usize) -> bool {
        self.family == Family::Decode && rows <= FEW_ROWS && self.has_kernels()
    }

    /// Records ops on so many rows that are off the critical path. With few rows they become spare
    /// blocks of the launches that follow, and otherwise the planner finds them a stream.
    #[doc(hidden)]
    pub fn aside<T>(&mut self, rows: usize, ops: impl FnOnce(&mut Self) -> T) -> T {
        let was_aside = self.begin_aside(rows);
        let outcome = ops(self);
        self.end_aside(was_aside);
        outcome
    }

    /// The first half of [`Self::aside`]. The second takes what it returns.
    pub(crate) fn begin_aside(&mut self, rows: usize) -> Option<Aside> {
        let aside = if self.has_few(rows) { Aside::SpareBlocks } else { Aside::OwnLaunch };
        self.launches.aside.replace(aside)
    }

    pub(crate) fn end_aside(&mut self, was_aside: Option<Aside>) {
        self.launches.aside = was_aside;
    }

    /// If `rows` are few, has each launch from now on send the next `window` bytes of dense weights
    /// to L2. It must be a multiple of 16.
    #[doc(hidden)]
    pub fn prefetch_weights(&mut self, rows: usize, window: usize) {
        assert!(self.launches.prefetches.is_none() && window.is_multiple_of(16));
        self.launches.prefetches = self.has_few(rows).then(|| Prefetches::new(window));
    }

    /// The recorder, with every op in it, and its device.
    fn close(mut self) -> Result<(Recorder, Device)> {
        if let Some(kernels) = self.device.kernels() {
            self.launches.flush(&mut self.recorder, kernels)?;
        }
        if let Some(prefetches) = self.launches.prefetches {
            prefetches.attach(&mut self.recorder)?;
        }
        Ok((self.recorder, self.device))
    }

    /// Records copying `from` onto `to`, which has the same shape.
    #[doc(hidden)]
    pub fn copy<T: Pod>(&mut self, from: &Matrix<T>, to: &mut Matrix<T>) -> Result<()> {
        let mut node = self.node("copy");
        node.require(from.shape() == to.shape(), || "the shapes differ".into())?;
        let (from, to) = (node.read_bytes(from.buffer()), node.write_bytes(to.buffer_mut()));
        node.copy(from, to)
    }

    /// Deals the ops to streams and checks the result, for [`Device::bind`].
    pub fn finish(self, options: &Options) -> Result<Plan> {
        let mut options = *options;
        options.dependent_launch &= !self.has_micro_batches;
        Ok(self.close()?.0.finish(&options)?)
    }

    /// Runs the ops once, and waits for them.
    pub fn run(self) -> Result<()> {
        let (recorder, device) = self.close()?;
        device.run_once(recorder.finish(&Options::default())?)
    }

    /// Readies the ops to run eagerly, one after another, on any queue of the device.
    pub(crate) fn bind_in_line(self) -> Result<Program> {
        let mut ordering = Options::default();
        (ordering.streams, ordering.dependent_launch) = (1, false);
        let (recorder, device) = self.close()?;
        device.bind_alone(recorder.finish(&ordering)?, false)
    }

    pub(crate) fn family(&self) -> Family {
        self.family
    }

    /// The set whose block-scaled instructions this recording uses, if any. Decode is bound by memory,
    /// so it would gain only the launches that round its activations.
    pub(super) fn scaled_set(&self) -> Option<KernelSet> {
        let set = self.device.arithmetic().set;
        (self.family == Family::Prefill && set != KernelSet::Portable).then_some(set)
    }

    /// Whether nodes are kernels and not reference functions.
    pub(super) fn has_kernels(&self) -> bool {
        self.device.kernels().is_some()
    }

    pub(super) fn multiprocessors(&self) -> usize {
        self.device.kernels().map_or(1, Kernels::multiprocessors)
    }

    pub(super) fn node(&mut self, op: &'static str) -> Node<'_> {
        Node::new(op, &mut self.recorder, self.device.kernels(), &mut self.launches)
    }
}
