//! More initiators, for when stalled peers hold them all.
//!
//! A peer that is alive but posts no receive keeps its initiator for as long as it likes. That cannot be
//! taken away, since nobody could tell which of the flushed requests had arrived. So the line gets new ones.

use std::time::Duration;

use super::DcPool;
use super::pool::Initiator;
use crate::mlx5::cqe::Cqe;
use crate::types::Result;
use crate::verbs::waiting::Deadline;

/// How long the line may stand still. The default pool's turns move 1 GiB in about that time.
const STALL: Duration = Duration::from_millis(100);

impl DcPool {
    /// For an event loop, after a poll has given nothing: the longest that it may sleep on the
    /// descriptor. It is `None` unless peers wait for an initiator. The pool's own waits see to this.
    pub fn poll_delay(&self) -> Option<Duration> {
        (!self.line.is_empty()).then(|| self.growth_due.as_ref().map_or(STALL, Deadline::left))
    }

    /// Called by a service that finds peers in line and no initiator for them. It returns how many it has made.
    #[inline(never)]
    pub(super) fn grow_if_stalled(&mut self) -> usize {
        let before = self.initiators.len();
        match &self.growth_due {
            Some(due) if !due.has_passed() => return 0,
            Some(_) if !self.has_unpolled_turn() => {
                // The line goes on waiting, and the pool tries again.
                if let Err(error) = self.grow() {
                    tracing::warn!(%error, "cannot add an initiator to a stalled DC pool");
                }
            }
            _ => {}
        }
        self.growth_due = Some(Deadline::after(self.domain.context().timebase(), STALL));
        self.initiators.len() - before
    }

    /// Whether it is only the caller that has been slow.
    fn has_unpolled_turn(&self) -> bool {
        self.cq.unpolled().any(|cqe: Cqe| {
            cqe.opcode().is_send_side() && self.by_number.contains_key(&cqe.queue_pair())
        })
    }

    /// Doubles them at most, so that a long line of stalled peers is soon through and a healthy one costs little.
    fn grow(&mut self) -> Result<()> {
        let count = self.initiators.len();
        let more = (self.line.len().min(count)).min(usize::from(u16::MAX) - count);
        let room = (more as u32).saturating_mul(self.options.depth);
        if self.cq.unreserved() < room {
            self.cq.resize(self.cq.capacity().saturating_add(room))?;
        }
        let is_room_asked =
            (self.initiators.iter_mut()).any(|it| it.qp.sender().ring.is_room_asked());
        for _ in 0..more {
            let mut initiator = Initiator::new(&self.domain, &self.each, &self.cq, &self.steps)?;
            if is_room_asked {
                initiator.qp.sender().ring.note_room_ask();
            }
            self.by_number
                .insert(initiator.qp.number(), self.initiators.len());
            self.initiators.push(initiator);
        }
        Ok(())
    }
}
