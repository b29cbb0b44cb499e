//! DC requests: their address, and where they wait while no initiator is free.

use std::ptr::NonNull;

use super::lease::Lease;
use super::operation::{Addressing, Class, Operation};
use super::payload::{Payload, PayloadLimits};
use super::request::{Control, Request};
use super::ring::Ring;
use super::slot::Posted;
use super::sq::SendRing;
use super::wqe::{AddressVector, ControlSegment, DS_BYTES, Destination, WqeWriter, Wqebb, ds_of};
use crate::types::{Op, Refusal, Refused};

/// A path, a target and its access key.
#[derive(Clone, Copy)]
pub(crate) struct DcDestination(pub(crate) Destination);

impl Addressing for &DcDestination {
    const CLASS: Option<Class> = Some(Class::Dc);
    const DS: u32 = ds_of::<AddressVector>();

    #[inline]
    unsafe fn write(&self, wqe: WqeWriter, first: u32) {
        // SAFETY: this is the segment that `DS` counts.
        unsafe { wqe.put_copy(first, &self.0.0) }
    }
}

const CONTROL_DS: u32 = ds_of::<ControlSegment>();

/// A request whose WQE is written, but for the control segment, which names an initiator.
struct Parked {
    control: Control,
    ds: u32,
    lease: Lease,
    /// The entry of its peer's next request, unless it is the last.
    next: u32,
}

/// One peer's parked requests, oldest first.
#[derive(Clone, Copy, Default)]
pub(crate) struct ParkedList {
    first: u32,
    last: u32,
    len: u32,
}

impl ParkedList {
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }
}

/// The requests that wait for an initiator, of all the peers of one pool.
pub(crate) struct Parking {
    wqes: Box<[Wqebb]>,
    wqebbs_each: usize,
    limits: PayloadLimits,
    requests: Box<[Option<Parked>]>,
    free: Vec<u32>,
}

fn try_collect<T>(values: impl ExactSizeIterator<Item = T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(values.len()).ok()?;
    all.extend(values);
    Some(all)
}

impl Parking {
    /// `None` if the heap is short.
    ///
    /// # Safety
    /// `wqebbs_each` is that of `ring`, a DC initiator's. Requests are only ever staged on rings with
    /// its geometry.
    pub(crate) unsafe fn new(capacity: u32, ring: &SendRing, wqebbs_each: u32) -> Option<Self> {
        let wqebbs_each = wqebbs_each as usize;
        // A writer wants a power of two of WQEBBs from its entry on, though it uses only the entry's.
        let wqebbs = capacity as usize * wqebbs_each + wqebbs_each.next_power_of_two();
        Some(Self {
            // SAFETY: a WQEBB is plain bytes.
            wqes: try_collect((0..wqebbs).map(|_| unsafe { std::mem::zeroed() }))?.into(),
            wqebbs_each,
            limits: ring.queue.limits,
            requests: try_collect((0..capacity).map(|_| None))?.into(),
            free: try_collect((0..capacity).rev())?,
        })
    }

    pub(crate) fn room(&self) -> u32 {
        self.free.len() as u32
    }

    pub(crate) fn len(&self) -> u32 {
        self.requests.len() as u32 - self.room()
    }

    /// Adds a request to the end of a list, if it is sound and `has_room`.
    #[inline(always)]
    pub(crate) fn park<O: Operation, P: Payload>(
        &mut self,
        list: &mut ParkedList,
        request: Request<O, P, &DcDestination>,
        has_room: bool,
    ) -> Result<(), Refused<P::Returned>> {
        let admitted = request.measure(self.limits).and_then(|ds| {
            if Request::<O, P, &DcDestination>::CLASS != Class::Dc {
                return Err(Refusal::WrongQpType);
            }
            Ok((ds, self.free.pop_if(|_| has_room).ok_or(Refusal::Full)?))
        });
        let (ds, entry) = match admitted {
            Ok(admitted) => admitted,
            Err(reason) => return Err(request.refuse(reason)),
        };
        let rest = &mut self.wqes[entry as usize * self.wqebbs_each..];
        // SAFETY: `new` has put that many WQEBBs after every entry. This one is free, and as big as
        // a place in the ring whose limits the request has been measured by.
        unsafe {
            let ring = Ring::new(
                NonNull::from(rest).cast(),
                self.wqebbs_each.next_power_of_two(),
            );
            request.write_body(self.limits, WqeWriter::new(ring, 0));
        }
        let parked = Parked {
            control: request.control,
            ds,
            lease: request.payload.lease(),
            next: 0,
        };
        self.append(list, entry, parked);
        Ok(())
    }

