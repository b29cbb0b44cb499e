//! With default options, a peer's host that has restarted is told from one that was only out of reach.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Fault, Impairment};
use mlx5_direct::tagged::TagOptions;
use mlx5_direct::{Device, Error};

use super::power_loss::{
    SECOND, WAITERS, assert_flushed, assert_idle, default_pair, on_stepped_net, post_receive,
};
use super::*;

/// The round that asks, the one that reads the answer, and two of grace.
const LATEST: Duration = Duration::from_secs(12);
pub(super) const PORTS_PER_MARKER: usize = 4;
/// It is shorter than the default time-out.
pub(super) const OUTAGE: Duration = Duration::from_secs(12);

/// Restarts `host` in no time, and with it goes all that its `program` held.
pub(super) fn restart<T>(host: &Host, program: T) -> Outcome {
    host.card().inject(Fault::PowerLoss)?;
    drop(program);
    Ok(host.card().inject(Fault::LinkUp)?)
}

#[track_caller]
fn assert_forgotten<T: std::fmt::Debug>(result: mlx5_direct::Result<T>) {
    let error = result.unwrap_err();
    assert!(
        matches!(
            error,
            Error::Unreachable {
                errno: libc::ECONNRESET,
                ..
            }
        ) && error.to_string().contains("has forgotten the connection"),
        "{error}"
    );
}

/// Options for another process on `host`.
pub(super) fn another_process(host: &Host) -> Result<Options> {
    Ok(Options::on(&Device::open_sim(host.card())?.create_pd()?))
}

fn probes_during(fabric: &Fabric, action: impl FnOnce()) -> usize {
    fabric.start_command_log();
    action();
    let log = fabric.take_command_log();
    log.iter().filter(|it| it.name == "CM_CONNECT").count()
}

