//! The card's clock.

use mlx5_direct::{Clock, Timestamp};

use crate::arguments::{close, handle};
use crate::device::mlx5d_device;
use crate::status::{guard, invalid, mlx5d_status};

/// Reads a card's PTP clock and converts its timestamps, with no system call.
pub struct mlx5d_clock(Clock);

/// Maps a device's clock.
///
/// Memory: the caller closes `*clock`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_clock_open(
    device: Option<&mlx5d_device>,
    clock: Option<&mut *mut mlx5d_clock>,
) -> mlx5d_status {
    guard(|| {
        cleared!(clock);
        given!(device);
        *clock = handle(mlx5d_clock(device.0.clock()?));
        Ok(())
    })
}

/// Gives the card's time, which under `ptp4l` is usually TAI. It costs three reads across PCIe.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_clock_now(
    clock: Option<&mlx5d_clock>,
    nanos: Option<&mut u64>,
) -> mlx5d_status {
    guard(|| {
        given!(clock, nanos);
        *nanos = clock.0.now()?.as_nanos();
        Ok(())
    })
}

/// Converts the `timestamp` of one of this card's completions or packets. It refuses 0, which
/// stands for no stamp.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_clock_time(
    clock: Option<&mlx5d_clock>,
    timestamp: u64,
    nanos: Option<&mut u64>,
) -> mlx5d_status {
    guard(|| {
        given!(clock, nanos);
        if timestamp == 0 {
            return Err(invalid(
                "there is no stamp: the request failed or had no CQE of its own, or the frame's CQE was compressed",
            ));
        }
        *nanos = clock.0.time(Timestamp::from_ticks(timestamp)).as_nanos();
        Ok(())
    })
}

/// Closes it. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_clock_close(clock: Option<Box<mlx5d_clock>>) -> mlx5d_status {
    close(clock)
}