    fn append(&mut self, list: &mut ParkedList, entry: u32, parked: Parked) {
        match &mut self.requests[list.last as usize] {
            Some(last) if list.len != 0 => last.next = entry,
            _ => list.first = entry,
        }
        self.requests[entry as usize] = Some(parked);
        (list.last, list.len) = (entry, list.len + 1);
    }

    /// The entry's WQE stays as it is until the next request is parked.
    fn pop(&mut self, list: &mut ParkedList) -> Option<(usize, Parked)> {
        list.len = list.len.checked_sub(1)?;
        let entry = list.first;
        let parked = self.requests[entry as usize].take()?;
        list.first = parked.next;
        self.free.push(entry);
        Some((entry as usize, parked))
    }

    /// Takes the oldest request of a list, which will never be sent.
    pub(crate) fn withdraw(&mut self, list: &mut ParkedList) -> Option<(Posted, Op)> {
        let (_, Parked { control, lease, .. }) = self.pop(list)?;
        let id = control.id;
        Some((Posted { id, lease }, control.op))
    }

    /// Posts a list's requests with one doorbell and one CQE. It stops at one that `ring` refuses,
    /// and gives that back.
    pub(crate) fn post(
        &mut self,
        list: &mut ParkedList,
        ring: &mut SendRing,
    ) -> Result<(), (Posted, Op)> {
        let mut batch = ring.batch();
        while let Some((
            entry,
            Parked {
                control, ds, lease, ..
            },
        )) = self.pop(list)
        {
            let wqe = &self.wqes[entry * self.wqebbs_each..][..self.wqebbs_each];
            // SAFETY: a WQEBB is plain bytes, and all of these are initialised.
            let wqe = unsafe { std::slice::from_raw_parts(wqe.as_ptr().cast(), size_of_val(wqe)) };
            let bytes = &wqe[CONTROL_DS as usize * DS_BYTES..ds as usize * DS_BYTES];
            let (id, op) = (control.id, control.op);
            let mut request = Request::new(id, op, control.opcode, Replay, Body { bytes, lease });
            request.control = control;
            (batch.post(request))
                .map_err(|Refused { buffer: lease, .. }| (Posted { id, lease }, op))?;
        }
        batch.ring(true);
        Ok(())
    }
}

/// The posting of a parked request.
struct Replay;

impl Operation for Replay {
    const CLASS: Class = Class::Dc;
}

/// All of a parked WQE that follows its control segment, and the memory that it names.
struct Body<'a> {
    bytes: &'a [u8],
    lease: Lease,
}

impl Payload for Body<'_> {
    type Returned = Lease;

    fn byte_len(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// It was held to the limits when it was parked.
    fn measure(&self, _: PayloadLimits) -> Result<u32, Refusal> {
        Ok((self.bytes.len() / DS_BYTES) as u32)
    }

    unsafe fn write(&self, _: PayloadLimits, wqe: WqeWriter, first: u32) {
        // SAFETY: `measure` counted these bytes.
        unsafe { wqe.put_bytes(first as usize * DS_BYTES, self.bytes) }
    }

    fn lease(self) -> Lease {
        self.lease
    }

    fn hand_back(self) -> Lease {
        self.lease
    }
}
