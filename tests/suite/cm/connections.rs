//! Connections that work.

use std::time::Duration;

use mlx5_direct::cm::{Event, Resolver, State};
use mlx5_direct::{Access, Cause, LinkLayer, PortNumber, QpState, RnrTimer};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Device, Mtu};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::*;
use crate::harness::{device_options, on_fabric};
use crate::harness::{pattern, skip};

fn both_ways(net: &Net<'_>) -> Outcome {
    let (request, answer) = (
        pattern(1, cm::MAX_REQUEST_DATA),
        pattern(2, cm::MAX_ACCEPT_DATA),
    );
    let (mut server, mut client) = net.pair_with(
        &net.server_options().private_data(&answer),
        &net.client_options().private_data(&request),
    )?;
    assert_eq!(
        (server.private_data(), client.private_data()),
        (&request[..], &answer[..])
    );
    assert_eq!(
        (client.peer_addr(), client.local_addr()),
        (server.local_addr(), server.peer_addr())
    );
    assert_eq!(
        (server.local_addr().ip(), client.local_addr().ip()),
        (net.server_ip, net.client_ip)
    );
    deliver(&mut client, &mut server, b"ping")?;
    deliver(&mut server, &mut client, b"pong")
}

#[test]
fn data_and_private_data_pass_both_ways_over_ipv4() -> Outcome {
    on_any_net(both_ways)
}

#[test]
fn data_and_private_data_pass_both_ways_over_ipv6() -> Outcome {
    on_any_card(|rig| match Net::new(rig, true)? {
        Some(net) => both_ways(&net),
        None => skip("the card's interface has no routable IPv6 address"),
    })
}

#[test]
fn the_defaults_find_the_device_by_themselves() -> Outcome {
    if named_device().is_none() {
        return skip("the defaults never pick the embedded card");
    }
    on_any_net(|net| {
        let mut listener = Listener::bind("0.0.0.0:0")?;
        // An IPv4 address in IPv6's form is the same address.
        let address = format!(
            "[::ffff:{}]:{}",
            net.server_ip,
            listener.local_addr().port()
        );
        let mut client = cm::Route::resolve(address.parse()?, &Options::default())?
            .prepare(&Options::default())?;
        let (server, established) = both(|| listener.accept(), || client.establish());
        established?;
        assert_eq!(
            client.pd().device().info().name,
            net.server.device.info().name
        );
        let mut server = server?;
        assert_eq!(client.pd().device(), server.pd().device());
        assert_ne!(client.pd(), server.pd());
        deliver(&mut client, &mut server, b"found")
    })
}

#[test]
fn an_event_loop_connects_with_no_blocking_call() -> Outcome {
    on_any_net(|net| {
        let mut listener = net.listen()?;
        assert!(listener.try_request()?.is_none());
        let options = net.client_options().private_data("who");
        let route = when_readable(
            &mut Resolver::start(listener.local_addr(), &options)?,
            Resolver::try_finish,
        )?;
        let mut client = route.prepare(&options)?;
        assert_eq!(
            (client.state(), client.qp().state()?),
            (State::Prepared, QpState::Init)
        );
        client.start()?;

        let request = when_readable(&mut listener, Listener::try_request)?;
        assert_eq!(
            (&request.private_data()[..4], request.peer_addr()),
            (&b"who\0"[..], client.local_addr())
        );
        let mut server = request.prepare(&net.server_options())?;
        server.start()?;
        assert_eq!(
            when_readable(&mut client, Connection::next_event)?,
            Event::Established
        );
        assert_eq!(
            when_readable(&mut server, Connection::next_event)?,
            Event::Established
        );
        deliver(&mut client, &mut server, b"hello")?;

        client.disconnect()?;
        assert_eq!(
            when_readable(&mut server, Connection::next_event)?,
            Event::Disconnected
        );
        assert_eq!(
            when_readable(&mut client, Connection::next_event)?,
            Event::Disconnected
        );
        assert_eq!(
            (server.state(), server.qp().state()?),
            (State::Closed, QpState::Error)
        );
        Ok(())
    })
}

