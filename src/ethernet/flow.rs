//! Flow rules, and subscriptions to multicast groups.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;

use super::queue::Spreader;
use crate::os::memberships::{Channel, Memberships};
use crate::types::{Error, FlowRule, Result};
use crate::uverbs_ioctl::rss::HashFields;
use crate::uverbs_ioctl::{Fate, FlowCounter, Object, Steering, kind};
use crate::verbs::qp::QpHandle;

/// A rule that the card applies. Dropping it gives the rule's traffic back to the kernel.
///
/// It keeps its queue pair, or the memory of its frame queues, alive.
#[must_use = "dropping a flow removes its rule"]
pub struct Flow {
    /// First, because the kernel destroys no QP that has a rule.
    object: Object<kind::Flow>,
    target: Target,
    rule: FlowRule,
}

impl Flow {
    /// The rule that it was made from.
    pub fn rule(&self) -> &FlowRule {
        &self.rule
    }

    /// Removes the rule, as a drop does, and says whether that worked.
    pub fn remove(mut self) -> Result<()> {
        self.object.destroy()
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow")
            .field("target", &self.target)
            .field("rule", &self.rule)
            .finish()
    }
}

/// What a rule has taken since it was made, whether or not its queue had room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowCounts {
    /// How many frames.
    pub frames: u64,
    /// Their bytes on the wire, with each one's four of check sequence.
    pub bytes: u64,
}

/// A rule whose frames the card counts. It is refused if an equal rule exists, in any process, but
/// equal rules with no counter may follow it.
#[doc(alias = "ibv_counters", alias = "IBV_FLOW_SPEC_ACTION_COUNT")]
#[derive(Debug)]
#[must_use = "dropping a flow removes its rule"]
pub struct CountedFlow {
    /// First, because the kernel destroys no counter that has a rule.
    flow: Flow,
    counter: FlowCounter,
}

impl CountedFlow {
    /// The rule that it was made from.
    pub fn rule(&self) -> &FlowRule {
        self.flow.rule()
    }

    /// The counts so far. This asks the card's firmware, so keep it off the hot path.
    #[doc(alias = "ibv_read_counters")]
    pub fn counts(&self) -> Result<FlowCounts> {
        let [frames, bytes] = self.counter.frames_and_bytes()?;
        Ok(FlowCounts { frames, bytes })
    }
}

/// Where a rule leads.
#[derive(Debug)]
pub(super) enum Target {
    QueuePair(QpHandle),
    Table(Arc<Spreader>, HashFields),
}

impl Target {
    pub(super) fn create_flow(self, rule: &FlowRule) -> Result<Flow> {
        self.install(rule, None)
    }

    pub(super) fn create_counted_flow(self, rule: &FlowRule) -> Result<CountedFlow> {
        let device = match &self {
            Self::QueuePair(queue_pair) => queue_pair.device(),
            Self::Table(spreader, _) => spreader.device(),
        };
        let explain = |error: Error| match error.errno() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => {
                Error::unsupported("a flow counter", "the card or the kernel lacks it")
            }
            Some(libc::EEXIST) => Error::invalid(
                "install a counted flow rule",
                "the rule",
                "equals one that this or another program has, and Linux cannot keep two counts of \
                 one rule: remove that one first, or use `create_flow`",
            ),
            _ => error,
        };
        let counter = FlowCounter::new(device.context()).map_err(explain)?;
        let flow = self.install(rule, Some(&counter)).map_err(explain)?;
        Ok(CountedFlow { flow, counter })
    }

    fn install(self, rule: &FlowRule, counter: Option<&FlowCounter>) -> Result<Flow> {
        // Equal rules share an entry of the card's, and Linux ends all its counting when any counter
        // leaves (`del_sw_hw_rule`). It also keeps out a rule with another flow tag, from any process.
        // So a tag of its own, which is never an untagged entry's zero, makes this the only counter.
        let own_tag = |_| 1 + (RandomState::new().hash_one(()) % 0xff_ffff) as u32;
        let steering = Steering::Match {
            rule,
            tag: counter.map(own_tag),
            counter,
            fate: Fate::Taken,
        };
        let object = match &self {
            Self::QueuePair(queue_pair) => queue_pair.steer(steering),
            Self::Table(spreader, fields) => spreader.steer(*fields, steering),
        }?;
        Ok(Flow {
            object,
            target: self,
            rule: *rule,
        })
    }
}

/// A multicast feed that arrives in a queue pair. Dropping it leaves the group and removes the rule.
#[derive(Debug)]
#[must_use = "dropping a subscription ends the feed"]
pub struct Subscription {
    _membership: Memberships,
    flow: Flow,
}

impl Subscription {
    /// The rule that takes the feed.
    pub fn rule(&self) -> &FlowRule {
        self.flow.rule()
    }
}

impl QpHandle {
    /// Steers the frames that match `rule` into this raw packet QP, and away from the kernel. Post
    /// receives first: a frame that finds none is lost. Queue pairs with equal rules each get a copy.
    #[doc(alias = "ibv_create_flow")]
    pub fn create_flow(&self, rule: &FlowRule) -> Result<Flow> {
        Target::QueuePair(self.clone()).create_flow(rule)
    }

    /// As [`create_flow`](Self::create_flow), and has the card count the rule's frames.
    pub fn create_counted_flow(&self, rule: &FlowRule) -> Result<CountedFlow> {
        Target::QueuePair(self.clone()).create_counted_flow(rule)
    }

    /// Steers the UDP datagrams of a multicast group and port into this raw packet QP, and has the
    /// kernel join the group, so that the switch sends them. Port 0 takes every port.
    ///
    /// `interface` is the card's network interface, or one on top of it, such as a bond or a VLAN.
    /// A VLAN interface limits the rule to its VLAN. An embedded card has no kernel, and joins nothing.
    pub fn subscribe(&self, group: SocketAddr, interface: &str) -> Result<Subscription> {
        let channel = Channel::new(group.ip(), None)?;
        let interface = self.device().context().find_interface(interface)?;
        // The rule comes first, so that the first datagram does not go to the kernel.
        let flow = self.create_flow(&FlowRule {
            vlan: interface.vlan.map(Into::into),
            ..FlowRule::udp(group)
        })?;
        let mut membership = Memberships::on(&interface);
        membership.join(channel)?;
        Ok(Subscription {
            _membership: membership,
            flow,
        })
    }

    /// The rule must be dropped before the QP.
    fn steer(&self, steering: Steering<'_>) -> Result<Object<kind::Flow>> {
        let (port, receives) = (
            self.options().connection.port,
            self.options().receive_depth != 0,
        );
        self.with_kernel(|kernel| kernel.create_flow(port, steering, receives))
    }
}
