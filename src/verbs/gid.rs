//! Picks the GID that a QP sends from.

use std::convert::Infallible;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::types::{Error, Gid, GidEntry, GidIndex, GidType, PortNumber, Result};
use crate::uverbs_ioctl::Context;

/// Which of a port's GIDs to use.
///
/// It reads from text: `auto`, an index, an IP address, or else an interface's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidChoice {
    /// The port's own GID on InfiniBand. On RoCE, a routable v2 GID, IPv4 before IPv6; failing
    /// that, the port's link-local v1 GID, which reaches the same Ethernet segment. Only the
    /// addresses of the calling thread's network namespace count.
    #[default]
    Auto,
    /// This entry. On RoCE, indices change as addresses come and go.
    Index(GidIndex),
    /// The best GID of this network interface, such as a VLAN.
    Interface(String),
    /// The GID of this local address, as RoCE v2 where it exists as both versions.
    Address(IpAddr),
}

impl GidChoice {
    /// The entry of `table` that this choice means.
    ///
    /// # Errors
    /// If none fits. The error lists the entries that exist.
    pub fn pick<'a>(&self, table: &'a [GidEntry]) -> Result<&'a GidEntry> {
        let fitting = table.iter().filter(|entry| self.allows(entry));
        let best = fitting.min_by_key(|entry| {
            let is_v1 = entry.gid_type == GidType::RoceV1;
            let is_local = entry.gid_type != GidType::InfiniBand && entry.gid.is_link_local();
            // Every port has a link-local GID made from its MAC address. As v2 it works only if the
            // interface happens to have that IPv6 address; as v1 it needs none.
            let wants_v1 = is_local && !entry.gid.is_ipv4() && !matches!(self, Self::Address(_));
            (
                entry.foreign,
                is_local,
                is_v1 != wants_v1,
                !entry.gid.is_ipv4(),
                entry.index,
            )
        });
        best.ok_or_else(|| {
            let entries: Vec<_> = table.iter().map(GidEntry::to_string).collect();
            let reason = if entries.is_empty() {
                "is not there: the port has no GIDs; bring its interface up and give it an address"
                    .to_owned()
            } else if table.iter().all(|entry| entry.foreign) {
                format!(
                    "{self} is not there: this network namespace has no address on the card; give \
                     it one, or choose by index or address among {}",
                    entries.join(", ")
                )
            } else {
                format!("{self} is not there; the port has {}", entries.join(", "))
            };
            Error::invalid("choose a GID", "the GID", reason)
        })
    }

    /// Picks from a port's table as it is now.
    pub(crate) fn select(&self, context: &Context, port: PortNumber) -> Result<GidEntry> {
        let table = context.query_gid_table(port)?;
        if table.is_empty() && context.query_port(port)?.gid_table_len == 0 {
            let why = "it has no GID table, because it is in switchdev mode or has RoCE turned \
                       off; use a virtual function, or set devlink's `enable_roce`";
            return Err(Error::unsupported("RDMA on this port", why));
        }
        self.pick(&table).cloned()
    }

    fn allows(&self, entry: &GidEntry) -> bool {
        match self {
            Self::Auto => !entry.foreign,
            Self::Index(index) => entry.index == *index,
            Self::Interface(name) => entry
                .interface
                .as_ref()
                .is_some_and(|known| known.eq_ignore_ascii_case(name.trim())),
            Self::Address(ip) => entry.gid == Gid::from(*ip),
        }
    }
}

impl fmt::Display for GidChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Index(index) => index.fmt(f),
            Self::Interface(name) => f.pad(name),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}

impl FromStr for GidChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let text = text.trim();
        Ok(if text.is_empty() || text.eq_ignore_ascii_case("auto") {
            Self::Auto
        } else if let Ok(index) = text.parse() {
            Self::Index(GidIndex::new(index))
        } else if let Ok(gid) = text.parse::<Gid>() {
            Self::Address(gid.to_ip())
        } else {
            Self::Interface(text.to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Vec<GidEntry> {
        let addresses = [
            ("fe80::1", "eth0"),
            ("2001:db8::1", "eth0"),
            ("192.0.2.1", "eth0"),
            ("2001:db8:5::1", "eth0.5"),
        ];
        let entries = addresses
            .iter()
            .flat_map(|&row| [(row, GidType::RoceV1), (row, GidType::RoceV2)]);
        let entries = entries
            .zip(0..)
            .map(|(((ip, interface), gid_type), index)| GidEntry {
                port: PortNumber::FIRST,
                index: GidIndex::new(index),
                gid: ip.parse().unwrap(),
                gid_type,
                interface_index: Some(2),
                interface: Some(interface.to_owned()),
                foreign: false,
            });
        entries.collect()
    }

    fn pick(text: &str, table: &[GidEntry]) -> Result<u8> {
        text.parse::<GidChoice>()
            .unwrap()
            .pick(table)
            .map(|entry| entry.index.get())
    }

    #[test]
    fn the_default_is_the_most_routable_v2_gid() {
        let table = table();
        assert_eq!(pick("Auto", &table), Ok(5));
        assert_eq!(pick("", &table[..4]), Ok(3));
        assert_eq!(pick("auto", &table[..3]), Ok(2));
    }

    #[test]
    fn a_port_with_no_address_uses_the_gid_that_needs_none() {
        let table = table();
        assert_eq!(pick("auto", &table[..2]), Ok(0));
        assert_eq!(pick("auto", &table[1..2]), Ok(1));
        assert_eq!(pick("fe80::1", &table), Ok(1));
    }

    #[test]
    fn an_index_an_interface_or_an_address_narrows_the_choice() {
        let table = table();
        assert_eq!(pick(" 2 ", &table), Ok(2));
        assert_eq!(pick("ETH0.5", &table), Ok(7));
        assert_eq!(pick("::ffff:192.0.2.1", &table), Ok(5));
        assert_eq!(pick("2001:DB8::1", &table), Ok(3));
    }

    #[test]
    fn another_namespaces_address_is_used_only_when_it_is_named() {
        let mut table = table();
        for entry in &mut table[..6] {
            (entry.foreign, entry.interface) = (true, None);
        }
        assert_eq!(pick("auto", &table), Ok(7));
        assert_eq!(
            (pick("192.0.2.1", &table), pick("4", &table)),
            (Ok(5), Ok(4))
        );
        let error = pick("auto", &table[..6]).unwrap_err().to_string();
        assert!(
            error.contains("this network namespace has no address"),
            "{error}"
        );
    }

    #[test]
    fn a_miss_lists_what_exists() {
        let error = pick("192.0.2.9", &table()).unwrap_err().to_string();
        assert!(error.contains("192.0.2.9 is not there"), "{error}");
        assert!(error.contains("5: 192.0.2.1 (RoCE v2 on eth0)"), "{error}");
        assert!(
            pick("auto", &[])
                .unwrap_err()
                .to_string()
                .contains("no GIDs")
        );
    }
}
