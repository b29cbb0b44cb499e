//! Pools, buffers, regions and lists.

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};

use mlx5_direct::{
    Access, Buffer, BufferList, NotRegistered, Pool, PoolOptions, Region, RemoteKey, RemoteSlice,
};

use crate::arguments::{close, handle, set, sized, slice, slice_mut};
use crate::device::mlx5d_pd;
use crate::request::{mlx5d_memory, with_memory};
use crate::status::{Outcome, Problem, guard, invalid, mlx5d_status, unknown};

/// Registered buffers of one size.
pub struct mlx5d_pool(pub(crate) Pool);

/// One buffer of a pool. A post takes it, and the request's completion gives it back.
pub struct mlx5d_buffer(());

/// Registered memory that peers may read and write.
pub struct mlx5d_region(pub(crate) Region);

/// Pieces of memory for one request or one run. A post takes it, and the completion gives it back.
pub struct mlx5d_list(());

/// An owner that is one pointer in Rust, and so is its own handle, with nothing allocated for it.
pub(crate) trait Pointer: Sized {
    type Handle;

    #[inline(always)]
    fn into_handle(self) -> *mut Self::Handle {
        const { assert!(size_of::<Self>() == size_of::<*mut Self::Handle>()) };
        // SAFETY: the owner is one pointer, and is not dropped.
        unsafe { mem::transmute_copy(&ManuallyDrop::new(self)) }
    }

    /// # Safety
    /// Rule 2. Unless the call takes the handle back, the result is forgotten.
    #[inline(always)]
    unsafe fn from_handle(handle: NonNull<Self::Handle>) -> Self {
        // SAFETY: `into_handle` made these bits of an owner.
        unsafe { mem::transmute_copy(&handle) }
    }
}

impl Pointer for Buffer {
    type Handle = mlx5d_buffer;
}

impl Pointer for BufferList {
    type Handle = mlx5d_list;
}

/// A buffer with its bytes. This struct will not grow.
#[repr(C)]
pub struct mlx5d_span {
    pub buffer: *mut mlx5d_buffer,
    pub data: *mut u8,
    /// The buffer's size when it is taken. Lower it to send less.
    pub len: usize,
}

impl mlx5d_span {
    /// # Safety
    /// Rule 2, as for [`Pointer::from_handle`].
    #[inline(always)]
    pub(crate) unsafe fn to_buffer(&self) -> Outcome<Buffer> {
        let buffer = NonNull::new(self.buffer);
        given!(buffer);
        // SAFETY: the buffer is the caller's to give (rule 2), and stays so after a failure.
        let mut buffer = ManuallyDrop::new(unsafe { Buffer::from_handle(buffer) });
        buffer.set_len(self.len)?;
        Ok(ManuallyDrop::into_inner(buffer))
    }
}

/// How a peer reaches some memory. This struct will not grow.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mlx5d_remote {
    pub address: u64,
    pub len: u64,
    pub key: u32,
}

impl mlx5d_remote {
    fn of(slice: RemoteSlice) -> Self {
        Self {
            address: slice.address(),
            len: slice.len(),
            key: slice.key().get(),
        }
    }

    #[inline(always)]
    pub(crate) fn to_slice(self) -> RemoteSlice {
        RemoteSlice::new(self.address, self.len, RemoteKey::new(self.key))
    }
}

/// The length of the form in which an `mlx5d_remote` travels.
pub const MLX5D_REMOTE_BYTES: usize = 20;
const _: () = assert!(MLX5D_REMOTE_BYTES == RemoteSlice::BYTES);

/// Receives and reads may land in it.
pub const MLX5D_ACCESS_LOCAL_WRITE: u32 = 1;
pub const MLX5D_ACCESS_REMOTE_WRITE: u32 = 2;
pub const MLX5D_ACCESS_REMOTE_READ: u32 = 4;
pub const MLX5D_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// The card's PCIe accesses may pass each other, so only a completion shows that data has landed.
pub const MLX5D_ACCESS_RELAXED_ORDERING: u32 = 0x100000;

