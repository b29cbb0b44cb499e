//! Modifying and querying a queue pair.

use std::sync::atomic::Ordering;

use bitflags::bitflags;

use super::abi::qp as abi;
use super::abi::verbs::command;
use super::command::Command;
use super::qp::KernelQp;
use crate::types::{
    Access, AckTimeout, AddressAttributes, AsyncEvent, Error, Mtu, PortNumber, Psn, QpAttributes,
    QpNumber, QpState, QpType, QueueKey, Result, RnrRetry, RnrTimer,
};

const MODIFY: &str = "modify a QP";

bitflags! {
    /// `enum ib_qp_attr_mask` of the kernel's `ib_verbs.h`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Mask: u32 {
        const STATE = 1;
        const NOTIFY_WHEN_DRAINED = 1 << 2;
        const ACCESS = 1 << 3;
        const PARTITION_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QUEUE_KEY = 1 << 6;
        const ADDRESS = 1 << 7;
        const MTU = 1 << 8;
        const ACK_TIMEOUT = 1 << 9;
        const RETRY_COUNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RECEIVE_PSN = 1 << 12;
        const INITIATOR_DEPTH = 1 << 13;
        const RNR_TIMER = 1 << 15;
        const SEND_PSN = 1 << 16;
        const RESPONDER_DEPTH = 1 << 17;
        const REMOTE_QP = 1 << 20;
    }
}

/// The attributes that a QP must be given on its way into `state` from the one before.
fn required(qp_type: QpType, state: QpState) -> Mask {
    use QpType::{DcInitiator, RawPacket, Rc, Ud, XrcInitiator, XrcTarget};
    let path = Mask::ADDRESS | Mask::MTU | Mask::REMOTE_QP | Mask::RECEIVE_PSN;
    let retries = Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::INITIATOR_DEPTH;
    match (state, qp_type) {
        (QpState::Init, RawPacket) => Mask::PORT,
        (QpState::Init, Ud) => Mask::PORT | Mask::PARTITION_INDEX | Mask::QUEUE_KEY,
        (QpState::Init, DcInitiator) => Mask::PORT | Mask::PARTITION_INDEX,
        (QpState::Init, _) => Mask::PORT | Mask::PARTITION_INDEX | Mask::ACCESS,
        (_, RawPacket) | (QpState::ReadyToReceive, Ud) => Mask::empty(),
        (QpState::ReadyToReceive, Rc | XrcTarget) => path | Mask::RESPONDER_DEPTH | Mask::RNR_TIMER,
        (QpState::ReadyToReceive, DcInitiator) => Mask::ADDRESS | Mask::MTU,
        (QpState::ReadyToReceive, _) => path,
        (QpState::ReadyToSend, Rc | XrcInitiator | DcInitiator) => {
            Mask::SEND_PSN | Mask::ACK_TIMEOUT | retries
        }
        (QpState::ReadyToSend, XrcTarget) => Mask::SEND_PSN | Mask::ACK_TIMEOUT,
        (QpState::ReadyToSend, _) => Mask::SEND_PSN,
        _ => Mask::empty(),
    }
}

/// How many of INIT, RTR and RTS lie on the way to `state`.
fn steps_to(state: QpState) -> u8 {
    match state {
        QpState::Reset => 0,
        QpState::Init => 1,
        QpState::ReadyToReceive => 2,
        _ => 3,
    }
}

