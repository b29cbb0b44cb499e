//! Completion queues and their channels.
#![allow(unsafe_code)]

mod modify;

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::ioctl::{create_cq, method, object};
use super::abi::mlx5;
use super::abi::rss::driver::CQE_RES_FORMAT_HASH;
use super::abi::verbs::{self, command};
use super::command::{Command, Ioctl, address};
use super::context::Context;
use super::events::{UserHandle, read_event};
use super::object::{Object, kind};
use super::seam::set_nonblocking;
use crate::os::lock;
use crate::os::watched::Watched;
use crate::types::{CqNumber, Error, Result, Transport};

/// A non-blocking descriptor that becomes readable when an armed CQ gets a completion.
#[derive(Debug)]
pub(crate) struct Channel {
    pub(crate) fd: Watched<OwnedFd>,
    state: Mutex<ChannelState>,
    attempts: AtomicU32,
}

/// What a [`Channel`] will do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChannelState {
    /// A completion may leave it silent.
    Unarmed,
    /// It holds one event, or will at the next completion of any kind.
    Armed,
    /// The device is being removed. It is readable for ever, and gives no event.
    Closed,
}

impl Channel {
    pub(crate) fn state(&self) -> ChannelState {
        *lock(&self.state)
    }

    /// Counts one more of the poller's attempts to wait, and says how many there have been.
    pub(crate) fn count_attempt(&self) -> u32 {
        let attempts = self.attempts.load(Ordering::Relaxed).wrapping_add(1);
        self.attempts.store(attempts, Ordering::Relaxed);
        attempts
    }

    pub(crate) fn note_armed(&self) {
        *lock(&self.state) = ChannelState::Armed;
    }

