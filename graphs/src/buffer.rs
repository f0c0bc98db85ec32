//! Handles to byte ranges of named allocations.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::host::HostAllocation;
use crate::span::Span;
use crate::{Error, Result};

/// The alignment of scratch buffers, arenas and host allocations.
pub(crate) const ALIGN: usize = 256;

pub(crate) enum Memory {
    Host(HostAllocation),
    Device { address: u64, _owner: Arc<dyn Any + Send + Sync> },
    Scratch { recorder: u64, index: usize },
    Unbacked,
}

struct Allocation {
    name: String,
    memory: Memory,
}

/// A byte range of a named allocation, possibly strided. It keeps the allocation alive.
///
/// A buffer is not `Clone`, so that `&` and `&mut` in a signature say what is read and what is
/// written. Views made by [`slice`](Self::slice) and [`strided`](Self::strided) may overlap:
/// ordering follows from their bytes, not from the handles.
pub struct Buffer {
    allocation: Arc<Allocation>,
    pub(crate) span: Span,
}

impl Buffer {
    /// Allocates zeroed host memory, aligned to 256 bytes. The system backs a large
    /// allocation's pages only when they are first touched.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the allocator refuses.
    pub fn host(name: &str, bytes: usize) -> Result<Buffer> {
        let allocation = HostAllocation::zeroed(bytes)
            .ok_or_else(|| Error::OutOfMemory { buffer: name.to_owned(), bytes })?;
        Ok(Self::new(name, bytes, Memory::Host(allocation)))
    }

    /// A buffer without memory. Plans over it can be scheduled, checked and sized, but not run.
    pub fn unbacked(name: &str, bytes: usize) -> Buffer {
        Self::new(name, bytes, Memory::Unbacked)
    }

