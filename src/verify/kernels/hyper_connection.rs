//! The hyper-connections.

use super::*;

fn connection(on: &Operands, width: usize, outputs: usize) -> HyperConnection {
    let bound = (3.0 / (STREAMS * width) as f32).sqrt();
    HyperConnection {
        projection: on.between(outputs, STREAMS * width, -bound, bound),
        scale: on.between(1, if outputs == STREAMS { 1 } else { 3 }, 0.3, 2.0),
        base: on.between(1, outputs, -3.0, 3.0),
        eps: EPS,
        hc_eps: EPS,
        sinkhorn_rounds: 20,
    }
}

pub fn entrance(on: &Operands, (tokens, width, outputs): (usize, usize, usize)) -> Vec<Output> {
    let (hc, norm) = (connection(on, width, outputs), on.norm(width));
    let (mut streams, mut parts) =
        (on.values(tokens, STREAMS * width), on.poisoned(tokens, hc.parts()));
    let (mut x, mut gates) = (on.poisoned::<bf16>(tokens, width), on.poisoned(tokens, HC_GATES));
    on.run(Family::Prefill, |rec| {
        hc_project(rec, &hc, None, &mut streams, &mut parts)?;
        hc_collapse(rec, &hc, &streams, &parts, &norm, &mut x)?;
        if outputs == STREAMS { Ok(()) } else { hc_gates(rec, &hc, &parts, &mut gates) }
    });
    vec![
        Output::of("parts", on, &parts, FLOAT32),
        Output::of("x", on, &x, BF16),
        Output::of("gates", on, &gates, FLOAT32),
    ]
}

pub fn write_back(
    on: &Operands,
    (tokens, width, outputs): (usize, usize, usize),
    terms: usize,
) -> Vec<Output> {
    let hc = connection(on, width, outputs);
    let extra = (terms > 1).then(|| on.values(tokens, width));
    let result = Sum::<bf16> { terms: on.values(tokens * terms, width), extra };
    let gates = on.between(tokens, HC_GATES, 0.0, 1.0);
    let (mut streams, mut parts) =
        (on.values(tokens, STREAMS * width), on.poisoned(tokens, hc.parts()));
    on.run(Family::Decode, |rec| {
        hc_project(rec, &hc, Some((&result, &gates)), &mut streams, &mut parts)
    });
    // The sums of squares are far larger than the products, and would hide them.
    let mut products = Output::of("products", on, &parts, BF16);
    products
        .values
        .iter_mut()
        .skip(HC_PARTS - 1)
        .step_by(HC_PARTS)
        .for_each(|squares| *squares = 0.0);
    vec![Output::of("streams", on, &streams, BF16), Output::of("parts", on, &parts, BF16), products]
}
