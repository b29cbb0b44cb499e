//! The context, its event descriptors, its UARs, and `mmap`.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};

use zerocopy::FromZeros;

use super::Session;
use super::abi::{ContextResponse, Mlx5Context, Mlx5ContextResponse, ResponseOnly};
use super::ioctl::Attributes;
use super::methods::{alloc_events, alloc_uar, get_context};
use super::object::{Body, Resource};
use super::write::{Buffers, Call};
use crate::card::{BLUEFLAME_REGISTER_SIZE, InlineHeaders, InlineLayer, TransportDomain, UarPage};
use crate::embedded::bar::Page;
use crate::embedded::caller::Caller;
use crate::embedded::descriptor::{Descriptor, Role};
use crate::embedded::errno::*;
use crate::embedded::events::ChannelId;
use crate::embedded::numbers::Table;
use crate::embedded::pins::page_size;

pub(super) const COMP_VECTORS: u32 = 4;
pub(super) const NO_USER_INDEX: u32 = 0xff_ffff;
const REGISTERS_PER_UAR: usize = 2;
const MAX_STATIC_REGISTERS: u32 = 512;
const LEGACY_DYNAMIC_REGISTERS: u32 = 1024;

/// The `mmap` command, in bits 8 to 15 of the page offset, of UARs that were allocated by ioctl.
const MAP_ALLOCATED: u64 = 9;

#[derive(Debug)]
pub(super) struct Context {
    pub cqe_version: u8,
    pub transport_domain: Option<TransportDomain>,
    /// UARs that were allocated by ioctl, by their index in `mmap` offsets.
    pub mappable: Table<UarPage>,
    /// The pages that the kernel shares out by itself. None when the library names a UAR for every queue.
    pub static_uars: Vec<UarPage>,
    /// How many QPs ring through each static register.
    pub register_users: Vec<u32>,
    low_latency_registers: usize,
    /// UARs that were allocated by `mmap`, the way before the ioctl.
    legacy_uars: BTreeMap<u32, UarPage>,
}

impl Context {
    /// Checks a user index, which only version 1 completions have.
    pub fn user_index(&self, given: Option<u32>) -> Result<u32> {
        match (self.cqe_version, given) {
            (0, None | Some(NO_USER_INDEX)) => Ok(NO_USER_INDEX),
            (1, Some(index @ ..NO_USER_INDEX)) => Ok(index),
            _ => Err(EINVAL),
        }
    }

    pub fn legacy_uar(&self, register: u32) -> Result<UarPage> {
        self.legacy_uars
            .get(&(register / REGISTERS_PER_UAR as u32))
            .copied()
            .ok_or(EINVAL)
    }
}

pub(super) fn get_context(session: &mut Session<'_>, call: &Call) -> Result {
    session.request::<ResponseOnly>(call)?;
    require(!session.device.removed, EIO)?;
    let (events, channel) = session.new_async_descriptor()?;
    call.core.fill(&ContextResponse {
        async_fd: events.as_raw_fd() as u32,
        comp_vectors: COMP_VECTORS,
    })?;
    session.create_context(&call.driver)?;
    session.file.default_events = Some(channel);
    hand_over(events);
    Ok(())
}

pub(super) fn get_context_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    attributes.put(get_context::COMP_VECTORS, &COMP_VECTORS)?;
    attributes.put(get_context::CORE_SUPPORT, &OPTIONAL_MR_ACCESS)?;
    require(!session.device.removed, EIO)?;
    session.create_context(&attributes.driver_data())
}

pub(super) fn alloc_events(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let (events, channel) = session.new_async_descriptor()?;
    attributes.put_descriptor(alloc_events::DESCRIPTOR, events.as_raw_fd())?;
    session.file.default_events.get_or_insert(channel);
    hand_over(events);
    Ok(())
}

/// Leaves a descriptor open for the caller, who has been told its number.
pub(super) fn hand_over(descriptor: impl AsFd + Into<OwnedFd>) {
    let _ = descriptor.into().into_raw_fd();
}

pub(super) fn alloc_uar(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    const BLUEFLAME: u32 = 0;
    const NON_CACHED: u32 = 1;
    let kind: u32 = attributes.constant(alloc_uar::TYPE)?;
    session.notes.add(&format_args!("type: {kind}"));
    require(
        kind == NON_CACHED || kind == BLUEFLAME && session.device.profile.blueflame,
        EOPNOTSUPP,
    )?;
    let uar = session.new_uar()?;
    let index = session
        .file
        .context
        .as_mut()
        .ok_or(EINVAL)?
        .mappable
        .insert(uar);
    session.acquired.push(Resource::MapOffset(index));
    session.created = Some(Body::Uar);
    let page_offset = u64::from(index >> 8) << 16 | MAP_ALLOCATED << 8 | u64::from(index & 0xff);
    attributes.put(alloc_uar::OFFSET, &(page_offset * page_size()))?;
    attributes.put(alloc_uar::PAGE, &uar.0)?;
    attributes.put(alloc_uar::LENGTH, &(page_size() as u32))
}

