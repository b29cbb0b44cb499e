//! Flow rules, and subscriptions to multicast groups.

use std::fmt;
use std::net::SocketAddr;

use crate::os::memberships::{Channel, Memberships};
use crate::types::{FlowRule, Result};
use crate::uverbs_ioctl::{Object, Steering, kind};
use crate::verbs::qp::QpHandle;

/// A rule that the card applies. Dropping it gives the rule's traffic back to the kernel.
///
/// It keeps its queue pair alive.
#[must_use = "dropping a flow removes its rule"]
pub struct Flow {
    /// First, because the kernel destroys no QP that has a rule.
    object: Object<kind::Flow>,
    queue_pair: QpHandle,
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
            .field("qp", &self.queue_pair)
            .field("rule", &self.rule)
            .finish()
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
    pub fn create_flow(&self, rule: &FlowRule) -> Result<Flow> {
        Ok(Flow {
            object: self.steer(Steering::Take {
                rule,
                tag: None,
                counter: None,
            })?,
            queue_pair: self.clone(),
            rule: *rule,
        })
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
    pub(super) fn steer(&self, steering: Steering<'_>) -> Result<Object<kind::Flow>> {
        let (port, receives) = (
            self.options().connection.port,
            self.options().receive_depth != 0,
        );
        self.with_kernel(|kernel| kernel.create_flow(port, steering, receives))
    }
}
