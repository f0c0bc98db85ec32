//! Reading a buffer and nothing more, to measure how fast the card can.

use lockstream_graphs::Buffer;

use super::Recording;
use super::recording::Launch;
use crate::device::Matrix;
use crate::error::Result;
use crate::format::Activation;
use crate::format::params::ReadAllParams;
use crate::reference;

/// The bytes that each fold of [`read_all`] covers.
pub const FOLD_BYTES: usize = 64 << 10;

/// Records the XOR of the 32-bit words in each [`FOLD_BYTES`] of a buffer.
pub fn read_all<A: Activation>(
    rec: &mut Recording<A>,
    from: &Buffer,
    folds: &mut Matrix<u32>,
) -> Result<()> {
    let (bytes, count) = (from.bytes(), from.bytes().div_ceil(FOLD_BYTES));
    let mut node = rec.node("read_all");
    node.require_multiple("the buffer's size", bytes, 16)?;
    let from = node.read_bytes(from);
    let folds = node.write("folds", folds, [count, 1])?;
    node.finish(
        Launch::new([count, 1], FOLD_BYTES / 128),
        move |a| ReadAllParams {
            from: a.read(from).cast(),
            folds: a.write(folds),
            chunks: bytes as u64 / 16,
        },
        move |m| reference::read_all(m.read(from), FOLD_BYTES, m.write(folds)),
    )
}