impl Session<'_> {
    pub(super) fn context(&self) -> Result<&Context> {
        require(!self.device.removed, EIO)?;
        self.file.context.as_ref().ok_or(EINVAL)
    }

    fn new_async_descriptor(&mut self) -> Result<(OwnedFd, ChannelId)> {
        let descriptor = Descriptor::new(self.file.id, Role::AsyncEvents)?;
        let (ours, label) = descriptor.duplicate(Role::AsyncEvents)?;
        Ok((
            descriptor.into(),
            self.keep_channel(ours, ChannelId(label.serial), Role::AsyncEvents),
        ))
    }

    /// Looks up an event descriptor that a command names. It has to come from this very file.
    pub(super) fn hold_channel(
        &mut self,
        caller: Caller,
        fd: i32,
        role: Role,
    ) -> Result<ChannelId> {
        let (descriptor, label) =
            Descriptor::recognise(caller.descriptor(fd)?, role).ok_or(EBADF)?;
        require(label.file == self.file.id, EBADF)?;
        require(!self.device.removed, EIO)?;
        Ok(self.keep_channel(descriptor, ChannelId(label.serial), role))
    }

    fn keep_channel(&mut self, descriptor: Descriptor, id: ChannelId, role: Role) -> ChannelId {
        self.device.events.hold(id, descriptor, role);
        self.acquired.push(Resource::Channel(id));
        id
    }

    fn new_uar(&mut self) -> Result<UarPage> {
        let uar = self.network.alloc_uar(self.device.card)?;
        self.device.bar.clear(uar);
        self.device.uars.insert(uar, 0);
        self.hold_uar(uar)?;
        Ok(uar)
    }

    /// Keeps a UAR allocated, and returns the address at which tests can see it.
    pub(super) fn hold_uar(&mut self, uar: UarPage) -> Result<usize> {
        *self.device.uars.get_mut(&uar).ok_or(EINVAL)? += 1;
        self.acquired.push(Resource::Uar(uar));
        Ok(self.device.bar.address(Page::Uar(uar)))
    }

    /// Picks a static register for a QP: a free low-latency one, or else the least used of the others, with register 0
    /// as the last resort. Returns its page, and its number as the library counts, four to a page.
    pub(super) fn take_static_register(&mut self) -> Result<(UarPage, u32)> {
        let context = self
            .file
            .context
            .as_mut()
            .filter(|context| !context.static_uars.is_empty())
            .ok_or(EINVAL)?;
        let users = &mut context.register_users;
        let first_low_latency = users.len() - context.low_latency_registers;
        let free = (first_low_latency..users.len()).find(|&index| users[index] == 0);
        let index = free
            .or_else(|| (1..first_low_latency).min_by_key(|&index| users[index]))
            .unwrap_or(0);
        users[index] += 1;
        self.acquired.push(Resource::StaticRegister(index));
        let (page, register) = (index / REGISTERS_PER_UAR, index % REGISTERS_PER_UAR);
        Ok((context.static_uars[page], (page * 4 + register) as u32))
    }

    fn create_context(&mut self, driver: &Buffers) -> Result {
        const DEVX: u32 = 1;
        const DYNAMIC_UARS: u64 = 2;
        require(self.file.context.is_none(), EINVAL)?;
        let len = driver.input.len();
        require(
            len == offset_of!(Mlx5Context, flags)
                || len >= offset_of!(Mlx5Context, max_cqe_version),
            EINVAL,
        )?;
        let request: Mlx5Context = self.decode(driver);
        require(
            request.flags & !DEVX == 0 && request.comp_mask == 0 && request.reserved == [0; 7],
            EOPNOTSUPP,
        )?;
        let registers = request.total_bfregs.wrapping_add(1) & !1;
        require(
            request.low_latency_bfregs <= registers.wrapping_sub(1),
            EINVAL,
        )?;
        // The card has no user contexts, which DEVX needs.
        require(request.flags == 0, EINVAL)?;
        let registers = if request.lib_caps & DYNAMIC_UARS == 0 {
            require(registers > 0, EINVAL)?;
            require(registers <= MAX_STATIC_REGISTERS, ENOMEM)?;
            registers as usize
        } else {
            0
        };
        let static_uars = (0..registers / REGISTERS_PER_UAR)
            .map(|_| self.new_uar())
            .collect::<Result<_>>()?;
        let transport_domain = self.network.alloc_transport_domain(self.device.card).ok();
        self.acquired
            .extend(transport_domain.map(Resource::TransportDomain));
        let context = Context {
            cqe_version: request.max_cqe_version.min(1),
            transport_domain,
            mappable: Table::default(),
            static_uars,
            register_users: vec![0; registers],
            low_latency_registers: request.low_latency_bfregs as usize,
            legacy_uars: BTreeMap::new(),
        };
        driver.put(&self.context_response(&context, driver.out_len))?;
        self.file.context = Some(context);
        Ok(())
    }

    fn context_response(&self, context: &Context, room: usize) -> Mlx5ContextResponse {
        const HAS_CLOCK_OFFSET: u32 = 1;
        const HAS_ECE: u32 = 1 << 2;
        const HAS_REAL_TIME_STAMPS: u32 = 1 << 4;
        const HAS_KEY_UPDATE_TAG: u32 = 1 << 5;
        const QUERY_DEVICE_AND_CREATE_AH: u8 = 3;
        let (profile, limits) = (&self.device.profile, self.device.profile.limits);
        Mlx5ContextResponse {
            qp_table_size: limits.queue_pairs,
            bf_reg_size: if profile.blueflame {
                BLUEFLAME_REGISTER_SIZE as u32
            } else {
                0
            },
            total_bfregs: context.register_users.len() as u32,
            cache_line_size: 64,
            max_sq_desc_size: limits.send_wqe_size,
            max_rq_desc_size: limits.receive_wqe_size,
            max_send_wqebb: 1 << limits.log_queue_size,
            max_recv_wr: 1 << limits.log_queue_size,
            max_srq_recv_wr: 1 << limits.log_srq_size,
            ports: 1,
            comp_mask: HAS_KEY_UPDATE_TAG
                | if profile.ece_options != 0 { HAS_ECE } else { 0 }
                | if profile.real_time_clock {
                    HAS_REAL_TIME_STAMPS
                } else {
                    0
                }
                | if page_size() == 4096 {
                    HAS_CLOCK_OFFSET
                } else {
                    0
                },
            response_length: room.min(size_of::<Mlx5ContextResponse>()) as u32,
            cqe_version: context.cqe_version,
            commands_with_driver_data: QUERY_DEVICE_AND_CREATE_AH,
            eth_min_inline: match profile.inline_headers {
                _ if !self.device.identity.ethernet => 0,
                InlineHeaders::NotRequired => 1,
                InlineHeaders::Layer2 => match profile.inline_through {
                    None => 2,
                    Some(InlineLayer::Ip) => 3,
                    Some(InlineLayer::Transport) => 4,
                },
            },
            clock_info_versions: 1,
            log_uar_size: page_size().ilog2(),
            uars_per_page: 1,
            dynamic_bfregs: if context.static_uars.is_empty() {
                0
            } else {
                LEGACY_DYNAMIC_REGISTERS
            },
            ..Mlx5ContextResponse::new_zeroed()
        }
    }

    pub fn mmap(&mut self, offset: u64, len: u64, writable: bool) -> Result<(OwnedFd, u64)> {
        const REGULAR: u64 = 0;
        const CONTIGUOUS_PAGES: u64 = 1;
        const WRITE_COMBINED: u64 = 2;
        const NON_CACHED: u64 = 3;
        const RAW_CLOCK: u64 = 5;
        const ALLOCATE: u64 = 6;
        const CLOCK_INFO: u64 = 7;
        self.notes.add(&format_args!(
            "offset: {offset:#x}, len: {len}, writable: {writable}"
        ));
        require(offset.is_multiple_of(page_size()) && len > 0, EINVAL)?;
        let context = self.context()?;
        let page_offset = offset / page_size();
        let (command, index) = (page_offset >> 8 & 0xff, page_offset as u32 & 0xff);
        let long_index = index | ((page_offset >> 16 & 0xff) as u32) << 8;
        require(command != CONTIGUOUS_PAGES, ENOSYS)?;
        require(
            self.device.profile.blueflame || !matches!(command, WRITE_COMBINED | ALLOCATE),
            EPERM,
        )?;
        require(len <= page_size(), EINVAL)?;
        let page = match command {
            REGULAR | WRITE_COMBINED | NON_CACHED => {
                Page::Uar(*context.static_uars.get(index as usize).ok_or(EINVAL)?)
            }
            MAP_ALLOCATED => Page::Uar(*context.mappable.get(long_index).ok_or(EINVAL)?),
            ALLOCATE => Page::Uar(self.allocate_legacy_uar(long_index)?),
            RAW_CLOCK => {
                require(!writable, EPERM)?;
                require(page_size() == 4096, EOPNOTSUPP)?;
                Page::RawClock
            }
            CLOCK_INFO => {
                require(index == 0, EOPNOTSUPP)?;
                require(!writable, EPERM)?;
                Page::ClockInfo
            }
            _ => return Err(EINVAL),
        };
        let shared = self.device.bar.share(page)?;
        if let (ALLOCATE, Page::Uar(uar), Some(context)) = (command, page, &mut self.file.context) {
            context.legacy_uars.insert(long_index, uar);
        }
        Ok(shared)
    }

    fn allocate_legacy_uar(&mut self, index: u32) -> Result<UarPage> {
        let context = self.context()?;
        let in_range = !context.static_uars.is_empty()
            && index < LEGACY_DYNAMIC_REGISTERS / REGISTERS_PER_UAR as u32;
        require(
            in_range && !context.legacy_uars.contains_key(&index),
            EINVAL,
        )?;
        self.new_uar()
    }
}
