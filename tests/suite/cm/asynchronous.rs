//! Connections and completions under tokio.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx5_direct::Error;
use tokio::time::{sleep, timeout};

use super::*;
use crate::harness::{filled, on_embedded_card};

pub(super) fn run<T>(future: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async { timeout(2 * PATIENCE, future).await? })
}

/// Polls `future` once, and then drops it.
pub(super) async fn once<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    let Poll::Ready(output) = poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
    else {
        return None;
    };
    Some(output)
}

#[test]
fn one_thread_connects_accepts_and_completes() -> Outcome {
    on_any_net(|net| {
        let (mut listener, options) = (net.listen()?, net.client_options());
        run(async {
            let address = listener.local_addr();
            let (mut server, mut client) = tokio::try_join!(
                listener.accept_async(),
                cm::connect_async(address, &options)
            )?;
            let buffer = filled(&mut server.pd().create_pool(1, 64)?, b"");
            server.receiver().recv(1, buffer)?;
            let (received, sent) = tokio::try_join!(server.wait_async(), async {
                client.sender().send_inline(2, b"awaited")?;
                client.send_cq().unwrap().wait_async().await
            })?;
            assert_eq!((received.data(), sent.status()), (&b"awaited"[..], Ok(())));
            drop((client, listener));
            assert!(matches!(
                server.wait_async().await,
                Err(Error::Disconnected { .. })
            ));
            assert!(matches!(
                cm::connect_async(address, &options).await,
                Err(Error::NoListener { .. })
            ));
            Ok(())
        })
    })
}

#[test]
fn dropped_futures_lose_no_connection_completion_or_buffer() -> Outcome {
    const MESSAGES: u8 = 100;
    on_any_net(|net| {
        let mut listener = net.listen()?;
        let mut client = net.knock(listener.local_addr())?;
        run(async {
            let mut server = loop {
                if let Some(server) = once(listener.accept_async()).await {
                    break server?;
                }
                once(client.establish_async()).await.transpose()?;
                sleep(Duration::from_millis(1)).await;
            };
            let mut pool = server.pd().create_pool(1, 64)?;
            for number in 0..MESSAGES {
                server
                    .receiver()
                    .recv(number.into(), filled(&mut pool, b""))?;
                assert!(once(server.wait_async()).await.is_none());
                assert_eq!(pool.available(), 0, "the card still holds the buffer");
                client.sender().send_inline(0, &[number])?;
                let done = loop {
                    match once(server.wait_async()).await {
                        Some(done) => break done?,
                        None => sleep(Duration::from_millis(1)).await,
                    }
                };
                assert_eq!((done.id(), done.data()), (number.into(), &[number][..]));
            }
            Ok(())
        })
    })
}

#[test]
fn a_route_and_the_acceptance_of_a_request_are_awaited() -> Outcome {
    on_any_net(|net| {
        let (mut listener, options) = (net.listen()?, net.client_options());
        let (address, terms) = (
            listener.local_addr(),
            net.server_options().private_data(b"welcome"),
        );
        let (mut server, mut client) = run(async {
            let mut client = cm::Route::resolve_async(address, &options)
                .await?
                .prepare(&options)?;
            let accept = async { listener.request_async().await?.accept_async(&terms).await };
            let (server, ()) = tokio::try_join!(accept, client.establish_async())?;
            Ok((server, client))
        })?;
        assert!(client.private_data().starts_with(b"welcome"));
        deliver(&mut client, &mut server, b"awaited")
    })
}

#[test]
fn a_dropped_acceptance_turns_the_peer_away() -> Outcome {
    on_any_net(|net| {
        let (mut listener, options) = (net.listen()?, net.server_options());
        for has_replied in [false, true] {
            let mut client = net.knock(listener.local_addr())?;
            let accept = listener.request_timeout(PATIENCE)?.accept_async(&options);
            match has_replied {
                // The client has yet to confirm, so one poll cannot finish it.
                true => assert!(run(async { Ok(once(accept).await) })?.is_none()),
                false => drop(accept),
            }
            let ended = client
                .establish()
                .and_then(|()| client.wait_timeout(PATIENCE));
            match ended {
                Err(Error::Rejected { .. }) => assert!(!has_replied),
                Err(Error::Disconnected { .. }) => assert!(has_replied),
                other => panic!("{has_replied}: {other:?}"),
            }
        }
        Ok(())
    })
}

