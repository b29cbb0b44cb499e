//! Loans: memory that one peer may read or write for a while, under a key of its own.
//!
//! Make an RC queue pair with [`QpOptions::loans`](field@crate::QpOptions::loans). Then
//! [`Sender::lend_for_writing`] or [`Sender::lend_for_reading`] takes the memory, and
//! [`Sender::reclaim`] gives it back once its key is dead. `docs/loans.md` has an example.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, Source, Target};
use crate::mlx5::sq::SendRing;
use crate::mlx5::window::{Bind, Invalidate, InvalidatedKeys, KeyPlace, WindowKey};
use crate::mlx5::wqe::umr::WindowRights;
use crate::os::lock;
use crate::types::refusal::unlikely;
use crate::types::{Access, Error, QpNumber, QpType, Refusal, Refused, RemoteSlice, Result};
use crate::uverbs_ioctl::{Object, WindowType, kind};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::Held;
use crate::verbs::qp::{QpOptions, Sender};

/// Names memory that is lent. It is a plain value: the queue pair holds the memory.
#[doc(alias = "ibv_mw")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a loan that is not reclaimed lasts as long as its queue pair"]
pub struct Loan {
    remote: RemoteSlice,
    /// Its window's serial number. A key would not do, since two cards may give out the same.
    window: u64,
}

impl Loan {
    /// What to tell the peer. The key opens these bytes and no others.
    #[inline]
    pub fn remote(&self) -> RemoteSlice {
        self.remote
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

struct Window {
    /// Of its latest bind.
    key: WindowKey,
    lent: Option<Lease>,
    place: KeyPlace,
    /// While it is free, the window that was freed after it.
    next_free: u32,
    /// Its binds since the last one that the peer was seen to end, or since it was made. That
    /// invalidation was polled after every earlier one. Once the tags have gone round without such a
    /// proof, an invalidation of this very key may be an old one.
    binds_since_proof: u64,
}

/// The poster's books.
struct Ledger {
    windows: Box<[Window]>,
    /// The ends of the free windows' list. The oldest goes out first, which keeps each old key dead
    /// for longest. The list is empty if `first_free` is past the last window.
    first_free: u32,
    last_free: u32,
    /// That of the first window. No other QP of this process has had any of them.
    first_serial: u64,
}

impl Ledger {
    #[inline(always)]
    fn free(&mut self, index: u32) {
        self.windows[index as usize].next_free = u32::MAX;
        match (self.first_free as usize) < self.windows.len() {
            true => self.windows[self.last_free as usize].next_free = index,
            false => self.first_free = index,
        }
        self.last_free = index;
    }
}

/// A QP's windows. They live with its queues, so what is lent is freed only after the card has let go.
pub(crate) struct Windows {
    ledger: UnsafeCell<Ledger>,
    pub(crate) invalidated: InvalidatedKeys,
    objects: Mutex<Vec<Object<kind::Mw>>>,
}

// SAFETY: only the QP's one sender touches the ledger, through `&mut`.
unsafe impl Sync for Windows {}

impl Windows {
    /// The windows that `options` ask for, if any.
    pub(crate) fn for_qp(domain: &ProtectionDomain, options: &QpOptions) -> Result<Option<Self>> {
        const CREATE: &str = "create a QP";
        let (count, most) = (options.loans, domain.device().capabilities().max_windows);
        if count == 0 {
            return Ok(None);
        }
        if options.qp_type != QpType::Rc || options.send_depth == 0 {
            return Err(Error::invalid(
                CREATE,
                "loans",
                "need an RC QP with a send queue",
            ));
        }
        if !(options.connection.access).intersects(Access::REMOTE_READ | Access::REMOTE_WRITE) {
            let reason = "allows neither reads nor writes, so the peer could use no loan";
            return Err(Error::invalid(CREATE, "access", reason));
        }
        if most == 0 {
            return Err(Error::unsupported(
                "loans",
                "the card has no memory windows",
            ));
        }
        Error::check_limit(CREATE, "loans", count, most)?;
        Self::new(domain, count).map(Some)
    }

    fn new(domain: &ProtectionDomain, count: u32) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let made = (0..count).map(|_| {
            domain
                .context()
                .alloc_window(domain.handle(), WindowType::Two)
        });
        let (objects, keys): (Vec<_>, Vec<_>) = made.collect::<Result<_>>()?;
        let keys = keys.into_iter().map(WindowKey);
        let invalidated = InvalidatedKeys::new(keys.clone());
        let unused = |(key, next_free)| Window {
            key,
            lent: None,
            place: invalidated.place(key),
            next_free,
            binds_since_proof: 0,
        };
        Ok(Self {
            ledger: UnsafeCell::new(Ledger {
                windows: keys.zip(1..).map(unused).collect(),
                first_free: 0,
                last_free: count - 1,
                first_serial: SERIALS.fetch_add(count.into(), Ordering::Relaxed),
            }),
            invalidated,
            objects: Mutex::new(objects),
        })
    }

    /// Kills every key for good. After an error, what is lent must be leaked.
    pub(crate) fn destroy(&self) -> Result<()> {
        let mut objects = lock(&self.objects);
        objects
            .iter_mut()
            .map(Object::destroy)
            .fold(Ok(()), Result::and)
    }
}

/// What a sender needs to lend.
pub(crate) struct Lender<'a> {
    ring: &'a mut SendRing,
    ledger: &'a mut Ledger,
    invalidated: &'a InvalidatedKeys,
}

