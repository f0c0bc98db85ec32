//! Tests that reach past the public API, to break a plan and see the fault caught.

mod checker;
mod overlap;
mod properties;
mod random;

use crate::host::host_address;
use crate::{Buffer, HostProgram, Instruction, Plan};

/// Binds `plan` without asking the checker. A host run is still sound, one node at a time.
fn unchecked(plan: Plan) -> HostProgram {
    let arena = Buffer::host("arena", plan.scratch_bytes()).unwrap();
    let addresses = plan.addresses(&arena, host_address).unwrap();
    HostProgram::new(plan, addresses, &arena)
}

fn wait_positions(plan: &Plan) -> Vec<usize> {
    let is_wait =
        |&position: &usize| matches!(plan.instructions[position], Instruction::Wait { .. });
    (0..plan.instructions.len()).filter(is_wait).collect()
}