/// Finds what the kernel disliked about a transition, as far as the state table tells.
fn diagnose(qp_type: QpType, from: QpState, to: QpState, given: Mask) -> Result<()> {
    use QpState::{Error as Failed, Init, ReadyToReceive, ReadyToSend, Reset};
    use QpState::{SendQueueDrained, SendQueueError};
    let setup = required(qp_type, Init);
    let sending = (setup & (Mask::ACCESS | Mask::QUEUE_KEY))
        | (required(qp_type, ReadyToReceive) & Mask::RNR_TIMER);
    let none = Mask::empty();
    let (needed, optional) = match (from, to) {
        (Reset, Init) => (setup, none),
        (Init, Init) => (none, setup),
        (Init, ReadyToReceive) => (required(qp_type, to), setup - Mask::PORT),
        (ReadyToReceive, ReadyToSend) => (required(qp_type, to), sending),
        (ReadyToSend | SendQueueDrained | SendQueueError, ReadyToSend) => (none, sending),
        (ReadyToSend, SendQueueDrained) => (none, Mask::NOTIFY_WHEN_DRAINED),
        (SendQueueDrained, SendQueueDrained) => (none, Mask::all()),
        (_, Reset) => (none, none),
        (_, Failed) if from != Reset => (none, none),
        _ => {
            let needed = match to {
                Init => Reset,
                ReadyToReceive | Failed => Init,
                ReadyToSend => ReadyToReceive,
                _ => ReadyToSend,
            };
            return Err(Error::WrongState {
                operation: to.entering(),
                state: from,
                needed,
            });
        }
    };
    let surplus = given - needed - optional - Mask::STATE;
    for (mask, problem) in [(needed - given, "lack"), (surplus, "must not have")] {
        if !mask.is_empty() {
            let names: Vec<_> = mask
                .iter_names()
                .map(|(name, _)| name.to_lowercase())
                .collect();
            let names = names.join(", ");
            let reason = format!("for {qp_type} from {from} to {to} {problem} {names}");
            return Err(Error::invalid(MODIFY, "the attributes", reason));
        }
    }
    Ok(())
}

/// The command for `attributes`, with a mask bit for exactly the fields that are set.
pub(super) fn encode(attributes: &QpAttributes) -> abi::ModifyQp {
    let mut command = abi::ModifyQp::default();
    macro_rules! fields {
        ($($field:ident, $bit:ident, $target:ident = $encode:expr;)*) => {$(
            if let Some($field) = attributes.$field {
                command.attr_mask |= Mask::$bit.bits();
                command.$target = $encode;
            }
        )*};
    }
    fields! {
        state, STATE, qp_state = state.code();
        notify_when_drained, NOTIFY_WHEN_DRAINED, en_sqd_async_notify = notify_when_drained.into();
        access, ACCESS, qp_access_flags = (access - Access::RELAXED_ORDERING).bits();
        partition_index, PARTITION_INDEX, pkey_index = partition_index;
        port, PORT, port_num = port.get();
        queue_key, QUEUE_KEY, qkey = queue_key.get();
        address, ADDRESS, dest = address.to_destination();
        mtu, MTU, path_mtu = mtu.code();
        ack_timeout, ACK_TIMEOUT, timeout = ack_timeout.code();
        retry_count, RETRY_COUNT, retry_cnt = retry_count;
        rnr_retry, RNR_RETRY, rnr_retry = rnr_retry.code();
        receive_psn, RECEIVE_PSN, rq_psn = receive_psn.get();
        initiator_depth, INITIATOR_DEPTH, max_rd_atomic = initiator_depth;
        rnr_timer, RNR_TIMER, min_rnr_timer = rnr_timer.code();
        send_psn, SEND_PSN, sq_psn = send_psn.get();
        responder_depth, RESPONDER_DEPTH, max_dest_rd_atomic = responder_depth;
        remote_qp, REMOTE_QP, dest_qp_num = remote_qp.get();
    }
    command
}

