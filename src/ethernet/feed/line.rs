//! One line of a feed: a ring on one interface, with its rules and its counts.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::drops::{Drops, Reading};
use super::packet::{Datagram, Discard, Packet, Vlan};
use super::table::{Key, Table};
use super::{FeedOptions, LineId, Sharing};
use crate::ethernet::{FrameQueue, FrameQueueOptions, LINK_HEADERS};
use crate::mlx5::cq::Landed;
use crate::os::memberships::{Channel, Memberships, OPERATION};
use crate::types::refusal::unlikely;
use crate::types::{Error, FlowRule, PortMatch, PortNumber, Result};
use crate::uverbs_ioctl::port_watch::PortWatch;
use crate::uverbs_ioctl::{Fate, FlowCounter, Object, Steering, kind};
use crate::verbs::Device;

/// A sink's priority, which is behind every default one. With a VLAN it is one less, since sinks may overlap.
const SINK_PRIORITY: u8 = 14;

/// The frames that reached a line's ring and were not delivered, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discards {
    /// The IP or the UDP checksum was wrong.
    pub bad_checksum: u64,
    /// Pieces of a fragmented datagram.
    pub fragment: u64,
    /// They came on a VLAN that is not the interface's.
    pub other_vlan: u64,
    /// Their headers made no sense, or had IPv6 extensions.
    pub malformed: u64,
    /// They came from a source that no subscription names, or their subscription has ended.
    pub unsubscribed: u64,
    /// They were longer than [`max_frame`](field@FeedOptions::max_frame).
    pub too_long: u64,
}

impl Discards {
    /// The sum over all causes.
    pub fn total(&self) -> u64 {
        self.bad_checksum
            + self.fragment
            + self.other_vlan
            + self.malformed
            + self.unsubscribed
            + self.too_long
    }

    #[cold]
    #[inline(never)]
    fn count(&mut self, cause: Discard) {
        *match cause {
            Discard::BadChecksum => &mut self.bad_checksum,
            Discard::Fragment => &mut self.fragment,
            Discard::OtherVlan => &mut self.other_vlan,
            Discard::Malformed => &mut self.malformed,
            Discard::Unsubscribed => &mut self.unsubscribed,
        } += 1;
    }
}

/// What has become of a line's frames since it was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineStatistics {
    /// The frames that polls have taken from its ring, delivered or not.
    pub frames: u64,
    /// Those of them that were not delivered.
    pub discards: Discards,
    /// The frames that wait in the ring now.
    pub backlog: u32,
    /// The frames that found the ring full, or that another program's rule kept from it. Those of the
    /// last moments may show only in the next call.
    ///
    /// It is `None` if some may have been lost that the card did not count. A card may have no flow
    /// counters, and Linux stops one when another program removes an equal rule.
    pub drops: Option<u64>,
}

#[derive(Debug)]
struct Rule {
    /// First, so that it counts no frame that the line was not meant to get.
    _sink: Option<Object<kind::Flow>>,
    _delivery: Object<kind::Flow>,
    subscriptions: usize,
}

#[derive(Debug)]
pub(super) struct Line {
    pub(super) id: LineId,
    memberships: Memberships,
    /// By group and port. The kernel destroys no counter or QP that has a rule, so these go first.
    rules: HashMap<SocketAddr, Rule>,
    counter: Option<FlowCounter>,
    /// Counts frames a second time, which shows those that passed the line's first rules by.
    sink_counter: Option<FlowCounter>,
    drops: Drops,
    port: PortNumber,
    pub(super) ring: FrameQueue,
    table: Table,
    vlan: Vlan,
    keep_bad_checksums: bool,
    count_fragments: bool,
    sharing: Sharing,
    discards: Discards,
    pub(super) link: Arc<PortWatch>,
    /// What the feed's events have said so far.
    pub(super) is_up: bool,
    pub(super) has_failed: bool,
}

