//! The software card, and its faults.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::time::Duration;

use mlx5_direct::Device;
use mlx5_direct::sim::{Card, Fabric, Fault, Impairment, LiveObjects, Profile, QueueMemory};

use crate::arguments::{Array, close, handle, sized, slice, slice_mut, text};
use crate::device::mlx5d_device;
use crate::memory::copy_out;
use crate::status::{Outcome, guard, invalid, mlx5d_status, unknown};

/// Software cards and the network between them, inside this process.
pub struct mlx5d_fabric(Fabric);

/// One software card.
pub struct mlx5d_card {
    card: Card,
    /// Frames that have been captured, and that the caller has yet to take.
    frames: VecDeque<Vec<u8>>,
}

/// It works on a thread of its own, by the host's clock.
pub const MLX5D_FABRIC_RUNNING: u32 = 0;
/// It works only when told to, and in calls that wait. A seed makes a run repeat.
pub const MLX5D_FABRIC_STEPPED: u32 = 1;
/// It answers commands and never works, for measuring the driver.
pub const MLX5D_FABRIC_NULL: u32 = 2;

pub const MLX5D_FAULT_LINK_DOWN: u32 = 1;
/// Ends `LINK_DOWN`, `SILENCE` and `POWER_LOSS`.
pub const MLX5D_FAULT_LINK_UP: u32 = 2;
pub const MLX5D_FAULT_SILENCE: u32 = 3;
pub const MLX5D_FAULT_POWER_LOSS: u32 = 4;
pub const MLX5D_FAULT_LOSE_PACKETS: u32 = 5;
pub const MLX5D_FAULT_RECEIVER_NOT_READY: u32 = 6;
pub const MLX5D_FAULT_RETRIES_EXHAUSTED: u32 = 7;
pub const MLX5D_FAULT_REMOTE_ACCESS: u32 = 8;
pub const MLX5D_FAULT_LOCAL_PROTECTION: u32 = 9;
pub const MLX5D_FAULT_UNACKNOWLEDGED_WRITE: u32 = 10;
pub const MLX5D_FAULT_TORN_WRITE: u32 = 11;
/// The seed picks the queue pair.
pub const MLX5D_FAULT_QP_FATAL: u32 = 12;
/// The seed picks the completion queue.
pub const MLX5D_FAULT_CQ_ERROR: u32 = 13;
pub const MLX5D_FAULT_REMOVAL: u32 = 14;

/// What is wrong with a path. Probabilities go from 0 to 1, and a `loss` of 1 is a partition.
#[repr(C)]
pub struct mlx5d_impairment {
    /// `sizeof` this struct.
    pub size: usize,
    pub delay_ns: u64,
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    /// The longest that a reordered packet is held back.
    pub reordering_ns: u64,
}

pub const MLX5D_QUEUES_CQ: u32 = 0;
/// Frame queues and the lines of feeds too.
pub const MLX5D_QUEUES_QP: u32 = 1;
pub const MLX5D_QUEUES_SRQ: u32 = 2;

/// Where a queue lies in this process, for a test that reads the driver's bytes. What it lacks is 0.
#[repr(C)]
pub struct mlx5d_queue_memory {
    /// Of CQEs, or of receive WQEs.
    pub ring: usize,
    pub send_ring: usize,
    pub doorbell_record: usize,
    pub uar: usize,
    pub entries: u32,
    pub stride: u32,
    pub send_entries: u32,
    pub number: u32,
    pub user_index: u32,
}

impl mlx5d_queue_memory {
    fn of(memory: &QueueMemory) -> Self {
        Self {
            ring: memory.ring.map_or(0, |ring| ring.address),
            send_ring: memory.send_ring.map_or(0, |ring| ring.address),
            doorbell_record: memory.record.unwrap_or(0),
            uar: memory.uar.unwrap_or(0),
            entries: memory.ring.map_or(0, |ring| ring.entries as u32),
            stride: memory.ring.map_or(0, |ring| ring.stride as u32),
            send_entries: memory.send_ring.map_or(0, |ring| ring.entries as u32),
            number: memory.number,
            user_index: memory.user_index.unwrap_or(0),
        }
    }
}

fn probability(value: f64) -> Outcome<f64> {
    match (0.0..=1.0).contains(&value) {
        true => Ok(value),
        false => Err(invalid(format_args!(
            "a probability is from 0 to 1, not {value}"
        ))),
    }
}

