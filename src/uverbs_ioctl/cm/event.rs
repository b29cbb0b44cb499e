//! The connection manager's events. Decoding cannot fail or panic, whatever a peer sent.

use arrayvec::ArrayVec;
use nix::errno::Errno;
use zerocopy::FromBytes;

use super::Service;
use crate::types::{AddressAttributes, QpNumber, QueueKey, RnrRetry};
use crate::uverbs_ioctl::abi::cm as abi;
use crate::uverbs_ioctl::ece::Ece;

/// The application's bytes in a handshake message. Their length on the wire has eight bits.
pub(crate) type PrivateData = ArrayVec<u8, 255>;

pub(super) fn pad(data: &PrivateData) -> ([u8; 256], u8) {
    let mut bytes = [0; 256];
    bytes[..data.len()].copy_from_slice(data);
    (bytes, data.len() as u8)
}

fn unpad(bytes: &[u8; 256], len: u8) -> PrivateData {
    bytes[..len.into()].iter().copied().collect()
}

/// One side's terms. In an event, the kernel has already turned the depths to our point of view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) qp: QpNumber,
    pub(crate) has_srq: bool,
    pub(crate) responder_depth: u8,
    pub(crate) initiator_depth: u8,
    /// The QP is known to allow writes. No field says that, so it travels as the absence of end-to-end
    /// flow control, which Linux passes on and ignores. Other libraries' QPs take their rights from the
    /// kernel, which always grants writes, and all of ours that deny them set the bit.
    pub(crate) allows_writes: bool,
    /// Only a request carries it, and it holds for both sides.
    pub(crate) retry_count: u8,
    /// How the receiver of these terms is to retry.
    pub(crate) rnr_retry: RnrRetry,
    pub(crate) ece: Ece,
    pub(crate) private_data: PrivateData,
}

impl Parameters {
    /// The terms of a datagram service, which has only a QP and private data.
    pub(crate) fn datagram(qp: QpNumber, private_data: PrivateData) -> Self {
        Self {
            qp,
            has_srq: false,
            responder_depth: 0,
            initiator_depth: 0,
            allows_writes: false,
            retry_count: 0,
            rnr_retry: RnrRetry::Times(0),
            ece: Ece::default(),
            private_data,
        }
    }

    pub(super) fn encode(&self) -> abi::ConnectionParameters {
        let (private_data, private_data_len) = pad(&self.private_data);
        abi::ConnectionParameters {
            qp_num: self.qp.get(),
            qkey: 0,
            private_data,
            private_data_len,
            srq: self.has_srq.into(),
            responder_resources: self.responder_depth,
            initiator_depth: self.initiator_depth,
            flow_control: (!self.allows_writes).into(),
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry.code(),
            valid: 1,
        }
    }

    fn decode(raw: &abi::ConnectionParameters, ece: Ece) -> Self {
        Self {
            qp: QpNumber::new(raw.qp_num),
            has_srq: raw.srq != 0,
            responder_depth: raw.responder_resources,
            initiator_depth: raw.initiator_depth,
            allows_writes: raw.flow_control == 0,
            retry_count: raw.retry_count,
            rnr_retry: RnrRetry::from_code(raw.rnr_retry_count),
            ece,
            private_data: unpad(&raw.private_data, raw.private_data_len),
        }
    }
}

/// Where to send datagrams for a service or a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DatagramPeer {
    pub(crate) address: AddressAttributes,
    pub(crate) qp: QpNumber,
    pub(crate) queue_key: QueueKey,
    pub(crate) private_data: PrivateData,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// Resolving the address or the route failed, or joining a group, or the handshake.
    Failed(Errno),
    /// A peer asks a listener for a connection, for which the kernel has made the id `id`.
    Request {
        id: u32,
        parameters: Parameters,
    },
    /// The peer accepted our request, and awaits our confirmation.
    Response(Parameters),
    /// The peer confirmed our acceptance.
    Established,
    /// A datagram service answered, or a multicast group was joined.
    Resolved(DatagramPeer),
    /// The peer refused. `reason` is InfiniBand's reject reason, or a datagram service's status.
    Rejected {
        reason: u32,
        private_data: PrivateData,
    },
    Disconnected,
    DeviceRemoved,
    /// The local address moved to another device, as in a bond's failover.
    AddressChanged,
    /// The end of the time-wait, or an event of a later kernel.
    Other,
}

