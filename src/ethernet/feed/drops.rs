//! How many frames a line has lost, from counters that may have stopped.
//!
//! Equal rules share an entry of the card's, and Linux ends its counting when any counter leaves it
//! (`del_sw_hw_rule`), and tells nobody. Frames that still arrive give that away. Frames that find the
//! ring full do not, so after the ring has been full the count needs another witness: the port's own
//! count of drops, or the counter moving again.

use crate::ethernet::FrameQueue;

/// How often the ring is looked at while it takes a ringful. It passes for full if it is never empty then.
const LOOKS_PER_RING: u64 = 16;

/// What a line reads, in this order.
pub(super) struct Reading {
    /// The drops of all the port's rings.
    pub(super) port_drops: Option<u32>,
    /// The frames that had reached the ring. A later one is taken neither for a drop nor for one that
    /// the counter has missed, since the ring is read on both sides of the counter.
    pub(super) arrived_before: u64,
    pub(super) steered: Option<u64>,
    pub(super) arrived: u64,
}

#[derive(Debug)]
pub(super) struct Drops {
    /// It is `None` once the counter has missed a frame, or a rule has gone without it.
    counted: Option<u64>,
    /// The port's drops before the line had a rule.
    first_port_drops: Option<u32>,
    fullness: Fullness,
    /// The ring has been full since the counter was last known to work.
    is_in_doubt: bool,
    /// The port's drops that were other rings' at that time.
    known_others: Option<u32>,
    /// The same at the last reading, and the counter then.
    last_others: Option<u32>,
    last_steered: u64,
}

/// Whether a ring may have been full, which polls find out without reading ahead.
#[derive(Debug)]
struct Fullness {
    fewest_frames: u64,
    /// These two are counts of polled frames.
    last_empty_at: u64,
    next_look_at: u64,
    may_have_filled: bool,
}

impl Fullness {
    #[cold]
    #[inline(never)]
    fn look_after_poll(&mut self, ring: &FrameQueue) {
        self.look(ring.frames(), !ring.is_ready());
        self.next_look_at = ring.frames() + self.fewest_frames / LOOKS_PER_RING;
    }

    fn look(&mut self, arrived: u64, is_empty: bool) {
        self.may_have_filled |= arrived - self.last_empty_at >= self.fewest_frames;
        if is_empty {
            self.last_empty_at = arrived;
        }
    }
}

impl Drops {
    /// A full ring holds at least `fewest_frames`.
    pub(super) fn new(has_counter: bool, port_drops: Option<u32>, fewest_frames: u64) -> Self {
        Self {
            counted: has_counter.then_some(0),
            first_port_drops: port_drops,
            fullness: Fullness {
                fewest_frames,
                last_empty_at: 0,
                next_look_at: 0,
                may_have_filled: false,
            },
            is_in_doubt: false,
            known_others: port_drops,
            last_others: port_drops,
            last_steered: 0,
        }
    }

    pub(super) fn note_uncounted_rule(&mut self) {
        self.counted = None;
    }

    /// Follows each poll that has taken a frame.
    #[inline(always)]
    pub(super) fn note_poll(&mut self, ring: &FrameQueue) {
        if ring.frames() >= self.fullness.next_look_at {
            self.fullness.look_after_poll(ring);
        }
    }

    /// The line's drops, unless there may be more.
    pub(super) fn update(&mut self, ring: &FrameQueue, reading: &Reading) -> Option<u64> {
        let drops = (reading.steered.unwrap_or(0)).saturating_sub(reading.arrived);
        if let (Some(known), Some(steered)) = (self.counted, reading.steered) {
            let has_counted_all = steered >= reading.arrived_before + known;
            self.counted = has_counted_all.then_some(drops.max(known));
        }
        (self.fullness).look(reading.arrived, reading.arrived == ring.frames());
        let Some(counted) = self.counted else {
            let port_lost_none =
                reading.port_drops.is_some() && reading.port_drops == self.first_port_drops;
            return (drops == 0 && port_lost_none).then_some(0);
        };
        self.is_borne_out(counted, reading).then_some(counted)
    }

    fn is_borne_out(&mut self, counted: u64, reading: &Reading) -> bool {
        let others = (reading.port_drops).map(|all| all.wrapping_sub(counted as u32));
        // A counter that has moved since the last reading was working until then.
        if let Some(steered) = reading.steered.filter(|&it| it > self.last_steered) {
            (self.is_in_doubt, self.known_others) = (false, self.last_others);
            self.last_steered = steered;
        }
        self.last_others = others;
        self.is_in_doubt |= std::mem::take(&mut self.fullness.may_have_filled);
        if !self.is_in_doubt {
            self.known_others = others;
            return true;
        }
        // The kernel keeps the port's count for 10 ms, so it may be behind.
        (others.zip(self.known_others))
            .is_some_and(|(now, then)| now.wrapping_sub(then).cast_signed() <= 0)
    }
}
