//! A completion as C reads it.

use std::mem::MaybeUninit;
use std::ptr;

use mlx5_direct::verbs::cq::Shown;
use mlx5_direct::{Cause, Completion, Failure, Held, Op, Timestamp};

use crate::memory::{Pointer, mlx5d_buffer, mlx5d_list};
use crate::request::{
    MLX5D_OP_COMPARE_SWAP, MLX5D_OP_FETCH_ADD, MLX5D_OP_OTHER, MLX5D_OP_READ, MLX5D_OP_RECEIVE,
    MLX5D_OP_ROOM_TO_SEND, MLX5D_OP_SEND, MLX5D_OP_WRITE, MLX5D_OP_WRITE_RECEIVED,
};
use crate::status::{guard, mlx5d_status};

/// The context of a message that a queue pair took from an SRQ before it was closed. Test for it
/// before a context indexes a table.
pub const MLX5D_NO_CONTEXT: u64 = u64::MAX;
const _: () = assert!(MLX5D_NO_CONTEXT == Completion::NO_CONTEXT);

/// The request succeeded.
pub const MLX5D_CAUSE_NONE: u32 = 0;
/// Its queue pair had failed, or was disconnected or closed.
pub const MLX5D_CAUSE_FLUSHED: u32 = 1;
/// The message was longer than the receive.
pub const MLX5D_CAUSE_LENGTH: u32 = 2;
/// The memory is not of this protection domain, or does not allow the access.
pub const MLX5D_CAUSE_LOCAL_ACCESS: u32 = 3;
pub const MLX5D_CAUSE_REMOTE_ACCESS: u32 = 4;
/// The peer did not answer.
pub const MLX5D_CAUSE_RETRIES_EXHAUSTED: u32 = 5;
/// The peer posted no receive in time.
pub const MLX5D_CAUSE_RECEIVER_NOT_READY: u32 = 6;
pub const MLX5D_CAUSE_OTHER: u32 = 7;

/// The result of one request.
#[repr(C)]
pub struct mlx5d_completion {
    pub id: u64,
    /// The queue pair's `context`, or `MLX5D_NO_CONTEXT`.
    pub context: u64,
    /// The request's buffer or NULL, whether it succeeded or failed. The caller posts or closes it.
    pub buffer: *mut mlx5d_buffer,
    /// Its list or NULL, likewise.
    pub list: *mut mlx5d_list,
    /// The message that arrived in a buffer, or NULL.
    pub data: *const u8,
    /// The bytes that arrived, for a receive of any kind.
    pub len: usize,
    /// For `mlx5d_clock_time`. It is 0 if the request failed or had no CQE of its own.
    pub timestamp: u64,
    /// One of `MLX5D_OP_*`.
    pub op: u32,
    /// One of `MLX5D_CAUSE_*`. `mlx5d_completion_check` has the words for a failure.
    pub cause: u32,
    pub qp_number: u32,
    pub immediate: u32,
    pub has_immediate: bool,
    /// Private.
    pub detail: MaybeUninit<[u64; 7]>,
}

/// Keeps a plain Rust value in a private field.
pub(crate) fn hide<T: Copy, const N: usize>(value: T) -> MaybeUninit<[u64; N]> {
    const { assert!(size_of::<T>() <= 8 * N && align_of::<T>() <= 8) };
    let mut words = MaybeUninit::<[u64; N]>::uninit();
    // SAFETY: the value fits, and is aligned.
    unsafe { words.as_mut_ptr().cast::<T>().write(value) };
    words
}

/// # Safety
/// The bytes are a valid `T`, as they are if [`hide`] made them of one.
pub(crate) unsafe fn reveal<T: Copy, const N: usize>(words: &MaybeUninit<[u64; N]>) -> T {
    // SAFETY: `hide` has checked that a `T` fits.
    unsafe { words.as_ptr().cast::<T>().read() }
}

/// Describes a `Completion` or a `Shown`, and leaves its memory with it.
macro_rules! describe {
    ($done:expr) => {{
        let done = $done;
        let (cause, detail) = match done.status() {
            Ok(()) => (MLX5D_CAUSE_NONE, MaybeUninit::uninit()),
            Err(failure) => (cause_code(failure.cause), hide(failure)),
        };
        mlx5d_completion {
            id: done.id(),
            context: done.context(),
            buffer: ptr::null_mut(),
            list: ptr::null_mut(),
            data: start_or_null(done.data()),
            len: done.byte_len(),
            timestamp: done.timestamp().map_or(0, Timestamp::ticks),
            op: match done.op() {
                Op::Send => MLX5D_OP_SEND,
                Op::Write => MLX5D_OP_WRITE,
                Op::Read => MLX5D_OP_READ,
                Op::CompareSwap => MLX5D_OP_COMPARE_SWAP,
                Op::FetchAdd => MLX5D_OP_FETCH_ADD,
                Op::Receive => MLX5D_OP_RECEIVE,
                Op::WriteReceived => MLX5D_OP_WRITE_RECEIVED,
                Op::RoomToSend => MLX5D_OP_ROOM_TO_SEND,
                _ => MLX5D_OP_OTHER,
            },
            cause,
            qp_number: done.queue_pair().get(),
            immediate: done.immediate().unwrap_or(0),
            has_immediate: done.immediate().is_some(),
            detail,
        }
    }};
}

impl mlx5d_completion {
    #[inline(always)]
    pub(crate) fn lent(shown: &Shown<'_>) -> Self {
        describe!(shown)
    }

    /// Describes a completion, and hands its memory over.
    #[inline(always)]
    pub(crate) fn owned(done: Completion) -> Self {
        let mut described = describe!(&done);
        match done.into_memory() {
            Some(Held::Buffer(buffer)) => described.buffer = buffer.into_handle(),
            Some(Held::List(list)) => described.list = list.into_handle(),
            // The caller never gave up its handle to a region.
            _ => {}
        }
        described
    }
}

#[inline(always)]
pub(crate) fn start_or_null(bytes: &[u8]) -> *const u8 {
    if bytes.is_empty() {
        ptr::null()
    } else {
        bytes.as_ptr()
    }
}

#[cold]
fn cause_code(cause: Cause) -> u32 {
    match cause {
        Cause::Flushed | Cause::Stopped => MLX5D_CAUSE_FLUSHED,
        Cause::LocalLength => MLX5D_CAUSE_LENGTH,
        Cause::LocalProtection | Cause::LocalAccess => MLX5D_CAUSE_LOCAL_ACCESS,
        Cause::RemoteAccess => MLX5D_CAUSE_REMOTE_ACCESS,
        Cause::RetriesExhausted => MLX5D_CAUSE_RETRIES_EXHAUSTED,
        Cause::ReceiverNotReady => MLX5D_CAUSE_RECEIVER_NOT_READY,
        _ => MLX5D_CAUSE_OTHER,
    }
}

/// Fails with `MLX5D_FAILED` if the request did, so that `mlx5d_last_error` says why.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_completion_check(
    completion: Option<&mlx5d_completion>,
) -> mlx5d_status {
    guard(|| {
        given!(completion);
        if completion.cause == MLX5D_CAUSE_NONE {
            return Ok(());
        }
        // SAFETY: a completion with a cause has its failure there (rule 5).
        let failure: Failure = unsafe { reveal(&completion.detail) };
        Err(failure.into())
    })
}
