//! Shared receive queues: basic, XRC and tag-matching.

use std::mem::offset_of;

use super::Session;
use super::abi::{
    CreateSrq, CreateXsrq, HandleWithResponse, Mlx5CreateSrq, ModifySrq, QuerySrqResponse,
    SrqResponse,
};
use super::ioctl::Attributes;
use super::methods::create_srq;
use super::object::{Body, Kind, Resource, Srq, ring};
use super::write::{Buffers, Call};
use crate::card::{Region, SrqConfig, SrqKind};
use crate::embedded::caller::cleared_from;
use crate::embedded::errno::*;
use crate::embedded::events::{ChannelId, Source, Subscription};
use crate::embedded::inspect::QueueMemory;

const BASIC: u32 = 0;
const XRC: u32 = 1;
const TAG_MATCHING: u32 = 2;
const SEGMENT: u32 = 16;

pub(super) fn create_plain(session: &mut Session<'_>, call: &Call) -> Result {
    let CreateSrq {
        response,
        user_handle,
        pd,
        max_wr,
        max_sge,
        limit,
    } = session.request(call)?;
    let command = CreateXsrq {
        response,
        user_handle,
        kind: BASIC,
        pd,
        max_wr,
        max_sge,
        limit,
        max_tags: 0,
        xrcd: 0,
        cq: 0,
    };
    call.core
        .fill(&create(session, &command, None, &call.driver)?)
}

pub(super) fn create_typed(session: &mut Session<'_>, call: &Call) -> Result {
    let command = session.request(call)?;
    call.core
        .fill(&create(session, &command, None, &call.driver)?)
}

pub(super) fn create_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let kind = attributes.constant(create_srq::TYPE)?;
    require(kind <= TAG_MATCHING, EINVAL)?;
    let handle = |id, needed: bool| {
        if needed {
            attributes.handle(id).ok_or(ENOENT)
        } else {
            Ok(0)
        }
    };
    let command = CreateXsrq {
        response: 0,
        user_handle: attributes.value(create_srq::USER_HANDLE)?,
        kind,
        pd: handle(create_srq::PD, true)?,
        max_wr: attributes.value(create_srq::MAX_WR)?,
        max_sge: attributes.value(create_srq::MAX_SGE)?,
        limit: attributes.value(create_srq::LIMIT)?,
        max_tags: if kind == TAG_MATCHING {
            attributes.value(create_srq::MAX_TAGS)?
        } else {
            0
        },
        xrcd: handle(create_srq::XRCD, kind == XRC)?,
        cq: handle(create_srq::CQ, kind != BASIC)?,
    };
    session.notes.add(&command);
    let response = create(
        session,
        &command,
        attributes.channel(create_srq::EVENTS),
        &attributes.driver_data(),
    )?;
    attributes.put(create_srq::GRANTED_WR, &response.max_wr)?;
    attributes.put(create_srq::GRANTED_SGE, &response.max_sge)?;
    if kind == XRC {
        require(attributes.has(create_srq::NUMBER), ENOENT)?;
        attributes.put(create_srq::NUMBER, &response.number)
    } else {
        Ok(())
    }
}

