//! Addresses on the wire: address handles and multicast groups.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, MutexGuard, PoisonError};

use zerocopy::IntoBytes;

use super::UserHandle;
use super::abi::verbs::command;
use super::abi::{mlx5, qp as abi};
use super::command::Command;
use super::context::Context;
use super::object::{Handle, Object, kind};
use super::qp::KernelQp;
use crate::types::{
    AddressAttributes, Error, Gid, GidIndex, GidType, GlobalRoute, Lid, MacAddress, PortNumber,
    QpType, Result,
};

/// An address handle. With its attributes, this is all that a UD WQE's address vector needs.
#[derive(Debug)]
pub(crate) struct CreatedAh {
    _object: Object<kind::Ah>,
    /// `None` on InfiniBand.
    pub(crate) roce: Option<RoceAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RoceAddress {
    /// The next hop, as the kernel resolved it.
    pub(crate) mac: MacAddress,
    /// What goes in the vector's LID field on RoCE v2. `None` on v1.
    pub(crate) udp_source_port: Option<u16>,
}

impl From<abi::Address> for abi::Destination {
    fn from(address: abi::Address) -> Self {
        Self {
            dgid: address.grh.dgid,
            flow_label: address.grh.flow_label,
            dlid: address.dlid,
            reserved: 0,
            sgid_index: address.grh.sgid_index,
            hop_limit: address.grh.hop_limit,
            traffic_class: address.grh.traffic_class,
            sl: address.sl,
            src_path_bits: address.src_path_bits,
            static_rate: address.static_rate,
            is_global: address.is_global,
            port_num: address.port_num,
        }
    }
}

impl AddressAttributes {
    pub(super) fn to_destination(self) -> abi::Destination {
        self.to_address().into()
    }

    pub(super) fn from_destination(raw: &abi::Destination) -> Self {
        Self {
            port: PortNumber::new(raw.port_num),
            lid: Lid::new(raw.dlid),
            service_level: raw.sl,
            source_path_bits: raw.src_path_bits,
            static_rate: raw.static_rate,
            route: (raw.is_global != 0).then_some(GlobalRoute {
                destination: Gid::new(raw.dgid),
                source_index: GidIndex::new(raw.sgid_index),
                flow_label: raw.flow_label,
                hop_limit: raw.hop_limit,
                traffic_class: raw.traffic_class,
            }),
        }
    }

    fn to_address(self) -> abi::Address {
        abi::Address {
            grh: self
                .route
                .map_or_else(Default::default, |route| abi::GlobalRoute {
                    dgid: route.destination.octets(),
                    flow_label: route.flow_label,
                    sgid_index: route.source_index.get(),
                    hop_limit: route.hop_limit,
                    traffic_class: route.traffic_class,
                    reserved: 0,
                }),
            dlid: self.lid.get(),
            sl: self.service_level,
            src_path_bits: self.source_path_bits,
            static_rate: self.static_rate,
            is_global: self.route.is_some().into(),
            port_num: self.port.get(),
            reserved: 0,
        }
    }
}

/// Folds a 20-bit flow label into RoCE v2's range of source ports. With no label it draws a port,
/// so that switches and bonds spread a host's handles over their paths.
fn udp_source_port(flow_label: u32) -> u16 {
    let bits = match flow_label {
        0 => RandomState::new().hash_one(()) as u32,
        label => label ^ (label >> 14),
    };
    0xC000 | (bits & 0x3FFF) as u16
}

impl Context {
    pub(super) fn check_address(
        &self,
        operation: &'static str,
        address: &AddressAttributes,
    ) -> Result<()> {
        self.check_port(operation, address.port)?;
        // On RoCE it is the VLAN priority, and the kernel would drop its fourth bit.
        let last_level = if self.is_roce(address.port) { 7 } else { 15 };
        Error::check_limit(
            operation,
            "service_level",
            address.service_level,
            last_level,
        )?;
        Error::check_limit(
            operation,
            "source_path_bits",
            address.source_path_bits,
            0x7F,
        )?;
        let flow_label = address.route.map_or(0, |route| route.flow_label);
        Error::check_limit(operation, "flow_label", flow_label, 0xF_FFFF)
    }

    /// Finds what the kernel disliked about an address, as far as the port's tables tell.
    pub(super) fn diagnose_address(
        &self,
        operation: &'static str,
        address: &AddressAttributes,
    ) -> Result<()> {
        let Some(route) = address.route else {
            if self.query_port(address.port)?.global_route_required {
                let reason = "has no global route, which this port needs: give it a GID";
                return Err(Error::invalid(operation, "address", reason));
            }
            return Ok(());
        };
        let table = self.query_gid_table(address.port)?;
        let index = route.source_index;
        let reason = match table.iter().find(|entry| entry.index == index) {
            None => format!("{index} is an empty entry of the port's GID table"),
            Some(entry) if entry.gid.is_ipv4() != route.destination.is_ipv4() => {
                format!(
                    "{index} is {}, of another family than {}",
                    entry.gid, route.destination
                )
            }
            Some(_) => return Ok(()),
        };
        Err(Error::invalid(operation, "source_index", reason))
    }

