//! The connection manager.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use libc::{EADDRINUSE, EADDRNOTAVAIL, EINVAL, EISCONN, ENETUNREACH, ENOENT, ENXIO, ETIMEDOUT};
use mlx5_sim::{Fault, Profile};

use crate::cm_support::*;
use crate::support::{address_of, at};

#[test]
fn a_handshake_on_each_link_and_family() {
    for (profile, ethernet, ipv6) in [false, true].into_iter().flat_map(|ipv6| {
        [
            (Profile::infiniband(), false, ipv6),
            (Profile::roce(), true, ipv6),
        ]
    }) {
        let Pair { fabric, near, far } = Pair::new(profile);
        let [source, destination] = [&near, &far].map(|card| {
            if ipv6 {
                IpAddr::from(card.ipv6())
            } else {
                card.ipv4().into()
            }
        });
        let listener = Id::listening(&fabric, TCP, "::".parse().unwrap(), 0);
        let active = Id::routed(&fabric, TCP, source, destination);
        assert_eq!(active.connect(&[1; 57]), Err(EINVAL));
        active.connect(b"hello").unwrap();
        assert_eq!(
            active.qp_attributes(2).err(),
            Some(EINVAL),
            "the peer is not known yet"
        );

        let (passive, request) = listener.take_request(&fabric);
        assert_eq!(request[PARAMS..PARAMS + 14], bytes![0x111u64, *b"hello\0"]);
        assert_eq!(
            at::<[u8; 7]>(&request, PARAMS + 264),
            [56, 0, 4, 2, 0, 7, 6],
            "padded, swapped and capped"
        );
        let route = passive.ask(5, &bytes![passive.id, 0u32], 224).unwrap();
        assert_eq!(
            (at(&route, 0), &route[136..164]),
            (
                far.node_guid().to_be_bytes(),
                &sockaddr((destination, PORT))[..]
            )
        );
        passive.accept(&params(0x222, b"welcome", [3, 1])).unwrap();

        let response = active.expect(RESPONSE, 0);
        assert_eq!(at::<[u8; 4]>(&response, PARAMS + 264), [196, 0, 1, 3]);
        let [rtr, rts] = [2, 3].map(|state| active.qp_attributes(state).unwrap());
        assert_eq!(
            (at::<u32>(&rtr, 0), at::<u32>(&rtr, 32), at::<u32>(&rts, 0)),
            (0x12_9181, 0x222, 0x1_2e01)
        );
        assert_eq!(
            at::<u32>(&rts, 28),
            at::<u32>(&passive.qp_attributes(2).unwrap(), 24),
            "the sequence numbers meet"
        );
        assert_eq!((rtr[131], rts[130]), (1, 3));
        if ethernet {
            let gid = if ipv6 {
                far.ipv6()
            } else {
                far.ipv4().to_ipv6_mapped()
            };
            assert_eq!(
                (at(&rtr, 40), rtr[60], rtr[69]),
                (gid.octets(), if ipv6 { 5 } else { 3 }, 1)
            );
        } else {
            assert_eq!((at(&rtr, 64), rtr[69]), (far.lid(), 0));
        }
        active.accept(&[0; 272]).unwrap();
        assert_eq!(at::<u64>(&passive.expect(ESTABLISHED, 0), 0), 2);
        active.expect_nothing();
        assert_eq!(passive.send(15, &bytes![passive.id, 4u32], 0), Err(EISCONN));
    }
}

#[test]
fn a_disconnection_waits_for_its_answer() {
    let pair = Pair::new(Profile::roce());
    let (active, passive) = pair.connected();
    active.disconnect();
    passive.expect(DISCONNECTED, 0);
    active.expect_nothing();
    passive.disconnect();
    active.expect(DISCONNECTED, 0);
    pair.fabric.expire_cm_timers();
    active.expect(TIME_WAIT_EXIT, 0);

    let (active, _silent) = pair.connected();
    active.disconnect();
    pair.fabric.expire_cm_timers();
    active.expect(DISCONNECTED, -ETIMEDOUT);
}

