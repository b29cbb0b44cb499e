//! Address handles, and the destinations that UD queue pairs send to.

use std::ops::Deref;
use std::sync::Arc;

use super::connect::LocalPath;
use crate::mlx5::wqe::{AddressVector, Destination, GlobalPath, LinkPath};
use crate::types::{
    AddressAttributes, Error, Gid, GidEntry, GidIndex, GidType, GlobalRoute, Lid, LinkLayer,
    QpNumber, QpType, QueueKey, Result,
};
use crate::uverbs_ioctl::CreatedAh;
use crate::verbs::qp::QpHandle;
use crate::verbs::{Datagram, Endpoint, GidChoice, ProtectionDomain, ReceivedRoute};

/// The queue pair that every multicast datagram names.
const MULTICAST_QP: QpNumber = QpNumber::new(0xff_ffff);

#[derive(Debug)]
struct Shared {
    _kernel: CreatedAh,
    vector: AddressVector,
    attributes: AddressAttributes,
    _domain: ProtectionDomain,
}

/// A path for datagrams to one port or one multicast group. Clones are handles to the same one.
///
/// Keep it while its destinations are in use: it stops the kernel from giving its source GID's
/// index to another address.
#[derive(Clone, Debug)]
pub struct AddressHandle(Arc<Shared>);

impl ProtectionDomain {
    /// Creates an address handle. On RoCE the kernel looks up the next hop, which can block.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_address_handle(&self, attributes: &AddressAttributes) -> Result<AddressHandle> {
        let kernel = self.context().create_ah(self.handle(), attributes)?;
        let link = match kernel.roce {
            Some(roce) => LinkPath::Roce {
                mac: roce.mac.octets(),
                udp_source_port: roce.udp_source_port.unwrap_or(0),
            },
            None => LinkPath::InfiniBand {
                lid: attributes.lid.get(),
                source_path_bits: attributes.source_path_bits,
            },
        };
        let global = attributes.route.map(|route| GlobalPath {
            gid: route.destination.octets(),
            source_gid_index: route.source_index.get(),
            flow_label: route.flow_label,
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
        });
        let rate = card_rate(attributes.static_rate);
        Ok(AddressHandle(Arc::new(Shared {
            _kernel: kernel,
            vector: AddressVector::new(link, global, attributes.service_level, rate),
            attributes: *attributes,
            _domain: self.clone(),
        })))
    }
}

/// The card's code for the slowest limit that it has at or above an InfiniBand rate, or 0 for none.
fn card_rate(code: u8) -> u8 {
    /// Gb/s, rounded up, of InfiniBand's codes from 2 on. Every card has the first nine.
    const SPEEDS: [u16; 21] = [
        3, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600,
    ];
    const FIRST_CARD_CODE: u8 = 7;
    let Some(wanted) = SPEEDS.get(usize::from(code).wrapping_sub(2)) else {
        return 0;
    };
    let limits = SPEEDS[..9].iter().zip(FIRST_CARD_CODE..);
    let slowest = limits.filter(|(speed, _)| *speed >= wanted).min();
    slowest.map_or(0, |(_, code)| code)
}

impl AddressHandle {
    /// What it was created from.
    pub fn attributes(&self) -> &AddressAttributes {
        &self.0.attributes
    }

    /// A queue pair at the end of this path, for [`Request::to`](crate::Request::to). It makes no
    /// system call.
    #[inline]
    pub fn destination(&self, qp: QpNumber, key: QueueKey) -> Destination {
        self.0.vector.destination(qp, key.get())
    }

    pub(super) fn vector(&self) -> AddressVector {
        self.0.vector
    }

    /// Every member of the multicast group that this path leads to.
    #[inline]
    pub fn multicast_destination(&self, key: QueueKey) -> Destination {
        self.destination(MULTICAST_QP, key)
    }
}

/// A [`Destination`], to which it derefs, together with the address handle that it rests on.
#[derive(Clone, Debug)]
pub struct Recipient {
    destination: Destination,
    handle: AddressHandle,
}

impl Recipient {
    /// The path, which can also reach that port's other queue pairs, or use another key.
    pub fn address_handle(&self) -> &AddressHandle {
        &self.handle
    }
}

impl Deref for Recipient {
    type Target = Destination;

    #[inline(always)]
    fn deref(&self) -> &Destination {
        &self.destination
    }
}

/// These take the port, the GID, the path's settings and the queue key from the UD queue pair's own
/// [`ConnectOptions`](crate::ConnectOptions). Each makes system calls, so keep what it returns.
impl QpHandle {
    /// The UD queue pair that gave `peer` as its [`endpoint`](Self::endpoint).
    pub fn recipient(&self, peer: &Endpoint) -> Result<Recipient> {
        let options = &self.options().connection;
        let path = LocalPath::resolve(self.device().context(), options)?;
        self.recipient_at(&path.address(peer, options)?, peer.qp)
    }

