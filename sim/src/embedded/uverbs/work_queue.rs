//! Receive work queues (WQs), their indirection tables, and the RSS QPs that name a table.

use std::mem::offset_of;

use zerocopy::FromZeros;

use super::Session;
use super::abi::{HandleOnly, Mlx5QpResponse};
use super::ioctl::Attributes;
use super::methods::create_wq;
use super::object::{Body, IndirectionTable, Kind, Resource, ring};
use super::qp_request::{CreateFlags, QpRequest, QpType};
use super::write::{Buffers, Call};
use crate::card::{
    EthernetFeatures, HashedFields, Layer3, Layer4, QpNumber, QueueState, Region, RqConfig,
    RqOptions, RssConfig, Strides, TirConfig, TirTarget,
};
use crate::embedded::caller::{cleared_from, layouts, zero_extended};
use crate::embedded::errno::*;
use crate::embedded::events::{Source, Subscription};
use crate::embedded::inspect::QueueMemory;

layouts! {
    CreateWq { comp_mask: u32, kind: u32, user_handle: u64, pd: u32, cq: u32, max_wr: u32, max_sge: u32, flags: u32, reserved: u32 }
    WqResponse { comp_mask: u32, response_length: u32, handle: u32, max_wr: u32, max_sge: u32, number: u32 }
    Mlx5CreateWq {
        buffer: u64, record: u64, entries: u32, shift: u32, user_index: u32, flags: u32, comp_mask: u32,
        log_stride_size: u32, log_strides: u32, two_byte_shift: u32,
    }
    ModifyWq { mask: u32, handle: u32, state: u32, current_state: u32, flags: u32, flags_mask: u32 }
    MaskedHandle { comp_mask: u32, handle: u32 }
    DestroyWqResponse { comp_mask: u32, response_length: u32, events_read: u32, reserved: u32 }
    CreateTable { comp_mask: u32, log_size: u32 }
    TableResponse { comp_mask: u32, response_length: u32, handle: u32, number: u32 }
    Mlx5CreateRssQp { fields: u64, function: u8, key_len: u8, reserved: [u8; 6], key: [u8; 128], comp_mask: u32, flags: u32 }
}

/// The most entries of an indirection table, as the card reports it.
pub(super) const LOG_MAX_TABLE: u32 = 11;
pub(super) const TOEPLITZ: u8 = 1;
const RECEIVE_QUEUE: u32 = 0;
/// The driver's response to a WQ or a table: its own length, of four bytes, in a room of eight.
const DRIVER_RESPONSE: u32 = 4;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct WqFlags: u32 {
        const STRIP_VLAN = 1;
        const SCATTER_FCS = 1 << 1;
        const DELAY_DROP = 1 << 2;
        const END_PADDING = 1 << 3;
    }

    /// The fields that an RSS QP hashes. In each pair the lower bit is the source.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct HashMask: u64 {
        const IPV4 = 3;
        const IPV6 = 3 << 2;
        const TCP = 3 << 4;
        const UDP = 3 << 6;
        const INNER = 1 << 31;
    }
}

fn response_length<T>(call: &Call) -> u32 {
    call.core.out_len.min(size_of::<T>()) as u32
}

fn check_driver_room(driver: &Buffers) -> Result {
    require(!(1..8).contains(&driver.out_len), EINVAL)
}

pub(super) fn create_by_write(session: &mut Session<'_>, call: &Call) -> Result {
    let command: CreateWq = session.request(call)?;
    require(command.comp_mask == 0, EOPNOTSUPP)?;
    let handle = session.new_handle()?;
    let number = create(session, &command, Subscription::default(), &call.driver)?;
    call.core.fill(&WqResponse {
        comp_mask: 0,
        response_length: response_length::<WqResponse>(call),
        handle,
        max_wr: command.max_wr,
        max_sge: command.max_sge,
        number: number.0,
    })
}

