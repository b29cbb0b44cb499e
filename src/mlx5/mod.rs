//! The card: doorbells, barriers, and the send, receive and completion rings.
//!
//! This layer knows memory and barriers, not file descriptors. Whatever it does to memory that
//! another thread or the card can see goes through [`shim`], which the loom models replace.

#![allow(unsafe_code)]

pub(crate) mod completion;
pub(crate) mod completion_ring;
pub(crate) mod cqe;
pub(crate) mod doorbell;
#[cfg(test)]
mod doorbell_tests;
pub(crate) mod frame;
pub(crate) mod lease;
pub(crate) mod payload;
pub(crate) mod receive_ring;
pub(crate) mod request;
pub(crate) mod retire;
pub(crate) mod route;
pub(crate) mod send_ring;
pub(crate) mod shared_receive_ring;
pub(crate) mod shared_send_ring;
#[cfg(not(loom_models))]
pub(crate) mod shim;
pub(crate) mod slot;
pub(crate) mod tm;
pub(crate) mod wqe;

#[cfg(loom_models)]
use crate::shim;
