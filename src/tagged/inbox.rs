//! The buffers in which messages arrive that the card does not match. None keeps its message.

use super::lists::{Slot, reserved};
use super::options::TagOptions;
use crate::mlx5::completion::Completion;
use crate::types::{Cause, Result};
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{Buffer, Pool};
use crate::verbs::srq::Srq;

/// The buffers that are not posted.
pub(super) struct Spare(Vec<Buffer>);

impl Spare {
    /// Keeps the buffer of a message that has been dealt with, unless the queue has stopped.
    pub(super) fn take_back(&mut self, completion: Completion) {
        if !(completion.status()).is_err_and(|failure| failure.cause == Cause::Stopped) {
            self.0.extend(completion.into_buffer());
        }
    }
}

pub(super) struct Inbox {
    pub(super) srq: Srq,
    pub(super) spare: Spare,
    depth: u32,
    _pool: Pool,
}

impl Inbox {
    /// With more posted, the card's count of unexpected messages could lap software's.
    pub(super) const MAX_DEPTH: u32 = 8192;

    pub(super) fn depth(domain: &ProtectionDomain, options: &TagOptions) -> u32 {
        let most = Self::MAX_DEPTH.min(domain.device().capabilities().max_srq_depth);
        most.min(options.unexpected_buffers() as u32)
    }

    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions, srq: Srq) -> Result<Self> {
        let depth = Self::depth(domain, options);
        let mut pool = domain.create_pool(depth as usize, options.unexpected_buffer_size())?;
        let mut spare = reserved(depth as usize)?;
        spare.extend(std::iter::from_fn(|| pool.take()));
        let mut inbox = Self {
            srq,
            spare: Spare(spare),
            depth,
            _pool: pool,
        };
        inbox.refill(depth);
        Ok(inbox)
    }

    #[inline(always)]
    pub(super) fn has_spare(&self) -> bool {
        !self.spare.0.is_empty()
    }

    /// Posts spare buffers until `limit` are posted.
    #[inline(never)]
    pub(super) fn refill(&mut self, limit: u32) {
        while self.spare.0.len() > self.depth.saturating_sub(limit) as usize
            && let Some(buffer) = self.spare.0.pop()
        {
            if let Err(refused) = self.srq.recv(Slot::NO_ID, buffer) {
                return self.spare.0.push(refused.buffer);
            }
        }
    }
}
