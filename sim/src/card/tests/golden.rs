//! The card runs the very bytes that libmlx5 writes.

use serde_json::Value;

use super::rig::*;
use super::tags::Tagged;

fn cases(section: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/data/golden.json"
    ))
    .unwrap();
    let cases: Vec<Value> =
        serde_json::from_value(serde_json::from_str::<Value>(&text).unwrap()[section].take())
            .unwrap();
    assert!(cases.len() > 4);
    cases
}

/// Bytes that libmlx5 left unwritten become junk.
fn bytes(hex: &Value) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap_or(0xa5))
        .collect()
}

fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap())
}

/// The recorded keys become the rig's: local ones start 00a1a2, remote ones 00b1b2.
fn with_keys(mut wqe: Vec<u8>, local: Mkey, remote: Mkey) -> Vec<u8> {
    for word in wqe.as_chunks_mut::<4>().0 {
        match word {
            [0, 0xa1, 0xa2, _] => *word = local.0.to_be_bytes(),
            [0, 0xb1, 0xb2, _] => *word = remote.0.to_be_bytes(),
            _ => {}
        }
    }
    wqe
}

fn segments(case: &Value) -> Vec<(u64, usize)> {
    case["sges"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|sge| (number(&sge["addr"]), number(&sge["length"]) as usize))
        .collect()
}

fn advance(rig: &mut Rig, qp: &mut Qp, index: u64) {
    while u64::from(qp.posted) < index {
        let last = qp.posted % 32 == 31 || u64::from(qp.posted) + 1 == index;
        let wqe = Rig::wqe(qp, 0, if last { SIGNALLED } else { 0 }, 0, &[]);
        rig.stage(qp, &wqe);
        if last {
            rig.store_to_uar(qp.node, 0xa00, &wqe[..8]);
            rig.one(&mut qp.cq);
        }
    }
}

/// Two queue pairs with the numbers and the address that the case names.
fn ends(rig: &mut Rig, case: &Value, wqe: &mut [u8]) -> (Qp, Qp, Option<Srq>) {
    let transport = match case["qp_type"].as_str().unwrap() {
        "RC" => Transport::Rc,
        "UD" => Transport::Ud,
        _ => Transport::Xrc,
    };
    let near = rig.qp(rig.a, transport, |_| {});
    let (cq, domain) = (
        rig.cq(rig.b, 3, CqeSize::Bytes64),
        rig.net.alloc_xrcd(rig.b.card).unwrap(),
    );
    let srq = (transport == Transport::Xrc).then(|| {
        rig.srq(
            rig.b,
            SrqKind::Xrc {
                domain,
                cq: cq.number,
                user_index: 0,
            },
        )
    });
    let far = rig.qp_on(rig.b, cq, transport, |config| {
        if srq.is_some() {
            config.receive = Receive::Xrc(domain);
        }
    });
    let mut qkey = QKEY;
    if transport == Transport::Ud {
        let to = rig.address(rig.b, Some(0));
        qkey = u32::from_be_bytes(wqe[16..20].try_into().unwrap());
        wqe[25..28].copy_from_slice(&far.number.0.to_be_bytes()[1..]);
        wqe[30..32].copy_from_slice(&to.lid.to_be_bytes());
        wqe[48..64].copy_from_slice(&to.global.unwrap().gid);
        let source = rig.net.gid(rig.a.card, 0);
        (1..16).for_each(|index| rig.net.set_gid(rig.a.card, index, source).unwrap());
    }
    rig.bring_up(&near, &far, &TO_RTS, |changes| changes.qkey = Some(qkey));
    rig.bring_up(&far, &near, &TO_RTS, |changes| changes.qkey = Some(qkey));
    (near, far, srq)
}

