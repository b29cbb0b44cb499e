//! Tiny rings, put together as the control path does it, with counters just before their wrap.

mod buffer;

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

pub(crate) use buffer::{Buffer, Home};

use crate::card::{CardCq, CardReceiveQueue, CardSendQueue};
use crate::explore::{keep, until};
use crate::mlx5::completion::Completion;
use crate::mlx5::cq::{CompletionRing, CqLayout};
use crate::mlx5::doorbell::{Doorbell, DoorbellRecord, Register};
use crate::mlx5::operation::Class;
use crate::mlx5::ring::Ring;
use crate::mlx5::rq::{Backlog, ReceiveQueue as Queue, ReceiveRing, SharedReceiveRing, SrqFeeds};
use crate::mlx5::slot::{SendSlot, Slot, vacant_slots};
use crate::mlx5::sq::{self, Cursor, SendRing, SendRules};
use crate::mlx5::tm::TagEntries;
use crate::mlx5::user_index::{
    Mode, PollerKey, QueueState, QueueTable, ReceiveKind, ReceiveView, SharedState, TableEntry,
    UserIndex,
};
use crate::mlx5::wqe::{ReceiveGeometry, SendGeometry};
use crate::shim::{self, Memory, Ordering, Uar};
use crate::types::{QpNumber, Refusal, Refused};

pub(crate) const QP: QpNumber = QpNumber::new(0x123);
/// The shared sender's count of requests has 46 bits.
const FIRST_REQUEST: u64 = (1 << 46) - 1;
const FIRST_CQE: u32 = 0xff_ffff;

