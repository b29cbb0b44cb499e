//! Rules that a driver can break.

use std::fmt;

use super::CardId;

/// A rule of the card's interface that software broke. Real cards seldom say which.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The card that noticed.
    pub card: CardId,
    /// The rule.
    pub rule: Rule,
    /// The queue, and the values that were found and expected.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {}: {}: {}", self.card.0, self.rule, self.detail)
    }
}

impl std::error::Error for Violation {}

macro_rules! rules {
    ($($name:ident => $text:literal,)*) => {
        /// The rules that the card checks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $(#[doc = concat!("The rule that ", $text, ".")] $name,)*
        }

        impl fmt::Display for Rule {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $text,)*
                })
            }
        }
    };
}

rules! {
    ControlIndex => "a WQE carries the index at which it was posted",
    ControlQpNumber => "a WQE carries the number of its own queue",
    WqeSize => "a WQE's size covers its segments and fits the queue",
    Opcode => "a WQE's opcode suits its queue",
    Segment => "a WQE's segments are well formed",
    SendBeforeReady => "a queue is ready to send before its doorbell rings",
    DoorbellBeforeRecord => "the doorbell record is written before the doorbell",
    DoorbellTarget => "a doorbell names a queue of its own UAR page",
    DoorbellWidth => "a doorbell is an aligned store of 64 bits to a register",
    BlueFlameContents => "a doorbell or BlueFlame burst repeats the WQE in the ring",
    BlueFlameOrder => "a BlueFlame burst ascends through whole 64-byte blocks",
    BlueFlameHalves => "bursts alternate between the halves of a register",
    RingOverrun => "a doorbell record never runs more than a ring ahead of the card",
    CqOverrun => "a completion queue has room for every completion",
    CqConsumerIndex => "a completion queue's consumer index never passes the card's",
    CqArm => "arming repeats the record and carries the current sequence number",
    UnpinnedMemory => "the card is only pointed at pinned memory",
    SrqChain => "a shared receive queue's links lead to free entries of its ring",
    TagChain => "a tag list operation names a fitting entry of the list",
    TagCount => "software reports no more unexpected messages than it was given",
    TagBuffers => "a tag-matching queue is given at least 33 untagged buffers",
    InlineHeader => "an Ethernet WQE inlines the headers that the card demands",
    BindFence => "the request after a memory window's bind carries the small fence",
}
