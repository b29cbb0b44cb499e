//! Raw packet QPs and flow rules.

use libc::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP, EPERM};
use mlx5_sim::Profile;
use mlx5_sim::embedded::read_sysfs;

use crate::support::*;

const DONT_TRAP: u32 = 2;

fn frame(port: u16) -> Vec<u8> {
    let mut frame = Vec::new();
    let headers = etherparse::PacketBuilder::ethernet2([2; 6], [2, 0, 0, 0, 0, 9]).ipv4(
        [192, 0, 2, 9],
        [192, 0, 2, 1],
        64,
    );
    headers.udp(1, port).write(&mut frame, &[7; 32]).unwrap();
    frame
}

/// Specifications for IPv4, and for a UDP destination port under a mask.
fn udp(port: u16, mask: u16) -> Vec<u8> {
    bytes![
        0x30u32,
        32u32,
        [0u8; 24],
        0x41u32,
        16u32,
        port.to_be(),
        0u16,
        mask.to_be(),
        0u16
    ]
}

fn steer(context: &Context, qp: Queue, priority: u16, flags: u32, specs: &[u8]) -> Answer<u32> {
    let command = bytes![
        0u32,
        qp.handle,
        0u32,
        specs.len() as u16,
        priority,
        [2u8, 0, 0, 1],
        flags,
        *specs
    ];
    context
        .call_extended(50, &command, &[], 8)
        .map(|response| at(&response, 4))
}

/// A raw QP that is ready, with its own CQ and some buffers posted.
fn receiver(context: &Context, buffers: u32) -> (Queue, Queue) {
    let (cq, buffer) = (context.cq(-1).unwrap(), context.page());
    let (qp, (_, key)) = (
        context.qp(RAW, cq),
        context.register(buffer, 4096, 1).unwrap(),
    );
    for (state, mask) in [(1, 0x21), (2, 1), (3, 1)] {
        context.modify(qp, state, mask, |_| {}).unwrap();
    }
    (0..buffers).for_each(|index| context.post_receive(qp, index, buffer, key));
    (qp, cq)
}

#[test]
fn a_rule_that_does_not_trap_leaves_the_frame_to_the_next() {
    let context = Context::stepped(Profile::roce());
    let [owner, onlooker, late] = [(); 3].map(|()| receiver(&context, 8));
    steer(&context, owner.0, 1, 0, &udp(0, 0)).unwrap();
    steer(&context, onlooker.0, 1, DONT_TRAP, &udp(0, 0)).unwrap();
    steer(&context, late.0, 2, DONT_TRAP, &udp(0, 0)).unwrap();
    context.card.inject_frame(&frame(4000));
    context.settle();
    let counts = [owner, onlooker, late].map(|(_, cq)| completions(cq).len());
    assert_eq!(counts, [1, 1, 0]);
}

#[test]
fn rules_match_by_priority_and_equal_ones_share_frames() {
    let context = Context::stepped(Profile::roce());
    let [first, twin, fallback] = [(); 3].map(|()| receiver(&context, 8));
    steer(&context, fallback.0, 2, 0, &udp(0, 0)).unwrap();
    let rules = [first, twin].map(|(qp, _)| steer(&context, qp, 1, 0, &udp(4000, 0xffff)).unwrap());
    let arrive = |port| {
        context.card.inject_frame(&frame(port));
        context.settle();
        [first, twin, fallback].map(|(_, cq)| completions(cq).len())
    };
    assert_eq!(arrive(4000), [1, 1, 0]);
    assert_eq!(arrive(4001), [1, 1, 1]);
    assert_eq!(context.destroy(27, first.0), Err(EBUSY));
    let remove = |rule: u32| {
        context
            .call_extended(51, &bytes![0u32, rule], &[], 0)
            .unwrap()
    };
    remove(rules[0]);
    assert_eq!(arrive(4000), [1, 2, 1]);
    remove(rules[1]);
    assert_eq!(arrive(4000), [1, 2, 2]);
}

#[test]
fn frames_without_a_buffer_are_counted() {
    let context = Context::stepped(Profile::roce());
    steer(&context, receiver(&context, 1).0, 0, 0, &udp(0, 0)).unwrap();
    (0..3).for_each(|_| context.card.inject_frame(&frame(1)));
    context.settle();
    assert_eq!(
        read_sysfs(&context.card, "ports/1/hw_counters/out_of_buffer").unwrap(),
        "2\n"
    );
}

#[test]
fn sent_frames_can_be_captured() {
    let context = Context::stepped(Profile::roce());
    let ((qp, _), buffer, frame) = (receiver(&context, 0), context.page(), frame(9));
    let (_, key) = context.register(buffer, 4096, 0).unwrap();
    poke(buffer, &frame);
    context.card.capture_frames(true);
    context.post_send(
        qp,
        0,
        SEND,
        &bytes![
            [0u8; 16],
            (frame.len() as u32).to_be(),
            key.to_be(),
            buffer.to_be()
        ],
    );
    context.settle();
    assert_eq!(context.card.take_frames(), [frame]);
}

#[test]
fn bad_rules_are_refused() {
    let context = Context::stepped(Profile::roce());
    let (qp, cq) = receiver(&context, 0);
    assert_eq!(steer(&context, qp, 16, 0, &udp(1, 1)), Err(ENOMEM));
    assert_eq!(
        steer(&context, qp, 0, 0, &udp(3, 1)),
        Err(EINVAL),
        "a value outside its mask"
    );
    assert_eq!(
        steer(&context, qp, 0, 0, &udp(1, 1)[..32]),
        Err(EINVAL),
        "one specification of two"
    );
    assert_eq!(
        steer(&context, context.qp(RC, cq), 0, 0, &udp(1, 1)),
        Err(EINVAL)
    );
    let mut with_ttl = udp(1, 1);
    with_ttl[30] = 0xff;
    assert_eq!(steer(&context, qp, 0, 0, &with_ttl), Err(EOPNOTSUPP));
    context.card.set_net_raw(false);
    assert_eq!(steer(&context, qp, 0, 0, &udp(1, 1)), Err(EPERM));
}

#[test]
fn an_address_handle_gives_the_mac_address() {
    let context = Context::stepped(Profile::roce());
    let peer = context.card.fabric().add_card(Profile::roce());
    let resolve = |ip: std::net::Ipv6Addr, source_index: u8| {
        let path = bytes![
            ip.octets(),
            0u32,
            [source_index, 1, 0, 0],
            [0u8, 0, 0, 0, 0, 1, 1, 0]
        ];
        at::<[u8; 6]>(
            &context
                .call(5, &bytes![0u64, context.pd, 0u32, path[..]], 20)
                .unwrap(),
            8,
        )
    };
    assert_eq!(
        [
            resolve(peer.ipv4().to_ipv6_mapped(), 3),
            resolve(peer.ipv6(), 5)
        ],
        [peer.mac(); 2]
    );
    assert_eq!(
        resolve("::ffff:239.129.2.3".parse().unwrap(), 3),
        [1, 0, 0x5e, 1, 2, 3]
    );
    assert_eq!(
        read_sysfs(&peer, "ports/1/gid_attrs/ndevs/3")
            .unwrap()
            .trim(),
        peer.interface_name()
    );
}