/// The limit in the command is ignored, as `mlx5_ib` ignores it: only a modification arms the queue.
fn create(
    session: &mut Session<'_>,
    command: &CreateXsrq,
    events: Option<ChannelId>,
    driver: &Buffers,
) -> Result<SrqResponse> {
    let handle = session.new_handle()?;
    let domain = (command.kind == XRC)
        .then(|| session.parent_xrcd(command.xrcd).map_err(|_| EINVAL))
        .transpose()?;
    let cq = matches!(command.kind, XRC | TAG_MATCHING)
        .then(|| session.parent_cq(command.cq))
        .transpose()?;
    let pd = session.parent_pd(command.pd)?;
    require(command.kind <= TAG_MATCHING, EOPNOTSUPP)?;
    let limits = session.device.profile.limits;
    require(
        command.max_wr < 1 << limits.log_srq_size
            && command.max_sge <= u32::from(limits.receive_wqe_size) / SEGMENT,
        EINVAL,
    )?;
    let entries = (command.max_wr + 1).next_power_of_two();
    let stride = (SEGMENT + command.max_sge * SEGMENT)
        .next_power_of_two()
        .max(32);

    let data: Mlx5CreateSrq = session.decode(driver);
    require(
        data.reserved0 == 0
            && data.reserved1 == 0
            && cleared_from(&driver.input, size_of::<Mlx5CreateSrq>()),
        EINVAL,
    )?;
    let given_index =
        (driver.input.len() >= offset_of!(Mlx5CreateSrq, reserved1)).then_some(data.user_index);
    let user_index = cq
        .map(|_| session.context()?.user_index(given_index))
        .transpose()?;
    let len = u64::from(entries) * u64::from(stride);
    session.pin_ring(driver.caller, data.buffer, len, false)?;
    session.pin_record(driver.caller, data.record)?;

    let kind = match (cq.zip(user_index), domain) {
        (None, _) => SrqKind::Basic,
        (Some((cq, user_index)), Some(domain)) => SrqKind::Xrc {
            domain,
            cq: cq.number,
            user_index,
        },
        (Some((cq, user_index)), None) => {
            let log_list_size = command
                .max_tags
                .checked_ilog2()
                .map_or(0, |log| log as u8 + 1);
            require(
                session
                    .device
                    .profile
                    .log_tag_list_size
                    .is_some_and(|most| log_list_size <= most),
                EINVAL,
            )?;
            SrqKind::TagMatching {
                cq: cq.number,
                user_index,
                log_list_size,
            }
        }
    };
    let config = SrqConfig {
        kind,
        pd,
        ring: Region::Range {
            address: data.buffer,
            len,
        },
        log_size: entries.ilog2() as u8,
        log_stride: stride.ilog2() as u8,
        record: data.record,
    };
    let number = session.network.create_srq(session.device.card, config)?;
    session.acquired.push(Resource::Srq(number));
    session.subscribe(
        Source::Srq(number),
        Subscription {
            user_handle: command.user_handle,
            asynchronous: events,
            completions: None,
        },
    );
    let memory = QueueMemory {
        number: number.0,
        user_index,
        ring: ring(data.buffer, entries, stride),
        send_ring: None,
        record: Some(data.record as usize),
        uar: None,
    };
    session.describe(Source::Srq(number), memory);
    session.created = Some(Body::Srq(Srq {
        number,
        kind,
        entries,
        max_sge: command.max_sge,
    }));
    driver.put(&[number.0, 0])?;
    Ok(SrqResponse {
        handle,
        max_wr: entries - 1,
        max_sge: command.max_sge,
        number: if domain.is_some() { number.0 } else { 0 },
    })
}

fn find(session: &Session<'_>, handle: u32) -> Result<Srq> {
    let Body::Srq(srq) = session.find(handle, Kind::Srq)? else {
        return Err(EINVAL);
    };
    Ok(srq)
}

pub(super) fn modify(session: &mut Session<'_>, call: &Call) -> Result {
    const RESIZE: u32 = 1;
    const LIMIT: u32 = 2;
    let command: ModifySrq = session.request(call)?;
    let srq = find(session, command.handle)?;
    require(command.mask & RESIZE == 0, EINVAL)?;
    if command.mask & LIMIT != 0 {
        require(command.limit < srq.entries, EINVAL)?;
        session.network.arm_srq(srq.number, command.limit as u16)?;
    }
    Ok(())
}

pub(super) fn query(session: &mut Session<'_>, call: &Call) -> Result {
    let HandleWithResponse { handle, .. } = session.request(call)?;
    let srq = find(session, handle)?;
    let limit = session.network.query_srq(srq.number)?.limit.into();
    call.core.fill(&QuerySrqResponse {
        max_wr: srq.entries - 1,
        max_sge: srq.max_sge,
        limit,
        reserved: 0,
    })
}
