//! Completion queues and their channels.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};

use super::Session;
use super::abi::{
    CqResponse, CreateCq, CreateCqEx, Mlx5CreateCq, Mlx5ResizeCq, ModifyCq, ResizeCq, ResponseOnly,
};
use super::context::{COMP_VECTORS, hand_over};
use super::ioctl::Attributes;
use super::methods::create_cq;
use super::object::{Body, Cq, Kind, Resource, ring};
use super::write::{Buffers, Call};
use crate::card::{CqConfig, CqeSize, MiniCqeFormat, Moderation, Region, UarPage};
use crate::embedded::descriptor::{Descriptor, Role};
use crate::embedded::errno::*;
use crate::embedded::events::{Source, Subscription};
use crate::embedded::inspect::QueueMemory;

const TIMESTAMPS: u32 = 1;
const IGNORE_OVERRUN: u32 = 2;

// The driver's flags.
const PAD_TO_128: u16 = 1;
const NAMES_UAR: u16 = 2;
const REAL_TIME: u16 = 4;

#[derive(Debug)]
struct CqRequest {
    entries: u32,
    flags: u32,
    /// A UAR's number as its own attribute, for those that do not fit the driver data's 16 bits.
    uar: Option<u32>,
    events: Subscription,
}

pub(super) fn create_channel(session: &mut Session<'_>, call: &Call) -> Result {
    session.request::<ResponseOnly>(call)?;
    session.context()?;
    let channel = Descriptor::new(session.file.id, Role::Completions)?;
    call.core.fill(&channel.as_fd().as_raw_fd())?;
    hand_over(channel);
    Ok(())
}

pub(super) fn create_plain(session: &mut Session<'_>, call: &Call) -> Result {
    let CreateCq {
        user_handle,
        entries,
        vector,
        channel,
        ..
    } = session.request(call)?;
    create_by_write(
        session,
        call,
        CreateCqEx {
            user_handle,
            entries,
            vector,
            channel,
            comp_mask: 0,
            flags: 0,
            reserved: 0,
        },
    )
}

pub(super) fn create_extended(session: &mut Session<'_>, call: &Call) -> Result {
    let command: CreateCqEx = session.request(call)?;
    require(command.comp_mask == 0 && command.reserved == 0, EINVAL)?;
    create_by_write(session, call, command)
}

fn create_by_write(session: &mut Session<'_>, call: &Call, command: CreateCqEx) -> Result {
    require(command.vector < COMP_VECTORS, EINVAL)?;
    let handle = session.new_handle()?;
    let channel = (command.channel >= 0)
        .then(|| session.hold_channel(call.core.caller, command.channel, Role::Completions));
    let events = Subscription {
        user_handle: command.user_handle,
        asynchronous: None,
        completions: channel.transpose()?,
    };
    let entries = create(
        session,
        &CqRequest {
            entries: command.entries,
            flags: command.flags,
            uar: None,
            events,
        },
        &call.driver,
    )?;
    let response_length = call.core.out_len.min(size_of::<CqResponse>()) as u32;
    call.core.fill(&CqResponse {
        handle,
        entries,
        comp_mask: 0,
        response_length,
    })
}

pub(super) fn create_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let request = CqRequest {
        entries: attributes.value(create_cq::ENTRIES)?,
        flags: attributes.flags(create_cq::OPTIONS, TIMESTAMPS | IGNORE_OVERRUN)?,
        uar: attributes.value(create_cq::UAR).ok(),
        events: Subscription {
            user_handle: attributes.value(create_cq::USER_HANDLE)?,
            asynchronous: attributes.channel(create_cq::EVENTS),
            completions: attributes.channel(create_cq::CHANNEL),
        },
    };
    session.notes.add(&request);
    require(
        attributes.value::<u32>(create_cq::VECTOR)? < COMP_VECTORS,
        EINVAL,
    )?;
    attributes.put(
        create_cq::GRANTED,
        &create(session, &request, &attributes.driver_data())?,
    )
}

fn mini_cqe_format(
    session: &Session<'_>,
    command: &Mlx5CreateCq,
    size: CqeSize,
) -> Result<Option<MiniCqeFormat>> {
    if command.compression != 1 {
        return Ok(None);
    }
    let features = session.device.profile.ethernet();
    require(features.compresses(size, MiniCqeFormat::Hash), EOPNOTSUPP)?;
    let format = match command.compression_format {
        1 => MiniCqeFormat::Hash,
        2 => MiniCqeFormat::Checksum,
        4 => MiniCqeFormat::ChecksumAndStride,
        _ => return Err(EINVAL),
    };
    require(features.compresses(size, format), EOPNOTSUPP)?;
    Ok(Some(format))
}

