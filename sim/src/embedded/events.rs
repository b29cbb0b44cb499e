//! Carries a card's events to the descriptors that wait for them.

use std::collections::{BTreeMap, BTreeSet};

use zerocopy::IntoBytes;

use super::caller::zero_extended;
use super::descriptor::{Descriptor, EventQueue, Role};
use super::uverbs::abi::AsyncEvent;
use crate::card::{CqNumber, EventKind, QpEvent, QpNumber, SrqNumber};

/// An event descriptor's serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChannelId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Cq(CqNumber),
    Qp(QpNumber),
    Srq(SrqNumber),
    Wq(QpNumber),
}

// The kernel's `ib_event_type`.
const CQ_ERROR: u32 = 0;
const QP_FATAL: u32 = 1;
const QP_INVALID_REQUEST: u32 = 2;
const QP_ACCESS_VIOLATION: u32 = 3;
const QP_ESTABLISHED: u32 = 4;
const QP_DRAINED: u32 = 5;
const DEVICE_FATAL: u32 = 8;
const PORT_ACTIVE: u32 = 9;
const PORT_ERROR: u32 = 10;
const SRQ_ERROR: u32 = 14;
const SRQ_LIMIT: u32 = 15;
const QP_LAST_WQE: u32 = 16;
const WQ_FATAL: u32 = 19;

impl Source {
    fn raises(self, kind: u32) -> bool {
        match self {
            Self::Cq(_) => kind == CQ_ERROR,
            Self::Qp(_) => matches!(kind, QP_FATAL..=QP_DRAINED | QP_LAST_WQE),
            Self::Srq(_) => matches!(kind, SRQ_ERROR | SRQ_LIMIT),
            Self::Wq(_) => kind == WQ_FATAL,
        }
    }
}

/// Numbers of events, in the order in which destroying a CQ reports them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EventCounts {
    pub completions: u32,
    pub asynchronous: u32,
}

/// Where an object's events go, and under which name.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Subscription {
    pub user_handle: u64,
    pub asynchronous: Option<ChannelId>,
    pub completions: Option<ChannelId>,
}

#[derive(Debug)]
struct Channel {
    queue: EventQueue,
    role: Role,
    holds: usize,
}

#[derive(Debug, Default)]
pub(super) struct Events {
    channels: BTreeMap<ChannelId, Channel>,
    overflowing: BTreeSet<ChannelId>,
    subscriptions: BTreeMap<Source, (Subscription, EventCounts)>,
}

impl Events {
    /// Keeps a descriptor open on our side until a matching [`release`](Self::release).
    pub fn hold(&mut self, id: ChannelId, descriptor: Descriptor, role: Role) {
        self.channels
            .entry(id)
            .or_insert_with(|| Channel {
                queue: EventQueue::new(descriptor),
                role,
                holds: 0,
            })
            .holds += 1;
    }

    pub fn release(&mut self, id: ChannelId) {
        if self.channels.get_mut(&id).is_some_and(|channel| {
            channel.holds -= 1;
            channel.holds == 0
        }) {
            self.channels.remove(&id);
        }
    }

    pub fn subscribe(&mut self, source: Source, subscription: Subscription) {
        self.subscriptions
            .insert(source, (subscription, EventCounts::default()));
    }

    /// Discards an object's unread events, and counts those that were read.
    pub fn unsubscribe(&mut self, source: Source) -> EventCounts {
        let Some((subscription, posted)) = self.subscriptions.remove(&source) else {
            return EventCounts::default();
        };
        let mut read = |channel: Option<ChannelId>, posted: u32| {
            let channel = channel
                .filter(|_| posted > 0)
                .and_then(|id| self.channels.get_mut(&id));
            let discarded = channel.map_or(0, |channel| {
                channel.queue.discard(|bytes| {
                    let event: AsyncEvent = zero_extended(bytes);
                    event.element == subscription.user_handle
                        && (channel.role == Role::Completions || source.raises(event.kind))
                })
            });
            posted.saturating_sub(discarded)
        };
        EventCounts {
            completions: read(subscription.completions, posted.completions),
            asynchronous: read(subscription.asynchronous, posted.asynchronous),
        }
    }

