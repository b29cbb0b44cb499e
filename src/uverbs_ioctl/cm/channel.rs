//! An open `/dev/infiniband/rdma_cm`, which carries the commands and events of its ids.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{CmEvent, CmId, Service};
use crate::os::watched::Watched;
use crate::types::{Error, Missing, QpType, Result};
use crate::uverbs_ioctl::abi::cm::{self as abi, command};
use crate::uverbs_ioctl::command::address;
use crate::uverbs_ioctl::list_devices;
use crate::uverbs_ioctl::seam::{DeviceFile, Sysfs, set_nonblocking};
use crate::uverbs_ioctl::timebase::Timebase;

const NODE: &str = "/dev/infiniband/rdma_cm";

/// Whose connection manager to talk to.
#[derive(Clone, Debug)]
pub(crate) enum Manager {
    Kernel,
    #[cfg(feature = "sim")]
    Sim(mlx5_sim::Fabric),
}

impl Manager {
    /// The one that knows the card with that sysfs directory.
    pub(in crate::uverbs_ioctl) fn of(sysfs: &Sysfs) -> Self {
        match sysfs {
            Sysfs::Kernel(_) => Self::Kernel,
            #[cfg(feature = "sim")]
            Sysfs::Sim(card) => Self::Sim(card.fabric().clone()),
        }
    }

    pub(in crate::uverbs_ioctl) fn timebase(&self) -> Timebase {
        match self {
            Self::Kernel => Timebase::Host,
            #[cfg(feature = "sim")]
            Self::Sim(fabric) => Timebase::of_fabric(fabric),
        }
    }

    fn open(&self) -> Result<DeviceFile> {
        let file = match self {
            Self::Kernel => DeviceFile::open(Path::new(NODE)).map_err(|error| match error {
                Error::NoDevice(Missing::Node(_))
                    if !Path::new("/sys/class/misc/rdma_cm").exists() =>
                {
                    list_devices()
                        .err()
                        .unwrap_or(Error::NoDevice(Missing::Module("rdma_ucm")))
                }
                other => other,
            })?,
            #[cfg(feature = "sim")]
            Self::Sim(fabric) => mlx5_sim::embedded::open_rdma_cm(fabric)
                .map(DeviceFile::Sim)
                .map_err(|error| Error::io("open the software connection manager", &error))?,
        };
        set_nonblocking(&file)?;
        Ok(file)
    }
}

/// Sends the command that `request` builds from its response's address.
pub(super) fn call<Request: IntoBytes + Immutable, Response: FromBytes + IntoBytes>(
    file: &DeviceFile,
    cmd: u32,
    request: impl FnOnce(u64) -> Request,
) -> Result<Response, Errno> {
    let mut response = Response::new_zeroed();
    let request = request(address(&raw mut response));
    let header = abi::Header {
        cmd,
        r#in: size_of::<Request>() as u16,
        out: size_of::<Response>() as u16,
    };
    // SAFETY: `response` is as long as the header says, and any bytes are valid for it. The only
    // other address in any request is that of an option's value, which its sender keeps alive.
    unsafe { file.write(&[header.as_bytes(), request.as_bytes()].concat()) }?;
    Ok(response)
}

pub(super) fn explain(operation: &'static str, errno: Errno) -> Error {
    tracing::debug!(operation, %errno, "the connection manager refused a command");
    match errno {
        Errno::EACCES => Error::CredentialsChanged { operation },
        // The kernel has closed the id, and the event that says so may still be unread.
        Errno::ENXIO => Error::DeviceRemoved { operation },
        _ => Error::kernel(operation, errno),
    }
}

/// It is closed when the last of its ids has gone.
#[derive(Debug)]
pub(crate) struct CmChannel {
    pub(super) file: Watched<DeviceFile>,
    pub(super) manager: Manager,
}

impl CmChannel {
    pub(crate) fn open(manager: &Manager) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            file: Watched::new(manager.open()?),
            manager: manager.clone(),
        }))
    }

    pub(crate) fn create_id(self: &Arc<Self>, service: Service) -> Result<CmId> {
        let (ps, qp_type) = match service {
            Service::Connected => (abi::port_space::TCP, QpType::Rc.code()),
            Service::Datagram => (abi::port_space::UDP, QpType::Ud.code()),
            Service::Marker => (abi::port_space::IB, QpType::RawPacket.code()),
            Service::Probe => (abi::port_space::IB, QpType::Uc.code()),
            Service::Greeting => (abi::port_space::IB, QpType::Ud.code()),
        };
        let request = |response| abi::CreateId {
            uid: service.user_id(),
            response,
            ps,
            qp_type,
            reserved: [0; 5],
        };
        let abi::CreateIdResponse { id } = call(self.file.get(), command::CREATE_ID, request)
            .map_err(|errno| explain("create a connection id", errno))?;
        tracing::debug!(id, ?service, "created a connection id");
        Ok(CmId::new(Arc::clone(self), id, service))
    }

    /// Takes charge of the id that a request has brought, and leaves it on this channel.
    pub(crate) fn take_request(self: &Arc<Self>, id: u32, service: Service) -> CmId {
        CmId::new(Arc::clone(self), id, service)
    }

    /// The next event and the number of the id that it names, without waiting.
    pub(crate) fn next_event(&self) -> Result<Option<(u32, CmEvent)>> {
        let request = |response| abi::GetEvent { response };
        match call::<_, abi::Event>(self.file.get(), command::GET_EVENT, request) {
            Ok(raw) => {
                let service = if raw.uid == Service::Datagram.user_id() {
                    Service::Datagram
                } else {
                    Service::Connected
                };
                let event = CmEvent::decode(&raw, service);
                tracing::debug!(id = raw.id, ?event, "connection manager event");
                Ok(Some((raw.id, event)))
            }
            Err(Errno::EAGAIN) => {
                self.file.mark_empty();
                Ok(None)
            }
            Err(errno) => Err(explain("read a connection event", errno)),
        }
    }
}

impl AsFd for CmChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.get().as_fd()
    }
}
