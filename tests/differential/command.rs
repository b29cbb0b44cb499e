//! A command as data that can be altered field by field, and its way to either kind of device file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use zerocopy::IntoBytes;

use crate::abi::ioctl::{Attribute, Header, attribute, method, object, rdma};
use crate::abi::verbs::{CommandHeader, ExtendedHeader, command::FLAG_EXTENDED};
use crate::abi::{Field, Layout, cm, fields};

/// Room after every buffer, since an altered command may understate its own length.
const SLACK: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Ioctl,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Method {
        object: u16,
        method: u16,
    },
    /// A numbered command, which either transport carries.
    Numbered(u32),
    Cm(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    Output,
    /// A handle or descriptor that the command is given.
    Object,
    /// One that it creates.
    Created,
}

/// An attribute of a method, or one of the four buffers of a numbered command.
#[derive(Clone, Debug)]
pub struct Part {
    pub id: u16,
    pub name: &'static str,
    pub role: Role,
    pub flags: u16,
    pub bytes: Vec<u8>,
    layouts: Vec<&'static [Field]>,
}

impl Part {
    pub fn fields(&self) -> impl Iterator<Item = &'static Field> {
        self.layouts.iter().copied().flatten()
    }
}

#[derive(Clone, Debug)]
pub struct Command {
    pub framing: Framing,
    pub parts: Vec<Part>,
}

impl Command {
    pub fn method(object: u16, method: u16) -> Self {
        Self {
            framing: Framing::Method { object, method },
            parts: Vec::new(),
        }
    }

    pub fn numbered(code: u32, request: impl Layout) -> Self {
        Self {
            framing: Framing::Numbered(code),
            parts: Vec::new(),
        }
        .input(attribute::CORE_IN, "request", request)
    }

    pub fn extended(code: u32, request: impl Layout) -> Self {
        Self::numbered(code | FLAG_EXTENDED, request)
    }

    pub fn cm(code: u32, request: impl Layout) -> Self {
        Self {
            framing: Framing::Cm(code),
            ..Self::numbered(code, request)
        }
    }

    fn with<T: Layout>(mut self, id: u16, name: &'static str, role: Role, value: T) -> Self {
        let layouts = vec![fields::<T>(name, 0)];
        let (flags, bytes) = (attribute::F_MANDATORY, value.as_bytes().to_vec());
        self.parts.push(Part {
            id,
            name,
            role,
            flags,
            bytes,
            layouts,
        });
        self
    }

    pub fn input(self, id: u16, name: &'static str, value: impl Layout) -> Self {
        self.with(id, name, Role::Input, value)
    }

    pub fn output<T: Layout>(self, id: u16, name: &'static str) -> Self {
        self.with(id, name, Role::Output, T::new_zeroed())
    }

    pub fn object(self, id: u16, name: &'static str, handle: u32) -> Self {
        self.with(id, name, Role::Object, u64::from(handle))
    }

    pub fn creates(self, id: u16, name: &'static str) -> Self {
        self.with(id, name, Role::Created, 0u64)
    }

    pub fn response<T: Layout>(self) -> Self {
        self.output::<T>(attribute::CORE_OUT, "response")
    }

    pub fn driver_request(self, value: impl Layout) -> Self {
        self.input(attribute::UHW_IN, "driver_request", value)
    }

    pub fn driver_response<T: Layout>(self) -> Self {
        self.output::<T>(attribute::UHW_OUT, "driver_response")
    }

    /// Lengthens the last part by one struct.
    pub fn and<T: Layout>(mut self, name: &'static str, value: T) -> Self {
        let part = self.parts.last_mut().expect("a part to lengthen");
        part.layouts.push(fields::<T>(name, part.bytes.len()));
        part.bytes.extend(value.as_bytes());
        self
    }

    /// Every field that the kernel fills in, with its bytes.
    pub fn answers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let filled = self
            .parts
            .iter()
            .filter(|part| matches!(part.role, Role::Output | Role::Created));
        filled.flat_map(|part| {
            part.fields().filter_map(|field| {
                Some((field.name.as_str(), part.bytes.get(field.bytes.clone())?))
            })
        })
    }

    /// The bytes of the answer whose name ends with one of `names`.
    pub fn bytes(&self, names: &[&str]) -> &[u8] {
        let found = self
            .answers()
            .find(|(name, _)| names.iter().any(|end| name.ends_with(end)));
        found
            .unwrap_or_else(|| panic!("no answer is called {names:?}"))
            .1
    }

    pub fn number(&self, names: &[&str]) -> u32 {
        little_endian(self.bytes(names)) as u32
    }
}

/// The value of the first eight bytes.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .take(8)
        .rev()
        .fold(0, |value, byte| value << 8 | u64::from(*byte))
}

pub fn address(bytes: *const u8) -> u64 {
    bytes.expose_provenance() as u64
}

/// An open device file.
pub enum Node {
    Kernel(File),
    Embedded(mlx5_sim::embedded::File),
}

impl Node {
    /// Sends `command`, and returns it with its answers filled in.
    pub fn send(&self, mut command: Command, transport: Transport) -> Result<Command, Errno> {
        let result = match (command.framing, transport) {
            (Framing::Method { object, method }, _) => {
                self.call(object, method, &mut command.parts)
            }
            (Framing::Cm(code), _) => self.write_cm(code, &mut command.parts),
            (Framing::Numbered(code), Transport::Ioctl) => {
                command = command.input(attribute::WRITE_CMD, "code", u64::from(code));
                self.call(object::DEVICE, method::INVOKE_WRITE, &mut command.parts)
            }
            (Framing::Numbered(code), Transport::Write) => {
                self.write_numbered(code, &mut command.parts)
            }
        };
        result
            .map(|()| command)
            .map_err(|error| Errno::from_raw(error.raw_os_error().expect("an errno")))
    }

