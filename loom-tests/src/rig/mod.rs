//! Tiny rings, put together as the control path does it, with counters just before their wrap.

mod buffer;

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

pub(crate) use buffer::{Buffer, Home};

use crate::card::{CardCq, CardReceiveQueue, CardSendQueue};
use crate::explore::{keep, until};
use crate::mlx5::completion::Completion;
use crate::mlx5::completion_ring::{CompletionLayout, CompletionRing};
use crate::mlx5::doorbell::{Doorbell, Gate, Phase, Record, Register};
use crate::mlx5::receive_ring::ReceiveRing;
use crate::mlx5::request::Class;
use crate::mlx5::route::{Mode, PollerKey, ReceiveView, Route, RouteIndex, RouteTable, SendView};
use crate::mlx5::send_ring::{Cursor, SendParts, SendRing};
use crate::mlx5::shared_receive_ring::{Lanes, SharedReceiveRing};
use crate::mlx5::slot::{SendSlot, Slot, vacant_slots};
use crate::mlx5::wqe::{ReceiveGeometry, SendGeometry};
use crate::shim::{self, Memory, Ordering, Uar};
use crate::types::{QpNumber, Refusal, Refused};

pub(crate) const QP: QpNumber = QpNumber::new(0x123);
/// The shared sender's count of requests has 47 bits.
const FIRST_REQUEST: u64 = (1 << 47) - 1;
const FIRST_CQE: u32 = 0xff_ffff;

/// A device, with `N` buffers.
pub(crate) struct Rig<const N: usize> {
    pub(crate) buffers: [&'static Home; N],
    pub(crate) gate: &'static Gate,
    routes: &'static RouteTable,
}

pub(crate) struct Cq {
    pub(crate) poller: CompletionRing,
    pub(crate) card: CardCq,
    pub(crate) layout: CompletionLayout,
    pub(crate) key: PollerKey,
}

pub(crate) struct SendQueue {
    pub(crate) sender: SendRing,
    pub(crate) card: CardSendQueue,
    pub(crate) slots: &'static Slots<SendSlot>,
}

pub(crate) struct ReceiveQueue<R> {
    pub(crate) receiver: R,
    pub(crate) card: CardReceiveQueue,
    pub(crate) view: ReceiveView,
    pub(crate) slots: &'static Slots<Slot>,
}

/// A ring's slots. Freed ones stay allocated, so that a late use is a failure and not a crash.
pub(crate) struct Slots<T>(UnsafeCell<Box<[ManuallyDrop<T>]>>, std::cell::Cell<bool>);

impl<T: Default + 'static> Slots<T> {
    fn new(count: u32) -> &'static Self {
        keep(Self(vacant_slots(count).into(), false.into()))
    }

    fn first(&self) -> Option<NonNull<T>> {
        // SAFETY: nothing else borrows the box.
        NonNull::new(unsafe { &mut *self.0.get() }.as_mut_ptr().cast())
    }
}

impl<T> Slots<T> {
    pub(crate) fn free(&self) {
        if !self.1.replace(true) {
            // SAFETY: this happens once, and the shim catches any later use.
            unsafe {
                (*self.0.get())
                    .iter_mut()
                    .for_each(|it| ManuallyDrop::drop(it))
            }
        }
    }
}

impl<T> Drop for Slots<T> {
    fn drop(&mut self) {
        self.free();
    }
}

pub(crate) fn user_index(route: u32) -> u32 {
    RouteIndex(route).user_index()
}

impl<const N: usize> Rig<N> {
    pub(crate) fn new() -> Self {
        Uar::map();
        let gate = keep(Gate::default());
        gate.set(Phase::Sending);
        Self {
            buffers: std::array::from_fn(|_| Home::new()),
            gate,
            routes: keep(RouteTable::new().expect("a table")),
        }
    }

