//! Drawing tokens from logits.

use super::Recording;
use super::recording::{Launch, optional};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{SampleParams, ShapeLogitsParams};
use crate::format::{Activation, Draw, Drawn, Shaping};
use crate::reference;

/// Selection packs a token id into 23 bits.
const MAX_VOCAB: usize = 1 << 23;

/// Records a copy of `logits` with each row's mask and edits applied, which `shapings` finds in
/// `words`.
pub fn shape_logits<A: Activation>(
    rec: &mut Recording<A>,
    shapings: &Matrix<Shaping>,
    words: &Matrix<u32>,
    logits: &Matrix<f32>,
    shaped: &mut Matrix<f32>,
) -> Result<()> {
    let (count, vocab) = (shapings.rows(), logits.cols());
    let mut node = rec.node("shape_logits");
    let shapings = node.read("shapings", shapings, [count, 1])?;
    let words = node.read("words", words, [words.rows(), 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let shaped = node.write("shaped", shaped, [count, vocab])?;
    node.finish(
        Launch::new([count, 1], 1024).define("VOCAB", vocab),
        move |a| ShapeLogitsParams {
            shapings: a.read(shapings),
            words: a.read(words),
            logits: a.read(logits),
            shaped: a.write(shaped),
        },
        move |m| {
            reference::shape_logits(
                m.read(shapings),
                m.read(words),
                m.read(logits),
                m.write(shaped),
            )
        },
    )
}

/// Records one draw from each row of `logits` or, if it is given, of `shaped`. The token also becomes
/// its slot's `last_drawn`. The log probabilities are always those of `logits`.
pub fn sample<A: Activation>(
    rec: &mut Recording<A>,
    draws: &Matrix<Draw>,
    (logits, shaped): (&Matrix<f32>, Option<&Matrix<f32>>),
    drawn: &mut Matrix<Drawn>,
    last_drawn: &mut Matrix<i32>,
) -> Result<()> {
    let (count, vocab, slots) = (draws.rows(), logits.cols(), last_drawn.rows());
    let mut node = rec.node("sample");
    node.require(vocab <= MAX_VOCAB, || format!("{vocab} tokens are more than {MAX_VOCAB}"))?;
    let draws = node.read("draws", draws, [count, 1])?;
    let logits = node.read("logits", logits, [count, vocab])?;
    let shaped = shaped.map(|shaped| node.read("shaped", shaped, [count, vocab])).transpose()?;
    let drawn = node.write("drawn", drawn, [count, 1])?;
    let last_drawn = node.write("last_drawn", last_drawn, [slots, 1])?;
    node.finish(
        Launch::new([count, 1], 1024)
            .define("VOCAB", vocab)
            .define("SHAPED", u8::from(shaped.is_some())),
        move |a| SampleParams {
            draws: a.read(draws),
            logits: a.read(logits),
            drawn: a.write(drawn),
            last_drawn: a.write(last_drawn),
            shaped: optional(a, shaped),
        },
        move |m| {
            let logits = (m.read(logits), shaped.map(|shaped| m.read(shaped)));
            reference::sample(m.read(draws), logits, m.write(drawn), m.write(last_drawn))
        },
    )
}
