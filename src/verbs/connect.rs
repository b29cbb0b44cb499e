//! The attributes that take a QP from RESET to RTS.

use super::endpoint::Endpoint;
use super::gid::GidChoice;
use crate::types::{
    Access, AckTimeout, AddressAttributes, Error, GidEntry, GlobalRoute, LinkLayer, Mtu, PortInfo,
    PortNumber, PortState, Psn, QpAttributes, QpNumber, QpState, QpType, QueueKey, Result,
    RnrRetry, RnrTimer, setters,
};
use crate::uverbs_ioctl::Context;

const OPERATION: &str = "connect a QP";

/// How to connect a QP by hand. The defaults suit a data-centre network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectOptions {
    /// The local port.
    pub port: PortNumber,
    /// The local GID.
    pub gid: GidChoice,
    /// What the peer may do to regions that allow it. Nothing by default.
    pub access: Access,
    /// The largest MTU to use. By default, the port's.
    pub mtu: Option<Mtu>,
    /// How many of the peer's reads and atomics to serve at once. By default, the card's most.
    pub responder_depth: Option<u8>,
    /// How many reads and atomics to have outstanding. By default, all that the peer serves.
    pub initiator_depth: Option<u8>,
    /// The first sequence number to send. Random by default.
    pub psn: Option<Psn>,
    /// How long to wait for an acknowledgement: 67 ms.
    pub ack_timeout: AckTimeout,
    /// How often to resend after a time-out: 7, the most.
    pub retry_count: u8,
    /// How long the peer must wait after finding no receive posted: 0.64 ms.
    pub rnr_timer: RnrTimer,
    /// How often to resend when the peer has no receive posted: for ever.
    pub rnr_retry: RnrRetry,
    /// The position in the port's partition key table. By default it is
    /// [`QpAttributes::FIRST_FULL_MEMBER`], since two limited members cannot talk.
    pub partition_index: u16,
    /// The key that a UD QP's datagrams must carry: [`Self::DEFAULT_QUEUE_KEY`].
    pub queue_key: QueueKey,
    /// The service level, up to 15, or RoCE's VLAN priority, up to 7: 0.
    pub service_level: u8,
    /// The traffic class, or IPv4's type of service: 0.
    pub traffic_class: u8,
    /// The flow label, which also sets RoCE v2's UDP source port. With 0, the default, a connection's
    /// port comes from its QP numbers, and each address handle draws its own.
    pub flow_label: u32,
    /// The hop limit: 64.
    pub hop_limit: u8,
    /// The low bits of the local LID to send from: 0.
    pub source_path_bits: u8,
    /// InfiniBand's code for a rate limit: 0, the port's full rate.
    pub static_rate: u8,
    /// Whether to send a global route header on InfiniBand even where none is needed.
    pub always_route: bool,
}

impl ConnectOptions {
    /// The queue key that UD QPs have by default, as in rdma-core's `ibv_ud_pingpong`.
    pub const DEFAULT_QUEUE_KEY: QueueKey = QueueKey::new(0x1111_1111);

    setters!(
        port: PortNumber,
        gid: GidChoice,
        access: Access,
        mtu: Option<Mtu>,
        responder_depth: Option<u8>,
        initiator_depth: Option<u8>,
        psn: Option<Psn>,
        ack_timeout: AckTimeout,
        retry_count: u8,
        rnr_timer: RnrTimer,
        rnr_retry: RnrRetry,
        partition_index: u16,
        queue_key: QueueKey,
        service_level: u8,
        traffic_class: u8,
        flow_label: u32,
        hop_limit: u8,
        source_path_bits: u8,
        static_rate: u8,
        always_route: bool
    );
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            port: PortNumber::FIRST,
            gid: GidChoice::Auto,
            access: Access::empty(),
            mtu: None,
            responder_depth: None,
            initiator_depth: None,
            psn: None,
            ack_timeout: AckTimeout::default(),
            retry_count: 7,
            rnr_timer: RnrTimer::default(),
            rnr_retry: RnrRetry::Forever,
            partition_index: QpAttributes::FIRST_FULL_MEMBER,
            queue_key: Self::DEFAULT_QUEUE_KEY,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
            source_path_bits: 0,
            static_rate: 0,
            always_route: false,
        }
    }
}

/// The local half of a path: a port and one of its GIDs, as they were when looked up.
#[derive(Clone, Debug)]
pub(crate) struct LocalPath {
    pub(crate) port: PortInfo,
    pub(crate) gid: GidEntry,
    max_responder_depth: u8,
    max_initiator_depth: u8,
}

impl LocalPath {
    pub(crate) fn resolve(context: &Context, options: &ConnectOptions) -> Result<Self> {
        let card = context.capabilities();
        Ok(Self {
            port: context.query_port(options.port)?,
            gid: options.gid.select(context, options.port)?,
            max_responder_depth: card.max_responder_depth,
            max_initiator_depth: card.max_initiator_depth,
        })
    }

