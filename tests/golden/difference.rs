//! Where the driver departs from libmlx5 on purpose. HARDWARE.md has the same list.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    /// A data segment of length zero means 2 GiB to the card. libmlx5 leaves such segments out of
    /// a QP's receives but not of an SRQ's, where a message could then overrun the buffer.
    EmptySrqSegmentLeftOut,
    /// The card masks only the message's tag, so an entry whose tag has bits outside its mask could
    /// never match. The driver clears those bits.
    TagMaskedFirst,
    /// Only a removal's completion says whether a message matched first, and so whose the buffer
    /// is. A sync's completion carries the card's count, and every request has a completion.
    RemovalAndSyncSignalled,
    /// A sync without a count does nothing, so the driver has no way to post one.
    SyncCarriesCount,
    /// libmlx5 makes room in each slot for memory-window requests, which the driver does not have,
    /// and for inline data on atomics, which cannot have any. The driver's places are never larger, it
    /// grants what its own slots hold, and it takes some sizes that libmlx5 refuses.
    TighterSendRing,
    /// A send ring has a place more than its depth, for a flush's no-op. That doubles a ring which
    /// was exactly full.
    SparePlace,
    /// A send queue or an SRQ takes as many requests as were asked for, and not as many as its ring
    /// could hold, since each is budgeted a place in the CQ.
    ExactDepth,
    /// libmlx5 checks a send list only against the WQE size. The driver also keeps to the device's
    /// `max_sge`, and refuses more by name.
    SegmentsWithinDeviceLimit,
    /// libmlx5 can grant inline room that makes a WQE 64 units long, which its six-bit size field
    /// cannot say. The driver refuses.
    WqeWithinSizeField,
    /// libmlx5 makes an InfiniBand address handle without the kernel, so any GID index goes. The
    /// driver refuses an empty entry by name.
    SourceGidMustExist,
    /// libmlx5 doubles an SRQ's ring to park entries after on-demand paging faults. The driver pins
    /// all memory, so it has none.
    NoSrqWaitList,
}
