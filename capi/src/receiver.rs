//! Receive queues, shared or a queue pair's own.

use std::ptr::NonNull;

use mlx5_direct::{Buffer, Receiver, Refused, Srq, SrqOptions, Target};

use crate::arguments::{close, handle};
use crate::device::mlx5d_pd;
use crate::memory::{Pointer, mlx5d_buffer, mlx5d_pool};
use crate::request::{leave, mlx5d_memory, with_memory};
use crate::status::{guard, mlx5d_status};

/// A queue pair's own receive queue, or a shared one (an SRQ).
pub struct mlx5d_receiver(pub(crate) Queue);

pub(crate) enum Queue {
    Own(Receiver),
    Shared(Srq),
}

impl Queue {
    #[inline(always)]
    fn recv<T: Target>(&mut self, id: u64, target: T) -> Result<(), Refused<T>> {
        match self {
            Self::Own(queue) => queue.recv(id, target),
            Self::Shared(queue) => queue.recv(id, target),
        }
    }
}

/// Creates a receive queue for many queue pairs, which name it in their options.
///
/// Memory: the caller closes `*receiver`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_srq_create(
    pd: Option<&mlx5d_pd>,
    depth: u32,
    receiver: Option<&mut *mut mlx5d_receiver>,
) -> mlx5d_status {
    guard(|| {
        cleared!(receiver);
        given!(pd);
        *receiver = handle(mlx5d_receiver(Queue::Shared(
            pd.0.create_srq(&SrqOptions::new(depth))?,
        )));
        Ok(())
    })
}

/// Offers memory for the next message. A longer message fails the queue pair, but a longer frame
/// fails only this receive.
///
/// Memory: after a success the queue has the buffer or list.
/// Threads: one at a time for `receiver`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_recv(
    receiver: Option<&mut mlx5d_receiver>,
    id: u64,
    memory: Option<&mlx5d_memory>,
) -> mlx5d_status {
    guard(|| {
        given!(receiver, memory);
        with_memory!(memory, |target| receiver.0.recv(id, target).map_err(|it| (it.reason.into(), it.buffer)), List(list) => list)
    })
}

/// Offers the whole of a buffer for the next message, for less than `mlx5d_recv` costs.
///
/// Memory: after a success the queue has the buffer.
/// Threads: one at a time for `receiver`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_recv_buffer(
    receiver: Option<&mut mlx5d_receiver>,
    id: u64,
    buffer: *mut mlx5d_buffer,
) -> mlx5d_status {
    guard(|| {
        let buffer = NonNull::new(buffer);
        given!(receiver, buffer);
        // SAFETY: the buffer is the caller's to give (rule 2), and a refusal leaves it there.
        let buffer = unsafe { Buffer::from_handle(buffer) };
        receiver.0.recv(id, buffer).map_err(leave)
    })
}

/// Posts buffers of `pool`, all with that id, until the queue is full or the pool is empty.
/// `posted` may be NULL.
///
/// Memory: each buffer comes to the caller in its completion.
/// Threads: one at a time for `receiver` and for `pool`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_recv_fill(
    receiver: Option<&mut mlx5d_receiver>,
    id: u64,
    pool: Option<&mut mlx5d_pool>,
    posted: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(receiver, pool);
        let count = match &mut receiver.0 {
            Queue::Own(queue) => queue.fill(id, &mut pool.0),
            Queue::Shared(queue) => queue.fill(id, &mut pool.0),
        }?;
        if let Some(posted) = posted {
            *posted = count;
        }
        Ok(())
    })
}

/// Closes it. Receives that are posted stay so while their queue pair lasts. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_receiver_close(receiver: Option<Box<mlx5d_receiver>>) -> mlx5d_status {
    close(receiver)
}
