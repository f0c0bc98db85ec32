//! The mixture of experts.

pub mod cases;
mod config;
mod experts;
mod groups;
mod prefill;
mod project;
mod reference;
mod route;

pub use experts::{Experts, repack};
pub use route::{Choice, MAX_EXPERTS, RouterInputs, Routing, route};

use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::ExpertSumParams;
use crate::format::{Activation, Family};
use crate::kernels::gemm::{GemmInput, linear, swiglu};
use crate::kernels::node::{Launch, descriptor, require};
use crate::kernels::recording::Recording;
use groups::{Groups, UNGROUPED_CHOICES};
use project::{Projection, project, route_and_project};

/// Up to this many choices, each block of the gate and up projections routes its own token.
const FUSED_CHOICES: usize = 36;
const _: () = assert!(FUSED_CHOICES <= UNGROUPED_CHOICES);

descriptor!(ExpertSum { width: usize, topk: usize });

/// Records the sum of each token's routed experts, in the order of its choices. `x` and `out` are
/// `[tokens, hidden]`.
pub fn routed_experts<A: Activation>(
    rec: &mut Recording<A>,
    x: &Matrix<A>,
    routing: &Routing,
    experts: &Experts,
    out: &mut Matrix<A>,
) -> Result<()> {
    let choices = routing.ids.rows() * routing.ids.cols();
    let mut results = rec.scratch("expert results", choices, experts.down.outputs());
    expert_results(rec, x, routing, experts, &mut results)?;
    sum(rec, &routing.ids, experts.down.shape().count, &results, out)
}

/// Records each choice's result, times its top-k weight, as a row of `results`. The row of a choice that
/// names no expert is left as it is.
pub fn expert_results<A: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    routing: &Routing,
    experts: &Experts,
    results: &mut Matrix<A>,
) -> Result<()> {
    let (groups, mut hidden) = prepare(rec, routing, experts)?;
    project(rec, &groups, routing, x, experts, Projection::Up, &mut hidden)?;
    project(rec, &groups, routing, &hidden, experts, Projection::Down, results)
}

/// Records [`route`] and then [`expert_results`]. A GPU takes a few decode rows through both without
/// a launch for the first, and with the same bits.
pub fn route_expert_results<A: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    router: RouterInputs<'_>,
    routing: &mut Routing,
    experts: &Experts,
    results: &mut Matrix<A>,
) -> Result<()> {
    let few = rec.family() == Family::Decode && routing.ids.column().rows() <= FUSED_CHOICES;
    // The kernel bounds an id by the number of logits.
    let is_bounded = router.logits.cols() == experts.up.shape().count;
    if !(few && is_bounded && rec.has_kernels() && experts.up.is_repacked) {
        route(rec, router.tokens, router.logits, router.choice, router.scaling, routing)?;
        return expert_results(rec, x, routing, experts, results);
    }
    // So few choices have no launch that groups them, which would have to come after the routing.
    let (groups, mut hidden) = prepare(rec, routing, experts)?;
    let down = route_and_project(rec, router, routing, x.values(), experts, &mut hidden)?;
    // Each choice goes on alone, which saves its blocks the search for their group.
    project(rec, &Groups { size: 1, ..groups }, routing, &hidden, experts, down, results)
}

/// The choices' groups, and room for what passes between the two projections.
fn prepare<A: Activation>(
    rec: &mut Recording<A>,
    routing: &Routing,
    experts: &Experts,
) -> Result<(Groups, Matrix<A>)> {
    let (up, down) = (experts.up.shape(), experts.down.shape());
    let fits = [up.count, up.halves, up.outputs, down.halves] == [down.count, 2, down.inputs, 1];
    require("routed_experts", fits && up.count <= MAX_EXPERTS, || {
        format!("{up:?} and {down:?} are not the two projections of up to {MAX_EXPERTS} experts")
    })?;
    let choices = routing.ids.rows() * routing.ids.cols();
    let groups = Groups::of(rec, &routing.ids, experts)?;
    Ok((groups, rec.scratch("expert activations", choices, up.outputs)))
}

/// Records the shared expert, whose result is needed only once the routed ones have theirs.
pub fn shared_expert<A: Activation>(
    rec: &mut Recording<A>,
    x: &dyn GemmInput<A>,
    expert: &Experts,
    out: &mut Matrix<A>,
) -> Result<()> {
    let mut hidden = rec.scratch("shared activations", x.values().rows(), expert.up.outputs());
    swiglu(rec, x, &expert.up, expert.limit, &mut hidden)?;
    linear(rec, &hidden, &expert.down, out)?;
    rec.hint_side_branch();
    Ok(())
}

fn sum<A: Activation>(
    rec: &mut Recording<A>,
    ids: &Matrix<i32>,
    experts: usize,
    results: &Matrix<A>,
    out: &mut Matrix<A>,
) -> Result<()> {
    const THREADS: usize = 128;
    let (tokens, topk, width) = (ids.rows(), ids.cols(), results.cols());
    let mut node = rec.node("expert_sum");
    node.require_multiple("the width", width, 8)?;
    let ids = node.read("ids", ids, [tokens, topk])?;
    let routed = node.read("results", results, [tokens * topk, width])?;
    let out = node.write("out", out, [tokens, width])?;
    node.finish(
        Launch::new([tokens, width.div_ceil(8 * THREADS)], THREADS, ExpertSum { width, topk }),
        move |a| ExpertSumParams {
            ids: a.read(ids),
            routed: a.read(routed).cast(),
            out: a.write(out).cast(),
            expert_count: experts as u32,
        },
        move |m| reference::expert_sum(m.read(ids), experts, m.read(routed), width, m.write(out)),
    )
}
