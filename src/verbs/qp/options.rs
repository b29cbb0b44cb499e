//! What a queue pair is asked to be, and what it is granted.

use crate::mlx5::window::Bind;
use crate::mlx5::wqe::{DS_BYTES, ReceiveGeometry, SendGeometry, inline_capacity};
use crate::types::{Access, Error, QpFlags, QpNumber, QpType, Result, setters};
use crate::verbs::srq::SrqHandle;
use crate::verbs::{ConnectOptions, Device};

pub(super) const CREATE: &str = "create a QP";

/// How to make a [`QueuePair`](crate::QueuePair). The default is RC, 128 deep each way.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpOptions {
    /// The transport.
    pub qp_type: QpType,
    /// How many sends, writes, reads and atomics may be outstanding. Zero gives no send queue.
    pub send_depth: u32,
    /// How many receives may be outstanding, rounded up to a power of two. Zero gives no receive
    /// queue. With an SRQ, and on an XRC initiator, there is none anyway.
    pub receive_depth: u32,
    /// The most inline bytes in one request: 64. Each 64 more adds a WQEBB to every place in the ring.
    pub max_inline: u32,
    /// The most segments in one send-side list: 1.
    pub send_segments: u32,
    /// The most segments in one receive's list: 1.
    pub receive_segments: u32,
    /// Creation flags.
    pub flags: QpFlags,
    /// The QP number that a UD QP's packets claim to come from. It needs InfiniBand and `CAP_NET_RAW`.
    /// Such a QP sends with [`Request::send_ipoib`](crate::Request::send_ipoib).
    pub source_qpn: Option<QpNumber>,
    /// Whether to take a BlueFlame register if one is left. On by default.
    pub blueflame: bool,
    /// Whether the card may deliver small RC and UC messages inside their CQE, which saves a PCIe
    /// write. On by default. A QP on an SRQ that has it off, or that matches tags, never does this,
    /// and nor does one whose domain has registered a dma-buf.
    pub scatter_to_cqe: bool,
    /// The shared queue to take receives from.
    pub srq: Option<SrqHandle>,
    /// The port, the GID, what the peer may do, and the timers.
    pub connection: ConnectOptions,
    /// What its completions give as their [`context`](crate::Completion::context): 0.
    /// [`QpHandle::set_context`](crate::QpHandle::set_context) changes it later.
    pub context: u64,
    /// How many [loans](crate::verbs::loan) an RC QP may have out at once: none. Each is a memory
    /// window, which takes a firmware command to make. Such a QP cannot be reset.
    pub loans: u32,
    /// It binds windows that are not its own, as a tag endpoint's QPs do.
    pub(crate) binds_windows: bool,
}

impl Default for QpOptions {
    fn default() -> Self {
        Self::new(QpType::Rc)
    }
}

impl QpOptions {
    /// The defaults for a type.
    pub fn new(qp_type: QpType) -> Self {
        Self {
            qp_type,
            send_depth: 128,
            receive_depth: 128,
            max_inline: 64,
            send_segments: 1,
            receive_segments: 1,
            flags: QpFlags::empty(),
            source_qpn: None,
            blueflame: true,
            scatter_to_cqe: true,
            srq: None,
            connection: ConnectOptions::default(),
            context: 0,
            loans: 0,
            binds_windows: false,
        }
    }

    setters!(
        loans: u32,
        send_depth: u32,
        receive_depth: u32,
        max_inline: u32,
        send_segments: u32,
        receive_segments: u32,
        flags: QpFlags,
        blueflame: bool,
        scatter_to_cqe: bool,
        connection: ConnectOptions,
        context: u64
    );

    /// Sets [`source_qpn`](field@Self::source_qpn).
    #[must_use]
    pub fn source_qpn(self, number: QpNumber) -> Self {
        Self {
            source_qpn: Some(number),
            ..self
        }
    }

    /// Sets [`srq`](field@Self::srq).
    #[must_use]
    pub fn srq(self, srq: &SrqHandle) -> Self {
        Self {
            srq: Some(srq.clone()),
            ..self
        }
    }

    /// Sets what the peer may do to regions that allow it, which is nothing by default.
    #[must_use]
    pub fn access(mut self, access: Access) -> Self {
        self.connection.access = access;
        self
    }

