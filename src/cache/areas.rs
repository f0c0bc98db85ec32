//! The memory behind the pools, and copies from one area to another.

use std::fmt;
use std::sync::Arc;

use super::{Cache, CacheLayout, Lease, Unit};
use crate::device::{Device, Matrix};
use crate::error::Result;

/// The memory of one pool, with a row for each unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    Pages,
    Slots,
    Snapshots,
    HostPages,
    HostSnapshots,
    SwapPages,
}

/// The units of the pools that a worker can do without.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tiers {
    /// With none, there is no prefix cache.
    pub snapshots: usize,
    pub host_pages: usize,
    pub host_snapshots: usize,
    /// With none, nothing is pre-empted, and admission leaves room for whole replies instead.
    pub swap_pages: usize,
}

/// Units of one area to be copied onto units of another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Copies {
    pub from: Area,
    pub to: Area,
    pub units: Vec<(u32, u32)>,
}

impl Copies {
    pub fn new<'a, F: Unit + 'a, T: Unit + 'a>(
        pairs: impl IntoIterator<Item = (&'a Lease<F>, &'a Lease<T>)>,
    ) -> Self {
        let units = pairs.into_iter().map(|(from, to)| (from.number(), to.number())).collect();
        Self { from: F::AREA, to: T::AREA, units }
    }
}

/// A moment in the life of some units.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Point {
    /// A load, write-back, pre-emption or hand-over is about to write them.
    Fill,
    Filled,
    /// A hand-over is about to read them.
    Lend,
    /// Their last holder has let go, and nothing has been given them since.
    Free,
    /// A step is about to be submitted, and must leave these finished pages as they are.
    Step,
}

/// Called at each [`Point`], on the thread that is at work there, so that a check of the engine can
/// delay that thread or damage those units.
#[derive(Clone)]
pub struct Probe(Arc<Observer>);

type Observer = dyn Fn(Point, &Areas, Area, &[u32]) + Send + Sync;

impl Probe {
    pub fn new(probe: impl Fn(Point, &Areas, Area, &[u32]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(probe))
    }

    pub fn call(&self, point: Point, areas: &Areas, area: Area, units: &[u32]) {
        self.0(point, areas, area, units);
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Probe")
    }
}

/// All of a worker's areas, reached through a queue that runs beside its steps.
///
/// Nothing but leases orders that queue against the steps, so name only units that you hold.
pub struct Areas {
    device: Device,
    layout: CacheLayout,
    /// In the order of [`Area`].
    rows: [Matrix<u8>; 6],
    probe: Option<Probe>,
}

impl Areas {
    /// Adds the areas in host memory to those of `cache`.
    pub fn allocate(
        device: &Device,
        cache: &Cache,
        tiers: Tiers,
        probe: Option<Probe>,
    ) -> Result<Self> {
        let layout = cache.layout().clone();
        let host = |name, rows, cols| Matrix::on_host(device, name, rows, cols);
        let rows = [
            cache.pages.share(),
            cache.slots.share(),
            cache.snapshots.share(),
            host("host pages", tiers.host_pages, layout.page_bytes())?,
            host("host snapshots", tiers.host_snapshots, layout.snapshot_bytes())?,
            host("pre-empted pages", tiers.swap_pages, layout.page_bytes())?,
        ];
        // The cache is zeroed on the steps' queue, which must not overtake a copy.
        device.synchronize()?;
        Ok(Self { device: device.side_queue()?, layout, rows, probe })
    }

    /// The same memory through another queue, for another thread.
    pub fn fork(&self) -> Result<Self> {
        let rows = self.rows.each_ref().map(Matrix::share);
        Ok(Self {
            device: self.device.side_queue()?,
            layout: self.layout.clone(),
            rows,
            probe: self.probe.clone(),
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    pub fn rows(&self, area: Area) -> Matrix<u8> {
        self.rows[area as usize].share()
    }

    pub fn probe(&self, point: Point, area: Area, units: &[u32]) {
        self.probe.iter().for_each(|probe| probe.call(point, self, area, units));
    }

    pub fn has_probe(&self) -> bool {
        self.probe.is_some()
    }

    /// Sets every bit of some units, which is a NaN in each of the cache's formats.
    pub fn poison(&self, area: Area, units: &[u32]) -> Result<()> {
        let rows = self.rows(area);
        let ones = vec![0xff; rows.cols()];
        let row = |&unit: &u32| rows.view(unit as usize..unit as usize + 1);
        units.iter().try_for_each(|unit| self.device.write(row(unit).buffer_mut(), &ones))
    }

    /// Makes the copies from the areas of `source`, which may be another card's, and waits for them.
    pub fn copy_from(&self, source: &Self, copies: &Copies) -> Result<()> {
        let (from, mut to) = (source.rows(copies.from), self.rows(copies.to));
        self.device.copy_rows(&from, &mut to, &copies.units)?;
        self.device.synchronize()
    }
}
