//! Why a connection could not be made.

use std::net::SocketAddr;

use nix::errno::Errno;

use crate::types::{Error, RejectReason, Result};
use crate::uverbs_ioctl::cm::{CmEvent, Service};

/// The error for an event that ends an attempt to reach `peer`, if it is one.
pub(super) fn of_event(event: &CmEvent, service: Service, peer: SocketAddr) -> Option<Error> {
    Some(match *event {
        CmEvent::Failed(errno) => of_errno(errno, peer),
        CmEvent::DeviceRemoved => Error::DeviceRemoved {
            operation: "use a connection",
        },
        CmEvent::Rejected {
            reason,
            ref private_data,
        } => {
            // The codes are the kernel's `ib_cm_rej_reason` and `ib_cm_sidr_status`.
            let reason = match (service, reason) {
                (Service::Connected, 8) | (Service::Datagram, 1) => {
                    return Some(Error::NoListener { peer });
                }
                (Service::Connected, 28) | (Service::Datagram, 2) => {
                    super::mtu::read_complaint(private_data).unwrap_or(RejectReason::Application)
                }
                (Service::Connected, 1 | 3) | (Service::Datagram, 3) => RejectReason::NoResources,
                (Service::Connected, 4) => RejectReason::Timeout,
                (Service::Connected, 10) => RejectReason::StaleConnection,
                (Service::Connected, 12) => RejectReason::InvalidGid,
                (Service::Connected, 26) => RejectReason::InvalidMtu,
                (_, code) => RejectReason::Other(code),
            };
            Error::Rejected {
                peer,
                reason,
                private_data: private_data.to_vec(),
            }
        }
        _ => return None,
    })
}

fn of_errno(errno: Errno, peer: SocketAddr) -> Error {
    match errno {
        Errno::ENODEV => Error::NoRdmaDevice {
            address: peer.ip(),
            errno: errno as i32,
        },
        _ => Error::Unreachable {
            peer,
            errno: errno as i32,
        },
    }
}

/// Explains the refusal of a command that resolves `peer`.
pub(super) fn of_resolving(error: Error, peer: SocketAddr) -> Error {
    match error.errno().map(Errno::from_raw) {
        Some(
            errno @ (Errno::ENODEV
            | Errno::ENETUNREACH
            | Errno::EHOSTUNREACH
            | Errno::EADDRNOTAVAIL),
        ) => of_errno(errno, peer),
        _ => error,
    }
}

/// Explains the refusal of a command that binds `local`.
pub(super) fn of_binding(error: Error, local: SocketAddr) -> Error {
    match error.errno() {
        Some(errno @ (libc::ENODEV | libc::EADDRNOTAVAIL)) => Error::NoRdmaDevice {
            address: local.ip(),
            errno,
        },
        _ => error,
    }
}

/// Succeeds if the fault lies with one peer or one card, so that a listener can go on to the next.
pub(super) fn pass_over_if_the_peers(error: Error) -> Result<()> {
    match error {
        Error::Rejected { .. }
        | Error::Unreachable { .. }
        | Error::Disconnected { .. }
        | Error::TimedOut { .. }
        // A listener that depends on that card hears of it by itself.
        | Error::DeviceRemoved { .. }
        // The move to RTR has failed to find the peer's MAC address.
        | Error::Kernel {
            errno: libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH,
            ..
        } => tracing::debug!(%error, "passed over a peer"),
        Error::NoDevice(_) | Error::NoRdmaDevice { .. } | Error::Unsupported { .. } => {
            tracing::warn!(%error, "rejected a peer that came by a device that cannot be used");
        }
        _ => return Err(error),
    }
    Ok(())
}
