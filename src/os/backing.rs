//! Finds out whether a caller's memory is a writable shared mapping of a file on a disk.
//!
//! The card's writes go past the page tables, so the file system never learns of them. Linux
//! refuses to pin such pages since 6.5, with a bare `EFAULT`; before that, writeback can lose the
//! data or crash.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::ptr::NonNull;

use nix::sys::mman::{MmapAdvise, madvise};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};
use zerocopy::IntoBytes;

use super::page_size;
use crate::types::{Error, Result};

/// Fails, naming the file, if the card must not be allowed to write to `bytes`.
pub(crate) fn refuse_disk_file(bytes: NonNull<[u8]>) -> Result<()> {
    if bytes.is_empty() || is_private(bytes) {
        return Ok(());
    }
    let start = bytes.addr().get();
    match disk_file_in(start..start.saturating_add(bytes.len())) {
        Ok(None) => Ok(()),
        Ok(Some(path)) => Err(Error::invalid(
            "register memory",
            "the memory",
            format!(
                "is a writable shared mapping of the disk file {path:?}, whose writeback the card \
                 would break; map a file on tmpfs or hugetlbfs, or move the data with O_DIRECT"
            ),
        )),
        Err(error) => Err(Error::io("read the mappings in /proc/self", &error)),
    }
}

/// Whether no page belongs to a file, at a cost that does not grow with the process's mappings.
fn is_private(bytes: NonNull<[u8]>) -> bool {
    /// Past this, the list of mappings is the shorter read.
    const MOST_PAGES: usize = 1 << 16;
    const PRESENT: u64 = 1 << 63;
    const FILE_OR_SHARED: u64 = 1 << 61;
    let (page, start) = (page_size(), bytes.cast::<u8>().as_ptr());
    let lead = start.addr() % page;
    let pages = (lead + bytes.len()).div_ceil(page);
    let Some(first) = NonNull::new(start.wrapping_sub(lead)).filter(|_| pages <= MOST_PAGES) else {
        return false;
    };
    let mut entries = vec![0u64; pages];
    let offset = (start.addr() / page * size_of::<u64>()) as u64;
    // SAFETY: populating changes no contents, and fails on addresses that are not mapped.
    unsafe { madvise(first.cast(), pages * page, MmapAdvise::MADV_POPULATE_READ) }.is_ok()
        && File::open("/proc/self/pagemap")
            .and_then(|map| map.read_exact_at(entries.as_mut_bytes(), offset))
            .is_ok()
        && entries
            .iter()
            .all(|entry| entry & (PRESENT | FILE_OR_SHARED) == PRESENT)
}

/// A line of `/proc/self/maps`.
#[derive(Debug, PartialEq, Eq)]
struct Mapping<'a> {
    addresses: Range<usize>,
    writes_through: bool,
    device: (u32, u32),
    path: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let rights = fields.next()?;
        let (major, minor) = fields.nth(1)?.split_once(':')?;
        let hex = |text| usize::from_str_radix(text, 16).ok();
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            writes_through: rights.contains('w') && rights.contains('s'),
            device: (hex(major)? as u32, hex(minor)? as u32),
            path: fields.nth(1).unwrap_or_default().trim_start(),
        })
    }

    fn is_on_disk(&self) -> io::Result<bool> {
        let (major, minor) = self.device;
        let is_disk = |node: fs::Metadata| node.file_type().is_block_device();
        if major != 0 || fs::metadata(self.path).is_ok_and(is_disk) {
            return Ok(true);
        }
        // Btrfs, NFS and overlays have major number 0 too.
        let mounts = fs::read("/proc/self/mountinfo")?;
        let mounts = String::from_utf8_lossy(&mounts);
        Ok(match file_system(&mounts, &format!("0:{minor}")) {
            Some(name) => !["tmpfs", "hugetlbfs", "ramfs", "devtmpfs", "rootfs"].contains(&name),
            // The kernel's own mounts, behind memfd and shared anonymous memory, have no paths.
            None => statfs(self.path)
                .is_ok_and(|it| ![TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&it.filesystem_type())),
        })
    }
}

/// The type of the file system on `device`, from the text of `/proc/self/mountinfo`.
fn file_system<'a>(mounts: &'a str, device: &str) -> Option<&'a str> {
    let mut lines = mounts.lines();
    let mount = lines.find(|line| line.split(' ').nth(2) == Some(device))?;
    mount.split_once(" - ")?.1.split(' ').next()
}

fn disk_file_in(addresses: Range<usize>) -> io::Result<Option<String>> {
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mapping = Mapping::parse(&line).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.addresses.start >= addresses.end {
            break;
        }
        if mapping.addresses.end > addresses.start
            && mapping.writes_through
            && mapping.is_on_disk()?
        {
            return Ok(Some(mapping.path.to_owned()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;

    use super::*;

    #[test]
    fn ordinary_memory_needs_no_look_at_the_list_of_mappings() {
        let (heap, untouched) = (vec![1u8; 10_000], MmapMut::map_anon(1 << 20).unwrap());
        assert!(is_private(NonNull::from(&heap[1..])));
        assert!(is_private(NonNull::from(&*untouched)));
        assert!(!is_private(NonNull::from(&b"in the program's file"[..])));
    }

    #[test]
    fn a_path_keeps_its_spaces_and_a_mount_is_found_by_its_device() {
        let line = "7f00-8f00 rw-s 00000000 fe:1a 42      /data/a b (deleted)";
        let expected = Mapping {
            addresses: 0x7f00..0x8f00,
            writes_through: true,
            device: (254, 26),
            path: "/data/a b (deleted)",
        };
        assert_eq!(Mapping::parse(line), Some(expected));
        let anonymous = Mapping::parse("7f00-8f00 rw-p 00000000 00:00 0 ").unwrap();
        assert!(!anonymous.writes_through);
        let mounts = "30 28 0:27 / /dev/shm rw shared:4 - tmpfs shm rw\n\
                      32 2 0:2 /@ /a\\040-\\040tmpfs rw - btrfs /dev/vda rw\n";
        let types = ["0:27", "0:2", "0:1"].map(|device| file_system(mounts, device));
        assert_eq!(types, [Some("tmpfs"), Some("btrfs"), None]);
    }
}
