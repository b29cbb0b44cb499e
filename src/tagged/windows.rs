//! The memory windows through which peers read long messages.
//!
//! They are of type 1, which opens on every QP of the domain. A type 2 window opens only on the QP
//! that bound it, and would not do: the peer's card reads through our sending QP, but its software
//! reads through our receiving one, which has no send queue to bind with. So it is the address that
//! keeps other peers out. Each bind draws a new one, and only the message's peer is told.

use std::hash::{BuildHasher, RandomState};

use super::lists::{Slot, reserved};
use super::options::TagOptions;
use super::outbox::Outbox;
use crate::mlx5::tm::RendezvousHeader;
use crate::mlx5::window::WindowKey;
use crate::mlx5::wqe::DataSegment;
use crate::types::{Refusal, Result};
use crate::uverbs_ioctl::{Object, WindowType, kind};
use crate::verbs::ProtectionDomain;

/// The bits of a window's address that are drawn. Those below keep the source's alignment, and the
/// top one is clear so that no message wraps.
const SECRET_BITS: u64 = 0x7fff_ffff_ffff_0000;

pub(super) struct Window {
    object: Object<kind::Mw>,
    key: WindowKey,
}

impl Window {
    /// Posts the request that closes it, whose completion is for `send`.
    #[inline(always)]
    pub(super) fn unbind(&mut self, send: Slot, outbox: &mut Outbox) -> Result<(), Refusal> {
        outbox.unbind(send, self.key)?;
        self.key = self.key.next();
        Ok(())
    }
}

/// One for each long send, from its post to its end. There are as many as have been needed at once, so
/// no send ever waits for another's.
pub(super) struct Windows {
    /// Boxed, so that a send takes one by a pointer.
    #[allow(clippy::vec_box)]
    free: Vec<Box<Window>>,
    count: u32,
    /// How many to make before any send needs them.
    in_advance: u32,
    /// A keyed hash of the number of binds gives addresses that no peer can predict.
    secret: RandomState,
    binds: u64,
    domain: ProtectionDomain,
}

impl Windows {
    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions) -> Result<Self> {
        let most = (options.sends).min(domain.device().capabilities().max_windows);
        Ok(Self {
            free: reserved(options.sends as usize)?,
            count: 0,
            in_advance: options.windows.min(most),
            secret: RandomState::new(),
            binds: 0,
            domain: domain.clone(),
        })
    }

    /// Makes those of the windows that the options ask for that are missing.
    pub(super) fn make_in_advance(&mut self) -> Result<()> {
        (self.count..self.in_advance).try_for_each(|_| self.make())
    }

    #[cold]
    fn make(&mut self) -> Result<()> {
        let (context, domain) = (self.domain.context(), self.domain.handle());
        let (object, key) = context.alloc_window(domain, WindowType::One)?;
        let key = WindowKey(key);
        self.free.push(Box::new(Window { object, key }));
        self.count += 1;
        Ok(())
    }

    /// It is `None` if none is free and the kernel will not make another.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Box<Window>> {
        self.free.pop().or_else(|| self.take_new())
    }

    #[cold]
    #[inline(never)]
    fn take_new(&mut self) -> Option<Box<Window>> {
        if let Err(error) = self.make() {
            tracing::warn!(%error, "refusing a long tagged message");
        }
        self.free.pop()
    }

    /// Opens `window` on `source`, and gives what to tell the peer.
    #[inline(always)]
    pub(super) fn bind(
        &mut self,
        window: &mut Window,
        source: DataSegment,
        outbox: &mut Outbox,
    ) -> Result<RendezvousHeader, Refusal> {
        self.binds += 1;
        let address = source.address() ^ self.secret.hash_one(self.binds) & SECRET_BITS;
        outbox.bind(window.key, address, source)?;
        window.key = window.key.next();
        Ok(RendezvousHeader {
            address,
            key: window.key.0,
            len: source.len(),
        })
    }

    /// Takes back a send's window, if it has one. That is closed, or was never opened.
    #[inline(always)]
    pub(super) fn release(&mut self, window: &mut Option<Box<Window>>) {
        if let Some(window) = window.take() {
            self.free.push(window);
        }
    }

    /// Closes the window of a send whose QP has stopped and can post no unbind. It says whether it has.
    pub(super) fn destroy(&mut self, window: &mut Option<Box<Window>>) -> bool {
        let destroyed = window.take_if(|window| window.object.destroy().is_ok());
        self.count -= u32::from(destroyed.is_some());
        window.is_none()
    }
}
