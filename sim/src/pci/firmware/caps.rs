//! What the card says that it can do.

use crate::card::{
    BLUEFLAME_REGISTER_SIZE, EthernetFeatures, InlineHeaders, Link, MAX_COMPRESSED,
    MAX_FLOW_COUNTERS, Profile,
};
use crate::pci::command::{Answer, Command, Outcome, unimplemented};
use crate::pci::events::LOG_MAX_QUEUES;
use crate::pci::layout::Layout;
use crate::pci::layout::caps::{AtomicCaps, EthernetCaps, FlowTableCaps, GeneralCaps, RoceCaps};

const GENERAL: u16 = 0;
const ETHERNET: u16 = 1;
const PAGING: u16 = 2;
const ATOMIC: u16 = 3;
const ROCE: u16 = 4;
const FLOW_TABLE: u16 = 7;

/// The limit for objects that only memory bounds.
const LOG_MANY: u8 = 16;

/// The page that a command names. Its low bit picks the present or the greatest values, which are
/// the same here.
fn page(command: &Command) -> u16 {
    command.modifier() >> 1
}

pub fn query(profile: &Profile, command: &Command) -> Outcome {
    match (page(command), profile.link) {
        (GENERAL, _) => Answer::after_header(&general(profile)),
        // All zeros: no transport takes page faults, and a dma-buf is mapped when it is registered.
        (PAGING, _) => Answer::done(),
        (ATOMIC, _) => Answer::after_header(&atomic()),
        (ETHERNET, Link::Ethernet) => Answer::after_header(&ethernet(profile)),
        (ROCE, Link::Ethernet) => Answer::after_header(&roce(profile)),
        (FLOW_TABLE, Link::Ethernet) => Answer::after_header(&flow_table()),
        (other, _) => Err(unimplemented(format_args!("capability page {other}"))),
    }
}

/// The kernel only lowers limits and turns off what the card lacks, so there is nothing to keep.
pub fn set(command: &Command) -> Outcome {
    match page(command) {
        GENERAL => Answer::done(),
        other => Err(unimplemented(format_args!(
            "changes to capability page {other}"
        ))),
    }
}

