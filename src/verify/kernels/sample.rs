//! The shaping of logits, and draws.

use super::*;

const ROWS: usize = 48;

/// Logits on a coarse grid, so that many are equal. The first rows are not finite.
fn logits(on: &Operands, vocab: usize) -> Vec<f32> {
    let logit =
        |_| if on.below(50) == 0 { f32::NEG_INFINITY } else { (on.normal() * 24.0).round() / 8.0 };
    let mut logits: Vec<f32> = (0..ROWS * vocab).map(logit).collect();
    logits[on.below(vocab)] = f32::NAN;
    logits[vocab + on.below(vocab)] = f32::INFINITY;
    logits[2 * vocab..3 * vocab].fill(f32::NEG_INFINITY);
    logits
}

/// Shapes each row by nothing, a mask, edits or both. One mask allows no token at all.
fn shape(on: &Operands, logits: &Matrix<f32>) -> Matrix<f32> {
    let (vocab, mut words) = (logits.cols(), vec![0u32]);
    let shaping = |row: usize| {
        let mask = if row % 2 == 1 { words.len() as i32 } else { -1 };
        let word = |_| if row == 5 { 0 } else { (on.bits() & on.bits()) as u32 };
        words.extend((0..row % 2 * vocab.div_ceil(32)).map(word));
        let (edits, count) = (words.len(), [0, 0, on.below(vocab), vocab][row % 4]);
        for token in on.distinct(count, vocab) {
            let penalty = [1.0, 0.5, 1.3, 1e-38f32][on.below(4)];
            words.extend([token as u32, penalty.to_bits(), on.uniform(-9.0, 9.0).to_bits()]);
        }
        Shaping { mask, edits: edits as i32, edit_count: count as i32 }
    };
    let shapings: Vec<_> = (0..ROWS).map(shaping).collect();
    let (shapings, words) = (on.upload(1, &shapings), on.upload(1, &words));
    let mut shaped = on.poisoned(ROWS, vocab);
    on.run(Family::Decode, |rec| shape_logits(rec, &shapings, &words, logits, &mut shaped));
    shaped
}

pub fn shaping(on: &Operands, vocab: usize) -> Vec<Output> {
    let shaped = shape(on, &on.upload(vocab, &logits(on, vocab))).download(&on.device).unwrap();
    let bits = |logit: &f32| if logit.is_nan() { 1 } else { logit.to_bits().into() };
    vec![Output::bits("shaped", shaped.iter().map(bits))]
}

pub fn draws(on: &Operands, vocab: usize, is_shaped: bool) -> Vec<Output> {
    let either = |values: &[f32]| values[on.below(values.len())];
    let draw = |row| Draw {
        seed: on.bits(),
        slot: if row == ROWS - 1 { -1 } else { (ROWS - 1 - row) as i32 },
        position: on.below(1 << 20) as i32,
        choice: on.below(3) as u32,
        temperature: either(&[0.0, 1e-30, 0.6, 1.0, 1.0, 3.0]),
        top_k: either(&[0.0, 0.0, 1.0, 7.0, 900.0, 1e9]) as u32,
        top_p: either(&[1.0, 1.0, 1e-9, 0.43, 0.93]),
        min_p: either(&[0.0, 0.0, 0.03, 1.0]),
        top_logprobs: on.below(MAX_TOP_LOGPROBS.min(vocab) + 1) as u32,
        ..Draw::zeroed()
    };
    let draws: Vec<Draw> = (0..ROWS).map(draw).collect();
    let (on_device, logits) = (on.upload(1, &draws), on.upload(vocab, &logits(on, vocab)));
    let (mut drawn, mut last_drawn) = (on.zeros(ROWS, 1), on.poisoned(ROWS, 1));
    let shaped = is_shaped.then(|| shape(on, &logits));
    on.run(Family::Decode, |rec| {
        sample(rec, &on_device, (&logits, shaped.as_ref()), &mut drawn, &mut last_drawn)
    });

    let (mut tokens, mut logprobs) = (Vec::new(), Vec::new());
    for (draw, drawn) in draws.iter().zip(drawn.download(&on.device).unwrap()) {
        tokens.push(drawn.token as f32);
        if drawn.token >= 0 {
            let asked = ..draw.top_logprobs as usize;
            tokens.extend(drawn.top_tokens[asked].iter().map(|&token| token as f32));
            // Less one, so that the tolerance is absolute where a token is all but certain.
            let all = drawn.top_logprobs[asked].iter().chain([&drawn.logprob]);
            logprobs.extend(all.map(|logprob| logprob.max(-1e30) - 1.0));
        }
    }
    vec![
        Output { name: "tokens", values: tokens, width: 1, tolerance: 0.0 },
        Output { name: "logprobs", values: logprobs, width: 1, tolerance: FLOAT32 },
        Output::exact("last_drawn", on, &last_drawn),
    ]
}
