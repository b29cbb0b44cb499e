//! Queue pairs, and connecting them by hand.

use std::time::Duration;

use mlx5_direct::{
    AckTimeout, ConnectOptions, Endpoint, GidChoice, GidIndex, Mtu, QpOptions, QpType, Sender,
};

use crate::arguments::{cleared_if_given, close, handle, narrow, set, sized, slice, slice_mut};
use crate::cq::mlx5d_cq;
use crate::device::{mlx5d_pd, port_number};
use crate::memory::{access_of, copy_out};
use crate::receiver::{Queue, mlx5d_receiver};
use crate::status::{Outcome, guard, invalid, mlx5d_status, unknown};

/// A queue pair and its send queue. Its receive queue has a handle of its own, so that another
/// thread can have it.
pub struct mlx5d_qp(pub(crate) Sender);

pub const MLX5D_QP_RC: u32 = 0;
pub const MLX5D_QP_UC: u32 = 1;
/// Ethernet frames. It needs `CAP_NET_RAW`.
pub const MLX5D_QP_RAW_PACKET: u32 = 2;

/// How to reach a peer. Zero is each field's default.
#[repr(C)]
pub struct mlx5d_path_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// How long to wait for an acknowledgement, at least.
    pub ack_timeout_ns: u64,
    pub port: u32,
    /// The index of the GID plus one. Zero picks a GID.
    pub gid_index_plus_one: u32,
    pub mtu_bytes: u32,
    /// How often a packet is sent before its request fails: 1 to 8.
    pub attempts: u32,
    pub service_level: u32,
    pub traffic_class: u32,
}

/// # Safety
/// Rule 1.
pub(crate) unsafe fn apply_path(
    path: *const mlx5d_path_options,
    options: &mut ConnectOptions,
) -> Outcome {
    // SAFETY: the struct is as long as its `size` says (rule 1).
    let path = unsafe { sized(path) }?;
    options.port = port_number(path.port)?;
    if path.ack_timeout_ns != 0 {
        options.ack_timeout = AckTimeout::at_least(Duration::from_nanos(path.ack_timeout_ns));
    }
    if let Some(index) = path.gid_index_plus_one.checked_sub(1) {
        options.gid = GidChoice::Index(GidIndex::new(narrow(index, "gid_index_plus_one")?));
    }
    if path.mtu_bytes != 0 {
        options.mtu = Some(
            Mtu::from_bytes(path.mtu_bytes).ok_or_else(|| unknown("mtu_bytes", path.mtu_bytes))?,
        );
    }
    if let Some(retries) = path.attempts.checked_sub(1) {
        options.retry_count = narrow(retries, "attempts")?;
    }
    set(
        &mut options.service_level,
        narrow(path.service_level, "service_level")?,
    );
    set(
        &mut options.traffic_class,
        narrow(path.traffic_class, "traffic_class")?,
    );
    Ok(())
}

/// How to make a queue pair. Zero is each field's default: RC, 128 deep each way.
#[repr(C)]
pub struct mlx5d_qp_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// It comes back in each completion.
    pub context: u64,
    /// An SRQ to receive on, which no other thread may be using during the call.
    pub srq: *const mlx5d_receiver,
    pub path: *const mlx5d_path_options,
    /// One of `MLX5D_QP_*`.
    pub transport: u32,
    /// What the peer may do to regions that allow it: a sum of `MLX5D_ACCESS_REMOTE_*`.
    pub access: u32,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_inline: u32,
    /// The most pieces in the list of one send, write or read.
    pub send_segments: u32,
    pub receive_segments: u32,
    /// Zero.
    pub reserved: u32,
}

/// The length of one end of a connection, as `mlx5d_qp_endpoint` writes it.
pub const MLX5D_ENDPOINT_BYTES: usize = 32;
const _: () = assert!(MLX5D_ENDPOINT_BYTES == Endpoint::SIZE);

