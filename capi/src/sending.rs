//! Posting to a send queue: any request, the lean calls, runs and armed orders.

use std::ffi::c_void;
use std::ptr::NonNull;

use mlx5_direct::ethernet::Armed;
use mlx5_direct::{
    Batch, BufferList, FrameSource, Inline, Refusal, Refused, RemoteKey, RemoteSlice, Request,
    Target,
};

use crate::arguments::{Array, close, handle, slice};
use crate::memory::{Pointer, mlx5d_list, mlx5d_remote, mlx5d_span};
use crate::qp::mlx5d_qp;
use crate::request::{
    MLX5D_CHECKSUMS, MLX5D_OP_COMPARE_SWAP, MLX5D_OP_READ, MLX5D_OP_SEND, MLX5D_OP_WRITE,
    MLX5D_UNSIGNALLED, leave, mlx5d_request, with_memory, with_outgoing,
};
use crate::status::{Outcome, guard, invalid, mlx5d_status, unknown};

fn post_outgoing<S: FrameSource>(
    batch: &mut Batch<'_>,
    given: &mlx5d_request,
    source: S,
) -> Result<(), Refused<S::Returned>> {
    with_outgoing!(given, source, |request| batch.post(request))
}

fn post_incoming<T: Target>(
    batch: &mut Batch<'_>,
    given: &mlx5d_request,
    target: T,
) -> Result<(), Refused<T>> {
    let (id, remote, operand) = (given.id, given.remote.to_slice(), given.operand);
    let atomic = match given.op {
        MLX5D_OP_READ => return batch.post(given.flagged(Request::read(id, target, remote))),
        MLX5D_OP_COMPARE_SWAP => Request::compare_swap(id, target, remote, given.compare, operand),
        _ => Request::fetch_add(id, target, remote, operand),
    };
    batch.post(given.flagged(atomic))
}

/// # Safety
/// Rules 1 and 2, for the request's memory.
unsafe fn post_one(batch: &mut Batch<'_>, given: &mlx5d_request) -> Outcome {
    given.check()?;
    if given.is_outgoing() {
        with_memory!(
            given.memory,
            |source| post_outgoing(batch, given, source).map_err(|it| (it.reason.into(), it.buffer)),
            List(list) => list,
            Inline(bytes) => Inline(bytes)
        )
    } else {
        with_memory!(
            given.memory,
            |target| post_incoming(batch, given, target).map_err(|it| (it.reason.into(), it.buffer)),
            List(list) => list
        )
    }
}

/// Posts requests with one doorbell. Each has its own completion. Only the last asks for a CQE,
/// unless flags say otherwise. After a failure, the first `*posted` have been sent. `posted` may be
/// NULL if `count` is 1.
///
/// Memory: the queue takes the buffers and lists of the requests that were posted.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_post(
    qp: Option<&mut mlx5d_qp>,
    requests: *const mlx5d_request,
    size: usize,
    count: usize,
    posted: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        let mut ignored = 0;
        let posted = posted.or((count <= 1).then_some(&mut ignored));
        given!(posted);
        *posted = 0;
        // SAFETY: the array is as long as its count and size say (rule 1).
        let requests = unsafe { Array::new(requests, count, size, "`requests`") }?;
        // After a failure, dropping the batch rings for what it has.
        let (mut batch, mut is_unsignalled) = (qp.0.batch(), false);
        for index in 0..count {
            let request = requests.read(index)?;
            // SAFETY: the request's memory is valid, and the caller's to give (rules 1 and 2).
            unsafe { post_one(&mut batch, request) }?;
            (*posted, is_unsignalled) = (index + 1, request.has(MLX5D_UNSIGNALLED));
        }
        if is_unsignalled {
            batch.ring_unsignalled();
        } else {
            batch.ring();
        }
        Ok(())
    })
}

/// Sends the first `len` bytes of a buffer.
///
/// Memory: after a success the queue has the buffer.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_send(
    qp: Option<&mut mlx5d_qp>,
    id: u64,
    span: Option<&mlx5d_span>,
) -> mlx5d_status {
    guard(|| {
        given!(qp, span);
        // SAFETY: the buffer is the caller's to give (rule 2), and a refusal leaves it there.
        let buffer = unsafe { span.to_buffer() }?;
        qp.0.send(id, buffer).map_err(leave)
    })
}

