//! Polling and waiting.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};

use mlx5_direct::verbs::cq::Shown;
use mlx5_direct::{CompletionQueue, Op, Wake};

use crate::arguments::{Array, close, handle, timeout};
use crate::completion::mlx5d_completion;
use crate::device::mlx5d_device;
use crate::receiver::{Queue, mlx5d_receiver};
use crate::status::{guard, mlx5d_status};

/// A completion queue.
pub struct mlx5d_cq(pub(crate) CompletionQueue);

/// Reads a message where it landed. `context` is its queue pair's, or `MLX5D_NO_CONTEXT`. The bytes
/// last until it returns.
pub type mlx5d_on_message =
    Option<unsafe extern "C" fn(user: *mut c_void, context: u64, data: *const u8, len: usize)>;

/// Reads a completion, which lasts until it returns. Its `buffer` and `list` are the caller's.
pub type mlx5d_on_completion =
    Option<unsafe extern "C" fn(user: *mut c_void, completion: *const mlx5d_completion)>;

/// Creates a completion queue for queues whose depths add up to at most `capacity`.
///
/// Memory: the caller closes `*cq`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_create(
    device: Option<&mlx5d_device>,
    capacity: u32,
    cq: Option<&mut *mut mlx5d_cq>,
) -> mlx5d_status {
    guard(|| {
        cleared!(cq);
        given!(device);
        *cq = handle(mlx5d_cq(device.0.create_cq(capacity)?));
        Ok(())
    })
}

/// Takes up to `capacity` completions, without waiting or entering the kernel. Poll until `*count`
/// is 0 to be sure that the queue is empty.
///
/// Memory: the caller gets each completion's `buffer` and `list`.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_poll(
    cq: Option<&mut mlx5d_cq>,
    completions: *mut mlx5d_completion,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(cq, count);
        *count = 0;
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut completions = unsafe { Array::new(completions, capacity, size, "`completions`") }?;
        let mut index = 0;
        while index < capacity
            && let Some(done) = cq.0.poll()
        {
            completions.write(index, mlx5d_completion::owned(done));
            index += 1;
        }
        *count = index;
        Ok(())
    })
}

/// As `mlx5d_cq_poll`, but a send or write that succeeded is only counted, in `*sent`. The two
/// counts add up to at most `capacity`.
///
/// Memory: the buffers of those that are counted go back to their pools, and their lists are
/// closed. The caller gets the rest.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_reap(
    cq: Option<&mut mlx5d_cq>,
    completions: *mut mlx5d_completion,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
    sent: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(cq, count, sent);
        (*count, *sent) = (0, 0);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut completions = unsafe { Array::new(completions, capacity, size, "`completions`") }?;
        let (mut index, mut taken) = (0, 0);
        while taken < capacity
            && let Some(done) = cq.0.poll()
        {
            taken += 1;
            if !(done.is_ok() && matches!(done.op(), Op::Send | Op::Write)) {
                completions.write(index, mlx5d_completion::owned(done));
                index += 1;
            }
        }
        (*count, *sent) = (index, taken - index);
        Ok(())
    })
}

/// Only a closure that is an argument can have an attribute.
fn inlined<F: Fn(Shown<'_>)>(each: F) -> F {
    each
}

/// Takes up to `most` completions, and posts each receive again once it has been read, so a queue
/// that was filled once stays full. Another receiver's are shown too, and posted again at its next
/// turn here. A message or frame in a buffer goes to `on_message`, unless that is NULL, the message
/// is empty or it has immediate data. All else goes to `on_completion`. The callbacks may post
/// sends, but must not use `cq` or `receiver`.
///
/// Memory: a receive that is posted again stays the queue's, and its `buffer` is NULL.
/// Threads: one at a time for `cq` and for `receiver`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_poll_in_place(
    cq: Option<&mut mlx5d_cq>,
    receiver: Option<&mut mlx5d_receiver>,
    most: usize,
    on_message: mlx5d_on_message,
    on_completion: mlx5d_on_completion,
    user: *mut c_void,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(cq, receiver, count);
        *count = 0;
        given!(on_completion);
        // SAFETY: the callbacks return normally, and use neither the CQ nor the receiver (rule 3).
        let each = inlined(
            #[inline(always)]
            |shown| unsafe {
                let data = shown.data();
                match on_message {
                    Some(on_message) if !data.is_empty() && shown.immediate().is_none() => {
                        on_message(user, shown.context(), data.as_ptr(), data.len())
                    }
                    _ => on_completion(
                        user,
                        &match shown.into_completion() {
                            Ok(done) => mlx5d_completion::owned(done),
                            Err(lent) => mlx5d_completion::lent(&lent),
                        },
                    ),
                }
            },
        );
        *count = match &mut receiver.0 {
            Queue::Own(queue) => cq.0.poll_in_place(queue, most, each),
            Queue::Shared(queue) => cq.0.poll_in_place(queue, most, each),
        };
        Ok(())
    })
}

/// Sleeps until there is a completion. After a failure of the device or the queue, it gives back
/// every outstanding request and then fails.
///
/// Memory: the caller gets the completion's `buffer` and `list`.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_cq_wait(
    cq: Option<&mut mlx5d_cq>,
    timeout_ns: i64,
    completion: *mut mlx5d_completion,
    size: usize,
) -> mlx5d_status {
    guard(|| {
        given!(cq);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut place = unsafe { Array::new(completion, 1, size, "`completion`") }?;
        place.write(
            0,
            mlx5d_completion::owned(cq.0.wait_timeout(timeout(timeout_ns))?),
        );
        Ok(())
    })
}

/// Gives it at least that capacity, which may be less than before if its queues still fit. They go
/// on running, and the completions that wait keep their order.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_resize(cq: Option<&mut mlx5d_cq>, capacity: u32) -> mlx5d_status {
    guard(|| {
        given!(cq);
        Ok(cq.0.resize(capacity)?)
    })
}

/// Clears the descriptor, and has the next completion make it readable. Arm, then poll until empty,
/// then sleep: in that order no wake-up is missed.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_arm(cq: Option<&mut mlx5d_cq>, solicited_only: bool) -> mlx5d_status {
    guard(|| {
        given!(cq);
        Ok(cq.0.arm(if solicited_only {
            Wake::Solicited
        } else {
            Wake::Any
        })?)
    })
}

/// Gives the descriptor to sleep on after `mlx5d_cq_arm`.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_fd(cq: Option<&mut mlx5d_cq>, fd: Option<&mut i32>) -> mlx5d_status {
    guard(|| {
        given!(cq, fd);
        *fd = cq.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Fails if the queue or its device has. Polls then give back every outstanding request. It enters
/// the kernel.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `cq`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_check(cq: Option<&mut mlx5d_cq>) -> mlx5d_status {
    guard(|| {
        given!(cq);
        Ok(cq.0.check_health()?)
    })
}

/// Closes it. That fails the queue pairs that would take messages for nobody: those that take an
/// SRQ's receives on it, and RC ones that have receives outstanding on it. The memory of requests that
/// were never polled goes back once their queue pairs are closed. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_cq_close(cq: Option<Box<mlx5d_cq>>) -> mlx5d_status {
    close(cq)
}
