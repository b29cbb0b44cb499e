//! XRC domains and their target queue pairs.

use std::os::fd::AsFd;
use std::sync::Arc;

use crate::types::{Error, QpNumber, QpType, Result};
use crate::uverbs_ioctl::{Handle, KernelQp, Object, XrcdSource, kind};
use crate::verbs::qp::{QpHandle, QpOptions};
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
#[derive(Clone, Debug)]
pub struct XrcDomain(Arc<(Object<kind::Xrcd>, Device)>);

impl Device {
    /// Creates an XRC domain that no other process can open.
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        XrcDomain::new(self, XrcdSource::Private)
    }

    /// Opens the XRC domain that is tied to the inode of `file`, which processes can so share.
    pub fn open_xrc_domain(&self, file: impl AsFd, mode: XrcOpen) -> Result<XrcDomain> {
        let source = match mode {
            XrcOpen::OpenOrCreate => XrcdSource::OpenOrCreate,
            XrcOpen::Existing => XrcdSource::Existing,
            XrcOpen::CreateNew => XrcdSource::CreateNew,
        };
        XrcDomain::new(self, source(file.as_fd()))
    }
}

impl XrcDomain {
    fn new(device: &Device, source: XrcdSource<'_>) -> Result<Self> {
        Ok(Self(Arc::new((
            device.context().open_xrcd(source)?,
            device.clone(),
        ))))
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.1
    }

    pub(super) fn handle(&self) -> Handle<kind::Xrcd> {
        self.0.0.handle()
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
    /// goes, in any process.
    pub fn create_target(&self, connection: &ConnectOptions) -> Result<QpHandle> {
        let target = self.target(
            self.device().context().create_xrc_target(self.handle())?,
            connection,
        );
        target.initialise()?;
        Ok(target)
    }

    /// Opens a target that this or another process created in this domain. `connection` is used only
    /// if this handle is the one to connect it. The kernel sends an opened handle no events.
    pub fn open_target(&self, number: QpNumber, connection: &ConnectOptions) -> Result<QpHandle> {
        Ok(self.target(
            self.device()
                .context()
                .open_xrc_target(self.handle(), number)?,
            connection,
        ))
    }

    fn target(&self, kernel: KernelQp, connection: &ConnectOptions) -> QpHandle {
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
            self.clone(),
        )
    }
}
