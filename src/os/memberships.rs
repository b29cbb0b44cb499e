//! The kernel's membership of multicast groups, for which it speaks IGMP and MLD.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{mem, ptr};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage};

use super::interface::{Interface, udp_socket};
use crate::types::{Error, Result};

pub(crate) const OPERATION: &str = "subscribe to a multicast group";

/// A group, from one source or from any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Channel {
    pub(crate) group: IpAddr,
    pub(crate) source: Option<IpAddr>,
}

impl Channel {
    pub(crate) fn new(group: IpAddr, source: Option<IpAddr>) -> Result<Self> {
        let (group, source) = (group.to_canonical(), source.map(|it| it.to_canonical()));
        if !group.is_multicast() {
            let reason = format!("{group} is not multicast: use `create_flow` for unicast");
            return Err(Error::invalid(OPERATION, "the group", reason));
        }
        if let Some(source) = source
            && (source.is_multicast()
                || source.is_unspecified()
                || source.is_ipv4() != group.is_ipv4())
        {
            let reason = format!("{source} is not a host's address that could send to {group}");
            return Err(Error::invalid(OPERATION, "the source", reason));
        }
        Ok(Self { group, source })
    }
}

/// It has no port, so no datagram is ever queued on it.
#[derive(Debug)]
struct Socket {
    fd: OwnedFd,
    /// Each is joined once, since naming a source would narrow a join for any source.
    groups: HashSet<IpAddr>,
}

#[derive(Debug)]
struct Joined {
    socket: usize,
    users: usize,
}

/// Joins on one interface, packed into as few sockets as the kernel's limits allow.
#[derive(Debug, Default)]
pub(crate) struct Memberships {
    /// An embedded card has no interface, and joins nothing.
    interface: Option<u32>,
    sockets: Vec<Socket>,
    /// The sockets that may have room, for IPv4 and for IPv6.
    open: [BTreeSet<usize>; 2],
    joined: HashMap<Channel, Joined>,
}

impl Memberships {
    pub(crate) fn on(interface: &Interface) -> Self {
        Self {
            interface: interface.index,
            ..Self::default()
        }
    }

    /// Each join needs a [`leave`](Self::leave) of its own.
    pub(crate) fn join(&mut self, channel: Channel) -> Result<()> {
        if let Some(joined) = self.joined.get_mut(&channel) {
            joined.users += 1;
        } else if let Some(interface) = self.interface {
            let socket = self
                .place(interface, channel)
                .map_err(|errno| Error::kernel(OPERATION, errno))?;
            self.sockets[socket].groups.insert(channel.group);
            self.joined.insert(channel, Joined { socket, users: 1 });
        }
        Ok(())
    }

    /// Joins on a socket that has room, and says which.
    fn place(&mut self, interface: u32, channel: Channel) -> Result<usize, Errno> {
        let option = match channel.source {
            Some(_) => libc::MCAST_JOIN_SOURCE_GROUP,
            None => libc::MCAST_JOIN_GROUP,
        };
        let open = &mut self.open[usize::from(channel.group.is_ipv6())];
        while let Some(&index) = open
            .iter()
            .find(|&&it| !self.sockets[it].groups.contains(&channel.group))
        {
            match set_option(&self.sockets[index].fd, option, interface, channel) {
                // `igmp_max_memberships` or `optmem_max`.
                Err(Errno::ENOBUFS | Errno::ENOMEM) => open.remove(&index),
                other => return other.map(|()| index),
            };
        }
        let fd = udp_socket(match channel.group {
            IpAddr::V4(_) => AddressFamily::Inet,
            IpAddr::V6(_) => AddressFamily::Inet6,
        })?;
        set_option(&fd, option, interface, channel)?;
        open.insert(self.sockets.len());
        self.sockets.push(Socket {
            fd,
            groups: HashSet::new(),
        });
        Ok(self.sockets.len() - 1)
    }

    pub(crate) fn leave(&mut self, channel: Channel) -> Result<()> {
        let (Some(interface), Some(joined)) = (self.interface, self.joined.get_mut(&channel))
        else {
            return Ok(());
        };
        joined.users -= 1;
        if joined.users != 0 {
            return Ok(());
        }
        let index = joined.socket;
        self.joined.remove(&channel);
        self.open[usize::from(channel.group.is_ipv6())].insert(index);
        let socket = &mut self.sockets[index];
        socket.groups.remove(&channel.group);
        set_option(&socket.fd, libc::MCAST_LEAVE_GROUP, interface, channel)
            .map_err(|errno| Error::kernel("leave a multicast group", errno))
    }
}

/// These options name an interface by its index, so a feed's port needs no address.
fn set_option(
    socket: &OwnedFd,
    option: i32,
    interface: u32,
    channel: Channel,
) -> Result<(), Errno> {
    let storage = |ip: Option<IpAddr>| {
        // SAFETY: the struct holds only integers, for which zeros are valid.
        let mut storage: libc::sockaddr_storage = unsafe { mem::zeroed() };
        if let Some(address) = ip.map(|ip| SockaddrStorage::from(SocketAddr::new(ip, 0))) {
            let (from, to) = (address.as_ptr().cast::<u8>(), (&raw mut storage).cast());
            // SAFETY: the address has that many bytes, and the storage holds any address.
            unsafe { ptr::copy_nonoverlapping(from, to, address.len() as usize) };
        }
        storage
    };
    // A `group_req` is the start of one of these.
    let request = libc::group_source_req {
        gsr_interface: interface,
        gsr_group: storage(Some(channel.group)),
        gsr_source: storage(channel.source),
    };
    let len = match option {
        libc::MCAST_JOIN_SOURCE_GROUP => size_of::<libc::group_source_req>(),
        _ => size_of::<libc::group_req>(),
    };
    let level = match channel.group {
        IpAddr::V4(_) => libc::IPPROTO_IP,
        IpAddr::V6(_) => libc::IPPROTO_IPV6,
    };
    let request = (&raw const request).cast();
    // SAFETY: the kernel reads `len` bytes, which the request has.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, request, len as _) })
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_share_sockets_and_a_source_narrows_no_other_join() {
        let mut all = Memberships {
            interface: Some(1),
            ..Memberships::default()
        };
        let channel = |n, source| Channel::new([233, 252, 0, n].into(), source).unwrap();
        let is_member = |n: u8| {
            let groups = std::fs::read_to_string("/proc/net/igmp").unwrap();
            groups.contains(&format!("{n:02X}00FCE9"))
        };
        (100..200).for_each(|n| all.join(channel(n, None)).unwrap());
        assert!(all.sockets.len() <= 5 && is_member(100) && is_member(199));

        let narrow = channel(199, Some([192, 0, 2, 9].into()));
        all.join(narrow).unwrap();
        assert_ne!(
            all.joined[&narrow].socket,
            all.joined[&channel(199, None)].socket
        );
        all.join(narrow).unwrap();
        for leaving in [channel(199, None), narrow, narrow] {
            assert!(is_member(199));
            all.leave(leaving).unwrap();
        }
        assert!(!is_member(199));
    }
}
