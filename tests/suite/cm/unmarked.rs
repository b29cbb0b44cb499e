//! A peer that has no marker cannot be asked whether its host has restarted, so its QP is tested.

use std::time::Duration;

use mlx5_direct::sim::{Fabric, Fault, Impairment};
use mlx5_direct::{Access, Error, Inline, QpAttributes, QpOptions, QpState, Refusal, Request};

use super::asynchronous::run;
use super::power_loss::{
    SECOND, assert_flushed, assert_idle, default_pair, on_stepped_net, post_receive,
};
use super::restarts::{OUTAGE, PORTS_PER_MARKER, another_process, restart};
use super::*;

/// The rounds that space the tests, one for the probe, the retries, and a round to see them fail.
const LATEST: Duration = Duration::from_secs(30);

/// The seconds between two tests of a peer whose host always answers.
const TEST_PERIOD: u32 = 60;
const ROUND: Duration = Duration::from_secs(3);

/// A connection whose client, like librdmacm's, does not listen for a greeting.
fn pair_with_foreign_client(
    net: &Net<'_>,
    server: &Options,
    client: &Options,
) -> Result<(Connection, Connection)> {
    let mut listener = net.listen()?;
    net.server
        .card()
        .fabric()
        .fail_next("CM_LISTEN", libc::EADDRINUSE);
    shake_hands(&mut listener, server, client)
}

/// Such a connection, whose client also allows writes as librdmacm's does.
fn pair_with_writable_client(net: &Net<'_>, server: &Options) -> Result<(Connection, Connection)> {
    let client = another_process(net.client)?.access(Access::REMOTE_WRITE);
    pair_with_foreign_client(net, server, &client)
}

fn outage(net: &Net<'_>, waiter: &mut Connection, length: Duration) -> Outcome {
    net.client.card().inject(Fault::Silence)?;
    assert_idle(waiter.wait_timeout(length));
    Ok(net.client.card().inject(Fault::LinkUp)?)
}

fn packets_sent(end: &Connection) -> Result<u32> {
    Ok(end
        .qp()
        .query()?
        .attributes
        .send_psn
        .context("a PSN")?
        .get())
}

#[track_caller]
fn assert_unreachable(error: &Error, errno: i32) {
    assert!(
        matches!(error, Error::Unreachable { .. }) && error.errno() == Some(errno),
        "{error}"
    );
}

/// Waits on a whole connection for that many seconds, and gives its failure.
type Waiter = fn(&mut Connection, &Fabric, u32) -> Result<Option<Error>>;

const WAITERS: [Waiter; 5] = [
    |end, _, seconds| Ok(end.wait_timeout(seconds * SECOND).err()),
    |end, _, seconds| Ok(end.wait_event_timeout(seconds * SECOND).err()),
    |end, fabric, seconds| {
        let mut checks =
            (0..seconds).map(|_| (fabric.advance(SECOND), end.poll(), end.check_health()));
        Ok(checks.find_map(|(_, done, health)| {
            assert!(done.is_none(), "a keep-alive has no completion");
            health.err()
        }))
    },
    // An event loop that watches no CQ, and calls only what is readable.
    |end, fabric, seconds| {
        for _ in 0..seconds {
            fabric.advance(SECOND);
            end.pd().device().next_event()?;
            if is_readable(&*end, Duration::ZERO)
                && let Err(error) = end.next_event()
            {
                return Ok(Some(error));
            }
        }
        Ok(None)
    },
    |end, fabric, seconds| {
        let mut checks = (0..seconds).map(|_| (fabric.advance(SECOND), end.check_health()).1);
        Ok(checks.find_map(Result::err))
    },
];

#[track_caller]
fn assert_healthy(failure: Option<Error>) {
    assert!(
        matches!(failure, None | Some(Error::TimedOut { .. })),
        "{failure:?}"
    );
}