    /// Wraps device memory, which `owner` keeps alive.
    ///
    /// # Safety
    ///
    /// The `bytes` at `address` must be valid, while `owner` lives, in the context of every
    /// program that uses the buffer. Any other work on them must be ordered against those
    /// programs, for example by running on their origin stream.
    #[allow(unsafe_code, reason = "the one way in for a caller's own memory")]
    pub unsafe fn external(
        name: &str,
        address: u64,
        bytes: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Buffer {
        Self::new(name, bytes, Memory::Device { address, _owner: owner })
    }

    pub(crate) fn new(name: &str, bytes: usize, memory: Memory) -> Buffer {
        let allocation = Arc::new(Allocation { name: name.to_owned(), memory });
        Buffer { allocation, span: Span::contiguous(0, bytes) }
    }

    /// The number of bytes covered. The gaps of a strided buffer do not count.
    pub fn bytes(&self) -> usize {
        self.span.bytes()
    }

    /// A view of `range`, counted from the start of this buffer.
    ///
    /// # Panics
    ///
    /// If this buffer is strided or `range` is not within it.
    #[track_caller]
    pub fn slice(&self, range: Range<usize>) -> Buffer {
        assert!(self.span.is_contiguous(), "cannot slice `{self:?}`: it is strided");
        assert!(
            range.start <= range.end && range.end <= self.bytes(),
            "cannot slice {range:?} from the {} bytes of `{self:?}`",
            self.bytes()
        );
        self.view(Span::contiguous(self.span.offset + range.start, range.len()))
    }

    /// A view of `count` blocks of `bytes`, `stride` apart, the first at `offset`.
    ///
    /// Two views with one stride depend on each other only if they share a byte, so each layer
    /// can declare its own part of every page. With different strides they do whenever their
    /// extents overlap.
    ///
    /// # Panics
    ///
    /// If this buffer is strided, or the blocks overlap each other or are not within it.
    #[track_caller]
    pub fn strided(&self, offset: usize, bytes: usize, stride: usize, count: usize) -> Buffer {
        assert!(self.span.is_contiguous(), "cannot stride `{self:?}`: it is strided");
        assert!(count <= 1 || bytes <= stride, "blocks of {bytes} bytes, {stride} apart, overlap");
        let end = match count.checked_sub(1) {
            Some(last) => last as u128 * stride as u128 + offset as u128 + bytes as u128,
            None => offset as u128,
        };
        assert!(
            end <= self.bytes() as u128,
            "{count} blocks of {bytes} bytes, {stride} apart from {offset}, end at {end}, \
             past the {} bytes of `{self:?}`",
            self.bytes()
        );
        self.view(Span { offset: self.span.offset + offset, block: bytes, stride, count })
    }

    /// The address of the first block, if this is [`external`](Self::external) memory.
    pub fn device_address(&self) -> Option<u64> {
        match self.memory() {
            Memory::Device { address, .. } => Some(address + self.span.offset as u64),
            _ => None,
        }
    }

    /// Calls `f` with the bytes, once no other thread writes them. Readers do not wait for each
    /// other, nor do views that are apart.
    ///
    /// # Errors
    ///
    /// [`Error::WrongMemory`] or [`Error::Strided`] unless this is contiguous host memory;
    /// [`Error::Held`] if the calling thread is itself writing some of the bytes.
    pub fn with_host<R>(&self, f: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let range = self.contiguous_range()?;
        self.host_allocation()?.read(range, f).ok_or_else(|| self.held())
    }

    /// Calls `f` with the bytes, once no other thread uses them.
    ///
    /// # Errors
    ///
    /// [`Error::WrongMemory`] or [`Error::Strided`] unless this is contiguous host memory;
    /// [`Error::Held`] if the calling thread is itself using some of the bytes.
    pub fn with_host_mut<R>(&mut self, f: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let range = self.contiguous_range()?;
        self.host_allocation()?.write(range, f).ok_or_else(|| self.held())
    }

    /// A second handle to the same bytes.
    pub(crate) fn share(&self) -> Buffer {
        self.view(self.span)
    }

    pub(crate) fn name(&self) -> &str {
        &self.allocation.name
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.allocation.memory
    }

    /// A number that tells this buffer's allocation from every other that is alive.
    pub(crate) fn allocation_id(&self) -> usize {
        Arc::as_ptr(&self.allocation).addr()
    }

    pub(crate) fn scratch_index(&self) -> Option<usize> {
        match self.memory() {
            Memory::Scratch { index, .. } => Some(*index),
            _ => None,
        }
    }

    pub(crate) fn contiguous_range(&self) -> Result<Range<usize>> {
        if !self.span.is_contiguous() {
            return Err(Error::Strided { buffer: format!("{self:?}") });
        }
        Ok(self.span.offset..self.span.end())
    }

    pub(crate) fn host_allocation(&self) -> Result<&HostAllocation> {
        match self.memory() {
            Memory::Host(allocation) => Ok(allocation),
            _ => Err(self.wrong_memory("host memory")),
        }
    }

    pub(crate) fn wrong_memory(&self, needed: &'static str) -> Error {
        let found = match self.memory() {
            Memory::Host(_) => "host memory",
            Memory::Device { .. } => "device memory",
            Memory::Scratch { .. } => "scratch",
            Memory::Unbacked => "unbacked",
        };
        Error::WrongMemory { buffer: self.name().to_owned(), found, needed }
    }

    fn held(&self) -> Error {
        Error::Held { buffer: format!("{self:?}") }
    }

    fn view(&self, span: Span) -> Buffer {
        Buffer { allocation: Arc::clone(&self.allocation), span }
    }
}

/// `name[0..64]`, or `name[0..64, 8 times, 4096 apart]` if strided.
impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, Span { offset, block, stride, count }) = (self.name(), self.span);
        if self.span.is_contiguous() {
            write!(f, "{name}[{offset}..{}]", self.span.end())
        } else {
            write!(f, "{name}[{offset}..{}, {count} times, {stride} apart]", offset + block)
        }
    }
}
