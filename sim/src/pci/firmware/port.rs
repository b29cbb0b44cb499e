//! Commands on the port: its identity, addresses, registers and counters.

use std::collections::BTreeMap;

use super::Firmware;
use crate::card::{
    CardId, CounterSet, Fault, GidEntry, GidKind, Link, Network, Profile, SUBNET_MANAGER_LID,
};
use crate::pci::administrator::{DEFAULT_PKEY, UNSUPPORTED};
use crate::pci::command::{Answer, Command, Outcome, Refusal, Status, no_such, unimplemented};
use crate::pci::layout::mad::Mad;
use crate::pci::layout::port::*;
use crate::pci::layout::{Layout, padded};

const INFINIBAND_MTU: u16 = 4096;
const MAX_ETHERNET_MTU: u16 = 10_000;
/// An Ethernet frame with a payload of 1,500 bytes, a VLAN tag and the check sequence.
const DEFAULT_ETHERNET_MTU: u16 = 1522;

/// What the kernel may change about the port.
pub struct PortSettings {
    /// InfiniBand's capability mask, through which the kernel announces services such as its CM.
    capabilities: u32,
    mtu: u16,
    description: NodeDescriptionRegister,
    ethernet: NicVport,
}

impl PortSettings {
    pub fn new(profile: &Profile) -> Self {
        const EXTENDED_SPEEDS: u32 = 1 << 14;
        let name = profile
            .name
            .as_deref()
            .unwrap_or("mlx5-sim software ConnectX-5");
        Self {
            capabilities: EXTENDED_SPEEDS,
            mtu: if profile.link == Link::Ethernet {
                DEFAULT_ETHERNET_MTU
            } else {
                INFINIBAND_MTU
            },
            description: NodeDescriptionRegister::zeroed()
                .with(NodeDescriptionRegister::TEXT, padded(name)),
            ethernet: NicVport::zeroed(),
        }
    }
}

impl Firmware {
    pub(super) fn access_register(&mut self, network: &mut Network, command: &Command) -> Outcome {
        const MTU: u16 = 0x5003;
        const SPEED: u16 = 0x5004;
        const STATUS: u16 = 0x5006;
        const FLOW_CONTROL: u16 = 0x5007;
        const COUNTERS: u16 = 0x5008;
        const LANES: u16 = 0x500f;
        const NODE_DESCRIPTION: u16 = 0x6001;
        const HOST_ENDIANNESS: u16 = 0x7004;
        let writing = command.modifier() == 0;
        match (
            command
                .parse::<AccessRegisterIn>()?
                .get(AccessRegisterIn::REGISTER),
            writing,
        ) {
            (MTU, _) => self.access_mtu(network, writing.then(|| written(command)).transpose()?),
            (SPEED, false) => Answer::after_header(&speed()),
            (STATUS, _) => {
                self.access_status(network, writing.then(|| written(command)).transpose()?)
            }
            (LANES, false) => {
                Answer::after_header(&LaneRegister::zeroed().with(LaneRegister::CAPABLE, 4))
            }
            (NODE_DESCRIPTION, _) => {
                if writing {
                    self.port.description = written(command)?;
                }
                Answer::after_header(&self.port.description)
            }
            // The link sends no pause frames and counts no traffic, so both read as zero.
            (FLOW_CONTROL | COUNTERS, false) | (HOST_ENDIANNESS, true) => Answer::done(),
            (register, true) => Err(unimplemented(format_args!(
                "writing register {register:#x}"
            ))),
            (register, false) => Err(unimplemented(format_args!("register {register:#x}"))),
        }
    }

    /// The kernel takes the link down and up with its netdev.
    fn access_status(&self, network: &mut Network, written: Option<StatusRegister>) -> Outcome {
        const UP: u8 = 1;
        const DOWN: u8 = 2;
        if let Some(register) = written {
            let down = register.get(StatusRegister::WANTED) == DOWN;
            network.inject(
                self.card,
                if down { Fault::LinkDown } else { Fault::LinkUp },
            )?;
        }
        let status = |up| if up { UP } else { DOWN };
        Answer::after_header(
            &StatusRegister::zeroed()
                .with(
                    StatusRegister::WANTED,
                    status(network.is_link_enabled(self.card)),
                )
                .with(StatusRegister::ACTIVE, status(network.port(self.card)?.up)),
        )
    }

