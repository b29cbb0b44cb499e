//! The card's tag list.

use std::ptr::NonNull;

use super::{CardCq, CardReceiveQueue, CardSendQueue, CqeImage, Landing, Wqe, address_in, field};

struct Entry {
    index: u16,
    tag: u64,
    buffer: NonNull<u8>,
    /// It was added while software was behind with unexpected messages, so it cannot match yet.
    is_suspended: bool,
}

pub(crate) struct CardTagList {
    pub(crate) commands: CardSendQueue,
    untagged: CardReceiveQueue,
    cq: CardCq,
    entries: Vec<Entry>,
    /// The index that the last addition announced.
    next: u16,
    unexpected: u16,
    handled: u16,
}

impl CardTagList {
    const SYNC: u8 = 0x00;
    const ADD: u8 = 0x10;
    const REMOVE: u8 = 0x20;

    pub(crate) fn new(commands: CardSendQueue, untagged: CardReceiveQueue, cq: CardCq) -> Self {
        Self {
            commands,
            untagged,
            cq,
            entries: Vec::new(),
            next: 0,
            unexpected: u16::MAX,
            handled: u16::MAX,
        }
    }

    /// Does one list operation, and says whether it was a sync.
    pub(crate) fn execute(&mut self, Wqe(wqe): Wqe) -> bool {
        let (opcode, flags, index) = (wqe[16], wqe[17], field(&wqe[18..20]) as u16);
        if flags & 0x40 != 0 {
            self.handled = field(&wqe[22..24]) as u16;
        }
        let is_behind = self.handled != self.unexpected;
        let mut succeeded = true;
        match opcode {
            Self::ADD => {
                let taken = |entry: &Entry| entry.index == index;
                assert!(
                    index != self.next && !self.entries.iter().any(taken),
                    "an addition announced an entry that is in use"
                );
                self.entries.push(Entry {
                    index: std::mem::replace(&mut self.next, index),
                    tag: field(&wqe[32..40]),
                    buffer: address_in(&wqe[48..]),
                    is_suspended: true,
                });
            }
            Self::REMOVE => {
                let before = self.entries.len();
                self.entries.retain(|entry| entry.index != index);
                succeeded = self.entries.len() < before;
            }
            _ => {}
        }
        for entry in &mut self.entries {
            entry.is_suspended &= is_behind;
        }
        if flags & 0x80 != 0 {
            let cqe = CqeImage::new(CqeImage::NO_PACKET, self.commands.user_index, 0xdead)
                .with(0, &[u8::from(succeeded) << 7])
                .with(4, &self.unexpected.to_be_bytes())
                .with(40, &[1, 5 + opcode / 0x10]);
            self.cq.write(cqe);
        }
        opcode == Self::SYNC
    }

    /// A message arrives. A match gives a notice and then its data, if `in_two_steps`.
    pub(crate) fn deliver(&mut self, tag: u64, message: &[u8], in_two_steps: bool) {
        let user_index = self.commands.user_index;
        let matches = |entry: &Entry| entry.tag == tag && !entry.is_suspended;
        let Some(place) = self.entries.iter().position(matches) else {
            self.unexpected = self.unexpected.wrapping_add(1);
            let cqe = self.untagged.take().fill(user_index, message);
            return self.cq.write(cqe.with(40, &[1, 3]));
        };
        let Entry { index, buffer, .. } = self.entries.remove(place);
        let landing = Landing {
            counter: 0xdead,
            buffer,
        };
        let step = |cqe: CqeImage, code| cqe.with(40, &[1, code]).with(42, &index.to_be_bytes());
        let header = |cqe: CqeImage| cqe.with(8, &tag.to_be_bytes());
        if in_two_steps {
            self.cq.write(header(step(landing.cqe(user_index), 1)));
            self.cq.write(step(landing.fill(user_index, message), 2));
        } else {
            self.cq
                .write(header(step(landing.fill(user_index, message), 0xa)));
        }
    }
}
