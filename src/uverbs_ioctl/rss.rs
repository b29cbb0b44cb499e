//! Receive work queues, tables of them, and the raw QPs that spread frames over a table.
#![allow(unsafe_code)]

use std::sync::Arc;

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::rss::{self as abi, command, hash, id};
use super::abi::verbs::extended;
use super::abi::{mlx5, qp};
use super::command::{Command, Ioctl, address};
use super::context::{Context, blame_net_raw};
use super::events::UserHandle;
use super::object::{Handle, Kind, Object, kind};
use super::qp::KernelQp;
use super::seam::DeviceFile;
use crate::types::{FlowRule, IpMatch, PortMatch, QpNumber, QpType, Result, Transport};

/// The kernel takes no other length of Toeplitz key.
pub(crate) const KEY_BYTES: usize = 40;

/// A receive queue that belongs to no QP.
pub(crate) enum Wq {}
/// A power of two of them, which the low bits of a hash choose from.
pub(crate) enum Table {}

#[allow(private_interfaces)]
impl Kind for Wq {
    const DESTROY: &'static str = "destroy a frame queue";

    fn destroy(file: &DeviceFile, handle: Handle<Self>, via: Transport) -> Result<(), Errno> {
        if via == Transport::Write {
            let request = abi::DestroyWq {
                comp_mask: 0,
                wq_handle: handle.raw(),
            };
            return Command::extended(command::DESTROY_WQ, &request)
                .response(&mut abi::DestroyWqResponse::default())
                .run(file, via);
        }
        Ioctl::new(id::OBJECT_WQ, id::METHOD_WQ_DESTROY)
            .output(id::ATTR_DESTROY_WQ_RESP, &mut 0u32)
            .handle(id::ATTR_DESTROY_WQ_HANDLE, handle)
            .run(file)
            .map(drop)
    }
}

#[allow(private_interfaces)]
impl Kind for Table {
    const DESTROY: &'static str = "destroy a table of frame queues";

    fn destroy(file: &DeviceFile, handle: Handle<Self>, via: Transport) -> Result<(), Errno> {
        if via == Transport::Write {
            let request = abi::DestroyTable {
                comp_mask: 0,
                ind_tbl_handle: handle.raw(),
            };
            return Command::extended(command::DESTROY_RWQ_IND_TBL, &request).run(file, via);
        }
        Ioctl::new(id::OBJECT_RWQ_IND_TBL, id::METHOD_RWQ_IND_TBL_DESTROY)
            .handle(id::ATTR_DESTROY_RWQ_IND_TBL_HANDLE, handle)
            .run(file)
            .map(drop)
    }
}

/// Every count and size is a power of two.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WqRequest {
    pub(crate) pd: Handle<kind::Pd>,
    pub(crate) cq: Handle<kind::Cq>,
    pub(crate) ring: *mut u8,
    pub(crate) record: *mut u8,
    pub(crate) entries: u32,
    pub(crate) wqe_bytes: usize,
    /// The bytes of a stride, and the strides of a buffer.
    pub(crate) striding: Option<(u32, u32)>,
    pub(crate) strip_vlan: bool,
}

/// The headers that a QP hashes: those of one IP version and at most one transport, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HashFields(u64);

impl HashFields {
    pub(crate) const NONE: Self = Self(0);
    const IPV4: u64 = hash::SRC_IPV4 | hash::DST_IPV4;
    const IPV6: u64 = hash::SRC_IPV6 | hash::DST_IPV6;
    const TCP: u64 = hash::SRC_PORT_TCP | hash::DST_PORT_TCP;
    const UDP: u64 = hash::SRC_PORT_UDP | hash::DST_PORT_UDP;

    /// Every result of [`of`](Self::of).
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let with_ports = |ip| [0, Self::TCP, Self::UDP].map(|ports| Self(ip | ports));
        [Self::IPV4, Self::IPV6].into_iter().flat_map(with_ports)
    }

    /// The headers that all of a rule's frames have, if it names an IP version.
    pub(crate) fn of(rule: &FlowRule) -> Option<Self> {
        let ip = match (rule.ip, rule.ether_type) {
            (Some(IpMatch::V4 { .. }), _) | (None, Some(0x0800)) => Self::IPV4,
            (Some(IpMatch::V6 { .. }), _) | (None, Some(0x86dd)) => Self::IPV6,
            _ => return None,
        };
        Some(Self(match rule.ports {
            Some(PortMatch::Tcp { .. }) => ip | Self::TCP,
            Some(PortMatch::Udp { .. }) => ip | Self::UDP,
            None => ip,
        }))
    }
}

