//! Every kind of waiter learns of a dead peer or card, and an idle one costs nothing.

use std::fs;
use std::time::Duration;

use mlx5_direct::cm::{DatagramListener, Lookup, Membership, Resolver, Route};
use mlx5_direct::sim::{CqNumber, Fabric, Fault, Profile};
use mlx5_direct::{Cause, CompletionQueue, Error, Inline, QpOptions, Request};

use super::asynchronous::{once, run};
use super::datagrams::datagram_end;
use super::*;
use crate::harness::{filled, on_embedded_card, on_fabric, until};

/// A server's end with one receive posted on the caller's CQ, and its client.
fn pair_on(net: &Net<'_>, cq: &CompletionQueue) -> Result<(Connection, Connection)> {
    let options = net.server_options().receive_cq(cq);
    let (mut server, client) = net.pair_with(&options, &net.client_options())?;
    let buffer = filled(&mut server.pd().create_pool(1, 64)?, b"");
    server.receiver().recv(7, buffer)?;
    Ok((server, client))
}

fn assert_flushed(done: &Completion) {
    let cause = done.status().map_err(|failure| failure.cause);
    assert_eq!((done.id(), cause), (7, Err(Cause::Flushed)));
}

#[test]
fn a_wait_on_a_bare_cq_learns_that_the_peer_went_and_leaves_the_event() -> Outcome {
    on_any_net(|net| {
        let mut cq = net.server.device.create_cq(512)?;
        let (mut server, client) = pair_on(net, &cq)?;
        drop(client);
        assert_flushed(&cq.wait_timeout(PATIENCE)?);
        assert_eq!(
            when_readable(&mut server, Connection::next_event)?,
            cm::Event::Disconnected
        );

        let (_server, client) = pair_on(net, &cq)?;
        run(async {
            assert!(once(cq.wait_async()).await.is_none());
            drop(client);
            assert_flushed(&cq.wait_async().await?);
            Ok(())
        })
    })
}

#[test]
fn a_wait_that_always_has_a_completion_learns_it_too() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let mut cq = net.server.device.create_cq(512)?;
        let ((_dead, gone), (mut busy, mut client)) = (pair_on(&net, &cq)?, pair_on(&net, &cq)?);
        drop(gone);
        for _ in 0..100 {
            client.sender().send_inline(0, b"more")?;
            drop(succeeded(&mut client)?);
            let done = cq.wait_timeout(PATIENCE)?;
            if !done.is_ok() {
                assert_flushed(&done);
                return Ok(());
            }
            busy.receiver()
                .recv(8, done.into_buffer().context("a buffer")?)?;
        }
        anyhow::bail!("the dead peer's receive never came back")
    })
}

#[test]
fn every_sleeper_learns_of_a_removal_whoever_reads_the_event() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let ((mut connection, _a), (linked, _b)) = (net.pair()?, net.pair()?);
        let (mut link, mut cq) = (linked.into_parts().link, rig.a.device.create_cq(16)?);
        let (mut awaited, mut awaited_listener) = (rig.a.device.create_cq(16)?, net.listen()?);
        let mut anywhere = Listener::bind_with("0.0.0.0:0", &net.server_options())?;
        let errors = thread::scope(|scope| {
            let sleepers = [
                scope.spawn(|| connection.wait_timeout(PATIENCE).err()),
                scope.spawn(|| link.wait_event_timeout(PATIENCE).err()),
                scope.spawn(|| cq.wait_timeout(PATIENCE).err()),
                scope.spawn(|| anywhere.accept_timeout(PATIENCE).err()),
                scope.spawn(|| run(async { Ok(awaited.wait_async().await.err()) }).unwrap()),
                scope.spawn(|| {
                    run(async { Ok(awaited_listener.accept_async().await.err()) }).unwrap()
                }),
            ];
            thread::sleep(Duration::from_millis(50));
            rig.a.card().remove();
            while let Ok(Some(_)) = rig.a.device.next_event() {}
            sleepers.map(|sleeper| sleeper.join().unwrap())
        });
        for error in errors {
            assert!(
                matches!(error, Some(Error::DeviceRemoved { .. })),
                "{error:?}"
            );
        }
        Ok(())
    })
}

