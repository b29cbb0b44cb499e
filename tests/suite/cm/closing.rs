//! Closing after what was sent has arrived.

use std::time::Duration;

use mlx5_direct::cm::State;
use mlx5_direct::{Access, Cause, Error, Inline, QpOptions, Request};

use super::asynchronous::{once, run};
use super::*;
use crate::harness::{filled, pattern};

/// Sends that the server has no receives for yet. The last ones are unsignalled.
fn post_sends(client: &mut Connection) -> Outcome {
    let mut pool = client.pd().create_pool(8, 2000)?;
    for id in 0..8 {
        let send = Request::send(id, filled(&mut pool, &pattern(id, 2000)));
        (client.sender()).post(if id < 5 { send } else { send.unsignalled() })?;
    }
    Ok(())
}

fn receive_them_and_the_end(server: &mut Connection) -> Outcome {
    let mut pool = server.pd().create_pool(1, 2000)?;
    for id in 0..8 {
        server.receiver().recv(id, filled(&mut pool, b""))?;
        assert_eq!(succeeded(server)?.data(), pattern(id, 2000));
    }
    let ended = server.wait_timeout(PATIENCE);
    assert!(
        matches!(ended, Err(Error::Disconnected { .. })),
        "{ended:?}"
    );
    Ok(())
}

#[test]
fn every_message_arrives_before_the_disconnect() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        post_sends(&mut client)?;
        let (received, closed) = both(|| receive_them_and_the_end(&mut server), || client.close());
        received?;
        assert_eq!((closed, client.state()), (Ok(()), State::Closed));
        assert_eq!(client.close(), Ok(()));
        Ok(())
    })
}

#[test]
fn an_awaited_close_that_is_dropped_can_be_taken_up_again() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        post_sends(&mut client)?;
        run(async { Ok(once(client.close_async()).await) })?.transpose()?;
        assert_eq!(client.state(), State::Established);
        let (received, closed) = both(
            || receive_them_and_the_end(&mut server),
            || run(async { Ok(client.close_async().await?) }),
        );
        received.and(closed)
    })
}

#[test]
fn a_message_that_had_arrived_is_still_there_after_a_close() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        let buffer = filled(&mut client.pd().create_pool(1, 64)?, b"");
        client.receiver().recv(1, buffer)?;
        server.sender().send_inline(2, b"last words")?;
        server.close()?;
        client.close()?;
        assert_eq!(succeeded(&mut client)?.data(), b"last words");
        Ok(())
    })
}

#[test]
fn a_close_says_so_when_a_message_has_not_arrived() -> Outcome {
    on_any_net(|net| {
        let (server, mut client) = net.pair()?;
        post_sends(&mut client)?;
        drop(server);
        let error = client.close().unwrap_err();
        let lost = [Cause::Flushed, Cause::RetriesExhausted];
        assert!(
            matches!(&error, Error::Failed(it) if lost.contains(&it.cause)),
            "{error}"
        );

        let mut listener = net.listen()?;
        let route = cm::Route::resolve(listener.local_addr(), &net.client_options())?;
        let mut client = route.prepare(&net.client_options().timeout(Duration::from_millis(50)))?;
        client.start()?;
        let (_deaf, established) = both(|| listener.accept(), || client.wait_event());
        established?;
        post_sends(&mut client)?;
        assert!(matches!(client.close(), Err(Error::TimedOut { .. })));
        assert_eq!(client.state(), State::Closed);
        Ok(())
    })
}

#[test]
fn a_close_cannot_vouch_for_sends_on_the_callers_cq() -> Outcome {
    on_any_net(|net| {
        let mut cq = net.client.device.create_cq(256)?;
        let options = net.client_options().send_cq(&cq);
        let (mut server, mut client) = net.pair_with(&net.server_options(), &options)?;
        client.sender().send_inline(1, b"mine to poll")?;
        let error = client.close().unwrap_err().to_string();
        assert!(error.contains("a CQ of yours"), "{error}");
        let buffer = filled(&mut server.pd().create_pool(1, 64)?, b"");
        server.receiver().recv(1, buffer)?;
        cq.wait_timeout(PATIENCE)?.status()?;
        Ok(client.close()?)
    })
}

#[test]
fn a_close_waits_for_quiet_sends_and_never_sends_a_staged_one() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        (client.sender()).post(Request::send(1, Inline(b"quiet")).quiet())?;
        run(async { Ok(once(client.close_async()).await) })?.transpose()?;
        assert_eq!(client.state(), State::Established);
        let mut pool = server.pd().create_pool(2, 64)?;
        for id in 0..2 {
            server.receiver().recv(id, filled(&mut pool, b""))?;
        }
        assert_eq!(succeeded(&mut server)?.data(), b"quiet");

        (client.sender()).stage(Request::send(2, Inline(b"an order")))?;
        let error = client.close().unwrap_err().to_string();
        assert!(error.contains("staged"), "{error}");
        client.disconnect()?;
        assert!(!server.wait_timeout(PATIENCE)?.is_ok());
        Ok(())
    })
}

