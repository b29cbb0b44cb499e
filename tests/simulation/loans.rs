//! Loans under faults, to a peer that is sometimes late, and that keeps old keys across connections.
//!
//! Each loan has a byte of its own, which is all that may pass through it. A buffer that has come
//! back is poisoned, so the card can neither read nor write it unnoticed.

use std::collections::BTreeMap;

use mlx5_direct::sim::{Card, Fabric, Fault, Profile};
use mlx5_direct::verbs::loan::{Loan, Reclaimed};
use mlx5_direct::{
    Access, Buffer, Completion, CompletionQueue, Device, Held, Inline, Op, Pool, PoolOptions,
    ProtectionDomain, QpOptions, QueuePair, RemoteSlice, Request,
};

use crate::dice::Dice;
use crate::memory::{self, BUFFER_SIZE, Watched};
use crate::world::Tally;

pub const COVERAGE: &str = "ended-by-peer ended-here ended-by-flush ended-by-drop \
    written read old-key-refused removal";
const BUFFERS: usize = 12;
const DEPTH: u32 = 16;

struct Host {
    card: Card,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    pool: Pool,
    qp: Option<QueuePair>,
}

#[derive(Clone, Copy)]
struct Lent {
    remote: RemoteSlice,
    is_writable: bool,
    /// The peer has been acknowledged a write of all of it.
    is_written: bool,
    is_back: bool,
}

/// What the peer tried with the loan of that number, and whether its buffer was back by then.
struct Attempt {
    loan: usize,
    was_back: bool,
}

pub struct Loans<'a> {
    dice: Dice,
    fabric: Fabric,
    lender: Host,
    peer: Host,
    /// Every loan so far, by its number.
    all: Vec<Lent>,
    /// The number of the present QP's first.
    first: usize,
    /// Those of the present QP that have not been reclaimed.
    out: Vec<(usize, Loan)>,
    /// Those whose invalidation has yet to complete.
    ending: Vec<usize>,
    attempts: BTreeMap<u64, Attempt>,
    spare: Vec<Buffer>,
    last_id: u64,
    tally: &'a mut Tally,
}

fn byte_of(loan: usize) -> u8 {
    (loan % 127 + 1) as u8
}

impl Host {
    fn new(fabric: &Fabric) -> Self {
        let card = fabric.add_card(Profile::infiniband());
        let device = Device::open_sim(&card).expect("a card");
        let pd = device.create_pd().expect("a domain");
        let memory = Watched::new(BUFFERS * BUFFER_SIZE, &card);
        let pool = pd.create_pool_in(memory, &PoolOptions::new(BUFFERS, BUFFER_SIZE));
        Self {
            cq: device.create_cq(8 * DEPTH).expect("a CQ"),
            pool: pool.expect("a pool"),
            qp: None,
            card,
            pd,
        }
    }

    /// Drops the QP, and gets back all that it held.
    fn hang_up(&mut self) {
        self.qp = None;
        while self.cq.poll().is_some() {}
        let _ = self.cq.check_health();
        while self.cq.poll().is_some() {}
    }
}

impl<'a> Loans<'a> {
    pub fn run(seed: u64, tally: &'a mut Tally) {
        let fabric = Fabric::stepped(seed);
        fabric.set_work_before_commands(seed.is_multiple_of(2));
        let mut world = Self {
            dice: Dice(seed),
            lender: Host::new(&fabric),
            peer: Host::new(&fabric),
            fabric: fabric.clone(),
            all: Vec::new(),
            first: 0,
            out: Vec::new(),
            ending: Vec::new(),
            attempts: BTreeMap::new(),
            spare: Vec::new(),
            last_id: 0,
            tally,
        };
        for _ in 0..4 {
            if world.connect().is_some() {
                (0..60).for_each(|_| world.act());
            }
            world.hang_up();
        }
        drop(world);
        assert_eq!(fabric.violations(), []);
        assert_eq!(fabric.live_objects(), Default::default());
    }

    fn connect(&mut self) -> Option<()> {
        self.first = self.all.len();
        let options = QpOptions::default().send_depth(DEPTH).receive_depth(DEPTH);
        let lending = (options.clone().loans(self.dice.roll(1..5) as u32))
            .access(Access::REMOTE_READ | Access::REMOTE_WRITE);
        for (host, options) in [(&mut self.lender, lending), (&mut self.peer, options)] {
            let _ = host.card.inject(Fault::LinkUp);
            host.qp = Some(host.pd.create_qp(&options, &host.cq, &host.cq).ok()?);
        }
        let (lender, peer) = (self.lender.qp.as_ref()?, self.peer.qp.as_ref()?);
        lender.connect(&peer.endpoint().ok()?).ok()?;
        peer.connect(&lender.endpoint().ok()?).ok()
    }

