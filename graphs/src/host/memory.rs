//! The memory that a host function sees: what its node declared, and nothing else.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use bytemuck::Pod;

use crate::node::{Node, Token};
use crate::span::Span;
use crate::{Read, Write};

/// Trades a node's tokens for slices while its host function runs.
///
/// Every method panics if it is given a token of another node.
pub struct HostMemory<'a> {
    node: &'a Node,
    addresses: &'a [u64],
    /// Which writes have been handed out in this call.
    taken: Vec<AtomicBool>,
}

impl<'a> HostMemory<'a> {
    /// # Safety
    ///
    /// `addresses` must hold the exposed address of each access of `node`. While the value lives,
    /// that memory must be valid, nothing else may write it, and nothing else may read the parts
    /// that the node writes. No write may overlap another of the accesses.
    pub(super) unsafe fn new(node: &'a Node, addresses: &'a [u64]) -> Self {
        Self { node, addresses, taken: addresses.iter().map(|_| AtomicBool::new(false)).collect() }
    }

    /// The elements of a buffer that the node reads.
    ///
    /// # Panics
    ///
    /// If the buffer is strided.
    #[track_caller]
    pub fn read<T: Pod>(&self, r: Read<T>) -> &[T] {
        let (start, bytes) = self.contiguous(r.0);
        if bytes == 0 {
            return &[];
        }
        // SAFETY: by the contract of `new`, the bytes are valid and nothing writes them.
        bytemuck::cast_slice(unsafe { slice::from_raw_parts(start, bytes) })
    }

    /// The elements of a buffer that the node writes.
    ///
    /// # Panics
    ///
    /// If the buffer is strided, or was already taken in this call.
    #[track_caller]
    #[allow(clippy::mut_from_ref, reason = "each write is handed out once")]
    pub fn write<T: Pod>(&self, w: Write<T>) -> &mut [T] {
        let (start, bytes) = self.contiguous(w.0);
        self.take(w.0);
        if bytes == 0 {
            return &mut [];
        }
        // SAFETY: by the contract of `new`, the bytes are valid and only this access reaches
        // them; `take` lets it do so once.
        bytemuck::cast_slice_mut(unsafe { slice::from_raw_parts_mut(start, bytes) })
    }

    /// The blocks of a buffer that the node reads. A buffer that is not strided is one block.
    #[track_caller]
    pub fn read_blocks(&self, r: Read<u8>) -> Blocks<'_> {
        Blocks(self.region(r.0), PhantomData)
    }

    /// The blocks of a buffer that the node writes. A buffer that is not strided is one block.
    ///
    /// # Panics
    ///
    /// If the buffer was already taken in this call.
    #[track_caller]
    pub fn write_blocks(&self, w: Write<u8>) -> BlocksMut<'_> {
        self.take(w.0);
        BlocksMut(self.region(w.0), PhantomData)
    }

    #[track_caller]
    fn region(&self, token: Token) -> Region {
        let index = self.node.index_of(token);
        let span = self.node.accesses[index].buffer.span;
        Region { address: self.addresses[index] as usize, span }
    }

    #[track_caller]
    fn contiguous(&self, token: Token) -> (*mut u8, usize) {
        let Region { address, span } = self.region(token);
        let (name, buffer) = (&self.node.name, &self.node.accesses[token.index].buffer);
        assert!(span.is_contiguous(), "{name}: `{buffer:?}` is strided; take it as blocks");
        (ptr::with_exposed_provenance_mut(address), span.bytes())
    }

    #[track_caller]
    fn take(&self, token: Token) {
        let index = self.node.index_of(token);
        let (name, buffer) = (&self.node.name, &self.node.accesses[index].buffer);
        let taken = self.taken[index].swap(true, Ordering::Relaxed);
        assert!(!taken, "{name}: `{buffer:?}` is taken for writing twice");
    }
}

/// The blocks of `span`, with the first at `address`.
#[derive(Clone, Copy, Debug)]
struct Region {
    address: usize,
    span: Span,
}

impl Region {
    #[inline]
    #[track_caller]
    fn block(&self, index: usize) -> *mut [u8] {
        let Span { block, stride, count, .. } = self.span;
        assert!(index < count, "there is no block {index} in a buffer of {count}");
        let start = ptr::with_exposed_provenance_mut(self.address + index * stride);
        ptr::slice_from_raw_parts_mut(start, block)
    }
}

/// The blocks of a buffer that a node reads.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a>(Region, PhantomData<&'a [u8]>);

impl<'a> Blocks<'a> {
    /// The bytes of block `index`.
    ///
    /// # Panics
    ///
    /// If there is no such block.
    #[inline]
    #[track_caller]
    pub fn get(&self, index: usize) -> &'a [u8] {
        // SAFETY: the block is part of a declared read, which nothing writes during `'a`.
        unsafe { &*self.0.block(index) }
    }
}

/// The blocks of a buffer that a node writes.
#[derive(Debug)]
pub struct BlocksMut<'a>(Region, PhantomData<&'a mut [u8]>);

impl BlocksMut<'_> {
    /// The bytes of block `index`.
    ///
    /// # Panics
    ///
    /// If there is no such block.
    #[inline]
    #[track_caller]
    pub fn get_mut(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the block is part of a declared write, which only this value reaches, and the
        // result borrows it exclusively.
        unsafe { &mut *self.0.block(index) }
    }
}
