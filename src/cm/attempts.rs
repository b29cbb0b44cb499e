//! Tries each address of a name in turn, as `std::net` does.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::Options;
use crate::types::{Error, RejectReason, Result};
use crate::verbs::waiting::{Deadline, Timebase};

/// A peer that still has a dead connection to our QP's number rejects us, and ends that connection
/// in one round trip. These are the pauses before each further try.
const STALE_PAUSES: [Duration; 4] = [
    Duration::from_millis(5),
    Duration::from_millis(50),
    Duration::from_millis(250),
    Duration::from_millis(1000),
];

/// The address to try now, and those to come.
pub(super) struct Attempts {
    pub(super) peer: SocketAddr,
    untried: std::vec::IntoIter<SocketAddr>,
    stale_retries: usize,
    operation: &'static str,
    timebase: Timebase,
}

impl Attempts {
    pub(super) fn new(
        operation: &'static str,
        addresses: io::Result<impl Iterator<Item = SocketAddr>>,
        options: &Options,
    ) -> Result<Self> {
        let invalid = |reason: String| Error::invalid(operation, "the address", reason);
        let addresses =
            addresses.map_err(|error| invalid(format!("is not a known HOST:PORT: {error}")))?;
        let mut untried = Vec::from_iter(addresses.map(super::canonical)).into_iter();
        Ok(Self {
            peer: (untried.next()).ok_or_else(|| invalid("names no host".into()))?,
            untried,
            stale_retries: 0,
            operation,
            timebase: options.timebase(),
        })
    }

    /// Moves on after a failure, with a pause if one is needed. It gives back an error that is final.
    fn recover(&mut self, error: Error) -> Result<()> {
        let end = Deadline::after(self.timebase.clone(), self.pause_after(error)?);
        while !end.has_passed() {
            (self.timebase.poll(&mut [], Some(end.left())))
                .map_err(|errno| Error::kernel(self.operation, errno))?;
        }
        Ok(())
    }

    /// As [`recover`](Self::recover).
    #[cfg(feature = "tokio")]
    pub(super) async fn recover_async(&mut self, error: Error) -> Result<()> {
        let pause = self.pause_after(error)?;
        self.timebase.elapse(Some(pause)).await;
        Ok(())
    }

    fn pause_after(&mut self, error: Error) -> Result<Duration> {
        match error {
            Error::Rejected {
                reason: RejectReason::StaleConnection,
                ..
            } => {
                self.stale_retries += 1;
                (STALE_PAUSES.get(self.stale_retries - 1).copied()).ok_or(error)
            }
            Error::NoListener { .. }
            | Error::Unreachable { .. }
            | Error::NoRdmaDevice { .. }
            | Error::NoDevice(_)
            | Error::TimedOut { .. }
            | Error::InvalidArgument { .. } => {
                (self.peer, self.stale_retries) = (self.untried.next().ok_or(error)?, 0);
                Ok(Duration::ZERO)
            }
            // A rejection is an answer, which the next address's error must not hide.
            _ => Err(error),
        }
    }
}

pub(super) fn first_success<T>(
    operation: &'static str,
    addresses: io::Result<impl Iterator<Item = SocketAddr>>,
    options: &Options,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut attempts = Attempts::new(operation, addresses, options)?;
    loop {
        match attempt(attempts.peer) {
            Ok(value) => return Ok(value),
            Err(error) => attempts.recover(error)?,
        }
    }
}

/// As [`first_success`].
#[cfg(feature = "tokio")]
pub(super) async fn first_success_async<T, F: Future<Output = Result<T>>>(
    operation: &'static str,
    address: impl tokio::net::ToSocketAddrs,
    options: &Options,
    mut attempt: impl FnMut(SocketAddr) -> F,
) -> Result<T> {
    let mut attempts = Attempts::new(operation, tokio::net::lookup_host(address).await, options)?;
    loop {
        match attempt(attempts.peer).await {
            Ok(value) => return Ok(value),
            Err(error) => attempts.recover_async(error).await?,
        }
    }
}