fn general(profile: &Profile) -> GeneralCaps {
    type C = GeneralCaps;
    let limits = &profile.limits;
    let log = |count: u32| count.max(1).ilog2() as u8;
    let ethernet = profile.link == Link::Ethernet;
    let mut caps = C::zeroed();
    for feature in [
        C::RC,
        C::UC,
        C::UD,
        C::XRC,
        C::ATOMIC,
        C::BLOCK_LB_MC,
        C::END_PAD,
        C::SCTR_DATA_CQE,
        C::CQ_RESIZE,
        C::CQ_MODERATION,
        C::PAGING,
        C::MEMORY_WINDOWS,
        C::RELAXED_ORDERING_WRITE,
        C::UMR_EXTENDED_TRANSLATION_OFFSET,
        C::MODIFY_RQ_COUNTER_SET_ID,
    ] {
        caps.set(feature, true);
    }
    for feature in [
        C::ETHERNET_PORT,
        C::ROCE,
        C::ETH_NET_OFFLOADS,
        C::NIC_FLOW_TABLE,
    ] {
        caps.set(feature, ethernet);
    }
    for (field, feature) in [
        (C::STRIDING_RQ, EthernetFeatures::STRIDING),
        (C::EXT_STRIDE_NUM_RANGE, EthernetFeatures::FEW_STRIDES),
        (C::CQE_COMPRESSION, EthernetFeatures::COMPRESSION),
        (C::CQE_COMPRESSION_128, EthernetFeatures::COMPRESSION_128),
        (C::MINI_CQE_STRIDE_INDEX, EthernetFeatures::STRIDE_INDEX),
    ] {
        caps.set(field, profile.ethernet().contains(feature));
    }
    caps.set(C::CQE_COMPRESSION_MAX_NUM, MAX_COMPRESSED);
    caps.set(C::MAX_FLOW_COUNTERS, MAX_FLOW_COUNTERS);
    for limit in [
        C::LOG_MAX_XRCD,
        C::LOG_MAX_MCG,
        C::LOG_MAX_TRANSPORT_DOMAIN,
        C::LOG_MAX_RQ,
        C::LOG_MAX_SQ,
        C::LOG_MAX_TIR,
        C::LOG_MAX_TIS,
        C::LOG_MAX_RQT,
        C::LOG_MAX_KLM_LIST_SIZE,
    ] {
        caps.set(limit, LOG_MANY);
    }
    for limit in [C::LOG_MAX_SRQ, C::LOG_MAX_RMP, C::LOG_MAX_XRQ] {
        caps.set(limit, log(limits.shared_receive_queues));
    }
    for limit in [
        C::LOG_MAX_VLAN_LIST,
        C::LOG_MAX_CURRENT_MC_LIST,
        C::LOG_MAX_CURRENT_UC_LIST,
        C::LOG_MAX_RQT_SIZE,
    ] {
        caps.set(limit, 11);
    }
    if profile.dc {
        caps = caps
            .with(C::DCT, true)
            .with(C::DC_REQ_SCAT_DATA_CQE, true)
            .with(C::LOG_MAX_RA_REQ_DC, limits.log_read_depth)
            .with(C::LOG_MAX_RA_RES_DC, limits.log_read_depth)
            .with(C::MAX_WQE_SZ_SQ_DC, limits.send_wqe_size);
    }
    caps.with(C::NUM_PORTS, 1)
        .with(C::ECE, profile.ece_options != 0)
        // The kernel then learns of the port from commands, and needs no subnet manager.
        .with(C::IB_VIRT, !ethernet)
        .with(C::LOG_MAX_QP, log(limits.queue_pairs))
        .with(C::LOG_MAX_CQ, log(limits.completion_queues))
        .with(C::LOG_MAX_MKEY, log(limits.memory_keys))
        .with(C::LOG_MAX_PD, log(limits.protection_domains))
        .with(C::LOG_MAX_EQ, LOG_MAX_QUEUES)
        .with(C::LOG_MAX_QP_SZ, limits.log_queue_size)
        .with(C::LOG_MAX_WQ_SZ, limits.log_queue_size)
        .with(C::LOG_MAX_SRQ_SZ, limits.log_srq_size)
        .with(C::LOG_MAX_CQ_SZ, limits.log_cq_size)
        .with(C::LOG_MAX_EQ_SZ, 22)
        .with(C::LOG_MAX_MRW_SZ, 64)
        .with(C::LOG_MAX_RA_REQ_QP, limits.log_read_depth)
        .with(C::LOG_MAX_RA_RES_QP, limits.log_read_depth)
        .with(C::LOG_MAX_MSG, limits.log_message_size)
        .with(C::MAX_WQE_SZ_SQ, limits.send_wqe_size)
        .with(C::MAX_WQE_SZ_RQ, limits.receive_wqe_size)
        .with(C::MAX_QP_CNT, u8::MAX.into())
        .with(C::MAX_QP_MCG, 240)
        .with(C::LOCAL_CA_ACK_DELAY, 16)
        .with(C::STAT_RATE_SUPPORT, 1)
        .with(C::CQE_VERSION, 1)
        .with(C::LOG_PG_SZ, 12)
        .with(C::BF, profile.blueflame)
        // Also the spacing of plain doorbells, so the kernel needs it without BlueFlame too.
        .with(C::LOG_BF_REG_SIZE, BLUEFLAME_REGISTER_SIZE.ilog2() as u8)
        .with(C::SQ_TS_FORMAT, stamp_formats(profile))
        .with(C::RQ_TS_FORMAT, stamp_formats(profile))
        .with(C::DEVICE_FREQUENCY_MHZ, profile.model.clock_khz / 1000)
        .with(C::DEVICE_FREQUENCY_KHZ, profile.model.clock_khz)
        .with(C::TAG_MATCHING, profile.log_tag_list_size.is_some())
        .with(
            C::LOG_TAG_MATCHING_LIST_SZ,
            profile.log_tag_list_size.unwrap_or(0),
        )
        .with(
            C::RNDV_OFFLOAD_RC,
            profile.log_tag_list_size.is_some() && profile.rendezvous_offload,
        )
}

