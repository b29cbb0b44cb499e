//! Creating and opening queue pairs.
#![allow(unsafe_code)]

mod dc;

use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex};

use zerocopy::IntoBytes;

use super::abi::ioctl::{create_qp, method, object};
use super::abi::mlx5::{self, qp_flag};
use super::abi::qp as abi;
use super::abi::verbs::{command, extended};
use super::address::Attachment;
use super::command::{Command, Ioctl, address};
use super::context::{Context, blame_net_raw};
use super::ece::QpEce;
use super::events::UserHandle;
use super::object::{Handle, Object, kind};
use crate::types::{Error, LinkLayer, PortNumber, QpFlags, QpNumber, QpType, Result, Transport};

const CREATE: &str = "create a QP";
const OPEN: &str = "open a QP";
const SEND_BLOCK_BYTES: u64 = 64;

/// Why a QP cannot be opened.
pub(crate) fn not_an_xrc_target(number: QpNumber) -> Error {
    let reason = format!("{number} is not an XRC target QP of this domain");
    Error::invalid(OPEN, "number", reason)
}

impl QpType {
    pub(super) const fn code(self) -> u8 {
        match self {
            Self::Rc => abi::qp_type::RC,
            Self::Uc => abi::qp_type::UC,
            Self::Ud => abi::qp_type::UD,
            Self::XrcInitiator => abi::qp_type::XRC_INI,
            Self::XrcTarget => abi::qp_type::XRC_TGT,
            Self::RawPacket => abi::qp_type::RAW_PACKET,
            Self::DcInitiator | Self::DcTarget => abi::qp_type::DRIVER,
        }
    }
}

/// The sizes that the caller asked for. The kernel only checks and records them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QpCapacity {
    pub(crate) send_depth: u32,
    pub(crate) receive_depth: u32,
    pub(crate) send_segments: u32,
    pub(crate) receive_segments: u32,
    pub(crate) max_inline: u32,
}

/// A QP's rings. A count is a power of two, or zero for a ring that the QP lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpRings {
    pub(crate) receive: *mut u8,
    pub(crate) receive_entries: u32,
    /// The bytes of one receive WQE: a power of two, at least 16.
    pub(crate) receive_stride: u32,
    /// Straight after the receive ring, except on a raw packet QP or one with a source QPN.
    pub(crate) send: *mut u8,
    pub(crate) send_blocks: u32,
    pub(crate) record: *mut u8,
}

/// Which small payloads the card may deliver inside the CQE, for the poller to copy out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScatterToCqe {
    Off,
    Receives,
}

/// Any QP but an XRC target, which has no rings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpRequest {
    pub(crate) qp_type: QpType,
    pub(crate) pd: Handle<kind::Pd>,
    pub(crate) send_cq: Handle<kind::Cq>,
    /// An XRC initiator has none, and this is ignored.
    pub(crate) receive_cq: Handle<kind::Cq>,
    pub(crate) srq: Option<Handle<kind::Srq>>,
    pub(crate) capacity: QpCapacity,
    pub(crate) rings: QpRings,
    /// Below `0xFF_FFFF`. Every CQE of the QP carries it.
    pub(crate) user_index: u32,
    pub(crate) uar_page_id: u32,
    pub(crate) scatter_to_cqe: ScatterToCqe,
    pub(crate) flags: QpFlags,
    pub(crate) source_qpn: Option<QpNumber>,
}

/// A queue pair in the kernel.
#[derive(Debug)]
pub(crate) struct KernelQp {
    pub(super) object: Object<kind::Qp>,
    pub(super) number: QpNumber,
    pub(super) qp_type: QpType,
    /// The multicast groups that it is attached to. The kernel refuses to destroy it before
    /// it has left them all.
    pub(super) groups: Mutex<Vec<Attachment>>,
    /// How many of INIT, RTR and RTS this handle has taken it through since its last reset.
    pub(super) steps_taken: AtomicU8,
    pub(super) ece: QpEce,
}

impl KernelQp {
    pub(super) fn new(object: Object<kind::Qp>, number: u32, qp_type: QpType) -> Self {
        Self {
            object,
            number: QpNumber::new(number),
            qp_type,
            groups: Mutex::default(),
            steps_taken: AtomicU8::new(0),
            ece: QpEce::default(),
        }
    }

    pub(crate) fn number(&self) -> QpNumber {
        self.number
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.object.context()
    }

    /// Leaves its multicast groups, then does [`Object::destroy`]. Its flow rules must be gone.
    pub(crate) fn destroy(&mut self) -> Result<()> {
        self.leave_all_groups();
        self.object.destroy()
    }
}

