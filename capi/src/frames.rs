//! Frame queues, and the rules that steer frames.

use std::ffi::c_char;
use std::os::fd::{AsFd, AsRawFd};

use mlx5_direct::ethernet::{FrameQueue, FrameQueueOptions};
use mlx5_direct::{Flow, FlowRule, Timestamp};

use crate::arguments::{Array, close, handle, set, sized, socket_address, text, timeout};
use crate::device::{mlx5d_device, port_number};
use crate::qp::mlx5d_qp;
use crate::status::{Outcome, guard, mlx5d_status, unknown};

/// The fastest way to receive frames: a ring with its own buffers and CQ, which keeps itself full.
pub struct mlx5d_frame_queue(FrameQueue);

/// A rule that steers frames into a queue pair or a frame queue.
pub struct mlx5d_flow {
    _rule: Flow,
}

/// How to make a frame queue. Zero is each field's default.
#[repr(C)]
pub struct mlx5d_frame_queue_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// The longest frame. By default it follows the MTU of the card's interfaces.
    pub max_frame: usize,
    pub port: u32,
    /// How many frames, or strides, it holds between polls.
    pub depth: u32,
    /// Packs frames into large buffers, in strides of this many bytes: a power of two from 64.
    pub stride: u32,
    /// Not zero to let the card compress CQEs, which costs their frames their timestamps.
    pub compression: u32,
}

/// A frame, where the card put it.
#[repr(C)]
pub struct mlx5d_frame {
    /// From its destination MAC address on.
    pub data: *const u8,
    pub len: usize,
    /// For `mlx5d_clock_time`. It is 0 if its CQE was compressed.
    pub timestamp: u64,
    /// Whether it is UDP or TCP, and the card has found both of its checksums good.
    pub is_verified: bool,
}

/// Creates a frame queue with no rule yet. `options` may be NULL. It needs `CAP_NET_RAW`.
///
/// Memory: the caller closes `*queue`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_frame_queue_create(
    device: Option<&mlx5d_device>,
    options: *const mlx5d_frame_queue_options,
    queue: Option<&mut *mut mlx5d_frame_queue>,
) -> mlx5d_status {
    guard(|| {
        cleared!(queue);
        given!(device);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(options) }?;
        // C keeps no frames, so it needs no spare buffers.
        let mut options = FrameQueueOptions::default().spare_buffers(0);
        options.port = port_number(given.port)?;
        options.max_frame = Some(given.max_frame).filter(|&len| len != 0);
        options.stride = Some(given.stride).filter(|&bytes| bytes != 0);
        options.compression = given.compression != 0;
        set(&mut options.depth, given.depth);
        *queue = handle(mlx5d_frame_queue(FrameQueue::new(&device.0, &options)?));
        Ok(())
    })
}

/// Takes up to `capacity` frames, without waiting or entering the kernel. `*count` is 0 only if the
/// queue is empty. One that has failed gives nothing, so check it when it is idle.
///
/// Memory: the frames stay the queue's, and last until it is next polled, armed, waited for or closed.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_frame_queue_poll(
    queue: Option<&mut mlx5d_frame_queue>,
    frames: *mut mlx5d_frame,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(queue, count);
        *count = 0;
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut frames = unsafe { Array::new(frames, capacity, size, "`frames`") }?;
        let mut index = 0;
        // Frames that were too long are taken but not lent, and more may wait behind them.
        while index == 0 {
            let taken = queue.0.poll_and_hold(capacity, |bytes, frame| {
                let frame = mlx5d_frame {
                    data: bytes.as_ptr(),
                    len: bytes.len(),
                    timestamp: frame.timestamp().map_or(0, Timestamp::ticks),
                    is_verified: frame.is_verified(),
                };
                frames.write(index, frame);
                index += 1;
            });
            if taken == 0 {
                break;
            }
        }
        *count = index;
        Ok(())
    })
}

