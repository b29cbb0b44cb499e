//! The card's end of a completion ring.

use super::field;
use crate::explore::until;
use crate::shim::{self, Memory, Ordering, Uar};

const INDEX_MASK: u32 = 0xff_ffff;

/// A CQE without its owner bit.
#[derive(Clone, Copy)]
pub(crate) struct CqeImage([u8; 64]);

impl CqeImage {
    pub(crate) const REQUEST: u8 = 0x00;
    pub(crate) const SEND: u8 = 0x20;
    pub(crate) const NO_PACKET: u8 = 0x60;

    pub(crate) fn new(opcode: u8, user_index: u32, counter: u16) -> Self {
        Self([0; 64])
            .with(32, &user_index.to_be_bytes())
            .with(56, &crate::rig::QP.get().to_be_bytes())
            .with(60, &counter.to_be_bytes())
            .with(63, &[opcode])
    }

    pub(crate) fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub(crate) fn byte_count(self, count: u32) -> Self {
        self.with(44, &count.to_be_bytes())
    }

    /// Puts the message in the CQE, for the poller to copy out.
    pub(crate) fn carrying(self, message: &[u8]) -> Self {
        self.with(0, message)
            .with(63, &[self.0[63] | 0x04])
            .byte_count(message.len() as u32)
    }
}

pub(crate) struct CardCq {
    ring: &'static Memory,
    record: &'static Memory,
    entries: u32,
    produced: u32,
    /// The consumer index as the card last read it.
    consumed: u32,
}

impl CardCq {
    pub(crate) fn new(
        ring: &'static Memory,
        record: &'static Memory,
        entries: u32,
        start: u32,
    ) -> Self {
        Self {
            ring,
            record,
            entries,
            produced: start,
            consumed: start,
        }
    }

    /// A real card overruns where this one waits. The CQ's budget rules that case out.
    pub(crate) fn write(&mut self, CqeImage(mut cqe): CqeImage) {
        let has_room = |consumed| self.produced.wrapping_sub(consumed) & INDEX_MASK < self.entries;
        if !has_room(self.consumed) {
            self.consumed = until(|| {
                Some(u32::from_be(self.record.word(0).load(Ordering::Acquire)))
                    .filter(|&consumed| has_room(consumed))
            });
        }
        let entry = (self.produced % self.entries) as usize;
        cqe[63] |= (self.produced / self.entries % 2) as u8;
        // SAFETY: the entry is inside the ring.
        unsafe { shim::ring_write(self.ring.at(entry * 64).cast(), cqe) };
        self.ring.owner(entry).store(cqe[63], Ordering::Release);
        self.produced = self.produced.wrapping_add(1);
    }

    /// Writes the CQEs of frames with these hashes and byte counts, compressed if there are two to
    /// eight. It never waits: a frame queue makes room in its CQ before it posts a buffer.
    pub(crate) fn write_session(&mut self, title: CqeImage, frames: &[(u32, u32)]) {
        let count = frames.len() as u32;
        self.consumed = u32::from_be(self.record.word(0).load(Ordering::Acquire));
        let unpolled = self.produced.wrapping_sub(self.consumed) & INDEX_MASK;
        assert!(unpolled + count <= self.entries, "the CQ has overrun");
        if let [(hash, byte_count)] = *frames {
            return self.write(title.with(12, &hash.to_be_bytes()).byte_count(byte_count));
        }
        let (mut minis, place) = ([[[0; 4]; 2]; 8], self.produced.wrapping_add(1));
        for (mini, &(hash, byte_count)) in minis.iter_mut().zip(frames) {
            *mini = [hash, byte_count].map(u32::to_be_bytes);
        }
        // An unused mini CQE is garbage. This one ends in the next lap's owner bit.
        minis[7][1][3] = (place / self.entries % 2) as u8 ^ 1;
        let entry = (place % self.entries) as usize;
        // SAFETY: the entry is inside the ring.
        unsafe { shim::ring_write(self.ring.at(entry * 64).cast(), minis) };
        self.ring
            .owner(entry)
            .store(minis[7][1][3], Ordering::Relaxed);
        self.write(title.with(63, &[title.0[63] | 0x0c]).byte_count(count));
        self.produced = self.produced.wrapping_add(count - 1);
    }

    /// The sequence number and the consumer index of the latest arm doorbell.
    pub(crate) fn latest_arm(&self) -> Option<(u32, u32)> {
        let word = field(&Uar::get().latest()?[..4]) as u32;
        let recorded = u32::from_be(self.record.word(1).load(Ordering::Relaxed));
        assert!(
            recorded >> 28 >= word >> 28 && recorded != 0,
            "the arm doorbell overtook its record"
        );
        Some((word >> 28, word & INDEX_MASK))
    }

    /// Whether a poller at that index has something left to take.
    pub(crate) fn is_ahead_of(&self, index: u32) -> bool {
        self.produced & INDEX_MASK != index
    }
}
