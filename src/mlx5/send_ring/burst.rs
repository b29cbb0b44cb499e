//! A batch whose requests come from an iterator. It always ends in a signal, so one admission
//! serves all of them.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::layout::Place;
use super::{Cursor, SendLayout, SendRing};
use crate::mlx5::payload::Payload;
use crate::mlx5::request::{Addressing, Class, Operation, Request};
use crate::mlx5::shim::summed;
use crate::mlx5::slot::SendSlot;
use crate::types::Refused;

/// Its drop rings for the earlier requests after a refusal or a panic.
struct Burst<'a> {
    ring: &'a mut SendRing,
    /// A copy, which no store to the ring can be suspected of changing.
    layout: SendLayout,
    run: Run,
}

/// A cursor in free slots that lie side by side, so that finding the next is one addition.
#[derive(Clone, Copy)]
struct Run {
    next: NonNull<SendSlot>,
    end: NonNull<SendSlot>,
    /// The number of the request that follows them.
    end_head: u64,
    block: u32,
}

impl Run {
    #[inline(always)]
    fn is_used_up(self) -> bool {
        self.next == self.end
    }

    #[inline(always)]
    fn cursor(self) -> Cursor {
        let unused = (self.end.addr().get() - self.next.addr().get()) / size_of::<SendSlot>();
        Cursor {
            head: self.end_head - unused as u64,
            block: self.block,
        }
    }
}

/// Only for a run that is not used up.
impl Place for Run {
    #[inline(always)]
    fn block(&self) -> u32 {
        self.block
    }

    #[inline(always)]
    fn slot<'a>(&self, _: &'a SendLayout) -> &'a SendSlot {
        // SAFETY: it is one of that layout's slots.
        unsafe { self.next.as_ref() }
    }

    #[inline(always)]
    fn advance(&mut self, blocks: u32) {
        // SAFETY: that is the run's end at the latest.
        self.next = summed(unsafe { self.next.add(1) });
        self.block = self.block.wrapping_add(blocks);
    }
}

impl Burst<'_> {
    /// # Safety
    /// The ring takes the requests' class, and has nothing staged. `inline_header` is the layout's,
    /// as a constant, if the requests are frames.
    #[inline(always)]
    unsafe fn fill<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        inline_header: bool,
        requests: &mut impl Iterator<Item = Request<O, P, A>>,
    ) -> Result<(), Refused<P::Returned>> {
        self.layout.limits.frames.inline_header = inline_header;
        'runs: while !self.run.is_used_up() {
            while !self.run.is_used_up() {
                let Some(request) = requests.next() else {
                    return Ok(());
                };
                if request.payload.is_runt() {
                    let cursor = self
                        .ring
                        .place_slowly(self.run.cursor(), request.repacked())?;
                    self.run = self.ring.run_from(cursor);
                    continue 'runs;
                }
                let units = match request.measure(self.layout.limits) {
                    Ok(units) => units,
                    Err(reason) => return Err(request.refuse(reason)),
                };
                let signalled = request.control.signalled == Some(true);
                // SAFETY: the caller's promise. The request was measured, and its slot is free.
                unsafe { self.layout.write(&mut self.run, request, units, signalled) };
            }
            self.run = self.ring.run_from(Cursor {
                head: self.run.end_head,
                block: self.run.block,
            });
        }
        Ok(())
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.ring_out_of_line(self.run.cursor());
    }
}

impl SendRing {
    /// Posts as many of `requests` as there is room for, with one doorbell, and says how many.
    #[inline(always)]
    pub(crate) fn post_burst<O: Operation, P: Payload, A: Addressing>(
        &mut self,
        requests: &mut impl Iterator<Item = Request<O, P, A>>,
    ) -> Result<usize, Refused<P::Returned>> {
        let class = Request::<O, P, A>::CLASS;
        if let Err(reason) = self.permits(class) {
            return requests.next().map_or(Ok(0), |it| Err(it.refuse(reason)));
        }
        if self.staged.is_some() {
            self.ring_staged_out_of_line();
        }
        let start = self.cursor;
        let mut burst = Burst {
            layout: self.layout,
            run: self.run_from(start),
            ring: self,
        };
        // The same loop twice, so that neither tests the card's rule for each frame.
        // SAFETY: the class is permitted, and nothing is staged.
        unsafe {
            if matches!(class, Class::Frame) && burst.layout.limits.frames.inline_header {
                burst.fill(true, requests)
            } else {
                burst.fill(false, requests)
            }
        }?;
        let cursor = burst.run.cursor();
        ManuallyDrop::new(burst).ring.ring_up_to(cursor, true);
        Ok((cursor.head - start.head) as usize)
    }

    /// The run from a cursor on, which is empty if the ring is full.
    #[inline(always)]
    fn run_from(&self, Cursor { head, block }: Cursor) -> Run {
        let view = self.layout.view;
        let end_head = (self.tail() + self.depth).min((head | view.slot_mask) + 1);
        // SAFETY: the slots live as long as the ring, and the run ends with them at the latest. No
        // head is more than the depth past the tail.
        unsafe {
            let next = view.slot_pointer(head);
            Run {
                next,
                end: next.add((end_head - head) as usize),
                end_head,
                block,
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_staged_out_of_line(&mut self) {
        self.ring_staged();
    }
}