#[test]
fn a_peer_that_dies_is_heard_of_at_every_stage() {
    let pair = Pair::new(Profile::infiniband());
    let (active, passive) = pair.connected();
    drop(passive);
    active.expect(DISCONNECTED, 0);

    let (listener, active) = (pair.listener(TCP), pair.client(TCP));
    drop(listener);
    active.expect(REJECTED, 28);

    let (listener, active) = (pair.listener(TCP), pair.client(TCP));
    let (passive, _) = listener.take_request(&pair.fabric);
    passive.accept(&params(1, &[], [0, 0])).unwrap();
    drop(active);
    passive.expect(REJECTED, 28);

    let active = pair.client(TCP);
    let (passive, _) = listener.take_request(&pair.fabric);
    drop(active);
    passive.expect_nothing();
    assert_eq!(passive.accept(&params(1, &[], [0, 0])), Err(EINVAL));
}

#[test]
fn failures_to_connect_differ() {
    let pair = Pair::new(Profile::roce());
    pair.client(TCP).expect(REJECTED, 8);
    let (listener, active) = (pair.listener(TCP), pair.client(TCP));
    let (passive, _) = listener.take_request(&pair.fabric);
    let reject = |len: u8| passive.send(9, &bytes![passive.id, [len, 0, 0, 0], [b'n'; 256]], 0);
    assert_eq!((reject(149), reject(2)), (Err(EINVAL), Ok(())));
    let event = active.expect(REJECTED, 28);
    assert_eq!(
        (&event[PARAMS + 8..PARAMS + 11], event[PARAMS + 264]),
        (&b"nn\0"[..], 148)
    );

    let (id, source) = (Id::new(&pair.fabric, TCP), pair.near.ipv4().into());
    assert_eq!(id.bind([192, 0, 2, 200].into()), Err(EADDRNOTAVAIL));
    assert_eq!(id.bind(pair.far.ipv4().into()), Err(EADDRINUSE));
    assert_eq!(
        id.resolve(source, [198, 51, 100, 1].into()),
        Err(ENETUNREACH)
    );
    id.resolve(source, [192, 0, 2, 200].into()).unwrap();
    id.expect(ADDRESS_ERROR, -ETIMEDOUT);

    let late = Id::routed(&pair.fabric, TCP, source, pair.far.ipv4().into());
    pair.far.inject(Fault::LinkDown).unwrap();
    late.connect(&[]).unwrap();
    late.expect(UNREACHABLE, -ETIMEDOUT);
}

#[test]
fn requests_past_the_backlog_wait_their_turn() {
    let pair = Pair::new(Profile::roce());
    let listener = pair.listener(TCP);
    let clients = [(); 3].map(|()| pair.client(TCP));
    assert_eq!(pair.fabric.live_objects().cm_ids, 5);
    let accepted = [(); 3].map(|()| listener.take_request(&pair.fabric));
    listener.expect_nothing();
    drop((listener, clients, accepted));
    assert_eq!(pair.fabric.live_objects().cm_ids, 0);
}

#[test]
fn a_datagram_service_resolves() {
    let pair = Pair::new(Profile::infiniband());
    pair.client(UDP).expect(UNREACHABLE, 1);
    let (listener, client) = (pair.listener(UDP), pair.client(UDP));
    let (passive, request) = listener.take_request(&pair.fabric);
    assert_eq!(
        (&request[PARAMS + 40..PARAMS + 45], request[PARAMS + 296]),
        (&b"hello"[..], 180)
    );
    passive.accept(&params(0x333, b"here", [0, 0])).unwrap();
    let event = client.expect(ESTABLISHED, 0);
    assert_eq!(
        (at(&event, PARAMS), at(&event, PARAMS + 32)),
        ([0x333u32, 0x0123_4567], pair.far.lid())
    );
}