#[test]
fn a_dropped_search_or_connect_leaves_nothing_behind() -> Outcome {
    on_embedded_card(|rig| {
        let net = Net::ipv4(rig)?;
        let mut listener = net.listen()?;
        // A source port that is still bound would fail the next try.
        let mut options = net.client_options();
        options.source = Some((net.client_ip, 40_000).into());
        let (address, fabric) = (listener.local_addr(), rig.a.card().fabric());
        let before = fabric.live_objects();
        run(async {
            drop(cm::Route::resolve_async(address, &options));
            // The software card resolves at once, so the first poll gives the route.
            once(cm::Route::resolve_async(address, &options))
                .await
                .transpose()?;
            assert_eq!(fabric.live_objects(), before);
            assert!(
                listener.try_request()?.is_none(),
                "a search asks the peer nothing"
            );

            let request = tokio::select! {
                request = listener.request_async() => request?,
                early = cm::connect_async(address, &options) => anyhow::bail!("{early:?}"),
            };
            let late = request.accept_async(&net.server_options()).await;
            assert!(matches!(late, Err(Error::Disconnected { .. })), "{late:?}");
            cm::Route::resolve_async(address, &options).await?;
            Ok(())
        })
    })
}

#[test]
fn an_idle_wait_is_not_polled_in_a_loop() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        // An event that was left unread would keep a descriptor readable.
        deliver(&mut client, &mut server, b"first")?;
        let mut polls = 0;
        run(async {
            let mut waiting = pin!(server.wait_async());
            let counted = poll_fn(|context| {
                polls += 1;
                waiting.as_mut().poll(context)
            });
            assert!(timeout(Duration::from_millis(450), counted).await.is_err());
            Ok(())
        })?;
        assert!(polls <= 3, "{polls}");
        Ok(())
    })
}

#[test]
fn links_lookups_and_joins_are_awaited() -> Outcome {
    on_any_net(|net| {
        let (server, client) = net.pair()?;
        let mut link = server.into_parts().link;
        let service = super::datagrams::datagram_end(net.server)?;
        let (qp, options) = (service.qp.handle(), net.client_options());
        let mut listener = cm::DatagramListener::bind((net.server_ip, 0), &net.server_options())?;
        let (address, local) = (listener.local_addr(), net.server_ip);
        run(async {
            assert!(once(link.wait_event_async()).await.is_none());
            drop(client);
            assert_eq!(link.wait_event_async().await, Ok(cm::Event::Disconnected));
            let peer = link.peer_addr();
            assert_eq!(
                link.wait_event_async().await,
                Err(Error::Disconnected { peer })
            );

            let answer = async { listener.request_async().await?.answer(&qp, b"") };
            let ((), target) = tokio::try_join!(answer, cm::lookup_async(address, &options))?;
            assert_eq!(target.qp(), qp.number());

            let member = cm::Membership::join_async([239, 1, 2, 3].into(), local, &qp).await?;
            assert!(member.target().is_some());
            Ok(())
        })
    })
}

#[test]
fn a_connection_is_awaited_in_one_runtime_after_another() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = net.pair()?;
        let mut pool = server.pd().create_pool(1, 64)?;
        for round in 0..3 {
            server.receiver().recv(1, filled(&mut pool, b""))?;
            run(async {
                assert!(once(server.wait_async()).await.is_none());
                client.sender().send_inline(2, &[round])?;
                assert_eq!(server.wait_async().await?.data(), [round]);
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
#[allow(unsafe_code)]
fn the_user_can_register_a_descriptor_that_is_awaited_too() -> Outcome {
    use std::os::fd::AsRawFd;
    use tokio::io::{Interest, unix::AsyncFd};
    on_any_net(|net| {
        let (mut server, client) = net.pair()?;
        run(async {
            assert!(once(server.wait_async()).await.is_none());
            let fd = server.as_fd().as_raw_fd();
            // SAFETY: `server` outlives this block, and keeps the descriptor open.
            let theirs = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
            assert!(once(server.wait_async()).await.is_none());
            drop(client);
            theirs.readable().await?.retain_ready();
            let ended = server.wait_async().await;
            assert!(matches!(ended, Err(Error::Disconnected { .. })));
            Ok(())
        })
    })
}
