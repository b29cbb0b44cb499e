//! Kernel objects, and how each kind is destroyed.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::ioctl::{attribute, method, object};
use super::abi::mlx5::uar;
use super::abi::verbs::{command, extended};
use super::abi::{flow, qp, verbs};
use super::command::{Command, Ioctl};
use super::context::Context;
use super::events::UserHandle;
use super::seam::DeviceFile;
use crate::types::{AsyncEvent, Error, Result, Transport};

/// The kinds of [`Object`].
pub(crate) mod kind {
    pub(crate) enum Pd {}
    pub(crate) enum Mr {}
    pub(crate) enum Mw {}
    pub(crate) enum Uar {}
    pub(crate) enum Cq {}
    pub(crate) enum Srq {}
    pub(crate) enum Xrcd {}
    pub(crate) enum Qp {}
    pub(crate) enum Ah {}
    pub(crate) enum Flow {}
}

/// The kernel's name for an object within its context. The kernel reuses it at once after a destroy.
pub(crate) struct Handle<K>(u32, PhantomData<fn() -> K>);

impl<K> Handle<K> {
    pub(super) fn raw(self) -> u32 {
        self.0
    }
}

impl<K> Clone for Handle<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Handle<K> {}

impl<K> fmt::Debug for Handle<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

/// A kind of object, which knows the commands that destroy it.
#[allow(private_interfaces)]
pub(crate) trait Kind: Sized {
    const DESTROY: &'static str;

    fn destroy(file: &DeviceFile, handle: Handle<Self>, transport: Transport) -> Result<(), Errno>;
}

/// Implements [`Kind`] from the ioctl's ids and the `write` command, with their response if any.
macro_rules! kinds {
    ($($kind:ident, $operation:literal, ($object:ident, $method:ident, $id:ident),
        $framing:ident($code:expr, $($request:ident)::+ { $field:ident })
        $(-> $response_id:ident: $response:ty)?;)*) => {$(
        #[allow(private_interfaces)]
        impl Kind for kind::$kind {
            const DESTROY: &'static str = $operation;

            #[allow(clippy::needless_update)]
            fn destroy(file: &DeviceFile, handle: Handle<Self>, via: Transport) -> Result<(), Errno> {
                let mut response = [0u8; 0 $(+ size_of::<$response>())?];
                if via == Transport::Write {
                    let request = $($request)::+ { $field: handle.0, ..Default::default() };
                    return Command::$framing($code, &request).response(&mut response).run(file, via);
                }
                Ioctl::new(object::$object, method::$method)
                    $(.output(attribute::$response_id, response.as_mut_bytes()))?
                    .handle(attribute::$id, handle)
                    .run(file)
                    .map(drop)
            }
        }
    )*};
}

kinds! {
    Pd, "free a protection domain", (PD, PD_DESTROY, DESTROY_PD_HANDLE),
        plain(command::DEALLOC_PD, verbs::DeallocPd { pd_handle });
    Mr, "deregister memory", (MR, MR_DESTROY, DESTROY_MR_HANDLE),
        plain(command::DEREG_MR, verbs::DeregMr { mr_handle });
    Mw, "free a memory window", (MW, MW_DESTROY, DESTROY_MW_HANDLE),
        plain(command::DEALLOC_MW, verbs::DeallocMw { mw_handle });
    Xrcd, "close an XRC domain", (XRCD, XRCD_DESTROY, DESTROY_XRCD_HANDLE),
        plain(command::CLOSE_XRCD, verbs::CloseXrcd { xrcd_handle });
    Ah, "destroy an address handle", (AH, AH_DESTROY, DESTROY_AH_HANDLE),
        plain(command::DESTROY_AH, qp::DestroyAh { ah_handle });
    Flow, "remove a flow rule", (FLOW, FLOW_DESTROY, DESTROY_FLOW_HANDLE),
        extended(extended::DESTROY_FLOW, flow::DestroyFlow { flow_handle });
    Cq, "destroy a CQ", (CQ, CQ_DESTROY, DESTROY_CQ_HANDLE),
        plain(command::DESTROY_CQ, verbs::DestroyCq { cq_handle })
        -> DESTROY_CQ_RESP: verbs::DestroyCqResponse;
    Srq, "destroy an SRQ", (SRQ, SRQ_DESTROY, DESTROY_SRQ_HANDLE),
        plain(command::DESTROY_SRQ, verbs::DestroySrq { srq_handle })
        -> DESTROY_SRQ_RESP: verbs::DestroySrqResponse;
    Qp, "destroy a QP", (QP, QP_DESTROY, DESTROY_QP_HANDLE),
        plain(command::DESTROY_QP, qp::DestroyQp { qp_handle })
        -> DESTROY_QP_RESP: qp::DestroyQpResponse;
}

