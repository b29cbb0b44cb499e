//! Counters of the frames that match a flow entry.

use super::error::Result;
use super::{CardId, FlowCounterId, Network};

/// The most counters on a card.
pub const MAX_FLOW_COUNTERS: u16 = u16::MAX;

/// What a flow counter has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCount {
    /// Frames, whether or not they found a buffer.
    pub frames: u64,
    /// Their bytes, with each one's check sequence.
    pub bytes: u64,
}

impl Network {
    /// Allocates a flow counter.
    pub fn alloc_flow_counter(&mut self, card: CardId) -> Result<FlowCounterId> {
        self.cards.get(card)?;
        let counters = &mut self.steering.counters;
        counters.insert(card, MAX_FLOW_COUNTERS.into(), FlowCount::default())
    }

    /// A flow counter's counts, to read or to clear.
    pub fn flow_count(&mut self, counter: FlowCounterId) -> Result<&mut FlowCount> {
        self.steering.counters.get_mut(counter)
    }

    /// Frees a flow counter that no entry uses.
    pub fn dealloc_flow_counter(&mut self, counter: FlowCounterId) -> Result<()> {
        self.steering.counters.remove(counter).map(drop)
    }

    pub(super) fn count_frame(&mut self, counters: &[FlowCounterId], frame: &[u8]) {
        const CHECK_SEQUENCE: u64 = 4;
        for &counter in counters {
            let count = &mut self.steering.counters[counter];
            count.frames += 1;
            count.bytes += frame.len() as u64 + CHECK_SEQUENCE;
        }
    }
}
