//! Each way for a connection to fail or end.

use std::time::Duration;

use mlx5_direct::cm::RejectReason;
use mlx5_direct::sim::{Fabric, Fault, Profile};
use mlx5_direct::{Cause, Error, Mtu, QpOptions, QpType, Request};

use super::*;
use crate::harness::{filled, on_embedded_card, on_fabric, pattern};

#[test]
fn an_unused_port_has_no_listener() -> Outcome {
    on_any_net(|net| {
        let peer = net.listen()?.local_addr();
        assert_eq!(
            cm::connect_with(peer, &net.client_options()).err(),
            Some(Error::NoListener { peer })
        );
        Ok(())
    })
}

#[test]
fn a_rejection_carries_its_reason_and_data() -> Outcome {
    on_any_net(|net| {
        let mut listener = net.listen()?;
        let (peer, private_data) = (listener.local_addr(), pattern(3, cm::MAX_REJECT_DATA));
        let mut client = net.knock(peer)?;
        let mut pool = client.pd().create_pool(1, 64)?;
        client.receiver().recv(7, filled(&mut pool, b""))?;
        listener.request_timeout(PATIENCE)?.reject(&private_data)?;
        let rejected = Error::Rejected {
            peer,
            reason: RejectReason::Application,
            private_data,
        };
        assert_eq!(client.establish(), Err(rejected.clone()));
        assert_eq!(drain(&mut client), (vec![7], rejected));
        assert_eq!(pool.available(), 1);

        let mut client = net.knock(peer)?;
        drop(listener.request_timeout(PATIENCE)?);
        assert!(matches!(
            client.establish(),
            Err(Error::Rejected {
                reason: RejectReason::Application,
                ..
            })
        ));
        Ok(())
    })
}

#[test]
fn a_silent_address_is_unreachable() -> Outcome {
    on_any_net(|net| {
        // Only in the documentation range is it certain that nobody has the address.
        if net.server_ip != IpAddr::from([192, 0, 2, 1]) {
            return crate::harness::skip("it needs the test network 192.0.2.0/24");
        }
        let error = cm::connect_with("192.0.2.200:7471", &net.client_options()).unwrap_err();
        assert!(matches!(error, Error::Unreachable { .. }), "{error}");
        assert!(
            error
                .to_string()
                .starts_with("cannot reach 192.0.2.200:7471"),
            "{error}"
        );
        Ok(())
    })
}

#[test]
fn an_address_on_no_rdma_device_is_named() -> Outcome {
    on_any_net(|net| {
        let address = IpAddr::from([192, 0, 2, 200]);
        let peer = (net.server_ip, 7471);
        let errors = [
            Listener::bind_with((address, 7471), &net.server_options()).unwrap_err(),
            cm::connect_with(peer, &net.client_options().source(address)).unwrap_err(),
        ];
        for error in errors {
            assert!(
                matches!(error, Error::NoRdmaDevice { address: named, .. } if named == address),
                "{error}"
            );
        }
        Ok(())
    })
}

#[test]
fn cards_whose_guids_are_zero_connect_and_are_told_apart() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce().node_guid(0), |rig| {
        let net = Net::ipv4(rig)?;
        assert_eq!(net.client.device.capabilities().guid.get(), 0);
        let (mut server, mut client) = net.pair()?;
        deliver(&mut client, &mut server, b"found by its GID")?;
        let from_the_other_card = net.client_options().source(net.server_ip);
        let error = cm::connect_with(net.listen()?.local_addr(), &from_the_other_card).unwrap_err();
        assert!(error.to_string().contains("another device"), "{error}");
        Ok(())
    })
}

#[test]
fn too_much_private_data_is_refused_with_its_limit() -> Outcome {
    on_any_net(|net| {
        let mut listener = net.listen()?;
        let address = listener.local_addr();
        let mut request = || anyhow::Ok((net.knock(address)?, listener.request_timeout(PATIENCE)?));
        let errors = [
            (
                56,
                cm::connect_with(address, &net.client_options().private_data([0; 57])).unwrap_err(),
            ),
            (
                196,
                request()?
                    .1
                    .accept(&net.server_options().private_data([0; 197]))
                    .unwrap_err(),
            ),
            (
                196,
                Listener::bind_with(address, &net.server_options().private_data([0; 197]))
                    .unwrap_err(),
            ),
            (148, request()?.1.reject(&[0; 149]).unwrap_err()),
        ];
        for (most, error) in errors {
            let named = matches!(error, Error::OverLimit { field: "private data", asked, limit, .. } if (asked, limit) == (most + 1, most));
            assert!(named, "{error}");
        }
        Ok(())
    })
}

