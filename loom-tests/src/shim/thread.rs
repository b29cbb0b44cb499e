//! Loom's threads, told apart as the pool's free list needs.

use std::cell::Cell;

/// One for a pool's creator and one more, so that a third thread has to share.
pub(crate) const PRIVATE_LANES: usize = 2;

thread_local! {
    static LAST: Cell<u64> = const { Cell::new(0) };
}

loom::thread_local! {
    static POINTER: u64 = {
        LAST.set(LAST.get() + 4096);
        LAST.get()
    };
}

pub(crate) fn thread_pointer() -> u64 {
    POINTER.with(|pointer| *pointer)
}
