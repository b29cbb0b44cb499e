//! Receive-side scaling: the card chooses each frame's queue by a hash of its addresses and ports.

use std::fmt;
use std::sync::Arc;

use super::{FrameQueue, WorkQueue};
use crate::ethernet::flow::{CountedFlow, Flow, Target};
use crate::types::{Error, FlowRule, Result};
use crate::uverbs_ioctl::rss::{HashFields, KEY_BYTES, Table};
use crate::uverbs_ioctl::{KernelQp, Object, Steering, kind};
use crate::verbs::Device;

/// The key of a Toeplitz hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RssKey(pub [u8; KEY_BYTES]);

impl RssKey {
    /// The key of Microsoft's RSS specification, which has test vectors for it. It is the default.
    pub const MICROSOFT: Self = Self([
        0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3, 0x8f,
        0xb0, 0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30,
        0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
    ]);

    /// It repeats every 16 bits, and so gives both directions of a conversation the same hash.
    pub const SYMMETRIC: Self = Self(zerocopy::transmute!([[0x6d_u8, 0x5a]; KEY_BYTES / 2]));
}

impl Default for RssKey {
    fn default() -> Self {
        Self::MICROSOFT
    }
}

/// A table of work queues, and the QPs that lead to it. The fields are in the order that the kernel
/// destroys them.
pub(in crate::ethernet) struct Spreader {
    qps: Vec<(HashFields, KernelQp)>,
    _table: Object<Table>,
    queues: Vec<Arc<WorkQueue>>,
}

impl Spreader {
    /// `queues` are of one port, and not none. They take turns over a power of two of `entries`.
    pub(super) fn new(
        operation: &'static str,
        queues: Vec<Arc<WorkQueue>>,
        entries: usize,
        hashes: impl IntoIterator<Item = HashFields>,
        RssKey(key): &RssKey,
    ) -> Result<Arc<Self>> {
        let (context, pd) = (queues[0].domain.context(), queues[0].domain.handle());
        let turns = queues.iter().map(|queue| queue.object.handle()).cycle();
        let table = context.create_table(operation, &turns.take(entries).collect::<Vec<_>>())?;
        let qp = |fields| {
            Ok((
                fields,
                context.create_rss_qp(operation, pd, table.handle(), fields, key)?,
            ))
        };
        let qps = hashes.into_iter().map(qp).collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            qps,
            _table: table,
            queues,
        }))
    }

    pub(in crate::ethernet) fn device(&self) -> &Device {
        self.queues[0].domain.device()
    }

    /// `fields` are among those that it was made with. The rule must be dropped before it.
    pub(in crate::ethernet) fn steer(
        &self,
        fields: HashFields,
        steering: Steering<'_>,
    ) -> Result<Object<kind::Flow>> {
        let (_, qp) = (self.qps.iter().find(|(it, _)| *it == fields)).expect("a QP for each hash");
        qp.create_flow(self.queues[0].port, steering, true)
    }
}

impl fmt::Debug for Spreader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.queues.iter().map(|queue| queue.number))
            .finish()
    }
}

/// Spreads the frames of its rules over several [`FrameQueue`]s, such as one for each core. The
/// frames of one conversation all go to one queue, in order.
///
/// The share of a queue that has been dropped is lost.
#[doc(alias = "ibv_create_rwq_ind_table", alias = "ibv_rx_hash_conf")]
#[derive(Clone, Debug)]
pub struct Rss {
    spreader: Arc<Spreader>,
    entries: usize,
}

impl Rss {
    /// Shares traffic equally between `queues`, which are of one device and port. Name a queue twice
    /// to give it a double share. The queues are free to move to their threads afterwards.
    pub fn new<'a>(queues: impl IntoIterator<Item = &'a FrameQueue>, key: &RssKey) -> Result<Self> {
        const OPERATION: &str = "spread frames over queues";
        /// With this many entries for each queue, no share is more than about 3% above another.
        const TURNS: usize = 32;
        let queues: Vec<_> = queues
            .into_iter()
            .map(|it| Arc::clone(&it.poller.queue))
            .collect();
        let Some(first) = queues.first() else {
            return Err(Error::invalid(OPERATION, "the list of queues", "is empty"));
        };
        let device = first.domain.device();
        if queues
            .iter()
            .any(|it| it.domain.device() != device || it.port != first.port)
        {
            return Err(Error::invalid(
                OPERATION,
                "the queues",
                "are not of one open device and port",
            ));
        }
        let most = device.capabilities().ethernet.rss_queues as usize;
        if most < 2 {
            return Err(Error::unsupported("RSS", "the card does not offer it"));
        }
        Error::check_limit(OPERATION, "the number of queues", queues.len(), most)?;
        let entries = match queues.len() {
            count if count.is_power_of_two() => count,
            count => (count * TURNS).next_power_of_two().min(most),
        };
        let spreader = Spreader::new(OPERATION, queues, entries, HashFields::all(), key)?;
        Ok(Self { spreader, entries })
    }

    /// Which of its queues gets the frames with that [hash](super::Frame::hash).
    pub fn queue_of(&self, hash: u32) -> usize {
        hash as usize % self.entries % self.spreader.queues.len()
    }

    /// Spreads the frames that match `rule`, which must name an IP version. Their addresses are
    /// hashed, and so are their ports if the rule names UDP or TCP.
    pub fn create_flow(&self, rule: &FlowRule) -> Result<Flow> {
        self.target(rule)?.create_flow(rule)
    }

    /// As [`create_flow`](Self::create_flow), and has the card count the rule's frames.
    pub fn create_counted_flow(&self, rule: &FlowRule) -> Result<CountedFlow> {
        self.target(rule)?.create_counted_flow(rule)
    }

    fn target(&self, rule: &FlowRule) -> Result<Target> {
        let fields = HashFields::of(rule).ok_or_else(|| {
            let reason = "names no IP version, and a rule hashes only one: make a rule for each";
            Error::invalid("install a flow rule", "the rule", reason)
        })?;
        Ok(Target::Table(Arc::clone(&self.spreader), fields))
    }
}
