//! Protection domains, registered memory, and the pages that the device lets us map.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use memmap2::MmapRaw;
use zerocopy::IntoBytes;

use super::abi::dma_buf;
use super::abi::ioctl::object;
use super::abi::mlx5::{self, alloc_uar, uar, uar_type};
use super::abi::verbs::{self, command};
use super::command::{Command, Ioctl, address};
use super::context::Context;
use super::object::{Handle, Object, kind};
use crate::os::fork::DoorbellPages;
use crate::os::page_size;
use crate::types::{Access, Error, LocalKey, RemoteKey, Result};

#[derive(Debug)]
pub(crate) struct CreatedMr {
    pub(crate) object: Object<kind::Mr>,
    pub(crate) local_key: LocalKey,
    pub(crate) remote_key: RemoteKey,
}

/// How the CPU's stores reach a UAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UarKind {
    /// Write-combined. It needs a nonzero `RingLimits::blueflame_register_size`.
    BlueFlame,
    NonCached,
}

/// One system page of doorbell registers, holding `RingLimits::uars_per_page` UARs.
#[derive(Debug)]
pub(crate) struct Uar {
    pub(crate) mapping: DoorbellPages,
    /// The id of the first UAR in the mapping, by which QPs and CQs name it.
    pub(crate) page_id: u32,
    _object: Object<kind::Uar>,
}

impl Context {
    pub(crate) fn alloc_pd(self: &Arc<Self>) -> Result<Object<kind::Pd>> {
        let request = verbs::AllocPd::default();
        let mut core = verbs::AllocPdResponse::default();
        let mut driver = mlx5::AllocPdResponse::default();
        let command = Command::plain(command::ALLOC_PD, &request)
            .response(&mut core)
            .driver(&[], driver.as_mut_bytes());
        self.run("allocate a protection domain", command)?;
        tracing::debug!(
            handle = core.pd_handle,
            pdn = driver.pdn,
            "allocated a protection domain"
        );
        Ok(Object::new(self, core.pd_handle))
    }

