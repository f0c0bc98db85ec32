//! Drawing tokens from logits.

use super::random::random_bits;
use super::vector::best;
use crate::format::{Draw, Drawn, EDIT_WORDS, Shaping};

pub fn shape_logits(shapings: &[Shaping], words: &[u32], logits: &[f32], shaped: &mut [f32]) {
    shaped.copy_from_slice(logits);
    for (shaping, row) in
        shapings.iter().zip(shaped.chunks_exact_mut(logits.len() / shapings.len()))
    {
        if let Ok(mask) = usize::try_from(shaping.mask) {
            let masked = |id: usize| words[mask + id / 32] >> (id % 32) & 1 == 0;
            (0..row.len()).filter(|&id| masked(id)).for_each(|id| row[id] = f32::NEG_INFINITY);
        }
        let edits = words[shaping.edits as usize..].as_chunks::<EDIT_WORDS>().0;
        for &[token, penalty, bias] in &edits[..shaping.edit_count as usize] {
            let (logit, penalty) = (row[token as usize], f32::from_bits(penalty));
            let penalised = if logit > 0.0 { logit / penalty } else { logit * penalty };
            row[token as usize] = (penalised + f32::from_bits(bias)).min(f32::MAX);
        }
    }
}

/// Draws from `shaped` if it is given. The log probabilities are always those of `logits`.
pub fn sample(
    draws: &[Draw],
    (logits, shaped): (&[f32], Option<&[f32]>),
    drawn: &mut [Drawn],
    last_drawn: &mut [i32],
) {
    let vocab = logits.len() / draws.len();
    let rows = logits.chunks_exact(vocab).zip(shaped.unwrap_or(logits).chunks_exact(vocab));
    for ((draw, (logits, choices)), drawn) in draws.iter().zip(rows).zip(drawn) {
        let Ok(slot) = usize::try_from(draw.slot) else { continue };
        let likeliest = best(logits, draw.top_logprobs.max(1) as usize);
        let peak = logits[likeliest[0]];
        let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
        let logprob = |token: usize| logits[token] - peak - total.ln() as f32;

        let favourite = if shaped.is_some() { best(choices, 1)[0] } else { likeliest[0] };
        let finite = !total.is_nan() && choices[favourite] > f32::NEG_INFINITY;
        let random = finite && draw.temperature > 0.0;
        let token = if random { draw_token(choices, choices[favourite], draw) } else { favourite };
        drawn.token = if finite { token as i32 } else { -1 };
        drawn.logprob = logprob(token);
        // A step that is already queued needs an id that exists.
        last_drawn[slot] = token as i32;
        for (rank, &token) in likeliest.iter().enumerate().take(draw.top_logprobs as usize) {
            (drawn.top_tokens[rank], drawn.top_logprobs[rank]) = (token as i32, logprob(token));
        }
    }
}

/// The tokens that the filters leave, likeliest first.
fn candidates(logits: &[f32], tempered: impl Fn(usize) -> f32, draw: &Draw) -> Vec<usize> {
    let mut tokens = best(logits, if draw.top_k == 0 { logits.len() } else { draw.top_k as usize });
    if draw.top_p < 1.0 {
        let odds = |token: &usize| f64::from(tempered(*token).exp());
        let mut wanted = f64::from(draw.top_p) * tokens.iter().map(odds).sum::<f64>();
        tokens.retain(|token| {
            let needed = wanted > 0.0;
            wanted -= odds(token);
            needed
        });
    }
    tokens.retain(|&token| tempered(token) >= draw.min_p.ln());
    tokens
}

/// The candidate with the largest sum of logit and Gumbel noise.
fn draw_token(logits: &[f32], peak: f32, draw: &Draw) -> usize {
    let tempered = |token: usize| (logits[token] - peak) / draw.temperature;
    let key = random_bits(random_bits(draw.seed, draw.choice.into()), draw.position as u64);
    let noisy = |&token: &usize| {
        let bits = (random_bits(key, token as u64) >> 32) as f32;
        let uniform = ((bits + 0.5) / 2f32.powi(32)).min(1f32.next_down());
        tempered(token) - (-(-uniform).ln_1p()).ln()
    };
    let tokens = candidates(logits, tempered, draw);
    tokens[best(&tokens.iter().map(noisy).collect::<Vec<_>>(), 1)[0]]
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    const SHARES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn plain() -> Draw {
        Draw { temperature: 1.0, top_p: 1.0, seed: 7, ..Draw::zeroed() }
    }

    fn one(logits: &[f32], draw: Draw) -> Drawn {
        let mut drawn = [Drawn::zeroed()];
        sample(&[draw], (logits, None), &mut drawn, &mut [0]);
        drawn[0]
    }

    /// Checks how often each token comes up over many positions, against unnormalised `odds`.
    fn assert_draws(draw: Draw, odds: [f32; 5]) {
        const DRAWS: i32 = 20_000;
        let mut counts = [0.0; 5];
        for position in 0..DRAWS {
            counts[one(&SHARES.map(f32::ln), Draw { position, ..draw }).token as usize] += 1.0;
        }
        for (count, share) in counts.iter().zip(odds.map(|own| own / odds.iter().sum::<f32>())) {
            // Four standard deviations of a binomial; none at all for a token that is ruled out.
            let allowed = 4.0 * (DRAWS as f32 * share * (1.0 - share)).sqrt();
            assert!((count - DRAWS as f32 * share).abs() <= allowed, "{counts:?} for {odds:?}");
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution() {
        assert_draws(plain(), SHARES);
        assert_draws(Draw { temperature: 0.5, ..plain() }, SHARES.map(|share| share * share));
    }

    #[test]
    fn each_filter_cuts_what_the_last_one_left() {
        assert_draws(Draw { top_k: 2, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Draw { top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_draws(Draw { top_k: 3, top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Draw { min_p: 0.2, ..plain() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
    }

    #[test]
    fn greedy_takes_the_lower_of_two_equal_ids_and_reports_both() {
        let greedy = Draw { temperature: 0.0, top_logprobs: 2, ..plain() };
        let drawn = one(&[f32::NEG_INFINITY, 3.0, 3.0], greedy);
        assert_eq!((drawn.token, &drawn.top_tokens[..2]), (1, &[1, 2][..]));
        assert_eq!([drawn.logprob, drawn.top_logprobs[1]], [0.5f32.ln(); 2]);
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        for bad in [[1.0, f32::NAN], [f32::INFINITY, 1.0], [f32::NEG_INFINITY; 2]] {
            assert_eq!(one(&bad, plain()).token, -1);
        }
    }
}
