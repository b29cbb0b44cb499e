//! Queue pairs, completion queues, shared queues and memory, through the public API.

mod bursts;
mod command_qp;
mod completions;
mod datagram;
mod dc;
mod dc_peer;
mod departures;
mod dma_buf;
mod engines;
mod events;
mod flags;
mod handles;
mod limits;
mod loans;
mod memory;
mod operations;
mod pools;
mod resizing;
mod send_ring;
mod srq;
mod states;
mod tag_faults;
mod xrc;

use std::fmt::Debug;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    AsyncEvent, Cause, CompletionQueue, Device, LinkLayer, PortNumber, QpOptions, QpType,
};

use crate::harness::{End, Host, Outcome, PATIENCE, Rig, is_readable, next, on_fabric};

/// Checks that `result` is an error whose text has `words`.
#[track_caller]
fn refused<T: Debug, E: ToString>(result: Result<T, E>, words: &str) -> E {
    match result {
        Err(error) if error.to_string().contains(words) => error,
        Err(error) => panic!("{:?} does not say {words:?}", error.to_string()),
        Ok(value) => panic!("got {value:?}, not an error that says {words:?}"),
    }
}

/// The id and the cause of the next completion, which must be a failure.
#[track_caller]
fn failure(cq: &mut CompletionQueue) -> (u64, Cause) {
    let failure = next(cq).status().expect_err("a failed request");
    (failure.id, failure.cause)
}

/// Sleeps on the device's descriptor until `wanted` comes. A shared card may raise others first.
#[track_caller]
fn await_event(device: &Device, wanted: AsyncEvent) {
    let mut others = Vec::new();
    while is_readable(device, PATIENCE) {
        match device.next_event().expect("an event") {
            Some(event) if event == wanted => return,
            other => others.extend(other),
        }
    }
    panic!("no {wanted:?}, only {others:?}");
}

fn link_layer(host: &Host) -> anyhow::Result<LinkLayer> {
    Ok(host.device.port(PortNumber::FIRST)?.link_layer)
}

/// The port's GIDs that the kernel can be trusted to find a MAC address for. A link-local one has
/// to be made from that address, as the first is, and then works as v2 only if the interface has it too.
fn reachable_gids(host: &Host) -> anyhow::Result<Vec<mlx5_direct::GidEntry>> {
    let mut entries = host.device.gids(PortNumber::FIRST)?;
    entries.retain(|entry| entry.index.get() == 0 || !entry.gid.is_link_local());
    Ok(entries)
}

/// A UD queue pair in RTS.
fn datagram_end(host: &Host, options: QpOptions) -> anyhow::Result<End> {
    assert_eq!(options.qp_type, QpType::Ud);
    let end = host.end(&options)?;
    end.qp.activate()?;
    Ok(end)
}

/// Runs `test` on embedded cards that work only when it calls `settle`.
fn on_stepped_card(test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::infiniband(), test)
}

fn settle(rig: &Rig) {
    rig.a.card().fabric().run_until_idle();
}

/// The ids of all the completions that are there now, which must be successes.
#[track_caller]
fn ready_ids(cq: &mut CompletionQueue) -> Vec<u64> {
    let ready = std::iter::from_fn(|| cq.poll());
    ready
        .map(|done| done.status().map(|()| done.id()).expect("a success"))
        .collect()
}