/// The attributes of `raw` that `mask` names. A code that means nothing gives `None`.
pub(super) fn decode(raw: &abi::ModifyQp, mask: Mask) -> QpAttributes {
    let has = |bit| mask.contains(bit);
    QpAttributes {
        state: QpState::from_code(raw.qp_state).filter(|_| has(Mask::STATE)),
        notify_when_drained: None,
        access: has(Mask::ACCESS).then_some(Access::from_bits_truncate(raw.qp_access_flags)),
        partition_index: has(Mask::PARTITION_INDEX).then_some(raw.pkey_index),
        port: has(Mask::PORT).then_some(PortNumber::new(raw.port_num)),
        queue_key: has(Mask::QUEUE_KEY).then_some(QueueKey::new(raw.qkey)),
        address: has(Mask::ADDRESS).then(|| AddressAttributes::from_destination(&raw.dest)),
        mtu: Mtu::from_code(raw.path_mtu).filter(|_| has(Mask::MTU)),
        ack_timeout: AckTimeout::from_code(raw.timeout).filter(|_| has(Mask::ACK_TIMEOUT)),
        retry_count: has(Mask::RETRY_COUNT).then_some(raw.retry_cnt),
        rnr_retry: has(Mask::RNR_RETRY).then_some(RnrRetry::from_code(raw.rnr_retry)),
        receive_psn: has(Mask::RECEIVE_PSN).then_some(Psn::new(raw.rq_psn)),
        initiator_depth: has(Mask::INITIATOR_DEPTH).then_some(raw.max_rd_atomic),
        rnr_timer: RnrTimer::from_code(raw.min_rnr_timer).filter(|_| has(Mask::RNR_TIMER)),
        send_psn: has(Mask::SEND_PSN).then_some(Psn::new(raw.sq_psn)),
        responder_depth: has(Mask::RESPONDER_DEPTH).then_some(raw.max_dest_rd_atomic),
        remote_qp: has(Mask::REMOTE_QP).then_some(QpNumber::new(raw.dest_qp_num)),
    }
}

