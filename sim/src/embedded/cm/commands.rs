//! Decodes what is written to an rdma_cm file, and checks it as `ucma.c` does.

use std::fmt::Debug;
use std::mem::offset_of;
use std::net::SocketAddr;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::*;
use super::{ConnectionManager, State};
use crate::embedded::caller::{Caller, zero_extended};
use crate::embedded::descriptor::{Descriptor, FileId, Role};
use crate::embedded::errno::*;
use crate::embedded::script::Notes;

pub(super) const QP_TYPE_RC: u8 = 2;
pub(super) const QP_TYPE_UC: u8 = 3;
pub(super) const QP_TYPE_UD: u8 = 4;
pub(super) const QP_TYPE_XRC_INITIATOR: u8 = 9;
pub(super) const QP_TYPE_XRC_TARGET: u8 = 10;
pub(super) const PORT_SPACE_UDP: u16 = 0x111;
const PORT_SPACE_TCP: u16 = 0x106;
const PORT_SPACE_IPOIB: u16 = 2;
const PORT_SPACE_IB: u16 = 0x13f;

type Handler = fn(&mut ConnectionManager, &mut Request<'_>) -> Result;

/// The commands, by number.
const COMMANDS: [(&str, Handler); 23] = [
    ("CM_CREATE_ID", create_id),
    ("CM_DESTROY_ID", destroy_id),
    ("CM_BIND_IP", bind_ip),
    ("CM_RESOLVE_IP", resolve_ip),
    ("CM_RESOLVE_ROUTE", resolve_route),
    ("CM_QUERY_ROUTE", super::query::route),
    ("CM_CONNECT", connect),
    ("CM_LISTEN", listen),
    ("CM_ACCEPT", accept),
    ("CM_REJECT", reject),
    ("CM_DISCONNECT", disconnect),
    ("CM_INIT_QP_ATTR", super::query::qp_attributes),
    ("CM_GET_EVENT", get_event),
    ("CM_GET_OPTION", |_, _| Err(ENOSYS)),
    ("CM_SET_OPTION", set_option),
    ("CM_NOTIFY", notify),
    ("CM_JOIN_IP_MCAST", join_ip),
    ("CM_LEAVE_MCAST", super::multicast::leave),
    ("CM_MIGRATE_ID", migrate),
    ("CM_QUERY", super::query::query),
    ("CM_BIND", bind),
    ("CM_RESOLVE_ADDR", resolve_address),
    ("CM_JOIN_MCAST", join),
];

pub(in crate::embedded) fn command_name(bytes: &[u8]) -> &'static str {
    COMMANDS
        .get(zero_extended::<u32>(bytes) as usize)
        .map_or("CM_UNKNOWN", |command| command.0)
}

pub(in crate::embedded) fn is_get_event(bytes: &[u8]) -> bool {
    command_name(bytes) == "CM_GET_EVENT"
}

pub(super) struct Request<'a> {
    pub file: FileId,
    pub out_len: usize,
    in_len: usize,
    body: &'a [u8],
    caller: Caller,
    notes: &'a mut Notes,
}

impl Request<'_> {
    /// The kernel reads a whole command whatever length the header states; past the write there is nothing to read.
    pub fn decode<T: FromBytes + Debug>(&mut self) -> Result<T> {
        let (command, _) = T::read_from_prefix(self.body).map_err(|_| EFAULT)?;
        self.notes.add(&command);
        Ok(command)
    }

    /// Decodes a command whose last eight bytes, the ECE options, may be left out.
    fn decode_with_optional_ece<T: FromBytes + IntoBytes + Debug>(&mut self) -> Result<T> {
        let short = size_of::<T>() - 8;
        require(self.in_len >= short, EINVAL)?;
        let command = zero_extended(
            &self.body[..if self.in_len >= size_of::<T>() {
                size_of::<T>()
            } else {
                short
            }],
        );
        self.notes.add(&command);
        Ok(command)
    }

    pub fn needs_room(&self, len: usize) -> Result {
        require(self.out_len >= len, ENOSPC)
    }

    pub fn respond(
        &self,
        address: u64,
        response: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result {
        self.caller.write_within(address, self.out_len, response)
    }
}

