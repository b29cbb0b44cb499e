//! TCP sessions. The peer is a listening smoltcp socket on a thread; the `trading` scenario has Linux's.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use etherparse::{SlicedPacket, TransportSlice};
use mlx5_direct::ethernet::tcp::smoltcp::iface::{Config, Interface, SocketSet};
use mlx5_direct::ethernet::tcp::smoltcp::socket::tcp::{Socket, SocketBuffer};
use mlx5_direct::ethernet::tcp::smoltcp::time::Instant;
use mlx5_direct::ethernet::tcp::smoltcp::wire::{HardwareAddress, IpCidr};
use mlx5_direct::ethernet::tcp::{Fired, Path, Session, SessionDevice, SessionOptions};
use mlx5_direct::sim::{Fabric, Fault, InlineHeaders, Profile};
use mlx5_direct::{Error, MacAddress, Refusal};

use super::on_embedded_ethernet;
use crate::harness::{Host, Outcome, PATIENCE, Rig, on_fabric, pattern};

const V4: [&str; 2] = ["192.0.2.1:40000", "192.0.2.2:9000"];
const V6: [&str; 2] = ["[2001:db8::1]:40000", "[2001:db8::2]:9000"];

fn options(from: &Host, to: &Host, local: SocketAddr, vlan: Option<u16>) -> SessionOptions {
    let [local_mac, next_hop_mac] = [from, to].map(|host| MacAddress::new(host.card().mac()));
    let path = Path {
        local_mac,
        next_hop_mac,
        vlan,
        mtu: 1500,
    };
    SessionOptions::default()
        .local(Some(local))
        .path(Some(path))
        .connect_timeout(PATIENCE)
        .buffer(8192)
        .depth(32)
}

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    Echoes,
    /// It reads everything, and never answers.
    Swallows,
    Refuses,
}

/// Runs `test` with a session to such a peer.
fn with_peer(
    rig: &Rig,
    addresses: [&str; 2],
    vlan: Option<u16>,
    peer: Peer,
    test: impl FnOnce(mlx5_direct::Result<Session>) -> Outcome,
) -> Outcome {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let [ours, theirs]: [SocketAddr; 2] = addresses.map(|it| it.parse().unwrap());
    let mut device =
        SessionDevice::open(&rig.b.device, ours, &options(&rig.b, &rig.a, theirs, vlan))?;
    let is_over = &AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(move || {
            let mut interface = Interface::new(
                Config::new(HardwareAddress::Ip),
                &mut device,
                Instant::now(),
            );
            interface.update_ip_addrs(|all| all.extend([IpCidr::new(theirs.ip().into(), 0)]));
            let (mut sockets, buffer) = (SocketSet::new(Vec::new()), || {
                SocketBuffer::new(vec![0; 4096])
            });
            let handle = sockets.add(Socket::new(buffer(), buffer()));
            sockets
                .get_mut::<Socket>(handle)
                .listen(theirs.port() + u16::from(peer == Peer::Refuses))
                .unwrap();
            while !is_over.load(Ordering::Relaxed) {
                interface.poll(Instant::now(), &mut device, &mut sockets);
                let socket = sockets.get_mut::<Socket>(handle);
                let mut bytes = vec![0; socket.send_capacity() - socket.send_queue()];
                if let (Ok(len), Peer::Echoes) = (socket.recv_slice(&mut bytes), peer) {
                    socket.send_slice(&bytes[..len]).unwrap();
                }
                thread::sleep(Duration::from_micros(200));
            }
        });
        let _stop = Stop(is_over);
        test(Session::connect(
            &rig.a.device,
            theirs,
            &options(&rig.a, &rig.b, ours, vlan),
        ))
    })
}

fn read(session: &mut Session, len: usize) -> anyhow::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        session.wait_timeout(PATIENCE)?;
        filled += session.recv(&mut bytes[filled..])?;
    }
    Ok(bytes)
}

/// The data of each segment that the card has sent since the last call.
fn data_sent(host: &Host) -> Vec<Vec<u8>> {
    let data = |frame: Vec<u8>| match SlicedPacket::from_ethernet(&frame).unwrap().transport {
        Some(TransportSlice::Tcp(tcp)) => Some(tcp.payload().to_vec()).filter(|it| !it.is_empty()),
        _ => panic!("a frame that is not TCP"),
    };
    host.card()
        .take_frames()
        .into_iter()
        .filter_map(data)
        .collect()
}

#[test]
fn fired_orders_cross_the_wire_once_and_in_order_with_other_bytes() -> Outcome {
    for (addresses, vlan, mode) in [
        (V4, None, InlineHeaders::NotRequired),
        (V6, Some(7), InlineHeaders::Layer2),
    ] {
        on_fabric(Fabric::new(), Profile::roce().inline_headers(mode), |rig| {
            with_peer(rig, addresses, vlan, Peer::Echoes, |session| {
                let mut session = session?;
                rig.a.card().capture_frames(true);
                let mut order = session.arm(b"buy 1")?;
                drop(session.arm(b"never")?);
                assert_eq!(session.fire(&mut order)?, Fired::Sent);
                order.bytes_mut()[4] = b'2';
                assert_eq!(session.fire(&mut order)?, Fired::Sent);
                assert_eq!(read(&mut session, 10)?, b"buy 1buy 2");
                assert_eq!(session.send(b"hello")?, 5);
                assert_eq!(session.fire(&mut order)?, Fired::Sent);
                assert_eq!(read(&mut session, 10)?, b"hellobuy 2");
                session.close(PATIENCE)?;
                assert_eq!(data_sent(&rig.a), [b"buy 1", b"buy 2", b"hello", b"buy 2"]);
                let ends = std::iter::from_fn(|| session.next_send_stamp()).map(|it| it.stream_end);
                assert_eq!(ends.collect::<Vec<_>>(), [5, 10, 15, 20]);
                assert!(session.device().received_at().is_some());
                assert!(matches!(
                    session.fire(&mut order),
                    Err(Error::Disconnected { .. })
                ));
                Ok(())
            })
        })?;
    }
    Ok(())
}

