//! The buffers for messages that the card does not match.

use super::lists::Slot;
use super::options::TagOptions;
use crate::types::Result;
use crate::verbs::ProtectionDomain;
use crate::verbs::memory::{Buffer, Pool};
use crate::verbs::srq::Srq;

pub(super) struct Inbox {
    pub(super) srq: Srq,
    /// Those that are neither posted nor hold a message.
    spare: Vec<Buffer>,
    room: u32,
    _pool: Pool,
}

impl Inbox {
    /// With more posted, the card's count of unexpected messages could lap software's.
    const MAX_DEPTH: u32 = 8192;

    pub(super) fn depth(domain: &ProtectionDomain, options: &TagOptions) -> u32 {
        let most = Self::MAX_DEPTH.min(domain.device().capabilities().max_srq_depth);
        most.min(options.unexpected_buffers() as u32)
    }

    pub(super) fn new(domain: &ProtectionDomain, options: &TagOptions, srq: Srq) -> Result<Self> {
        let count = options.unexpected_buffers();
        let mut pool = domain.create_pool(count, options.unexpected_buffer_size())?;
        let mut spare = Vec::with_capacity(count);
        spare.extend(std::iter::from_fn(|| pool.take()));
        let mut inbox = Self {
            room: srq.depth(),
            srq,
            spare,
            _pool: pool,
        };
        inbox.refill();
        Ok(inbox)
    }

    #[inline]
    pub(super) fn count_arrival(&mut self) {
        self.room += 1;
    }

    #[inline]
    pub(super) fn recycle(&mut self, buffer: Buffer) {
        self.spare.push(buffer);
    }

    #[inline]
    pub(super) fn refill(&mut self) {
        while self.room != 0
            && let Some(buffer) = self.spare.pop()
        {
            if let Err(refused) = self.srq.recv(Slot::NO_ID, buffer) {
                return self.spare.push(refused.buffer);
            }
            self.room -= 1;
        }
    }
}
