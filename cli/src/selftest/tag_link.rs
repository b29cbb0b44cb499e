//! A plain sender, connected to a queue pair on a tag-matching SRQ.

use anyhow::{Result, ensure};
use mlx5_direct::{
    Completion, CqOptions, InlineParts, Op, Pool, QpOptions, QpType, QueuePair, RemoteSlice,
    RendezvousHeader, TagHandle, TagHeader, TagOpcode, TagSrq, TagSrqOptions, UnexpectedCount,
};

use super::rig::{Completions, End, Rig, connect, require, skip, take};
use crate::payload;

/// The context word of every header.
pub const CONTEXT: u32 = 0x5e1f;
/// The size of the buffers for unexpected messages.
pub const UNTAGGED_SIZE: usize = 256;

pub struct TagLink {
    pub sender: End,
    pub srq: TagSrq,
    pub done: Completions,
    pub pool: Pool,
    pub qp: QueuePair,
    untagged: Pool,
}

impl TagLink {
    /// The receiver has no send queue, so the card may fetch a rendezvous.
    pub fn new(rig: &Rig) -> Result<Self> {
        let options = rig.options(QpType::Rc);
        let mut link = Self::bare(rig, &options, 0)?;
        link.post_untagged(64)?;
        Ok(link)
    }

    /// With no buffers for unexpected messages yet.
    pub fn bare(rig: &Rig, sender: &QpOptions, send_depth: u32) -> Result<Self> {
        require(
            rig.device.capabilities().tag_matching.is_some(),
            "tag matching",
        )?;
        let options = TagSrqOptions::new(7)
            .untagged_depth(64)
            .port(rig.connection.port)
            .gid(rig.connection.gid.clone());
        let done = rig.completions(CqOptions::new(options.cq_capacity() + send_depth))?;
        let srq =
            rig.pd
                .create_tag_srq(&options, &done.cq)
                .map_err(|error| match error.errno() {
                    Some(nix::libc::EOPNOTSUPP) => skip(format!(
                        "the card has tag matching, but not on this port: {error}"
                    )),
                    _ => error.into(),
                })?;
        let qp = rig.pd.create_qp(
            &rig.options(QpType::Rc).send_depth(send_depth).srq(&srq),
            &done.cq,
            &done.cq,
        )?;
        let sender = rig.end(sender)?;
        connect(&sender.qp, &qp)?;
        Ok(Self {
            sender,
            srq,
            done,
            pool: rig.pool()?,
            qp,
            untagged: rig.pd.create_pool(64, UNTAGGED_SIZE)?,
        })
    }

    pub fn post_untagged(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| {
            Ok(self
                .srq
                .untagged
                .recv(u64::MAX, take(&mut self.untagged)?)?)
        })
    }

    /// Posts a receive whose id is its tag.
    pub fn add(&mut self, tag: u64) -> Result<TagHandle> {
        Ok(self.srq.list.add(tag, tag, !0, take(&mut self.pool)?)?)
    }

    /// Reports `handled` unexpected messages, waits for every list operation, and gives the card's count.
    pub fn settle(&mut self, handled: u16) -> Result<u16> {
        self.srq.list.sync(0, UnexpectedCount::new(handled))?;
        let done = self.done.expect(0)?;
        ensure!(done.op() == Op::TagSync, "a sync completed as {done:?}");
        Ok(done.unexpected_count().unwrap_or_default().get())
    }

    /// Posts an eager message that holds the payload of its tag.
    pub fn post_eager(&mut self, tag: u64, len: usize) -> Result<()> {
        let mut buffer = take(&mut self.sender.pool)?;
        buffer.set(
            &[
                &TagHeader::eager(tag, CONTEXT).to_bytes()[..],
                &payload::bytes(tag, len),
            ]
            .concat(),
        )?;
        Ok(self.sender.qp.sender().send(tag, buffer)?)
    }

    pub fn send_eager(&mut self, tag: u64, len: usize) -> Result<()> {
        self.post_eager(tag, len)?;
        self.sender.done.finish(tag)
    }

    /// Posts a receive for the FIN, whose id is 0, and then the request.
    pub fn post_rendezvous(&mut self, tag: u64, source: RemoteSlice) -> Result<()> {
        self.sender.post_receive(0)?;
        let header = TagHeader {
            opcode: TagOpcode::Rendezvous,
            context: CONTEXT,
            tag,
        };
        let place = RendezvousHeader {
            address: source.address(),
            key: source.key(),
            len: source.len() as u32,
        };
        Ok(self
            .sender
            .qp
            .sender()
            .send(tag, InlineParts(&[&header.to_bytes(), &place.to_bytes()]))?)
    }

    /// The next completion that is no mere notice of a match, good or bad.
    pub fn next_final(&mut self) -> Result<Completion> {
        loop {
            let done = self.done.next()?;
            if done.op() != Op::TagMatched {
                return Ok(done);
            }
        }
    }

    /// The receive for `tag` has to complete next, with the payload of that tag.
    pub fn expect_match(&mut self, tag: u64, len: usize) -> Result<Completion> {
        let done = self.next_final()?;
        done.status()?;
        let seen = (done.op(), done.id(), done.tag(), done.tag_context());
        ensure!(
            seen == (Op::TagReceive, tag, Some(tag), Some(CONTEXT)),
            "message {tag} gave {:?} for request {}",
            seen.0,
            seen.1
        );
        payload::verify(tag, done.data(), len)?;
        Ok(done)
    }
}

pub fn steps(done: &Completion) -> &'static str {
    if done.was_announced() {
        "two steps"
    } else {
        "one step"
    }
}
