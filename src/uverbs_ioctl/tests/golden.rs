//! Our ioctls against those that libmlx5 makes for the same requests.

use std::ops::Range;
use std::ptr::null_mut;

use memmap2::MmapRaw;
use mlx5_sim::{Fabric, Profile};
use serde_json::Value;

use super::{Call, calls_of};
use crate::types::{
    Access, AckTimeout, AddressAttributes, Lid, Mtu, PortNumber, Psn, QpAttributes, QpFlags,
    QpState, QpType, RnrRetry, RnrTimer,
};
use crate::uverbs_ioctl::*;

/// Commands of libmlx5 that we never make.
const NOT_MADE: [(&str, &str); 2] = [
    (
        "probe_invoke_write",
        "every supported kernel has the ioctl, so there is nothing to probe",
    ),
    ("devx_general_cmd", "we use no raw firmware commands"),
];

/// Bytes of an input, by command and attribute, that differ on purpose or with the device.
const IGNORED: [(&str, u16, Range<usize>, &str); 6] = [
    (
        "alloc_ucontext",
        0x1000,
        8..12,
        "libmlx5 asks for DEVX; we need no raw firmware commands",
    ),
    (
        "create_cq",
        0x1000,
        24..26,
        "the kernel chooses the UAR's page id",
    ),
    (
        "create_qp",
        0x1000,
        36..40,
        "the kernel chooses the UAR's page id",
    ),
    ("modify_qp", 0, 64..68, "the kernel chooses the QP's handle"),
    (
        "modify_qp RTS",
        0,
        0..32,
        "libmlx5 leaves the address of RTR in, outside the mask",
    ),
    ("modify_qp RTS", 0, 84..88, "and the remote QP"),
];

/// Whether the byte at `at` may differ in attribute `id` of `case`.
fn may_differ(case: &Value, id: u16, at: usize) -> bool {
    let command = case["command"].as_str().unwrap();
    let state = case["attrs"][1]["fields"]["qp_state"].as_u64();
    let names = [
        command,
        if state == Some(3) {
            "modify_qp RTS"
        } else {
            command
        },
    ];
    let listed = IGNORED
        .iter()
        .any(|row| names.contains(&row.0) && row.1 == id && row.2.contains(&at));
    // After INIT, libmlx5 also leaves the port in, and after RTR the MTU, outside the mask.
    let stale = id == 0 && matches!((state, at), (Some(2 | 3), 104) | (Some(3), 98));
    // An XRC target has no rings, so we give it no UAR and no scatter-to-CQE.
    let ringless =
        case["call"] == "ibv_create_qp_ex(XRC_RECV)" && id == 0x1000 && (28..32).contains(&at);
    listed || stale || ringless
}

fn difference(case: &Value, call: &Call) -> Option<String> {
    let expected = case["attrs"].as_array().unwrap();
    if expected.len() != call.attributes.len() {
        return Some(format!(
            "{} attributes, not {}",
            call.attributes.len(),
            expected.len()
        ));
    }
    for theirs in expected {
        let id = theirs["id"].as_u64().unwrap() as u16;
        let Some((ours, bytes)) = call.attributes.iter().find(|(ours, _)| ours.attr_id == id)
        else {
            return Some(format!("attribute {id} is missing"));
        };
        // The device query's last eight bytes came after Linux 6.1, and we need none of them.
        let shorter = if case["command"] == "query_device_ex" && id == 0x1001 {
            8
        } else {
            0
        };
        // Every attribute of ours is mandatory. libmlx5 makes a CQ's event descriptor optional
        // for the sake of kernels before 5.8.
        let optional = case["command"] == "create_cq" && id == 7;
        if theirs["len"] != ours.len + shorter || (theirs["flags"] != ours.flags && !optional) {
            return Some(format!("attribute {id} is {ours:?}"));
        }
        let hex = theirs["in"].as_str().unwrap_or_default();
        for (at, byte) in bytes.iter().enumerate().take(hex.len() / 2) {
            // `pp` stands for a byte of a pointer.
            let digits = &hex[2 * at..2 * at + 2];
            if digits != "pp" && digits != format!("{byte:02x}") && !may_differ(case, id, at) {
                return Some(format!(
                    "byte {at} of attribute {id} is {byte:02x}, not {digits}"
                ));
            }
        }
    }
    None
}