/// Runs `test` with a way to remove the server's card, with and without a rival that reads the device's events.
fn with_removal(test: impl Fn(&Net<'_>, &dyn Fn()) -> Outcome) -> Outcome {
    [false, true].into_iter().try_for_each(|has_rival| {
        on_embedded_card(|rig| {
            test(&Net::ipv4(rig)?, &|| {
                rig.a.card().remove();
                while has_rival && matches!(rig.a.device.next_event(), Ok(Some(_))) {}
            })
        })
    })
}

#[track_caller]
fn assert_removed(errors: &[Option<Error>]) {
    let is_removal = |error: &Option<Error>| matches!(error, Some(Error::DeviceRemoved { .. }));
    assert!(errors.iter().all(is_removal), "{errors:#?}");
}

/// For calls that begin after the removal, which has taken the card's address with it.
#[track_caller]
fn assert_gone(errors: &[Option<Error>]) {
    let is_gone = |error: &Option<Error>| matches!(error, Some(Error::NoRdmaDevice { .. }));
    assert!(errors.iter().all(is_gone), "{errors:#?}");
}

fn awaited_error<T>(future: impl Future<Output = Result<T, Error>> + Send) -> Option<Error> {
    run(async { Ok(future.await.err()) }).expect("the wait to end")
}

#[test]
fn datagram_listeners_and_lookups_learn_of_a_removal() -> Outcome {
    with_removal(|net, remove| {
        let options = net.server_options();
        let bind = |ip| DatagramListener::bind((ip, 0), &options);
        let (own, any) = (net.server_ip, IpAddr::from([0; 4]));
        let (blocking, awaited) = ([bind(own)?, bind(any)?], [bind(own)?, bind(any)?]);
        let mut polled = bind(own)?;
        let mut silent = DatagramListener::bind((net.client_ip, 0), &net.client_options())?;
        let peer = silent.local_addr();
        let mut lookup = Lookup::start(peer, &options)?;
        thread::scope(|scope| {
            let mut sleepers = vec![
                scope.spawn(|| cm::lookup(peer, &options).err()),
                scope.spawn(|| awaited_error(cm::lookup_async(peer, &options))),
                scope.spawn(|| when_readable(&mut lookup, Lookup::try_finish).err()),
                scope.spawn(|| when_readable(&mut polled, DatagramListener::try_request).err()),
            ];
            sleepers.extend(
                blocking.map(|mut it| scope.spawn(move || it.request_timeout(PATIENCE).err())),
            );
            sleepers.extend(
                awaited.map(|mut it| scope.spawn(move || awaited_error(it.request_async()))),
            );
            let _unanswered = [(); 3].map(|()| silent.request_timeout(PATIENCE).unwrap());
            thread::sleep(Duration::from_millis(50));
            remove();
            assert_removed(&Vec::from_iter(
                sleepers.into_iter().map(|it| it.join().unwrap()),
            ));
        });
        Ok(())
    })
}

/// The software card resolves at once, so these are caught between two calls and never asleep.
#[test]
fn a_search_for_a_route_learns_of_a_removal() -> Outcome {
    with_removal(|net, remove| {
        let (peer, options) = (SocketAddr::new(net.client_ip, 1), net.server_options());
        let mut resolver = Resolver::start(peer, &options)?;
        let mut lookup = Lookup::start(peer, &options)?;
        remove();
        assert_removed(&[
            when_readable(&mut resolver, Resolver::try_finish).err(),
            when_readable(&mut lookup, Lookup::try_finish).err(),
        ]);
        assert_gone(&[
            Route::resolve(peer, &options).err(),
            awaited_error(Route::resolve_async(peer, &options)),
            cm::lookup(peer, &options).err(),
            awaited_error(cm::lookup_async(peer, &options)),
        ]);
        Ok(())
    })
}

/// The software card joins at once too.
#[test]
fn a_join_and_a_member_learn_of_a_removal() -> Outcome {
    with_removal(|net, remove| {
        let (group, local) = (IpAddr::from([239, 1, 2, 6]), net.server_ip);
        let qp = datagram_end(net.server)?.qp;
        let handle = qp.handle();
        let mut members = [
            Membership::start(group, local, &qp)?,
            Membership::join(group, local, &qp)?,
            Membership::join_to_send(group, local, &qp)?,
        ];
        remove();
        assert_removed(
            &members
                .each_mut()
                .map(|it| when_readable(it, |it| Ok(it.poll()?.map(drop))).err()),
        );
        assert_removed(&members.each_mut().map(|it| it.poll().err()));
        assert!(members.iter().all(|it| it.target().is_none()));
        assert_gone(&[
            Membership::join(group, local, &qp).err(),
            Membership::join_to_send(group, local, &qp).err(),
            awaited_error(Membership::join_async(group, local, &handle)),
            awaited_error(Membership::join_to_send_async(group, local, &handle)),
        ]);
        Ok(())
    })
}

#[test]
fn a_cq_that_fails_wakes_its_sleeper_and_those_whose_qps_it_stops() -> Outcome {
    on_embedded_card(|rig| {
        let (mut sends, mut receives) =
            (rig.a.device.create_cq(256)?, rig.a.device.create_cq(256)?);
        let mut qp = rig
            .a
            .pd
            .create_qp(&QpOptions::default(), &sends, &receives)?;
        (qp.receiver()).recv(7, filled(&mut rig.a.pd.create_pool(1, 64)?, b""))?;
        let number = sends.number();
        thread::scope(|scope| {
            let failed = scope.spawn(|| sends.wait_timeout(2 * PATIENCE).err());
            let stopped = scope.spawn(|| run(async { Ok(receives.wait_async().await?) }));
            thread::sleep(Duration::from_millis(50));
            rig.a
                .card()
                .inject(Fault::CqError(Some(CqNumber(number.get()))))?;
            while let Ok(Some(_)) = rig.a.device.next_event() {}
            assert_eq!(failed.join().unwrap(), Some(Error::CqFailed(number)));
            assert_eq!(stopped.join().unwrap()?.id(), 7);
            Ok(())
        })
    })
}

/// A counter of this thread's, from a file of `/proc`.
fn counter(file: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/thread-self/{file}"))?;
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    Ok(line.context("the counter")?.trim().parse()?)
}

#[test]
fn an_idle_wait_sleeps_once() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        deliver(&mut client, &mut server, b"first")?;
        let sleeps = || counter("status", "voluntary_ctxt_switches:");
        // A page fault counts too, so the best of several has to do.
        let mut tries = 0..3;
        until(|| {
            assert!(tries.next().is_some(), "the wait kept waking");
            let before = sleeps().unwrap();
            let idle = server.wait_timeout(Duration::from_millis(450));
            assert!(matches!(idle, Err(Error::TimedOut { .. })));
            (sleeps().unwrap() - before <= 1).then_some(())
        });
        Ok(())
    })
}

