//! Shared receive queues and XRC domains.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::abi::ioctl::{create_srq, method, object};
use super::abi::mlx5;
use super::abi::verbs::{self, command, srq_type};
use super::command::{Command, Ioctl, address};
use super::context::Context;
use super::cq::ring_capacity;
use super::events::UserHandle;
use super::object::{Handle, Object, kind};
use crate::types::{Error, Result, SrqNumber, Transport};

/// `IB_SRQ_LIMIT` of the kernel's `ib_verbs.h`.
const MODIFY_LIMIT: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) enum SrqKind {
    Basic,
    Xrc {
        domain: Handle<kind::Xrcd>,
        cq: Handle<kind::Cq>,
        user_index: u32,
    },
    Tag {
        cq: Handle<kind::Cq>,
        max_tags: u32,
        user_index: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SrqRequest {
    pub(crate) pd: Handle<kind::Pd>,
    pub(crate) kind: SrqKind,
    /// `entries` WQEs, each of `16 + 16 * max_segments` bytes rounded up to a power of two, at least 32.
    pub(crate) ring: *mut u8,
    pub(crate) record: *mut u8,
    /// The ring's true size, the spare entry included: a power of two, at least 2.
    pub(crate) entries: u32,
    pub(crate) max_segments: u32,
}

#[derive(Debug)]
pub(crate) struct CreatedSrq {
    pub(crate) object: Object<kind::Srq>,
    pub(crate) number: SrqNumber,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SrqStatus {
    pub(crate) max_receives: u32,
    pub(crate) max_segments: u32,
    /// The armed limit, or zero.
    pub(crate) limit: u32,
}

/// Which XRC domain to open. A file stands for the one domain that is tied to its inode.
#[derive(Clone, Copy, Debug)]
pub(crate) enum XrcdSource<'a> {
    Private,
    OpenOrCreate(BorrowedFd<'a>),
    Existing(BorrowedFd<'a>),
    CreateNew(BorrowedFd<'a>),
}

impl Context {
    /// # Safety
    /// The card reads the ring and the record until the object is destroyed, and writes wherever
    /// the ring's entries point.
    pub(crate) unsafe fn create_srq(self: &Arc<Self>, request: &SrqRequest) -> Result<CreatedSrq> {
        const OPERATION: &str = "create an SRQ";
        let limits = self.capabilities();
        let max_wr = ring_capacity(OPERATION, request.entries, limits.max_srq_depth)?;
        let max_sge = request.max_segments;
        Error::check_limit(OPERATION, "segments", max_sge, limits.max_srq_segments)?;
        let (srq_type, domain, cq, max_tags, uidx) = match request.kind {
            // Its completions carry their QP's user index.
            SrqKind::Basic => (srq_type::BASIC, None, None, None, 0),
            SrqKind::Xrc {
                domain,
                cq,
                user_index,
            } => (srq_type::XRC, Some(domain), Some(cq), None, user_index),
            SrqKind::Tag {
                cq,
                max_tags,
                user_index,
            } => {
                let Some(tags) = limits.tag_matching else {
                    return Err(Error::unsupported(
                        "tag matching",
                        "the card has no tag list",
                    ));
                };
                if max_tags == 0 {
                    return Err(Error::invalid(OPERATION, "tags", "is zero"));
                }
                Error::check_limit(OPERATION, "tags", max_tags, tags.max_tags)?;
                (srq_type::TM, None, Some(cq), Some(max_tags), user_index)
            }
        };
        let driver_request = mlx5::CreateSrq {
            buf_addr: address(request.ring),
            db_addr: address(request.record),
            uidx,
            ..Default::default()
        };
        let user_handle = UserHandle::unique();
        let mut driver = mlx5::CreateSrqResponse::default();
        let mut core = verbs::CreateSrqResponse::default();
        let handle = match self.transport {
            Transport::Ioctl => {
                let async_fd = self.async_fd();
                let mut call = Ioctl::new(object::SRQ, method::SRQ_CREATE);
                call.creates(create_srq::HANDLE)
                    .u64(create_srq::TYPE, srq_type)
                    .u64(create_srq::USER_HANDLE, user_handle.0)
                    .handle(create_srq::PD_HANDLE, request.pd)
                    .handle(create_srq::XRCD_HANDLE, domain)
                    .handle(create_srq::CQ_HANDLE, cq)
                    .u32(create_srq::MAX_WR, max_wr)
                    .u32(create_srq::MAX_SGE, max_sge)
                    .u32(create_srq::LIMIT, 0)
                    .fd(create_srq::EVENT_FD, &async_fd)
                    .output(create_srq::RESP_MAX_WR, &mut core.max_wr)
                    .output(create_srq::RESP_MAX_SGE, &mut core.max_sge)
                    .driver(driver_request.as_bytes(), driver.as_mut_bytes());
                if let Some(max_tags) = max_tags {
                    call.u32(create_srq::MAX_NUM_TAGS, max_tags);
                }
                if domain.is_some() {
                    call.output(create_srq::RESP_SRQ_NUM, &mut core.srqn);
                }
                self.ioctl(OPERATION, &mut call)
            }
            Transport::Write => {
                let core_request = verbs::CreateSrq {
                    user_handle: user_handle.0,
                    srq_type,
                    pd_handle: request.pd.raw(),
                    max_wr,
                    max_sge,
                    max_num_tags: max_tags.unwrap_or(0),
                    xrcd_handle: domain.map_or(0, Handle::raw),
                    cq_handle: cq.map_or(0, Handle::raw),
                    ..Default::default()
                };
                let command = Command::plain(command::CREATE_XSRQ, &core_request)
                    .response(&mut core)
                    .driver(driver_request.as_bytes(), driver.as_mut_bytes());
                self.run(OPERATION, command).map(|()| core.srq_handle)
            }
        };
        let stride = (16 + 16 * u64::from(max_sge)).next_power_of_two().max(32);
        let ring_bytes = u64::from(request.entries) * stride;
        let handle = handle.map_err(|error| self.blame_memlock(error, ring_bytes))?;
        let number = SrqNumber::new(driver.srqn);
        tracing::debug!(handle, %number, ?request.kind, request.entries, "created an SRQ");
        let object = Object::new(self, handle).with_events(user_handle, driver.srqn);
        Ok(CreatedSrq { object, number })
    }

    pub(crate) fn open_xrcd(
        self: &Arc<Self>,
        source: XrcdSource<'_>,
    ) -> Result<Object<kind::Xrcd>> {
        const OPERATION: &str = "open an XRC domain";
        self.check_xrc()?;
        let (fd, oflags) = match source {
            XrcdSource::Private => (-1, libc::O_CREAT),
            XrcdSource::OpenOrCreate(file) => (file.as_raw_fd(), libc::O_CREAT),
            XrcdSource::Existing(file) => (file.as_raw_fd(), 0),
            XrcdSource::CreateNew(file) => (file.as_raw_fd(), libc::O_CREAT | libc::O_EXCL),
        };
        let request = verbs::OpenXrcd {
            response: 0,
            fd,
            oflags,
        };
        let mut response = verbs::OpenXrcdResponse::default();
        self.run(
            OPERATION,
            Command::plain(command::OPEN_XRCD, &request).response(&mut response),
        )
        .map_err(|error| match (source, error.errno()) {
            (XrcdSource::Existing(_), Some(libc::EAGAIN)) => {
                Error::invalid(OPERATION, "file", "has no domain on this device yet")
            }
            (XrcdSource::CreateNew(_), Some(libc::EINVAL)) => {
                Error::invalid(OPERATION, "file", "already has a domain on this device")
            }
            _ => error,
        })?;
        tracing::debug!(
            handle = response.xrcd_handle,
            ?source,
            "opened an XRC domain"
        );
        Ok(Object::new(self, response.xrcd_handle))
    }
}

impl Object<kind::Srq> {
    pub(crate) fn query(&self) -> Result<SrqStatus> {
        const OPERATION: &str = "query an SRQ";
        let srq_handle = self.live_handle(OPERATION)?;
        let request = verbs::QuerySrq {
            srq_handle,
            ..Default::default()
        };
        let mut response = verbs::QuerySrqResponse::default();
        let command = Command::plain(command::QUERY_SRQ, &request).response(&mut response);
        self.context().run(OPERATION, command)?;
        tracing::debug!(handle = srq_handle, ?response, "queried an SRQ");
        Ok(SrqStatus {
            max_receives: response.max_wr,
            max_segments: response.max_sge,
            limit: response.srq_limit,
        })
    }

    /// Asks for one event when fewer than `limit` receives remain.
    pub(crate) fn arm_limit(&self, limit: u32) -> Result<()> {
        const OPERATION: &str = "set an SRQ's limit";
        let srq_handle = self.live_handle(OPERATION)?;
        let request = verbs::ModifySrq {
            srq_handle,
            attr_mask: MODIFY_LIMIT,
            max_wr: 0,
            srq_limit: limit,
        };
        let result = self
            .context()
            .run(OPERATION, Command::plain(command::MODIFY_SRQ, &request));
        if result
            .as_ref()
            .is_err_and(|error| error.errno() == Some(libc::EINVAL))
        {
            Error::check_limit(OPERATION, "limit", limit, self.query()?.max_receives)?;
        }
        tracing::debug!(handle = srq_handle, limit, "set an SRQ's limit");
        result
    }
}
