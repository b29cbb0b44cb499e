//! Raw Ethernet: market data feeds, taps, bursts of frames and the rules that steer them.
//!
//! | To | Start at |
//! |---|---|
//! | Receive many multicast groups on the A and B lines | [`Feed`] |
//! | Build an order ahead of time | [`Sender::arm`](crate::Sender::arm) |
//! | Send orders over TCP | `tcp::Session`, with the `smoltcp` feature |
//! | Copy a port's traffic | [`Tap`] |
//! | Receive at line rate, on one core or several | [`FrameQueue`], [`Rss`] |
//! | Send at line rate | [`Sender::send_frames`](crate::Sender::send_frames) |
//! | Take frames of your own choice | [`QpHandle::create_flow`](crate::QpHandle::create_flow) |

mod armed;
mod bursts;
mod feed;
mod flow;
mod queue;
mod tap;
#[cfg(feature = "smoltcp")]
pub mod tcp;

pub use crate::mlx5::sq::{Armable, Armed};
pub use crate::mlx5::wqe::ethernet::BurstFrame;
pub use feed::{
    Discards, Feed, FeedEvent, FeedOptions, LineId, LineStatistics, Packet, Sharing,
    SubscriptionKey,
};
pub use flow::{CountedFlow, Flow, FlowCounts, Subscription};
pub use queue::{Frame, FrameQueue, FrameQueueOptions, KeptFrame, Rss, RssKey};
pub use tap::{Tap, TapOptions};

use crate::types::{Error, PortNumber, Result};
use crate::verbs::Device;

/// The most that a frame has beyond its MTU: an Ethernet header and two VLAN tags.
const LINK_HEADERS: usize = 22;

impl Device {
    /// How many packets the port has dropped because a receive queue was empty.
    ///
    /// This is the kernel's `out_of_buffer` counter, which is **port-wide**: it counts for every queue
    /// pair of every process. The kernel may give a value that is some milliseconds old. The counter
    /// has 32 bits, so take differences with `wrapping_sub`. This call reads a file.
    pub fn port_out_of_buffer(&self, port: PortNumber) -> Result<u32> {
        const WHAT: &str = "the out_of_buffer counter";
        let context = self.context();
        context.check_port("read the out_of_buffer counter", port)?;
        let text = context
            .read_sysfs(&format!("ports/{port}/hw_counters/out_of_buffer"))
            .map_err(|error| match (self.check_health(), error.errno()) {
                (Err(removed), _) => removed,
                (_, Some(libc::ENOENT)) => {
                    Error::unsupported(WHAT, "the kernel has none for this port")
                }
                _ => error,
            })?;
        let count = text.parse::<u64>().map(|count| count as u32);
        count.map_err(|_| Error::unsupported(WHAT, format!("the kernel gave {text:?}")))
    }
}
