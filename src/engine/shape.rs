//! Changes to the logits that a token is drawn from: masks, biases and penalties.

use crate::error::Result;

/// What to do to one row of logits before the draw. Log probabilities ignore it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    /// Bit `id % 32` of word `id / 32` is set where `id` may be drawn. Ids past the last word may
    /// not. `None` allows all.
    pub allowed: Option<Vec<u32>>,
    /// In ascending order of token, with at most one for each.
    pub edits: Vec<Edit>,
}

/// A change to one token's logit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Edit {
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one. Finite and above zero.
    pub penalty: f32,
    /// Added afterwards. Finite.
    pub bias: f32,
}

/// Gives the shape of each of a reply's draws, as a function of the tokens before it.
///
/// The engine calls [`shape`](Self::shape) once when the request is submitted, and after that
/// [`accept`](Self::accept) and `shape` in turn, on threads of their own while the next forward pass
/// runs. A slow call delays its own request alone, and an error or a panic fails it alone.
pub trait Shaper: Send {
    /// Takes the token that was drawn. It is not called for the reply's last one.
    fn accept(&mut self, token: u32) -> Result<()>;

    /// The shape of the next draw, which must allow at least one token.
    fn shape(&mut self) -> Result<Shape>;
}
