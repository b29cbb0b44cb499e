//! Datagrams: UD, multicast, and management traffic on queue pair 1.

use etherparse::{IpNumber, Ipv4Header};
use zerocopy::big_endian::{U16, U32};

use super::cqe::{Kind, Syndrome};
use super::error::{CommandError, Result, require};
use super::ethernet::take_ethernet_segment;
use super::memory::Buffer;
use super::port::ipv4_of;
use super::qp::{MASK_24, Qp};
use super::receive::Message;
use super::wire::Traffic;
use super::wqe::{AddressVector, Control, Segments, Setback, layouts, opcode};
use super::{
    Address, CardId, Defect, EventKind, Gid, GidEntry, GidKind, GlobalRoute, Link, Network,
    QpNumber, Rule, SUBNET_MANAGER_LID, Transport,
};

const MAX_DATAGRAM: usize = 4096;
const GSI: QpNumber = QpNumber(1);
const GSI_QKEY: u32 = 0x8001_0000;
const MULTICAST: QpNumber = QpNumber(MASK_24);
const DEFAULT_PKEY: u32 = 0xffff;
/// The base and datagram transport headers and the invariant checksum, in bytes.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;
const UDP_HEADER: usize = 8;

layouts! {
    /// A global route header, or the IPv6 header of the same shape. Every receive starts with room for it.
    Grh: 40 {
        version_class_and_flow: U32,
        payload_len: U16,
        next_header: u8,
        hop_limit: u8,
        source: Gid,
        destination: Gid,
    }
}

#[derive(Clone)]
pub(super) struct Datagram {
    payload: Vec<u8>,
    immediate: Option<u32>,
    solicited: bool,
    qkey: u32,
    source_qp: QpNumber,
    source_lid: u16,
    service_level: u8,
    global: Option<(GidEntry, GlobalRoute)>,
}

impl AddressVector {
    const FULL_LENGTH: u32 = 1 << 31;
    const HAS_GRH: u32 = 1 << 30;

    /// The card does not offer the compact form.
    pub(super) fn take<'a>(segments: &mut Segments<'a>) -> std::result::Result<&'a Self, Setback> {
        let vector: &Self = segments.take("address vector")?;
        if vector.destination_qp.get() & Self::FULL_LENGTH == 0 {
            return Err(Setback::Malformed(
                Rule::Segment,
                "bit 31 of its destination queue pair is clear".into(),
            ));
        }
        Ok(vector)
    }

    pub(super) fn address(&self, link: Link) -> Address {
        let route = self.route.get();
        let global =
            (link == Link::Ethernet || route & Self::HAS_GRH != 0).then_some(GlobalRoute {
                gid: self.gid,
                source_index: (route >> 20) as u8,
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
                flow_label: route & 0xf_ffff,
            });
        let level = self.rate_and_level & 0xf;
        let service_level = if link == Link::Ethernet {
            level >> 1
        } else {
            level
        };
        Address {
            lid: self.lid.get(),
            mac: self.mac,
            service_level,
            global,
        }
    }
}

impl Datagram {
    pub fn len(&self) -> usize {
        self.payload.len()
    }

    /// Writes the network header into the first 40 bytes of a receive, and gives the four bits that
    /// describe it in the completion.
    fn write_header(&self, room: &mut [u8; 40]) -> u8 {
        let Some((source, route)) = self.global else {
            return self.service_level;
        };
        let mut len = TRANSPORT_OVERHEAD
            + self.payload.len().next_multiple_of(4)
            + self.immediate.map_or(0, |_| 4);
        let over_udp = source.kind == GidKind::RoceV2;
        len += if over_udp { UDP_HEADER } else { 0 };
        if let (true, Some(from), Some(to)) = (over_udp, ipv4_of(source.gid), ipv4_of(route.gid))
            && let Ok(mut header) =
                Ipv4Header::new(len as u16, route.hop_limit, IpNumber::UDP, from, to)
        {
            header.dscp = (route.traffic_class >> 2).try_into().unwrap_or_default();
            header.ecn = (route.traffic_class & 3).try_into().unwrap_or_default();
            header.header_checksum = header.calc_header_checksum();
            room[20..].copy_from_slice(&header.to_bytes());
            return 2;
        }
        *room = zerocopy::transmute!(Grh {
            version_class_and_flow: U32::new(
                6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label
            ),
            payload_len: U16::new(len as u16),
            next_header: if over_udp { IpNumber::UDP.0 } else { 0x1b },
            hop_limit: route.hop_limit,
            source: source.gid,
            destination: route.gid,
        });
        match source.kind {
            GidKind::InfiniBand => self.service_level,
            GidKind::RoceV1 => 0,
            GidKind::RoceV2 => 1,
        }
    }
}

