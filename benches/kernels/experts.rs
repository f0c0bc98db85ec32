//! Six of 256 experts of 4096 x 2048, from uniformly drawn ids to the summed output.

use lockstream::internals::ops::routed_experts;
use lockstream::internals::*;

use crate::timing::{BATCHES, Bench, PREFILL_ROWS, Work};

const EXPERTS: usize = 256;
const CHOSEN: usize = 6;
const HIDDEN: usize = 4096;
const INNER: usize = 2048;
const WEIGHTS: usize = 3 * HIDDEN * INNER;

pub fn run(bench: &mut Bench) {
    let decode = BATCHES.map(|tokens| {
        let untouched = (1.0 - CHOSEN as f64 / EXPERTS as f64).powi(tokens as i32);
        let bytes = (EXPERTS * WEIGHTS * 17 / 32) as f64 * (1.0 - untouched);
        ("moe_decode", Family::Decode, tokens, Work::Bytes(bytes as usize))
    });
    let flops = Work::Flops(PREFILL_ROWS * CHOSEN * WEIGHTS * 2);
    for (name, family, tokens, work) in
        decode.into_iter().chain([("moe_prefill", Family::Prefill, PREFILL_ROWS, flops)])
    {
        // Calls share the experts: one call's are several times the L2, so none is found there.
        let mut experts = None;
        bench.calls(&format!("{name}/mxfp4/t{tokens}"), (family, 8), work, |on, rec| {
            let experts = experts
                .get_or_insert_with(|| on.experts(WeightFormat::Mxfp4, EXPERTS, HIDDEN, INNER));
            let (x, routing) = (on.values(tokens, HIDDEN), on.routing(tokens, CHOSEN, EXPERTS));
            routed_experts(rec, &x, &routing, experts, None, &mut on.zeros(tokens, HIDDEN))
        });
    }
}
