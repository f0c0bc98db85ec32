//! Your own kernels, ordered and captured with no wait written. It needs a GPU and NVRTC.
//!
//! It works out `3 * x + 4 * x`. The two products get a stream each, and the sum waits for both.
//! The plan goes to standard output, for Graphviz.
#![allow(unsafe_code)]

use std::error::Error;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, DevicePtr, sys};
use lockstream_graphs::{Buffer, Geometry, Kernel, Options, Recorder, Streams};

const COUNT: usize = 1 << 20;
const THREADS: usize = 256;
const SOURCE: &str = r#"
struct Params { const float* x; const float* y; float* out; float a; float b; };

extern "C" __global__ void combine(Params p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  p.out[i] = p.a * p.x[i] + p.b * p.y[i];
}
"#;

#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    x: *const f32,
    y: *const f32,
    out: *mut f32,
    a: f32,
    b: f32,
}

struct Combine(CudaFunction);

// SAFETY: the function keeps its module loaded. `combine` gives it `Params`, a thread for each value,
// and pointers from its declared accesses alone.
unsafe impl Kernel for Combine {
    fn function(&self) -> Result<sys::CUfunction, String> {
        Ok(self.0.cu_function())
    }

    fn waits_for_producers(&self) -> bool {
        false
    }
}

/// Records `out = a * x + b * y`.
fn combine(
    recorder: &mut Recorder,
    kernel: &Arc<Combine>,
    [(a, x), (b, y)]: [(f32, &Buffer); 2],
    out: &mut Buffer,
) -> lockstream_graphs::Result<()> {
    let mut node = recorder.node("combine");
    let (x, y, out) = (node.read(x), node.read(y), node.write(out));
    let geometry = Geometry::new([(COUNT / THREADS) as u32, 1, 1], THREADS as u32, 0);
    node.kernel(kernel.clone(), geometry, move |at| Params {
        x: at.read(x),
        y: at.read(y),
        out: at.write(out),
        a,
        b,
    })
}

fn lend(name: &str, slice: &Arc<CudaSlice<f32>>) -> Buffer {
    let (address, _) = slice.device_ptr(slice.stream());
    // SAFETY: the buffer keeps the slice, whose other uses are all on the program's origin stream.
    unsafe { Buffer::external(name, address, slice.num_bytes(), slice.clone()) }
}

fn main() -> Result<(), Box<dyn Error>> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(SOURCE)?)?;
    let kernel = Arc::new(Combine(module.load_function("combine")?));
    let values: Vec<f32> = (0..COUNT).map(|value| value as f32).collect();
    let x = lend("x", &Arc::new(stream.clone_htod(&values)?));
    let sum = Arc::new(stream.alloc_zeros::<f32>(COUNT)?);

    let mut recorder = Recorder::new();
    let [mut left, mut right] = ["left", "right"].map(|name| recorder.scratch(name, 4 * COUNT));
    combine(&mut recorder, &kernel, [(3.0, &x), (0.0, &x)], &mut left)?;
    combine(&mut recorder, &kernel, [(4.0, &x), (0.0, &x)], &mut right)?;
    combine(&mut recorder, &kernel, [(1.0, &left), (1.0, &right)], &mut lend("sum", &sum))?;
    let options = Options::default();
    let plan = recorder.finish(&options)?;
    print!("{}", plan.dot(0..3));

    let arena = lend("arena", &Arc::new(stream.alloc_zeros(plan.scratch_bytes().div_ceil(4))?));
    let mut program = plan.on_cuda(&arena, &Streams::new(stream.clone(), options.streams)?)?;
    program.capture()?;
    program.run()?;

    let got = stream.clone_dtoh(&*sum)?;
    stream.synchronize()?;
    let is_right = got.iter().zip(values).all(|(&got, value)| got == 7.0 * value);
    if is_right { Ok(()) } else { Err("the sum is wrong".into()) }
}