impl Line {
    pub(super) fn new(
        id: LineId,
        device: &Device,
        interface: &str,
        options: &FeedOptions,
    ) -> Result<Self> {
        let context = device.context();
        let interface = context.find_interface(interface)?;
        let max_frame = options.max_frame.unwrap_or(interface.mtu + LINK_HEADERS);
        let queue = FrameQueueOptions::default()
            .port(options.port)
            .depth(options.depth)
            .stride(options.stride);
        let ring = FrameQueue::new(device, &queue.max_frame(Some(max_frame)).spare_buffers(0))?;
        if !device.capabilities().ethernet.checksum && !options.keep_bad_checksums {
            let why = "the card checks none: set `keep_bad_checksums` to take frames unchecked";
            return Err(Error::unsupported("checking a feed's checksums", why));
        }
        let counter = FlowCounter::new(context).ok();
        let port_drops = device.port_out_of_buffer(options.port).ok();
        Ok(Self {
            id,
            memberships: Memberships::on(&interface),
            rules: HashMap::new(),
            drops: Drops::new(counter.is_some(), port_drops, ring.fewest_frames(max_frame)),
            port: options.port,
            counter,
            sink_counter: FlowCounter::new(context).ok(),
            ring,
            table: Table::new(),
            vlan: match options.any_vlan {
                true => Vlan::ANY,
                false => Vlan::only(interface.vlan.unwrap_or(0)),
            },
            keep_bad_checksums: options.keep_bad_checksums,
            count_fragments: options.count_fragments,
            sharing: options.sharing,
            discards: Discards::default(),
            link: context.watch_port(options.port)?,
            is_up: true,
            has_failed: false,
        })
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, most: usize, each: &mut impl FnMut(Packet<'_>)) -> usize {
        let Self {
            ring,
            table,
            vlan,
            keep_bad_checksums,
            discards,
            id,
            drops,
            ..
        } = self;
        let taken = ring.poll(
            most,
            #[inline(always)]
            |done| {
                let Landed { bytes, cqe, .. } = done.landed;
                let found = Datagram::parse(
                    bytes,
                    vlan,
                    #[inline(always)]
                    |datagram| {
                        // A card that checks nothing has a line only if bad checksums are kept.
                        if !cqe.packet.has_good_checksums() && !*unlikely(&*keep_bad_checksums) {
                            return Err(Discard::BadChecksum);
                        }
                        // The low bits of this word are the flow tag.
                        if let Some(tag) = table.tag_at(cqe.qp_word.get(), datagram.to()) {
                            return Ok((datagram, tag));
                        }
                        let tag = unlikely(&*table).tag(datagram.to(), datagram.source());
                        Ok((datagram, tag.ok_or(Discard::Unsubscribed)?))
                    },
                );
                match found {
                    Ok((datagram, tag)) => each(Packet {
                        datagram,
                        frame: bytes,
                        tag,
                        line: *id,
                        stamp: &cqe.timestamp,
                        is_verified: done.is_verified(),
                    }),
                    Err(cause) => discards.count(cause),
                }
            },
        );
        if taken != 0 {
            drops.note_poll(ring);
        }
        taken
    }

    /// The rules of a subscription. The card finds no ports in a fragment, so it has port zero.
    ///
    /// They name no source. That would be more specific, and take those frames away from another
    /// program's subscription to any source, where equal rules each get a copy.
    fn destinations(&self, group: SocketAddr) -> Vec<SocketAddr> {
        let fragments = self.count_fragments.then(|| SocketAddr::new(group.ip(), 0));
        fragments.into_iter().chain([group]).collect()
    }

    fn install(&mut self, to: SocketAddr) -> Result<Rule> {
        let any_vlan = FlowRule {
            ports: Some(PortMatch::Udp {
                source: None,
                destination: Some(to.port().into()),
            }),
            ..FlowRule::udp(to)
        };
        let own = FlowRule {
            vlan: (self.vlan.id != 0).then(|| self.vlan.id.into()),
            ..any_vlan
        };
        // Only one entry of a priority acts on a frame. So the rules that copy name no VLAN, which
        // leaves those of any two lines either equal or disjoint.
        let first = FlowRule {
            priority: 0,
            ..any_vlan
        };
        // A fragment may belong to another program's port, so it goes on to the kernel.
        let (rule, fate, is_last_reader) = match self.sharing {
            _ if to.port() == 0 => (first, Fate::Copied, false),
            Sharing::Programs => (first, Fate::Copied, true),
            Sharing::Kernel => (first, Fate::Copied, false),
            Sharing::Off => (own, Fate::Taken, true),
        };
        // A tag goes on with the frame, and the kernel would make it the packet's mark.
        let tag = is_last_reader.then(|| Key::of(to).flow_tag());
        let (delivery, is_counted) = self
            .steer(&rule, fate, tag, self.counter.as_ref())
            .map_err(|error| match error.errno() {
                Some(libc::EOPNOTSUPP) if fate == Fate::Copied => Error::unsupported(
                    "a rule that copies frames",
                    "the card has none: turn off `count_fragments` and `sharing`",
                ),
                _ => error,
            })?;
        if !is_counted {
            self.drops.note_uncounted_rule();
        }
        let sink = match (fate, is_last_reader) {
            (Fate::Copied, true) => self.install_sink(&own)?,
            _ => None,
        };
        Ok(Rule {
            _sink: sink,
            _delivery: delivery,
            subscriptions: 1,
        })
    }

    /// Keeps frames that have been copied from the kernel, once other programs' rules have had them.
    fn install_sink(&self, own: &FlowRule) -> Result<Option<Object<kind::Flow>>> {
        let behind = FlowRule {
            priority: SINK_PRIORITY - u8::from(own.vlan.is_some()),
            ..*own
        };
        match self.steer(&behind, Fate::Dropped, None, self.sink_counter.as_ref()) {
            // Another program takes them at just this priority.
            Err(error) if error.errno() == Some(libc::EEXIST) => Ok(None),
            other => other.map(|(sink, _)| Some(sink)),
        }
    }

    /// Installs a rule, without its tag or its counter if need be, and says whether it counts.
    fn steer(
        &self,
        rule: &FlowRule,
        fate: Fate,
        tag: Option<u32>,
        counter: Option<&FlowCounter>,
    ) -> Result<(Object<kind::Flow>, bool)> {
        let steering = Steering::Match {
            rule,
            tag,
            counter,
            fate,
        };
        match self.ring.steer(steering) {
            // Another program has an equal rule, with a tag of its own or none.
            Err(error) if tag.is_some() && error.errno() == Some(libc::EEXIST) => {
                self.steer(rule, fate, None, counter)
            }
            // Only the firmware knows whether it can count this rule.
            Err(_) if counter.is_some() => self.steer(rule, fate, tag, None),
            other => other.map(|object| (object, counter.is_some())),
        }
    }

    fn hold_rule(&mut self, to: SocketAddr) -> Result<()> {
        if let Some(rule) = self.rules.get_mut(&to) {
            rule.subscriptions += 1;
        } else {
            let rule = self.install(to)?;
            self.rules.insert(to, rule);
        }
        Ok(())
    }

    fn release_rules(&mut self, destinations: &[SocketAddr]) {
        for &to in destinations {
            if let Entry::Occupied(mut rule) = self.rules.entry(to) {
                rule.get_mut().subscriptions -= 1;
                if rule.get().subscriptions == 0 {
                    rule.remove();
                }
            }
        }
    }

    fn is_subscribed(&self, group: SocketAddr, channel: Channel) -> bool {
        let entry = self.table.get(Key::of(group));
        entry.tag_of(channel.source).is_some()
    }

    pub(super) fn subscribe(&mut self, channel: Channel, port: u16, tag: u64) -> Result<()> {
        let group = SocketAddr::new(channel.group, port);
        if port == 0 {
            return Err(Error::invalid(
                OPERATION,
                "the group",
                format!("{group} needs a port"),
            ));
        }
        if self.is_subscribed(group, channel) {
            let from = channel
                .source
                .as_ref()
                .map_or("any source".into(), IpAddr::to_string);
            let reason = format!("{group} from {from} is on this line already");
            return Err(Error::invalid(OPERATION, "the group", reason));
        }
        // The rules come first, so that the first datagram does not go to the kernel.
        let (destinations, mut held) = (self.destinations(group), 0);
        (destinations.iter())
            .try_for_each(|&to| self.hold_rule(to).map(|()| held += 1))
            .and_then(|()| self.memberships.join(channel))
            .inspect_err(|_| self.release_rules(&destinations[..held]))?;
        self.table.set(Key::of(group), channel.source, Some(tag));
        Ok(())
    }

    pub(super) fn unsubscribe(&mut self, channel: Channel, port: u16) -> Result<bool> {
        let group = SocketAddr::new(channel.group, port);
        if !self.is_subscribed(group, channel) {
            return Ok(false);
        }
        self.table.set(Key::of(group), channel.source, None);
        let (left, destinations) = (self.memberships.leave(channel), self.destinations(group));
        if self.rules.len() == destinations.len() {
            // The counter cannot be read without a rule.
            self.statistics();
        }
        self.release_rules(&destinations);
        left.map(|()| true)
    }

    pub(super) fn statistics(&mut self) -> LineStatistics {
        let port_drops = self.ring.device().port_out_of_buffer(self.port).ok();
        let arrived_before = self.ring.frames() + u64::from(self.ring.backlog());
        let count =
            |counter: &Option<FlowCounter>| Some(counter.as_ref()?.frames_and_bytes().ok()?[0]);
        let at_sink = count(&self.sink_counter).map(|frames| frames + self.passed_sink_by());
        let steered = count(&self.counter).max(at_sink);
        let (frames, backlog) = (self.ring.frames(), self.ring.backlog());
        let reading = Reading {
            port_drops,
            arrived_before,
            steered,
            arrived: frames + u64::from(backlog),
        };
        LineStatistics {
            frames,
            discards: Discards {
                too_long: self.ring.too_long(),
                ..self.discards
            },
            backlog,
            drops: self.drops.update(&self.ring, &reading),
        }
    }

    /// The polled frames that no sink's rule matches.
    fn passed_sink_by(&self) -> u64 {
        let names_vlan = self.vlan.id != 0;
        self.discards.fragment
            + if names_vlan {
                self.discards.other_vlan
            } else {
                0
            }
    }
}

#[cfg(test)]
mod tests;
