//! Everything of a send queue and a receive queue that the card or a poller can reach.
//!
//! Either may be absent, and no QP need own them: an XRC SRQ has only the user index.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Device;
use super::cq::{CqHandle, Reservation};
use super::loan::Windows;
use super::srq::Feed;
use super::user_indices::LentIndex;
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::{abandon_receives, abandon_sends};
use crate::mlx5::cqe::RawQp;
use crate::mlx5::doorbell::{Doorbell, DoorbellRecord, Register};
use crate::mlx5::ring::Ring;
use crate::mlx5::rq::{Backlog, ReceiveQueue, ReceiveRing};
use crate::mlx5::slot::{SendSlot, Slot, vacant_slots};
use crate::mlx5::sq::{Cursor, SendQueue, SendRing, SendRules};
use crate::mlx5::user_index::{
    Mode, PollerKey, ReceiveKind, ReceiveView, SharedState, TableEntry, UserIndex,
};
use crate::mlx5::wqe::{ReceiveGeometry, SendGeometry};
use crate::os::mapping::RingMemory;
use crate::types::{QpNumber, Result};
use crate::uverbs_ioctl::QpRings;

/// Where a queue's receives come from.
pub(crate) enum Receives {
    Own {
        geometry: ReceiveGeometry,
        scatter_to_cqe: bool,
    },
    Shared(Arc<Feed>),
}

/// What a [`QueueMemory`] is made from.
pub(crate) struct QueuePlan<'a> {
    pub(crate) operation: &'static str,
    pub(crate) send: SendGeometry,
    pub(crate) send_mode: Mode,
    pub(crate) send_cq: &'a CqHandle,
    pub(crate) receives: Receives,
    pub(crate) receive_cq: &'a CqHandle,
    /// The kernel pins this transport's send ring by itself, so it starts on a page.
    pub(crate) send_ring_apart: bool,
    pub(crate) windows: Option<Arc<Windows>>,
}

/// The queues' rings, slots, user index and room in their CQs.
///
/// It is dropped only once the card has let go and the pollers have passed its last CQE. That gives
/// back the memory of the requests that are still in its slots.
pub(crate) struct QueueMemory {
    /// First, so that the table entry closes before what it points to is freed.
    index: LentIndex,
    rings: RingMemory,
    send_offset: usize,
    send: SendGeometry,
    pub(super) receive: ReceiveGeometry,
    scatter_to_cqe: bool,
    send_slots: Box<[SendSlot]>,
    receive_slots: Box<[Slot]>,
    backlog: Backlog,
    feed: Option<Arc<Feed>>,
    pub(super) windows: Option<Arc<Windows>>,
    /// For the send queue and the receive queue.
    pollers: [PollerKey; 2],
    reservations: [Reservation; 2],
}

impl QueueMemory {
    pub(crate) fn new(device: &Device, plan: QueuePlan<'_>) -> Result<Arc<Self>> {
        const LARGEST_PAGE: usize = 64 << 10;
        let QueuePlan {
            operation,
            send,
            send_cq,
            receive_cq,
            ..
        } = plan;
        let (receive, scatter_to_cqe, feed) = match plan.receives {
            Receives::Own {
                geometry,
                scatter_to_cqe,
            } => (geometry, scatter_to_cqe, None),
            Receives::Shared(feed) => (ReceiveGeometry::default(), false, Some(feed)),
        };
        // An error flushes unsignalled requests too, so every request is budgeted a CQE.
        let reservations = [
            send_cq.reserve(operation, device, send.depth)?,
            receive_cq.reserve(operation, device, receive.entries)?,
        ];
        let alignment = if plan.send_ring_apart {
            LARGEST_PAGE
        } else {
            1
        };
        let send_offset = receive.bytes().next_multiple_of(alignment);
        let memory = Arc::new(Self {
            index: device.user_indices().lend(operation)?,
            rings: RingMemory::new(operation, send_offset + send.bytes())?,
            send_offset,
            send,
            receive,
            scatter_to_cqe,
            send_slots: vacant_slots(send.slots()),
            receive_slots: vacant_slots(receive.entries.max(1)),
            backlog: Backlog::new(receive.entries, receive.max_segments()),
            feed,
            windows: plan.windows,
            pollers: [send_cq.key(), receive_cq.key()],
            reservations,
        });
        let (mode, mut view) = match &memory.feed {
            Some(feed) => feed.view(),
            None => (Mode::Plain, memory.receive_view(ReceiveKind::default())),
        };
        view.invalidated = (memory.windows.as_ref()).map(|it| it.invalidated.table());
        // SAFETY: the entry is closed, and closes again before the memory or the feed is freed (rule 5).
        unsafe {
            (memory.entry().send).open(send_cq.key(), plan.send_mode, memory.send_slots());
            memory.entry().receive.open(receive_cq.key(), mode, view);
        }
        Ok(memory)
    }

    pub(crate) fn entry(&self) -> &TableEntry {
        self.index.entry()
    }

    pub(crate) fn user_index(&self) -> UserIndex {
        self.index.index
    }

