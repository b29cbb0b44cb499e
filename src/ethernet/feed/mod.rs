//! Market data: many multicast subscriptions, over one or more lines.

mod drops;
mod line;
mod packet;
mod table;

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use line::Line;
pub use line::{Discards, LineStatistics};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
pub use packet::Packet;

use crate::os::fork::Origin;
use crate::os::memberships::Channel;
use crate::os::watched::Watched;
use crate::types::{Error, PortNumber, Result, setters};
use crate::verbs::Device;
use crate::verbs::waiting::{Sources, Timebase, Waitable, block};

const USE: &str = "use a feed";

/// How a [`Feed`] makes its lines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedOptions {
    /// The port of each line's card: the first. A ConnectX shows each of its ports as a card.
    pub port: PortNumber,
    /// How many frames can wait for a poll on each line: 2,048.
    pub depth: u32,
    /// The longest frame. By default it follows the MTU that the interface has when its line is added.
    /// With a `stride`, a line takes any frame that the port does.
    pub max_frame: Option<usize>,
    /// Packs frames into [strides](field@super::FrameQueueOptions::stride) of this many bytes, which
    /// `depth` then counts. A deep ring takes a fraction of the memory. Off by default.
    pub stride: Option<u32>,
    /// Whether to deliver datagrams with a bad checksum. Off by default.
    pub keep_bad_checksums: bool,
    /// Whether to deliver a group from every VLAN, and not only the interface's. Off by default.
    pub any_vlan: bool,
    /// Whether to get a copy of each group's fragments, so as to count them. On by default. It costs
    /// a rule for each group. On a card whose rules cannot copy, subscribing fails unless it is off.
    pub count_fragments: bool,
    /// Who else gets the frames: [`Sharing::Programs`].
    pub sharing: Sharing,
}

/// Who gets a [`Feed`]'s frames besides the feed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// The feed gets a copy ahead of every rule that takes frames. They go on to the rules of any default
    /// priority, and the card drops those that none takes. Linux puts a libibverbs rule for a multicast
    /// address behind that, so it needs [`Kernel`](Self::Kernel).
    Programs,
    /// The feed gets such a copy, and the frames go on to every rule, or else to the kernel's sockets.
    Kernel,
    /// The feed takes its frames, which spares the card a copy. **A rule of higher priority, in any
    /// program, takes them first, and the feed cannot tell.**
    Off,
}

impl Default for FeedOptions {
    fn default() -> Self {
        Self {
            port: PortNumber::FIRST,
            depth: 2048,
            max_frame: None,
            stride: None,
            keep_bad_checksums: false,
            any_vlan: false,
            count_fragments: true,
            sharing: Sharing::Programs,
        }
    }
}

impl FeedOptions {
    setters!(
        port: PortNumber,
        depth: u32,
        max_frame: Option<usize>,
        stride: Option<u32>,
        keep_bad_checksums: bool,
        any_vlan: bool,
        count_fragments: bool,
        sharing: Sharing
    );
}

/// Names a line of one [`Feed`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LineId {
    /// No other feed of this process has had it.
    feed: u64,
    index: usize,
}

impl fmt::Debug for LineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LineId").field(&self.index).finish()
    }
}

impl LineId {
    /// Lines are numbered from zero, in the order that they were added.
    #[inline]
    pub const fn index(self) -> usize {
        self.index
    }
}

/// Names a subscription of a [`Feed`]. Dropping it does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubscriptionKey {
    line: LineId,
    channel: Channel,
    port: u16,
}

/// Something that happened to a line.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeedEvent {
    /// Its port has lost its link, or had none when the line was added.
    LinkDown(LineId),
    /// Its link is back. Its subscriptions still stand.
    LinkUp(LineId),
    /// Its ring or its card has failed, and it will receive nothing more. The other lines go on.
    Failed(LineId, Error),
}

