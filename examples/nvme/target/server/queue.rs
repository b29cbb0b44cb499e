//! One queue: it moves each command's data, and answers.
//!
//! A queue has buffers of its own and never keeps a capsule of the shared queue, so a host that
//! stalls holds up nobody else.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Inline, Pool, PoolOptions, RemoteSlice, Request, cm};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::controller::{BLOCK, MAX_TRANSFER, Session, Subsystem, Transfer};
use crate::protocol::{ADMIN_QUEUE, Command, Data, PAGE, Response, Status};

/// How many commands of one queue move data at a time.
const TRANSFERS: usize = 8;

/// What is left to do for a command.
enum Step {
    /// Read its data from the host, and execute it.
    Fetch(RemoteSlice),
    /// Execute it, and write its data to the host.
    Deliver(RemoteSlice),
    Respond(Result<u64, Status>),
}

pub struct Queue {
    pub connection: cm::Connection,
    session: Session,
    number: u16,
    depth: u16,
    head: u16,
    buffers: Pool,
    /// Commands that wait for a buffer or for room in the send queue.
    waiting: VecDeque<(Command, Step)>,
    /// Commands whose data is being read. Reads complete in order.
    fetching: VecDeque<Command>,
}

impl Queue {
    pub fn new(
        connection: cm::Connection,
        number: u16,
        depth: u16,
        subsystem: &Arc<Subsystem>,
    ) -> Result<Self> {
        let size = if number == ADMIN_QUEUE {
            PAGE
        } else {
            MAX_TRANSFER
        };
        let buffers = PoolOptions::new(TRANSFERS, size).alignment(BLOCK);
        Ok(Self {
            buffers: connection.pd().create_pool_with(&buffers)?,
            connection,
            session: Session::new(subsystem, number),
            number,
            depth,
            head: 0,
            waiting: VecDeque::with_capacity(depth.into()),
            fetching: VecDeque::with_capacity(TRANSFERS),
        })
    }

    pub fn read_events(&mut self) -> Result<()> {
        Ok(self.connection.check_health()?)
    }

    pub fn is_wanted(&self, now: Instant) -> bool {
        self.session.is_wanted(now)
    }

    pub fn on_capsule(&mut self, capsule: &[u8]) -> Result<()> {
        let unanswered = self.waiting.len() + self.fetching.len();
        ensure!(unanswered < self.depth.into(), "the host overran its queue");
        let (command, step) = match Command::read_from_prefix(capsule) {
            Ok((command, data)) => (command, self.begin(&command, data)),
            Err(_) => {
                // Whatever there is of the command's id goes in the answer.
                let mut command = Command::new_zeroed();
                command.as_mut_bytes()[..capsule.len()].copy_from_slice(capsule);
                (command, Err(Status::INVALID_FIELD))
            }
        };
        let step = step.unwrap_or_else(|status| Some(Step::Respond(Err(status))));
        self.waiting.extend(step.map(|step| (command, step)));
        Ok(())
    }

    /// Does at once whatever needs no RDMA. `None` is a command that gets no answer for now.
    fn begin(&mut self, command: &Command, in_capsule: &[u8]) -> Result<Option<Step>, Status> {
        let check_len = |given: u64, needed: usize| match given == needed as u64 {
            true => Ok(()),
            false => Err(Status::WRONG_DATA_LENGTH),
        };
        Ok(Some(
            match (self.session.admit(command)?, command.data.decode()?) {
                (Transfer::Parked, _) => return Ok(None),
                (Transfer::None, _) => Step::Respond(self.session.execute(command, &[], &mut [])),
                (Transfer::FromHost(needed), Data::InCapsule { offset, len }) => {
                    check_len(len.into(), needed)?;
                    if offset != 0 {
                        return Err(Status::WRONG_DATA_OFFSET);
                    }
                    let data = in_capsule.get(..needed).ok_or(Status::WRONG_DATA_LENGTH)?;
                    Step::Respond(self.session.execute(command, data, &mut []))
                }
                (Transfer::FromHost(needed), Data::Keyed { slice, .. }) => {
                    check_len(slice.len(), needed)?;
                    Step::Fetch(slice)
                }
                (Transfer::ToHost(needed), Data::Keyed { slice, .. }) => {
                    check_len(slice.len(), needed)?;
                    Step::Deliver(slice)
                }
                (Transfer::ToHost(_), Data::InCapsule { .. }) => {
                    return Err(Status::WRONG_DESCRIPTOR_TYPE);
                }
            },
        ))
    }

    pub fn on_data(&mut self, data: &[u8]) -> Result<()> {
        let command = self.fetching.pop_front().context("a read for no command")?;
        let outcome = self.session.execute(&command, data, &mut []);
        self.waiting.push_front((command, Step::Respond(outcome)));
        Ok(())
    }

    /// Takes waiting commands as far as buffers and the send queue allow.
    pub fn advance(&mut self) -> Result<()> {
        while self.connection.sender().room() >= 2
            && let Some((command, step)) = self.waiting.pop_front()
        {
            let remote = match step {
                Step::Respond(outcome) => {
                    self.respond(&command, outcome)?;
                    continue;
                }
                Step::Fetch(remote) | Step::Deliver(remote) => remote,
            };
            let Some(mut buffer) = self.buffers.take() else {
                self.waiting.push_front((command, step));
                break;
            };
            buffer.set_len(remote.len() as usize)?;
            if let Step::Fetch(_) = step {
                self.connection.sender().read(0, buffer, remote)?;
                self.fetching.push_back(command);
                continue;
            }
            let outcome = self.session.execute(&command, &[], &mut buffer);
            if outcome.is_ok() {
                // The response's doorbell and completion serve for both.
                let write = Request::write(0, buffer, remote).unsignalled();
                self.connection.sender().stage(write)?;
            }
            self.respond(&command, outcome)?;
        }
        Ok(())
    }

    fn respond(&mut self, command: &Command, outcome: Result<u64, Status>) -> Result<()> {
        self.head = (self.head + 1) % self.depth;
        let mut response = Response::new_zeroed();
        (response.id, response.queue) = (command.id, self.number.into());
        response.queue_head.set(self.head);
        response.set_outcome(outcome);
        let (sender, bytes) = (self.connection.sender(), Inline(response.as_bytes()));
        match command.data.decode() {
            Ok(Data::Keyed {
                slice,
                invalidate: true,
            }) => {
                sender.post(Request::send_invalidate(0, bytes, slice.key()))?;
            }
            _ => sender.post(Request::send(0, bytes))?,
        }
        Ok(())
    }
}
