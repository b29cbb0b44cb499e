//! A queue pair's memory windows: which are free, and what each of the others has lent.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::num::NonZeroU64;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::{Loan, Reclaimed};
use crate::mlx5::lease::Lease;
use crate::mlx5::payload::{Memory, NoData};
use crate::mlx5::request::Request;
use crate::mlx5::sq::SendRing;
use crate::mlx5::window::{Bind, Invalidate, InvalidatedKeys, KeyCell, WindowKey};
use crate::mlx5::wqe::umr::WindowRights;
use crate::mlx5::wqe::{DataSegment, QpField};
use crate::os::lock;
use crate::types::refusal::unlikely;
use crate::types::{Access, Error, QpType, Refusal, Result};
use crate::uverbs_ioctl::{Object, WindowType, kind};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::Held;
use crate::verbs::qp::QpOptions;

/// A place in the list of free windows.
type Link = Cell<Option<NonNull<Window>>>;

/// Its link comes first, so that one address serves for both.
#[repr(C)]
struct Window {
    /// While it is free, the window that was freed after it.
    next_free: Link,
    /// Of its latest bind.
    key: Cell<WindowKey>,
    /// The loans that it has ended itself since the last one that the peer was seen to end, or since
    /// it was made. That invalidation was polled after every earlier one. Once the tags have gone
    /// round without such a proof, an invalidation of this very key may be an old one.
    loans_without_proof: Cell<u8>,
    lent: Cell<Option<Lease>>,
    invalidated: NonNull<KeyCell>,
    serial: NonZeroU64,
}

/// A QP's windows. Its queues hold them too, so what is lent is freed only after the card has let go.
pub(crate) struct Windows {
    /// Their serial numbers follow each other, and no other QP of this process has had any of them.
    windows: Vec<Window>,
    first_serial: u64,
    /// The oldest free window goes out first, which keeps each old key dead for longest.
    first_free: Link,
    /// The empty link at the end of that list.
    end_of_free: Cell<NonNull<Link>>,
    pub(crate) invalidated: InvalidatedKeys,
    objects: Mutex<Vec<Object<kind::Mw>>>,
}

// SAFETY: the pointers lead to its own heap memory, which any thread may drop.
unsafe impl Send for Windows {}
// SAFETY: only the QP's one sender touches the cells, and it is borrowed exclusively while it does.
unsafe impl Sync for Windows {}
// No call that changes the cells can panic.
impl RefUnwindSafe for Windows {}