#[test]
fn a_staged_bind_is_no_obstacle_but_a_staged_send_before_it_is() -> Outcome {
    on_any_net(|net| {
        let lending = QpOptions::default().access(Access::REMOTE_WRITE).loans(2);
        let cq = net.client.device.create_cq(256)?;
        let options = net.client_options().qp(lending);
        let mut pool = net.client.pd.create_pool(8, 64)?;
        let mut lend = |end: &mut Connection| {
            let buffer = crate::harness::filled(&mut pool, b"lent");
            anyhow::Ok(end.sender().lend_for_writing(1, buffer)?)
        };

        let (_server, mut client) =
            net.pair_with(&net.server_options(), &options.clone().send_cq(&cq))?;
        let _loans = [lend(&mut client)?, lend(&mut client)?];
        client.close()?;

        let (mut server, mut client) = net.pair_with(&net.server_options(), &options)?;
        let buffer = server.pd().create_pool(1, 64)?.take().context("a buffer")?;
        server.receiver().recv(1, buffer)?;
        (client.sender()).stage(Request::send(2, Inline(b"last")).unsignalled())?;
        let _loan = lend(&mut client)?;
        assert!(client.close().unwrap_err().to_string().contains("staged"));
        client.sender().ring();
        let _loan = lend(&mut client)?;
        client.close()?;
        assert_eq!(succeeded(&mut server)?.data(), b"last");
        Ok(())
    })
}

#[test]
fn the_results_of_reads_and_atomics_outlast_a_close() -> Outcome {
    on_any_net(|net| {
        let rights = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let (server, mut client) =
            net.pair_with(&net.server_options().access(rights), &net.client_options())?;
        let region = server.pd().create_region(8, rights)?;
        region.write_at(0, &[7; 8])?;
        let mut pool = client.pd().create_pool(2, 8)?;
        let mut buffer = || filled(&mut pool, &[0; 8]);
        client.sender().read(1, buffer(), region.remote())?;
        client.sender().post(Request::nop(2))?;
        let atomic = Request::fetch_add(3, buffer(), region.remote(), 1);
        client.sender().post(atomic.unsignalled())?;
        client.close()?;
        client.close()?;
        for id in [1, 3] {
            let done = succeeded(&mut client)?;
            assert_eq!(done.id(), id);
            assert_eq!(done.into_buffer().context("a buffer")?[..], [7; 8]);
        }
        assert!(matches!(client.wait(), Err(Error::Disconnected { .. })));
        Ok(())
    })
}

#[test]
fn reclaimed_memory_outlasts_a_close() -> Outcome {
    on_any_net(|net| {
        let lending = QpOptions::default().access(Access::REMOTE_WRITE).loans(1);
        let (_server, mut client) =
            net.pair_with(&net.server_options(), &net.client_options().qp(lending))?;
        let buffer = filled(&mut client.pd().create_pool(1, 64)?, b"lent");
        let loan = client.sender().lend_for_writing(1, buffer)?;
        assert!(client.sender().reclaim(2, loan)?.into_buffer().is_none());
        client.close()?;
        let reclaimed = succeeded(&mut client)?.into_buffer();
        assert_eq!(&reclaimed.context("a buffer")?[..], b"lent");
        Ok(())
    })
}

#[test]
fn a_failed_write_fails_the_close_whatever_its_id() -> Outcome {
    on_any_net(|net| {
        let (server, mut client) = net.pair()?;
        let closed_to_peers = server.pd().create_region(8, Access::empty())?;
        (client.sender()).write_inline(u64::MAX, b"lost", closed_to_peers.remote())?;
        let failure = client.wait_timeout(PATIENCE)?.status().unwrap_err();
        assert_eq!(client.close(), Err(Error::Failed(failure)));
        Ok(())
    })
}

#[test]
fn the_read_that_fails_a_close_still_completes_with_its_buffer() -> Outcome {
    on_any_net(|net| {
        let (server, mut client) = net.pair()?;
        let closed_to_peers = server.pd().create_region(8, Access::empty())?;
        let target = filled(&mut client.pd().create_pool(1, 8)?, b"old");
        (client.sender()).read(3, target, closed_to_peers.remote())?;
        let error = client.close().unwrap_err();
        let done = client.wait_timeout(PATIENCE)?;
        assert_eq!(done.status().map_err(Error::Failed), Err(error));
        assert!(done.into_buffer().is_some());
        Ok(())
    })
}

#[test]
fn results_that_a_dropped_close_had_taken_come_before_later_completions() -> Outcome {
    on_any_net(|net| {
        for resizes in [false, true] {
            let serving = net.server_options().access(Access::REMOTE_READ);
            let (mut server, mut client) = net.pair_with(&serving, &net.client_options())?;
            let region = server.pd().create_region(8, Access::REMOTE_READ)?;
            let mut pool = client.pd().create_pool(2, 8)?;
            for id in [1, 2] {
                (client.sender()).read(id, filled(&mut pool, &[0; 8]), region.remote())?;
            }
            // It waits for a receive, and so does the close.
            client.sender().send_inline(3, b"late")?;
            while client.sender().outstanding() > 1 {
                assert!(run(async { Ok(once(client.close_async()).await) })?.is_none());
            }
            let buffer = filled(&mut server.pd().create_pool(1, 8)?, b"");
            server.receiver().recv(0, buffer)?;
            assert_eq!(succeeded(&mut server)?.data(), b"late");
            let cq = client.send_cq().context("its own CQ")?;
            if resizes {
                cq.resize(4 * cq.capacity())?;
            }
            for id in 1..=3 {
                assert_eq!(succeeded(&mut client)?.id(), id);
            }
            deliver(&mut client, &mut server, b"and it goes on")?;
        }
        Ok(())
    })
}
