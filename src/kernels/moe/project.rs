//! The routed experts' two GEMMs.

use lockstream_graphs::Addresses;

use super::config::DecodeConfig;
use super::experts::Experts;
use super::groups::Groups;
use super::prefill::ExpertPrefill;
use super::reference;
use super::route::{Route, RouterInputs, Routing};
use crate::device::{KernelSet, Matrix};
use crate::error::Result;
use crate::format::params::{ExpertLinearParams, ExpertPrefillParams, RouteExpertDecodeParams};
use crate::format::{Activation, Family, Rounding};
use crate::kernels::gemm::Weights;
use crate::kernels::gemm::config::{FEW_EXPERTS, GemmConfig, Problem};
use crate::kernels::gemm::quantise::{Activations, GemmInput};
use crate::kernels::gemm::reference::{Epilogue, Rows};
use crate::kernels::node::{descriptor, optional};
use crate::kernels::recording::Recording;

/// More of the next projection's weights would only hold up those of this one.
const MOST_SENT_BYTES: usize = 16 << 20;

descriptor!(NextProjection { values: usize, scales: usize, early: bool });
descriptor!(ExpertLinear { gemm: GemmConfig, topk: usize, grouped: bool, next: NextProjection });
descriptor!(ExpertDecode {
    gemm: DecodeConfig,
    topk: usize,
    grouped: bool,
    early: bool,
    next: NextProjection
});
descriptor!(RouteExpertDecode { gemm: DecodeConfig, route: Route, next: NextProjection });

#[derive(Clone, Copy, PartialEq)]
pub enum Projection {
    Up,
    Down,
    /// The down projection of one token, which fetches its weights before its wait.
    EarlyDown,
}

impl NextProjection {
    /// Nothing is sent to L2 for a projection that fetches its weights early.
    const EARLY: Self = Self { values: 0, scales: 0, early: true };

    /// The bytes of each expert that a launch sends to L2 for the one after it.
    fn after(projection: Projection, both: &Experts, groups: usize) -> Self {
        let [values, scales] = [&both.down.values, &both.down.scales]
            .map(|all| all.buffer().bytes() / both.down.shape().count);
        let few = if both.up.is_repacked {
            groups * values <= MOST_SENT_BYTES
        } else {
            groups <= FEW_EXPERTS
        };
        if projection != Projection::Up || !few {
            return Self { values: 0, scales: 0, early: false };
        }
        Self { values, scales, early: false }
    }
}

