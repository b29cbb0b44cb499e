//! Tag endpoints whose peers are connected by address.

use std::time::Duration;

use mlx5_direct::cm::{Event, TagLink};
use mlx5_direct::sim::{Defect, Fault};
use mlx5_direct::tagged::{
    self, EXACT, PeerFault, TagCompletion, TagEndpoint, TagError, TagMode, TagOptions,
};
use mlx5_direct::{Error, Pool};

use super::*;
use crate::harness::{filled, on_embedded_card, pattern};

const LARGE: usize = 20_000;

struct Side {
    endpoint: TagEndpoint,
    link: TagLink,
    pool: Pool,
}

/// An endpoint with room for one peer, so that one left behind by a failure would show.
fn endpoint(host: &Host, eager_limit: u32) -> Result<TagEndpoint> {
    Ok(host
        .pd
        .create_tag_endpoint(&TagOptions::default().peers(1).eager_limit(eager_limit))?)
}

fn pair(net: &Net<'_>) -> Result<[Side; 2]> {
    pair_from(
        net,
        endpoint(net.server, 4096)?,
        endpoint(net.client, 2048)?,
    )
}

fn pair_from(net: &Net<'_>, mut server: TagEndpoint, mut client: TagEndpoint) -> Result<[Side; 2]> {
    let mut listener = net.listen()?;
    let address = listener.local_addr();
    let (answer, request) = (
        net.server_options().private_data("rank 0"),
        net.client_options().private_data("rank 1"),
    );
    let (accepted, connected) = both(
        || {
            listener
                .request_timeout(PATIENCE)?
                .accept_tagged(&mut server, &answer)
        },
        || cm::connect_tagged(address, &mut client, &request),
    );
    let connected = connected?;
    let side = |endpoint: TagEndpoint, link| {
        anyhow::Ok(Side {
            pool: endpoint.protection_domain().create_pool(4, LARGE)?,
            endpoint,
            link,
        })
    };
    Ok([side(server, accepted?)?, side(client, connected)?])
}

/// Sends `message` to a receive that was posted first, and returns that receive.
fn pass(from: &mut Side, to: &mut Side, message: &[u8]) -> Result<TagCompletion> {
    to.endpoint
        .recv(1, 0x7a6, EXACT, filled(&mut to.pool, b""))?;
    from.endpoint
        .send(2, from.link.peer(), 0x7a6, filled(&mut from.pool, message))?;
    let (sent, received) = both(
        || from.endpoint.wait_timeout(PATIENCE),
        || to.endpoint.wait_timeout(PATIENCE),
    );
    sent?.into_result()?.status()?;
    Ok(received?.into_result()?)
}

/// Passes `message` until the card has matched one, which may lose the race with its tag at first.
fn pass_matched_by_card(from: &mut Side, to: &mut Side, message: &[u8]) -> Result<TagCompletion> {
    let before = to.endpoint.statistics().card_matches;
    for _ in 0..100 {
        let received = pass(from, to, message)?;
        if to.endpoint.statistics().card_matches > before {
            return Ok(received);
        }
    }
    anyhow::bail!("the card matched none of 100 messages")
}

#[test]
fn eager_and_rendezvous_messages_pass_both_ways() -> Outcome {
    on_any_net(|net| {
        let [mut server, mut client] = pair(net)?;
        assert_eq!(
            (
                &server.link.private_data()[..7],
                &client.link.private_data()[..7]
            ),
            (&b"rank 1\0"[..], &b"rank 0\0"[..])
        );
        for side in [&server, &client] {
            assert_eq!(side.endpoint.eager_limit(side.link.peer())?, 2048);
        }
        let pass = if server.endpoint.mode() == TagMode::Software {
            pass
        } else {
            pass_matched_by_card
        };
        for len in [100, LARGE] {
            let message = pattern(len as u64, len);
            assert_eq!(pass(&mut server, &mut client, &message)?.data(), message);
            assert_eq!(pass(&mut client, &mut server, &message)?.data(), message);
        }
        Ok(())
    })
}

