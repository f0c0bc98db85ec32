//! The crate as its users see it.

mod buckets;
mod buffers;
mod collectives;
mod host;
mod picture;
mod recording;
mod schedule;
mod scratch;

use std::sync::Arc;

use cudarc::driver::sys::CUfunction;
use lockstream_graphs::{Buffer, Geometry, Kernel, Options, Plan, Recorder};

struct Uncompiled {
    waits: bool,
}

#[allow(unsafe_code)]
// SAFETY: there is no function, so nothing is ever launched.
unsafe impl Kernel for Uncompiled {
    fn function(&self) -> Result<CUfunction, String> {
        Err("not compiled".to_owned())
    }

    fn waits_for_producers(&self) -> bool {
        self.waits
    }
}

/// Records a kernel that waits for its producers.
fn kernel(recorder: &mut Recorder, name: &str, reads: &[&Buffer], writes: &mut [&mut Buffer]) {
    let mut node = recorder.node(name);
    for buffer in reads {
        node.read::<u8>(buffer);
    }
    for buffer in writes {
        node.write::<u8>(buffer);
    }
    node.kernel(Arc::new(Uncompiled { waits: true }), one_warp(), |_| ()).unwrap();
}

fn one_warp() -> Geometry {
    Geometry::new([1; 3], 32, 0)
}

fn finish(recorder: Recorder, streams: usize) -> Plan {
    let mut options = Options::default();
    options.streams = streams;
    recorder.finish(&options).unwrap()
}

/// The text of the error in `result`.
fn refusal<T>(result: lockstream_graphs::Result<T>) -> String {
    result.err().expect("this should have been refused").to_string()
}
