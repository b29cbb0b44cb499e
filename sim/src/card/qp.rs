//! Queue pairs: their creation and their states.

use std::collections::VecDeque;
use std::time::Duration;

use super::dc::DcState;
use super::error::{CommandError, Result, require};
use super::ethernet::EthernetQueue;
use super::mkey::Accessor;
use super::network::Task;
use super::packet::Psn;
use super::rendezvous::Transfer;
use super::requester::Requester;
use super::responder::Responder;
use super::wqe::{BLOCK, MAX_WQE};
use super::{
    CardId, Defect, EventKind, Link, Network, PdNumber, QpAttributes, QpChanges, QpConfig, QpEvent,
    QpNumber, QpState, QpStatus, Receive, SrqKind, SrqNumber, Transport,
};

/// Packet sequence numbers, queue pair numbers and user indexes have 24 bits.
pub(super) const MASK_24: u32 = 0xff_ffff;

/// What a reset clears. Send counters are in blocks.
#[derive(Default)]
pub(super) struct Progress {
    /// The send record, as last read.
    pub posted: u16,
    /// The oldest WQE that has not ended.
    pub sent: u16,
    /// The end of the last WQE that software has been told of.
    pub reported: u16,
    pub received: u16,
    pub requester: Requester,
    pub responder: Responder,
    pub dc: DcState,
    pub established: bool,
    /// The WQE after a window's bind, until it has been checked for its fence.
    pub after_bind: Option<u16>,
    /// Rendezvous that the card is finishing by itself.
    pub transfers: VecDeque<Transfer>,
}

pub(super) struct Qp {
    pub card: CardId,
    pub config: QpConfig,
    pub ethernet: EthernetQueue,
    pub state: QpState,
    pub attributes: QpAttributes,
    pub progress: Progress,
    /// The card at the other end of its address.
    pub peer_card: Option<CardId>,
    pub scheduled: bool,
    /// When its requester, or a DC target, stops waiting.
    pub timer: Option<Duration>,
}

impl QpConfig {
    /// Where the send ring starts.
    pub(super) fn receive_ring_len(&self) -> u64 {
        match self.receive {
            Receive::Own {
                log_size,
                log_stride,
            } => 1 << (log_size + log_stride),
            _ => 0,
        }
    }
}

impl Qp {
    pub fn is_connected(&self) -> bool {
        matches!(
            self.config.transport,
            Transport::Rc | Transport::Uc | Transport::Xrc
        )
    }

    pub fn is_dc_target(&self) -> bool {
        self.config.transport == Transport::DcTarget
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    pub fn srq(&self) -> Option<SrqNumber> {
        match self.config.receive {
            Receive::Shared(srq) => Some(srq),
            _ => None,
        }
    }

    /// Whether work left in a failed queue completes.
    pub fn flushes(&self) -> bool {
        self.config.transport != Transport::Ethernet || self.ethernet.flush_in_error
    }
}

impl Network {
    /// Creates a queue pair, in reset.
    pub fn create_qp(&mut self, card: CardId, config: QpConfig) -> Result<QpNumber> {
        let transport = config.transport;
        require(transport != Transport::Ethernet, "transport")?;
        require(
            transport == Transport::Xrc || !matches!(config.receive, Receive::Xrc(_)),
            "XRC domain",
        )?;
        require(
            transport == Transport::Rc || !config.rendezvous_offload,
            "rendezvous offload",
        )?;
        self.check_dc(card, &config)?;
        let number = self.create_queue(card, config, EthernetQueue::default())?;
        if transport == Transport::Gsi {
            self.cards[card].gsi = Some(number);
        }
        Ok(number)
    }

    pub(super) fn check_record(address: u64) -> Result<()> {
        require(
            address.is_multiple_of(4) && address.checked_add(8).is_some(),
            "doorbell record address",
        )
    }

    /// Checks the size of a receive entry, which must have room for `segments`.
    pub(super) fn check_stride(&self, card: CardId, log_stride: u8, segments: usize) -> Result<()> {
        let largest = usize::from(self.cards[card].profile.limits.receive_wqe_size).min(MAX_WQE);
        require(
            log_stride < 16 && (16 * segments..=largest).contains(&(1 << log_stride)),
            "receive entry size",
        )
    }

