//! Against `tests/peers/tag_peer.c`, whose path is in `MLX5_TEST_TAG_PEER`.

use anyhow::{Context, ensure};
use mlx5_direct::tagged::{ANY, EXACT, PeerAddress, PeerTerms};
use mlx5_direct::{ConnectOptions, Mtu, Psn};

use super::{HUB, Star, options};
use crate::harness::{Outcome, filled};
use crate::libibverbs_peer::Peer;

const EAGER_LIMIT: usize = 4096;
const LONGEST: usize = 300_000;

/// Each size, to a receive that is posted first and to one that is not.
fn exchange(star: &mut Star, program: &mut Peer) -> Outcome {
    let sizes = [0, 8, 2000, EAGER_LIMIT, EAGER_LIMIT + 1, LONGEST];
    let cases = sizes
        .into_iter()
        .flat_map(|len| [(len, true), (len, false)]);
    for (tag, (len, expected)) in (0x0102_0304_0506_0700u64..).zip(cases) {
        let (peer, long) = (star[HUB].peers[0], len > EAGER_LIMIT);
        if expected {
            program.expect(&format!("post {tag} {EXACT} {LONGEST}"), "ok")?;
        }
        let source = filled(&mut star[HUB].pool, &Peer::payload(tag, len));
        star[HUB].endpoint.send(1, peer, tag, source)?;
        let how = if expected { "matched" } else { "unexpected" };
        program.expect("next", &format!("{how} {tag} {len}"))?;
        let sent = star.sent(HUB, 1);
        sent.status()?;

        let send = format!("{} {tag} {len}", if long { "rendezvous" } else { "eager" });
        if !expected {
            program.expect(&send, "ok")?;
            star.until_waiting(HUB, 1);
        }
        let target = sent.into_buffer().context("no buffer")?;
        star[HUB].endpoint.recv(2, 0, ANY, target)?;
        if expected {
            program.expect(&send, "ok")?;
        }
        let done = star.received(HUB, 2);
        done.status()?;
        ensure!(
            done.envelope()
                .is_some_and(|it| (it.peer, it.tag) == (peer, tag))
        );
        ensure!(
            done.data() == Peer::payload(tag, len),
            "wrong bytes from `{send}`"
        );
        if long {
            program.expect("next", &format!("fin {tag} {len}"))?;
        }
    }
    let by_card = if star[HUB].is_offloaded() {
        sizes.len()
    } else {
        0
    };
    ensure!(
        star[HUB].counts().card_matches == by_card as u64,
        "{:?}",
        star[HUB].counts()
    );
    Ok(())
}

#[test]
fn eager_and_rendezvous_messages_pass_both_ways() -> Outcome {
    let connection = ConnectOptions {
        psn: Some(Psn::new(0)),
        mtu: Mtu::from_bytes(1024),
        ..ConnectOptions::default()
    };
    let options = options()
        .eager_limit(EAGER_LIMIT as u32)
        .connection(connection);
    [127, 0].into_iter().try_for_each(|list_size| {
        Peer::beside(|rig, program| {
            let star = &mut Star::new(rig, &options.clone().list_size(list_size), 0)?;
            let hub = &mut star[HUB];
            ensure!(
                hub.is_offloaded() == (list_size != 0),
                "the card has no tag list"
            );
            hub.pool = (rig.a.pd).create_pool(2, LONGEST)?;
            let peer = hub.endpoint.create_peer()?;
            let local = hub.endpoint.address(peer)?;
            let [sending, receiving] = program.connect(&local.sending, local.receiving.qp)?;
            let remote = PeerAddress {
                sending,
                receiving,
                terms: PeerTerms::foreign(EAGER_LIMIT as u32),
            };
            hub.endpoint.connect(peer, &remote)?;
            hub.peers.push(peer);
            exchange(star, program)
        })
    })
}