impl ConnectionManager {
    /// Runs one command. GET_EVENT answers EAGAIN where it would wait.
    pub(in crate::embedded) fn write(
        &mut self,
        caller: Caller,
        file: FileId,
        bytes: &[u8],
        notes: &mut Notes,
    ) -> Result {
        let (header, body) = Header::read_from_prefix(bytes).map_err(|_| EINVAL)?;
        let (_, handler) = COMMANDS.get(header.command as usize).ok_or(EINVAL)?;
        let (in_len, out_len) = (header.in_len.into(), header.out_len.into());
        require(in_len <= body.len(), EINVAL)?;
        handler(
            self,
            &mut Request {
                file,
                out_len,
                in_len,
                body,
                caller,
                notes,
            },
        )
    }
}

fn create_id(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(4)?;
    let command: CreateId = request.decode()?;
    let qp_type = match command.port_space {
        PORT_SPACE_TCP => QP_TYPE_RC,
        PORT_SPACE_UDP | PORT_SPACE_IPOIB => QP_TYPE_UD,
        PORT_SPACE_IB => command.qp_type,
        _ => return Err(EINVAL),
    };
    request.respond(command.response, &cm.ids.next_number())?;
    cm.create(request.file, command.uid, command.port_space, qp_type);
    Ok(())
}

fn destroy_id(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(4)?;
    let command: IdWithResponse = request.decode()?;
    cm.owned(request.file, command.id)
        .inspect_err(|_| request.notes.unknown_handle = true)?;
    request.respond(command.response, &cm.destroy(command.id))
}

fn short_address(bytes: &[u8; 28]) -> Result<SocketAddr> {
    sized_address(bytes, address_size(bytes))
}

fn bind_ip(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command: BindIp = request.decode()?;
    let address = short_address(&command.address)?;
    cm.usable(request.file, command.id)?;
    cm.bind(command.id, address)
}

fn bind(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command: Bind = request.decode()?;
    require(command.reserved == 0, EINVAL)?;
    let address = sized_address(&command.address, command.size)?;
    cm.usable(request.file, command.id)?;
    cm.bind(command.id, address)
}

fn resolve_ip(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command: ResolveIp = request.decode()?;
    let source = optional_address(&command.source).map_err(|_| EINVAL)?;
    let destination = short_address(&command.destination)?;
    cm.usable(request.file, command.id)?;
    cm.resolve_address(command.id, source, destination)
}

fn resolve_address(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command: ResolveAddress = request.decode()?;
    require(command.reserved == 0, EINVAL)?;
    require(
        command.source_size == 0 || command.source_size == address_size(&command.source),
        EINVAL,
    )?;
    let destination = sized_address(&command.destination, command.destination_size)?;
    cm.usable(request.file, command.id)?;
    cm.resolve_address(command.id, optional_address(&command.source)?, destination)
}

fn resolve_route(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let IdWithArgument {
        id,
        argument: timeout_ms,
    } = request.decode()?;
    cm.on_device(request.file, id)?;
    require(timeout_ms != 0, EINVAL)?;
    cm.resolve_route(id)
}

fn listen(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    const MAX_BACKLOG: u32 = 1024;
    let IdWithArgument {
        id,
        argument: backlog,
    } = request.decode()?;
    cm.usable(request.file, id)?;
    cm.ids[id].backlog = if (1..MAX_BACKLOG).contains(&backlog) {
        backlog
    } else {
        MAX_BACKLOG
    };
    cm.listen(id)
}

fn connect(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command: Connect = request.decode_with_optional_ece()?;
    require(command.params.valid != 0, EINVAL)?;
    cm.on_device(request.file, command.id)?;
    cm.connect(&command)
}

fn accept(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let Accept { uid, connect } = request.decode_with_optional_ece()?;
    cm.on_device(request.file, connect.id)?;
    cm.accept(&connect)?;
    if connect.params.valid != 0 {
        cm.ids[connect.id].uid = uid;
    }
    Ok(())
}

