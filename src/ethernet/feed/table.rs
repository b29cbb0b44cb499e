//! From a frame's flow tag to its subscription.
//!
//! The kernel lets equal rules have only one flow tag, even in different processes. So a rule's tag
//! is a hash of its group and port, on which all feeds agree, and it indexes a hash table here.

#![allow(unsafe_code)]

use std::mem;
use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::U16;
use zerocopy::transmute;

/// A group and a port, in network order, laid out so that two comparisons tell IPv4 keys apart.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Key {
    /// An IPv4 group, or the end of an IPv6 one.
    tail: u32,
    /// The port, and `IPV6` if the group has a head.
    port: u32,
    head: [u32; 3],
}

impl PartialEq for Key {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.tail == other.tail
            && self.port == other.port
            && (other.port & Self::IPV6 == 0 || self.head == other.head)
    }
}

impl Key {
    const IPV6: u32 = 1 << 16;

    #[inline(always)]
    pub(super) fn ipv4(group: [u8; 4], port: U16) -> Self {
        Self {
            tail: u32::from_ne_bytes(group),
            port: u16::from_ne_bytes(port.to_bytes()).into(),
            head: [0; 3],
        }
    }

    #[inline(always)]
    pub(super) fn ipv6(group: [u8; 16], port: U16) -> Self {
        let [head @ .., tail]: [u32; 4] = transmute!(group);
        let port = u32::from(u16::from_ne_bytes(port.to_bytes())) | Self::IPV6;
        Self { tail, port, head }
    }

    pub(super) fn of(group: SocketAddr) -> Self {
        match group.ip() {
            IpAddr::V4(ip) => Self::ipv4(ip.octets(), group.port().into()),
            IpAddr::V6(ip) => Self::ipv6(ip.octets(), group.port().into()),
        }
    }

    /// A Fibonacci hash, which spreads runs of addresses evenly over its top bits. Those come first.
    pub(super) fn flow_tag(self) -> u32 {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let ([a, b, c], port) = (self.head, u16::from_be(self.port as u16));
        let [high, low]: [u64; 2] = transmute!([a, b, c, self.tail]);
        let [high, low] = [high, low].map(u64::from_be);
        let folded = high.wrapping_mul(GOLDEN) ^ low ^ u64::from(port) << 32;
        folded.wrapping_mul(GOLDEN).reverse_bits() as u32 & 0xff_ffff
    }
}

/// The tags of the subscriptions to one group and port. It is vacant if its port is zero.
#[derive(Clone, Debug, Default)]
#[repr(align(64))]
pub(super) struct Entry {
    key: Key,
    /// A copy of the tag of its one subscription, if that is to any source.
    only_tag: Option<u64>,
    /// Each with its source, or `None` for any.
    tags: Box<[(Option<IpAddr>, u64)]>,
}

impl Entry {
    #[inline]
    fn is_vacant(&self) -> bool {
        self.key.port == 0
    }

    /// The tag of the subscription that names exactly that source, or any source.
    pub(super) fn tag_of(&self, source: Option<IpAddr>) -> Option<u64> {
        let found = self.tags.iter().find(|(it, _)| *it == source);
        found.map(|&(_, tag)| tag)
    }

    fn set(&mut self, source: Option<IpAddr>, tag: Option<u64>) {
        let others = self.tags.iter().copied().filter(|(it, _)| *it != source);
        self.tags = others.chain(tag.map(|tag| (source, tag))).collect();
        self.only_tag = self.tag_of(None).filter(|_| self.tags.len() == 1);
    }
}

