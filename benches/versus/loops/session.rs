//! An armed order on a TCP session. Its peer is a second software card, with smoltcp on a thread.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::ethernet::tcp::smoltcp::iface::{Config, Interface, SocketSet};
use mlx5_direct::ethernet::tcp::smoltcp::socket::tcp::{Socket, SocketBuffer};
use mlx5_direct::ethernet::tcp::smoltcp::time::Instant;
use mlx5_direct::ethernet::tcp::smoltcp::wire::{HardwareAddress, IpCidr};
use mlx5_direct::ethernet::tcp::{Fired, Order, Path, Session, SessionDevice, SessionOptions};
use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::{Device, MacAddress};

use super::Loop;
use super::Set::Other;
use crate::probe::Probe;

/// With its headers that is the 128-byte frame of `order_fire`.
const ORDER: usize = 74;
const ORDERS_IN_A_ROUND: u64 = 4;
const NAP: Duration = Duration::from_micros(100);

pub const ROWS: &[Loop] = &[Loop::new("order_fire_tcp", Other).ours(fire_orders)];

fn address(card: &Card) -> SocketAddr {
    (card.ipv4(), 9000).into()
}

fn options(from: &Card, to: &Card) -> SessionOptions {
    let path = Path {
        local_mac: MacAddress::new(from.mac()),
        next_hop_mac: MacAddress::new(to.mac()),
        vlan: None,
        mtu: 1500,
    };
    (SessionOptions::default().path(Some(path))).local(Some(address(from)))
}

/// Takes one connection, and gives all that has come by the time that `over` is hung up.
fn listen(mut device: SessionDevice, over: Receiver<()>) -> Result<Vec<u8>> {
    let (local, config) = (device.local(), Config::new(HardwareAddress::Ip));
    let mut interface = Interface::new(config, &mut device, Instant::now());
    interface.update_ip_addrs(|all| all.extend([IpCidr::new(local.ip().into(), 0)]));
    let [incoming, outgoing] = [(); 2].map(|()| SocketBuffer::new(vec![0; 4096]));
    let mut socket = Socket::new(incoming, outgoing);
    socket.set_ack_delay(None);
    socket.listen(local.port())?;
    let (mut sockets, mut stream) = (SocketSet::new(Vec::new()), Vec::new());
    let (handle, mut bytes) = (sockets.add(socket), [0; 4096]);
    while over.recv_timeout(NAP) == Err(RecvTimeoutError::Timeout) {
        interface.poll(Instant::now(), &mut device, &mut sockets);
        let len = sockets.get_mut::<Socket>(handle).recv_slice(&mut bytes);
        stream.extend(&bytes[..len.unwrap_or(0)]);
    }
    Ok(stream)
}

/// It goes on past the doorbell, until the stack has its copy of the bytes.
#[inline(never)]
fn fire(session: &mut Session, order: &mut Order, price: u64) -> bool {
    order.bytes_mut()[ORDER - 8..ORDER].copy_from_slice(&price.to_le_bytes());
    matches!(session.fire(order), Ok(Fired::Sent))
}

fn fire_orders(probe: &mut Probe) -> Result<()> {
    let fabric = Fabric::new();
    let [ours, theirs] = [(); 2].map(|()| fabric.add_card(Profile::roce()));
    let [near, far] = [Device::open_sim(&ours)?, Device::open_sim(&theirs)?];
    let far = SessionDevice::open(&far, address(&ours), &options(&theirs, &ours))?;
    let (running, over) = mpsc::channel();
    let exchange = thread::spawn(|| listen(far, over));
    let mut session = Session::connect(&near, address(&theirs), &options(&ours, &theirs))?;
    let (mut order, mut price, mut stream) = (session.arm(&[0; ORDER])?, 0, Vec::new());
    while probe.next_round(ORDERS_IN_A_ROUND) {
        for _ in 0..ORDERS_IN_A_ROUND {
            price += 1;
            let was_sent = probe.measure(|| fire(&mut session, &mut order, price));
            ensure!(was_sent, "an order was not sent at once");
            stream.extend([&[0; ORDER - 8][..], &price.to_le_bytes()].concat());
            while session.unacknowledged() != 0 {
                thread::sleep(NAP);
                session.poll()?;
            }
        }
    }
    drop(running);
    let arrived = exchange.join().expect("the exchange does not panic")?;
    ensure!(arrived == stream, "wrong orders");
    Ok(())
}
