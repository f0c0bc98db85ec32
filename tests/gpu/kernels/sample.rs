use lockstream::internals::checks::sample::*;

use super::*;

fn vocabularies() -> impl Strategy<Value = usize> {
    prop_oneof![Just(129_280), 2..3000usize]
}

#[test]
#[ignore = "needs a GPU"]
fn masks_penalties_and_biases_give_the_same_bits() {
    assert_matches_reference(4, vocabularies(), |on, &vocab| shaping(on, vocab));
}

#[test]
#[ignore = "needs a GPU"]
fn every_filter_and_seed_draws_the_same_token() {
    draws_match(false);
}

#[test]
#[ignore = "needs a GPU"]
fn a_shaped_draw_has_the_same_token_and_the_unshaped_log_probabilities() {
    draws_match(true);
}

fn draws_match(is_shaped: bool) {
    assert_matches_reference(6, vocabularies(), |on, &vocab| draws(on, vocab, is_shaped));
}