/// Open addressing with linear probing. It is never more than half full.
#[derive(Debug)]
pub(super) struct Table {
    entries: Box<[Entry]>,
    /// One less than their number.
    mask: u32,
    used: usize,
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            entries: vec![Entry::default(); 16].into(),
            mask: 15,
            used: 0,
        }
    }

    /// The place of `key`, or else the first vacant one, from where `flow_tag` points.
    fn place(&self, flow_tag: u32, key: Key) -> usize {
        let mask = self.mask as usize;
        let mut at = flow_tag as usize & mask;
        while self.entries[at].key != key && !self.entries[at].is_vacant() {
            at = (at + 1) & mask;
        }
        at
    }

    /// The tag for a datagram, if that can be seen from the entry that its flow tag points to.
    /// Another program's rule may have set the flow tag, so any value must do.
    #[inline(always)]
    pub(super) fn tag_at(&self, flow_tag: u32, key: Key) -> Option<u64> {
        // SAFETY: the mask is below the number of entries.
        let entry = unsafe { self.entries.get_unchecked((flow_tag & self.mask) as usize) };
        if entry.key == key {
            entry.only_tag
        } else {
            None
        }
    }

    /// The tag for any datagram. A subscription that names its source wins.
    #[inline(never)]
    pub(super) fn tag(&self, key: Key, source: IpAddr) -> Option<u64> {
        let entry = self.get(key);
        entry.tag_of(Some(source)).or_else(|| entry.tag_of(None))
    }

    pub(super) fn get(&self, key: Key) -> &Entry {
        &self.entries[self.place(key.flow_tag(), key)]
    }

    /// Gives a subscription its tag, or with `None` removes it.
    pub(super) fn set(&mut self, key: Key, source: Option<IpAddr>, tag: Option<u64>) {
        if 2 * (self.used + 1) > self.entries.len() {
            let larger = vec![Entry::default(); 2 * self.entries.len()].into();
            let old = mem::replace(&mut self.entries, larger).into_iter();
            self.mask = 2 * self.mask + 1;
            old.filter(|it| !it.is_vacant()).for_each(|it| self.put(it));
        }
        let mut at = self.place(key.flow_tag(), key);
        let entry = &mut self.entries[at];
        self.used += usize::from(entry.is_vacant());
        entry.key = key;
        entry.set(source, tag);
        if !entry.tags.is_empty() {
            return;
        }
        *entry = Entry::default();
        self.used -= 1;
        // The gap must not hide the entries that probed past it.
        loop {
            at = (at + 1) % self.entries.len();
            match mem::take(&mut self.entries[at]) {
                entry if entry.is_vacant() => return,
                entry => self.put(entry),
            }
        }
    }

    fn put(&mut self, entry: Entry) {
        let at = self.place(entry.key.flow_tag(), entry.key);
        self.entries[at] = entry;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn key(n: u16) -> Key {
        Key::of(([239, 1, (n >> 8) as u8, n as u8], 30_001).into())
    }

    #[test]
    fn a_run_of_groups_is_found_at_the_first_look() {
        let mut table = Table::new();
        (0..50_000).for_each(|n| table.set(key(n), None, Some(0)));
        let is_direct =
            |key: &Key| table.entries[key.flow_tag() as usize % table.entries.len()].key == *key;
        assert_eq!((0..50_000).map(key).filter(is_direct).count(), 50_000);
    }

    #[test]
    fn groups_that_end_alike_are_different_keys() {
        let groups = ["233.252.0.1:1", "[ff0e::e9fc:1]:1", "[ff05::e9fc:1]:1"];
        let keys = groups.map(|it| Key::of(it.parse().unwrap()));
        assert!((0..3).all(|a| (0..3).all(|b| (keys[a] == keys[b]) == (a == b))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_map_under_any_flow_tag(
            steps in prop::collection::vec((0..60u16, any::<Option<u64>>()), 0..300),
            flow_tag: u32,
        ) {
            let (mut table, mut model) = (Table::new(), HashMap::new());
            let scattered = |n: u16| key(n.wrapping_mul(n).wrapping_mul(17));
            for (n, tag) in steps {
                table.set(scattered(n), None, tag);
                model.insert(n, tag);
            }
            for (n, tag) in model {
                prop_assert_eq!(table.tag(scattered(n), [0; 4].into()), tag);
                prop_assert!([None, tag].contains(&table.tag_at(flow_tag, scattered(n))));
            }
        }
    }
}
