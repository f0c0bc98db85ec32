//! Bytes read as a series of choices, so that one harness serves a fuzzer and a property test.

mod json;

use std::ops::RangeInclusive;

/// Once its bytes are spent, every choice is the first and no chance comes up.
pub struct Choices<'a>(&'a [u8]);

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads no more bytes than `count` needs, so that a changed byte changes one choice.
    pub fn below(&mut self, count: usize) -> usize {
        let bits = usize::BITS - (count - 1).leading_zeros();
        self.number(bits.div_ceil(8) as usize) as usize % count
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<'b, T>(&mut self, all: &'b [T]) -> &'b T {
        &all[self.below(all.len())]
    }

    /// A number of so many bytes, as they are. A fuzzer fills in those that it sees compared.
    pub fn number(&mut self, bytes: usize) -> u64 {
        self.take(bytes).iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    /// Up to `most` bytes, as they are.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let count = self.within(0..=most);
        self.take(count)
    }

    /// Flips bits in, cuts off or splices something into `bytes`.
    pub fn damage_bytes(&mut self, bytes: &mut Vec<u8>) {
        let at = self.within(0..=bytes.len());
        match self.below(3) {
            0 => bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= self.within(1..=255) as u8),
            1 => bytes.truncate(at),
            _ => {
                let end = bytes.len().min(at + self.below(16));
                bytes.splice(at..end, self.bytes(64).iter().copied());
            }
        }
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(count.min(self.0.len()));
        self.0 = rest;
        taken
    }
}

/// Runs a harness on the same random inputs every time, and shrinks one that fails.
#[cfg(test)]
pub fn try_inputs(cases: u32, most_bytes: usize, harness: fn(&mut Choices)) {
    use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let inputs = proptest::collection::vec(proptest::num::u8::ANY, 0..most_bytes);
    let outcome = runner.run(&inputs, |input| {
        harness(&mut Choices::new(&input));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
