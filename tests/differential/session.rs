//! A freshly opened device file, and good commands for it. What a command needs is made first.

use std::collections::BTreeMap;

use nix::errno::Errno;

use crate::abi::ioctl::{self, attribute, create_cq, create_srq, gid_entry, method, object};
use crate::abi::mlx5::{self, alloc_uar, uar};
use crate::abi::verbs::{self, access, command, srq_type};
use crate::command::{Command, Framing, Node, Transport};

/// Where things lie in the arena. A ring may be made larger, so each has room behind it.
pub mod place {
    pub const RECORDS: u64 = 0;
    pub const CQ_RING: u64 = 4096;
    pub const SRQ_RING: u64 = 1 << 20;
    pub const QP_RING: u64 = 2 << 20;
    pub const RAW_SEND_RING: u64 = 3 << 20;
    pub const REGION: u64 = 4 << 20;
    pub const END: u64 = 5 << 20;
}

pub struct Session {
    pub uverbs: Node,
    pub cm: Node,
    pub transport: Transport,
    pub ethernet: bool,
    /// The address of memory for rings and regions.
    pub arena: u64,
    /// The answers to what was sent in preparation.
    pub made: BTreeMap<&'static str, Command>,
}

impl Session {
    pub fn try_send(&self, command: Command) -> Result<Command, Errno> {
        let node = if matches!(command.framing, Framing::Cm(_)) {
            &self.cm
        } else {
            &self.uverbs
        };
        node.send(command, self.transport)
    }

    /// Sends a command that has to succeed.
    pub fn send(&self, command: Command) -> Command {
        let framing = command.framing;
        let side = if matches!(self.uverbs, Node::Kernel(_)) {
            "kernel"
        } else {
            "embedded face"
        };
        self.try_send(command)
            .unwrap_or_else(|errno| panic!("the {side} refused {framing:x?}: {errno}"))
    }

    /// The answer to `command`, which is sent only the first time.
    pub fn once(
        &mut self,
        name: &'static str,
        command: impl FnOnce(&mut Self) -> Command,
    ) -> &Command {
        if !self.made.contains_key(name) {
            let command = command(self);
            self.made.insert(name, self.send(command));
        }
        &self.made[name]
    }

    pub fn by_method(&self) -> bool {
        self.transport == Transport::Ioctl
    }

    pub fn get_context(&mut self) -> Command {
        let core = if self.by_method() {
            Command::method(object::DEVICE, method::GET_CONTEXT)
                .output::<u32>(attribute::GET_CONTEXT_NUM_COMP_VECTORS, "num_comp_vectors")
                .output::<u64>(attribute::GET_CONTEXT_CORE_SUPPORT, "core_support")
        } else {
            Command::numbered(command::GET_CONTEXT, verbs::GetContext::default())
                .response::<verbs::GetContextResponse>()
        };
        core.driver_request(mlx5::ContextRequest {
            total_num_bfregs: 16,
            num_low_latency_bfregs: 4,
            max_cqe_version: 1,
            lib_caps: mlx5::LIBRARY_4K_UAR | mlx5::library::DYN_UAR,
            ..Default::default()
        })
        .driver_response::<mlx5::ContextResponse>()
    }

    pub fn alloc_async_fd(&mut self) -> Command {
        self.once("context", Self::get_context);
        Command::method(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC)
            .creates(attribute::ASYNC_EVENT_ALLOC_FD_HANDLE, "async_fd")
    }

    /// Makes the context, and returns its async descriptor.
    pub fn context(&mut self) -> u32 {
        let answer = match self.transport {
            Transport::Ioctl => self.once("async", Self::alloc_async_fd),
            Transport::Write => self.once("context", Self::get_context),
        };
        answer.number(&["async_fd"])
    }

    pub fn query_port(&mut self) -> Command {
        self.context();
        if self.by_method() {
            return Command::method(object::DEVICE, method::QUERY_PORT)
                .input(attribute::QUERY_PORT_PORT_NUM, "port", 1u64)
                .output::<ioctl::PortResponse>(attribute::QUERY_PORT_RESP, "response");
        }
        Command::numbered(
            command::QUERY_PORT,
            verbs::QueryPort {
                port_num: 1,
                ..Default::default()
            },
        )
        .response::<verbs::QueryPortResponse>()
    }

    /// The index of the GID for connections: on Ethernet, RoCE v2 over IPv4.
    pub fn gid_index(&self) -> u8 {
        if self.ethernet { 3 } else { 0 }
    }

    pub fn query_gid(&mut self) -> Command {
        self.context();
        Command::method(object::DEVICE, method::QUERY_GID_ENTRY)
            .input(gid_entry::PORT, "port", 1u64)
            .input(gid_entry::GID_INDEX, "index", u64::from(self.gid_index()))
            .input(gid_entry::FLAGS, "flags", 0u32)
            .output::<ioctl::GidEntry>(gid_entry::RESP_ENTRY, "entry")
    }

    pub fn alloc_pd(&mut self) -> Command {
        self.context();
        Command::numbered(command::ALLOC_PD, verbs::AllocPd::default())
            .response::<verbs::AllocPdResponse>()
            .driver_response::<mlx5::AllocPdResponse>()
    }

    pub fn pd(&mut self) -> u32 {
        self.once("pd", Self::alloc_pd).number(&["handle"])
    }

    pub fn register(&mut self) -> Command {
        let start = self.arena + place::REGION;
        let access_flags = access::LOCAL_WRITE | access::REMOTE_WRITE;
        let request = verbs::RegMr {
            response: 0,
            start,
            length: 5000,
            hca_va: start,
            pd_handle: self.pd(),
            access_flags,
        };
        Command::numbered(command::REG_MR, request).response::<verbs::RegMrResponse>()
    }

