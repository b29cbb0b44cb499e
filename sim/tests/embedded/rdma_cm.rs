//! The connection manager.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use libc::{
    EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EINVAL, EISCONN, ENETUNREACH, ENOENT, ENXIO, ETIMEDOUT,
};
use mlx5_sim::embedded::{File, open_rdma_cm};
use mlx5_sim::{Card, Fabric, Fault, Profile};
use nix::poll::{PollFd, PollFlags, poll};

use crate::support::{Answer, address_of, at, set_nonblocking, write};

const TCP: u16 = 0x106;
const UDP: u16 = 0x111;
const PORT: u16 = 7471;

const ADDRESS_RESOLVED: u32 = 0;
const ADDRESS_ERROR: u32 = 1;
const ROUTE_RESOLVED: u32 = 2;
const REQUEST: u32 = 4;
const RESPONSE: u32 = 5;
const UNREACHABLE: u32 = 7;
const REJECTED: u32 = 8;
const ESTABLISHED: u32 = 9;
const DISCONNECTED: u32 = 10;
const REMOVAL: u32 = 11;
const JOINED: u32 = 12;
const TIME_WAIT_EXIT: u32 = 15;

/// Where an event's parameters start.
const PARAMS: usize = 20;

fn sockaddr(address: impl Into<SocketAddr>) -> Vec<u8> {
    match address.into() {
        SocketAddr::V4(v4) => bytes![2u16, v4.port().to_be(), v4.ip().octets(), [0u8; 20]],
        SocketAddr::V6(v6) => bytes![10u16, v6.port().to_be(), 0u32, v6.ip().octets(), 0u32],
    }
}

/// Connection parameters, with the responder's and the initiator's depth.
fn params(qpn: u32, data: &[u8], depths: [u8; 2]) -> Vec<u8> {
    bytes![
        qpn,
        0u32,
        *data,
        vec![0u8; 256 - data.len()][..],
        [data.len() as u8, 0],
        depths,
        [0u8, 9, 6, 1]
    ]
}

/// An id on a file of its own.
struct Id {
    file: File,
    id: u32,
}

impl Id {
    fn on_new_file(fabric: &Fabric) -> Self {
        let file = open_rdma_cm(fabric).unwrap();
        set_nonblocking(&file);
        Self { file, id: 0 }
    }

    fn new(fabric: &Fabric, port_space: u16) -> Self {
        let (mut new, mut id) = (Self::on_new_file(fabric), [0; 4]);
        new.send(
            0,
            &bytes![1u64, address_of(&mut id), port_space, [0u8; 6]],
            4,
        )
        .unwrap();
        new.id = at(&id, 0);
        new
    }

    fn send(&self, command: u32, body: &[u8], out_len: u16) -> Answer<()> {
        write(
            &self.file,
            &bytes![command, body.len() as u16, out_len, *body],
        )
    }

    fn ask(&self, command: u32, body: &[u8], len: u16) -> Answer {
        let mut response = vec![0; len.into()];
        self.send(command, &bytes![address_of(&mut response), *body], len)
            .map(|()| response)
    }

    fn bind(&self, ip: IpAddr) -> Answer<()> {
        self.send(2, &bytes![0u64, sockaddr((ip, PORT))[..], self.id], 0)
    }

    fn listening(fabric: &Fabric, port_space: u16, ip: IpAddr, backlog: u32) -> Self {
        let listener = Self::new(fabric, port_space);
        listener.bind(ip).unwrap();
        listener.send(7, &bytes![listener.id, backlog], 0).unwrap();
        listener
    }

    fn resolve(&self, source: IpAddr, destination: IpAddr) -> Answer<()> {
        self.send(
            3,
            &bytes![
                sockaddr((source, 0))[..],
                sockaddr((destination, PORT))[..],
                self.id,
                1000u32
            ],
            0,
        )
    }

    fn routed(fabric: &Fabric, port_space: u16, source: IpAddr, destination: IpAddr) -> Self {
        let client = Self::new(fabric, port_space);
        client.resolve(source, destination).unwrap();
        client.expect(ADDRESS_RESOLVED, 0);
        client.send(4, &bytes![client.id, 1000u32], 0).unwrap();
        client.expect(ROUTE_RESOLVED, 0);
        client
    }

    fn connect(&self, data: &[u8]) -> Answer<()> {
        self.send(
            6,
            &bytes![params(0x111, data, [2, 4])[..], self.id, 0u32],
            0,
        )
    }

    fn accept(&self, params: &[u8]) -> Answer<()> {
        self.send(8, &bytes![2u64, *params, self.id, 0u32], 0)
    }

    fn disconnect(&self) {
        self.send(10, &bytes![self.id], 0).unwrap();
    }

    fn is_readable(&self) -> bool {
        poll(
            &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)],
            0u8,
        )
        .unwrap()
            == 1
    }

    #[track_caller]
    fn expect(&self, kind: u32, status: i32) -> Vec<u8> {
        assert!(self.is_readable());
        let event = self.ask(12, &[], 336).unwrap();
        assert_eq!((at(&event, 12), at(&event, 16)), (kind, status));
        event
    }

    #[track_caller]
    fn expect_nothing(&self) {
        assert_eq!(
            (self.is_readable(), self.ask(12, &[], 336).err()),
            (false, Some(EAGAIN))
        );
    }

    /// Takes a connection request, and moves its id to a new file.
    fn take_request(&self, fabric: &Fabric) -> (Self, Vec<u8>) {
        let event = self.expect(REQUEST, 0);
        let passive = Self {
            id: at(&event, 8),
            ..Self::on_new_file(fabric)
        };
        passive
            .ask(18, &bytes![passive.id, self.file.as_fd().as_raw_fd()], 4)
            .unwrap();
        (passive, event)
    }

    fn qp_attributes(&self, state: u32) -> Answer {
        self.ask(11, &bytes![self.id, state], 144)
    }
}

struct Pair {
    fabric: Fabric,
    near: Card,
    far: Card,
}

impl Pair {
    fn new(profile: Profile) -> Self {
        let fabric = Fabric::stepped(0);
        Self {
            near: fabric.add_card(profile.clone()),
            far: fabric.add_card(profile),
            fabric,
        }
    }

    fn listener(&self, port_space: u16) -> Id {
        Id::listening(&self.fabric, port_space, self.far.ipv4().into(), 1)
    }

    fn client(&self, port_space: u16) -> Id {
        let client = Id::routed(
            &self.fabric,
            port_space,
            self.near.ipv4().into(),
            self.far.ipv4().into(),
        );
        client.connect(b"hello").unwrap();
        client
    }

    /// The active and the passive end.
    fn connected(&self) -> (Id, Id) {
        let (listener, active) = (self.listener(TCP), self.client(TCP));
        let (passive, _) = listener.take_request(&self.fabric);
        passive.accept(&params(0x222, &[], [1, 1])).unwrap();
        active.expect(RESPONSE, 0);
        active.accept(&[0; 272]).unwrap();
        passive.expect(ESTABLISHED, 0);
        (active, passive)
    }
}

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
            at(&passive.qp_attributes(2).unwrap(), 24),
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
