//! The kernel ABI.