    fn check_queue(&mut self, card: CardId, config: &QpConfig) -> Result<()> {
        let largest = self.profile(card)?.limits.log_queue_size.min(15);
        self.pds.on(card, config.pd)?;
        Self::check_record(config.record)?;
        require(config.user_index <= MASK_24, "user index")?;
        for cq in [config.send_cq, config.receive_cq].into_iter().flatten() {
            self.cqs.on(card, cq)?;
        }
        match config.receive {
            Receive::None => {}
            Receive::Own {
                log_size,
                log_stride,
            } => {
                require(log_size <= largest, "receive queue size")?;
                self.check_stride(card, log_stride, 1 + usize::from(config.signatures))?;
                require(config.receive_cq.is_some(), "receive completion queue")?;
            }
            Receive::Shared(srq) => match self.srqs.on(card, srq)?.config.kind {
                SrqKind::Basic => require(config.receive_cq.is_some(), "receive completion queue")?,
                SrqKind::TagMatching { .. } => {
                    require(config.transport == Transport::Rc, "tag matching needs RC")?
                }
                SrqKind::Xrc { .. } => {
                    require(false, "an XRC shared receive queue cannot be attached")?
                }
            },
            Receive::Xrc(domain) => self.xrcds.on(card, domain).copied()?,
        }
        let mut len = config.receive_ring_len();
        if let Some(log_size) = config.log_send_size {
            require(log_size <= largest, "send queue size")?;
            require(config.send_cq.is_some(), "send completion queue")?;
            self.uar(
                card,
                config.uar.ok_or(CommandError::BadParameter("UAR page"))?,
            )?;
            len += (BLOCK as u64) << log_size;
        }
        require(config.ring.len() >= len, "buffer shorter than its rings")
    }

    pub(super) fn create_queue(
        &mut self,
        card: CardId,
        config: QpConfig,
        ethernet: EthernetQueue,
    ) -> Result<QpNumber> {
        self.check_queue(card, &config)?;
        let qp = Qp {
            card,
            config,
            ethernet,
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            progress: Progress::default(),
            peer_card: None,
            scheduled: false,
            timer: None,
        };
        let number = self
            .qps
            .insert(card, self.cards[card].profile.limits.queue_pairs, qp)?;
        self.count_as_user(number, 1);
        let config = &self.qps[number].config;
        if let (Some(page), Some(_)) = (config.uar, config.log_send_size) {
            self.uar(card, page)?.queues.insert(number);
        }
        Ok(number)
    }

    /// Counts the queue in, or out, as a user of everything that it refers to.
    fn count_as_user(&mut self, number: QpNumber, change: i32) {
        let Qp {
            config, ethernet, ..
        } = &self.qps[number];
        self.pds.count_user(config.pd, change);
        for cq in [config.send_cq, config.receive_cq].into_iter().flatten() {
            self.cqs.count_user(cq, change);
        }
        match config.receive {
            Receive::Shared(srq) => self.srqs.count_user(srq, change),
            Receive::Xrc(domain) => self.xrcds.count_user(domain, change),
            Receive::None | Receive::Own { .. } => {}
        }
        if let Some(tis) = ethernet.tis {
            self.steering.send_interfaces.count_user(tis, change);
        }
    }

    /// Moves a queue pair that is in reset to another protection domain.
    pub fn set_qp_pd(&mut self, qp: QpNumber, pd: PdNumber) -> Result<()> {
        self.pds.on(self.qps.card(qp)?, pd)?;
        if self.qps[qp].state != QpState::Reset {
            return Err(CommandError::BadState);
        }
        self.pds.count_user(pd, 1);
        let old = std::mem::replace(&mut self.qps[qp].config.pd, pd);
        self.pds.count_user(old, -1);
        Ok(())
    }

    /// Makes a transition. `Sqd` raises the drained event once the requests under way have ended.
    pub fn modify_qp(&mut self, qp: QpNumber, to: QpState, changes: &QpChanges) -> Result<()> {
        use QpState::{Error, Init, Reset, Rtr, Rts, SqError, Sqd};
        let queue = self.qps.get(qp)?;
        require(
            queue.config.transport != Transport::Ethernet,
            "an Ethernet queue is no queue pair",
        )?;
        let (card, from) = (queue.card, queue.state);
        match (from, to) {
            // A command takes far longer than the answers that have reached the card already.
            (_, Error) => while self.take_answer(qp) {},
            (_, Reset) => {}
            (Reset | Init, Init)
            | (Init, Rtr)
            | (Rtr | Rts | Sqd | SqError, Rts)
            | (Rts | Sqd, Sqd) => {
                let has_path = queue.is_connected() || queue.is_dc_target();
                let mut attributes = queue.attributes;
                changes.apply(&mut attributes);
                attributes.send_psn &= MASK_24;
                attributes.receive_psn &= MASK_24;
                self.check_attributes(card, &attributes, has_path && to != Init)?;
                if let Some(psn) = changes.receive_psn {
                    self.qps[qp].progress.responder.expected = Psn::new(psn);
                }
                self.qps[qp].attributes = attributes;
                self.qps[qp].peer_card = self.route(card, &attributes.address);
            }
            _ => return Err(CommandError::BadState),
        }
        self.enter(qp, to);
        if from != to {
            self.qps[qp].progress.requester.draining = to == Sqd;
            self.check_idle(qp);
        }
        Ok(())
    }