/// Creates a queue pair, which takes receives at once and sends once it is connected. The two CQs
/// may be the same, and `options` may be NULL. So may `receiver`, for one that receives nothing or
/// uses an SRQ.
///
/// Memory: the caller closes `*qp`. The caller also closes `*receiver`. The queue pair lasts until
/// both are closed.
/// Threads: any, but not while another polls either CQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_create(
    pd: Option<&mlx5d_pd>,
    options: *const mlx5d_qp_options,
    send_cq: Option<&mlx5d_cq>,
    receive_cq: Option<&mlx5d_cq>,
    qp: Option<&mut *mut mlx5d_qp>,
    receiver: Option<&mut *mut mlx5d_receiver>,
) -> mlx5d_status {
    guard(|| {
        let receiver = cleared_if_given(receiver);
        cleared!(qp);
        given!(pd, send_cq, receive_cq);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(options) }?;
        if given.reserved != 0 {
            return Err(unknown("reserved", given.reserved));
        }
        let transport = match given.transport {
            MLX5D_QP_RC => QpType::Rc,
            MLX5D_QP_UC => QpType::Uc,
            MLX5D_QP_RAW_PACKET => QpType::RawPacket,
            other => return Err(unknown("transport", other)),
        };
        let mut options = QpOptions::new(transport).access(access_of(given.access)?);
        options.context = given.context;
        set(&mut options.send_depth, given.send_depth);
        set(&mut options.receive_depth, given.receive_depth);
        set(&mut options.max_inline, given.max_inline);
        set(&mut options.send_segments, given.send_segments);
        set(&mut options.receive_segments, given.receive_segments);
        // SAFETY: the path is as long as its `size` says (rule 1).
        unsafe { apply_path(given.path, &mut options.connection) }?;
        // SAFETY: the handle is null or open, and in no other call (rule 2).
        options.srq = match unsafe { given.srq.as_ref() }.map(|srq| &srq.0) {
            None => None,
            Some(Queue::Shared(srq)) => Some(srq.handle()),
            Some(Queue::Own(_)) => {
                return Err(invalid("`srq` is a queue pair's own receive queue"));
            }
        };
        let (sender, own) = pd.0.create_qp(&options, &send_cq.0, &receive_cq.0)?.split();
        *qp = handle(mlx5d_qp(sender));
        if let Some(receiver) = receiver {
            *receiver = handle(mlx5d_receiver(Queue::Own(own)));
        }
        Ok(())
    })
}

/// Gives the number that its completions have.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_number(
    qp: Option<&mut mlx5d_qp>,
    number: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(qp, number);
        *number = qp.0.number().get();
        Ok(())
    })
}

/// Says how many more requests the send queue takes now.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_room(
    qp: Option<&mut mlx5d_qp>,
    requests: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(qp, requests);
        *requests = qp.0.room();
        Ok(())
    })
}

/// Writes the `MLX5D_ENDPOINT_BYTES` bytes that the peer needs in order to connect by hand.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_endpoint(
    qp: Option<&mut mlx5d_qp>,
    bytes: *mut u8,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice_mut(bytes, len, "bytes") }?;
        copy_out(&qp.0.endpoint()?.to_bytes(), bytes)
    })
}

/// Connects to the peer whose endpoint this is. The peer must connect too.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_connect(
    qp: Option<&mut mlx5d_qp>,
    bytes: *const u8,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(qp);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes, len, "bytes") }?;
        Ok(qp.0.connect(&Endpoint::from_bytes(bytes)?)?)
    })
}

/// Starts a raw packet queue pair, which has no peer.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_activate(qp: Option<&mut mlx5d_qp>) -> mlx5d_status {
    guard(|| {
        given!(qp);
        Ok(qp.0.activate()?)
    })
}

/// Fails, with the reason, if the queue pair or its device has. It enters the kernel.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_check(qp: Option<&mut mlx5d_qp>) -> mlx5d_status {
    guard(|| {
        given!(qp);
        Ok(qp.0.check_health()?)
    })
}

/// Closes it. Once its receiver, link and flows are closed too, its outstanding requests are
/// discarded, and their buffers go back to their pools. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_qp_close(qp: Option<Box<mlx5d_qp>>) -> mlx5d_status {
    close(qp)
}
