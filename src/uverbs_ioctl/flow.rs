//! Installs flow rules, and counts their frames.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use nix::errno::Errno;
use zerocopy::{Immutable, IntoBytes};

use super::abi::flow as abi;
use super::abi::ioctl::{attribute, method, object};
use super::abi::verbs::extended;
use super::command::{Command, Ioctl, address};
use super::context::{Context, blame_net_raw};
use super::object::{Handle, Kind, Object, kind};
use super::qp::KernelQp;
use super::seam::DeviceFile;
use crate::types::{
    Error, FlowRule, IpMatch, MacAddress, Masked, PortMatch, PortNumber, QpType, Result, Transport,
};

const OPERATION: &str = "install a flow rule";
const VLAN_ID_MASK: u16 = 0x0FFF;

/// The specs that follow the command's header.
#[derive(Default)]
struct Specs {
    bytes: Vec<u8>,
    count: u8,
}

impl Specs {
    /// Appends the value and the mask that `filter` makes from each half of the rule's fields.
    fn push<F: IntoBytes + Immutable>(&mut self, r#type: u32, filter: impl Fn(Half) -> F) {
        let size = (size_of::<abi::SpecHeader>() + 2 * size_of::<F>()) as u16;
        let (value, mask) = (filter(Half::Value), filter(Half::Mask));
        self.bytes.extend(
            abi::SpecHeader {
                r#type,
                size,
                reserved: 0,
            }
            .as_bytes(),
        );
        // The card refuses a value with bits outside its mask.
        self.bytes.extend(
            value
                .as_bytes()
                .iter()
                .zip(mask.as_bytes())
                .map(|(v, m)| v & m),
        );
        self.bytes.extend(mask.as_bytes());
        self.count += 1;
    }

    /// Appends an action. Its argument, if it has one, is a word and padding.
    fn push_action(&mut self, r#type: u32, argument: Option<u32>) {
        let body = argument.map(|word| [word, 0]);
        let body = body.as_slice();
        let header = abi::SpecHeader {
            r#type,
            size: (size_of::<abi::SpecHeader>() + size_of_val(body)) as u16,
            reserved: 0,
        };
        self.bytes
            .extend([header.as_bytes(), body.as_bytes()].concat());
        self.count += 1;
    }
}

/// What becomes of the frames that match a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// The QP takes them.
    Taken,
    /// The QP gets copies, and they go on to later rules or the kernel. A card that cannot do that
    /// gives EOPNOTSUPP. Within a priority, the rules that copy come before the others.
    Copied,
    /// Nobody gets them. The kernel gives EEXIST if an equal rule takes them.
    Dropped,
}

/// What a rule gives a QP.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Steering<'a> {
    /// The frames that match.
    Match {
        rule: &'a FlowRule,
        /// 24 bits for their CQEs. The kernel gives EEXIST if an equal rule has another tag, and a
        /// rule with none shares that of an equal one.
        tag: Option<u32>,
        counter: Option<&'a FlowCounter>,
        fate: Fate,
    },
    /// A copy of every frame that the port receives or sends.
    Sniff,
}

/// Counts the frames of the rules that name it, which must be destroyed first.
#[derive(Debug)]
pub(crate) struct FlowCounter(Object<Counters>);

enum Counters {}

#[allow(private_interfaces)]
impl Kind for Counters {
    const DESTROY: &'static str = "destroy a flow counter";

    /// Counters have no `write` commands.
    fn destroy(file: &DeviceFile, handle: Handle<Self>, _: Transport) -> Result<(), Errno> {
        Ioctl::new(object::COUNTERS, method::COUNTERS_DESTROY)
            .handle(attribute::DESTROY_COUNTERS_HANDLE, handle)
            .run(file)
            .map(drop)
    }
}

