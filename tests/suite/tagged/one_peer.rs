//! Receives that name their sender.

use mlx5_direct::sim::Profile;
use mlx5_direct::tagged::{ANY, EXACT, PeerFault, ReceiveHandle, TagError, TagRefusal};

use super::{BIG, HUB, LONG, Star, in_each_mode, options, stepped};
use crate::harness::{Outcome, filled};

fn recv_from(
    star: &mut Star,
    id: u64,
    spoke: usize,
    (tag, mask): (u64, u64),
) -> Result<ReceiveHandle, TagRefusal> {
    let hub = &mut star[HUB];
    let (peer, target) = (hub.peers[spoke - 1], filled(&mut hub.pool, &[]));
    (hub.endpoint.recv_from(id, peer, tag, mask, target)).map_err(|refused| refused.reason)
}

#[test]
fn it_passes_over_the_waiting_messages_of_others() -> Outcome {
    in_each_mode(options(), 2, |star, _| {
        let messages = [(1, 5, 8), (2, 4, LONG), (1, 4, 9), (2, 5, 10), (2, 6, 11)];
        for (id, (spoke, tag, len)) in (0..).zip(messages) {
            star[spoke].send(id, tag, len);
            star.until_waiting(HUB, id as u32 + 1);
        }
        let wanted = [(2, 5, EXACT, 3), (2, 2, 2, 4), (2, 0, ANY, 1), (1, 4, 5, 2)];
        for (spoke, tag, mask, id) in wanted {
            let peer = star[HUB].peers[spoke - 1];
            let seen = star[HUB].endpoint.probe_from(peer, tag, mask);
            recv_from(star, 9, spoke, (tag, mask))?;
            let done = star.expect(HUB, 9, id, messages[id as usize].2);
            assert_eq!(done.envelope(), seen);
        }
        let second = star[HUB].peers[1];
        assert_eq!(star[HUB].endpoint.probe_from(second, 0, ANY), None);
        Ok(())
    })
}

#[test]
fn it_keeps_its_turn_among_receives_from_anyone() -> Outcome {
    in_each_mode(options(), 2, |star, _| {
        recv_from(star, 1, 2, (5, EXACT))?;
        (2..=3).for_each(|id| _ = star[HUB].recv(id, 5, EXACT, BIG));
        for (spoke, receive) in [(1, 2), (2, 1), (2, 3)] {
            star[spoke].send(receive, 5, 8);
            drop(star.expect(HUB, receive, receive, 8));
        }
        Ok(())
    })
}

#[test]
fn it_takes_a_peers_last_message_and_then_fails_with_that_peer() -> Outcome {
    for options in [options(), options().list_size(0)] {
        stepped(0, Profile::infiniband(), options, 1, |star, _| {
            let peer = star[HUB].peers[0];
            (1..=2).try_for_each(|id| recv_from(star, id, 1, (5, EXACT)).map(drop))?;
            (5..=6).for_each(|tag| star[1].send(tag, tag, 8));
            star.run_card();
            star[HUB].endpoint.disconnect(peer)?;
            drop(star.expect(HUB, 1, 5, 8));
            let failed = star.received(HUB, 2);
            let ended = TagError::PeerFailed(PeerFault::Disconnected);
            assert_eq!(failed.status(), Err(ended));
            assert!(failed.into_buffer().is_some());
            assert_eq!(star.fault(HUB, peer), PeerFault::Disconnected);

            recv_from(star, 3, 1, (0, ANY))?;
            drop(star.expect(HUB, 3, 6, 8));
            assert_eq!(recv_from(star, 4, 1, (0, ANY)), Err(TagRefusal::PeerFailed));
            star[HUB].endpoint.remove_peer(peer)?;
            let refusal = recv_from(star, 5, 1, (0, ANY));
            assert_eq!(refusal, Err(TagRefusal::UnknownPeer));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn it_finds_that_its_peer_has_died_without_a_word() -> Outcome {
    in_each_mode(options(), 1, |star, _| {
        recv_from(star, 1, 1, (0, ANY))?;
        star.nodes.pop();
        let status = star.received(HUB, 1).status();
        assert!(matches!(status, Err(TagError::PeerFailed(_))));
        Ok(())
    })
}