const _: () = assert!(
    MLX5D_ACCESS_LOCAL_WRITE == Access::LOCAL_WRITE.bits()
        && MLX5D_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits()
        && MLX5D_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits()
        && MLX5D_ACCESS_REMOTE_ATOMIC == Access::REMOTE_ATOMIC.bits()
        && MLX5D_ACCESS_RELAXED_ORDERING == Access::RELAXED_ORDERING.bits()
);

pub(crate) fn access_of(bits: u32) -> Outcome<Access> {
    Access::from_bits(bits).ok_or_else(|| unknown("access", bits))
}

/// Says that neither the library nor the card will touch the caller's memory again. It runs once,
/// in whichever call ends the last use. It may be NULL for memory that is never freed.
pub type mlx5d_on_release = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// The caller's own memory.
struct Borrowed {
    bytes: NonNull<[u8]>,
    release: mlx5d_on_release,
    user: *mut c_void,
}

// SAFETY: the header says that any thread may release the memory.
unsafe impl Send for Borrowed {}

impl Borrowed {
    /// # Safety
    /// Rules 1 and 4.
    unsafe fn new(
        start: *mut c_void,
        len: usize,
        release: mlx5d_on_release,
        user: *mut c_void,
    ) -> Outcome<Self> {
        // SAFETY: the memory is as long as `len` says (rule 1).
        let bytes = unsafe { slice_mut(start.cast::<u8>(), len, "memory") }?.into();
        Ok(Self {
            bytes,
            release,
            user,
        })
    }

    /// A call that fails leaves the memory with its caller.
    fn refused(refused: NotRegistered<Self>) -> mlx5d_status {
        mem::forget(refused.memory);
        refused.error.into()
    }
}

impl AsMut<[u8]> for Borrowed {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory stays until this is dropped (rule 4).
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the callback returns normally (rule 3).
            unsafe { release(self.user) }
        }
    }
}

/// How to make a pool.
#[repr(C)]
pub struct mlx5d_pool_options {
    /// `sizeof` this struct.
    pub size: usize,
    pub count: usize,
    pub buffer_size: usize,
    /// Of each buffer.
    pub alignment: usize,
    /// The caller's own memory to cut the buffers from, or NULL for the library to allocate.
    pub memory: *mut c_void,
    pub memory_len: usize,
    pub release: mlx5d_on_release,
    pub user: *mut c_void,
    /// Not zero if peers may read the whole pool.
    pub remote_read: u64,
}

/// Creates a pool.
///
/// Memory: the caller closes `*pool`. After a success, the options' `memory` is the library's until
/// it calls `release`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_pool_create(
    pd: Option<&mlx5d_pd>,
    options: *const mlx5d_pool_options,
    pool: Option<&mut *mut mlx5d_pool>,
) -> mlx5d_status {
    guard(|| {
        cleared!(pool);
        given!(pd);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(options) }?;
        let mut options = PoolOptions::new(given.count, given.buffer_size);
        set(&mut options.alignment, given.alignment);
        options.remote_read = given.remote_read != 0;
        *pool = handle(mlx5d_pool(if given.memory.is_null() {
            pd.0.create_pool_with(&options)?
        } else {
            // SAFETY: the memory is that long, and stays until it is released (rules 1 and 4).
            let memory = unsafe {
                Borrowed::new(given.memory, given.memory_len, given.release, given.user)
            }?;
            pd.0.create_pool_in(memory, &options)
                .map_err(Borrowed::refused)?
        }));
        Ok(())
    })
}

/// Takes `count` buffers, or none and fails with `MLX5D_EMPTY`. They hold what they last held.
///
/// Memory: the caller posts or closes each buffer.
/// Threads: one at a time for `pool`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_pool_take(
    pool: Option<&mut mlx5d_pool>,
    spans: *mut mlx5d_span,
    count: usize,
) -> mlx5d_status {
    guard(|| {
        given!(pool);
        // SAFETY: the array is as long as its count says (rule 1).
        let spans = unsafe { slice_mut(spans, count, "spans") }?;
        for taken in 0..count {
            let Some(mut buffer) = pool.0.take() else {
                return Err(give_back(&mut spans[..taken]));
            };
            spans[taken] = mlx5d_span {
                data: buffer.as_mut_ptr(),
                len: buffer.len(),
                buffer: buffer.into_handle(),
            };
        }
        Ok(())
    })
}

