//! Look-ups by token and by position, at the two ends of a step.

use half::bf16;

use super::Recording;
use super::recording::Launch;
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{BeginStepParams, EmbedParams, GatherDrawsParams, RopeTableParams};
use crate::format::{Activation, Draw, ROPE_DIM, Row, STREAMS};
use crate::reference;

/// Records resolving each row's token, -1 for padding, and entering its page in the page table.
pub fn begin_step<A: Activation>(
    rec: &mut Recording<A>,
    rows: &Matrix<Row>,
    last_drawn: &Matrix<i32>,
    tokens: &mut Matrix<i32>,
    page_table: &mut Matrix<i32>,
) -> Result<()> {
    const THREADS: usize = 128;
    let (count, slots, width) = (rows.rows(), page_table.rows(), page_table.cols());
    let mut node = rec.node("begin_step");
    let rows = node.read("rows", rows, [count, 1])?;
    let last_drawn = node.read("last_drawn", last_drawn, [slots, 1])?;
    let tokens = node.write("tokens", tokens, [count, 1])?;
    let table = node.write("page_table", page_table, [slots, width])?;
    node.finish(
        Launch::new([count.div_ceil(THREADS), 1], THREADS),
        move |a| BeginStepParams {
            rows: a.read(rows),
            last_drawn: a.read(last_drawn),
            tokens: a.write(tokens),
            page_table: a.write(table),
            count: count as i32,
            table_width: width as i32,
        },
        move |m| {
            let (rows, last_drawn) = (m.read(rows), m.read(last_drawn));
            reference::begin_step(rows, last_drawn, m.write(tokens), m.write(table), width);
        },
    )
}

/// Records starting all four streams of each token as its embedding.
pub fn embed<A: Activation>(
    rec: &mut Recording<A>,
    tokens: &Matrix<i32>,
    table: &Matrix<bf16>,
    streams: &mut Matrix<A>,
) -> Result<()> {
    let (count, width) = (tokens.rows(), table.cols());
    let mut node = rec.node("embed");
    node.require_multiple("the width", width, 8)?;
    let tokens = node.read("tokens", tokens, [count, 1])?;
    let table = node.read("table", table, [table.rows(), width])?;
    let streams = node.write("streams", streams, [count, STREAMS * width])?;
    node.finish(
        Launch::over_rows(count, width),
        move |a| EmbedParams {
            tokens: a.read(tokens),
            table: a.read(table).cast(),
            streams: a.write(streams).cast(),
        },
        move |m| reference::embed(m.read(tokens), m.read(table), m.write(streams), width),
    )
}

/// Records the (cos, sin) pairs of the position `back` before each row's own. `table` is
/// `[rows, ROPE_DIM]`, and `frequencies` are in radians for each position.
pub fn rope_table<A: Activation>(
    rec: &mut Recording<A>,
    rows: &Matrix<Row>,
    frequencies: [f32; ROPE_DIM / 2],
    back: usize,
    table: &mut Matrix<f32>,
) -> Result<()> {
    let count = rows.rows();
    let mut node = rec.node("rope_table");
    let rows = node.read("rows", rows, [count, 1])?;
    let table = node.write("table", table, [count, ROPE_DIM])?;
    node.finish(
        Launch::new([count, 1], ROPE_DIM / 2),
        move |a| RopeTableParams {
            rows: a.read(rows),
            table: a.write(table),
            back: back as i32,
            frequencies,
        },
        move |m| reference::rope_table(m.read(rows), &frequencies, back, m.write(table)),
    )
}

/// Records copying each draw's row of `x` to `out`.
pub fn gather_draws<A: Activation>(
    rec: &mut Recording<A>,
    draws: &Matrix<Draw>,
    x: &Matrix<A>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (count, width) = (draws.rows(), x.cols());
    let mut node = rec.node("gather_draws");
    node.require_multiple("the width", width, 8)?;
    let draws = node.read("draws", draws, [count, 1])?;
    let x = node.read("x", x, [x.rows(), width])?;
    let out = node.write("out", out, [count, width])?;
    node.finish(
        Launch::over_rows(count, width),
        move |a| GatherDrawsParams {
            draws: a.read(draws),
            x: a.read(x).cast(),
            out: a.write(out).cast(),
        },
        move |m| reference::gather_draws(m.read(draws), m.read(x), m.write(out), width),
    )
}