impl FlowCounter {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let mut call = Ioctl::new(object::COUNTERS, method::COUNTERS_CREATE);
        call.creates(attribute::CREATE_COUNTERS_HANDLE);
        let handle = context.ioctl("create a flow counter", &mut call)?;
        Ok(Self(Object::new(context, handle)))
    }

    /// Asks the firmware. The kernel refuses while no rule names the counter.
    pub(crate) fn frames_and_bytes(&self) -> Result<[u64; 2]> {
        let mut counts = [0; 2];
        self.0.context().ioctl(
            "read a flow counter",
            Ioctl::new(object::COUNTERS, method::COUNTERS_READ)
                .handle(attribute::READ_COUNTERS_HANDLE, self.0.handle())
                .output(attribute::READ_COUNTERS_BUFF, &mut counts),
        )?;
        Ok(counts)
    }
}

#[derive(Clone, Copy)]
enum Half {
    Value,
    Mask,
}

impl Half {
    fn of<T>(self, field: Option<Masked<T>>, zero: T) -> T {
        field.map_or(zero, |field| match self {
            Self::Value => field.value,
            Self::Mask => field.mask,
        })
    }
}

fn encode(rule: &FlowRule) -> Specs {
    let mut specs = Specs::default();
    let vlan = rule.vlan.map(|vlan| Masked {
        mask: vlan.mask & VLAN_ID_MASK,
        ..vlan
    });
    // The kernel ignores the priority of a rule whose first spec names a multicast address, and
    // puts it behind all others. A later spec of a kind replaces an earlier one.
    let is_multicast =
        |mac: Masked<MacAddress>| mac.value.octets()[0] & mac.mask.octets()[0] & 1 != 0;
    if rule.destination_mac.is_some_and(is_multicast) {
        specs.push(abi::SPEC_ETHERNET, |_| abi::EthernetFilter::default());
    }
    specs.push(abi::SPEC_ETHERNET, |half| abi::EthernetFilter {
        dst_mac: half
            .of(rule.destination_mac, MacAddress::default())
            .octets(),
        src_mac: half.of(rule.source_mac, MacAddress::default()).octets(),
        ether_type: half.of(rule.ether_type.map(Masked::from), 0).into(),
        vlan_tag: half.of(vlan, 0).into(),
    });
    match rule.ip {
        Some(IpMatch::V4 {
            source,
            destination,
        }) => {
            specs.push(abi::SPEC_IPV4, |half| abi::Ipv4Filter {
                src_ip: half.of(source, Ipv4Addr::UNSPECIFIED).octets(),
                dst_ip: half.of(destination, Ipv4Addr::UNSPECIFIED).octets(),
                ..Default::default()
            });
        }
        Some(IpMatch::V6 {
            source,
            destination,
        }) => {
            specs.push(abi::SPEC_IPV6, |half| abi::Ipv6Filter {
                src_ip: half.of(source, Ipv6Addr::UNSPECIFIED).octets(),
                dst_ip: half.of(destination, Ipv6Addr::UNSPECIFIED).octets(),
                ..Default::default()
            });
        }
        None => {}
    }
    if let Some(ports) = rule.ports {
        let (r#type, source, destination) = match ports {
            PortMatch::Udp {
                source,
                destination,
            } => (abi::SPEC_UDP, source, destination),
            PortMatch::Tcp {
                source,
                destination,
            } => (abi::SPEC_TCP, source, destination),
        };
        specs.push(r#type, |half| abi::PortFilter {
            dst_port: half.of(destination, 0).into(),
            src_port: half.of(source, 0).into(),
        });
    }
    specs
}

