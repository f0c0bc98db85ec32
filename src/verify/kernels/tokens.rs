//! What a step begins and ends with.

use super::*;

pub fn step_start(on: &Operands, (spans, padding): &Spans, width: usize) -> Vec<Output> {
    let mut batch = on.batch(spans, *padding);
    batch.host.iter_mut().for_each(|row| row.token = on.below(51) as i32 - 1);
    let (count, rows) = (batch.host.len(), on.upload(1, &batch.host));
    let (last_drawn, embedding) =
        (on.upload(1, &on.distinct(spans.len(), 50)), on.values(50, width));
    let (mut tokens, mut table) =
        (on.zeros(count, 1), on.poisoned(spans.len(), batch.table.cols()));
    let mut streams = on.poisoned::<bf16>(count, STREAMS * width);
    on.run(Family::Prefill, |rec| {
        begin_step(rec, &rows, &last_drawn, &mut tokens, &mut table)?;
        embed(rec, &tokens, &embedding, &mut streams)
    });
    let streams = Output::of("streams", on, &streams, 0.0);
    vec![Output::exact("tokens", on, &tokens), Output::exact("table", on, &table), streams]
}

pub fn rotations(
    on: &Operands,
    (spans, padding): &Spans,
    config: &Config,
    (compressed, back): (bool, usize),
) -> Vec<Output> {
    let batch = on.batch(spans, *padding);
    let mut table = on.poisoned(batch.host.len(), ROPE_DIM);
    let frequencies = config.rope_frequencies(compressed);
    on.run(Family::Decode, |rec| rope_table(rec, &batch.rows, frequencies, back, &mut table));
    vec![Output::of("table", on, &table, 1e-6)]
}

pub fn drawn_rows(on: &Operands, (rows, count, width): (usize, usize, usize)) -> Vec<Output> {
    let draws: Vec<_> =
        (0..count).map(|_| Draw { row: on.below(rows) as i32, ..Draw::zeroed() }).collect();
    let (draws, x, mut out) =
        (on.upload(1, &draws), on.values(rows, width), on.poisoned::<bf16>(count, width));
    on.run(Family::Prefill, |rec| gather_draws(rec, &draws, &x, &mut out));
    vec![Output::of("out", on, &out, 0.0)]
}
