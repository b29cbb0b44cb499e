//! UMR WQEs, which change a memory key: registration by the kernel, and memory windows.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::cqe::Syndrome;
use super::memory::Buffer;
use super::mkey::Key;
use super::wqe::{Control, DataSegment, SEGMENT, Segments, Setback, layouts, opcode};
use super::{Access, Mkey, Network, PdNumber, QpNumber, Region, Rule, Translation, Transport};

/// The longest translation table, in bytes: 64 GiB in pages of 4 KiB.
const MAX_TABLE: usize = 128 << 20;

layouts! {
    UmrControl: 48 {
        flags: u8,
        reserved: [u8; 3],
        /// The size of the translation entries, in units of 16 bytes.
        table_size: U16,
        table_offset: U16,
        mask: U64,
        table_offset_high: U32,
        reserved_too: [u8; 28],
    }

    KeyContext: 64 {
        status: u8,
        ordering: u8,
        rights: u8,
        version: u8,
        qp_and_variant: U32,
        reserved: U32,
        flags_and_pd: U32,
        start: U64,
        len: U64,
        reserved_too: [u8; 27],
        page_shift: u8,
        padding: U32,
    }
}

impl UmrControl {
    const ONLY_IF_BOUND_HERE: u8 = 1 << 3;
    const HAS_OFFSET: u8 = 1 << 4;
    const ONLY_IF_FREE: u8 = 1 << 5;
    const ONLY_IF_IN_USE: u8 = 1 << 6;
    const INLINE: u8 = 1 << 7;

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn table_offset(&self) -> usize {
        let units =
            (self.table_offset_high.get() as usize) << 16 | usize::from(self.table_offset.get());
        if self.has(Self::HAS_OFFSET) {
            units * SEGMENT
        } else {
            0
        }
    }
}

/// The bits of the mask, each of which says that a field changes.
mod field {
    pub const LEN: u32 = 0;
    pub const PAGE_SIZE: u32 = 1;
    pub const START: u32 = 6;
    pub const PD: u32 = 7;
    pub const REMOTE_INVALIDATE: u32 = 8;
    pub const VARIANT: u32 = 13;
    pub const QP: u32 = 14;
    pub const FREE: u32 = 29;
}

/// Each right, with its bit in the mask and its bit in the key context.
const RIGHTS: [(Access, u32, u8); 4] = [
    (Access::LOCAL_WRITE, 18, 3),
    (Access::REMOTE_READ, 19, 4),
    (Access::REMOTE_WRITE, 20, 5),
    (Access::REMOTE_ATOMIC, 21, 6),
];

/// Overwrites part of a list, which grows as needed.
fn splice<T: FromBytes + Copy>(
    list: &mut Vec<T>,
    at: usize,
    entries: impl ExactSizeIterator<Item = T>,
) {
    if list.len() < at + entries.len() {
        list.resize(at + entries.len(), T::new_zeroed());
    }
    list[at..]
        .iter_mut()
        .zip(entries)
        .for_each(|(slot, entry)| *slot = entry);
}

impl Key {
    fn set_table(&mut self, offset: usize, table: &[u8]) -> Option<()> {
        match &mut self.config.translation {
            _ if table.is_empty() => {}
            _ if offset + table.len() > MAX_TABLE => return None,
            Translation::Direct(Region::Pages { pages, .. }) => {
                let entries = <[U64]>::ref_from_bytes(table).ok()?;
                splice(
                    pages,
                    offset / size_of::<U64>(),
                    entries.iter().map(|entry| entry.get()),
                );
            }
            Translation::Indirect => {
                let entries = <[DataSegment]>::ref_from_bytes(table).ok()?;
                splice(&mut self.pieces, offset / SEGMENT, entries.iter().copied());
            }
            Translation::Direct(Region::Range { .. }) | Translation::Physical => return None,
        }
        Some(())
    }

