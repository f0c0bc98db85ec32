//! The planner against the checker and seeded host runs: `cargo fuzz run -s none planner`.
//!
//! The checker must accept every program that the input describes, and no order that its streams
//! allow may give other bytes than recording order does.

#![no_main]

#[path = "../../graphs/src/tests/random.rs"]
mod random;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [streams, seed, program @ ..] = input {
        let seeds = [0, 1, 2, 3].map(|run| u64::from(*seed) * 4 + run);
        random::assert_order_is_invisible(program, 1 + usize::from(streams % 8), &seeds);
    }
});
