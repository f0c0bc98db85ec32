use half::bf16;
use lockstream::internals::ops::*;

use super::*;

/// Experts, and how many of them a token chooses.
fn expert_counts(most: usize) -> impl Strategy<Value = (usize, usize)> {
    (prop_oneof![1..=12usize, 1..=most], 1..=8usize)
        .prop_map(|(count, chosen)| (count, chosen.min(count)))
}

#[test]
#[ignore = "needs a GPU"]
fn routing_follows_the_table_or_the_best_scores() {
    let shapes = (1..200usize, expert_counts(1024), any::<bool>());
    assert_matches_reference(10, shapes, |on, &(rows, (count, chosen), hashed)| {
        let tokens = on.upload(1, &(0..rows).map(|_| on.below(31) as i32 - 1).collect::<Vec<_>>());
        // Coarse values tie often, and are otherwise too far apart for rounding to reorder them.
        let coarse = |count, step: f32| {
            (0..count).map(|_| (on.below(9) as f32 - 2.0) * step).collect::<Vec<_>>()
        };
        let logits = on.upload(count, &coarse(rows * count, 3.5));
        let choice = if hashed {
            Choice::Hash(on.routing(30, chosen, count).ids)
        } else {
            Choice::Score(on.upload(count, &coarse(count, 0.31)))
        };
        let mut routing =
            Routing { ids: on.zeros(rows, chosen), shares: on.poisoned(rows, chosen) };
        on.run(Family::Decode, |rec| route(rec, &tokens, &logits, &choice, 1.5, &mut routing));
        vec![
            Output::exact("ids", on, &routing.ids),
            Output::of("shares", on, &routing.shares, FLOAT32),
        ]
    });
}

fn assert_experts_match(format: WeightFormat) {
    let sizes = prop_oneof![
        3 => (expert_counts(300), widths(512), widths(512)),
        1 => (expert_counts(12), Just(4096), one_of(&[512, 2048])),
    ];
    let shapes = (families(), prop_oneof![1..9usize, 1..300usize], sizes, any::<bool>());
    assert_matches_reference(
        8,
        shapes,
        |on, &(family, tokens, ((count, chosen), hidden, inner), skewed)| {
            // Skewed routing crowds two experts, and names one twice for a token. Some ids are -1.
            let id = |_| on.below(1 + if skewed { count.min(2) } else { count }) as i32 - 1;
            let ids = on.upload(chosen, &(0..tokens * chosen).map(id).collect::<Vec<_>>());
            let routing = Routing { ids, ..on.routing(tokens, chosen, count) };
            let (experts, x) =
                (on.experts(format, count, hidden, inner), on.values(tokens, hidden));
            let mut out = on.poisoned::<bf16>(tokens, hidden);
            on.run(family, |rec| routed_experts(rec, &x, &routing, &experts, &mut out));
            vec![Output::of("out", on, &out, BF16)]
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn mxfp4_experts_take_any_routing() {
    assert_experts_match(WeightFormat::Mxfp4);
}

#[test]
#[ignore = "needs a GPU"]
fn nvfp4_experts_take_any_routing() {
    assert_experts_match(WeightFormat::Nvfp4);
}
