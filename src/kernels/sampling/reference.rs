//! Sampling, in plain loops.

use crate::format::{Activation, EDIT_WORDS, LogitsEdits, SampleRequest, Sampled};
use crate::kernels::memory::random_bits;
use crate::kernels::vector::best;

pub fn process_logits(edits: &[LogitsEdits], words: &[u32], logits: &[f32], processed: &mut [f32]) {
    processed.copy_from_slice(logits);
    for (of_row, row) in edits.iter().zip(processed.chunks_exact_mut(logits.len() / edits.len())) {
        if let Ok(mask) = usize::try_from(of_row.mask) {
            let masked = |id: usize| words[mask + id / 32] >> (id % 32) & 1 == 0;
            (0..row.len()).filter(|&id| masked(id)).for_each(|id| row[id] = f32::NEG_INFINITY);
        }
        let edits = words[of_row.first_edit as usize..].as_chunks::<EDIT_WORDS>().0;
        for &[token, penalty, bias] in &edits[..of_row.edit_count as usize] {
            let (logit, penalty) = (row[token as usize], f32::from_bits(penalty));
            let penalised = if logit > 0.0 { logit / penalty } else { logit * penalty };
            row[token as usize] = (penalised + f32::from_bits(bias)).min(f32::MAX);
        }
    }
}

/// Samples from `processed` if it is given. The log probabilities are always those of `logits`.
pub fn sample(
    requests: &[SampleRequest],
    logits: &[f32],
    processed: Option<&[f32]>,
    sampled: &mut [Sampled],
) {
    let vocab = logits.len() / requests.len();
    let rows = logits.chunks_exact(vocab).zip(processed.unwrap_or(logits).chunks_exact(vocab));
    for ((request, (logits, choices)), sampled) in requests.iter().zip(rows).zip(sampled) {
        if request.slot < 0 {
            continue;
        }
        let likeliest = best(logits, request.top_logprobs.max(1) as usize);
        let max_logit = logits[likeliest[0]];
        let total: f64 = logits.iter().map(|logit| f64::from((logit - max_logit).exp())).sum();
        let logprob = |token: usize| logits[token] - max_logit - total.ln() as f32;

        let favourite = if processed.is_some() { best(choices, 1)[0] } else { likeliest[0] };
        let finite = !total.is_nan() && choices[favourite] > f32::NEG_INFINITY;
        let random = finite && request.temperature > 0.0;
        let token =
            if random { sample_token(choices, choices[favourite], request) } else { favourite };
        sampled.token = if finite { token as i32 } else { -1 };
        sampled.logprob = logprob(token);
        for (rank, &token) in likeliest.iter().enumerate().take(request.top_logprobs as usize) {
            (sampled.top_tokens[rank], sampled.top_logprobs[rank]) = (token as i32, logprob(token));
        }
    }
}

pub fn sample_draft(requests: &[SampleRequest], index: i32, logits: &[f32], drafts: &mut [i32]) {
    let rows = logits.chunks_exact(logits.len() / requests.len());
    for ((request, logits), draft) in requests.iter().zip(rows).zip(drafts) {
        if request.slot < 0 {
            *draft = -1;
            continue;
        }
        let request = SampleRequest { position: request.position + index, ..*request };
        let favourite = best(logits, 1)[0];
        let random = logits[favourite].is_finite() && request.temperature > 0.0;
        let token =
            if random { sample_token(logits, logits[favourite], &request) } else { favourite };
        *draft = token as i32;
    }
}

/// The tokens that the filters leave, likeliest first.
fn candidates(
    logits: &[f32],
    tempered: impl Fn(usize) -> f32,
    request: &SampleRequest,
) -> Vec<usize> {
    let mut tokens =
        best(logits, if request.top_k == 0 { logits.len() } else { request.top_k as usize });
    tokens.retain(|&token| !logits[token].is_nan());
    if request.top_p < 1.0 {
        let probs = |token: &usize| f64::from(tempered(*token).exp());
        let mut wanted = f64::from(request.top_p) * tokens.iter().map(probs).sum::<f64>();
        tokens.retain(|token| {
            let needed = wanted > 0.0;
            wanted -= probs(token);
            needed
        });
    }
    tokens.retain(|&token| tempered(token) >= request.min_p.ln());
    tokens
}

