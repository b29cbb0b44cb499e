//! Memory windows. The kernel only makes and destroys them: binding is a request on a send queue.

use std::sync::Arc;

use super::abi::verbs::{self, command};
use super::command::Command;
use super::context::Context;
use super::object::{Handle, Object, kind};
use crate::types::{RemoteKey, Result};

/// The kernel's `ib_mw_type`.
#[derive(Clone, Copy)]
pub(crate) enum WindowType {
    /// It opens on every QP of its domain, and no peer can invalidate it.
    One = 1,
    /// A bind ties it to one QP, whose peer can invalidate it.
    Two = 2,
}

impl Context {
    /// A window that is bound to nothing, and its first key.
    pub(crate) fn alloc_window(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
        kind: WindowType,
    ) -> Result<(Object<kind::Mw>, RemoteKey)> {
        let request = verbs::AllocMw {
            pd_handle: pd.raw(),
            mw_type: kind as u8,
            ..Default::default()
        };
        let mut response = verbs::AllocMwResponse::default();
        self.run(
            "allocate a memory window",
            Command::plain(command::ALLOC_MW, &request).response(&mut response),
        )?;
        tracing::debug!(handle = response.mw_handle, "allocated a memory window");
        let object = Object::new(self, response.mw_handle);
        Ok((object, RemoteKey::new(response.rkey)))
    }
}
