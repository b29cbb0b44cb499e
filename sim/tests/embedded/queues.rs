//! Doorbells reach the card, and its events reach their descriptors.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use libc::{EAGAIN, EBUSY, EINVAL, O_CREAT, O_EXCL};
use mlx5_sim::{Fabric, Fault, Profile, QpNumber};

use crate::support::*;

#[test]
fn a_threaded_fabric_delivers_a_send_by_itself() {
    let context = Context::open(&Fabric::new().add_card(Profile::infiniband()));
    let (cq, buffer) = (context.cq(-1).unwrap(), context.page());
    let (qp, (_, key)) = (
        context.qp(RC, cq),
        context.register(buffer, 4096, 1).unwrap(),
    );
    context.connect(qp);
    context.post_receive(qp, 0, buffer, key);
    context.post_send(
        qp,
        0,
        SEND,
        &bytes![(1u32 << 31 | 12).to_be(), *b"twelve bytes"],
    );
    let deadline = Instant::now() + Duration::from_secs(60);
    while completions(cq).len() < 2 {
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
    assert_eq!(context.card.fabric().violations(), []);
    assert_eq!(&peek::<[u8; 12]>(buffer), b"twelve bytes");
}

#[test]
fn arming_two_queues_through_one_register_loses_neither() {
    let context = Context::stepped(Profile::infiniband());
    let channel = context.channel();
    let cqs = [(); 3].map(|()| context.cq(channel.number()).unwrap());
    let qps = cqs.map(|cq| context.qp(RC, cq));
    qps.iter().for_each(|&qp| context.connect(qp));
    context.arm(cqs[0], 0, 0);
    context.arm(cqs[1], 0, 0);
    qps.iter()
        .for_each(|&qp| context.post_send(qp, 0, NOP, &[]));
    context.settle();
    assert_eq!(cqs.map(completions), [[0]; 3]);
    let mut woken: Vec<u64> = std::iter::from_fn(|| channel.read())
        .map(|event| at(&event, 0))
        .collect();
    woken.sort_unstable();
    assert_eq!(woken, [cqs[0].ring, cqs[1].ring]);

    // One more event is never read, and goes with its queue.
    context.arm(cqs[0], 1, 1);
    context.post_send(qps[0], 1, NOP, &[]);
    context.settle();
    context.destroy(27, qps[0]).unwrap();
    assert_eq!(context.destroy(20, cqs[0]), Ok(1));
    assert_eq!(channel.read(), None);
}

#[test]
fn more_events_than_a_socket_holds_arrive_in_order() {
    let context = Context::stepped(Profile::infiniband());
    let cq = context.cq(-1).unwrap();
    let qps: Vec<_> = (0..600).map(|_| context.qp(RC, cq)).collect();
    for &qp in &qps {
        context.connect(qp);
        context
            .card
            .inject(Fault::QpFatal(Some(QpNumber(qp.number))))
            .unwrap();
    }
    for gone in [1, 598] {
        assert_eq!(context.destroy(27, qps[gone]), Ok(0));
    }
    let mut events = Vec::new();
    for _ in 0..qps.len() {
        events.extend(context.events.drain());
        context.settle();
    }
    let expected: Vec<_> = qps
        .iter()
        .enumerate()
        .filter(|(index, _)| ![1, 598].contains(index))
        .map(|(_, qp)| (qp.ring, 1))
        .collect();
    assert_eq!(events, expected);
}

#[test]
fn a_query_gives_the_live_state_and_no_send_capacity() {
    let context = Context::stepped(Profile::infiniband());
    let qp = context.qp(RC, context.cq(-1).unwrap());
    context.connect(qp);
    let response = context.query(qp).unwrap();
    assert_eq!(at::<[u32; 5]>(&response, 64), [0, 16, 0, 1, 0]);
    assert_eq!(at::<[u32; 4]>(&response, 88), [5, 5, qp.number, 6]);
    assert_eq!(
        at::<[u8; 12]>(&response, 108),
        [3, 3, 3, 0, 0, 4, 4, 1, 1, 14, 7, 7],
        "depths of 3 round up"
    );
    context.card.inject(Fault::QpFatal(None)).unwrap();
    assert_eq!(context.query(qp).unwrap()[108], 6);
}

#[test]
fn a_responder_depth_of_zero_takes_away_remote_reads() {
    let context = Context::stepped(Profile::infiniband());
    let qp = context.qp(RC, context.cq(-1).unwrap());
    context.modify(qp, 1, TO_INIT, |_| {}).unwrap();
    context
        .modify(qp, 2, TO_RTR, |command| command[102] = 0)
        .unwrap();
    assert_eq!(at::<u32>(&context.query(qp).unwrap(), 100), 2);
}

#[test]
fn an_xrc_target_lives_until_its_last_handle_goes() {
    let creator = Context::stepped(Profile::infiniband());
    let opener = Context::open(&creator.card);
    let inode = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
    let domain = |context: &Context, fd: i32, flags: i32| {
        context
            .call(37, &bytes![fd, flags], 4)
            .map(|response| at::<u32>(&response, 0))
    };
    assert_eq!(domain(&creator, inode.as_raw_fd(), 0), Err(EAGAIN));
    let created = domain(&creator, inode.as_raw_fd(), O_CREAT).unwrap();
    assert_eq!(
        domain(&opener, inode.as_raw_fd(), O_CREAT | O_EXCL),
        Err(EINVAL)
    );
    let (shared, private) = (
        domain(&opener, inode.as_raw_fd(), 0).unwrap(),
        domain(&opener, -1, O_CREAT).unwrap(),
    );
    let target = creator
        .qp_with(
            XRC_TARGET,
            created,
            creator.cq(-1).unwrap(),
            0,
            &creator.qp_data(),
        )
        .unwrap();
    creator.modify(target, 1, TO_INIT, |_| {}).unwrap();

    let open = |domain: u32, number: u32, kind: u8| {
        opener
            .call(40, &bytes![0u64, domain, number, u64::from(kind)], 32)
            .map(|response| Queue {
                handle: at(&response, 0),
                ..target
            })
    };
    for wrong in [
        open(private, target.number, XRC_TARGET),
        open(shared, target.number + 1, XRC_TARGET),
        open(shared, target.number, RC),
    ] {
        assert_eq!(wrong.err(), Some(EINVAL));
    }
    let opened = open(shared, target.number, XRC_TARGET).unwrap();
    drop(creator);
    assert_eq!(opener.query(opened).unwrap()[108], 1);
    assert_eq!(opener.free(38, shared), Err(EBUSY));
    opener.destroy(27, opened).unwrap();
    assert_eq!(open(shared, target.number, XRC_TARGET).err(), Some(EINVAL));
    opener.free(38, shared).unwrap();
    assert_eq!(domain(&opener, inode.as_raw_fd(), 0), Err(EAGAIN));
}

#[test]
fn an_srq_rounds_up_and_keeps_its_limit() {
    let context = Context::stepped(Profile::infiniband());
    let (ring, record) = (context.page(), context.page());
    let response = context
        .call(
            32,
            &bytes![ring, context.pd, 9u32, 2u32, 5u32, ring, record, [0u32; 4]],
            24,
        )
        .unwrap();
    let [handle, max_wr, max_sge]: [u32; 3] = at(&response, 0);
    assert_eq!(
        (max_wr, max_sge, context.card.srqs()[0].ring.unwrap().stride),
        (15, 2, 64)
    );
    let limit = || at::<u32>(&context.call(34, &bytes![handle, 0u32], 16).unwrap(), 8);
    let modify = |mask: u32, limit: u32| {
        context
            .call(33, &bytes![handle, mask, 0u32, limit], 0)
            .err()
    };
    assert_eq!(limit(), 0, "creation does not arm");
    assert_eq!([modify(1, 0), modify(2, 16)], [Some(EINVAL); 2]);
    poke(record, &8u32.to_be_bytes());
    assert_eq!((modify(2, 4), limit()), (None, 4));
}

#[test]
fn multicast_membership_keeps_a_qp_busy() {
    let context = Context::stepped(Profile::infiniband());
    let cq = context.cq(-1).unwrap();
    let (datagram, connected) = (context.qp(UD, cq), context.qp(RC, cq));
    let group = |command, qp: Queue, first: u8, lid: u16| {
        context
            .call(command, &bytes![first, [1u8; 15], qp.handle, lid, 0u16], 0)
            .err()
    };
    assert_eq!(
        [
            group(30, connected, 0xff, 0xc001),
            group(30, datagram, 0xfe, 0xc001),
            group(30, datagram, 0xff, 1)
        ],
        [Some(EINVAL); 3]
    );
    assert_eq!(
        [
            group(30, datagram, 0xff, 0xc001),
            group(30, datagram, 0xff, 0xc001)
        ],
        [None; 2]
    );
    assert_eq!(context.destroy(27, datagram), Err(EBUSY));
    assert_eq!(
        [
            group(31, datagram, 0xff, 0xc001),
            group(31, datagram, 0xff, 0xc001)
        ],
        [None, Some(EINVAL)]
    );
    assert_eq!(context.destroy(27, datagram), Ok(0));
}

#[test]
fn the_clock_page_converts_ticks_to_nanoseconds() {
    let context = Context::stepped(Profile::infiniband());
    let [raw, info] = [5, 7].map(|command| map(&context.file, command << 20, false).unwrap());
    let now = || {
        let [_, nanos, cycles, fraction, scale, mask]: [u64; 6] =
            peek(info.as_ptr().expose_provenance() as u64);
        let ticks = u64::from_be(peek(raw.as_ptr().expose_provenance() as u64));
        nanos + ((((ticks - cycles) & mask) * (scale & 0xffff_ffff) + fraction) >> (scale >> 32))
    };
    let qp = context.qp(RC, context.cq(-1).unwrap());
    context.modify(qp, 1, TO_INIT, |_| {}).unwrap();
    context
        .modify(qp, 2, TO_RTR, |command| command[20] = 99)
        .unwrap();
    context
        .modify(qp, 3, TO_RTS, |command| command[105] = 20)
        .unwrap();
    let start = now();
    context.post_send(qp, 0, SEND, &[]);
    context.settle();
    // Nobody has that LID, so eight attempts each wait 4.096 µs times 2^20.
    assert_eq!((now() - start) / 1_000_000, 8 * (4096 << 20) / 1_000_000);
}

#[test]
fn a_static_context_shares_out_its_registers() {
    let mut context = Context::stepped(Profile::infiniband());
    context.file = mlx5_sim::embedded::open_uverbs(&context.card).unwrap();
    let response = context
        .call(0, &bytes![4u32, 1u32, 0u64, 1u64, 0u64], 80)
        .unwrap();
    let _events = Events::adopt(at(&response, 0));
    assert_eq!(at::<u32>(&response, 16), 4);
    assert_eq!(
        [1, 2].map(|index| map(&context.file, 2 << 20 | index << 12, true).err()),
        [None, Some(EINVAL)]
    );

    let pd: u32 = at(&context.call(3, &[], 8).unwrap(), 0);
    let cq = context
        .call(
            18,
            &bytes![
                0u64,
                15u32,
                0u32,
                -1i32,
                0u32,
                context.page(),
                context.page(),
                64u64
            ],
            16,
        )
        .unwrap();
    let cq: u32 = at(&cq, 0);
    let register = || {
        let mut data = context.qp_data();
        data[28..32].fill(0);
        let response = context.call(
            24,
            &bytes![
                0u64,
                pd,
                cq,
                cq,
                0u32,
                [16u32, 16, 1, 1, 0],
                [0, RC, 0, 0],
                data[..]
            ],
            72,
        );
        at::<u32>(&response.unwrap(), 32)
    };
    // The low-latency register, then the others by turns. The library counts four to a page.
    assert_eq!([(); 4].map(|()| register()), [5, 1, 4, 1]);
}

#[test]
fn a_qp_with_a_source_number_takes_only_states_and_has_its_own_send_buffer() {
    let context = Context::stepped(Profile::infiniband());
    let (cq, mut data, send_ring) = (context.cq(-1).unwrap(), context.qp_data(), context.page());
    data[40..48].copy_from_slice(&bytes![send_ring + SEND_RING]);
    let qp = context.qp_with(UD, context.pd, cq, 1 << 10, &data).unwrap();
    assert_eq!(context.modify(qp, 1, 0x71, |_| {}), Err(EINVAL));
    (1..=3).for_each(|state| context.modify(qp, state, 1, |_| {}).unwrap());
    assert_eq!(at::<[u8; 3]>(&context.query(qp).unwrap(), 108), [3, 3, 0]);
    context.post_send(
        Queue {
            ring: send_ring,
            ..qp
        },
        0,
        NOP,
        &[],
    );
    context.settle();
    assert_eq!(
        (completions(cq), context.card.fabric().violations()),
        (vec![0], vec![])
    );
}
