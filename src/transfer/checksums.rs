//! The checksums that the two ends of a hand-over compare.

use std::sync::Mutex;

use super::{PAGES_AT_ONCE, Part, refuse};
use crate::cache::{Area, Areas, CacheLayout, Component, Summer};
use crate::error::Result;
use crate::vitals::lock;

pub(super) struct Checksums {
    pages: Option<Mutex<Summer>>,
    slots: Option<Mutex<Summer>>,
}

/// The device memory that a worker's checksums take.
pub fn checksum_bytes(layout: &CacheLayout) -> usize {
    Summer::bytes(layout, Area::Pages, PAGES_AT_ONCE) + Summer::bytes(layout, Area::Slots, 1)
}

impl Checksums {
    pub fn new(areas: &Areas) -> Result<Self> {
        Ok(Self {
            pages: Summer::new(areas, Area::Pages, PAGES_AT_ONCE)?.map(Mutex::new),
            slots: Summer::new(areas, Area::Slots, 1)?.map(Mutex::new),
        })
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
        let difference = self.summer(part).and_then(|own| lock(own).difference(sent, arrived));
        let Some((unit, Component { layer, name, .. })) = difference else { return Ok(()) };
        let place = match part {
            Part::Pages(pages) => format!(" in page {}", pages.start + unit),
            Part::Slot => String::new(),
        };
        refuse(format!("the checksum of layer {layer}'s {name}{place} does not match"))
    }

    fn summer(&self, part: &Part) -> Option<&Mutex<Summer>> {
        if *part == Part::Slot { &self.slots } else { &self.pages }.as_ref()
    }
}