#[test]
fn it_is_the_card_that_fetches_a_rendezvous_in_both_directions() -> Outcome {
    on_embedded_card(|rig| {
        let [mut server, mut client] = pair(&Net::ipv4(rig)?)?;
        // The defect spares the reads that software posts.
        for host in [&rig.a, &rig.b] {
            host.card()
                .inject(Fault::Break(Defect::CorruptRendezvous))?;
        }
        let message = pattern(1, LARGE);
        assert_ne!(
            pass_matched_by_card(&mut server, &mut client, &message)?.data(),
            message
        );
        assert_ne!(
            pass_matched_by_card(&mut client, &mut server, &message)?.data(),
            message
        );
        Ok(())
    })
}

#[test]
fn a_disconnect_fails_the_pending_sends_and_keeps_what_has_arrived() -> Outcome {
    on_any_net(|net| {
        let [mut server, mut client] = pair(net)?;
        client.endpoint.send(
            1,
            client.link.peer(),
            5,
            filled(&mut client.pool, b"last words"),
        )?;
        client
            .endpoint
            .wait_timeout(PATIENCE)?
            .into_result()?
            .status()?;
        server.endpoint.send(
            2,
            server.link.peer(),
            6,
            filled(&mut server.pool, &pattern(0, LARGE)),
        )?;
        client.link.disconnect(&mut client.endpoint)?;

        let Side {
            mut endpoint,
            mut link,
            mut pool,
        } = server;
        when_readable(&mut link, |_| Ok(Some(())))?;
        assert_eq!(link.next_event(&mut endpoint)?, Some(Event::Disconnected));
        let failed = endpoint.wait_timeout(PATIENCE)?.into_result().unwrap_err();
        assert_eq!(failed, TagError::PeerFailed(PeerFault::Disconnected));
        assert!(matches!(
            endpoint.wait_timeout(PATIENCE)?,
            tagged::Event::PeerFailed(..)
        ));
        assert_eq!(pool.available(), 4);
        endpoint.recv(3, 5, EXACT, filled(&mut pool, b""))?;
        assert_eq!(
            endpoint.wait_timeout(PATIENCE)?.into_result()?.data(),
            b"last words"
        );
        Ok(())
    })
}

#[test]
fn a_peer_that_is_no_tag_endpoint_is_refused_and_leaves_nothing_behind() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = (endpoint(net.server, 4096)?, endpoint(net.client, 4096)?);
        let mut listener = net.listen()?;
        let address = listener.local_addr();
        let mut plain = net.knock(address)?;
        let error = listener
            .request_timeout(PATIENCE)?
            .accept_tagged(&mut server, &net.server_options())
            .unwrap_err();
        assert!(
            error.to_string().contains("not those of a tag endpoint"),
            "{error}"
        );
        assert!(matches!(plain.establish(), Err(Error::Rejected { .. })));

        let (plain, connected) = both(
            || listener.accept(),
            || cm::connect_tagged(address, &mut client, &net.client_options()),
        );
        assert!(matches!(connected, Err(Error::InvalidArgument { .. })));
        // While it lives, the kernel takes a request from the same QP number for a stale one.
        drop(plain);
        let wordy = net
            .client_options()
            .private_data([0; cm::MAX_REQUEST_DATA - cm::TAG_DATA + 1]);
        assert!(matches!(
            cm::connect_tagged(address, &mut client, &wordy),
            Err(Error::OverLimit {
                field: "private data",
                ..
            })
        ));
        pair_from(net, server, client).map(drop)
    })
}

#[test]
fn a_link_that_is_dropped_in_its_handshake_frees_its_peers_place() -> Outcome {
    on_any_net(|net| {
        let (mut server, mut client) = (endpoint(net.server, 4096)?, endpoint(net.client, 4096)?);
        let mut listener = net.listen()?;
        let options = net.client_options();
        let route = cm::Route::resolve(listener.local_addr(), &options)?;
        let connecting = route.start_tagged(&mut client, &options)?;
        let request = listener.request_timeout(PATIENCE)?;
        drop(request.start_tagged(&mut server, &net.server_options())?);
        drop(connecting);
        pair_from(net, server, client).map(drop)
    })
}

