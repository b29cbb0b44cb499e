//! Requests that are built ahead of time, outside the queue.
//!
//! Firing one has the three steps of any post. Its write is a copy, which for a WQE that fits a
//! BlueFlame register is compiled for each size and goes to the register from the same loads.

use std::fmt;
use std::ptr::NonNull;

use super::SendRing;
use crate::mlx5::doorbell::Written;
use crate::mlx5::payload::{Inline, InlineParts, InlineSource, Payload, PayloadLimits};
use crate::mlx5::request::{Addressing, Class, Operation, Request};
use crate::mlx5::ring::Ring;
use crate::mlx5::shim;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo};
use crate::mlx5::wqe::ethernet::{FrameSource, Framed};
use crate::mlx5::wqe::{
    ControlFlags, ControlSegment, DS_BYTES, DS_PER_WQEBB, InlineHeader, SendGeometry, WQEBB_BYTES,
    WqeWriter,
};
use crate::types::Refusal;
use crate::types::refusal::unlikely;

const MAX_WQEBBS: usize = SendGeometry::MAX_DS.div_ceil(DS_PER_WQEBB) as usize;
/// For [`fire`]: the size is not known until it runs.
const ANY_SIZE: u32 = 0;

/// The data of a request that can be armed: [`Inline`] or [`InlineParts`], plain or as a frame.
pub trait Armable: Payload<Returned = ()> {
    /// Writes the data in one piece from DS number `first` on, and says at which byte of the WQE it starts.
    ///
    /// # Safety
    /// The WQE has room from `first` on for what `measure` counted with these limits.
    #[doc(hidden)]
    unsafe fn write_whole(&self, limits: PayloadLimits, wqe: WqeWriter, first: u32) -> usize {
        // SAFETY: the WQE has that room.
        unsafe { self.write(limits, wqe, first) };
        first as usize * DS_BYTES
            + if self.byte_len() == 0 {
                0
            } else {
                size_of::<InlineHeader>()
            }
    }
}

impl Armable for Inline<'_> {}
impl Armable for InlineParts<'_> {}

impl<S: FrameSource + InlineSource> Armable for Framed<S> {
    unsafe fn write_whole(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) -> usize {
        // SAFETY: this form is never longer than the one that `measure` counted.
        unsafe { self.write_as_header(wqe, first) }
    }
}

/// A request that is ready to go, from [`Sender::arm`](crate::Sender::arm).
///
/// It holds a copy of its data and takes no place in the queue. Only [`fire`](crate::Sender::fire)
/// sends it, as often as it is called, so dropping it cancels it.
#[derive(Clone)]
#[must_use = "an armed request does nothing until it is fired"]
#[repr(C, align(64))]
pub struct Armed {
    /// The [`identity`](super::SendQueue::identity) of its queue.
    queue: u64,
    fire: unsafe fn(&mut SendRing, &Armed) -> bool,
    id: u64,
    /// For WQEBB zero.
    info: SendInfo,
    /// Where the data lies in `wqe`.
    start: usize,
    len: usize,
    ds: u32,
    is_signalled: bool,
    is_quiet: bool,
    /// For WQEBB zero.
    wqe: Wqe,
}

#[derive(Clone)]
#[repr(C, align(64))]
struct Wqe([u8; MAX_WQEBBS * WQEBB_BYTES]);

