//! Requests that are built ahead of time, outside the queue.
//!
//! Firing one has the three steps of any post. Its write is a copy, which for a WQE that fits a
//! BlueFlame register is compiled for each size and goes to the register from the same loads.

use std::fmt;
use std::ptr::NonNull;

use super::{Room, SendRing};
use crate::mlx5::doorbell::Written;
use crate::mlx5::operation::{Addressing, Class, Operation};
use crate::mlx5::payload::{Inline, InlineParts, InlineSource, Payload, PayloadLimits};
use crate::mlx5::request::Request;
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

/// What a fire came to. Unlike a `Result`, this is returned in a register.
#[derive(Clone, Copy)]
enum Outcome {
    Posted,
    Full,
    NotReady,
    Stopped,
    OtherQueue,
}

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
    fire: unsafe fn(&mut SendRing, &Armed) -> Outcome,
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
        let place = self.bytes_mut().get_mut(offset..offset + bytes.len());
        place
            .expect("a patch lies inside its request")
            .copy_from_slice(bytes);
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
                ControlSegment::encode(queue.qp, 0, control.opcode, ds, flags, control.immediate),
            )
        };
        macro_rules! sized {
            ($($ds:literal)*) => {
                match ds {
                    _ if !self.doorbell.fits_blueflame(ds) || (is_signalled && control.quiet) => fire_any,
                    $($ds if is_signalled => fire_sized::<$ds, true>,)*
                    $($ds => fire_sized::<$ds, false>,)*
                    _ => fire_any,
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
            Outcome::Posted => Ok(()),
            refused => Err(match unlikely(refused) {
                Outcome::Posted | Outcome::Full => Refusal::Full,
                Outcome::NotReady => Refusal::NotReady,
                Outcome::Stopped => Refusal::Stopped,
                Outcome::OtherQueue => Refusal::OtherQueue,
            }),
        }
    }

    /// Fills the slot of place number `place` for a copy of `order`.
    ///
    /// # Safety
    /// That place has been admitted, and the copy is `written`.
    #[inline(always)]
    unsafe fn fill_for(&self, order: &Armed, place: u64, written: Written) {
        let (info, posted) = (
            order.info.at(written.wqebb),
            Posted::without_memory(order.id),
        );
        // SAFETY: an admitted place's slot is the poster's (rule 2).
        unsafe { self.queue.fill(place, info, posted) }
    }
}

/// Posts a copy of any order, in any state of the queue.
#[inline(never)]
fn fire_any(ring: &mut SendRing, order: &Armed) -> Outcome {
    if order.queue != ring.queue.identity {
        return Outcome::OtherQueue;
    }
    // `arm` has checked the class.
    let room = match ring.reserve(Class::Any, ring.cursor.head) {
        Ok(room) => room,
        Err(Refusal::Full) => return Outcome::Full,
        Err(Refusal::NotReady) => return Outcome::NotReady,
        Err(_) => return Outcome::Stopped,
    };
    let signalled = ring.queue.signals(&ring.cursor, order.is_signalled, room);
    let wqe = ring.queue.writer(ring.cursor.wqebb);
    let (wqebbs, _) = order.wqe.0.as_chunks::<WQEBB_BYTES>();
    let control = NonNull::from(&order.wqe).cast();
    // SAFETY: the place was admitted on the queue that the order was measured for, so the WQE is the
    // poster's (rule 2). The order's own WQE is aligned, and starts with a control segment.
    unsafe {
        let written = Written {
            wqebb: ring.cursor.wqebb,
            ds: order.ds,
        };
        ring.fill_for(order, ring.cursor.head, written);
        ring.cursor.pass(written, signalled, order.is_quiet);
        for (number, wqebb) in (0..order.ds.div_ceil(DS_PER_WQEBB)).zip(wqebbs) {
            shim::ring_write(wqe.wqebb(number).cast(), *wqebb);
        }
        wqe.put(0, ControlSegment::at(control.read(), written.wqebb as u16));
        if signalled {
            wqe.signal();
        }
        ring.ring(written);
    }
    Outcome::Posted
}

/// Fires `order` once the poller's tail has been read again, which is due once in each depth.
#[cold]
#[inline(never)]
fn look_for_room(ring: &mut SendRing, order: &Armed) -> Outcome {
    let head = ring.cursor.head;
    if ring.reserve(Class::Any, head).is_ok() && ring.is_admitted(Class::Any, head) {
        // SAFETY: `arm` chose the function for this order.
        return unsafe { (order.fire)(ring, order) };
    }
    fire_any(ring, order)
}

/// As `fire_any`, to which it leaves all but the common case.
///
/// # Safety
/// `DS` is the order's size, and fits the BlueFlame register of the order's queue.
#[inline(never)]
unsafe fn fire_sized<const DS: u32, const SIGNALLED: bool>(
    ring: &mut SendRing,
    order: &Armed,
) -> Outcome {
    if order.queue != ring.queue.identity {
        return fire_any(unlikely(ring), order);
    }
    // This also fails while a fence is owed.
    if !ring.is_admitted(Class::Any, ring.cursor.head) {
        return look_for_room(ring, order);
    }
    if ring.has_staged() {
        return fire_any(unlikely(ring), order);
    }
    let (place, wqebb) = (ring.cursor.head, ring.cursor.wqebb);
    let (wqe, written) = (ring.queue.writer(wqebb), Written { wqebb, ds: DS });
    if !wqe.is_in_one_piece(DS)
        || ring.queue.signals(&ring.cursor, SIGNALLED, Room::Some) != SIGNALLED
    {
        return fire_any(unlikely(ring), order);
    }
    (ring.cursor).pass(written, SIGNALLED, !SIGNALLED && order.is_quiet);
    // A control segment has its index a byte before a slot does, so one swap serves both.
    let index = u64::from(wqebb.to_be() >> 8);
    let segments = NonNull::from(&order.wqe).cast::<u128>();
    let mut copy = BlueFlameCopy([shim::Segment::ZERO; _]);
    // SAFETY: the place was admitted on the queue that the order was measured for, so the WQE is the
    // poster's (rule 2), and it is in one piece. The reads lie in the order's own WQE, which is aligned.
    unsafe {
        for ds in 0..DS.next_multiple_of(DS_PER_WQEBB) as usize {
            copy.0[ds] = match ds {
                0 => shim::Segment::load(segments).or_low(index),
                // The card ignores what follows a WQE.
                _ if ds >= DS as usize => copy.0[ds - 1],
                _ => shim::Segment::load(segments.add(ds)),
            };
            if ds < DS as usize {
                shim::ring_write(wqe.wqebb(0).cast().add(ds), copy.0[ds]);
            }
        }
        ring.fill_for(order, place, written);
        ring.doorbell.ring_with(written, |register| {
            for at in (0..DS.div_ceil(DS_PER_WQEBB) as usize).map(|it| it * WQEBB_BYTES) {
                shim::blueflame_next(register.add(at), NonNull::from(&copy).cast().add(at));
            }
        });
    }
    Outcome::Posted
}

/// The longest WQE that goes by BlueFlame. It stays in vector registers.
#[repr(C, align(64))]
struct BlueFlameCopy([shim::Segment; 16]);