#[test]
fn options_that_cannot_hold_are_refused_by_name() -> Outcome {
    on_any_net(|net| {
        let listener = net.listen()?;
        let address = listener.local_addr().to_string();
        let mut with_mtu = net.client_options();
        with_mtu.qp.connection.mtu = Some(Mtu::Bytes256);
        for (address, options, complaint) in [
            (&*address, with_mtu, "mtu comes from the route"),
            (
                &address,
                net.client_options().qp(QpOptions::new(QpType::Uc)),
                "connections are RC",
            ),
            (
                &address,
                net.client_options()
                    .qp(QpOptions::default().send_depth(u32::MAX)),
                "send_depth is",
            ),
            (
                &address,
                net.client_options()
                    .qp(QpOptions::default().receive_depth(u32::MAX)),
                "receive_depth is",
            ),
            (
                &address,
                net.client_options()
                    .source([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1]),
                "another IP family",
            ),
            ("192.0.2.1", net.client_options(), "HOST:PORT"),
        ] {
            let error = cm::connect_with(address, &options).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(())
    })
}

#[test]
fn a_handshake_times_out_and_the_listener_passes_over_that_peer() -> Outcome {
    on_any_net(|net| {
        let mut listener = net.listen()?;
        let route = cm::Route::resolve(listener.local_addr(), &net.client_options())?;
        let mut impatient =
            route.prepare(&net.client_options().timeout(Duration::from_millis(50)))?;
        assert!(matches!(impatient.establish(), Err(Error::TimedOut { .. })));
        drop(impatient);
        let nobody = net.listen()?.request_timeout(Duration::from_millis(1));
        assert!(matches!(nobody, Err(Error::TimedOut { .. })));

        let mut client = net.knock(listener.local_addr())?;
        let (server, established) = both(|| listener.accept(), || client.establish());
        established?;
        assert_eq!(server?.peer_addr(), client.local_addr());
        Ok(())
    })
}

/// The ids of every completion up to the connection's last word, and that word.
fn drain(connection: &mut Connection) -> (Vec<u64>, Error) {
    let mut ids = Vec::new();
    loop {
        match connection.wait_timeout(PATIENCE) {
            Ok(done) => {
                assert!(!done.is_ok(), "{done:?}");
                ids.push(done.id());
            }
            Err(error) => {
                ids.sort_unstable();
                return (ids, error);
            }
        }
    }
}

/// Leaves receives, sends that the peer has no room for, and a staged send outstanding, then
/// checks that each comes back once after `end`.
fn every_buffer_returns(
    net: &Net<'_>,
    end: impl FnOnce(Connection, &mut Connection) -> Outcome,
) -> Result<Error> {
    let (server, mut client) = net.pair()?;
    let mut pool = client.pd().create_pool(16, 256)?;
    for id in 0..16 {
        let buffer = filled(&mut pool, &pattern(id, 200));
        match id {
            0..8 => client.receiver().recv(id, buffer)?,
            8..12 => client.sender().send(id, buffer)?,
            12..15 => client
                .sender()
                .post(Request::send(id, buffer).unsignalled())?,
            _ => client.sender().stage(Request::send(id, buffer))?,
        }
    }
    end(server, &mut client)?;
    let (ids, error) = drain(&mut client);
    assert_eq!((ids, pool.available()), (Vec::from_iter(0..16), 16));
    assert!(client.poll().is_none());
    assert_eq!(client.check_health().as_ref(), Err(&error));
    Ok(error)
}

#[test]
fn every_buffer_comes_back_once_whichever_side_ends_it() -> Outcome {
    on_any_net(|net| {
        let errors = [
            every_buffer_returns(net, |_server, client| Ok(client.disconnect()?))?,
            every_buffer_returns(net, |mut server, _| Ok(server.disconnect()?))?,
            every_buffer_returns(net, |_dropped, _| Ok(()))?,
        ];
        assert!(
            errors
                .iter()
                .all(|error| matches!(error, Error::Disconnected { .. })),
            "{errors:?}"
        );
        Ok(())
    })
}

#[test]
fn every_buffer_comes_back_once_when_the_card_is_removed() -> Outcome {
    on_embedded_card(|rig| {
        let remove = |_server, _: &mut Connection| {
            rig.b.card().remove();
            Ok(())
        };
        let error = every_buffer_returns(&Net::ipv4(rig)?, remove)?;
        assert!(matches!(error, Error::DeviceRemoved { .. }), "{error}");
        Ok(())
    })
}

#[test]
fn a_busy_poller_learns_of_a_disconnect_from_its_health_check() -> Outcome {
    on_any_net(|net| {
        let (server, mut client) = net.pair()?;
        assert_eq!(client.check_health(), Ok(()));
        drop(server);
        let error = when_readable(&mut client, |client| Ok(client.check_health().err()))?;
        assert_eq!(
            error,
            Error::Disconnected {
                peer: client.peer_addr()
            }
        );
        Ok(())
    })
}

#[test]
fn exhausted_retries_name_both_gids_and_end_the_connection() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let mut options = net.client_options();
        options.qp.connection.retry_count = 0;
        let (_server, mut client) = net.pair_with(&net.server_options(), &options)?;
        let is_routed = client
            .qp()
            .query()?
            .attributes
            .address
            .is_some_and(|address| address.route.is_some());
        rig.a.card().inject(Fault::LinkDown)?;
        client.sender().send_inline(1, b"lost")?;
        let failure = client.wait_timeout(PATIENCE)?.status().unwrap_err();
        assert_eq!(failure.cause, Cause::RetriesExhausted);
        let text = failure.to_string();
        assert_eq!(
            text.contains("192.0.2.1") && text.contains("192.0.2.2"),
            is_routed,
            "{text}"
        );
        assert!(matches!(
            client.wait_timeout(PATIENCE),
            Err(Error::Disconnected { .. })
        ));
        Ok(())
    })
}

#[test]
fn an_unsignalled_send_that_had_arrived_comes_back_when_the_peer_goes() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        let buffer = filled(&mut server.pd().create_pool(1, 64)?, b"");
        server.receiver().recv(1, buffer)?;
        let buffer = filled(&mut client.pd().create_pool(1, 64)?, b"unconfirmed");
        (client.sender()).post(Request::send(2, buffer).unsignalled())?;
        assert_eq!(succeeded(&mut server)?.data(), b"unconfirmed");
        drop(server);
        let (ids, error) = drain(&mut client);
        assert!(
            ids == [2] && matches!(error, Error::Disconnected { .. }),
            "{error}"
        );
        Ok(())
    })
}
