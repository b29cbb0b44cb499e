//! `mlx5_ib`'s part of creating a QP: its driver data, its rings and its UAR.

use std::mem::offset_of;

use zerocopy::FromZeros;

use super::Session;
use super::abi::{AccessBits, Mlx5CreateQp, Mlx5QpResponse, QpCaps};
use super::object::{Body, Cq, Kind, Resource, ring};
use super::qp_request::{CreateFlags, QpRequest, QpType};
use super::write::Buffers;
use crate::card::{
    CqeSize, Gid, Network, QpConfig, QpNumber, QpState, Receive, Region, RqConfig, RqOptions,
    Scatter, SqConfig, SrqKind, TirConfig, TirNumber, TirTarget, Transport, UarPage, XrcdNumber,
};
use crate::embedded::caller::{Caller, cleared_from};
use crate::embedded::errno::*;
use crate::embedded::events::Source;
use crate::embedded::inspect::QueueMemory;

const BLOCK: u32 = 64;
const NO_USER_INDEX: u32 = 0xff_ffff;
const NO_REGISTER: u32 = 1 << 31;

bitflags::bitflags! {
    /// The driver's flags that this card takes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct DriverFlags: u32 {
        const SIGNATURES = 1;
        const SCATTER = 1 << 1;
        const NAMES_REGISTER = 1 << 3;
        const DC_TARGET = 1 << 4;
        const DC_INITIATOR = 1 << 5;
        const UNICAST_LOOPBACK = 1 << 6;
        const MULTICAST_LOOPBACK = 1 << 7;
        const SCATTER_UNSIGNALLED = 1 << 8;
        const NAMES_UAR = 1 << 10;
    }
}

impl DriverFlags {
    /// The QP's true type. As in the kernel, a DC flag outranks the type that the command names.
    fn qp_type(self, named: QpType) -> Result<QpType> {
        match (
            self.contains(Self::DC_INITIATOR),
            self.contains(Self::DC_TARGET),
        ) {
            (true, false) => Ok(QpType::DcInitiator),
            (false, true) => Ok(QpType::DcTarget),
            _ => require(named != QpType::Driver, EINVAL).map(|()| named),
        }
    }
}

/// The separate queues of which a raw packet QP is made.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EthernetQueues {
    pub send: Option<QpNumber>,
    pub receive: Option<QpNumber>,
    pub tir: Option<TirNumber>,
}

/// What the kernel remembers of a QP.
#[derive(Debug)]
pub(super) struct Qp {
    pub kind: QpType,
    pub flags: CreateFlags,
    pub handles: usize,
    pub domain: Option<XrcdNumber>,
    pub ethernet: Option<EthernetQueues>,
    /// The state as last set or queried, which is what the kernel checks transitions against.
    pub state: QpState,
    pub port: u8,
    pub access: AccessBits,
    pub responder_depth: u8,
    /// The card stores them, but has only one LID.
    pub path_bits: u8,
    pub receive_entries: u32,
    pub receive_sge: u32,
    /// The multicast groups, with their LIDs.
    pub groups: Vec<(Gid, u16)>,
}

impl Qp {
    pub fn destroy(mut self, network: &mut Network, number: QpNumber) -> Result {
        self.groups.sort_unstable();
        self.groups.dedup_by_key(|(group, _)| *group);
        for (group, _) in self.groups {
            network.detach_multicast(number, group)?;
        }
        // Linux drains a target that the firmware knows of, and only then destroys it.
        if (self.kind, self.state) == (QpType::DcTarget, QpState::Rtr) {
            network.modify_qp(number, QpState::Error, &Default::default())?;
        }
        if self.ethernet.is_none() {
            network.destroy_qp(number)?;
        }
        Ok(())
    }
}

/// The checked driver data of a QP that has rings.
struct Rings {
    data: Mlx5CreateQp,
    flags: DriverFlags,
    user_index: u32,
    uar: UarPage,
    receive_len: u64,
    send_len: u64,
}

