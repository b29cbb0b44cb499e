//! Fresh memory for rings, faulted in before the data path meets it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};

use crate::types::{Error, Result};

/// A queue's rings, followed by its doorbell record. A CQ has one for each, since its ring can change.
///
/// The kernel pins a record's page and remembers it by address, so a record lives and dies with
/// its queue. It also starts at zero that way.
pub(crate) struct RingMemory {
    map: MmapRaw,
    record: usize,
}

impl RingMemory {
    /// A record shares no cache line with a ring.
    const RECORD_ALIGN: usize = 128;

    pub(crate) fn new(operation: &'static str, ring_bytes: usize) -> Result<Self> {
        let record = ring_bytes.next_multiple_of(Self::RECORD_ALIGN);
        let len = record + Self::RECORD_ALIGN;
        let map = MmapOptions::new().len(len).populate().map_anon();
        Ok(Self {
            map: map.map_err(|error| Error::io(operation, &error))?.into(),
            record,
        })
    }

    pub(crate) fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.map.len());
        NonNull::new(self.map.as_mut_ptr().wrapping_add(offset))
            .expect("a mapping is never at address zero")
    }

    /// The byte at `offset` in the doorbell record.
    pub(crate) fn record(&self, offset: usize) -> NonNull<u8> {
        self.at(self.record + offset)
    }
}
