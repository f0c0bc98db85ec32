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
