//! What a test can learn of a card's objects.

/// A ring in the program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// Its first byte.
    pub address: usize,
    /// Its number of entries; for a send queue, of 64-byte blocks.
    pub entries: usize,
    /// The size of an entry in bytes.
    pub stride: usize,
}

impl Ring {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.entries * self.stride
    }
}

/// The memory of a QP, SRQ or CQ, as the command that created it declared it.
///
/// The addresses are good until the queue is destroyed, and their provenance is exposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueMemory {
    /// The number by which the card knows the queue.
    pub number: u32,
    /// The index that its completions carry, where it has one.
    pub user_index: Option<u32>,
    /// A CQ's or SRQ's ring, or a QP's own receive ring.
    pub ring: Option<Ring>,
    /// A QP's send ring.
    pub send_ring: Option<Ring>,
    /// The eight bytes of its doorbell record. An XRC target has none.
    pub record: Option<usize>,
    /// Its 4 KiB UAR page, in a mapping of the card's own that shares its bytes with the program's.
    pub uar: Option<usize>,
}

/// How many kernel objects are alive. Completion channels are left out: each is just a descriptor of the program's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveObjects {
    /// Open uverbs files.
    pub files: usize,
    /// UARs that were allocated by ioctl.
    pub uars: usize,
    /// Protection domains.
    pub pds: usize,
    /// Memory regions.
    pub mrs: usize,
    /// Memory windows.
    pub windows: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Shared receive queues.
    pub srqs: usize,
    /// QP handles, opened ones included.
    pub qps: usize,
    /// Address handles.
    pub ahs: usize,
    /// XRC domain handles.
    pub xrcds: usize,
    /// Flow rules.
    pub flows: usize,
    /// Receive work queues.
    pub wqs: usize,
    /// Indirection tables.
    pub indirection_tables: usize,
    /// Counter sets.
    pub counters: usize,
    /// rdma_cm ids. Only the fabric counts them.
    pub cm_ids: usize,
}
