//! The card's network interfaces, and the kernel's membership of multicast groups on them.
#![allow(unsafe_code)]

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::entries;
use crate::types::error::errno_of;
use crate::types::{DeviceInfo, Error, Result};

const INTERFACES: &str = "/sys/class/net";

/// An interface whose frames pass through the card.
pub(crate) struct Interface {
    /// An embedded card's is unknown to the kernel.
    index: Option<u32>,
    pub(crate) vlan: Option<u16>,
}

/// A socket that has joined a group. It has no port, so no datagram is ever queued on it.
#[derive(Debug)]
pub(crate) struct GroupMembership {
    _socket: Option<UdpSocket>,
}

impl Interface {
    /// Finds `asked` among the interfaces of the device that `info` describes, and those above them.
    pub(crate) fn find(info: &DeviceInfo, asked: &str) -> Result<Interface> {
        let is_real = info.node.is_some();
        let names = if is_real {
            with_uppers(Path::new(INTERFACES), info.interfaces.clone())
        } else {
            info.interfaces.clone()
        };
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
        let look_up = || {
            Ok(Interface {
                index: is_real.then(|| if_nametoindex(name.as_str())).transpose()?,
                vlan: (is_real && is_vlan(name))
                    .then(|| vlan_id(name))
                    .transpose()?,
            })
        };
        look_up().map_err(|errno| Error::kernel("look up the interface", errno))
    }
}

/// `names`, and every interface that is stacked on one of them.
fn with_uppers(directory: &Path, mut names: Vec<String>) -> Vec<String> {
    let mut visited = 0;
    while let Some(name) = names.get(visited) {
        for link in entries(&directory.join(name)) {
            if let Some(upper) = link.strip_prefix("upper_")
                && !names.iter().any(|known| known == upper)
            {
                names.push(upper.to_owned());
            }
        }
        visited += 1;
    }
    names
}

fn is_vlan(name: &str) -> bool {
    fs::read_to_string(Path::new(INTERFACES).join(name).join("uevent"))
        .is_ok_and(|text| text.lines().any(|line| line == "DEVTYPE=vlan"))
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

fn udp_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)
}

impl Interface {
    pub(crate) const OPERATION: &str = "subscribe to a multicast group";

    pub(crate) fn join(&self, group: IpAddr) -> Result<GroupMembership> {
        let join = |index| match group {
            IpAddr::V4(group) => join_v4(group, index),
            IpAddr::V6(group) => {
                let socket = UdpSocket::from(udp_socket(AddressFamily::Inet6)?);
                let joined = socket.join_multicast_v6(&group, index);
                joined.map(|()| socket).map_err(|error| errno_of(&error))
            }
        };
        let socket = self.index.map(join).transpose();
        Ok(GroupMembership {
            _socket: socket.map_err(|errno| Error::kernel(Self::OPERATION, errno))?,
        })
    }
}

/// The standard library names an IPv4 interface by its address, and a feed's port may have none.
fn join_v4(group: Ipv4Addr, index: u32) -> Result<UdpSocket, Errno> {
    let socket = udp_socket(AddressFamily::Inet)?;
    let address = |address: Ipv4Addr| libc::in_addr {
        s_addr: address.to_bits().to_be(),
    };
    let request = libc::ip_mreqn {
        imr_multiaddr: address(group),
        imr_address: address(Ipv4Addr::UNSPECIFIED),
        imr_ifindex: index as i32,
    };
    // SAFETY: the option reads one such struct.
    Errno::result(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            libc::IP_ADD_MEMBERSHIP,
            (&raw const request).cast(),
            size_of_val(&request) as libc::socklen_t,
        )
    })?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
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
        assert_eq!(
            with_uppers(root.path(), vec!["ens1".into(), "ens2".into()]),
            ["ens1", "ens2", "bond0", "bond0.7"]
        );
    }
}
