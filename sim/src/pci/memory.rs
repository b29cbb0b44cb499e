//! The guest's memory, which QEMU shares with the card.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};
use std::sync::{PoisonError, RwLock};

use memmap2::{MmapOptions, MmapRaw};

use super::layout::Layout;
use crate::card::{Memory, Network};

/// An access to an address at which the guest has no memory.
#[derive(Debug, thiserror::Error)]
#[error("the guest has no memory at {0:#x}")]
pub struct Unmapped(u64);

struct Mapping {
    address: u64,
    bytes: MmapRaw,
}

#[derive(Default)]
pub struct GuestMemory {
    mappings: RwLock<Vec<Mapping>>,
}

impl GuestMemory {
    pub fn map(&self, address: u64, len: u64, file: &File, offset: u64) -> io::Result<()> {
        let len = usize::try_from(len).map_err(io::Error::other)?;
        let bytes = MmapOptions::new().offset(offset).len(len).map_raw(file)?;
        let mut mappings = self
            .mappings
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        mappings.push(Mapping { address, bytes });
        Ok(())
    }

    /// Borrowing the network that uses this memory shows that it holds no pointer into it.
    pub fn unmap(&self, _idle: &mut Network, address: u64, len: u64) {
        let mut mappings = self
            .mappings
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        mappings.retain(|mapping| mapping.address.wrapping_sub(address) >= len);
    }

    /// Runs `access` on the contiguous bytes from `address` on, while they cannot be unmapped.
    fn with_run<T>(
        &self,
        address: u64,
        access: impl FnOnce(*mut u8, usize) -> Option<T>,
    ) -> Option<T> {
        let mappings = self.mappings.read().unwrap_or_else(PoisonError::into_inner);
        for mapping in mappings.iter() {
            let offset = address.wrapping_sub(mapping.address);
            if offset < mapping.bytes.len() as u64 {
                let start = mapping.bytes.as_mut_ptr().wrapping_add(offset as usize);
                return access(start, mapping.bytes.len() - offset as usize);
            }
        }
        None
    }

    pub fn read<L: Layout>(&self, address: u64) -> Result<L, Unmapped> {
        let mut value = L::zeroed();
        let copied = self.with_run(address, |start, len| {
            // SAFETY: the mapping holds `len` bytes from `start`, and `value` is not part of it.
            (len >= L::SIZE).then(|| unsafe {
                ptr::copy_nonoverlapping(start, value.bytes_mut().as_mut_ptr(), L::SIZE)
            })
        });
        copied.map(|()| value).ok_or(Unmapped(address))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        let copied = self.with_run(address, |start, len| {
            // SAFETY: the mapping holds `len` bytes from `start`, and no reference covers it.
            (len >= bytes.len())
                .then(|| unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) })
        });
        copied.ok_or(Unmapped(address))
    }

    /// Writes a queue entry whose last byte hands it to the guest.
    pub fn publish<L: Layout>(&self, address: u64, entry: &L) -> Result<(), Unmapped> {
        let (body, owner) = entry.bytes().split_at(L::SIZE - 1);
        self.write(address, body)?;
        // A guest that polls the last byte must not see it before the body.
        fence(Ordering::Release);
        self.write(address + body.len() as u64, owner)
    }
}

// SAFETY: mappings are readable and writable, no reference is ever made to them, and `unmap`, which
// alone removes one, cannot run during a call into the network.
unsafe impl Memory for GuestMemory {
    fn resolve(&self, address: u64, len: usize, _write: bool) -> Option<NonNull<[u8]>> {
        self.with_run(address, |start, run| {
            NonNull::new(ptr::slice_from_raw_parts_mut(start, run.min(len)))
        })
    }
}
