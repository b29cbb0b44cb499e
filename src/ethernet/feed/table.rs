//! From a frame's flow tag to its subscription.
//!
//! The kernel lets equal rules have only one flow tag, even in different processes. So a rule's tag
//! is a hash of its group and port, on which all feeds agree, and it indexes a hash table here.

use std::mem;
use std::net::{IpAddr, SocketAddr};

use zerocopy::big_endian::U16;

use crate::types::refusal::unlikely;

/// A group and a port. An IPv4 group is the low bits of the second word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) group: [u64; 2],
    pub(super) port: U16,
}

impl Key {
    pub(super) fn of(group: SocketAddr) -> Self {
        let bits = match group.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self {
            group: [(bits >> 64) as u64, bits as u64],
            port: group.port().into(),
        }
    }

    /// A Fibonacci hash, which spreads runs of addresses evenly over its top bits. Those come first.
    pub(super) fn flow_tag(self) -> u32 {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let [high, low] = self.group;
        let folded = high.wrapping_mul(GOLDEN) ^ low ^ u64::from(self.port.get()) << 32;
        folded.wrapping_mul(GOLDEN).reverse_bits() as u32 & 0xff_ffff
    }
}

/// The tags of the subscriptions to one group and port. It is vacant if its port is zero.
#[derive(Clone, Debug, Default)]
#[repr(align(64))]
pub(super) struct Entry {
    key: Key,
    any_source: Option<u64>,
    sources: Box<[(IpAddr, u64)]>,
}

impl Entry {
    #[inline]
    fn is_vacant(&self) -> bool {
        self.key.port == U16::ZERO
    }

    /// A subscription that names the source wins.
    #[inline(always)]
    pub(super) fn tag(&self, source: impl FnOnce() -> IpAddr) -> Option<u64> {
        if self.sources.is_empty() {
            return self.any_source;
        }
        unlikely(self).tag_from(source())
    }

    #[inline(never)]
    fn tag_from(&self, source: IpAddr) -> Option<u64> {
        let named = self.sources.iter().find(|(it, _)| *it == source);
        named.map(|&(_, tag)| tag).or(self.any_source)
    }

    pub(super) fn has(&self, source: Option<IpAddr>) -> bool {
        match source {
            None => self.any_source.is_some(),
            Some(source) => self.sources.iter().any(|(it, _)| *it == source),
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.any_source.is_none() && self.sources.is_empty()
    }
}

/// Open addressing with linear probing. It is never more than half full.
#[derive(Debug)]
pub(super) struct Table {
    entries: Box<[Entry]>,
    used: usize,
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            entries: vec![Entry::default(); 16].into(),
            used: 0,
        }
    }

    /// The place of `key`, or else the first vacant one, from where `flow_tag` points.
    fn place(&self, flow_tag: u32, key: Key) -> usize {
        let mask = self.entries.len() - 1;
        let mut at = flow_tag as usize & mask;
        while self.entries[at].key != key && !self.entries[at].is_vacant() {
            at = (at + 1) & mask;
        }
        at
    }

    /// The entry of `key`, or one with no subscription. Any flow tag gives the right answer: another
    /// program's rule may have set it.
    #[inline(always)]
    pub(super) fn find(&self, flow_tag: u32, key: Key) -> &Entry {
        match self
            .entries
            .get(flow_tag as usize & (self.entries.len() - 1))
        {
            Some(entry) if entry.key == key => entry,
            _ => unlikely(self).search(key.group[0], key.group[1], key.port),
        }
    }

    /// It takes the key in parts, which stay in registers.
    #[inline(never)]
    fn search(&self, high: u64, low: u64, port: U16) -> &Entry {
        self.get(Key {
            group: [high, low],
            port,
        })
    }

    pub(super) fn get(&self, key: Key) -> &Entry {
        &self.entries[self.place(key.flow_tag(), key)]
    }

    /// Gives a subscription its tag, or with `None` removes it.
    pub(super) fn set(&mut self, key: Key, source: Option<IpAddr>, tag: Option<u64>) {
        if 2 * (self.used + 1) > self.entries.len() {
            let larger = vec![Entry::default(); 2 * self.entries.len()].into();
            let old = mem::replace(&mut self.entries, larger).into_iter();
            old.filter(|it| !it.is_vacant()).for_each(|it| self.put(it));
        }
        let mut at = self.place(key.flow_tag(), key);
        let entry = &mut self.entries[at];
        self.used += usize::from(entry.is_vacant());
        entry.key = key;
        match source {
            None => entry.any_source = tag,
            Some(source) => {
                let others = entry
                    .sources
                    .iter()
                    .copied()
                    .filter(|(it, _)| *it != source);
                entry.sources = others.chain(tag.map(|tag| (source, tag))).collect();
            }
        }
        if !entry.is_unused() {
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
                prop_assert_eq!(table.find(flow_tag, scattered(n)).any_source, tag);
            }
        }
    }
}
