//! Rendezvous offload: the card reads a matched payload from its sender, then sends FIN.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::cqe::Kind;
use super::memory::Buffer;
use super::mkey::Span;
use super::tag_list::Code;
use super::tag_match::{Match, TagHeader};
use super::wqe::{Setback, layouts};
use super::{Access, Defect, Mkey, Network, QpEvent, QpNumber, Quirks};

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

    /// Takes the oldest rendezvous of a queue pair one step on.
    pub(super) fn run_transfer(&mut self, qp: QpNumber) {
        let Some(mut transfer) = self.qps[qp].progress.transfers.pop_front() else {
            return;
        };
        let fetches = transfer.matched.is_some();
        let attempt = if fetches {
            self.fetch(qp, &mut transfer)
        } else {
            self.send_fin(qp, transfer.request)
        };
        let result = self.settle(qp, attempt);
        if fetches || result.is_none() {
            self.qps[qp].progress.transfers.push_front(transfer);
        }
        if let Some(Err(_)) = result {
            self.fail_qp(qp, Some(QpEvent::Fatal));
        }
        if !self.qps[qp].can_receive() {
            self.abandon_matches(qp, true);
        }
    }

    fn fetch(&mut self, qp: QpNumber, transfer: &mut Transfer) -> Result<(), Setback> {
        let (Some(matched), request) = (&transfer.matched, transfer.request) else {
            return Ok(());
        };
        let (card, len) = (matched.by.card, request.len.get() as usize);
        let sink = self.scatter(matched.by, &[matched.buffer], len)?;
        let exchange = self.transmit(qp, None, len, true)?;
        let span = Span {
            key: Mkey(request.key.get()),
            address: request.address.get(),
            len: len as u64,
        };
        let source = self.serve(exchange, span, Access::REMOTE_READ)?;
        self.acknowledge(exchange);
        sink.fill(&source);
        if self.cards[card].has(Defect::CorruptRendezvous) {
            sink.corrupt();
        }
        if let Some(matched) = transfer.matched.take() {
            self.finish_match(matched, Code::DataArrived, len, None);
        }
        Ok(())
    }

    fn send_fin(&mut self, qp: QpNumber, mut fin: Request) -> Result<(), Setback> {
        fin.header.operation = TagHeader::FIN;
        let short = self.cards[self.qps[qp].card]
            .profile
            .quirks
            .contains(Quirks::SHORT_FIN);
        let bytes = if short {
            fin.header.as_bytes()
        } else {
            fin.as_bytes()
        };
        let exchange = self.transmit(qp, None, bytes.len(), false)?;
        let arrival = self.message(exchange, Kind::Send, 0, false);
        self.serve_send(exchange, Buffer::of(bytes), arrival)?;
        self.acknowledge(exchange);
        Ok(())
    }
}
