//! Buffers whose every access by the card can be told, and the messages that fill them.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use memmap2::MmapMut;
use mlx5_direct::sim::Card;
use mlx5_direct::{Buffer, Held};
use nix::sys::mman::{MsFlags, msync};

pub const BUFFERS: usize = 96;
/// Two packets at the simulation's MTU.
pub const BUFFER_SIZE: usize = 512;

/// What a buffer holds while no request has it. No message has this byte, so the card can neither
/// read nor write such a buffer unnoticed.
pub const POISON: [u8; BUFFER_SIZE] = [0xdd; BUFFER_SIZE];

/// A region has a part that holds only this, a part for writes, and a word for atomics.
pub const CONSTANT: [u8; BUFFER_SIZE] = [0x52; BUFFER_SIZE];
pub const SCRATCH_AT: usize = BUFFER_SIZE;
pub const COUNTER_AT: usize = 2 * BUFFER_SIZE;
pub const REGION_SIZE: usize = COUNTER_AT + 8;

/// Every message starts with a tag header or a link header, which a receiver may not be shown.
pub const HEADER: usize = 16;
pub const SHORTEST_MESSAGE: usize = HEADER + 8;

static NOISE: [u8; 2 * BUFFER_SIZE] = {
    let (mut noise, mut at) = ([0; _], 0);
    while at < noise.len() {
        noise[at] = ((at as u64 * at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as u8;
        at += 1;
    }
    noise
};

/// A message that ends with its own number.
pub fn message(header: [u8; HEADER], number: usize, len: usize) -> Vec<u8> {
    let noise = &NOISE[number % BUFFER_SIZE..][..len - HEADER - 2];
    [&header, noise, &[(number >> 7) as u8, number as u8 & 0x7f]].concat()
}

pub fn number_of(message: &[u8]) -> Option<usize> {
    let &[high, low] = message.last_chunk()?;
    Some(usize::from(high) << 7 | usize::from(low))
}

/// Names a buffer by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BufferId(usize);

impl BufferId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr().addr())
    }

    /// The buffers of `memory`, which is dropped.
    pub fn all_in(memory: Held) -> Vec<Self> {
        match memory {
            Held::Buffer(buffer) => vec![Self::of(&buffer)],
            Held::Frozen(frozen) => vec![Self::of(&frozen)],
            Held::List(mut list) => list.drain().flat_map(Self::all_in).collect(),
            _ => Vec::new(),
        }
    }
}

pub fn poisoned(mut buffer: Buffer) -> Buffer {
    buffer.set(&POISON).expect("a whole buffer");
    buffer
}

pub fn check_poison(buffer: &Buffer) {
    assert!(
        **buffer == POISON,
        "the card wrote to a buffer that had come back"
    );
}

/// A caller's memory, which objects to being freed while the card can reach it.
pub struct Watched(MmapMut, Card);

impl Watched {
    pub fn new(len: usize, card: &Card) -> Self {
        Self(MmapMut::map_anon(len).expect("memory"), card.clone())
    }
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let start = self.0.as_ptr().addr();
        assert!(
            !self.1.is_pinned(start..start + self.0.len()),
            "memory was freed while the card could reach it"
        );
    }
}

/// Checks that every queue which the card knows still has its memory.
pub fn check_rings_are_mapped(card: &Card) {
    for queue in [card.qps(), card.srqs(), card.cqs()].concat() {
        let rings = [queue.ring, queue.send_ring].into_iter().flatten();
        // Rings that share a mapping are freed together, and the first starts on a page.
        let Some(start) = rings.map(|ring| ring.address).min() else {
            continue;
        };
        let start = NonNull::new(ptr::without_provenance_mut(start)).expect("an address");
        // SAFETY: an asynchronous msync only looks the range up.
        let mapped = unsafe { msync(start, 1, MsFlags::MS_ASYNC) };
        assert_eq!(mapped, Ok(()), "the card still has {queue:?}");
    }
}
