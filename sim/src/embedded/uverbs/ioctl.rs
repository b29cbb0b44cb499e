//! The verbs ioctl: its header, and the rules that every method's attributes follow.

use std::collections::BTreeMap;
use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{Attr, IoctlHeader};
use super::object::Kind;
use super::write::{self, Buffers};
use super::{Session, methods};
use crate::embedded::caller::{Caller, cleared_from, zero_extended};
use crate::embedded::descriptor::Role;
use crate::embedded::errno::*;
use crate::embedded::events::ChannelId;
use crate::embedded::pins::page_size;
use crate::embedded::script::Via;

pub(in crate::embedded) const VERBS_IOCTL: u32 = 0xc018_1b01;
const DRIVER_MLX5: u32 = 1;
const FLAG_MANDATORY: u16 = 1;
const FLAG_VALID_OUTPUT: u16 = 2;
pub(super) const DRIVER_IN: u16 = 0x1000;
pub(super) const DRIVER_OUT: u16 = 0x1001;

/// What an attribute must be.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    /// Input of this least and greatest length.
    In(u16, u16),
    /// An input struct of this length, after which only zeros may follow.
    Struct(u16),
    Out(u16, u16),
    Handle(Kind),
    NewHandle,
    HandleToDestroy(Kind),
    Descriptor(Role),
    NewDescriptor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Mandatory,
    Optional,
}

pub(super) struct Method {
    pub name: &'static str,
    pub attributes: &'static [(u16, Shape, Presence)],
    pub handler: fn(&mut Session<'_>, &Attributes) -> Result,
}

/// An ioctl's header and attributes, copied in.
pub(in crate::embedded) struct Ioctl {
    caller: Caller,
    address: u64,
    header: IoctlHeader,
    attrs: Vec<Attr>,
}

impl Ioctl {
    pub fn read(caller: Caller, address: u64) -> Result<Self> {
        let header: IoctlHeader = zero_extended(&caller.read(address, size_of::<IoctlHeader>())?);
        let attrs_len = usize::from(header.attr_count) * size_of::<Attr>();
        require(
            u64::from(header.length) <= page_size()
                && usize::from(header.length) == size_of::<IoctlHeader>() + attrs_len,
            EINVAL,
        )?;
        let address = address + size_of::<IoctlHeader>() as u64;
        let attrs = caller
            .read(address, attrs_len)?
            .chunks(size_of::<Attr>())
            .map(zero_extended)
            .collect();
        Ok(Self {
            caller,
            address,
            header,
            attrs,
        })
    }

    pub fn describe(&self) -> (&'static str, Via) {
        let name = methods::lookup(self.header.object, self.header.method)
            .map_or("UNKNOWN", |method| method.name);
        if (self.header.object, self.header.method) != (0, 0) {
            return (name, Via::Ioctl);
        }
        let command = self
            .attrs
            .iter()
            .find(|attr| attr.id == methods::WRITE_COMMAND);
        (
            command
                .and_then(|attr| write::lookup(attr.data as u32).ok())
                .map_or(name, |command| command.name),
            Via::InvokeWrite,
        )
    }

