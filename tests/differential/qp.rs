//! Good commands for QPs, address handles and flow rules.

use crate::abi::ioctl::{create_qp, method, object};
use crate::abi::qp::{self, qp_type};
use crate::abi::verbs::{command, extended};
use crate::abi::{flow, mlx5};
use crate::command::Command;
use crate::session::{Session, place};

/// `enum ib_qp_state`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    Rtr,
    Rts,
}

/// `enum ib_qp_attr_mask`.
mod mask {
    pub const STATE: u32 = 1;
    pub const ACCESS: u32 = 1 << 3;
    pub const PKEY: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    /// The address, the MTU, the receive PSN and the peer's number.
    pub const PEER: u32 = 1 << 7 | 1 << 8 | 1 << 12 | 1 << 20;
    /// The RNR timer and the responder's read depth.
    pub const RESPONDER: u32 = 1 << 15 | 1 << 17;
    pub const TIMEOUT: u32 = 1 << 9;
    /// Both retry counts and the requester's read depth.
    pub const REQUESTER: u32 = TIMEOUT | 1 << 10 | 1 << 11 | 1 << 13;
    pub const SEND_PSN: u32 = 1 << 16;
}

impl Session {
    pub fn create_qp(&mut self, qp_type: u8, with_srq: bool) -> Command {
        let (target, raw) = (qp_type == qp_type::XRC_TGT, qp_type == qp_type::RAW_PACKET);
        let receives = if with_srq || target || qp_type == qp_type::XRC_INI {
            0
        } else {
            16
        };
        let sends = if target { 0 } else { 16 };
        let request = qp::CreateQp {
            pd_handle: if target { self.xrcd() } else { self.pd() },
            send_cq_handle: self.cq(),
            recv_cq_handle: self.cq(),
            srq_handle: if with_srq { self.srq() } else { 0 },
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: sends.min(1),
            max_recv_sge: receives.min(1),
            qp_type,
            is_srq: with_srq.into(),
            ..Default::default()
        };
        let core = if self.by_method() {
            self.create_qp_method(&request)
        } else {
            Command::extended(extended::CREATE_QP, request).response::<qp::CreateQpResponse>()
        };
        let rings = mlx5::CreateQp {
            buf_addr: self.arena + place::QP_RING,
            db_addr: self.arena + place::RECORDS + 128,
            sq_wqe_count: sends,
            rq_wqe_count: receives,
            rq_wqe_shift: if receives == 0 { 0 } else { 4 },
            flags: mlx5::qp_flag::UAR_PAGE_INDEX,
            uidx: 9,
            bfreg_index: self.uar_page(),
            sq_buf_addr: if raw {
                self.arena + place::RAW_SEND_RING
            } else {
                0
            },
            ..Default::default()
        };
        core.driver_request(if target { Default::default() } else { rings })
            .driver_response::<mlx5::CreateQpResponse>()
    }

    fn create_qp_method(&mut self, request: &qp::CreateQp) -> Command {
        let qp::CreateQp {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            ..
        } = *request;
        let capacity = qp::Capacity {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
        };
        let mut call = Command::method(object::QP, method::QP_CREATE)
            .creates(create_qp::HANDLE, "handle")
            .input(create_qp::TYPE, "type", u64::from(request.qp_type))
            .input(create_qp::USER_HANDLE, "user_handle", 7u64)
            .input(create_qp::CAP, "capacity", capacity)
            .input(create_qp::FLAGS, "flags", 0u32)
            .object(create_qp::EVENT_FD, "event_fd", self.context())
            .output::<qp::Capacity>(create_qp::RESP_CAP, "granted")
            .output::<u32>(create_qp::RESP_QP_NUM, "qpn");
        if request.qp_type == qp_type::XRC_TGT {
            return call.object(create_qp::XRCD_HANDLE, "xrcd", request.pd_handle);
        }
        call = call.object(create_qp::PD_HANDLE, "pd", request.pd_handle);
        call = call.object(create_qp::SEND_CQ_HANDLE, "send_cq", request.send_cq_handle);
        if request.qp_type != qp_type::XRC_INI {
            call = call.object(create_qp::RECV_CQ_HANDLE, "recv_cq", request.recv_cq_handle);
        }
        if request.is_srq != 0 {
            call = call.object(create_qp::SRQ_HANDLE, "srq", request.srq_handle);
        }
        call
    }

    /// The session's one QP, in `state` or a later one.
    pub fn qp(&mut self, qp_type: u8, state: State) -> u32 {
        let handle = self
            .once("qp", |session| session.create_qp(qp_type, false))
            .number(&["handle"]);
        for (name, step) in [
            ("init", State::Init),
            ("rtr", State::Rtr),
            ("rts", State::Rts),
        ] {
            if step as u8 <= state as u8 {
                self.once(name, |session| session.modify_qp(qp_type, step));
            }
        }
        handle
    }

    /// Destroys the session's QP, so that the next command gets a new one.
    pub fn destroy_qp(&mut self) {
        let request = qp::DestroyQp {
            qp_handle: self.made["qp"].number(&["handle"]),
            ..Default::default()
        };
        self.send(
            Command::numbered(command::DESTROY_QP, request).response::<qp::DestroyQpResponse>(),
        );
        self.made
            .retain(|name, _| !["qp", "init", "rtr", "rts"].contains(name));
    }

    /// The way to the session's own port.
    fn loopback(&mut self) -> qp::Destination {
        qp::Destination {
            dgid: self
                .once("gid", Self::query_gid)
                .bytes(&[".gid"])
                .try_into()
                .expect("a GID"),
            dlid: self.once("port", Self::query_port).number(&[".lid"]) as u16,
            sgid_index: self.gid_index(),
            hop_limit: 64,
            is_global: self.ethernet.into(),
            port_num: 1,
            ..Default::default()
        }
    }

