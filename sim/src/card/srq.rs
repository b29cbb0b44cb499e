//! Shared receive queues, whose entries form a linked list.

use zerocopy::IntoBytes;

use super::error::{CommandError, Result, require};
use super::mkey::Accessor;
use super::network::Task;
use super::qp::MASK_24;
use super::receive::{Posted, blank_entry};
use super::tag_list::TagList;
use super::wqe::SrqLink;
use super::{
    CardId, CqNumber, EventKind, Network, QpEvent, QpNumber, Quirks, Rule, SrqConfig, SrqKind,
    SrqNumber, SrqStatus,
};

/// The untagged buffers that rdma-core's tests and UCX always give a tag-matching queue.
const MIN_UNTAGGED_BUFFERS: u64 = 33;

pub(super) struct Srq {
    pub card: CardId,
    pub config: SrqConfig,
    pub tags: Option<TagList>,
    /// The slot of the next buffer.
    head: u16,
    consumed: u64,
    /// For each slot, how many buffers had been posted when it was last taken. Software cannot
    /// have posted it again as one of those.
    taken_at: Vec<u64>,
    limit: u16,
    failed: bool,
    /// It has been reported for having too few untagged buffers.
    warned: bool,
}

impl Srq {
    /// Its own completion queue and user index, if it has them.
    pub fn completes_on(&self) -> Option<(CqNumber, u32)> {
        match self.config.kind {
            SrqKind::Basic => None,
            SrqKind::Xrc { cq, user_index, .. } | SrqKind::TagMatching { cq, user_index, .. } => {
                Some((cq, user_index))
            }
        }
    }
}

impl Network {
    /// Creates a shared receive queue.
    pub fn create_srq(&mut self, card: CardId, config: SrqConfig) -> Result<SrqNumber> {
        let profile = self.profile(card)?;
        let limit = profile.limits.shared_receive_queues;
        self.pds.on(card, config.pd)?;
        Self::check_record(config.record)?;
        require(
            config.log_size <= profile.limits.log_srq_size.min(15),
            "shared receive queue size",
        )?;
        self.check_stride(card, config.log_stride, 1)?;
        require(
            config.ring.len() >= 1 << (config.log_size + config.log_stride),
            "buffer shorter than its ring",
        )?;
        let tags = match config.kind {
            SrqKind::Basic => None,
            SrqKind::Xrc { domain, .. } => self.xrcds.on(card, domain).map(|()| None)?,
            SrqKind::TagMatching {
                cq, log_list_size, ..
            } => {
                let largest = profile
                    .log_tag_list_size
                    .ok_or(CommandError::Unsupported("tag matching"))?;
                require(log_list_size <= largest, "tag list size")?;
                Some(TagList::new(cq, log_list_size))
            }
        };
        let taken_at = vec![0; 1 << config.log_size];
        let srq = Srq {
            card,
            config,
            tags,
            head: 0,
            consumed: 0,
            taken_at,
            limit: 0,
            failed: false,
            warned: false,
        };
        if let Some((cq, user_index)) = srq.completes_on() {
            self.cqs.on(card, cq)?;
            require(user_index <= MASK_24, "user index")?;
        }
        let config = srq.config.clone();
        let number = self.srqs.insert(card, limit, srq)?;
        self.count_srq_as_user(&config, 1);
        Ok(number)
    }

    fn count_srq_as_user(&mut self, config: &SrqConfig, change: i32) {
        self.pds.count_user(config.pd, change);
        if let SrqKind::Xrc { cq, .. } | SrqKind::TagMatching { cq, .. } = config.kind {
            self.cqs.count_user(cq, change);
        }
        if let SrqKind::Xrc { domain, .. } = config.kind {
            self.xrcds.count_user(domain, change);
        }
    }

    /// Asks for one event when taking a buffer leaves fewer than `limit`.
    pub fn arm_srq(&mut self, srq: SrqNumber, limit: u16) -> Result<()> {
        let srq = self.srqs.get_mut(srq)?;
        require(u32::from(limit) < 1 << srq.config.log_size, "limit")?;
        srq.limit = limit;
        Ok(())
    }

    /// The live state.
    pub fn query_srq(&self, srq: SrqNumber) -> Result<SrqStatus> {
        let srq = self.srqs.get(srq)?;
        Ok(SrqStatus {
            limit: srq.limit,
            consumed: srq.consumed as u16,
        })
    }

    /// Destroys a shared receive queue that no queue pair uses.
    pub fn destroy_srq(&mut self, srq: SrqNumber) -> Result<()> {
        let Srq { config, tags, .. } = self.srqs.remove(srq)?;
        if matches!(config.kind, SrqKind::Xrc { .. }) {
            self.abandon_srq(srq);
        }
        self.count_srq_as_user(&config, -1);
        if tags.is_some() {
            self.ready.retain(|task| *task != Task::Tags(srq));
        }
        Ok(())
    }

