//! Damaged requests and replies, for the fuzzer and for property tests.

pub(super) mod bodies;
pub(super) mod replies;
mod requests;

#[cfg(fuzzing)]
pub fn check(choices: &mut crate::choices::Choices) {
    match choices.below(3) {
        0 => replies::check(choices),
        1 => requests::check_body(choices),
        _ => requests::check_grammar(choices),
    }
}

#[test]
fn any_split_of_any_output_gives_the_same_reply_and_no_markup() {
    crate::choices::try_inputs(8000, 96, replies::check);
}

#[test]
fn a_damaged_body_is_refused_or_makes_one_prompt_with_no_marker_of_its_own() {
    crate::choices::try_inputs(1500, 64, requests::check_body);
}

#[test]
fn whatever_the_grammar_of_a_damaged_body_allows_is_a_good_call() {
    crate::choices::try_inputs(300, 256, requests::check_grammar);
}
