//! Striding receive queues, in the cyclic form: each WQE is one large buffer, cut into equal
//! strides, and a frame takes as many of them in a row as it needs.

use zerocopy::big_endian::{U16, U32, U64};

use super::cqe::{Completion, Syndrome};
use super::error::{CommandError, Result, require};
use super::receive::{Message, Posted};
use super::wqe::DataSegment;
use super::{CardId, EthernetFeatures, Network, QpNumber, Rule};

/// How a striding queue cuts its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// The logarithm of a stride's size in bytes.
    pub log_size: u8,
    /// The logarithm of the strides in a WQE.
    pub log_count: u8,
    /// Two zeros precede each frame. No source says whether the length counts them, so the card
    /// refuses this.
    pub two_byte_shift: bool,
}

impl Strides {
    /// The range of [`log_size`](Self::log_size).
    pub const LOG_SIZES: std::ops::RangeInclusive<u8> = 6..=13;
    /// The greatest [`log_count`](Self::log_count).
    pub const LOG_MAX_COUNT: u8 = 16;
    /// Firmware has a least buffer size that it does not tell uverbs. This is what DPDK assumes.
    const LOG_MIN_BUFFER: u8 = 14;

    fn count(self) -> u32 {
        1 << self.log_count
    }
}

impl EthernetFeatures {
    /// The least [`Strides::log_count`].
    pub(crate) fn log_min_strides(self) -> u8 {
        if self.contains(Self::FEW_STRIDES) {
            3
        } else {
            9
        }
    }
}

impl Completion {
    const FILLER: u32 = 1 << 31;
    const STRIDES_SHIFT: u32 = 16;

    /// The strides that a striding queue's completion has consumed.
    pub(super) fn strides(&self) -> u16 {
        ((self.cqe.byte_count.get() & !Self::FILLER) >> Self::STRIDES_SHIFT) as u16
    }

    /// The WQE of a striding queue's completion, whose counter field names a stride instead.
    pub(super) fn wqe_id(&self) -> [u8; 2] {
        [self.cqe.head[2], self.cqe.head[3]]
    }
}

impl Network {
    pub(super) fn check_strides(
        &self,
        card: CardId,
        strides: Strides,
        log_wqes: u8,
        log_wqe_size: u8,
    ) -> Result<()> {
        let features = self.profile(card)?.ethernet();
        if !features.contains(EthernetFeatures::STRIDING) {
            return Err(CommandError::Unsupported("striding queues"));
        }
        if strides.two_byte_shift {
            return Err(CommandError::Unsupported("the two-byte shift"));
        }
        require(
            Strides::LOG_SIZES.contains(&strides.log_size),
            "stride size",
        )?;
        require(
            (features.log_min_strides()..=Strides::LOG_MAX_COUNT).contains(&strides.log_count),
            "strides in a WQE",
        )?;
        require(
            strides.log_size + strides.log_count >= Strides::LOG_MIN_BUFFER,
            "a striding buffer below 16 KiB",
        )?;
        // A real card takes a ring of one, and faults when that WQE is used up.
        require(log_wqes > 0, "a striding ring of one WQE")?;
        self.check_stride(card, log_wqe_size, 2)
    }

    /// Puts a frame in the next strides. One that does not fit the rest of a WQE closes it with a
    /// filler and starts the next: the smallest buffer holds the longest frame.
    pub(super) fn land_in_strides(&mut self, queue: QpNumber, strides: Strides, frame: Message) {
        let len = frame.payload.len() as u32;
        let needed = len.div_ceil(1 << strides.log_size);
        while let Some(wqe) = self.take_receive(queue, None) {
            let first = self.qps[queue].ethernet.strides_used;
            let left = strides.count() - first;
            if needed > left {
                // DPDK's vector routine knows a filler by its length of zero alone.
                let count = Completion::FILLER | left << Completion::STRIDES_SHIFT;
                self.complete_strides(&wqe, strides, count, frame.arrival.clone());
                continue;
            }
            let buffer = wqe.entry[1];
            if buffer.len() != u64::from(strides.count()) << strides.log_size {
                let detail = format!(
                    "striding queue {:#x}, WQE {}: {} bytes for {strides:?}",
                    queue.0,
                    wqe.counter,
                    buffer.len()
                );
                self.violate(wqe.by.card, Rule::Segment, detail);
                return self.fail_strides(&wqe, Syndrome::LocalLength);
            }
            let offset = u64::from(first) << strides.log_size;
            let place = DataSegment {
                address: U64::new(buffer.address.get().wrapping_add(offset)),
                ..buffer
            };
            match self.scatter(wqe.by, &[place], frame.payload.len()) {
                Ok(sink) => sink.fill(&frame.payload),
                Err(syndrome) => return self.fail_strides(&wqe, syndrome),
            }
            let count = needed << Completion::STRIDES_SHIFT | len;
            return self.complete_strides(&wqe, strides, count, frame.arrival);
        }
    }

    fn complete_strides(
        &mut self,
        wqe: &Posted,
        strides: Strides,
        count: u32,
        mut done: Completion,
    ) {
        let queue = &mut self.qps[wqe.by.qp];
        let first = queue.ethernet.strides_used;
        done.cqe.head[2..4].copy_from_slice(&wqe.counter.to_be_bytes());
        done.cqe.user_index = U32::new(wqe.user_index);
        done.cqe.wqe_counter = U16::new(first as u16);
        done.cqe.byte_count = U32::new(count);
        queue.ethernet.strides_used = (first + u32::from(done.strides())) % strides.count();
        if queue.ethernet.strides_used != 0 {
            // The WQE stays at the head of the ring, for the next frame or for a flush.
            queue.progress.received = wqe.counter;
        }
        self.complete(wqe.cq, done);
    }

    fn fail_strides(&mut self, wqe: &Posted, syndrome: Syndrome) {
        self.fail_receive(wqe, syndrome);
        self.fail_qp(wqe.by.qp, None);
    }
}