/// Returns the entries granted: one less than the ring has.
fn create(session: &mut Session<'_>, request: &CqRequest, driver: &Buffers) -> Result<u32> {
    let most = 1 << session.device.profile.limits.log_cq_size;
    require(request.entries <= most, EINVAL)?;
    require(
        request.flags & !(TIMESTAMPS | IGNORE_OVERRUN) == 0,
        EOPNOTSUPP,
    )?;
    let entries = (request.entries + 1).next_power_of_two();
    require(
        entries <= most && driver.input.len() >= offset_of!(Mlx5CreateCq, flags),
        EINVAL,
    )?;
    let command: Mlx5CreateCq = session.decode(driver);
    require(
        command.flags & !(PAD_TO_128 | NAMES_UAR | REAL_TIME) == 0 && command.reserved == [0; 6],
        EINVAL,
    )?;
    let entry_size = match command.cqe_size {
        64 => CqeSize::Bytes64,
        128 => CqeSize::Bytes128,
        _ => return Err(EINVAL),
    };
    let len = u64::from(entries) * u64::from(command.cqe_size);
    session.pin_ring(driver.caller, command.buffer, len, true)?;
    session.pin_record(driver.caller, command.record)?;
    let uar = match request
        .uar
        .or((command.flags & NAMES_UAR != 0).then_some(command.uar.into()))
    {
        Some(number) => UarPage(number),
        None => *session.context()?.static_uars.first().ok_or(EINVAL)?,
    };
    let compression = mini_cqe_format(session, &command, entry_size)?;
    require(command.flags & PAD_TO_128 == 0, EOPNOTSUPP)?;
    let uar_address = session.hold_uar(uar)?;

    let config = CqConfig {
        ring: Region::Range {
            address: command.buffer,
            len,
        },
        log_size: entries.ilog2() as u8,
        entry_size,
        record: command.record,
        uar,
        ignore_overrun: request.flags & IGNORE_OVERRUN != 0,
    };
    let number = session.network.create_cq(session.device.card, config)?;
    session.acquired.push(Resource::Cq(number));
    if let Some(format) = compression {
        session.network.compress(number, format);
    }
    // Without the clock the kernel takes the flag all the same, and refuses the first QP.
    if command.flags & REAL_TIME != 0 && session.device.profile.real_time_clock {
        session.network.stamp_in_real_time(number)?;
    }
    session.subscribe(Source::Cq(number), request.events);
    let memory = QueueMemory {
        number: number.0,
        user_index: None,
        ring: ring(command.buffer, entries, command.cqe_size),
        send_ring: None,
        record: Some(command.record as usize),
        uar: Some(uar_address),
    };
    session.describe(Source::Cq(number), memory);
    session.created = Some(Body::Cq(Cq {
        number,
        entry_size,
        real_time: command.flags & REAL_TIME != 0,
    }));
    driver.put_whole(&number.0)?;
    Ok(entries - 1)
}

impl Session<'_> {
    fn find_cq(&self, handle: u32) -> Result<Cq> {
        match self.find(handle, Kind::Cq)? {
            Body::Cq(cq) => Ok(cq),
            _ => Err(EINVAL),
        }
    }
}

pub(super) fn resize(session: &mut Session<'_>, call: &Call) -> Result {
    let request: ResizeCq = session.request(call)?;
    let number = session.find_cq(request.handle)?.number;
    let most = 1 << session.device.profile.limits.log_cq_size;
    require((1..=most).contains(&request.entries), EINVAL)?;
    let entries = (request.entries + 1).next_power_of_two();
    require(entries <= most, EINVAL)?;
    // For an unchanged size the kernel reports success, and the card stays on the old ring.
    if entries != session.network.cq_entries(number)? {
        require(call.driver.input.len() >= size_of::<Mlx5ResizeCq>(), EFAULT)?;
        let data: Mlx5ResizeCq = session.decode(&call.driver);
        require(data.reserved == [0; 6], EINVAL)?;
        let len = u64::from(entries) * u64::from(data.cqe_size);
        session.pin_ring(call.driver.caller, data.buffer, len, true)?;
        let entry_size = match data.cqe_size {
            64 => CqeSize::Bytes64,
            _ => CqeSize::Bytes128,
        };
        let region = Region::Range {
            address: data.buffer,
            len,
        };
        let log_size = entries.ilog2() as u8;
        session
            .network
            .resize_cq(number, region, log_size, entry_size)?;
        session.replace_ring(request.handle);
        if let Some(memory) = session.device.queue_memory.get_mut(&Source::Cq(number)) {
            memory.ring = ring(data.buffer, entries, data.cqe_size.into());
        }
    }
    call.core.fill(&[entries - 1, 0])
}

pub(super) fn moderate(session: &mut Session<'_>, call: &Call) -> Result {
    const MODERATION: u32 = 1;
    let request: ModifyCq = session.request(call)?;
    require(request.mask != 0 && request.reserved == 0, EINVAL)?;
    require(request.mask == MODERATION, EOPNOTSUPP)?;
    let number = session.find_cq(request.handle)?.number;
    let ModifyCq { count, period, .. } = request;
    Ok(session
        .network
        .moderate_cq(number, Moderation { count, period })?)
}
