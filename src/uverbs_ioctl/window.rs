//! Memory windows. The kernel only makes and destroys them: binding is a request on a send queue.

use std::sync::Arc;

use super::abi::verbs::{self, command};
use super::command::Command;
use super::context::Context;
use super::object::{Handle, Object, kind};
use crate::types::{RemoteKey, Result};

/// `IB_MW_TYPE_2`, which a bind ties to one QP, and which that QP's peer can invalidate.
const TYPE_2: u8 = 2;

impl Context {
    /// A type 2 window that is bound to nothing, and its first key.
    pub(crate) fn alloc_window(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
    ) -> Result<(Object<kind::Mw>, RemoteKey)> {
        let request = verbs::AllocMw {
            pd_handle: pd.raw(),
            mw_type: TYPE_2,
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