#[test]
fn members_of_a_group_get_one_address() {
    for (profile, gid, lid) in [
        (Profile::infiniband(), "ff12:4001:ffff::f01:203", 0xc000u16),
        (Profile::roce(), "::ffff:239.1.2.3", 0),
    ] {
        let pair = Pair::new(profile);
        for card in [&pair.near, &pair.far] {
            let member = Id::new(&pair.fabric, UDP);
            member.bind(card.ipv4().into()).unwrap();
            let membership = member
                .ask(
                    16,
                    &bytes![9u64, sockaddr(([239, 1, 2, 3], 0))[..], member.id],
                    4,
                )
                .unwrap();
            let event = member.expect(JOINED, 0);
            assert_eq!(
                at::<[u8; 16]>(&event, PARAMS + 8),
                gid.parse::<std::net::Ipv6Addr>().unwrap().octets()
            );
            assert_eq!((at(&event, 0), at(&event, PARAMS + 32)), (9u64, lid));
            let leave = || member.ask(17, &bytes![membership[..], 0u32], 4);
            assert_eq!((leave(), leave()), (Ok(bytes![1u32]), Err(ENOENT)));
        }
    }
}

#[test]
fn removal_closes_the_ids_of_its_card() {
    let pair = Pair::new(Profile::roce());
    let (active, passive) = pair.connected();
    pair.near.remove();
    active.expect(REMOVAL, 0);
    passive.expect(DISCONNECTED, 0);
    assert_eq!(active.qp_attributes(1).err(), Some(ENXIO));
    assert!(active.ask(1, &bytes![active.id, 0u32], 4).is_ok());
}

#[test]
fn a_blocking_read_wakes_for_an_event() {
    let pair = Pair::new(Profile::roce());
    let listener = pair.listener(TCP);
    nix::fcntl::fcntl(
        &listener.file,
        nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()),
    )
    .unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| listener.ask(12, &[], 336));
        let _client = pair.client(TCP);
        assert_eq!(at::<u32>(&waiter.join().unwrap().unwrap(), 12), REQUEST);
    });
}

#[test]
fn options_reach_both_ends_of_the_path() {
    let pair = Pair::new(Profile::roce());
    let (listener, active) = (pair.listener(TCP), Id::new(&pair.fabric, TCP));
    let set = |name: u32, value: &mut [u8]| {
        active.send(
            14,
            &bytes![address_of(value), active.id, 0u32, name, value.len() as u32],
            0,
        )
    };
    assert_eq!(
        [
            set(0, &mut [0x68]),
            set(3, &mut [9]),
            set(0, &mut [0; 4]),
            set(7, &mut [0])
        ],
        [Ok(()), Ok(()), Err(EINVAL), Err(libc::ENOSYS)]
    );
    active
        .resolve(pair.near.ipv4().into(), pair.far.ipv4().into())
        .unwrap();
    active.send(4, &bytes![active.id, 1000u32], 0).unwrap();
    active.connect(&[]).unwrap();
    let (passive, _) = listener.take_request(&pair.fabric);
    passive.accept(&params(1, &[], [0, 0])).unwrap();
    assert_eq!(
        [&active, &passive].map(|end| end.qp_attributes(2).unwrap()[62]),
        [0x68; 2]
    );
    assert_eq!(active.qp_attributes(3).unwrap()[134], 9);

    let query = |what: u32, len| active.ask(19, &bytes![active.id, what], len).unwrap();
    let (addresses, path) = (query(0, 280), query(1, 152));
    assert_eq!(
        (at(&addresses, 12), &addresses[144..160]),
        ([16u16; 2], &sockaddr((pair.far.ipv4(), PORT))[..16])
    );
    assert_eq!(
        (at(&path, 0), at(&path, 24), path[64]),
        (1u32, pair.far.ipv4().to_ipv6_mapped().octets(), 0x68)
    );
}