    /// Pins and registers memory, which the card then knows by its own virtual addresses.
    ///
    /// # Safety
    /// Until the object is destroyed, the card and any peer with the key may use the memory as
    /// `access` allows.
    pub(crate) unsafe fn register_memory(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<CreatedMr> {
        const OPERATION: &str = "register memory";
        let access = self.checked_access(OPERATION, len, access)?;
        let request = verbs::RegMr {
            response: 0,
            start: address(start),
            length: len as u64,
            hca_va: address(start),
            pd_handle: pd.raw(),
            access_flags: access.bits(),
        };
        let mut response = verbs::RegMrResponse::default();
        self.run(
            OPERATION,
            Command::plain(command::REG_MR, &request).response(&mut response),
        )
        .map_err(|error| self.blame_memlock(error, request.length))?;
        tracing::debug!(
            handle = response.mr_handle,
            len,
            ?access,
            "registered memory"
        );
        Ok(CreatedMr {
            object: Object::new(self, response.mr_handle),
            local_key: LocalKey::new(response.lkey),
            remote_key: RemoteKey::new(response.rkey),
        })
    }

    /// Registers a range of a dma-buf, whose addresses are its offsets. This is an ioctl on either
    /// transport.
    pub(crate) fn register_dma_buf(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<CreatedMr> {
        use dma_buf::attribute;
        const OPERATION: &str = "register a dma-buf";
        let access = self.checked_access(OPERATION, len, access)?;
        let (mut local_key, mut remote_key) = (0_u32, 0_u32);
        let mut call = Ioctl::new(object::MR, dma_buf::method::REG_DMABUF_MR);
        call.creates(attribute::HANDLE)
            .handle(attribute::PD_HANDLE, pd)
            .u64(attribute::OFFSET, offset)
            .u64(attribute::LENGTH, len as u64)
            .u64(attribute::IOVA, offset)
            // The kernel takes this descriptor as a plain number.
            .u32(attribute::FD, fd.as_raw_fd() as u32)
            .u32(attribute::ACCESS_FLAGS, access.bits())
            .output(attribute::RESP_LKEY, &mut local_key)
            .output(attribute::RESP_RKEY, &mut remote_key);
        let handle = (self.ioctl(OPERATION, &mut call)).map_err(|error| match error.errno() {
            Some(libc::EINVAL) => {
                let reason = format!("is not a dma-buf, or has no {len} bytes at offset {offset}");
                Error::invalid(OPERATION, "the descriptor", reason)
            }
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => Error::unsupported(
                "registering a dma-buf",
                "it needs Linux 5.12, and on-demand paging in both the kernel and the card",
            ),
            _ => error,
        })?;
        tracing::debug!(handle, offset, len, ?access, "registered a dma-buf");
        Ok(CreatedMr {
            object: Object::new(self, handle),
            local_key: LocalKey::new(local_key),
            remote_key: RemoteKey::new(remote_key),
        })
    }

    /// The access to ask the kernel for, if a region can have that length and access.
    fn checked_access(
        &self,
        operation: &'static str,
        len: usize,
        mut access: Access,
    ) -> Result<Access> {
        if len == 0 {
            return Err(Error::invalid(operation, "length", "is zero"));
        }
        // The kernel knows more flags, which change what a key's addresses mean or unpin its pages.
        let unknown = access.bits() & !Access::all().bits();
        if unknown != 0 {
            let reason = format!("has the unknown bits {unknown:#x}");
            return Err(Error::invalid(operation, "access", reason));
        }
        Error::check_limit(
            operation,
            "length",
            len,
            self.capabilities().max_region_bytes,
        )?;
        if access.contains(Access::REMOTE_ATOMIC) && !self.capabilities().atomics {
            return Err(Error::unsupported(
                "Access::REMOTE_ATOMIC",
                "the card has no atomics",
            ));
        }
        // InfiniBand allows no remote write to memory that the card may not write for us.
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        Ok(access)
    }

    /// Allocates and maps a UAR page. This is an ioctl on either transport.
    pub(crate) fn alloc_uar(self: &Arc<Self>, kind: UarKind) -> Result<Uar> {
        let (mut offset, mut len, mut page_id) = (0u64, 0u32, 0u32);
        let uar_type = match kind {
            UarKind::BlueFlame => uar_type::BF,
            UarKind::NonCached => uar_type::NC,
        };
        let mut call = Ioctl::new(uar::OBJECT_UAR, uar::METHOD_UAR_OBJ_ALLOC);
        call.creates(alloc_uar::HANDLE)
            .u64(alloc_uar::TYPE, uar_type)
            .output(alloc_uar::MMAP_OFFSET, &mut offset)
            .output(alloc_uar::MMAP_LENGTH, &mut len)
            .output(alloc_uar::PAGE_ID, &mut page_id);
        let object = Object::new(self, self.ioctl("allocate a UAR", &mut call)?);
        let mapping = self.file.map(offset, len as usize, true);
        let mapping = mapping
            .and_then(DoorbellPages::new)
            .map_err(|errno| self.explain("map a UAR", errno))?;
        tracing::debug!(?kind, page_id, "allocated a UAR");
        Ok(Uar {
            mapping,
            page_id,
            _object: object,
        })
    }

    /// Maps, read-only, the page of the card that has its clocks, and says where the counter lies.
    /// `None` with pages above 4 KiB, which would show other registers too.
    pub(crate) fn map_counter(&self) -> Result<Option<(MmapRaw, usize)>> {
        let Some(counter) = self.counter_offset else {
            return Ok(None);
        };
        let offset = (mlx5::mmap::CORE_CLOCK << 8) * page_size() as u64;
        let mapping = self.file.map(offset, page_size(), false);
        let mapping = mapping.map_err(|errno| self.explain("map the card's clock", errno))?;
        Ok(Some((mapping, counter)))
    }

    /// Maps, read-only, the page in which the kernel keeps `struct mlx5_ib_clock_info` current.
    pub(crate) fn map_clock_info(&self) -> Result<MmapRaw> {
        if !self.capabilities().clock_page {
            let why = "the kernel keeps no clock page for this card";
            return Err(Error::unsupported("converting timestamps", why));
        }
        let offset = (mlx5::mmap::CLOCK_INFO << 8) * page_size() as u64;
        let mapping = self.file.map(offset, page_size(), false);
        tracing::debug!("mapping the clock page");
        mapping.map_err(|errno| self.explain("map the clock page", errno))
    }
}
