//! An open card, and its protection domains.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::registers::Registers;
use super::user_indices::UserIndices;
use crate::types::{
    AsyncEvent, Capabilities, DeviceInfo, DeviceOptions, GidEntry, PortInfo, PortNumber, Result,
};
use crate::uverbs_ioctl::{self, Context, Handle, Object, kind};

struct Shared {
    context: Arc<Context>,
    registers: Arc<Registers>,
    user_indices: Arc<UserIndices>,
}

/// An open ConnectX card. Clones are handles to the same one, and everything made from it keeps it open.
///
/// Its descriptor is readable while [`next_event`](Self::next_event) has something to give.
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_open_device"))]
pub struct Device(Arc<Shared>);

impl Device {
    /// The mlx5 devices whose nodes this process may open. It fails, and says what is missing, if
    /// there is none.
    #[doc(alias("ibv_get_device_list", "ibv_get_device_name", "ibv_get_device_guid"))]
    pub fn list() -> Result<Vec<DeviceInfo>> {
        uverbs_ioctl::list_devices()
    }

    /// Opens a device by its name (`mlx5_0`), PCI address or node, or by a network interface of the
    /// caller's namespace: the card's own, or a bond, VLAN or macvlan on it.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, &DeviceOptions::default())
    }

    /// As [`open`](Self::open), with options.
    pub fn open_with(name: &str, options: &DeviceOptions) -> Result<Self> {
        Self::new(Context::open(name, options)?, options)
    }

    /// Opens an embedded software card. The library never does this by itself.
    #[cfg(feature = "sim")]
    pub fn open_sim(card: &mlx5_sim::Card) -> Result<Self> {
        Self::open_sim_with(card, &DeviceOptions::default())
    }

    /// As [`open_sim`](Self::open_sim), with options.
    #[cfg(feature = "sim")]
    pub fn open_sim_with(card: &mlx5_sim::Card, options: &DeviceOptions) -> Result<Self> {
        Self::new(Context::open_sim(card, options)?, options)
    }

    fn new(context: Arc<Context>, options: &DeviceOptions) -> Result<Self> {
        let registers = Arc::new(Registers::new(&context, options.blueflame_registers)?);
        Ok(Self(Arc::new(Shared {
            context,
            registers,
            user_indices: Arc::new(UserIndices::new()?),
        })))
    }

    pub(crate) fn downgrade(&self) -> WeakDevice {
        WeakDevice(Arc::downgrade(&self.0))
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(super) fn registers(&self) -> &Arc<Registers> {
        &self.0.registers
    }

    pub(super) fn user_indices(&self) -> &Arc<UserIndices> {
        &self.0.user_indices
    }

    /// Its name, identity and place in the machine.
    pub fn info(&self) -> &DeviceInfo {
        self.context().info()
    }

    /// Its limits and features.
    #[doc(alias("ibv_query_device", "ibv_query_device_ex"))]
    pub fn capabilities(&self) -> &Capabilities {
        self.context().capabilities()
    }

    /// Queries a port.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, port: PortNumber) -> Result<PortInfo> {
        self.context().query_port(port)
    }

    /// Queries the entries of a port's GID table that are in use.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex", "ibv_query_gid_table"))]
    pub fn gids(&self, port: PortNumber) -> Result<Vec<GidEntry>> {
        self.context().query_gid_table(port)
    }

    /// The next asynchronous event, without waiting. It also probes the peers of the device's
    /// [connections](crate::cm) when that is due, for which the descriptor becomes readable too.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        self.context().probe_peers();
        self.context().next_async_event()
    }

    /// Fails once the device has been removed or has failed. It takes no event away.
    ///
    /// To get a failed device's buffers back, call
    /// [`CompletionQueue::check_health`](crate::CompletionQueue::check_health) instead.
    pub fn check_health(&self) -> Result<()> {
        self.context().check_health(drop)
    }

    /// Creates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        Ok(ProtectionDomain(Arc::new(Domain {
            kernel: self.context().alloc_pd()?,
            device: self.clone(),
            has_had_dma_buf: AtomicBool::new(false),
        })))
    }
}

/// Names a [`Device`] without keeping it open.
pub(crate) struct WeakDevice(Weak<Shared>);

impl WeakDevice {
    pub(crate) fn upgrade(&self) -> Option<Device> {
        self.0.upgrade().map(Device)
    }
}

/// Handles are equal when they come from one call to `open`.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context().pending_events_fd()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}

/// The scope of memory keys: a queue pair can use, and its peer can reach, only the memory of its
/// own domain. Clones are handles to the same one.
#[derive(Clone, Debug)]
#[doc(alias("rdma_reg_msgs", "rdma_reg_read", "rdma_reg_write"))]
pub struct ProtectionDomain(Arc<Domain>);

#[derive(Debug)]
struct Domain {
    kernel: Object<kind::Pd>,
    device: Device,
    has_had_dma_buf: AtomicBool,
}

impl ProtectionDomain {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.device().context()
    }

    pub(crate) fn handle(&self) -> Handle<kind::Pd> {
        self.0.kernel.handle()
    }

    pub(in crate::verbs) fn note_dma_buf(&self) {
        self.0.has_had_dma_buf.store(true, Ordering::Relaxed);
    }

    /// Whether a new queue may leave small messages for the CPU to copy. The card is told when a QP
    /// is made, and cannot be told otherwise later or for one receive.
    pub(in crate::verbs) fn allows_scatter_to_cqe(&self) -> bool {
        !self.0.has_had_dma_buf.load(Ordering::Relaxed)
    }
}

impl ProtectionDomain {
    /// A number that no other domain has while this one lives.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}
