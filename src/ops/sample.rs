//! Drawing tokens from logits.

use super::Recording;
use super::recording::Launch;
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::SampleParams;
use crate::format::{Activation, Draw, Drawn};
use crate::reference;

/// Selection packs a token id into 23 bits.
const MAX_VOCAB: usize = 1 << 23;

/// Records one draw from each row of `logits`. The token also becomes its slot's `last_drawn`.
pub fn sample<A: Activation>(
    rec: &mut Recording<A>,
    draws: &Matrix<Draw>,
    logits: &Matrix<f32>,
    drawn: &mut Matrix<Drawn>,
    last_drawn: &mut Matrix<i32>,
) -> Result<()> {
    let (count, vocab, slots) = (draws.rows(), logits.cols(), last_drawn.rows());
    let mut node = rec.node("sample");
    node.require(vocab <= MAX_VOCAB, || format!("{vocab} tokens are more than {MAX_VOCAB}"))?;
    let draws = node.read("draws", draws, [count, 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let drawn = node.write("drawn", drawn, [count, 1])?;
    let last_drawn = node.write("last_drawn", last_drawn, [slots, 1])?;
    node.finish(
        Launch::new([count, 1], 1024).define("VOCAB", vocab),
        move |a| SampleParams {
            draws: a.read(draws),
            logits: a.read(logits),
            drawn: a.write(drawn),
            last_drawn: a.write(last_drawn),
        },
        move |m| {
            reference::sample(m.read(draws), m.read(logits), m.write(drawn), m.write(last_drawn))
        },
    )
}
