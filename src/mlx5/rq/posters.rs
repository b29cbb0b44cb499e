//! One receive queue or several, to which a poll posts its receives again.

use super::ReceivePoster;

/// This trait is not nameable outside the crate.
pub trait Posters {
    /// Whether there is just one, whatever the context.
    const IS_ONE: bool;
    type Poster: ReceivePoster;

    /// The contexts below this have a queue.
    fn count(&self) -> usize;

    /// The queue that should be that of the QP with this context. The caller checks that it is.
    fn of_context(&mut self, context: u64) -> Option<&mut Self::Poster>;
}

impl<R: ReceivePoster> Posters for R {
    const IS_ONE: bool = true;
    type Poster = R;

    #[inline(always)]
    fn count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn of_context(&mut self, _context: u64) -> Option<&mut R> {
        Some(self)
    }
}

/// As [`Unpublished`](super::Unpublished), if there is just one queue.
pub(crate) struct UnpublishedIfOne<'a, P: Posters + ?Sized>(pub(crate) &'a mut P);

impl<P: Posters + ?Sized> Drop for UnpublishedIfOne<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(poster) = self.0.of_context(0).filter(|_| P::IS_ONE) {
            poster.publish();
        }
    }
}
