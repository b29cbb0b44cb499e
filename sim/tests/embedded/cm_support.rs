//! Just enough of an rdma_cm client to drive handshakes.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use libc::EAGAIN;
use mlx5_sim::embedded::{File, open_rdma_cm};
use mlx5_sim::{Card, Fabric, Profile};
use nix::poll::{PollFd, PollFlags, poll};

use crate::support::{Answer, address_of, at, set_nonblocking, write};

pub const TCP: u16 = 0x106;
pub const UDP: u16 = 0x111;
pub const IB: u16 = 0x13f;
pub const PORT: u16 = 7471;

pub const ADDRESS_RESOLVED: u32 = 0;
pub const ADDRESS_ERROR: u32 = 1;
pub const ROUTE_RESOLVED: u32 = 2;
pub const REQUEST: u32 = 4;
pub const RESPONSE: u32 = 5;
pub const UNREACHABLE: u32 = 7;
pub const REJECTED: u32 = 8;
pub const ESTABLISHED: u32 = 9;
pub const DISCONNECTED: u32 = 10;
pub const REMOVAL: u32 = 11;
pub const JOINED: u32 = 12;
pub const TIME_WAIT_EXIT: u32 = 15;

/// Where an event's parameters start.
pub const PARAMS: usize = 20;

pub fn sockaddr(address: impl Into<SocketAddr>) -> Vec<u8> {
    match address.into() {
        SocketAddr::V4(v4) => bytes![2u16, v4.port().to_be(), v4.ip().octets(), [0u8; 20]],
        SocketAddr::V6(v6) => bytes![10u16, v6.port().to_be(), 0u32, v6.ip().octets(), 0u32],
    }
}

/// Connection parameters, with the responder's and the initiator's depth.
pub fn params(qpn: u32, data: &[u8], depths: [u8; 2]) -> Vec<u8> {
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
pub struct Id {
    pub file: File,
    pub id: u32,
}

impl Id {
    pub fn on_new_file(fabric: &Fabric) -> Self {
        let file = open_rdma_cm(fabric).unwrap();
        set_nonblocking(&file);
        Self { file, id: 0 }
    }

    pub fn new(fabric: &Fabric, port_space: u16) -> Self {
        Self::with_qp_type(fabric, port_space, 0)
    }

    /// The type counts only in the port space `IB`.
    pub fn with_qp_type(fabric: &Fabric, port_space: u16, qp_type: u8) -> Self {
        let (mut new, mut id) = (Self::on_new_file(fabric), [0; 4]);
        new.send(
            0,
            &bytes![1u64, address_of(&mut id), port_space, [qp_type], [0u8; 5]],
            4,
        )
        .unwrap();
        new.id = at(&id, 0);
        new
    }

    pub fn send(&self, command: u32, body: &[u8], out_len: u16) -> Answer<()> {
        write(
            &self.file,
            &bytes![command, body.len() as u16, out_len, *body],
        )
    }

    pub fn ask(&self, command: u32, body: &[u8], len: u16) -> Answer {
        let mut response = vec![0; len.into()];
        self.send(command, &bytes![address_of(&mut response), *body], len)
            .map(|()| response)
    }

    pub fn bind(&self, ip: IpAddr) -> Answer<()> {
        self.send(2, &bytes![0u64, sockaddr((ip, PORT))[..], self.id], 0)
    }

    pub fn listening(fabric: &Fabric, port_space: u16, ip: IpAddr, backlog: u32) -> Self {
        Self::new(fabric, port_space).listen(ip, backlog)
    }

    pub fn listen(self, ip: IpAddr, backlog: u32) -> Self {
        self.bind(ip).unwrap();
        self.send(7, &bytes![self.id, backlog], 0).unwrap();
        self
    }

    pub fn resolve(&self, source: IpAddr, destination: IpAddr) -> Answer<()> {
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

    pub fn routed(fabric: &Fabric, port_space: u16, source: IpAddr, destination: IpAddr) -> Self {
        Self::new(fabric, port_space).route(source, destination)
    }

    pub fn route(self, source: IpAddr, destination: IpAddr) -> Self {
        self.resolve(source, destination).unwrap();
        self.expect(ADDRESS_RESOLVED, 0);
        self.send(4, &bytes![self.id, 1000u32], 0).unwrap();
        self.expect(ROUTE_RESOLVED, 0);
        self
    }

    pub fn connect(&self, data: &[u8]) -> Answer<()> {
        self.send(
            6,
            &bytes![params(0x111, data, [2, 4])[..], self.id, 0u32],
            0,
        )
    }

    pub fn accept(&self, params: &[u8]) -> Answer<()> {
        self.send(8, &bytes![2u64, *params, self.id, 0u32], 0)
    }

    pub fn disconnect(&self) {
        self.send(10, &bytes![self.id], 0).unwrap();
    }

    pub fn is_readable(&self) -> bool {
        poll(
            &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)],
            0u8,
        )
        .unwrap()
            == 1
    }

    #[track_caller]
    pub fn expect(&self, kind: u32, status: i32) -> Vec<u8> {
        assert!(self.is_readable());
        let event = self.ask(12, &[], 336).unwrap();
        assert_eq!((at(&event, 12), at(&event, 16)), (kind, status));
        event
    }

    #[track_caller]
    pub fn expect_nothing(&self) {
        assert_eq!(
            (self.is_readable(), self.ask(12, &[], 336).err()),
            (false, Some(EAGAIN))
        );
    }

    /// Takes a connection request, and moves its id to a new file.
    pub fn take_request(&self, fabric: &Fabric) -> (Self, Vec<u8>) {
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

    pub fn qp_attributes(&self, state: u32) -> Answer {
        self.ask(11, &bytes![self.id, state], 144)
    }
}

pub struct Pair {
    pub fabric: Fabric,
    pub near: Card,
    pub far: Card,
}

impl Pair {
    pub fn new(profile: Profile) -> Self {
        let fabric = Fabric::stepped(0);
        Self {
            near: fabric.add_card(profile.clone()),
            far: fabric.add_card(profile),
            fabric,
        }
    }

    pub fn listener(&self, port_space: u16) -> Id {
        Id::listening(&self.fabric, port_space, self.far.ipv4().into(), 1)
    }

    pub fn client(&self, port_space: u16) -> Id {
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
    pub fn connected(&self) -> (Id, Id) {
        let (listener, active) = (self.listener(TCP), self.client(TCP));
        let (passive, _) = listener.take_request(&self.fabric);
        passive.accept(&params(0x222, &[], [1, 1])).unwrap();
        active.expect(RESPONSE, 0);
        active.accept(&[0; 272]).unwrap();
        passive.expect(ESTABLISHED, 0);
        (active, passive)
    }
}
