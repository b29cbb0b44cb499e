//! A storage client's loop: each request lends a buffer, and its answer ends the loan.
//! peer/loans.c has libmlx5's.

use anyhow::{Context, Result, ensure};
use mlx5_direct::verbs::cq::Shown;
use mlx5_direct::verbs::loan::Loan;
use mlx5_direct::{Buffer, Completion, Inline, Op, Pool, RemoteSlice, Request, Sender};

use super::Loop;
use super::Set::Other;
use super::program::{FREE, Program, ROOM, RUN, Setup, first_word};
use super::traffic::Turn;
use crate::card::{Cqe, ending, number, opcode, store};
use crate::peer::Peer;
use crate::probe::Probe;
use crate::stand_in::StandIn;

const QPS: usize = 4;
const SETUP: Setup = Setup {
    loans: RUN as u32,
    ..Setup::receiving(64).qps(QPS as u32).depth(128)
};
const UMR: u8 = 0x25;
const SMALL_FENCE: u8 = 0x20;
const INVALIDATED_WITH_DATA: u8 = 0x44;

/// Who invalidates the key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ender {
    Peer,
    Lender,
}

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    Loop::new("loan", Other)
        .ours(|probe| ours(probe, Ender::Peer))
        .libmlx5(|probe, peer| theirs(probe, peer, Ender::Peer)),
    Loop::new("loan_ended_locally", Other)
        .ours(|probe| ours(probe, Ender::Lender))
        .libmlx5(|probe, peer| theirs(probe, peer, Ender::Lender)),
    Loop::new("loan_by_calls", Other)
        .ours(ours_by_calls)
        .libmlx5(|probe, peer| theirs(probe, peer, Ender::Peer)),
];

struct Client {
    senders: Vec<Sender>,
    /// By the number that a request and its answer carry.
    loans: [Option<Loan>; QPS * RUN as usize],
    sum: u64,
}

impl Client {
    fn new(senders: Vec<Sender>) -> Self {
        Self {
            senders,
            loans: [None; _],
            sum: 0,
        }
    }
}

#[inline(never)]
fn on_shown_answer(client: &mut Client, done: &Shown<'_>, answer: &[u8]) {
    done.status().expect("a success");
    end_loan(client, done.context(), answer);
}

#[inline(never)]
fn on_answer(client: &mut Client, done: &Completion, answer: &[u8]) {
    done.status().expect("a success");
    end_loan(client, done.context(), answer);
}

#[inline(always)]
fn end_loan(client: &mut Client, qp: u64, answer: &[u8]) {
    let loan = client.loans[first_word(answer) as usize].expect("a request");
    let sender = &mut client.senders[qp as usize];
    if let Some(data) = sender.reclaim(0, loan).expect(ROOM).into_buffer() {
        client.sum += first_word(&data);
    }
}

#[inline(never)]
fn on_invalidated(client: &mut Client, done: Completion) {
    done.status().expect("a success");
    client.sum += first_word(&done.into_buffer().expect("its buffer"));
}

#[inline(always)]
fn command(number: u64, remote: RemoteSlice) -> [u8; 24] {
    zerocopy::transmute!([number, remote.address(), remote.key().get().into()])
}

fn submit(client: &mut Client, pool: &mut Pool, lend: impl Fn(&mut Sender, Buffer, u64) -> Loan) {
    let runs = client.loans.as_chunks_mut::<{ RUN as usize }>().0;
    let mut number = 0;
    for (sender, run) in client.senders.iter_mut().zip(runs) {
        for place in run {
            let buffer = pool.take().expect(FREE);
            *place = Some(lend(sender, buffer, number));
            number += 1;
        }
    }
}

fn ours(probe: &mut Probe, ender: Ender) -> Result<()> {
    let (_card, card, mut cq, mut program) = Program::new(&SETUP)?;
    let mut client = Client::new(program.senders);
    play(probe, card, ender, &mut || {
        cq.poll_in_place(&mut program.receivers, usize::MAX, |done| match done.op() {
            Op::Invalidate => {
                on_invalidated(&mut client, done.into_completion().expect("no receive"))
            }
            _ => on_shown_answer(&mut client, &done, done.data()),
        });
        submit(&mut client, &mut program.pool, |sender, buffer, number| {
            let announce = |remote| command(number, remote);
            (sender.lend_for_writing_and_send(0, buffer, announce)).expect(ROOM)
        });
        client.sum
    })
}

