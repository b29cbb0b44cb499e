//! What commands mean. Nothing here knows of RDMA.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::{
    ADMIN_QUEUE, ANY_CONTROLLER, Command, ConnectData, ControllerIdentity, NamespaceIdentity, PAGE,
    Status, fabrics, feature, identify, opcode, padded, property,
};

/// `O_DIRECT` takes blocks of this size on any disk.
pub const BLOCK: usize = 4096;
pub const MAX_TRANSFER: usize = 128 << 10;
pub const MAX_DEPTH: u16 = 128;
/// The I/O queues of one controller.
pub const MAX_QUEUES: u16 = 64;
const NAMESPACE: u32 = 1;
const VERSION_1_3: u32 = 0x0001_0300;
/// Higher ids are reserved.
const LAST_CONTROLLER: u16 = 0xffef;
const TIME_TO_CONNECT: Duration = Duration::from_secs(60);

type Outcome = Result<u64, Status>;

fn require(condition: bool, otherwise: Status) -> Result<(), Status> {
    condition.then_some(()).ok_or(otherwise)
}

/// The file, and the controllers through which hosts use it.
pub struct Subsystem {
    name: String,
    file: File,
    blocks: u64,
    /// Linux reports a failed writeback to one sync only, and the data is lost all the same.
    has_lost_data: AtomicBool,
    controllers: Mutex<Controllers>,
}

#[derive(Default)]
struct Controllers {
    by_id: HashMap<u16, Weak<Controller>>,
    last_id: u16,
}

impl Subsystem {
    /// With `len`, the file is created or lengthened as needed.
    pub fn open(name: &str, path: &Path, len: Option<u64>) -> anyhow::Result<Self> {
        let mut file = (File::options().read(true).write(true))
            .create(len.is_some())
            .custom_flags(libc::O_DIRECT)
            .open(path)
            .with_context(|| format!("cannot open {path:?} with O_DIRECT"))?;
        let old_len = file.seek(SeekFrom::End(0))?;
        let len = len.unwrap_or(0).max(old_len);
        if len > old_len {
            file.set_len(len)?;
            file.sync_all()?;
            // A new file's name has to be on the disk too.
            File::open(path.canonicalize()?.parent().context("no directory")?)?.sync_all()?;
        }
        ensure!(
            len >= BLOCK as u64,
            "{path:?} is shorter than a block: give --mebibytes"
        );
        Ok(Self {
            name: name.to_owned(),
            file,
            blocks: len / BLOCK as u64,
            has_lost_data: AtomicBool::new(false),
            controllers: Mutex::default(),
        })
    }

    fn flush(&self) -> Outcome {
        if self.file.sync_data().is_err() {
            self.has_lost_data.store(true, Ordering::Relaxed);
        }
        require(
            !self.has_lost_data.load(Ordering::Relaxed),
            Status::WRITE_FAULT,
        )
        .map(|()| 0)
    }

    /// The offset and length of a read or write.
    fn extent(&self, command: &Command) -> Result<(u64, usize), Status> {
        let first = u64::from(command.word(10)) | u64::from(command.word(11)) << 32;
        let blocks = usize::from(command.word(12) as u16) + 1;
        require(command.namespace == NAMESPACE, Status::INVALID_NAMESPACE)?;
        require(blocks * BLOCK <= MAX_TRANSFER, Status::INVALID_FIELD)?;
        let end = first.saturating_add(blocks as u64);
        require(end <= self.blocks, Status::BLOCK_OUT_OF_RANGE)?;
        Ok((first * BLOCK as u64, blocks * BLOCK))
    }

    fn new_controller(&self, host: &ConnectData) -> Result<Arc<Controller>, Status> {
        let mut controllers = self.controllers.lock().expect("no holder panics");
        controllers.by_id.retain(|_, it| it.strong_count() != 0);
        // In turn, so that a late queue of an old controller does not find a new one.
        let id = (controllers.last_id + 1..=LAST_CONTROLLER)
            .chain(1..=controllers.last_id)
            .find(|id| !controllers.by_id.contains_key(id))
            .ok_or(Status::CONTROLLER_BUSY)?;
        let controller = Arc::new(Controller {
            id,
            host: (host.host_id, host.host),
            state: Mutex::new(State {
                configuration: 0,
                keep_alive: Duration::ZERO,
                last_heard: Instant::now(),
                has_ended: false,
            }),
        });
        controllers.by_id.insert(id, Arc::downgrade(&controller));
        controllers.last_id = id;
        Ok(controller)
    }

