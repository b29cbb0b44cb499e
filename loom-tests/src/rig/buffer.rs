//! Buffers with the library's header, and bytes that loom watches.

use std::ptr::NonNull;

use crate::explore::keep;
use crate::mlx5::completion::Completion;
use crate::mlx5::lease::{Header, Lease, OwnerKind};
use crate::mlx5::payload::{self, Source, Target};
use crate::mlx5::wqe::DataSegment;
use crate::shim::{self, Memory};
use crate::types::LocalKey;

/// A pool of one buffer.
#[repr(C)]
pub(crate) struct Home {
    header: Header,
    segment: DataSegment,
    bytes: &'static Memory,
}

impl Home {
    pub(super) fn new() -> &'static Self {
        unsafe fn never(_: NonNull<Header>) {
            unreachable!("an exclusive buffer goes back with one store");
        }

        let bytes = Memory::new(1, 16);
        let address = bytes.at(0).expose_provenance().get() as u64;
        keep(Self {
            header: Header::new(OwnerKind::Pooled, never),
            segment: DataSegment::new(address, 1, LocalKey::new(1)),
            bytes,
        })
    }

    pub(crate) fn is_free(&self) -> bool {
        self.header.is_free()
    }

    pub(crate) fn try_take(&'static self) -> Option<Buffer> {
        self.is_free().then(|| {
            self.header.take();
            // SAFETY: the buffer was free, and each model has one taker.
            Buffer(unsafe { Lease::from_raw(NonNull::from(self).cast()) })
        })
    }

    pub(crate) fn take(&'static self) -> Buffer {
        self.try_take().expect("a free buffer")
    }
}

/// One byte of registered memory.
pub(crate) struct Buffer(Lease);

impl Buffer {
    pub(crate) fn of(completion: Completion) -> Self {
        assert_eq!(completion.lease.kind(), Some(OwnerKind::Pooled));
        Self(completion.lease)
    }

    fn home(&self) -> &Home {
        // SAFETY: the header begins a home.
        unsafe { self.0.as_raw().cast().as_ref() }
    }

    pub(crate) fn holding(self, byte: u8) -> Self {
        // SAFETY: the buffer has that byte.
        unsafe { shim::ring_write(self.home().bytes.at(0), byte) };
        self
    }

    pub(crate) fn byte(&self) -> u8 {
        // SAFETY: the buffer has that byte.
        unsafe { shim::ring_read(self.home().bytes.at(0)) }
    }
}

impl payload::Memory for Buffer {
    fn segments(&self) -> &[DataSegment] {
        std::slice::from_ref(&self.home().segment)
    }

    fn into_lease(self) -> Lease {
        self.0
    }
}

impl Source for Buffer {}
impl Target for Buffer {}
