//! Queues to a target, with a loan for each command's data.

use std::hash::{BuildHasher, RandomState};
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_direct::verbs::loan::{Loan, Reclaimed};
use mlx5_direct::{Access, Buffer, Held, Op, Pool, ProtectionDomain, QpOptions, cm};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::protocol::{
    ADMIN_DEPTH, ADMIN_QUEUE, ANY_CONTROLLER, Command, ConnectData, ControllerIdentity, Descriptor,
    NamespaceIdentity, PAGE, QueueRequest, Response, fabrics, feature, identify, opcode, padded,
    property,
};

const DEPTH: u16 = 64;
const PATIENCE: Duration = Duration::from_secs(60);

/// A command's data.
pub enum Payload {
    None,
    ToTarget(Buffer),
    FromTarget(Buffer),
}

/// How far a command has come. Its id is its place in [`Queue::commands`].
enum Progress {
    Unused,
    Sent {
        tag: u64,
        loan: Option<Loan>,
    },
    /// The target answered and left the key alive, so we are ending it.
    Invalidating {
        tag: u64,
        response: Response,
    },
}

/// A finished command, whose buffer the target can no longer reach.
pub struct Answer {
    pub tag: u64,
    pub response: Response,
    pub buffer: Option<Buffer>,
}

pub struct Queue {
    pub connection: cm::Connection,
    number: u16,
    responses: Pool,
    commands: Vec<Progress>,
    unused: Vec<u16>,
    /// Whether commands ask the target to end their loans.
    pub descriptor_kind: u8,
    pub loans: u64,
    pub ended_by_target: u64,
    pub most_in_flight: usize,
}

impl Queue {
    /// Opens the connection for up to `depth` commands at a time. It still needs its Connect.
    pub fn open(
        address: impl ToSocketAddrs,
        options: &cm::Options,
        (number, controller): (u16, u16),
        depth: u16,
    ) -> Result<Self> {
        let mut request = QueueRequest::new_zeroed();
        (request.queue, request.controller) = (number.into(), controller.into());
        // An NVMe queue always has one empty entry.
        (request.receive_depth, request.send_depth_less_one) = ((depth + 1).into(), depth.into());
        let depth32 = u32::from(depth);
        // A bind, a send and an invalidation for each command. Up to half of the queue may also hold
        // quiet requests that have finished, and that no CQE has freed yet.
        let qp = QpOptions::default()
            .send_depth(8 * depth32)
            .receive_depth(depth32);
        let options = (options.clone())
            .qp(qp.loans(depth32))
            .access(Access::REMOTE_READ | Access::REMOTE_WRITE)
            .private_data(request.as_bytes());
        let connection = cm::connect_with(address, &options)?;
        Ok(Self {
            responses: connection
                .pd()
                .create_pool(depth.into(), size_of::<Response>())?,
            connection,
            number,
            commands: (0..depth).map(|_| Progress::Unused).collect(),
            unused: (0..depth).collect(),
            descriptor_kind: Descriptor::KEYED_WITH_INVALIDATE,
            loans: 0,
            ended_by_target: 0,
            most_in_flight: 0,
        })
    }

    pub fn pd(&self) -> &ProtectionDomain {
        self.connection.pd()
    }

    pub fn depth(&self) -> usize {
        self.commands.len()
    }

    /// Joins the controller that `host` names, and gives its id.
    pub fn join(&mut self, host: &ConnectData) -> Result<u16> {
        let mut buffer = self.page()?;
        buffer.set(host.as_bytes())?;
        // No keep-alive is asked for.
        let words = [u32::from(self.number) << 16, self.depth() as u32];
        let connect = Command::fabrics(fabrics::CONNECT, &words);
        let (controller, _) = (self.execute(connect, Payload::ToTarget(buffer)))
            .context("the target refused to connect: check the subsystem's name")?;
        (self.loans, self.ended_by_target) = (0, 0);
        Ok(controller as u16)
    }

    fn page(&self) -> Result<Buffer> {
        self.pd().create_pool(1, PAGE)?.take().context("a new pool")
    }

