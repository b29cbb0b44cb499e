//! Accepts queues, and deals them out to threads that each have one SRQ and one CQ.

mod controller;
mod queue;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mlx5_direct::{
    Buffer, Completion, CompletionQueue, Op, Pool, PoolOptions, ProtectionDomain, QpOptions, Srq,
    SrqOptions, Wake, cm,
};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use zerocopy::FromBytes;

pub use self::controller::Subsystem;
use self::controller::{BLOCK, MAX_DEPTH, MAX_QUEUES};
use self::queue::Queue;
use crate::protocol::{ADMIN_DEPTH, ADMIN_QUEUE, Command, QueueRequest};

const SRQ_DEPTH: u32 = 256;
const SEND_DEPTH: u32 = 32;
const QUEUES_FOR_EACH_THREAD: usize = 1024;
/// A command lands just before a block boundary, so that data which follows it suits `O_DIRECT`.
const CAPSULE_START: usize = BLOCK - size_of::<Command>();
const TICK: Duration = Duration::from_secs(1);
/// The epoll token of the CQ and of the inbox. A queue's is its serial number.
const WAKE_UP: u64 = 0;

/// The reasons that the transport defines for refusing a queue.
#[derive(Clone, Copy)]
enum Rejection {
    Format = 2,
    QueueNumber = 3,
    SendDepth = 5,
    NoResources = 6,
}

fn reject(request: cm::Request, why: Rejection) {
    // A host that cannot be told has gone.
    let _ = request.reject(&[0, 0, why as u8, 0]);
}

/// A request for a queue that has passed its checks.
struct Arrival {
    request: cm::Request,
    number: u16,
    depth: u16,
}

fn check(private_data: &[u8]) -> Result<(u16, u16), Rejection> {
    let (terms, _) = QueueRequest::read_from_prefix(private_data).or(Err(Rejection::Format))?;
    let (number, depth_less_one) = (terms.queue.get(), terms.send_depth_less_one.get());
    let max_depth = if number == ADMIN_QUEUE {
        ADMIN_DEPTH
    } else {
        MAX_DEPTH
    };
    if terms.format != 0 {
        Err(Rejection::Format)
    } else if number > MAX_QUEUES {
        Err(Rejection::QueueNumber)
    } else if !(1..max_depth).contains(&depth_less_one) {
        Err(Rejection::SendDepth)
    } else {
        Ok((number, depth_less_one + 1))
    }
}

/// Runs until a device fails.
pub fn serve(
    mut listener: cm::Listener,
    subsystem: Subsystem,
    threads: NonZeroUsize,
) -> Result<()> {
    let subsystem = Arc::new(subsystem);
    // An SRQ belongs to one domain, so each card gets its own threads with its first host.
    let mut workers: Vec<WorkerHandle> = Vec::new();
    let mut turn = 0;
    loop {
        if let Some(ended) = workers.iter().position(|it| it.thread.is_finished()) {
            let outcome = workers.swap_remove(ended).thread.join();
            return outcome.map_err(|_| anyhow!("a thread panicked"))?;
        }
        let request = match listener.request_timeout(TICK) {
            Err(mlx5_direct::Error::TimedOut { .. }) => continue,
            request => request?,
        };
        let (number, depth) = match check(request.private_data()) {
            Ok(terms) => terms,
            Err(why) => {
                reject(request, why);
                continue;
            }
        };
        let known = workers.iter().position(|it| it.pd == *request.pd());
        let first = known.unwrap_or(workers.len());
        while workers.len() < first + threads.get() {
            workers.push(Worker::spawn(request.pd(), &subsystem)?);
        }
        turn = (turn + 1) % threads;
        let worker = &workers[first + turn];
        // If the thread has ended, the host is rejected, and the next round says why.
        let _ = worker.inbox.send(Arrival {
            request,
            number,
            depth,
        });
        worker.bell.write(1)?;
    }
}

struct WorkerHandle {
    pd: ProtectionDomain,
    inbox: mpsc::Sender<Arrival>,
    bell: Arc<EventFd>,
    thread: JoinHandle<Result<()>>,
}

struct Worker {
    subsystem: Arc<Subsystem>,
    /// By serial number, which is each QP's context. None is used twice, so what a closed queue
    /// left in the CQ is never taken for another's.
    queues: HashMap<u64, Queue>,
    last_serial: u64,
    cq: CompletionQueue,
    srq: Srq,
    capsules: Pool,
    epoll: Epoll,
}

