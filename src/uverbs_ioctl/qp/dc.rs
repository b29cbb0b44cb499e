//! What is particular to DC queue pairs in the kernel.

use std::sync::Arc;

use super::{Creation, KernelQp, ScatterToCqe};
use crate::types::{Error, QpAttributes, QpFlags, QpNumber, QpType, Result};
use crate::uverbs_ioctl::abi::mlx5::{self, qp_flag};
use crate::uverbs_ioctl::abi::qp as abi;
use crate::uverbs_ioctl::context::Context;
use crate::uverbs_ioctl::object::{Handle, kind};
use crate::uverbs_ioctl::qp_state::encode;

/// Both kinds have one type code, and this flag tells them apart.
pub(super) fn type_flag(qp_type: QpType) -> u32 {
    match qp_type {
        QpType::DcInitiator => qp_flag::TYPE_DCI,
        QpType::DcTarget => qp_flag::TYPE_DCT,
        _ => 0,
    }
}

/// The kernel does not say beforehand whether a card has DC.
pub(super) fn blame_card(qp_type: QpType, error: Error) -> Error {
    match error.errno() {
        Some(libc::EOPNOTSUPP) if type_flag(qp_type) != 0 => {
            Error::unsupported("DC", "the card does not offer it, or not on a bond")
        }
        _ => error,
    }
}

impl Context {
    /// Creates a target in RESET. It has no number until it is [started](KernelQp::start_dc_target).
    pub(crate) fn create_dc_target(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
        srq: Handle<kind::Srq>,
        cq: Handle<kind::Cq>,
        user_index: u32,
        access_key: u64,
        scatter_to_cqe: ScatterToCqe,
    ) -> Result<KernelQp> {
        let qp_type = QpType::DcTarget;
        let scatter = match scatter_to_cqe {
            ScatterToCqe::Off => 0,
            ScatterToCqe::Receives => qp_flag::SCATTER_CQE,
        };
        let creation = Creation {
            qp_type,
            pd: Some(pd),
            domain: None,
            send_cq: Some(cq),
            receive_cq: Some(cq),
            srq: Some(srq),
            capacity: abi::Capacity::default(),
            flags: QpFlags::empty(),
            source_qpn: None,
            driver: mlx5::CreateQp {
                flags: type_flag(qp_type) | scatter,
                uidx: user_index,
                // The two share a field.
                sq_buf_addr: access_key,
                ..Default::default()
            },
        };
        (self.submit(&creation)).map_err(|error| blame_card(qp_type, error))
    }
}

impl KernelQp {
    /// Takes a target from INIT to RTR. Only then does the card learn of it, and give it a number.
    pub(crate) fn start_dc_target(&mut self, attributes: &QpAttributes) -> Result<()> {
        const OPERATION: &str = "start a DC target";
        self.check_ranges(attributes)?;
        let request = abi::ModifyQp {
            qp_handle: self.object.live_handle(OPERATION)?,
            ..encode(attributes)
        };
        self.number = QpNumber::new(self.modify_extended(OPERATION, request, 0)?.dctn);
        tracing::debug!(qp = %self.number, ?attributes, "started a DC target");
        Ok(())
    }
}
