//! The half of a queue pair that posts receives.

use std::fmt;
use std::ops::Deref;

use super::QpHandle;
use crate::mlx5::payload::Target;
use crate::mlx5::receive_ring::ReceiveRing;
use crate::types::Refused;

/// The one producer of a queue pair's own receive queue. It derefs to its [`QpHandle`].
///
/// Posting is wait-free, uses no locked instruction, and never allocates or enters the kernel.
pub struct Receiver {
    pub(crate) ring: ReceiveRing,
    pub(crate) handle: QpHandle,
}

impl Receiver {
    /// Offers `target` for the next message. A longer message fails the queue pair.
    #[inline(always)]
    pub fn recv<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.ring.post(id, target)
    }

    /// Counts the receives that have been posted and not yet polled, one by one.
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }
}

impl Deref for Receiver {
    type Target = QpHandle;

    fn deref(&self) -> &QpHandle {
        &self.handle
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("qp", &self.handle)
            .finish_non_exhaustive()
    }
}
