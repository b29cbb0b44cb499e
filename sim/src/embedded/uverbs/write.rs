//! The write commands: their framing in `write(2)`, and the table that INVOKE_WRITE shares.

use std::fmt::Debug;
use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::*;
use super::object::Kind;
use super::{
    Session, address, context, cq, flow, memory, qp_modify, qp_query, qp_request, query, srq,
    window, work_queue,
};
use crate::embedded::caller::{Caller, cleared_from, zero_extended};
use crate::embedded::errno::*;

pub(super) const EXTENDED: u32 = 1 << 31;

/// A command's input, and where its output goes: the kernel's `ib_udata`.
#[derive(Debug)]
pub(super) struct Buffers {
    pub caller: Caller,
    pub input: Vec<u8>,
    pub out: u64,
    pub out_len: usize,
}

impl Buffers {
    /// Writes as much of `response` as there is room for.
    pub fn put(&self, response: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        self.caller.write_within(self.out, self.out_len, response)
    }

    /// Writes a response that the driver sends without looking at the room for it.
    pub fn put_whole(&self, response: &(impl IntoBytes + Immutable)) -> Result {
        require(self.out_len >= size_of_val(response), EFAULT)?;
        self.put(response)
    }

    /// Like [`put`](Self::put), and clears the rest of the room.
    pub fn fill(&self, response: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        let mut bytes = response.as_bytes().to_vec();
        bytes.resize(self.out_len, 0);
        self.caller.write(self.out, &bytes)
    }
}

/// A write command, however it came.
#[derive(Debug)]
pub(super) struct Call {
    pub core: Buffers,
    pub driver: Buffers,
}

impl Session<'_> {
    /// Decodes a command's core part. Bytes past those that the kernel knows must be zero.
    pub(super) fn request<T: FromBytes + IntoBytes + Debug>(&mut self, call: &Call) -> Result<T> {
        require(cleared_from(&call.core.input, size_of::<T>()), EOPNOTSUPP)?;
        Ok(self.decode(&call.core))
    }

    pub(super) fn decode<T: FromBytes + IntoBytes + Debug>(&mut self, buffers: &Buffers) -> T {
        let decoded = zero_extended(&buffers.input);
        self.notes.add(&decoded);
        decoded
    }
}