#[test]
fn read_depths_are_the_least_that_both_sides_allow() -> Outcome {
    on_any_net(|net| {
        let limited = |mut options: Options, initiator, responder| {
            options.qp.connection.initiator_depth = Some(initiator);
            options.qp.connection.responder_depth = Some(responder);
            options
        };
        let (server, client) = net.pair_with(
            &limited(net.server_options(), 8, 4),
            &limited(net.client_options(), 16, 2),
        )?;
        for (end, depths) in [(&server, (2, 4)), (&client, (4, 2))] {
            let live = end.qp().query()?.attributes;
            assert_eq!((end.initiator_depth(), end.responder_depth()), depths);
            assert_eq!(live.initiator_depth.zip(live.responder_depth), Some(depths));
        }
        Ok(())
    })
}

#[test]
fn a_late_receive_holds_the_sender_back_for_well_under_a_millisecond_at_a_time() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        for end in [&server, &client] {
            let timer = end
                .qp()
                .query()?
                .attributes
                .rnr_timer
                .map(RnrTimer::duration);
            assert_eq!(timer, Some(Duration::from_micros(640)));
        }
        client.sender().send_inline(1, b"early")?;
        assert!(client.wait_timeout(Duration::from_millis(30)).is_err());
        let buffer = server.pd().create_pool(1, 64)?.take().context("a buffer")?;
        server.receiver().recv(2, buffer)?;
        assert_eq!(succeeded(&mut server)?.data(), b"early");
        succeeded(&mut client).map(drop)
    })
}

#[test]
fn the_type_of_service_reaches_both_ends_paths() -> Outcome {
    on_any_net(|net| {
        // On InfiniBand it is only a hint to the subnet manager.
        if net.server.device.port(PortNumber::FIRST)?.link_layer == LinkLayer::InfiniBand {
            return net
                .pair_with(
                    &net.server_options(),
                    &net.client_options().type_of_service(0x68),
                )
                .map(drop);
        }
        let (server, client) = net.pair_with(
            &net.server_options(),
            &net.client_options().type_of_service(0x68),
        )?;
        for end in [&server, &client] {
            let route = end
                .qp()
                .query()?
                .attributes
                .address
                .and_then(|address| address.route);
            assert_eq!(route.map(|route| route.traffic_class), Some(0x68));
        }
        Ok(())
    })
}

#[test]
fn a_peer_may_write_only_where_the_options_allow_it() -> Outcome {
    on_any_net(|net| {
        for access in [Access::REMOTE_WRITE, Access::empty()] {
            let (server, mut client) =
                net.pair_with(&net.server_options().access(access), &net.client_options())?;
            let region = server.pd().create_region(8, Access::REMOTE_WRITE)?;
            client
                .sender()
                .write_inline(1, b"intruder", region.remote())?;
            let cause = client
                .wait_timeout(PATIENCE)?
                .status()
                .err()
                .map(|failure| failure.cause);
            let mut bytes = [0; 8];
            region.read_at(0, &mut bytes)?;
            assert_eq!(&bytes == b"intruder", !access.is_empty());
            assert_eq!(
                cause.is_some_and(|cause| cause != Cause::Flushed),
                access.is_empty()
            );
        }
        Ok(())
    })
}

#[test]
fn a_connection_outlives_its_listener_and_waiting_requests_do_not() -> Outcome {
    on_any_net(|net| {
        let mut listener = net.listen()?;
        let mut client = net.knock(listener.local_addr())?;
        let (server, established) = both(|| listener.accept(), || client.establish());
        established?;
        let mut late = net.knock(listener.local_addr())?;
        when_readable(&mut listener, |_| Ok(Some(())))?;
        drop(listener);
        assert!(matches!(
            late.establish(),
            Err(mlx5_direct::Error::Rejected { .. })
        ));
        deliver(&mut client, &mut server?, b"still here")
    })
}

