//! Multicast feeds.

use std::ffi::{c_char, c_void};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use mlx5_direct::ethernet::{Feed, FeedEvent, FeedOptions, LineId, SubscriptionKey};

use crate::arguments::{
    cleared_if_given, close, fill_in, handle, set, sized, socket_address, text, timeout,
};
use crate::device::{
    MLX5D_EVENT_FAILED, MLX5D_EVENT_LINK_DOWN, MLX5D_EVENT_LINK_UP, MLX5D_EVENT_NONE,
    MLX5D_EVENT_OTHER, mlx5d_device, port_number,
};
use crate::status::{Outcome, guard, invalid, mlx5d_status, unknown};

/// Multicast subscriptions over lines such as an exchange's A and B.
pub struct mlx5d_feed {
    feed: Feed,
    lines: Vec<LineId>,
}

impl mlx5d_feed {
    fn line(&self, line: u32) -> Outcome<LineId> {
        self.lines
            .get(line as usize)
            .copied()
            .ok_or_else(|| unknown("line", line))
    }
}

/// Names a subscription of a feed.
pub struct mlx5d_subscription(SubscriptionKey);

/// How a feed makes its lines. Zero is each field's default.
#[repr(C)]
pub struct mlx5d_feed_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// The longest frame. By default it follows the interface's MTU.
    pub max_frame: usize,
    pub port: u32,
    /// How many frames a line holds between polls.
    pub depth: u32,
}

/// A datagram of a feed, where the card put it. Later versions may add fields.
#[repr(C)]
pub struct mlx5d_packet {
    /// What follows the UDP header.
    pub payload: *const u8,
    pub len: usize,
    /// The whole frame, from its destination MAC address on.
    pub frame: *const u8,
    pub frame_len: usize,
    /// Its subscription's.
    pub tag: u64,
    /// For `mlx5d_clock_time`.
    pub timestamp: u64,
    pub line: u32,
}

/// Reads a packet, which lasts until it returns.
pub type mlx5d_on_packet =
    Option<unsafe extern "C" fn(user: *mut c_void, packet: *const mlx5d_packet)>;

/// What has become of a line's frames.
#[repr(C)]
pub struct mlx5d_line_statistics {
    pub frames: u64,
    /// Those that arrived and were not delivered, such as for a bad checksum.
    pub discards: u64,
    /// Those that found the ring full, or -1 if there may be some that the card did not count.
    pub drops: i64,
    /// Those that wait for a poll.
    pub backlog: u32,
}

/// Creates a feed with no lines. `options` may be NULL.
///
/// Memory: the caller closes `*feed`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_feed_create(
    options: *const mlx5d_feed_options,
    feed: Option<&mut *mut mlx5d_feed>,
) -> mlx5d_status {
    guard(|| {
        cleared!(feed);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(options) }?;
        let mut options = FeedOptions::default();
        options.port = port_number(given.port)?;
        options.max_frame = Some(given.max_frame).filter(|&len| len != 0);
        set(&mut options.depth, given.depth);
        *feed = handle(mlx5d_feed {
            feed: Feed::new(&options)?,
            lines: Vec::new(),
        });
        Ok(())
    })
}

/// Adds a line on the card's interface, or on one above it such as a VLAN. Lines are numbered from
/// 0. It needs `CAP_NET_RAW`.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_feed_add_line(
    feed: Option<&mut mlx5d_feed>,
    device: Option<&mlx5d_device>,
    interface_name: *const c_char,
    line: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(feed, device, line);
        // SAFETY: the string ends in a NUL (rule 1).
        let interface = unsafe { text(interface_name, "interface_name") }?;
        let added = feed.feed.add_line(&device.0, interface)?;
        feed.lines.push(added);
        *line = added.index() as u32;
        Ok(())
    })
}

/// Takes the datagrams of `"group:port"` from one source address, or from any if `source` is NULL.
/// `subscription` may be NULL, for one that lasts as long as the feed.
///
/// Memory: the caller closes `*subscription`.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_feed_subscribe(
    feed: Option<&mut mlx5d_feed>,
    line: u32,
    group: *const c_char,
    source: *const c_char,
    tag: u64,
    subscription: Option<&mut *mut mlx5d_subscription>,
) -> mlx5d_status {
    guard(|| {
        let subscription = cleared_if_given(subscription);
        given!(feed);
        // SAFETY: the string ends in a NUL (rule 1).
        let group = socket_address(unsafe { text(group, "group") }?)?;
        let line = feed.line(line)?;
        let key = if source.is_null() {
            feed.feed.subscribe(line, group, tag)?
        } else {
            // SAFETY: the string ends in a NUL (rule 1).
            let source = unsafe { text(source, "source") }?;
            let source: IpAddr = source
                .parse()
                .map_err(|_| invalid(format_args!("{source:?} is not an IP address")))?;
            feed.feed.subscribe_source(line, group, source, tag)?
        };
        if let Some(subscription) = subscription {
            *subscription = handle(mlx5d_subscription(key));
        }
        Ok(())
    })
}

