//! The tag list: its entries, the count that keeps it in step with software, and its operations.

use std::collections::{BTreeMap, VecDeque};

use zerocopy::big_endian::{U16, U32, U64};

use super::cqe::{Completion, Kind};
use super::tag_match::Delivery;
use super::wqe::{DataSegment, Segments, Setback, layouts};
use super::{CqNumber, Network, QpNumber, Quirks, Rule, SrqNumber};

layouts! {
    TagSegment: 32 {
        /// In the high nibble.
        operation: u8,
        flags: u8,
        /// The next free entry when adding, the victim when removing.
        index: U16,
        reserved: U16,
        handled: U16,
        reserved_too: U64,
        tag: U64,
        mask: U64,
    }
}

impl TagSegment {
    const SYNC: u8 = 0;
    const ADD: u8 = 1;
    const REMOVE: u8 = 2;
    const HAS_COUNT: u8 = 0x40;
    const SIGNALLED: u8 = 0x80;
}

/// What a tag-matching completion reports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Code {
    Matched = 0x1,
    DataArrived = 0x2,
    Unexpected = 0x3,
    Untagged = 0x4,
    Added = 0x5,
    Removed = 0x6,
    Synced = 0x7,
    MatchedForSoftware = 0x9,
    MatchedWithData = 0xa,
    MatchedWithRequest = 0xb,
    Cancelled = 0xc,
}

impl Completion {
    /// Marks a completion as one of tag matching. Its tag is 0 unless it reports a match.
    pub(super) fn set_code(&mut self, code: Code) {
        self.cqe.application = 1;
        self.cqe.tag_code = code as u8;
        self.cqe.head[8..].fill(0);
    }
}

#[derive(Clone, Copy)]
struct Listed {
    tag: u64,
    mask: u64,
    buffer: DataSegment,
    /// Its place in the order of posting.
    age: u64,
}

#[derive(Clone, Copy)]
enum Entry {
    Free,
    Listed(Listed),
    /// Matched, with its last completion still to come.
    Filling,
}

pub(super) struct TagList {
    pub cq: CqNumber,
    entries: Vec<Entry>,
    /// The listed entries by mask, then by tag and age, so that a match costs one look-up a mask.
    by_mask: BTreeMap<u64, BTreeMap<(u64, u64), u16>>,
    /// The entry that the next addition fills.
    next_free: u16,
    added: u64,
    /// Entries from this age on were added while the counts differed.
    dormant_from: Option<u64>,
    unexpected: u16,
    handled: u16,
    /// Unexpected messages that have passed the list, and are counted when their last packet comes.
    arriving: u32,
    /// Second steps of eager matches that are still to be made.
    pub deliveries: VecDeque<Delivery>,
    /// Completions that are made but not yet written.
    pub held: VecDeque<Completion>,
    pub scheduled: bool,
}

impl TagList {
    pub fn new(cq: CqNumber, log_size: u8) -> Self {
        Self {
            cq,
            entries: vec![Entry::Free; 1 << log_size],
            by_mask: BTreeMap::new(),
            next_free: 0,
            added: 0,
            dormant_from: None,
            unexpected: 0,
            handled: 0,
            arriving: 0,
            deliveries: VecDeque::new(),
            held: VecDeque::new(),
            scheduled: false,
        }
    }

    fn add(&mut self, segment: &TagSegment, buffer: DataSegment) -> Result<(), String> {
        let (index, next) = (self.next_free, segment.index.get());
        if next == index || !matches!(self.entries.get(usize::from(next)), Some(Entry::Free)) {
            return Err(format!(
                "the addition that fills entry {index} names {next}, which is not free"
            ));
        }
        let listed = Listed {
            tag: segment.tag.get(),
            mask: segment.mask.get(),
            buffer,
            age: self.added,
        };
        self.entries[usize::from(index)] = Entry::Listed(listed);
        self.by_mask
            .entry(listed.mask)
            .or_default()
            .insert((listed.tag, listed.age), index);
        if !self.in_step() {
            self.dormant_from.get_or_insert(self.added);
        }
        self.added += 1;
        self.next_free = next;
        Ok(())
    }

    /// Takes an entry off the list, if it is there, and gives its buffer.
    fn unlist(&mut self, index: u16, becomes: Entry) -> Option<DataSegment> {
        let Entry::Listed(listed) = self.entries[usize::from(index)] else {
            return None;
        };
        self.entries[usize::from(index)] = becomes;
        let peers = self.by_mask.get_mut(&listed.mask)?;
        peers.remove(&(listed.tag, listed.age));
        if peers.is_empty() {
            self.by_mask.remove(&listed.mask);
        }
        Some(listed.buffer)
    }

    /// The oldest waking entry that takes `tag`.
    pub fn find(&self, tag: u64, quirks: Quirks) -> Option<u16> {
        if self.dormant_from.is_some() && quirks.contains(Quirks::SUSPEND_ALL_MATCHING) {
            return None;
        }
        let awake = self.dormant_from.unwrap_or(u64::MAX);
        let candidates = self
            .by_mask
            .iter()
            .filter_map(|(mask, peers)| peers.range((tag & mask, 0)..(tag & mask, awake)).next());
        candidates
            .min_by_key(|((_, age), _)| *age)
            .map(|(_, index)| *index)
    }

