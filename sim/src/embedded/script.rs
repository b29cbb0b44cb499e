//! Counting, logging and failing commands, for tests.

use std::fmt::{Debug, Write};

use super::errno::{Errno, Result};

/// The way by which a command came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Via {
    /// A native ioctl method.
    Ioctl,
    /// A write command inside the INVOKE_WRITE ioctl.
    InvokeWrite,
    /// A `write` on the uverbs or rdma_cm file.
    Write,
    /// An `mmap` of the uverbs file.
    Mmap,
}

/// An entry of the [command log](crate::Fabric::start_command_log).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The kernel's name for the write command, such as `CREATE_QP`, `REG_MR` or `DEALLOC_PD`. An extended command
    /// or an ioctl method that does the same job has the same name, and those of rdma_cm start with `CM_`.
    pub name: &'static str,
    /// How it came.
    pub via: Via,
    /// Its fields, as far as they were decoded. The format is for people to read, and may change.
    pub detail: String,
    /// Why it was refused, if it was.
    pub errno: Option<i32>,
}

/// What a command's handler has to say besides its result.
#[derive(Debug, Default)]
pub(super) struct Notes {
    detail: Option<String>,
    /// The command tried to destroy something that does not exist.
    pub unknown_handle: bool,
}

impl Notes {
    pub fn add(&mut self, decoded: &dyn Debug) {
        if let Some(detail) = &mut self.detail {
            let gap = if detail.is_empty() { "" } else { " " };
            write!(detail, "{gap}{decoded:?}").expect("a string takes any text");
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    /// The command that brings the count to this.
    Count(u64),
    Name(String),
}

#[derive(Debug, Default)]
pub(super) struct Script {
    pub count: u64,
    pub unknown_destroys: u64,
    pub failures: Vec<(Trigger, Errno)>,
    pub log: Option<Vec<Command>>,
}

impl Script {
    /// Runs a command, unless it is due to fail.
    pub fn run<T>(
        &mut self,
        name: &'static str,
        via: Via,
        command: impl FnOnce(&mut Notes) -> Result<T>,
    ) -> Result<T> {
        self.count += 1;
        let due = self.failures.iter().position(|(trigger, _)| match trigger {
            Trigger::Count(count) => *count == self.count,
            Trigger::Name(wanted) => wanted.eq_ignore_ascii_case(name),
        });
        let mut notes = Notes {
            detail: self.log.as_ref().map(|_| String::new()),
            unknown_handle: false,
        };
        let result = match due {
            Some(index) => Err(self.failures.remove(index).1),
            None => command(&mut notes),
        };
        self.unknown_destroys += u64::from(notes.unknown_handle);
        let errno = result.as_ref().err().map(|errno| errno.0);
        tracing::trace!(name, ?via, errno, "software card command");
        if let Some(log) = &mut self.log {
            log.push(Command {
                name,
                via,
                detail: notes.detail.unwrap_or_default(),
                errno,
            });
        }
        result
    }
}
