//! An open device.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::process;
use std::sync::Arc;

use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::ioctl::{attribute, method, object};
use super::abi::mlx5;
use super::abi::verbs::{GetContext, GetContextResponse, command};
use super::cm::Manager;
use super::command::{Command, Ioctl};
use super::device::query_capabilities;
use super::discovery;
use super::events::Events;
use super::seam::{DeviceFile, Sysfs, set_nonblocking};
use crate::os::kernel;
use crate::os::memlock::Memlock;
use crate::os::sysfs::optional;
use crate::types::{
    Capabilities, DeviceInfo, DeviceOptions, Error, LinkLayer, PortNumber, Result, Transport,
};

/// What the kernel says about the card's rings and registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingLimits {
    /// The bytes of one BlueFlame register, both halves together. Zero means no BlueFlame.
    pub(crate) blueflame_register_size: u32,
    /// The bytes of the largest send WQE.
    pub(crate) max_send_wqe_size: u32,
    /// The bytes of the largest receive WQE.
    pub(crate) max_receive_wqe_size: u32,
    /// The most 64-byte blocks in a send ring.
    pub(crate) max_send_blocks: u32,
    /// The most entries in a receive ring.
    pub(crate) max_receive_entries: u32,
    /// The bytes between UARs in one mapping.
    pub(crate) uar_size: usize,
    /// The UARs in one mapping, which have consecutive page ids.
    pub(crate) uars_per_page: u32,
}

/// A user context on one device. Everything made from it keeps it open.
#[derive(Debug)]
pub(crate) struct Context {
    pub(super) events: Events,
    pub(super) file: DeviceFile,
    pub(super) transport: Transport,
    /// Whether the GIDs of other network namespaces count as the caller's own.
    pub(super) any_namespace: bool,
    real_time_stamps: bool,
    pub(super) has_ece: bool,
    /// Of each port. Changing one makes a new device.
    link_layers: Vec<LinkLayer>,
    /// Where in its page the card's counter lies, if the kernel lets us map that page.
    pub(super) counter_offset: Option<usize>,
    pub(super) sysfs: Sysfs,
    info: DeviceInfo,
    capabilities: Capabilities,
    limits: RingLimits,
    /// The process that opened it.
    owner: u32,
}

impl Context {
    /// Opens a device of the running kernel, as found by `find_devices`.
    fn open_device(info: &DeviceInfo, options: &DeviceOptions) -> Result<Arc<Self>> {
        let Some(node) = &info.node else {
            return Err(Error::invalid(
                "open the device",
                "device",
                "is a software card",
            ));
        };
        let sysfs = Sysfs::Kernel(discovery::device_directory(&info.name));
        Self::new(DeviceFile::open(node)?, sysfs, info.clone(), options)
    }

    /// Opens the first device that goes by `name` and will open.
    pub(crate) fn open(name: &str, options: &DeviceOptions) -> Result<Arc<Self>> {
        kernel::check()?;
        let devices = discovery::find_devices(name)?;
        let mut opened = devices.iter().map(|info| Self::open_device(info, options));
        let best = opened.next().expect("a name that is found has a device");
        best.or_else(|error| opened.find_map(Result::ok).ok_or(error))
    }

    /// Opens an embedded software card.
    #[cfg(feature = "sim")]
    pub(crate) fn open_sim(card: &mlx5_sim::Card, options: &DeviceOptions) -> Result<Arc<Self>> {
        let file = mlx5_sim::embedded::open_uverbs(card)
            .map_err(|error| Error::io("open the software card", &error))?;
        let sysfs = Sysfs::Sim(card.clone());
        let mut info = discovery::describe(card.name(), &sysfs)?;
        info.interfaces.push(card.interface_name().to_owned());
        Self::new(DeviceFile::Sim(file), sysfs, info, options)
    }

