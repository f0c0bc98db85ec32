//! Choices, gathered by expert, so that its weights are read once for a group.

use super::experts::Experts;
use super::prefill::LARGEST_GROUP;
use super::reference;
use super::route::MAX_EXPERTS;
use crate::device::Matrix;
use crate::error::Result;
use crate::format::params::ExpertGroupsParams;
use crate::format::{Activation, Family};
use crate::kernels::gemm::config::PREFILL_BLOCK_M;
use crate::kernels::node::{Launch, descriptor};
use crate::kernels::recording::Recording;

/// Up to this many choices, each block of a GEMM finds its own group.
pub const UNGROUPED_CHOICES: usize = 64;

descriptor!(ExpertGroups { experts: usize, group: usize, blocks: usize });

/// A group is one block's tokens.
pub struct Groups {
    pub size: usize,
    pub experts: Matrix<i32>,
    /// Without these, `experts` are the choices' own, and the blocks do the gathering.
    pub members: Option<Matrix<i32>>,
}

impl Groups {
    /// Records gathering `ids`, which choose among `experts`.
    pub fn of<A: Activation>(
        rec: &mut Recording<A>,
        ids: &Matrix<i32>,
        experts: &Experts,
    ) -> Result<Self> {
        let (choices, count) = (ids.rows() * ids.cols(), experts.up.shape().count);
        // Room for more than the average load, so that few experts need their weights read twice. In
        // decode, a block with more room also takes more registers.
        let (room, [least, largest]) = match rec.family() {
            Family::Decode => (choices * 3 / 2, [8, 32]),
            Family::Prefill => match (experts.up.is_repacked, experts.down.is_repacked) {
                (true, true) => (2 * choices, [PREFILL_BLOCK_M[0], LARGEST_GROUP]),
                (false, false) => (2 * choices, PREFILL_BLOCK_M),
                // The largest that both kernels take.
                _ => (2 * choices, [PREFILL_BLOCK_M[0], PREFILL_BLOCK_M[1] / 2]),
            },
        };
        let size = room.div_ceil(count).next_power_of_two().clamp(least, largest);
        if choices <= UNGROUPED_CHOICES && rec.has_kernels() && rec.family() == Family::Decode {
            let size = size.min(ids.rows().next_power_of_two());
            return Ok(Self { size, experts: ids.column(), members: None });
        }
        gather(rec, ids, count, size)
    }
}

fn gather<A: Activation>(
    rec: &mut Recording<A>,
    ids: &Matrix<i32>,
    count: usize,
    size: usize,
) -> Result<Groups> {
    let choices = ids.rows() * ids.cols();
    // Only an expert's last group can have room left.
    let most = choices.min(count + choices / size);
    let (mut of_groups, mut in_groups) =
        (rec.scratch("group experts", most, 1), rec.scratch("group members", most, size));
    let mut node = rec.node("expert_groups");
    let ids = node.read("ids", ids, ids.shape())?;
    let experts = node.write("experts", &mut of_groups, [most, 1])?;
    let members = node.write("members", &mut in_groups, [most, size])?;
    let threads = if choices > 1024 { MAX_EXPERTS } else { count.next_multiple_of(32) };
    // A multiprocessor scatters only one word in each cycle.
    let blocks = if choices > 4096 && count.is_multiple_of(16) { 16 } else { 1 };
    node.finish(
        Launch::new([blocks, 1], threads, ExpertGroups { experts: count, group: size, blocks }),
        move |a| ExpertGroupsParams {
            ids: a.read(ids),
            experts: a.write(experts),
            members: a.write(members),
            choices: choices as i32,
            groups: most as i32,
        },
        move |m| reference::expert_groups(m.read(ids), count, m.write(experts), m.write(members)),
    )?;
    Ok(Groups { size, experts: of_groups, members: Some(in_groups) })
}