/// Creates a fabric of one of the kinds `MLX5D_FABRIC_*`. Only a stepped one uses `seed`.
///
/// Memory: the caller closes `*fabric`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_create(
    kind: u32,
    seed: u64,
    fabric: Option<&mut *mut mlx5d_fabric>,
) -> mlx5d_status {
    guard(|| {
        cleared!(fabric);
        *fabric = handle(mlx5d_fabric(match kind {
            MLX5D_FABRIC_RUNNING => Fabric::new(),
            MLX5D_FABRIC_STEPPED => {
                let fabric = Fabric::stepped(seed);
                // The cards' counters start at 0, which in this API stands for no stamp.
                fabric.advance(Duration::from_micros(1));
                fabric
            }
            MLX5D_FABRIC_NULL => Fabric::null(),
            other => return Err(unknown("kind", other)),
        }));
        Ok(())
    })
}

/// Does one small piece of work, such as one packet, and says whether there was any.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_step(
    fabric: Option<&mlx5d_fabric>,
    worked: Option<&mut bool>,
) -> mlx5d_status {
    guard(|| {
        given!(fabric, worked);
        *worked = fabric.0.step();
        Ok(())
    })
}

/// Works until nothing is left to do.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_run(fabric: Option<&mlx5d_fabric>) -> mlx5d_status {
    guard(|| {
        given!(fabric);
        fabric.0.run_until_idle();
        Ok(())
    })
}

/// Lets time pass, with the work that falls due.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_advance(fabric: Option<&mlx5d_fabric>, nanos: u64) -> mlx5d_status {
    guard(|| {
        given!(fabric);
        fabric.0.advance(Duration::from_nanos(nanos));
        Ok(())
    })
}

/// Makes the `nth` kernel command from now fail with that errno.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_fail_command(
    fabric: Option<&mlx5d_fabric>,
    nth: u64,
    error_number: i32,
) -> mlx5d_status {
    guard(|| {
        given!(fabric);
        fabric.0.fail_command(nth, error_number);
        Ok(())
    })
}

/// For the end of a test. It fails if a rule of the card has been broken, or if any device or queue
/// is still open.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_check(fabric: Option<&mlx5d_fabric>) -> mlx5d_status {
    guard(|| {
        given!(fabric);
        let (violations, live) = (fabric.0.violations(), fabric.0.live_objects());
        if !violations.is_empty() {
            return Err(invalid(format_args!(
                "the card's rules were broken: {violations:?}"
            )));
        }
        if live != LiveObjects::default() {
            return Err(invalid(format_args!("objects are still open: {live:?}")));
        }
        Ok(())
    })
}

/// Closes it. Its cards go on. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_fabric_close(fabric: Option<Box<mlx5d_fabric>>) -> mlx5d_status {
    close(fabric)
}

/// Plugs in a card: `"roce"`, `"ib"`, `"cx4lx"`, `"cx5"`, `"cx6dx"`, `"cx6-ib"` or `"vf"`. The
/// first is on interface `sim0` at 192.0.2.1, the next on `sim1` at 192.0.2.2, and so on.
///
/// Memory: the caller closes `*card`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_card_add(
    fabric: Option<&mlx5d_fabric>,
    profile: *const c_char,
    card: Option<&mut *mut mlx5d_card>,
) -> mlx5d_status {
    guard(|| {
        cleared!(card);
        given!(fabric);
        // SAFETY: the string ends in a NUL (rule 1).
        let profile: Profile = unsafe { text(profile, "profile") }?
            .parse()
            .map_err(invalid)?;
        *card = handle(mlx5d_card {
            card: fabric.0.add_card(profile),
            frames: VecDeque::new(),
        });
        Ok(())
    })
}

/// Opens a software card as a device. The library never does this by itself.
///
/// Memory: the caller closes `*device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_card_open(
    card: Option<&mlx5d_card>,
    device: Option<&mut *mut mlx5d_device>,
) -> mlx5d_status {
    guard(|| {
        cleared!(device);
        given!(card);
        *device = handle(mlx5d_device(Device::open_sim(&card.card)?));
        Ok(())
    })
}