#[test]
fn a_keepalive_is_unseen_by_a_live_peer_and_finds_one_that_lost_power() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let (net, period) = (Net::ipv4(rig)?, Duration::from_secs(1));
        let options = net.server_options().keepalive(Some(period));
        let (mut server, mut client) =
            net.pair_by_steps(&options, &net.client_options().keepalive(Some(period)))?;
        for end in [&mut server, &mut client] {
            let buffer = filled(&mut end.pd().create_pool(1, 64)?, b"");
            end.receiver().recv(7, buffer)?;
        }
        // More periods than the send queue has places.
        assert!(matches!(
            server.wait_timeout(300 * period),
            Err(Error::TimedOut { .. })
        ));
        (client.sender()).stage(Request::send(1, Inline(b"not to be sent")))?;
        assert!(matches!(
            client.wait_timeout(3 * period),
            Err(Error::TimedOut { .. })
        ));
        assert!(server.poll().is_none());

        rig.b.card().inject(Fault::PowerLoss)?;
        assert_flushed(&server.wait_timeout(PATIENCE)?);
        let ended = server.wait_timeout(PATIENCE);
        assert!(matches!(
            ended,
            Err(Error::Unreachable {
                errno: libc::ENOTCONN,
                ..
            })
        ));
        Ok(())
    })
}

#[test]
fn a_sender_of_quiet_requests_can_sleep_until_it_has_room() -> Outcome {
    on_any_net(|net| {
        let shallow = net.client_options().qp(QpOptions::default().send_depth(8));
        let (mut server, mut client) = net.pair_with(&net.server_options(), &shallow)?;
        let mut pool = server.pd().create_pool(96, 64)?;
        server.receiver().fill(0, &mut pool)?;
        let is_refused = |sender: &mut mlx5_direct::Sender, id: u8| {
            sender.inject(Request::send(0, Inline(&[id]))).is_err()
        };
        for id in 0..48 {
            while is_refused(client.sender(), id) {
                let done = match id < 24 {
                    true => client.wait()?,
                    false => run(async { Ok(client.wait_async().await?) })?,
                };
                assert_eq!((done.op(), done.status()), (Op::RoomToSend, Ok(())));
            }
        }
        let mut parts = client.into_parts();
        let (sender, cq) = (parts.qp.sender(), parts.send_cq.as_mut().context("a CQ")?);
        for id in 48..96 {
            while is_refused(sender, id) {
                let done = match id < 72 {
                    true => cq.wait()?,
                    false => run(async { Ok(cq.wait_async().await?) })?,
                };
                assert_eq!((done.op(), done.status()), (Op::RoomToSend, Ok(())));
            }
        }
        for id in 0..96 {
            assert_eq!(succeeded(&mut server)?.data(), [id]);
        }
        Ok(())
    })
}
