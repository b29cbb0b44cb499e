//! Ports, their addresses, and the way from one to another.

use std::net::Ipv6Addr;

use super::error::{CommandError, Result};
use super::{
    Address, CardId, Gid, GidEntry, GidKind, Link, Network, Port, Profile, SUBNET_MANAGER_LID,
};

impl Port {
    pub(super) fn new(card: CardId, link: Link) -> Self {
        let [_, _, high, low] = (card.0 + 1).to_be_bytes();
        Self {
            // Both are locally administered, so no real card has them.
            guid: u64::from_be_bytes([0x02, 0, 0x5e, 0xff, 0xfe, 0x10, high, low]),
            mac: [0x02, 0, 0x5e, 0x10, high, low],
            lid: match link {
                Link::InfiniBand => (SUBNET_MANAGER_LID + 1).wrapping_add(card.0 as u16),
                Link::Ethernet => 0,
            },
            up: true,
            mtu: 4096,
        }
    }

    pub(super) fn initial_gids(&self, profile: &Profile) -> Vec<Option<GidEntry>> {
        let mut gids = vec![None; usize::from(profile.limits.gids.max(1))];
        if profile.link == Link::InfiniBand {
            let gid = (0xfe80 << 112 | u128::from(self.guid)).to_be_bytes();
            gids[0] = Some(GidEntry {
                gid,
                kind: GidKind::InfiniBand,
                mac: [0; 6],
                vlan: None,
            });
        }
        gids
    }
}

/// The IPv4 address that a GID stands for, if any.
pub(super) fn ipv4_of(gid: Gid) -> Option<[u8; 4]> {
    Ipv6Addr::from(gid)
        .to_ipv4_mapped()
        .map(|address| address.octets())
}

impl Network {
    /// The card's port.
    pub fn port(&self, card: CardId) -> Result<Port> {
        Ok(self.cards.get(card)?.port)
    }

    /// Sets the longest RDMA payload that the port passes. Longer packets are lost, in both directions.
    pub fn set_port_mtu(&mut self, card: CardId, bytes: u16) {
        self.cards[card].port.mtu = bytes;
    }

    /// Sets or clears a GID. InfiniBand starts with entry 0, Ethernet with none.
    pub fn set_gid(&mut self, card: CardId, index: u16, entry: Option<GidEntry>) -> Result<()> {
        let gids = &mut self.cards.get_mut(card)?.gids;
        *gids
            .get_mut(usize::from(index))
            .ok_or(CommandError::BadParameter("GID index"))? = entry;
        self.reroute();
        Ok(())
    }

    /// An entry of the GID table.
    pub fn gid(&self, card: CardId, index: u16) -> Option<GidEntry> {
        *self.cards.get(card).ok()?.gids.get(usize::from(index))?
    }

    /// The card that takes packets which `from` sends to `address`.
    pub(super) fn route(&self, from: CardId, address: &Address) -> Option<CardId> {
        let link = self.cards[from].profile.link;
        let global = match address.global {
            Some(route) => Some((self.gid(from, route.source_index.into())?, route.gid)),
            None => None,
        };
        let accepts = |to: &CardId| {
            let card = &self.cards[*to];
            let mut gids = card.gids.iter().flatten();
            card.profile.link == link
                && match (link, global) {
                    (Link::InfiniBand, None) => card.port.lid == address.lid,
                    (Link::InfiniBand, Some((_, gid))) => {
                        card.port.lid == address.lid && gids.any(|entry| entry.gid == gid)
                    }
                    (Link::Ethernet, None) => false,
                    (Link::Ethernet, Some((source, gid))) => {
                        ipv4_of(source.gid).is_some() == ipv4_of(gid).is_some()
                            && gids.any(|entry| {
                                *entry
                                    == GidEntry {
                                        gid,
                                        mac: address.mac,
                                        ..source
                                    }
                            })
                    }
                }
        };
        self.cards.ids().find(accepts)
    }

    /// Looks up every connection's peer again, after the addresses on the fabric have changed.
    pub(super) fn reroute(&mut self) {
        for number in self.qps.select(|qp| qp.is_connected()) {
            let qp = &self.qps[number];
            self.qps[number].peer_card = self.route(qp.card, &qp.attributes.address);
        }
    }

    /// Whether packets pass between two cards, or from a card to itself.
    pub(super) fn linked(&self, from: CardId, to: CardId) -> bool {
        let (near, far) = (&self.cards[from], &self.cards[to]);
        near.port.up
            && far.port.up
            && (from.0 == to.0 || !(near.faults.silent || far.faults.silent))
    }
}