#[test]
fn a_link_that_is_dropped_later_ends_its_peer() -> Outcome {
    on_any_net(|net| {
        let [mut server, _client] = pair(net)?;
        drop(server.link);
        let event = server.endpoint.wait_timeout(PATIENCE)?;
        assert!(matches!(
            event,
            tagged::Event::PeerFailed(_, PeerFault::Disconnected)
        ));
        Ok(())
    })
}

#[test]
fn a_wait_finds_a_peer_that_died_before_its_first_message() -> Outcome {
    for survivor in [0, 1] {
        on_any_net(|net| {
            let options = TagOptions::default()
                .peers(1)
                .keepalive(Some(Duration::from_millis(10)));
            let [server, client] =
                [net.server, net.client].map(|host| host.pd.create_tag_endpoint(&options));
            let mut sides = pair_from(net, server?, client?)?;
            sides.swap(0, survivor);
            let [mut ours, theirs] = sides;
            let buffer = ours.pool.take().expect("a free buffer");
            ours.endpoint.recv(1, 0, tagged::ANY, buffer)?;
            // The tests leave a live peer alone.
            let idle = ours.endpoint.wait_timeout(Duration::from_millis(50));
            assert!(matches!(idle, Err(Error::TimedOut { .. })), "{idle:?}");

            drop(theirs.endpoint);
            let event = ours.endpoint.wait_timeout(PATIENCE)?;
            assert!(matches!(event, tagged::Event::PeerFailed(..)), "{event:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_link_does_not_keep_a_dropped_endpoints_source_readable() -> Outcome {
    on_any_net(|net| {
        let [mut server, mut client] = pair(net)?;
        let source = filled(&mut client.pool, &[b'A'; LARGE]);
        client.endpoint.send(1, client.link.peer(), 7, source)?;
        // It comes behind the request.
        drop(pass(&mut client, &mut server, b"")?);
        drop(client.endpoint);
        let _reused = [(); 4].map(|()| filled(&mut client.pool, &[b'X'; LARGE]));
        let target = filled(&mut server.pool, b"");
        server.endpoint.recv(2, 7, EXACT, target)?;
        let received = server.endpoint.wait_timeout(PATIENCE)?.into_result();
        assert!(matches!(received, Err(TagError::PeerFailed(_))));
        Ok(())
    })
}

#[test]
fn tasks_connect_send_and_close() -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    on_any_net(|net| {
        let (mut server, mut client) = (endpoint(net.server, 4096)?, endpoint(net.client, 4096)?);
        let mut listener = net.listen()?;
        let (address, mut pool) = (listener.local_addr(), net.server.pd.create_pool(1, 8)?);
        let sending = async {
            let options = net.client_options();
            let mut link = cm::connect_tagged_async(address, &mut client, &options).await?;
            (0..100u64).try_for_each(|tag| client.inject(link.peer(), tag, b"order"))?;
            anyhow::Ok(link.close_async(&mut client).await?)
        };
        let serving = async {
            let (request, options) = (listener.request_async().await?, net.server_options());
            let mut link = request.accept_tagged_async(&mut server, &options).await?;
            tokio::select! {
                event = server.wait_async() => panic!("{event:?}"),
                () = link.ready_async() => {}
            }
            assert_eq!(link.next_event(&mut server)?, Some(Event::Disconnected));
            anyhow::Ok(link.peer())
        };
        let (sent, peer) = runtime.block_on(async { tokio::join!(sending, serving) });
        let peer = sent.and(peer)?;
        assert!(matches!(server.wait()?, tagged::Event::PeerFailed(..)));
        for tag in 0..100 {
            server.recv_from(tag, peer, tag, EXACT, filled(&mut pool, b""))?;
            assert_eq!(server.wait()?.into_result()?.data(), b"order");
        }
        Ok(())
    })
}
