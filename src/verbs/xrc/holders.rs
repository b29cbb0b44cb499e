//! Who has a handle to each target of a shared XRC domain.
//!
//! The kernel destroys a target with its last handle, even in the middle of a message, and does not say
//! which handle is the last. So each open domain marks its targets with read locks on the domain's
//! file, far past any end. They belong to its own open of that file, and so go when its process dies.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::os::lock;
use crate::types::{Error, QpNumber, Result};
use crate::verbs::Device;

const QP_NUMBER_BITS: u32 = 24;

/// What a lock says of a target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Claim {
    Held = 0,
    /// Its last handle has been dropped, though the kernel still has it.
    Leaving = 1,
}

pub(super) struct Holders {
    file: File,
    device: Device,
    /// How many [`Hold`]s share each lock.
    counts: Mutex<HashMap<(Claim, QpNumber), u32>>,
}

/// A share in one lock.
pub(in crate::verbs) struct Hold {
    holders: Arc<Holders>,
    claim: Claim,
    target: QpNumber,
}

impl Holders {
    pub(super) fn new(device: &Device, file: BorrowedFd<'_>) -> Result<Arc<Self>> {
        // A copy of the descriptor would share its locks with every other copy.
        let file = (File::options().read(true).custom_flags(libc::O_NONBLOCK))
            .open(format!("/proc/thread-self/fd/{}", file.as_raw_fd()))
            .map_err(|error| Error::io("open the XRC domain's file for reading", &error))?;
        Ok(Arc::new(Self {
            file,
            device: device.clone(),
            counts: Mutex::default(),
        }))
    }

    /// The one byte that stands for a claim. A file can have a domain on each card, and their QP
    /// numbers overlap, so the card's GUID is a part of the offset.
    fn byte(&self, claim: Claim, target: QpNumber, kind: libc::c_int) -> libc::flock {
        const FIRST: u64 = 1 << 62;
        const CARD_BITS: u32 = 36;
        let guid = self.device.info().guid.get();
        let card = (guid ^ guid >> CARD_BITS) & ((1 << CARD_BITS) - 1);
        let offset = (card << 1 | claim as u64) << QP_NUMBER_BITS | u64::from(target.get());
        libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: (FIRST | offset) as libc::off_t,
            l_len: 1,
            l_pid: 0,
        }
    }

    fn set(&self, claim: Claim, target: QpNumber, kind: libc::c_int) -> Result<()> {
        // A forked child shares its parent's locks.
        self.device.context().check_not_forked(LOCK)?;
        let byte = self.byte(claim, target, kind);
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&byte))
            .map(drop)
            .map_err(refused)
    }

    /// Whether this open domain or any other makes that claim.
    fn is_claimed(&self, claim: Claim, target: QpNumber) -> Result<bool> {
        if lock(&self.counts).contains_key(&(claim, target)) {
            return Ok(true);
        }
        let mut byte = self.byte(claim, target, libc::F_WRLCK);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut byte)).map_err(refused)?;
        Ok(libc::c_int::from(byte.l_type) != libc::F_UNLCK)
    }

    fn claim(self: &Arc<Self>, claim: Claim, target: QpNumber) -> Result<Hold> {
        let counts = &mut *lock(&self.counts);
        self.set(claim, target, libc::F_RDLCK)?;
        *counts.entry((claim, target)).or_default() += 1;
        Ok(Hold {
            holders: Arc::clone(self),
            claim,
            target,
        })
    }

    pub(super) fn hold_created(self: &Arc<Self>, target: QpNumber) -> Result<Hold> {
        self.claim(Claim::Held, target)
    }

    /// `None` if only other libraries have the target. Their handles cannot be counted.
    pub(super) fn hold_opened(self: &Arc<Self>, target: QpNumber) -> Result<Option<Hold>> {
        if self.is_claimed(Claim::Held, target)? {
            self.claim(Claim::Held, target).map(Some)
        } else if self.is_claimed(Claim::Leaving, target)? {
            Err(crate::uverbs_ioctl::not_an_xrc_target(target))
        } else {
            Ok(None)
        }
    }
}

const LOCK: &str = "lock a byte of the XRC domain's file";

fn refused(errno: Errno) -> Error {
    Error::kernel(LOCK, errno)
}

impl Hold {
    /// Lets go. If no other handle has the target, the result keeps anyone from opening it.
    pub(in crate::verbs) fn leave_if_last(self) -> Option<Self> {
        let (holders, target) = (Arc::clone(&self.holders), self.target);
        // First, so that of two handles that go at once, at least one finds itself the last.
        drop(self);
        let is_last = holders.is_claimed(Claim::Held, target) == Ok(false);
        is_last.then(|| holders.claim(Claim::Leaving, target).ok())?
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let counts = &mut *lock(&self.holders.counts);
        if let Entry::Occupied(mut count) = counts.entry((self.claim, self.target)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
                // A lock that stays only makes others take the target to be in use.
                let _ = self.holders.set(self.claim, self.target, libc::F_UNLCK);
            }
        }
    }
}