#[allow(private_interfaces)]
impl Kind for kind::Uar {
    const DESTROY: &'static str = "free a UAR";

    /// Dynamic UARs have no `write` command.
    fn destroy(file: &DeviceFile, handle: Handle<Self>, _: Transport) -> Result<(), Errno> {
        Ioctl::new(uar::OBJECT_UAR, uar::METHOD_UAR_OBJ_DESTROY)
            .handle(uar::ATTR_UAR_OBJ_DESTROY_HANDLE, handle)
            .run(file)
            .map(drop)
    }
}

/// An object in the kernel, destroyed on drop. It keeps its context open, but not its parents.
pub(crate) struct Object<K: Kind> {
    context: Arc<Context>,
    handle: Handle<K>,
    /// The name under which its events arrive, if it has any.
    user_handle: Option<UserHandle>,
    destroyed: bool,
}

impl<K: Kind> Object<K> {
    pub(super) fn new(context: &Arc<Context>, handle: u32) -> Self {
        Self {
            context: Arc::clone(context),
            handle: Handle(handle, PhantomData),
            user_handle: None,
            destroyed: false,
        }
    }

    /// Has the object's async events reported under the card's `number` for it.
    pub(super) fn with_events(mut self, user_handle: UserHandle, number: u32) -> Self {
        self.context.events.register(user_handle, number);
        self.user_handle = Some(user_handle);
        self
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The handle, to name this object as another's parent. It means nothing after a destroy.
    pub(crate) fn handle(&self) -> Handle<K> {
        self.handle
    }

    /// The handle, for a command on the object itself.
    pub(super) fn live_handle(&self, operation: &'static str) -> Result<u32> {
        self.context.check_owner(operation)?;
        if self.destroyed {
            return Err(Error::invalid(
                operation,
                "the object",
                "is already destroyed",
            ));
        }
        Ok(self.handle.0)
    }

    /// Destroys the object, unless that is done already.
    ///
    /// `Ok` means that the card has let go of the object's memory, which also holds once the
    /// device is removed. After an error that memory must be leaked. In a forked child this does
    /// nothing and fails.
    pub(crate) fn destroy(&mut self) -> Result<()> {
        if self.destroyed {
            return Ok(());
        }
        self.live_handle(K::DESTROY)?;
        let context = &self.context;
        let result = match K::destroy(&context.file, self.handle, context.transport) {
            // A change of credentials must not strand the object, and the ioctl still works.
            Err(Errno::EACCES) => K::destroy(&context.file, self.handle, Transport::Ioctl),
            other => other,
        };
        match result.map_err(|errno| context.explain(K::DESTROY, errno)) {
            Ok(()) => {}
            Err(Error::DeviceRemoved { .. }) if context.await_teardown() => {}
            Err(error) => return Err(error),
        }
        self.destroyed = true;
        if let Some(user_handle) = self.user_handle {
            context.events.unregister(user_handle);
        }
        tracing::debug!(operation = K::DESTROY, handle = ?self.handle, "destroyed an object");
        Ok(())
    }
}

impl Object<kind::Qp> {
    /// Whether its last-receive event has come since the last call, or never will. It does not wait.
    pub(super) fn has_reached_last_receive(&self) -> bool {
        let context = &self.context;
        context.check_health(drop).is_err()
            || self
                .user_handle
                .is_none_or(|it| context.events.take_last_receive(it))
    }

    pub(super) fn with_fault<T: Default>(
        &self,
        change: impl FnOnce(&mut Option<AsyncEvent>) -> T,
    ) -> T {
        (self.user_handle).map_or_else(T::default, |it| self.context.events.with_fault(it, change))
    }
}

impl Object<kind::Cq> {
    /// Whether the CQ's error event has been read, by a health check or by anyone else.
    pub(crate) fn has_failed(&self) -> bool {
        self.user_handle
            .is_some_and(|user_handle| self.context.events.overran(user_handle))
    }
}

impl<K: Kind> Drop for Object<K> {
    fn drop(&mut self) {
        // A forked child must not log either: another thread may have held the subscriber's lock.
        if self.context.check_owner(K::DESTROY).is_ok()
            && let Err(error) = self.destroy()
        {
            tracing::warn!(%error, "leaked a kernel object until the device is closed");
        }
    }
}

impl<K: Kind> fmt::Debug for Object<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
