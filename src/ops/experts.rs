//! Routing, and the routed experts.

use super::recording::{Launch, optional, require};
use super::tiling::{Tiling, Work};
use super::{Recording, Weights};
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::{ExpertGroupsParams, ExpertLinearParams, ExpertSumParams, RouteParams};
use crate::format::{Activation, Family};
use crate::reference::{self, Epilogue};

/// Grouping has a thread for each expert.
const MAX_EXPERTS: usize = 1024;

/// How a layer picks a token's experts.
pub enum Choice {
    /// A row of experts for each token id.
    Hash(Matrix<i32>),
    /// The best affinities, after adding this bias.
    Score(Matrix<f32>),
}

/// A row for each token and a column for each of its choices.
pub struct Routing {
    /// Experts; -1 for none.
    pub ids: Matrix<i32>,
    /// What each expert's result is multiplied by.
    pub shares: Matrix<f32>,
}

/// A layer's routed experts.
pub struct Experts {
    /// Gate and up projections, as two halves.
    pub up: Weights,
    pub down: Weights,
    pub limit: f32,
}

/// Records choosing experts from the router's logits. A negative token gets none.
pub fn route<A: Activation>(
    rec: &mut Recording<A>,
    tokens: &Matrix<i32>,
    logits: &Matrix<f32>,
    choice: &Choice,
    scaling: f32,
    routing: &mut Routing,
) -> Result<()> {
    let (count, experts, chosen) = (tokens.rows(), logits.cols(), routing.ids.cols());
    let mut node = rec.node("route");
    node.require(chosen <= experts.min(32), || {
        format!("cannot choose {chosen} of {experts} experts; the most is {}", experts.min(32))
    })?;
    let tokens = node.read("tokens", tokens, [count, 1])?;
    let logits = node.read("logits", logits, [count, experts])?;
    let (table, bias) = match choice {
        Choice::Hash(table) => (Some(node.read("table", table, [table.rows(), chosen])?), None),
        Choice::Score(bias) => (None, Some(node.read("bias", bias, [1, experts])?)),
    };
    let ids = node.write("ids", &mut routing.ids, [count, chosen])?;
    let shares = node.write("shares", &mut routing.shares, [count, chosen])?;
    node.finish(
        (Launch::new([count, 1], 32).define("EXPERTS", experts))
            .define("CHOSEN", chosen)
            .define("HASHED", table.is_some()),
        move |a| RouteParams {
            tokens: a.read(tokens),
            logits: a.read(logits),
            table: optional(a, table),
            bias: optional(a, bias),
            ids: a.write(ids),
            shares: a.write(shares),
            scaling,
        },
        move |m| {
            let hash = table.map(|table| reference::Choice::Hash(m.read(table)));
            let score = bias.map(|bias| reference::Choice::Score(m.read(bias)));
            let choice = hash.or(score).expect("one of the two was declared");
            let (ids, shares) = (m.write(ids), m.write(shares));
            reference::route(m.read(tokens), m.read(logits), &choice, scaling, ids, shares);
        },
    )
}

/// Records the sum of each token's routed experts, in the order of its choices, and of `shared`.
pub fn routed_experts<A: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    routing: &Routing,
    experts: &Experts,
    shared: Option<&Matrix<A>>,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (up, down) = (experts.up.shape(), experts.down.shape());
    let fits = [up.count, up.halves, up.outputs, down.halves] == [down.count, 2, down.inputs, 1];
    require("routed_experts", fits && up.count <= MAX_EXPERTS, || {
        format!("{up:?} and {down:?} are not the two projections of up to {MAX_EXPERTS} experts")
    })?;
    let choices = routing.ids.rows() * routing.ids.cols();
    // Room for twice the average load, so that few experts need their weights read twice.
    let largest = if rec.family() == Family::Decode { 32 } else { 64 };
    let size = (2 * choices).div_ceil(up.count).next_power_of_two().clamp(8, largest);
    let groups = group(rec, &routing.ids, up.count, size)?;

    let mut hidden = rec.scratch("expert activations", choices, up.outputs);
    let gate = Epilogue::Swiglu { limit: experts.limit };
    project(rec, &groups, routing, x, (&experts.up, gate), &mut hidden)?;
    let mut results = rec.scratch("expert results", choices, down.outputs);
    project(rec, &groups, routing, &hidden, (&experts.down, Epilogue::Plain), &mut results)?;
    sum(rec, &routing.ids, &results, shared, out)
}

/// Choices, gathered by expert. A row of `members` is one block's tokens.
struct Groups {
    experts: Matrix<i32>,
    members: Matrix<i32>,
}

