//! Many frames with one doorbell and one completion.
//!
//! A burst is a run whose every place holds a frame's memory. Where the card has multi-packet
//! WQEs, a frame is one data segment of such a WQE. Elsewhere it has a WQE of its own.

use super::{Cursor, SendRing};
use crate::mlx5::doorbell::Written;
use crate::mlx5::lease::Lease;
use crate::mlx5::operation::Class;
use crate::mlx5::payload::Payload;
use crate::mlx5::request::{Control, Request};
use crate::mlx5::shim;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo};
use crate::mlx5::wqe::ethernet::{
    BurstFrame, EthernetSegment, MULTI_PACKET_HEADER_DS, SHORTEST_FRAME,
};
use crate::mlx5::wqe::{DS_PER_WQEBB, DataSegment, Opcode};
use crate::types::refusal::unlikely;
use crate::types::{Op, PartlyPosted, Refusal, Refused};

/// A burst that is being written. Dropping it sends it, even if the caller's iterator panics.
struct Burst<'a> {
    ring: &'a mut SendRing,
    id: u64,
    /// It has passed the WQEs that are complete.
    cursor: Cursor,
    last: Written,
    /// The frames of the multi-packet WQE at the cursor, if one is open.
    packed: u32,
    /// The first frame's memory. Filling its slot publishes the whole burst.
    first: Option<Lease>,
}

impl Burst<'_> {
    #[inline(always)]
    fn len(&self) -> u64 {
        self.cursor.head - self.ring.cursor.head + u64::from(self.packed)
    }

    /// Holds the memory of the frame at a place that was admitted.
    #[inline(always)]
    fn hold(&mut self, place: u64, lease: Lease) {
        match self.first {
            None => self.first = Some(lease),
            // SAFETY: the slots outlive the ring (rule 1), and this one is the poster's (rule 2).
            Some(_) => unsafe { self.ring.queue.slots.get(place as usize) }
                .request
                .hold(lease),
        }
    }

    /// Opens a multi-packet WQE with `frame`, adds to it from `rest`, and seals it.
    ///
    /// # Safety
    /// `room` places from the cursor on were admitted for frames, and `frame` has been measured.
    #[inline(always)]
    unsafe fn pack<F: BurstFrame>(
        &mut self,
        frame: F,
        rest: &mut impl Iterator<Item = F>,
        room: u64,
        checksums: bool,
    ) -> Result<(), Refused<F>> {
        let (queue, head) = (&self.ring.queue, self.cursor.head);
        let wqe = queue.writer(self.cursor.wqebb);
        // Stopping at the end of either ring lets the loop step through both with no mask.
        let wqebbs = queue.wqes.len() - queue.wqes.position(self.cursor.wqebb as usize);
        let most = (wqebbs * DS_PER_WQEBB as usize - MULTI_PACKET_HEADER_DS as usize)
            .min(queue.slots.len() - queue.slots.position(head as usize))
            .min(queue.limits.frames.per_wqe.into())
            .min(room as usize) as u32;
        let slots = queue.slots.at(head as usize);
        // SAFETY: each place has a WQEBB (rule 2), so the WQE has room for `most` frames. Those and
        // their slots lie before the ends of the rings. A frame that is long enough has a segment.
        unsafe {
            let segments = wqe
                .wqebb(0)
                .cast::<DataSegment>()
                .add(MULTI_PACKET_HEADER_DS as usize);
            wqe.put(1, EthernetSegment::for_frames(checksums));
            shim::ring_write(segments, frame.segments()[0]);
            self.hold(head, frame.into_lease());
            self.packed = 1;
            while self.packed < most
                && let Some(frame) = rest.next()
            {
                let len = frame.total_len() as usize;
                if len < SHORTEST_FRAME {
                    let reason = Refusal::FrameTooShort { len };
                    return Err(unlikely(Refused {
                        reason,
                        buffer: frame,
                    }));
                }
                let segment = *frame.segments().first().unwrap_unchecked();
                shim::ring_write(segments.add(self.packed as usize), segment);
                (slots.add(self.packed as usize).as_ref().request).hold(frame.into_lease());
                self.packed += 1;
            }
        }
        self.seal();
        Ok(())
    }

    #[inline(always)]
    fn seal(&mut self) {
        let (queue, frames) = (&self.ring.queue, std::mem::take(&mut self.packed));
        let control = Control::new(self.id, Op::Send, Opcode::MultiPacket);
        let (wqe, ds) = (
            queue.writer(self.cursor.wqebb),
            MULTI_PACKET_HEADER_DS + frames,
        );
        // SAFETY: `pack` wrote that many frames at the cursor, in places that were admitted.
        self.last = unsafe { queue.seal(&mut self.cursor, wqe, control, ds, false) };
        self.cursor.head += u64::from(frames) - 1;
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(lease) = self.first.take() else {
            return;
        };
        if self.packed != 0 {
            unlikely(&mut *self).seal();
        }
        let info = SendInfo {
            detail: self.len() as u16,
            ..SendInfo::new(self.last.wqebb, Op::Send, SendFlags::RUN | SendFlags::BURST)
        };
        let ring = &mut *self.ring;
        // SAFETY: the burst's places were admitted, `last` ends it, and the card has not been told of it.
        unsafe {
            ring.queue.writer(self.last.wqebb).signal();
            ring.queue
                .fill(ring.cursor.head, info, Posted { id: self.id, lease });
            let end = Cursor {
                signalled: self.cursor.head,
                ..self.cursor
            };
            ring.ring_up_to(end, self.last);
        }
    }
}

impl SendRing {
    /// Sends as many of `frames` as there is room for, and says how many.
    #[inline(always)]
    pub(crate) fn post_burst<F: BurstFrame>(
        &mut self,
        id: u64,
        frames: &mut impl Iterator<Item = F>,
        checksums: bool,
    ) -> Result<usize, PartlyPosted<F>> {
        // Both loops draw from it, and what follows a `None` was not meant to be sent.
        let frames = &mut frames.fuse();
        let permitted = self.queue.permits(Class::Frame);
        let mut room = match permitted {
            Ok(()) => self.queue.depth.saturating_sub(self.occupied().into()),
            // A refusal needs a frame to hand back.
            Err(_) => 1,
        };
        if room == 0 {
            room = unlikely(&*self).room();
        }
        let mut burst = Burst {
            id,
            cursor: self.cursor,
            last: Written::default(),
            packed: 0,
            first: None,
            ring: self,
        };
        while burst.len() < room
            && let Some(frame) = frames.next()
        {
            let limits = burst.ring.queue.limits;
            let mut request = Request::frame(id, frame);
            if checksums {
                request = request.offload_checksums();
            }
            let measured: Result<u32, Refusal> = permitted.and_then(|()| request.measure(limits));
            let written = match measured {
                Err(reason) => Err(unlikely(request).refuse(reason)),
                // SAFETY: the queue takes frames and has this room, and the frame has been measured.
                Ok(_) if limits.frames.per_wqe != 0 => unsafe {
                    burst.pack(
                        request.payload.hand_back(),
                        frames,
                        room - burst.len(),
                        checksums,
                    )
                },
                Ok(ds) => {
                    let place = burst.cursor.head;
                    // SAFETY: the queue takes frames and has this place, and `ds` is the measure.
                    burst.last = unsafe {
                        burst
                            .ring
                            .queue
                            .write_wqe(limits, &mut burst.cursor, &request, ds, false)
                    };
                    burst.hold(place, request.payload.lease());
                    Ok(())
                }
            };
            written.map_err(|refused| refused.after(burst.len() as usize))?;
        }
        Ok(burst.len() as usize)
    }
}
