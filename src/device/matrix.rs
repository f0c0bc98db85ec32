//! A buffer with a type and a shape.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut, zeroed_vec};
use lockstream_graphs::Buffer;

use super::Device;
use crate::error::Result;

/// A dense row-major matrix in a device's memory, or in a plan's scratch.
#[derive(Debug)]
pub struct Matrix<T> {
    buffer: Buffer,
    rows: usize,
    cols: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Matrix<T> {
    pub(crate) fn over(buffer: Buffer, rows: usize, cols: usize) -> Self {
        assert_eq!(buffer.bytes(), rows * cols * size_of::<T>());
        Self { buffer, rows, cols, values: PhantomData }
    }

    pub fn zeros(device: &Device, name: &str, rows: usize, cols: usize) -> Result<Self> {
        Ok(Self::over(device.allocate(name, rows * cols * size_of::<T>())?, rows, cols))
    }

    /// Zeros in host memory that `device` copies from and to by itself.
    pub fn on_host(device: &Device, name: &str, rows: usize, cols: usize) -> Result<Self> {
        let bytes = rows * cols * size_of::<T>();
        let buffer = match device.gpu() {
            Some(gpu) => gpu.pin(bytes)?.into_buffer(name),
            None => Buffer::host(name, bytes)?,
        };
        Ok(Self::over(buffer, rows, cols))
    }

    /// A matrix of `cols` columns that holds `values`.
    pub fn upload(device: &Device, name: &str, cols: usize, values: &[T]) -> Result<Self> {
        let mut matrix = Self::zeros(device, name, values.len() / cols, cols)?;
        device.write(&mut matrix.buffer, cast_slice(values))?;
        Ok(matrix)
    }

    /// The values, once all queued work is done.
    pub fn download(&self, device: &Device) -> Result<Vec<T>> {
        let mut values = zeroed_vec(self.rows * self.cols);
        device.read(&self.buffer, cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Some of the rows, in the same memory.
    pub fn view(&self, rows: Range<usize>) -> Self {
        let pitch = self.cols * size_of::<T>();
        Self::over(self.buffer.slice(rows.start * pitch..rows.end * pitch), rows.len(), self.cols)
    }

    /// All the rows, in the same memory.
    pub fn share(&self) -> Self {
        self.view(0..self.rows)
    }

    /// One row's memory.
    pub(super) fn row(&self, row: u32) -> Buffer {
        self.view(row as usize..row as usize + 1).buffer
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.cols * size_of::<T>()
    }

    /// On the CPU, fills `out` with the first `bytes` of each of `rows`. One turn at the memory's
    /// lock does for all of them, since each turn may wait for a whole step.
    pub(super) fn gather(&self, rows: &[u32], bytes: usize, out: &mut [u8]) -> Result<()> {
        Ok(self.buffer.with_host(|memory| {
            for (index, &row) in rows.iter().enumerate() {
                let from = &memory[row as usize * self.row_bytes()..][..bytes];
                out[index * bytes..][..bytes].copy_from_slice(from);
            }
        })?)
    }

    /// The reverse of [`Self::gather`].
    pub(super) fn scatter(&mut self, rows: &[u32], bytes: usize, from: &[u8]) -> Result<()> {
        let pitch = self.row_bytes();
        Ok(self.buffer.with_host_mut(|memory| {
            for (index, &row) in rows.iter().enumerate() {
                let from = &from[index * bytes..][..bytes];
                memory[row as usize * pitch..][..bytes].copy_from_slice(from);
            }
        })?)
    }

    /// All the values as one column, in the same memory.
    pub fn column(&self) -> Self {
        Self::over(self.buffer.slice(0..self.buffer.bytes()), self.rows * self.cols, 1)
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn buffer_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }
}
