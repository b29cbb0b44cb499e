//! A request as C describes it.

use std::ffi::c_void;
use std::mem;
use std::ops::Range;
use std::ptr::NonNull;

use mlx5_direct::{Buffer, BufferList, Part, Refused, Region, Request};

use crate::arguments::slice;
use crate::memory::{Pointer, mlx5d_buffer, mlx5d_list, mlx5d_region, mlx5d_remote};
use crate::status::{Outcome, invalid, mlx5d_status, unknown};

/// The memory of a request. Set one of the four pointers, or none for an empty inline message.
/// This struct will not grow.
#[repr(C)]
pub struct mlx5d_memory {
    /// Inline data, which the post copies. It must fit the queue pair's `max_inline`.
    pub bytes: *const c_void,
    /// A post that succeeds takes it.
    pub buffer: *mut mlx5d_buffer,
    /// The caller keeps it.
    pub region: *const mlx5d_region,
    /// All of its pieces, whatever `offset` and `len` say. A post that succeeds takes it.
    pub list: *mut mlx5d_list,
    /// Where the range starts, in a buffer or a region.
    pub offset: usize,
    pub len: usize,
}

pub(crate) enum Memory<'a> {
    Inline(&'a [u8]),
    Buffer(Part<Buffer>),
    Region(Part<Region>),
    List(BufferList),
}

/// Leaves a refused buffer or list with the caller, who still has its handle.
#[inline(always)]
pub(crate) fn leave<T>(refused: Refused<T>) -> mlx5d_status {
    mem::forget(refused.buffer);
    refused.reason.into()
}

impl mlx5d_memory {
    /// # Safety
    /// Rules 1 and 2. A buffer or a list in the result is posted or forgotten.
    #[inline]
    pub(crate) unsafe fn resolve(&self) -> Outcome<Memory<'_>> {
        let range: Range<usize> = self.offset..self.offset.saturating_add(self.len);
        let (buffer, list) = (NonNull::new(self.buffer), NonNull::new(self.list));
        // SAFETY: each handle is the caller's to give (rule 2), and `bytes` has `len` bytes (rule 1).
        unsafe {
            Ok(
                match (self.bytes.is_null(), buffer, self.region.as_ref(), list) {
                    (_, None, None, None) if self.offset == 0 => {
                        Memory::Inline(slice(self.bytes.cast(), self.len, "bytes")?)
                    }
                    (true, Some(buffer), None, None) => {
                        Memory::Buffer(Buffer::from_handle(buffer).part(range).map_err(leave)?)
                    }
                    (true, None, Some(region), None) => {
                        Memory::Region(region.0.clone().part(range)?)
                    }
                    (true, None, None, Some(list)) => Memory::List(BufferList::from_handle(list)),
                    _ => {
                        return Err(invalid(
                            "set only one of `bytes`, `buffer`, `region` and `list`, and no `offset` with `bytes`",
                        ));
                    }
                },
            )
        }
    }
}

/// Runs `$body` on a range of a buffer or of a region, and on the other kinds of memory that are
/// named. Its error is a status and the memory, which goes back to whoever owned it.
macro_rules! with_memory {
    ($given:expr, |$name:ident| $body:expr $(, $other:ident($inner:ident) => $value:expr)*) => {{
        use crate::request::Memory;
        // SAFETY: the memory is valid (rules 1 and 2), and each arm posts or forgets it.
        match unsafe { $given.resolve() }? {
            Memory::Buffer($name) => $body.map_err(crate::request::forget_memory),
            Memory::Region($name) => $body.map_err(|(status, _clone)| status),
            $(Memory::$other($inner) => {
                let $name = $value;
                $body.map_err(crate::request::forget_memory)
            })*
            #[allow(unreachable_patterns)]
            other => Err(crate::request::wrong_kind(other)),
        }
    }};
}
pub(crate) use with_memory;

#[inline(always)]
pub(crate) fn forget_memory<T>((status, memory): (mlx5d_status, T)) -> mlx5d_status {
    mem::forget(memory);
    status
}

#[cold]
pub(crate) fn wrong_kind(memory: Memory<'_>) -> mlx5d_status {
    let kind = match memory {
        Memory::List(_) => "a list",
        _ => "inline data",
    };
    mem::forget(memory);
    invalid(format_args!(
        "the memory here cannot be {kind}; give a buffer or a region"
    ))
}

