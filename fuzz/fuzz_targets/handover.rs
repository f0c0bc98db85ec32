//! Both ends of a hand-over against harmed frames, and the rooms in which they meet.

#![no_main]

use lockstream::harnesses::{Choices, check_handover};

libfuzzer_sys::fuzz_target!(|input: &[u8]| check_handover(&mut Choices::new(input)));