    /// The capacity that such a QP takes from its send CQ.
    pub fn send_cq_capacity(&self) -> u32 {
        self.send_depth
    }

    /// The capacity that it takes from its receive CQ. The QPs of one SRQ share theirs.
    pub fn receive_cq_capacity(&self) -> u32 {
        const PAST_ANY_LIMIT: u32 = 1 << 24;
        match &self.srq {
            Some(srq) => srq.cq_capacity(),
            None => {
                ReceiveGeometry::private(
                    self.own_receives().min(PAST_ANY_LIMIT),
                    self.receive_segments.min(64),
                )
                .entries
            }
        }
    }

    pub(super) fn takes_binds(&self) -> bool {
        self.loans != 0 || self.binds_windows
    }

    fn own_receives(&self) -> u32 {
        if self.srq.is_some() || !self.transport().has_receive_queue {
            0
        } else {
            self.receive_depth
        }
    }

    pub(in crate::verbs) fn send_geometry(&self, device: &Device) -> Result<SendGeometry> {
        let (limits, card) = (device.context().limits(), device.capabilities());
        let header_ds = self.header_ds(card);
        let max_ds = (limits.max_send_wqe_size / DS_BYTES as u32).min(SendGeometry::MAX_DS);
        let data_ds = (max_ds.checked_sub(header_ds))
            .filter(|&ds| ds >= SendGeometry::MIN_DATA_DS)
            .ok_or_else(|| Error::unsupported("this QP type", "the card's WQEs are too short"))?;
        let max_segments = data_ds.min(
            card.max_segments
                .saturating_sub(self.transport().fewer_segments),
        );
        Error::check_limit(
            CREATE,
            "max_inline",
            self.max_inline,
            inline_capacity(data_ds),
        )?;
        Error::check_limit(CREATE, "send_segments", self.send_segments, max_segments)?;
        // A slot must hold a bind, and then holds as much inline data.
        let max_inline = match self.takes_binds() {
            false => self.max_inline,
            _ if max_ds < Bind::WQE_DS => {
                return Err(Error::unsupported("loans", "the card's WQEs are too short"));
            }
            _ => (self.max_inline).max(inline_capacity(Bind::WQE_DS - header_ds)),
        };
        let geometry =
            |depth| SendGeometry::new(depth, header_ds, max_inline, self.send_segments, max_ds);
        let max_wqebbs = limits.max_send_blocks.min(SendGeometry::MAX_WQEBBS);
        Error::check_limit(
            CREATE,
            "send_depth",
            self.send_depth,
            max_wqebbs / geometry(1).wqebbs_each,
        )?;
        let granted = geometry(self.send_depth).with_spare(max_wqebbs);
        Ok(SendGeometry {
            max_segments: granted.max_segments.min(max_segments),
            ..granted
        })
    }

    pub(super) fn scatters_to_cqe(&self) -> bool {
        self.scatter_to_cqe
            && self.transport().can_scatter_to_cqe
            && self.srq.as_ref().is_none_or(SrqHandle::scatters_to_cqe)
    }

    pub(super) fn receive_geometry(&self, device: &Device) -> Result<ReceiveGeometry> {
        let limits = device.context().limits();
        let depth = self.own_receives();
        if depth != 0 {
            let max_segments = (limits.max_receive_wqe_size / DS_BYTES as u32)
                .min(device.capabilities().max_segments);
            let max_depth = limits.max_receive_entries.min(ReceiveGeometry::MAX_ENTRIES);
            Error::check_limit(CREATE, "receive_depth", depth, max_depth)?;
            Error::check_limit(
                CREATE,
                "receive_segments",
                self.receive_segments,
                max_segments,
            )?;
        }
        Ok(ReceiveGeometry::private(depth, self.receive_segments))
    }

    /// These options with the sizes that the rings really have.
    pub(super) fn granted(
        &self,
        send: SendGeometry,
        receive: ReceiveGeometry,
        blueflame: bool,
    ) -> Self {
        let (sends, receives) = (send.depth != 0, receive.entries != 0);
        Self {
            receive_depth: receive.entries,
            max_inline: if sends { send.max_inline } else { 0 },
            send_segments: if sends { send.max_segments } else { 0 },
            receive_segments: if receives { receive.max_segments() } else { 0 },
            blueflame,
            scatter_to_cqe: self.scatters_to_cqe(),
            ..self.clone()
        }
    }
}
