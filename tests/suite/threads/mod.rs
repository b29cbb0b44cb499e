//! Posting, polling and the control path on different threads. The sanitizers run these too.

mod lifetimes;
mod registers;
mod stress;
mod tags;

use std::sync::atomic::{AtomicBool, Ordering};

use mlx5_direct::{Completion, CompletionQueue, Refusal, Refused};

use crate::harness::until;

/// Posts `memory` again for as long as the queue is full.
#[track_caller]
fn post_when_room<M, T>(memory: M, mut post: impl FnMut(M) -> Result<T, Refused<M>>) -> T {
    let mut memory = Some(memory);
    until(|| match post(memory.take()?) {
        Ok(posted) => Some(posted),
        Err(Refused { reason, buffer }) => {
            assert!(
                matches!(reason, Refusal::Full | Refusal::TagListFull),
                "{reason}"
            );
            memory = Some(buffer);
            None
        }
    })
}

/// The next completion, which must be a success. It makes no system call that could order threads.
#[track_caller]
fn next_success(cq: &mut CompletionQueue) -> Completion {
    let done = until(|| cq.poll());
    assert_eq!(done.status(), Ok(()));
    done
}

/// Tells the other threads that this one has ended, by a panic too.
struct RaiseOnDrop<'a>(&'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
    }
}
