//! Ethernet send and receive queues, and the wire between them.

use std::time::Duration;

use etherparse::EtherType;
use zerocopy::big_endian::{U16, U32};

use super::cqe::{Completion, Kind, Syndrome};
use super::error::{CommandError, Result, require};
use super::frame::{Headers, TYPE_OFFSET, VLAN_TAG};
use super::memory::Buffer;
use super::qp::MASK_24;
use super::receive::Message;
use super::steering::Delivery;
use super::wire::Traffic;
use super::wqe::{Control, EthernetSegment, Segments, Setback, opcode};
use super::{
    CardId, EthernetFeatures, HeaderMatch, InlineHeaders, InlineLayer, Link, Network, QpConfig,
    QpNumber, QpState, QueueState, Receive, RqConfig, RqOptions, Rule, SqConfig, Strides,
    TisNumber, Transport, TransportDomain,
};

/// The shortest frame on a wire, without its check sequence.
const MIN_FRAME: usize = 60;
/// The longest frame that a port passes.
const MAX_FRAME: usize = 10_240;
/// The longest packet that the card cuts into frames.
const MAX_SEGMENTED: usize = 1 << 18;

/// What an Ethernet queue has that a queue pair has not.
#[derive(Default)]
pub(super) struct EthernetQueue {
    pub tis: Option<TisNumber>,
    pub flush_in_error: bool,
    pub options: RqOptions,
    pub strides: Option<Strides>,
    /// Of the WQE at the head of a striding ring.
    pub strides_used: u32,
}

/// An Ethernet segment with what trails it.
pub(super) struct Framing<'a> {
    segment: &'a EthernetSegment,
    pub headers: &'a [u8],
    /// A VLAN tag to insert.
    tag: Option<[u8; VLAN_TAG]>,
}

impl EthernetSegment {
    const IP_CHECKSUM: u8 = 1 << 6;
    const TRANSPORT_CHECKSUM: u8 = 1 << 7;
    const INSERT_VLAN: u16 = 1 << 15;
    const SERVICE_VLAN: u16 = 1;
}

pub(super) fn take_ethernet_segment<'a>(
    segments: &mut Segments<'a>,
) -> std::result::Result<Framing<'a>, Setback> {
    let segment: &EthernetSegment = segments.take("Ethernet segment")?;
    let size = segment.inline_size.get();
    if size & EthernetSegment::INSERT_VLAN == 0 {
        let headers = segments.take_bytes(size.into(), "inline headers")?;
        return Ok(Framing {
            segment,
            headers,
            tag: None,
        });
    }
    let service = size & EthernetSegment::SERVICE_VLAN != 0;
    let [a, b] = if service {
        EtherType::PROVIDER_BRIDGING
    } else {
        EtherType::VLAN_TAGGED_FRAME
    }
    .0
    .to_be_bytes();
    let &[c, d] = segments.take("VLAN tag")?;
    Ok(Framing {
        segment,
        headers: &[],
        tag: Some([a, b, c, d]),
    })
}

impl Completion {
    const LINK_OK: u8 = 1;
    const IP_OK: u8 = 1 << 1;
    const TRANSPORT_OK: u8 = 1 << 2;

    /// Reports the VLAN tag that the card took off.
    pub(super) fn set_vlan(&mut self, tag: u16) {
        self.cqe.header_types |= 1;
        self.cqe.vlan = U16::new(tag);
    }

    /// The VLAN tag that the card took off.
    pub(super) fn vlan(&self) -> Option<u16> {
        (self.cqe.header_types & 1 != 0).then(|| self.cqe.vlan.get())
    }

