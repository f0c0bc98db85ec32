//! Damaged configurations, shards and indexes.

#![no_main]

use lockstream::harnesses::{Choices, check_config, check_index, check_shard};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut choices = Choices::new(input);
    let checks: [fn(&mut Choices); 4] = [check_config, check_config, check_shard, check_index];
    choices.pick(&checks)(&mut choices);
});