    fn controller_of(&self, host: &ConnectData) -> Option<Arc<Controller>> {
        let controllers = self.controllers.lock().expect("no holder panics");
        let controller = controllers.by_id.get(&host.controller.get())?.upgrade()?;
        (controller.host == (host.host_id, host.host)).then_some(controller)
    }
}

/// One host's admin queue and I/O queues, which may be on different threads.
struct Controller {
    id: u16,
    host: ([u8; 16], [u8; 256]),
    state: Mutex<State>,
}

struct State {
    configuration: u32,
    /// Zero if the host sends none.
    keep_alive: Duration,
    last_heard: Instant,
    has_ended: bool,
}

impl Controller {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn is_ready(&self) -> bool {
        let state = self.state();
        !state.has_ended && state.configuration & property::ENABLE != 0
    }

    fn set_keep_alive(&self, milliseconds: u32) {
        let mut state = self.state();
        state.keep_alive = Duration::from_millis(milliseconds.into());
        state.last_heard = Instant::now();
    }
}

/// The data that a command moves, in bytes.
pub enum Transfer {
    None,
    FromHost(usize),
    ToHost(usize),
    /// It waits for an event, and this target has none.
    Parked,
}

/// One queue's part in a controller.
pub struct Session {
    subsystem: Arc<Subsystem>,
    queue: u16,
    opened: Instant,
    controller: Option<Arc<Controller>>,
    has_event_request: bool,
}

impl Session {
    pub fn new(subsystem: &Arc<Subsystem>, queue: u16) -> Self {
        Self {
            subsystem: Arc::clone(subsystem),
            queue,
            opened: Instant::now(),
            controller: None,
            has_event_request: false,
        }
    }

    /// A host that has lost power sends no disconnect, so only its silence frees its queues.
    pub fn is_wanted(&self, now: Instant) -> bool {
        let Some(state) = self.controller.as_ref().map(|it| it.state()) else {
            return now - self.opened < TIME_TO_CONNECT;
        };
        let is_silent =
            !state.keep_alive.is_zero() && now - state.last_heard > 2 * state.keep_alive;
        !state.has_ended && !is_silent
    }

    /// Checks a command before any data moves for it.
    pub fn admit(&mut self, command: &Command) -> Result<Transfer, Status> {
        require(command.flags == Command::FLAGS, Status::INVALID_FIELD)?;
        let is_admin = self.queue == ADMIN_QUEUE;
        match (command.fabrics_kind(), &self.controller) {
            (Some(fabrics::CONNECT), None) => {
                return Ok(Transfer::FromHost(size_of::<ConnectData>()));
            }
            (Some(fabrics::CONNECT), _) | (_, None) => return Err(Status::OUT_OF_SEQUENCE),
            (Some(fabrics::GET_PROPERTY | fabrics::SET_PROPERTY), _) if is_admin => {
                return Ok(Transfer::None);
            }
            (_, Some(controller)) => require(controller.is_ready(), Status::OUT_OF_SEQUENCE)?,
        }
        Ok(match (is_admin, command.opcode) {
            (false, opcode::READ) => Transfer::ToHost(self.subsystem.extent(command)?.1),
            (false, opcode::WRITE) => Transfer::FromHost(self.subsystem.extent(command)?.1),
            (false, opcode::FLUSH) => Transfer::None,
            (true, opcode::IDENTIFY) => Transfer::ToHost(PAGE),
            (true, opcode::GET_LOG_PAGE) => {
                let words = (command.word(10) >> 16 | command.word(11) << 16) as usize + 1;
                require(4 * words <= PAGE, Status::INVALID_FIELD)?;
                Transfer::ToHost(4 * words)
            }
            (true, opcode::SET_FEATURES | opcode::KEEP_ALIVE | opcode::ABORT) => Transfer::None,
            (true, opcode::ASYNC_EVENT) => {
                let is_first = !std::mem::replace(&mut self.has_event_request, true);
                require(is_first, Status::TOO_MANY_EVENT_REQUESTS)?;
                Transfer::Parked
            }
            _ => return Err(Status::INVALID_OPCODE),
        })
    }