/// Multicast subscriptions, by the thousand, over lines such as an exchange's A and B.
///
/// A line is a receive ring on one network interface. Every frame of a subscription is
/// either delivered or counted in [`statistics`](Self::statistics). Dropping the feed leaves its groups.
///
/// The descriptor is for an event loop: [`arm`](Self::arm), **then** poll and take events until there
/// are none, then sleep.
#[derive(Debug)]
pub struct Feed {
    identity: u64,
    lines: Vec<Line>,
    options: FeedOptions,
    events: VecDeque<FeedEvent>,
    /// Watches each line's CQ, link and device.
    wakers: Watched<Wakers>,
    origin: Origin,
}

impl Feed {
    /// A feed with no lines yet.
    pub fn new(options: &FeedOptions) -> Result<Self> {
        static FEEDS: AtomicU64 = AtomicU64::new(0);
        let wakers = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|errno| Error::kernel("create a feed", errno))?;
        Ok(Self {
            identity: FEEDS.fetch_add(1, Ordering::Relaxed),
            lines: Vec::new(),
            options: options.clone(),
            events: VecDeque::new(),
            wakers: Watched::new(Wakers(wakers)),
            origin: Origin::here(),
        })
    }

    /// A forked child shares the parent's epoll set and its sockets' memberships, and must change neither.
    fn check_not_forked(&self) -> Result<()> {
        match self.origin.is_here() {
            true => Ok(()),
            false => Err(Error::Forked { operation: USE }),
        }
    }

    /// Adds a line on `interface`, which is the card's own or one on top of it, such as a VLAN.
    /// It needs an Ethernet port and `CAP_NET_RAW`.
    pub fn add_line(&mut self, device: &Device, interface: &str) -> Result<LineId> {
        self.check_not_forked()?;
        let id = LineId {
            feed: self.identity,
            index: self.lines.len(),
        };
        let line = Line::new(id, device, interface, &self.options)?;
        for fd in [
            line.ring.as_fd(),
            line.link.as_fd(),
            device.context().async_fd(),
        ] {
            match self
                .wakers
                .get()
                .0
                .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))
            {
                // Lines may share a device.
                Ok(()) | Err(Errno::EEXIST) => {}
                Err(errno) => return Err(Error::kernel("add a line to a feed", errno)),
            }
        }
        self.lines.push(line);
        Ok(id)
    }

    fn line(&mut self, id: LineId) -> Result<&mut Line> {
        self.check_not_forked()?;
        let foreign = || Error::invalid(USE, "the line", "is another feed's");
        (self.lines.get_mut(id.index).filter(|line| line.id == id)).ok_or_else(foreign)
    }

    /// Takes a group and port from any source, and has the kernel join the group. Its datagrams
    /// will carry `tag`.
    pub fn subscribe(
        &mut self,
        line: LineId,
        group: SocketAddr,
        tag: u64,
    ) -> Result<SubscriptionKey> {
        self.add_subscription(line, group, None, tag)
    }

    /// As [`subscribe`](Self::subscribe), for one source. Where a line has both kinds for a group
    /// and port, the one for any source gets what the others leave.
    pub fn subscribe_source(
        &mut self,
        line: LineId,
        group: SocketAddr,
        source: IpAddr,
        tag: u64,
    ) -> Result<SubscriptionKey> {
        self.add_subscription(line, group, Some(source), tag)
    }

    fn add_subscription(
        &mut self,
        line: LineId,
        group: SocketAddr,
        source: Option<IpAddr>,
        tag: u64,
    ) -> Result<SubscriptionKey> {
        let (channel, port) = (Channel::new(group.ip(), source)?, group.port());
        self.line(line)?.subscribe(channel, port, tag)?;
        Ok(SubscriptionKey {
            line,
            channel,
            port,
        })
    }

    /// Ends a subscription, and says whether there was one. None of its datagrams is delivered afterwards.
    pub fn unsubscribe(&mut self, key: SubscriptionKey) -> Result<bool> {
        self.line(key.line)?.unsubscribe(key.channel, key.port)
    }

    /// Takes up to `most` frames from each line, lends `each` their datagrams, and says how many
    /// frames it took. It never allocates or enters the kernel, so call
    /// [`next_event`](Self::next_event) when the feed is idle.
    #[inline(always)]
    pub fn poll(&mut self, most: usize, mut each: impl FnMut(Packet<'_>)) -> usize {
        let (mut frames, mut lines) = (0, &mut self.lines[..]);
        while let [line, rest @ ..] = lines {
            frames += line.poll(most, &mut each);
            lines = rest;
        }
        frames
    }

    /// The counts of one line. This asks the card's firmware, so keep it off the hot path.
    pub fn statistics(&mut self, line: LineId) -> Result<LineStatistics> {
        Ok(self.line(line)?.statistics())
    }

    /// The next event, without waiting. It makes a system call for each line. The device's own
    /// [events](Device::next_event) are left for the program.
    pub fn next_event(&mut self) -> Option<FeedEvent> {
        if self.events.is_empty() {
            self.gather_events();
        }
        self.events.pop_front()
    }

    fn gather_events(&mut self) {
        if let Err(error) = self.check_not_forked() {
            for line in self.lines.iter_mut().filter(|line| !line.has_failed) {
                line.has_failed = true;
                self.events
                    .push_back(FeedEvent::Failed(line.id, error.clone()));
            }
            return;
        }
        for line in &mut self.lines {
            let id = line.id;
            // This reads the device's events, and the ring remembers a failure.
            let _ = line.ring.check_health();
            for is_up in line.link.take() {
                if std::mem::replace(&mut line.is_up, is_up) != is_up {
                    self.events.push_back(if is_up {
                        FeedEvent::LinkUp(id)
                    } else {
                        FeedEvent::LinkDown(id)
                    });
                }
            }
            // After `take`, which may have used up the wake-up of a failure that another thread read.
            let health = line.ring.recall_health();
            // The descriptors of what has failed stay readable. Deleting one twice does no harm.
            let context = line.ring.device().context();
            if context.has_failed() {
                let _ = self.wakers.get().0.delete(context.async_fd());
            }
            if let Err(error) = health
                && !std::mem::replace(&mut line.has_failed, true)
            {
                let _ = self.wakers.get().0.delete(&line.ring);
                self.events.push_back(FeedEvent::Failed(id, error));
            }
        }
    }

    /// Clears the descriptor, and has the next frame or event make it readable.
    pub fn arm(&mut self) {
        for line in self.lines.iter_mut().filter(|line| !line.has_failed) {
            // The ring remembers a failure, which then becomes an event.
            let _ = line.ring.arm();
        }
        self.gather_events();
    }

    /// Sleeps until there is a frame or an event, or fails with [`Error::TimedOut`].
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        block(self, timeout)
    }

    /// Waits for a frame or an event, on a tokio runtime with I/O and time enabled. It is cancel safe.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<()> {
        use crate::verbs::waiting::{FOREVER, suspend};
        suspend(self, FOREVER).await
    }

    fn has_news(&self) -> bool {
        !self.events.is_empty() || self.lines.iter().any(|line| line.ring.is_ready())
    }
}

impl Waitable for Feed {
    type Output = ();

    const OPERATION: &'static str = "wait for a feed";

    fn attempt(&mut self) -> Result<Option<()>> {
        self.check_not_forked()?;
        if !self.has_news() {
            self.arm();
        }
        if self.has_news() {
            return Ok(Some(()));
        }
        // Nothing could end the wait.
        if self.lines.iter().all(|line| line.has_failed) {
            let failure = self.lines.iter().find_map(|line| line.ring.known_failure());
            return Err(failure
                .unwrap_or_else(|| Error::invalid(Self::OPERATION, "the feed", "has no lines")));
        }
        Ok(None)
    }

    fn sources(&self) -> Sources<'_> {
        let timebase = self
            .lines
            .first()
            .map(|line| line.ring.device().context().timebase());
        Sources::without_device(timebase.unwrap_or(Timebase::Host)).watching([self.wakers.watch()])
    }
}

impl AsFd for Feed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakers.as_fd()
    }
}

#[derive(Debug)]
struct Wakers(Epoll);

impl AsFd for Wakers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
