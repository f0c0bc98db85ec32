//! What the examples share: a program that has a stream and buffers of its own, from cudarc.

use std::error::Error;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use lockstream::cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use lockstream::{Device, Family, Matrix, Recording, bf16, graphs};

pub type Outcome<T> = Result<T, Box<dyn Error>>;

pub struct Caller {
    pub device: Device,
    /// `None` on the CPU.
    stream: Option<Arc<CudaStream>>,
    state: u32,
}

impl Caller {
    /// Copies `values` into a buffer of the caller's, and lends that out as a matrix.
    #[allow(unsafe_code)]
    pub fn lend<T: Pod>(&self, name: &str, cols: usize, values: &[T]) -> Outcome<Matrix<T>> {
        let Some(stream) = &self.stream else {
            return Ok(Matrix::upload(&self.device, name, cols, values)?);
        };
        let buffer = stream.clone_htod(cast_slice::<T, u8>(values))?;
        let (address, _) = buffer.device_ptr(stream);
        // SAFETY: the buffer holds the values, the matrix keeps it, and all work is on one stream.
        Ok(unsafe {
            Matrix::external(name, address, [values.len() / cols, cols], Arc::new(buffer))
        }?)
    }

    /// Captures what `record` records as a CUDA graph, and queues one replay on the caller's stream.
    pub fn replay(&self, record: impl FnOnce(&mut Recording<bf16>) -> Outcome<()>) -> Outcome<()> {
        let mut recording = Recording::new(&self.device, Family::Decode)?;
        record(&mut recording)?;
        let plan = recording.finish(&graphs::Options::default())?;
        Ok(self.device.bind_alone(plan, true)?.run()?)
    }

    /// Made-up values from -1 to 1, the same on each device.
    pub fn values<T>(&mut self, count: usize, convert: impl Fn(f32) -> T) -> Vec<T> {
        let next = |_| {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            convert((self.state >> 8) as f32 / (1 << 23) as f32 - 1.0)
        };
        (0..count).map(next).collect()
    }
}

/// Runs `example` on the CPU and then on the first card, whose result may differ by `tolerance`.
pub fn compare(example: fn(&mut Caller) -> Outcome<Vec<f32>>, tolerance: f32) -> Outcome<()> {
    let run = |device, stream| {
        let mut caller = Caller { device, stream, state: 1 };
        let result = example(&mut caller)?;
        println!("{}: {:?} ...", caller.device.name(), &result[..6]);
        Outcome::Ok(result)
    };
    let reference = run(Device::cpu(), None)?;

    // Without a driver this gives an error that says so, where cudarc would panic.
    Device::card(0)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let result = run(Device::on_stream(stream.clone())?, Some(stream))?;

    let apart: f32 = result.iter().zip(&reference).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (apart / reference.iter().map(|value| value * value).sum::<f32>()).sqrt();
    println!("relative error: {error:.1e}");
    if error <= tolerance { Ok(()) } else { Err("the card and the CPU disagree".into()) }
}