    fn describe_frame(&mut self, frame: &[u8], headers: &Headers, delivery: &Delivery) {
        self.frame_queue = Some(delivery.queue);
        let cqe = &mut self.cqe;
        // No tunnel, no TLS and no coalescing, then the hash.
        cqe.head = [0; 16];
        cqe.head[12..].copy_from_slice(&delivery.hash.value.to_be_bytes());
        cqe.hash_type = delivery.hash.kind;
        cqe.immediate = U32::ZERO;
        // A frame's completion has the flow tag where others have the queue's number.
        cqe.opcode_and_qp = U32::new(delivery.flow_tag & MASK_24);
        cqe.verdicts = Self::LINK_OK;
        if let Some(packet) = &headers.packet {
            cqe.verdicts |= if packet.header_is_sound(frame) {
                Self::IP_OK
            } else {
                0
            };
            cqe.verdicts |= if packet.transport_is_sound(frame) {
                Self::TRANSPORT_OK
            } else {
                0
            };
            cqe.header_types = (packet.version as u8) << 2
                | packet.transport.map_or(0, |transport| transport as u8) << 4;
            cqe.checksum = U16::new(packet.sum(frame));
        }
    }
}

impl Network {
    /// Creates an Ethernet send queue, in reset.
    pub fn create_sq(&mut self, card: CardId, config: SqConfig) -> Result<QpNumber> {
        let SqConfig {
            pd,
            uar,
            ring,
            log_size,
            record,
            cq,
            user_index,
            tis,
            flush_in_error,
        } = config;
        if let Some(tis) = tis {
            self.steering.send_interfaces.on(card, tis)?;
        }
        let config = QpConfig {
            uar: Some(uar),
            ring,
            record,
            log_send_size: Some(log_size),
            send_cq: Some(cq),
            user_index,
            ..QpConfig::new(Transport::Ethernet, pd)
        };
        self.create_queue(
            card,
            config,
            EthernetQueue {
                tis,
                flush_in_error,
                ..EthernetQueue::default()
            },
        )
    }

    /// Creates an Ethernet receive queue, in reset.
    pub fn create_rq(&mut self, card: CardId, config: RqConfig) -> Result<QpNumber> {
        let RqConfig {
            pd,
            ring,
            log_size,
            log_stride,
            strides,
            record,
            cq,
            user_index,
            flush_in_error,
            options,
        } = config;
        if let Some(strides) = strides {
            self.check_strides(card, strides, log_size, log_stride)?;
        }
        let config = QpConfig {
            ring,
            record,
            receive: Receive::Own {
                log_size,
                log_stride,
            },
            receive_cq: Some(cq),
            user_index,
            ..QpConfig::new(Transport::Ethernet, pd)
        };
        self.create_queue(
            card,
            config,
            EthernetQueue {
                flush_in_error,
                options,
                strides,
                ..EthernetQueue::default()
            },
        )
    }

    /// Moves an Ethernet queue to a state. A failed one must be reset before it is ready again.
    pub fn set_queue_state(&mut self, queue: QpNumber, to: QueueState) -> Result<()> {
        let state = match (self.queue_state(queue)?, to) {
            (QueueState::Error, QueueState::Ready) => return Err(CommandError::BadState),
            (_, QueueState::Ready) => QpState::Rts,
            (_, QueueState::Reset) => QpState::Reset,
            (_, QueueState::Error) => QpState::Error,
        };
        if to == QueueState::Reset {
            self.qps[queue].ethernet.strides_used = 0;
        }
        self.enter(queue, state);
        Ok(())
    }

    /// An Ethernet queue's state.
    pub fn queue_state(&self, queue: QpNumber) -> Result<QueueState> {
        let queue = self.qps.get(queue)?;
        require(
            queue.config.transport == Transport::Ethernet,
            "a queue pair is no Ethernet queue",
        )?;
        Ok(match queue.state {
            QpState::Reset => QueueState::Reset,
            QpState::Error => QueueState::Error,
            _ => QueueState::Ready,
        })
    }

    /// An Ethernet receive queue's options, to read or change.
    pub fn rq_options(&mut self, queue: QpNumber) -> Result<&mut RqOptions> {
        self.check_rq(self.qps.card(queue)?, queue)?;
        Ok(&mut self.qps[queue].ethernet.options)
    }

