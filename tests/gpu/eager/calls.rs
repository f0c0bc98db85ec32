//! What every entry point does on a GPU, shown on the projection.

use std::sync::Barrier;
use std::thread;

use lockstream::bf16;
use lockstream::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use lockstream::cudarc::driver::{CudaContext, result};
use lockstream::eager::{Call, DType, Mode, Stream, linear};
use lockstream::{Device, Matrix};

use crate::common::eager::{Held, any_strides_give_the_bits_of_dense_tensors, run};
use crate::gpu;

/// Weights of ones, and their scale.
fn ones(device: &Device) -> [Held; 2] {
    let weight = Held::new(device, DType::E4M3, &[128, 128], &[0x38u8; 128 * 128]);
    [weight, Held::new(device, DType::E8M0, &[1, 1], &[127u8])]
}

#[test]
#[ignore = "needs a GPU"]
fn strides_and_alignments_change_no_bit() {
    any_strides_give_the_bits_of_dense_tensors(&gpu());
}

#[test]
#[ignore = "needs a GPU"]
fn one_plan_serves_tensors_at_new_addresses() {
    let device = gpu();
    let [weight, scale] = ones(&device);
    let results = [1.0, 2.0, 3.0].map(|value| {
        let x = Held::new(&device, DType::BF16, &[1, 128], &[bf16::from_f32(value); 128]);
        let out = Held::poisoned(&device, DType::BF16, &[1, 128]);
        let call =
            linear(Mode::Decode, &x.tensor, None, &weight.tensor, &scale.tensor, &out.tensor);
        assert!(value == 1.0 || call.as_ref().unwrap().is_compiled());
        run(&device, call).unwrap();
        (x, out)
    });
    assert_eq!(results.map(|(_, out)| out.values::<bf16>()[127].to_f32()), [128.0, 256.0, 384.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn threads_that_meet_a_new_shape_together_share_one_plan() {
    const THREADS: usize = 8;
    let (device, together) = (gpu(), Barrier::new(THREADS));
    let make = || {
        let [weight, scale] = ones(&device);
        let [x, out] = [(); 2].map(|()| Held::poisoned(&device, DType::BF16, &[23, 128]));
        together.wait();
        linear(Mode::Decode, &x.tensor, None, &weight.tensor, &scale.tensor, &out.tensor).unwrap()
    };
    let calls = thread::scope(|scope| {
        [(); THREADS].map(|()| scope.spawn(make)).map(|thread| thread.join().unwrap())
    });
    assert!(!calls[0].is_compiled());
    calls[0].compile().unwrap();
    assert!(calls.iter().all(Call::is_compiled));
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn a_call_is_captured_into_the_callers_graph_and_reads_new_values() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let device = Device::on_stream(stream.clone()).unwrap();
    let [weight, scale] = ones(&device);
    let mut inputs = Matrix::<bf16>::zeros(&device, "x", 2, 256).unwrap();
    let out = Held::poisoned(&device, DType::BF16, &[2, 128]);
    let mut x = out.view(&[2, 128], &[256, 1], 0);
    x.data = std::ptr::without_provenance_mut(inputs.buffer().device_address().unwrap() as usize);
    let call = linear(Mode::Decode, &x, None, &weight.tensor, &scale.tensor, &out.tensor).unwrap();
    let workspace = Held::poisoned(&device, DType::U8, &[call.workspace_bytes()]);
    call.compile().unwrap();

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let on = Stream { handle: stream.cu_stream().cast(), dependent: true };
    // SAFETY: the tensors are held, and used on this stream alone.
    unsafe { call.launch(on, Some(&workspace.tensor)) }.unwrap();
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
    for value in [2.0, -3.0] {
        inputs.overwrite(&device, &[bf16::from_f32(value); 512]).unwrap();
        graph.launch().unwrap();
        assert_eq!(out.values::<bf16>(), [bf16::from_f32(128.0 * value); 256]);
    }
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn a_call_leaves_the_threads_context_as_it_was() {
    let device = gpu();
    let [weight, scale] = ones(&device);
    let x = Held::new(&device, DType::BF16, &[1, 128], &[bf16::ONE; 128]);
    let out = Held::poisoned(&device, DType::BF16, &[1, 128]);
    let handle = device.gpu().unwrap().enter().unwrap().cast();
    // SAFETY: a null context unbinds the thread's.
    unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
    let call =
        linear(Mode::Decode, &x.tensor, None, &weight.tensor, &scale.tensor, &out.tensor).unwrap();
    // SAFETY: the tensors are held, and used on the device's stream alone.
    unsafe { call.launch(Stream { handle, dependent: false }, None) }.unwrap();
    assert_eq!(result::ctx::get_current().unwrap(), None);
    assert_eq!(out.values::<bf16>()[0].to_f32(), 128.0);
}