    /// Runs a command that was admitted. `input` or `output` has the length of its transfer.
    pub fn execute(&mut self, command: &Command, input: &[u8], output: &mut [u8]) -> Outcome {
        match (command.fabrics_kind(), &self.controller) {
            (Some(fabrics::CONNECT), None) => self.connect(command, input),
            (Some(fabrics::CONNECT), _) | (_, None) => Err(Status::OUT_OF_SEQUENCE),
            (Some(kind), Some(controller)) => self.property(controller, kind, command),
            (None, Some(controller)) if self.queue == ADMIN_QUEUE => {
                self.administer(controller, command, output)
            }
            (None, Some(controller)) => {
                // A write from before a reset must not land on top of one from after it.
                require(controller.is_ready(), Status::OUT_OF_SEQUENCE)?;
                self.input_output(command, input, output)
            }
        }
    }

    fn input_output(&self, command: &Command, input: &[u8], output: &mut [u8]) -> Outcome {
        let subsystem = &*self.subsystem;
        if command.opcode == opcode::FLUSH {
            let is_ours = [NAMESPACE, u32::MAX].contains(&command.namespace.get());
            require(is_ours, Status::INVALID_NAMESPACE)?;
            return subsystem.flush();
        }
        let (file, (offset, _)) = (&subsystem.file, subsystem.extent(command)?);
        if command.opcode == opcode::READ {
            file.read_exact_at(output, offset)
                .or(Err(Status::READ_ERROR))?;
            return Ok(0);
        }
        file.write_all_at(input, offset)
            .or(Err(Status::WRITE_FAULT))?;
        match command.word(12) & Command::FORCE_UNIT_ACCESS {
            0 => Ok(0),
            _ => subsystem.flush(),
        }
    }

    fn connect(&mut self, command: &Command, input: &[u8]) -> Outcome {
        const WRONG: Status = Status::CONNECT_PARAMETERS;
        let host = ConnectData::ref_from_bytes(input).or(Err(Status::WRONG_DATA_LENGTH))?;
        let (format, queue) = (command.word(10) as u16, (command.word(10) >> 16) as u16);
        require(format == 0, Status::CONNECT_FORMAT)?;
        let name = host.subsystem.split(|&byte| byte == 0).next();
        require(
            name == Some(self.subsystem.name.as_bytes()) && queue == self.queue,
            WRONG,
        )?;
        let controller = if queue == ADMIN_QUEUE {
            require(host.controller == ANY_CONTROLLER, WRONG)?;
            let controller = self.subsystem.new_controller(host)?;
            controller.set_keep_alive(command.word(12));
            controller
        } else {
            let controller = self.subsystem.controller_of(host);
            controller.filter(|it| it.is_ready()).ok_or(WRONG)?
        };
        Ok(self.controller.insert(controller).id.into())
    }

