//! The choices that an operator makes at launch.

use half::bf16;

use crate::cache::CacheLayout;
use crate::format::{INDEX_DIM, RowFormat};
use crate::model::Config;

/// Where the model runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The GPU if one is usable, else the CPU.
    Auto,
    Cpu,
    Cuda,
}

/// Launch options. A `None` follows from the model and the device.
#[derive(Debug, Clone)]
pub struct Options {
    pub device: DeviceChoice,
    /// No rounding of activations or caches. CPU only.
    pub float32: bool,
    /// Index keys in FP8 instead of bf16.
    pub fp8_index_keys: bool,
    pub context_length: Option<usize>,
    /// The share of the device's memory that weights, scratch and caches may take together.
    pub mem_fraction: f64,
    pub max_total_tokens: Option<usize>,
    pub max_running_requests: Option<usize>,
    pub chunked_prefill_size: Option<usize>,
    pub cuda_graph: bool,
    /// Decode batches above this size run eagerly.
    pub cuda_graph_max_bs: Option<usize>,
    pub multi_stream: bool,
    pub dependent_launch: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            float32: false,
            fp8_index_keys: false,
            context_length: None,
            mem_fraction: 0.9,
            max_total_tokens: None,
            max_running_requests: None,
            chunked_prefill_size: None,
            cuda_graph: true,
            cuda_graph_max_bs: None,
            multi_stream: true,
            dependent_launch: true,
        }
    }
}

impl Options {
    pub(crate) fn cache_layout(&self, config: &Config) -> CacheLayout {
        let (kv, index_keys) = match (self.float32, self.fp8_index_keys) {
            (true, _) => (RowFormat::kv::<f32>(), RowFormat::Float32(INDEX_DIM)),
            (false, true) => (RowFormat::kv::<bf16>(), RowFormat::KeyFp8),
            (false, false) => (RowFormat::kv::<bf16>(), RowFormat::KeyBf16),
        };
        CacheLayout::new(&config.compress_ratios, kv, index_keys)
    }

    pub(crate) fn ordering(&self) -> lockstream_graphs::Options {
        let mut ordering = lockstream_graphs::Options::default();
        ordering.dependent_launch = self.dependent_launch;
        if !self.multi_stream {
            ordering.streams = 1;
        }
        ordering
    }
}