    /// The entry added last, which is what a broken card matches.
    pub fn newest(&self) -> Option<u16> {
        self.by_mask
            .values()
            .flatten()
            .max_by_key(|((_, age), _)| *age)
            .map(|(_, index)| *index)
    }

    /// Gives a listed entry to a message.
    pub fn claim(&mut self, index: u16) -> Option<DataSegment> {
        self.unlist(index, Entry::Filling)
    }

    /// Frees a claimed entry.
    pub fn release(&mut self, index: u16) {
        self.entries[usize::from(index)] = Entry::Free;
    }

    /// Whether software has seen every message that the list has failed to match.
    fn in_step(&self) -> bool {
        self.handled == self.unexpected && self.arriving == 0
    }

    pub fn begin_unexpected(&mut self) {
        self.arriving += 1;
    }

    /// Ends an unexpected message. One that failed is not counted.
    pub fn end_unexpected(&mut self, landed: bool) {
        self.arriving -= 1;
        self.unexpected = self.unexpected.wrapping_add(landed.into());
        self.report(self.handled);
    }

    /// Takes software's count, and says whether it is a possible one.
    fn report(&mut self, handled: u16) -> bool {
        let possible =
            handled.wrapping_sub(self.handled) <= self.unexpected.wrapping_sub(self.handled);
        self.handled = handled;
        if self.in_step() {
            self.dormant_from = None;
        }
        possible
    }
}

impl Network {
    pub(super) fn tags(&mut self, srq: SrqNumber) -> &mut TagList {
        match &mut self.srqs[srq].tags {
            Some(tags) => tags,
            None => unreachable!("only a tag-matching queue is asked for its list"),
        }
    }

    pub(super) fn has_quirk(&self, srq: SrqNumber, quirk: Quirks) -> bool {
        self.cards[self.srqs[srq].card]
            .profile
            .quirks
            .contains(quirk)
    }

    pub(super) fn run_list_operation(
        &mut self,
        qp: QpNumber,
        mut segments: Segments,
    ) -> Result<(), Setback> {
        let Some(srq) = self.qps[qp]
            .srq()
            .filter(|&srq| self.srqs[srq].tags.is_some())
        else {
            return Err(Setback::Malformed(
                Rule::Opcode,
                "a list operation on a queue pair with no tag list".into(),
            ));
        };
        let segment: &TagSegment = segments.take("tag segment")?;
        let operation = segment.operation >> 4;
        let buffer: Option<&DataSegment> = if operation == TagSegment::ADD {
            Some(segments.take("data segment")?)
        } else {
            None
        };
        if !segments.0.is_empty() {
            return Err(Setback::Malformed(
                Rule::WqeSize,
                "segments follow its list operation".into(),
            ));
        }

        let tags = self.tags(srq);
        let (index, unexpected, before) = (segment.index.get(), tags.unexpected, tags.handled);
        let plausible =
            segment.flags & TagSegment::HAS_COUNT == 0 || tags.report(segment.handled.get());
        let (code, succeeded) = match (operation, buffer) {
            (_, Some(buffer)) => {
                tags.add(segment, *buffer)
                    .map_err(|detail| Setback::Malformed(Rule::TagChain, detail))?;
                (Code::Added, true)
            }
            (TagSegment::REMOVE, _) if usize::from(index) >= tags.entries.len() => {
                return Err(Setback::Malformed(
                    Rule::TagChain,
                    format!("it removes entry {index}, outside the list"),
                ));
            }
            (TagSegment::REMOVE, _) => (Code::Removed, tags.unlist(index, Entry::Free).is_some()),
            (TagSegment::SYNC, _) => (Code::Synced, true),
            _ => {
                return Err(Setback::Malformed(
                    Rule::Segment,
                    format!("list operation {operation}"),
                ));
            }
        };
        if !plausible {
            let detail = format!(
                "queue {:#x} has counted {unexpected}, and the report went from {before} to {}",
                srq.0, segment.handled
            );
            self.violate(self.srqs[srq].card, Rule::TagCount, detail);
        }
        if segment.flags & TagSegment::SIGNALLED == 0 {
            // UCX reports its count with such syncs for ever, and never waits for their slots.
            let progress = &mut self.qps[qp].progress;
            if operation == TagSegment::SYNC && progress.reported == progress.sent {
                progress.reported = progress.sent.wrapping_add(1);
            }
            return Ok(());
        }

        if succeeded {
            self.write_held(srq);
        }
        let mut done = self.completion(Kind::NoPacket, qp);
        done.set_code(code);
        done.cqe.head[0] = done.cqe.head[0] & 0x7f | u8::from(succeeded) << 7;
        done.cqe.head[4..6].copy_from_slice(&unexpected.to_be_bytes());
        let progress = &mut self.qps[qp].progress;
        progress.reported = progress.sent.wrapping_add(1);
        if let Some((cq, user_index)) = self.shared_destination(srq, qp) {
            done.cqe.user_index = U32::new(user_index);
            self.complete(cq, done);
        }
        Ok(())
    }
}
