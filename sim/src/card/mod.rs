//! The card behind both faces: its objects, its work queues and the fabric between cards.
//!
//! [`Network`] is a plain state machine. A face wraps it in a mutex and supplies the thread:
//!
//! 1. It adds cards and creates objects, much as firmware commands do.
//! 2. It reports doorbells with [`Network::uar_write`] or [`Network::uar_touched`].
//! 3. It passes the time with [`Network::set_time`] and calls [`Network::step`] or
//!    [`Network::run_until_idle`], again no later than [`Network::next_deadline`].
//! 4. It drains [`Network::take_event`].
//!
//! Object numbers are unique across the network, so only creation names a card.

// Part of this interface serves the PCI face alone.
#![cfg_attr(not(feature = "pci"), allow(dead_code))]

mod clock;
mod compression;
mod config;
mod connected;
mod cq;
mod cqe;
mod datagram;
mod dc;
mod doorbell;
mod error;
mod ethernet;
mod ethernet_features;
mod event;
mod fault;
mod flow_config;
mod flow_counter;
mod frame;
mod ids;
mod inbound;
mod inject;
mod memory;
mod mkey;
mod models;
mod moderation;
mod network;
mod packet;
mod port;
mod profile;
mod qp;
mod qp_config;
mod receive;
mod rendezvous;
mod requester;
mod responder;
mod rss;
mod send;
mod srq;
mod steering;
mod striding;
mod table;
mod tag_list;
mod tag_match;
mod umr;
mod violation;
mod wire;
mod wqe;

pub use compression::{MAX_COMPRESSED, MiniCqeFormat};
pub use config::*;
pub use error::CommandError;
pub use ethernet_features::EthernetFeatures;
pub use event::{CqFailure, Event, EventKind, QpEvent};
pub use fault::{Defect, Fault};
pub use flow_config::*;
#[cfg(feature = "pci")]
pub use flow_counter::{FlowCount, MAX_FLOW_COUNTERS};
pub use frame::{Layer3, Layer4};
pub use ids::*;
pub use memory::{Memory, Region};
pub use models::UnknownProfile;
pub use moderation::Moderation;
pub use network::Network;
pub use profile::*;
pub use qp_config::*;
pub use rss::{HashedFields, RssConfig};
pub use striding::Strides;
pub use violation::{Rule, Violation};
pub use wire::Impairment;

#[cfg(test)]
mod tests;