    pub fn run(&self, session: &mut Session<'_>) -> Result {
        require(
            self.header.reserved1 == 0 && self.header.reserved2 == 0,
            EPROTONOSUPPORT,
        )?;
        require(self.header.driver == DRIVER_MLX5, EINVAL)?;
        let method =
            methods::lookup(self.header.object, self.header.method).ok_or(EPROTONOSUPPORT)?;
        let mut attributes = Attributes {
            caller: self.caller,
            present: BTreeMap::new(),
        };
        for (place, attr) in (self.address..).step_by(size_of::<Attr>()).zip(&self.attrs) {
            match method.attributes.iter().find(|(id, ..)| *id == attr.id) {
                Some(&(_, shape, _)) => attributes.admit(session, place, *attr, shape)?,
                None => require(attr.flags & FLAG_MANDATORY == 0, EPROTONOSUPPORT)?,
            }
        }
        let mut mandatory = method
            .attributes
            .iter()
            .filter(|(.., presence)| *presence == Presence::Mandatory);
        require(mandatory.all(|(id, ..)| attributes.has(*id)), EINVAL)?;
        (method.handler)(session, &attributes)?;
        // The UAR methods have attributes of their own under the numbers of the driver's data.
        if method
            .attributes
            .iter()
            .any(|(id, shape, _)| *id == DRIVER_OUT && matches!(shape, Shape::Out(..)))
        {
            attributes.mark_written(DRIVER_OUT)?;
        }
        Ok(())
    }
}

struct Present {
    /// Where the caller has the attribute.
    place: u64,
    attr: Attr,
    input: Vec<u8>,
    channel: Option<ChannelId>,
}

/// The attributes that have passed their checks.
pub(super) struct Attributes {
    pub caller: Caller,
    present: BTreeMap<u16, Present>,
}

impl Attributes {
    fn admit(&mut self, session: &mut Session<'_>, place: u64, attr: Attr, shape: Shape) -> Result {
        require(!self.has(attr.id), EINVAL)?;
        let (least, most) = match shape {
            Shape::In(least, most) | Shape::Out(least, most) => (least, most),
            Shape::Struct(len) => (len, u16::MAX),
            _ => (0, 0),
        };
        require(
            (least..=most).contains(&attr.len) && attr.reserved == 0,
            EINVAL,
        )?;
        let mut present = Present {
            place,
            attr,
            input: Vec::new(),
            channel: None,
        };
        let handle = || match attr.data.cast_signed() {
            ..0 => Err(EINVAL),
            handle => u32::try_from(handle).map_err(|_| ENOENT),
        };
        match shape {
            Shape::In(..) | Shape::Struct(_) => {
                let len = usize::from(attr.len);
                present.input = if len <= 8 {
                    attr.data.as_bytes()[..len].to_vec()
                } else {
                    self.caller.read(attr.data, len)?
                };
                require(
                    !matches!(shape, Shape::Struct(_))
                        || cleared_from(&present.input, least.into()),
                    EOPNOTSUPP,
                )?;
            }
            Shape::Out(..) => {}
            Shape::Handle(kind) => _ = session.find(handle()?, kind)?,
            Shape::HandleToDestroy(kind) => session.find_to_destroy(handle()?, kind)?,
            Shape::NewHandle => self.caller.write(
                place + offset_of!(Attr, data) as u64,
                u64::from(session.new_handle()?).as_bytes(),
            )?,
            Shape::NewDescriptor => _ = session.context()?,
            Shape::Descriptor(role) => {
                let fd = i32::try_from(attr.data.cast_signed()).map_err(|_| EINVAL)?;
                present.channel = Some(session.hold_channel(self.caller, fd, role)?);
            }
        }
        self.present.insert(attr.id, present);
        Ok(())
    }

    pub fn has(&self, id: u16) -> bool {
        self.present.contains_key(&id)
    }

    /// An input's value. The kernel answers ENOENT when a method needs an optional attribute that is not there.
    pub fn value<T: FromBytes + IntoBytes>(&self, id: u16) -> Result<T> {
        Ok(zero_extended(&self.present.get(&id).ok_or(ENOENT)?.input))
    }

    /// A constant, which always travels as 64 bits.
    pub fn constant<T: TryFrom<u64>>(&self, id: u16) -> Result<T> {
        T::try_from(self.value(id)?).map_err(|_| EINVAL)
    }

    pub fn flags(&self, id: u16, allowed: u32) -> Result<u32> {
        let Some(present) = self.present.get(&id) else {
            return Ok(0);
        };
        let flags: u64 = zero_extended(&present.input);
        require(
            matches!(present.attr.len, 4 | 8) && flags & !u64::from(allowed) == 0,
            EINVAL,
        )?;
        Ok(flags as u32)
    }

    pub fn handle(&self, id: u16) -> Option<u32> {
        Some(self.present.get(&id)?.attr.data as u32)
    }

    pub fn channel(&self, id: u16) -> Option<ChannelId> {
        self.present.get(&id)?.channel
    }

    /// Pairs an input attribute with an output attribute. Either may be absent.
    pub fn buffers(&self, input: u16, output: u16) -> Buffers {
        let input = self
            .present
            .get(&input)
            .map(|present| present.input.clone())
            .unwrap_or_default();
        let (out, out_len) = self.present.get(&output).map_or((0, 0), |present| {
            (present.attr.data, present.attr.len.into())
        });
        Buffers {
            caller: self.caller,
            input,
            out,
            out_len,
        }
    }

    pub fn driver_data(&self) -> Buffers {
        self.buffers(DRIVER_IN, DRIVER_OUT)
    }

    pub fn room(&self, id: u16) -> usize {
        self.buffers(id, id).out_len
    }

    /// Writes an output, if the caller asked for it.
    pub fn put(&self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        self.buffers(id, id).put(value)?;
        self.mark_written(id)
    }

    /// Like [`put`](Self::put), and clears the rest of the caller's buffer.
    pub fn fill(&self, id: u16, value: &(impl IntoBytes + Immutable)) -> Result {
        self.buffers(id, id).fill(value)?;
        self.mark_written(id)
    }

    pub fn mark_written(&self, id: u16) -> Result {
        let Some(Present { place, attr, .. }) = self.present.get(&id) else {
            return Ok(());
        };
        self.caller.write(
            place + offset_of!(Attr, flags) as u64,
            (attr.flags | FLAG_VALID_OUTPUT).as_bytes(),
        )
    }

    /// Writes a new descriptor's number into the attribute itself.
    pub fn put_descriptor(&self, id: u16, fd: i32) -> Result {
        self.caller.write(
            self.present.get(&id).ok_or(ENOENT)?.place + offset_of!(Attr, data) as u64,
            i64::from(fd).as_bytes(),
        )
    }
}
