//! Sampling tokens from logits.

pub mod cases;
mod reference;

use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{
    GatherRowsParams, ProcessLogitsParams, SampleDraftParams, SampleParams,
};
use crate::format::{Activation, LogitsEdits, SampleRequest, Sampled};
use crate::kernels::node::{Launch, descriptor, optional};
use crate::kernels::recording::Recording;

/// Selection packs a token id into 23 bits.
const MAX_VOCAB: usize = 1 << 23;

descriptor!(ProcessLogits { vocab: usize });
descriptor!(Sample { vocab: usize, parts: usize, cluster: usize, processed: bool });

impl Sample {
    /// The parts shape a log probability's bits, so they follow from the vocabulary alone. While there
    /// are multiprocessors to spare, each has a block.
    fn launch<A: Activation>(
        rec: &Recording<A>,
        [rows, vocab]: [usize; 2],
        processed: bool,
    ) -> Launch<Self> {
        let parts = if vocab > 8192 { 8 } else { 1 };
        let cluster = if rows * parts <= rec.multiprocessors() { parts } else { 1 };
        let descriptor = Self { vocab, parts, cluster, processed };
        Launch { cluster, ..Launch::new([rows * cluster, 1], 512, descriptor) }
    }
}

/// Records a copy of `logits` with each row's mask and edits applied, which `edits` finds in
/// `words`.
pub fn process_logits<A: Activation>(
    rec: &mut Recording<A>,
    edits: &Matrix<LogitsEdits>,
    words: &Matrix<u32>,
    logits: &Matrix<f32>,
    processed: &mut Matrix<f32>,
) -> Result<()> {
    let (count, vocab) = (edits.rows(), logits.cols());
    let mut node = rec.node("process_logits");
    let edits = node.read("edits", edits, [count, 1])?;
    let words = node.read("words", words, [words.rows(), 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let processed = node.write("processed", processed, [count, vocab])?;
    node.finish(
        Launch::new([count, 1], 1024, ProcessLogits { vocab }),
        move |a| ProcessLogitsParams {
            edits: a.read(edits),
            words: a.read(words),
            logits: a.read(logits),
            processed: a.write(processed),
        },
        move |m| {
            let (edits, words) = (m.read(edits), m.read(words));
            reference::process_logits(edits, words, m.read(logits), m.write(processed))
        },
    )
}

/// Records one sample from each row of `logits` or, if it is given, of `processed`. The log
/// probabilities are always those of `logits`.
pub fn sample<A: Activation>(
    rec: &mut Recording<A>,
    requests: &Matrix<SampleRequest>,
    logits: &Matrix<f32>,
    processed: Option<&Matrix<f32>>,
    sampled: &mut Matrix<Sampled>,
) -> Result<()> {
    let (count, vocab) = (requests.rows(), logits.cols());
    let launch = Sample::launch(rec, [count, vocab], processed.is_some());
    let mut node = rec.node("sample");
    node.require(vocab <= MAX_VOCAB, || format!("{vocab} tokens are more than {MAX_VOCAB}"))?;
    let requests = node.read("requests", requests, [count, 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let processed = node.read_if("processed", processed, [count, vocab])?;
    let sampled = node.write("sampled", sampled, [count, 1])?;
    node.finish(
        launch,
        move |a| SampleParams {
            requests: a.read(requests),
            logits: a.read(logits),
            sampled: a.write(sampled),
            processed: optional(a, processed),
        },
        move |m| {
            let processed = processed.map(|processed| m.read(processed));
            reference::sample(m.read(requests), m.read(logits), processed, m.write(sampled))
        },
    )
}

/// Records one draft from each row of a drafter's `logits`, sampled as the model will sample `index`
/// positions after the request's. Padding gives -1.
pub fn sample_draft<A: Activation>(
    rec: &mut Recording<A>,
    requests: &Matrix<SampleRequest>,
    index: usize,
    logits: &Matrix<f32>,
    drafts: &mut Matrix<i32>,
) -> Result<()> {
    let (count, vocab, index) = (requests.rows(), logits.cols(), index as i32);
    let launch = Sample::launch(rec, [count, vocab], false);
    let mut node = rec.node("sample_draft");
    node.require(vocab <= MAX_VOCAB, || format!("{vocab} tokens are more than {MAX_VOCAB}"))?;
    let requests = node.read("requests", requests, [count, 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let drafts = node.write("drafts", drafts, [count, 1])?;
    node.finish(
        launch,
        move |a| SampleDraftParams {
            requests: a.read(requests),
            logits: a.read(logits),
            drafts: a.write(drafts),
            index,
        },
        move |m| reference::sample_draft(m.read(requests), index, m.read(logits), m.write(drafts)),
    )
}

/// Records copying each request's row of `x` to `out`.
pub fn gather_rows<A: Activation>(
    rec: &mut Recording<A>,
    requests: &Matrix<SampleRequest>,
    x: &Matrix<A>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, width) = (requests.rows(), x.cols());
    let mut node = rec.node("gather_rows");
    node.require_multiple("the width", width, 8)?;
    let requests = node.read("requests", requests, [count, 1])?;
    let x = node.read("x", x, x.shape())?;
    let out = node.write("out", out, [count, width])?;
    node.finish(
        Launch::over_rows(count, width),
        move |a| GatherRowsParams {
            requests: a.read(requests),
            x: a.read(x).cast(),
            out: a.write(out).cast(),
        },
        move |m| reference::gather_rows(m.read(requests), m.read(x), m.write(out), width),
    )
}
