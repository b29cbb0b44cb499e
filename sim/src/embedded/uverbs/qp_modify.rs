//! QP state transitions.

use zerocopy::FromZeros;

use super::Session;
use super::abi::{AccessBits, Mlx5ModifyQp, ModifyQp, ModifyQpEx, QpMask};
use super::dc::initiator_masks;
use super::qp_create::EthernetQueues;
use super::qp_request::{CreateFlags, QpType};
use super::write::{Buffers, Call};
use crate::card::{Address, QpChanges, QpNumber, QpState, QueueState};
use crate::embedded::caller::cleared_from;
use crate::embedded::errno::*;
use crate::embedded::identity::PKEYS;

/// The states, by the kernel's numbers.
pub(super) const STATES: [QpState; 7] = [
    QpState::Reset,
    QpState::Init,
    QpState::Rtr,
    QpState::Rts,
    QpState::Sqd,
    QpState::SqError,
    QpState::Error,
];

const SEQUENCE_MASK: u32 = 0xff_ffff;

/// The attributes that a transition needs and those that it may also have, or `None` if it cannot be made.
///
/// The verbs core allows the drained state too, but `mlx5_ib` then refuses it with the same errno.
fn transition_masks(kind: QpType, from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpState::*;
    if kind == QpType::DcInitiator {
        return initiator_masks(from, to);
    }
    let none = QpMask::empty();
    let when = |condition: bool, mask: QpMask| if condition { mask } else { none };
    let (raw, datagram) = (kind == QpType::RawPacket, kind == QpType::Ud);
    let connected = !raw && !datagram;
    let requests = matches!(kind, QpType::Rc | QpType::XrcInitiator);
    let responds = matches!(kind, QpType::Rc | QpType::XrcTarget);
    let rights = when(datagram, QpMask::QKEY) | when(connected, QpMask::ACCESS);
    let while_sending = rights
        | if raw {
            QpMask::RATE_LIMIT
        } else {
            QpMask::CURRENT_STATE
        }
        | when(connected, QpMask::ALT_PATH | QpMask::MIGRATION_STATE)
        | when(responds, QpMask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (QpMask::PORT | when(!raw, QpMask::PKEY_INDEX) | rights, none),
        (Init, Init) => (none, when(!raw, QpMask::PKEY_INDEX | QpMask::PORT) | rights),
        (Init, Rtr) => (
            when(
                connected,
                QpMask::PATH | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN,
            ) | when(responds, QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER),
            when(!raw, QpMask::PKEY_INDEX) | rights | when(connected, QpMask::ALT_PATH),
        ),
        (Rtr, Rts) => (
            when(!raw, QpMask::SQ_PSN)
                | when(requests || responds, QpMask::TIMEOUT)
                | when(
                    requests,
                    QpMask::RETRY_COUNT | QpMask::RNR_RETRY | QpMask::MAX_RD_ATOMIC,
                ),
            while_sending,
        ),
        (Rts, Rts) => (none, while_sending),
        (SqError, Rts) => (
            none,
            when(
                datagram || kind == QpType::Uc,
                QpMask::CURRENT_STATE | rights,
            ),
        ),
        _ => return None,
    })
}

pub(super) fn modify_plain(session: &mut Session<'_>, call: &Call) -> Result {
    let base: ModifyQp = session.request(call)?;
    require(base.mask & QpMask::RATE_LIMIT.bits() == 0, EOPNOTSUPP)?;
    modify(
        session,
        &ModifyQpEx {
            base,
            ..ModifyQpEx::new_zeroed()
        },
        &call.driver,
    )
}

pub(super) fn modify_extended(session: &mut Session<'_>, call: &Call) -> Result {
    let command = session.request(call)?;
    modify(session, &command, &call.driver)?;
    call.core.fill(&[0, call.core.out_len.min(8) as u32])
}