/// Sends a copy of up to `max_inline` bytes.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_send_inline(
    qp: Option<&mut mlx5d_qp>,
    id: u64,
    bytes: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes.cast(), len, "bytes") }?;
        Ok(qp.0.send_inline(id, bytes)?)
    })
}

/// As `mlx5d_send_inline`, with no completion unless it fails. Its CQ must still be polled.
/// After `MLX5D_FULL`, the poll that makes room gives `MLX5D_OP_ROOM_TO_SEND`.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_inject(
    qp: Option<&mut mlx5d_qp>,
    id: u64,
    bytes: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes.cast(), len, "bytes") }?;
        Ok(qp.0.inject(Request::send(id, Inline(bytes)))?)
    })
}

/// Sends each buffer as one Ethernet frame, with one doorbell and one completion for them all. They
/// share multi-packet WQEs where the card has those. `flags` is 0 or `MLX5D_CHECKSUMS`. After a
/// failure the first `*posted` have been sent, and have that completion unless they are none.
///
/// Memory: the queue takes the buffers that were posted. The poll that gives their completion
/// returns them to their pools.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_send_frames(
    qp: Option<&mut mlx5d_qp>,
    id: u64,
    spans: *const mlx5d_span,
    count: usize,
    flags: u32,
    posted: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(qp, posted);
        *posted = 0;
        // SAFETY: the array is as long as its count says (rule 1).
        let spans = unsafe { slice(spans, count, "spans") }?;
        // SAFETY: each buffer is the caller's to give (rule 2), and a refusal leaves it there.
        let buffer = |span: &mlx5d_span| unsafe { span.to_buffer() };
        let frames = || spans.iter().map_while(|span| buffer(span).ok());
        let sent = match flags {
            0 => qp.0.send_frames(id, &mut frames()),
            MLX5D_CHECKSUMS => qp.0.send_frames_with_checksums(id, &mut frames()),
            _ => return Err(unknown("flags", flags)),
        };
        *posted = sent.map_err(|refused| {
            *posted = refused.posted;
            leave(refused.into())
        })?;
        match spans.get(*posted) {
            None => Ok(()),
            // If that span is sound, it was room that ran out.
            Some(unsent) => Err(leave(Refused {
                reason: Refusal::Full,
                buffer: buffer(unsent)?,
            })),
        }
    })
}

/// No list has more pieces than this.
const LONGEST_RUN: usize = 63;

/// The places in a peer's memory that the pieces of a run go to or come from.
pub struct mlx5d_remotes(Vec<RemoteSlice>);

/// Keeps up to 63 places, for any number of runs.
///
/// Memory: the caller closes `*remotes`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_remotes_create(
    places: *const mlx5d_remote,
    count: usize,
    remotes: Option<&mut *mut mlx5d_remotes>,
) -> mlx5d_status {
    guard(|| {
        cleared!(remotes);
        if count > LONGEST_RUN {
            return Err(invalid(format_args!(
                "a run has at most {LONGEST_RUN} pieces, not {count}"
            )));
        }
        // SAFETY: the array is as long as its count says (rule 1).
        let places = unsafe { slice(places, count, "places") }?;
        *remotes = handle(mlx5d_remotes(
            places.iter().map(|place| place.to_slice()).collect(),
        ));
        Ok(())
    })
}

/// Changes one place. That does not reach runs that have been posted.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `remotes`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_remotes_set(
    remotes: Option<&mut mlx5d_remotes>,
    index: usize,
    address: u64,
    len: u64,
    key: u32,
) -> mlx5d_status {
    guard(|| {
        given!(remotes);
        let place = remotes
            .0
            .get_mut(index)
            .ok_or_else(|| invalid("`index` is past the last place"))?;
        *place = RemoteSlice::new(address, len, RemoteKey::new(key));
        Ok(())
    })
}

/// Closes it. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_remotes_close(remotes: Option<Box<mlx5d_remotes>>) -> mlx5d_status {
    close(remotes)
}