    /// What to tell the peer. Keep it for [`Self::transitions`], since its PSN is random.
    pub(crate) fn endpoint(&self, qp: QpNumber, options: &ConnectOptions) -> Result<Endpoint> {
        let mtu = options.mtu.unwrap_or(self.port.active_mtu);
        Error::check_limit(OPERATION, "mtu", mtu.bytes(), self.port.active_mtu.bytes())?;
        let read_depth = options.responder_depth.unwrap_or(self.max_responder_depth);
        Error::check_limit(
            OPERATION,
            "responder_depth",
            read_depth,
            self.max_responder_depth,
        )?;
        let psn = options.psn.unwrap_or_else(Psn::random);
        Ok(Endpoint {
            qp,
            psn,
            lid: self.port.lid,
            gid: self.gid.gid,
            mtu,
            read_depth,
        })
    }

    /// The path to `remote`, for a connected QP or an address handle.
    pub(crate) fn address(
        &self,
        remote: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<AddressAttributes> {
        let (local, peer) = (self.gid.gid, remote.gid);
        let is_roce = self.port.link_layer == LinkLayer::Ethernet;
        let fault = if is_roce && peer.is_unspecified() {
            Some("has no GID, which RoCE needs".to_owned())
        } else if is_roce && local.is_ipv4() != peer.is_ipv4() {
            Some(format!(
                "has the GID {}, of another IP family than the local {}; set \
                 `ConnectOptions::gid` on one side",
                peer.to_ip(),
                local.to_ip()
            ))
        } else if !is_roce && remote.lid.get() == 0 {
            let state = self.port.state;
            Some(match state {
                PortState::Active => {
                    "has no LID: its port is RoCE or has no subnet manager".to_owned()
                }
                _ => format!(
                    "has no LID, and the local port is {state}: check the cable and the subnet manager"
                ),
            })
        } else {
            None
        };
        if let Some(reason) = fault {
            return Err(Error::invalid(OPERATION, "the peer", reason));
        }
        let other_subnet = !peer.is_unspecified() && local.octets()[..8] != peer.octets()[..8];
        let routed = self.port.global_route_required || options.always_route || other_subnet;
        Ok(AddressAttributes {
            port: self.port.number,
            lid: remote.lid,
            service_level: options.service_level,
            source_path_bits: options.source_path_bits,
            static_rate: options.static_rate,
            route: routed.then_some(GlobalRoute {
                destination: peer,
                source_index: self.gid.index,
                flow_label: options.flow_label,
                hop_limit: options.hop_limit,
                traffic_class: options.traffic_class,
            }),
        })
    }

    /// The exact attributes for INIT, RTR and RTS. Unconnected types make no use of `remote`.
    pub(crate) fn transitions(
        &self,
        qp_type: QpType,
        local: &Endpoint,
        remote: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<[QpAttributes; 3]> {
        let mut steps = unconnected_transitions(qp_type, local.psn, options);
        if !qp_type.is_connected() {
            return Ok(steps);
        }
        let [_, receive, send] = &mut steps;
        receive.address = Some(self.address(remote, options)?);
        receive.mtu = Some(local.mtu.min(remote.mtu));
        receive.remote_qp = Some(remote.qp);
        receive.receive_psn = Some(remote.psn);
        if matches!(qp_type, QpType::Rc | QpType::XrcTarget) {
            receive.responder_depth = Some(local.read_depth);
            receive.rnr_timer = Some(options.rnr_timer);
        }
        if qp_type != QpType::Uc {
            send.ack_timeout = Some(options.ack_timeout);
        }
        if matches!(qp_type, QpType::Rc | QpType::XrcInitiator) {
            // More than the peer serves would be a fatal error at its end.
            let most = remote.read_depth.min(self.max_initiator_depth);
            let depth = options.initiator_depth.unwrap_or(most);
            Error::check_limit(OPERATION, "initiator_depth", depth, most)?;
            send.initiator_depth = Some(depth);
            send.retry_count = Some(options.retry_count);
            send.rnr_retry = Some(options.rnr_retry);
        }
        Ok(steps)
    }
}

/// The attributes for INIT, RTR and RTS that do not depend on a peer. They are all that a UD or
/// raw packet QP needs, and the first is all that any QP needs for INIT.
pub(crate) fn unconnected_transitions(
    qp_type: QpType,
    psn: Psn,
    options: &ConnectOptions,
) -> [QpAttributes; 3] {
    let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
    let [mut init, receive, mut send] = states.map(QpAttributes::for_state);
    init.port = Some(options.port);
    if qp_type != QpType::RawPacket {
        init.partition_index = Some(options.partition_index);
        init.access = qp_type.is_connected().then_some(options.access);
        init.queue_key = (qp_type == QpType::Ud).then_some(options.queue_key);
        send.send_psn = Some(psn);
    }
    [init, receive, send]
}