pub(super) struct WriteCommand {
    pub name: &'static str,
    /// The least input and the least room for output.
    pub request_len: usize,
    pub response_len: usize,
    /// In a plain write, whatever follows the request and the response is the driver's.
    driver_data: bool,
    pub handler: fn(&mut Session<'_>, &Call) -> Result,
}

pub(super) fn lookup(command: u32) -> Result<WriteCommand> {
    require(command & !(EXTENDED | 0xff) == 0, EINVAL)?;
    let core = |name, request_len, response_len, handler| WriteCommand {
        name,
        request_len,
        response_len,
        driver_data: false,
        handler,
    };
    let driver = |name, request_len, response_len, handler| WriteCommand {
        driver_data: true,
        ..core(name, request_len, response_len, handler)
    };
    let (handle, with_response) = (size_of::<HandleOnly>(), size_of::<HandleWithResponse>());
    let qp_response = offset_of!(QpResponse, comp_mask);
    Ok(match (command & EXTENDED != 0, command & 0xff) {
        (false, 0) => driver(
            "GET_CONTEXT",
            size_of::<ResponseOnly>(),
            size_of::<ContextResponse>(),
            context::get_context,
        ),
        (false, 1) => core(
            "QUERY_DEVICE",
            size_of::<ResponseOnly>(),
            size_of::<DeviceResponse>(),
            query::device,
        ),
        (false, 2) => core(
            "QUERY_PORT",
            size_of::<QueryPort>(),
            size_of::<PortResponse>(),
            query::port,
        ),
        (false, 3) => driver(
            "ALLOC_PD",
            size_of::<ResponseOnly>(),
            handle,
            memory::alloc_pd,
        ),
        (false, 4) => core("DEALLOC_PD", handle, 0, |session, call| {
            destroy(session, call, Kind::Pd)
        }),
        (false, 5) => driver(
            "CREATE_AH",
            size_of::<CreateAh>(),
            handle,
            address::create_ah,
        ),
        (false, 8) => core("DESTROY_AH", handle, 0, |session, call| {
            destroy(session, call, Kind::Ah)
        }),
        (false, 9) => driver(
            "REG_MR",
            size_of::<RegisterMr>(),
            size_of::<MrResponse>(),
            memory::register,
        ),
        (false, 13) => core("DEREG_MR", handle, 0, |session, call| {
            destroy(session, call, Kind::Mr)
        }),
        (false, 14) => driver(
            "ALLOC_MW",
            size_of::<AllocWindow>(),
            size_of::<WindowResponse>(),
            window::allocate,
        ),
        (false, 16) => core("DEALLOC_MW", handle, 0, |session, call| {
            destroy(session, call, Kind::Window)
        }),
        (false, 17) => core(
            "CREATE_COMP_CHANNEL",
            size_of::<ResponseOnly>(),
            handle,
            cq::create_channel,
        ),
        (false, 18) => driver(
            "CREATE_CQ",
            size_of::<CreateCq>(),
            offset_of!(CqResponse, comp_mask),
            cq::create_plain,
        ),
        (false, 19) => driver("RESIZE_CQ", size_of::<ResizeCq>(), 8, cq::resize),
        (false, 20) => core("DESTROY_CQ", with_response, 8, |session, call| {
            destroy_and_count(session, call, Kind::Cq)
        }),
        (false, 24) => driver(
            "CREATE_QP",
            size_of::<CreateQp>(),
            qp_response,
            qp_request::create_plain,
        ),
        (false, 25) => core(
            "QUERY_QP",
            with_response,
            size_of::<QueryQpResponse>(),
            qp_query::query,
        ),
        (false, 26) => core(
            "MODIFY_QP",
            size_of::<ModifyQp>(),
            0,
            qp_modify::modify_plain,
        ),
        (false, 27) => core("DESTROY_QP", with_response, 4, |session, call| {
            destroy_and_count(session, call, Kind::Qp)
        }),
        (false, 30) => core("ATTACH_MCAST", size_of::<Multicast>(), 0, address::attach),
        (false, 31) => core("DETACH_MCAST", size_of::<Multicast>(), 0, address::detach),
        (false, 32) => driver(
            "CREATE_SRQ",
            size_of::<CreateSrq>(),
            size_of::<SrqResponse>(),
            srq::create_plain,
        ),
        (false, 33) => driver("MODIFY_SRQ", size_of::<ModifySrq>(), 0, srq::modify),
        (false, 34) => core(
            "QUERY_SRQ",
            with_response,
            size_of::<QuerySrqResponse>(),
            srq::query,
        ),
        (false, 35) => core("DESTROY_SRQ", with_response, 4, |session, call| {
            destroy_and_count(session, call, Kind::Srq)
        }),
        (false, 37) => driver(
            "OPEN_XRCD",
            size_of::<OpenXrcd>(),
            handle,
            memory::open_xrcd,
        ),
        (false, 38) => core("CLOSE_XRCD", handle, 0, |session, call| {
            destroy(session, call, Kind::Xrcd)
        }),
        (false, 39) => driver(
            "CREATE_SRQ",
            size_of::<CreateXsrq>(),
            size_of::<SrqResponse>(),
            srq::create_typed,
        ),
        (false, 40) => driver(
            "OPEN_QP",
            size_of::<OpenQp>(),
            qp_response,
            qp_request::open,
        ),
        // The kernel sets no least length for an extended command, and reads what is missing as zeros.
        (true, 1) => core("QUERY_DEVICE", 0, 0, query::device_extended),
        (true, 18) => core("CREATE_CQ", 0, 0, cq::create_extended),
        (true, 24) => core("CREATE_QP", 0, 0, qp_request::create_extended),
        (true, 26) => core("MODIFY_QP", 0, 0, qp_modify::modify_extended),
        (true, 50) => core("CREATE_FLOW", 0, 0, flow::create),
        (true, 51) => core("DESTROY_FLOW", 0, 0, flow::destroy),
        (true, 52) => core("CREATE_WQ", 0, 0, work_queue::create_by_write),
        (true, 53) => core("MODIFY_WQ", 0, 0, work_queue::modify),
        (true, 54) => core("DESTROY_WQ", 0, 0, work_queue::destroy),
        (true, 55) => core("CREATE_RWQ_IND_TBL", 0, 0, work_queue::create_table),
        (true, 56) => core("DESTROY_RWQ_IND_TBL", 0, 0, work_queue::destroy_table),
        (true, 57) => core("MODIFY_CQ", 0, 0, cq::moderate),
        _ => return Err(EOPNOTSUPP),
    })
}

fn destroy(session: &mut Session<'_>, call: &Call, kind: Kind) -> Result {
    let HandleOnly { handle } = session.request(call)?;
    session.destroy(handle, kind).map(drop)
}

fn destroy_and_count(session: &mut Session<'_>, call: &Call, kind: Kind) -> Result {
    let HandleWithResponse { handle, .. } = session.request(call)?;
    call.core
        .fill(session.destroy_queue(handle, kind)?.as_slice())
}

impl Session<'_> {
    /// Destroys a CQ, QP or SRQ, and gives the words of the response.
    pub(super) fn destroy_queue(&mut self, handle: u32, kind: Kind) -> Result<Vec<u32>> {
        let read = self.destroy(handle, kind)?;
        Ok(if kind == Kind::Cq {
            vec![read.completions, read.asynchronous]
        } else {
            vec![read.asynchronous]
        })
    }
}

