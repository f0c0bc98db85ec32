use lockstream::kernels::sampling::cases::*;

use super::*;

fn vocabularies() -> impl Strategy<Value = usize> {
    prop_oneof![Just(129_280), 2..3000usize]
}

#[test]
#[ignore = "needs a GPU"]
fn masks_penalties_and_biases_give_the_same_bits() {
    assert_matches_reference(4, vocabularies(), |on, &vocab| processing(on, vocab));
}

#[test]
#[ignore = "needs a GPU"]
fn every_filter_and_seed_samples_the_same_token() {
    samples_match(false);
}

#[test]
#[ignore = "needs a GPU"]
fn processed_logits_give_the_same_token_and_the_raw_log_probabilities() {
    samples_match(true);
}

fn samples_match(is_processed: bool) {
    assert_matches_reference(6, (vocabularies(), one_of(&[5, ROWS])), |on, &(vocab, at_once)| {
        samples(on, vocab, is_processed, at_once)
    });
}

/// A cluster takes each of a few rows, and a block each of many.
#[test]
#[ignore = "needs a GPU"]
fn a_sample_has_the_same_bits_in_every_batch() {
    for (vocab, is_processed) in [(129_280, false), (129_280, true), (8201, false)] {
        let [few, many] = [3, ROWS]
            .map(|at_once| samples(&Operands::new(&crate::gpu(), 0), vocab, is_processed, at_once));
        for (few, many) in few.into_iter().zip(&many) {
            assert!(many.is_written());
            Output { tolerance: 0.0, ..few }.compare(many).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_sample_gets_its_row() {
    assert_matches_reference(3, (1..300usize, 1..20usize, widths(7168)), |on, &shape| {
        gathered_rows(on, shape)
    });
}