/// Injects one of `MLX5D_FAULT_*`. Only `LOSE_PACKETS` and `RECEIVER_NOT_READY` use `times`.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_card_inject(
    card: Option<&mlx5d_card>,
    fault: u32,
    times: u32,
) -> mlx5d_status {
    guard(|| {
        given!(card);
        let fault = match fault {
            MLX5D_FAULT_LINK_DOWN => Fault::LinkDown,
            MLX5D_FAULT_LINK_UP => Fault::LinkUp,
            MLX5D_FAULT_SILENCE => Fault::Silence,
            MLX5D_FAULT_POWER_LOSS => Fault::PowerLoss,
            MLX5D_FAULT_LOSE_PACKETS => Fault::LosePackets { times },
            MLX5D_FAULT_RECEIVER_NOT_READY => Fault::ReceiverNotReady { times },
            MLX5D_FAULT_RETRIES_EXHAUSTED => Fault::RetriesExhausted,
            MLX5D_FAULT_REMOTE_ACCESS => Fault::RemoteAccessError,
            MLX5D_FAULT_LOCAL_PROTECTION => Fault::LocalProtectionError,
            MLX5D_FAULT_UNACKNOWLEDGED_WRITE => Fault::UnacknowledgedWrite,
            MLX5D_FAULT_TORN_WRITE => Fault::TornWrite,
            MLX5D_FAULT_QP_FATAL => Fault::QpFatal(None),
            MLX5D_FAULT_CQ_ERROR => Fault::CqError(None),
            MLX5D_FAULT_REMOVAL => Fault::Removal,
            other => return Err(unknown("fault", other)),
        };
        card.card.inject(fault).map_err(invalid)
    })
}

/// Sets what is wrong with the path from one card to another, in that direction. NULL mends it.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_card_impair(
    card: Option<&mlx5d_card>,
    to: Option<&mlx5d_card>,
    impairment: *const mlx5d_impairment,
) -> mlx5d_status {
    guard(|| {
        given!(card, to);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(impairment) }?;
        if card.card.fabric() != to.card.fabric() {
            return Err(invalid("the two cards are on different fabrics"));
        }
        let impairment = Impairment::none()
            .delay(Duration::from_nanos(given.delay_ns))
            .loss(probability(given.loss)?)
            .duplication(probability(given.duplication)?)
            .reordering(
                probability(given.reordering)?,
                Duration::from_nanos(given.reordering_ns),
            );
        card.card.impair_path_to(&to.card, impairment);
        Ok(())
    })
}

/// Makes a frame arrive from the wire, without its check sequence.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_card_inject_frame(
    card: Option<&mlx5d_card>,
    frame: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(card);
        // SAFETY: the array is as long as its count says (rule 1).
        let frame = unsafe { slice(frame.cast(), len, "frame") }?;
        card.card.inject_frame(frame);
        Ok(())
    })
}

/// Starts or stops keeping the frames that the card sends.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_card_capture(card: Option<&mlx5d_card>, capture: bool) -> mlx5d_status {
    guard(|| {
        given!(card);
        card.card.capture_frames(capture);
        Ok(())
    })
}

/// Takes the oldest captured frame, or sets `*len` to 0. One that does not fit is an error, and
/// stays.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `card`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_card_take_frame(
    card: Option<&mut mlx5d_card>,
    frame: *mut c_void,
    capacity: usize,
    len: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(card, len);
        // SAFETY: the array is as long as its count says (rule 1).
        let into = unsafe { slice_mut(frame.cast(), capacity, "frame") }?;
        card.frames.extend(card.card.take_frames());
        let oldest = card.frames.front().map_or(&[][..], Vec::as_slice);
        *len = oldest.len();
        copy_out(oldest, into)?;
        card.frames.pop_front();
        Ok(())
    })
}

/// Describes up to `capacity` queues of one of the kinds `MLX5D_QUEUES_*`, by ascending number, and
/// sets `*count` to how many there are.
///
/// Memory: the rings stay the library's.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_card_queues(
    card: Option<&mlx5d_card>,
    kind: u32,
    queues: *mut mlx5d_queue_memory,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(card, count);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut queues = unsafe { Array::new(queues, capacity, size, "`queues`") }?;
        let live = match kind {
            MLX5D_QUEUES_CQ => card.card.cqs(),
            MLX5D_QUEUES_QP => card.card.qps(),
            MLX5D_QUEUES_SRQ => card.card.srqs(),
            other => return Err(unknown("kind", other)),
        };
        for (index, memory) in live.iter().take(capacity).enumerate() {
            queues.write(index, mlx5d_queue_memory::of(memory));
        }
        *count = live.len();
        Ok(())
    })
}

/// Closes it. Devices that were opened on it go on. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_card_close(card: Option<Box<mlx5d_card>>) -> mlx5d_status {
    close(card)
}
