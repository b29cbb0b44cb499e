//! What the sides of a single call have in common: sizes, arguments, queues and the way to run them.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;

use crate::card::Card;
use crate::meter::Meter;

/// The requests in one run of a loop. A request's id is its place in the run.
pub const ROUND: u64 = 128;
pub const BATCH: u64 = 16;
/// The frames in one call.
pub const BURST: u64 = 32;
pub const TAG_ROUND: u64 = 64;
pub const TAGS: u32 = 127;
/// With many QPs, one in this many posts.
pub const SPREAD: u64 = 7;
pub const MESSAGE: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Safe,
    Raw,
    /// The safe API, with an `lfence` for each CQE.
    Fenced,
    Libmlx5,
}

impl Column {
    pub fn name(self) -> &'static str {
        match self {
            Self::Safe => "safe",
            Self::Raw => "raw",
            Self::Libmlx5 => "libmlx5",
            Self::Fenced => "safe_with_lfence",
        }
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Safe | Self::Raw)
    }
}

/// The atomic field keeps the compiler from assuming that any of these stays the same, so our loops
/// load their arguments for each request, as the C loops do.
#[repr(C)]
pub struct Arguments {
    pub address: u64,
    pub remote_address: u64,
    pub tag: u64,
    pub mask: u64,
    /// The sum of all that the polls have read.
    pub sum: AtomicU64,
    pub local_key: u32,
    pub remote_key: u32,
    pub len: u32,
    pub inline_len: u32,
    pub payload: [u8; 64],
}

impl Arguments {
    /// All but the local memory.
    pub fn new(shape: &Shape) -> Self {
        Self {
            address: 0,
            remote_address: 0x7f00_1122_3000,
            tag: 0x1234_5678_0000_0000,
            mask: !0,
            sum: AtomicU64::new(0),
            local_key: 0,
            remote_key: 0x44_5566,
            len: MESSAGE,
            inline_len: shape.inline_len,
            payload: std::array::from_fn(|at| at as u8 + 1),
        }
    }

    #[inline(always)]
    pub fn add(&self, value: u64) {
        let sum = self.sum.load(Ordering::Relaxed);
        self.sum.store(sum.wrapping_add(value), Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Receives {
    Own,
    Shared,
    Tagged,
    /// Tagged, and each send comes back as a message.
    Endpoint,
}

/// On Ethernet the QPs are raw packet ones.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Link {
    InfiniBand,
    Ethernet,
    /// The card demands a frame's first 18 bytes in the WQE.
    EthernetInlineHeader,
}

/// The queues that a row needs. All of them complete on one CQ.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub receives: Receives,
    pub queue_pairs: u32,
    pub depth: u32,
    pub inline_len: u32,
    pub link: Link,
    /// A `SharedSender`, or a libmlx5 QP with its locks.
    pub shared_sender: bool,
}

impl Shape {
    pub const PLAIN: Self = Self {
        receives: Receives::Own,
        queue_pairs: 1,
        depth: ROUND as u32,
        inline_len: 8,
        link: Link::InfiniBand,
        shared_sender: false,
    };

    pub const fn receiving(receives: Receives) -> Self {
        Self {
            receives,
            ..Self::PLAIN
        }
    }

    pub const fn on(link: Link) -> Self {
        Self {
            link,
            ..Self::PLAIN
        }
    }

    pub const fn inline(inline_len: u32) -> Self {
        Self {
            inline_len,
            ..Self::PLAIN
        }
    }
}

/// One run of a loop of inline sends.
pub type Poster<'a> = Box<dyn FnMut() + Send + 'a>;

/// One implementation's queues, with the card that serves them.
pub trait Fixture: Send {
    /// Runs the loop of that name once, and gives the meter's reading.
    fn run(&mut self, name: &str, meter: Meter) -> Result<u64>;

    /// What two threads run at once.
    fn posters(&mut self) -> Result<[Poster<'_>; 2]>;

    fn card(&mut self) -> &mut Card;

    /// The sum of all that the polls have read.
    fn sum(&self) -> u64;

    fn check_results(&mut self) -> Result<()> {
        let sum = self.sum();
        self.card().check_results(sum)
    }
}
