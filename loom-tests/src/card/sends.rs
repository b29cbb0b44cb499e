//! The card's end of a send ring.

use super::{CardCq, CqeImage, address_in, field};
use crate::explore::until;
use crate::shim::{Delivery, Memory, Ordering, Uar, card_read};

/// A WQE as the card fetched it, in whole WQEBBs.
#[derive(Clone, Debug)]
pub(crate) struct Wqe(pub(super) Vec<u8>);

impl Wqe {
    fn index(&self) -> u16 {
        field(&self.0[1..3]) as u16
    }

    fn units(&self) -> usize {
        usize::from(self.0[7] & 0x3f)
    }

    pub(crate) fn is_nop(&self) -> bool {
        self.0[3] == 0
    }

    /// What a send carries, inline or in one buffer.
    pub(crate) fn message(&self) -> Vec<u8> {
        let data = &self.0[16..];
        let len = field(&data[..4]) as usize;
        if len >> 31 == 1 {
            data[4..][..len & 0x3ff].to_vec()
        } else {
            card_read::<16>(address_in(data))[..len].to_vec()
        }
    }
}

pub(crate) struct CardSendQueue {
    ring: &'static Memory,
    record: &'static Memory,
    wqebbs: u16,
    pub(super) user_index: u32,
    next: u16,
    /// The record as the card last read it.
    known: u16,
    fetched: Vec<Wqe>,
}

impl CardSendQueue {
    pub(crate) fn new(
        ring: &'static Memory,
        record: &'static Memory,
        wqebbs: u16,
        user_index: u32,
        start: u16,
    ) -> Self {
        Self {
            ring,
            record,
            wqebbs,
            user_index,
            next: start,
            known: start,
            fetched: Vec::new(),
        }
    }

    fn read_record(&mut self) {
        let count = u32::from_be(self.record.word(1).load(Ordering::Acquire)) as u16;
        assert!(
            count.wrapping_sub(self.known) <= self.wqebbs,
            "the record went backwards"
        );
        self.known = count;
    }

    /// The next WQE that the record counts. A card that is busy reads it without a doorbell.
    pub(crate) fn try_fetch(&mut self) -> Option<Wqe> {
        if self.next == self.known {
            self.read_record();
        }
        (self.next != self.known).then(|| self.fetch_known())
    }

    pub(crate) fn fetch(&mut self) -> Wqe {
        until(|| self.try_fetch())
    }

    /// As an idle card does: sleeps until a doorbell, and reads the record once.
    pub(crate) fn fetch_after_doorbell(&mut self) -> Wqe {
        if self.next == self.known {
            let ahead = |doorbell: [u8; 8]| (field(&doorbell[1..3]) as u16).wrapping_sub(self.next);
            let last = until(|| {
                Uar::get()
                    .latest()
                    .map(ahead)
                    .filter(|&it| it < self.wqebbs)
            });
            self.read_record();
            assert!(
                self.known.wrapping_sub(self.next) > last,
                "the doorbell overtook its record"
            );
        }
        self.fetch_known()
    }

    fn fetch_known(&mut self) -> Wqe {
        let block =
            |index: u16| card_read::<64>(self.ring.at(usize::from(index % self.wqebbs) * 64));
        let mut wqe = Wqe(block(self.next).to_vec());
        assert_eq!(wqe.index(), self.next, "the record counts a stale WQE");
        let wqebbs = wqe.units().div_ceil(4) as u16;
        wqe.0
            .extend((1..wqebbs).flat_map(|step| block(self.next.wrapping_add(step))));
        self.next = self.next.wrapping_add(wqebbs);
        self.fetched.push(wqe.clone());
        wqe
    }

    /// Writes the WQE's CQE, if it asks for one.
    pub(crate) fn complete(&self, wqe: &Wqe, cq: &mut CardCq) {
        if wqe.0[11] & 0x08 != 0 {
            cq.write(CqeImage::new(
                CqeImage::REQUEST,
                self.user_index,
                wqe.index(),
            ));
        }
    }

    /// Fetches and completes one send, and gives its message.
    pub(crate) fn execute(&mut self, cq: &mut CardCq) -> Vec<u8> {
        let wqe = self.fetch();
        let message = if wqe.is_nop() {
            Vec::new()
        } else {
            wqe.message()
        };
        self.complete(&wqe, cq);
        message
    }

    /// Checks, once every thread has ended, that the doorbells went forwards to the last WQE, by
    /// alternate halves, and that each was a copy of a WQE. It says how many there were.
    pub(crate) fn check_doorbells(&mut self) -> usize {
        assert!(self.try_fetch().is_none(), "a WQE was never fetched");
        let deliveries = Uar::get().take_deliveries();
        let mut unrung = self.fetched.iter();
        for Delivery { bytes, .. } in &deliveries {
            let wqe = unrung.find(|wqe| wqe.0[..8] == bytes[..8]);
            let wqe = wqe.expect("a doorbell went backwards, or named no WQE");
            assert!(
                bytes.len() == 8 || *bytes == wqe.0,
                "a burst was not its WQE"
            );
        }
        assert_eq!(unrung.len(), 0, "the last doorbell was lost");
        assert!(
            deliveries.windows(2).all(|it| it[0].offset != it[1].offset),
            "a register's half was used twice running"
        );
        deliveries.len()
    }
}