impl Worker {
    fn spawn(pd: &ProtectionDomain, subsystem: &Arc<Subsystem>) -> Result<WorkerHandle> {
        let srq = pd.create_srq(&SrqOptions::new(SRQ_DEPTH))?;
        let capacity = srq.cq_capacity() + SEND_DEPTH * QUEUES_FOR_EACH_THREAD as u32;
        let capsules = PoolOptions::new(SRQ_DEPTH as usize, 2 * BLOCK).alignment(BLOCK);
        let worker = Self {
            subsystem: Arc::clone(subsystem),
            queues: HashMap::new(),
            last_serial: WAKE_UP,
            cq: pd.device().create_cq(capacity)?,
            srq,
            capsules: pd.create_pool_with(&capsules)?,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        };
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        // Edge-triggered, so that the bell never has to be read.
        let each_ring = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WAKE_UP);
        worker.epoll.add(&bell, each_ring)?;
        (worker.epoll).add(&worker.cq, EpollEvent::new(EpollFlags::EPOLLIN, WAKE_UP))?;
        let (inbox, arrivals) = mpsc::channel();
        Ok(WorkerHandle {
            pd: pd.clone(),
            inbox,
            bell,
            thread: thread::spawn(move || worker.run(&arrivals)),
        })
    }

    fn run(mut self, arrivals: &mpsc::Receiver<Arrival>) -> Result<()> {
        let (mut events, mut last_tick) = ([EpollEvent::empty(); 64], Instant::now());
        loop {
            self.refill()?;
            let mut is_idle = self.poll_some()? == 0;
            if is_idle {
                self.cq.arm(Wake::Any)?;
                is_idle = self.poll_some()? == 0;
            }
            let timeout = if is_idle { TICK.as_millis() as u16 } else { 0 };
            let ready = match self.epoll.wait(&mut events, timeout) {
                Err(Errno::EINTR) => 0,
                ready => ready?,
            };
            for event in &events[..ready] {
                self.with_queue(event.data(), Queue::read_events);
            }
            for arrival in arrivals.try_iter() {
                let host = arrival.request.peer_addr();
                if let Err(error) = self.admit(arrival) {
                    eprintln!("{host}: {error:#}");
                }
            }
            if last_tick.elapsed() >= TICK {
                last_tick = Instant::now();
                self.cq.check_health()?;
                self.queues.retain(|_, queue| queue.is_wanted(last_tick));
            }
        }
    }

    fn refill(&mut self) -> Result<()> {
        while let Some(buffer) = self.capsules.take() {
            self.srq.recv(0, buffer.part(CAPSULE_START..)?)?;
        }
        Ok(())
    }

    /// It stops after a while, so that a busy host cannot keep new ones waiting.
    fn poll_some(&mut self) -> Result<usize> {
        let mut count = 0;
        while count < 64
            && let Some(done) = self.cq.poll()
        {
            count += 1;
            self.with_queue(done.context(), |queue| complete(queue, done));
            self.refill()?;
        }
        Ok(count)
    }

    /// Whatever goes wrong on a queue closes that queue and no other.
    fn with_queue(&mut self, serial: u64, work: impl FnOnce(&mut Queue) -> Result<()>) {
        let Some(queue) = self.queues.get_mut(&serial) else {
            return;
        };
        if let Err(error) = work(queue) {
            if !matches!(
                error.downcast_ref(),
                Some(mlx5_direct::Error::Disconnected { .. })
            ) {
                eprintln!("{}: {error:#}", queue.connection.peer_addr());
            }
            self.queues.remove(&serial);
        }
    }

    fn admit(&mut self, arrival: Arrival) -> Result<()> {
        if self.queues.len() == QUEUES_FOR_EACH_THREAD {
            reject(arrival.request, Rejection::NoResources);
            return Ok(());
        }
        self.last_serial += 1;
        let qp = QpOptions::default().send_depth(SEND_DEPTH).srq(&self.srq);
        let mut acceptance = [0; 32];
        acceptance[2..4].copy_from_slice(&arrival.depth.to_le_bytes());
        let options = cm::Options::default()
            .qp(qp.context(self.last_serial))
            .send_cq(&self.cq)
            .receive_cq(&self.cq)
            .private_data(acceptance);
        let connection = arrival.request.prepare(&options)?;
        let mut queue = Queue::new(connection, arrival.number, arrival.depth, &self.subsystem)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, self.last_serial);
        self.epoll.add(&queue.connection, readable)?;
        queue.connection.start()?;
        self.queues.insert(self.last_serial, queue);
        Ok(())
    }
}

fn complete(queue: &mut Queue, done: Completion) -> Result<()> {
    if let Err(failure) = done.status() {
        // A host that has disconnected is the likelier cause, and no error.
        queue.read_events()?;
        return Err(failure.into());
    }
    let buffer = |done: Completion| -> Result<Buffer> { done.into_buffer().context("no buffer") };
    match done.op() {
        Op::Receive => queue.on_capsule(&buffer(done)?[CAPSULE_START..])?,
        Op::Read => queue.on_data(&buffer(done)?)?,
        _ => drop(done),
    }
    queue.advance()
}