    fn call(&self, object_id: u16, method_id: u16, parts: &mut [Part]) -> io::Result<()> {
        let length = (size_of::<Header>() + parts.len() * size_of::<Attribute>()) as u16;
        let (num_attrs, driver_id) = (parts.len() as u16, rdma::DRIVER_MLX5);
        let header = Header {
            length,
            object_id,
            method_id,
            num_attrs,
            driver_id,
            ..Header::default()
        };
        let mut frame = header.as_bytes().to_vec();
        for part in parts.iter_mut() {
            part.bytes.reserve(SLACK);
            let len = part.bytes.len() as u16;
            let (len, data) = match part.role {
                Role::Object | Role::Created => (0, little_endian(&part.bytes)),
                Role::Input if len <= 8 => (len, little_endian(&part.bytes)),
                Role::Input | Role::Output => (len, address(part.bytes.as_mut_ptr())),
            };
            frame.extend(
                Attribute {
                    attr_id: part.id,
                    len,
                    flags: part.flags,
                    attr_data: 0,
                    data,
                }
                .as_bytes(),
            );
        }
        let (request, header) = (rdma::VERBS_IOCTL, frame.as_mut_ptr());
        match self {
            // SAFETY: each attribute points at a live buffer of its length. The addresses inside
            // inputs lie in the arena, which holds no Rust value, or in no mapping at all.
            Self::Kernel(file) => drop(Errno::result(unsafe {
                libc::ioctl(file.as_raw_fd(), request as _, header)
            })?),
            // SAFETY: each attribute points at a live buffer, and no input points at a Rust value.
            Self::Embedded(file) => unsafe { file.ioctl(request, header) }?,
        }
        for (part, attribute) in parts
            .iter_mut()
            .zip(frame[size_of::<Header>()..].chunks(size_of::<Attribute>()))
        {
            if part.role == Role::Created {
                part.bytes = attribute[std::mem::offset_of!(Attribute, data)..].to_vec();
            }
        }
        Ok(())
    }

    fn write_numbered(&self, command: u32, parts: &mut [Part]) -> io::Result<()> {
        let bytes = |id| {
            parts
                .iter()
                .find(|part| part.id == id)
                .map_or(Vec::new(), |part| part.bytes.clone())
        };
        let (request, driver_request) = (bytes(attribute::CORE_IN), bytes(attribute::UHW_IN));
        let (core_len, driver_len) = (
            bytes(attribute::CORE_OUT).len(),
            bytes(attribute::UHW_OUT).len(),
        );
        let mut responses = vec![0; core_len + driver_len + SLACK];
        let response = if core_len + driver_len == 0 {
            0
        } else {
            address(responses.as_mut_ptr())
        };
        let header = if command & FLAG_EXTENDED != 0 {
            let words = |len: usize| (len / 8) as u16;
            let header = CommandHeader {
                command,
                in_words: words(request.len()),
                out_words: words(core_len),
            };
            let (provider_in_words, provider_out_words) =
                (words(driver_request.len()), words(driver_len));
            let extended = ExtendedHeader {
                response,
                provider_in_words,
                provider_out_words,
                cmd_hdr_reserved: 0,
            };
            [header.as_bytes(), extended.as_bytes()].concat()
        } else {
            let len = size_of::<CommandHeader>() + request.len() + driver_request.len();
            let (in_words, out_words) = ((len / 4) as u16, ((core_len + driver_len) / 4) as u16);
            CommandHeader {
                command,
                in_words,
                out_words,
            }
            .as_bytes()
            .to_vec()
        };
        let mut body = [request, driver_request].concat();
        // A plain command's first word is taken for the response's address, whatever we left out.
        if let Some(first) = body
            .first_chunk_mut()
            .filter(|_| command & FLAG_EXTENDED == 0 && response != 0)
        {
            *first = response.to_ne_bytes();
        }
        self.write(&[header, body].concat())?;
        for part in parts.iter_mut().filter(|part| part.role == Role::Output) {
            let start = if part.id == attribute::UHW_OUT {
                core_len
            } else {
                0
            };
            part.bytes = responses[start..][..part.bytes.len()].to_vec();
        }
        Ok(())
    }

    fn write_cm(&self, cmd: u32, parts: &mut [Part]) -> io::Result<()> {
        let mut response = vec![0; SLACK];
        let (mut request, mut out) = (Vec::new(), 0);
        for part in parts.iter() {
            match part.role {
                Role::Output => out = part.bytes.len(),
                _ => request.clone_from(&part.bytes),
            }
            let place = part.fields().find(|field| field.name == "request.response");
            if let Some(room) = place.and_then(|field| request.get_mut(field.bytes.clone())) {
                room.copy_from_slice(&address(response.as_mut_ptr()).to_ne_bytes());
            }
        }
        let header = cm::Header {
            cmd,
            r#in: request.len() as u16,
            out: out as u16,
        };
        self.write(&[header.as_bytes(), &request].concat())?;
        if let Some(part) = parts.iter_mut().find(|part| part.role == Role::Output) {
            part.bytes.copy_from_slice(&response[..out]);
        }
        Ok(())
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Kernel(file) => file.as_fd(),
            Self::Embedded(file) => file.as_fd(),
        }
    }

    fn write(&self, message: &[u8]) -> io::Result<()> {
        let written = match self {
            Self::Kernel(file) => { file }.write(message)?,
            // SAFETY: as in `call`, and the response address is that of a buffer with room to spare.
            Self::Embedded(file) => unsafe { file.write(message) }?,
        };
        assert_eq!(written, message.len());
        Ok(())
    }
}