    pub(crate) fn route(&self, index: u32) -> &'static Route {
        self.routes.get(RouteIndex(index))
    }

    pub(crate) fn cq(&self, serial: u32, entries: u32) -> Cq {
        let (ring, record) = (Memory::completion_ring(entries as usize), Memory::record());
        let key = PollerKey::new(serial);
        // SAFETY: everything is kept until the execution ends.
        unsafe {
            let layout = CompletionLayout::new(ring.at(0), entries, 64, record.at(0), FIRST_CQE);
            Cq {
                poller: CompletionRing::new(layout, key, self.routes.finder()),
                card: CardCq::new(ring, record, entries, FIRST_CQE),
                layout,
                key,
            }
        }
    }

    /// A queue on route 0 with a BlueFlame register, whose WQEs have up to `blocks_each` blocks.
    pub(crate) fn send_queue(
        &self,
        cq: PollerKey,
        mode: Mode,
        depth: u32,
        blocks_each: u32,
    ) -> SendQueue {
        let geometry = SendGeometry::new(depth, 1, 0, blocks_each * 4 - 1, blocks_each * 4);
        let (ring, record) = (Memory::new(geometry.blocks as usize, 64), Memory::record());
        let slots = Slots::new(geometry.slots());
        let view = SendView {
            slots: slots.first(),
            slot_mask: u64::from(geometry.slots() - 1),
        };
        let start = Cursor {
            head: FIRST_REQUEST,
            block: u16::MAX.into(),
        };
        let side = &self.route(0).send;
        // SAFETY: everything is kept until the execution ends, and the route is new.
        let sender = unsafe {
            side.open(cq, mode, view);
            side.tail.store(start.head, Ordering::Relaxed);
            let word = Record::new(record.at(Record::SEND_OFFSET));
            word.publish(start.block);
            let register = Register {
                next: Uar::PAGE.map_addr(|page| page | Register::FIRST_OFFSET),
                half: 0x100,
            };
            SendRing::new(SendParts {
                ring: ring.at(0),
                geometry,
                view,
                tail: NonNull::from(&side.tail),
                gate: self.gate.into(),
                doorbell: Doorbell::new(word, register),
                number: QP,
                classes: &[Class::Any, Class::Connected, Class::TagList],
                signal_all: false,
                start,
            })
        };
        let blocks = geometry.blocks as u16;
        SendQueue {
            sender,
            card: CardSendQueue::new(ring, record, blocks, user_index(0), u16::MAX),
            slots,
        }
    }

    /// A private queue whose route is not open yet.
    pub(crate) fn unrouted_receive_queue(&self, entries: u32) -> ReceiveQueue<ReceiveRing> {
        let geometry = ReceiveGeometry {
            entries,
            ..ReceiveGeometry::private(4, 1)
        };
        // SAFETY: everything is kept until the execution ends.
        receive_queue(geometry, |view, record| unsafe {
            ReceiveRing::new(view, record, self.gate.into(), u32::MAX)
        })
    }

    pub(crate) fn receive_queue(
        &self,
        cq: PollerKey,
        route: u32,
        entries: u32,
    ) -> ReceiveQueue<ReceiveRing> {
        let queue = self.unrouted_receive_queue(entries);
        self.open_receives(cq, route, Mode::Private, queue.view);
        queue
    }

    pub(crate) fn open_receives(&self, cq: PollerKey, route: u32, mode: Mode, view: ReceiveView) {
        // SAFETY: each model opens a side once, and keeps the view until the execution ends.
        unsafe { self.route(route).receive.open(cq, mode, view) }
    }

    /// A shared queue that feeds no CQ yet.
    pub(crate) fn srq(&self, depth: u32) -> (ReceiveQueue<SharedReceiveRing>, &'static Lanes) {
        let lanes = keep(Lanes::new());
        // SAFETY: everything is kept until the execution ends, and the ring is new.
        let queue = receive_queue(ReceiveGeometry::shared(depth, 1), |view, record| unsafe {
            SharedReceiveRing::link(view);
            SharedReceiveRing::new(view, record, lanes.into(), depth, u32::MAX.into())
        });
        (queue, lanes)
    }
}

fn receive_queue<R>(
    geometry: ReceiveGeometry,
    receiver: impl FnOnce(ReceiveView, Record) -> R,
) -> ReceiveQueue<R> {
    let ring = Memory::new(geometry.entries as usize, 1 << geometry.stride_shift);
    let (record, slots) = (Memory::record(), Slots::new(geometry.entries));
    let view = ReceiveView {
        slots: slots.first(),
        slot_mask: geometry.entries - 1,
        ring: Some(ring.at(0)),
        geometry,
        ..ReceiveView::default()
    };
    // SAFETY: the record is kept until the execution ends.
    let word = unsafe { Record::new(record.at(0)) };
    word.publish(u32::MAX);
    let receiver = receiver(view, word);
    // The system call that creates a queue orders what was written before it.
    shim::ring_before_record();
    let (entries, is_shared) = (geometry.entries as u16, geometry.header_units != 0);
    ReceiveQueue {
        receiver,
        card: CardReceiveQueue::new(ring, record, entries, u16::MAX, is_shared),
        view,
        slots,
    }
}

/// The next completion, which has to be a success.
pub(crate) fn next_success(poller: &mut CompletionRing) -> Completion {
    let done = until(|| poller.poll());
    assert_eq!(done.status(), Ok(()));
    done
}

/// Posts `memory` again for as long as the queue is full.
pub(crate) fn post_when_room<M, T>(
    memory: M,
    mut post: impl FnMut(M) -> Result<T, Refused<M>>,
) -> T {
    let mut memory = Some(memory);
    until(|| match post(memory.take()?) {
        Ok(posted) => Some(posted),
        Err(Refused { reason, buffer }) => {
            assert!(matches!(reason, Refusal::Full | Refusal::TagListFull));
            memory = Some(buffer);
            None
        }
    })
}
