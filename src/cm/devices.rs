//! Finds the open device behind the kernel's choice of route.

use std::net::SocketAddr;

use super::{Options, shared_devices};
use crate::types::{Error, Mtu, PortNumber, Result};
use crate::uverbs_ioctl::cm::{CmId, RouteDevice};
use crate::verbs::qp::QpHandle;
use crate::verbs::waiting::Sources;
use crate::verbs::{Device, ProtectionDomain};

/// The two ends of a route, and the domain on the device that it leaves by.
#[derive(Clone, Debug)]
pub(super) struct Ends {
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) port: PortNumber,
    pub(super) pd: ProtectionDomain,
    pub(super) mtu: Option<Mtu>,
}

/// The domains that routes may use: the caller's alone, or else one on each device as needed.
#[derive(Debug)]
pub(super) struct Domains {
    open: Vec<ProtectionDomain>,
    given: bool,
}

impl Domains {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let pd = match (options.given_pd(), options.device()) {
            (Some(pd), _) => Some(pd.clone()),
            (None, device) => device.map(Device::create_pd).transpose()?,
        };
        Ok(Self {
            given: pd.is_some(),
            open: pd.into_iter().collect(),
        })
    }

    fn given_device(&self) -> Option<&Device> {
        let given = self.open.first().filter(|_| self.given);
        given.map(ProtectionDomain::device)
    }

    /// Fails if the caller gave a device, and that is known to have failed.
    pub(super) fn check_device(&self, operation: &'static str) -> Result<()> {
        (self.given_device()).map_or(Ok(()), |device| check_device(operation, device))
    }

    /// What wakes a wait for the events of `id`. Until it is bound to a device, it hears of no removal.
    pub(super) fn sources<'a>(&'a self, id: &'a CmId) -> Sources<'a> {
        (self.given_device())
            .map_or_else(
                || Sources::without_device(id.timebase()),
                Sources::of_device,
            )
            .watching([id.watch()])
    }

    /// The ends of an id that is bound to a device. `None` if that device is not one for us.
    pub(super) fn locate(&mut self, id: &CmId) -> Result<Option<Ends>> {
        let route = id.route()?;
        let (Some(local), Some(device)) = (route.local, route.device) else {
            return Ok(None);
        };
        let ends = |pd: &ProtectionDomain| Ends {
            local: super::canonical(local),
            // An id that only joins a group has no peer.
            peer: super::canonical(route.peer.unwrap_or(local)),
            port: device.port,
            pd: pd.clone(),
            mtu: device.mtu,
        };
        if !self.given {
            // A device that was removed comes back as a new one with the same GUID.
            self.open.retain(|pd| pd.device().check_health().is_ok());
        }
        for pd in &self.open {
            if carries(pd.device(), &device, self.given)? {
                return Ok(Some(ends(pd)));
            }
        }
        if self.given {
            return Ok(None);
        }
        let fits = |candidate: &Device| carries(candidate, &device, false);
        let Some(shared) = shared_devices::find(device.guid, fits)? else {
            return Ok(None);
        };
        self.open.push(shared.create_pd()?);
        Ok(self.open.last().map(ends))
    }

    /// As [`Self::locate`], for a caller to whom the wrong device is an error.
    pub(super) fn require(
        &mut self,
        operation: &'static str,
        id: &CmId,
        address: SocketAddr,
    ) -> Result<Ends> {
        self.locate(id)?.ok_or_else(|| match self.open.first().filter(|_| self.given) {
            Some(pd) => {
                let (ip, name) = (address.ip(), &pd.device().info().name);
                let reason = format!("{ip} is reached by another device than {name}; set `Options::source` to an address of {name}");
                Error::invalid(operation, "the address", reason)
            }
            None => Error::NoRdmaDevice { address: address.ip(), errno: libc::ENODEV },
        })
    }
}

/// Fails if a fatal event has been read. rdma_cm reports a removal, but not a card that has only failed.
pub(super) fn check_device(operation: &'static str, device: &Device) -> Result<()> {
    if device.context().has_failed() {
        return Err(Error::DeviceRemoved { operation });
    }
    Ok(())
}

fn carries(device: &Device, route: &RouteDevice, is_given: bool) -> Result<bool> {
    let card = device.capabilities();
    if card.guid != route.guid || route.port.get() > card.ports {
        return Ok(false);
    }
    // Every virtual function that was given no GUID has zero, so only the GID tells those apart.
    // Another network namespace may have the same address on another function.
    Ok(route.guid.get() != 0
        || device
            .gids(route.port)?
            .iter()
            .any(|entry| entry.gid == route.gid && (is_given || !entry.foreign)))
}

/// Refuses a QP of another device than the route's, whose domain `pd` is.
pub(super) fn check_same_device(
    operation: &'static str,
    qp: &QpHandle,
    pd: &ProtectionDomain,
) -> Result<()> {
    let (ours, routes) = (&qp.device().info().name, &pd.device().info().name);
    if ours != routes {
        return Err(Error::invalid(
            operation,
            "the QP",
            format!("is on {ours}, but the route uses {routes}"),
        ));
    }
    Ok(())
}