impl Drop for KernelQp {
    fn drop(&mut self) {
        self.leave_all_groups();
    }
}

/// A QP's creation in the terms that both commands share.
struct Creation {
    qp_type: QpType,
    pd: Option<Handle<kind::Pd>>,
    domain: Option<Handle<kind::Xrcd>>,
    send_cq: Option<Handle<kind::Cq>>,
    receive_cq: Option<Handle<kind::Cq>>,
    srq: Option<Handle<kind::Srq>>,
    capacity: abi::Capacity,
    flags: QpFlags,
    source_qpn: Option<QpNumber>,
    driver: mlx5::CreateQp,
}

impl Context {
    /// # Safety
    /// The card reads the rings and the record until the QP is destroyed, and reads and writes
    /// wherever the rings' entries point.
    pub(crate) unsafe fn create_qp(self: &Arc<Self>, request: &QpRequest) -> Result<KernelQp> {
        self.check_type(request)?;
        self.check_flags(request)?;
        let QpRequest {
            qp_type,
            rings,
            capacity,
            ..
        } = *request;
        let limits = self.limits();
        Error::check_limit(
            CREATE,
            "send blocks",
            rings.send_blocks,
            limits.max_send_blocks,
        )?;
        let receives = rings.receive_entries;
        Error::check_limit(
            CREATE,
            "receive depth",
            receives,
            limits.max_receive_entries,
        )?;
        let receive_bytes = u64::from(receives) * u64::from(rings.receive_stride);
        let send_bytes = u64::from(rings.send_blocks) * SEND_BLOCK_BYTES;
        let privileged = qp_type == QpType::RawPacket || request.source_qpn.is_some();
        let start = address(if receives == 0 {
            rings.send
        } else {
            rings.receive
        });
        if !privileged && send_bytes != 0 && address(rings.send) != start + receive_bytes {
            return Err(Error::invalid(
                CREATE,
                "the send ring",
                "must follow the receive ring",
            ));
        }
        if qp_type == QpType::XrcInitiator {
            self.check_xrc()?;
        }
        let mut flags = request.flags;
        let scatter = match request.scatter_to_cqe {
            ScatterToCqe::Off => 0,
            ScatterToCqe::Receives => {
                // The kernel would take this as leave to put read results in CQEs too. The card
                // has no signal-all setting: the ring marks every WQE.
                flags.remove(QpFlags::SIGNAL_ALL);
                qp_flag::SCATTER_CQE
            }
        };
        let creation = Creation {
            qp_type,
            pd: Some(request.pd),
            domain: None,
            send_cq: Some(request.send_cq),
            receive_cq: (qp_type != QpType::XrcInitiator).then_some(request.receive_cq),
            srq: request.srq,
            capacity: abi::Capacity {
                max_send_wr: capacity.send_depth,
                max_recv_wr: if receives == 0 {
                    0
                } else {
                    capacity.receive_depth.max(1)
                },
                max_send_sge: capacity.send_segments,
                max_recv_sge: if receives == 0 {
                    0
                } else {
                    capacity.receive_segments
                },
                max_inline_data: capacity.max_inline,
            },
            flags,
            source_qpn: request.source_qpn,
            driver: mlx5::CreateQp {
                buf_addr: start,
                db_addr: address(rings.record),
                sq_wqe_count: rings.send_blocks,
                rq_wqe_count: receives,
                rq_wqe_shift: if receives == 0 {
                    0
                } else {
                    rings.receive_stride.trailing_zeros()
                },
                flags: scatter | dc::type_flag(qp_type) | qp_flag::UAR_PAGE_INDEX,
                uidx: request.user_index,
                bfreg_index: request.uar_page_id,
                ece_options: self.ece_query().0,
                sq_buf_addr: if privileged { address(rings.send) } else { 0 },
                ..Default::default()
            },
        };
        self.submit(&creation).map_err(|error| {
            let error = self.blame_memlock(error, receive_bytes + send_bytes);
            let blocks_loopback = flags.contains(QpFlags::BLOCK_MULTICAST_LOOPBACK);
            match error.errno() {
                Some(libc::EPERM) if privileged => blame_net_raw(error),
                // It is the one flag whose capability the kernel does not tell us beforehand.
                Some(libc::EOPNOTSUPP) if blocks_loopback => {
                    Error::unsupported("QpFlags::BLOCK_MULTICAST_LOOPBACK", "the card lacks it")
                }
                _ => dc::blame_card(qp_type, error),
            }
        })
    }