fn stamp_formats(profile: &Profile) -> u8 {
    const FREE_RUNNING: u8 = 0;
    const FREE_RUNNING_AND_REAL_TIME: u8 = 2;
    if profile.real_time_clock {
        FREE_RUNNING_AND_REAL_TIME
    } else {
        FREE_RUNNING
    }
}

fn atomic() -> AtomicCaps {
    AtomicCaps::zeroed()
        .with(AtomicCaps::HOST_BYTE_ORDER, true)
        .with(AtomicCaps::COMPARE_SWAP, true)
        .with(AtomicCaps::FETCH_ADD, true)
        .with(AtomicCaps::SIZES, size_of::<u64>() as u16)
}

fn ethernet(profile: &Profile) -> EthernetCaps {
    const LAYER_2: u8 = 0;
    const NOT_REQUIRED: u8 = 2;
    let inline = match profile.inline_headers {
        InlineHeaders::Layer2 => LAYER_2,
        InlineHeaders::NotRequired => NOT_REQUIRED,
    };
    let multi_packet = profile
        .ethernet()
        .contains(EthernetFeatures::MULTI_PACKET_SEND);
    EthernetCaps::zeroed()
        // DPDK looks at the enhanced form only if the card also reports the older one.
        .with(EthernetCaps::MULTI_PKT_SEND_WQE, multi_packet.into())
        .with(EthernetCaps::ENHANCED_MULTI_PKT_SEND_WQE, multi_packet)
        .with(EthernetCaps::CSUM_CAP, true)
        .with(EthernetCaps::VLAN_CAP, true)
        .with(EthernetCaps::SCATTER_FCS, true)
        .with(EthernetCaps::SELF_LB_EN_MODIFIABLE, true)
        .with(EthernetCaps::MAX_LSO_CAP, 18)
        .with(EthernetCaps::RSS_IND_TBL_CAP, 8)
        .with(EthernetCaps::WQE_INLINE_MODE, inline)
}

fn roce(profile: &Profile) -> RoceCaps {
    let mut caps = RoceCaps::zeroed();
    for feature in [
        RoceCaps::GRH,
        RoceCaps::IPV4,
        RoceCaps::IPV6,
        RoceCaps::VERSION_1,
        RoceCaps::VERSION_2,
    ] {
        caps.set(feature, true);
    }
    caps.with(RoceCaps::DESTINATION_PORT, 4791)
        .with(RoceCaps::QP_TS_FORMAT, stamp_formats(profile))
        .with(RoceCaps::MIN_SOURCE_PORT, 0xc000)
        .with(RoceCaps::MAX_SOURCE_PORT, 0xffff)
        .with(RoceCaps::ADDRESS_TABLE_SIZE, profile.limits.gids)
}

fn flow_table() -> FlowTableCaps {
    type C = FlowTableCaps;
    let mut caps = C::zeroed();
    for feature in [
        C::SUPPORTED,
        C::FLOW_COUNTER,
        C::FLOW_MODIFY,
        C::MODIFY_ROOT,
        C::IDENTIFIED_MISS_TABLE,
        C::TABLE_MODIFY,
        C::MATCHES_IP_VERSION,
        C::RULES_MAY_GO_ON,
        C::SNIFFER_SHARES_TIRS,
        C::SNIFFS_RECEIVED,
        C::SNIFFS_SENT,
    ] {
        caps.set(feature, true);
    }
    caps.with(C::LOG_MAX_SIZE, LOG_MANY)
        .with(C::LOG_MAX_FLOW_COUNTER, LOG_MANY)
        .with(C::MAX_LEVEL, u8::MAX)
}