pub(super) fn create_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let command = CreateWq {
        flags: attributes.flags(create_wq::OPTIONS, WqFlags::all().bits())?,
        kind: attributes.constant(create_wq::TYPE)?,
        user_handle: attributes.value(create_wq::USER_HANDLE)?,
        pd: attributes.handle(create_wq::PD).ok_or(ENOENT)?,
        cq: attributes.handle(create_wq::CQ).ok_or(ENOENT)?,
        max_wr: attributes.value(create_wq::MAX_WR)?,
        max_sge: attributes.value(create_wq::MAX_SGE)?,
        ..CreateWq::new_zeroed()
    };
    session.notes.add(&command);
    let events = Subscription {
        asynchronous: attributes.channel(create_wq::EVENTS),
        ..Subscription::default()
    };
    let number = create(session, &command, events, &attributes.driver_data())?;
    attributes.put(create_wq::GRANTED_WR, &command.max_wr)?;
    attributes.put(create_wq::GRANTED_SGE, &command.max_sge)?;
    attributes.put(create_wq::NUMBER, &number.0)
}

fn create(
    session: &mut Session<'_>,
    command: &CreateWq,
    events: Subscription,
    driver: &Buffers,
) -> Result<QpNumber> {
    let (pd, cq) = (
        session.parent_pd(command.pd)?,
        session.parent_cq(command.cq)?,
    );
    check_driver_room(driver)?;
    require(
        command.kind == RECEIVE_QUEUE
            && driver.input.len() >= offset_of!(Mlx5CreateWq, log_strides),
        EINVAL,
    )?;
    require(
        cleared_from(&driver.input, size_of::<Mlx5CreateWq>()),
        EOPNOTSUPP,
    )?;
    let data: Mlx5CreateWq = session.decode(driver);
    let profile = &session.device.profile;
    let strides = strides(&data, profile.ethernet())?;
    require(command.max_wr <= 1 << profile.limits.log_queue_size, EINVAL)?;
    let log_size = data.entries.checked_ilog2().ok_or(EINVAL)?;
    require(data.buffer != 0 && data.shift < 16, EINVAL)?;
    let len = u64::from(data.entries) << data.shift;
    session.pin_ring(driver.caller, data.buffer, len, false)?;
    session.pin_record(driver.caller, data.record)?;

    let flags = WqFlags::from_bits_truncate(command.flags);
    let ethernet = session.device.identity.ethernet;
    require(
        !cq.real_time || session.device.profile.real_time_clock,
        EOPNOTSUPP,
    )?;
    require(
        !flags.contains(WqFlags::DELAY_DROP)
            && (ethernet || !flags.intersects(WqFlags::STRIP_VLAN | WqFlags::SCATTER_FCS)),
        EOPNOTSUPP,
    )?;
    let config = RqConfig {
        pd,
        ring: Region::Range {
            address: data.buffer,
            len,
        },
        log_size: log_size as u8,
        log_stride: data.shift as u8,
        strides,
        record: data.record,
        cq: cq.number,
        user_index: data.user_index & 0xff_ffff,
        flush_in_error: true,
        options: RqOptions {
            scatter_fcs: flags.contains(WqFlags::SCATTER_FCS),
            strip_vlan: flags.contains(WqFlags::STRIP_VLAN),
            counters: Some(session.device.counters),
        },
    };
    let user_index = Some(config.user_index);
    let number = session.network.create_rq(session.device.card, config)?;
    session.acquired.push(Resource::EthernetQueue(number));
    let events = Subscription {
        user_handle: command.user_handle,
        ..events
    };
    session.subscribe(Source::Wq(number), events);
    let memory = QueueMemory {
        number: number.0,
        user_index,
        ring: ring(data.buffer, data.entries, 1 << data.shift),
        send_ring: None,
        record: Some(data.record as usize),
        uar: None,
    };
    session.describe(Source::Qp(number), memory);
    session.created = Some(Body::Wq(number));
    driver.put(&DRIVER_RESPONSE)?;
    Ok(number)
}

fn strides(data: &Mlx5CreateWq, features: EthernetFeatures) -> Result<Option<Strides>> {
    const STRIDING: u32 = 1;
    if data.comp_mask == 0 {
        return Ok(None);
    }
    require(
        data.comp_mask == STRIDING && features.contains(EthernetFeatures::STRIDING),
        EOPNOTSUPP,
    )?;
    // The card checks the same ranges as the kernel, with the same errno.
    Ok(Some(Strides {
        log_size: data.log_stride_size.try_into().map_err(|_| EINVAL)?,
        log_count: data.log_strides.try_into().map_err(|_| EINVAL)?,
        two_byte_shift: data.two_byte_shift != 0,
    }))
}

