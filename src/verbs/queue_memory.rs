//! Everything of a queue pair that the card or a poller can reach.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::cq::Reservation;
use super::routes::RouteLease;
use super::srq::Feed;
use crate::mlx5::cqe::Remark;
use crate::mlx5::doorbell::{Doorbell, Gate, Record, Register};
use crate::mlx5::receive_ring::ReceiveRing;
use crate::mlx5::request::Class;
use crate::mlx5::route::{Mode, ReceiveView, Route, RouteIndex, SendView};
use crate::mlx5::send_ring::{Cursor, SendParts, SendRing};
use crate::mlx5::slot::{SendSlot, Slot, vacant_slots};
use crate::mlx5::wqe::{ReceiveGeometry, SendGeometry};
use crate::os::mapping::RingMemory;
use crate::types::{QpNumber, Result};
use crate::uverbs_ioctl::QpRings;
use crate::verbs::cq::CqHandle;

/// Where a queue's receives come from.
pub(super) enum Receives {
    Own(ReceiveGeometry),
    Shared(Arc<Feed>),
}

/// What a [`QueueMemory`] is made from.
pub(super) struct QueuePlan<'a> {
    pub(super) operation: &'static str,
    pub(super) send: SendGeometry,
    pub(super) send_mode: Mode,
    pub(super) send_cq: &'a CqHandle,
    pub(super) receives: Receives,
    pub(super) receive_cq: &'a CqHandle,
    /// The kernel pins this type's send ring by itself, so it starts on a page.
    pub(super) send_ring_apart: bool,
}

/// A queue's rings, slots, route and room in its CQs.
///
/// It is dropped only once the card has let go and the pollers have passed its last CQE. That gives
/// back the memory of the requests that are still in its slots.
pub(crate) struct QueueMemory {
    /// First, so that the route closes before what it points to is freed.
    route: RouteLease,
    rings: RingMemory,
    send_offset: usize,
    pub(super) send: SendGeometry,
    pub(super) receive: ReceiveGeometry,
    send_slots: Box<[SendSlot]>,
    receive_slots: Box<[Slot]>,
    pub(super) gate: Gate,
    pub(super) feed: Option<Arc<Feed>>,
    _reservations: [Reservation; 2],
}

impl QueueMemory {
    pub(super) fn new(device: &crate::Device, plan: QueuePlan<'_>) -> Result<Arc<Self>> {
        const LARGEST_PAGE: usize = 64 << 10;
        let QueuePlan {
            operation,
            send,
            send_cq,
            receive_cq,
            ..
        } = plan;
        let (receive, feed) = match plan.receives {
            Receives::Own(geometry) => (geometry, None),
            Receives::Shared(feed) => (ReceiveGeometry::default(), Some(feed)),
        };
        // An error flushes unsignalled requests too, so every request is budgeted a CQE.
        let reservations = [
            send_cq.reserve(operation, device, send.depth)?,
            receive_cq.reserve(operation, device, receive.entries)?,
        ];
        let send_offset = receive.bytes().next_multiple_of(if plan.send_ring_apart {
            LARGEST_PAGE
        } else {
            1
        });
        let memory = Arc::new(Self {
            route: device.routes().lend(operation)?,
            rings: RingMemory::new(operation, send_offset + send.bytes())?,
            send_offset,
            send,
            receive,
            send_slots: vacant_slots(send.slots()),
            receive_slots: vacant_slots(receive.entries.max(1)),
            gate: Gate::default(),
            feed,
            _reservations: reservations,
        });
        let (mode, view) = match &memory.feed {
            Some(feed) => feed.route(),
            None => (Mode::Private, memory.receive_view()),
        };
        // SAFETY: the route is new, and closes before the memory or the feed is freed.
        unsafe {
            memory
                .route()
                .send
                .open(send_cq.key(), plan.send_mode, memory.send_view());
            memory.route().receive.open(receive_cq.key(), mode, view);
        }
        Ok(memory)
    }

    pub(super) fn route(&self) -> &Route {
        self.route.get()
    }

    pub(super) fn route_index(&self) -> RouteIndex {
        self.route.index()
    }

    fn send_view(&self) -> SendView {
        SendView {
            slots: Some(NonNull::from(&*self.send_slots).cast()),
            slot_mask: self.send_slots.len() as u64 - 1,
        }
    }

    pub(super) fn receive_view(&self) -> ReceiveView {
        ReceiveView {
            slots: Some(NonNull::from(&*self.receive_slots).cast()),
            slot_mask: self.receive_slots.len() as u32 - 1,
            ring: Some(self.rings.at(0)),
            geometry: self.receive,
            ..ReceiveView::default()
        }
    }

    /// Has every receive's completion carry `remark`, which needs the QP's number.
    ///
    /// # Safety
    /// The queue has its own receives, which complete on `cq`, and none has been posted.
    pub(super) unsafe fn remark_receives(&self, cq: &CqHandle, remark: Remark) {
        let side = &self.route().receive;
        let view = ReceiveView {
            remark,
            ..self.receive_view()
        };
        side.close();
        // SAFETY: no CQE names the side yet, and it closes before the memory is freed.
        unsafe { side.open(cq.key(), Mode::Private, view) };
    }

    pub(super) fn kernel_rings(&self) -> QpRings {
        QpRings {
            receive: self.rings.at(0).as_ptr(),
            receive_entries: self.receive.entries,
            receive_stride: 1 << self.receive.stride_shift,
            send: self.rings.at(self.send_offset).as_ptr(),
            send_blocks: self.send.blocks,
            record: self.rings.record(0).as_ptr(),
        }
    }

    /// # Safety
    /// This is called once. The memory and the register's lease outlive the ring.
    pub(super) unsafe fn send_ring(
        &self,
        number: QpNumber,
        register: Register,
        classes: &'static [Class],
        signal_all: bool,
    ) -> SendRing {
        // SAFETY: the caller's promise.
        unsafe {
            SendRing::new(SendParts {
                ring: self.rings.at(self.send_offset),
                geometry: self.send,
                view: self.send_view(),
                tail: NonNull::from(&self.route().send.tail),
                gate: NonNull::from(&self.gate),
                doorbell: Doorbell::new(
                    Record::new(self.rings.record(Record::SEND_OFFSET)),
                    register,
                ),
                number,
                classes,
                signal_all,
                start: Cursor::default(),
            })
        }
    }

    /// # Safety
    /// This is called once, and the memory outlives the ring.
    pub(super) unsafe fn receive_ring(&self) -> ReceiveRing {
        // SAFETY: the caller's promise.
        unsafe {
            ReceiveRing::new(
                self.receive_view(),
                Record::new(self.rings.record(0)),
                NonNull::from(&self.gate),
                0,
            )
        }
    }
}