    pub(super) fn check_rq(&self, card: CardId, queue: QpNumber) -> Result<()> {
        let config = &self.qps.on(card, queue)?.config;
        require(
            config.transport == Transport::Ethernet && config.log_send_size.is_none(),
            "not an Ethernet receive queue",
        )
    }

    /// A frame without its check sequence arrives from the wire.
    pub fn inject_frame(&mut self, card: CardId, frame: &[u8]) {
        if self
            .cards
            .get(card)
            .is_ok_and(|card| card.port.up && card.profile.link == Link::Ethernet)
        {
            self.receive_frame(card, frame, None);
        }
    }

    /// Starts or stops keeping the frames that leave the card.
    pub fn capture_frames(&mut self, card: CardId, capture: bool) {
        if let Ok(card) = self.cards.get_mut(card) {
            card.captured = capture.then(|| card.captured.take().unwrap_or_default());
        }
    }

    /// The oldest captured frame, padded as on the wire and without its check sequence, and when it left.
    pub fn take_frame(&mut self, card: CardId) -> Option<(Duration, Vec<u8>)> {
        self.cards
            .get_mut(card)
            .ok()?
            .captured
            .as_mut()?
            .pop_front()
    }

    pub(super) fn send_frames(
        &mut self,
        queue: QpNumber,
        control: &Control,
        mut segments: Segments,
    ) -> std::result::Result<(), Setback> {
        let features = self.cards[self.qps[queue].card].profile.ethernet();
        let sends = match control.opcode {
            opcode::SEND | opcode::SEGMENTED_SEND => true,
            opcode::MULTI_PACKET => features.contains(EthernetFeatures::MULTI_PACKET_SEND),
            _ => false,
        };
        let Some(tis) = self.qps[queue].ethernet.tis.filter(|_| sends) else {
            return Err(Setback::bad_opcode(control.opcode, Transport::Ethernet));
        };
        let (by, domain) = (self.accessor(queue), self.steering.send_interfaces[tis]);
        let framing = take_ethernet_segment(&mut segments)?;
        let mut packets = Vec::new();
        if control.opcode == opcode::MULTI_PACKET {
            if control.modifier != 0 || framing.segment.inline_size != 0 {
                let detail = "a multi-packet send has no modifier, inline header or VLAN tag";
                return Err(Setback::Malformed(Rule::Segment, detail.into()));
            }
            while let Some(piece) = segments.next_piece()? {
                let mut packet = Buffer::source();
                self.gather_piece(by, piece, &mut packet)?;
                packets.push(packet);
            }
        } else {
            let mut packet = Buffer::of(framing.headers);
            self.gather(by, segments, &mut packet)?;
            packets.push(packet);
        }
        let profile = &self.cards[by.card].profile;
        let demands_headers =
            (profile.inline_headers == InlineHeaders::Layer2).then_some(profile.inline_through);
        for packet in packets {
            for frame in framing.frames(
                &packet,
                control.opcode == opcode::SEGMENTED_SEND,
                demands_headers,
            )? {
                self.put_on_wire(by.card, domain, frame);
            }
        }
        Ok(())
    }

    fn put_on_wire(&mut self, from: CardId, domain: TransportDomain, mut frame: Vec<u8>) {
        let card = &mut self.cards[from];
        if !card.port.up || card.faults.loss.strikes() {
            return;
        }
        self.receive_frame(from, &frame, Some(domain));
        frame.resize(frame.len().max(MIN_FRAME), 0);
        // The switch floods, and each card's steering drops what is not for it.
        for to in self.cards.ids() {
            if to != from {
                self.send(from, to, Traffic::Frame(frame.clone()));
            }
        }
        let now = self.time();
        let card = &mut self.cards[from];
        if let (Some(captured), false) = (&mut card.captured, card.faults.silent) {
            captured.push_back((now, frame));
        }
    }

