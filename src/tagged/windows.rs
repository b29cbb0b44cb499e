//! The memory windows through which peers read long messages.
//!
//! They are of type 1, which opens on every QP of the domain. A type 2 window opens only on the QP
//! that bound it, and would not do: the peer's card reads through our sending QP, but its software
//! reads through our receiving one, which has no send queue to bind with. So it is the address that
//! keeps other peers out. Each bind draws a new one, and only the message's peer is told.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use super::lists::{Slot, Table, reserved};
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

struct Window {
    object: Object<kind::Mw>,
    key: WindowKey,
}

/// One for each long send, from its post to its end. There are as many as have been needed at once, so
/// no send ever waits for another's.
pub(super) struct Windows {
    /// Oldest first, which keeps each old key dead for longest.
    free: VecDeque<Window>,
    by_send: Table<Option<Window>>,
    count: u32,
    /// How many to make before any send needs them.
    in_advance: u32,
    /// A keyed hash of the number of binds gives addresses that no peer can predict.
    secret: RandomState,
    binds: u64,
    domain: ProtectionDomain,
}

impl Windows {
    pub(super) fn new(
        domain: &ProtectionDomain,
        options: &TagOptions,
        slots: usize,
    ) -> Result<Self> {
        let most = (options.sends).min(domain.device().capabilities().max_windows);
        Ok(Self {
            free: reserved(options.sends as usize)?.into(),
            by_send: Table::new(slots)?,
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
        self.free.push_back(Window { object, key });
        self.count += 1;
        Ok(())
    }

    /// Sees to it that one is free, and says whether it could.
    #[inline(never)]
    pub(super) fn provide(&mut self) -> bool {
        let explain = |error: &_| tracing::warn!(%error, "refusing a long tagged message");
        !self.free.is_empty() || self.make().inspect_err(explain).is_ok()
    }

    /// Gives a send the window that `provide` has left free.
    pub(super) fn assign(&mut self, send: Slot) {
        *self.by_send.entry(send) = self.free.pop_front();
    }

    fn of(&mut self, send: Slot) -> &mut Window {
        self.by_send[send].as_mut().expect("a long send's window")
    }

    /// Opens a send's window on `source`, and gives what to tell the peer.
    pub(super) fn bind(
        &mut self,
        send: Slot,
        source: DataSegment,
        outbox: &mut Outbox,
    ) -> Result<RendezvousHeader, Refusal> {
        self.binds += 1;
        let address = source.address() ^ self.secret.hash_one(self.binds) & SECRET_BITS;
        let window = self.of(send);
        outbox.bind(window.key, address, source)?;
        window.key = window.key.next();
        Ok(RendezvousHeader {
            address,
            key: window.key.0,
            len: source.len(),
        })
    }

    /// Posts the request that closes a send's window.
    pub(super) fn unbind(&mut self, send: Slot, outbox: &mut Outbox) -> Result<(), Refusal> {
        let window = self.of(send);
        outbox.unbind(send, window.key)?;
        window.key = window.key.next();
        Ok(())
    }

    /// Takes back a window that is closed, or was never opened.
    pub(super) fn release(&mut self, send: Slot) {
        if let Some(window) = self.by_send[send].take() {
            self.free.push_back(window);
        }
    }

    /// Closes the window of a send whose QP has stopped and can post no unbind. It says whether it has.
    pub(super) fn destroy(&mut self, send: Slot) -> bool {
        let is_gone = self.of(send).object.destroy().is_ok();
        if is_gone {
            (self.by_send[send], self.count) = (None, self.count - 1);
        }
        is_gone
    }

    /// For a send whose QP may still run its bind, which must not reach a new window with this index.
    pub(super) fn leak(&mut self, send: Slot) {
        std::mem::forget(self.by_send[send].take());
    }
}
