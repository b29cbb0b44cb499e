//! Tests of the embedded face, in bare bytes: they use neither the driver's structs nor the card's.
#![allow(unsafe_code)]

/// Concatenates values in memory order.
macro_rules! bytes {
    ($($value:expr),* $(,)?) => { [$(zerocopy::IntoBytes::as_bytes(&$value)),*].concat() };
}

mod cm_support;
mod completion_queues;
mod controls;
mod dc;
mod ethernet;
mod fast_path;
mod keys;
mod queues;
mod rdma_cm;
mod refusals;
mod replay;
mod support;