#[cold]
fn give_back(taken: &mut [mlx5d_span]) -> mlx5d_status {
    for span in taken {
        // SAFETY: the buffer has just been taken, and the caller has not seen it.
        unsafe { mlx5d_buffer_close(mem::replace(&mut span.buffer, ptr::null_mut())) };
    }
    Problem::EmptyPool.record()
}

/// Says how many buffers are free.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `pool`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pool_available(
    pool: Option<&mut mlx5d_pool>,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(pool, count);
        *count = pool.0.available();
        Ok(())
    })
}

/// Closes it. Its memory stays until every buffer has come back. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pool_close(pool: Option<Box<mlx5d_pool>>) -> mlx5d_status {
    close(pool)
}

/// Describes the whole of a buffer that the caller holds, such as one from a completion.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_buffer_span(
    buffer: *mut mlx5d_buffer,
    span: Option<&mut mlx5d_span>,
) -> mlx5d_status {
    guard(|| {
        given!(span);
        let buffer = NonNull::new(buffer);
        given!(buffer);
        // SAFETY: the caller holds the buffer (rule 2), and keeps it.
        let mut whole = ManuallyDrop::new(unsafe { Buffer::from_handle(buffer) });
        let len = whole.capacity();
        whole.set_len(len)?;
        *span = mlx5d_span {
            buffer: buffer.as_ptr(),
            data: whole.as_mut_ptr(),
            len,
        };
        Ok(())
    })
}

/// Gives a buffer back to its pool. NULL is ignored.
///
/// Memory: the library takes the buffer.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_buffer_close(buffer: *mut mlx5d_buffer) -> mlx5d_status {
    guard(|| {
        // SAFETY: the buffer is the caller's to give (rule 2).
        drop(NonNull::new(buffer).map(|buffer| unsafe { Buffer::from_handle(buffer) }));
        Ok(())
    })
}

/// As `mlx5d_buffer_close`, for the buffer of each span.
///
/// Memory: the library takes the buffers.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_spans_close(spans: *const mlx5d_span, count: usize) -> mlx5d_status {
    guard(|| {
        // SAFETY: the array is as long as its count says (rule 1).
        let spans = unsafe { slice(spans, count, "spans") }?;
        for buffer in spans.iter().filter_map(|span| NonNull::new(span.buffer)) {
            // SAFETY: the buffer is the caller's to give (rule 2).
            drop(unsafe { Buffer::from_handle(buffer) });
        }
        Ok(())
    })
}

/// Allocates and registers `len` zeroed bytes. `access` is a sum of `MLX5D_ACCESS_*`.
///
/// Memory: the caller closes `*region`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_region_create(
    pd: Option<&mlx5d_pd>,
    len: usize,
    access: u32,
    region: Option<&mut *mut mlx5d_region>,
) -> mlx5d_status {
    guard(|| {
        cleared!(region);
        given!(pd);
        *region = handle(mlx5d_region(pd.0.create_region(len, access_of(access)?)?));
        Ok(())
    })
}

/// Registers the caller's own memory, which must be writable.
///
/// Memory: the caller closes `*region`. After a success, `memory` must stay mapped until the
/// library calls `release`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_region_register(
    pd: Option<&mlx5d_pd>,
    memory: *mut c_void,
    len: usize,
    access: u32,
    release: mlx5d_on_release,
    user: *mut c_void,
    region: Option<&mut *mut mlx5d_region>,
) -> mlx5d_status {
    guard(|| {
        cleared!(region);
        given!(pd);
        let access = access_of(access)?;
        // SAFETY: the memory is that long, and stays until it is released (rules 1 and 4).
        let memory = unsafe { Borrowed::new(memory, len, release, user) }?;
        *region = handle(mlx5d_region(
            pd.0.register(memory, access).map_err(Borrowed::refused)?,
        ));
        Ok(())
    })
}