#[test]
fn each_kind_of_waiter_on_either_side_learns_of_an_instant_restart() -> Outcome {
    for (waiter, idle) in WAITERS.into_iter().zip([0, 100, 0, 7, 30, 1]) {
        for waits_on_server in [true, false] {
            on_stepped_net(|net, fabric| {
                let (mut end, peer, peers_host) = match default_pair(net)? {
                    (server, client) if waits_on_server => (server, client, net.client),
                    (server, client) => (client, server, net.server),
                };
                post_receive(&mut end)?;
                assert_idle(end.wait_timeout(idle * SECOND));
                restart(peers_host, peer)?;
                let restarted_at = fabric.now();
                assert_forgotten::<()>(Err(waiter(end, fabric)?));
                assert!(fabric.now() - restarted_at <= LATEST + SECOND);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_shared_cq_and_a_tag_link_learn_of_it() -> Outcome {
    on_stepped_net(|net, _| {
        let mut cq = net.server.device.create_cq(1024)?;
        let shared = net.server_options().receive_cq(&cq.handle());
        let (mut server, client) = net.pair_by_steps(&shared, &net.client_options())?;
        post_receive(&mut server)?;
        restart(net.client, client)?;
        assert_flushed(cq.wait_timeout(LATEST + SECOND)?);
        assert_forgotten(server.next_event());

        let tags = TagOptions::default().peers(1);
        let mut near = net.server.pd.create_tag_endpoint(&tags)?;
        let mut far = net.client.pd.create_tag_endpoint(&tags)?;
        let (mut listener, options) = (net.listen()?, net.client_options());
        let route = cm::Route::resolve(listener.local_addr(), &options)?;
        let mut client = route.start_tagged(&mut far, &options)?;
        let mut server = (listener.request()?).start_tagged(&mut near, &net.server_options())?;
        client.establish(&mut far)?;
        server.establish(&mut near)?;
        restart(net.client, (client, far))?;
        server.ready(LATEST + SECOND)?;
        assert_forgotten(server.next_event(&mut near));
        Ok(())
    })
}

#[test]
fn an_outage_fails_a_connection_only_if_it_was_a_restart() -> Outcome {
    on_stepped_net(|net, _| {
        let (mut server, mut client) = default_pair(net)?;
        net.client.card().inject(Fault::Silence)?;
        assert_idle(server.wait_timeout(OUTAGE));
        net.client.card().inject(Fault::LinkUp)?;
        assert_idle(server.wait_timeout(100 * SECOND));
        deliver(&mut client, &mut server, b"still here")?;

        net.client.card().inject(Fault::PowerLoss)?;
        drop(client);
        assert_idle(server.wait_timeout(OUTAGE));
        net.client.card().inject(Fault::LinkUp)?;
        assert_forgotten(server.wait_timeout(2 * LATEST));
        Ok(())
    })
}

#[test]
fn a_program_that_made_no_call_since_the_handshake_learns_of_it() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut listener, options) = (net.listen()?, net.server_options());
        let mut client = net.knock(listener.local_addr())?;
        let mut server = listener.request()?.prepare(&options)?;
        server.start()?;
        client.establish()?;
        // The server has not even read the confirmation.
        restart(net.client, client)?;
        fabric.advance(3600 * SECOND);
        server.establish()?;
        assert_forgotten(server.wait_timeout(LATEST + SECOND));

        let mut client = net.knock(listener.local_addr())?;
        let mut server = listener.request()?.prepare(&options)?;
        server.start()?;
        // Nor has this client read the acceptance.
        restart(net.server, server)?;
        fabric.advance(3600 * SECOND);
        client.establish()?;
        assert_forgotten(client.wait_timeout(LATEST + SECOND));
        Ok(())
    })
}

#[test]
fn a_server_that_is_back_on_its_port_keeps_only_its_new_connections() -> Outcome {
    on_stepped_net(|net, _| {
        let connect = || {
            let options = another_process(net.server)?;
            let mut listener = Listener::bind_with("0.0.0.0:7471", &options)?;
            let mut client = net.knock((net.server_ip, 7471).into())?;
            let mut server = listener.request()?.prepare(&options)?;
            server.start()?;
            client.establish()?;
            server.establish()?;
            anyhow::Ok((listener, server, client))
        };
        let (listener, server, mut old) = connect()?;
        restart(net.server, (listener, server))?;
        let (_listener, mut server, mut new) = connect()?;
        assert_forgotten(old.wait_timeout(LATEST + SECOND));
        assert_idle(new.wait_timeout(100 * SECOND));
        deliver(&mut new, &mut server, b"again")
    })
}

#[test]
fn a_new_marker_on_some_of_the_old_ones_ports_does_not_hide_a_restart() -> Outcome {
    on_stepped_net(|net, _| {
        let connect = |listener: &mut Listener| {
            let client = another_process(net.client)?;
            shake_hands(listener, &net.server_options(), &client)
        };
        // The software card hands out ports in order, and starts again after the last.
        let earlier_port = net.listen()?.local_addr().port();
        drop(net.listen()?);
        let (mut old, client) = connect(&mut net.listen()?)?;
        // The QP stays, since a request with its number would end the old connection as stale.
        let client = client.into_parts();
        restart(net.client, client.link)?;
        let mut listener = net.listen()?;
        while listener.local_addr().port() != earlier_port {
            listener = net.listen()?;
        }
        let (mut new, mut client) = connect(&mut listener)?;
        // The two markers take turns. Two of the old one's ports answer, and the third does not.
        assert_idle(old.wait_timeout(LATEST + 8 * SECOND));
        assert_forgotten(old.wait_timeout(LATEST));
        assert_idle(new.wait_timeout(100 * SECOND));
        deliver(&mut client, &mut new, b"still here")
    })
}

#[test]
fn a_process_that_went_unheard_takes_no_other_with_it_and_a_restart_takes_all() -> Outcome {
    on_stepped_net(|net, fabric| {
        let pairs = (0..40)
            .map(|_| net.pair_by_steps(&net.server_options(), &another_process(net.client)?));
        let (mut servers, mut clients): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        let steady = probes_during(fabric, || {
            assert_idle(servers[0].wait_timeout(150 * SECOND))
        });
        assert!((48..=50).contains(&steady), "{steady}");

        net.client.card().inject(Fault::Silence)?;
        clients.pop();
        net.client.card().inject(Fault::LinkUp)?;
        let mut orphan = servers.pop().context("a connection")?;
        assert_forgotten(orphan.wait_timeout(40 * 3 * SECOND + LATEST));
        assert_idle(servers[0].wait_timeout(150 * SECOND));
        servers.iter_mut().try_for_each(Connection::check_health)?;

        restart(net.client, clients)?;
        let restarted_at = fabric.now();
        (servers.iter_mut()).for_each(|server| assert_forgotten(server.wait_timeout(2 * LATEST)));
        // Three more rounds, of 16 each.
        assert!(fabric.now() - restarted_at <= LATEST + 10 * SECOND);
        Ok(())
    })
}

#[test]
fn a_disconnect_that_comes_late_or_is_read_late_is_still_orderly() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut server, client) = default_pair(net)?;
        drop(client);
        for _ in 0..60 {
            fabric.advance(SECOND);
            net.server.device.next_event()?;
        }
        assert_eq!(server.next_event()?, Some(cm::Event::Disconnected));

        // The marker goes 5 s ahead of the disconnect, as in a slow exit, at each second of a round.
        for _ in 0..3 {
            let (mut server, mut client) = default_pair(net)?;
            fabric.fail_next("CM_DISCONNECT", libc::ENOMEM);
            fabric.fail_next("CM_DESTROY_ID", libc::ENOMEM);
            client.disconnect().unwrap_err();
            assert_idle(server.wait_timeout(5 * SECOND));
            drop(client);
            assert_eq!(server.wait_event()?, cm::Event::Disconnected);
        }
        Ok(())
    })
}