    fn check_attributes(
        &self,
        card: CardId,
        attributes: &QpAttributes,
        has_path: bool,
    ) -> Result<()> {
        let profile = &self.cards[card].profile;
        require(
            attributes.timeout < 32 && attributes.min_rnr_timer < 32,
            "timer code",
        )?;
        require(
            attributes.retry_count < 8 && attributes.rnr_retry < 8,
            "retry count",
        )?;
        let depth = attributes
            .log_initiator_depth
            .max(attributes.log_responder_depth);
        require(depth <= profile.limits.log_read_depth, "read depth")?;
        if has_path {
            require(
                matches!(attributes.mtu, 256 | 512 | 1024 | 2048 | 4096),
                "path MTU",
            )?;
            require(attributes.remote_qp <= MASK_24, "remote queue pair number")?;
            match attributes.address.global {
                Some(route) => require(
                    self.gid(card, route.source_index.into()).is_some(),
                    "source GID index",
                )?,
                None => require(
                    profile.link == Link::InfiniBand,
                    "RoCE needs a global route",
                )?,
            }
        }
        Ok(())
    }

    pub(super) fn enter(&mut self, qp: QpNumber, state: QpState) {
        match state {
            QpState::Reset => self.reset(qp),
            QpState::Error => self.break_down(qp),
            _ => {
                self.qps[qp].state = state;
                self.schedule_if_busy(qp);
            }
        }
    }

    /// The live state.
    pub fn query_qp(&self, qp: QpNumber) -> Result<QpStatus> {
        let Qp {
            card,
            state,
            attributes,
            ref progress,
            ..
        } = *self.qps.get(qp)?;
        Ok(QpStatus {
            state: if self.cards[card].has(Defect::WrongQueryState) {
                QpState::Rts
            } else {
                state
            },
            attributes: QpAttributes {
                receive_psn: progress.responder.expected.get(),
                ..attributes
            },
            send_counter: progress.sent,
            receive_counter: progress.received,
        })
    }

    /// The state that a transition must start from, whatever a broken query reports.
    pub fn true_qp_state(&self, qp: QpNumber) -> Result<QpState> {
        Ok(self.qps.get(qp)?.state)
    }

    /// Destroys a queue pair or an Ethernet queue, and detaches it from its multicast groups.
    pub fn destroy_qp(&mut self, qp: QpNumber) -> Result<()> {
        self.qps.get(qp)?;
        self.reset(qp);
        self.count_as_user(qp, -1);
        let Qp {
            card,
            config,
            scheduled,
            ..
        } = self.qps.remove(qp)?;
        if scheduled {
            self.ready.retain(|task| *task != Task::Queue(qp));
        }
        if let Some(Ok(uar)) = config.uar.map(|page| self.uar(card, page)) {
            uar.forget(qp);
        }
        let card = &mut self.cards[card];
        if let Some(held) = &mut card.faults.held_last_wqe {
            held.remove(&qp);
        }
        card.gsi.take_if(|gsi| *gsi == qp);
        if config.transport == Transport::Ud {
            card.multicast.retain(|&(_, member)| member != qp);
        }
        Ok(())
    }

    fn reset(&mut self, number: QpNumber) {
        // Software purges the CQ next, so nothing of this queue may still be on its way there.
        self.write_sessions();
        self.qps[number].state = QpState::Reset;
        self.abandon_inbound(number, false);
        self.abandon_matches(number, false);
        self.cancel_timer(number);
        self.flushing.remove(&number);
        let qp = &mut self.qps[number];
        qp.attributes = QpAttributes::default();
        qp.progress = Progress::default();
        qp.peer_card = None;
    }

    /// Moves a working queue to the error state by the card's own decision.
    pub(super) fn fail_qp(&mut self, number: QpNumber, event: Option<QpEvent>) {
        let Qp { card, state, .. } = self.qps[number];
        if matches!(state, QpState::Reset | QpState::Error) {
            return;
        }
        // Linux has no way to pass on an event about a DC target.
        if let Some(event) = event.filter(|_| !self.qps[number].is_dc_target()) {
            self.raise(card, EventKind::Qp(number, event));
        }
        self.break_down(number);
    }

    fn break_down(&mut self, number: QpNumber) {
        let qp = &mut self.qps[number];
        if std::mem::replace(&mut qp.state, QpState::Error) == QpState::Error {
            return;
        }
        let (card, receive, flushes) = (qp.card, qp.config.receive, qp.flushes());
        // The WQEs that were under way are fetched again, to be flushed.
        qp.progress.requester = Requester::default();
        qp.progress.responder.forget_replies();
        self.cancel_timer(number);
        self.abandon_inbound(number, true);
        self.abandon_matches(number, true);
        match receive {
            _ if self.qps[number].is_dc_target() => {}
            Receive::Shared(_) | Receive::Xrc(_) => self.report_last_wqe(card, number),
            Receive::Own { .. } if flushes && !self.is_removed(card) => {
                self.flushing.insert(number);
            }
            _ => {}
        }
        self.read_send_record(number);
        self.schedule(number);
    }

    pub(super) fn accessor(&self, qp: QpNumber) -> Accessor {
        let queue = &self.qps[qp];
        Accessor {
            card: queue.card,
            pd: queue.config.pd,
            qp,
        }
    }
}