pub(super) fn modify(session: &mut Session<'_>, call: &Call) -> Result {
    const STATE: u32 = 1;
    const CURRENT_STATE: u32 = 1 << 1;
    const FLAGS: u32 = 1 << 2;
    const STATES: [QueueState; 3] = [QueueState::Reset, QueueState::Ready, QueueState::Error];
    let command: ModifyWq = session.request(call)?;
    require(
        (1..=STATE | CURRENT_STATE | FLAGS).contains(&command.mask),
        EINVAL,
    )?;
    let Body::Wq(queue) = session.find(command.handle, Kind::Wq)? else {
        return Err(EINVAL);
    };
    let named = |bit: u32, code: u32, otherwise| match command.mask & bit {
        0 => Ok(otherwise),
        _ => STATES.get(code as usize).copied().ok_or(EINVAL),
    };
    let from = named(
        CURRENT_STATE,
        command.current_state,
        session.network.queue_state(queue)?,
    )?;
    let to = named(STATE, command.state, from)?;
    require(call.driver.input.len() >= 8, EINVAL)?;
    require(cleared_from(&call.driver.input, 0), EOPNOTSUPP)?;
    let changed = match command.mask & FLAGS {
        0 => WqFlags::empty(),
        _ => WqFlags::from_bits_truncate(command.flags_mask),
    };
    let changes_vlan = changed.contains(WqFlags::STRIP_VLAN);
    require(
        !changed.contains(WqFlags::END_PADDING)
            && (session.device.identity.ethernet || !changes_vlan),
        EOPNOTSUPP,
    )?;
    session.network.set_queue_state(queue, to)?;
    if changes_vlan {
        session.network.rq_options(queue)?.strip_vlan =
            command.flags & WqFlags::STRIP_VLAN.bits() != 0;
    }
    Ok(())
}

fn handle_to_destroy(session: &mut Session<'_>, call: &Call) -> Result<u32> {
    let MaskedHandle { comp_mask, handle } = session.request(call)?;
    require(comp_mask == 0, EOPNOTSUPP)?;
    Ok(handle)
}

pub(super) fn destroy(session: &mut Session<'_>, call: &Call) -> Result {
    let handle = handle_to_destroy(session, call)?;
    call.core.fill(&DestroyWqResponse {
        comp_mask: 0,
        response_length: response_length::<DestroyWqResponse>(call),
        events_read: session.destroy(handle, Kind::Wq)?.asynchronous,
        reserved: 0,
    })
}

pub(super) fn create_table(session: &mut Session<'_>, call: &Call) -> Result {
    /// The uverbs core's own limit, which comes before the card's.
    const LOG_MAX_HANDLES: u32 = 13;
    require(call.core.input.len() >= size_of::<CreateTable>(), ENOSPC)?;
    let command: CreateTable = session.decode(&call.core);
    require(command.comp_mask == 0, EOPNOTSUPP)?;
    require(command.log_size <= LOG_MAX_HANDLES, EINVAL)?;
    let (handles, rest) = call.core.input[size_of::<CreateTable>()..]
        .split_at_checked(size_of::<HandleOnly>() << command.log_size)
        .ok_or(ENOSPC)?;
    require(cleared_from(rest, 0), EOPNOTSUPP)?;
    let queues = handles
        .chunks(size_of::<HandleOnly>())
        .map(|handle| session.parent_wq(zero_extended(handle)))
        .collect::<Result<_>>()?;
    let handle = session.new_handle()?;
    require(cleared_from(&call.driver.input, 0), EOPNOTSUPP)?;
    require(command.log_size <= LOG_MAX_TABLE, EINVAL)?;
    check_driver_room(&call.driver)?;
    let number = session.network.create_rqt(session.device.card, queues)?;
    session.acquired.push(Resource::QueueTable(number));
    session.created = Some(Body::IndirectionTable(IndirectionTable {
        number,
        log_size: command.log_size,
    }));
    call.driver.put(&DRIVER_RESPONSE)?;
    call.core.fill(&TableResponse {
        comp_mask: 0,
        response_length: response_length::<TableResponse>(call),
        handle,
        number: number.0,
    })
}

