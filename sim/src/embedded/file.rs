//! An open device file, and the system calls on it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::caller::Caller;
use super::descriptor::{Descriptor, FileId, Role};
use super::errno::{EAGAIN, EIO, ENODEV, ENOTTY, Result, require};
use super::kernel::Host;
use super::script::{Notes, Via};
use super::uverbs::{self, OpenFile};
use super::{Card, Fabric, cm};

/// An open `/dev/infiniband/uverbsN` or `/dev/infiniband/rdma_cm`. Dropping it destroys its objects, as `close` does.
///
/// The descriptor of an rdma_cm file is readable while events wait, and its `O_NONBLOCK` flag decides whether
/// GET_EVENT blocks. Poll it, but do not read it.
#[derive(Debug)]
pub struct File {
    fabric: Fabric,
    id: FileId,
    role: Role,
    descriptor: Arc<Descriptor>,
}

/// Opens a card's uverbs file.
///
/// # Errors
///
/// `EIO` if the card has been removed.
pub fn open_uverbs(card: &Card) -> io::Result<File> {
    let id = FileId::fresh();
    let descriptor = Arc::new(Descriptor::new(id, Role::Uverbs)?);
    let host = &mut card.fabric().lock().host;
    require(!host.devices[card.id().0 as usize].removed, EIO)?;
    host.files.insert(id, OpenFile::new(id, card.id()));
    Ok(File {
        fabric: card.fabric().clone(),
        id,
        role: Role::Uverbs,
        descriptor,
    })
}

/// Opens the rdma_cm file of the host that the fabric's cards are in.
///
/// # Errors
///
/// If the process is out of descriptors.
pub fn open_rdma_cm(fabric: &Fabric) -> io::Result<File> {
    let id = FileId::fresh();
    let descriptor = Arc::new(Descriptor::new(id, Role::RdmaCm)?);
    fabric.lock().host.cm.open(id, descriptor.clone());
    Ok(File {
        fabric: fabric.clone(),
        id,
        role: Role::RdmaCm,
        descriptor,
    })
}

impl File {
    /// Does what `ioctl(2)` does.
    ///
    /// # Errors
    ///
    /// The kernel's, with the same errno.
    ///
    /// # Safety
    ///
    /// - `header`, its attributes, and the buffers that they point to are valid for the access that the command makes,
    ///   and their provenance is exposed. Null pointers give `EFAULT`; other bad pointers are not caught.
    /// - Memory that the command pins (a region, a ring, the page of a doorbell record) stays mapped until its object
    ///   is destroyed, this file is dropped or the card is removed. The kernel would keep unmapped pages alive; this
    ///   card cannot.
    /// - No Rust reference covers bytes while the card has been told that it may write them.
    pub unsafe fn ioctl(&self, request: u32, header: *mut u8) -> io::Result<()> {
        // SAFETY: passed on from our caller.
        let caller = unsafe { Caller::vouched_for() };
        require(
            self.role == Role::Uverbs && request == uverbs::VERBS_IOCTL,
            ENOTTY,
        )?;
        let ioctl = uverbs::Ioctl::read(caller, header.expose_provenance() as u64)?;
        let (name, via) = ioctl.describe();
        Ok(self.command(name, via, |host, notes| {
            host.session(self.id, notes)
                .run(|session| ioctl.run(session))
        })?)
    }

    /// Does what `write(2)` does.
    ///
    /// # Errors
    ///
    /// The kernel's, with the same errno.
    ///
    /// # Safety
    ///
    /// As for [`ioctl`](Self::ioctl), for the addresses in `bytes`.
    pub unsafe fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: passed on from our caller.
        let caller = unsafe { Caller::vouched_for() };
        if self.role == Role::Uverbs {
            self.command(uverbs::write_name(bytes), Via::Write, |host, notes| {
                host.session(self.id, notes)
                    .run(|session| uverbs::write(session, caller, bytes))
            })?;
        } else if cm::is_get_event(bytes) {
            self.get_event(caller, bytes)?;
        } else {
            self.command(cm::command_name(bytes), Via::Write, |host, notes| {
                host.cm.write(caller, self.id, bytes, notes)
            })?;
        }
        Ok(bytes.len())
    }

    /// Answers `mmap(2)` with a file and the offset in it, which the caller then maps shared.
    ///
    /// # Errors
    ///
    /// The kernel's, with the same errno.
    pub fn mmap(&self, offset: u64, len: usize, writable: bool) -> io::Result<(OwnedFd, u64)> {
        require(self.role == Role::Uverbs, ENODEV)?;
        Ok(self.command("MMAP", Via::Mmap, |host, notes| {
            host.session(self.id, notes)
                .run(|session| session.mmap(offset, len as u64, writable))
        })?)
    }

    fn command<T>(
        &self,
        name: &'static str,
        via: Via,
        command: impl FnOnce(&mut Host, &mut Notes) -> Result<T>,
    ) -> Result<T> {
        let kernel = &mut *self.fabric.lock();
        kernel.catch_up();
        let result = kernel
            .script
            .run(name, via, |notes| command(&mut kernel.host, notes));
        kernel.deliver_events();
        result
    }

    fn get_event(&self, caller: Caller, bytes: &[u8]) -> Result {
        loop {
            let result =
                self.fabric
                    .lock()
                    .host
                    .cm
                    .write(caller, self.id, bytes, &mut Notes::default());
            if result != Err(EAGAIN)
                || OFlag::from_bits_retain(fcntl(self, FcntlArg::F_GETFL)?)
                    .contains(OFlag::O_NONBLOCK)
            {
                return result;
            }
            poll(
                &mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            )?;
        }
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let kernel = &mut *self.fabric.lock();
        kernel.catch_up();
        if self.role == Role::Uverbs {
            kernel
                .host
                .session(self.id, &mut Notes::default())
                .release_hardware();
            kernel.host.files.remove(&self.id);
        } else {
            kernel.host.cm.close(self.id);
        }
    }
}
