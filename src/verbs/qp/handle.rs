//! A queue pair's control path: connecting, modifying and querying.

mod leaving;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};

pub(in crate::verbs) use self::leaving::{XrcRole, XrcTarget};
use super::body::{Body, Control, Queues};
use crate::mlx5::completion::Completion;
use crate::mlx5::user_index::{PollerKey, QueueState};
use crate::os::lock;
use crate::types::{Error, Gid, Lid, Psn, QpAttributes, QpNumber, QpState, QpType, Result};
use crate::uverbs_ioctl::Joiner;
use crate::uverbs_ioctl::KernelQp;
use crate::verbs::connect::{LocalPath, unconnected_transitions};
use crate::verbs::cq::{CqHandle, Member};
use crate::verbs::qp::QpOptions;
use crate::verbs::{Device, Endpoint, ProtectionDomain};

/// All that can be known of a queue pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpInfo {
    /// The card's view of its state, which an error may have changed.
    pub state: QpState,
    /// Its live attributes. Those that its type or state gives no meaning are `None`.
    pub attributes: QpAttributes,
    /// What it was created with, with the sizes that it was granted.
    pub options: QpOptions,
}

struct Shared {
    body: Arc<Body>,
    number: QpNumber,
    target: Option<XrcTarget>,
    options: QpOptions,
}

/// Connects, modifies and queries a queue pair, from any thread. It cannot post.
///
/// An XRC target has no rings, so this is all that there is of it.
#[derive(Clone)]
pub struct QpHandle(Arc<Shared>);

/// Names a queue pair without keeping it.
#[derive(Debug)]
pub(crate) struct WeakQp(Weak<Shared>);

impl WeakQp {
    pub(crate) fn upgrade(&self) -> Option<QpHandle> {
        self.0.upgrade().map(QpHandle)
    }

    pub(in crate::verbs) fn is_alive(&self) -> bool {
        self.0.strong_count() != 0
    }
}

impl QpHandle {
    fn new(
        kernel: KernelQp,
        options: QpOptions,
        queues: Option<Queues>,
        target: Option<XrcTarget>,
    ) -> Self {
        let number = kernel.number();
        let body = Body::new(kernel, queues);
        Self(Arc::new(Shared {
            body,
            number,
            target,
            options,
        }))
    }

    pub(super) fn with_queues(kernel: KernelQp, granted: QpOptions, queues: Queues) -> Self {
        let (index, cqs) = (
            queues.memory.user_index(),
            queues.cqs().map(CqHandle::clone),
        );
        let handle = Self::new(kernel, granted, Some(queues), None);
        handle.set_context(handle.options().context);
        for cq in cqs {
            cq.admit(index, Arc::downgrade(&handle.0) as Weak<dyn Member>);
        }
        handle
    }

    pub(in crate::verbs) fn xrc_target(
        kernel: KernelQp,
        options: QpOptions,
        target: XrcTarget,
    ) -> Self {
        Self::new(kernel, options, None, Some(target))
    }

    pub(crate) fn downgrade(&self) -> WeakQp {
        WeakQp(Arc::downgrade(&self.0))
    }

    #[inline]
    pub(crate) fn queues(&self) -> Option<&Queues> {
        self.0.body.queues.as_ref()
    }