#[test]
fn each_waiter_learns_of_a_restart_that_was_short_or_came_while_it_was_away() -> Outcome {
    for waiter in WAITERS {
        for (idle, is_away) in [
            (0, false),
            (100, false),
            (101, false),
            (102, false),
            (100, true),
        ] {
            on_stepped_net(|net, fabric| {
                let (mut server, client) = pair_with_writable_client(net, &net.server_options())?;
                assert_healthy(waiter(&mut server, fabric, idle)?);
                net.client.card().inject(Fault::PowerLoss)?;
                drop(client);
                let early = match is_away {
                    true => (fabric.advance(600 * SECOND), None).1,
                    false => waiter(&mut server, fabric, 5)?,
                };
                net.client.card().inject(Fault::LinkUp)?;
                assert_healthy(early);
                let failure = waiter(&mut server, fabric, LATEST.as_secs() as u32)?;
                assert_unreachable(&failure.context("a failure")?, libc::ENOTCONN);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn each_waiter_learns_of_a_restart_that_no_probe_noticed() -> Outcome {
    for waiter in WAITERS {
        for idle in [30, 72, 75] {
            on_stepped_net(|net, fabric| {
                let (mut server, client) = pair_with_writable_client(net, &net.server_options())?;
                assert_healthy(waiter(&mut server, fabric, idle)?);
                restart(net.client, client)?;
                let failure = waiter(&mut server, fabric, TEST_PERIOD + 4)?;
                assert_unreachable(&failure.context("a failure")?, libc::ENOTCONN);
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// Ends 100 ms after the round that had a routine test.
fn wait_for_routine_test(end: &mut Connection, fabric: &Fabric) -> Outcome {
    // This lets the test pass that follows a silence or the handshake. Rounds fall on multiples of their length.
    let past_round = Duration::from_nanos((fabric.now().as_nanos() % ROUND.as_nanos()) as u64);
    assert_idle(end.wait_timeout(LATEST - past_round + SECOND / 10));
    let before = packets_sent(end)?;
    for _ in 0..20 {
        assert_idle(end.wait_timeout(ROUND));
        if packets_sent(end)? > before {
            return Ok(());
        }
    }
    anyhow::bail!("there was no routine test")
}

#[test]
fn routine_tests_are_spread_over_their_period() -> Outcome {
    on_stepped_net(|net, fabric| {
        let client = another_process(net.client)?.access(Access::REMOTE_WRITE);
        let pairs = (0..40).map(|_| pair_with_foreign_client(net, &net.server_options(), &client));
        let (mut servers, _clients): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        let mut tests_in_a_round = || {
            fabric.advance(ROUND);
            net.server.device.next_event()?;
            let woken = (servers.iter_mut()).filter(|it| is_readable(&**it, Duration::ZERO));
            woken.map(|it| it.next_event().map(|_| 1)).sum()
        };
        let rounds: Vec<u32> = (0..40)
            .map(|_| tests_in_a_round())
            .collect::<mlx5_direct::Result<_>>()?;
        assert_eq!(rounds[20..], [2; 20]);
        Ok(())
    })
}

#[test]
fn an_outage_that_starts_a_moment_before_a_test_holds_it_back() -> Outcome {
    for delay in [0, 1, 15].map(Duration::from_millis) {
        on_stepped_net(|net, fabric| {
            let (mut server, mut client) = pair_with_writable_client(net, &net.server_options())?;
            (net.server.card()).impair_path_to(net.client.card(), Impairment::none().delay(delay));
            for ahead in [150, 3000, 3500].map(Duration::from_millis) {
                wait_for_routine_test(&mut server, fabric)?;
                assert_idle(server.wait_timeout(TEST_PERIOD * SECOND - ahead));
                outage(net, &mut server, OUTAGE)?;
            }
            assert_idle(server.wait_timeout(LATEST));
            deliver(&mut client, &mut server, b"still here")
        })?;
    }
    Ok(())
}

#[test]
fn a_restart_is_found_though_this_host_can_send_few_probes_or_none() -> Outcome {
    for rounds_per_probe in [2, u32::MAX] {
        on_stepped_net(|net, fabric| {
            let (mut server, client) = pair_with_writable_client(net, &net.server_options())?;
            let mut wait = |rounds: u32| {
                (1..=rounds).find_map(|round| {
                    if round % rounds_per_probe != 0 {
                        fabric.fail_next("CM_CONNECT", libc::ENOMEM);
                    }
                    let error = server.wait_timeout(ROUND).err();
                    fabric.cancel_failures();
                    error.filter(|error| !matches!(error, Error::TimedOut { .. }))
                })
            };
            assert_healthy(wait(100));
            restart(net.client, client)?;
            assert_unreachable(&wait(36).context("a failure")?, libc::ENOTCONN);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_owner_that_could_not_be_woken_is_woken_in_the_next_round() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut server, _client) = pair_with_writable_client(net, &net.server_options())?;
        let delay = Impairment::none().delay(SECOND / 1000);
        (net.server.card()).impair_path_to(net.client.card(), delay);
        wait_for_routine_test(&mut server, fabric)?;
        let serve_after = |pause: Duration| {
            fabric.advance(pause);
            net.server.device.next_event()
        };
        serve_after(ROUND - SECOND / 10)?;
        (1..20).try_for_each(|_| serve_after(ROUND).map(drop))?;
        fabric.fail_next("CM_RESOLVE_IP", libc::EADDRNOTAVAIL);
        serve_after(SECOND)?;
        assert_eq!(fabric.cancel_failures(), 0);
        assert!(!is_readable(&server, Duration::ZERO));

        serve_after(2 * SECOND)?;
        assert!(is_readable(&server, Duration::ZERO));
        let packets = packets_sent(&server)?;
        assert_eq!(server.next_event()?, None);
        fabric.advance(SECOND);
        assert_eq!(packets_sent(&server)?, packets + 1);
        Ok(())
    })
}

#[test]
fn a_longer_time_out_makes_tests_rarer() -> Outcome {
    on_stepped_net(|net, _| {
        let options = net.server_options().peer_timeout(Some(30 * SECOND));
        let (mut server, _client) = pair_with_writable_client(net, &options)?;
        assert_idle(server.wait_timeout(TEST_PERIOD * SECOND));
        let before = packets_sent(&server)?;
        assert_idle(server.wait_timeout(20 * TEST_PERIOD * SECOND));
        assert_eq!(packets_sent(&server)? - before, 10);
        Ok(())
    })
}

#[test]
fn each_waiter_outlasts_one_outage_after_another() -> Outcome {
    for waiter in WAITERS {
        on_stepped_net(|net, fabric| {
            let (mut server, mut client) = pair_with_writable_client(net, &net.server_options())?;
            assert_healthy(waiter(&mut server, fabric, 60)?);
            for _ in 0..3 {
                net.client.card().inject(Fault::Silence)?;
                assert_healthy(waiter(&mut server, fabric, OUTAGE.as_secs() as u32)?);
                net.client.card().inject(Fault::LinkUp)?;
                assert_healthy(waiter(&mut server, fabric, 60)?);
            }
            assert!(client.poll().is_none());
            deliver(&mut client, &mut server, b"still here")
        })?;
    }
    Ok(())
}

#[test]
fn a_task_learns_of_it_and_gets_its_receive_back() -> Outcome {
    on_stepped_net(|net, fabric| {
        for waits_for_event in [false, true] {
            let (mut server, client) = pair_with_writable_client(net, &net.server_options())?;
            post_receive(&mut server)?;
            restart(net.client, client)?;
            fabric.advance(600 * SECOND);
            run(async {
                if waits_for_event {
                    assert_unreachable(
                        &server.wait_event_async().await.unwrap_err(),
                        libc::ENOTCONN,
                    );
                }
                assert_flushed(server.wait_async().await?);
                assert_unreachable(&server.wait_async().await.unwrap_err(), libc::ENOTCONN);
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
fn tests_are_seldom_and_never_for_a_peer_that_has_a_marker() -> Outcome {
    on_stepped_net(|net, fabric| {
        let writable = net.client_options().access(Access::REMOTE_WRITE);
        let (marked, _markeds) = net.pair_by_steps(&net.server_options(), &writable)?;
        let (server, _client) = pair_with_writable_client(net, &net.server_options())?;
        let mut ends = [marked, server];
        let mut sent_during = |seconds: u32, pause: Duration| {
            let before = [packets_sent(&ends[0])?, packets_sent(&ends[1])?];
            for _ in 0..seconds {
                fabric.advance(pause);
                ends.iter_mut().try_for_each(Connection::check_health)?;
            }
            anyhow::Ok([
                packets_sent(&ends[0])? - before[0],
                packets_sent(&ends[1])? - before[1],
            ])
        };
        assert_eq!(
            sent_during(60, SECOND)?,
            [0, 2],
            "one after the first answer, and a routine one"
        );
        assert_eq!(sent_during(20 * TEST_PERIOD, SECOND)?, [0, 20]);
        // Each call is a round now. Every fifth has a test, and so has every twentieth.
        assert_eq!(sent_during(60, 60 * SECOND)?, [0, 12 + 3]);
        Ok(())
    })
}

#[test]
fn a_test_takes_none_of_the_callers_room_and_sends_nothing_that_is_staged() -> Outcome {
    on_stepped_net(|net, fabric| {
        let pause = |end: &mut Connection| {
            (0..20).try_for_each(|_| (fabric.advance(60 * SECOND), end.check_health()).1)
        };
        for depth in [1, 7, 8, 128] {
            let options = net
                .server_options()
                .qp(QpOptions::default().send_depth(depth));
            let (mut server, mut client) = pair_with_writable_client(net, &options)?;
            post_receive(&mut client)?;
            let before = packets_sent(&server)?;
            (server.sender()).stage(Request::send(1, Inline(b"not yet")))?;
            pause(&mut server)?;
            assert_eq!(packets_sent(&server)?, before);
            server.sender().ring();
            assert_eq!(succeeded(&mut server)?.id(), 1);

            pause(&mut server)?;
            assert_eq!(packets_sent(&server)? > before + 1, depth >= 8);
            assert_eq!(server.sender().room(), depth);
            (0..depth).try_for_each(|id| server.sender().post(Request::nop(id.into())))?;
            assert_eq!(server.sender().room(), 0);
            let refused = server.sender().post(Request::nop(0)).unwrap_err();
            assert_eq!(refused.reason, Refusal::Full);
            for id in 0..depth {
                assert_eq!(succeeded(&mut server)?.id(), u64::from(id));
            }
            server.close()?;
        }
        Ok(())
    })
}

#[test]
fn an_unpolled_test_on_the_callers_cq_does_not_hold_up_a_close() -> Outcome {
    on_stepped_net(|net, fabric| {
        let cq = net.server.device.create_cq(1024)?;
        let options = net.server_options().send_cq(&cq.handle());
        let (mut server, _client) = pair_with_writable_client(net, &options)?;
        let before = packets_sent(&server)?;
        assert_healthy(WAITERS[1](&mut server, fabric, 60)?);
        assert_eq!(packets_sent(&server)?, before + 1);
        Ok(server.close()?)
    })
}

#[test]
fn a_caller_that_injects_and_never_polls_is_still_tested() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut server, mut client) = pair_with_writable_client(net, &net.server_options())?;
        post_receive(&mut client)?;
        assert_idle(server.wait_event_timeout(60 * SECOND));
        server.sender().inject(Request::send(1, Inline(b"quiet")))?;
        assert_idle(server.wait_event_timeout(60 * SECOND));
        restart(net.client, client)?;
        fabric.advance(600 * SECOND);
        assert_unreachable(
            &server.wait_event_timeout(LATEST).unwrap_err(),
            libc::ENOTCONN,
        );
        Ok(())
    })
}

#[test]
fn a_test_waits_for_a_late_owner_but_not_into_an_outage() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut served, _serveds) = default_pair(net)?;
        let (mut late, _lates) = pair_with_writable_client(net, &net.server_options())?;
        let before = packets_sent(&late)?;
        assert_idle(served.wait_timeout(60 * SECOND));
        assert!(is_readable(&late, Duration::ZERO));

        net.client.card().inject(Fault::Silence)?;
        assert_idle(served.wait_timeout(7 * SECOND));
        assert_idle(late.wait_timeout(2 * SECOND));
        net.client.card().inject(Fault::LinkUp)?;
        assert_eq!(packets_sent(&late)?, before);

        assert_idle(late.wait_timeout(60 * SECOND));
        assert_eq!(
            packets_sent(&late)?,
            before + 2,
            "one after the outage, and a routine one"
        );
        // Each end of two connections, three markers, and a probe or two.
        assert!(fabric.live_objects().cm_ids <= 4 + 3 * PORTS_PER_MARKER + 2);
        Ok(())
    })
}

#[test]
fn a_peer_without_a_marker_is_not_failed_by_that_of_a_neighbour() -> Outcome {
    on_stepped_net(|net, _| {
        let neighbours = default_pair(net)?;
        let foreign = another_process(net.client)?;
        let (mut server, mut client) =
            pair_with_foreign_client(net, &net.server_options(), &foreign)?;
        assert_idle(server.wait_timeout(100 * SECOND));
        drop(neighbours);
        assert_idle(server.wait_timeout(1000 * SECOND));
        deliver(&mut client, &mut server, b"still here")
    })
}

#[test]
fn a_peer_that_may_deny_writes_is_tested_only_in_place_of_being_given_up() -> Outcome {
    on_stepped_net(|net, _| {
        let foreign = another_process(net.client)?;
        let pair = || pair_with_foreign_client(net, &net.server_options(), &foreign);
        let (mut denied, _denieds) = pair()?;
        let (mut used, mut useds) = pair()?;
        // Like the kernel's, this one allows writes and has not said so.
        let (mut allowed, mut alloweds) = pair()?;
        let mut rights = QpAttributes::for_state(QpState::ReadyToSend);
        rights.access = Some(Access::REMOTE_WRITE);
        alloweds.qp().modify(&rights)?;
        let mut parted = pair().map(|(server, client)| (server.into_parts(), client))?;
        let (mut unserved, _unserveds) = pair()?;

        outage(net, &mut denied, OUTAGE)?;
        let (mut newer, _newers) = pair()?;
        assert_idle(denied.wait_timeout(10 * SECOND));
        deliver(&mut useds, &mut used, b"in use")?;
        let error = denied.wait_timeout(LATEST).unwrap_err();
        assert_unreachable(&error, libc::EACCES);
        assert!(error.to_string().contains("refused a keep-alive"));
        assert_idle(allowed.wait_timeout(200 * SECOND));
        for error in [parted.0.link.check_health(), unserved.check_health()].map(Result::unwrap_err)
        {
            assert_unreachable(&error, libc::ECONNABORTED);
            assert!(error.to_string().contains("long enough to have restarted"));
        }
        newer.check_health()?;
        deliver(&mut used, &mut useds, b"in use")?;
        deliver(&mut alloweds, &mut allowed, b"still here")
    })
}

#[test]
fn a_last_resort_is_dropped_once_traffic_has_shown_the_peer_to_be_there() -> Outcome {
    on_stepped_net(|net, fabric| {
        let (mut served, _serveds) = default_pair(net)?;
        let foreign = another_process(net.client)?;
        let (mut server, mut client) =
            pair_with_foreign_client(net, &net.server_options(), &foreign)?;
        post_receive(&mut server)?;
        outage(net, &mut served, OUTAGE)?;
        let start = fabric.now();
        while !is_readable(&server, Duration::ZERO) {
            assert_idle(served.wait_timeout(SECOND));
            assert!(fabric.now() - start < LATEST);
        }
        client.sender().send_inline(1, b"late")?;
        assert_idle(served.wait_timeout(LATEST));
        assert_eq!(succeeded(&mut server)?.data(), b"late");
        assert_idle(server.wait_timeout(LATEST));
        Ok(())
    })
}

#[test]
fn a_peer_without_a_marker_outlasts_a_silence_too_short_for_a_restart() -> Outcome {
    on_stepped_net(|net, _| {
        let options = net.server_options().peer_timeout(Some(5 * SECOND));
        let (mut server, _client) = pair_with_foreign_client(net, &options, &net.client_options())?;
        for _ in 0..5 {
            net.client.card().inject(Fault::Silence)?;
            assert_idle(server.wait_timeout(3 * SECOND));
            net.client.card().inject(Fault::LinkUp)?;
            // Nor does time in which no call is made count as silence.
            net.client.card().fabric().advance(60 * SECOND);
            assert_idle(server.wait_timeout(10 * SECOND));
        }
        Ok(())
    })
}