    /// A multicast group, named as for [`attach_multicast`](Self::attach_multicast).
    pub fn multicast_recipient(&self, group: Gid, lid: Lid) -> Result<Recipient> {
        const OPERATION: &str = "address a multicast group";
        const MULTICAST_LIDS: std::ops::Range<u16> = 0xc000..0xffff;
        let options = &self.options().connection;
        if !group.is_multicast() {
            let reason = format!("{group} is not multicast");
            return Err(Error::invalid(OPERATION, "group", reason));
        }
        let link = self.device().port(options.port)?.link_layer;
        if link == LinkLayer::InfiniBand && !MULTICAST_LIDS.contains(&lid.get()) {
            let reason = format!("is {:#x}, not from 0xc000 to 0xfffe", lid.get());
            return Err(Error::invalid(OPERATION, "lid", reason));
        }
        let mut table = self.device().gids(options.port)?;
        table.retain(|entry| entry.gid.is_ipv4() == group.is_ipv4());
        let attributes = AddressAttributes {
            port: options.port,
            lid,
            service_level: options.service_level,
            source_path_bits: options.source_path_bits,
            static_rate: options.static_rate,
            route: Some(GlobalRoute {
                destination: group,
                source_index: options.gid.pick(&table)?.index,
                flow_label: options.flow_label,
                hop_limit: options.hop_limit,
                traffic_class: options.traffic_class,
            }),
        };
        self.recipient_at(&attributes, MULTICAST_QP)
    }

    /// The sender of a datagram that this queue pair received, by the way that it came: from the
    /// address that it was sent to, with its RoCE version, service level and traffic class.
    #[doc(alias("ibv_create_ah_from_wc", "ibv_init_ah_from_wc"))]
    pub fn reply_recipient(&self, datagram: &Datagram<'_>) -> Result<Recipient> {
        /// In an IP header these report congestion on the way here.
        const CONGESTION_BITS: u8 = 3;
        let options = &self.options().connection;
        let source = datagram.source(self.device().port(options.port)?.link_layer);
        let back = |route: ReceivedRoute| -> Result<GlobalRoute> {
            Ok(GlobalRoute {
                destination: route.source,
                source_index: self.answering_gid(&route)?,
                flow_label: route.flow_label,
                hop_limit: options.hop_limit,
                traffic_class: match route.gid_type {
                    GidType::RoceV2 => route.traffic_class & !CONGESTION_BITS,
                    _ => route.traffic_class,
                },
            })
        };
        let attributes = AddressAttributes {
            port: options.port,
            lid: source.lid,
            service_level: source.service_level,
            source_path_bits: source.path_bits,
            static_rate: options.static_rate,
            route: source.route.map(back).transpose()?,
        };
        self.recipient_at(&attributes, source.qp)
    }

    /// The GID that a datagram came to, or after multicast one that its sender can hear from.
    fn answering_gid(&self, route: &ReceivedRoute) -> Result<GidIndex> {
        let options = &self.options().connection;
        let fits = |entry: &GidEntry| {
            if route.destination.is_multicast() {
                entry.gid.is_ipv4() == route.source.is_ipv4()
            } else {
                entry.gid == route.destination
            }
        };
        let mut table = self.device().gids(options.port)?;
        table.retain(|entry| entry.gid_type == route.gid_type && fits(entry));
        // One address may be on several interfaces, and then the queue pair's own choice decides.
        let entry = options.gid.pick(&table).or(GidChoice::Auto.pick(&table));
        entry.map(|entry| entry.index).map_err(|_| {
            let ReceivedRoute {
                gid_type,
                destination,
                ..
            } = route;
            let reason = format!("has no {gid_type} GID that answers for {destination}");
            Error::invalid("address a reply", "the port", reason)
        })
    }

    fn recipient_at(&self, attributes: &AddressAttributes, qp: QpNumber) -> Result<Recipient> {
        let qp_type = self.options().qp_type;
        let Some(domain) = self.protection_domain().filter(|_| qp_type == QpType::Ud) else {
            let reason = format!("is {qp_type}, not UD");
            return Err(Error::invalid("address a datagram", "the QP", reason));
        };
        let handle = domain.create_address_handle(attributes)?;
        Ok(Recipient {
            destination: handle.destination(qp, self.options().connection.queue_key),
            handle,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::card_rate;

    #[test]
    fn a_rate_becomes_the_cards_next_faster_limit() {
        // 2.5 and 120 Gb/s are the card's own; 14, 56, 25 and 100 round up; 168 and 400 have no limit.
        let codes = [0, 1, 2, 10, 11, 12, 15, 16, 14, 21, 255];
        assert_eq!(codes.map(card_rate), [0, 0, 7, 15, 11, 13, 9, 15, 0, 0, 0]);
    }
}
