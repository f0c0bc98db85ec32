//! Checksums of pages and slots, made on the device from the pools themselves.

use std::sync::Mutex;

use bytemuck::{cast_slice, pod_collect_to_vec};
use half::bf16;

use super::{PAGES_AT_ONCE, Part, refuse};
use crate::cache::{Area, Areas, CacheLayout, Component};
use crate::device::{Matrix, Program, Staging};
use crate::error::Result;
use crate::format::{Extent, Family};
use crate::ops::{self, Recording};
use crate::vitals::lock;

pub(super) struct Checksums {
    /// `None` for a model in which no layer compresses, and whose pages are therefore empty.
    pages: Option<Mutex<Summer>>,
    slots: Mutex<Summer>,
}

struct Summer {
    components: Vec<Component>,
    program: Program,
    units: Matrix<i32>,
    sums: Matrix<u64>,
    outgoing: Staging,
    incoming: Staging,
}

/// The device memory that a worker's checksums take.
pub fn checksum_bytes(layout: &CacheLayout) -> usize {
    let summer = |components: usize, units: usize| {
        components * (size_of::<Extent>() + units * size_of::<u64>()) + units * size_of::<i32>()
    };
    summer(layout.page_components().len(), PAGES_AT_ONCE)
        + summer(layout.slot_components().len(), 1)
}

impl Checksums {
    pub fn new(areas: &Areas) -> Result<Self> {
        let (pages, slots) = (areas.layout().page_components(), areas.layout().slot_components());
        let pages =
            (!pages.is_empty()).then(|| Summer::new(areas, Area::Pages, pages, PAGES_AT_ONCE));
        Ok(Self { pages: pages.transpose()?, slots: Summer::new(areas, Area::Slots, slots, 1)? })
    }

    /// By unit, then by component.
    pub fn of(&self, part: &Part, units: &[u32]) -> Result<Vec<u64>> {
        self.summer(part).map_or(Ok(Vec::new()), |summer| lock(summer).sum(units))
    }

    /// Names the first component in which what arrived differs from what was sent.
    pub fn compare(&self, part: &Part, sent: &[u64], arrived: &[u64]) -> Result<()> {
        if sent.len() != arrived.len() {
            return refuse(format!(
                "{} checksums came where {} were due",
                sent.len(),
                arrived.len()
            ));
        }
        let differing = sent.iter().zip(arrived).position(|(sent, arrived)| sent != arrived);
        let Some((index, summer)) = differing.zip(self.summer(part)) else { return Ok(()) };
        let components = &lock(summer).components;
        let Component { layer, name, .. } = components[index % components.len()];
        let place = match part {
            Part::Pages(pages) => format!(" in page {}", pages.start + index / components.len()),
            Part::Slot => String::new(),
        };
        refuse(format!("the checksum of layer {layer}'s {name}{place} does not match"))
    }

    fn summer(&self, part: &Part) -> Option<&Mutex<Summer>> {
        if *part == Part::Slot { Some(&self.slots) } else { self.pages.as_ref() }
    }
}

impl Summer {
    fn new(
        areas: &Areas,
        area: Area,
        components: Vec<Component>,
        most: usize,
    ) -> Result<Mutex<Self>> {
        let device = areas.device();
        let extents: Vec<_> = components.iter().map(|component| component.extent).collect();
        let extents = Matrix::upload(device, "components", 1, &extents)?;
        let units = Matrix::zeros(device, "summed units", most, 1)?;
        let mut sums = Matrix::zeros(device, "checksums", most, components.len())?;
        let mut rec = Recording::<bf16>::new(device, Family::Decode)?;
        ops::checksum(&mut rec, &areas.rows(area), &units, &extents, &mut sums)?;
        // It follows a copy and not a kernel, and its queue has one stream.
        let mut ordering = lockstream_graphs::Options::default();
        (ordering.streams, ordering.dependent_launch) = (1, false);
        Ok(Mutex::new(Self {
            program: device.bind_alone(rec.finish(&ordering)?, false)?,
            outgoing: Staging::new(device, units.buffer().bytes())?,
            incoming: Staging::new(device, sums.buffer().bytes())?,
            components,
            units,
            sums,
        }))
    }

    fn sum(&mut self, units: &[u32]) -> Result<Vec<u64>> {
        let mut listed: Vec<_> = units.iter().map(|&unit| unit as i32).collect();
        listed.resize(self.units.rows(), -1);
        self.outgoing.send(cast_slice(&listed), self.units.buffer_mut())?;
        self.program.run()?;
        let wanted = self.sums.view(0..units.len());
        self.incoming.fetch(wanted.buffer())?;
        Ok(pod_collect_to_vec(&self.incoming.wait()?[..wanted.buffer().bytes()]))
    }
}