pub(super) fn destroy_table(session: &mut Session<'_>, call: &Call) -> Result {
    let handle = handle_to_destroy(session, call)?;
    session.destroy(handle, Kind::IndirectionTable).map(drop)
}

impl Session<'_> {
    /// Creates a QP that is only a receive interface over `table`. It has no number and no states.
    pub(super) fn create_rss_qp(
        &mut self,
        request: &QpRequest,
        table: IndirectionTable,
        driver: &Buffers,
    ) -> Result {
        const UNICAST_LOOPBACK: u32 = 1 << 6;
        const MULTICAST_LOOPBACK: u32 = 1 << 7;
        let len = size_of::<Mlx5CreateRssQp>();
        require(
            request.kind == QpType::RawPacket
                && self.context()?.cqe_version > 0
                && driver.input.len() >= len
                && cleared_from(&driver.input, len)
                && driver.out_len >= size_of::<u32>(),
            EINVAL,
        )?;
        let data: Mlx5CreateRssQp = self.decode(driver);
        require(
            data.flags & !(UNICAST_LOOPBACK | MULTICAST_LOOPBACK) == 0
                && CreateFlags::SIGNAL_ALL.contains(request.flags)
                && request.send_cq.is_none(),
            EINVAL,
        )?;
        let config = TirConfig {
            target: TirTarget::Indirect(table.number),
            rss: rss(&data, table)?,
            domain: self.context()?.transport_domain.ok_or(EINVAL)?,
            unicast_loopback: data.flags & UNICAST_LOOPBACK != 0,
            multicast_loopback: data.flags & MULTICAST_LOOPBACK != 0,
        };
        let tir = self.network.create_tir(self.device.card, config)?;
        self.acquired.push(Resource::Tir(tir));
        self.created = Some(Body::RssQp(tir));
        driver.put(&Mlx5QpResponse::new_zeroed())
    }
}

fn rss(data: &Mlx5CreateRssQp, table: IndirectionTable) -> Result<Option<RssConfig>> {
    const SOURCES: u64 = 0b0101;
    const DESTINATIONS: u64 = 0b1010;
    const IPSEC_SPI: u64 = 1 << 8;
    let mask = HashMask::from_bits_retain(data.fields);
    // Inner headers need tunnel offloads, which the card lacks.
    require(
        data.comp_mask == 0 && !mask.contains(HashMask::INNER) && data.function == TOEPLITZ,
        EOPNOTSUPP,
    )?;
    require(usize::from(data.key_len) == RssConfig::KEY_LEN, EINVAL)?;
    if mask.is_empty() {
        return require(table.log_size == 0, EINVAL).map(|()| None);
    }
    let [ipv4, ipv6, tcp, udp] = [HashMask::IPV4, HashMask::IPV6, HashMask::TCP, HashMask::UDP]
        .map(|pair| mask.intersects(pair));
    let transports = u8::from(tcp) + u8::from(udp) + u8::from(data.fields & IPSEC_SPI != 0);
    require(!(ipv4 && ipv6) && transports <= 1, EINVAL)?;
    let (addresses, ports) = (data.fields, data.fields >> 4);
    let mut fields = HashedFields::empty();
    fields.set(HashedFields::SOURCE_IP, addresses & SOURCES != 0);
    fields.set(HashedFields::DESTINATION_IP, addresses & DESTINATIONS != 0);
    fields.set(HashedFields::SOURCE_PORT, ports & SOURCES != 0);
    fields.set(HashedFields::DESTINATION_PORT, ports & DESTINATIONS != 0);
    Ok(Some(RssConfig {
        key: zero_extended(&data.key),
        fields,
        version: if ipv6 { Layer3::Ipv6 } else { Layer3::Ipv4 },
        transport: if udp { Layer4::Udp } else { Layer4::Tcp },
        symmetric: false,
    }))
}