pub(in crate::embedded) fn write_name(bytes: &[u8]) -> &'static str {
    lookup(zero_extended(bytes)).map_or("UNKNOWN", |command| command.name)
}

pub(in crate::embedded) fn write(
    session: &mut Session<'_>,
    caller: Caller,
    bytes: &[u8],
) -> Result {
    let (header, body) = WriteHeader::read_from_prefix(bytes).map_err(|_| EINVAL)?;
    let command = lookup(header.command)?;
    let frame = if header.command & EXTENDED == 0 {
        frame_plain(&command, header, body)
    } else {
        frame_extended(header, body)
    };
    let Frame {
        input,
        core_in,
        response,
        core_out,
        driver_out,
    } = frame?;
    let (core, driver) = input.split_at(core_in);
    let call = Call {
        core: Buffers {
            caller,
            input: core.to_vec(),
            out: response,
            out_len: core_out,
        },
        driver: Buffers {
            caller,
            input: driver.to_vec(),
            out: response.wrapping_add(core_out as u64),
            out_len: driver_out,
        },
    };
    (command.handler)(session, &call)
}

/// Where a write's input and output divide between the core and the driver.
struct Frame<'a> {
    input: &'a [u8],
    core_in: usize,
    response: u64,
    core_out: usize,
    driver_out: usize,
}

/// Lengths are in words of four bytes, and the input's includes the header.
fn frame_plain<'a>(
    command: &WriteCommand,
    header: WriteHeader,
    input: &'a [u8],
) -> Result<Frame<'a>> {
    let out_len = usize::from(header.out_words) * 4;
    require(
        usize::from(header.in_words) * 4 == size_of::<WriteHeader>() + input.len(),
        EINVAL,
    )?;
    require(
        input.len() >= command.request_len && out_len >= command.response_len,
        ENOSPC,
    )?;
    let responds = command.response_len > 0;
    let core_out = if command.driver_data || !responds {
        command.response_len
    } else {
        out_len
    };
    Ok(Frame {
        input,
        core_in: if command.driver_data {
            command.request_len
        } else {
            input.len()
        },
        response: if responds { zero_extended(input) } else { 0 },
        core_out,
        driver_out: if responds { out_len - core_out } else { 0 },
    })
}

/// Lengths are in words of eight bytes, and leave out both headers.
fn frame_extended(header: WriteHeader, body: &[u8]) -> Result<Frame<'_>> {
    let (extended, input) = ExtendedHeader::read_from_prefix(body).map_err(|_| EINVAL)?;
    let words = [
        header.in_words,
        extended.driver_in_words,
        header.out_words,
        extended.driver_out_words,
    ];
    let [core_in, driver_in, core_out, driver_out] = words.map(|words| usize::from(words) * 8);
    require(core_in + driver_in == input.len(), EINVAL)?;
    require(
        extended.reserved == 0 && (extended.response == 0) == (core_out + driver_out == 0),
        EINVAL,
    )?;

    Ok(Frame {
        input,
        core_in,
        response: extended.response,
        core_out,
        driver_out,
    })
}