fn reject(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    use super::connection::RejectReason;
    let command: Reject = request.decode()?;
    let reason = match command.reason {
        0 | 28 => RejectReason::ByConsumer,
        35 => RejectReason::VendorOption,
        _ => return Err(EINVAL),
    };
    cm.on_device(request.file, command.id)?;
    cm.reject(command.id, reason, &command.data[..command.data_len.into()])
}

fn disconnect(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let id: u32 = request.decode()?;
    cm.on_device(request.file, id)?;
    if cm.ids[id].state == State::Listening {
        return Ok(());
    }
    cm.disconnect(id)
}

fn notify(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    const COMMUNICATION_ESTABLISHED: u32 = 4;
    let IdWithArgument {
        id,
        argument: event,
    } = request.decode()?;
    cm.on_device(request.file, id)?;
    require(event == COMMUNICATION_ESTABLISHED, EINVAL)?;
    cm.establish_early(id, Duration::ZERO)
}

fn get_event(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    request.needs_room(offset_of!(EventResponse, reserved))?;
    let response: u64 = request.decode()?;
    let event = cm.channel(request.file).events.front().ok_or(EAGAIN)?;
    request.respond(response, &event.response)?;
    cm.take_event(request.file);
    Ok(())
}

fn set_option(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    const LEVEL_ID: u32 = 0;
    const LEVEL_IB: u32 = 1;
    const IB_PATH: u32 = 1;
    let command: SetOption = request.decode()?;
    cm.usable(request.file, command.id)?;
    if (command.level, command.name) == (LEVEL_IB, IB_PATH) {
        let paths = request.caller.read(command.value, command.len as usize)?;
        return cm.set_path(command.id, &super::query::primary_path(&paths)?);
    }
    require(command.level == LEVEL_ID, ENOSYS)?;
    let value = |len: u32| -> Result<u32> {
        require(command.len == len, EINVAL)?;
        Ok(zero_extended(
            &request.caller.read(command.value, len as usize)?,
        ))
    };
    let id = &mut cm.ids[command.id];
    match command.name {
        0 => id.options.type_of_service = value(1)? as u8,
        1 => {
            let reuse = value(4)? != 0;
            require(
                id.state == State::Idle || reuse && id.state != State::Listening,
                EINVAL,
            )?;
            id.options.reuse_address = reuse;
        }
        2 => {
            let one_family = value(4)? != 0;
            require(matches!(id.state, State::Idle | State::Bound), EINVAL)?;
            id.options.one_family = Some(one_family);
        }
        3 => {
            let timeout = value(1)? as u8;
            require(
                matches!(id.qp_type, QP_TYPE_RC | QP_TYPE_XRC_INITIATOR),
                EINVAL,
            )?;
            id.options.ack_timeout = Some(timeout);
        }
        _ => return Err(ENOSYS),
    }
    Ok(())
}

fn migrate(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let IdWithResponse {
        response,
        id,
        argument: fd,
    } = request.decode()?;
    let fd = (request.caller.descriptor(fd as i32))
        .map_err(|errno| if errno == EBADF { ENOENT } else { errno })?;
    let (_, label) = Descriptor::recognise(fd, Role::RdmaCm).ok_or(EINVAL)?;
    let events_reported = cm.usable(label.file, id)?.events_reported;
    let mut unread = cm.channel(label.file).extract(|event| event.owner == id);
    cm.channel(request.file)
        .edit(|events| events.append(&mut unread));
    cm.channel(label.file).ids.remove(&id);
    cm.channel(request.file).ids.insert(id);
    cm.ids[id].file = request.file;
    request.caller.write(response, events_reported.as_bytes())
}

fn join_ip(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let JoinIp {
        response,
        uid,
        address,
        id,
    } = request.decode()?;
    let command = Join {
        response,
        uid,
        id,
        size: address_size(&address),
        flags: 0,
        address: zero_extended(&address),
    };
    super::multicast::join(cm, request, &command)
}

fn join(cm: &mut ConnectionManager, request: &mut Request<'_>) -> Result {
    let command = request.decode()?;
    super::multicast::join(cm, request, &command)
}