    /// Lends the command's buffer and sends the command, with one doorbell for both.
    pub fn submit(&mut self, tag: u64, mut command: Command, payload: Payload) -> Result<()> {
        let id = self.unused.pop().context("the queue is full")?;
        self.most_in_flight = self.most_in_flight.max(self.depth() - self.unused.len());
        self.connection.receiver().fill(0, &mut self.responses)?;
        command.id.set(id);
        let (sender, kind) = (self.connection.sender(), self.descriptor_kind);
        let with_key = |remote| -> [u8; size_of::<Command>()] {
            let data = Descriptor::keyed(remote, kind);
            zerocopy::transmute!(Command { data, ..command })
        };
        let loan = match payload {
            Payload::None => {
                sender.send_inline(id.into(), command.as_bytes())?;
                None
            }
            Payload::ToTarget(buffer) => {
                Some(sender.lend_for_reading_and_send(id.into(), buffer, with_key)?)
            }
            Payload::FromTarget(buffer) => {
                Some(sender.lend_for_writing_and_send(id.into(), buffer, with_key)?)
            }
        };
        self.loans += u64::from(loan.is_some());
        self.commands[usize::from(id)] = Progress::Sent { tag, loan };
        Ok(())
    }

    /// Waits for the next command to finish.
    pub fn answer(&mut self) -> Result<Answer> {
        loop {
            let done = self.connection.wait_timeout(PATIENCE)?;
            done.status()?;
            let (id, response, memory) = match done.op() {
                Op::Receive => {
                    let response = Response::read_from_bytes(done.data()).ok();
                    let response = response.context("a response of the wrong length")?;
                    let id = response.id.get();
                    let progress = self.commands.get_mut(usize::from(id));
                    let Some(progress @ &mut Progress::Sent { tag, loan }) = progress else {
                        anyhow::bail!("a response to no command");
                    };
                    let sender = self.connection.sender();
                    match loan
                        .map(|loan| sender.reclaim(id.into(), loan))
                        .transpose()?
                    {
                        None => (id, response, None),
                        Some(Reclaimed::Now(memory)) => {
                            self.ended_by_target += 1;
                            (id, response, memory)
                        }
                        Some(Reclaimed::Later) => {
                            *progress = Progress::Invalidating { tag, response };
                            continue;
                        }
                    }
                }
                Op::Invalidate => match self.commands[done.id() as usize] {
                    Progress::Invalidating { response, .. } => {
                        (done.id() as u16, response, done.into_memory())
                    }
                    _ => unreachable!("only an answered command is invalidated"),
                },
                _ => continue,
            };
            self.unused.push(id);
            let progress = std::mem::replace(&mut self.commands[usize::from(id)], Progress::Unused);
            let (Progress::Sent { tag, .. } | Progress::Invalidating { tag, .. }) = progress else {
                unreachable!("the command was in flight");
            };
            let buffer = match memory {
                Some(Held::Buffer(buffer)) => Some(buffer),
                _ => None,
            };
            return Ok(Answer {
                tag,
                response,
                buffer,
            });
        }
    }

    /// Runs one command on an idle queue, and gives its result and its buffer.
    pub fn execute(&mut self, command: Command, payload: Payload) -> Result<(u64, Option<Buffer>)> {
        self.submit(0, command, payload)?;
        let answer = self.answer()?;
        Ok((answer.response.outcome()?, answer.buffer))
    }

