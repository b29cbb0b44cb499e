//! DC targets, which `mlx5_ib` keeps apart from other QPs, and the transitions of DC initiators.
//!
//! A target has no ring, record or UAR, raises no events, and shows its number only at RTR.

use zerocopy::FromZeros;

use super::Session;
use super::abi::{AccessBits, ModifyQp, QpMask, QueryQpResponse};
use super::qp_modify::STATES;
use super::qp_request::{CreateFlags, QpRequest};
use super::write::Buffers;
use crate::card::{
    Address, CqeSize, GlobalRoute, QpChanges, QpConfig, QpNumber, QpState, Receive, Scatter,
    Transport,
};
use crate::embedded::errno::*;

/// The attributes that an initiator's transition needs and those that it may also have.
pub(super) fn initiator_masks(from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpState::*;
    let (none, port) = (QpMask::empty(), QpMask::PKEY_INDEX | QpMask::PORT);
    let (needed, optional) = match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (port, none),
        (Init, Init) => (none, port),
        (Init, Rtr) => (QpMask::PATH_MTU, QpMask::PKEY_INDEX | QpMask::PATH),
        (Rtr, Rts) => (
            QpMask::TIMEOUT
                | QpMask::RETRY_COUNT
                | QpMask::RNR_RETRY
                | QpMask::MAX_RD_ATOMIC
                | QpMask::SQ_PSN,
            QpMask::MIN_RNR_TIMER,
        ),
        (Rts, Rts) => (none, QpMask::MIN_RNR_TIMER),
        _ => return None,
    };
    Some((needed | QpMask::STATE, optional))
}

impl Session<'_> {
    /// Checks the address that a DC QP is given. It describes the local port, so nothing is resolved.
    pub(super) fn local_address(&self, command: &ModifyQp) -> Result<Address> {
        let path = command.dest;
        let global = path.is_global != 0;
        require(global || !self.device.identity.ethernet, EINVAL)?;
        if global {
            self.gid(path.sgid_index.into())?;
        }
        Ok(Address {
            service_level: path.sl & 0xf,
            global: global.then_some(GlobalRoute {
                source_index: path.sgid_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
                flow_label: path.flow_label & 0xf_ffff,
                ..GlobalRoute::default()
            }),
            ..Address::default()
        })
    }

    pub(super) fn create_dc_target(
        &mut self,
        request: &QpRequest,
        user_index: u32,
        access_key: u64,
        scatter: bool,
    ) -> Result<QpNumber> {
        require(CreateFlags::SIGNAL_ALL.contains(request.flags), EINVAL)?;
        let (srq, cq) = request.srq.zip(request.recv_cq).ok_or(EINVAL)?;
        let config = QpConfig {
            receive: Receive::Shared(srq.number),
            receive_cq: Some(cq.number),
            user_index,
            access_key,
            responder_scatter: match cq.entry_size {
                CqeSize::Bytes128 if scatter => Scatter::Bytes64,
                _ => Scatter::Off,
            },
            ..QpConfig::new(Transport::DcTarget, request.pd.ok_or(EINVAL)?)
        };
        Ok(self.network.create_qp(self.device.card, config)?)
    }

    /// A target goes to INIT and then to RTR, and nowhere else.
    pub(super) fn modify_dc_target(
        &mut self,
        number: QpNumber,
        command: &ModifyQp,
        mask: QpMask,
        address: Option<Address>,
        driver: &Buffers,
    ) -> Result {
        let to = *STATES.get(usize::from(command.state)).ok_or(EINVAL)?;
        let (needed, changes) = match (self.qp(number)?.state, to) {
            (QpState::Reset, QpState::Init) => {
                let access = AccessBits::from_bits_truncate(command.access);
                let changes = QpChanges {
                    access: Some(access.difference(AccessBits::LOCAL_WRITE).for_card()),
                    pkey_index: Some(command.pkey_index),
                    counters: Some(Some(self.device.counters)),
                    ..QpChanges::default()
                };
                (QpMask::ACCESS | QpMask::PKEY_INDEX | QpMask::PORT, changes)
            }
            (QpState::Init, QpState::Rtr) => {
                require(driver.out_len >= 8, EINVAL)?;
                let changes = QpChanges {
                    address,
                    mtu: Some(128 << (command.path_mtu & 7)),
                    min_rnr_timer: Some(command.min_rnr_timer & 31),
                    ..QpChanges::default()
                };
                (
                    QpMask::MIN_RNR_TIMER | QpMask::PATH | QpMask::PATH_MTU,
                    changes,
                )
            }
            _ => return Err(EINVAL),
        };
        require(mask == needed | QpMask::STATE, EINVAL)?;
        self.network.modify_qp(number, to, &changes)?;
        let qp = self.qp(number)?;
        (qp.state, qp.port) = (to, 1);
        match (to, driver.out_len) {
            (QpState::Init, _) => Ok(()),
            (_, ..16) => driver.put(&[8, number.0]),
            _ => driver.put(&[16, number.0, 0, 0]),
        }
    }

    /// Unlike other QPs, a target reports only what `mask` asks for.
    pub(super) fn query_dc_target(&self, number: QpNumber, mask: u32) -> Result<QueryQpResponse> {
        let mask = QpMask::from_bits_retain(mask);
        let known = QpMask::STATE
            | QpMask::ACCESS
            | QpMask::PORT
            | QpMask::MIN_RNR_TIMER
            | QpMask::PATH
            | QpMask::PATH_MTU
            | QpMask::PKEY_INDEX;
        let status = self.network.query_qp(number)?;
        let attributes = status.attributes;
        require(known.contains(mask) && attributes.mtu != 0, EINVAL)?;
        let mut response = QueryQpResponse::new_zeroed();
        if mask.contains(QpMask::STATE) {
            response.state = QpState::Rtr as u8;
        }
        if mask.contains(QpMask::ACCESS) {
            response.access = AccessBits::from_card(attributes.access).bits();
        }
        if mask.contains(QpMask::MIN_RNR_TIMER) {
            response.min_rnr_timer = attributes.min_rnr_timer;
        }
        if mask.contains(QpMask::PATH_MTU) {
            response.path_mtu = (attributes.mtu / 128).ilog2() as u8;
        }
        if mask.contains(QpMask::PKEY_INDEX) {
            response.pkey_index = attributes.pkey_index;
        }
        // The verbs core drops the route, because `mlx5_ib` does not mark the address as global.
        response.port = mask.contains(QpMask::PORT).into();
        Ok(response)
    }
}
