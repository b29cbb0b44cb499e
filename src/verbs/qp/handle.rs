//! A queue pair's control path: connecting, modifying and querying.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};

use super::queues::Queues;
use crate::mlx5::completion::Completion;
use crate::mlx5::doorbell::Phase;
use crate::mlx5::route::{PollerKey, Route};
use crate::os::lock;
use crate::types::{Error, Gid, Lid, Psn, QpAttributes, QpNumber, QpState, QpType, Result};
use crate::uverbs_ioctl::KernelQp;
use crate::verbs::connect::{LocalPath, unconnected_transitions};
use crate::verbs::cq::{CqHandle, Member};
use crate::verbs::qp::QpOptions;
use crate::verbs::{Device, Endpoint, ProtectionDomain, XrcDomain};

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

enum Body {
    Queues(Queues),
    XrcTarget(XrcDomain),
}

struct Control {
    kernel: KernelQp,
    /// What the peer has been told. Its PSN is random, so it is kept until a reset.
    local: Option<(LocalPath, Endpoint)>,
    /// On RoCE the kernel stores this in one field of the card's and reports another.
    service_level: Option<u8>,
}

impl Control {
    fn modify(&mut self, attributes: &QpAttributes) -> Result<()> {
        self.kernel.modify(attributes)?;
        if attributes.address.is_some() || attributes.state == Some(QpState::Reset) {
            self.service_level = attributes.address.map(|address| address.service_level);
        }
        Ok(())
    }
}

struct Shared {
    control: Mutex<Control>,
    number: QpNumber,
    body: Body,
    options: QpOptions,
}

/// Connects, modifies and queries a queue pair, from any thread. It cannot post.
///
/// An XRC target has no rings, so this is all that there is of it.
#[derive(Clone)]
pub struct QpHandle(Arc<Shared>);

impl QpHandle {
    fn new(kernel: KernelQp, options: QpOptions, body: Body) -> Self {
        let number = kernel.number();
        Self(Arc::new(Shared {
            control: Mutex::new(Control {
                kernel,
                local: None,
                service_level: None,
            }),
            number,
            body,
            options,
        }))
    }

    pub(super) fn with_queues(kernel: KernelQp, granted: QpOptions, queues: Queues) -> Self {
        let (route, cqs) = (
            queues.memory.route_index(),
            queues.cqs().map(CqHandle::clone),
        );
        let handle = Self::new(kernel, granted, Body::Queues(queues));
        for cq in cqs {
            cq.admit(route, Arc::downgrade(&handle.0) as Weak<dyn Member>);
        }
        handle
    }

    pub(in crate::verbs) fn xrc_target(
        kernel: KernelQp,
        options: QpOptions,
        domain: XrcDomain,
    ) -> Self {
        Self::new(kernel, options, Body::XrcTarget(domain))
    }

    pub(super) fn queues(&self) -> Option<&Queues> {
        self.0.queues()
    }

    pub(crate) fn with_kernel<T>(&self, call: impl FnOnce(&KernelQp) -> T) -> T {
        call(&lock(&self.0.control).kernel)
    }

    /// The route of a raw packet QP that receives on `cq`.
    #[inline(always)]
    pub(crate) fn frame_route(&self, cq: &CqHandle) -> Option<&Route> {
        let queues = self.0.queues()?;
        (self.is_raw() && queues.receive_cq == *cq).then(|| queues.memory.route())
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.is_stopped()
    }

    #[inline(always)]
    fn is_raw(&self) -> bool {
        self.0.options.qp_type == QpType::RawPacket
    }

    /// The number by which peers address it.
    pub fn number(&self) -> QpNumber {
        self.0.number
    }

    /// What it was created with, with the sizes that it was granted.
    pub fn options(&self) -> &QpOptions {
        &self.0.options
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        match &self.0.body {
            Body::Queues(queues) => queues.domain.device(),
            Body::XrcTarget(domain) => domain.device(),
        }
    }

    /// Its protection domain. An XRC target has none.
    pub fn protection_domain(&self) -> Option<&ProtectionDomain> {
        self.queues().map(|queues| &queues.domain)
    }

