//! What has been posted and what has come back, kept apart from the driver's own books.

use std::collections::{BTreeMap, BTreeSet};

use mlx5_direct::{Cause, Completion, Datagram, Held, Op, TagHeader, TagOpcode};

use crate::memory::{self, BufferId, CONSTANT, HEADER};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueId(usize);

#[derive(Default)]
pub struct Queue {
    /// The requests that have not completed.
    pub open: BTreeSet<u64>,
    /// Its completions come in the order of its posts.
    pub ordered: bool,
    /// It had a batch that was forgotten.
    pub was_disturbed: bool,
    /// Its owner has let go, so its buffers may come back with no completion.
    pub dropped: bool,
}

/// What a request is meant to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Sends the message of that number.
    Send(usize),
    Write,
    Read,
    FetchAdd,
    Receive,
    TagReceive,
    TagRemove,
    TagSync,
}

impl Purpose {
    fn ends_as(self, op: Op) -> bool {
        matches!(
            (self, op),
            (Self::Send(_), Op::Send)
                | (Self::Write, Op::Write)
                | (Self::Read, Op::Read)
                | (Self::FetchAdd, Op::FetchAdd)
                | (
                    Self::Receive,
                    Op::Receive | Op::WriteReceived | Op::Unexpected
                )
                | (Self::TagReceive, Op::TagReceive | Op::TagRendezvous)
                | (Self::TagRemove, Op::TagRemove)
                | (Self::TagSync, Op::TagSync)
        )
    }
}

#[derive(Debug)]
pub struct Request {
    pub queue: QueueId,
    pub purpose: Purpose,
    pub buffers: Vec<BufferId>,
}

impl Request {
    /// Checks that its completion gives its own memory back.
    pub fn check_memory(&self, done: Completion) {
        let has_read = self.purpose == Purpose::Read && done.is_ok();
        let memory = done.into_memory();
        if let (true, Some(Held::Buffer(read))) = (has_read, &memory) {
            assert_eq!(**read, CONSTANT[..read.len()], "{self:?}");
        }
        let buffers = memory.map(BufferId::all_in).unwrap_or_default();
        assert_eq!(buffers, self.buffers, "the memory of {self:?}");
    }
}

pub struct Message {
    bytes: Vec<u8>,
    posted: u32,
    pub delivered: u32,
    /// False if a rendezvous was sent in its place.
    pub is_awaited: bool,
    /// The send queues that have reported it as sent, once for each time.
    pub acknowledged: Vec<QueueId>,
}

#[derive(Default)]
pub struct Ledger {
    queues: Vec<Queue>,
    open: BTreeMap<u64, Request>,
    /// The requests of forgotten batches. They may leak, but must not run.
    forgotten: BTreeSet<u64>,
    pub messages: Vec<Message>,
    last_id: u64,
}

/// Marks a rendezvous and its FIN, which are not numbered messages.
pub const RENDEZVOUS_CONTEXT: u32 = 0x7777_7777;

impl Ledger {
    pub fn add_queue(&mut self, ordered: bool) -> QueueId {
        self.queues.push(Queue {
            ordered,
            ..Queue::default()
        });
        QueueId(self.queues.len() - 1)
    }

