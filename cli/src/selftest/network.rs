//! Checks of datagrams, connections by address, and raw frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use mlx5_direct::cm::{self, Listener};
use mlx5_direct::{
    Access, Destination, Error, FlowRule, Gid, GidIndex, Lid, LinkLayer, QpFlags, QpType, Request,
};

use super::rig::{Card, End, Rig, filled, skip, take};
use crate::payload::{self, verify};

fn send_datagram(end: &mut End, to: &Destination, id: u64, len: usize) -> Result<()> {
    end.qp
        .sender()
        .post(Request::send(id, filled(&mut end.pool, id, len)?).to(to))?;
    Ok(())
}

pub fn datagram(rig: &Rig) -> Result<String> {
    let options = rig.options(QpType::Ud);
    let (mut near, mut far) = (rig.active(&options)?, rig.active(&options)?);
    let mtu = rig.device.port(rig.connection.port)?.active_mtu.bytes() as usize;
    let recipient = near.qp.recipient(&far.qp.endpoint()?)?;
    for len in [mtu, 1, 0] {
        near.post_receive(2)?;
        far.post_receive(1)?;
        send_datagram(&mut near, &recipient, 1, len)?;
        near.done.finish(1)?;
        let received = far.done.expect(1)?;
        let request = received.datagram().context("a datagram has no header")?;
        verify(1, request.payload(), len)?;
        let sender = far.qp.reply_recipient(&request)?;
        send_datagram(&mut far, &sender, 2, len)?;
        far.done.finish(2)?;
        verify(
            2,
            near.done
                .expect(2)?
                .datagram()
                .context("a datagram has no header")?
                .payload(),
            len,
        )?;
    }
    Ok(format!("0 to {mtu} bytes, and a reply to each sender"))
}

pub fn create_flags(rig: &Rig) -> Result<String> {
    let options = rig.options(QpType::Ud);
    let mut blocked = match rig.active(&options.clone().flags(QpFlags::BLOCK_MULTICAST_LOOPBACK)) {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Unsupported { .. })) => {
            return Err(skip(error));
        }
        other => other?,
    };
    let mut neighbour = rig.active(&options)?;
    let own = blocked.qp.endpoint()?;
    // Groups that are local to the link, and that nobody has joined there.
    let (group, lid) = match rig.device.port(rig.connection.port)?.link_layer {
        LinkLayer::Ethernet if own.gid.is_ipv4() => (Gid::from(Ipv4Addr::new(224, 0, 0, 254)), 0),
        link => (
            Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0x6d35, 1).into(),
            if link == LinkLayer::Ethernet {
                0
            } else {
                0xc3fe
            },
        ),
    };
    for member in [&mut blocked, &mut neighbour] {
        member.qp.attach_multicast(group, Lid::new(lid))?;
        member.post_receive(9)?;
    }
    let (all, itself) = (
        blocked.qp.multicast_recipient(group, Lid::new(lid))?,
        blocked.qp.recipient(&own)?,
    );
    send_datagram(&mut blocked, &all, 1, 10)?;
    neighbour
        .done
        .finish(9)
        .context("another member missed the multicast")?;
    send_datagram(&mut blocked, &itself, 2, 20)?;
    let received = [
        blocked.done.next()?,
        blocked.done.next()?,
        blocked.done.next()?,
    ];
    let first = received
        .iter()
        .find_map(|done| Some(done.datagram()?.payload().len()));
    ensure!(
        first == Some(20),
        "a QP with loopback blocked got its own multicast"
    );

    let padding = if rig.device.capabilities().pci_end_padding {
        QpFlags::PCI_END_PADDING
    } else {
        QpFlags::empty()
    };
    let (mut near, mut far) =
        rig.pair(&rig.options(QpType::Rc).flags(QpFlags::SIGNAL_ALL | padding))?;
    near.deliver(&mut far, 3, 100)?;
    near.qp.sender().post(Request::nop(4).unsignalled())?;
    near.done.finish(4).context("with signal-all")?;
    Ok(format!(
        "blocked multicast loopback, signal-all{}",
        if padding.is_empty() {
            ""
        } else {
            " and end padding"
        }
    ))
}