impl<'a> Lender<'a> {
    /// # Safety
    /// The windows and the ring are those of one QP.
    #[inline(always)]
    pub(crate) unsafe fn new(ring: &'a mut SendRing, windows: &'a Windows) -> Self {
        Self {
            ring,
            // SAFETY: a QP has one ring, so the borrow of that excludes every other use of the ledger.
            ledger: unsafe { &mut *windows.ledger.get() },
            invalidated: &windows.invalidated,
        }
    }

    #[inline(always)]
    fn bind(
        &mut self,
        id: u64,
        qp: QpNumber,
        memory: &impl Memory,
        rights: WindowRights,
    ) -> Result<(Loan, &mut Window), Refusal> {
        let &[segment] = memory.segments() else {
            let count = memory.segments().len();
            return Err(unlikely(Refusal::LoanSegments { count }));
        };
        if rights == WindowRights::WRITE && !memory.is_writable() {
            return Err(unlikely(Refusal::ReadOnly));
        }
        let index = self.ledger.first_free;
        let window = (self.ledger.windows.get_mut(index as usize)).ok_or(Refusal::NoWindow)?;
        let (request, key) = (
            Bind::request(id, window.key, qp, segment, rights),
            window.key.next(),
        );
        self.ring.stage_umr(request).map_err(|it| it.reason)?;
        self.ledger.first_free = window.next_free;
        window.key = key;
        window.binds_since_proof += 1;
        let loan = Loan {
            remote: RemoteSlice::new(segment.address(), segment.len().into(), key.0),
            window: self.ledger.first_serial + u64::from(index),
        };
        Ok((loan, window))
    }

    #[inline(always)]
    fn reclaim(self, id: u64, loan: Loan) -> Result<Reclaimed, Refusal> {
        let key = WindowKey(loan.remote.key());
        let index = loan.window.wrapping_sub(self.ledger.first_serial);
        let window = self.ledger.windows.get_mut(index as usize);
        let window = window
            .filter(|it| it.key == key)
            .ok_or(Refusal::StaleLoan)?;
        let lent = window.lent.take().ok_or(Refusal::StaleLoan)?;
        let is_dead = self.invalidated.is_last(window.place, key)
            && window.binds_since_proof < WindowKey::TAGS.into();
        if is_dead || self.ring.has_stopped() {
            window.binds_since_proof = 0;
            self.ledger.free(index as u32);
            return Ok(Reclaimed::Now(Held::new(lent, None)));
        }
        if let Err(refused) = self.ring.stage_umr(Invalidate::request(id, key, lent)) {
            window.lent = Some(refused.buffer);
            return Err(refused.reason);
        }
        self.ring.ring_staged();
        // The ring runs a later bind of this window after its invalidation.
        self.ledger.free(index as u32);
        Ok(Reclaimed::Later)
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
        let qp = self.number();
        let mut lender = self.lender();
        let bound = match &mut lender {
            Some(lender) => lender.bind(id, qp, &memory, rights),
            None => Err(Refusal::NoWindow),
        };
        match bound {
            Ok((loan, window)) => {
                // A free window holds nothing, so there is nothing to drop.
                std::mem::forget(window.lent.replace(memory.into_lease()));
                Ok(loan)
            }
            Err(reason) => Err(Refused {
                reason,
                buffer: memory,
            }),
        }
    }

    /// Ends a loan. If the peer's send with invalidate has been polled, the memory comes back at
    /// once. Otherwise this posts an invalidation, whose completion has `id` and
    /// [`Op::Invalidate`](crate::Op::Invalidate). After a refusal the loan goes on.
    #[doc(alias = "ibv_wr_local_inv", alias = "IBV_WR_LOCAL_INV")]
    #[inline(always)]
    pub fn reclaim(&mut self, id: u64, loan: Loan) -> Result<Reclaimed, Refused<()>> {
        (self.lender().ok_or(Refusal::StaleLoan))
            .and_then(|lender| lender.reclaim(id, loan))
            .map_err(|reason| Refused { reason, buffer: () })
    }
}
