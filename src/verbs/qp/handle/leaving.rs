//! How a reset or a drop parts a queue pair from its shared receive queue.
//!
//! Neither RESET nor a destroy writes a CQE for a receive that is being filled, and the SRQ would never
//! get it back. So the QP goes to the error state first, and its last-receive event is awaited.

use std::sync::Arc;
use std::time::Duration;

use super::{QpHandle, Shared};
use crate::mlx5::completion::Completion;
use crate::mlx5::cqe::Cqe;
use crate::types::{Error, QpAttributes, QpState, Result};
use crate::verbs::XrcDomain;
use crate::verbs::departures::{Awaits, Departure};
use crate::verbs::qp::body::{Body, Control};
use crate::verbs::srq::SrqHandle;
use crate::verbs::waiting::{Deadline, until};
use crate::verbs::xrc::Hold;

/// How long a failed QP may take to let go of its SRQ. Linux waits as long.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_secs(60);

/// What an XRC target has in the place of queues.
pub(in crate::verbs) struct XrcTarget {
    pub(in crate::verbs) domain: XrcDomain,
    pub(in crate::verbs) role: XrcRole,
}

/// What a handle is to its target. Only a creator's gets events.
pub(in crate::verbs) enum XrcRole {
    /// In a private domain, where it is the last to go.
    Creator,
    /// In a private domain. It keeps the creator's handle.
    Opened(QpHandle),
    /// In a shared domain. It has no hold on a target that another library made.
    Shared {
        hold: Option<Hold>,
        is_creator: bool,
    },
}

impl QpHandle {
    /// Calls `rewind` while the QP is in RESET and no other thread can take it out.
    pub(in crate::verbs::qp) fn reset(&self, rewind: impl FnOnce()) -> Result<()> {
        if self.0.hears_no_events() {
            if !matches!(self.state()?, QpState::Reset | QpState::Init) {
                let reason = "was opened in a shared domain, and only the handle that created it hears when its receives have ended: reset it through that one, or drop it and create another";
                return Err(Error::invalid("reset a QP", "the XRC target", reason));
            }
        } else if self.options().srq.is_some() || self.0.target.is_some() {
            let body = match &self.0.target {
                Some(XrcTarget {
                    role: XrcRole::Opened(creator),
                    ..
                }) => {
                    // First, since any handle may connect it as soon as it is in RESET.
                    creator.control().has_been_reset = true;
                    &creator.0.body
                }
                _ => &self.0.body,
            };
            let awaits = self.0.leave_srq(body);
            until(self.device(), "reset a QP", LAST_RECEIVE_TIMEOUT, || {
                Ok(awaits.is_over(body))
            })?;
        }
        let control = &mut *self.control();
        self.apply(control, &QpAttributes::for_state(QpState::Reset))?;
        (control.local, control.has_been_reset) = (None, true);
        self.forget_failure(control);
        rewind();
        if let (Some(queues), Some(srq)) = (self.queues(), &self.options().srq)
            && !srq.matches_tags()
        {
            queues.receive_cq.disown_receives(&queues.memory);
        }
        Ok(())
    }

    /// The CQEs of an XRC or tag-matching SRQ need not name the QP's table entry, so a reset cannot
    /// disown them. Instead the QP gets no new peer until they have been polled.
    pub(super) fn check_last_peers_receives(&self, control: &Control) -> Result<()> {
        let (srq, target) = (self.options().srq.as_ref(), self.0.target.as_ref());
        let may_have_been_reset = match target.map(|it| &it.role) {
            None | Some(XrcRole::Creator) => control.has_been_reset,
            Some(XrcRole::Opened(creator)) => creator.control().has_been_reset,
            // Another process may have done it.
            Some(XrcRole::Shared { .. }) => true,
        };
        if !may_have_been_reset {
            return Ok(());
        }
        let cqs = match target {
            Some(target) => target.domain.departures().0.cqs(),
            None => Vec::from_iter(srq.and_then(SrqHandle::cq).cloned()),
        };
        let names_its_srq = |index| match target {
            // Of the queues that a live number can name, only an SRQ's own has no context.
            Some(_) => self.device().user_indices().context_of(index) == Completion::NO_CONTEXT,
            None => {
                let own = self.queues().map(|queues| queues.memory.user_index());
                [own, srq.and_then(SrqHandle::user_index)].contains(&Some(index))
            }
        };
        // The number alone could be a dropped QP's, or a frame's flow tag.
        let is_ours = |cqe: Cqe| {
            !cqe.opcode().is_send_side()
                && cqe.queue_pair() == self.number()
                && names_its_srq(cqe.user_index())
        };
        if cqs.iter().any(|cq| cq.unpolled().any(is_ours)) {
            let reason = "has receives from before its reset, which would look like the new peer's: poll its SRQ's CQ first";
            return Err(Error::invalid("connect a QP", "the QP", reason));
        }
        Ok(())
    }
}

