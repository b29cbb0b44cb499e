//! The native ioctl methods and their attributes.

use super::abi::{GidEntry, PortResponseEx, QpCaps};
use super::ioctl::Presence::{Mandatory, Optional};
use super::ioctl::Shape::*;
use super::ioctl::{Attributes, DRIVER_IN, DRIVER_OUT, Method, Presence, Shape};
use super::object::Kind;
use super::write::{self, Call};
use super::{Session, context, counters, cq, dma_buf, qp_request, query, srq, work_queue};
use crate::embedded::descriptor::Role;
use crate::embedded::errno::*;

type Spec = (u16, Shape, Presence);

const ANY: u16 = u16::MAX;
const IN_32: Shape = In(4, 4);
const IN_64: Shape = In(8, 8);
const FLAGS: Shape = In(4, 8);
const OUT_32: Shape = Out(4, 4);
const OUT_64: Shape = Out(8, 8);
const DRIVER_INPUT: Spec = (DRIVER_IN, In(0, ANY), Optional);
const DRIVER_OUTPUT: Spec = (DRIVER_OUT, Out(0, ANY), Optional);

/// Declares a module with a constant for each attribute's number, and the list of their rules.
macro_rules! attributes {
    ($($method:ident { $($name:ident = $id:literal: $shape:expr, $presence:ident;)* $(..$more:expr),* })*) => {$(
        pub(super) mod $method {
            use super::*;
            $(pub const $name: u16 = $id;)*
            pub(super) const ALL: &[Spec] = &[$(($name, $shape, $presence),)* $($more),*];
        }
    )*};
}