    /// Steers a frame, which came from the wire or from one of the card's own domains.
    fn receive_frame(&mut self, card: CardId, frame: &[u8], sender: Option<TransportDomain>) {
        let Some(headers) = Headers::parse(frame).filter(|_| frame.len() <= MAX_FRAME) else {
            return;
        };
        let verdict = self.steer(card, &headers, sender);
        // A frame that the card sends is not counted as received, unless it really loops back.
        if sender.is_none() || !verdict.deliveries.is_empty() {
            self.count_frame(&verdict.counters, frame);
        }
        for delivery in verdict.deliveries {
            let queue = delivery.queue;
            if self.check_rq(card, queue).is_err() || !self.qps[queue].can_receive() {
                continue;
            }
            let EthernetQueue {
                options, strides, ..
            } = self.qps[queue].ethernet;
            let mut arrival = self.arrival(Kind::Send, queue);
            arrival.describe_frame(frame, &headers, &delivery);
            let mut payload = Buffer::of(&frame[..TYPE_OFFSET]);
            if options.strip_vlan && headers.fields.flags.get() & HeaderMatch::CUSTOMER_VLAN != 0 {
                arrival.set_vlan(headers.fields.vlan.get());
                payload.push(&frame[TYPE_OFFSET + VLAN_TAG..]);
            } else {
                payload.push(&frame[TYPE_OFFSET..]);
            }
            let check_sequence = options
                .scatter_fcs
                .then(|| crc32fast::hash(frame).to_le_bytes());
            if let Some(check_sequence) = &check_sequence {
                payload.push(check_sequence);
            }
            let message = Message { payload, arrival };
            if let Some(strides) = strides {
                self.land_in_strides(queue, strides, message);
            } else if let Some(posted) = self.take_receive(queue, None) {
                // The sender is not told of a failure.
                self.land(&posted, message, None).ok();
            }
        }
    }
}

impl Framing<'_> {
    /// The frames that a packet leaves as.
    fn frames(
        &self,
        packet: &Buffer,
        segmented: bool,
        demands_headers: Option<Option<InlineLayer>>,
    ) -> std::result::Result<Vec<Vec<u8>>, Setback> {
        if packet.len() > if segmented { MAX_SEGMENTED } else { MAX_FRAME } {
            return Err(Syndrome::LocalLength.into());
        }
        let frame = packet.to_vec();
        let headers = Headers::parse(&frame).ok_or(Syndrome::LocalLength)?;
        let needed = match (demands_headers, &headers.packet) {
            (None, _) => 0,
            (Some(Some(layer)), Some(packet)) => packet.end_of(layer, &frame),
            _ => headers.link_len.min(TYPE_OFFSET + VLAN_TAG + 2),
        };
        if self.headers.len() < needed {
            return Err(Setback::Malformed(
                Rule::InlineHeader,
                format!("it inlines {} of {needed} bytes", self.headers.len()),
            ));
        }
        let mut frames = if segmented {
            let size = usize::from(self.segment.segment_size.get());
            let pieces = headers
                .packet
                .filter(|_| size > 0)
                .and_then(|packet| packet.segment(&frame, size));
            pieces.ok_or_else(|| {
                Setback::Malformed(
                    Rule::Segment,
                    "segmentation needs a size, and TCP or UDP".into(),
                )
            })?
        } else {
            vec![frame]
        };
        let checksums = if segmented {
            u8::MAX
        } else {
            self.segment.checksums
        };
        for frame in &mut frames {
            if let Some(Headers {
                packet: Some(packet),
                ..
            }) = Headers::parse(frame)
            {
                if checksums & EthernetSegment::IP_CHECKSUM != 0 {
                    packet.set_header_checksum(frame);
                }
                if checksums & EthernetSegment::TRANSPORT_CHECKSUM != 0 {
                    packet.set_transport_checksum(frame);
                }
            }
            frame.splice(TYPE_OFFSET..TYPE_OFFSET, self.tag.into_iter().flatten());
        }
        Ok(frames)
    }
}