    fn act(&mut self) {
        match self.dice.roll(0..100) {
            0..20 => drop(self.lend()),
            20..40 => drop(self.access()),
            40..50 => drop(self.invalidate_remotely()),
            50..62 => drop(self.reclaim()),
            62..70 => self.fabric.run_until_idle(),
            70..80 => (0..self.dice.roll(1..6)).for_each(|_| _ = self.fabric.step()),
            80..99 => self.poll(),
            _ => self.disturb(),
        }
        self.gather();
    }

    /// Poisons whatever has reached the pool, and checks the rest of the spare buffers.
    fn gather(&mut self) {
        self.spare.iter().for_each(memory::check_poison);
        while let Some(buffer) = self.lender.pool.take() {
            self.spare.push(memory::poisoned(buffer));
        }
    }

    fn disturb(&mut self) {
        let faults = [
            Fault::LinkDown,
            Fault::LosePackets { times: 3 },
            Fault::RetriesExhausted,
            Fault::QpFatal(None),
            Fault::UnacknowledgedWrite,
            Fault::Removal,
        ];
        let fault = self.dice.of(&faults);
        if fault == Fault::Removal {
            self.tally.count("removal");
        }
        let _ = self.lender.card.inject(fault);
    }

    fn lend(&mut self) -> Option<()> {
        // This loan might be given the very key of an earlier QP that the peer is trying.
        if self.attempts.values().any(|it| it.loan < self.first) {
            return None;
        }
        let (number, is_writable) = (self.all.len(), !self.dice.one_in(3));
        let at = self.dice.find(&self.spare, |_| true)?;
        let (mut buffer, sender) = (
            self.spare.swap_remove(at),
            self.lender.qp.as_mut()?.sender(),
        );
        buffer.fill(if is_writable { 0 } else { byte_of(number) });
        let is_announced = self.dice.one_in(3);
        if is_announced {
            let receiver = self.peer.qp.as_mut()?.receiver();
            receiver.recv(0, self.peer.pool.take()?).ok()?;
        }
        let announce = |remote: RemoteSlice| remote.to_bytes();
        let loan = match (is_writable, is_announced) {
            (true, false) => sender.lend_for_writing(0, buffer),
            (false, false) => sender.lend_for_reading(0, buffer),
            (true, true) => sender.lend_for_writing_and_send(0, buffer, announce),
            (false, true) => sender.lend_for_reading_and_send(0, buffer, announce),
        }
        .ok()?;
        self.out.push((number, loan));
        self.all.push(Lent {
            remote: loan.remote(),
            is_writable,
            is_written: false,
            is_back: false,
        });
        // Mostly the bind takes effect before the peer hears of it, but not always.
        if !self.dice.one_in(20) {
            sender.flush();
            self.fabric.run_until_idle();
        }
        Some(())
    }

    /// Mostly a loan that is out, and now and then any. A later QP's window may have the very key of
    /// an earlier one, for the same buffer; that is then the later loan.
    fn some_loan(&mut self) -> Option<usize> {
        let number = match self.dice.one_in(15) {
            true => self.dice.find(&self.all, |_| true)?,
            false => self.out[self.dice.find(&self.out, |_| true)?].0,
        };
        let key = self.all[number].remote.key();
        self.all.iter().rposition(|it| it.remote.key() == key)
    }

    fn access(&mut self) -> Option<()> {
        let loan = self.some_loan()?;
        let (lent, mut buffer) = (self.all[loan], self.peer.pool.take()?);
        let sender = self.peer.qp.as_mut()?.sender();
        self.last_id += 1;
        buffer.fill(if lent.is_writable { byte_of(loan) } else { 0 });
        match lent.is_writable {
            true => sender.write(self.last_id, buffer, lent.remote).ok()?,
            false => sender.read(self.last_id, buffer, lent.remote).ok()?,
        }
        let was_back = lent.is_back;
        self.attempts
            .insert(self.last_id, Attempt { loan, was_back });
        Some(())
    }

