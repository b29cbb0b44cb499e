//! How long a message takes between two cards, and the events of those that are on their way.

use std::time::Duration;

use super::{ConnectionManager, Event, EventKind};

/// `cma.c` has a message resent after 4.096 µs times two to the power of 20...
const RESEND_AFTER: Duration = Duration::from_nanos(4096 << 20);
/// ...up to 15 times.
const SENDS: u32 = 16;

/// What is wrong with the path to one other interface.
#[derive(Clone, Copy, Debug)]
pub(in crate::embedded) struct Path {
    pub delay: Duration,
    /// It is 1 across a partition, and to or from a silent card.
    pub loss: f64,
}

impl ConnectionManager {
    /// How long a message takes, with its resends, unless every one is lost.
    pub(super) fn transit(&mut self, from: usize, to: usize) -> Option<Duration> {
        let Path { delay, loss } = self.interfaces[from].paths[to];
        let lost = (0..SENDS).find(|_| self.rng.f64() >= loss)?;
        (self.reaches(from, to)).then(|| delay.saturating_add(RESEND_AFTER * lost))
    }

    /// The same for a message that the far kernel answers by itself, once it has taken `there`.
    pub(super) fn round_trip(
        &mut self,
        there: Duration,
        from: usize,
        to: usize,
    ) -> Option<Duration> {
        Some(there.saturating_add(self.transit(to, from)?))
    }

    /// Queues an event when its message has arrived, and after the earlier ones of its id.
    pub(super) fn send_event(&mut self, event: Event) {
        let earlier = (self.in_transit.iter().rev())
            .find(|(_, other)| other.response.id == event.response.id)
            .filter(|_| event.kind != EventKind::DeviceRemoval);
        let due = (self.now.saturating_add(event.latency)).max(earlier.map_or(self.now, |it| it.0));
        let place = self.in_transit.partition_point(|&(other, _)| other <= due);
        self.in_transit.insert(place, (due, event));
        self.set_time(self.now);
    }

    pub(in crate::embedded) fn next_arrival(&self) -> Option<Duration> {
        self.in_transit.front().map(|&(due, _)| due)
    }

    pub(in crate::embedded) fn set_time(&mut self, now: Duration) {
        self.now = now;
        while let Some((_, event)) = self.in_transit.pop_front_if(|(due, _)| *due <= now) {
            let channel = self.channel(self.ids[event.owner].file);
            // The kernel wakes pollers for every event, which matters to those that go by edges.
            if channel.readable && channel.descriptor.push(&[1]) {
                channel.descriptor.pop();
            }
            channel.edit(|events| events.push_back(event));
        }
    }

    /// Takes away the events that were to come to an id.
    pub(super) fn recall(&mut self, owner: u32) -> impl Iterator<Item = Event> + use<> {
        let (recalled, kept) =
            (std::mem::take(&mut self.in_transit).into_iter()).partition(|it| it.1.owner == owner);
        self.in_transit = kept;
        recalled.into_iter().map(|(_, event)| event)
    }
}