/// The candidate with the largest sum of logit and Gumbel noise.
fn sample_token(logits: &[f32], max_logit: f32, request: &SampleRequest) -> usize {
    let tempered = |token: usize| (logits[token] - max_logit) / request.temperature;
    let key =
        random_bits(random_bits(request.seed, request.choice.into()), request.position as u64);
    let noisy = |&token: &usize| {
        let bits = (random_bits(key, token as u64) >> 32) as f32;
        let uniform = ((bits + 0.5) / 2f32.powi(32)).min(1f32.next_down());
        tempered(token) - (-(-uniform).ln_1p()).ln()
    };
    let tokens = candidates(logits, tempered, request);
    tokens[best(&tokens.iter().map(noisy).collect::<Vec<_>>(), 1)[0]]
}

pub fn gather_rows<A: Activation>(
    requests: &[SampleRequest],
    x: &[A],
    out: &mut [A],
    width: usize,
) {
    for (request, out) in requests.iter().zip(out.chunks_exact_mut(width)) {
        out.copy_from_slice(&x[request.row as usize * width..][..width]);
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    const PROBS: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn plain() -> SampleRequest {
        SampleRequest { temperature: 1.0, top_p: 1.0, seed: 7, ..SampleRequest::zeroed() }
    }

    fn one(logits: &[f32], request: SampleRequest) -> Sampled {
        let mut sampled = [Sampled::zeroed()];
        sample(&[request], logits, None, &mut sampled);
        sampled[0]
    }

    /// Checks how often each token comes up over many positions, against unnormalised `probs`.
    fn assert_samples(request: SampleRequest, probs: [f32; 5]) {
        const SAMPLES: i32 = 20_000;
        let mut counts = [0.0; 5];
        for position in 0..SAMPLES {
            counts
                [one(&PROBS.map(f32::ln), SampleRequest { position, ..request }).token as usize] +=
                1.0;
        }
        for (count, prob) in counts.iter().zip(probs.map(|prob| prob / probs.iter().sum::<f32>())) {
            // Four standard deviations of a binomial; none at all for a token that is ruled out.
            let allowed = 4.0 * (SAMPLES as f32 * prob * (1.0 - prob)).sqrt();
            approx::assert_abs_diff_eq!(*count, SAMPLES as f32 * prob, epsilon = allowed);
        }
    }

    #[test]
    fn samples_follow_the_tempered_distribution() {
        assert_samples(plain(), PROBS);
        assert_samples(
            SampleRequest { temperature: 0.5, ..plain() },
            PROBS.map(|prob| prob * prob),
        );
    }

    #[test]
    fn each_filter_cuts_what_the_last_one_left() {
        assert_samples(SampleRequest { top_k: 2, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_samples(SampleRequest { top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_samples(
            SampleRequest { top_k: 3, top_p: 0.8, ..plain() },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
        assert_samples(SampleRequest { min_p: 0.2, ..plain() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
    }

    #[test]
    fn greedy_takes_the_lower_of_two_equal_ids_and_reports_both() {
        let greedy = SampleRequest { temperature: 0.0, top_logprobs: 2, ..plain() };
        let sampled = one(&[f32::NEG_INFINITY, 3.0, 3.0], greedy);
        assert_eq!((sampled.token, &sampled.top_tokens[..2]), (1, &[1, 2][..]));
        assert_eq!([sampled.logprob, sampled.top_logprobs[1]], [0.5f32.ln(); 2]);
    }

    #[test]
    fn a_draft_from_the_models_logits_is_the_models_sample() {
        let (logits, request) = (PROBS.map(f32::ln), SampleRequest { top_p: 0.8, ..plain() });
        for index in 0..100 {
            let mut draft = [0];
            sample_draft(&[request], index, &logits, &mut draft);
            assert_eq!(draft[0], one(&logits, SampleRequest { position: index, ..request }).token);
        }
    }

    #[test]
    fn a_draft_passes_over_a_nan() {
        for position in 0..100 {
            let (request, mut draft) = (SampleRequest { top_p: 0.9, position, ..plain() }, [0]);
            sample_draft(&[request], 0, &[f32::NAN, 1.0, 0.5], &mut draft);
            assert_eq!(draft[0], one(&[f32::NEG_INFINITY, 1.0, 0.5], request).token);
        }
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        for bad in [[1.0, f32::NAN], [f32::INFINITY, 1.0], [f32::NEG_INFINITY; 2]] {
            assert_eq!(one(&bad, plain()).token, -1);
        }
    }
}
