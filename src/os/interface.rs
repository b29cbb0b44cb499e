//! The card's network interfaces.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::namespace::Namespace;
use super::sysfs::{entries, read};
use crate::types::{DeviceInfo, Error, Result};

/// An interface whose frames pass through the card.
pub(crate) struct Interface {
    /// An embedded card's is unknown to the kernel.
    pub(crate) index: Option<u32>,
    pub(crate) vlan: Option<u16>,
    pub(crate) mtu: usize,
}

impl Interface {
    const OPERATION: &str = "use a network interface";

    /// Finds `asked` among the interfaces of the device that `info` describes.
    pub(crate) fn find(info: &DeviceInfo, asked: &str) -> Result<Interface> {
        let names = &info.interfaces;
        let asked = asked.trim();
        let exact = names.iter().find(|name| *name == asked);
        let name = exact.or_else(|| names.iter().find(|name| name.eq_ignore_ascii_case(asked)));
        let name = name.ok_or_else(|| {
            let reason = format!(
                "{asked:?} is not one of {}'s in this network namespace, which are {names:?}",
                info.name
            );
            Error::invalid(Interface::OPERATION, "the interface", reason)
        })?;
        if info.is_embedded() {
            return Ok(Interface {
                index: None,
                vlan: None,
                mtu: libc::ETH_DATA_LEN as usize,
            });
        }
        let failed = |errno| Error::kernel("look up the interface", errno);
        let here = Namespace::current()?;
        let index = here.index(name).ok_or_else(|| failed(Errno::ENODEV))?;
        // Asking the kernel loads its VLAN module, so ask only where sysfs does not rule one out.
        let directory = Path::new("/sys/class/net").join(name);
        let uevent = read(&directory.join("uevent"))?.unwrap_or_default();
        let may_be_vlan =
            uevent.lines().any(|line| line == "DEVTYPE=vlan") || !here.shows_in(&directory)?;
        let vlan = match may_be_vlan.then(|| vlan_id(name)).transpose() {
            Err(Errno::EINVAL | Errno::ENOPKG) => None,
            other => other.map_err(failed)?,
        };
        Ok(Interface {
            index: Some(index),
            vlan,
            mtu: mtu(name).map_err(failed)?,
        })
    }
}

/// A function's interfaces and all that are stacked on them, as far as the caller has them.
/// `directory` is `/sys/class/net`, which may show another namespace.
pub(crate) fn with_uppers(
    directory: &Path,
    mut names: Vec<String>,
    is_here: impl Fn(&Path) -> Result<bool>,
) -> Result<Vec<String>> {
    let (mut visited, mut here) = (0, Vec::new());
    let mut seen: HashSet<_> = names.iter().cloned().collect();
    while let Some(name) = names.get(visited) {
        let directory = directory.join(name);
        if is_here(&directory)? {
            here.push(name.clone());
        }
        for link in entries(&directory)? {
            if let Some(upper) = link.strip_prefix("upper_")
                && seen.insert(upper.to_owned())
            {
                names.push(upper.to_owned());
            }
        }
        visited += 1;
    }
    Ok(here)
}

/// `/proc/net/vlan` is for root alone, and sysfs does not have the id.
fn vlan_id(name: &str) -> Result<u16, Errno> {
    /// `struct vlan_ioctl_args` of `linux/if_vlan.h`.
    #[derive(Default)]
    #[repr(C)]
    struct VlanCall {
        command: i32,
        device: [u8; 24],
        id: i32,
        rest: [u8; 22],
    }
    const SIOCGIFVLAN: u32 = 0x8982;
    const GET_VLAN_VID_CMD: i32 = 9;
    let mut call = VlanCall {
        command: GET_VLAN_VID_CMD,
        ..VlanCall::default()
    };
    // The kernel gave the name, so it has at most 15 bytes.
    call.device[..name.len()].copy_from_slice(name.as_bytes());
    let socket = udp_socket(AddressFamily::Inet)?;
    // SAFETY: the call reads and writes one such struct.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGIFVLAN as _, &raw mut call) })?;
    Ok(call.id as u16)
}

pub(super) fn udp_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)
}

/// The interface's MTU, which leaves out the Ethernet header.
fn mtu(name: &str) -> Result<usize, Errno> {
    // SAFETY: the struct holds only integers and pointers, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    // The kernel gave the name, so it has at most 15 bytes and a zero follows it.
    (request.ifr_name.iter_mut().zip(name.bytes())).for_each(|(to, from)| *to = from as _);
    let socket = udp_socket(AddressFamily::Inet)?;
    // SAFETY: the call reads and writes one such struct, and leaves the MTU in that field.
    unsafe {
        Errno::result(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCGIFMTU as _,
            &raw mut request,
        ))?;
        Ok(request.ifr_ifru.ifru_mtu as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn finds_a_vlan_on_a_bond_once_and_no_stranger() {
        let root = tempfile::tempdir().unwrap();
        for link in [
            "ens1/upper_bond0",
            "ens2/upper_bond0",
            "bond0/lower_ens1",
            "bond0/upper_bond0.7",
            "eth0/upper_eth0.9",
        ] {
            fs::create_dir_all(root.path().join(link)).unwrap();
        }
        let own = || vec!["ens1".into(), "ens2".into()];
        let all = with_uppers(root.path(), own(), |_| Ok(true)).unwrap();
        assert_eq!(all, ["ens1", "ens2", "bond0", "bond0.7"]);
        let here = with_uppers(root.path(), own(), |it| Ok(it.ends_with("bond0.7"))).unwrap();
        assert_eq!(here, ["bond0.7"]);
    }
}
