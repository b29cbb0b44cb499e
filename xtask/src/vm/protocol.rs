//! What the host and the agent in the guest say to each other, over one virtio serial port.

use std::ffi::OsString;
use std::fmt;
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A program to run in the guest. No shell reads its arguments, and its input is empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The program, then its arguments.
    pub argv: Vec<OsString>,
    /// Variables on top of the guest's own.
    pub env: Vec<(OsString, OsString)>,
    /// Whether it runs as an ordinary user instead of root.
    pub user: bool,
    /// When it is killed.
    pub timeout: Duration,
}

impl Job {
    /// A job for root, with five minutes to run.
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            env: Vec::new(),
            user: false,
            timeout: Duration::from_secs(300),
        }
    }
}

/// One of a job's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    TimedOut,
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);

    /// The code that a shell, or `timeout`, would give.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
            Self::TimedOut => 124,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exit code {code}"),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
            Self::TimedOut => f.write_str("timed out"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Run(Job),
    PowerOff,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Ready,
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    Exited(Exit),
}

pub(super) fn send(mut port: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(port.write_all(&rmp_serde::to_vec(message)?)?)
}

pub(super) fn receive<T: DeserializeOwned>(port: impl Read) -> Result<T> {
    Ok(rmp_serde::from_read(port)?)
}
