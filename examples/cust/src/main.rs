//! Exact top-k on buffers and a stream that belong to `cust`.

use std::error::Error;
use std::sync::Arc;

use cust::memory::{AsyncCopyDestination, DeviceBuffer, DeviceCopy};
use cust::stream::{Stream, StreamFlags};
use lockstream::kernels::{INDEX_RATIO, PAGE_TOKENS, Row, indexer_topk};
use lockstream::{Device, Family, Matrix, Recording, bf16, graphs};

const KEYS: usize = 4096;
const PICKS: usize = 512;

/// One row over the whole of `buffer`.
fn lend<T>(name: &str, buffer: &Arc<DeviceBuffer<T>>) -> lockstream::Result<Matrix<T>>
where
    T: DeviceCopy + bytemuck::Pod + Send + Sync,
{
    let address = buffer.as_device_ptr().as_raw();
    // SAFETY: the matrix keeps the buffer, which is of the primary context, as the device is.
    // `run_on` orders the program against the one stream that uses it.
    unsafe { Matrix::external(name, address, [1, buffer.len()], buffer.clone()) }
}

fn main() -> Result<(), Box<dyn Error>> {
    let _context = cust::quick_init()?;
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None)?;
    let scores = Arc::new(DeviceBuffer::from_slice(&[0.0_f32; KEYS])?);
    let picked = Arc::new(DeviceBuffer::from_slice(&[0_i32; PICKS])?);

    let device = Device::card(0)?;
    let seen = KEYS * INDEX_RATIO;
    let rows = Row::run(0, seen - 1..seen, &vec![0; seen / PAGE_TOKENS])?;
    let rows = Matrix::upload(&device, "rows", 1, &rows)?;
    let mut recording = Recording::<bf16>::new(&device, Family::Decode)?;
    indexer_topk(&mut recording, &rows, &lend("scores", &scores)?, &mut lend("picked", &picked)?)?;
    let program = device.bind_alone(recording.finish(&graphs::Options::default())?, true)?;

    // An odd step visits every number below KEYS once.
    for step in [1, 37, 1001] {
        let values: Vec<f32> = (0..KEYS).map(|key| (key * step % KEYS) as f32).collect();
        let mut got = vec![0; PICKS];
        // SAFETY: the stream is live and of the device's context, and both vectors outlive the wait.
        unsafe {
            scores.index(..).async_copy_from(&values, &stream)?;
            program.run_on(stream.as_inner().cast())?;
            picked.async_copy_to(&mut got, &stream)?;
        }
        stream.synchronize()?;

        let best = (0..KEYS as i32).filter(|&key| values[key as usize] >= (KEYS - PICKS) as f32);
        if !best.eq(got) {
            return Err(format!("the picks for a step of {step} are wrong").into());
        }
    }
    println!("{} picked the best {PICKS} of {KEYS} scores, three times", device.name());
    Ok(())
}
