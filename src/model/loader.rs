//! Brings a checkpoint's tensors onto a device, or makes up random ones there.

use std::ops::Range;

use bytemuck::{Pod, pod_read_unaligned};
use half::bf16;
use safetensors::Dtype;

use super::{Checkpoint, Config};
use crate::device::{Device, Matrix};
use crate::error::{Error, Result};
use crate::format::{Family, WeightFormat};
use crate::ops::{Random, Recording, Weights, fill_random, fill_random_weights};
use crate::reference::{RandomKind, random_bits};

/// A type that a checkpoint stores unquantised.
pub(super) trait Plain: Pod {
    const DTYPE: Dtype;
    const KIND: RandomKind;
}

impl Plain for f32 {
    const DTYPE: Dtype = Dtype::F32;
    const KIND: RandomKind = RandomKind::F32;
}

impl Plain for bf16 {
    const DTYPE: Dtype = Dtype::BF16;
    const KIND: RandomKind = RandomKind::Bf16;
}

/// On a dry device every tensor is checked and counted, and none is read.
pub(super) struct Loader<'a> {
    pub config: &'a Config,
    device: &'a Device,
    checkpoint: &'a Checkpoint,
    /// Told the size of each piece that has been loaded.
    progress: &'a dyn Fn(usize),
    /// The random fills, which run together at the end.
    fills: Recording<bf16>,
    seed: u64,
}

impl<'a> Loader<'a> {
    pub fn new(
        device: &'a Device,
        checkpoint: &'a Checkpoint,
        progress: &'a dyn Fn(usize),
    ) -> Result<Self> {
        let fills = Recording::new(device, Family::Prefill)?;
        Ok(Self { config: checkpoint.config(), device, checkpoint, progress, fills, seed: 0 })
    }

    pub fn finish(self) -> Result<()> {
        if self.checkpoint.is_dummy() && !self.device.is_dry() { self.fills.run() } else { Ok(()) }
    }

    /// A vector, as one row, or a matrix. Random values lie from `low` to `high`.
    pub fn plain<T: Plain>(
        &mut self,
        name: &str,
        shape: &[usize],
        [low, high]: [f32; 2],
    ) -> Result<Matrix<T>> {
        let (cols, rows) = shape.split_last().expect("a tensor with a dimension");
        let mut matrix = Matrix::zeros(self.device, name, rows.iter().product(), *cols)?;
        if self.checkpoint.is_dummy() {
            let (random, seed) = (Random { kind: T::KIND, low, high }, self.next_seed());
            fill_random(&mut self.fills, random, seed, matrix.buffer_mut())?;
            (self.progress)(matrix.buffer().bytes());
        } else {
            self.copy(self.checkpoint.tensor(name, T::DTYPE, shape)?, &mut matrix)?;
        }
        Ok(matrix)
    }

    /// The format of a layer's routed experts, which shows in the names of their tensors.
    pub fn expert_format(&self, first_stem: &str) -> WeightFormat {
        let described = self.checkpoint.is_dummy() && self.config.nvfp4_experts;
        let named = |suffix| self.checkpoint.contains(&format!("{first_stem}.{suffix}"));
        if described || named("weight_scale") || named("weight_scale_2") {
            WeightFormat::Nvfp4
        } else {
            WeightFormat::Mxfp4
        }
    }

    /// The named matrices, each of so many rows, on top of one another as weights of
    /// `[count, halves]`. Random weights multiply the size of their input by about `gain`.
    pub fn weights(
        &mut self,
        stems: &[(String, usize)],
        format: WeightFormat,
        [count, halves]: [usize; 2],
        inputs: usize,
        gain: f32,
    ) -> Result<Weights> {
        let rows: usize = stems.iter().map(|(_, rows)| rows).sum();
        let shape = [count, halves, rows / (count * halves), inputs];
        let mut weights = Weights::zeros(self.device, &stems[0].0, format, shape)?;
        if self.checkpoint.is_dummy() {
            let seed = self.next_seed();
            fill_random_weights(&mut self.fills, gain, seed, &mut weights)?;
            (self.progress)(weights.bytes());
            return Ok(weights);
        }
        let mut first = 0;
        for (stem, rows) in stems {
            self.copy_matrix(stem, first..first + rows, &weights)?;
            first += rows;
        }
        Ok(weights)
    }