    /// Asks the card for its state.
    pub fn state(&self) -> Result<QpState> {
        lock(&self.0.control).kernel.state()
    }

    /// Asks the card for its state and attributes.
    pub fn query(&self) -> Result<QpInfo> {
        let control = lock(&self.0.control);
        let mut attributes = control.kernel.query()?;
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
        Ok(self.local(&mut lock(&self.0.control))?.1)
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
        let control = &mut *lock(&self.0.control);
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
        self.start(
            OPERATION,
            &mut lock(&self.0.control),
            &self.peerless_steps(),
        )
    }

    /// Takes a reset queue pair to INIT, where it takes receives. A new one is there already.
    /// For a raw packet QP that state is RTR.
    pub fn initialise(&self) -> Result<()> {
        let control = &mut *lock(&self.0.control);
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
        let done = match control.kernel.state()? {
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
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        if attributes.state != Some(QpState::Reset) {
            return self.apply(&mut lock(&self.0.control), attributes);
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

    /// Calls `rewind` while the QP is in RESET and no other thread can take it out.
    pub(super) fn reset(&self, rewind: impl FnOnce()) -> Result<()> {
        let control = &mut *lock(&self.0.control);
        self.0.leave_srq(control);
        self.apply(control, &QpAttributes::for_state(QpState::Reset))?;
        control.local = None;
        rewind();
        Ok(())
    }

    fn apply(&self, control: &mut Control, attributes: &QpAttributes) -> Result<()> {
        let Some(queues) = self.queues() else {
            return control.modify(attributes);
        };
        // After half a reset, the card would run old requests on buffers that have been given back.
        if self.0.control.is_poisoned() {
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
            Some(QpState::Reset) => queues.memory.gate.set(Phase::Reset),
            // Its receive queue already runs in INIT, and only an empty record keeps frames out.
            Some(QpState::Init) if self.is_raw() => {}
            Some(QpState::Init | QpState::ReadyToReceive) => {
                queues.memory.gate.set(Phase::Receiving)
            }
            Some(QpState::ReadyToSend) => queues.memory.gate.set(Phase::Sending),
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
                .route()
                .send
                .set_path(gids.unwrap_or_default().map(Gid::octets));
        }
        Ok(())
    }

    /// Has a UD queue pair receive a multicast group's datagrams. The LID is the group's on
    /// InfiniBand, and zero on RoCE. It leaves its groups when it is dropped.
    pub fn attach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        lock(&self.0.control).kernel.attach_multicast(group, lid)
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    pub fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        lock(&self.0.control).kernel.detach_multicast(group, lid)
    }
}

impl Shared {
    fn leave_srq(&self, control: &Control) {
        if self.options.srq.is_some() {
            control.kernel.leave_srq();
        }
    }

    fn queues(&self) -> Option<&Queues> {
        match &self.body {
            Body::Queues(queues) => Some(queues),
            Body::XrcTarget(_) => None,
        }
    }
}

impl Member for Shared {
    fn stop(&self) {
        if let Some(queues) = self.queues() {
            queues.stop(&mut lock(&self.control).kernel);
        }
    }

    fn is_stopped(&self) -> bool {
        self.queues().is_some_and(Queues::is_stopped)
    }

    unsafe fn abandon(&self, cq: PollerKey, cq_is_still: bool, out: &mut VecDeque<Completion>) {
        let Some(queues) = self.queues() else { return };
        // SAFETY: the caller's promise.
        unsafe {
            queues.abandon(self.number, cq, out);
            if let Some(srq) = self.options.srq.as_ref().filter(|_| cq_is_still) {
                srq.abandon_from(cq, out);
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Some(queues) = self.queues() else { return };
        // The card or a poller may use the rings and their buffers, so a refusal or a panic leaks them.
        let hold = ManuallyDrop::new(Arc::clone(&queues.memory));
        let control = &mut *lock(&self.control);
        self.leave_srq(control);
        if control.kernel.destroy().is_ok() {
            queues.retire();
            drop(ManuallyDrop::into_inner(hold));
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
