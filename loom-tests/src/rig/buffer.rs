//! Buffers with the library's header, and bytes that loom watches.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::explore::keep;
use crate::mlx5::completion::Completion;
use crate::mlx5::lease::free_list::{FreeList, Orphan, Unfilled};
use crate::mlx5::lease::lanes::Node;
use crate::mlx5::lease::{Lease, OwnerKind};
use crate::mlx5::payload::{self, Source, Target};
use crate::mlx5::wqe::DataSegment;
use crate::shim::{self, Memory};
use crate::types::LocalKey;

#[repr(C)]
struct Descriptor {
    node: Node,
    segment: DataSegment,
    bytes: &'static Memory,
}

// SAFETY: loom runs all of a model's threads on one of the system's.
unsafe impl Send for Descriptor {}
// SAFETY: loom runs all of a model's threads on one of the system's.
unsafe impl Sync for Descriptor {}

/// A pool, on the library's free list.
pub(crate) struct Home {
    free: RefCell<Option<FreeList<Descriptor>>>,
    orphan: Cell<Option<Orphan>>,
    /// The pool's memory has the other count.
    memory: Arc<()>,
}

impl Home {
    /// A pool of one buffer.
    pub(super) fn new() -> &'static Self {
        Self::with_buffers(1)
    }

    pub(crate) fn with_buffers(count: u32) -> &'static Self {
        let describe = |_: &_, node| {
            let bytes = Memory::new(1, 16);
            let address = bytes.at(0).expose_provenance().get() as u64;
            let segment = DataSegment::new(address, 1, LocalKey::new(1));
            Descriptor {
                node,
                segment,
                bytes,
            }
        };
        let (unfilled, memory) = (Unfilled::new(count).expect("room"), Arc::new(()));
        // SAFETY: a descriptor is `repr(C)`, and begins with its node.
        let free = unsafe { unfilled.fill(Arc::clone(&memory), 0, describe) };
        keep(Self {
            free: RefCell::new(Some(free)),
            orphan: Cell::new(None),
            memory,
        })
    }

    pub(crate) fn is_free(&self) -> bool {
        let free = self.free.borrow();
        let free = free.as_ref().expect("an open pool");
        free.available() == free.count()
    }

    pub(crate) fn try_take(&self) -> Option<Buffer> {
        let descriptor = self.free.borrow_mut().as_mut()?.take()?;
        // SAFETY: the free list gives the only hold.
        Some(Buffer(unsafe { Lease::from_raw(descriptor.cast()) }))
    }

    pub(crate) fn take(&self) -> Buffer {
        self.try_take().expect("a free buffer")
    }

    /// Does what dropping a pool does, or if that is done, what a later control-path call does.
    pub(crate) fn close_or_sweep(&self) {
        let orphan = self.free.take().map(FreeList::close).or(self.orphan.take());
        self.orphan.set(orphan.and_then(|it| it.try_free().err()));
    }

    pub(crate) fn has_memory(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.close_or_sweep();
    }
}

/// One byte of registered memory.
pub(crate) struct Buffer(Lease);

impl Buffer {
    pub(crate) fn of(completion: Completion) -> Self {
        assert_eq!(completion.lease.kind(), Some(OwnerKind::Pooled));
        Self(completion.lease)
    }

    /// The byte in a completion's buffer, which stays there.
    pub(crate) fn byte_in(completion: &Completion) -> u8 {
        // SAFETY: the copy of the lease is never dropped.
        std::mem::ManuallyDrop::new(Self(unsafe { Lease::from_raw(completion.lease.as_raw()) }))
            .byte()
    }

    fn descriptor(&self) -> &Descriptor {
        // SAFETY: the header begins a descriptor.
        unsafe { self.0.as_raw().cast().as_ref() }
    }

    /// Freezes the buffer, and gives two holds on it.
    pub(crate) fn shared(self) -> [Self; 2] {
        self.descriptor().node.freeze();
        self.descriptor().node.share();
        // SAFETY: the count includes the new hold.
        [Self(unsafe { Lease::from_raw(self.0.as_raw()) }), self]
    }

    pub(crate) fn thaw(&self) -> bool {
        self.descriptor().node.thaw()
    }

    pub(crate) fn holding(self, byte: u8) -> Self {
        // SAFETY: the buffer has that byte.
        unsafe { shim::ring_write(self.descriptor().bytes.at(0), byte) };
        self
    }

    pub(crate) fn byte(&self) -> u8 {
        // SAFETY: the buffer has that byte.
        unsafe { shim::ring_read(self.descriptor().bytes.at(0)) }
    }
}

impl payload::Memory for Buffer {
    fn segments(&self) -> &[DataSegment] {
        std::slice::from_ref(&self.descriptor().segment)
    }

    #[inline(always)]
    fn is_host_memory(&self) -> bool {
        true
    }

    fn into_lease(self) -> Lease {
        self.0
    }
}

impl Source for Buffer {}
impl Target for Buffer {}
