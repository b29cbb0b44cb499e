//! The C API: a thin layer over the public Rust API. docs/c-api.md is its manual.
//!
//! The doc comments here become those of `include/mlx5_direct.h`. An argument is an `Option` of a
//! reference wherever it can be, so a null pointer is an error, and a `const` handle is a shared one.
//!
//! SAFETY comments cite these rules, which the header lays on its callers:
//!
//! 1. A pointer is null, or is aligned and has as much memory behind it as its call says.
//! 2. A handle is one that the library gave and has not taken back. One that is not `const` is in
//!    one call at a time.
//! 3. A callback returns normally, and uses no handle that the call which runs it was given.
//! 4. Memory that the caller registers stays mapped until its `release` is called.
//! 5. The fields that the header calls private are as the library left them, or zero.

#![allow(unsafe_code, non_camel_case_types)]

#[macro_use]
mod arguments;

mod clock;
mod cm;
mod completion;
mod cq;
mod device;
mod feed;
mod frames;
mod memory;
mod qp;
mod receiver;
mod request;
mod sending;
mod sim;
mod status;
mod tags;