impl Context {
    /// Creates a receive queue and starts it. It also gives the card's number for the queue.
    ///
    /// # Safety
    /// The card reads the ring and the record until the object is destroyed, and writes wherever
    /// the ring's entries point.
    pub(crate) unsafe fn create_wq(
        self: &Arc<Self>,
        operation: &'static str,
        request: &WqRequest,
    ) -> Result<(Object<Wq>, QpNumber)> {
        let core = abi::CreateWq {
            wq_type: abi::wq::WQT_RQ,
            user_handle: UserHandle::unique().0,
            pd_handle: request.pd.raw(),
            cq_handle: request.cq.raw(),
            max_wr: request.entries,
            max_sge: 1,
            create_flags: if request.strip_vlan {
                abi::wq::WQ_FLAGS_CVLAN_STRIPPING
            } else {
                0
            },
            ..Default::default()
        };
        let mut driver = abi::DriverCreateWq {
            buf_addr: address(request.ring),
            db_addr: address(request.record),
            rq_wqe_count: request.entries,
            rq_wqe_shift: request.wqe_bytes.ilog2(),
            ..Default::default()
        };
        if let Some((stride_bytes, strides)) = request.striding {
            driver.comp_mask = abi::driver::CREATE_WQ_STRIDING_RQ;
            driver.single_stride_log_num_of_bytes = stride_bytes.ilog2();
            driver.single_wqe_log_num_of_strides = strides.ilog2();
        }
        let mut response = abi::CreateWqResponse::default();
        let create = Command::extended(command::CREATE_WQ, &core)
            .response(&mut response)
            .driver(driver.as_bytes(), &mut []);
        let ring_bytes = u64::from(request.entries) * request.wqe_bytes as u64;
        (self.run(operation, create)).map_err(|error| self.blame_memlock(error, ring_bytes))?;
        let object = Object::new(self, response.wq_handle);
        let ready = abi::ModifyWq {
            attr_mask: abi::WQ_STATE,
            wq_handle: response.wq_handle,
            wq_state: abi::WQ_READY,
            ..Default::default()
        };
        let no_options = abi::DriverModifyWq::default();
        let start = Command::extended(command::MODIFY_WQ, &ready);
        self.run(operation, start.driver(no_options.as_bytes(), &mut []))?;
        tracing::debug!(
            handle = response.wq_handle,
            ?request,
            "created a receive work queue"
        );
        Ok((object, QpNumber::new(response.wqn)))
    }

    /// `queues` are a power of two, and may repeat. The table must be destroyed before them.
    pub(crate) fn create_table(
        self: &Arc<Self>,
        operation: &'static str,
        queues: &[Handle<Wq>],
    ) -> Result<Object<Table>> {
        let header = abi::CreateTable {
            comp_mask: 0,
            log_ind_tbl_size: queues.len().ilog2(),
        };
        let mut handles: Vec<_> = queues.iter().map(|queue| queue.raw()).collect();
        // An extended command has whole eight-byte words.
        handles.resize(handles.len().next_multiple_of(2), 0);
        let request = [header.as_bytes(), handles.as_bytes()].concat();
        let mut response = abi::CreateTableResponse::default();
        let create = Command::extended(command::CREATE_RWQ_IND_TBL, request.as_slice());
        self.run(operation, create.response(&mut response))?;
        Ok(Object::new(self, response.ind_tbl_handle))
    }

    /// A QP that only takes rules, and is live at once. It must be destroyed before the table,
    /// which has one entry if nothing is hashed.
    pub(crate) fn create_rss_qp(
        self: &Arc<Self>,
        operation: &'static str,
        pd: Handle<kind::Pd>,
        table: Handle<Table>,
        fields: HashFields,
        key: &[u8; KEY_BYTES],
    ) -> Result<KernelQp> {
        let core = qp::CreateQp {
            user_handle: UserHandle::unique().0,
            pd_handle: pd.raw(),
            qp_type: QpType::RawPacket.code(),
            comp_mask: abi::wq::CREATE_QP_MASK_IND_TABLE,
            rwq_ind_tbl_handle: table.raw(),
            ..Default::default()
        };
        let mut driver = abi::DriverCreateQp {
            rx_hash_fields_mask: fields.0,
            rx_hash_function: hash::FUNC_TOEPLITZ as u8,
            rx_key_len: KEY_BYTES as u8,
            ..Default::default()
        };
        driver.rx_hash_key[..KEY_BYTES].copy_from_slice(key);
        let mut response = qp::CreateQpResponse::default();
        let mut unused = mlx5::CreateQpResponse::default();
        let create = Command::extended(extended::CREATE_QP, &core)
            .response(&mut response)
            .driver(driver.as_bytes(), unused.as_mut_bytes());
        self.run(operation, create).map_err(blame_net_raw)?;
        let object = Object::new(self, response.base.qp_handle);
        Ok(KernelQp::new(object, response.base.qpn, QpType::RawPacket))
    }
}
