//! A copy of all that a port receives and sends.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::{FrameQueue, FrameQueueOptions};
use crate::types::{Error, PortNumber, Result, setters};
use crate::uverbs_ioctl::{Object, Steering, kind};
use crate::verbs::{Device, Timestamp};

/// How to make a [`Tap`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TapOptions {
    /// The card's port: the first.
    pub port: PortNumber,
    /// How many frames can wait for a poll: 2,048.
    pub depth: u32,
    /// The longest frame. By default it follows the largest MTU of the card's interfaces.
    pub max_frame: Option<usize>,
}

impl Default for TapOptions {
    fn default() -> Self {
        Self {
            port: PortNumber::FIRST,
            depth: 2048,
            max_frame: None,
        }
    }
}

impl TapOptions {
    setters!(port: PortNumber, depth: u32, max_frame: Option<usize>);
}

/// Copies a port's frames in both directions, and takes none from the kernel or any other program.
///
/// The card does not say which way a frame went. A copy that finds the ring full is lost, and counts
/// in [`Device::port_out_of_buffer`].
#[doc(alias = "IBV_FLOW_ATTR_SNIFFER")]
#[derive(Debug)]
pub struct Tap {
    /// First, because the kernel destroys no QP that has a rule.
    _rule: Object<kind::Flow>,
    ring: FrameQueue,
}

impl Tap {
    /// Starts to copy. It needs an Ethernet port and `CAP_NET_RAW`.
    pub fn new(device: &Device, options: &TapOptions) -> Result<Self> {
        let queue = FrameQueueOptions::default()
            .port(options.port)
            .depth(options.depth);
        let ring = FrameQueue::new(device, &queue.max_frame(options.max_frame).spare_buffers(0))?;
        let rule = ring
            .steer(Steering::Sniff)
            .map_err(|error| match error.errno() {
                Some(libc::EOPNOTSUPP) => {
                    Error::unsupported("a tap", "the card has no sniffer tables")
                }
                _ => error,
            })?;
        Ok(Self { _rule: rule, ring })
    }

    /// Lends `each` up to `most` frames with the card's stamps, and says how many it took from the ring.
    #[inline]
    pub fn poll(&mut self, most: usize, mut each: impl FnMut(&[u8], Timestamp)) -> usize {
        self.ring
            .poll(most, |frame| each(frame.bytes(), frame.card_stamp()))
    }

    /// How many frames were longer than [`max_frame`](field@TapOptions::max_frame), and so lost.
    pub fn too_long(&self) -> u64 {
        self.ring.too_long()
    }

    /// How many frames wait for a poll.
    pub fn backlog(&self) -> u32 {
        self.ring.backlog()
    }

    /// Fails if the tap has stopped receiving. It enters the kernel.
    pub fn check_health(&mut self) -> Result<()> {
        self.ring.check_health()
    }

    /// Clears the descriptor, and has the next frame make it readable. Poll again before sleeping.
    pub fn arm(&mut self) -> Result<()> {
        self.ring.arm()
    }

    /// Sleeps until there is a frame. It fails with [`Error::TimedOut`], or if the tap has stopped.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.ring.wait_timeout(timeout)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