/// Copies bytes out of a region. A peer's write in progress may be seen in part.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_region_read(
    region: Option<&mlx5d_region>,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(region);
        // SAFETY: the array is as long as its count says (rule 1).
        let into = unsafe { slice_mut(into.cast(), len, "into") }?;
        Ok(region.0.read_at(offset, into)?)
    })
}

/// Copies bytes into a region.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_region_write(
    region: Option<&mlx5d_region>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(region);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes.cast(), len, "bytes") }?;
        Ok(region.0.write_at(offset, bytes)?)
    })
}

/// Gives what a peer needs to reach the region. Its `address` is also where it lies in this
/// process.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_region_remote(
    region: Option<&mlx5d_region>,
    remote: Option<&mut mlx5d_remote>,
) -> mlx5d_status {
    guard(|| {
        given!(region, remote);
        *remote = mlx5d_remote::of(region.0.remote());
        Ok(())
    })
}

/// Closes it. It stays registered while a request or a list uses it. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_region_close(region: Option<Box<mlx5d_region>>) -> mlx5d_status {
    close(region)
}

/// Writes the `MLX5D_REMOTE_BYTES` bytes that any architecture, and Rust, can read.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_remote_encode(
    remote: Option<&mlx5d_remote>,
    bytes: *mut u8,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(remote);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice_mut(bytes, len, "bytes") }?;
        copy_out(&remote.to_slice().to_bytes(), bytes)
    })
}

/// Reads what `mlx5d_remote_encode` wrote.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_remote_decode(
    bytes: *const u8,
    len: usize,
    remote: Option<&mut mlx5d_remote>,
) -> mlx5d_status {
    guard(|| {
        given!(remote);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes, len, "bytes") }?;
        *remote = mlx5d_remote::of(RemoteSlice::from_bytes(bytes)?);
        Ok(())
    })
}

/// Copies a serialised form to the start of the caller's bytes.
pub(crate) fn copy_out(form: &[u8], bytes: &mut [u8]) -> Outcome {
    let (needed, len) = (form.len(), bytes.len());
    let too_short = || {
        invalid(format_args!(
            "`len` is {len}, and {needed} bytes are needed"
        ))
    };
    bytes
        .get_mut(..needed)
        .ok_or_else(too_short)?
        .copy_from_slice(form);
    Ok(())
}

/// Creates a list with room for `capacity` pieces, or for 63 if that is fewer.
///
/// Memory: the caller closes `*list`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_list_create(
    capacity: usize,
    list: Option<&mut *mut mlx5d_list>,
) -> mlx5d_status {
    guard(|| {
        cleared!(list);
        *list = BufferList::with_capacity(capacity).into_handle();
        Ok(())
    })
}

/// Appends a range of a buffer or of a region.
///
/// Memory: after a success the list holds the buffer, whose bytes the caller may still change
/// between posts.
/// Threads: one at a time for `list`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_list_push(
    list: *mut mlx5d_list,
    piece: Option<&mlx5d_memory>,
) -> mlx5d_status {
    guard(|| {
        given!(piece);
        let list = NonNull::new(list);
        given!(list);
        // SAFETY: the caller holds the list (rule 2), and keeps it.
        let mut list = ManuallyDrop::new(unsafe { BufferList::from_handle(list) });
        with_memory!(piece, |piece| list
            .push(piece)
            .map_err(|it| (it.reason.into(), it.buffer)))
    })
}

/// Closes a list, and gives its buffers back to their pools. NULL is ignored.
///
/// Memory: the library takes the list.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_list_close(list: *mut mlx5d_list) -> mlx5d_status {
    guard(|| {
        // SAFETY: the list is the caller's to give (rule 2).
        drop(NonNull::new(list).map(|list| unsafe { BufferList::from_handle(list) }));
        Ok(())
    })
}