    fn access_mtu(&mut self, network: &mut Network, written: Option<MtuRegister>) -> Outcome {
        let max = if self.profile.link == Link::Ethernet {
            MAX_ETHERNET_MTU
        } else {
            INFINIBAND_MTU
        };
        if let Some(register) = written {
            self.port.mtu = register.get(MtuRegister::WANTED).min(max);
            // On Ethernet this counts headers too, but no path MTU lies that close below a usual one.
            network.set_port_mtu(self.card, self.port.mtu);
        }
        let register = MtuRegister::zeroed()
            .with(MtuRegister::MAX, max)
            .with(MtuRegister::WANTED, self.port.mtu)
            .with(MtuRegister::ACTIVE, self.port.mtu);
        Answer::after_header(&register)
    }

    pub(super) fn query_infiniband_port(&self, network: &Network) -> Outcome {
        const ACTIVE_AND_LINK_UP: (u8, u8) = (4, 5);
        const DOWN_AND_POLLING: (u8, u8) = (1, 2);
        let port = network.port(self.card)?;
        let (state, physical) = if port.up {
            ACTIVE_AND_LINK_UP
        } else {
            DOWN_AND_POLLING
        };
        let context = HcaVport::zeroed()
            .with(HcaVport::PHYSICAL_STATE, physical)
            .with(HcaVport::PORT_STATE, state)
            .with(HcaVport::VPORT_STATE, state)
            .with(HcaVport::SYSTEM_IMAGE_GUID, port.guid)
            .with(
                HcaVport::NODE_GUID,
                self.profile.node_guid.unwrap_or(port.guid),
            )
            .with(HcaVport::PORT_GUID, port.guid)
            .with(HcaVport::CAPABILITIES, self.port.capabilities)
            .with(HcaVport::CAPABILITIES_SELECT, u32::MAX)
            .with(HcaVport::LID, port.lid)
            .with(HcaVport::SM_LID, SUBNET_MANAGER_LID)
            .with(HcaVport::SUBNET_TIMEOUT, 18);
        Answer::of(&context)
    }

    pub(super) fn modify_infiniband_port(&mut self, command: &Command) -> Outcome {
        let input: HcaVport = command.parse()?;
        let selected = input.get(HcaVport::CAPABILITIES_SELECT);
        self.port.capabilities =
            self.port.capabilities & !selected | input.get(HcaVport::CAPABILITIES) & selected;
        Answer::done()
    }

    pub(super) fn query_gid(&self, network: &Network, command: &Command) -> Outcome {
        let entry = network.gid(
            self.card,
            command.parse::<QueryTableIn>()?.get(QueryTableIn::INDEX),
        );
        let gid = entry.map(|entry| entry.gid).unwrap_or_default();
        Answer::of(
            &QueryGidOut::zeroed()
                .with(QueryGidOut::COUNT, 1)
                .with(QueryGidOut::GID, gid),
        )
    }

    pub(super) fn query_ethernet_port(&self, network: &Network) -> Outcome {
        let port = network.port(self.card)?;
        let context = self
            .port
            .ethernet
            .clone()
            .with(NicVport::SYSTEM_IMAGE_GUID, port.guid)
            .with(
                NicVport::NODE_GUID,
                self.profile.node_guid.unwrap_or(port.guid),
            )
            .with(NicVport::PORT_GUID, port.guid)
            .with(NicVport::MAC, port.mac);
        Answer::after_header(&context)
    }

    /// Its lists of addresses and VLANs serve an embedded switch, which this card lacks.
    pub(super) fn modify_ethernet_port(&mut self, command: &Command) -> Outcome {
        let input: ModifyNicVportIn = command.parse()?;
        let given = input.get(ModifyNicVportIn::CONTEXT);
        if input.get(ModifyNicVportIn::SET_MTU) {
            self.port
                .ethernet
                .set(NicVport::MTU, given.get(NicVport::MTU));
        }
        if input.get(ModifyNicVportIn::SET_ROCE_ENABLED) {
            self.port
                .ethernet
                .set(NicVport::ROCE_ENABLED, given.get(NicVport::ROCE_ENABLED));
        }
        Answer::done()
    }

    pub(super) fn query_link(&self, network: &Network) -> Outcome {
        let up = network.port(self.card)?.up;
        Answer::of(
            &QueryVportStateOut::zeroed()
                .with(QueryVportStateOut::WANTED_UP, true)
                .with(QueryVportStateOut::UP, up),
        )
    }