impl Armed {
    /// The data that firing it sends.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `arm` wrote the data there, and nothing changes the range.
        unsafe { self.wqe.0.get_unchecked(self.start..self.start + self.len) }
    }

    /// The data, to change in place. A change does not reach what has been fired already.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `arm` wrote the data there, and nothing changes the range.
        unsafe {
            self.wqe
                .0
                .get_unchecked_mut(self.start..self.start + self.len)
        }
    }

    /// Overwrites the data from `offset` on.
    ///
    /// # Panics
    /// If `bytes` would reach past its end.
    #[inline]
    #[track_caller]
    pub fn patch(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes_mut()[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    /// Sets the id that its completions have from now on.
    #[inline]
    pub fn set_id(&mut self, id: u64) {
        self.id = id;
    }

    /// Drops it. What has been fired is with the card, and cannot be called back.
    pub fn cancel(self) {}
}

impl fmt::Debug for Armed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Armed")
            .field("id", &self.id)
            .field("op", &self.info.op)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl SendRing {
    pub(crate) fn arm<O: Operation, P: Armable, A: Addressing>(
        &self,
        request: Request<O, P, A>,
    ) -> Result<Armed, Refusal> {
        let (queue, control) = (&self.queue, request.control);
        request.measure(queue.limits)?;
        // The QP's state matters only when the request is fired.
        match queue.permits(Request::<O, P, A>::CLASS) {
            Ok(()) | Err(Refusal::NotReady | Refusal::Stopped) => {}
            Err(reason) => return Err(reason),
        }
        let mut wqe = Wqe([0; _]);
        // SAFETY: the array is that many aligned WQEBBs, and is not moved while the writer is used.
        let writer = WqeWriter::new(
            unsafe { Ring::new(NonNull::from(&mut wqe).cast(), MAX_WQEBBS) },
            0,
        );
        // SAFETY: the array holds the longest WQE, and `measure` has passed this one.
        let start = unsafe {
            request.write_header(writer);
            (request.payload).write_whole(queue.limits, writer, Request::<O, P, A>::HEADER_DS)
        };
        let len = request.payload.byte_len() as usize;
        let ds = (start + len).div_ceil(DS_BYTES) as u32;
        let is_signalled = control.signalled.unwrap_or(true);
        let mut flags = control.flags;
        flags.set(ControlFlags::SIGNALLED, is_signalled);
        // SAFETY: the control segment lies in the array.
        unsafe {
            writer.put(
                0,
                ControlSegment::words(queue.qp, 0, control.opcode, ds, flags, control.immediate),
            )
        };
        macro_rules! sized {
            ($($ds:literal)*) => {
                match ds {
                    $($ds if self.doorbell.fits_blueflame($ds) => fire::<$ds>,)*
                    _ => fire::<ANY_SIZE>,
                }
            };
        }
        let quiet = if control.quiet {
            SendFlags::QUIET
        } else {
            SendFlags::empty()
        };
        Ok(Armed {
            queue: queue.identity,
            fire: sized!(2 3 4 5 6 7 8 9 10 11 12 13 14 15 16),
            id: control.id,
            info: SendInfo::new(0, control.op, quiet),
            start,
            len,
            ds,
            is_signalled,
            is_quiet: control.quiet,
            wqe,
        })
    }

    #[inline(always)]
    pub(crate) fn fire(&mut self, order: &Armed) -> Result<(), Refusal> {
        // SAFETY: `arm` chose the function for this order.
        match unsafe { (order.fire)(self, order) } {
            true => Ok(()),
            false => Err(self.why_not(order)),
        }
    }

    #[cold]
    fn why_not(&self, order: &Armed) -> Refusal {
        match order.queue == self.queue.identity {
            true => self
                .queue
                .permits(Class::Any)
                .err()
                .unwrap_or(Refusal::Full),
            false => Refusal::OtherQueue,
        }
    }
}

/// Posts a copy of `order`, and says whether its queue took it. With a size, this handles only the
/// common case, and leaves the others to `ANY_SIZE`.
///
/// # Safety
/// `DS` is `ANY_SIZE`, or is the order's size and fits the BlueFlame register of the order's queue.
#[inline(never)]
unsafe fn fire<const DS: u32>(ring: &mut SendRing, order: &Armed) -> bool {
    let (head, wqebb) = (ring.cursor.head, ring.cursor.wqebb);
    let wqe = ring.queue.writer(wqebb);
    let is_ours = order.queue == ring.queue.identity;
    if DS != ANY_SIZE
        && !(is_ours
            && ring.is_admitted(Class::Any, head)
            && wqe.is_in_one_piece(DS)
            && !ring.has_staged())
    {
        // SAFETY: that size fits any order.
        return unsafe { fire::<ANY_SIZE>(unlikely(ring), order) };
    }
    // `arm` has checked the class.
    let Some(room) = is_ours
        .then(|| ring.reserve(Class::Any, head).ok())
        .flatten()
    else {
        return false;
    };
    let signalled = ring.queue.signals(&ring.cursor, order.is_signalled, room);
    if DS != ANY_SIZE && signalled != order.is_signalled {
        // SAFETY: that size fits any order.
        return unsafe { fire::<ANY_SIZE>(unlikely(ring), order) };
    }
    let written = Written {
        wqebb,
        ds: if DS == ANY_SIZE { order.ds } else { DS },
    };
    let segments = NonNull::from(&order.wqe).cast::<u128>();
    // SAFETY: the place was admitted on the queue that the order was measured for, so the WQE and its
    // slot are the poster's (rule 2). The reads lie in the order's own WQE, which is aligned.
    unsafe {
        ring.queue
            .fill(head, order.info.at(wqebb), Posted::without_memory(order.id));
        ring.cursor.pass(written, signalled, order.is_quiet);
        if DS == ANY_SIZE {
            wqe.put(0, ControlSegment::at(segments.cast().read(), wqebb as u16));
            (1..written.ds).for_each(|ds| wqe.put(ds, segments.add(ds as usize).read()));
            if signalled {
                wqe.signal();
            }
            ring.ring(written);
        } else {
            let mut copy = BlueFlameCopy([shim::Segment::ZERO; _]);
            for ds in 0..DS.next_multiple_of(DS_PER_WQEBB) as usize {
                copy.0[ds] = match ds {
                    0 => shim::Segment::load(segments)
                        .or_low(ControlSegment::at([0; 2], wqebb as u16)[0]),
                    // The card ignores what follows a WQE.
                    _ if ds >= DS as usize => copy.0[ds - 1],
                    _ => shim::Segment::load(segments.add(ds)),
                };
                if ds < DS as usize {
                    shim::ring_write(wqe.wqebb(0).cast().add(ds), copy.0[ds]);
                }
            }
            ring.doorbell.ring_with(written, |register| {
                for at in (0..DS.div_ceil(DS_PER_WQEBB) as usize).map(|it| it * WQEBB_BYTES) {
                    shim::blueflame_next(register.add(at), NonNull::from(&copy).cast().add(at));
                }
            });
        }
    }
    true
}

/// The longest WQE that goes by BlueFlame. It stays in vector registers.
#[repr(C, align(64))]
struct BlueFlameCopy([shim::Segment; 16]);