impl Session<'_> {
    pub(super) fn find_qp(&mut self, handle: u32) -> Result<(QpNumber, &mut Qp)> {
        // An RSS QP has no attributes to change or to query.
        let Body::Qp(number) = self.find(handle, Kind::Qp)? else {
            return Err(ENOSYS);
        };
        Ok((number, self.qp(number)?))
    }

    pub(super) fn qp(&mut self, number: QpNumber) -> Result<&mut Qp> {
        self.device.qps.get_mut(&number).ok_or(EINVAL)
    }

    /// Returns the QP's number and the capacities to report, which are mostly those that were asked for.
    pub(super) fn create_qp(
        &mut self,
        request: &QpRequest,
        driver: &Buffers,
    ) -> Result<(QpNumber, QpCaps)> {
        if let Some(table) = request.table {
            self.create_rss_qp(request, table, driver)?;
            return Ok((QpNumber(0), request.caps));
        }
        let (data, flags, user_index) = self.check_driver_data(request, driver)?;
        let request = &QpRequest {
            kind: flags.qp_type(request.kind)?,
            ..*request
        };
        let mut qp = Qp {
            kind: request.kind,
            flags: request.flags,
            handles: 1,
            domain: request.domain,
            ethernet: None,
            state: QpState::Reset,
            port: 0,
            access: AccessBits::empty(),
            responder_depth: 0,
            path_bits: 0,
            receive_entries: 0,
            receive_sge: 0,
            groups: Vec::new(),
        };
        let mut caps = request.caps;
        let mut memory = QueueMemory {
            number: 0,
            user_index: Some(user_index),
            ring: None,
            send_ring: None,
            record: None,
            uar: None,
        };
        let mut register = 0;
        let number = if let Some(domain) = request.domain {
            let config = QpConfig {
                receive: Receive::Xrc(domain),
                user_index,
                ..QpConfig::new(Transport::Xrc, self.device.kernel_pd)
            };
            self.network.create_qp(self.device.card, config)?
        } else if request.kind == QpType::DcTarget {
            // A target has no send ring, and its key travels in that ring's field.
            let scatter = flags.contains(DriverFlags::SCATTER);
            self.create_dc_target(request, user_index, data.sq_buffer, scatter)?
        } else {
            (qp.receive_entries, qp.receive_sge) = self.check_sizes(request, &data, flags)?;
            if qp.receive_entries == 0 {
                (caps.max_recv_wr, caps.max_recv_sge) = (0, 0);
            }
            let uar;
            (uar, register) = self.choose_uar(&data, flags)?;
            let receive_len = u64::from(data.rq_entries) << data.rq_shift;
            let rings = Rings {
                data,
                flags,
                user_index,
                uar,
                receive_len,
                send_len: u64::from(data.sq_blocks * BLOCK),
            };
            let separate = request.kind == QpType::RawPacket || request.source_qp.is_some();
            let send_address = if separate {
                data.sq_buffer
            } else {
                data.buffer.wrapping_add(receive_len)
            };
            memory.ring = ring(data.buffer, data.rq_entries, 1 << data.rq_shift);
            memory.send_ring = ring(send_address, data.sq_blocks, BLOCK);
            (memory.record, memory.uar) = (Some(data.record as usize), Some(self.hold_uar(uar)?));
            if request.kind == QpType::RawPacket {
                let queues = qp.ethernet.insert(self.create_ethernet_queues(
                    driver.caller,
                    request,
                    &rings,
                )?);
                queues.send.or(queues.receive).ok_or(EINVAL)?
            } else {
                self.create_transport_qp(driver.caller, request, &rings)?
            }
        };
        let other_queue = qp
            .ethernet
            .and_then(|queues| queues.receive)
            .filter(|&queue| queue != number);
        self.device.qps.insert(number, qp);
        self.device.queue_memory.insert(
            Source::Qp(number),
            QueueMemory {
                number: number.0,
                ..memory
            },
        );
        self.acquired.push(Resource::QpHandle(number));
        for queue in [number].into_iter().chain(other_queue) {
            self.subscribe(Source::Qp(queue), request.events);
        }
        self.created = Some(Body::Qp(number));
        driver.put(&Mlx5QpResponse {
            bfreg: register,
            ece: self
                .device
                .profile
                .ece_at_creation(if request.kind == QpType::RawPacket {
                    0
                } else {
                    data.ece
                }),
            rest: [0; 8],
        })?;
        let hidden = request.kind == QpType::DcTarget;
        Ok((if hidden { QpNumber(0) } else { number }, caps))
    }

    fn check_driver_data(
        &mut self,
        request: &QpRequest,
        driver: &Buffers,
    ) -> Result<(Mlx5CreateQp, DriverFlags, u32)> {
        let raw = request.kind == QpType::RawPacket;
        require(
            request.kind != QpType::Driver || self.device.profile.dc,
            EOPNOTSUPP,
        )?;
        if request.kind == QpType::XrcTarget {
            // The verbs core keeps the driver's data from `mlx5_ib`, as if the kernel itself had asked.
            require(
                (CreateFlags::SIGNAL_ALL
                    | CreateFlags::BLOCK_MULTICAST_LOOPBACK
                    | CreateFlags::END_PADDING)
                    .contains(request.flags),
                EOPNOTSUPP,
            )?;
            return Ok((
                Mlx5CreateQp::new_zeroed(),
                DriverFlags::empty(),
                NO_USER_INDEX,
            ));
        }
        require(!raw || self.context()?.cqe_version > 0, EINVAL)?;
        require(
            driver.input.len() >= offset_of!(Mlx5CreateQp, ece)
                && cleared_from(&driver.input, offset_of!(Mlx5CreateQp, reserved)),
            EINVAL,
        )?;
        let data: Mlx5CreateQp = self.decode(driver);
        let flags = DriverFlags::from_bits(data.flags).ok_or(EINVAL)?;
        require(
            raw || !flags
                .intersects(DriverFlags::UNICAST_LOOPBACK | DriverFlags::MULTICAST_LOOPBACK),
            EINVAL,
        )?;
        let user_index = self.context()?.user_index(Some(data.user_index))?;

        let ethernet = self.device.identity.ethernet;
        let mut supported = CreateFlags::SIGNAL_ALL
            | CreateFlags::BLOCK_MULTICAST_LOOPBACK
            | CreateFlags::END_PADDING;
        supported.set(
            CreateFlags::SCATTER_FCS | CreateFlags::STRIP_VLAN,
            raw && ethernet,
        );
        supported.set(
            CreateFlags::SOURCE_QPN,
            request.kind == QpType::Ud && !ethernet,
        );
        require(supported.contains(request.flags), EOPNOTSUPP)?;
        Ok((data, flags, user_index))
    }

    /// Returns the entries of the receive ring, and the buffers that each holds.
    fn check_sizes(
        &self,
        request: &QpRequest,
        data: &Mlx5CreateQp,
        flags: DriverFlags,
    ) -> Result<(u32, u32)> {
        let most = 1 << self.device.profile.limits.log_queue_size;
        let initiator = request.kind == QpType::XrcInitiator;
        let caps = request.caps;
        require(caps.max_recv_wr <= most, EINVAL)?;
        require(
            request.kind != QpType::DcInitiator || (caps.max_recv_wr, caps.max_recv_sge) == (0, 0),
            EINVAL,
        )?;
        require(
            data.sq_blocks <= most && (data.sq_blocks == 0 || data.sq_blocks.is_power_of_two()),
            EINVAL,
        )?;
        let receive = if initiator || request.srq.is_some() || request.caps.max_recv_wr == 0 {
            require(data.rq_entries == 0 && data.rq_shift == 0, EINVAL)?;
            (0, 0)
        } else {
            // The firmware's field holds strides of 16 bytes to 2 KiB.
            require(
                (4..=11).contains(&data.rq_shift) && data.rq_entries.cast_signed() > 0,
                EINVAL,
            )?;
            (
                data.rq_entries,
                (1 << (data.rq_shift - 4)) - u32::from(flags.contains(DriverFlags::SIGNATURES)),
            )
        };
        // Both ends must be stamped alike, and an end with no CQ counts as free-running.
        let real_time =
            [request.send_cq, request.recv_cq].map(|cq| cq.is_some_and(|cq| cq.real_time));
        require(
            real_time == [false; 2]
                || real_time == [true; 2] && self.device.profile.real_time_clock,
            EOPNOTSUPP,
        )?;
        Ok(receive)
    }

    fn choose_uar(&mut self, data: &Mlx5CreateQp, flags: DriverFlags) -> Result<(UarPage, u32)> {
        match (
            flags.contains(DriverFlags::NAMES_UAR),
            flags.contains(DriverFlags::NAMES_REGISTER),
        ) {
            (true, false) => Ok((UarPage(data.bfreg), NO_REGISTER)),
            (false, true) => Ok((self.context()?.legacy_uar(data.bfreg)?, NO_REGISTER)),
            (false, false) => self.take_static_register(),
            (true, true) => Err(EINVAL),
        }
    }

    /// Pins a QP's rings. The card wants the send ring right after the receive ring, so a send ring that has its own
    /// buffer is joined on by a list of blocks.
    fn pin_rings(&mut self, caller: Caller, rings: &Rings, separate: bool) -> Result<Region> {
        let &Rings {
            data,
            receive_len,
            send_len,
            ..
        } = rings;
        let parts = if separate {
            [(data.buffer, receive_len), (data.sq_buffer, send_len)]
        } else {
            [(data.buffer, receive_len + send_len), (0, 0)]
        };
        require(parts[0].0 != 0 || parts[0].1 == 0, EINVAL)?;
        for (address, len) in parts.into_iter().filter(|&(_, len)| len > 0) {
            self.pin_ring(caller, address, len, false)?;
        }
        if !separate {
            return Ok(Region::Range {
                address: data.buffer,
                len: receive_len + send_len,
            });
        }
        require(
            receive_len + send_len > 0 && receive_len.is_multiple_of(BLOCK.into()),
            EINVAL,
        )?;
        let blocks = parts
            .into_iter()
            .flat_map(|(address, len)| (address..address + len).step_by(BLOCK as usize));
        Ok(Region::Pages {
            pages: blocks.collect(),
            page_shift: BLOCK.ilog2() as u8,
            offset: 0,
        })
    }

    fn create_transport_qp(
        &mut self,
        caller: Caller,
        request: &QpRequest,
        rings: &Rings,
    ) -> Result<QpNumber> {
        let Rings { data, flags, .. } = rings;
        let ring = self.pin_rings(caller, rings, request.source_qp.is_some())?;
        self.pin_record(caller, data.record)?;
        let transport = match request.kind {
            QpType::Uc => Transport::Uc,
            QpType::Ud => Transport::Ud,
            QpType::XrcInitiator => Transport::Xrc,
            QpType::DcInitiator => Transport::DcInitiator,
            _ => Transport::Rc,
        };
        let scatter = |cq: Option<Cq>, wanted: bool| match cq
            .filter(|_| wanted && flags.contains(DriverFlags::SCATTER))
        {
            None => Scatter::Off,
            Some(Cq {
                entry_size: CqeSize::Bytes64,
                ..
            }) => Scatter::Bytes32,
            Some(Cq {
                entry_size: CqeSize::Bytes128,
                ..
            }) => Scatter::Bytes64,
        };
        let every_result_seen = request.flags.contains(CreateFlags::SIGNAL_ALL)
            || flags.contains(DriverFlags::SCATTER_UNSIGNALLED);
        let config = QpConfig {
            uar: Some(rings.uar),
            ring,
            source_qp: request
                .source_qp
                .map(|QpNumber(number)| QpNumber(number & 0xff_ffff)),
            record: data.record,
            log_send_size: data.sq_blocks.checked_ilog2().map(|log| log as u8),
            receive: match (request.srq, data.rq_entries.checked_ilog2()) {
                (Some(srq), _) => Receive::Shared(srq.number),
                (None, Some(log_size)) => Receive::Own {
                    log_size: log_size as u8,
                    log_stride: data.rq_shift as u8,
                },
                (None, None) => Receive::None,
            },
            send_cq: request.send_cq.map(|cq| cq.number),
            receive_cq: request.recv_cq.map(|cq| cq.number),
            user_index: rings.user_index,
            responder_scatter: scatter(
                request.recv_cq,
                matches!(transport, Transport::Rc | Transport::Uc),
            ),
            requester_scatter: scatter(
                request.send_cq,
                matches!(transport, Transport::Rc | Transport::DcInitiator) && every_result_seen,
            ),
            block_multicast_loopback: request
                .flags
                .contains(CreateFlags::BLOCK_MULTICAST_LOOPBACK),
            rendezvous_offload: data.sq_blocks == 0
                && request
                    .srq
                    .is_some_and(|srq| matches!(srq.kind, SrqKind::TagMatching { .. })),
            signatures: flags.contains(DriverFlags::SIGNATURES),
            ..QpConfig::new(transport, request.pd.ok_or(EINVAL)?)
        };
        Ok(self.network.create_qp(self.device.card, config)?)
    }

    fn create_ethernet_queues(
        &mut self,
        caller: Caller,
        request: &QpRequest,
        rings: &Rings,
    ) -> Result<EthernetQueues> {
        let &Rings {
            data,
            flags,
            user_index,
            uar,
            receive_len,
            send_len,
        } = rings;
        let (card, pd) = (self.device.card, request.pd.ok_or(EINVAL)?);
        if receive_len > 0 {
            self.pin_ring(caller, data.buffer, receive_len, false)?;
        }
        self.pin_record(caller, data.record)?;
        let send = data.sq_blocks.checked_ilog2().zip(request.send_cq);
        if send.is_some() {
            self.pin_ring(caller, data.sq_buffer, send_len, false)?;
        }
        // The kernel does not look at the link type. It is the card that refuses the queues.
        let domain = self.context()?.transport_domain.ok_or(EINVAL)?;
        require(self.device.identity.ethernet, EINVAL)?;
        let mut queues = EthernetQueues::default();
        if let Some((log_size, cq)) = send {
            let tis = self.network.create_tis(card, domain)?;
            self.acquired.push(Resource::Tis(tis));
            let ring = Region::Range {
                address: data.sq_buffer,
                len: send_len,
            };
            let config = SqConfig {
                pd,
                uar,
                ring,
                log_size: log_size as u8,
                record: data.record,
                cq: cq.number,
                user_index,
                tis: Some(tis),
                flush_in_error: true,
            };
            self.acquired.push(Resource::EthernetQueue(
                *queues.send.insert(self.network.create_sq(card, config)?),
            ));
        }
        if let (Some(log_size), Some(cq)) = (data.rq_entries.checked_ilog2(), request.recv_cq) {
            let config = RqConfig {
                pd,
                ring: Region::Range {
                    address: data.buffer,
                    len: receive_len,
                },
                log_size: log_size as u8,
                log_stride: data.rq_shift as u8,
                strides: None,
                record: data.record,
                cq: cq.number,
                user_index,
                flush_in_error: true,
                options: RqOptions {
                    scatter_fcs: request.flags.contains(CreateFlags::SCATTER_FCS),
                    strip_vlan: request.flags.contains(CreateFlags::STRIP_VLAN),
                    counters: Some(self.device.counters),
                },
            };
            let queue = *queues.receive.insert(self.network.create_rq(card, config)?);
            self.acquired.push(Resource::EthernetQueue(queue));
            let config = TirConfig {
                domain,
                target: TirTarget::Direct(queue),
                rss: None,
                unicast_loopback: flags.contains(DriverFlags::UNICAST_LOOPBACK),
                multicast_loopback: flags.contains(DriverFlags::MULTICAST_LOOPBACK),
            };
            self.acquired.push(Resource::Tir(
                *queues.tir.insert(self.network.create_tir(card, config)?),
            ));
        }
        Ok(queues)
    }
}
