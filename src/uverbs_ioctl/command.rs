//! The framings of a command: an ioctl method, INVOKE_WRITE, and plain and extended `write`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::ioctl::{Attribute, Header, attribute, method, object, rdma};
use super::abi::verbs::{CommandHeader, ExtendedHeader, command::FLAG_EXTENDED};
use super::object::Handle;
use super::seam::DeviceFile;
use crate::types::Transport;

const MAX_ATTRIBUTES: usize = 16;
/// Room for the longest response of any `write` command.
const MAX_WRITE: usize = 512;

/// An address as the kernel takes it.
pub(super) fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}

#[derive(Default)]
#[repr(C)]
struct Frame {
    header: Header,
    attributes: [Attribute; MAX_ATTRIBUTES],
}

/// One ioctl method call, built on the stack. It borrows whatever its attributes point at.
pub(super) struct Ioctl<'a> {
    frame: Frame,
    /// The attribute into which the kernel writes a new handle or descriptor.
    created: Option<usize>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Ioctl<'a> {
    pub(super) fn new(object_id: u16, method_id: u16) -> Self {
        let header = Header {
            object_id,
            method_id,
            driver_id: rdma::DRIVER_MLX5,
            ..Header::default()
        };
        Self {
            frame: Frame {
                header,
                ..Frame::default()
            },
            created: None,
            borrows: PhantomData,
        }
    }

    fn push(&mut self, attr_id: u16, len: usize, data: u64) -> &mut Self {
        let len = u16::try_from(len).expect("an attribute is shorter than 64 KiB");
        // The kernel would silently skip an optional attribute that it does not know.
        let flags = attribute::F_MANDATORY;
        self.frame.attributes[usize::from(self.frame.header.num_attrs)] = Attribute {
            attr_id,
            len,
            flags,
            attr_data: 0,
            data,
        };
        self.frame.header.num_attrs += 1;
        self
    }

    /// An input of at most eight bytes, which travels in the attribute itself.
    fn inline(&mut self, id: u16, bytes: &[u8]) -> &mut Self {
        let mut data = [0; 8];
        data[..bytes.len()].copy_from_slice(bytes);
        self.push(id, bytes.len(), u64::from_ne_bytes(data))
    }

    pub(super) fn u32(&mut self, id: u16, value: u32) -> &mut Self {
        self.inline(id, value.as_bytes())
    }

    pub(super) fn u64(&mut self, id: u16, value: impl Into<u64>) -> &mut Self {
        self.inline(id, value.into().as_bytes())
    }

    /// An input of any length. An empty one is left out.
    pub(super) fn input<T>(&mut self, id: u16, value: &'a T) -> &mut Self
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        match value.as_bytes() {
            [] => self,
            bytes if bytes.len() <= 8 => self.inline(id, bytes),
            bytes => self.push(id, bytes.len(), address(bytes)),
        }
    }

    /// Room for an output. An empty one is left out.
    pub(super) fn output<T>(&mut self, id: u16, value: &'a mut T) -> &mut Self
    where
        T: IntoBytes + FromBytes + ?Sized,
    {
        match value.as_mut_bytes() {
            [] => self,
            bytes => self.push(id, bytes.len(), address(bytes.as_mut_ptr())),
        }
    }

    /// An object, if there is one.
    pub(super) fn handle<K>(&mut self, id: u16, handle: impl Into<Option<Handle<K>>>) -> &mut Self {
        match handle.into() {
            Some(handle) => self.push(id, 0, handle.raw().into()),
            None => self,
        }
    }

    pub(super) fn fd(&mut self, id: u16, fd: &'a impl AsFd) -> &mut Self {
        self.push(id, 0, fd.as_fd().as_raw_fd() as u64)
    }

    /// The handle or descriptor that the method creates, and that [`Self::run`] returns.
    pub(super) fn creates(&mut self, id: u16) -> &mut Self {
        self.created = Some(self.frame.header.num_attrs.into());
        self.push(id, 0, 0)
    }

    /// The driver's own request and response.
    pub(super) fn driver(&mut self, request: &'a [u8], response: &'a mut [u8]) -> &mut Self {
        self.input(attribute::UHW_IN, request)
            .output(attribute::UHW_OUT, response)
    }

    pub(super) fn run(&mut self, file: &DeviceFile) -> Result<u32, Errno> {
        let count = usize::from(self.frame.header.num_attrs);
        self.frame.header.length = (size_of::<Header>() + count * size_of::<Attribute>()) as u16;
        #[cfg(test)]
        super::tests::record(&self.frame.header, &self.frame.attributes[..count]);
        // SAFETY: the attributes follow the header, and each points at a slice of the stated
        // length that `'a` keeps borrowed. Addresses inside an input are the concern of the
        // `unsafe fn` that put them there.
        unsafe { file.ioctl(rdma::VERBS_IOCTL, (&raw mut self.frame).cast()) }?;
        Ok(self
            .created
            .map_or(0, |index| self.frame.attributes[index].data as u32))
    }
}