    fn copy_matrix(&self, stem: &str, place: Range<usize>, to: &Weights) -> Result<()> {
        let (rows, inputs) = (place.len(), to.inputs());
        let tensor = |suffix: &str, dtype, shape: &[usize]| {
            self.checkpoint.tensor(&format!("{stem}.{suffix}"), dtype, shape)
        };
        let scale_shape = to.format().scale_shape(rows, inputs);
        let (dtype, cols) = match to.format() {
            WeightFormat::Bf16 => (Dtype::BF16, inputs),
            WeightFormat::Fp8 => (Dtype::F8_E4M3, inputs),
            WeightFormat::Mxfp4 => (Dtype::I8, inputs / 2),
            WeightFormat::Nvfp4 => (Dtype::U8, inputs / 2),
        };
        self.copy(tensor("weight", dtype, &[rows, cols])?, &mut to.values.view(place.clone()))?;
        let scales = match to.format() {
            WeightFormat::Bf16 => return Ok(()),
            WeightFormat::Nvfp4 => {
                self.copy(
                    tensor("weight_scale_2", Dtype::F32, &[])?,
                    &mut to.factors.view(place.start / rows..place.end / rows),
                )?;
                tensor("weight_scale", Dtype::F8_E4M3, &scale_shape)?
            }
            WeightFormat::Fp8 | WeightFormat::Mxfp4 => {
                self.within_range(stem, tensor("scale", Dtype::F8_E8M0, &scale_shape)?)?
            }
        };
        let first = to.format().scale_shape(place.start, inputs)[0];
        self.copy(scales, &mut to.scales.view(first..first + scale_shape[0]))
    }

    fn within_range<'b>(&self, stem: &str, scales: &'b [u8]) -> Result<&'b [u8]> {
        let largest =
            if self.device.is_dry() { 0 } else { scales.iter().fold(0, |a, &b| b.max(a)) };
        if largest > WeightFormat::LARGEST_SCALE {
            return Err(Error::Checkpoint(format!(
                "`{stem}.scale` holds the byte {largest}; the largest usable scale is {} (2^48)",
                WeightFormat::LARGEST_SCALE
            )));
        }
        Ok(scales)
    }

    /// A hash-routed layer's experts for each token.
    pub fn hash_table(&mut self, name: &str) -> Result<Matrix<i32>> {
        let Config { vocab_size, n_routed_experts, num_experts_per_tok: chosen, .. } = *self.config;
        let mut table = Matrix::zeros(self.device, name, vocab_size, chosen)?;
        let ids: Vec<i64> = if self.checkpoint.is_dummy() {
            let seed = self.next_seed();
            let row = |token| {
                let first = (random_bits(seed, token) >> 32) as usize;
                let apart = n_routed_experts / chosen;
                (0..chosen).map(move |rank| ((first + rank * apart) % n_routed_experts) as i64)
            };
            (0..vocab_size as u64).flat_map(row).collect()
        } else {
            let bytes = self.checkpoint.tensor(name, Dtype::I64, &[vocab_size, chosen])?;
            bytes.chunks_exact(8).map(pod_read_unaligned).collect()
        };
        if let Some(at) = ids.iter().position(|id| !(0..n_routed_experts as i64).contains(id)) {
            return Err(Error::Checkpoint(format!(
                "`{name}` gives token {} the expert {}, but there are {n_routed_experts}",
                at / chosen,
                ids[at]
            )));
        }
        let narrow: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
        self.copy(bytemuck::cast_slice(&narrow), &mut table)?;
        Ok(table)
    }

    fn copy<T: Pod>(&self, bytes: &[u8], to: &mut Matrix<T>) -> Result<()> {
        self.device.write(to.buffer_mut(), bytes)?;
        (self.progress)(bytes.len());
        Ok(())
    }

    fn next_seed(&mut self) -> u64 {
        self.seed += 1;
        random_bits(0, self.seed)
    }
}
