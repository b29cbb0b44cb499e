//! Rendezvous offload: the card reads a matched payload from its sender, then sends FIN.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::connected::Work;
use super::cqe::Kind;
use super::memory::Buffer;
use super::mkey::Span;
use super::packet::{Header, Operation};
use super::requester::Origin;
use super::tag_list::Code;
use super::tag_match::{Match, TagHeader};
use super::wqe::{DataSegment, layouts};
use super::{Mkey, Network, QpEvent, QpNumber, Quirks};

/// The longest request that the card handles by itself, in bytes.
const MAX_REQUEST: usize = 64;

layouts! {
    /// Asks the receiver to fetch a payload.
    Request: 32 {
        header: TagHeader,
        address: U64,
        key: U32,
        len: U32,
    }
}

/// A rendezvous under way.
pub(super) struct Transfer {
    request: Request,
    /// `None` once the payload has arrived and only FIN is left.
    pub matched: Option<Match>,
}

impl Network {
    /// Takes over a matched request, or hands it back if software must finish it.
    pub(super) fn offload_rendezvous(&mut self, matched: Match, message: &Buffer) -> Option<Match> {
        let mut request = Request::new_zeroed();
        message.read(request.as_mut_bytes());
        let (card, qp, len) = (matched.by.card, matched.by.qp, request.len.get());
        let offloads = self.qps[qp].config.rendezvous_offload
            && self.cards[card].profile.rendezvous_offload
            && (size_of::<Request>()..=MAX_REQUEST).contains(&message.len())
            && len as usize <= matched.capacity()
            && u64::from(len) <= self.max_message(card);
        if !offloads {
            return Some(matched);
        }
        self.report_match(&matched, Code::Matched);
        self.qps[qp].progress.transfers.push_back(Transfer {
            request,
            matched: Some(matched),
        });
        if !self.qps[qp].can_receive() {
            // Writing that completion overran its queue.
            self.abandon_matches(qp, true);
        }
        self.schedule_if_busy(qp);
        None
    }

    /// Starts the next step of a queue pair's oldest rendezvous: the read, or else the FIN.
    pub(super) fn start_transfer_step(&mut self, qp: QpNumber) {
        let Transfer { request, matched } = &self.qps[qp].progress.transfers[0];
        let work = match matched {
            Some(matched) => Work {
                header: Header::of(Operation::Read(Span {
                    key: Mkey(request.key.get()),
                    address: request.address.get(),
                    len: request.len.get().into(),
                })),
                len: request.len.get() as usize,
                by: matched.by,
                list: matched.buffer.as_bytes().to_vec(),
            },
            None => self.fin(qp, *request),
        };
        self.start_request(qp, Origin::Rendezvous, work);
    }

    fn fin(&self, qp: QpNumber, mut fin: Request) -> Work {
        fin.header.operation = TagHeader::FIN;
        let by = self.accessor(qp);
        let quirks = self.cards[by.card].profile.quirks;
        let bytes = if quirks.contains(Quirks::SHORT_FIN) {
            fin.header.as_bytes()
        } else {
            fin.as_bytes()
        };
        let count = DataSegment::INLINE | bytes.len() as u32;
        Work {
            header: Header::of(Operation::Send(Kind::Send)),
            len: bytes.len(),
            by,
            list: [&count.to_be_bytes(), bytes].concat(),
        }
    }

    pub(super) fn end_transfer_step(&mut self, qp: QpNumber, succeeded: bool) {
        if !succeeded {
            return self.fail_qp(qp, Some(QpEvent::Fatal));
        }
        let transfers = &mut self.qps[qp].progress.transfers;
        let len = transfers[0].request.len.get() as usize;
        match transfers[0].matched.take() {
            Some(matched) => self.finish_match(matched, Code::DataArrived, len, None),
            None => _ = transfers.pop_front(),
        }
    }
}