    pub(crate) fn state(&self) -> &SharedState {
        &self.entry().send.state
    }

    fn send_slots(&self) -> Ring<SendSlot> {
        // SAFETY: whatever holds the result keeps this memory (rule 1).
        unsafe { Ring::over(&self.send_slots) }
    }

    fn receive_queue(&self) -> ReceiveQueue {
        // SAFETY: both were made for the geometry, and whatever holds the result keeps them (rule 1).
        unsafe {
            let slots = Ring::over(&self.receive_slots);
            ReceiveQueue::new(self.rings.at(0), slots, self.receive, self.scatter_to_cqe)
        }
    }

    fn receive_view(&self, kind: ReceiveKind) -> ReceiveView {
        ReceiveView {
            queue: self.receive_queue(),
            kind,
            backlog: NonNull::from(&self.backlog),
            invalidated: None,
        }
    }

    /// Makes the receives those of a raw packet QP, whose number is known only once it exists.
    ///
    /// # Safety
    /// The queue has its own receives, and none has been posted.
    pub(crate) unsafe fn receive_frames(&self, qp: RawQp) {
        let side = &self.entry().receive;
        side.close();
        // SAFETY: no CQE names the side yet, and it closes before the memory is freed (rule 5).
        unsafe {
            side.open(
                self.pollers[1],
                Mode::Plain,
                self.receive_view(ReceiveKind {
                    frames: Some(qp),
                    ..ReceiveKind::default()
                }),
            )
        };
    }

    pub(crate) fn kernel_rings(&self) -> QpRings {
        QpRings {
            receive: self.rings.at(0).as_ptr(),
            receive_entries: self.receive.entries,
            receive_stride: self.receive.stride().max(1) as u32,
            send: self.rings.at(self.send_offset).as_ptr(),
            send_blocks: self.send.wqebbs,
            record: self.rings.record(0).as_ptr(),
        }
    }

    /// # Safety
    /// This is called once (rule 2). The memory and the register's lease outlive the ring (rule 1).
    pub(crate) unsafe fn send_ring(
        &self,
        number: QpNumber,
        register: Register,
        rules: SendRules,
    ) -> SendRing {
        // SAFETY: the parts were made for the geometry, and this is their one poster.
        unsafe {
            let wqes = Ring::new(
                self.rings.at(self.send_offset).cast(),
                self.send.wqebbs as usize,
            );
            let side = &self.entry().send;
            let queue = SendQueue::new(wqes, self.send_slots(), side, self.send, number, rules);
            let record = DoorbellRecord::new(self.rings.record(DoorbellRecord::SEND_OFFSET));
            SendRing::new(queue, Doorbell::new(record, register), Cursor::default())
        }
    }

    /// # Safety
    /// This is called once (rule 2), and the memory outlives the ring (rule 1).
    pub(crate) unsafe fn receive_ring(&self) -> ReceiveRing {
        // SAFETY: the parts are one queue's, and this is its one poster.
        unsafe {
            let (record, backlog) = (DoorbellRecord::new(self.rings.record(0)), &self.backlog);
            ReceiveRing::new(
                self.receive_queue(),
                record,
                self.state(),
                (self.pollers[1], backlog),
                0,
            )
        }
    }

    /// Whether a receive of its own queue has been posted and not yet polled.
    pub(crate) fn holds_receives(&self) -> bool {
        !self.receive_slots.iter().all(Slot::is_vacant)
    }

    /// Fails the requests that would have completed on the CQ with that key.
    ///
    /// # Safety
    /// The caller is that CQ's poller, the card has let go of the queues, and no CQE there names them.
    pub(crate) unsafe fn abandon(
        &self,
        number: QpNumber,
        cq: PollerKey,
        out: &mut VecDeque<Completion>,
    ) {
        let entry = self.entry();
        // SAFETY: the caller polls each side that is that CQ's (rule 3).
        unsafe {
            if self.pollers[0] == cq {
                abandon_sends(&entry.send, self.send_slots(), number, out);
            }
            if self.pollers[1] == cq {
                abandon_receives(
                    &self.receive_queue(),
                    None,
                    (number, entry.receive.context()),
                    out,
                );
            }
        }
    }

    /// Has the pollers skip the queues' CQEs. What they took from an SRQ belongs to that queue, and
    /// still completes.
    pub(crate) fn retire(&self) {
        self.entry().send.side.retire(self.pollers[0]);
        if self.feed.is_none() {
            self.entry().receive.retire(self.pollers[1]);
        }
    }

    /// Has each CQ keep `remains`, which holds this memory, until its poller has passed the queues'
    /// last CQE. The card has let go of them.
    pub(crate) fn park(&self, cqs: [&CqHandle; 2], remains: &Arc<impl Send + Sync + 'static>) {
        for (cq, reservation) in cqs.into_iter().zip(&self.reservations) {
            cq.park(
                Some((self.user_index(), reservation)),
                Arc::clone(remains) as _,
            );
        }
        // Only now, since freeing may drop a caller's memory, and that may panic.
        cqs.into_iter().for_each(CqHandle::free_parked);
    }
}