fn modify(session: &mut Session<'_>, extended: &ModifyQpEx, driver: &Buffers) -> Result {
    let command = &extended.base;
    let mask = QpMask::from_bits(command.mask).ok_or(EOPNOTSUPP)?;
    let net_raw = session.device.net_raw;
    let (number, qp) = session.find_qp(command.handle)?;
    let state = |flag, code: u8, otherwise| {
        if mask.contains(flag) {
            STATES.get(usize::from(code)).copied().ok_or(EINVAL)
        } else {
            Ok(otherwise)
        }
    };
    let from = state(QpMask::CURRENT_STATE, command.current_state, qp.state)?;
    let to = state(QpMask::STATE, command.state, from)?;
    let mask = check_ports(command, mask, qp.port)?;
    // A queue key with its top bit set is a privileged one.
    require(
        !mask.contains(QpMask::QKEY) || command.qkey >> 31 == 0 || net_raw,
        EPERM,
    )?;
    let (kind, flags, ethernet) = (qp.kind, qp.flags, qp.ethernet);
    let mask = mask.difference(match kind {
        QpType::XrcInitiator => QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER,
        QpType::XrcTarget => QpMask::MAX_RD_ATOMIC | QpMask::RETRY_COUNT | QpMask::RNR_RETRY,
        _ => QpMask::empty(),
    });
    let address = mask
        .contains(QpMask::PATH)
        .then(|| match kind {
            QpType::DcInitiator | QpType::DcTarget => session.local_address(command),
            _ => session.resolve(&command.dest.into()),
        })
        .transpose()?;
    if mask.contains(QpMask::ALT_PATH) {
        require(!session.device.identity.ethernet, EINVAL)?;
        session.resolve(&command.alt_dest.into())?;
    }
    let ece = check_driver_data(session, driver)?;
    if kind == QpType::DcTarget {
        return session.modify_dc_target(number, command, mask, address, driver);
    }
    if flags.contains(CreateFlags::SOURCE_QPN) {
        require(
            (QpMask::STATE | QpMask::CURRENT_STATE).contains(mask),
            EINVAL,
        )?;
        transition_masks(kind, from, to).ok_or(EINVAL)?;
    } else {
        let (needed, optional) = transition_masks(kind, from, to).ok_or(EINVAL)?;
        require(
            mask.contains(needed) && (needed | optional | QpMask::STATE).contains(mask),
            EINVAL,
        )?;
    }
    let changes = changes(session, number, command, mask, address)?;
    if (from, to) == (QpState::Reset, QpState::Reset) {
        return Ok(());
    }

    if let Some(queues) = ethernet {
        // The card has no packet pacing.
        require(
            !mask.contains(QpMask::RATE_LIMIT) || extended.rate_limit == 0,
            EINVAL,
        )?;
        move_ethernet_queues(session, queues, from, to)?;
    } else {
        // The firmware has a command for each transition, and refuses one that does not start from the QP's true state.
        require(
            matches!(to, QpState::Reset | QpState::Error)
                || session.network.true_qp_state(number)? == from,
            EINVAL,
        )?;
        let counters = (from == QpState::Reset).then_some(Some(session.device.counters));
        let mtu = if kind == QpType::Ud && to == QpState::Rtr {
            Some(4096)
        } else {
            changes.mtu
        };
        session.network.modify_qp(
            number,
            to,
            &QpChanges {
                counters,
                mtu,
                ..changes
            },
        )?;
        if driver.out_len >= 16 {
            driver.put(&[16, 0, session.device.profile.ece_at_modification(ece), 0])?;
        }
    }
    let infiniband = !session.device.identity.ethernet;
    let qp = session.qp(number)?;
    qp.state = to;
    if mask.contains(QpMask::ACCESS) {
        qp.access = AccessBits::from_bits_truncate(command.access);
    }
    if mask.contains(QpMask::MAX_DEST_RD_ATOMIC) {
        qp.responder_depth = command.max_dest_rd_atomic;
    }
    if mask.contains(QpMask::PATH) || to == QpState::Reset {
        qp.path_bits = if infiniband && to != QpState::Reset {
            command.dest.path_bits & 0x7f
        } else {
            0
        };
    }
    if mask.contains(QpMask::PORT) {
        qp.port = 1;
    }
    Ok(())
}

/// Returns the mask, to which a new path outside the move to RTR adds the port.
fn check_ports(command: &ModifyQp, mut mask: QpMask, current_port: u8) -> Result<QpMask> {
    require(!mask.contains(QpMask::PORT) || command.port == 1, EINVAL)?;
    require(
        !mask.contains(QpMask::ALT_PATH) || (command.alt_port, command.alt_dest.port) == (1, 1),
        EINVAL,
    )?;
    if mask.contains(QpMask::PATH) {
        require(command.dest.port == 1, EINVAL)?;
        if mask.contains(QpMask::STATE)
            && STATES.get(usize::from(command.state)) == Some(&QpState::Rtr)
        {
            require(current_port == 1, EINVAL)?;
        } else {
            mask |= QpMask::PORT;
        }
    }
    Ok(mask)
}