pub const MLX5D_OP_SEND: u32 = 1;
pub const MLX5D_OP_WRITE: u32 = 2;
pub const MLX5D_OP_READ: u32 = 3;
pub const MLX5D_OP_COMPARE_SWAP: u32 = 4;
pub const MLX5D_OP_FETCH_ADD: u32 = 5;
/// Sends one Ethernet frame on a raw packet queue pair. It completes as `MLX5D_OP_SEND`.
pub const MLX5D_OP_FRAME: u32 = 6;
/// In completions only, as are those below.
pub const MLX5D_OP_RECEIVE: u32 = 7;
/// The peer's write with immediate data used up a receive.
pub const MLX5D_OP_WRITE_RECEIVED: u32 = 8;
pub const MLX5D_OP_OTHER: u32 = 9;
/// A post was refused as `MLX5D_FULL`, and injected requests have now made room.
pub const MLX5D_OP_ROOM_TO_SEND: u32 = 10;

/// Asks for no CQE. The request completes with a later signalled one, or after `mlx5d_flush`.
pub const MLX5D_UNSIGNALLED: u32 = 1;
/// Asks for a CQE even in the middle of a burst.
pub const MLX5D_SIGNALLED: u32 = 2;
/// Holds the request back until earlier reads and atomics have finished.
pub const MLX5D_FENCE: u32 = 4;
/// Wakes a peer that waits for solicited completions only.
pub const MLX5D_SOLICITED: u32 = 8;
/// The send or write carries `immediate`.
pub const MLX5D_IMMEDIATE: u32 = 16;
/// The card fills in the frame's IPv4 and UDP or TCP checksums.
pub const MLX5D_CHECKSUMS: u32 = 32;

/// One request for a send queue. Start from zeros.
#[repr(C)]
pub struct mlx5d_request {
    /// It comes back in the completion.
    pub id: u64,
    /// One of `MLX5D_OP_*`.
    pub op: u32,
    /// A sum of `MLX5D_UNSIGNALLED` and the flags that follow it.
    pub flags: u32,
    /// What is sent, or where a read or an atomic's old value lands.
    pub memory: mlx5d_memory,
    /// For writes, reads and atomics.
    pub remote: mlx5d_remote,
    /// What an atomic adds or swaps in.
    pub operand: u64,
    pub compare: u64,
    pub immediate: u32,
    /// Zero.
    pub reserved: u32,
}

impl mlx5d_request {
    #[inline(always)]
    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Outcome {
        let own_flags = match self.op {
            MLX5D_OP_SEND | MLX5D_OP_WRITE => MLX5D_IMMEDIATE,
            MLX5D_OP_FRAME => MLX5D_CHECKSUMS,
            MLX5D_OP_READ | MLX5D_OP_COMPARE_SWAP | MLX5D_OP_FETCH_ADD => 0,
            op => return Err(unknown("op", op)),
        };
        let allowed =
            own_flags | MLX5D_UNSIGNALLED | MLX5D_SIGNALLED | MLX5D_FENCE | MLX5D_SOLICITED;
        if self.has(!allowed) || (self.has(MLX5D_UNSIGNALLED) && self.has(MLX5D_SIGNALLED)) {
            return Err(unknown("flags", self.flags));
        }
        match self.reserved {
            0 => Ok(()),
            reserved => Err(unknown("reserved", reserved)),
        }
    }

    /// Applies the flags that every operation has.
    #[inline(always)]
    pub(crate) fn flagged<O, P, A>(&self, mut request: Request<O, P, A>) -> Request<O, P, A> {
        if self.has(MLX5D_UNSIGNALLED) {
            request = request.unsignalled();
        }
        if self.has(MLX5D_SIGNALLED) {
            request = request.signalled();
        }
        if self.has(MLX5D_FENCE) {
            request = request.fence();
        }
        if self.has(MLX5D_SOLICITED) {
            request = request.solicited();
        }
        request
    }
}

/// Builds the send, write or frame that `$given` describes from `$source`, and runs `$body` on it.
macro_rules! with_outgoing {
    ($given:expr, $source:expr, |$name:ident| $body:expr) => {{
        use crate::request::*;
        let (given, id) = ($given, $given.id);
        match given.op {
            MLX5D_OP_SEND => {
                let mut $name = given.flagged(Request::send(id, $source));
                if given.has(MLX5D_IMMEDIATE) {
                    $name = $name.immediate(given.immediate);
                }
                $body
            }
            MLX5D_OP_WRITE => {
                let mut $name = given.flagged(Request::write(id, $source, given.remote.to_slice()));
                if given.has(MLX5D_IMMEDIATE) {
                    $name = $name.immediate(given.immediate);
                }
                $body
            }
            _ => {
                let mut $name = given.flagged(Request::frame(id, $source));
                if given.has(MLX5D_CHECKSUMS) {
                    $name = $name.offload_checksums();
                }
                $body
            }
        }
    }};
}
pub(crate) use with_outgoing;

impl mlx5d_request {
    /// Whether its memory is sent, and not filled.
    #[inline(always)]
    pub(crate) fn is_outgoing(&self) -> bool {
        matches!(self.op, MLX5D_OP_SEND | MLX5D_OP_WRITE | MLX5D_OP_FRAME)
    }
}
