//! The half of a queue pair that posts receives.

use std::fmt;
use std::ops::Deref;

use super::QpHandle;
use crate::mlx5::payload::Target;
use crate::mlx5::rq::{Posters, ReceivePoster, ReceiveRing};
use crate::types::{Refusal, Refused};
use crate::verbs::cq::ReceiveSource;
use crate::verbs::memory::Pool;

/// The one producer of a queue pair's own receive queue. It derefs to its [`QpHandle`].
///
/// Posting is wait-free, uses no locked instruction, and never allocates or enters the kernel.
pub struct Receiver {
    pub(crate) ring: ReceiveRing,
    pub(crate) handle: QpHandle,
}

impl Receiver {
    /// Offers `target` for the next message. A longer message fails the queue pair, but a longer
    /// frame fails only this receive.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn recv<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        self.ring.post(id, target)
    }

    /// Posts receives, each with its id, tells the card once, and returns how many. It draws no more
    /// from `targets` than the queue has room for.
    ///
    /// A refused target comes back in the error, and those before it have been posted.
    #[inline(always)]
    pub fn recv_many<T: Target>(
        &mut self,
        targets: &mut impl Iterator<Item = (u64, T)>,
    ) -> Result<usize, Refused<T>> {
        self.ring.post_many(targets)
    }

    /// Posts buffers of `pool`, all with that id, until the queue is full or the pool is empty. It
    /// tells the card once, and returns how many.
    #[inline]
    pub fn fill(&mut self, id: u64, pool: &mut Pool) -> Result<usize, Refusal> {
        self.ring.fill(id, || pool.take())
    }

    /// The receives that have been posted and not yet polled.
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }
}

impl ReceiveSource for Receiver {
    #[inline]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized) {
        &mut self.ring
    }
}

impl ReceiveSource for [Receiver] {
    #[inline]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized) {
        self
    }
}

impl ReceiveSource for Vec<Receiver> {
    #[inline]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized) {
        self.as_mut_slice()
    }
}

impl<const N: usize> ReceiveSource for [Receiver; N] {
    #[inline]
    fn posters(&mut self) -> &mut (impl Posters + ?Sized) {
        self.as_mut_slice()
    }
}

impl Posters for [Receiver] {
    const IS_ONE: bool = false;
    type Poster = ReceiveRing;

    #[inline(always)]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn of_context(&mut self, context: u64) -> Option<&mut ReceiveRing> {
        Some(&mut self.get_mut(context as usize)?.ring)
    }
}

impl Deref for Receiver {
    type Target = QpHandle;

    #[inline]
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