/// Ends a subscription, unless it has ended. None of its datagrams is delivered afterwards.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_unsubscribe(
    feed: Option<&mut mlx5d_feed>,
    subscription: Option<&mlx5d_subscription>,
) -> mlx5d_status {
    guard(|| {
        given!(feed, subscription);
        feed.feed.unsubscribe(subscription.0)?;
        Ok(())
    })
}

/// Closes it. That does not unsubscribe. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_subscription_close(
    subscription: Option<Box<mlx5d_subscription>>,
) -> mlx5d_status {
    close(subscription)
}

/// Takes up to `most` frames from each line, and shows their datagrams to `on_packet`, which must
/// not use `feed`. It is empty when `*count` is 0.
///
/// Memory: the packets stay the feed's.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_feed_poll(
    feed: Option<&mut mlx5d_feed>,
    most: usize,
    on_packet: mlx5d_on_packet,
    user: *mut c_void,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(feed, count);
        given!(on_packet);
        *count = feed.feed.poll(most, |packet| {
            let packet = mlx5d_packet {
                payload: packet.payload().as_ptr(),
                len: packet.payload().len(),
                frame: packet.frame().as_ptr(),
                frame_len: packet.frame().len(),
                tag: packet.tag(),
                timestamp: packet.timestamp().ticks(),
                line: packet.line().index() as u32,
            };
            // SAFETY: the callback returns normally, and does not use the feed (rule 3).
            unsafe { on_packet(user, &packet) }
        });
        Ok(())
    })
}

/// Gives a line's counts. It asks the firmware, so keep it off the hot path.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_feed_statistics(
    feed: Option<&mut mlx5d_feed>,
    line: u32,
    statistics: *mut mlx5d_line_statistics,
    size: usize,
) -> mlx5d_status {
    guard(|| {
        given!(feed);
        let counts = feed.feed.statistics(feed.line(line)?)?;
        let counts = mlx5d_line_statistics {
            frames: counts.frames,
            discards: counts.discards.total(),
            drops: counts.drops.map_or(-1, u64::cast_signed),
            backlog: counts.backlog,
        };
        // SAFETY: the struct is `size` bytes long (rule 1).
        unsafe { fill_in(statistics, size, counts) }
    })
}

/// Gives the next `MLX5D_EVENT_*` and its line, without waiting. With `MLX5D_EVENT_FAILED` it also
/// returns that line's error.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_next_event(
    feed: Option<&mut mlx5d_feed>,
    event: Option<&mut u32>,
    line: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(feed, event, line);
        let (code, of, outcome) = match feed.feed.next_event() {
            None => (MLX5D_EVENT_NONE, None, Ok(())),
            Some(FeedEvent::LinkUp(line)) => (MLX5D_EVENT_LINK_UP, Some(line), Ok(())),
            Some(FeedEvent::LinkDown(line)) => (MLX5D_EVENT_LINK_DOWN, Some(line), Ok(())),
            Some(FeedEvent::Failed(line, error)) => {
                (MLX5D_EVENT_FAILED, Some(line), Err(error.into()))
            }
            Some(_) => (MLX5D_EVENT_OTHER, None, Ok(())),
        };
        (*event, *line) = (code, of.map_or(0, |line| line.index() as u32));
        outcome
    })
}

/// Sleeps until there is a frame or an event.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_wait(feed: Option<&mut mlx5d_feed>, timeout_ns: i64) -> mlx5d_status {
    guard(|| {
        given!(feed);
        Ok(feed.feed.wait_timeout(timeout(timeout_ns))?)
    })
}

/// Clears the descriptor, and has the next frame or event make it readable.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_arm(feed: Option<&mut mlx5d_feed>) -> mlx5d_status {
    guard(|| {
        given!(feed);
        feed.feed.arm();
        Ok(())
    })
}

/// Gives the descriptor to sleep on after `mlx5d_feed_arm`.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `feed`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_fd(
    feed: Option<&mut mlx5d_feed>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(feed, fd);
        *fd = feed.feed.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Closes it. That leaves its groups. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_feed_close(feed: Option<Box<mlx5d_feed>>) -> mlx5d_status {
    close(feed)
}
