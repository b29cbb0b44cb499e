//! A receive ring that keeps itself full. Feeds and taps know nothing else of queues.

use crate::mlx5::completion::Completion;
use crate::types::{Cause, Error, PortNumber, QpType, Result};
use crate::verbs::cq::CompletionQueue;
use crate::verbs::qp::{QpHandle, QpOptions, Receiver};
use crate::verbs::{ConnectOptions, Device};

/// The most that a frame has beyond its MTU: an Ethernet header and two VLAN tags.
pub(super) const LINK_HEADERS: usize = 22;

/// What a ring has met besides frames.
#[derive(Debug, Default)]
pub(super) struct Mishaps {
    /// Frames that did not fit their buffer.
    pub(super) too_long: u64,
    /// Why the ring has stopped receiving.
    pub(super) failure: Option<Error>,
    /// The completions that stood for no frame.
    flushed: u64,
}

impl Mishaps {
    /// Notes a completion that has no frame.
    #[cold]
    pub(super) fn note(&mut self, status: Result<(), crate::types::Failure>) {
        match status {
            Err(failure) if failure.cause != Cause::LocalLength => {
                self.flushed += 1;
                self.failure.get_or_insert(failure.into());
            }
            _ => self.too_long += 1,
        }
    }
}

#[derive(Debug)]
pub(super) struct FrameRing {
    receiver: Receiver,
    pub(super) cq: CompletionQueue,
    completions: u64,
    pub(super) mishaps: Mishaps,
}

impl FrameRing {
    pub(super) fn new(
        device: &Device,
        port: PortNumber,
        depth: u32,
        max_frame: usize,
    ) -> Result<Self> {
        if depth == 0 {
            return Err(Error::invalid("create a receive ring", "depth", "is zero"));
        }
        let options = QpOptions::new(QpType::RawPacket)
            .send_depth(0)
            .receive_depth(depth)
            .connection(ConnectOptions::default().port(port));
        let (domain, cq) = (
            device.create_pd()?,
            device.create_cq(options.receive_cq_capacity())?,
        );
        let (_, mut receiver) = domain.create_qp(&options, &cq, &cq)?.split();
        // The buffers stay in the ring from now on, and keep their pool alive.
        let buffers = receiver.options().receive_depth as usize;
        receiver.fill(0, &mut domain.create_pool(buffers, max_frame)?)?;
        Ok(Self {
            receiver,
            cq,
            completions: 0,
            mishaps: Mishaps::default(),
        })
    }

    /// What rules attach to.
    pub(super) fn queue_pair(&self) -> &QpHandle {
        &self.receiver
    }

    /// Lends `each` up to `most` frames, and says how many completions it took.
    #[inline(always)]
    pub(super) fn poll(&mut self, most: usize, mut each: impl FnMut(&Completion)) -> usize {
        let mishaps = &mut self.mishaps;
        let polled = self.cq.poll_frames(
            &mut self.receiver,
            most,
            #[inline(always)]
            |done| match done.is_ok() {
                true => each(done),
                false => mishaps.note(done.status()),
            },
        );
        // The receiver is a raw QP's and completes on this CQ, so it is never refused.
        let count = polled.unwrap_or(0);
        self.completions += count as u64;
        count
    }

    /// The frames that polls have taken, long ones included.
    pub(super) fn frames(&self) -> u64 {
        self.completions.saturating_sub(self.mishaps.flushed)
    }

    /// The frames that wait for a poll.
    pub(super) fn backlog(&self) -> u32 {
        self.cq.unpolled().count() as u32
    }

    /// Fails if the ring, its CQ or its card has. It reads the device's events.
    pub(super) fn check_health(&mut self) -> Result<()> {
        if let Err(error) = self.cq.check_health() {
            self.mishaps.failure.get_or_insert(error);
        }
        self.mishaps.failure.clone().map_or(Ok(()), Err)
    }
}
