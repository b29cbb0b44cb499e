//! Changing a CQ that is in use.

use zerocopy::IntoBytes;

use super::{CreatedCq, ring_capacity};
use crate::types::{Error, Result};
use crate::uverbs_ioctl::abi::cq as abi;
use crate::uverbs_ioctl::command::{Command, address};

impl CreatedCq {
    /// Has the card end its ring with a marker, and go on in another. The kernel does nothing if the
    /// new ring has as many entries as the old.
    ///
    /// # Safety
    /// After a success the card writes to `ring`, until the next resize or the CQ's destruction.
    pub(crate) unsafe fn resize(&self, ring: *mut u8, entries: u32, cqe_size: u16) -> Result<()> {
        const OPERATION: &str = "resize a CQ";
        let context = self.object.context();
        let request = abi::Resize {
            response: 0,
            cq_handle: self.object.live_handle(OPERATION)?,
            cqe: ring_capacity(OPERATION, entries, context.capabilities().max_cq_entries)?,
        };
        let new_ring = abi::NewRing {
            buf_addr: address(ring),
            cqe_size,
            ..Default::default()
        };
        let mut response = abi::ResizeResponse::default();
        let command = Command::plain(abi::command::RESIZE_CQ, &request)
            .response(&mut response)
            .driver(new_ring.as_bytes(), &mut []);
        tracing::debug!(number = %self.number, entries, "resizing a CQ");
        (context.run(OPERATION, command)).map_err(|error| match error.errno() {
            Some(libc::ENOSYS) => Error::unsupported("resizing a CQ", "the firmware lacks it"),
            _ => context.blame_memlock(error, u64::from(entries) * u64::from(cqe_size)),
        })
    }

    /// A zero in either turns moderation off.
    pub(crate) fn moderate(&self, count: u16, microseconds: u16) -> Result<()> {
        const OPERATION: &str = "moderate a CQ";
        let request = abi::Modify {
            cq_handle: self.object.live_handle(OPERATION)?,
            attr_mask: abi::MODERATE,
            attr: abi::Moderation {
                cq_count: count,
                cq_period: microseconds,
            },
            reserved: 0,
        };
        tracing::debug!(number = %self.number, count, microseconds, "moderating a CQ");
        let command = Command::extended(abi::extended::MODIFY_CQ, &request);
        (self.object.context().run(OPERATION, command)).map_err(|error| match error.errno() {
            Some(libc::EOPNOTSUPP) => Error::unsupported("moderating a CQ", "the card lacks it"),
            _ => error,
        })
    }
}