impl Network {
    /// Attaches a UD queue pair to a group. Attaching it twice changes nothing.
    pub fn attach_multicast(&mut self, qp: QpNumber, group: Gid) -> Result<()> {
        let Qp {
            card, ref config, ..
        } = *self.qps.get(qp)?;
        require(config.transport == Transport::Ud, "multicast needs UD")?;
        self.cards[card].multicast.insert((group, qp));
        Ok(())
    }

    /// Detaches a queue pair from a group.
    pub fn detach_multicast(&mut self, qp: QpNumber, group: Gid) -> Result<()> {
        let attached = self.cards[self.qps.card(qp)?]
            .multicast
            .remove(&(group, qp));
        attached
            .then_some(())
            .ok_or(CommandError::NoSuchObject("multicast attachment"))
    }

    /// Delivers a datagram from the subnet manager to the card's queue pair 1.
    pub fn answer_from_subnet_manager(&mut self, card: CardId, datagram: &[u8]) {
        if self.port(card).is_ok_and(|port| port.up) {
            let datagram = Datagram {
                payload: datagram.to_vec(),
                immediate: None,
                solicited: false,
                qkey: GSI_QKEY,
                source_qp: GSI,
                source_lid: SUBNET_MANAGER_LID,
                service_level: 0,
                global: None,
            };
            self.receive_datagram(card, GSI, &datagram);
        }
    }

    pub(super) fn send_datagram(
        &mut self,
        qp: QpNumber,
        control: &Control,
        mut segments: Segments,
    ) -> std::result::Result<(), Setback> {
        let Qp {
            card,
            ref config,
            ref attributes,
            ..
        } = self.qps[qp];
        let (transport, own_qkey, blocks_loopback) = (
            config.transport,
            attributes.qkey,
            config.block_multicast_loopback,
        );
        let source_qp = if transport == Transport::Gsi {
            GSI
        } else {
            config.source_qp.unwrap_or(qp)
        };
        let immediate = match control.opcode {
            opcode::SEND => None,
            opcode::SEND_IMMEDIATE => Some(control.immediate.get()),
            other => return Err(Setback::bad_opcode(other, transport)),
        };
        let vector = AddressVector::take(&mut segments)?;
        let mut payload = Buffer::source();
        if config.source_qp.is_some_and(|source| source != GSI) {
            // A queue that sends under another's number has the WQEs of IP over InfiniBand.
            segments.take::<[u8; 16]>("padding")?;
            payload.push(take_ethernet_segment(&mut segments)?.headers);
        }
        self.gather(self.accessor(qp), segments, &mut payload)?;
        if payload.len() > MAX_DATAGRAM {
            return Err(Syndrome::LocalLength.into());
        }

        let address = vector.address(self.cards[card].profile.link);
        let global = match address.global {
            Some(route) => Some((
                self.gid(card, route.source_index.into())
                    .ok_or(Syndrome::LocalOperation)?,
                route,
            )),
            None => None,
        };
        let datagram = Datagram {
            payload: payload.to_vec(),
            immediate,
            solicited: control.flags & Control::SOLICITED != 0,
            qkey: match vector.qkey.get() {
                _ if source_qp == GSI => GSI_QKEY,
                // Only the queue's own key may have the top bit set.
                controlled if controlled >> 31 != 0 => own_qkey,
                qkey => qkey,
            },
            source_qp,
            source_lid: self.cards[card].port.lid,
            service_level: address.service_level,
            global,
        };
        let psn = &mut self.qps[qp].attributes.send_psn;
        *psn = (*psn + 1) & MASK_24;
        if transport == Transport::Smi
            || self.cards[card].faults.loss.strikes()
            || !self.cards[card].port.up
        {
            return Ok(());
        }

        let destination = QpNumber(vector.destination_qp.get() & MASK_24);
        let on_infiniband = self.cards[card].profile.link == Link::InfiniBand;
        if destination == MULTICAST {
            let spared = (blocks_loopback && !self.cards[card].has(Defect::IgnoreBlockLoopback))
                .then_some(qp);
            for to in self.cards.ids() {
                if self.cards[to].profile.link == self.cards[card].profile.link {
                    self.send(card, to, Traffic::Multicast(spared, datagram.clone()));
                }
            }
        } else if on_infiniband && destination == GSI && address.lid == SUBNET_MANAGER_LID {
            self.raise(card, EventKind::SubnetRequest(datagram.payload));
        } else if let Some(to) = self.route(card, &address) {
            self.send(card, to, Traffic::Datagram(destination, datagram));
        }
        Ok(())
    }

