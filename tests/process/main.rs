//! What happens to a whole process: forks, panics, changes of user, limits, and the loss of its card.
//!
//! With `MLX5_TEST_DEVICE` set these run on the real kernel, as root. Without it, those that need
//! no kernel run on the embedded card.

#![allow(unsafe_code)]

mod fork;
#[allow(dead_code)]
#[path = "../suite/harness.rs"]
mod harness;
mod panics;
mod privileges;
mod shortages;
mod system_calls;
mod unbind;
mod waiting;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::ensure;
use harness::{End, Outcome, PATIENCE, expect, filled};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};

/// Held by every test, so that no other has a lock or a descriptor at a fork.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body` in a forked child, which must succeed.
fn in_child(body: impl FnOnce() -> Outcome) -> Outcome {
    // SAFETY: the C library keeps its allocator usable in a child, and no other test is running.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        let status = waitpid(child, None)?;
        ensure!(status == WaitStatus::Exited(child, 0), "{status:?}");
        return Ok(());
    }
    alarm::set(2 * PATIENCE.as_secs() as u32);
    let outcome = catch_unwind(AssertUnwindSafe(body));
    if let Ok(Err(error)) = &outcome {
        let _ = writeln!(std::io::stderr(), "in the child: {error:?}");
    }
    // SAFETY: it ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(i32::from(!matches!(outcome, Ok(Ok(()))))) }
}

/// Sends `text` from a buffer, and checks that it is the next thing to arrive.
fn exchange(from: &mut End, to: &mut End, text: &[u8]) -> Outcome {
    to.post_receive(1);
    from.qp.sender().send(2, filled(&mut from.pool, text))?;
    assert_eq!(expect(&mut to.cq, 1).data(), text);
    drop(expect(&mut from.cq, 2));
    Ok(())
}
