//! The card's PTP clock device, through which the kernel reads its clock for us.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use nix::time::ClockId;

use super::Context;
use super::seam::Sysfs;
use crate::types::{Error, Result};

const READ: &str = "read the card's clock from its /dev/ptp device, as pages above 4 KiB require";

#[derive(Debug)]
pub(crate) struct PtpDevice(File);

impl Context {
    pub(crate) fn open_ptp_device(&self) -> Result<PtpDevice> {
        let open = |directory: &Path| {
            let entry = fs::read_dir(directory.join("device/ptp"))?.next();
            let name = entry.ok_or(io::ErrorKind::NotFound)??.file_name();
            File::open(Path::new("/dev").join(name))
        };
        let file = match &self.sysfs {
            Sysfs::Kernel(directory) => open(directory),
            #[cfg(feature = "sim")]
            Sysfs::Sim(_) => Err(io::ErrorKind::Unsupported.into()),
        };
        file.map(PtpDevice).map_err(|error| Error::io(READ, &error))
    }
}

impl PtpDevice {
    /// The time since the clock's epoch.
    pub(crate) fn now(&self) -> Result<Duration> {
        // `FD_TO_CLOCKID` of clock_gettime(2).
        let clock = ClockId::from_raw(!self.0.as_raw_fd() << 3 | 3);
        (clock.now().map(Duration::from)).map_err(|errno| Error::kernel(READ, errno))
    }
}