/// Says how many frames have been longer than `max_frame`, and so lost.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_too_long(
    queue: Option<&mut mlx5d_frame_queue>,
    count: Option<&mut u64>,
) -> mlx5d_status {
    guard(|| {
        given!(queue, count);
        *count = queue.0.too_long();
        Ok(())
    })
}

/// Sleeps until a poll may give a frame. It fails if the queue has stopped.
///
/// Memory: the frames of the last poll go back to the card.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_wait(
    queue: Option<&mut mlx5d_frame_queue>,
    timeout_ns: i64,
) -> mlx5d_status {
    guard(|| {
        given!(queue);
        Ok(queue.0.wait_timeout(timeout(timeout_ns))?)
    })
}

/// Clears the descriptor, and has the next frame make it readable. Arm, then poll until empty, then
/// sleep.
///
/// Memory: the frames of the last poll go back to the card.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_arm(queue: Option<&mut mlx5d_frame_queue>) -> mlx5d_status {
    guard(|| {
        given!(queue);
        Ok(queue.0.arm()?)
    })
}

/// Gives the descriptor to sleep on after `mlx5d_frame_queue_arm`.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_fd(
    queue: Option<&mut mlx5d_frame_queue>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(queue, fd);
        *fd = queue.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Fails if the queue or its device has, and then it will receive nothing more. It enters the kernel.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_check(queue: Option<&mut mlx5d_frame_queue>) -> mlx5d_status {
    guard(|| {
        given!(queue);
        Ok(queue.0.check_health()?)
    })
}

/// Closes it. Its rules go on taking their frames until they are closed too. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_frame_queue_close(queue: Option<Box<mlx5d_frame_queue>>) -> mlx5d_status {
    close(queue)
}

/// Every frame, ARP and ssh included. `to` is not read.
pub const MLX5D_FLOW_ALL: u32 = 256;
pub const MLX5D_FLOW_UDP: u32 = 17;
pub const MLX5D_FLOW_TCP: u32 = 6;

/// # Safety
/// Rule 1, for a string that ends in a NUL.
unsafe fn rule(protocol: u32, to: *const c_char) -> Outcome<FlowRule> {
    // SAFETY: the string ends in a NUL (rule 1).
    let to = || socket_address(unsafe { text(to, "to") }?);
    match protocol {
        MLX5D_FLOW_ALL => Ok(FlowRule::default()),
        MLX5D_FLOW_UDP => to().map(FlowRule::udp),
        MLX5D_FLOW_TCP => to().map(FlowRule::tcp),
        other => Err(unknown("protocol", other)),
    }
}

/// Steers the frames for `"address:port"` into a raw packet queue pair, and away from the kernel.
/// `protocol` is one of `MLX5D_FLOW_*`. An address or port of zero matches any.
///
/// Memory: the caller closes `*flow`.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_flow_create(
    qp: Option<&mut mlx5d_qp>,
    protocol: u32,
    to: *const c_char,
    flow: Option<&mut *mut mlx5d_flow>,
) -> mlx5d_status {
    guard(|| {
        cleared!(flow);
        given!(qp);
        // SAFETY: the string ends in a NUL (rule 1).
        let _rule = qp.0.create_flow(&unsafe { rule(protocol, to) }?)?;
        *flow = handle(mlx5d_flow { _rule });
        Ok(())
    })
}

/// As `mlx5d_flow_create`, into a frame queue.
///
/// Memory: the caller closes `*flow`.
/// Threads: one at a time for `queue`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_frame_queue_flow(
    queue: Option<&mut mlx5d_frame_queue>,
    protocol: u32,
    to: *const c_char,
    flow: Option<&mut *mut mlx5d_flow>,
) -> mlx5d_status {
    guard(|| {
        cleared!(flow);
        given!(queue);
        // SAFETY: the string ends in a NUL (rule 1).
        let _rule = queue.0.create_flow(&unsafe { rule(protocol, to) }?)?;
        *flow = handle(mlx5d_flow { _rule });
        Ok(())
    })
}

/// Closes it. Its traffic goes back to the kernel. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_flow_close(flow: Option<Box<mlx5d_flow>>) -> mlx5d_status {
    close(flow)
}