#[test]
fn a_greeting_that_comes_after_the_acceptance_still_counts() -> Outcome {
    on_stepped_net(|net, fabric| {
        let mut late = 0;
        for _ in 0..12 {
            let mut listener = net.listen()?;
            let mut client = net.knock(listener.local_addr())?;
            let mut server = listener.request()?.prepare(&net.server_options())?;
            let path = |fault| net.server.card().impair_path_to(net.client.card(), fault);
            path(Impairment::none().loss(0.2));
            server.start()?;
            path(Impairment::none());
            let answers = |client: &mut Connection, wait: u32| {
                fabric.start_command_log();
                client.establish()?;
                assert_idle(client.wait_timeout(wait * SECOND));
                let log = fabric.take_command_log();
                anyhow::Ok(log.iter().filter(|it| it.name == "CM_REJECT").count())
            };
            let (at_once, later) = (answers(&mut client, 0)?, answers(&mut client, 15)?);
            assert_eq!(at_once + later, 1);
            late += later;
            server.establish()?;
            restart(net.client, client)?;
            assert_forgotten(server.wait_timeout(LATEST + SECOND));
        }
        assert_ne!(late, 0);
        Ok(())
    })
}

#[test]
fn a_device_keeps_one_marker_for_all_its_connections_and_none_after_them() -> Outcome {
    on_stepped_net(|net, fabric| {
        let ids = || fabric.live_objects().cm_ids;
        let [quiet_server, quiet_client] =
            [net.server_options(), net.client_options()].map(|it| it.peer_timeout(None));
        let quiet = net.pair_by_steps(&quiet_server, &quiet_client)?;
        assert_eq!(ids(), 2, "sides that ask nothing keep nothing");
        drop(quiet);
        let pairs =
            (0..50).map(|_| net.pair_by_steps(&net.server_options(), &net.client_options()));
        let mut pairs = Result::<Vec<_>>::from_iter(pairs)?;
        assert_eq!(ids(), 2 * (50 + PORTS_PER_MARKER));
        let (mut server, client) = pairs.pop().context("a pair")?;
        restart(net.client, (client, pairs))?;
        assert_forgotten(server.wait_timeout(LATEST + SECOND));
        drop(server);
        assert_eq!(ids(), 0);
        Ok(())
    })
}
