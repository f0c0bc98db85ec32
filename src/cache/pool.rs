//! Numbered units of cache memory, lent out by value.

use std::marker::PhantomData;

use crate::error::{Error, Result};

/// What a [`Pool`] counts. The type keeps a lease from going back to a pool of another kind.
pub trait Unit {
    /// The unit's name in messages.
    const NAME: &str;
}

/// The compressed entries and index keys of [`PAGE_TOKENS`](crate::format::PAGE_TOKENS) positions.
#[derive(Debug)]
pub enum Page {}

impl Unit for Page {
    const NAME: &str = "page";
}

/// One request's window, compressor tails and page table.
#[derive(Debug)]
pub enum Slot {}

impl Unit for Slot {
    const NAME: &str = "slot";
}

/// The units numbered from zero up to a fixed size.
#[derive(Debug)]
pub struct Pool<U> {
    size: u32,
    /// Units are lent from the end.
    free: Vec<u32>,
    unit: PhantomData<U>,
}

/// The sole right to some units. It cannot be copied, so no unit is released twice.
#[derive(Debug)]
#[must_use = "a lease that is dropped never returns to its pool"]
pub struct Lease<U> {
    units: Vec<u32>,
    unit: PhantomData<U>,
}

impl<U> Lease<U> {
    /// The units' numbers, which need not be consecutive.
    pub fn units(&self) -> &[u32] {
        &self.units
    }
}

impl<U: Unit> Pool<U> {
    pub fn new(size: u32) -> Self {
        Self { size, free: (0..size).rev().collect(), unit: PhantomData }
    }

    /// How many units are not leased.
    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Lends `count` units, or none at all if fewer are free.
    pub fn lease(&mut self, count: usize) -> Option<Lease<U>> {
        let kept = self.free.len().checked_sub(count)?;
        Some(Lease { units: self.free.drain(kept..).rev().collect(), unit: PhantomData })
    }

    /// Takes back a lease that this pool gave.
    pub fn release(&mut self, lease: Lease<U>) {
        self.free.extend(lease.units.into_iter().rev());
    }

    /// Checks that the free units and those of `leases` are together every unit, once each.
    ///
    /// # Errors
    ///
    /// [`Error::Engine`] if a lease was lost, or came from another pool.
    pub fn audit<'a>(&self, leases: impl IntoIterator<Item = &'a Lease<U>>) -> Result<()>
    where
        U: 'a,
    {
        let mut units = self.free.clone();
        units.extend(leases.into_iter().flat_map(Lease::units));
        units.sort_unstable();
        if units.iter().copied().eq(0..self.size) {
            return Ok(());
        }
        let (free, leased) = (self.free(), units.len() - self.free());
        units.dedup();
        Err(Error::Engine(format!(
            "the {} pool does not balance: of {}, {free} are free and {leased} leased ({} distinct)",
            U::NAME,
            self.size,
            units.len()
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_does_not_fit_takes_nothing() {
        let mut pool = Pool::<Page>::new(3);
        assert!(pool.lease(4).is_none());
        assert_eq!(pool.lease(3).unwrap().units(), [0, 1, 2]);
    }

    #[test]
    fn only_released_units_are_lent_again() {
        let mut pool = Pool::<Page>::new(5);
        let (first, second) = (pool.lease(2).unwrap(), pool.lease(2).unwrap());
        pool.release(first);
        let third = pool.lease(3).unwrap();
        assert_eq!((second.units(), third.units()), (&[2, 3][..], &[0, 1, 4][..]));
        pool.audit([&second, &third]).unwrap();
    }

    #[test]
    fn the_audit_finds_a_dropped_lease() {
        let mut pool = Pool::<Slot>::new(4);
        let kept = pool.lease(1).unwrap();
        drop(pool.lease(2));
        assert_eq!(
            pool.audit([&kept]).unwrap_err().to_string(),
            "the slot pool does not balance: of 4, 1 are free and 1 leased (2 distinct)"
        );
    }

    #[test]
    fn the_audit_finds_a_unit_held_twice_though_the_counts_agree() {
        let (mut pool, mut other) = (Pool::<Page>::new(2), Pool::new(2));
        let kept = pool.lease(1).unwrap();
        drop(pool.lease(1));
        pool.release(other.lease(1).unwrap());
        assert!(pool.audit([&kept]).unwrap_err().to_string().contains("(1 distinct)"));
    }
}
