//! The card: its WQE and CQE layouts, and the send, receive and completion rings.
//!
//! This layer knows memory and barriers, not file descriptors. Whatever it does to memory that
//! another thread or the card can see goes through [`shim`], which the loom models replace.
//!
//! # Ownership rules
//!
//! SAFETY comments cite these by number. `docs/ordering.md` has the barrier behind each handover.
//!
//! 1. **A queue's memory outlives its users.** That is its WQEs or CQEs, doorbell record, slots and
//!    entry in the [user index table](user_index). The control path frees them only after the card
//!    has let go, the poster is gone, and each poller has passed the queue's last CQE.
//! 2. **A queue has one poster, which owns a free slot and its WQE.** A send slot is free once the
//!    tail has passed it, a receive slot once it is vacant, and an SRQ or tag entry once it has come
//!    back through a [`ReturnRing`](rq::ReturnRing). The shared sender hands out free slots singly.
//! 3. **A full slot owns its request's memory, and only a poller empties it.** Until then nobody
//!    writes the slot or its WQE. The card names an SRQ entry in one CQE, so one poller meets it.
//! 4. **A CQ has one poller, which owns a CQE** from seeing its owner bit until it publishes a
//!    consumer index past it. Nothing in a CQE is trusted to be in range: every index is masked.
//! 5. **A side of a table entry is written only while it is closed.** A poller that finds its own
//!    key there may use the side until it publishes a consumer index past the CQE that named it.
//! 6. **A BlueFlame register has one user at a time**, who rings only for complete WQEs.
//! 7. **The CPU touches a request's memory only if its type allows that.** A queue whose poller may
//!    copy a message out of a CQE takes only host memory, and so does a frame's inline header.

#![allow(unsafe_code)]

pub(crate) mod completion;
pub(crate) mod cq;
pub(crate) mod cqe;
pub(crate) mod dc;
pub(crate) mod doorbell;
#[cfg(all(test, not(loom_models)))]
mod doorbell_tests;
pub(crate) mod lease;
pub(crate) mod operation;
pub(crate) mod payload;
pub(crate) mod request;
pub(crate) mod ring;
pub(crate) mod rq;
#[cfg(not(loom_models))]
pub(crate) mod shim;
pub(crate) mod slot;
pub(crate) mod sq;
pub(crate) mod status;
pub(crate) mod tm;
pub(crate) mod user_index;
pub(crate) mod window;
pub(crate) mod wqe;

#[cfg(loom_models)]
use crate::shim;
