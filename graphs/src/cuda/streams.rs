//! The streams that programs share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaStream;

use super::failed_to;
use crate::{Error, Result};

/// An origin stream with side streams. Programs that share them run one after another.
#[derive(Debug)]
pub struct Streams {
    streams: Vec<Arc<CudaStream>>,
    turn: Mutex<()>,
}

impl Streams {
    /// Makes `count` streams in all: `origin` is stream 0, and the others are new.
    ///
    /// # Errors
    ///
    /// [`Error::NoStreams`] if `count` is zero, and [`Error::Driver`].
    pub fn new(origin: Arc<CudaStream>, count: usize) -> Result<Arc<Streams>> {
        if count == 0 {
            return Err(Error::NoStreams);
        }
        let mut streams = vec![origin];
        for _ in 1..count {
            let side = streams[0].context().new_stream().map_err(failed_to("create a stream"))?;
            streams.push(side);
        }
        Ok(Arc::new(Self { streams, turn: Mutex::new(()) }))
    }

    pub(super) fn count(&self) -> usize {
        self.streams.len()
    }

    pub(super) fn origin(&self) -> &Arc<CudaStream> {
        &self.streams[0]
    }

    pub(super) fn get(&self, index: usize) -> &CudaStream {
        &self.streams[index]
    }

    /// Keeps other programs off the streams: two lists issued at once would mix in one arena,
    /// and any call on a stream that is being captured would enter or break the capture.
    pub(super) fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for all work on the streams. The context reports a failure at its next use.
    pub(super) fn drain(&self) {
        let context = self.origin().context();
        // With an error pending, cudarc would return it in place of waiting.
        let mut outcome = context.check_err();
        for stream in &self.streams {
            outcome = outcome.and(stream.synchronize());
        }
        context.record_err(outcome);
    }
}