    fn invalidate_remotely(&mut self) -> Option<()> {
        let number = self.some_loan()?;
        let receiver = self.lender.qp.as_mut()?.receiver();
        receiver.recv(0, self.spare.pop()?).ok()?;
        let request = Request::send_invalidate(0, Inline(&[]), self.all[number].remote.key());
        self.peer.qp.as_mut()?.sender().post(request).ok()?;
        if self.dice.one_in(2) {
            self.fabric.run_until_idle();
            self.poll();
            self.reclaim_at(self.out.iter().position(|it| it.0 == number)?)?;
        }
        Some(())
    }

    fn reclaim(&mut self) -> Option<()> {
        let at = self.dice.find(&self.out, |_| true)?;
        self.reclaim_at(at)
    }

    fn reclaim_at(&mut self, at: usize) -> Option<()> {
        let (number, loan) = self.out[at];
        let sender = self.lender.qp.as_mut()?.sender();
        match sender.reclaim(number as u64, loan).ok()? {
            Reclaimed::Now(memory) => self.came_back(number, memory, "ended-by-peer"),
            Reclaimed::Later => self.ending.push(number),
        }
        let _ = self.out.swap_remove(at);
        Some(())
    }

    fn came_back(&mut self, number: usize, memory: Option<Held>, how: &'static str) {
        let (lent, own) = (&mut self.all[number], byte_of(number));
        let Some(Held::Buffer(buffer)) = memory else {
            panic!("loan {number} came back as {memory:?}");
        };
        assert_eq!(buffer.as_ptr().addr() as u64, lent.remote.address());
        let may_be_blank = lent.is_writable && !lent.is_written;
        let is_right = |&byte: &u8| byte == own || byte == 0 && may_be_blank;
        assert!(
            buffer.iter().all(is_right),
            "loan {number} holds {:x?}",
            &buffer[..]
        );
        lent.is_back = true;
        self.spare.push(memory::poisoned(buffer));
        self.tally.count(how);
    }

    fn poll(&mut self) {
        let _ = self.lender.cq.check_health();
        while let Some(done) = self.lender.cq.poll() {
            assert_ne!(done.op(), Op::Unknown, "a CQE fits no request");
            if done.op() == Op::Invalidate {
                let number = done.id() as usize;
                let at = self.ending.iter().position(|&it| it == number);
                self.ending
                    .swap_remove(at.expect("an invalidation that was posted"));
                let how = if done.is_ok() {
                    "ended-here"
                } else {
                    "ended-by-flush"
                };
                self.came_back(number, done.into_memory(), how);
            }
        }
        while let Some(done) = self.peer.cq.poll() {
            self.judge(done);
        }
    }

    fn judge(&mut self, done: Completion) {
        let Some(Attempt { loan, was_back }) = self.attempts.remove(&done.id()) else {
            return;
        };
        let key = self.all[loan].remote.key();
        let has_successor = self.all[loan + 1..].iter().any(|it| it.remote.key() == key);
        match (done.status(), done.op()) {
            (Err(failure), _) if was_back && failure.cause == mlx5_direct::Cause::RemoteAccess => {
                self.tally.count("old-key-refused");
            }
            (Err(_), _) => {}
            _ if was_back || has_successor => panic!("the old key of loan {loan} worked"),
            (_, Op::Write) => {
                self.all[loan].is_written = true;
                self.tally.count("written");
            }
            _ => {
                let read = done.into_buffer().expect("its buffer");
                assert!(
                    read.iter().all(|&byte| byte == byte_of(loan)),
                    "{:x?}",
                    &read[..]
                );
                self.tally.count("read");
            }
        }
    }

    /// Either waits for every invalidation, or drops the QP with work in flight.
    fn hang_up(&mut self) {
        if self.dice.one_in(2) {
            self.fabric.run_until_idle();
            self.poll();
            assert!(self.ending.is_empty(), "an invalidation never completed");
        }
        self.lender.hang_up();
        for number in self
            .out
            .drain(..)
            .map(|it| it.0)
            .chain(self.ending.drain(..))
        {
            self.all[number].is_back = true;
            self.tally.count("ended-by-drop");
        }
        self.gather();
        assert_eq!(self.spare.len(), BUFFERS, "a buffer was lost");
        // The peer is still sending.
        self.fabric.run_until_idle();
        self.gather();
        self.peer.hang_up();
        self.attempts.clear();
    }
}