fn own_address(rig: &Rig) -> Result<IpAddr> {
    if let Card::Embedded(card) = &rig.card {
        return Ok(card.ipv4().into());
    }
    let with_gids = rig
        .device
        .gids(rig.connection.port)?
        .into_iter()
        .filter_map(|entry| entry.interface);
    let interfaces: Vec<_> = rig
        .device
        .info()
        .interfaces
        .iter()
        .cloned()
        .chain(with_gids)
        .collect();
    let addresses =
        nix::ifaddrs::getifaddrs()?.filter(|entry| interfaces.contains(&entry.interface_name));
    let ips = addresses.filter_map(|entry| {
        let address = entry.address?;
        address
            .as_sockaddr_in()
            .map(|v4| v4.ip().into())
            .or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    let best = ips
        .filter(|&ip: &IpAddr| !Gid::from(ip).is_link_local())
        .min();
    best.ok_or_else(|| {
        skip("the card's interface has no IP address; on InfiniBand, load ib_ipoib and give it one")
    })
}

pub fn connection(rig: &Rig) -> Result<String> {
    let ip = own_address(rig)?;
    let options = cm::Options::on(&rig.pd)
        .timeout(rig.patience)
        .private_data(b"selftest");
    let mut listener = match Listener::bind_with((ip, 0), &options) {
        Err(error @ Error::NoDevice(_)) => return Err(skip(error)),
        other => other?,
    };
    let address = listener.local_addr();
    let (server, client) = thread::scope(|scope| {
        let client = scope.spawn(|| cm::connect_with(address, &options));
        let server = listener
            .request_timeout(rig.patience)
            .map_err(anyhow::Error::from)
            .and_then(|request| {
                ensure!(
                    request.private_data().starts_with(b"selftest"),
                    "the private data is corrupt"
                );
                Ok(request.accept(&options)?)
            });
        (server, client.join())
    });
    let (mut client, mut server) = (client.ok().context("a thread panicked")??, server?);
    ensure!(
        client.send_cq().is_some() && server.receive_cq().is_some(),
        "a connection made no CQs"
    );
    let mut pool = rig.pool()?;
    for id in [1, 2] {
        server.receiver().recv(id, take(&mut pool)?)?;
    }
    client.sender().send(1, filled(&mut pool, 1, 3000)?)?;
    client.wait_timeout(rig.patience)?.status()?;
    verify(1, server.wait_timeout(rig.patience)?.data(), 3000)?;
    client.disconnect()?;
    ensure!(
        !server.wait_timeout(rig.patience)?.is_ok(),
        "a disconnect did not flush a receive"
    );
    Ok(format!(
        "connected, sent and disconnected on {ip}, with CQs of its own"
    ))
}

/// The MAC address of the card's interface. Where this namespace has none, the first GID is made from it.
pub fn own_mac(rig: &Rig) -> Result<[u8; 6]> {
    if let Card::Embedded(card) = &rig.card {
        return Ok(card.mac());
    }
    let own = rig.device.info().interfaces.first();
    let mac = nix::ifaddrs::getifaddrs()?
        .filter(|entry| Some(&entry.interface_name) == own)
        .find_map(|entry| entry.address?.as_link_addr()?.addr());
    if let Some(mac) = mac {
        return Ok(mac);
    }
    let table = rig.device.gids(rig.connection.port)?;
    let first = table
        .iter()
        .find(|entry| entry.index == GidIndex::new(0))
        .ok_or_else(|| {
            skip("the port has no interface here and no GID, so its address is unknown")
        })?;
    let [.., a, b, c, _, _, d, e, f] = first.gid.octets();
    Ok([a ^ 2, b, c, d, e, f])
}

pub fn raw_flow(rig: &Rig) -> Result<String> {
    const TAKEN: u16 = 9;
    let options = rig.options(QpType::RawPacket).access(Access::empty());
    let mut receiver = rig
        .active(&options)
        .map_err(|error| match error.downcast_ref() {
            Some(Error::NeedsNetRaw { .. } | Error::Unsupported { .. }) => skip(error),
            _ => error,
        })?;
    // The card loops frames back between contexts only. Those to its own address stay off the wire.
    let (mut sender, mac) = (rig.neighbour()?.active(&options)?, own_mac(rig)?);
    let (from, to) = ([198, 51, 100, 2], [198, 51, 100, 1]);
    receiver.post_receive(1)?;
    let _flow = receiver
        .qp
        .create_flow(&FlowRule::udp(SocketAddr::from((to, TAKEN))))?;
    let mut frame = Vec::new();
    for port in [TAKEN + 1, TAKEN] {
        frame.clear();
        PacketBuilder::ethernet2(mac, mac)
            .ipv4(from, to, 1)
            .udp(TAKEN, port)
            .write(&mut frame, &payload::bytes(1, 200))?;
        let mut buffer = take(&mut sender.pool)?;
        buffer.set(&frame)?;
        sender.qp.sender().send_frame(1, buffer)?;
        sender.done.finish(1)?;
    }
    let received = receiver.done.expect(1)?;
    ensure!(
        received.data() == frame,
        "the rule took another frame, or the frame is corrupt"
    );
    let checked = received.frame().is_some_and(|frame| frame.is_verified());
    Ok(format!(
        "a UDP rule took its frame and no other; checksums {}",
        if checked { "verified" } else { "not verified" }
    ))
}
