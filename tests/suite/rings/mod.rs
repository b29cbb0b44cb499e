//! The lean calls, signalling, and what happens to completions when queues stop or go.

mod frames;
mod lean;
mod leaving;
mod room;
mod stopping;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Completion, CompletionQueue};

use crate::harness::{Outcome, Rig, on_fabric};

fn on_stepped_card(test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), test)
}

/// Lets the cards do all that they can.
fn settle(rig: &Rig) {
    rig.a.card().fabric().run_until_idle();
}

fn all_ready(cq: &mut CompletionQueue) -> Vec<Completion> {
    std::iter::from_fn(|| cq.poll()).collect()
}
