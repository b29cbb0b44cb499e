//! Commands on DC targets. An initiator is created and changed like any other queue pair.

use super::qp::scatter;
use super::{Firmware, PORT};
use crate::card::{
    Access, Address, GlobalRoute, Link, Network, QpChanges, QpConfig, QpNumber, QpState, Receive,
    Transport,
};
use crate::pci::command::{Answer, Command, Outcome, Refusal, no_such};
use crate::pci::events::EventType;
use crate::pci::layout::Layout;
use crate::pci::layout::function::Eqe;
use crate::pci::layout::queues::DcTargetCommand as Target;

impl Firmware {
    /// Firmware knows no states for a target: it receives from its creation until it is drained.
    pub(super) fn create_dc_target(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let input: Target = command.parse()?;
        let config = QpConfig {
            receive: Receive::Shared(input.get(Target::SRQ).into()),
            receive_cq: Some(input.get(Target::CQ).into()),
            user_index: input.get(Target::USER_INDEX),
            responder_scatter: scatter(input.get(Target::SCATTER)),
            access_key: input.get(Target::ACCESS_KEY),
            ..QpConfig::new(Transport::DcTarget, self.pd(input.get(Target::PD)))
        };
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, input.get(Target::REMOTE_READ));
        access.set(Access::REMOTE_WRITE, input.get(Target::REMOTE_WRITE));
        access.set(Access::REMOTE_ATOMIC, input.get(Target::REMOTE_ATOMIC));
        let global = (self.profile.link == Link::Ethernet).then(|| GlobalRoute {
            source_index: input.get(Target::GID_INDEX),
            ..GlobalRoute::default()
        });
        let changes = QpChanges {
            access: Some(access),
            pkey_index: Some(input.get(Target::PKEY_INDEX)),
            address: Some(Address {
                global,
                ..Address::default()
            }),
            mtu: Some(128 << input.get(Target::MTU)),
            min_rnr_timer: Some(input.get(Target::RNR_TIMER)),
            counters: Some(self.counters.set(input.get(Target::COUNTER_SET))),
            ..QpChanges::default()
        };
        let target = network.create_qp(self.card, config)?;
        let started = [QpState::Init, QpState::Rtr]
            .into_iter()
            .try_for_each(|state| network.modify_qp(target, state, &changes));
        if let Err(error) = started {
            network.destroy_qp(target)?;
            return Err(error.into());
        }
        self.dc_targets
            .insert(target, input.with(Target::PORT, PORT));
        Answer::created(target)
    }

    fn dc_target(&self, target: QpNumber) -> Result<&Target, Refusal> {
        self.dc_targets
            .get(&target)
            .ok_or_else(|| no_such("DC target", target.0))
    }

    pub(super) fn query_dc_target(&self, target: QpNumber) -> Outcome {
        Answer::of(self.dc_target(target)?)
    }

    /// Linux waits for the event without a time-out before it destroys a target.
    pub(super) fn drain_dc_target(&mut self, network: &mut Network, target: QpNumber) -> Outcome {
        self.dc_target(target)?;
        network.modify_qp(target, QpState::Error, &QpChanges::default())?;
        let drained = EventType::DcTargetDrained
            .entry()
            .with(Eqe::NUMBER, target.0);
        if let Some(queue) = self.events.subscriber(&drained) {
            self.events.post(queue, drained);
        }
        Answer::done()
    }

    pub(super) fn destroy_dc_target(&mut self, network: &mut Network, target: QpNumber) -> Outcome {
        self.dc_target(target)?;
        network.destroy_qp(target)?;
        self.dc_targets.remove(&target);
        Answer::done()
    }
}