/// One `write` command, which either transport can carry.
pub(super) struct Command<'a> {
    code: u32,
    request: &'a [u8],
    response: &'a mut [u8],
    driver_request: &'a [u8],
    driver_response: &'a mut [u8],
}

impl<'a> Command<'a> {
    /// A plain command. If it has a response, its request begins with room for that address.
    pub(super) fn plain(code: u32, request: &'a (impl IntoBytes + Immutable + ?Sized)) -> Self {
        let request = request.as_bytes();
        Self {
            code,
            request,
            response: &mut [],
            driver_request: &[],
            driver_response: &mut [],
        }
    }

    pub(super) fn extended(code: u32, request: &'a (impl IntoBytes + Immutable + ?Sized)) -> Self {
        Self::plain(code | FLAG_EXTENDED, request)
    }

    pub(super) fn response(self, response: &'a mut (impl IntoBytes + FromBytes + ?Sized)) -> Self {
        Self {
            response: response.as_mut_bytes(),
            ..self
        }
    }

    /// The driver's own request and response.
    pub(super) fn driver(self, driver_request: &'a [u8], driver_response: &'a mut [u8]) -> Self {
        Self {
            driver_request,
            driver_response,
            ..self
        }
    }

    pub(super) fn run(self, file: &DeviceFile, transport: Transport) -> Result<(), Errno> {
        match transport {
            Transport::Ioctl => Ioctl::new(object::DEVICE, method::INVOKE_WRITE)
                .u64(attribute::WRITE_CMD, self.code)
                .input(attribute::CORE_IN, self.request)
                .output(attribute::CORE_OUT, self.response)
                .driver(self.driver_request, self.driver_response)
                .run(file)
                .map(drop),
            Transport::Write => self.write(file),
        }
    }

    fn write(self, file: &DeviceFile) -> Result<(), Errno> {
        // The kernel puts the driver's response straight after the core's.
        let mut responses = [0u64; MAX_WRITE / 8];
        let message = self.encode(address(responses.as_mut_ptr()));
        // SAFETY: `responses` outlives the call, and is longer than any response. Addresses
        // inside a request are the concern of the `unsafe fn` that put them there.
        unsafe { file.write(&message) }?;
        let (core, driver) = responses.as_bytes().split_at(self.response.len());
        self.response.copy_from_slice(core);
        self.driver_response
            .copy_from_slice(&driver[..self.driver_response.len()]);
        Ok(())
    }

    fn encode(&self, responses: u64) -> Vec<u8> {
        let response_len = self.response.len() + self.driver_response.len();
        assert!(response_len <= MAX_WRITE);
        let mut message = Vec::new();
        let mut append = |bytes: &[u8]| message.extend(bytes.iter().copied());
        if self.code & FLAG_EXTENDED != 0 {
            let words = |bytes: &[u8]| {
                // The kernel finds the driver's part by these counts, so none may be rounded.
                debug_assert!(bytes.len().is_multiple_of(8));
                (bytes.len() / 8) as u16
            };
            let (in_words, out_words) = (words(self.request), words(self.response));
            append(
                CommandHeader {
                    command: self.code,
                    in_words,
                    out_words,
                }
                .as_bytes(),
            );
            let header = ExtendedHeader {
                response: if response_len == 0 { 0 } else { responses },
                provider_in_words: words(self.driver_request),
                provider_out_words: words(self.driver_response),
                cmd_hdr_reserved: 0,
            };
            append(header.as_bytes());
            append(self.request);
        } else {
            let len = size_of::<CommandHeader>() + self.request.len() + self.driver_request.len();
            let (in_words, out_words) = ((len / 4) as u16, (response_len / 4) as u16);
            append(
                CommandHeader {
                    command: self.code,
                    in_words,
                    out_words,
                }
                .as_bytes(),
            );
            if response_len == 0 {
                append(self.request);
            } else {
                append(responses.as_bytes());
                append(&self.request[8..]);
            }
        }
        append(self.driver_request);
        message
    }
}
