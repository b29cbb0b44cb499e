//! The kernel's RDMA interface.

pub(crate) mod ids;