impl Shared {
    /// `ib_uverbs_open_qp` gives its handle no event file. In a private domain the creator's stands in.
    fn hears_no_events(&self) -> bool {
        let role = self.target.as_ref().map(|target| &target.role);
        matches!(role, Some(XrcRole::Shared { is_creator, .. }) if !is_creator)
    }

    /// Fails the QP, if it may be filling a receive.
    fn leave_srq(&self, body: &Body) -> Awaits {
        match &self.target {
            _ if !body.with_kernel(|kernel| kernel.leave_srq()) => Awaits::Nothing,
            Some(target) if self.hears_no_events() => {
                let clock = target.domain.device().context().timebase();
                Awaits::Time(Deadline::after(clock, LAST_RECEIVE_TIMEOUT))
            }
            _ => Awaits::Event,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.body.destroy_windows() {
            // The QP keeps its number, its SRQ and what it has lent, until the device is closed.
            return std::mem::forget((Arc::clone(&self.body), self.options.srq.clone()));
        }
        let (is_last, leaving) = match self.target.as_mut().map(|target| &mut target.role) {
            None | Some(XrcRole::Creator) => (true, None),
            Some(XrcRole::Opened(_)) => (false, None),
            Some(XrcRole::Shared { hold, .. }) => {
                let leaving = hold.take().and_then(Hold::leave_if_last);
                (leaving.is_some(), leaving)
            }
        };
        let (departures, parent) = match (&self.options.srq, &self.target) {
            (Some(srq), _) => srq.departures(),
            (_, Some(target)) if is_last => target.domain.departures(),
            _ => return self.body.destroy(),
        };
        self.set_receive_context(Completion::NO_CONTEXT);
        if let Some(queues) = &self.body.queues {
            queues.memory.retire();
        }
        departures.add(Departure {
            qp: Arc::clone(&self.body),
            awaits: self.leave_srq(&self.body),
            _parent: parent,
            _leaving: leaving,
        });
    }
}

#[cfg(test)]
mod tests {
    use mlx5_sim::{Fabric, Profile};

    use super::*;
    use crate::{ConnectOptions, Device, QpOptions, QpType, XrcOpen};

    #[test]
    fn the_event_of_another_librarys_reset_does_not_end_our_wait() -> anyhow::Result<()> {
        let card = Fabric::stepped(1).add_card(Profile::infiniband());
        let (device, file) = (Device::open_sim(&card)?, tempfile::tempfile()?);
        let (domain, options) = (
            device.open_xrc_domain(&file, XrcOpen::CreateNew)?,
            ConnectOptions::default(),
        );
        let created = domain.create_target(&options)?;
        let opened = domain.open_target(created.number(), &options)?;
        let (cq, initiator) = (device.create_cq(256)?, QpOptions::new(QpType::XrcInitiator));
        let peer = (device.create_pd()?.create_qp(&initiator, &cq, &cq)?).endpoint()?;
        created.connect(&peer)?;
        // As libibverbs does it, which waits for no event.
        for state in [QpState::Error, QpState::Reset] {
            opened.apply(&mut opened.control(), &QpAttributes::for_state(state))?;
            card.fabric().run_until_idle();
        }
        opened.connect(&peer)?;

        card.hold_last_wqe_events(true);
        let reset = QpAttributes::for_state(QpState::Reset);
        let waited = created.modify(&reset);
        assert!(matches!(waited, Err(Error::TimedOut { .. })), "{waited:?}");
        card.hold_last_wqe_events(false);
        Ok(created.modify(&reset)?)
    }
}