    /// On RoCE this resolves the next hop's MAC address, which can block.
    pub(crate) fn create_ah(
        self: &Arc<Self>,
        pd: Handle<kind::Pd>,
        address: &AddressAttributes,
    ) -> Result<CreatedAh> {
        const OPERATION: &str = "create an address handle";
        self.check_address(OPERATION, address)?;
        let request = abi::CreateAh {
            pd_handle: pd.raw(),
            attr: address.to_address(),
            ..Default::default()
        };
        let mut core = abi::CreateAhResponse::default();
        let mut driver = mlx5::CreateAhResponse::default();
        let command = Command::plain(command::CREATE_AH, &request)
            .response(&mut core)
            .driver(&[], driver.as_mut_bytes());
        if let Err(error) = self.run(OPERATION, command) {
            if matches!(error.errno(), Some(libc::EINVAL | libc::ENODATA)) {
                self.diagnose_address(OPERATION, address)?;
            }
            return Err(error);
        }
        let object = Object::new(self, core.ah_handle);
        // The driver answers on RoCE only.
        let roce = match address.route.filter(|_| driver.response_length != 0) {
            None => None,
            Some(route) => {
                let source = self.query_gid(address.port, route.source_index)?;
                let is_v2 = source.is_some_and(|entry| entry.gid_type == GidType::RoceV2);
                Some(RoceAddress {
                    mac: MacAddress::new(driver.dmac),
                    udp_source_port: is_v2.then(|| udp_source_port(route.flow_label)),
                })
            }
        };
        tracing::debug!(
            handle = core.ah_handle,
            ?address,
            ?roce,
            "created an address handle"
        );
        Ok(CreatedAh {
            _object: object,
            roce,
        })
    }
}

/// Who has attached a QP to a group. The kernel does not count attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Joiner {
    Caller,
    Membership(UserHandle),
}

/// A group that the kernel has a QP attached to.
#[derive(Clone, Debug)]
pub(super) struct Attachment {
    group: Gid,
    lid: Lid,
    joiners: Vec<Joiner>,
}

impl KernelQp {
    fn groups(&self) -> MutexGuard<'_, Vec<Attachment>> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the card deliver a group's datagrams to this QP. Attaching twice is attaching once.
    pub(crate) fn attach_multicast(&self, group: Gid, lid: Lid, joiner: Joiner) -> Result<()> {
        const OPERATION: &str = "attach to a multicast group";
        let qp_handle = self.object.live_handle(OPERATION)?;
        if self.qp_type != QpType::Ud {
            return Err(Error::invalid(OPERATION, "the QP", "is not a UD QP"));
        }
        if !group.is_multicast() {
            return Err(Error::invalid(
                OPERATION,
                "group",
                format!("{group} is not multicast"),
            ));
        }
        let request = abi::AttachMulticast {
            gid: group.octets(),
            qp_handle,
            mlid: lid.get(),
            reserved: 0,
        };
        let mut groups = self.groups();
        self.context()
            .run(OPERATION, Command::plain(command::ATTACH_MCAST, &request))?;
        match groups
            .iter_mut()
            .find(|it| (it.group, it.lid) == (group, lid))
        {
            Some(attached) if attached.joiners.contains(&joiner) => {}
            Some(attached) => attached.joiners.push(joiner),
            None => groups.push(Attachment {
                group,
                lid,
                joiners: vec![joiner],
            }),
        }
        tracing::debug!(qp = %self.number, %group, %lid, "attached to a multicast group");
        Ok(())
    }

    /// Detaches from a group unless somebody else wants it. The card knows a group by its GID alone,
    /// so that includes one who has joined it under a new subnet manager's LID.
    pub(crate) fn leave_multicast(&self, group: Gid, joiner: Joiner) -> Result<()> {
        let mut groups = self.groups();
        let (mut lids, mut is_wanted) = (Vec::new(), false);
        for attached in groups.iter_mut().filter(|it| it.group == group) {
            attached.joiners.retain(|&it| it != joiner);
            is_wanted |= !attached.joiners.is_empty();
            lids.push(attached.lid);
        }
        if is_wanted {
            return Ok(());
        }
        (lids.into_iter()).try_for_each(|lid| self.detach(&mut groups, group, lid))
    }

    /// Detaches from a group, whoever has joined it.
    pub(crate) fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        self.detach(&mut self.groups(), group, lid)
    }

    fn detach(&self, groups: &mut Vec<Attachment>, group: Gid, lid: Lid) -> Result<()> {
        const OPERATION: &str = "detach from a multicast group";
        let qp_handle = self.object.live_handle(OPERATION)?;
        let Some(position) = groups
            .iter()
            .position(|it| (it.group, it.lid) == (group, lid))
        else {
            return Err(Error::invalid(
                OPERATION,
                "group",
                format!("{group} is not attached"),
            ));
        };
        let request = abi::DetachMulticast {
            gid: group.octets(),
            qp_handle,
            mlid: lid.get(),
            reserved: 0,
        };
        self.context()
            .run(OPERATION, Command::plain(command::DETACH_MCAST, &request))?;
        groups.swap_remove(position);
        tracing::debug!(qp = %self.number, %group, %lid, "detached from a multicast group");
        Ok(())
    }

    pub(super) fn leave_all_groups(&mut self) {
        let groups = self
            .groups
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        for Attachment { group, lid, .. } in groups {
            // If this fails, so does the destroy that follows, which reports it.
            let _ = self.detach_multicast(group, lid);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::udp_source_port;

    #[test]
    fn a_label_fixes_the_source_port_and_no_label_spreads_it() {
        assert_eq!(udp_source_port(0x5_4321), 0xC334);
        let ports: HashSet<_> = (0..64).map(|_| udp_source_port(0)).collect();
        assert!(ports.len() > 32 && ports.iter().all(|&port| port >= 0xC000));
    }
}
