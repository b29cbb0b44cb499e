//! The interfaces of the calling thread's network namespace.
//!
//! A card's GID table holds the addresses of every namespace, and sysfs shows the namespace of
//! whoever mounted it. Names and indices repeat from one namespace to the next, so only an address
//! tells whose an entry is.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use nix::ifaddrs::getifaddrs;

use super::sysfs::read;
use crate::types::{Error, Gid, MacAddress, Result};

#[derive(Debug, Default)]
struct Link {
    index: u32,
    /// The first six bytes of its hardware address.
    mac: Option<[u8; 6]>,
    /// Every GID that the kernel could have made for it.
    gids: Vec<Gid>,
}

/// The interfaces as they were when it was made, by name.
#[derive(Debug, Default)]
pub(crate) struct Namespace(HashMap<String, Link>);

impl Namespace {
    pub(crate) fn current() -> Result<Self> {
        let records = getifaddrs()
            .map_err(|errno| Error::kernel("list the network interfaces by netlink", errno))?;
        let mut links = HashMap::<_, Link>::new();
        for record in records {
            let Some(address) = record.address else {
                continue;
            };
            // An IPv4 address goes by its label, such as `eth0:1`.
            let name = record.interface_name.split(':').next().unwrap_or_default();
            let link = links.entry(name.to_owned()).or_default();
            if let Some(hardware) = address.as_link_addr() {
                link.index = hardware.ifindex() as u32;
                link.mac = hardware.addr();
                link.gids.extend(link.mac.map(default_gid));
            }
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            let v6 = address.as_sockaddr_in6().map(|it| IpAddr::from(it.ip()));
            link.gids.extend(v4.or(v6).map(Gid::from));
        }
        Ok(Self(links))
    }

    pub(crate) fn index(&self, name: &str) -> Option<u32> {
        self.0.get(name).map(|link| link.index)
    }

    /// The interface that has that address.
    pub(crate) fn holder_of(&self, address: IpAddr) -> Option<u32> {
        let link = self
            .0
            .values()
            .find(|it| it.gids.contains(&address.into()))?;
        Some(link.index)
    }

    /// Whether this directory of `/sys/class/net` is that of an interface here, and not a namesake's.
    pub(crate) fn shows_in(&self, directory: &Path) -> Result<bool> {
        let name = directory.file_name().and_then(|name| name.to_str());
        let Some(link) = name.and_then(|name| self.0.get(name)) else {
            return Ok(false);
        };
        let mac = link.mac.map(|mac| MacAddress::new(mac).to_string());
        Ok(
            read(&directory.join("ifindex"))? == Some(link.index.to_string())
                && read(&directory.join("address"))?
                    .is_some_and(|address| address.starts_with(&mac.unwrap_or_default())),
        )
    }

    /// Whether a GID that the kernel lists under this interface name is this namespace's.
    pub(crate) fn owns(&self, name: &str, gid: Gid) -> bool {
        self.0
            .get(name)
            .is_some_and(|link| link.gids.contains(&gid))
    }
}

/// The link-local GID that a port has even with no IP address: its MAC address as an EUI-64.
fn default_gid([a, b, c, d, e, f]: [u8; 6]) -> Gid {
    Gid::new([
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 2,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_owned_only_under_its_own_interface() {
        let here = Namespace::current().unwrap();
        let gid = |text: &str| text.parse().unwrap();
        assert_eq!(here.index("lo"), Some(1));
        assert!(here.owns("lo", gid("127.0.0.1")));
        assert!(here.owns("lo", gid("fe80::200:ff:fe00:0")));
        assert!(!here.owns("lo", gid("192.0.2.1")));
        assert!(!here.owns("no such name", gid("127.0.0.1")));
    }

    #[test]
    fn a_namesake_in_another_namespaces_sysfs_is_not_ours() {
        let (here, sysfs) = (Namespace::current().unwrap(), tempfile::tempdir().unwrap());
        let directory = sysfs.path().join("lo");
        std::fs::create_dir(&directory).unwrap();
        for (index, address, ours) in [
            ("1", "00:00:00:00:00:00", true),
            ("2", "00:00:00:00:00:00", false),
            ("1", "02:00:5e:10:00:01", false),
        ] {
            std::fs::write(directory.join("ifindex"), index).unwrap();
            std::fs::write(directory.join("address"), address).unwrap();
            assert_eq!(here.shows_in(&directory), Ok(ours), "{index} {address}");
        }
    }
}
