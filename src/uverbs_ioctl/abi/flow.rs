//! The `write` commands for flow steering.

use zerocopy::big_endian::{U16, U32};

structs! {
    FlowAttributes = "ib_uverbs_flow_attr" {
        r#type: u32, size: u16, priority: u16, num_of_specs: u8, reserved: [u8; 2], port: u8,
        flags: u32,
    }
    CreateFlow = "ib_uverbs_create_flow" { comp_mask: u32, qp_handle: u32, flow_attr: FlowAttributes }
    CreateFlowResponse = "ib_uverbs_create_flow_resp" { comp_mask: u32, flow_handle: u32 }
    DestroyFlow = "ib_uverbs_destroy_flow" { comp_mask: u32, flow_handle: u32 }

    SpecHeader = "ib_uverbs_flow_spec_hdr" { r#type: u32, size: u16, reserved: u16 }
    EthernetFilter = "ib_uverbs_flow_eth_filter" {
        dst_mac: [u8; 6], src_mac: [u8; 6], ether_type: U16, vlan_tag: U16,
    }
    Ipv4Filter = "ib_uverbs_flow_ipv4_filter" {
        src_ip: [u8; 4], dst_ip: [u8; 4], proto: u8, tos: u8, ttl: u8, flags: u8,
    }
    Ipv6Filter = "ib_uverbs_flow_ipv6_filter" {
        src_ip: [u8; 16], dst_ip: [u8; 16], flow_label: U32, next_hdr: u8, traffic_class: u8,
        hop_limit: u8, reserved: u8,
    }
    PortFilter = "ib_uverbs_flow_tcp_udp_filter" { dst_port: U16, src_port: U16 }

    CounterSets = "mlx5_ib_create_flow" { ncounters_data: u32, reserved: u32 }
    CounterSet = "mlx5_ib_flow_counters_data" { counters_data: u64, ncounters: u32, reserved: u32 }
    CounterDescription = "mlx5_ib_flow_counters_desc" { description: u32, index: u32 }
}

// `enum ib_flow_spec_type` of the kernel's `ib_verbs.h`, which no uapi header has.
pub(crate) const SPEC_ETHERNET: u32 = 0x20;
pub(crate) const SPEC_IPV4: u32 = 0x30;
pub(crate) const SPEC_IPV6: u32 = 0x31;
pub(crate) const SPEC_TCP: u32 = 0x40;
pub(crate) const SPEC_UDP: u32 = 0x41;
pub(crate) const SPEC_TAG: u32 = 0x1000;
pub(crate) const SPEC_DROP: u32 = 0x1001;
pub(crate) const SPEC_COUNT: u32 = 0x1003;

// `IB_FLOW_ATTR_FLAGS_DONT_TRAP`, `IB_FLOW_ATTR_SNIFFER` and `enum ib_counters_description`, of the
// same header.
pub(crate) const FLAG_DONT_TRAP: u32 = 2;
pub(crate) const TYPE_SNIFFER: u32 = 3;
pub(crate) const COUNT_PACKETS: u32 = 0;
pub(crate) const COUNT_BYTES: u32 = 1;