/// Posts a send, write or read for each piece of `list`, with one doorbell and one completion for
/// them all. A write or read needs as many `remotes` as there are pieces.
///
/// Memory: after a success the queue has the list, and the completion gives it back whole.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_run(
    qp: Option<&mut mlx5d_qp>,
    id: u64,
    op: u32,
    list: *mut mlx5d_list,
    remotes: Option<&mlx5d_remotes>,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        let (list, places) = (
            NonNull::new(list),
            remotes.map_or(&[][..], |remotes| &remotes.0),
        );
        given!(list);
        // SAFETY: the list is the caller's to give (rule 2), and a refusal leaves it there.
        let list = || unsafe { BufferList::from_handle(list) };
        match op {
            MLX5D_OP_WRITE => qp.0.write_run(id, list(), places).map_err(leave),
            MLX5D_OP_READ => qp.0.read_run(id, list(), places).map_err(leave),
            MLX5D_OP_SEND => qp.0.send_run(id, list()).map_err(leave),
            _ => Err(unknown("op", op)),
        }
    })
}

/// Makes sure that unsignalled requests will complete.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_flush(qp: Option<&mut mlx5d_qp>) -> mlx5d_status {
    guard(|| {
        given!(qp);
        qp.0.flush();
        Ok(())
    })
}

/// Posts a request that sends nothing. It completes as `MLX5D_OP_OTHER` after every earlier request, so
/// on RC its success says that the peer's card has them all, even those that were injected.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_nop(qp: Option<&mut mlx5d_qp>, id: u64) -> mlx5d_status {
    guard(|| {
        given!(qp);
        Ok(qp.0.post(Request::nop(id))?)
    })
}

/// An order: a request that is ready to go, any number of times.
pub struct mlx5d_armed(Armed);

/// Builds a send, write or frame from inline data, and keeps it apart from the queue.
///
/// Memory: the caller closes `*armed`.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_arm(
    qp: Option<&mut mlx5d_qp>,
    request: *const mlx5d_request,
    size: usize,
    armed: Option<&mut *mut mlx5d_armed>,
) -> mlx5d_status {
    guard(|| {
        cleared!(armed);
        given!(qp);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let request = unsafe { Array::new(request, 1, size, "`request`") }?;
        let given = request.read(0)?;
        given.check()?;
        let memory = &given.memory;
        let is_inline = memory.buffer.is_null()
            && memory.region.is_null()
            && memory.list.is_null()
            && memory.offset == 0;
        if !(is_inline && given.is_outgoing()) {
            return Err(invalid(
                "only a send, write or frame with inline data can be armed",
            ));
        }
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(memory.bytes.cast(), memory.len, "bytes") }?;
        let order = with_outgoing!(given, Inline(bytes), |request| qp.0.arm(request))?;
        *armed = handle(mlx5d_armed(order));
        Ok(())
    })
}

/// Overwrites a part of the order's data. That does not reach what has been fired.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `armed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_armed_patch(
    armed: Option<&mut mlx5d_armed>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(armed);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes.cast(), len, "bytes") }?;
        let (data, end) = (armed.0.bytes_mut(), offset.saturating_add(len));
        let limit = data.len();
        let past = || {
            invalid(format_args!(
                "the patch ends at {end}, and the order at {limit}"
            ))
        };
        data.get_mut(offset..end)
            .ok_or_else(past)?
            .copy_from_slice(bytes);
        Ok(())
    })
}

/// Sets the id that the order's completions have from now on.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `armed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_armed_set_id(armed: Option<&mut mlx5d_armed>, id: u64) -> mlx5d_status {
    guard(|| {
        given!(armed);
        armed.0.set_id(id);
        Ok(())
    })
}

/// Posts a copy of what this queue pair armed, and rings the doorbell.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fire(
    qp: Option<&mut mlx5d_qp>,
    armed: Option<&mlx5d_armed>,
) -> mlx5d_status {
    guard(|| {
        given!(qp, armed);
        Ok(qp.0.fire(&armed.0)?)
    })
}

/// Closes it. What has been fired cannot be called back. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_armed_close(armed: Option<Box<mlx5d_armed>>) -> mlx5d_status {
    close(armed)
}
