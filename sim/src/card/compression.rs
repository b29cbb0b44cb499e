//! CQE compression, in the basic layout.
//!
//! A real card compresses when completions come faster than the bus takes them. This one does when
//! frames reach a queue back to back: it holds their completions until the network has nothing else
//! to do, and writes those that differ only in what a mini-CQE carries as one session. A lone
//! completion stays whole.
//!
//! A session of `n` completions takes `n` slots. The first holds the title, and mini-CQEs lie eight
//! to a slot at 1, 8, 16 and so on from there. The card does not write the other slots.
//!
//! A session never crosses the end of the ring. DPDK's vector routine would run off its arrays there,
//! so real cards cannot be doing it.

use std::collections::BTreeMap;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::cqe::Completion;
use super::error::{CommandError, Result};
use super::{CardId, CqFailure, CqNumber, CqeSize, EthernetFeatures, Network};

/// The most completions in a session.
pub const MAX_COMPRESSED: u16 = 64;

const MINIS_IN_A_SLOT: usize = 8;
/// In a title's last byte.
const COMPRESSED: u8 = 0x0c;

/// What a mini-CQE carries before its byte count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MiniCqeFormat {
    /// The RSS hash.
    Hash,
    /// The checksum, and two spare bytes.
    Checksum,
    /// The checksum, and the first stride.
    ChecksumAndStride,
}

#[derive(Default)]
pub(super) struct Compression {
    formats: BTreeMap<CqNumber, MiniCqeFormat>,
    held: BTreeMap<CqNumber, Vec<Completion>>,
}

impl Compression {
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }
}

impl Completion {
    /// All that a session's completions take from its title. The stamp is left out: it is lost.
    fn shared_fields(&self) -> impl PartialEq {
        let cqe = &self.cqe;
        (
            (self.frame_queue, self.wqe_id(), cqe.opcode_and_qp),
            (cqe.hash_type, cqe.verdicts, cqe.header_types),
            self.vlan(),
        )
    }

    fn mini(&self, format: MiniCqeFormat, garbage: &mut [u8; 8]) {
        let cqe = &self.cqe;
        match format {
            MiniCqeFormat::Hash => garbage[..4].copy_from_slice(&cqe.head[12..]),
            _ => garbage[..2].copy_from_slice(cqe.checksum.as_bytes()),
        }
        if format == MiniCqeFormat::ChecksumAndStride {
            garbage[2..4].copy_from_slice(cqe.wqe_counter.as_bytes());
        }
        garbage[4..].copy_from_slice(cqe.byte_count.as_bytes());
    }
}

impl EthernetFeatures {
    /// Whether the card compresses entries of this size into this format.
    pub(crate) fn compresses(self, size: CqeSize, format: MiniCqeFormat) -> bool {
        let mut needed = Self::COMPRESSION;
        needed.set(Self::COMPRESSION_128, size == CqeSize::Bytes128);
        needed.set(
            Self::STRIDE_INDEX,
            format == MiniCqeFormat::ChecksumAndStride,
        );
        self.contains(needed)
    }
}

impl Network {
    /// Checks that a card could [`compress`](Self::compress) such a completion queue.
    pub fn check_compression(
        &self,
        card: CardId,
        size: CqeSize,
        format: MiniCqeFormat,
    ) -> Result<()> {
        if self.profile(card)?.ethernet().compresses(size, format) {
            Ok(())
        } else {
            Err(CommandError::Unsupported("this kind of CQE compression"))
        }
    }

    /// Lets a new completion queue compress the completions of frames.
    pub fn compress(&mut self, cq: CqNumber, format: MiniCqeFormat) {
        self.compression.formats.insert(cq, format);
    }

    pub(super) fn forget_compression(&mut self, cq: CqNumber) {
        self.compression.formats.remove(&cq);
        self.compression.held.remove(&cq);
    }

    /// Keeps a frame's completion for a session. Any other comes back, after all that were held.
    pub(super) fn hold(&mut self, cq: CqNumber, completion: Completion) -> Option<Completion> {
        if !self.compression.formats.contains_key(&cq) {
            return Some(completion);
        }
        let joins = self.compression.held.get(&cq).is_some_and(|held| {
            held.len() < MAX_COMPRESSED.into()
                && held[0].shared_fields() == completion.shared_fields()
        });
        if !joins {
            self.write_held_frames(cq);
        }
        if completion.frame_queue.is_none() {
            return Some(completion);
        }
        self.compression
            .held
            .entry(cq)
            .or_default()
            .push(completion);
        None
    }

    /// Writes all that is held, and says whether there was anything.
    pub(super) fn write_sessions(&mut self) -> bool {
        let any = !self.compression.is_idle();
        while let Some((&cq, _)) = self.compression.held.first_key_value() {
            self.write_held_frames(cq);
        }
        any
    }

    fn write_held_frames(&mut self, cq: CqNumber) {
        let held = self.compression.held.remove(&cq).unwrap_or_default();
        let mut rest = held.as_slice();
        while !rest.is_empty() {
            // Without room, one whole entry follows, and overruns the queue as it would uncompressed.
            let count = rest.len().min(self.free_run(cq) as usize).max(1);
            let session;
            (session, rest) = rest.split_at(count);
            match session {
                [whole] => self.complete_now(cq, whole.clone()),
                _ => self.write_session(cq, session),
            }
        }
    }

    fn write_session(&mut self, cq: CqNumber, session: &[Completion]) {
        let count = session.len() as u32;
        let format = self.compression.formats[&cq];
        for (array, completions) in session.chunks(MINIS_IN_A_SLOT).enumerate() {
            let mut slot = self.garbage.block();
            for (completion, mini) in completions.iter().zip(slot.as_chunks_mut().0) {
                completion.mini(format, mini);
            }
            if !self.write_ahead(cq, (array * MINIS_IN_A_SLOT).max(1) as u32, &slot) {
                return self.fail_cq(cq, CqFailure::Access);
            }
        }
        // The title goes last: software looks at no other slot's owner bit.
        let mut title = session[0].clone();
        title.cqe.byte_count = U32::new(count);
        title.cqe.kind_and_owner |= COMPRESSED;
        self.complete_now(cq, title);
        self.skip_slots(cq, count - 1);
    }
}
