//! Host memory that is reached only under a lock.

#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use super::lock::Claim;
use crate::buffer::ALIGN;

pub(crate) struct HostAllocation {
    base: NonNull<u8>,
    layout: Layout,
    /// The distance from `base` to the first aligned byte.
    padding: usize,
    bytes: usize,
}

// SAFETY: the allocation is plain bytes that belong to no thread.
unsafe impl Send for HostAllocation {}
// SAFETY: every reference to the bytes is made under a `Claim` on them.
unsafe impl Sync for HostAllocation {}

impl HostAllocation {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        // Asked for this alignment, the system allocator would write every page itself instead
        // of calling `calloc`.
        let layout = Layout::array::<u8>(bytes.checked_add(ALIGN)?).ok()?;
        // SAFETY: the layout has at least `ALIGN` bytes.
        let base = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        let padding = base.addr().get().wrapping_neg() % ALIGN;
        Some(Self { base, layout, padding, bytes })
    }

    /// The address of the first byte, from which a pointer may be made again.
    pub fn address(&self) -> usize {
        self.base.as_ptr().expose_provenance() + self.padding
    }

    /// Calls `f` on `range`; `None` if the calling thread is writing some of it.
    pub fn read<R>(&self, range: Range<usize>, f: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let start = self.start_of(&range);
        let _hold = Claim::new([(start.addr()..start.addr() + range.len(), false)]).hold()?;
        // SAFETY: the bytes are initialised and in bounds, and the hold keeps writers away.
        Some(f(unsafe { slice::from_raw_parts(start, range.len()) }))
    }

    /// Calls `f` on `range`; `None` if the calling thread is using some of it.
    pub fn write<R>(&self, range: Range<usize>, f: impl FnOnce(&mut [u8]) -> R) -> Option<R> {
        let start = self.start_of(&range);
        let _hold = Claim::new([(start.addr()..start.addr() + range.len(), true)]).hold()?;
        // SAFETY: the bytes are initialised and in bounds, and the hold keeps all others away.
        Some(f(unsafe { slice::from_raw_parts_mut(start, range.len()) }))
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes);
        self.base.as_ptr().wrapping_add(self.padding + range.start)
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        // SAFETY: `base` was allocated with this layout, and no buffer refers to it any more.
        unsafe { dealloc(self.base.as_ptr(), self.layout) }
    }
}