/// Commands in any order, on ids that may not exist, with links failing in between.
#[test]
fn no_order_of_commands_panics_or_leaks() {
    const SEEDS: u64 = 150;
    let mut established = 0;
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let pair = Pair::new(if random.bool() {
            Profile::roce()
        } else {
            Profile::infiniband()
        });
        let port_space = if random.u8(..4) == 0 { UDP } else { TCP };
        let (near, far) = (
            IpAddr::from(pair.near.ipv4()),
            IpAddr::from(pair.far.ipv4()),
        );
        let mut ids = vec![pair.listener(port_space)];
        for _ in 0..150 {
            let index = random.usize(..ids.len());
            let id = &ids[index];
            match random.u8(..24) {
                0..=2 => {
                    let new = Id::new(&pair.fabric, port_space);
                    let _ = (
                        new.resolve(near, far),
                        new.send(4, &bytes![new.id, 1u32], 0),
                        new.connect(&[]),
                    );
                    ids.push(new);
                }
                3 => {
                    let new = Id::new(&pair.fabric, port_space);
                    let _ = new
                        .bind(far)
                        .and_then(|()| new.send(7, &bytes![new.id, 1u32], 0));
                    ids.push(new);
                }
                4 if ids.len() > 1 => drop(ids.swap_remove(index)),
                5 => _ = id.ask(1, &bytes![random.u32(..8), 0u32], 4),
                6 => _ = id.accept(&[0; 272]),
                7 => _ = id.accept(&params(1, &[], [1, 1])),
                8 => _ = id.send(9, &bytes![id.id, [0u8; 260]], 0),
                9 | 10 => _ = id.send(10, &bytes![id.id], 0),
                11 => _ = id.send(15, &bytes![id.id, 4u32], 0),
                12 => _ = id.qp_attributes(random.u32(..8)),
                13 if random.u8(..4) == 0 => pair.fabric.expire_cm_timers(),
                14 => {
                    _ = pair.far.inject(if random.u8(..4) == 0 {
                        Fault::LinkDown
                    } else {
                        Fault::LinkUp
                    })
                }
                15 if random.u8(..30) == 0 => [&pair.near, &pair.far][random.usize(..2)].remove(),
                _ => match id
                    .ask(12, &[], 336)
                    .map(|event| (at(&event, 12), at(&event, 8)))
                {
                    Ok((REQUEST, number)) => {
                        let passive = Id {
                            id: number,
                            ..Id::on_new_file(&pair.fabric)
                        };
                        let _ = passive.ask(18, &bytes![number, id.file.as_fd().as_raw_fd()], 4);
                        let _ = passive.accept(&params(1, &[], [1, 1]));
                        ids.push(passive);
                    }
                    Ok((RESPONSE, _)) => established += usize::from(id.accept(&[0; 272]).is_ok()),
                    _ => {}
                },
            }
        }
        drop(ids);
        assert_eq!(pair.fabric.live_objects().cm_ids, 0, "seed {seed}");
    }
    assert!(
        established > 10,
        "only {established} handshakes got to their end"
    );
}

#[test]
fn a_listener_hears_only_of_requests_for_its_type_of_qp() {
    let [any, rc, uc, ud, raw, xrc_initiator, xrc_target] = [0, 2, 3, 4, 8, 9, 10];
    let Pair { fabric, near, far } = Pair::new(Profile::roce());
    let id = |qp_type| Id::with_qp_type(&fabric, IB, qp_type);
    let routed = |qp_type| id(qp_type).route(near.ipv4().into(), far.ipv4().into());
    let ask = |qp_type| {
        let client = routed(qp_type);
        client.connect(b"").unwrap();
        client
    };
    for (listening, asking) in [(uc, uc), (ud, ud), (any, rc), (xrc_target, xrc_initiator)] {
        let listener = id(listening).listen(far.ipv4().into(), 1);
        let _client = ask(asking);
        listener.expect(REQUEST, 0);
    }
    let listener = id(raw).listen(far.ipv4().into(), 1);
    ask(uc).expect(REJECTED, 28);
    ask(ud).expect(UNREACHABLE, 2);
    listener.expect_nothing();
    drop(listener);
    ask(uc).expect(REJECTED, 8);
    assert_eq!(routed(raw).connect(b""), Err(EINVAL));
}
