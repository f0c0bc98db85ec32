//! Each kernel against its reference, on drawn shapes. Outputs start as NaN, and so does every
//! cache slot that a kernel has no business reading.

mod attention;
mod cache_rows;
mod checksum;
mod experts;
mod hyper_connection;
mod indexer;
mod linear;
mod sample;
mod tokens;

use std::fmt::Debug;

use lockstream::internals::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, TestRunner};

use crate::common::operands::{Operands, Pool, Span};
use crate::common::session::distance;

/// Float32 sums in another order, of which the tensor cores truncate each.
const FLOAT32: f64 = 2e-5;
/// bf16 keeps 8 significant bits, and a sum in another order can round a value the other way.
const BF16: f64 = 1.0 / 256.0;
/// An E4M3 step is an eighth of a value; a last bit that differs tips a few values of a row over.
const E4M3: f64 = 1.0 / 32.0;

/// An op's result, and how far each of its rows may be from the reference's.
struct Output {
    name: &'static str,
    values: Vec<f32>,
    width: usize,
    tolerance: f64,
}

impl Output {
    fn of<T: Activation>(
        name: &'static str,
        on: &Operands,
        matrix: &Matrix<T>,
        tolerance: f64,
    ) -> Self {
        let values =
            matrix.download(&on.device).unwrap().iter().map(|value| value.widen()).collect();
        Self { name, values, width: matrix.cols(), tolerance }
    }

    fn exact(name: &'static str, on: &Operands, matrix: &Matrix<i32>) -> Self {
        let values =
            matrix.download(&on.device).unwrap().iter().map(|&value| value as f32).collect();
        Self { name, values, width: matrix.cols(), tolerance: 0.0 }
    }

    /// Integers that must be equal, in pieces that a float holds exactly.
    fn bits(name: &'static str, values: impl Iterator<Item = u64>) -> Self {
        let pieces = |value: u64| [0, 16, 32, 48].map(|shift| f32::from((value >> shift) as u16));
        Self { name, values: values.flat_map(pieces).collect(), width: 1024, tolerance: 0.0 }
    }

    /// NaN must stand in the same places, which are those that neither side wrote.
    fn compare(&self, reference: &Self) -> Result<(), TestCaseError> {
        let rows = self.values.chunks(self.width).zip(reference.values.chunks(self.width));
        for (row, (got, want)) in rows.enumerate() {
            let written =
                got.iter().zip(want).filter(|(got, want)| !(got.is_nan() && want.is_nan()));
            let (got, want): (Vec<f32>, Vec<f32>) = written.unzip();
            let (error, shown) = (distance(&got, &want), got.len().min(6));
            prop_assert!(
                error <= self.tolerance,
                "row {row} of `{}` is off by {error:.2e}: {:?}.. for {:?}..",
                self.name,
                &got[..shown],
                &want[..shown]
            );
        }
        Ok(())
    }
}

/// Runs `op` on the card and on the CPU, with the same operands, for each of `cases` drawn shapes.
fn assert_matches_reference<S: Debug>(
    cases: u32,
    shapes: impl Strategy<Value = S>,
    op: impl Fn(&Operands, &S) -> Vec<Output>,
) {
    let devices = [crate::gpu(), Device::cpu()];
    // Each new shape is compiled, so a long search for a smaller failure is not worth it.
    let config =
        Cases { cases, max_shrink_iters: 4, failure_persistence: None, ..Cases::default() };
    let outcome =
        TestRunner::new(config).run(&(shapes, any::<u64>().no_shrink()), |(shape, seed)| {
            let [got, want] =
                devices.each_ref().map(|device| op(&Operands::new(device, seed), &shape));
            got.iter().zip(&want).try_for_each(|(got, want)| got.compare(want))
        });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

fn one_of<T: Clone + Debug + 'static>(values: &[T]) -> impl Strategy<Value = T> + use<T> {
    prop::sample::select(values.to_vec())
}

fn families() -> impl Strategy<Value = Family> {
    one_of(&[Family::Prefill, Family::Decode])
}

/// Multiples of 128 up to `most`.
fn widths(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..=4usize, 1..=most / 128].prop_map(|blocks| 128 * blocks)
}

/// Up to five requests that start below `start` with up to `length` rows, and some padding rows.
fn batches(start: usize, length: usize) -> impl Strategy<Value = (Vec<Span>, usize)> {
    let span = (prop_oneof![Just(0), 0..140usize, 0..start], prop_oneof![Just(1), 1..=length]);
    (vec(span.prop_map(|(start, length)| Span { start, length }), 1..=5), 0..3usize)
}

/// The same pool with its units a gibibyte apart, so that 32-bit offsets would wrap.
fn far_apart(on: &Operands, pool: Pool) -> Pool {
    let (memory, bytes) =
        (on.zeros::<u8>(pool.memory.rows(), 1 << 30), pool.memory.download(&on.device).unwrap());
    assert!(memory.rows() > 5);
    for (unit, bytes) in bytes.chunks(pool.memory.cols()).enumerate() {
        on.device
            .write(&mut memory.view(unit..unit + 1).buffer().slice(0..bytes.len()), bytes)
            .unwrap();
    }
    Pool::over(memory, pool.rows.layout())
}