    /// Runs `count` commands, as many at a time as `pool` has buffers.
    pub fn pipeline(
        &mut self,
        pool: &mut Pool,
        count: u64,
        make: impl Fn(u64, Buffer) -> (Command, Payload),
        check: impl Fn(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut unsent = 0..count;
        for _ in 0..count {
            while let Some(buffer) = pool.take()
                && let Some(tag) = unsent.next()
            {
                let (command, payload) = make(tag, buffer);
                self.submit(tag, command, payload)?;
            }
            let Answer {
                tag,
                response,
                buffer,
            } = self.answer()?;
            response
                .outcome()
                .with_context(|| format!("transfer {tag}"))?;
            check(tag, &buffer.context("no buffer")?)?;
        }
        Ok(())
    }

    fn property(&mut self, offset: u32) -> Result<u64> {
        let is_wide = offset == property::CAPABILITIES;
        let command = Command::fabrics(fabrics::GET_PROPERTY, &[is_wide.into(), offset]);
        Ok(self.execute(command, Payload::None)?.0)
    }

    /// Sets the controller's configuration, and waits until its status has `wanted`.
    fn configure(&mut self, value: u32, wanted: u32) -> Result<()> {
        let words = [0, property::CONFIGURATION, value | property::ENTRY_SIZES];
        self.execute(
            Command::fabrics(fabrics::SET_PROPERTY, &words),
            Payload::None,
        )?;
        let start = Instant::now();
        while self.property(property::STATUS)? as u32 & wanted != wanted {
            ensure!(
                start.elapsed() < PATIENCE,
                "the controller does not follow its configuration"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn identify<T: FromBytes>(&mut self, what: u32, namespace: u32) -> Result<T> {
        let command = Command::new(opcode::IDENTIFY, namespace, &[what]);
        let (_, page) = self.execute(command, Payload::FromTarget(self.page()?))?;
        page.and_then(|page| T::read_from_bytes(&page).ok())
            .context("no page")
    }
}

/// One namespace, with one I/O queue.
pub struct Disk {
    pub queue: Queue,
    admin: Queue,
    pub namespace: u32,
    pub blocks: u64,
    pub block_size: usize,
    pub max_transfer: usize,
}

impl Disk {
    pub fn connect(
        address: impl ToSocketAddrs,
        options: &cm::Options,
        subsystem: &str,
        namespace: u32,
    ) -> Result<Self> {
        let mut host = ConnectData::new_zeroed();
        let id = RandomState::new().hash_one(());
        host.host_id[..8].copy_from_slice(id.as_bytes());
        host.host = padded(&format!("nqn.2014-08.org.example:host-{id:016x}"), 0);
        host.subsystem = padded(subsystem, 0);
        host.controller.set(ANY_CONTROLLER);
        let mut admin = Queue::open(address, options, (ADMIN_QUEUE, 0), ADMIN_DEPTH - 1)?;
        let controller = admin.join(&host)?;

        let capabilities = admin.property(property::CAPABILITIES)?;
        admin.configure(property::ENABLE, property::READY)?;
        let limits: ControllerIdentity = admin.identify(identify::CONTROLLER, 0)?;
        let space: NamespaceIdentity = admin.identify(identify::NAMESPACE, namespace)?;
        let format = space.lbaf[usize::from(space.flbas & 0xf)];
        ensure!(
            space.nsze != 0
                && (9..=16).contains(&format.log_block_size)
                && format.metadata_bytes == 0,
            "namespace {namespace} is absent, or has a block format that this host does not know"
        );
        let one_queue = Command::new(opcode::SET_FEATURES, 0, &[feature::QUEUE_COUNT, 0]);
        admin.execute(one_queue, Payload::None)?;

        let mut options = options.clone();
        options.pd = Some(admin.pd().clone());
        let (address, depth) = (admin.connection.peer_addr(), DEPTH.min(capabilities as u16));
        let mut queue = Queue::open(address, &options, (1, controller), depth)?;
        host.controller.set(controller);
        queue.join(&host)?;
        Ok(Self {
            queue,
            admin,
            namespace,
            blocks: space.nsze.get(),
            block_size: 1 << format.log_block_size,
            // Zero is no limit, but a descriptor's length has only 24 bits.
            max_transfer: PAGE
                << if limits.mdts == 0 {
                    11
                } else {
                    limits.mdts.min(11)
                },
        })
    }

    pub fn shut_down(mut self) -> Result<()> {
        drop(self.queue);
        let normal_shutdown = property::ENABLE | 1 << 14;
        self.admin
            .configure(normal_shutdown, property::SHUTDOWN_COMPLETE)
    }
}
