//! What a target and a pool are asked to be.

use super::DcKey;
use crate::types::{Access, setters};
use crate::verbs::ConnectOptions;

/// How to make a [`DcTarget`](super::DcTarget).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DcTargetOptions {
    /// The key that requests must carry. Random by default.
    pub key: Option<DcKey>,
    /// The port, the GID, the MTU, what peers may do, and the RNR timer.
    pub connection: ConnectOptions,
    /// What its completions give as their [`context`](crate::Completion::context): 0.
    pub context: u64,
}

impl DcTargetOptions {
    setters!(key: Option<DcKey>, connection: ConnectOptions, context: u64);

    /// Sets what peers may do to regions that allow it, which is nothing by default.
    #[must_use]
    pub fn access(mut self, access: Access) -> Self {
        self.connection.access = access;
        self
    }
}

/// How to make a [`DcPool`](super::DcPool).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DcPoolOptions {
    /// How many peers can have requests on the card at once: 16, and at most 64. The pool makes more
    /// when stalled peers hold them all.
    pub initiators: u32,
    /// How many requests one peer may have outstanding: 32. That is also the most in one turn.
    pub depth: u32,
    /// How many requests may wait for an initiator, of all peers together: 1,024, and at most 2²⁰.
    pub backlog: u32,
    /// The most inline bytes in one request: 44, which fit the two WQEBBs that any request takes.
    pub max_inline: u32,
    /// The most segments in one request's list: 1.
    pub segments: u32,
    /// The port, the GID, the MTU, the path's settings and the timers. The `initiator_depth` is by
    /// default 16, which every card's targets serve.
    pub connection: ConnectOptions,
}

impl Default for DcPoolOptions {
    fn default() -> Self {
        Self {
            initiators: 16,
            depth: 32,
            backlog: 1024,
            max_inline: 44,
            segments: 1,
            connection: ConnectOptions::default(),
        }
    }
}

impl DcPoolOptions {
    setters!(
        initiators: u32,
        depth: u32,
        backlog: u32,
        max_inline: u32,
        segments: u32,
        connection: ConnectOptions
    );

    /// The capacity that such a pool takes from its CQ.
    pub fn cq_capacity(&self) -> u32 {
        self.initiators.saturating_mul(self.depth)
    }
}