    /// Takes the session's QP one step on, to `state`, or from RTS back to reset.
    pub fn modify_qp(&mut self, qp_type: u8, state: State) -> Command {
        use qp_type::{RAW_PACKET, RC, UC, UD, XRC_INI, XRC_TGT};
        let before = match state {
            State::Reset => State::Rts,
            State::Init => State::Reset,
            State::Rtr => State::Init,
            State::Rts => State::Rtr,
        };
        let attributes = match (state, qp_type) {
            (State::Init, RAW_PACKET) => mask::PORT,
            (State::Init, UD) => mask::PORT | mask::PKEY | mask::QKEY,
            (State::Init, _) => mask::PORT | mask::PKEY | mask::ACCESS,
            (State::Rtr, UC | XRC_INI) => mask::PEER,
            (State::Rtr, RC | XRC_TGT) => mask::PEER | mask::RESPONDER,
            (State::Rts, UC | UD) => mask::SEND_PSN,
            (State::Rts, XRC_TGT) => mask::SEND_PSN | mask::TIMEOUT,
            (State::Rts, RC | XRC_INI) => mask::SEND_PSN | mask::REQUESTER,
            _ => 0,
        };
        let request = qp::ModifyQp {
            qp_handle: self.qp(qp_type, before),
            attr_mask: mask::STATE | attributes,
            qp_state: state as u8,
            dest: self.loopback(),
            qkey: 0x1234,
            rq_psn: 11,
            sq_psn: 12,
            dest_qp_num: 0x4321,
            qp_access_flags: 6,
            path_mtu: 3,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 8,
            min_rnr_timer: 12,
            port_num: 1,
            timeout: 14,
            retry_cnt: 6,
            rnr_retry: 7,
            ..Default::default()
        };
        Command::numbered(command::MODIFY_QP, request)
    }

    pub fn query_qp(&mut self, qp_type: u8, state: State) -> Command {
        let request = qp::QueryQp {
            response: 0,
            qp_handle: self.qp(qp_type, state),
            attr_mask: 0,
        };
        Command::numbered(command::QUERY_QP, request).response::<qp::QueryQpResponse>()
    }

    pub fn open_qp(&mut self) -> Command {
        self.qp(qp_type::XRC_TGT, State::Reset);
        let (pd_handle, qpn) = (self.xrcd(), self.made["qp"].number(&["qpn"]));
        let request = qp::OpenQp {
            pd_handle,
            qpn,
            qp_type: qp_type::XRC_TGT,
            ..Default::default()
        };
        Command::numbered(command::OPEN_QP, request).response::<qp::QpResponse>()
    }

    pub fn create_ah(&mut self) -> Command {
        let qp::Destination {
            dgid,
            dlid,
            sgid_index,
            hop_limit,
            is_global,
            port_num,
            ..
        } = self.loopback();
        let grh = qp::GlobalRoute {
            dgid,
            sgid_index,
            hop_limit,
            ..Default::default()
        };
        let attr = qp::Address {
            grh,
            dlid,
            is_global,
            port_num,
            ..Default::default()
        };
        Command::numbered(
            command::CREATE_AH,
            qp::CreateAh {
                pd_handle: self.pd(),
                attr,
                ..Default::default()
            },
        )
        .response::<qp::CreateAhResponse>()
        .driver_response::<mlx5::CreateAhResponse>()
    }

    /// Attaching and detaching take the same struct.
    pub fn multicast(&mut self, code: u32) -> Command {
        let gid = "ff12:401b::7"
            .parse::<std::net::Ipv6Addr>()
            .expect("an address")
            .octets();
        let qp_handle = self.qp(qp_type::UD, State::Init);
        Command::numbered(
            code,
            qp::AttachMulticast {
                gid,
                qp_handle,
                mlid: 0xc007,
                reserved: 0,
            },
        )
    }

    /// A rule for one UDP port over IPv4.
    pub fn create_flow(&mut self) -> Command {
        fn header<T>(r#type: u32) -> flow::SpecHeader {
            flow::SpecHeader {
                r#type,
                size: (size_of::<flow::SpecHeader>() + 2 * size_of::<T>()) as u16,
                reserved: 0,
            }
        }
        let headers = [
            header::<flow::EthernetFilter>(flow::SPEC_ETHERNET),
            header::<flow::Ipv4Filter>(flow::SPEC_IPV4),
            header::<flow::PortFilter>(flow::SPEC_UDP),
        ];
        let size = headers.iter().map(|header| header.size).sum();
        let flow_attr = flow::FlowAttributes {
            size,
            num_of_specs: 3,
            port: 1,
            ..Default::default()
        };
        let qp_handle = self.qp(qp_type::RAW_PACKET, State::Rtr);
        let port = |port: u16| flow::PortFilter {
            dst_port: port.into(),
            ..Default::default()
        };
        Command::extended(
            extended::CREATE_FLOW,
            flow::CreateFlow {
                comp_mask: 0,
                qp_handle,
                flow_attr,
            },
        )
        .and("ethernet", headers[0])
        .and("ethernet_value", flow::EthernetFilter::default())
        .and("ethernet_mask", flow::EthernetFilter::default())
        .and("ip", headers[1])
        .and("ip_value", flow::Ipv4Filter::default())
        .and("ip_mask", flow::Ipv4Filter::default())
        .and("udp", headers[2])
        .and("udp_value", port(7000))
        .and("udp_mask", port(0xffff))
        .response::<flow::CreateFlowResponse>()
    }
}