    /// Where a message that came through `qp` completes, and under which user index.
    pub(super) fn shared_destination(
        &self,
        number: SrqNumber,
        qp: QpNumber,
    ) -> Option<(CqNumber, u32)> {
        let (srq, config) = (&self.srqs[number], &self.qps[qp].config);
        match srq.completes_on() {
            None => Some((config.receive_cq?, config.user_index)),
            Some((cq, _))
                if srq.tags.is_some() && self.has_quirk(number, Quirks::QP_USER_INDEX) =>
            {
                Some((cq, config.user_index))
            }
            own => own,
        }
    }

    /// How many buffers have ever been posted, or `None` if the queue has failed.
    fn posted_count(&mut self, number: SrqNumber) -> Option<u64> {
        let Srq {
            card,
            ref config,
            consumed,
            failed,
            ..
        } = self.srqs[number];
        if failed {
            return None;
        }
        let (record, size) = (
            self.cards[card].dma.record(config.record),
            1 << config.log_size,
        );
        let record = self.pinned(card, "shared receive queue's record", record);
        match record.map(|posted| (posted as u16).wrapping_sub(consumed as u16)) {
            Some(waiting) if waiting <= size => return Some(consumed + waiting as u64),
            Some(waiting) => {
                let detail = format!(
                    "shared receive queue {:#x} of {size} entries counts {waiting} buffers",
                    number.0
                );
                self.violate(card, Rule::RingOverrun, detail);
            }
            None => {}
        }
        self.fail_srq(number);
        None
    }

    /// Whether a card with the quirk turns messages away for want of untagged buffers.
    pub(super) fn lacks_untagged_buffers(&mut self, number: SrqNumber) -> bool {
        let lacks = self.has_quirk(number, Quirks::NEEDS_33_BUFFERS)
            && self
                .posted_count(number)
                .is_some_and(|posted| posted < MIN_UNTAGGED_BUFFERS);
        let srq = &mut self.srqs[number];
        if lacks && !std::mem::replace(&mut srq.warned, true) {
            let card = srq.card;
            self.violate(
                card,
                Rule::TagBuffers,
                format!(
                    "a message reached shared receive queue {:#x} first",
                    number.0
                ),
            );
        }
        lacks
    }

    pub(super) fn take_shared(&mut self, number: SrqNumber, qp: QpNumber) -> Option<Posted> {
        let Some(posted) = self.posted_count(number) else {
            self.fail_qp(qp, Some(QpEvent::Fatal));
            return None;
        };
        let (cq, user_index) = self.shared_destination(number, qp)?;
        let Srq {
            card,
            ref config,
            head: slot,
            consumed,
            ref taken_at,
            ..
        } = self.srqs[number];
        if posted == consumed {
            return None;
        }
        let by = Accessor {
            card,
            pd: config.pd,
            qp,
        };
        let mut entry = blank_entry(config.log_stride);
        let problem = match taken_at.get(slot as usize) {
            None => Some("which is outside the ring"),
            Some(&at) if at > consumed => Some("which was posted twice"),
            Some(_) => None,
        };
        let usable = match problem {
            Some(problem) => {
                self.violate(
                    card,
                    Rule::SrqChain,
                    format!(
                        "shared receive queue {:#x} links to entry {slot}, {problem}",
                        number.0
                    ),
                );
                false
            }
            None => {
                let read = self.cards[card].dma.read(
                    &config.ring,
                    (slot as u64) << config.log_stride,
                    entry.as_mut_bytes(),
                );
                self.pinned(card, "shared receive ring", read).is_some()
            }
        };
        if !usable {
            self.fail_srq(number);
            self.fail_qp(qp, Some(QpEvent::Fatal));
            return None;
        }

        let link: SrqLink = zerocopy::transmute!(entry[0]);
        let srq = &mut self.srqs[number];
        srq.head = link.next.get();
        srq.taken_at[slot as usize] = posted;
        srq.consumed += 1;
        if posted - srq.consumed < srq.limit as u64 {
            srq.limit = 0;
            self.raise(card, EventKind::SrqLimit(number));
        }
        Some(Posted {
            by,
            srq: Some(number),
            cq,
            user_index,
            counter: slot,
            entry,
            header: 1,
        })
    }

    fn fail_srq(&mut self, number: SrqNumber) {
        let srq = &mut self.srqs[number];
        srq.failed = true;
        let card = srq.card;
        self.raise(card, EventKind::SrqError(number));
    }
}
