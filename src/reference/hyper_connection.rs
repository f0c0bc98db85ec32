//! Hyper-connections: how a sublayer reads the four residual streams, and writes them back.

use half::bf16;
use rayon::prelude::*;

use super::vector::{
    dots, inverse_rms, normalise, sigmoid, softmax, store, sum_of_rows, sum_of_squares,
    weighted_sum, widened,
};
use crate::format::{Activation, HC_GATES, HC_PARTS, HC_SLICE, STREAMS};

/// What turns a hyper-connection's projection into weights for the streams.
pub struct Mixing<'a> {
    pub scale: &'a [f32],
    pub base: &'a [f32],
    /// Channels in a stream.
    pub width: usize,
    pub eps: f32,
    pub hc_eps: f32,
}

impl Mixing<'_> {
    fn parts_of_token(&self) -> usize {
        self.width / HC_SLICE * HC_PARTS
    }

    /// One token's scaled and shifted projection: input gates, output gates, mixing matrix.
    fn logits(&self, parts: &[f32]) -> Vec<f32> {
        let total =
            |part: usize| parts.chunks_exact(HC_PARTS).map(|slice| slice[part]).sum::<f32>();
        let norm = inverse_rms(total(HC_PARTS - 1), STREAMS * self.width, self.eps);
        let logit = |(i, base)| self.scale[usize::min(i / STREAMS, 2)] * (total(i) * norm) + base;
        self.base.iter().enumerate().map(logit).collect()
    }
}

/// A sublayer's result and its gates.
pub struct Update<'a, A> {
    /// The same number of rows for each token; the result is their sum and that of `extra`.
    pub terms: &'a [A],
    pub extra: Option<&'a [A]>,
    pub gates: &'a [f32],
}

/// `update` is written back first.
pub fn hc_project<A: Activation>(
    weights: &[f32],
    update: Option<Update<'_, A>>,
    streams: &mut [A],
    parts: &mut [f32],
    width: usize,
) {
    let parts = parts.par_chunks_mut(width / HC_SLICE * HC_PARTS);
    let tokens = streams.par_chunks_mut(STREAMS * width).zip(parts).enumerate();
    tokens.for_each(|(token, (streams, parts))| {
        if let Some(Update { terms, extra, gates }) = update {
            let own = terms.len() / (gates.len() / HC_GATES);
            let rows = terms[token * own..][..own].chunks(width);
            let result = sum_of_rows(rows.chain(extra.map(|all| &all[token * width..])), width);
            write_back(&result, &gates[token * HC_GATES..], streams);
        }
        parts.fill(0.0);
        for (index, x) in widened(streams).chunks_exact(HC_SLICE).enumerate() {
            let parts = &mut parts[index % (width / HC_SLICE) * HC_PARTS..][..HC_PARTS];
            parts[HC_PARTS - 1] += sum_of_squares(x);
            for (row, part) in weights.chunks_exact(STREAMS * width).zip(parts) {
                let mut product = [0.0];
                dots(x, &row[index * HC_SLICE..][..HC_SLICE], &mut product);
                *part += product[0];
            }
        }
    });
}

fn write_back<A: Activation>(result: &[f32], gates: &[f32], streams: &mut [A]) {
    let sources = [result, &widened(streams)].concat();
    let mut mixed = vec![0.0; result.len()];
    for (to, stream) in streams.chunks_exact_mut(result.len()).enumerate() {
        let weights: [f32; 1 + STREAMS] = std::array::from_fn(|from| gates[from * STREAMS + to]);
        weighted_sum(&weights, &sources, &mut mixed);
        store(&mixed, stream);
    }
}

pub fn hc_collapse<A: Activation>(
    streams: &[A],
    parts: &[f32],
    mixing: &Mixing<'_>,
    norm: &[bf16],
    out: &mut [A],
) {
    let tokens = streams.chunks(STREAMS * mixing.width).zip(parts.chunks(mixing.parts_of_token()));
    for ((streams, parts), out) in tokens.zip(out.chunks_mut(mixing.width)) {
        let logits = mixing.logits(parts);
        let shares: [f32; STREAMS] = std::array::from_fn(|s| sigmoid(logits[s]) + mixing.hc_eps);
        let mut sum = vec![0.0; mixing.width];
        weighted_sum(&shares, &widened(streams), &mut sum);
        normalise(&mut sum, norm, mixing.eps);
        store(&sum, out);
    }
}

pub fn hc_gates(parts: &[f32], mixing: &Mixing<'_>, rounds: usize, gates: &mut [f32]) {
    for (parts, gates) in parts.chunks(mixing.parts_of_token()).zip(gates.chunks_mut(HC_GATES)) {
        gates.copy_from_slice(&mixing.logits(parts)[STREAMS..]);
        let (outputs, matrix) = gates.split_at_mut(STREAMS);
        outputs.iter_mut().for_each(|gate| *gate = 2.0 * sigmoid(*gate));
        matrix.chunks_mut(STREAMS).for_each(|row| softmax(row, f32::NEG_INFINITY));
        matrix.iter_mut().for_each(|cell| *cell += mixing.hc_eps);

        // Lines start `apart` from one another, and their cells lie `step` apart.
        let mut balance = |apart: usize, step: usize| {
            for line in 0..STREAMS {
                let cells: [usize; STREAMS] = std::array::from_fn(|i| line * apart + i * step);
                let total = cells.iter().map(|&cell| matrix[cell]).sum::<f32>() + mixing.hc_eps;
                cells.iter().for_each(|&cell| matrix[cell] /= total);
            }
        };
        balance(1, STREAMS);
        for _ in 1..rounds {
            balance(STREAMS, 1);
            balance(1, STREAMS);
        }
    }
}
