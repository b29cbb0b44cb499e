//! Every kind of request, by every way of posting it.

use std::{iter, mem};

use mlx5_direct::{
    Batch, Buffer, BufferList, Inline, ListOptions, QpType, Refusal, RendezvousHeader, Request,
    Sender, SharedSender, TagHeader, TagOpcode,
};

use crate::building::mac_of;
use crate::ledger::{Purpose, RENDEZVOUS_CONTEXT};
use crate::memory::{
    self, BUFFER_SIZE, BufferId, COUNTER_AT, HEADER, SCRATCH_AT, SHORTEST_MESSAGE,
};
use crate::world::{SrqKind, World};

const TAGS: usize = 3;

enum Poster<'a, 'b> {
    Direct(&'a mut Sender),
    Staged(&'a mut Sender),
    /// Each request is a burst of its own.
    Burst(&'a mut Sender),
    Batched(&'a mut Batch<'b>),
    Shared(&'a SharedSender),
}

/// Posts a request, whose type cannot be named. A closure keeps each inlined post in its own frame.
macro_rules! post {
    ($poster:expr, $quiet:expr, $request:expr) => {{
        let request = $request;
        let request = if $quiet {
            request.unsignalled()
        } else {
            request
        };
        apart(|| match $poster {
            Poster::Direct(sender) => sender.post(request),
            Poster::Staged(sender) => sender.stage(request),
            Poster::Burst(sender) if sender.room() == 0 => sender.post(request),
            Poster::Burst(sender) => {
                (sender.post_many(&mut iter::once(request))).map(|count| assert_eq!(count, 1))
            }
            Poster::Batched(batch) => batch.post(request),
            Poster::Shared(sender) => sender.post(request),
        })
        .map_err(|refused| refused.reason)
    }};
}

#[inline(never)]
fn apart<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// What a post was for, the buffers that it took, and whether the queue took it.
type Attempt = (Purpose, Vec<BufferId>, Result<(), Refusal>);

impl World<'_> {
    fn buffer(&mut self, host: usize) -> Option<(Buffer, Vec<BufferId>)> {
        let spare = &mut self.hosts[host].spare;
        // At random, so that some lie poisoned for long and some are reused at once.
        let at = (!spare.is_empty()).then(|| self.dice.roll(0..spare.len()))?;
        let buffer = spare.swap_remove(at);
        memory::check_poison(&buffer);
        let ids = vec![BufferId::of(&buffer)];
        Some((buffer, ids))
    }

    fn filled(&mut self, host: usize, bytes: &[u8]) -> Option<(Buffer, Vec<BufferId>)> {
        let (mut buffer, ids) = self.buffer(host)?;
        buffer.set(bytes).expect("room");
        Some((buffer, ids))
    }

    fn list(&mut self, host: usize, bytes: &[u8]) -> Option<(BufferList, Vec<BufferId>)> {
        let (front, back) = bytes.split_at(self.dice.roll(1..bytes.len()));
        let ((front, first), (back, second)) =
            (self.filled(host, front)?, self.filled(host, back)?);
        let mut list = BufferList::with_capacity(2);
        list.push(front).expect("room");
        list.push(back.freeze()).expect("room");
        Some((list, [first, second].concat()))
    }

    pub fn post_sends(&mut self) -> Option<()> {
        let qp = self.dice.find(&self.qps, |qp| qp.sender.is_some())?;
        let mut sender = self.qps[qp].sender.take()?;
        let way = self.dice.roll(0..5);
        let names = ["post", "stage", "share", "burst", "batch"];
        self.trace(format_args!("{} on QP {qp}", names[way]));
        match way {
            0 => self.post_some(qp, &mut Poster::Direct(&mut sender)),
            1 => self.post_some(qp, &mut Poster::Staged(&mut sender)),
            2 => {
                let shared = sender.into_shared();
                self.post_some(qp, &mut Poster::Shared(&shared));
                sender = shared.into_sender().expect("the only clone");
            }
            3 => self.post_some(qp, &mut Poster::Burst(&mut sender)),
            _ => {
                let (first, mut batch) = (self.ledger.next_id(), sender.batch());
                self.post_some(qp, &mut Poster::Batched(&mut batch));
                match self.dice.roll(0..100) {
                    0 if !batch.is_empty() => {
                        self.trace(format_args!("forget that batch"));
                        self.tally.count("forgotten-batch");
                        self.ledger.forget_batch(self.qps[qp].sends, first);
                        mem::forget(batch);
                    }
                    1..25 => batch.ring_unsignalled(),
                    _ => drop(batch),
                }
            }
        }
        match self.dice.roll(0..4) {
            0 => sender.flush(),
            1 | 2 => sender.ring(),
            _ => {}
        }
        self.qps[qp].sender = Some(sender);
        Some(())
    }

    fn post_some(&mut self, qp: usize, poster: &mut Poster<'_, '_>) {
        for _ in 0..self.dice.roll(1..5) {
            let id = self.ledger.next_id();
            let one_sided = !matches!(self.qps[qp].qp_type, QpType::Ud | QpType::RawPacket);
            let attempt = if one_sided && self.dice.one_in(3) {
                self.access(qp, id, poster)
            } else {
                self.send(qp, id, poster)
            };
            let Some((purpose, buffers, posted)) = attempt else {
                continue;
            };
            self.trace(format_args!("  {id}: {purpose:?} {posted:?}"));
            match posted {
                Ok(()) => self.ledger.posted(id, self.qps[qp].sends, purpose, buffers),
                Err(Refusal::Full | Refusal::NotReady | Refusal::NoQueue) => {}
                Err(Refusal::Stopped) if self.qps[qp].cqs.iter().any(|&cq| self.is_dead(cq)) => {}
                Err(refusal) => panic!("request {id}: {refusal}"),
            }
        }
    }

    fn send(&mut self, qp: usize, id: u64, poster: &mut Poster<'_, '_>) -> Option<Attempt> {
        let (host, qp_type, quiet) = (self.qps[qp].host, self.qps[qp].qp_type, self.dice.one_in(4));
        let mut header = TagHeader::eager(self.dice.roll(0..TAGS) as u64, 0).to_bytes();
        let lengths = match (qp_type, self.dice.roll(0..3)) {
            (QpType::RawPacket, _) => 60..BUFFER_SIZE,
            (QpType::Ud, _) => SHORTEST_MESSAGE..256,
            (_, 0) => SHORTEST_MESSAGE..BUFFER_SIZE,
            _ => SHORTEST_MESSAGE..70,
        };
        if qp_type == QpType::RawPacket {
            header[..6].copy_from_slice(&mac_of(self.qps[qp].peer?));
            header[6..14].copy_from_slice(&[2, 0, 0, 0, 0, 1, 0x70, 0]);
        }
        let len = self.dice.roll(lengths);
        let (mut number, bytes) = self.ledger.new_message(header, len);
        let srq = self.qps[qp].peer_srq.map(|srq| self.srqs[srq].number);
        let to = self.qps[qp].recipient.as_deref().copied();
        let (ids, posted) = match (qp_type, self.dice.roll(0..5)) {
            (QpType::RawPacket, 0) => {
                let (list, ids) = self.list(host, &bytes)?;
                (ids, post!(poster, quiet, Request::frame(id, list)))
            }
            (QpType::RawPacket, _) => {
                let (buffer, ids) = self.filled(host, &bytes)?;
                (ids, post!(poster, quiet, Request::frame(id, buffer)))
            }
            (QpType::Ud, _) => {
                let (to, (buffer, ids)) = (to?, self.filled(host, &bytes)?);
                (ids, post!(poster, quiet, Request::send(id, buffer).to(&to)))
            }
            (QpType::XrcInitiator, _) => {
                let (srq, (buffer, ids)) = (srq?, self.filled(host, &bytes)?);
                (
                    ids,
                    post!(poster, quiet, Request::send(id, buffer).to_srq(srq)),
                )
            }
            (_, 0) => {
                let (list, ids) = self.list(host, &bytes)?;
                (ids, post!(poster, quiet, Request::send(id, list)))
            }
            (_, 1) => {
                if self.hosts[host].frozen.is_none() || self.dice.one_in(4) {
                    self.hosts[host].frozen = Some((number, self.filled(host, &bytes)?.0.freeze()));
                }
                let frozen;
                (number, frozen) = self.hosts[host].frozen.clone()?;
                let ids = vec![BufferId::of(&frozen)];
                (ids, post!(poster, quiet, Request::send(id, frozen)))
            }
            (_, 2 | 3) if len <= 96 => {
                let rendezvous = self.rendezvous(qp);
                if rendezvous.is_some() {
                    self.ledger.messages[number].is_awaited = false;
                }
                let bytes = rendezvous.unwrap_or(bytes);
                (
                    Vec::new(),
                    post!(poster, quiet, Request::send(id, Inline(&bytes))),
                )
            }
            _ => {
                let (buffer, ids) = self.filled(host, &bytes)?;
                (
                    ids,
                    post!(poster, quiet, Request::send(id, buffer).immediate(1)),
                )
            }
        };
        Some((Purpose::Send(number), ids, posted))
    }

    /// Now and then, for a peer that matches tags: an offer of the constant part of our region.
    fn rendezvous(&mut self, qp: usize) -> Option<Vec<u8>> {
        let srq = self.qps[self.qps[qp].peer?].srq?;
        (self.srqs[srq].kind == SrqKind::Tagged && self.dice.one_in(2)).then_some(())?;
        let remote = self.hosts[self.qps[qp].host].remote?;
        let header = TagHeader {
            opcode: TagOpcode::Rendezvous,
            context: RENDEZVOUS_CONTEXT,
            tag: self.dice.roll(0..TAGS) as u64,
        };
        let offer = RendezvousHeader {
            address: remote.address(),
            key: remote.key(),
            len: self.dice.roll(1..BUFFER_SIZE) as u32,
        };
        Some([header.to_bytes(), offer.to_bytes()].concat())
    }

    /// A write, a read or an atomic.
    fn access(&mut self, qp: usize, id: u64, poster: &mut Poster<'_, '_>) -> Option<Attempt> {
        let (host, qp_type, quiet) = (self.qps[qp].host, self.qps[qp].qp_type, self.dice.one_in(4));
        let remote = self.hosts[self.qps[qp].peer_host].remote?;
        let [scratch, counter] =
            [SCRATCH_AT, COUNTER_AT].map(|at| remote.slice(at..).expect("room"));
        let len = self.dice.roll(SHORTEST_MESSAGE..BUFFER_SIZE);
        let choice = self.dice.roll(0..if qp_type == QpType::Uc { 2 } else { 4 });
        let (mut buffer, ids) = self.filled(host, &memory::message([1; HEADER], 0, len))?;
        Some(if qp_type == QpType::XrcInitiator {
            let srq = self.srqs[self.qps[qp].peer_srq?].number;
            let request = Request::read(id, buffer, remote).to_srq(srq);
            (Purpose::Read, ids, post!(poster, quiet, request))
        } else if choice == 0 {
            let request = Request::write(id, buffer, scratch);
            // A tag-matching queue takes nothing but sends.
            let peer_srq = self.qps[qp].peer.and_then(|peer| self.qps[peer].srq);
            let notifies = peer_srq.is_none_or(|srq| self.srqs[srq].kind != SrqKind::Tagged);
            let request = if notifies && self.dice.one_in(2) {
                request.immediate(2)
            } else {
                request
            };
            (Purpose::Write, ids, post!(poster, quiet, request))
        } else if choice == 1 {
            let part = self.hosts[host].region.clone()?.part(..len).expect("room");
            (
                Purpose::Write,
                Vec::new(),
                post!(poster, quiet, Request::write(id, part, scratch)),
            )
        } else if choice == 2 {
            (
                Purpose::Read,
                ids,
                post!(poster, quiet, Request::read(id, buffer, remote)),
            )
        } else {
            buffer.set_len(8).expect("room");
            let request = Request::fetch_add(id, buffer, counter, 1);
            (Purpose::FetchAdd, ids, post!(poster, quiet, request))
        })
    }

    pub fn post_receives(&mut self) -> Option<()> {
        let count = self.dice.roll(1..9);
        if self.dice.one_in(3) {
            let srq = self.dice.find(&self.srqs, |srq| srq.ring.is_some())?;
            self.feed_srq(srq, count)
        } else {
            let qp = self.dice.find(&self.qps, |qp| qp.receiver.is_some())?;
            self.feed_qp(qp, count)
        }
    }

    pub fn feed_qp(&mut self, qp: usize, count: usize) -> Option<()> {
        for _ in 0..count {
            let (id, (buffer, ids)) = (self.ledger.next_id(), self.buffer(self.qps[qp].host)?);
            let receiver = self.qps[qp].receiver.as_mut()?;
            if self.dice.one_in(60) {
                let too_short = buffer.part(..SHORTEST_MESSAGE).expect("room");
                receiver.recv(id, too_short).ok()?;
            } else {
                receiver.recv(id, buffer).ok()?;
            }
            self.trace(format_args!("{id}: receive on QP {qp}"));
            self.ledger
                .posted(id, self.qps[qp].receives, Purpose::Receive, ids);
        }
        Some(())
    }

    pub fn feed_srq(&mut self, srq: usize, count: usize) -> Option<()> {
        for _ in 0..count {
            let (id, (buffer, ids)) = (self.ledger.next_id(), self.buffer(self.srqs[srq].host)?);
            self.srqs[srq].ring.as_mut()?.recv(id, buffer).ok()?;
            self.trace(format_args!("{id}: receive on SRQ {srq}"));
            self.ledger
                .posted(id, self.srqs[srq].receives, Purpose::Receive, ids);
        }
        Some(())
    }

    pub fn edit_tag_list(&mut self) -> Option<()> {
        let srq = self.dice.find(&self.srqs, |srq| srq.list.is_some())?;
        for _ in 0..self.dice.roll(1..4) {
            let (id, (buffer, ids)) = (self.ledger.next_id(), self.buffer(self.srqs[srq].host)?);
            let queue = &mut self.srqs[srq];
            let (list, handled) = (queue.list.as_mut()?, queue.unexpected);
            let (purpose, ids) = match self.dice.roll(0..6) {
                0 => {
                    let entry = self.dice.find(&queue.tags, |_| true)?;
                    list.remove(id, queue.tags.swap_remove(entry)).ok()?;
                    (Purpose::TagRemove, Vec::new())
                }
                1 => {
                    list.sync(id, handled).ok()?;
                    (Purpose::TagSync, Vec::new())
                }
                _ => {
                    let options = ListOptions {
                        signalled: self.dice.one_in(3),
                        handled: Some(handled),
                    };
                    let (tag, mask) = (self.dice.roll(0..TAGS) as u64, self.dice.of(&[0, !0]));
                    queue
                        .tags
                        .push(list.add_with(id, tag, mask, buffer, options).ok()?);
                    (Purpose::TagReceive, ids)
                }
            };
            self.ledger.posted(id, queue.listed, purpose, ids);
            self.trace(format_args!("{id}: {purpose:?} on SRQ {srq}"));
        }
        Some(())
    }
}