    pub fn deliver(&mut self, event: &EventKind) {
        match *event {
            EventKind::Completion(cq) => self.post_completion(cq),
            EventKind::CqError(cq, _) => self.post(Source::Cq(cq), CQ_ERROR),
            EventKind::SrqLimit(srq) => self.post(Source::Srq(srq), SRQ_LIMIT),
            EventKind::SrqError(srq) => self.post(Source::Srq(srq), SRQ_ERROR),
            EventKind::Qp(wq, QpEvent::Fatal)
                if self.subscriptions.contains_key(&Source::Wq(wq)) =>
            {
                self.post(Source::Wq(wq), WQ_FATAL)
            }
            EventKind::Qp(qp, event) => self.post(
                Source::Qp(qp),
                match event {
                    QpEvent::Fatal => QP_FATAL,
                    QpEvent::InvalidRequest => QP_INVALID_REQUEST,
                    QpEvent::AccessViolation => QP_ACCESS_VIOLATION,
                    QpEvent::CommunicationEstablished => QP_ESTABLISHED,
                    QpEvent::SendQueueDrained => QP_DRAINED,
                    QpEvent::LastWqeReached => QP_LAST_WQE,
                },
            ),
            EventKind::PortUp => self.broadcast(1, PORT_ACTIVE),
            EventKind::PortDown => self.broadcast(1, PORT_ERROR),
            EventKind::DeviceFatal => {
                self.broadcast(0, DEVICE_FATAL);
                let channels = self
                    .channels
                    .values_mut()
                    .filter(|channel| channel.role == Role::Completions);
                channels.for_each(|channel| channel.queue.hang_up());
            }
            // No subnet manager listens here: rdma_cm answers route queries by itself.
            EventKind::SubnetRequest(_) => {}
        }
    }

    fn post_completion(&mut self, cq: CqNumber) {
        if let Some((
            Subscription {
                user_handle,
                completions: Some(channel),
                ..
            },
            posted,
        )) = self.subscriptions.get_mut(&Source::Cq(cq))
        {
            posted.completions = posted.completions.wrapping_add(1);
            let (channel, event) = (*channel, *user_handle);
            self.send(channel, event.as_bytes());
        }
    }

    fn post(&mut self, source: Source, kind: u32) {
        if let Some((
            Subscription {
                user_handle,
                asynchronous: Some(channel),
                ..
            },
            posted,
        )) = self.subscriptions.get_mut(&source)
        {
            posted.asynchronous = posted.asynchronous.wrapping_add(1);
            let (channel, event) = (
                *channel,
                AsyncEvent {
                    element: *user_handle,
                    kind,
                    reserved: 0,
                },
            );
            self.send(channel, event.as_bytes());
        }
    }

    fn broadcast(&mut self, element: u64, kind: u32) {
        let listeners = self
            .channels
            .iter()
            .filter(|(_, channel)| channel.role == Role::AsyncEvents);
        for channel in listeners.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.send(
                channel,
                AsyncEvent {
                    element,
                    kind,
                    reserved: 0,
                }
                .as_bytes(),
            );
        }
    }

    fn send(&mut self, id: ChannelId, event: &[u8]) {
        if self
            .channels
            .get_mut(&id)
            .is_some_and(|channel| channel.queue.post(event))
        {
            self.overflowing.insert(id);
        }
    }

    /// Tops up the descriptors that had more events than their sockets hold.
    pub fn refill(&mut self) {
        self.overflowing.retain(|id| {
            self.channels
                .get_mut(id)
                .is_some_and(|channel| channel.queue.refill())
        });
    }
}