#[test]
fn the_stack_sends_a_lost_order_again_by_the_new_path() -> Outcome {
    on_embedded_ethernet(|rig| {
        with_peer(rig, V4, None, Peer::Echoes, |session| {
            let mut session = session?;
            let mut order = session.arm(b"first")?;
            rig.a.card().fabric().run_until_idle();
            rig.a.card().inject(Fault::LosePackets { times: 1 })?;
            rig.a.card().capture_frames(true);
            assert_eq!(session.fire(&mut order)?, Fired::Sent);
            let next_hop_mac = MacAddress::new([2, 0, 0, 0, 7, 7]);
            session.set_path(Path {
                next_hop_mac,
                mtu: 600,
                ..session.device().path()
            })?;
            order.bytes_mut().copy_from_slice(b"later");
            assert_eq!(session.fire(&mut order)?, Fired::Sent);
            assert_eq!(read(&mut session, 10)?, b"firstlater");
            session.send(&pattern(1, 2000))?;
            assert_eq!(read(&mut session, 2000)?, pattern(1, 2000));
            let frames = rig.a.card().take_frames();
            assert!(
                frames
                    .iter()
                    .all(|it| it.starts_with(&next_hop_mac.octets()) && it.len() <= 614)
            );
            Ok(())
        })
    })
}

#[test]
fn orders_past_the_ring_and_the_window_wait_and_past_the_buffer_are_refused_whole() -> Outcome {
    on_embedded_ethernet(|rig| {
        with_peer(rig, V4, None, Peer::Echoes, |session| {
            let mut session = session?;
            let (mut order, mut expected, mut queued) =
                (session.arm(&[0; 200])?, Vec::<u8>::new(), 0);
            for seed in 0.. {
                order.bytes_mut().copy_from_slice(&pattern(seed, 200));
                match session.fire(&mut order) {
                    Err(Error::Refused(Refusal::Full)) => break,
                    fired => queued += usize::from(fired? == Fired::Queued),
                }
                expected.extend(order.bytes());
            }
            assert_eq!((expected.len(), queued), (8000, 20));
            assert_eq!(read(&mut session, 8000)?, expected);
            assert!(session.arm(&[0; 257]).is_err());
            Ok(())
        })
    })
}

#[test]
fn a_wait_ends_once_there_is_room_for_what_was_turned_away() -> Outcome {
    on_embedded_ethernet(|rig| {
        with_peer(rig, V4, None, Peer::Swallows, |session| {
            let mut session = session?;
            let mut rest = &[0; 40_000][..];
            loop {
                let taken = session.send(rest)?;
                assert_ne!(taken, 0);
                rest = &rest[taken..];
                if rest.is_empty() {
                    break;
                }
                session.wait_timeout(PATIENCE)?;
            }

            let mut order = session.arm(&[0; 200])?;
            while session.fire(&mut order).is_ok() {}
            session.wait_timeout(PATIENCE)?;
            session.fire(&mut order)?;

            // A smaller send in between does not take the order's turn.
            while session.fire(&mut order).is_ok() {}
            while session.send(b"!")? == 0 {
                thread::yield_now();
            }
            session.wait_timeout(PATIENCE)?;
            session.fire(&mut order)?;

            // Room that has been used ends no wait.
            while session.fire(&mut order).is_ok() {}
            while session.fire(&mut order).is_err() {
                session.poll()?;
                thread::yield_now();
            }
            let idle = session.wait_timeout(Duration::from_millis(100));
            assert!(matches!(idle, Err(Error::TimedOut { .. })), "{idle:?}");
            Ok(())
        })
    })
}

#[test]
fn a_refusal_and_a_removed_card_are_errors() -> Outcome {
    on_embedded_ethernet(|rig| {
        with_peer(rig, V4, None, Peer::Refuses, |session| {
            assert!(
                matches!(session, Err(Error::NoListener { .. })),
                "{session:?}"
            );
            Ok(())
        })?;
        let without_path =
            Session::connect(&rig.a.device, V4[1].parse()?, &SessionOptions::default());
        assert!(matches!(without_path, Err(Error::InvalidArgument { .. })));
        with_peer(rig, V4, None, Peer::Echoes, |session| {
            let mut session = session?;
            rig.a.card().remove();
            assert!(
                session
                    .wait_timeout(PATIENCE)
                    .is_err_and(|it| !matches!(it, Error::TimedOut { .. }))
            );
            Ok(())
        })
    })
}