impl Windows {
    /// The windows that `options` ask for, if any.
    pub(crate) fn for_qp(
        domain: &ProtectionDomain,
        options: &QpOptions,
    ) -> Result<Option<Arc<Self>>> {
        const CREATE: &str = "create a QP";
        let (count, most) = (options.loans, domain.device().capabilities().max_windows);
        if count == 0 {
            return Ok(None);
        }
        if options.qp_type != QpType::Rc || options.send_depth < 2 {
            return Err(Error::invalid(
                CREATE,
                "loans",
                "need an RC QP with a send depth of at least 2",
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

    fn new(domain: &ProtectionDomain, count: u32) -> Result<Arc<Self>> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let made = (0..count).map(|_| {
            domain
                .context()
                .alloc_window(domain.handle(), WindowType::Two)
        });
        let (objects, keys): (Vec<_>, Vec<_>) = made.collect::<Result<_>>()?;
        let keys = keys.into_iter().map(WindowKey);
        let invalidated = InvalidatedKeys::new(keys.clone());
        let first_serial = SERIALS.fetch_add(count.into(), Ordering::Relaxed);
        let unused = |(key, serial)| Window {
            next_free: Cell::new(None),
            key: Cell::new(key),
            loans_without_proof: Cell::new(0),
            lent: Cell::new(None),
            // SAFETY: the cell is used only through the windows, which own it.
            invalidated: unsafe { invalidated.table().cell(key) }.into(),
            serial: NonZeroU64::new(serial).expect("serials start at one"),
        };
        let windows = Arc::new(Self {
            windows: keys.zip(first_serial..).map(unused).collect(),
            first_serial,
            first_free: Cell::new(None),
            end_of_free: Cell::new(NonNull::dangling()),
            invalidated,
            objects: Mutex::new(objects),
        });
        // It has its last address only now.
        windows.end_of_free.set(NonNull::from(&windows.first_free));
        windows.windows.iter().for_each(|it| windows.free(it));
        Ok(windows)
    }

    /// Kills every key for good. After an error, what is lent must be leaked.
    pub(crate) fn destroy(&self) -> Result<()> {
        let mut objects = lock(&self.objects);
        objects
            .iter_mut()
            .map(Object::destroy)
            .fold(Ok(()), Result::and)
    }

    /// `window` is one of these, and its own link is empty.
    #[inline(always)]
    fn free(&self, window: &Window) {
        let end = self.end_of_free.replace(NonNull::from(&window.next_free));
        // SAFETY: the link is this value's or one of its windows'.
        unsafe { end.as_ref() }.set(Some(window.into()));
    }

    /// `ring` is that of the windows' QP.
    #[inline(always)]
    pub(super) fn reclaim(
        &self,
        ring: &mut SendRing,
        id: u64,
        loan: Loan,
    ) -> Result<Reclaimed, Refusal> {
        let key = WindowKey(loan.key);
        let index = loan.window.get().wrapping_sub(self.first_serial);
        let window = (self.windows.get(index as usize))
            .filter(|it| it.key.get() == key)
            .ok_or(Refusal::StaleLoan)?;
        let lent = window.lent.take().ok_or(Refusal::StaleLoan)?;
        let lent = if window.loans_without_proof.get() < WindowKey::TAGS - 1
            // SAFETY: the cell is these windows' own.
            && unsafe { window.invalidated.as_ref() }.is_last(key)
        {
            window.loans_without_proof.set(0);
            self.free(window);
            lent
        } else {
            match unlikely(self).end_live_loan(ring, id, window, lent)? {
                Some(lent) => lent,
                None => return Ok(Reclaimed::Later),
            }
        };
        Ok(Reclaimed::Now(Held::new(lent, None)))
    }

    /// Posts an invalidation, or gives `lent` back if the card has let go of the QP.
    #[inline(never)]
    fn end_live_loan(
        &self,
        ring: &mut SendRing,
        id: u64,
        window: &Window,
        lent: Lease,
    ) -> Result<Option<Lease>, Refusal> {
        if ring.has_stopped() {
            self.free(window);
            return Ok(Some(lent));
        }
        if let Err(refused) = ring.stage_umr(Invalidate::request(id, window.key.get(), lent)) {
            window.lent.set(Some(refused.buffer));
            return Err(refused.reason);
        }
        ring.ring_staged();
        (window.loans_without_proof).update(|count| count.saturating_add(1));
        // The ring runs a later bind of this window after its invalidation.
        self.free(window);
        Ok(None)
    }
}

/// A loan that nothing has been posted or changed for yet.
#[derive(Clone, Copy)]
pub(super) struct Draft<'a> {
    windows: &'a Windows,
    window: &'a Window,
    key: WindowKey,
}

impl<'a> Draft<'a> {
    /// Checks the memory, and picks the oldest free window.
    #[inline(always)]
    pub(super) fn new<'m>(
        windows: Option<&'a Windows>,
        memory: &'m impl Memory,
        rights: WindowRights,
    ) -> Result<(Self, &'m DataSegment), Refusal> {
        let [segment] = memory.segments() else {
            let count = memory.segments().len();
            return Err(unlikely(Refusal::LoanSegments { count }));
        };
        if rights == WindowRights::WRITE && !memory.is_writable() {
            return Err(unlikely(Refusal::ReadOnly));
        }
        let Some((windows, window)) = windows.and_then(|it| Some((it, it.first_free.get()?)))
        else {
            return Err(unlikely(Refusal::NoWindow));
        };
        // SAFETY: the list has only the windows' own.
        let window = unsafe { window.as_ref() };
        let draft = Self {
            windows,
            window,
            key: window.key.get().next(),
        };
        Ok((draft, segment))
    }

    #[inline(always)]
    pub(super) fn loan(self, segment: &DataSegment) -> Loan {
        Loan {
            address: segment.address(),
            len: segment.len(),
            key: self.key.0,
            window: self.window.serial,
        }
    }

    #[inline(always)]
    pub(super) fn bind(
        self,
        id: u64,
        qp: QpField,
        segment: &DataSegment,
        rights: WindowRights,
    ) -> Request<Bind, NoData> {
        Bind::request(id, [self.window.key.get(), self.key], qp, segment, rights)
    }

    /// Called once the bind is sure to be posted.
    #[inline(always)]
    pub(super) fn commit(self, memory: impl Memory) {
        let Self {
            windows,
            window,
            key,
        } = self;
        windows.first_free.set(window.next_free.take());
        if windows.first_free.get().is_none() {
            (windows.end_of_free).set(NonNull::from(&unlikely(windows).first_free));
        }
        window.key.set(key);
        // A free window holds nothing, so there is nothing to drop.
        std::mem::forget(window.lent.replace(Some(memory.into_lease())));
    }
}
