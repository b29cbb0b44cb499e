//! A window's bind and the send that announces its key, as one quiet request.

use super::{Cursor, Room, SendRing};
use crate::mlx5::operation::Class;
use crate::mlx5::payload::{Inline, NoData};
use crate::mlx5::request::Request;
use crate::mlx5::slot::{Posted, SendFlags, SendInfo};
use crate::mlx5::window::Bind;
use crate::mlx5::wqe::QpField;
use crate::types::refusal::unlikely;
use crate::types::{Op, Refusal};

const PLACES: u64 = 2;

/// Two WQEs that have their places, so that nothing can refuse them any more.
#[must_use = "the queue counts on its signal"]
pub(crate) struct Announced<'a> {
    ring: &'a mut SendRing,
    announcement: &'a [u8],
    send_ds: u32,
}

impl SendRing {
    /// Admits a bind and a send of `announcement`, or neither.
    #[inline(always)]
    pub(crate) fn admit_announced<'a>(
        &'a mut self,
        announcement: &'a [u8],
    ) -> Result<Announced<'a>, Refusal> {
        let send_ds = Request::send(0, Inline(announcement)).measure(self.queue.limits)?;
        let at_send = self.at_announcement();
        // A queue that takes binds takes sends.
        if !self.is_admitted(Class::Window, at_send.head)
            || self.queue.signals(&at_send, false, Room::Some)
        {
            self.admit_announced_slowly()?;
        }
        Ok(Announced {
            ring: self,
            announcement,
            send_ds,
        })
    }

    /// If the send is to be signalled, the cursor says so from here on.
    #[cold]
    #[inline(never)]
    fn admit_announced_slowly(&mut self) -> Result<(), Refusal> {
        let at_send = self.at_announcement();
        let room = self.reserve_run(Class::Window, PLACES as usize)?;
        if self.queue.signals(&at_send, false, room) {
            self.cursor.signalled = at_send.head + 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn at_announcement(&self) -> Cursor {
        Cursor {
            head: self.cursor.head + PLACES - 1,
            ..self.cursor
        }
    }
}

impl Announced<'_> {
    /// For the bind.
    #[inline(always)]
    pub(crate) fn qp(&self) -> QpField {
        self.ring.queue.qp
    }

    /// Writes both, and rings once.
    #[inline(always)]
    pub(crate) fn post(self, bind: Request<Bind, NoData>) {
        let Self {
            ring,
            announcement,
            send_ds,
        } = self;
        let (queue, mut cursor, id) = (ring.queue, ring.cursor, bind.control.id);
        let mut send = Request::send(id, Inline(announcement));
        send.control.flags = send.control.flags.after_umr();
        // SAFETY: both places were admitted, and each size is its request's measure. The card is
        // told of them last.
        unsafe {
            queue.write_wqe(queue.limits, &mut cursor, &bind, Bind::WQE_DS, false);
            let last = queue.write_wqe(queue.limits, &mut cursor, &send, send_ds, false);
            let info = SendInfo::new(
                last.wqebb,
                Op::Send,
                SendFlags::QUIET | SendFlags::ANNOUNCED,
            );
            (ring.queue).fill(ring.cursor.head, info, Posted::without_memory(id));
            ring.cursor.head += PLACES;
            ring.cursor.quiet += PLACES;
            ring.cursor.wqebb = last.end();
            if ring.cursor.signalled == ring.cursor.head {
                unlikely(queue).writer(last.wqebb).signal();
            }
            ring.doorbell.ring_for(queue.wqes, last, false);
        }
    }
}
