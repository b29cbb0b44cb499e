//! A peer's send queue.
//!
//! Most requests that hold no memory give no completion. Fewer than a queue's worth of those go in a
//! row, so a full queue always ends in a completion that resumes the work.

use std::num::NonZeroU32;
use std::ops::Deref;

use super::lists::Slot;
use super::memory::Piece;
use super::payloads::Copied;
use crate::mlx5::operation::Operation;
use crate::mlx5::payload::{Payload, Source, Target};
use crate::mlx5::request::Request;
use crate::mlx5::window::{Bind, Invalidate, WindowKey};
use crate::mlx5::wqe::DataSegment;
use crate::types::refusal::unlikely;
use crate::types::{Refusal, Refused, RemoteKey, RemoteSlice};
use crate::verbs::qp::{QpHandle, Sender};

/// What a WQE of two WQEBBs holds.
pub(super) const MAX_INLINE: usize = 92;

/// What a request is for. It travels as the request's id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The send, the read or the unbind of an operation, which goes on when this completes.
    Operation(Slot),
    /// A message that no operation waits for: an injected one, a rendezvous request with its bind, or a FIN.
    Message,
    /// Credits or a test, whose loss costs the caller nothing.
    Upkeep,
}

impl Purpose {
    const MESSAGE: u64 = 1 << 32;
    /// Marks a request that was not expected to give a completion.
    const SILENT: u64 = 1 << 33;

    #[inline(always)]
    fn id(self) -> u64 {
        match self {
            Self::Operation(slot) => slot.id(),
            Self::Message => Self::MESSAGE,
            Self::Upkeep => Slot::NO_ID,
        }
    }
}

pub(super) struct Outbox {
    sender: Sender,
    /// The requests whose completions are to come.
    awaited: u32,
    /// The silent requests since the last awaited one.
    silent: u32,
    max_silent: u32,
}

impl Outbox {
    pub(super) fn new(sender: Sender, depth: u32) -> Self {
        Self {
            sender,
            awaited: 0,
            silent: 0,
            // The ring would otherwise force a signal of its own just before ours.
            max_silent: (depth - 1) / 2,
        }
    }

    pub(super) fn awaits_completion(&self) -> bool {
        self.awaited != 0
    }

    /// Whether the last request is one whose success nothing will report.
    pub(super) fn ends_in_silence(&self) -> bool {
        self.silent != 0
    }

    #[inline(always)]
    fn count_awaited(&mut self) {
        (self.awaited, self.silent) = (self.awaited + 1, 0);
    }

    #[inline(always)]
    pub(super) fn send<S: Source>(
        &mut self,
        purpose: Purpose,
        source: S,
    ) -> Result<(), Refused<S::Returned>> {
        self.sender.send(purpose.id(), source)?;
        self.count_awaited();
        Ok(())
    }

    /// Sends a message that nothing waits for.
    #[inline(always)]
    pub(super) fn inject(&mut self, purpose: Purpose, message: Copied) -> Result<(), Refusal> {
        if self.silent == self.max_silent {
            return self.inject_awaited(purpose, Copied(message.0, message.1));
        }
        let request = Request::send(purpose.id() | Purpose::SILENT, message);
        (self.sender.inject(request)).map_err(|refused| refused.reason)?;
        self.silent += 1;
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn inject_awaited(&mut self, purpose: Purpose, message: Copied) -> Result<(), Refusal> {
        (self.send(purpose, message)).map_err(|refused| refused.reason)
    }

    #[inline(always)]
    pub(super) fn read<T: Target>(
        &mut self,
        purpose: Purpose,
        target: T,
        remote: RemoteSlice,
    ) -> Result<(), Refused<T>> {
        self.sender.read(purpose.id(), target, remote)?;
        self.count_awaited();
        Ok(())
    }

    /// Opens a window on `source`. The bind leaves with the next request, which waits for it.
    #[inline(always)]
    pub(super) fn bind(
        &mut self,
        key: WindowKey,
        address: u64,
        source: DataSegment,
    ) -> Result<(), Refusal> {
        let bind = |id| Bind::type_1(id, key, address, source);
        if self.silent == self.max_silent {
            return unlikely(self).post_awaited_umr(bind(Purpose::Message.id()));
        }
        let request = bind(Purpose::Message.id() | Purpose::SILENT).quietly();
        (self.sender.ring.stage_umr(request)).map_err(|refused| refused.reason)?;
        self.silent += 1;
        Ok(())
    }

    /// Closes the window of `send`. The key is dead once this has completed.
    #[inline(always)]
    pub(super) fn unbind(&mut self, send: Slot, key: WindowKey) -> Result<(), Refusal> {
        self.post_awaited_umr(Invalidate::type_1(Purpose::Operation(send).id(), key))
    }

    #[inline(always)]
    fn post_awaited_umr(
        &mut self,
        request: Request<impl Operation, impl Payload>,
    ) -> Result<(), Refusal> {
        (self.sender.ring.stage_umr(request)).map_err(|refused| refused.reason)?;
        self.sender.ring();
        self.count_awaited();
        Ok(())
    }

    /// Reads no bytes from the peer. Its card answers that whatever its program is doing.
    pub(super) fn test_connection(&mut self) -> Result<(), Refusal> {
        let nowhere = RemoteSlice::new(0, 0, RemoteKey::new(0));
        (self.read(Purpose::Upkeep, Piece::default(), nowhere)).map_err(|refused| refused.reason)
    }

    /// Asks for a completion after all earlier requests, with nothing on the wire.
    pub(super) fn break_silence(&mut self) -> Result<(), Refusal> {
        let nop = Request::nop(Purpose::Upkeep.id());
        self.sender.post(nop).map_err(|refused| refused.reason)?;
        self.count_awaited();
        Ok(())
    }

    /// Gives up on learning what became of the last silent requests.
    pub(super) fn forget_silence(&mut self) {
        self.silent = 0;
    }

    /// Counts the success of the request that had this id, and gives its operation if it has one.
    #[inline(always)]
    pub(super) fn complete(&mut self, id: u64) -> Option<Slot> {
        self.awaited -= 1;
        NonZeroU32::new(id as u32).map(Slot)
    }

    /// Counts its failure, which even a silent request reports.
    pub(super) fn fail(&mut self, id: u64) -> Purpose {
        self.awaited -= u32::from(id & Purpose::SILENT == 0);
        match Slot::from_id(id) {
            Some(slot) => Purpose::Operation(slot),
            None if id & Purpose::MESSAGE != 0 => Purpose::Message,
            None => Purpose::Upkeep,
        }
    }
}

impl Deref for Outbox {
    type Target = QpHandle;

    fn deref(&self) -> &QpHandle {
        &self.sender
    }
}