attributes! {
    invoke {
        CORE_IN = 0: In(4, ANY), Optional;
        CORE_OUT = 1: Out(0, ANY), Optional;
        COMMAND = 2: IN_64, Mandatory;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    get_context {
        COMP_VECTORS = 0: OUT_32, Optional;
        CORE_SUPPORT = 1: OUT_64, Optional;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    query_port {
        PORT = 0: IN_64, Mandatory;
        RESPONSE = 1: Out(size_of::<PortResponseEx>() as u16, ANY), Mandatory;
    }
    gid_table {
        ENTRY_SIZE = 0: IN_64, Mandatory;
        OPTIONS = 1: FLAGS, Optional;
        ENTRIES = 2: Out(0, ANY), Mandatory;
        COUNT = 3: OUT_64, Mandatory;
    }
    gid_entry {
        PORT = 0: IN_64, Mandatory;
        INDEX = 1: IN_64, Mandatory;
        OPTIONS = 2: FLAGS, Mandatory;
        ENTRY = 3: Out(size_of::<GidEntry>() as u16, ANY), Mandatory;
    }
    create_cq {
        HANDLE = 0: NewHandle, Mandatory;
        ENTRIES = 1: IN_32, Mandatory;
        USER_HANDLE = 2: IN_64, Mandatory;
        CHANNEL = 3: Descriptor(Role::Completions), Optional;
        VECTOR = 4: IN_32, Mandatory;
        OPTIONS = 5: FLAGS, Optional;
        GRANTED = 6: OUT_32, Mandatory;
        EVENTS = 7: Descriptor(Role::AsyncEvents), Optional;
        UAR = 0x1002: IN_32, Optional;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    create_qp {
        HANDLE = 0: NewHandle, Mandatory;
        XRCD = 1: Handle(Kind::Xrcd), Optional;
        PD = 2: Handle(Kind::Pd), Optional;
        SRQ = 3: Handle(Kind::Srq), Optional;
        SEND_CQ = 4: Handle(Kind::Cq), Optional;
        RECV_CQ = 5: Handle(Kind::Cq), Optional;
        INDIRECTION_TABLE = 6: Handle(Kind::IndirectionTable), Optional;
        USER_HANDLE = 7: IN_64, Mandatory;
        CAPS = 8: Struct(size_of::<QpCaps>() as u16), Mandatory;
        TYPE = 9: IN_64, Mandatory;
        OPTIONS = 10: FLAGS, Optional;
        SOURCE_QPN = 11: IN_32, Optional;
        EVENTS = 12: Descriptor(Role::AsyncEvents), Optional;
        GRANTED = 13: Out(size_of::<QpCaps>() as u16, ANY), Mandatory;
        NUMBER = 14: OUT_32, Mandatory;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    create_srq {
        HANDLE = 0: NewHandle, Mandatory;
        PD = 1: Handle(Kind::Pd), Mandatory;
        XRCD = 2: Handle(Kind::Xrcd), Optional;
        CQ = 3: Handle(Kind::Cq), Optional;
        USER_HANDLE = 4: IN_64, Mandatory;
        MAX_WR = 5: IN_32, Mandatory;
        MAX_SGE = 6: IN_32, Mandatory;
        LIMIT = 7: IN_32, Mandatory;
        MAX_TAGS = 8: IN_32, Optional;
        TYPE = 9: IN_64, Mandatory;
        EVENTS = 10: Descriptor(Role::AsyncEvents), Optional;
        GRANTED_WR = 11: OUT_32, Mandatory;
        GRANTED_SGE = 12: OUT_32, Mandatory;
        NUMBER = 13: OUT_32, Optional;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    register_dma_buf {
        HANDLE = 0: NewHandle, Mandatory;
        PD = 1: Handle(Kind::Pd), Mandatory;
        OFFSET = 2: IN_64, Mandatory;
        LENGTH = 3: IN_64, Mandatory;
        IOVA = 4: IN_64, Mandatory;
        DESCRIPTOR = 5: IN_32, Mandatory;
        ACCESS = 6: FLAGS, Optional;
        LKEY = 7: OUT_32, Mandatory;
        RKEY = 8: OUT_32, Mandatory;
    }
    create_wq {
        HANDLE = 0: NewHandle, Mandatory;
        PD = 1: Handle(Kind::Pd), Mandatory;
        CQ = 2: Handle(Kind::Cq), Optional;
        USER_HANDLE = 3: IN_64, Mandatory;
        TYPE = 4: IN_64, Mandatory;
        EVENTS = 5: Descriptor(Role::AsyncEvents), Optional;
        MAX_WR = 6: IN_32, Mandatory;
        MAX_SGE = 7: IN_32, Mandatory;
        OPTIONS = 8: FLAGS, Mandatory;
        GRANTED_WR = 9: OUT_32, Mandatory;
        GRANTED_SGE = 10: OUT_32, Mandatory;
        NUMBER = 11: OUT_32, Optional;
        ..DRIVER_INPUT, ..DRIVER_OUTPUT
    }
    create_counters {
        HANDLE = 0: NewHandle, Mandatory;
    }
    read_counters {
        HANDLE = 0: Handle(Kind::Counters), Mandatory;
        VALUES = 1: Out(0, ANY), Mandatory;
        OPTIONS = 2: FLAGS, Optional;
    }
    alloc_events {
        DESCRIPTOR = 0: NewDescriptor, Mandatory;
    }
    alloc_uar {
        HANDLE = 0x1000: NewHandle, Mandatory;
        TYPE = 0x1001: IN_64, Mandatory;
        OFFSET = 0x1002: OUT_64, Mandatory;
        LENGTH = 0x1003: OUT_32, Mandatory;
        PAGE = 0x1004: OUT_32, Mandatory;
    }
}

pub(super) const WRITE_COMMAND: u16 = invoke::COMMAND;

/// A method that destroys the object whose handle is attribute `$id`. A queue's also reports its events.
macro_rules! destroy {
    ($name:literal, $kind:ident, $id:literal $(, $response:expr)?) => {
        Method {
            name: $name,
            attributes: &[($id, HandleToDestroy(Kind::$kind), Mandatory) $(, (1, $response, Mandatory))?],
            handler: |session, attributes| {
                let handle = attributes.handle($id).ok_or(EINVAL)?;
                session.notes.add(&super::abi::HandleOnly { handle });
                attributes.put(1, session.destroy_queue(handle, Kind::$kind)?.as_slice())
            },
        }
    };
}

pub(super) fn lookup(object: u16, method: u16) -> Option<Method> {
    let native = |name, attributes, handler| Method {
        name,
        attributes,
        handler,
    };
    Some(match (object, method) {
        (0, 0) => native("INVOKE_WRITE", invoke::ALL, invoke_write),
        (0, 2) => native("QUERY_PORT", query_port::ALL, query::port_native),
        (0, 3) => native("GET_CONTEXT", get_context::ALL, context::get_context_native),
        (0, 5) => native("QUERY_GID_TABLE", gid_table::ALL, query::gid_table),
        (0, 6) => native("QUERY_GID_ENTRY", gid_entry::ALL, query::gid_entry),
        (1, 0) => destroy!("DEALLOC_PD", Pd, 0),
        (3, 0) => native("CREATE_CQ", create_cq::ALL, cq::create_native),
        (3, 1) => destroy!("DESTROY_CQ", Cq, 0, OUT_64),
        (4, 0) => native("CREATE_QP", create_qp::ALL, qp_request::create_native),
        (4, 1) => destroy!("DESTROY_QP", Qp, 0, OUT_32),
        (5, 0) => native("CREATE_SRQ", create_srq::ALL, srq::create_native),
        (5, 1) => destroy!("DESTROY_SRQ", Srq, 0, OUT_32),
        (6, 0) => destroy!("DESTROY_AH", Ah, 0),
        (7, 1) => destroy!("DEREG_MR", Mr, 0),
        (7, 4) => native("REG_DMABUF_MR", register_dma_buf::ALL, dma_buf::register),
        (8, 0) => destroy!("DEALLOC_MW", Window, 0),
        (9, 0) => destroy!("DESTROY_FLOW", Flow, 0),
        (10, 0) => destroy!("CLOSE_XRCD", Xrcd, 0),
        (11, 0) => destroy!("DESTROY_RWQ_IND_TBL", IndirectionTable, 0),
        (12, 0) => native("CREATE_WQ", create_wq::ALL, work_queue::create_native),
        (12, 1) => destroy!("DESTROY_WQ", Wq, 0, OUT_32),
        (15, 0) => native("CREATE_COUNTERS", create_counters::ALL, counters::create),
        (15, 1) => destroy!("DESTROY_COUNTERS", Counters, 0),
        (15, 2) => native("READ_COUNTERS", read_counters::ALL, counters::read),
        (16, 0) => native(
            "ALLOC_ASYNC_EVENTS",
            alloc_events::ALL,
            context::alloc_events,
        ),
        (0x1008, 0x1000) => native("ALLOC_UAR", alloc_uar::ALL, context::alloc_uar),
        (0x1008, 0x1001) => destroy!("DESTROY_UAR", Uar, 0x1000),
        _ => return None,
    })
}

fn invoke_write(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let code = attributes.constant(invoke::COMMAND)?;
    let (command, extended) = (write::lookup(code)?, code & write::EXTENDED != 0);
    let call = Call {
        core: attributes.buffers(invoke::CORE_IN, invoke::CORE_OUT),
        driver: attributes.driver_data(),
    };
    require(
        call.core.input.len() >= command.request_len && call.core.out_len >= command.response_len,
        ENOSPC,
    )?;
    (command.handler)(session, &call)?;
    if call.core.out_len > 0 && (command.response_len > 0 || extended) {
        attributes.mark_written(invoke::CORE_OUT)
    } else {
        Ok(())
    }
}
