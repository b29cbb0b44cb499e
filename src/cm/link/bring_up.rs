//! Takes a link's QPs from reset to ready to send.

use super::Link;
use crate::cm::devices::{Ends, check_same_device};
use crate::cm::options::check_left_to_route;
use crate::types::{Error, QpAttributes, QpNumber, QpState, QpType, Result};
use crate::uverbs_ioctl::KernelQp;
use crate::uverbs_ioctl::ece::Ece;
use crate::verbs::qp::QpHandle;

impl Link {
    pub(super) fn bring_up_first(&mut self) -> Result<()> {
        let peer = self.ends.peer;
        let qp = self.qp.upgrade().ok_or(Error::Disconnected { peer })?;
        self.bring_up(&qp, None)
    }

    /// Takes one of its QPs to RTS with the kernel's path, but the caller's rights and timers. The kernel's
    /// would let the peer write unasked, and would make it wait 655 ms for each missing receive.
    pub(super) fn bring_up(&mut self, qp: &QpHandle, remote: Option<QpNumber>) -> Result<()> {
        let [init, receive, send] = self.path()?;
        let given = &qp.options().connection;
        let theirs = self.theirs.as_ref().map_or(Ece::default(), |it| it.ece);
        qp.with_kernel(|kernel| kernel.request_ece(theirs.understood()));
        qp.modify(&QpAttributes {
            access: Some(given.access),
            ..init
        })?;
        // An acceptance carries what our card made of the peer's options, under the peer's vendor.
        self.ours.ece = Ece {
            options: qp.with_kernel(KernelQp::granted_ece),
            ..theirs
        };
        qp.modify(&QpAttributes {
            remote_qp: remote.or(receive.remote_qp),
            responder_depth: Some(self.ours.responder_depth),
            rnr_timer: Some(given.rnr_timer),
            ..receive
        })?;
        qp.modify(&QpAttributes {
            initiator_depth: Some(self.ours.initiator_depth),
            ack_timeout: Some(given.ack_timeout),
            retry_count: Some(given.retry_count),
            rnr_retry: Some(given.rnr_retry),
            ..send
        })
    }

    fn path(&mut self) -> Result<[QpAttributes; 3]> {
        if let Some(path) = &self.path {
            return Ok(**path);
        }
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        let [init, receive, send] =
            states.map(|state| self.blame_peer(self.id.qp_attributes(state)));
        Ok(**self.path.insert(Box::new([init?, receive?, send?])))
    }
}

pub(super) fn check_qp(operation: &'static str, ends: &Ends, qp: &QpHandle) -> Result<()> {
    let options = qp.options();
    if options.qp_type != QpType::Rc {
        return Err(Error::invalid(
            operation,
            "the QP",
            format!("is {}, but connections are RC", options.qp_type),
        ));
    }
    check_same_device(operation, qp, &ends.pd)?;
    check_left_to_route(operation, &options.connection)
}
