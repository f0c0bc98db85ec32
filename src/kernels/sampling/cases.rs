//! Inputs for the logits processor and for sampling.

use bytemuck::Zeroable;
use half::bf16;

use crate::device::Matrix;
use crate::format::{Family, LogitsEdits, MAX_TOP_LOGPROBS, SampleRequest};
use crate::kernels::cases::{FLOAT32, Operands, Output};
use crate::kernels::sampling::{gather_rows, process_logits, sample, sample_draft};

pub const ROWS: usize = 48;

/// Logits on a coarse grid, so that many are equal. Some of the first rows are not finite.
fn logits(on: &Operands, vocab: usize) -> Vec<f32> {
    let logit =
        |_| if on.below(50) == 0 { f32::NEG_INFINITY } else { (on.normal() * 24.0).round() / 8.0 };
    let mut logits: Vec<f32> = (0..ROWS * vocab).map(logit).collect();
    logits[on.below(vocab)] = f32::NAN;
    logits[vocab + on.below(vocab)] = f32::INFINITY;
    // A draft passes over a NaN, with whatever filters its row has.
    (6..14).for_each(|row| logits[row * vocab + on.below(vocab)] = f32::NAN);
    logits[2 * vocab..3 * vocab].fill(f32::NEG_INFINITY);
    logits
}

/// Processes each row by nothing, a mask, edits or both. One mask allows no token at all.
fn process(on: &Operands, logits: &Matrix<f32>) -> Matrix<f32> {
    let (vocab, mut words) = (logits.cols(), vec![0u32]);
    let processing = |row: usize| {
        let mask = if row % 2 == 1 { words.len() as i32 } else { -1 };
        let word = |_| if row == 5 { 0 } else { (on.bits() & on.bits()) as u32 };
        words.extend((0..row % 2 * vocab.div_ceil(32)).map(word));
        let (edits, count) = (words.len(), [0, 0, on.below(vocab), vocab][row % 4]);
        for token in on.distinct(count, vocab) {
            let penalty = [1.0, 0.5, 1.3, 1e-38f32][on.below(4)];
            words.extend([token as u32, penalty.to_bits(), on.uniform(-9.0, 9.0).to_bits()]);
        }
        LogitsEdits { mask, first_edit: edits as i32, edit_count: count as i32 }
    };
    let edits: Vec<_> = (0..ROWS).map(processing).collect();
    let (edits, words) = (on.upload(1, &edits), on.upload(1, &words));
    let mut processed = on.poisoned(ROWS, vocab);
    on.run(Family::Decode, |rec| process_logits(rec, &edits, &words, logits, &mut processed));
    processed
}

pub fn processing(on: &Operands, vocab: usize) -> Vec<Output> {
    let processed =
        process(on, &on.upload(vocab, &logits(on, vocab))).download(&on.device).unwrap();
    let bits = |logit: &f32| if logit.is_nan() { 1 } else { logit.to_bits().into() };
    vec![Output::bits("processed", processed.iter().map(bits))]
}

/// A launch takes `at_once` of the rows.
pub fn samples(on: &Operands, vocab: usize, is_processed: bool, at_once: usize) -> Vec<Output> {
    let either = |values: &[f32]| values[on.below(values.len())];
    let request = |row| SampleRequest {
        seed: on.bits(),
        slot: if row == ROWS - 1 { -1 } else { (ROWS - 1 - row) as i32 },
        position: on.below(1 << 20) as i32,
        choice: on.below(3) as u32,
        temperature: either(&[0.0, 1e-30, 0.6, 1.0, 1.0, 3.0]),
        top_k: either(&[0.0, 0.0, 1.0, 7.0, 900.0, 1e9]) as u32,
        top_p: either(&[1.0, 1.0, 1e-9, 0.43, 0.93]),
        min_p: either(&[0.0, 0.0, 0.03, 1.0]),
        top_logprobs: on.below(MAX_TOP_LOGPROBS.min(vocab) + 1) as u32,
        ..SampleRequest::zeroed()
    };
    let requests: Vec<SampleRequest> = (0..ROWS).map(request).collect();
    let (on_device, logits) = (on.upload(1, &requests), on.upload(vocab, &logits(on, vocab)));
    let (sampled, drafts) = (on.zeros(ROWS, 1), on.poisoned(ROWS, 1));
    let processed = is_processed.then(|| process(on, &logits));
    on.run(Family::Decode, |rec| {
        (0..ROWS).step_by(at_once).try_for_each(|first| {
            let rows = || first..ROWS.min(first + at_once);
            let (requests, logits) = (on_device.view(rows()), logits.view(rows()));
            let processed = processed.as_ref().map(|all| all.view(rows()));
            sample(rec, &requests, &logits, processed.as_ref(), &mut sampled.view(rows()))?;
            sample_draft(rec, &requests, 3, &logits, &mut drafts.view(rows()))
        })
    });

    let (mut tokens, mut logprobs) = (Vec::new(), Vec::new());
    for (request, sampled) in requests.iter().zip(sampled.download(&on.device).unwrap()) {
        tokens.push(sampled.token as f32);
        if sampled.token >= 0 {
            let asked = ..request.top_logprobs as usize;
            tokens.extend(sampled.top_tokens[asked].iter().map(|&token| token as f32));
            // Less one, so that the tolerance is absolute where a token is all but certain.
            let all = sampled.top_logprobs[asked].iter().chain([&sampled.logprob]);
            logprobs.extend(all.map(|logprob| logprob.max(-1e30) - 1.0));
        }
    }
    vec![
        Output { name: "tokens", values: tokens, width: 1, tolerance: 0.0 },
        Output { name: "logprobs", values: logprobs, width: 1, tolerance: FLOAT32 },
        Output::exact("drafts", on, &drafts),
    ]
}

pub fn gathered_rows(on: &Operands, (rows, count, width): (usize, usize, usize)) -> Vec<Output> {
    let requests: Vec<_> = (0..count)
        .map(|_| SampleRequest { row: on.below(rows) as i32, ..SampleRequest::zeroed() })
        .collect();
    let (requests, x, mut out) =
        (on.upload(1, &requests), on.values(rows, width), on.poisoned::<bf16>(count, width));
    on.run(Family::Prefill, |rec| gather_rows(rec, &requests, &x, &mut out));
    vec![Output::of("out", on, &out, 0.0)]
}
