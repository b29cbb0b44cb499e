//! The commands that create or open a QP, as far as the uverbs core checks them. Each takes different flags.

use zerocopy::FromZeros;

use super::Session;
use super::abi::{CreateQp, CreateQpEx, OpenQp, QpCaps, QpResponse};
use super::ioctl::Attributes;
use super::methods::create_qp;
use super::object::{Body, Cq, IndirectionTable, Resource, Srq};
use super::write::Call;
use crate::card::{PdNumber, QpNumber, SrqKind, XrcdNumber};
use crate::embedded::errno::*;
use crate::embedded::events::Subscription;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QpType {
    Rc,
    Uc,
    Ud,
    RawPacket,
    XrcInitiator,
    XrcTarget,
    /// A DC QP, until the driver's data says which end it is.
    Driver,
    DcInitiator,
    DcTarget,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct CreateFlags: u32 {
        const BLOCK_MULTICAST_LOOPBACK = 1 << 1;
        const CROSS_CHANNEL = 0b111 << 2;
        const SCATTER_FCS = 1 << 8;
        const STRIP_VLAN = 1 << 9;
        const SOURCE_QPN = 1 << 10;
        const END_PADDING = 1 << 11;
        const SIGNAL_ALL = 1 << 12;
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct QpRequest {
    pub kind: QpType,
    pub flags: CreateFlags,
    pub caps: QpCaps,
    pub pd: Option<PdNumber>,
    pub domain: Option<XrcdNumber>,
    pub send_cq: Option<Cq>,
    pub recv_cq: Option<Cq>,
    pub srq: Option<Srq>,
    pub table: Option<IndirectionTable>,
    pub source_qp: Option<QpNumber>,
    pub events: Subscription,
}

impl QpRequest {
    fn new(kind: QpType, caps: QpCaps, events: Subscription) -> Self {
        Self {
            kind,
            flags: CreateFlags::empty(),
            caps,
            pd: None,
            domain: None,
            send_cq: None,
            recv_cq: None,
            srq: None,
            table: None,
            source_qp: None,
            events,
        }
    }
}

impl Session<'_> {
    fn qp_type(&self, code: u32) -> Result<QpType> {
        match code {
            2 => Ok(QpType::Rc),
            3 => Ok(QpType::Uc),
            4 => Ok(QpType::Ud),
            8 if self.device.net_raw => Ok(QpType::RawPacket),
            8 => Err(EPERM),
            9 => Ok(QpType::XrcInitiator),
            10 => Ok(QpType::XrcTarget),
            0xff => Ok(QpType::Driver),
            _ => Err(EINVAL),
        }
    }

    /// Makes it a request for an RSS QP, which has no other way to receive.
    fn take_table(&mut self, request: &mut QpRequest, handle: u32, receives: bool) -> Result {
        request.table = Some(self.parent_table(handle)?);
        let caps = request.caps;
        require(
            !receives && caps.max_recv_wr == 0 && caps.max_recv_sge == 0,
            EINVAL,
        )
    }

    /// The SRQ of a QP. One of the XRC kind is never attached: senders name it.
    fn attachable_srq(&mut self, handle: u32) -> Result<Srq> {
        let srq = self.parent_srq(handle)?;
        require(!matches!(srq.kind, SrqKind::Xrc { .. }), EINVAL)?;
        Ok(srq)
    }
}

pub(super) fn create_plain(session: &mut Session<'_>, call: &Call) -> Result {
    let CreateQp { fields, .. } = session.request(call)?;
    create_by_write(
        session,
        call,
        &CreateQpEx {
            fields,
            ..CreateQpEx::new_zeroed()
        },
    )
}

pub(super) fn create_extended(session: &mut Session<'_>, call: &Call) -> Result {
    let command: CreateQpEx = session.request(call)?;
    require(
        command.comp_mask <= 1 && command.fields.reserved == 0,
        EINVAL,
    )?;
    create_by_write(session, call, &command)
}

fn create_by_write(session: &mut Session<'_>, call: &Call, command: &CreateQpEx) -> Result {
    let fields = command.fields;
    let events = Subscription {
        user_handle: fields.user_handle,
        ..Subscription::default()
    };
    let mut request = QpRequest::new(session.qp_type(fields.kind.into())?, fields.caps, events);
    let handle = session.new_handle()?;
    if command.comp_mask != 0 {
        session.take_table(&mut request, command.indirection_table, fields.has_srq != 0)?;
        request.send_cq = (fields.caps.max_send_wr != 0)
            .then(|| session.parent_cq(fields.send_cq))
            .transpose()?;
        request.pd = Some(session.parent_pd(fields.pd)?);
    } else if request.kind == QpType::XrcTarget {
        request.domain = Some(session.parent_xrcd(fields.pd).map_err(|_| EINVAL)?);
    } else {
        if request.kind == QpType::XrcInitiator {
            (request.caps.max_recv_wr, request.caps.max_recv_sge) = (0, 0);
        } else {
            request.srq = (fields.has_srq != 0)
                .then(|| session.attachable_srq(fields.srq))
                .transpose()?;
            request.recv_cq = Some(session.parent_cq(fields.recv_cq)?);
        }
        request.send_cq = Some(session.parent_cq(fields.send_cq)?);
        request.pd = Some(session.parent_pd(fields.pd)?);
    }
    request.flags = CreateFlags::from_bits(command.flags)
        .filter(|flags| !flags.contains(CreateFlags::SIGNAL_ALL))
        .ok_or(EINVAL)?;
    require(
        session.device.net_raw || !request.flags.contains(CreateFlags::SOURCE_QPN),
        EPERM,
    )?;
    request.source_qp = request
        .flags
        .contains(CreateFlags::SOURCE_QPN)
        .then_some(QpNumber(command.source_qpn));
    request
        .flags
        .set(CreateFlags::SIGNAL_ALL, fields.signal_all != 0);
    let (number, caps) = session.create_qp(&request, &call.driver)?;
    let response_length = call.core.out_len.min(size_of::<QpResponse>()) as u32;
    call.core.fill(&QpResponse {
        handle,
        number: number.0,
        caps,
        reserved: 0,
        comp_mask: 0,
        response_length,
    })
}

pub(super) fn create_native(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let events = Subscription {
        user_handle: attributes.value(create_qp::USER_HANDLE)?,
        asynchronous: attributes.channel(create_qp::EVENTS),
        completions: None,
    };
    let kind = session.qp_type(attributes.constant(create_qp::TYPE)?)?;
    let mut request = QpRequest::new(kind, attributes.value(create_qp::CAPS)?, events);
    let needed = |id| attributes.handle(id).ok_or(ENOENT);
    if kind == QpType::XrcTarget {
        require(
            ![create_qp::RECV_CQ, create_qp::SEND_CQ, create_qp::PD]
                .into_iter()
                .any(|id| attributes.has(id)),
            EINVAL,
        )?;
        request.domain = Some(session.parent_xrcd(needed(create_qp::XRCD)?)?);
    } else {
        let initiator = kind == QpType::XrcInitiator;
        require(
            !(attributes.has(create_qp::XRCD) || initiator && attributes.has(create_qp::SRQ)),
            EINVAL,
        )?;
        request.pd = Some(session.parent_pd(needed(create_qp::PD)?)?);
        if let Some(table) = attributes.handle(create_qp::INDIRECTION_TABLE) {
            let receives = attributes.has(create_qp::RECV_CQ) || attributes.has(create_qp::SRQ);
            session.take_table(&mut request, table, receives)?;
        }
        let rss = request.table.is_some();
        request.send_cq = (!rss || request.caps.max_send_wr != 0)
            .then(|| session.parent_cq(needed(create_qp::SEND_CQ)?))
            .transpose()?;
        request.recv_cq = (!initiator && !rss)
            .then(|| session.parent_cq(needed(create_qp::RECV_CQ)?))
            .transpose()?;
    }

    let by_type = match kind {
        QpType::RawPacket | QpType::Driver => CreateFlags::CROSS_CHANNEL
            .union(CreateFlags::SOURCE_QPN)
            .complement(),
        QpType::Ud => {
            CreateFlags::SIGNAL_ALL
                | CreateFlags::BLOCK_MULTICAST_LOOPBACK
                | CreateFlags::END_PADDING
        }
        _ => CreateFlags::SIGNAL_ALL,
    };
    request.flags =
        CreateFlags::from_bits_retain(attributes.flags(create_qp::OPTIONS, by_type.bits())?);
    // Unlike the write command, the method asks for no privilege here.
    request.source_qp = attributes.value(create_qp::SOURCE_QPN).ok().map(QpNumber);
    request
        .flags
        .set(CreateFlags::SOURCE_QPN, request.source_qp.is_some());
    match attributes.handle(create_qp::SRQ) {
        Some(srq) if kind == QpType::XrcTarget => require(
            matches!(session.parent_srq(srq)?.kind, SrqKind::Xrc { .. }),
            EINVAL,
        )?,
        Some(srq) => request.srq = Some(session.attachable_srq(srq)?),
        None => {}
    }
    session.notes.add(&request);
    let (number, caps) = session.create_qp(&request, &attributes.driver_data())?;
    attributes.fill(create_qp::GRANTED, &caps)?;
    attributes.put(create_qp::NUMBER, &number.0)
}

/// Opens another handle on an XRC target. The handle gets no events.
pub(super) fn open(session: &mut Session<'_>, call: &Call) -> Result {
    let command: OpenQp = session.request(call)?;
    let handle = session.new_handle()?;
    let domain = session.parent_xrcd(command.xrcd).map_err(|_| EINVAL)?;
    require(
        session.qp_type(command.kind.into()) == Ok(QpType::XrcTarget),
        EINVAL,
    )?;
    let number = QpNumber(command.number);
    session
        .device
        .qps
        .get_mut(&number)
        .filter(|qp| qp.domain == Some(domain))
        .ok_or(EINVAL)?
        .handles += 1;
    session.acquired.push(Resource::QpHandle(number));
    session.created = Some(Body::Qp(number));
    call.core.fill(&QpResponse {
        handle,
        number: number.0,
        ..QpResponse::new_zeroed()
    })
}
