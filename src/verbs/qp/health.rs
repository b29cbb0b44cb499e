//! Whether a queue pair has failed, and why.

use super::QpHandle;
use super::body::Control;
use crate::mlx5::cqe::Cqe;
use crate::mlx5::sq::PostedKeepalive;
use crate::types::{AsyncEvent, Cause, Error, QpAttributes, QpFault, QpState, Result};

impl QpHandle {
    /// Fails if the queue pair has, as [`Error::QpFailed`] with the reason, or if its device or one
    /// of its CQs has. It makes system calls.
    ///
    /// A peer's bad access fails a QP without failing any request there, so this is the only place
    /// that has that reason.
    pub fn check_health(&self) -> Result<()> {
        self.device().check_health()?;
        (self.queues().iter().flat_map(|it| it.cqs())).try_for_each(|cq| cq.known_failure())?;
        let control = &self.control();
        if !matches!(
            self.state_of(control)?,
            QpState::Error | QpState::SendQueueError
        ) {
            return Ok(());
        }
        // The event that explains the state may have come since the first look.
        self.device().check_health()?;
        let [of_send, of_receive] = self.failed_requests();
        let fault = match (control.kernel.fault(), of_send.or(of_receive)) {
            (_, Some(cause)) => QpFault::Request(cause),
            (Some(AsyncEvent::QpAccessError(_)), _) => QpFault::PeerAccess,
            (Some(AsyncEvent::QpRequestError(_)), _) => QpFault::PeerRequest,
            (None, _) if control.state == QpState::Error => QpFault::Drained,
            _ => QpFault::Card,
        };
        Err(Error::QpFailed {
            queue_pair: self.number(),
            fault,
            has_loans: self.options().loans != 0,
        })
    }

    /// Why a request failed the send queue, and one the receive queue, whether it has been polled or not.
    fn failed_requests(&self) -> [Option<Cause>; 2] {
        let Some(queues) = self.queues() else {
            return [None; 2];
        };
        let (index, entry) = (queues.memory.user_index(), queues.memory.entry());
        let fatal = |cqe: Cqe, is_send: bool| {
            let cause = cqe.error()?.cause();
            let is_long_frame = self.is_raw() && !is_send && cause == Cause::LocalLength;
            let is_ours = cqe.user_index() == index && cqe.opcode().is_send_side() == is_send;
            (is_ours && cause != Cause::Flushed && !is_long_frame).then_some(cause)
        };
        // The ring comes first: a CQE that a poll takes meanwhile is then in the table.
        [
            (queues.send_cq.unpolled().find_map(|cqe| fatal(cqe, true)))
                .or_else(|| entry.send.side.failure()),
            (queues
                .receive_cq
                .unpolled()
                .find_map(|cqe| fatal(cqe, false)))
            .or_else(|| entry.receive.failure()),
        ]
    }

    /// How a keep-alive has ended, if it has, whether that has been polled or not.
    pub(crate) fn outcome_of(&self, keepalive: PostedKeepalive) -> Option<Result<(), Cause>> {
        let queues = self.queues()?;
        let (index, side) = (queues.memory.user_index(), &queues.memory.entry().send);
        // The ring comes first: a CQE that a poll takes meanwhile is then in the table.
        let unpolled = queues.send_cq.unpolled().find(|cqe| {
            cqe.user_index() == index
                && cqe.opcode().is_send_side()
                && cqe.wqe_counter.get() == keepalive.wqe_counter
        });
        let failure = match unpolled {
            Some(cqe) => cqe.error().map(|codes| codes.cause()),
            None if side.freed() > keepalive.place => side.side.internal_failure(),
            None => return None,
        };
        // What has flushed it has a report of its own.
        Some(
            failure
                .filter(|&cause| cause != Cause::Flushed)
                .map_or(Ok(()), Err),
        )
    }

    pub(super) fn forget_failure(&self, control: &Control) {
        control.kernel.forget_fault();
        if let Some(queues) = self.queues() {
            queues.memory.entry().send.side.clear_failure();
            queues.memory.entry().receive.clear_failure();
        }
    }

    pub(super) fn state_of(&self, control: &Control) -> Result<QpState> {
        if !self.is_raw() {
            return control.kernel.state();
        }
        // Linux warns of a bug if it is asked about a raw packet QP whose receive queue alone has
        // failed. So it is never asked, and the state is worked out from what the card has reported.
        self.device().check_health()?;
        Ok(
            match (
                control.state,
                self.failed_requests(),
                control.kernel.fault(),
            ) {
                (QpState::Reset, ..) => QpState::Reset,
                (QpState::Error, ..) | (_, [_, Some(_)], _) | (_, _, Some(_)) => QpState::Error,
                (_, [Some(_), _], _) => QpState::SendQueueError,
                (state, ..) => state,
            },
        )
    }

    /// A raw packet QP has no attributes but its state and its port.
    pub(super) fn raw_attributes(&self, control: &Control) -> Result<QpAttributes> {
        let state = self.state_of(control)?;
        Ok(QpAttributes {
            port: (state != QpState::Reset).then_some(self.options().connection.port),
            ..QpAttributes::for_state(state)
        })
    }
}