fn group<A: Activation>(
    rec: &mut Recording<A>,
    ids: &Matrix<i32>,
    count: usize,
    size: usize,
) -> Result<Groups> {
    let choices = ids.rows() * ids.cols();
    // Only an expert's last group can have room left.
    let most = choices.min(count + choices / size);
    let mut groups = Groups {
        experts: rec.scratch("group experts", most, 1),
        members: rec.scratch("group members", most, size),
    };
    let mut node = rec.node("expert_groups");
    let ids = node.read("ids", ids, [ids.rows(), ids.cols()])?;
    let experts = node.write("experts", &mut groups.experts, [most, 1])?;
    let members = node.write("members", &mut groups.members, [most, size])?;
    let threads = if choices > 1024 { MAX_EXPERTS } else { count.next_multiple_of(32) };
    node.finish(
        Launch::new([1, 1], threads).define("EXPERTS", count).define("GROUP", size),
        move |a| ExpertGroupsParams {
            ids: a.read(ids),
            experts: a.write(experts),
            members: a.write(members),
            choices: choices as i32,
            groups: most as i32,
        },
        move |m| reference::expert_groups(m.read(ids), m.write(experts), m.write(members)),
    )?;
    Ok(groups)
}

fn project<A: Activation>(
    rec: &mut Recording<A>,
    groups: &Groups,
    routing: &Routing,
    x: &Matrix<A>,
    (weights, epilogue): (&Weights, Epilogue),
    out: &mut Matrix<A>,
) -> Result<()> {
    let (shape, most, size) = (weights.shape(), groups.members.rows(), groups.members.cols());
    let (tokens, chosen) = (routing.ids.rows(), routing.ids.cols());
    let tiling = Tiling::choose(Work {
        weights: shape,
        family: rec.family(),
        tokens: size,
        matrices: most,
        groups: 1,
        multiprocessors: rec.multiprocessors(),
    });
    let rows = if epilogue == Epilogue::Plain { tokens * chosen } else { tokens };
    let mut node = rec.node("expert_linear");
    let experts = node.read("experts", &groups.experts, [most, 1])?;
    let members = node.read("members", &groups.members, [most, tiling.block_tokens()])?;
    let shares = node.read("shares", &routing.shares, [tokens, chosen])?;
    let x = node.read("x", x, [rows, shape.inputs])?;
    let out = node.write("out", out, [tokens * chosen, shape.outputs])?;
    let packed = weights.declare(&mut node)?;
    let widener = weights.widener(packed);
    node.finish(
        tiling.launch([tiling.output_blocks(), most]).define("CHOSEN", chosen),
        move |a| ExpertLinearParams {
            weights: packed.packed(a),
            experts: a.read(experts),
            members: a.read(members),
            shares: a.read(shares),
            x: a.read(x).cast(),
            out: a.write(out).cast(),
            limit: epilogue.limit(),
        },
        move |m| {
            let (groups, weights) = ((m.read(experts), m.read(members)), widener.matrices(m));
            let (x, shares, out) = (m.read(x), m.read(shares), m.write(out));
            reference::expert_linear(groups, x, shape.inputs, weights, epilogue, shares, out);
        },
    )
}

fn sum<A: Activation>(
    rec: &mut Recording<A>,
    ids: &Matrix<i32>,
    results: &Matrix<A>,
    shared: Option<&Matrix<A>>,
    out: &mut Matrix<A>,
) -> Result<()> {
    const THREADS: usize = 128;
    let (tokens, chosen, width) = (ids.rows(), ids.cols(), results.cols());
    let mut node = rec.node("expert_sum");
    node.require_multiple("the width", width, 8)?;
    let ids = node.read("ids", ids, [tokens, chosen])?;
    let routed = node.read("results", results, [tokens * chosen, width])?;
    let shared = shared.map(|shared| node.read("shared", shared, [tokens, width])).transpose()?;
    let out = node.write("out", out, [tokens, width])?;
    node.finish(
        Launch::new([tokens, width.div_ceil(8 * THREADS)], THREADS)
            .define("WIDTH", width)
            .define("CHOSEN", chosen),
        move |a| ExpertSumParams {
            ids: a.read(ids),
            routed: a.read(routed).cast(),
            shared: optional(a, shared),
            out: a.write(out).cast(),
        },
        move |m| {
            let shared = shared.map(|shared| m.read(shared));
            reference::expert_sum(m.read(ids), m.read(routed), shared, width, m.write(out));
        },
    )
}
