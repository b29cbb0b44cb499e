//! What a poster does when it finds its queue full, so that a wait for room ends.

use super::{Room, SendRing};
use crate::mlx5::operation::Class;
use crate::mlx5::user_index::RoomAsk;
use crate::types::Refusal;

impl SendRing {
    /// Whether place number `head` is free, by the poller's tail as it is now.
    pub(super) fn room_at(&self, head: u64) -> Result<Room, Refusal> {
        let tail = self.queue.tail();
        match (head + 1).saturating_sub(tail) {
            // A keep-alive takes the spare place, and none of the caller's.
            used if used == self.queue.places && tail < self.keepalive_end => Ok(Room::None),
            used => self.queue.admit(used),
        }
    }

    /// How many more requests the queue takes. After zero, a poll tells of room.
    pub(crate) fn room(&self) -> u64 {
        let room = || {
            let free = self.queue.places.saturating_sub(self.occupied().into());
            free.min(self.queue.depth.saturating_sub(self.occupied_by_caller()))
        };
        match room() {
            0 => {
                self.ask_for_room();
                room()
            }
            some => some,
        }
    }

    /// See [`SendSide::ask_for_room`](crate::mlx5::user_index::SendSide::ask_for_room).
    pub(crate) fn ask_for_room(&self) {
        // A keep-alive can fill a queue of one.
        self.queue.side().ask_for_room(match self.queue.depth {
            1 => RoomAsk::OfAny,
            _ => RoomAsk::OfCallers,
        });
    }

    /// As `ask_for_room`, for a poster that is also the poller and posts no keep-alive.
    #[inline]
    pub(crate) fn note_room_ask(&self) {
        self.queue.side().note_room_ask(RoomAsk::OfCallers);
    }

    /// Whether room has been asked for since a poll last told of some.
    pub(crate) fn is_room_asked(&self) -> bool {
        self.queue.side().is_room_asked(RoomAsk::OfCallers)
    }

    /// Admits `count` WQEs from the cursor on, or none. If that is `Full`, polls will make room for them.
    #[inline(always)]
    pub(super) fn reserve_run(&mut self, class: Class, count: usize) -> Result<Room, Refusal> {
        if self.is_admitted(class, self.cursor.head + count as u64 - 1) {
            return Ok(Room::Some);
        }
        self.reserve_run_slowly(class, count)
    }

    #[cold]
    #[inline(never)]
    fn reserve_run_slowly(&mut self, class: Class, count: usize) -> Result<Room, Refusal> {
        let (limit, last) = (self.queue.depth as u32, self.cursor.head + count as u64 - 1);
        self.raise_limit(class)?;
        if count > limit as usize {
            return Err(Refusal::TooManySegments { count, limit });
        }
        if let Ok(room) = self.room_at(last) {
            return Ok(room);
        }
        self.queue.side().ask_for_room(RoomAsk::OfAny);
        let room = self.reserve(class, last);
        // Up to half the depth may be unsignalled requests that no CQE will free, and a run can need
        // more than the other half. A refusal must not send what is staged, though.
        let unsignalled = self.cursor.head - self.cursor.signalled;
        if room.is_err() && unsignalled + count as u64 > self.queue.depth && !self.has_staged() {
            self.flush();
        }
        room
    }
}