impl CmEvent {
    /// The codes are `enum rdma_cm_event_type` of the kernel's `rdma_cm.h`.
    pub(super) fn decode(raw: &abi::Event, service: Service) -> Self {
        let connected = abi::ConnectionParameters::read_from_prefix(&raw.param);
        let datagram: abi::DatagramParameters = zerocopy::transmute!(raw.param);
        let peer = DatagramPeer {
            address: AddressAttributes::from_destination(&datagram.ah_attr.into()),
            qp: QpNumber::new(datagram.qp_num),
            queue_key: QueueKey::new(datagram.qkey),
            private_data: unpad(&datagram.private_data, datagram.private_data_len),
        };
        let parameters = match (service, connected) {
            (Service::Connected, Ok((terms, _))) => {
                Parameters::decode(&terms, Ece::from_wire(raw.ece))
            }
            _ => Parameters::datagram(peer.qp, peer.private_data.clone()),
        };
        let rejected = |parameters: Parameters| Self::Rejected {
            reason: raw.status.unsigned_abs(),
            private_data: parameters.private_data,
        };
        match raw.event {
            0 => Self::AddressResolved,
            2 => Self::RouteResolved,
            4 => Self::Request {
                id: raw.id,
                parameters,
            },
            5 => Self::Response(parameters),
            // A datagram service's refusal comes as "unreachable" with a positive status.
            7 if raw.status > 0 => rejected(parameters),
            1 | 3 | 6 | 7 | 13 => Self::Failed(match raw.status {
                status @ -4095..0 => Errno::from_raw(-status),
                _ => Errno::EPROTO,
            }),
            8 => rejected(parameters),
            9 if service == Service::Connected => Self::Established,
            9 | 12 => Self::Resolved(peer),
            10 => Self::Disconnected,
            11 => Self::DeviceRemoved,
            14 => Self::AddressChanged,
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::IntoBytes;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 2000, ..Default::default() })]

        #[test]
        fn garbage_decodes_without_a_panic_and_private_data_stays_in_bounds(
            bytes in prop::collection::vec(any::<u8>(), size_of::<abi::Event>()),
            event in prop_oneof![9 => 0..17u32, 1 => any::<u32>()],
            status in prop_oneof![-200..200, Just(i32::MIN), any::<i32>()],
            datagram: bool,
        ) {
            let raw = abi::Event { event, status, ..abi::Event::read_from_bytes(&bytes).unwrap() };
            let (service, start) = if datagram { (Service::Datagram, 40) } else { (Service::Connected, 8) };
            let sent = &raw.param[start..][..raw.param[start + 256].into()];
            match CmEvent::decode(&raw, service) {
                CmEvent::Request { parameters, .. } | CmEvent::Response(parameters) => {
                    prop_assert_eq!(&parameters.private_data[..], sent);
                }
                CmEvent::Rejected { private_data, .. } => prop_assert_eq!(&private_data[..], sent),
                CmEvent::Failed(errno) => prop_assert!(errno != Errno::UnknownErrno || status < -1),
                _ => {}
            }
        }
    }

    #[test]
    fn terms_survive_the_wire() {
        let parameters = Parameters {
            qp: QpNumber::new(0x123456),
            has_srq: true,
            allows_writes: true,
            responder_depth: 3,
            initiator_depth: 5,
            retry_count: 6,
            rnr_retry: RnrRetry::Forever,
            ece: Ece::from_wire([0x15b3, 0x3000_0002]),
            private_data: (1..=196).collect(),
        };
        let mut raw = abi::Event {
            event: 5,
            ece: parameters.ece.to_wire(),
            ..Default::default()
        };
        parameters.encode().write_to_prefix(&mut raw.param).unwrap();
        assert_eq!(
            CmEvent::decode(&raw, Service::Connected),
            CmEvent::Response(parameters)
        );
    }
}