    pub(super) fn control(&self) -> std::sync::MutexGuard<'_, Control> {
        lock(&self.0.body.control)
    }

    pub(crate) fn with_kernel<T>(&self, call: impl FnOnce(&KernelQp) -> T) -> T {
        call(&self.control().kernel)
    }

    #[inline]
    pub(crate) fn is_raw(&self) -> bool {
        self.0.options.qp_type == QpType::RawPacket
    }

    /// What its completions give as their [`context`](Completion::context).
    pub fn context(&self) -> u64 {
        self.queues()
            .map_or(0, |it| it.memory.entry().send.side.context())
    }

    /// Changes the [`context`](Completion::context) of every completion that has yet to be polled.
    pub fn set_context(&self, context: u64) {
        if let Some(queues) = self.queues() {
            queues.memory.entry().send.side.set_context(context);
            self.0.set_receive_context(context);
        }
    }

    /// The number by which peers address it.
    #[inline]
    pub fn number(&self) -> QpNumber {
        self.0.number
    }

    /// What it was created with, with the sizes that it was granted.
    pub fn options(&self) -> &QpOptions {
        &self.0.options
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        match (self.queues(), &self.0.target) {
            (Some(queues), _) => queues.domain.device(),
            (None, Some(target)) => target.domain.device(),
            (None, None) => unreachable!("a QP without queues is an XRC target"),
        }
    }

    /// Its protection domain. An XRC target has none.
    pub fn protection_domain(&self) -> Option<&ProtectionDomain> {
        self.queues().map(|queues| &queues.domain)
    }

    /// Asks the card for its state.
    pub fn state(&self) -> Result<QpState> {
        self.state_of(&self.control())
    }

    /// Asks the card for its state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpInfo> {
        let control = self.control();
        let mut attributes = match self.is_raw() {
            true => self.raw_attributes(&control)?,
            false => control.kernel.query()?,
        };
        if let (Some(address), Some(level)) = (&mut attributes.address, control.service_level) {
            address.service_level = level;
        }
        let state = attributes.state.ok_or_else(|| {
            Error::unsupported("the QP's state", "the kernel gave an unknown code")
        })?;
        Ok(QpInfo {
            state,
            attributes,
            options: self.options().clone(),
        })
    }

    /// What the peer needs in order to [`connect`](Self::connect) to this queue pair.
    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.local(&mut self.control())?.1)
    }

    fn local(&self, control: &mut Control) -> Result<(LocalPath, Endpoint)> {
        if let Some(local) = &control.local {
            return Ok(local.clone());
        }
        let options = &self.options().connection;
        let path = LocalPath::resolve(self.device().context(), options)?;
        let endpoint = path.endpoint(self.number(), options)?;
        Ok(control.local.insert((path, endpoint)).clone())
    }

    /// Takes a new or reset queue pair to RTS, connected to `remote`, with the attributes in its
    /// [`QpOptions::connection`].
    pub fn connect(&self, remote: &Endpoint) -> Result<()> {
        const OPERATION: &str = "connect a QP";
        let QpOptions {
            qp_type,
            connection,
            ..
        } = self.options();
        if !qp_type.is_connected() {
            return Err(Error::invalid(
                OPERATION,
                "its type",
                format!("is {qp_type}, which has no peer: call `activate`"),
            ));
        }
        let control = &mut *self.control();
        let (path, local) = self.local(control)?;
        self.start(
            OPERATION,
            control,
            &path.transitions(*qp_type, &local, remote, connection)?,
        )
    }

    /// Takes a new or reset queue pair that has no peer, such as a UD one, to RTS.
    pub fn activate(&self) -> Result<()> {
        const OPERATION: &str = "activate a QP";
        let qp_type = self.options().qp_type;
        if qp_type.is_connected() {
            return Err(Error::invalid(
                OPERATION,
                "its type",
                format!("is {qp_type}, which needs a peer: call `connect`"),
            ));
        }
        self.start(OPERATION, &mut self.control(), &self.peerless_steps())
    }

    /// Takes a reset queue pair to INIT, where it takes receives. A new one is there already.
    /// For a raw packet QP that state is RTR.
    pub fn initialise(&self) -> Result<()> {
        let control = &mut *self.control();
        self.peerless_steps()[..if self.is_raw() { 2 } else { 1 }]
            .iter()
            .try_for_each(|step| self.apply(control, step))
    }

    fn peerless_steps(&self) -> [QpAttributes; 3] {
        let QpOptions {
            qp_type,
            connection,
            source_qpn,
            ..
        } = self.options();
        let steps = unconnected_transitions(
            *qp_type,
            connection.psn.unwrap_or_else(Psn::random),
            connection,
        );
        // The kernel takes nothing but the state for a QP that borrows another's number.
        steps.map(|step| {
            if source_qpn.is_some() {
                QpAttributes {
                    state: step.state,
                    ..Default::default()
                }
            } else {
                step
            }
        })
    }

    fn start(
        &self,
        operation: &'static str,
        control: &mut Control,
        steps: &[QpAttributes; 3],
    ) -> Result<()> {
        let done = match self.state_of(control)? {
            QpState::Reset => 0,
            QpState::Init => 1,
            QpState::ReadyToReceive if self.is_raw() => 2,
            state => {
                return Err(Error::WrongState {
                    operation,
                    state,
                    needed: QpState::Init,
                });
            }
        };
        steps[done..]
            .iter()
            .try_for_each(|step| self.apply(control, step))
    }

    /// Sets exactly the given attributes. For RESET, use [`QueuePair::reset`](crate::QueuePair::reset),
    /// which has the rings to rewind.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        if attributes.state != Some(QpState::Reset) {
            return self.apply(&mut self.control(), attributes);
        }
        if self.queues().is_some() {
            return Err(Error::invalid(
                "modify a QP",
                "state",
                "is RESET, which needs `QueuePair::reset`",
            ));
        }
        self.reset(|| {})
    }

    fn apply(&self, control: &mut Control, attributes: &QpAttributes) -> Result<()> {
        if attributes.state == Some(QpState::ReadyToReceive) {
            self.check_last_peers_receives(control)?;
        }
        let Some(queues) = self.queues() else {
            return control.modify(attributes);
        };
        // After half a reset, the card would run old requests on buffers that have been given back.
        if self.0.body.control.is_poisoned() {
            let reason = "was being changed when a panic struck: drop it";
            return Err(Error::invalid("modify a QP", "the QP", reason));
        }
        // A stopped QP's buffers may be back with their owner, so it must never run again.
        queues
            .cqs()
            .into_iter()
            .try_for_each(CqHandle::known_failure)?;
        control.modify(attributes)?;
        match attributes.state {
            Some(QpState::Reset) => queues.memory.state().set(QueueState::Reset),
            // Its receive queue already runs in INIT, and only an empty record keeps frames out.
            Some(QpState::Init) if self.is_raw() => {}
            Some(QpState::Init | QpState::ReadyToReceive) => {
                queues.memory.state().set(QueueState::Receiving)
            }
            Some(QpState::ReadyToSend) => queues.memory.state().set(QueueState::Sending),
            _ => {}
        }
        if let Some(address) = attributes.address {
            let gids = address.route.map(|route| {
                let source = self
                    .device()
                    .context()
                    .query_gid(address.port, route.source_index)
                    .ok()
                    .flatten();
                [
                    source.map_or(Gid::default(), |entry| entry.gid),
                    route.destination,
                ]
            });
            queues
                .memory
                .entry()
                .send
                .set_path(gids.unwrap_or_default().map(Gid::octets));
        }
        Ok(())
    }

    /// Has a UD queue pair receive a multicast group's datagrams. The LID is the group's on
    /// InfiniBand, and zero on RoCE. It leaves its groups when it is dropped.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        self.join_multicast(group, lid, Joiner::Caller)
    }

    pub(crate) fn join_multicast(&self, group: Gid, lid: Lid, joiner: Joiner) -> Result<()> {
        self.control().kernel.attach_multicast(group, lid, joiner)
    }

    /// Undoes `joiner`'s attachment and no other.
    pub(crate) fn leave_multicast(&self, group: Gid, joiner: Joiner) -> Result<()> {
        self.control().kernel.leave_multicast(group, joiner)
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        self.control().kernel.detach_multicast(group, lid)
    }
}