    pub(super) fn set_roce_address(&self, network: &mut Network, command: &Command) -> Outcome {
        type In = SetRoceAddressIn;
        const VERSION_2: u8 = 2;
        let input: In = command.parse()?;
        let gid = input.get(In::GID);
        let entry = (gid != [0; 16]).then(|| GidEntry {
            gid,
            kind: if input.get(In::VERSION) == VERSION_2 {
                GidKind::RoceV2
            } else {
                GidKind::RoceV1
            },
            mac: input.get(In::MAC),
            vlan: input.get(In::HAS_VLAN).then(|| input.get(In::VLAN)),
        });
        Answer::after(network.set_gid(self.card, input.get(In::INDEX), entry))
    }
}

/// The register that follows a command that writes it.
fn written<L: Layout>(command: &Command) -> Result<L, Refusal> {
    L::parse(command.tail::<AccessRegisterIn>())
        .ok_or_else(|| Status::BadInputLength.because("a short register"))
}

/// 100 Gb/s: four lanes of EDR, or 100GBASE-CR4.
fn speed() -> SpeedRegister {
    const FOUR_LANES: u16 = 1 << 2;
    const EDR: u16 = 1 << 5;
    const CR4_100G: u32 = 1 << 20;
    SpeedRegister::zeroed()
        .with(SpeedRegister::WIDTH_CAPABLE, FOUR_LANES)
        .with(SpeedRegister::WIDTH_ACTIVE, FOUR_LANES)
        .with(SpeedRegister::SPEED_CAPABLE, EDR)
        .with(SpeedRegister::SPEED_ACTIVE, EDR)
        .with(SpeedRegister::ETHERNET_CAPABLE, CR4_100G)
        .with(SpeedRegister::ETHERNET_ALLOWED, CR4_100G)
        .with(SpeedRegister::ETHERNET_ACTIVE, CR4_100G)
}

pub fn query_pkey(command: &Command) -> Outcome {
    let first = command.parse::<QueryTableIn>()?.get(QueryTableIn::INDEX) == 0;
    Answer::of(
        &QueryPkeyOut::zeroed().with(QueryPkeyOut::PKEY, if first { DEFAULT_PKEY } else { 0 }),
    )
}

/// Firmware runs no management agent, and says so in the datagram's own status.
pub fn answer_mad(command: &Command) -> Outcome {
    let request = command.parse::<MadCommand>()?.get(MadCommand::MAD);
    Answer::after_header(
        &request
            .with(Mad::IS_RESPONSE, true)
            .with(Mad::STATUS, UNSUPPORTED),
    )
}

/// The sets of queue counters, by the one byte that commands have for naming them.
#[derive(Default)]
pub struct Counters(BTreeMap<u8, Counter>);

struct Counter {
    set: CounterSet,
    /// The card's count when the kernel last cleared it.
    cleared_at: u32,
}

impl Counters {
    pub fn set(&self, id: u8) -> Option<CounterSet> {
        self.0.get(&id).map(|counter| counter.set)
    }

    pub fn allocate(&mut self, network: &mut Network, card: CardId) -> Outcome {
        let id = (1..=u8::MAX).find(|id| !self.0.contains_key(id));
        let id =
            id.ok_or_else(|| Status::LimitExceeded.because("no room for another counter set"))?;
        self.0.insert(
            id,
            Counter {
                set: network.alloc_counters(card)?,
                cleared_at: 0,
            },
        );
        Answer::created(id)
    }

    pub fn query(&mut self, network: &Network, command: &Command) -> Outcome {
        let input: QueryQueueCounterIn = command.parse()?;
        let id = input.get(QueryQueueCounterIn::SET);
        let counter = self
            .0
            .get_mut(&id)
            .ok_or_else(|| no_such("counter set", id.into()))?;
        let total = network.out_of_buffer(counter.set)?;
        let count = total.wrapping_sub(counter.cleared_at);
        if input.get(QueryQueueCounterIn::CLEAR) {
            counter.cleared_at = total;
        }
        Answer::of(&QueryQueueCounterOut::zeroed().with(QueryQueueCounterOut::OUT_OF_BUFFER, count))
    }

    pub fn free(&mut self, network: &mut Network, command: &Command) -> Outcome {
        let id = command.number::<u32>() as u8;
        network.dealloc_counters(
            self.set(id)
                .ok_or_else(|| no_such("counter set", id.into()))?,
        )?;
        self.0.remove(&id);
        Answer::done()
    }
}
