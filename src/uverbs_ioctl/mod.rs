//! The kernel's RDMA interface: discovery, commands and events.
//!
//! A [`Context`] is an open device, with one typed method for each command. What a command
//! creates comes back as an [`Object`], which destroys it when dropped.

mod abi;
mod address;
pub(crate) mod cm;
mod command;
mod context;
mod cq;
mod device;
mod discovery;
pub(crate) mod ece;
#[cfg(feature = "tokio")]
mod event_reader;
mod events;
mod flow;
pub(crate) mod hangups;
mod memory;
mod object;
pub(crate) mod peer_hosts;
pub(crate) mod port_watch;
pub(crate) mod ptp;
mod qp;
mod qp_state;
pub(crate) mod rss;
mod seam;
mod srq;
#[cfg(test)]
mod tests;
pub(crate) mod timebase;
mod window;

pub(crate) use address::{CreatedAh, Joiner};
pub(crate) use context::Context;
pub(crate) use cq::{Channel, ChannelState, CqRequest, CreatedCq};
pub(crate) use discovery::{devices_with_guid, list_devices};
pub(crate) use events::UserHandle;
pub(crate) use flow::{Fate, FlowCounter, Steering};
pub(crate) use memory::{CreatedMr, Uar, UarKind};
pub(crate) use object::{Handle, Object, kind};
pub(crate) use qp::{KernelQp, QpCapacity, QpRequest, QpRings, ScatterToCqe, not_an_xrc_target};
pub(crate) use srq::{SrqKind, SrqRequest, XrcdSource};
pub(crate) use window::WindowType;