    pub fn alloc_uar(&mut self) -> Command {
        self.context();
        Command::method(uar::OBJECT_UAR, uar::METHOD_UAR_OBJ_ALLOC)
            .creates(alloc_uar::HANDLE, "handle")
            .input(alloc_uar::TYPE, "type", mlx5::uar_type::NC)
            .output::<u64>(alloc_uar::MMAP_OFFSET, "offset")
            .output::<u32>(alloc_uar::MMAP_LENGTH, "length")
            .output::<u32>(alloc_uar::PAGE_ID, "page_id")
    }

    pub fn uar_page(&mut self) -> u32 {
        self.once("uar", Self::alloc_uar).number(&["page_id"])
    }

    pub fn create_channel(&mut self) -> Command {
        self.context();
        Command::numbered(
            command::CREATE_COMP_CHANNEL,
            verbs::CreateChannel::default(),
        )
        .response::<verbs::CreateChannelResponse>()
    }

    pub fn create_cq(&mut self) -> Command {
        let channel = self.once("channel", Self::create_channel).number(&["fd"]);
        let core = if self.by_method() {
            Command::method(object::CQ, method::CQ_CREATE)
                .creates(create_cq::HANDLE, "handle")
                .input(create_cq::CQE, "cqe", 63u32)
                .input(create_cq::USER_HANDLE, "user_handle", 7u64)
                .input(create_cq::COMP_VECTOR, "vector", 0u32)
                .object(create_cq::COMP_CHANNEL, "channel", channel)
                .object(create_cq::EVENT_FD, "event_fd", self.context())
                .output::<u32>(create_cq::RESP_CQE, "granted")
        } else {
            let request = verbs::CreateCq {
                cqe: 63,
                comp_channel: channel as i32,
                ..Default::default()
            };
            Command::numbered(command::CREATE_CQ, request).response::<verbs::CreateCqResponse>()
        };
        core.driver_request(mlx5::CreateCq {
            buf_addr: self.arena + place::CQ_RING,
            db_addr: self.arena + place::RECORDS,
            cqe_size: 64,
            flags: mlx5::cq_flag::UAR_PAGE_INDEX,
            uar_page_index: self.uar_page() as u16,
            ..Default::default()
        })
        .driver_response::<mlx5::CreateCqResponse>()
    }

    pub fn cq(&mut self) -> u32 {
        self.once("cq", Self::create_cq).number(&["handle"])
    }

    pub fn open_xrcd(&mut self) -> Command {
        self.context();
        Command::numbered(
            command::OPEN_XRCD,
            verbs::OpenXrcd {
                response: 0,
                fd: -1,
                oflags: libc::O_CREAT,
            },
        )
        .response::<verbs::OpenXrcdResponse>()
    }

    pub fn xrcd(&mut self) -> u32 {
        self.once("xrcd", Self::open_xrcd).number(&["handle"])
    }

    pub fn create_srq(&mut self, srq_type: u32) -> Command {
        let request = verbs::CreateSrq {
            srq_type,
            pd_handle: self.pd(),
            max_wr: 63,
            max_sge: 1,
            max_num_tags: if srq_type == srq_type::TM { 16 } else { 0 },
            xrcd_handle: if srq_type == srq_type::XRC {
                self.xrcd()
            } else {
                0
            },
            cq_handle: if srq_type == srq_type::BASIC {
                0
            } else {
                self.cq()
            },
            ..Default::default()
        };
        let core = if self.by_method() {
            let common = Command::method(object::SRQ, method::SRQ_CREATE)
                .creates(create_srq::HANDLE, "handle")
                .input(create_srq::TYPE, "type", u64::from(srq_type))
                .input(create_srq::USER_HANDLE, "user_handle", 7u64)
                .object(create_srq::PD_HANDLE, "pd", request.pd_handle)
                .input(create_srq::MAX_WR, "max_wr", request.max_wr)
                .input(create_srq::MAX_SGE, "max_sge", request.max_sge)
                .input(create_srq::LIMIT, "limit", 0u32)
                .object(create_srq::EVENT_FD, "event_fd", self.context())
                .output::<u32>(create_srq::RESP_MAX_WR, "granted_wr")
                .output::<u32>(create_srq::RESP_MAX_SGE, "granted_sge");
            match srq_type {
                srq_type::XRC => common
                    .object(create_srq::CQ_HANDLE, "cq", request.cq_handle)
                    .object(create_srq::XRCD_HANDLE, "xrcd", request.xrcd_handle)
                    .output::<u32>(create_srq::RESP_SRQ_NUM, "srqn"),
                srq_type::TM => common
                    .object(create_srq::CQ_HANDLE, "cq", request.cq_handle)
                    .input(
                        create_srq::MAX_NUM_TAGS,
                        "max_num_tags",
                        request.max_num_tags,
                    ),
                _ => common,
            }
        } else {
            Command::numbered(command::CREATE_XSRQ, request).response::<verbs::CreateSrqResponse>()
        };
        core.driver_request(mlx5::CreateSrq {
            buf_addr: self.arena + place::SRQ_RING,
            db_addr: self.arena + place::RECORDS + 64,
            uidx: 5,
            ..Default::default()
        })
        .driver_response::<mlx5::CreateSrqResponse>()
    }

    pub fn srq(&mut self) -> u32 {
        self.once("srq", |session| session.create_srq(srq_type::BASIC))
            .number(&["handle"])
    }
}