    /// Creates the receiving end of an XRC connection, whose messages go to the domain's SRQs.
    pub(crate) fn create_xrc_target(
        self: &Arc<Self>,
        domain: Handle<kind::Xrcd>,
    ) -> Result<KernelQp> {
        self.submit(&Creation {
            qp_type: QpType::XrcTarget,
            pd: None,
            domain: Some(domain),
            send_cq: None,
            receive_cq: None,
            srq: None,
            capacity: abi::Capacity::default(),
            flags: QpFlags::empty(),
            source_qpn: None,
            driver: mlx5::CreateQp::default(),
        })
    }

    /// Opens another handle to an XRC target. The kernel sends such a handle no events.
    pub(crate) fn open_xrc_target(
        self: &Arc<Self>,
        domain: Handle<kind::Xrcd>,
        number: QpNumber,
    ) -> Result<KernelQp> {
        let request = abi::OpenQp {
            user_handle: UserHandle::unique().0,
            pd_handle: domain.raw(),
            qpn: number.get(),
            qp_type: QpType::XrcTarget.code(),
            ..Default::default()
        };
        let mut response = abi::QpResponse::default();
        self.run(
            OPEN,
            Command::plain(command::OPEN_QP, &request).response(&mut response),
        )
        .map_err(|error| match error.errno() {
            Some(libc::EINVAL) => not_an_xrc_target(number),
            _ => error,
        })?;
        tracing::debug!(handle = response.qp_handle, %number, "opened an XRC target");
        Ok(KernelQp::new(
            Object::new(self, response.qp_handle),
            response.qpn,
            QpType::XrcTarget,
        ))
    }

    fn check_type(&self, request: &QpRequest) -> Result<()> {
        let has_ring = request.rings.receive_entries != 0;
        match request.qp_type {
            QpType::XrcTarget => Err(Error::invalid(
                CREATE,
                "type",
                "is an XRC target, which an XRC domain makes",
            )),
            QpType::XrcInitiator if !self.capabilities().xrc => {
                Err(Error::unsupported("XRC", "the card does not offer it"))
            }
            QpType::XrcInitiator if has_ring || request.srq.is_some() => Err(Error::invalid(
                CREATE,
                "type",
                "is an XRC initiator, which cannot receive",
            )),
            QpType::Uc | QpType::RawPacket if request.srq.is_some() => {
                Err(Error::invalid(CREATE, "srq", "is only for RC and UD QPs"))
            }
            QpType::RawPacket if self.link_layer()? != LinkLayer::Ethernet => {
                let why = "the port is InfiniBand; use an Ethernet port, or switch this one with \
                           `mlxconfig set LINK_TYPE_P1=ETH`";
                Err(Error::unsupported("a raw packet QP", why))
            }
            _ if has_ring && request.srq.is_some() => Err(Error::invalid(
                CREATE,
                "receive depth",
                "must be zero with an SRQ",
            )),
            _ => Ok(()),
        }
    }

    fn check_flags(&self, request: &QpRequest) -> Result<()> {
        let card = self.capabilities();
        let is_raw = request.qp_type == QpType::RawPacket;
        let unknown = request.flags.bits() & !QpFlags::all().bits();
        if unknown != 0 {
            let reason = format!("have the unknown bits {unknown:#x}");
            return Err(Error::invalid(CREATE, "the flags", reason));
        }
        for (flag, name, fits, offered) in [
            (
                QpFlags::SCATTER_FCS,
                "QpFlags::SCATTER_FCS",
                is_raw,
                card.ethernet.scatter_fcs,
            ),
            (
                QpFlags::STRIP_VLAN,
                "QpFlags::STRIP_VLAN",
                is_raw,
                card.ethernet.strip_vlan,
            ),
            (
                QpFlags::PCI_END_PADDING,
                "QpFlags::PCI_END_PADDING",
                true,
                card.pci_end_padding,
            ),
        ] {
            if request.flags.contains(flag) && !fits {
                return Err(Error::invalid(CREATE, name, "is only for raw packet QPs"));
            }
            if request.flags.contains(flag) && !offered {
                return Err(Error::unsupported(name, "the card lacks it"));
            }
        }
        if let Some(source) = request.source_qpn {
            Error::check_limit(CREATE, "source QPN", source.get(), 0xFF_FFFF)?;
            if request.qp_type != QpType::Ud || self.link_layer()? != LinkLayer::InfiniBand {
                return Err(Error::invalid(
                    CREATE,
                    "source QPN",
                    "is only for UD on InfiniBand",
                ));
            }
        }
        Ok(())
    }