    fn new(
        file: DeviceFile,
        sysfs: Sysfs,
        info: DeviceInfo,
        options: &DeviceOptions,
    ) -> Result<Arc<Self>> {
        let transport = options.transport;
        let (async_fd, vectors, driver) = get_context(&file, transport)
            .map_err(|errno| Error::kernel("create a context on the device", errno))?;
        set_nonblocking(&async_fd)?;
        if driver.tot_bfregs != 0 {
            return Err(kernel::too_old("dynamic UARs"));
        }
        if driver.cqe_version != 1 {
            let why = "its completions carry no user index; use a ConnectX-4 or later";
            return Err(Error::unsupported("this card", why));
        }
        let capabilities = query_capabilities(&file, transport, vectors, &driver)
            .map_err(|errno| Error::kernel("query the device", errno))?;
        let link_layers = (1..=capabilities.ports).map(|port| {
            let text = optional(sysfs.read(&format!("ports/{port}/link_layer")))?;
            Ok(match text.as_deref() {
                Some("Ethernet") => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            })
        });
        let link_layers = link_layers.collect::<Result<_>>()?;
        let has_counter = driver.comp_mask & mlx5::context::CORE_CLOCK_OFFSET != 0;
        let limits = RingLimits {
            blueflame_register_size: driver.bf_reg_size,
            max_send_wqe_size: driver.max_sq_desc_sz.into(),
            max_receive_wqe_size: driver.max_rq_desc_sz.into(),
            max_send_blocks: driver.max_send_wqebb,
            max_receive_entries: driver.max_recv_wr,
            uar_size: 1 << driver.log_uar_size,
            uars_per_page: driver.num_uars_per_page.max(1),
        };
        tracing::debug!(device = info.name, ?transport, ?limits, "opened the device");
        let events = Events::new(async_fd, Manager::of(&sysfs))
            .map_err(|errno| Error::kernel("watch for events", errno))?;
        Ok(Arc::new(Self {
            events,
            file,
            transport,
            any_namespace: options.any_namespace,
            real_time_stamps: options.real_time_stamps && capabilities.real_time_clock,
            has_ece: driver.comp_mask & mlx5::context::ECE != 0,
            link_layers,
            counter_offset: has_counter.then_some(driver.hca_core_clock_offset as usize),
            sysfs,
            info,
            capabilities,
            limits,
            owner: process::id(),
        }))
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The device's capabilities, as queried when it was opened.
    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    pub(crate) fn limits(&self) -> &RingLimits {
        &self.limits
    }

    /// Whether completions are stamped from the card's real-time clock, and not its counter.
    pub(crate) fn real_time_stamps(&self) -> bool {
        self.real_time_stamps
    }

    pub(crate) fn is_roce(&self, port: PortNumber) -> bool {
        let index = usize::from(port.get()).wrapping_sub(1);
        self.link_layers.get(index) == Some(&LinkLayer::Ethernet)
    }

    /// Linux stamps an XRC target from the counter whatever its CQs ask for, and refuses an
    /// initiator whose CQ asks for real time.
    pub(super) fn check_xrc(&self) -> Result<()> {
        let why = if !self.capabilities.xrc {
            "the card does not offer it"
        } else if self.real_time_stamps {
            "Linux gives it no real-time stamps; open the device with \
             `DeviceOptions::real_time_stamps(false)`"
        } else {
            return Ok(());
        };
        Err(Error::unsupported("XRC", why))
    }

    /// The software card behind this context, if it is one.
    #[cfg(feature = "sim")]
    pub(crate) fn sim_card(&self) -> Option<&mlx5_sim::Card> {
        match &self.sysfs {
            Sysfs::Sim(card) => Some(card),
            Sysfs::Kernel(_) => None,
        }
    }

    /// Reads an attribute below the device's sysfs directory, such as
    /// `ports/1/hw_counters/out_of_buffer`.
    pub(crate) fn read_sysfs(&self, attribute: &str) -> Result<String> {
        let text = self.sysfs.read(attribute);
        tracing::trace!(attribute, ?text, "read sysfs");
        text.map_err(|error| Error::io("read a sysfs attribute of the device", &error))
    }

    /// Fails in a forked child. The kernel would let it take the parent's events, and attach queues
    /// to the parent's CQs under user indices that the parent gives out too.
    pub(crate) fn check_owner(&self, operation: &'static str) -> Result<()> {
        if self.owner == process::id() {
            Ok(())
        } else {
            Err(Error::Forked { operation })
        }
    }

    pub(super) fn run(&self, operation: &'static str, command: Command<'_>) -> Result<()> {
        self.check_owner(operation)?;
        command
            .run(&self.file, self.transport)
            .map_err(|errno| self.explain(operation, errno))
    }

    pub(super) fn ioctl(&self, operation: &'static str, call: &mut Ioctl<'_>) -> Result<u32> {
        self.check_owner(operation)?;
        call.run(&self.file)
            .map_err(|errno| self.explain(operation, errno))
    }

    pub(super) fn explain(&self, operation: &'static str, errno: Errno) -> Error {
        tracing::debug!(device = self.info.name, operation, %errno, "the kernel refused a command");
        match errno {
            // Firmware failures give EIO too, so ask again with a command that needs no firmware.
            Errno::EIO if self.is_disassociated() => Error::DeviceRemoved { operation },
            Errno::EACCES if self.transport == Transport::Write => {
                Error::CredentialsChanged { operation }
            }
            _ => Error::kernel(operation, errno),
        }
    }
}

/// Returns the async descriptor, the number of completion vectors and the driver's response.
fn get_context(
    file: &DeviceFile,
    transport: Transport,
) -> Result<(OwnedFd, u32, mlx5::ContextResponse), Errno> {
    let request = mlx5::ContextRequest {
        // Dynamic mode allocates none of these, but the kernel still checks the pair.
        total_num_bfregs: 16,
        num_low_latency_bfregs: 4,
        max_cqe_version: 1,
        lib_caps: mlx5::LIBRARY_4K_UAR | mlx5::library::DYN_UAR,
        ..Default::default()
    };
    let mut driver = mlx5::ContextResponse::default();
    let mut core = GetContextResponse::default();
    match transport {
        Transport::Ioctl => {
            Ioctl::new(object::DEVICE, method::GET_CONTEXT)
                .output(
                    attribute::GET_CONTEXT_NUM_COMP_VECTORS,
                    &mut core.num_comp_vectors,
                )
                .output(attribute::GET_CONTEXT_CORE_SUPPORT, &mut 0u64)
                .driver(request.as_bytes(), driver.as_mut_bytes())
                .run(file)?;
            // An object is bound to the async descriptor when it is created, so this comes first.
            core.async_fd = Ioctl::new(object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC)
                .creates(attribute::ASYNC_EVENT_ALLOC_FD_HANDLE)
                .run(file)?;
        }
        Transport::Write => Command::plain(command::GET_CONTEXT, &GetContext::default())
            .response(&mut core)
            .driver(request.as_bytes(), driver.as_mut_bytes())
            .run(file, transport)?,
    }
    // SAFETY: the kernel has just opened this descriptor for us.
    let async_fd = unsafe { OwnedFd::from_raw_fd(core.async_fd as RawFd) };
    Ok((async_fd, core.num_comp_vectors, driver))
}

impl Context {
    /// Blames the locked-memory limit for the failure of a command that pins `asked` bytes.
    pub(super) fn blame_memlock(&self, error: Error, asked: u64) -> Error {
        // Only the kernel's refusals can be the limit's doing.
        match error.errno().and_then(|_| self.memlock()) {
            Some(memlock) => memlock.blame(error, asked),
            None => error,
        }
    }

    /// `None` if there is no limit.
    fn memlock(&self) -> Option<Memlock> {
        #[cfg(feature = "sim")]
        if let Some(card) = self.sim_card() {
            return Some(Memlock {
                limit: card.memlock_limit()?,
                pinned: card.pinned_bytes(),
            });
        }
        Memlock::of_process()
    }
}

/// Blames a missing `CAP_NET_RAW` for the EPERM of a command that needs it.
pub(super) fn blame_net_raw(error: Error) -> Error {
    match error {
        Error::Kernel {
            operation,
            errno: libc::EPERM,
        } => Error::NeedsNetRaw { operation },
        other => other,
    }
}