    fn set_fields(&mut self, mask: u64, context: &KeyContext) {
        let changes = |bit: u32| mask >> bit & 1 != 0;
        let config = &mut self.config;
        if changes(field::LEN) {
            config.len = Some(context.len.get());
        }
        if changes(field::START) {
            config.start = context.start.get();
        }
        if changes(field::PD) {
            config.pd = PdNumber(context.flags_and_pd.get() & 0xff_ffff);
        }
        if changes(field::REMOTE_INVALIDATE) {
            config.invalidate = context.flags_and_pd.get() & 1 << 24 != 0;
        }
        if changes(field::VARIANT) {
            config.variant = context.qp_and_variant.get() as u8;
        }
        if changes(field::QP) {
            self.bound_to =
                Some(QpNumber(context.qp_and_variant.get() >> 8)).filter(|qp| qp.0 != 0xff_ffff);
        }
        if changes(field::FREE) {
            config.free = context.status & 1 << 6 != 0;
        }
        for (right, mask_bit, context_bit) in RIGHTS {
            if changes(mask_bit) {
                config
                    .access
                    .set(right, context.rights >> context_bit & 1 != 0);
            }
        }
        if let Translation::Direct(Region::Pages {
            page_shift, offset, ..
        }) = &mut config.translation
        {
            if changes(field::PAGE_SIZE) {
                *page_shift = context.page_shift & 0x3f;
            }
            if changes(field::PAGE_SIZE) || changes(field::START) {
                *offset = config.start & !(u64::MAX << (*page_shift & 0x3f));
            }
        }
    }
}

impl Network {
    pub(super) fn run_umr(
        &mut self,
        qp: QpNumber,
        control: &Control,
        mut segments: Segments,
    ) -> Result<(), Setback> {
        let umr: &UmrControl = segments.take("UMR control segment")?;
        let context: &KeyContext = segments.take("key context")?;
        let by = self.accessor(qp);
        let table_size = usize::from(umr.table_size.get()) * SEGMENT;
        let table = if umr.has(UmrControl::INLINE) {
            segments
                .take_bytes(table_size, "translation entries")?
                .to_vec()
        } else {
            let mut source = Buffer::source();
            self.gather(by, segments, &mut source)?;
            if source.len() < table_size {
                return Err(Syndrome::LocalLength.into());
            }
            let mut table = vec![0; table_size];
            source.read(&mut table);
            table
        };

        let index = Mkey(control.immediate.get()).index();
        let key = self.keys.on(by.card, index).map_err(|_| Syndrome::Bind)?;
        let privileged = self.qps[qp].config.transport == Transport::Umr;
        // A key that is bound to no queue pair passes: libmlx5 invalidates indirect keys that way.
        let bound_elsewhere = key.bound_to.is_some_and(|bound| bound != qp);
        let refused = !key.config.umr
            || !privileged && key.config.pd != by.pd
            || umr.has(UmrControl::ONLY_IF_FREE) && !key.config.free
            || umr.has(UmrControl::ONLY_IF_IN_USE) && key.config.free
            || umr.has(UmrControl::ONLY_IF_BOUND_HERE) && bound_elsewhere;
        if refused {
            return Err(Syndrome::Bind.into());
        }
        let key = &mut self.keys[index];
        key.set_table(umr.table_offset(), &table)
            .ok_or(Syndrome::Bind)?;
        key.set_fields(umr.mask.get(), context);
        if !privileged && key.config.translation == Translation::Indirect && !key.config.free {
            let next = control.index.get().wrapping_add(control.blocks());
            self.qps[qp].progress.after_bind = Some(next);
        }
        Ok(())
    }

    /// A real card may start an unfenced request before the bind ahead of it has taken effect. This one
    /// never does, so it reports the request instead. libmlx5 and Linux both fence it.
    pub(super) fn check_fence(&mut self, qp: QpNumber, control: &Control) {
        const FENCE_MODE: u8 = 0xe0;
        /// The small fence alone, with strong ordering, and with the ordinary fence.
        const WAITS_FOR_UMR: [u8; 3] = [0x20, 0x60, 0x80];
        let (queue, index) = (&mut self.qps[qp], control.index.get());
        let follows_bind = queue.progress.after_bind.take_if(|next| *next == index);
        if follows_bind.is_some()
            && control.opcode != opcode::NOP
            && !WAITS_FOR_UMR.contains(&(control.flags & FENCE_MODE))
        {
            let (card, flags) = (queue.card, control.flags);
            let detail = format!("queue {:#x}, WQE {index}: its flags are {flags:#04x}", qp.0);
            self.violate(card, Rule::BindFence, detail);
        }
    }
}