    /// The user handle of the next CQ that fired, without waiting.
    pub(crate) fn next_event(&self) -> Result<Option<UserHandle>> {
        let operation = "read a completion event";
        // A CQ fires once for each arming, so one read empties the descriptor.
        self.fd.mark_empty();
        match read_event::<verbs::CompletionEvent>(self.fd.get()) {
            Ok(None) => Ok(None),
            Ok(Some(event)) => {
                *lock(&self.state) = ChannelState::Unarmed;
                Ok(Some(UserHandle(event.cq_handle)))
            }
            Err(Errno::EIO) => {
                *lock(&self.state) = ChannelState::Closed;
                Err(Error::DeviceRemoved { operation })
            }
            Err(errno) => Err(Error::kernel(operation, errno)),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CqRequest<'a> {
    pub(crate) ring: *mut u8,
    pub(crate) record: *mut u8,
    /// The ring's true size: a power of two, at least 2.
    pub(crate) entries: u32,
    /// 64 or 128.
    pub(crate) cqe_size: u32,
    /// Whether the card may compress CQEs, into mini CQEs with hashes.
    pub(crate) compression: bool,
    pub(crate) uar_page_id: u32,
    pub(crate) vector: u32,
    pub(crate) channel: Option<&'a Channel>,
    /// From [`UserHandle::unique`]. The channel's events carry it.
    pub(crate) user_handle: UserHandle,
}

#[derive(Debug)]
pub(crate) struct CreatedCq {
    pub(crate) object: Object<kind::Cq>,
    pub(crate) number: CqNumber,
}

/// The kernel adds one to a CQ's or an SRQ's size and rounds up, so it takes the ring's less one.
pub(super) fn ring_capacity(operation: &'static str, entries: u32, limit: u32) -> Result<u32> {
    if entries < 2 || !entries.is_power_of_two() {
        return Err(Error::invalid(
            operation,
            "entries",
            "must be a power of two, at least 2",
        ));
    }
    Error::check_limit(operation, "entries", entries - 1, limit)?;
    Ok(entries - 1)
}

impl Context {
    pub(crate) fn create_channel(&self) -> Result<Channel> {
        let request = verbs::CreateChannel::default();
        let mut response = verbs::CreateChannelResponse::default();
        let command = Command::plain(command::CREATE_COMP_CHANNEL, &request);
        self.run(
            "create a completion channel",
            command.response(&mut response),
        )?;
        // SAFETY: the kernel has just opened this descriptor for us.
        let fd = unsafe { OwnedFd::from_raw_fd(response.fd) };
        set_nonblocking(&fd)?;
        tracing::debug!(fd = response.fd, "created a completion channel");
        Ok(Channel {
            fd: Watched::new(fd),
            state: Mutex::new(ChannelState::Unarmed),
            attempts: AtomicU32::new(0),
        })
    }

    /// # Safety
    /// The card writes to the ring and reads the record until the object is destroyed.
    pub(crate) unsafe fn create_cq(self: &Arc<Self>, request: &CqRequest<'_>) -> Result<CreatedCq> {
        const OPERATION: &str = "create a CQ";
        let limits = self.capabilities();
        let cqe = ring_capacity(OPERATION, request.entries, limits.max_cq_entries)?;
        let last_vector = limits.completion_vectors.saturating_sub(1);
        Error::check_limit(OPERATION, "vector", request.vector, last_vector)?;
        let short_page_id = u16::try_from(request.uar_page_id).ok();
        let driver_request = mlx5::CreateCq {
            buf_addr: address(request.ring),
            db_addr: address(request.record),
            cqe_size: request.cqe_size,
            cqe_comp_en: request.compression.into(),
            cqe_comp_res_format: u8::from(request.compression) * CQE_RES_FORMAT_HASH as u8,
            flags: short_page_id.map_or(0, |_| mlx5::cq_flag::UAR_PAGE_INDEX)
                | if self.real_time_stamps() {
                    mlx5::cq_flag::REAL_TIME_TS
                } else {
                    0
                },
            uar_page_index: short_page_id.unwrap_or(0),
            ..Default::default()
        };
        let mut driver = mlx5::CreateCqResponse::default();
        let mut core = verbs::CreateCqResponse::default();
        // Only the ioctl has room for a page id past 16 bits.
        let handle = if self.transport == Transport::Ioctl || short_page_id.is_none() {
            let async_fd = self.async_fd();
            let mut call = Ioctl::new(object::CQ, method::CQ_CREATE);
            call.creates(create_cq::HANDLE)
                .output(create_cq::RESP_CQE, &mut core.cqe)
                .u32(create_cq::CQE, cqe)
                .u64(create_cq::USER_HANDLE, request.user_handle.0)
                .u32(create_cq::COMP_VECTOR, request.vector)
                .fd(create_cq::EVENT_FD, &async_fd)
                .driver(driver_request.as_bytes(), driver.as_mut_bytes());
            if let Some(channel) = request.channel {
                call.fd(create_cq::COMP_CHANNEL, channel.fd.get());
            }
            if short_page_id.is_none() {
                call.u32(mlx5::CREATE_CQ_UAR_INDEX, request.uar_page_id);
            }
            self.ioctl(OPERATION, &mut call)
        } else {
            let core_request = verbs::CreateCq {
                user_handle: request.user_handle.0,
                cqe,
                comp_vector: request.vector,
                comp_channel: request
                    .channel
                    .map_or(-1, |channel| channel.fd.get().as_raw_fd()),
                ..Default::default()
            };
            let command = Command::plain(command::CREATE_CQ, &core_request)
                .response(&mut core)
                .driver(driver_request.as_bytes(), driver.as_mut_bytes());
            self.run(OPERATION, command).map(|()| core.cq_handle)
        };
        let ring_bytes = u64::from(request.entries) * u64::from(request.cqe_size);
        let handle = handle.map_err(|error| self.blame_memlock(error, ring_bytes))?;
        let number = CqNumber::new(driver.cqn);
        tracing::debug!(handle, %number, request.entries, request.cqe_size, "created a CQ");
        let object = Object::new(self, handle).with_events(request.user_handle, driver.cqn);
        Ok(CreatedCq { object, number })
    }
}
