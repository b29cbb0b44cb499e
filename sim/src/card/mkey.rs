//! Memory keys: who may reach which bytes, and where those are.

use super::cqe::Syndrome;
use super::error::{Result, require};
use super::memory::{Buffer, Unpinned};
use super::wqe::{DataSegment, Piece, Segments, Setback};
use super::{Access, CardId, Mkey, MkeyConfig, Network, PdNumber, QpNumber, Region, Translation};

/// How many indirect keys may stand between a request and its memory.
const MAX_INDIRECTION: u8 = 4;

/// What a key in physical mode covers.
const ALL_ADDRESSES: Region = Region::Range {
    address: 0,
    len: u64::MAX,
};

pub(super) struct Key {
    pub config: MkeyConfig,
    /// The pieces of an indirect key, in order.
    pub pieces: Vec<DataSegment>,
    /// The only queue pair through which it may be used.
    pub bound_to: Option<QpNumber>,
}

/// On whose behalf memory is reached.
#[derive(Clone, Copy)]
pub(super) struct Accessor {
    pub card: CardId,
    pub pd: PdNumber,
    pub qp: QpNumber,
}

/// A range of a memory key.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub key: Mkey,
    pub address: u64,
    pub len: u64,
}

enum Denied {
    ByKey,
    Unpinned(Unpinned),
}

impl Mkey {
    pub(super) fn index(self) -> u32 {
        self.0 >> 8
    }
}

impl Network {
    /// Creates a memory key.
    pub fn create_mkey(&mut self, card: CardId, config: MkeyConfig) -> Result<Mkey> {
        let limit = self.profile(card)?.limits.memory_keys;
        if !config.free {
            self.pds.on(card, config.pd)?;
            require(
                config
                    .len
                    .is_none_or(|len| config.start.checked_add(len).is_some()),
                "key wraps the address space",
            )?;
        }
        let variant = config.variant;
        let index = self.keys.insert(
            card,
            limit,
            Key {
                config,
                pieces: Vec::new(),
                bound_to: None,
            },
        )?;
        Ok(Mkey(index << 8 | u32::from(variant)))
    }

    /// Destroys a memory key. Its low byte is ignored.
    pub fn destroy_mkey(&mut self, key: Mkey) -> Result<()> {
        self.keys.remove(key.index()).map(drop)
    }

    fn usable_key(&self, by: Accessor, name: Mkey) -> Option<&Key> {
        let Ok(key) = self.keys.on(by.card, name.index()) else {
            return None;
        };
        let config = &key.config;
        let usable = !config.free && config.variant == name.0 as u8 && config.pd.0 == by.pd.0;
        if usable && (key.bound_to.is_none() || key.bound_to == Some(by.qp)) {
            Some(key)
        } else {
            None
        }
    }

    /// Frees a key at a peer's request, and says whether it could.
    pub(super) fn invalidate(&mut self, by: Accessor, name: Mkey) -> bool {
        let allowed = self.can_invalidate(by, name);
        if allowed {
            self.keys[name.index()].config.free = true;
        }
        allowed
    }

    pub(super) fn can_invalidate(&self, by: Accessor, name: Mkey) -> bool {
        self.usable_key(by, name)
            .is_some_and(|key| key.config.invalidate)
    }

    /// Appends the bytes of `span` to `buffer`, and says whether its key allows that.
    pub(super) fn reach(
        &mut self,
        by: Accessor,
        span: Span,
        rights: Access,
        buffer: &mut Buffer,
    ) -> bool {
        match self.translate(by, span, rights, buffer, 0) {
            Ok(()) => true,
            Err(Denied::ByKey) => false,
            Err(Denied::Unpinned(at)) => self
                .pinned(by.card, "registered memory", Err::<(), _>(at))
                .is_some(),
        }
    }

    fn translate(
        &self,
        by: Accessor,
        span: Span,
        rights: Access,
        buffer: &mut Buffer,
        depth: u8,
    ) -> std::result::Result<(), Denied> {
        let Some(key) = self.usable_key(by, span.key) else {
            return Err(Denied::ByKey);
        };
        let config = &key.config;
        let at = span.address.wrapping_sub(config.start);
        let within = match config.len {
            Some(len) => span.address >= config.start && at <= len && span.len <= len - at,
            None => true,
        };
        if !within || !config.access.contains(rights) {
            return Err(Denied::ByKey);
        }
        let dma = &self.cards[by.card].dma;
        match &config.translation {
            Translation::Direct(region) => dma
                .map(region, at, span.len, buffer)
                .map_err(Denied::Unpinned),
            Translation::Physical => dma
                .map(&ALL_ADDRESSES, span.address, span.len, buffer)
                .map_err(Denied::Unpinned),
            Translation::Indirect if depth == MAX_INDIRECTION => Err(Denied::ByKey),
            Translation::Indirect => {
                // A window grants remote rights of its own, but never writes to read-only memory.
                let writes = rights.intersects(!Access::REMOTE_READ);
                let rights = if writes {
                    Access::LOCAL_WRITE
                } else {
                    Access::empty()
                };
                let (mut skip, mut left) = (at, span.len);
                for piece in &key.pieces {
                    let size = u64::from(piece.byte_count.get());
                    let len = left.min(size.saturating_sub(skip));
                    if len > 0 {
                        let inner = Span {
                            key: piece.key(),
                            address: piece.address.get().wrapping_add(skip),
                            len,
                        };
                        self.translate(by, inner, rights, buffer, depth + 1)?;
                    }
                    skip = skip.saturating_sub(size);
                    left -= len;
                }
                if left == 0 {
                    Ok(())
                } else {
                    Err(Denied::ByKey)
                }
            }
        }
    }

    /// Appends one element of a gather list to a message.
    pub(super) fn gather_piece<'a>(
        &mut self,
        by: Accessor,
        piece: Piece<'a>,
        message: &mut Buffer<'a>,
    ) -> std::result::Result<(), Syndrome> {
        let segment = match piece {
            Piece::Pointer(segment) => segment,
            Piece::Inline(bytes) => {
                message.push(bytes);
                return Ok(());
            }
        };
        let span = Span {
            key: segment.key(),
            address: segment.address.get(),
            len: segment.len(),
        };
        if message.len() as u64 + span.len > self.max_message(by.card) {
            return Err(Syndrome::LocalLength);
        }
        if self.reach(by, span, Access::empty(), message) {
            Ok(())
        } else {
            Err(Syndrome::LocalProtection)
        }
    }

    /// Appends the rest of a WQE, its gather list, to a message.
    pub(super) fn gather<'a>(
        &mut self,
        by: Accessor,
        mut segments: Segments<'a>,
        message: &mut Buffer<'a>,
    ) -> std::result::Result<(), Setback> {
        while let Some(piece) = segments.next_piece()? {
            self.gather_piece(by, piece, message)?;
        }
        Ok(())
    }

    /// The first `len` bytes of a scatter list. As on a real card, the rest of it is not checked.
    pub(super) fn scatter(
        &mut self,
        by: Accessor,
        list: &[DataSegment],
        len: usize,
    ) -> std::result::Result<Buffer<'static>, Syndrome> {
        self.scatter_part(by, list, 0, len)
    }

    pub(super) fn max_message(&self, card: CardId) -> u64 {
        1 << self.cards[card].profile.limits.log_message_size.min(31)
    }
}