    fn property(&self, controller: &Controller, kind: u8, command: &Command) -> Outcome {
        /// The queue depth, 15 s to become ready, and the NVM command set.
        const CAPABILITIES: u64 = (MAX_DEPTH as u64 - 1) | 30 << 24 | 1 << 37;
        let configuration = controller.state().configuration;
        Ok(match (kind, command.word(11)) {
            (fabrics::GET_PROPERTY, property::CAPABILITIES) => CAPABILITIES,
            (fabrics::GET_PROPERTY, property::VERSION) => VERSION_1_3.into(),
            (fabrics::GET_PROPERTY, property::CONFIGURATION) => configuration.into(),
            (fabrics::GET_PROPERTY, property::STATUS) => {
                let when =
                    |bits: u32, status: u32| if configuration & bits != 0 { status } else { 0 };
                let ready = when(property::ENABLE, property::READY);
                (ready | when(property::SHUTDOWN, property::SHUTDOWN_COMPLETE)).into()
            }
            (fabrics::SET_PROPERTY, property::CONFIGURATION) => {
                if command.word(12) & property::SHUTDOWN != 0 {
                    self.subsystem.flush()?;
                }
                controller.state().configuration = command.word(12);
                0
            }
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    fn administer(&self, controller: &Controller, command: &Command, output: &mut [u8]) -> Outcome {
        output.fill(0);
        controller.state().last_heard = Instant::now();
        match (command.opcode, command.word(10) & 0xff) {
            (opcode::IDENTIFY, what) => self.identify(controller, what, command, output)?,
            // Errors, health and firmware slots, in which there is nothing to report.
            (opcode::GET_LOG_PAGE, 1..=3) => {}
            (opcode::GET_LOG_PAGE, _) => return Err(Status::INVALID_LOG_PAGE),
            (opcode::SET_FEATURES, feature::QUEUE_COUNT) => {
                // Of submission queues, and of completion queues.
                return Ok(u64::from(MAX_QUEUES - 1) * 0x1_0001);
            }
            (opcode::SET_FEATURES, feature::KEEP_ALIVE) => {
                controller.set_keep_alive(command.word(11))
            }
            (opcode::SET_FEATURES, feature::ASYNC_EVENTS) | (opcode::KEEP_ALIVE, _) => {}
            // The command was not aborted.
            (opcode::ABORT, _) => return Ok(1),
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(0)
    }

    fn identify(
        &self,
        controller: &Controller,
        what: u32,
        command: &Command,
        page: &mut [u8],
    ) -> Result<(), Status> {
        let namespace = command.namespace.get();
        match what {
            identify::CONTROLLER => {
                let identity = ControllerIdentity::mut_from_bytes(page).expect("a page");
                self.describe(controller, identity);
            }
            identify::ACTIVE_NAMESPACES if namespace < NAMESPACE => {
                page[..4].copy_from_slice(NAMESPACE.to_le().as_bytes());
            }
            identify::ACTIVE_NAMESPACES => {}
            identify::NAMESPACE => {
                require(namespace == NAMESPACE, Status::INVALID_NAMESPACE)?;
                let identity = NamespaceIdentity::mut_from_bytes(page).expect("a page");
                [identity.nsze, identity.ncap, identity.nuse] = [self.subsystem.blocks.into(); 3];
                identity.nmic = 1; // Every controller has it.
                identity.lbaf[0].log_block_size = BLOCK.ilog2() as u8;
            }
            identify::NAMESPACE_IDS => require(namespace == NAMESPACE, Status::INVALID_NAMESPACE)?,
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(())
    }

    fn describe(&self, controller: &Controller, identity: &mut ControllerIdentity) {
        // Linux names the disk by its serial number, so that stays the same over a restart.
        let mut serial = DefaultHasher::new();
        self.subsystem.name.hash(&mut serial);
        identity.sn = padded(&format!("{:016x}", serial.finish()), b' ');
        identity.mn = padded("mlx5-direct example", b' ');
        identity.fr = padded(env!("CARGO_PKG_VERSION"), b' ');
        identity.subnqn = padded(&self.subsystem.name, 0);
        identity.cntlid.set(controller.id);
        identity.ver.set(VERSION_1_3);
        identity.nn.set(NAMESPACE);
        identity.cmic = 2; // The subsystem may have several controllers.
        identity.vwc = 1; // Writes need a flush.
        identity.kas.set(10); // Keep-alives are checked every second.
        identity.mdts = (MAX_TRANSFER / PAGE).ilog2() as u8;
        identity.maxcmd.set(MAX_DEPTH);
        (identity.sqes, identity.cqes) = (0x66, 0x44); // Commands of 64 bytes, responses of 16.
        identity.sgls.set(1 | 1 << 2 | 1 << 20); // Descriptors: keyed, or in the capsule.
        identity.msdbd = 1;
        identity
            .ioccsz
            .set(((size_of::<Command>() + BLOCK) / 16) as u32);
        identity.iorcsz.set(1);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(controller) = &self.controller
            && self.queue == ADMIN_QUEUE
        {
            controller.state().has_ended = true;
        }
    }
}
