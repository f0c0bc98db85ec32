use lockstream::kernels::mhc::cases::*;

use super::*;

fn shapes() -> impl Strategy<Value = (usize, usize, usize)> {
    (prop_oneof![1..20usize, 1..400usize], widths(7168), one_of(&[HC_MULT, 24, 24]))
}

#[test]
#[ignore = "needs a GPU"]
fn the_projection_keeps_float32_precision_through_to_input_and_gates() {
    assert_matches_reference(6, shapes(), |on, &shape| pre_mix(on, shape));
}

#[test]
#[ignore = "needs a GPU"]
fn the_post_mix_comes_before_the_projection() {
    assert_matches_reference(5, (shapes(), one_of(&[1, 3, 6])), |on, &(shape, terms)| {
        post_mix(on, shape, terms)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn decode_mixes_in_one_launch_with_the_same_bits_for_any_number_of_tokens() {
    for width in [128, 384, 11 * 128, 4096, 7168] {
        let cases =
            (prop_oneof![1..9usize, 9..80usize], one_of(&[HC_MULT, 24, 24]), one_of(&[0, 1, 6]));
        assert_matches_reference(3, cases, |on, &(tokens, outputs, terms)| {
            mixing(on, (tokens, width, outputs), terms)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_of_the_gate_logits_gives_a_lone_tokens_bits() {
    for tokens in [2, 3, 4, 7, 9, 255] {
        assert_matches_reference(1, Just(tokens), |on, &tokens| mixing(on, (tokens, 4096, 24), 0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn separate_gates_and_residuals_give_the_bits_of_the_models_mixing() {
    for (tokens, width) in [(150, 128), (3, 11 * 128), (5, 4096)] {
        for family in [Family::Decode, Family::Prefill] {
            assert_matches_reference(1, Just(()), |on, ()| {
                separate_operands(on, family, tokens, width)
            });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn prefills_two_launches_give_the_bits_of_the_sum_the_gates_and_the_codes_apart() {
    let experts = one_of(&[WeightFormat::Mxfp4, WeightFormat::Nvfp4]);
    let cases = (shapes(), one_of(&[2, 4, 8, 16]), experts);
    assert_every_set_matches(3, cases, |on, &((tokens, width, _), ranks, experts)| {
        fused_mixing(on, tokens, width, ranks, experts)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_norm_writes_the_codes_that_quantise_would() {
    for experts in [WeightFormat::Mxfp4, WeightFormat::Nvfp4] {
        assert_every_set_matches(2, (1..200usize, widths(7168)), |on, &(rows, width)| {
            lockstream::kernels::gemm::cases::quantised_norm(on, rows, width, experts)
        });
    }
}