impl KernelQp {
    /// Applies the fields that are set. A refusal names the wrong state or the fields at fault.
    pub(crate) fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        let qp_handle = self.object.live_handle(MODIFY)?;
        self.check_ranges(attributes)?;
        let mut request = abi::ModifyQp {
            qp_handle,
            ..encode(attributes)
        };
        if request.pkey_index == QpAttributes::FIRST_FULL_MEMBER {
            self.context().check_owner(MODIFY)?;
            let port = attributes.port.unwrap_or_default();
            request.pkey_index = self.context().full_member_partition(port)?;
        }
        tracing::debug!(qp = %self.number, ?attributes, "modifying a QP");
        let operation = attributes.state.map_or(MODIFY, QpState::entering);
        let result = self.modify_with_ece(operation, request).unwrap_or_else(|| {
            (self.context()).run(operation, Command::plain(command::MODIFY_QP, &request))
        });
        match result.as_ref().map_err(Error::errno) {
            Err(Some(libc::EPERM)) if request.qkey >> 31 != 0 => {
                let reason = "has its top bit set, which needs CAP_NET_RAW";
                return Err(Error::invalid(operation, "queue_key", reason));
            }
            Err(Some(libc::EINVAL | libc::ENODATA)) => {
                let from = self.state()?;
                let given = Mask::from_bits_truncate(request.attr_mask);
                diagnose(self.qp_type, from, attributes.state.unwrap_or(from), given)?;
                if attributes.state == Some(QpState::SendQueueDrained) {
                    let why = "Linux's mlx5 driver has no way into it; call `QueuePair::drain`";
                    return Err(Error::unsupported("the SQD state", why));
                }
                if let Some(address) = &attributes.address {
                    self.context().diagnose_address(operation, address)?;
                }
            }
            Ok(()) => {
                if let Some(state) = attributes.state.filter(|&it| it != QpState::Error) {
                    self.steps_taken.store(steps_to(state), Ordering::Relaxed);
                }
            }
            Err(_) => {}
        }
        result
    }

    /// Moves a QP on an SRQ to the error state, in which it completes the receive that it is filling.
    /// It says whether to wait until it [has left](Self::has_left_srq).
    pub(crate) fn leave_srq(&self) -> bool {
        let steps_taken = self.steps_taken.load(Ordering::Relaxed);
        // Any of a target's handles may have connected it.
        let target_state = (self.qp_type == QpType::XrcTarget)
            .then(|| self.state().ok())
            .flatten();
        let may_have_run = steps_taken >= steps_to(QpState::ReadyToReceive)
            || target_state.is_some_and(|it| steps_to(it) > 1);
        // Another handle's reset may have left its event here, which is not this failure's.
        if target_state.is_some_and(|it| it != QpState::Error) {
            self.has_left_srq();
        }
        // A datagram is one packet, so it is never left half way.
        may_have_run
            && self
                .modify(&QpAttributes::for_state(QpState::Error))
                .is_ok()
            && self.qp_type != QpType::Ud
    }

    pub(crate) fn has_left_srq(&self) -> bool {
        self.object.has_reached_last_receive()
    }

    /// The event that put it in the error state, if one has been read.
    pub(crate) fn fault(&self) -> Option<AsyncEvent> {
        self.object.with_fault(|fault| *fault)
    }

    pub(crate) fn forget_fault(&self) {
        // An event that is still with the kernel is an old one too. A dead device shows elsewhere.
        let _ = self.context().check_health(drop);
        self.object.with_fault(Option::take);
    }

    pub(super) fn check_ranges(&self, attributes: &QpAttributes) -> Result<()> {
        let context = self.context();
        let card = context.capabilities();
        let rnr_retry = match attributes.rnr_retry {
            Some(RnrRetry::Times(times)) => Some(times),
            _ => None,
        };
        for (field, value, limit) in [
            ("retry_count", attributes.retry_count, 7),
            ("rnr_retry", rnr_retry, 6),
            (
                "initiator_depth",
                attributes.initiator_depth,
                card.max_initiator_depth,
            ),
            (
                "responder_depth",
                attributes.responder_depth,
                card.max_responder_depth,
            ),
        ] {
            Error::check_limit(MODIFY, field, value.unwrap_or(0), limit)?;
        }
        let remote_qp = attributes.remote_qp.map_or(0, QpNumber::get);
        Error::check_limit(MODIFY, "remote_qp", remote_qp, 0xFF_FFFF)?;
        attributes
            .port
            .map_or(Ok(()), |port| context.check_port(MODIFY, port))?;
        attributes
            .address
            .map_or(Ok(()), |address| context.check_address(MODIFY, &address))
    }

    /// The card's view of the state.
    pub(crate) fn state(&self) -> Result<QpState> {
        let unknown = || Error::unsupported("the QP's state", "the kernel gave an unknown code");
        self.query()?.state.ok_or_else(unknown)
    }

    /// The live attributes. Those that the QP's type lacks, or that its state has not set yet,
    /// are `None`.
    pub(crate) fn query(&self) -> Result<QpAttributes> {
        const OPERATION: &str = "query a QP";
        let qp_handle = self.object.live_handle(OPERATION)?;
        let attr_mask = (Mask::all() - Mask::NOTIFY_WHEN_DRAINED).bits();
        let request = abi::QueryQp {
            response: 0,
            qp_handle,
            attr_mask,
        };
        let mut raw = abi::QueryQpResponse::default();
        let command = Command::plain(command::QUERY_QP, &request).response(&mut raw);
        self.context().run(OPERATION, command)?;
        let steps_taken = match QpState::from_code(raw.qp_state) {
            // The card may still hold what an earlier connection set.
            Some(QpState::Error) if self.qp_type != QpType::XrcTarget => {
                self.steps_taken.load(Ordering::Relaxed)
            }
            // Any of a target's handles may have moved it, so only the card knows if it had a peer.
            Some(QpState::Error) if raw.dest_qp_num == 0 => 1,
            state => state.map_or(0, steps_to),
        };
        let steps = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        let mask = steps[..steps_taken.into()]
            .iter()
            .map(|&state| required(self.qp_type, state));
        let fields = abi::ModifyQp {
            dest: raw.dest,
            qkey: raw.qkey,
            rq_psn: raw.rq_psn,
            sq_psn: raw.sq_psn,
            dest_qp_num: raw.dest_qp_num,
            qp_access_flags: raw.qp_access_flags,
            pkey_index: raw.pkey_index,
            qp_state: raw.qp_state,
            path_mtu: raw.path_mtu,
            max_rd_atomic: raw.max_rd_atomic,
            max_dest_rd_atomic: raw.max_dest_rd_atomic,
            min_rnr_timer: raw.min_rnr_timer,
            port_num: raw.port_num,
            timeout: raw.timeout,
            retry_cnt: raw.retry_cnt,
            rnr_retry: raw.rnr_retry,
            ..Default::default()
        };
        let attributes = decode(&fields, mask.collect::<Mask>() | Mask::STATE);
        tracing::debug!(qp = %self.number, ?attributes, "queried a QP");
        Ok(attributes)
    }
}
