//! Completions that wait outside the ring. A poll looks for them only when the ring seems empty.

use std::collections::VecDeque;

use super::{CompletionRing, Outlet, Polled};
use crate::mlx5::completion::Completion;

impl CompletionRing {
    /// Out of line, so that `cargo xtask machine-code` can hold every load in `next_slowly` to the
    /// owner bit's barrier.
    #[inline(never)]
    pub(super) fn next_salvaged(&mut self, outlet: &mut Outlet<'_>) {
        outlet.0 = self.salvaged.pop_front().map(Polled::owned);
        if self.is_covered && self.salvaged.is_empty() {
            self.set_covered(false);
        }
    }

    pub(super) fn set_covered(&mut self, is_covered: bool) {
        self.is_covered = is_covered;
        match is_covered {
            true => self.cqes.cover(),
            false => self.cqes.uncover(),
        }
    }

    /// Takes what is salvaged, and then every completion that is in the ring now. This allocates.
    pub(crate) fn take_all(&mut self) -> VecDeque<Completion> {
        self.set_covered(false);
        let (layout, mut taken) = (self.cqes.layout, std::mem::take(&mut self.salvaged));
        let mark = layout.mark(None);
        while !layout.has_passed(mark)
            && let Some(completion) = self.poll()
        {
            taken.push_back(completion);
        }
        taken
    }

    /// Has later polls give completions that were taken from this ring, ahead of all others.
    pub(crate) fn put_back(&mut self, mut taken: VecDeque<Completion>) {
        if !taken.is_empty() {
            taken.append(&mut self.salvaged);
            self.salvaged = taken;
            self.set_covered(true);
        }
    }

    /// Frees the ring of what is in it now. Later polls give the same completions, in order.
    pub(crate) fn salvage_ring(&mut self) {
        let taken = self.take_all();
        self.put_back(taken);
    }

    /// Where the requests of a queue that has stopped go, for later polls to give.
    pub(crate) fn salvaged(&mut self) -> &mut VecDeque<Completion> {
        &mut self.salvaged
    }
}