/// Returns the ECE options that it asks for.
fn check_driver_data(session: &mut Session<'_>, driver: &Buffers) -> Result<u32> {
    if driver.input.is_empty() {
        return Ok(0);
    }
    require(driver.input.len() >= size_of::<Mlx5ModifyQp>(), EINVAL)?;
    let data: Mlx5ModifyQp = session.decode(driver);
    require(
        cleared_from(&driver.input, size_of::<Mlx5ModifyQp>())
            && data.comp_mask == 0
            && data.reserved == 0,
        EOPNOTSUPP,
    )?;
    Ok(data.ece)
}

/// The attributes for the card. Values that are too wide for the firmware's fields are cut, as the kernel cuts them.
fn changes(
    session: &mut Session<'_>,
    number: QpNumber,
    command: &ModifyQp,
    mask: QpMask,
    address: Option<Address>,
) -> Result<QpChanges> {
    let has = |flag| mask.contains(flag);
    let deepest = 1u32 << session.device.profile.limits.log_read_depth;
    let log_depth = |flag, depth: u8| -> Result<_> {
        require(!has(flag) || u32::from(depth) <= deepest, EINVAL)?;
        Ok(has(flag).then(|| u32::from(depth).next_power_of_two().ilog2() as u8))
    };
    require(
        !has(QpMask::PKEY_INDEX) || command.pkey_index < PKEYS,
        EINVAL,
    )?;
    require(
        !has(QpMask::PATH_MTU) || (1..=5).contains(&command.path_mtu),
        EINVAL,
    )?;
    let qp = session.qp(number)?;
    let mut access = if has(QpMask::ACCESS) {
        AccessBits::from_bits_truncate(command.access)
    } else {
        qp.access
    };
    access.remove(AccessBits::LOCAL_WRITE);
    // A responder with no room for reads and atomics loses the right to serve them, silently.
    if (if has(QpMask::MAX_DEST_RD_ATOMIC) {
        command.max_dest_rd_atomic
    } else {
        qp.responder_depth
    }) == 0
    {
        access &= AccessBits::REMOTE_WRITE;
    }
    Ok(QpChanges {
        access: mask
            .intersects(QpMask::ACCESS | QpMask::MAX_DEST_RD_ATOMIC)
            .then(|| access.for_card()),
        pkey_index: has(QpMask::PKEY_INDEX).then_some(command.pkey_index),
        qkey: has(QpMask::QKEY).then_some(command.qkey),
        address,
        remote_qp: has(QpMask::DEST_QPN).then_some(command.dest_qpn & SEQUENCE_MASK),
        mtu: has(QpMask::PATH_MTU).then(|| 128 << command.path_mtu),
        send_psn: has(QpMask::SQ_PSN).then_some(command.sq_psn & SEQUENCE_MASK),
        receive_psn: has(QpMask::RQ_PSN).then_some(command.rq_psn & SEQUENCE_MASK),
        timeout: has(QpMask::TIMEOUT).then_some(command.timeout & 31),
        retry_count: has(QpMask::RETRY_COUNT).then_some(command.retry_count & 7),
        rnr_retry: has(QpMask::RNR_RETRY).then_some(command.rnr_retry & 7),
        min_rnr_timer: has(QpMask::MIN_RNR_TIMER).then_some(command.min_rnr_timer & 31),
        log_initiator_depth: log_depth(QpMask::MAX_RD_ATOMIC, command.max_rd_atomic)?,
        log_responder_depth: log_depth(QpMask::MAX_DEST_RD_ATOMIC, command.max_dest_rd_atomic)?,
        ..QpChanges::default()
    })
}

/// The receive queue starts at INIT, which is why a driver withholds its record until RTR, and the send queue at RTS.
fn move_ethernet_queues(
    session: &mut Session<'_>,
    queues: EthernetQueues,
    from: QpState,
    to: QpState,
) -> Result {
    let (receive, send) = match (from, to) {
        (_, QpState::Reset) => (Some(QueueState::Reset), Some(QueueState::Reset)),
        (_, QpState::Error) => (Some(QueueState::Error), Some(QueueState::Error)),
        (QpState::Reset, _) => (Some(QueueState::Ready), None),
        (QpState::Rtr | QpState::Rts, _) => (None, Some(QueueState::Ready)),
        (QpState::Init, _) => (None, None),
        _ => return Err(EINVAL),
    };
    for (queue, state) in [queues.receive.zip(receive), queues.send.zip(send)]
        .into_iter()
        .flatten()
    {
        if session.network.queue_state(queue)? != state {
            session.network.set_queue_state(queue, state)?;
        }
    }
    Ok(())
}
