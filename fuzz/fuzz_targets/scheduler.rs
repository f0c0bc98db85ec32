//! The scheduler on a mock device, with aborts, broken hand-overs and logits that are not finite.

#![no_main]

use lockstream::harnesses::{Choices, check_history};

libfuzzer_sys::fuzz_target!(|input: &[u8]| check_history(&mut Choices::new(input)));