    pub(super) fn receive_multicast(
        &mut self,
        card: CardId,
        spared: Option<QpNumber>,
        datagram: &Datagram,
    ) {
        let Some((_, GlobalRoute { gid: group, .. })) = datagram.global else {
            return;
        };
        let members: Vec<_> = self.cards[card]
            .multicast
            .range((group, QpNumber(0))..=(group, MULTICAST))
            .map(|&(_, qp)| qp)
            .filter(|&qp| Some(qp) != spared)
            .collect();
        for member in members {
            self.receive_datagram(card, member, datagram);
        }
    }

    /// Delivers a datagram, or drops it without a word if the queue pair cannot take it.
    pub(super) fn receive_datagram(
        &mut self,
        card: CardId,
        destination: QpNumber,
        datagram: &Datagram,
    ) {
        let number = if destination == GSI {
            self.cards[card].gsi.unwrap_or(GSI)
        } else {
            destination
        };
        let Ok(qp) = self.qps.on(card, number) else {
            return;
        };
        let qkey = match qp.config.transport {
            Transport::Ud => qp.attributes.qkey,
            Transport::Gsi => GSI_QKEY,
            _ => return,
        };
        if !qp.can_receive() || qkey != datagram.qkey {
            return;
        }
        let Some(posted) = self.take_receive(number, qp.srq()) else {
            return;
        };

        let mut header = [0; size_of::<Grh>()];
        header.copy_from_slice(&self.garbage.block()[..size_of::<Grh>()]);
        let description = u32::from(datagram.global.is_some()) << 4
            | u32::from(datagram.write_header(&mut header));
        let mut payload = Buffer::of(&header);
        payload.push(&datagram.payload);

        let kind = if datagram.immediate.is_some() {
            Kind::SendImmediate
        } else {
            Kind::Send
        };
        let mut arrival = self.arrival(kind, number);
        arrival.solicited = datagram.solicited;
        arrival.cqe.immediate = U32::new(datagram.immediate.unwrap_or(DEFAULT_PKEY));
        arrival.cqe.flags_and_source_qp = U32::new(description << 24 | datagram.source_qp.0);
        arrival.cqe.source_lid = U16::new(datagram.source_lid);
        if let Some((
            GidEntry {
                vlan: Some(vlan), ..
            },
            _,
        )) = datagram.global
        {
            arrival.set_vlan(u16::from(datagram.service_level) << 13 | vlan);
        }
        let defect = (destination != GSI).then_some(Defect::CorruptDatagram);
        // The sender is not told of a failure.
        self.land(&posted, Message { payload, arrival }, defect)
            .ok();
    }
}
