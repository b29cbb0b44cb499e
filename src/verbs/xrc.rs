//! XRC domains and their target queue pairs.

mod holders;

use std::collections::HashMap;
use std::fmt;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

pub(super) use self::holders::Hold;
use self::holders::Holders;
use crate::os::lock;
use crate::types::{Error, QpNumber, QpType, Result};
use crate::uverbs_ioctl::{Handle, KernelQp, Object, XrcdSource, kind, not_an_xrc_target};
use crate::verbs::departures::Departures;
use crate::verbs::qp::{QpHandle, QpOptions, WeakQp, XrcRole, XrcTarget};
use crate::verbs::{ConnectOptions, Device};

/// Whether a shared [`XrcDomain`] must be new, must exist, or may be either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XrcOpen {
    /// Opens the file's domain, and creates it if there is none.
    OpenOrCreate,
    /// Fails if the file has no domain.
    Existing,
    /// Fails if the file has one.
    CreateNew,
}

/// The XRC targets and shared receive queues that belong together: a message to any target may name
/// any of the queues. Clones are handles to the same one.
#[doc(alias = "ibv_xrcd")]
#[derive(Clone)]
pub struct XrcDomain {
    /// These keep `shared`, so they cannot be a part of it.
    departures: Arc<Departures>,
    shared: Arc<Shared>,
}

struct Shared {
    kernel: Object<kind::Xrcd>,
    device: Device,
    targets: Targets,
}

/// How a domain knows which handle to a target is the last.
enum Targets {
    /// Every handle is in this process, and keeps the creator's.
    Private(Mutex<HashMap<QpNumber, WeakQp>>),
    Shared(Arc<Holders>),
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain")
            .field(&self.shared.kernel)
            .finish()
    }
}

impl Device {
    /// Creates an XRC domain that no other process can open.
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        XrcDomain::new(
            self,
            XrcdSource::Private,
            Targets::Private(Mutex::default()),
        )
    }

    /// Opens the XRC domain that is tied to the inode of `file`, which processes can so share.
    ///
    /// It opens the file for reading, and counts the handles to its targets by read locks from offset 2^62 on.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn open_xrc_domain(&self, file: impl AsFd, mode: XrcOpen) -> Result<XrcDomain> {
        let source = match mode {
            XrcOpen::OpenOrCreate => XrcdSource::OpenOrCreate,
            XrcOpen::Existing => XrcdSource::Existing,
            XrcOpen::CreateNew => XrcdSource::CreateNew,
        };
        let targets = Targets::Shared(Holders::new(self, file.as_fd())?);
        XrcDomain::new(self, source(file.as_fd()), targets)
    }
}

impl XrcDomain {
    fn new(device: &Device, source: XrcdSource<'_>, targets: Targets) -> Result<Self> {
        let shared = Shared {
            targets,
            kernel: device.context().open_xrcd(source)?,
            device: device.clone(),
        };
        Ok(Self {
            departures: Arc::default(),
            shared: Arc::new(shared),
        })
    }

    /// Where a dropped target waits, and what it has to keep meanwhile.
    pub(super) fn departures(&self) -> (&Arc<Departures>, Arc<dyn Send + Sync>) {
        (&self.departures, Arc::clone(&self.shared) as _)
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    pub(super) fn handle(&self) -> Handle<kind::Xrcd> {
        self.shared.kernel.handle()
    }

    pub(super) fn check_device(&self, operation: &'static str, device: &Device) -> Result<()> {
        if self.device() != device {
            return Err(Error::invalid(
                operation,
                "the XRC domain",
                "belongs to another open device",
            ));
        }
        Ok(())
    }

    /// Creates the receiving end of an XRC connection, in INIT. It lives until the last handle to it
    /// goes, in any process. Handles that another library has opened do not count.
    #[doc(alias = "IBV_QPT_XRC_RECV")]
    pub fn create_target(&self, connection: &ConnectOptions) -> Result<QpHandle> {
        self.departures.glance();
        let kernel = self.device().context().create_xrc_target(self.handle())?;
        let targets = match &self.shared.targets {
            Targets::Private(targets) => targets,
            Targets::Shared(holders) => {
                let role = XrcRole::Shared {
                    hold: Some(holders.hold_created(kernel.number())?),
                    is_creator: true,
                };
                let target = self.target(kernel, connection, role);
                return target.initialise().map(|()| target);
            }
        };
        let target = self.target(kernel, connection, XrcRole::Creator);
        let mut targets = lock(targets);
        if targets.len() == targets.capacity() {
            targets.retain(|_, it| it.is_alive());
        }
        targets.insert(target.number(), target.downgrade());
        drop(targets);
        target.initialise()?;
        Ok(target)
    }

    /// Opens a target that this or another process created in this domain. `connection` is used only
    /// if this handle is the one to connect it. The kernel sends an opened handle no events, so in a
    /// shared domain it refuses to reset a target that has been connected.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_target(&self, number: QpNumber, connection: &ConnectOptions) -> Result<QpHandle> {
        let kernel = self
            .device()
            .context()
            .open_xrc_target(self.handle(), number)?;
        let role = match &self.shared.targets {
            Targets::Shared(holders) => XrcRole::Shared {
                hold: holders.hold_opened(number)?,
                is_creator: false,
            },
            Targets::Private(targets) => {
                let creator = lock(targets).get(&number).and_then(WeakQp::upgrade);
                // The kernel keeps a dropped target until its last-WQE event has come.
                XrcRole::Opened(creator.ok_or_else(|| not_an_xrc_target(number))?)
            }
        };
        Ok(self.target(kernel, connection, role))
    }

    fn target(&self, kernel: KernelQp, connection: &ConnectOptions, role: XrcRole) -> QpHandle {
        let options = QpOptions::new(QpType::XrcTarget).connection(connection.clone());
        let ringless = options
            .send_depth(0)
            .receive_depth(0)
            .max_inline(0)
            .send_segments(0)
            .receive_segments(0);
        QpHandle::xrc_target(
            kernel,
            ringless.blueflame(false).scatter_to_cqe(false),
            XrcTarget {
                domain: self.clone(),
                role,
            },
        )
    }
}