/// A device, with `N` buffers.
pub(crate) struct Rig<const N: usize> {
    pub(crate) buffers: [&'static Home; N],
    receiving: &'static SharedState,
    table: &'static QueueTable,
}

pub(crate) struct Cq {
    pub(crate) poller: CompletionRing,
    pub(crate) card: CardCq,
    pub(crate) layout: CqLayout,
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
    pub(crate) queue: Queue,
    pub(crate) slots: &'static Slots<Slot>,
}

/// A ring's slots. Freed ones stay allocated, so that a late use is a failure and not a crash.
pub(crate) struct Slots<T>(UnsafeCell<Box<[ManuallyDrop<T>]>>, std::cell::Cell<bool>);

impl<T: Default + 'static> Slots<T> {
    fn new(count: u32) -> &'static Self {
        keep(Self(vacant_slots(count).into(), false.into()))
    }

    pub(crate) fn ring(&'static self) -> Ring<T> {
        // SAFETY: nothing borrows the box exclusively, and it is kept until the execution ends.
        unsafe {
            let slots = &**self.0.get();
            Ring::new(NonNull::from(slots).cast(), slots.len())
        }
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

pub(crate) fn user_index(entry: u32) -> u32 {
    UserIndex(entry).for_card()
}

impl<const N: usize> Rig<N> {
    pub(crate) fn new() -> Self {
        Uar::map();
        let receiving = keep(SharedState::default());
        receiving.set(QueueState::Receiving);
        Self {
            buffers: std::array::from_fn(|_| Home::new()),
            receiving,
            table: keep(QueueTable::new().expect("a table")),
        }
    }

    pub(crate) fn entry(&self, index: u32) -> &'static TableEntry {
        self.table.get(UserIndex(index))
    }

    pub(crate) fn cq(&self, serial: u32, entries: u32) -> Cq {
        let (ring, record) = (Memory::completion_ring(entries as usize), Memory::record());
        let key = PollerKey::new(serial);
        // SAFETY: everything is kept until the execution ends.
        unsafe {
            let layout = CqLayout::new(ring.at(0), entries, 64, record.at(0), FIRST_CQE);
            Cq {
                poller: CompletionRing::new(layout, key, self.table.finder()),
                card: CardCq::new(ring, record, entries, FIRST_CQE),
                layout,
                key,
            }
        }
    }

    /// A queue at user index 0 with a BlueFlame register, whose WQEs have up to `wqebbs_each` WQEBBs.
    pub(crate) fn send_queue(
        &self,
        cq: PollerKey,
        mode: Mode,
        depth: u32,
        wqebbs_each: u32,
    ) -> SendQueue {
        let geometry = SendGeometry::new(depth, 1, 0, wqebbs_each * 4 - 1, wqebbs_each * 4);
        self.send_queue_of(cq, mode, geometry)
    }

    pub(crate) fn send_queue_of(
        &self,
        cq: PollerKey,
        mode: Mode,
        geometry: SendGeometry,
    ) -> SendQueue {
        let (ring, record) = (Memory::new(geometry.wqebbs as usize, 64), Memory::record());
        let slots = Slots::new(geometry.slots());
        let start = Cursor {
            head: FIRST_REQUEST,
            signalled: FIRST_REQUEST,
            quiet: 0,
            wqebb: u16::MAX.into(),
        };
        let rules = SendRules {
            classes: &[Class::Any, Class::Connected, Class::TagList],
            signal_all: false,
            frames: Default::default(),
        };
        let register = Register {
            next: Uar::PAGE.map_addr(|page| page | Register::FIRST_OFFSET),
            half: 0x100,
        };
        let side = &self.entry(0).send;
        // SAFETY: everything is kept until the execution ends, and the side is new.
        let sender = unsafe {
            side.open(cq, mode, slots.ring());
            side.tail.store(start.head, Ordering::Relaxed);
            side.state.set(QueueState::Sending);
            let word = DoorbellRecord::new(record.at(DoorbellRecord::SEND_OFFSET));
            word.publish(start.wqebb);
            let wqes = Ring::new(ring.at(0).cast(), geometry.wqebbs as usize);
            let queue = sq::SendQueue::new(wqes, slots.ring(), side, geometry, QP, rules);
            SendRing::new(queue, Doorbell::new(word, register), start)
        };
        SendQueue {
            sender,
            card: CardSendQueue::new(
                ring,
                record,
                geometry.wqebbs as u16,
                user_index(0),
                u16::MAX,
            ),
            slots,
        }
    }

    /// A QP's own queue, at that user index.
    pub(crate) fn receive_queue(
        &self,
        cq: PollerKey,
        index: u32,
        entries: u32,
    ) -> ReceiveQueue<ReceiveRing> {
        let geometry = ReceiveGeometry {
            entries,
            ..ReceiveGeometry::private(4, 1)
        };
        let backlog = keep(Backlog::new(entries, 1));
        // SAFETY: everything is kept until the execution ends.
        let made = receive_queue(geometry, |queue, record| unsafe {
            ReceiveRing::new(queue, record, self.receiving, (cq, backlog), u32::MAX)
        });
        let view = ReceiveView {
            queue: made.queue,
            kind: ReceiveKind::default(),
            backlog: backlog.into(),
            invalidated: None,
        };
        // SAFETY: each model opens a side once, and keeps the view until the execution ends.
        unsafe { self.entry(index).receive.open(cq, Mode::Plain, view) };
        made
    }

    /// A shared queue that feeds no CQ yet.
    pub(crate) fn srq(&self, depth: u32) -> (ReceiveQueue<SharedReceiveRing>, &'static SrqFeeds) {
        let feeds = keep(SrqFeeds::new(depth, 1));
        // SAFETY: everything is kept until the execution ends, and the ring is new.
        let queue = receive_queue(ReceiveGeometry::shared(depth, 1), |queue, record| unsafe {
            SharedReceiveRing::new(queue, record, feeds, u32::MAX)
        });
        (queue, feeds)
    }

    /// Has a shared queue feed `cq`, by the feed and the user index of that number.
    pub(crate) fn feed(
        &self,
        (queue, feeds): (Queue, &SrqFeeds),
        cq: PollerKey,
        index: u32,
        tags: Option<&TagEntries>,
    ) {
        let feed = feeds.open(index as usize, cq);
        let backlog = NonNull::from(&feed.backlog);
        let (mode, kind) = ReceiveKind::shared(&feed.returns, tags);
        // SAFETY: each model opens a side once, and keeps the view until the execution ends.
        unsafe {
            (self.entry(index).receive).open(
                cq,
                mode,
                ReceiveView {
                    queue,
                    kind,
                    backlog,
                    invalidated: None,
                },
            )
        }
    }
}

fn receive_queue<R>(
    geometry: ReceiveGeometry,
    receiver: impl FnOnce(Queue, DoorbellRecord) -> R,
) -> ReceiveQueue<R> {
    let ring = Memory::new(geometry.entries as usize, geometry.stride());
    let (record, slots) = (Memory::record(), Slots::new(geometry.entries));
    // SAFETY: everything is kept until the execution ends.
    let (queue, word) = unsafe {
        (
            Queue::new(ring.at(0), slots.ring(), geometry, true),
            DoorbellRecord::new(record.at(0)),
        )
    };
    word.publish(u32::MAX);
    let receiver = receiver(queue, word);
    // The system call that creates a queue orders what was written before it.
    shim::ring_before_record();
    let (entries, is_shared) = (geometry.entries as u16, geometry.header_ds != 0);
    ReceiveQueue {
        receiver,
        card: CardReceiveQueue::new(ring, record, entries, u16::MAX, is_shared),
        queue,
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
