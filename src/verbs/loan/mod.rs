//! Loans: memory that one peer may read or write for a while, under a key of its own.
//!
//! Make an RC queue pair with [`QpOptions::loans`](field@crate::QpOptions::loans). Then
//! [`Sender::lend_for_writing`] or [`Sender::lend_for_reading`] takes the memory, and
//! [`Sender::reclaim`] gives it back once its key is dead. `docs/loans.md` has an example.

mod windows;

use std::num::NonZeroU64;

use windows::Draft;
pub(crate) use windows::Windows;

use crate::mlx5::payload::{Memory, Source, Target};
use crate::mlx5::wqe::umr::WindowRights;
use crate::types::{Refusal, Refused, RemoteKey, RemoteSlice};
use crate::verbs::memory::{Buffer, Held};
use crate::verbs::qp::Sender;

/// Names memory that is lent. It is a plain value: the queue pair holds the memory.
#[doc(alias = "ibv_mw")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a loan that is not reclaimed lasts as long as its queue pair"]
pub struct Loan {
    address: u64,
    len: u32,
    key: RemoteKey,
    /// Its window's serial number. A key would not do, since two cards may give out the same.
    window: NonZeroU64,
}

impl Loan {
    /// What to tell the peer. The key opens these bytes and no others.
    #[inline]
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.address, self.len.into(), self.key)
    }
}

/// How lent memory comes back.
#[derive(Debug)]
pub enum Reclaimed {
    /// The key is dead, and this is the memory. A raw segment has none.
    Now(Option<Held>),
    /// An invalidation has been posted. Its completion has the memory, whether it succeeds or not.
    Later,
}

impl Reclaimed {
    /// The memory, if it has come back at once and is a [`Buffer`].
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        /// Inlined, a list's drop would cost every caller the saving of its registers.
        #[cold]
        #[inline(never)]
        fn discard(_: Held) {}
        match self {
            Self::Now(Some(Held::Buffer(buffer))) => Some(buffer),
            Self::Now(Some(other)) => {
                discard(other);
                None
            }
            Self::Now(None) | Self::Later => None,
        }
    }
}

impl Sender {
    /// Lets the peer read `source`, and nothing else, until the loan is [reclaimed](Self::reclaim).
    ///
    /// The bind is [staged](Self::stage), so it leaves with the send that announces its key. It is
    /// [quiet](crate::Request::quiet): `id` names its completion only if it fails.
    #[doc(
        alias = "ibv_wr_bind_mw",
        alias = "ibv_bind_mw",
        alias = "ibv_alloc_mw"
    )]
    #[inline(always)]
    pub fn lend_for_reading<S: Source + Memory>(
        &mut self,
        id: u64,
        source: S,
    ) -> Result<Loan, Refused<S>> {
        self.lend(id, source, WindowRights::READ)
    }

    /// As [`lend_for_reading`](Self::lend_for_reading), but the peer may write the length of
    /// `target`, and may not read it.
    #[inline(always)]
    pub fn lend_for_writing<T: Target>(&mut self, id: u64, target: T) -> Result<Loan, Refused<T>> {
        self.lend(id, target, WindowRights::WRITE)
    }

    #[inline(always)]
    fn lend<M: Memory>(
        &mut self,
        id: u64,
        memory: M,
        rights: WindowRights,
    ) -> Result<Loan, Refused<M>> {
        let Self { ring, windows, .. } = self;
        let refuse = |reason, buffer| Err(Refused { reason, buffer });
        let (draft, segment) = match Draft::new(windows.as_deref(), &memory, rights) {
            Ok(drafted) => drafted,
            Err(reason) => return refuse(reason, memory),
        };
        let loan = draft.loan(segment);
        if let Err(refused) = ring.stage_umr(draft.bind(id, ring.queue.qp, segment, rights)) {
            return refuse(refused.reason, memory);
        }
        draft.commit(memory);
        Ok(loan)
    }

    /// As [`lend_for_reading`](Self::lend_for_reading), and then [injects](Self::inject) the message
    /// that `announce` makes of the key. That must fit the QP's `max_inline`.
    ///
    /// The two are one quiet request, which takes two places in the queue, and fails as
    /// [`Op::Send`](crate::Op::Send) even if it is the bind that fails. After a refusal nothing has been
    /// lent or sent.
    #[inline(always)]
    pub fn lend_for_reading_and_send<S: Source + Memory, B: AsRef<[u8]>>(
        &mut self,
        id: u64,
        source: S,
        announce: impl FnOnce(RemoteSlice) -> B,
    ) -> Result<Loan, Refused<S>> {
        self.lend_and_send(id, source, WindowRights::READ, announce)
    }

    /// As [`lend_for_reading_and_send`](Self::lend_for_reading_and_send), but the peer may write the
    /// length of `target`, and may not read it.
    #[inline(always)]
    pub fn lend_for_writing_and_send<T: Target, B: AsRef<[u8]>>(
        &mut self,
        id: u64,
        target: T,
        announce: impl FnOnce(RemoteSlice) -> B,
    ) -> Result<Loan, Refused<T>> {
        self.lend_and_send(id, target, WindowRights::WRITE, announce)
    }

    #[inline(always)]
    fn lend_and_send<M: Memory, B: AsRef<[u8]>>(
        &mut self,
        id: u64,
        memory: M,
        rights: WindowRights,
        announce: impl FnOnce(RemoteSlice) -> B,
    ) -> Result<Loan, Refused<M>> {
        let Self { ring, windows, .. } = self;
        let refuse = |reason, buffer| Err(Refused { reason, buffer });
        let (draft, segment) = match Draft::new(windows.as_deref(), &memory, rights) {
            Ok(drafted) => drafted,
            Err(reason) => return refuse(reason, memory),
        };
        let loan = draft.loan(segment);
        let message = announce(loan.remote());
        let announced = match ring.admit_announced(message.as_ref()) {
            Ok(announced) => announced,
            Err(reason) => return refuse(reason, memory),
        };
        let bind = draft.bind(id, announced.qp(), segment, rights);
        draft.commit(memory);
        announced.post(bind);
        Ok(loan)
    }

    /// Ends a loan. If the peer's send with invalidate has been polled, the memory comes back at
    /// once. Otherwise this posts an invalidation, whose completion has `id` and
    /// [`Op::Invalidate`](crate::Op::Invalidate), and which like any post sends what is staged. After a
    /// refusal the loan goes on.
    #[doc(alias = "ibv_wr_local_inv", alias = "IBV_WR_LOCAL_INV")]
    #[inline(always)]
    pub fn reclaim(&mut self, id: u64, loan: Loan) -> Result<Reclaimed, Refused<()>> {
        (self.windows.as_ref().ok_or(Refusal::StaleLoan))
            .and_then(
                #[inline(always)]
                |windows| windows.reclaim(&mut self.ring, id, loan),
            )
            .map_err(|reason| Refused { reason, buffer: () })
    }
}
