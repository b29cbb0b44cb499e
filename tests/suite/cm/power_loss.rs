//! With default options, every kind of waiter learns of a peer whose host says nothing more.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Fault, Impairment, Profile};
use mlx5_direct::{Cause, Error, Inline, Request};

use super::asynchronous::run;
use super::*;
use crate::harness::{filled, on_embedded_card, on_fabric};

pub(super) const SECOND: Duration = Duration::from_secs(1);
/// The default time-out, and the three rounds of probes that may follow it.
const LATEST: Duration = Duration::from_secs(37);

pub(super) fn on_stepped_net(test: impl Fn(&Net<'_>, &Fabric) -> Outcome) -> Outcome {
    [Profile::infiniband(), Profile::roce()]
        .into_iter()
        .try_for_each(|profile| {
            let fabric = Fabric::stepped(1);
            on_fabric(fabric.clone(), profile, |rig| {
                test(&Net::ipv4(rig)?, &fabric)
            })
        })
}

pub(super) fn default_pair(net: &Net<'_>) -> Result<(Connection, Connection)> {
    net.pair_by_steps(&net.server_options(), &net.client_options())
}

pub(super) fn post_receive(end: &mut Connection) -> Outcome {
    let buffer = filled(&mut end.pd().create_pool(1, 64)?, b"");
    Ok(end.receiver().recv(7, buffer)?)
}

#[track_caller]
pub(super) fn assert_flushed(done: Completion) {
    let cause = done.status().map_err(|failure| failure.cause);
    assert_eq!((done.id(), cause), (7, Err(Cause::Flushed)));
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: mlx5_direct::Result<T>) {
    assert!(
        matches!(
            result,
            Err(Error::Unreachable {
                errno: libc::ETIMEDOUT,
                ..
            })
        ),
        "{result:?}"
    );
}

#[track_caller]
pub(super) fn assert_idle<T: std::fmt::Debug>(result: mlx5_direct::Result<T>) {
    assert!(matches!(result, Err(Error::TimedOut { .. })), "{result:?}");
}

/// Each waits with a receive posted, sees that flushed if it can, and gives the connection's failure.
pub(super) const WAITERS: [fn(Connection, &Fabric) -> Result<Error>; 6] = [
    |mut end, _| {
        assert_flushed(end.wait_timeout(2 * LATEST)?);
        end.wait().err().context("a failure")
    },
    |mut end, _| {
        let mut failure = None;
        run(async {
            assert_flushed(end.wait_async().await?);
            failure = end.wait_async().await.err();
            Ok(())
        })?;
        failure.context("a failure")
    },
    |end, _| {
        let mut parts = end.into_parts();
        assert_flushed((parts.receive_cq.context("a CQ")?).wait_timeout(2 * LATEST)?);
        parts.link.next_event().err().context("a failure")
    },
    |end, _| {
        end.into_parts()
            .link
            .wait_event()
            .err()
            .context("a failure")
    },
    |mut end, fabric| {
        let mut checks = (0..60).map(|_| (fabric.advance(SECOND), end.check_health()).1);
        let failure = checks.find_map(Result::err).context("a failure")?;
        assert_flushed(end.wait()?);
        Ok(failure)
    },
    |end, fabric| {
        let mut parts = end.into_parts();
        let cq = parts.receive_cq.as_mut().context("a CQ")?;
        let mut polls = (0..60).map(|_| (fabric.advance(SECOND), cq.check_health(), cq.poll()).2);
        assert_flushed(polls.find_map(|done| done).context("a completion")?);
        parts.link.check_health().err().context("a failure")
    },
];

#[test]
fn each_kind_of_waiter_learns_of_it_by_default() -> Outcome {
    for (waiter, idle) in WAITERS.into_iter().zip([0, 100, 0, 7, 30, 1]) {
        on_stepped_net(|net, fabric| {
            let (mut server, _client) = default_pair(net)?;
            post_receive(&mut server)?;
            assert_idle(server.wait_timeout(idle * SECOND));
            net.client.card().inject(Fault::PowerLoss)?;
            let lost_at = fabric.now();
            assert_lost::<()>(Err(waiter(server, fabric)?));
            let took = fabric.now() - lost_at;
            assert!((15 * SECOND..=LATEST).contains(&took), "{took:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn probes_are_shared_and_unseen_and_send_nothing_that_is_staged() -> Outcome {
    on_stepped_net(|net, fabric| {
        let mut pairs = Result::<Vec<_>>::from_iter((0..20).map(|_| default_pair(net)))?;
        let mut listener = net.listen()?;
        let (server, client) = &mut pairs[0];
        post_receive(server)?;
        (client.sender()).stage(Request::send(1, Inline(b"not to be sent")))?;
        fabric.start_command_log();
        assert_idle(client.wait_timeout(300 * SECOND));
        let log = fabric.take_command_log();
        let probes = log.iter().filter(|it| it.name == "CM_CONNECT").count();
        assert!((98..=100).contains(&probes), "{probes}");
        assert!(server.poll().is_none() && listener.try_request()?.is_none());
        client.sender().ring();
        assert_eq!(succeeded(server)?.data(), b"not to be sent");
        Ok(())
    })
}

#[test]
fn a_live_peer_is_not_blamed_for_a_short_outage_a_bad_path_or_our_own_trouble() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut server, mut client) = default_pair(net)?;
        let path = |fault| net.server.card().impair_path_to(net.client.card(), fault);
        assert_idle(server.wait_timeout(LATEST));
        path(Impairment::partition());
        assert_idle(server.wait_timeout(12 * SECOND));
        path(Impairment::none().delay(SECOND).loss(0.1));
        assert_idle(server.wait_timeout(600 * SECOND));
        path(Impairment::none());
        // A caller that was away has asked nothing.
        fabric.advance(3600 * SECOND);
        server.check_health()?;
        (0..20).for_each(|_| fabric.fail_next("CM_CREATE_ID", libc::ENOMEM));
        assert_idle(server.wait_timeout(200 * SECOND));
        assert_eq!(fabric.cancel_failures(), 0);
        deliver(&mut client, &mut server, b"still here")
    })
}

#[test]
fn an_outage_of_the_whole_time_out_fails_nothing_whenever_it_begins() -> Outcome {
    for start in (1..16).map(|step| step * SECOND - SECOND / 10) {
        on_stepped_net(|net, _| {
            let (mut server, _client) = default_pair(net)?;
            assert_idle(server.wait_timeout(start));
            net.client.card().inject(Fault::Silence)?;
            assert_idle(server.wait_timeout(15 * SECOND));
            net.client.card().inject(Fault::LinkUp)?;
            assert_idle(server.wait_timeout(2 * LATEST));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn many_hosts_take_turns_and_the_lost_one_is_found() -> Outcome {
    let fabric = Fabric::stepped(1);
    on_fabric(fabric.clone(), Profile::roce(), |rig| {
        let net = Net::ipv4(rig)?;
        // A fabric has too few cards, but each time-out has probes of its own too.
        let options =
            |n| (net.server_options()).peer_timeout(Some(15 * SECOND + Duration::from_micros(n)));
        let quiet = net.client_options().peer_timeout(None);
        let pairs = (0..300).map(|n| net.pair_by_steps(&options(n), &quiet));
        let mut live = Result::<Vec<_>>::from_iter(pairs)?;
        let card = fabric.add_card(Profile::roce());
        let far = Options::on(&mlx5_direct::Device::open_sim(&card)?.create_pd()?);
        let (mut server, _client) = net.pair_by_steps(&options(300), &far)?;
        card.inject(Fault::PowerLoss)?;
        let mut rounds = 0;
        let lost = loop {
            fabric.advance(4 * SECOND);
            fabric.start_command_log();
            if let Err(lost) = server.check_health() {
                break lost;
            }
            let log = fabric.take_command_log();
            assert_eq!(
                log.iter().filter(|it| it.name == "CM_CREATE_ID").count(),
                256
            );
            rounds += 1;
            assert!(rounds < 24);
        };
        assert_lost::<()>(Err(lost));
        (live.iter_mut()).try_for_each(|(server, _)| Ok(server.check_health()?))
    })
}

#[test]
fn on_infiniband_a_probe_that_cannot_leave_blames_no_peer() -> Outcome {
    let fabric = Fabric::stepped(1);
    on_fabric(fabric.clone(), Profile::infiniband(), |rig| {
        let (mut server, mut client) = default_pair(&Net::ipv4(rig)?)?;
        // As when this host's IPoIB interface is down.
        (0..20).for_each(|_| fabric.fail_next("CM_RESOLVE_IP", libc::ENETUNREACH));
        assert_idle(server.wait_timeout(200 * SECOND));
        assert_eq!(fabric.cancel_failures(), 0);
        deliver(&mut client, &mut server, b"still here")
    })
}

#[test]
fn a_flush_that_is_polled_first_does_not_pass_for_an_orderly_end() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut server, _client) = default_pair(net)?;
        post_receive(&mut server)?;
        net.client.card().inject(Fault::PowerLoss)?;
        for _ in 0..LATEST.as_secs() {
            fabric.advance(SECOND);
            net.server.device.next_event()?;
        }
        fabric.run_until_idle();
        assert_flushed(server.poll().context("the receive")?);
        assert_lost(server.check_health());
        Ok(())
    })
}

#[test]
fn without_a_peer_timeout_nothing_is_asked() -> Outcome {
    on_stepped_net(|net, fabric| {
        let options = net.server_options().peer_timeout(None);
        let (mut server, _client) = net.pair_by_steps(&options, &net.client_options())?;
        net.client.card().inject(Fault::PowerLoss)?;
        let commands = fabric.command_count();
        assert_idle(server.wait_timeout(3600 * SECOND));
        assert_eq!(fabric.command_count(), commands);
        Ok(())
    })
}

#[test]
fn by_the_hosts_clock_a_thread_a_task_or_an_event_loop_probes_for_all() -> Outcome {
    type Prober = fn(&Net<'_>, Connection) -> Outcome;
    let probers: [Prober; 3] = [
        |_, mut end| {
            assert_lost(end.wait_timeout(PATIENCE));
            Ok(())
        },
        |_, mut end| {
            run(async {
                assert_lost(end.wait_async().await);
                Ok(())
            })
        },
        |net, mut end| {
            let mut device = net.server.device.clone();
            while end.qp().state()? != mlx5_direct::QpState::Error {
                when_readable(&mut device, |device| device.next_event().map(Some))?;
            }
            assert_lost(when_readable(&mut end, Connection::next_event));
            Ok(())
        },
    ];
    probers.into_iter().try_for_each(|prober| {
        on_embedded_card(|rig| {
            let net = Net::ipv4(rig)?;
            let options = net.server_options().peer_timeout(Some(SECOND / 20));
            let (first, _client) = net.pair_by_steps(&options, &net.client_options())?;
            let (mut second, _client) = net.pair_by_steps(&options, &net.client_options())?;
            rig.b.card().inject(Fault::PowerLoss)?;
            prober(&net, first)?;
            assert_lost(when_readable(&mut second, Connection::next_event));
            Ok(())
        })
    })
}

#[test]
fn a_handshake_and_a_disconnect_feel_the_paths_delay_and_loss() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (near, far) = (net.client.card(), net.server.card());
        near.impair_path_to(far, Impairment::none().delay(SECOND));
        far.impair_path_to(near, Impairment::none().delay(2 * SECOND));
        let seconds_since = |start: Duration| (fabric.now() - start).as_secs();
        let start = fabric.now();
        let (mut server, client) = default_pair(net)?;
        // The request, the reply and the confirmation.
        assert_eq!(seconds_since(start), 4);
        drop(client);
        assert_eq!(server.wait_event()?, cm::Event::Disconnected);
        assert_eq!(seconds_since(start), 5);

        near.impair_path_to(far, Impairment::none().loss(0.5));
        far.impair_path_to(near, Impairment::none());
        let options = net.client_options().timeout(120 * SECOND);
        let took = (0..20).map(|_| {
            let start = fabric.now();
            let refused = cm::connect_with((net.server_ip, 7471), &options);
            assert!(matches!(refused, Err(Error::NoListener { .. })));
            seconds_since(start)
        });
        // Each loss costs the kernel's time-out of 4.3 s.
        let took = Vec::from_iter(took);
        assert!(took.contains(&0) && took.contains(&4), "{took:?}");
        Ok(())
    })
}
