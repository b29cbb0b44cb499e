//! The memory and descriptors of the program that issues a command.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::ptr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::errno::{EBADF, EFAULT, Result, require};

/// Proof that the pointers and descriptors in the current command are the caller's to lend.
#[derive(Clone, Copy, Debug)]
pub(super) struct Caller(());

impl Caller {
    /// # Safety
    ///
    /// The contract of [`File::ioctl`](super::File::ioctl) holds for every address and descriptor that is given to
    /// this value's methods.
    pub unsafe fn vouched_for() -> Self {
        Self(())
    }

    pub fn read(self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            // SAFETY: the caller vouched that its command's inputs are readable.
            unsafe { ptr::copy_nonoverlapping(pointer(address)?, bytes.as_mut_ptr(), len) };
        }
        Ok(bytes)
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result {
        if !bytes.is_empty() {
            // SAFETY: the caller vouched that its command's outputs are writable, and `bytes` is our own memory.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), pointer(address)?, bytes.len()) };
        }
        Ok(())
    }

    /// Writes as much of `value` as fits into `room` bytes.
    pub fn write_within(
        self,
        address: u64,
        room: usize,
        value: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result {
        let bytes = value.as_bytes();
        self.write(address, &bytes[..bytes.len().min(room)])
    }

    /// Takes a reference of our own on a descriptor that a command names.
    pub fn descriptor(self, fd: RawFd) -> Result<OwnedFd> {
        // SAFETY: F_GETFD touches no memory, and fails cleanly on a number that is not open.
        require(unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0, EBADF)?;
        // SAFETY: it is open, and the caller keeps it so until the command returns.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?)
    }
}

/// Linux never maps the first page, so the common mistake of a null buffer gets the kernel's answer.
fn pointer(address: u64) -> Result<*mut u8> {
    require(address >= 4096, EFAULT)?;
    Ok(ptr::with_exposed_provenance_mut(address as usize))
}

/// Decodes a struct from `bytes`, with zeros for the fields that they do not reach.
pub(super) fn zero_extended<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}

/// Whether every byte from `start` on is zero.
pub(super) fn cleared_from(bytes: &[u8], start: usize) -> bool {
    bytes.iter().skip(start).all(|&byte| byte == 0)
}

/// Declares structs of the kernel's ABI. The derives refuse any that has hidden padding.
macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub(in crate::embedded) struct $name { $(pub $field: $type),* }
    )*};
}
pub(super) use layouts;