#[test]
fn the_parts_work_on_their_own_threads() -> Outcome {
    on_any_net(|net| {
        let (mut server, client) = net.pair()?;
        let cm::Parts {
            link,
            qp,
            send_cq,
            receive_cq,
            ..
        } = client.into_parts();
        let (mut sender, mut receiver) = qp.split();
        receiver.recv(1, link.pd().create_pool(1, 64)?.take().context("a buffer")?)?;
        let buffer = server.pd().create_pool(1, 64)?.take().context("a buffer")?;
        server.receiver().recv(2, buffer)?;
        server.sender().send_inline(3, b"down")?;
        let (sent, received) = both(
            move || {
                sender
                    .send_inline(4, b"up")
                    .map(|()| send_cq.unwrap().wait_timeout(PATIENCE))
            },
            || receive_cq.unwrap().wait_timeout(PATIENCE),
        );
        assert_eq!((sent??.status(), received?.data()), (Ok(()), &b"down"[..]));
        Ok(())
    })
}

/// Five hundred clients and their servers, all on one card.
fn a_thousand_fit(server: IpAddr, options: &Options) -> Outcome {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let mut listener = Listener::bind_with((server, 0), options)?;
    let address = listener.local_addr();
    let (servers, clients) = both(
        || Result::<Vec<_>, _>::from_iter((0..500).map(|_| listener.accept_timeout(PATIENCE))),
        || Result::<Vec<_>, _>::from_iter((0..500).map(|_| cm::connect_with(address, options))),
    );
    let (mut clients, mut servers) = (clients?, servers?);
    let device = servers[0].pd().device().clone();
    assert!(clients.iter().all(|client| *client.pd().device() == device));
    let (client, last) = (&mut clients[499], &mut servers[499]);
    assert_eq!(client.local_addr(), last.peer_addr());
    deliver(client, last, b"with no BlueFlame register")
}

#[test]
fn a_thousand_connections_fit_a_virtual_function() -> Outcome {
    if std::env::var("MLX5_TEST_THOUSAND").is_ok() {
        return on_any_net(|net| a_thousand_fit(net.server_ip, &Options::default()));
    }
    on_fabric(Fabric::new(), Profile::virtual_function(), |rig| {
        a_thousand_fit(rig.a.card().ipv4().into(), &Options::on(&rig.a.pd))
    })
}

/// A server's host and a client's, on embedded cards that differ.
fn on_cards(server: Profile, client: Profile, test: impl Fn(&Net<'_>) -> Outcome) -> Outcome {
    let fabric = Fabric::new();
    let host = |profile| {
        let card = fabric.add_card(profile);
        Host::new(Device::open_sim_with(&card, &device_options())?, Some(card))
    };
    let rig = Rig {
        a: host(server)?,
        b: host(client)?,
    };
    test(&Net::ipv4(&rig)?)
}

#[test]
fn cards_agree_on_ece_options() -> Outcome {
    let agreed = |net: &Net<'_>| {
        let (mut server, mut client) = net.pair()?;
        deliver(&mut client, &mut server, b"on agreed terms")?;
        assert_eq!(server.ece_options(), client.ece_options());
        anyhow::Ok(client.ece_options())
    };
    if named_device().is_some() {
        return on_any_net(|net| agreed(net).map(|it| println!("ECE options {it:#x}")));
    }
    for (server, client, both_have) in [
        (0x3000_0003, 0x3000_0006, 0x3000_0002),
        (0x3000_0003, 0, 0),
        (0, 0x3000_0003, 0),
    ] {
        let [server, client] = [server, client].map(|it| Profile::roce().ece_options(it));
        on_cards(server, client, |net| {
            agreed(net).map(|it| assert_eq!(it, both_have))
        })?;
    }
    Ok(())
}

#[test]
fn no_connection_comes_up_with_an_mtu_that_a_port_cannot_carry() -> Outcome {
    if named_device().is_some() {
        return skip("it needs two cards whose MTUs differ");
    }
    let jumbo = || Profile::roce().jumbo_frames(true);
    on_cards(jumbo(), Profile::roce(), |net| {
        let (server, client) = net.pair()?;
        for end in [server, client] {
            assert_eq!(end.qp().query()?.attributes.mtu, Some(Mtu::Bytes1024));
        }
        Ok(())
    })?;
    on_cards(Profile::roce(), jumbo(), |net| {
        let mut listener = net.listen()?;
        let mut client = net.knock(listener.local_addr())?;
        assert!(listener.try_request()?.is_none());
        let error = client.establish().unwrap_err().to_string();
        assert!(
            error.contains("MTU is 4096 bytes, but the listener's port carries 1024"),
            "{error}"
        );
        Ok(())
    })
}