pub fn project<A: Activation>(
    rec: &mut Recording<A>,
    groups: &Groups,
    routing: &Routing,
    x: &dyn GemmInput<A>,
    both: &Experts,
    projection: Projection,
    out: &mut Matrix<A>,
) -> Result<()> {
    let (weights, epilogue) = match projection {
        Projection::Up => (&both.up, Epilogue::Swiglu { limit: both.limit }),
        Projection::Down | Projection::EarlyDown => (&both.down, Epilogue::Plain),
    };
    let (shape, most, size) = (weights.shape(), groups.experts.rows(), groups.size);
    let (tokens, topk) = (routing.ids.rows(), routing.ids.cols());
    let (repacked, is_sm90) = (weights.is_repacked, rec.scaled_set() == Some(KernelSet::Sm90));
    let x = if is_sm90 && !repacked {
        Activations::rounded(rec, x.values(), Rounding::None, shape.format, false)?
    } else {
        Activations::new(rec, x, weights)?
    };
    let (family, multiprocessors) = (rec.family(), rec.multiprocessors());
    let decodes_repacked = repacked && family == Family::Decode && rec.has_kernels();
    let node = rec.node(if decodes_repacked { "expert_decode" } else { "expert_linear" });
    // The down projection comes last, which gives other branches the longest to finish.
    let (mut node, rows) = match projection {
        Projection::Up => (node.long(), tokens),
        Projection::Down | Projection::EarlyDown => (node.join_point(), tokens * topk),
    };
    let experts = node.read("experts", &groups.experts, [most, 1])?;
    let members = node.read_if("members", groups.members.as_ref(), [most, size])?;
    let shares = node.read("shares", &routing.shares, [tokens, topk])?;
    let (primitives, x) = (x.primitives(), x.declare(&mut node, [rows, shape.inputs])?);
    let out = node.write("out", out, [tokens * topk, shape.outputs])?;
    let packed = weights.declare_experts(&mut node)?;
    let down = both.down.declare_experts(&mut node)?;
    let params = move |a: &Addresses| ExpertLinearParams {
        weights: packed.packed(a),
        next: down.packed(a),
        experts: a.read(experts),
        early_experts: a.read(experts),
        members: optional(a, members),
        topk_weights: a.read(shares),
        x: x.packed(a),
        out: a.write(out).cast(),
        expert_count: shape.count as u32,
        limit: epilogue.limit(),
    };
    let (grouped, next) = (members.is_some(), NextProjection::after(projection, both, most));
    if decodes_repacked {
        let early = projection == Projection::EarlyDown;
        let whole = DecodeConfig::whole(shape, most, multiprocessors).filter(|_| early);
        let gemm = whole.unwrap_or(DecodeConfig::choose(shape, size, most, multiprocessors));
        let descriptor = ExpertDecode { gemm, topk, grouped, early, next };
        return node.kernel(gemm.launch(most, descriptor), params);
    }
    let problem = Problem {
        weights: shape,
        primitives,
        m: size,
        experts: Some(most),
        groups: 1,
        multiprocessors,
    };
    if repacked && node.is_kernel() {
        node.op = if is_sm90 { "expert_prefill_sm90" } else { "expert_prefill" };
        let params =
            move |a: &Addresses| ExpertPrefillParams { linear: params(a), groups: most as u32 };
        return node.kernel(ExpertPrefill::launch(&problem, topk, is_sm90), params);
    }
    let (gemm, host_weights) = (GemmConfig::choose(family, &problem), weights.host_weights(packed));
    node.finish(
        gemm.launch(&problem, ExpertLinear { gemm, topk, grouped, next }),
        params,
        move |m| {
            let groups = [experts, members.expect("the CPU always groups")].map(|all| m.read(all));
            let x = Rows { values: m.read(x.x), width: shape.inputs, rounding: x.rounding };
            let weights = host_weights.matrices(m);
            reference::expert_linear(groups, x, weights, epilogue, m.read(shares), m.write(out));
        },
    )
}

/// Records routing and the repacked gate and up projections as one kernel. Gives the form of the
/// down projection that is to follow.
pub fn route_and_project<A: Activation>(
    rec: &mut Recording<A>,
    router: RouterInputs<'_>,
    routing: &mut Routing,
    x: &Matrix<A>,
    both: &Experts,
    out: &mut Matrix<A>,
) -> Result<Projection> {
    let (shape, limit, [tokens, topk]) = (both.up.shape(), both.limit, routing.ids.shape());
    let choices = tokens * topk;
    let multiprocessors = rec.multiprocessors();
    let whole = |weights: &Weights| {
        let suits = tokens == 1 && weights.is_repacked;
        DecodeConfig::whole(weights.shape(), choices, multiprocessors).filter(|_| suits)
    };
    let gemm = whole(&both.up).unwrap_or(DecodeConfig::choose(shape, 1, choices, multiprocessors));
    let (next, follows) = match whole(&both.up).and(whole(&both.down)) {
        Some(_) => (NextProjection::EARLY, Projection::EarlyDown),
        None => (NextProjection::after(Projection::Up, both, choices), Projection::Down),
    };
    let mut node = rec.node("route_expert_decode").long();
    let route = router.declare(&mut node, routing)?;
    let x = node.read("x", x, [tokens, shape.inputs])?;
    let out = node.write("out", out, [choices, shape.outputs])?;
    let up = both.up.declare_experts(&mut node)?;
    let down = both.down.declare_experts(&mut node)?;
    let descriptor = RouteExpertDecode { gemm, route: route.descriptor, next };
    node.kernel(gemm.launch(choices, descriptor), move |a| RouteExpertDecodeParams {
        route: route.params(a),
        weights: up.packed(a),
        next: down.packed(a),
        x: a.read(x).cast(),
        out: a.write(out).cast(),
        limit,
    })?;
    Ok(follows)
}
