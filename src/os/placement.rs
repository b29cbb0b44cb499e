//! Which pages new memory is made of, and on which NUMA node they lie.

#![allow(unsafe_code)]

use std::fs;
use std::ptr::NonNull;

use memmap2::{MmapMut, MmapOptions};
use nix::errno::Errno;
use nix::sys::mman::{MmapAdvise, madvise};

use crate::types::{Capabilities, DeviceInfo, Error, Result, setters};

/// The size of the pages behind a pool or a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pages {
    /// The system's ordinary pages.
    #[default]
    Ordinary,
    /// Huge pages of 2 MiB, which the administrator has reserved.
    Huge2MiB,
    /// Huge pages of 1 GiB, which the administrator has reserved.
    Huge1GiB,
}

/// The NUMA node of a pool or a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NumaNode {
    /// Whichever the calling thread's memory policy gives.
    #[default]
    Any,
    /// The one that the card is attached to.
    OfCard,
    /// The one with this number.
    Number(u32),
}

/// Where the memory of a pool or a region comes from. What cannot be had is an error: there is no
/// silent fall-back to smaller pages or to another node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Placement {
    /// The page size. The memory is rounded up to whole pages.
    pub pages: Pages,
    /// The node.
    pub node: NumaNode,
}

impl Placement {
    /// Ordinary pages, on any node.
    pub const fn new() -> Self {
        Self {
            pages: Pages::Ordinary,
            node: NumaNode::Any,
        }
    }

    setters!(pages: Pages, node: NumaNode);

    /// What the start of the memory is sure to be a multiple of.
    pub(crate) fn alignment(&self) -> usize {
        match self.pages {
            Pages::Ordinary => 4 << 10,
            Pages::Huge2MiB => 2 << 20,
            Pages::Huge1GiB => 1 << 30,
        }
    }

    /// Maps at least `len` bytes but touches none, so that a registration past a limit fails at once.
    pub(crate) fn map(
        &self,
        operation: &'static str,
        (info, capabilities): (&DeviceInfo, &Capabilities),
        len: usize,
    ) -> Result<(MmapMut, Untouched)> {
        let largest = capabilities.max_region_bytes;
        Error::check_limit(operation, "length", len, largest.min(1 << 56))?;
        let (node, page) = (self.node_number(info)?, self.alignment());
        let mut options = MmapOptions::new();
        if self.pages == Pages::Ordinary {
            options.len(len);
        } else {
            let bits = page.ilog2() as u8;
            options.len(len.next_multiple_of(page)).huge(Some(bits));
        }
        let mut memory = options.map_anon().map_err(|error| match self.pages {
            Pages::Ordinary => Error::io(operation, &error),
            _ => self.shortage(operation, len, None),
        })?;
        let untouched = Untouched {
            operation,
            placement: *self,
            node,
            bytes: NonNull::from(&mut *memory),
        };
        // A strict policy would call the out-of-memory killer on a full node.
        untouched.set_policy(libc::MPOL_PREFERRED, 0)?;
        Ok((memory, untouched))
    }

    fn node_number(&self, info: &DeviceInfo) -> Result<Option<u32>> {
        match (self.node, info.numa_node) {
            (NumaNode::Any, _) => Ok(None),
            (NumaNode::Number(node), _) | (NumaNode::OfCard, Some(node)) => Ok(Some(node)),
            (NumaNode::OfCard, None) => {
                // Firmware names no node on most machines that have only one.
                let nodes = fs::read_to_string("/sys/devices/system/node/online");
                if nodes.is_ok_and(|nodes| nodes.contains([',', '-'])) {
                    let why = "the firmware does not say which node the card is on; name one with \
                               `NumaNode::Number`";
                    return Err(Error::unsupported("NumaNode::OfCard", why));
                }
                Ok(None)
            }
        }
    }

    fn shortage(&self, operation: &'static str, len: usize, node: Option<u32>) -> Error {
        let page = self.alignment();
        let place = node.map_or("the machine".to_owned(), |node| format!("NUMA node {node}"));
        let reason = if self.pages == Pages::Ordinary {
            format!("{place} does not have {len} bytes free")
        } else {
            let root = node.map_or("/sys/kernel/mm".to_owned(), |node| {
                format!("/sys/devices/system/node/node{node}")
            });
            format!(
                "it needs {} huge pages of {} MiB, and {place} has too few free; reserve more in \
                 {root}/hugepages/hugepages-{}kB/nr_hugepages",
                len.div_ceil(page),
                page >> 20,
                page >> 10,
            )
        };
        Error::NoMemory { operation, reason }
    }
}

/// A new mapping whose pages have yet to be faulted in.
pub(crate) struct Untouched {
    operation: &'static str,
    placement: Placement,
    node: Option<u32>,
    bytes: NonNull<[u8]>,
}

impl Untouched {
    /// Faults in what registration has not, and checks the node. The mapping is still alive.
    pub(crate) fn settle(self) -> Result<()> {
        const MPOL_MF_STRICT: libc::c_uint = 1;
        let len = self.bytes.len();
        // SAFETY: populating changes no contents.
        unsafe { madvise(self.bytes.cast(), len, MmapAdvise::MADV_POPULATE_WRITE) }.map_err(
            |errno| match errno {
                // A huge page that cannot be had would raise SIGBUS, which this reports as EFAULT.
                Errno::ENOMEM | Errno::EFAULT => {
                    self.placement.shortage(self.operation, len, self.node)
                }
                Errno::EINVAL => super::kernel::too_old("MADV_POPULATE_WRITE"),
                other => Error::kernel(self.operation, other),
            },
        )?;
        self.set_policy(libc::MPOL_BIND, MPOL_MF_STRICT)
    }

    fn set_policy(&self, mode: libc::c_int, flags: libc::c_uint) -> Result<()> {
        const MAX_NODES: usize = 1024;
        let Some(node) = self.node else {
            return Ok(());
        };
        let (operation, len) = (self.operation, self.bytes.len());
        Error::check_limit(operation, "the NUMA node", node, MAX_NODES - 1)?;
        let mut mask = [0u64; MAX_NODES / 64];
        mask[node as usize / 64] = 1 << (node % 64);
        let (start, nodes) = (self.bytes.cast::<u8>().as_ptr(), mask.as_ptr());
        // SAFETY: a policy changes no contents. The kernel reads one bit fewer than it is told.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                mode,
                nodes,
                MAX_NODES + 1,
                flags,
            )
        };
        match Errno::result(result) {
            Ok(_) => Ok(()),
            // Some of the pages are on other nodes.
            Err(Errno::EIO) => Err(self.placement.shortage(operation, len, self.node)),
            Err(Errno::EINVAL) => Err(Error::NoMemory {
                operation,
                reason: format!(
                    "NUMA node {node} does not exist, has no memory, or is outside this process's \
                     cpuset"
                ),
            }),
            Err(errno) => Err(Error::unsupported(
                "choosing a NUMA node",
                format!(
                    "mbind gives {errno}; it needs a kernel with NUMA, and in docker \
                     `--cap-add SYS_NICE`"
                ),
            )),
        }
    }
}