    /// All ports of an mlx5 device have the same link layer.
    fn link_layer(&self) -> Result<LinkLayer> {
        Ok(self.query_port(PortNumber::FIRST)?.link_layer)
    }

    fn submit(self: &Arc<Self>, creation: &Creation) -> Result<KernelQp> {
        let user_handle = UserHandle::unique();
        // The method takes no flag but signal-all on connected types; the extended command does.
        let method_takes_flags = matches!(creation.qp_type, QpType::Ud | QpType::RawPacket)
            || (creation.flags - QpFlags::SIGNAL_ALL).is_empty();
        let mut driver = mlx5::CreateQpResponse::default();
        let (handle, number) = if self.transport == Transport::Ioctl && method_takes_flags {
            self.create_by_method(creation, user_handle, &mut driver)?
        } else {
            self.create_by_command(creation, user_handle, &mut driver)?
        };
        let object = Object::new(self, handle).with_events(user_handle, number);
        let mut qp = KernelQp::new(object, number, creation.qp_type);
        qp.ece.offered.0 = driver.ece_options;
        tracing::debug!(handle, %qp.number, ?qp.qp_type, ?creation.flags, "created a QP");
        Ok(qp)
    }

    fn create_by_method(
        &self,
        creation: &Creation,
        user_handle: UserHandle,
        driver: &mut mlx5::CreateQpResponse,
    ) -> Result<(u32, u32)> {
        let (mut granted, mut number) = (abi::Capacity::default(), 0u32);
        let async_fd = self.async_fd();
        let mut call = Ioctl::new(object::QP, method::QP_CREATE);
        call.creates(create_qp::HANDLE)
            .handle(create_qp::PD_HANDLE, creation.pd)
            .handle(create_qp::XRCD_HANDLE, creation.domain)
            .handle(create_qp::SEND_CQ_HANDLE, creation.send_cq)
            .handle(create_qp::RECV_CQ_HANDLE, creation.receive_cq)
            .handle(create_qp::SRQ_HANDLE, creation.srq)
            .u64(create_qp::TYPE, creation.qp_type.code())
            .u64(create_qp::USER_HANDLE, user_handle.0)
            .input(create_qp::CAP, &creation.capacity)
            .fd(create_qp::EVENT_FD, &async_fd)
            .output(create_qp::RESP_CAP, &mut granted)
            .output(create_qp::RESP_QP_NUM, &mut number)
            .driver(creation.driver.as_bytes(), driver.as_mut_bytes());
        if !creation.flags.is_empty() {
            call.u32(create_qp::FLAGS, creation.flags.bits());
        }
        if let Some(source) = creation.source_qpn {
            call.u32(create_qp::SOURCE_QPN, source.get());
        }
        let handle = self.ioctl(CREATE, &mut call)?;
        Ok((handle, number))
    }

    fn create_by_command(
        &self,
        creation: &Creation,
        user_handle: UserHandle,
        driver: &mut mlx5::CreateQpResponse,
    ) -> Result<(u32, u32)> {
        let source_flag = creation.source_qpn.map_or(0, |_| abi::CREATE_SOURCE_QPN);
        let request = abi::CreateQp {
            user_handle: user_handle.0,
            // An XRC target's domain goes in the place of the PD.
            pd_handle: creation
                .pd
                .map(Handle::raw)
                .or(creation.domain.map(Handle::raw))
                .unwrap_or(0),
            send_cq_handle: creation.send_cq.map_or(0, Handle::raw),
            recv_cq_handle: creation.receive_cq.map_or(0, Handle::raw),
            srq_handle: creation.srq.map_or(0, Handle::raw),
            max_send_wr: creation.capacity.max_send_wr,
            max_recv_wr: creation.capacity.max_recv_wr,
            max_send_sge: creation.capacity.max_send_sge,
            max_recv_sge: creation.capacity.max_recv_sge,
            max_inline_data: creation.capacity.max_inline_data,
            sq_sig_all: creation.flags.contains(QpFlags::SIGNAL_ALL).into(),
            qp_type: creation.qp_type.code(),
            is_srq: creation.srq.is_some().into(),
            create_flags: (creation.flags - QpFlags::SIGNAL_ALL).bits() | source_flag,
            source_qpn: creation.source_qpn.map_or(0, QpNumber::get),
            ..Default::default()
        };
        let mut core = abi::CreateQpResponse::default();
        let command = Command::extended(extended::CREATE_QP, &request)
            .response(&mut core)
            .driver(creation.driver.as_bytes(), driver.as_mut_bytes());
        self.run(CREATE, command)?;
        Ok((core.base.qp_handle, core.base.qpn))
    }
}
