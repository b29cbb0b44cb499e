//! What the card does between a program's turns, and what it demands of them. Both sides of a row
//! get the same traffic.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use mlx5_direct::Datagram;

use super::program::{REMOTE_ADDRESS, REMOTE_KEY, REMOTE_SRQ, RUN, Setup, first_word, stamp};
use crate::card::{number, opcode};
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport, Wqe};
use crate::workload::BURST;

/// The messages that arrive before each turn, spread evenly over the QPs, in a random order.
const ARRIVALS: usize = 64;

/// One turn of a program. It gives the program's sum so far.
pub type Turn<'a> = &'a mut dyn FnMut() -> u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// The program adds each message's length and first word to its sum, and posts a receive.
    Messages,
    /// As `Messages`, and it sends each one back.
    Echoes,
    /// It adds each write's length and immediate data.
    WritesWithImmediate,
    /// In each turn it gives each QP a run of requests with this opcode, numbered in their first
    /// words. It adds one for each that has finished, or the first word of what it fetched.
    Requests(u8),
    /// As `Requests` of sends, but every QP gets the same messages.
    Copies,
    /// As `Requests` of writes, but a first word is the write's place in its run, so that a run's
    /// memory can be used again as it is. The cost is that of a whole run.
    WriteRuns,
}

impl Traffic {
    pub fn play(self, probe: &mut Probe, setup: &Setup, card: StandIn, turn: Turn) -> Result<()> {
        match self {
            Self::Requests(opcode) => self.serve(opcode, probe, setup, card, turn),
            Self::Copies => self.serve(opcode::SEND, probe, setup, card, turn),
            Self::WriteRuns => self.serve(opcode::WRITE, probe, setup, card, turn),
            _ => self.arrive(probe, setup, card, turn),
        }
    }

    fn arrive(self, probe: &mut Probe, setup: &Setup, mut card: StandIn, turn: Turn) -> Result<()> {
        let qps = setup.qps as usize;
        let header = usize::from(setup.transport == Transport::Ud) * Datagram::HEADER_BYTES;
        let mut unanswered = vec![VecDeque::new(); qps];
        let (mut sum, mut word, mut lagging) = (0, 0, 0);
        if self == Self::Echoes {
            // A lean server signals one reply in 64, which on each of 8 QPs is one in 8 rounds.
            probe.count_rounds(8);
        }
        while probe.next_round(ARRIVALS as u64) {
            let mut order: Vec<_> = (0..ARRIVALS).map(|at| at % qps).collect();
            card.shuffle(&mut order);
            for qp in order {
                word += 1;
                let mut message: Vec<_> = (0..setup.len).map(|at| (at + word) as u8).collect();
                stamp(&mut message[header..], word.into());
                sum += (message.len() - header) as u64 + u64::from(word);
                match self {
                    Self::WritesWithImmediate => card.deliver_write(qp, setup.len, word)?,
                    _ => card.deliver(qp, &message)?,
                }
                if self == Self::Echoes {
                    unanswered[qp].push_back(message);
                }
            }
            ensure!(probe.measure(&mut *turn) == sum, "wrong sum of messages");
            card.check_polled()?;
            lagging = another(&mut card, lagging);
            card.execute(Some(lagging), |wqe| {
                ensure!(wqe.opcode() == opcode::SEND, "wrong opcode");
                let message = unanswered[wqe.qp].pop_front();
                ensure!(message == Some(wqe.payload()), "wrong echo");
                Ok(())
            })?;
            let is_answered = |qp: usize| qp == lagging || unanswered[qp].is_empty();
            ensure!((0..qps).all(is_answered), "an echo is missing");
        }
        Ok(())
    }

    fn serve(
        self,
        opcode: u8,
        probe: &mut Probe,
        setup: &Setup,
        mut card: StandIn,
        turn: Turn,
    ) -> Result<()> {
        let qps = u64::from(setup.qps);
        let run = match setup.transport {
            Transport::RawPacket => BURST,
            _ => RUN,
        };
        let messages = match self {
            Self::Copies => run,
            Self::WriteRuns => qps,
            _ => qps * run,
        };
        let mut served = vec![0; qps as usize];
        let (mut sum, mut posted, mut lagging) = (0, 0, 0);
        while probe.next_round(messages) {
            ensure!(probe.measure(&mut *turn) == sum, "wrong sum of results");
            card.check_polled()?;
            posted += run;
            lagging = another(&mut card, lagging);
            card.execute(Some(lagging), |wqe| {
                let count = served[wqe.qp];
                served[wqe.qp] += 1;
                let word = match self {
                    Self::Copies => count,
                    Self::WriteRuns => count % run,
                    _ => (count / run * qps + wqe.qp as u64) * run + count % run,
                };
                ensure!(wqe.opcode() == opcode, "wrong opcode");
                sum += serve_one(setup, wqe, word)?;
                Ok(())
            })?;
            let is_served = |(qp, &count)| qp == lagging || count == posted;
            ensure!(served.iter().enumerate().all(is_served), "a missing WQE");
        }
        Ok(())
    }
}

/// The next QP to lag. It is never the same twice, so every round has as many completions.
fn another(card: &mut StandIn, last: usize) -> usize {
    let qps = card.qps.len();
    (last + 1 + card.random_below((qps - 1).max(1))) % qps
}

/// Checks the request that is numbered `word`, and gives what it adds to the program's sum.
fn serve_one(setup: &Setup, wqe: &Wqe, word: u64) -> Result<u64> {
    let (payload, (remote, _)) = (wqe.payload(), wqe.segments());
    let len = setup.len * setup.send_segments;
    ensure!(payload.len() == len as usize, "wrong length");
    if !remote.is_empty() {
        let address = REMOTE_ADDRESS + word % RUN * u64::from(setup.len);
        let found = [number(&remote[..8]), number(&remote[8..12])];
        ensure!(found == [address, REMOTE_KEY.into()], "wrong remote memory");
    }
    if setup.transport == Transport::Xrc {
        let srq = number(&wqe.transport_segment()[..4]);
        ensure!(srq == u64::from(REMOTE_SRQ), "wrong SRQ");
    }
    match wqe.opcode() {
        opcode::FETCH_ADD => ensure!(number(&remote[16..24]) == word, "wrong addend"),
        opcode::WRITE_IMMEDIATE => ensure!(wqe.immediate() == word as u32, "wrong immediate"),
        _ => {}
    }
    if matches!(wqe.opcode(), opcode::READ | opcode::FETCH_ADD) {
        return wqe.answer(&word.to_le_bytes()).map(|()| word);
    }
    // A buffer that was used again before its completion has a later number by now.
    ensure!(first_word(&payload) == word, "wrong data");
    Ok(1)
}