/// With a call for each step.
fn ours_by_calls(probe: &mut Probe) -> Result<()> {
    let (_card, card, mut cq, mut program) = Program::new(&SETUP)?;
    let mut client = Client::new(program.senders);
    play(probe, card, Ender::Peer, &mut || {
        while let Some(done) = cq.poll() {
            on_answer(&mut client, &done, done.data());
            let (qp, buffer) = (done.id(), done.into_buffer().expect("its buffer"));
            program.receivers[qp as usize].recv(qp, buffer).expect(ROOM);
        }
        submit(&mut client, &mut program.pool, |sender, buffer, number| {
            let loan = sender.lend_for_writing(0, buffer).expect(ROOM);
            let command = command(number, loan.remote());
            sender
                .inject(Request::send(0, Inline(&command)))
                .expect(ROOM);
            loan
        });
        client.sum
    })
}

fn theirs(probe: &mut Probe, peer: &mut Peer, ender: Ender) -> Result<()> {
    let mut program = peer.program(&SETUP, "loan")?;
    let card = program.stand_in(SETUP.transport)?;
    play(probe, card, ender, &mut || program.turn())
}

/// Checks each bind and its fence, writes a word through the loan, and answers. The program adds
/// that word to its sum once it has the buffer back.
fn play(probe: &mut Probe, mut card: StandIn, ender: Ender, turn: Turn) -> Result<()> {
    let (mut sum, mut unclaimed, mut word) = (0, 0, 0_u64);
    while probe.next_round(QPS as u64 * RUN) {
        ensure!(
            probe.measure(&mut *turn) == sum,
            "wrong sum of what was lent"
        );
        card.check_polled()?;
        let (mut bound, mut follows_umr) = ([None; QPS], [false; QPS]);
        let (mut answers, mut invalidations) = (Vec::new(), 0);
        card.execute(None, |wqe| {
            let is_fenced = wqe.bytes[11] & SMALL_FENCE != 0;
            ensure!(is_fenced || !follows_umr[wqe.qp], "no fence");
            follows_umr[wqe.qp] = wqe.opcode() == UMR;
            match (wqe.opcode(), wqe.bytes.len()) {
                (UMR, 128) => invalidations += 1,
                (UMR, 192) => {
                    let key = wqe.immediate() & !0xff | u32::from(wqe.bytes[71]);
                    bound[wqe.qp] = Some((number(&wqe.bytes[136..144]), key));
                }
                (opcode::SEND, _) => {
                    let (address, key) = bound[wqe.qp].take().context("no bind")?;
                    let command = wqe.payload();
                    let named = [first_word(&command[8..]), first_word(&command[16..])];
                    ensure!(named == [address, key.into()], "wrong command");
                    answers.push((wqe.qp, first_word(&command), address, key));
                }
                _ => anyhow::bail!("wrong request"),
            }
            Ok(())
        })?;
        ensure!(answers.len() == QPS * RUN as usize, "a missing request");
        let expected = if unclaimed == 0 { 0 } else { answers.len() };
        ensure!(invalidations == expected, "{invalidations} invalidations");
        sum += std::mem::take(&mut unclaimed);

        card.shuffle(&mut answers);
        for (qp, request, address, key) in answers {
            word += 1;
            store(address as usize, &word.to_le_bytes());
            let (total, ending) = match ender {
                Ender::Peer => (&mut sum, INVALIDATED_WITH_DATA),
                Ender::Lender => (&mut unclaimed, ending::RECEIVE_WITH_DATA),
            };
            *total += word;
            let (counter, _) = card.take_receive(qp)?;
            let cqe = Cqe::new(ending, &card.qps[qp].queue, counter, 16);
            card.write_cqe(
                0,
                cqe.with(0, &request.to_le_bytes())
                    .with(36, &key.to_be_bytes()),
            )?;
        }
    }
    Ok(())
}