impl Shared {
    fn set_receive_context(&self, context: u64) {
        // Some of a tag-matching SRQ's CQEs name the SRQ, so none gives a context.
        let context = match &self.options.srq {
            Some(srq) if srq.matches_tags() => Completion::NO_CONTEXT,
            _ => context,
        };
        if let Some(queues) = &self.body.queues {
            queues.memory.entry().receive.set_context(context);
        }
    }
}

impl Member for Shared {
    fn stop(&self) {
        self.body.stop();
    }

    fn is_stopped(&self) -> bool {
        self.body.is_stopped()
    }

    /// It would go on acknowledging messages that nobody gets, and on an SRQ with entries that other QPs
    /// need. One that has no receives may be there only to serve memory, and goes on.
    fn lose_poller(&self, cq: PollerKey) {
        let Some(queues) = (self.body.queues.as_ref()).filter(|it| it.receive_cq.key() == cq)
        else {
            return;
        };
        let acknowledges = self.options.qp_type == QpType::Rc && queues.memory.holds_receives();
        if self.options.srq.is_some() || acknowledges {
            // A QP that cannot be moved to the error state is in RESET, or has lost its device.
            let _ = lock(&self.body.control).modify(&QpAttributes::for_state(QpState::Error));
        }
    }

    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>) {
        // SAFETY: the caller is that CQ's poller, and has taken the CQEs that each call needs gone.
        unsafe {
            self.body.abandon(cq, out);
            if let Some(srq) = self.options.srq.as_ref().filter(|_| cq_is_still) {
                srq.abandon_from(cq, out);
            }
        }
    }
}

impl PartialEq for QpHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for QpHandle {}

impl fmt::Debug for QpHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} QP {}", self.options().qp_type, self.number())
    }
}