#[test]
fn every_recorded_send_has_its_effect() {
    for case in cases("send") {
        let (name, opcode) = (&case["name"], case["opcode"].as_str().unwrap());
        let mut rig = Rig::new();
        let config = MkeyConfig {
            invalidate: true,
            ..key_config(rig.b.pd)
        };
        let remote_key = rig.net.create_mkey(rig.b.card, config).unwrap();
        let mut wqe = with_keys(bytes(&case["wqe"]), rig.a.key, remote_key);
        if wqe[3] == 0x01 {
            wqe[12..16].copy_from_slice(&remote_key.0.to_be_bytes());
        }
        let (mut near, mut far, mut srq) = ends(&mut rig, &case, &mut wqe);
        advance(&mut rig, &mut near, number(&case["index"]));

        let local = |rig: &Rig| -> Vec<u8> {
            segments(&case)
                .iter()
                .flat_map(|&(address, len)| rig.read(address, len))
                .collect()
        };
        segments(&case)
            .iter()
            .for_each(|&(address, len)| rig.write(address, &pattern(len)));
        let payload: Vec<u8> = case["inline"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(bytes)
            .chain(local(&rig))
            .collect();
        let room = payload.len() as u32 + 40;
        let buffer = rig.post_receive(&mut far, room);
        if let Some(srq) = &mut srq {
            rig.post_shared_at(srq, 0, &pointer(rig.b.key, buffer, room));
        }
        let there = case.get("remote_addr").map(number);
        if let Some(there) = there {
            rig.write(there, &case.get("compare").map_or(0, number).to_ne_bytes());
        }
        let before = there.map(|there| rig.read(there, payload.len()));

        rig.stage(&mut near, &wqe);
        assert_eq!(
            near.posted.to_be_bytes(),
            bytes(&case["dbrec"])[6..],
            "{name}"
        );
        let mut burst = bytes(&case["uar"]);
        if burst.len() > 8 {
            burst.copy_from_slice(&wqe);
        }
        rig.store_to_uar(rig.a, number(&case["uar_offset"]) as usize, &burst);
        let signalled = case["signalled"] == true || case["sq_sig_all"] == true;
        assert_eq!(
            rig.statuses(&mut near),
            vec![0; usize::from(signalled) * number(&case["copies"]) as usize],
            "{name}"
        );

        match (opcode, there) {
            (_, None) => {
                let skip = if case["qp_type"] == "UD" { 40 } else { 0 };
                assert_eq!(
                    rig.one(&mut far.cq).len(),
                    skip + payload.len() as u64,
                    "{name}"
                );
                assert_eq!(rig.read(buffer + skip, payload.len()), payload, "{name}");
            }
            (_, Some(there)) if opcode.contains("WRITE") => {
                assert_eq!(rig.read(there, payload.len()), payload, "{name}")
            }
            _ => assert_eq!(Some(local(&rig)), before, "{name}"),
        }
        if let (Some(swap), Some(there)) = (case.get("swap").filter(|_| opcode == "CAS"), there) {
            assert_eq!(rig.read(there, 8), number(swap).to_ne_bytes(), "{name}");
        }
    }
}

#[test]
fn every_recorded_receive_holds_exactly_its_buffers() {
    for case in cases("recv") {
        let mut rig = Rig::new();
        let (mut near, mut far) = rig.pair(Transport::Rc);
        let data = pattern(segments(&case).iter().map(|(_, len)| len).sum());
        for extra in [0, 1] {
            rig.post_scatter(
                &mut far,
                &with_keys(bytes(&case["wqe"]), rig.b.key, rig.b.key),
            );
            let source =
                (!data.is_empty()).then(|| pointer(rig.a.key, rig.store(&data), data.len() as u32));
            rig.post(
                &mut near,
                SEND,
                &[source.unwrap_or_default(), inline(&[0][..extra])],
            );
        }
        assert_eq!(rig.statuses(&mut far), [0, 1], "{}", case["name"]);
        assert_eq!(
            segments(&case)
                .iter()
                .flat_map(|&(address, len)| rig.read(address, len))
                .collect::<Vec<_>>(),
            data
        );
    }
}

#[test]
fn every_recorded_list_operation_completes_as_asked() {
    for case in cases("tag") {
        let mut t = Tagged::new(Profile::infiniband(), 1);
        let mut wqe = with_keys(bytes(&case["wqe"]), t.rig.b.key, t.rig.b.key);
        wqe[4..7].copy_from_slice(&t.command.number.0.to_be_bytes()[1..]);
        advance(&mut t.rig, &mut t.command, number(&case["index"]));
        t.rig.post_wqe(&mut t.command, &wqe);
        let code = 5 + ["add", "del", "sync"]
            .iter()
            .position(|op| case["op"] == *op)
            .unwrap() as u8;
        assert_eq!(
            t.codes(),
            vec![code; usize::from(case["signalled"] == true)],
            "{}",
            case["name"]
        );
        // The recorded count is of messages that this card never saw.
        assert_eq!(
            t.rig.broken_rules(),
            vec![Rule::TagCount; usize::from(case["sync"] == true)]
        );
    }
}

fn recorded_keys() -> Value {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/keys.json");
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// Runs a case's WQEs, after `swaps` have given them the rig's numbers, and expects every one to succeed.
fn replay(rig: &mut Rig, qp: &mut Qp, case: &Value, swaps: &[(Vec<u8>, Vec<u8>)]) {
    advance(rig, qp, number(&case["index"]));
    let mut wqes = bytes(&case["wqe"]);
    for (recorded, ours) in swaps {
        for at in 0..=wqes.len() - recorded.len() {
            if wqes[at..].starts_with(recorded) {
                wqes[at..][..ours.len()].copy_from_slice(ours);
            }
        }
    }
    let mut rest = wqes.as_slice();
    while !rest.is_empty() {
        let wqe;
        (wqe, rest) = rest.split_at((usize::from(rest[7]) * 16).next_multiple_of(64));
        rig.post_wqe(qp, wqe);
    }
    let requests = case["requests"].as_array().unwrap();
    let signalled = requests.iter().filter(|it| it["signalled"] == true).count();
    assert_eq!(rig.statuses(qp), vec![0; signalled], "{case}");
}

/// The last `len` bytes of a recorded number, and of the one that takes its place.
fn swap(recorded: u64, ours: impl Into<u64>, len: usize) -> (Vec<u8>, Vec<u8>) {
    let end = |value: u64| value.to_be_bytes()[8 - len..].to_vec();
    (end(recorded), end(ours.into()))
}

#[test]
fn binds_and_invalidations() {
    let recorded = recorded_keys();
    let field = |name: &str| number(&recorded[name]);
    for case in recorded["windows"].as_array().unwrap() {
        let mut rig = Rig::new();
        let (mut near, mut far) = rig.pair(Transport::Rc);
        let window = MkeyConfig {
            free: true,
            umr: true,
            translation: Translation::Indirect,
            ..key_config(rig.a.pd)
        };
        let window = rig.net.create_mkey(rig.a.card, window).unwrap();
        let peers = MkeyConfig {
            invalidate: true,
            ..key_config(rig.b.pd)
        };
        let peers = rig.net.create_mkey(rig.b.card, peers).unwrap();
        for _ in 0..2 {
            rig.post_receive(&mut far, 64);
        }
        let swaps = [
            swap(field("window") >> 8, window.0 >> 8, 3),
            swap(field("lkey"), rig.a.key.0, 4),
            swap(field("rkey"), peers.0, 4),
            swap(field("remote_address"), 0u64, 8),
        ];
        replay(&mut rig, &mut near, case, &swaps);
    }
}

#[test]
fn dc_requests() {
    let recorded = recorded_keys();
    let field = |name: &str| number(&recorded[name]);
    for case in recorded["dc"].as_array().unwrap() {
        let mut rig = Rig::new();
        let (node, mut qp) = (rig.b, super::dc::initiator(&mut rig));
        let mut target = super::dc::target(&mut rig, node);
        rig.post_shared(node, &mut target.srq);
        let gid = rig.net.gid(node.card, 0).unwrap().gid;
        let swaps = [
            swap(field("target"), target.qp.number.0, 3),
            swap(
                field("sl") << 24 | field("lid"),
                rig.net.port(node.card).unwrap().lid,
                4,
            ),
            (bytes(&recorded["gid"]), gid.into()),
            swap(field("lkey"), rig.a.key.0, 4),
            swap(field("rkey"), node.key.0, 4),
            swap(field("remote_address"), 0u64, 8),
        ];
        replay(&mut rig, &mut qp, case, &swaps);
    }
}