    pub fn queue(&mut self, id: QueueId) -> &mut Queue {
        &mut self.queues[id.0]
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn new_message(&mut self, header: [u8; HEADER], len: usize) -> (usize, Vec<u8>) {
        let number = self.messages.len();
        let bytes = memory::message(header, number, len);
        self.messages.push(Message {
            bytes: bytes.clone(),
            posted: 0,
            delivered: 0,
            is_awaited: true,
            acknowledged: Vec::new(),
        });
        (number, bytes)
    }

    pub fn posted(&mut self, id: u64, queue: QueueId, purpose: Purpose, buffers: Vec<BufferId>) {
        if let Purpose::Send(number) = purpose {
            self.messages[number].posted += 1;
        }
        self.queue(queue).open.insert(id);
        let request = Request {
            queue,
            purpose,
            buffers,
        };
        self.open.insert(id, request);
    }

    /// Notes that the posts to `queue` from `first` on were in a batch that was forgotten.
    pub fn forget_batch(&mut self, queue: QueueId, first: u64) {
        self.queue(queue).was_disturbed = true;
        for id in self.queue(queue).open.split_off(&first) {
            if let Purpose::Send(number) = self.open[&id].purpose {
                self.messages[number].posted -= 1;
            }
            self.forgotten.insert(id);
        }
    }

    pub fn has_forgotten_requests(&self) -> bool {
        !self.forgotten.is_empty()
    }

    /// Checks a completion against its request, which it returns unless it is only a notice.
    pub fn completed(&mut self, done: &Completion) -> Option<Request> {
        let (id, op) = (done.id(), done.op());
        let cause = done.status().err().map(|failure| failure.cause);
        assert_ne!(cause, Some(Cause::Malformed), "{done:?}");
        // The first may come after its receive has completed, and the second is no request's.
        if matches!(op, Op::TagAdd | Op::RoomToSend) {
            assert!(id <= self.last_id, "made up: {done:?}");
            return None;
        }
        let request = self.open.get(&id);
        let request = request.unwrap_or_else(|| panic!("doubled or made up: {done:?}"));
        let (queue, purpose) = (request.queue, request.purpose);
        if op == Op::TagMatched {
            assert_eq!(purpose, Purpose::TagReceive);
            return None;
        }
        assert!(purpose.ends_as(op), "{done:?} ends {request:?}");
        if self.forgotten.contains(&id) {
            assert_eq!(cause, Some(Cause::Stopped), "a forgotten request ran");
        } else if self.queue(queue).ordered && cause != Some(Cause::Stopped) {
            // A dropped queue's poller skips what it had not yet taken.
            let Queue { open, dropped, .. } = self.queue(queue);
            assert!(
                *dropped || open.first() == Some(&id),
                "{done:?} passed {open:?}"
            );
        }
        self.queue(queue).open.remove(&id);
        let request = self.open.remove(&id).expect("an open request");
        if cause.is_none() {
            match purpose {
                Purpose::Send(number) => self.messages[number].acknowledged.push(queue),
                Purpose::Receive | Purpose::TagReceive if op != Op::WriteReceived => {
                    self.arrived(done);
                }
                _ => {}
            }
        }
        Some(request)
    }

    fn arrived(&mut self, done: &Completion) {
        let data = done.data();
        assert_eq!(data.len(), done.byte_len());
        if done.tag_context() == Some(RENDEZVOUS_CONTEXT) {
            let fetched = done.op() == Op::TagReceive;
            return assert!(!fetched || *data == CONSTANT[..data.len()], "{data:x?}");
        }
        if TagHeader::parse(data).is_ok_and(|(header, _)| {
            header.context == RENDEZVOUS_CONTEXT && header.opcode != TagOpcode::Eager
        }) {
            return;
        }
        let message = memory::number_of(data).and_then(|number| self.messages.get_mut(number));
        let message = message.unwrap_or_else(|| panic!("nobody sent {data:x?}"));
        let is_intact = if done.op() == Op::TagReceive {
            *data == message.bytes[HEADER..]
        } else {
            *data == message.bytes || data.get(Datagram::HEADER_BYTES..) == Some(&message.bytes)
        };
        assert!(is_intact, "{:x?} arrived as {data:x?}", message.bytes);
        message.delivered += 1;
        assert!(
            message.delivered <= message.posted,
            "a message arrived more often than it was sent: {done:?}"
        );
    }

    /// Notes that a buffer is back in its pool, and says whether that ended a request unreported.
    pub fn came_back(&mut self, buffer: BufferId) -> bool {
        let mut discarded = false;
        for (id, request) in &mut self.open {
            if request.buffers.contains(&buffer) {
                assert!(
                    self.queues[request.queue.0].dropped || self.forgotten.contains(id),
                    "a buffer came back while {request:?} ({id}) still had it"
                );
                discarded = true;
                // Whatever came back for this request now would not match.
                request.buffers.retain(|&other| other != buffer);
            }
        }
        discarded
    }

    /// The buffers that requests still hold.
    pub fn held(&self) -> BTreeSet<BufferId> {
        let requests = self.open.values();
        requests
            .flat_map(|request| request.buffers.clone())
            .collect()
    }
}
