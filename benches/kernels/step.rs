//! Whole steps of what one rank of four holds, on random weights. There is no all-reduce.

use lockstream::internals::*;

use crate::timing::{Bench, Card, Work};

const PROMPT: usize = 8192;
const BATCHES: [usize; 3] = [1, 8, 64];

fn rig(card: &Card, slots: usize, prompt: usize) -> Rig {
    let checkpoint = Checkpoint::open_dummy("configs/flash-quarter".as_ref()).unwrap();
    Rig::new(&card.on.device, &card.watch, (&checkpoint, &Options::default()), slots, prompt)
        .unwrap()
}

pub fn run(bench: &mut Bench) {
    let mut shared = None;
    for batch in BATCHES {
        decode(bench, &format!("step_decode/tp4/b{batch}"), &mut shared, (64, PROMPT), batch);
    }
    let mut step = None;
    bench.measure(&format!("step_prefill/tp4/t{PROMPT}"), |card| {
        let rig = shared.get_or_insert_with(|| rig(card, 1, PROMPT));
        let step = step.get_or_insert_with(|| rig.prefill_step(&Options::default()).unwrap());
        (rig.prefill(&card.watch, step).unwrap(), Work::Tokens(PROMPT))
    });
    drop((shared, step));
    decode(bench, "step_decode/tp4/b1/k128K", &mut None, (1, 128 << 10), 1);
}

fn decode(
    bench: &mut Bench,
    id: &str,
    shared: &mut Option<Rig>,
    (slots, prompt): (usize, usize),
    batch: usize,
) {
    let mut step = None;
    bench.measure(id, |card| {
        let rig = shared.get_or_insert_with(|| rig(card, slots, prompt));
        let step = step.get_or_insert_with(|| rig.decode_step(batch, &Options::default()).unwrap());
        (rig.decode(&card.watch, step).unwrap(), Work::Bytes(rig.decode_bytes(batch)))
    });
}
