//! Enhanced connection establishment: the firmware options that two cards agree on for a connection.

use std::sync::atomic::{AtomicU32, Ordering};

use zerocopy::IntoBytes;

use super::abi::verbs::extended;
use super::abi::{mlx5, qp as abi};
use super::command::Command;
use super::context::Context;
use super::qp::KernelQp;
use crate::types::Result;

/// Bits that only the firmware decodes. Zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EceOptions(pub(crate) u32);

impl EceOptions {
    pub(crate) const NONE: Self = Self(0);
    /// Version 1 with no option. Given it at a QP's creation, the firmware answers with all that it has.
    const QUERY: Self = Self(0x1000_0000);
}

/// The options as a handshake message carries them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ece {
    /// A PCI vendor id, or zero from a peer that does not negotiate.
    pub(crate) vendor: u32,
    pub(crate) options: EceOptions,
}

impl Ece {
    const MELLANOX: u32 = 0x15b3;

    pub(super) fn from_wire([vendor, options]: [u32; 2]) -> Self {
        Self {
            vendor,
            options: EceOptions(options),
        }
    }

    pub(super) fn to_wire(self) -> [u32; 2] {
        [self.vendor, self.options.0]
    }

    pub(crate) fn ours(options: EceOptions) -> Self {
        Self {
            vendor: Self::MELLANOX,
            options,
        }
    }

    /// Another vendor's bits mean nothing to our card.
    pub(crate) fn understood(self) -> EceOptions {
        match self.vendor {
            Self::MELLANOX => self.options,
            _ => EceOptions::NONE,
        }
    }
}

/// What a QP remembers of the negotiation.
#[derive(Debug, Default)]
pub(super) struct QpEce {
    pub(super) offered: EceOptions,
    requested: AtomicU32,
    granted: AtomicU32,
}

impl Context {
    /// The options to create a QP with.
    pub(super) fn ece_query(&self) -> EceOptions {
        if self.has_ece {
            EceOptions::QUERY
        } else {
            EceOptions::NONE
        }
    }
}

impl KernelQp {
    /// All that the card offers for this QP.
    pub(crate) fn offered_ece(&self) -> EceOptions {
        self.ece.offered
    }

    /// Has the next modification ask for `options`, if the card negotiates at all.
    pub(crate) fn request_ece(&self, options: EceOptions) {
        if self.ece.offered != EceOptions::NONE {
            self.ece.requested.store(options.0, Ordering::Relaxed);
        }
        self.ece.granted.store(0, Ordering::Relaxed);
    }

    /// What the firmware made of the last request.
    pub(crate) fn granted_ece(&self) -> EceOptions {
        EceOptions(self.ece.granted.load(Ordering::Relaxed))
    }

    /// Runs the extended command if options are waiting, since only that has room for them.
    pub(super) fn modify_with_ece(
        &self,
        operation: &'static str,
        base: abi::ModifyQp,
    ) -> Option<Result<()>> {
        let ece_options = self.ece.requested.swap(0, Ordering::Relaxed);
        (ece_options != 0).then(|| {
            let granted = self
                .modify_extended(operation, base, ece_options)?
                .ece_options;
            self.ece.granted.store(granted, Ordering::Relaxed);
            Ok(())
        })
    }

    pub(super) fn modify_extended(
        &self,
        operation: &'static str,
        base: abi::ModifyQp,
        ece_options: u32,
    ) -> Result<mlx5::ModifyQpResponse> {
        let request = abi::ExtendedModifyQp {
            base,
            ..Default::default()
        };
        let driver_request = mlx5::ModifyQp {
            ece_options,
            ..Default::default()
        };
        let mut core = abi::ExtendedModifyQpResponse::default();
        let mut driver = mlx5::ModifyQpResponse::default();
        let command = Command::extended(extended::MODIFY_QP, &request)
            .response(&mut core)
            .driver(driver_request.as_bytes(), driver.as_mut_bytes());
        self.context().run(operation, command)?;
        Ok(driver)
    }
}
