//! Injecting faults.

use std::collections::BTreeSet;

use super::error::{CommandError, Result};
use super::{CardId, CqFailure, EventKind, Fault, Network, QpEvent, QpNumber, QpState};

/// How many more times a fault strikes.
#[derive(Default)]
pub(super) struct Pending(u32);

impl Pending {
    fn add(&mut self, times: u32) {
        self.0 = self.0.saturating_add(times);
    }

    /// Whether the fault strikes now.
    pub fn strikes(&mut self) -> bool {
        let strikes = self.0 > 0;
        self.0 -= strikes as u32;
        strikes
    }
}

/// The faults that a card has, or is about to meet.
#[derive(Default)]
pub(super) struct Faults {
    pub removed: bool,
    pub silent: bool,
    /// Its own end of the link has been taken down.
    pub link_down: bool,
    /// The card at the other end of its cable, unless a switch is there.
    pub cabled_to: Option<CardId>,
    pub not_ready: Pending,
    pub loss: Pending,
    pub retries_exhausted: Pending,
    pub remote_access: Pending,
    pub local_protection: Pending,
    pub torn_write: Pending,
    pub unacknowledged_write: Pending,
    /// While last-WQE-reached events are held back, the queue pairs that are owed one.
    pub held_last_wqe: Option<BTreeSet<QpNumber>>,
}

impl Network {
    /// Whether [`Fault::Removal`] has struck. Commands still work, so that a face can clean up.
    pub fn is_removed(&self, card: CardId) -> bool {
        self.cards.get(card).is_ok_and(|card| card.faults.removed)
    }

    /// Injects a fault. It fails if the queue that it names, or would pick, does not exist.
    pub fn inject(&mut self, card: CardId, fault: Fault) -> Result<()> {
        let faults = &mut self.cards.get_mut(card)?.faults;
        if faults.removed {
            return Ok(());
        }
        match fault {
            Fault::LinkDown => self.set_link(card, false),
            Fault::LinkUp => {
                faults.silent = false;
                self.set_link(card, true);
            }
            Fault::Silence => faults.silent = true,
            Fault::ReceiverNotReady { times } => faults.not_ready.add(times),
            Fault::LosePackets { times } => faults.loss.add(times),
            Fault::RetriesExhausted => faults.retries_exhausted.add(1),
            Fault::RemoteAccessError => faults.remote_access.add(1),
            Fault::LocalProtectionError => faults.local_protection.add(1),
            Fault::PowerLoss => {
                faults.silent = true;
                for qp in self.qps.select(|qp| qp.card == card) {
                    self.fail_qp(qp, Some(QpEvent::Fatal));
                }
            }
            Fault::TornWrite => faults.torn_write.add(1),
            Fault::UnacknowledgedWrite => faults.unacknowledged_write.add(1),
            Fault::QpFatal(qp) => {
                let working = self.qps.select(|qp| {
                    qp.card == card && !matches!(qp.state, QpState::Reset | QpState::Error)
                });
                let qp = qp
                    .or_else(|| self.rng.choice(working))
                    .ok_or(CommandError::NoSuchObject("queue pair"))?;
                self.qps.on(card, qp)?;
                self.fail_qp(qp, Some(QpEvent::Fatal));
            }
            Fault::CqError(cq) => {
                let working = self.cqs.select(|cq| cq.card == card && !cq.failed);
                let cq = cq
                    .or_else(|| self.rng.choice(working))
                    .ok_or(CommandError::NoSuchObject("completion queue"))?;
                self.cqs.on(card, cq)?;
                self.fail_cq(cq, CqFailure::Access);
            }
            Fault::Removal => self.remove_card(card),
            Fault::Break(defect) => self.cards[card].profile.defects.push(defect),
        }
        Ok(())
    }

    /// Holds back the card's last-WQE-reached events, or raises those that were held.
    pub fn hold_last_wqe_events(&mut self, card: CardId, hold: bool) {
        let held = &mut self.cards[card].faults.held_last_wqe;
        if hold {
            held.get_or_insert_default();
        } else {
            for qp in held.take().unwrap_or_default() {
                self.report_last_wqe(card, qp);
            }
        }
    }

    pub(super) fn report_last_wqe(&mut self, card: CardId, qp: QpNumber) {
        match &mut self.cards[card].faults.held_last_wqe {
            Some(held) => drop(held.insert(qp)),
            None => self.raise(card, EventKind::Qp(qp, QpEvent::LastWqeReached)),
        }
    }

    /// Makes two cards the ends of one cable, and unplugs whatever was at either.
    pub fn cable(&mut self, one: CardId, other: CardId) {
        for card in self.cards.ids() {
            let end = &mut self.cards[card].faults.cabled_to;
            end.take_if(|end| [one, other].contains(end));
        }
        self.cards[one].faults.cabled_to = Some(other);
        self.cards[other].faults.cabled_to = Some(one);
        self.cards.ids().for_each(|card| self.train_link(card));
    }

    /// Whether the card's own end of its link is on, whatever the other end does.
    pub fn is_link_enabled(&self, card: CardId) -> bool {
        let faults = &self.cards[card].faults;
        !faults.link_down && !faults.removed
    }

    fn set_link(&mut self, card: CardId, up: bool) {
        self.cards[card].faults.link_down = !up;
        self.train_link(card);
        if let Some(peer) = self.cards[card].faults.cabled_to {
            self.train_link(peer);
        }
    }

    /// Brings a port up if both ends of its cable are on, and down if not.
    fn train_link(&mut self, card: CardId) {
        let peer = self.cards[card].faults.cabled_to;
        let up = self.is_link_enabled(card) && peer.is_none_or(|peer| self.is_link_enabled(peer));
        if std::mem::replace(&mut self.cards[card].port.up, up) != up {
            self.raise(
                card,
                if up {
                    EventKind::PortUp
                } else {
                    EventKind::PortDown
                },
            );
        }
    }

    fn remove_card(&mut self, card: CardId) {
        self.raise(card, EventKind::DeviceFatal);
        self.cards[card].faults.removed = true;
        self.set_link(card, false);
        for qp in self.qps.select(|qp| qp.card == card) {
            self.cancel_timer(qp);
            self.flushing.remove(&qp);
        }
    }
}