/// Makes the requests of `golden.json`, with the ring sizes that libmlx5 chose for them.
fn make_the_requests() {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let mut rings = Vec::new();
    let mut memory = || {
        rings.push(MmapRaw::from(memmap2::MmapMut::map_anon(1 << 16).unwrap()));
        rings.last().unwrap().as_mut_ptr()
    };
    let context = Context::open_sim(&card, &Default::default()).unwrap();
    context.query_port(PortNumber::FIRST).unwrap();
    let uars =
        [UarKind::NonCached, UarKind::BlueFlame].map(|kind| context.alloc_uar(kind).unwrap());
    let pd = context.alloc_pd().unwrap();
    // SAFETY: here and below, `rings` outlives every object, and nothing is posted.
    let _mr = unsafe { context.register_memory(pd.handle(), memory(), 4096, Access::LOCAL_WRITE) }
        .unwrap();
    let cqs = [128, 64].map(|entries| {
        let request = CqRequest {
            compression: false,
            ring: memory(),
            record: memory(),
            entries,
            cqe_size: 64,
            uar_page_id: uars[0].page_id,
            vector: 0,
            channel: None,
            user_handle: UserHandle::unique(),
        };
        // SAFETY: the memory outlives the context. The bytes make every entry invalid, as the card expects.
        unsafe {
            request.ring.write_bytes(0xF0, 1 << 16);
            context.create_cq(&request).unwrap()
        }
    });
    let cq = cqs[0].object.handle();
    let domain = context.open_xrcd(XrcdSource::Private).unwrap();
    let kinds = [
        SrqKind::Basic,
        SrqKind::Tag {
            cq,
            max_tags: 63,
            user_index: 2,
        },
        SrqKind::Xrc {
            domain: domain.handle(),
            cq,
            user_index: 6,
        },
    ];
    let srqs = kinds.map(|kind| {
        let (pd, ring, record) = (pd.handle(), memory(), memory());
        // SAFETY: the memory outlives the context, and holds no Rust value.
        unsafe {
            context.create_srq(&SrqRequest {
                pd,
                kind,
                ring,
                record,
                entries: 256,
                max_segments: 1,
            })
        }
        .unwrap()
    });
    let tag_srq = Some(srqs[1].object.handle());
    let qps = [
        (QpType::Rc, None, 0, [100, 50, 2, 3, 124], [512, 64, 64]),
        (QpType::Ud, None, 1, [100, 50, 1, 1, 60], [256, 64, 16]),
        (QpType::Rc, tag_srq, 3, [32, 0, 1, 0, 60], [128, 0, 0]),
        (QpType::Rc, tag_srq, 4, [16, 0, 1, 0, 60], [64, 0, 0]),
        (
            QpType::XrcInitiator,
            None,
            5,
            [100, 0, 1, 0, 44],
            [512, 0, 0],
        ),
    ];
    let qps = qps.map(|(qp_type, srq, user_index, capacity, sizes)| {
        let [
            send_depth,
            receive_depth,
            send_segments,
            receive_segments,
            max_inline,
        ] = capacity;
        let [send_blocks, receive_entries, receive_stride] = sizes;
        let ring = memory();
        let request = QpRequest {
            qp_type,
            pd: pd.handle(),
            send_cq: cq,
            receive_cq: cq,
            srq,
            capacity: QpCapacity {
                send_depth,
                receive_depth,
                send_segments,
                receive_segments,
                max_inline,
            },
            rings: QpRings {
                receive: if receive_entries == 0 {
                    null_mut()
                } else {
                    ring
                },
                receive_entries,
                receive_stride,
                send: ring.wrapping_add((receive_entries * receive_stride) as usize),
                send_blocks,
                record: memory(),
            },
            user_index,
            uar_page_id: uars[1].page_id,
            scatter_to_cqe: ScatterToCqe::Receives,
            flags: QpFlags::empty(),
            source_qpn: None,
        };
        // SAFETY: the memory outlives the context, and holds no Rust value.
        unsafe { context.create_qp(&request) }.unwrap()
    });
    context.create_xrc_target(domain.handle()).unwrap();
    for attributes in command_qp_transitions() {
        qps[2].modify(&attributes).unwrap();
    }
}

fn command_qp_transitions() -> [QpAttributes; 3] {
    [
        QpAttributes {
            port: Some(PortNumber::FIRST),
            partition_index: Some(0),
            access: Some(Access::empty()),
            ..QpAttributes::for_state(QpState::Init)
        },
        QpAttributes {
            address: Some(AddressAttributes {
                lid: Lid::new(17),
                ..Default::default()
            }),
            mtu: Some(Mtu::Bytes256),
            remote_qp: Some(crate::QpNumber::new(662_318)),
            receive_psn: Some(Psn::new(0)),
            responder_depth: Some(0),
            rnr_timer: RnrTimer::from_code(0),
            ..QpAttributes::for_state(QpState::ReadyToReceive)
        },
        QpAttributes {
            send_psn: Some(Psn::new(0)),
            ack_timeout: Some(AckTimeout::NEVER),
            retry_count: Some(0),
            rnr_retry: Some(RnrRetry::Times(0)),
            initiator_depth: Some(0),
            ..QpAttributes::for_state(QpState::ReadyToSend)
        },
    ]
}

#[test]
fn every_command_of_libmlx5_has_its_equal_among_ours() {
    let golden: Value =
        serde_json::from_str(include_str!("../../../tests/data/golden.json")).unwrap();
    let calls = calls_of(make_the_requests);
    let cases = golden["commands"].as_array().unwrap();
    let cases: Vec<_> = cases
        .iter()
        .filter(|case| NOT_MADE.iter().all(|row| case["command"] != row.0))
        .collect();
    assert_eq!(cases.len(), 27);
    for case in cases {
        let same_method = |call: &&Call| {
            case["object"] == call.header.object_id && case["method"] == call.header.method_id
        };
        let differences: Vec<_> = calls
            .iter()
            .filter(same_method)
            .map(|call| difference(case, call))
            .collect();
        assert!(
            differences.contains(&None),
            "{} of {}: {differences:#?}",
            case["command"],
            case["call"]
        );
    }
}
