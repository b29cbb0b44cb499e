//! Devices and protection domains.

use std::ffi::c_char;
use std::os::fd::{AsFd, AsRawFd};

use mlx5_direct::{
    AsyncEvent, Device, DeviceInfo, LinkLayer, PortNumber, PortState, ProtectionDomain,
};

use crate::arguments::{Array, close, fill_in, fixed, handle, narrow, text};
use crate::status::{Outcome, guard, mlx5d_status};

/// An open card.
pub struct mlx5d_device(pub(crate) Device);

/// A protection domain: a queue pair can use only the memory of its own.
pub struct mlx5d_pd(pub(crate) ProtectionDomain);

/// What is known of a device without opening it.
#[repr(C)]
pub struct mlx5d_device_info {
    pub name: [c_char; 64],
    pub firmware: [c_char; 64],
    /// Its PCI address, or empty.
    pub bus_address: [c_char; 32],
    /// Its first network interface, or empty.
    pub interface_name: [c_char; 32],
    pub guid: u64,
    /// -1 if it has none.
    pub numa_node: i32,
    pub is_simulated: bool,
}

impl mlx5d_device_info {
    fn of(info: &DeviceInfo) -> Self {
        Self {
            name: fixed(&info.name),
            firmware: fixed(&info.firmware),
            bus_address: fixed(info.bus_address.as_deref().unwrap_or_default()),
            interface_name: fixed(info.interfaces.first().map_or("", String::as_str)),
            guid: info.guid.get(),
            numa_node: info.numa_node.map_or(-1, u32::cast_signed),
            is_simulated: info.is_simulated(),
        }
    }
}

/// A port as it was when queried.
#[repr(C)]
pub struct mlx5d_port_info {
    pub mtu_bytes: u32,
    pub megabits_per_second: u32,
    pub is_active: bool,
    pub is_ethernet: bool,
}

/// There is no event.
pub const MLX5D_EVENT_NONE: u32 = 0;
/// The device, one of its queues, or a feed's line has failed.
pub const MLX5D_EVENT_FAILED: u32 = 1;
pub const MLX5D_EVENT_LINK_UP: u32 = 2;
pub const MLX5D_EVENT_LINK_DOWN: u32 = 3;
pub const MLX5D_EVENT_ESTABLISHED: u32 = 4;
pub const MLX5D_EVENT_DISCONNECTED: u32 = 5;
pub const MLX5D_EVENT_ADDRESS_CHANGED: u32 = 6;
/// An event that this API has no name for.
pub const MLX5D_EVENT_OTHER: u32 = 7;

/// Zero is the first port.
pub(crate) fn port_number(port: u32) -> Outcome<PortNumber> {
    Ok(PortNumber::new(narrow(port.max(1), "port")?))
}

/// Describes up to `capacity` devices, and sets `*count` to how many there are. If there is none it
/// fails, and says what is missing.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_list(
    infos: *mut mlx5d_device_info,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(count);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut infos = unsafe { Array::new(infos, capacity, size, "`infos`") }?;
        *count = 0;
        let devices = Device::list()?;
        for (index, info) in devices.iter().take(capacity).enumerate() {
            infos.write(index, mlx5d_device_info::of(info));
        }
        *count = devices.len();
        Ok(())
    })
}

/// Opens a device by its name (`mlx5_0`), PCI address, node or network interface.
///
/// Memory: the caller closes `*device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_open(
    name: *const c_char,
    device: Option<&mut *mut mlx5d_device>,
) -> mlx5d_status {
    guard(|| {
        cleared!(device);
        // SAFETY: the string ends in a NUL (rule 1).
        let name = unsafe { text(name, "name") }?;
        *device = handle(mlx5d_device(Device::open(name)?));
        Ok(())
    })
}

/// Describes an open device.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_describe(
    device: Option<&mlx5d_device>,
    info: *mut mlx5d_device_info,
    size: usize,
) -> mlx5d_status {
    guard(|| {
        given!(device);
        // SAFETY: the struct is `size` bytes long (rule 1).
        unsafe { fill_in(info, size, mlx5d_device_info::of(device.0.info())) }
    })
}

/// Queries a port. Most devices have only port 1.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_device_port(
    device: Option<&mlx5d_device>,
    port: u32,
    info: *mut mlx5d_port_info,
    size: usize,
) -> mlx5d_status {
    guard(|| {
        given!(device);
        let port = device.0.port(port_number(port)?)?;
        let port = mlx5d_port_info {
            mtu_bytes: port.active_mtu.bytes(),
            megabits_per_second: port.megabits_per_second,
            is_active: port.state == PortState::Active,
            is_ethernet: port.link_layer == LinkLayer::Ethernet,
        };
        // SAFETY: the struct is `size` bytes long (rule 1).
        unsafe { fill_in(info, size, port) }
    })
}

/// Fails once the device has been removed or has failed.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_check(device: Option<&mlx5d_device>) -> mlx5d_status {
    guard(|| {
        given!(device);
        Ok(device.0.check_health()?)
    })
}

/// Gives the next `MLX5D_EVENT_*`, without waiting. After `MLX5D_EVENT_FAILED`, the `_check` calls
/// say what failed and why.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_next_event(
    device: Option<&mlx5d_device>,
    event: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(device, event);
        use AsyncEvent::*;
        *event = match device.0.next_event()? {
            None => MLX5D_EVENT_NONE,
            Some(
                DeviceFatal | CqError(_) | SrqError(_) | QpFatal(_) | QpRequestError(_)
                | QpAccessError(_),
            ) => MLX5D_EVENT_FAILED,
            Some(PortActive(_)) => MLX5D_EVENT_LINK_UP,
            Some(PortDown(_)) => MLX5D_EVENT_LINK_DOWN,
            Some(GidsChanged(_) | LidChanged(_)) => MLX5D_EVENT_ADDRESS_CHANGED,
            Some(_) => MLX5D_EVENT_OTHER,
        };
        Ok(())
    })
}

/// Gives a descriptor that is readable when the device has an event.
///
/// Memory: the descriptor stays the library's.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_fd(
    device: Option<&mlx5d_device>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(device, fd);
        *fd = device.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Closes it. What was made from it stays usable. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_device_close(device: Option<Box<mlx5d_device>>) -> mlx5d_status {
    close(device)
}

/// Creates a protection domain.
///
/// Memory: the caller closes `*pd`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_create(
    device: Option<&mlx5d_device>,
    pd: Option<&mut *mut mlx5d_pd>,
) -> mlx5d_status {
    guard(|| {
        cleared!(pd);
        given!(device);
        *pd = handle(mlx5d_pd(device.0.create_pd()?));
        Ok(())
    })
}

/// Gives a new handle to the domain's device.
///
/// Memory: the caller closes `*device`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_device(
    pd: Option<&mlx5d_pd>,
    device: Option<&mut *mut mlx5d_device>,
) -> mlx5d_status {
    guard(|| {
        cleared!(device);
        given!(pd);
        *device = handle(mlx5d_device(pd.0.device().clone()));
        Ok(())
    })
}

/// Closes it. What was made from it stays usable. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_pd_close(pd: Option<Box<mlx5d_pd>>) -> mlx5d_status {
    close(pd)
}
