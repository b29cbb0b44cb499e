//! What the wire has seen of a session, read from the segments that pass.
//!
//! smoltcp keeps its sequence numbers to itself, and an armed order needs them. Nothing here decides
//! what the stream holds: a fired order's bytes always go into the stack too, at the same numbers.

use smoltcp::wire::{TcpOption, TcpPacket, TcpSeqNumber};

/// What to do with a segment from the stack.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outgoing {
    /// `stream_end` is zero if it has no data.
    Send { stream_end: u64 },
    /// It is the stack's first sending of what was fired.
    Skip,
    /// As `Skip`, but its acknowledgement or its window is news.
    OnlyAcknowledge { sequence: TcpSeqNumber },
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// The sequence number of the stream's first byte.
    first: TcpSeqNumber,
    /// How much of the stream has been on the wire.
    pub(super) sent: u64,
    /// How much of it the stack knows to have been.
    pub(super) sent_by_stack: u64,
    /// How much of it the peer has acknowledged.
    acknowledged: u64,
    /// Those of our last segment.
    pub(super) acknowledgement: TcpSeqNumber,
    pub(super) window: u16,
    /// How much of the stream the peer has room for.
    pub(super) window_end: u64,
    peer_window_shift: u8,
    pub(super) peer_segment_size: usize,
    /// Whether the stack has sent something again, since this was last cleared.
    pub(super) has_retransmitted: bool,
}

impl Progress {
    /// The sequence number of the next new byte.
    #[inline]
    pub(super) fn next_sequence(&self) -> TcpSeqNumber {
        TcpSeqNumber(self.first.0.wrapping_add(self.sent as i32))
    }

    /// The place in the stream of a sequence number that is near its end.
    fn offset(&self, sequence: TcpSeqNumber) -> u64 {
        let ahead = sequence.0.wrapping_sub(self.next_sequence().0);
        self.sent.saturating_add_signed(ahead.into())
    }

    pub(super) fn on_outgoing(&mut self, segment: &TcpPacket<&[u8]>) -> Outgoing {
        let news = (segment.ack_number(), segment.window_len());
        let has_news = news != (self.acknowledgement, self.window);
        if segment.rst() {
            return Outgoing::Send { stream_end: 0 };
        }
        (self.acknowledgement, self.window) = news;
        if segment.syn() {
            let first = segment.seq_number() + 1;
            self.has_retransmitted |= first == self.first;
            (self.first, self.sent, self.sent_by_stack, self.acknowledged) = (first, 0, 0, 0);
        }
        let start = self.offset(segment.seq_number());
        let stream_end = self.offset(segment.seq_number() + segment.payload().len());
        // A keep-alive probe has one byte that the peer has acknowledged.
        if segment.payload().is_empty() || stream_end <= self.acknowledged {
            return Outgoing::Send { stream_end: 0 };
        }
        let is_repeat = start < self.sent_by_stack;
        let was_fired = !is_repeat && stream_end <= self.sent && !segment.fin();
        self.has_retransmitted |= is_repeat;
        self.sent_by_stack = self.sent_by_stack.max(stream_end);
        self.sent = self.sent.max(stream_end);
        match (was_fired, has_news) {
            (false, _) => Outgoing::Send { stream_end },
            (true, false) => Outgoing::Skip,
            (true, true) => Outgoing::OnlyAcknowledge {
                sequence: self.next_sequence(),
            },
        }
    }

    pub(super) fn on_incoming(&mut self, segment: &TcpPacket<&[u8]>) {
        const DEFAULT_SEGMENT_SIZE: usize = 536;
        const LARGEST_SHIFT: u8 = 14;
        if segment.syn() && self.sent == 0 {
            (self.peer_window_shift, self.peer_segment_size) = (0, DEFAULT_SEGMENT_SIZE);
            let mut options = segment.options();
            while let Ok((rest, option)) = TcpOption::parse(options) {
                match option {
                    TcpOption::MaxSegmentSize(size) => self.peer_segment_size = size.into(),
                    TcpOption::WindowScale(shift) => {
                        self.peer_window_shift = shift.min(LARGEST_SHIFT)
                    }
                    _ => {}
                }
                options = rest;
            }
        }
        let acknowledged = self.offset(segment.ack_number());
        if segment.ack() && (self.acknowledged..=self.sent).contains(&acknowledged) {
            self.acknowledged = acknowledged;
            let shift = if segment.syn() {
                0
            } else {
                self.peer_window_shift
            };
            self.window_end = acknowledged + (u64::from(segment.window_len()) << shift);
            // The stack moves past whatever the peer acknowledges.
            self.sent_by_stack = self.sent_by_stack.max(acknowledged);
        }
    }
}