fn check(rule: &FlowRule) -> Result<()> {
    Error::check_limit(
        OPERATION,
        "priority",
        rule.effective_priority(),
        FlowRule::LOWEST_PRIORITY,
    )?;
    if let Some(vlan) = rule.vlan {
        Error::check_limit(OPERATION, "vlan", vlan.value, VLAN_ID_MASK)?;
        // The kernel would take this for no VLAN field, and match untagged frames too.
        if vlan.mask & VLAN_ID_MASK == 0 {
            return Err(Error::invalid(
                OPERATION,
                "vlan",
                "has no bit of the id in its mask",
            ));
        }
    }
    match (rule.ether_type, rule.ip) {
        (Some(0x0800), Some(IpMatch::V4 { .. })) | (Some(0x86DD), Some(IpMatch::V6 { .. })) => {}
        (Some(_), Some(_)) => {
            return Err(Error::invalid(
                OPERATION,
                "ether_type",
                "contradicts the IP version",
            ));
        }
        _ => {}
    }
    Ok(())
}

impl KernelQp {
    /// Steers frames to this QP. The rule must be destroyed before the QP.
    pub(crate) fn create_flow(
        &self,
        port: PortNumber,
        steering: Steering<'_>,
        has_receive_queue: bool,
    ) -> Result<Object<kind::Flow>> {
        let qp_handle = self.object.live_handle(OPERATION)?;
        let context = self.context();
        if self.qp_type != QpType::RawPacket {
            return Err(Error::invalid(
                OPERATION,
                "the QP",
                "is not a raw packet QP",
            ));
        }
        if !has_receive_queue {
            return Err(Error::invalid(
                OPERATION,
                "the QP",
                "has a receive depth of zero",
            ));
        }
        context.check_port(OPERATION, port)?;
        let mut flow_attr = abi::FlowAttributes {
            port: port.get(),
            ..Default::default()
        };
        let (mut specs, mut is_counted) = (Specs::default(), false);
        match steering {
            Steering::Sniff => flow_attr.r#type = abi::TYPE_SNIFFER,
            Steering::Match {
                rule,
                tag,
                counter,
                fate,
            } => {
                check(rule)?;
                specs = encode(rule);
                flow_attr.priority = rule.effective_priority().into();
                match fate {
                    Fate::Taken => {}
                    Fate::Copied => flow_attr.flags = abi::FLAG_DONT_TRAP,
                    Fate::Dropped => specs.push_action(abi::SPEC_DROP, None),
                }
                if tag.is_some() {
                    specs.push_action(abi::SPEC_TAG, tag);
                }
                if let Some(FlowCounter(counter)) = counter {
                    specs.push_action(abi::SPEC_COUNT, Some(counter.handle().raw()));
                    is_counted = true;
                }
            }
        }
        (flow_attr.size, flow_attr.num_of_specs) = (specs.bytes.len() as u16, specs.count);
        let header = abi::CreateFlow {
            comp_mask: 0,
            qp_handle,
            flow_attr,
        };
        let request = [header.as_bytes(), &specs.bytes].concat();
        let mut response = abi::CreateFlowResponse::default();
        let mut create = |driver_data: &[u8]| {
            let command = Command::extended(extended::CREATE_FLOW, request.as_slice());
            context.run(
                OPERATION,
                command.response(&mut response).driver(driver_data, &mut []),
            )
        };
        match create(&[]) {
            // A counter must be described exactly when the kernel has no description of it. A rule
            // that fails can leave one behind or erase one, so only the kernel knows.
            Err(error) if is_counted && error.errno() == Some(libc::EINVAL) => {
                let counts = [(0, abi::COUNT_PACKETS), (1, abi::COUNT_BYTES)]
                    .map(|(index, description)| abi::CounterDescription { description, index });
                let sets = abi::CounterSets {
                    ncounters_data: 1,
                    reserved: 0,
                };
                let set = abi::CounterSet {
                    counters_data: address(&raw const counts),
                    ncounters: counts.len() as u32,
                    reserved: 0,
                };
                create(&[sets.as_bytes(), set.as_bytes()].concat())
            }
            other => other,
        }
        .map_err(blame_net_raw)?;
        tracing::debug!(
            handle = response.flow_handle,
            ?steering,
            "installed a flow rule"
        );
        Ok(Object::new(context, response.flow_handle))
    }
}
