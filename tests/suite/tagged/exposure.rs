//! What a peer can reach of a long message's memory, and for how long.

use mlx5_direct::sim::{Profile, Quirks};
use mlx5_direct::tagged::{EXACT, Event, TagError, TagRefusal};
use mlx5_direct::{Access, Cause, RemoteSlice, RendezvousHeader, TagHeader, TagOpcode};

use super::foreign::{FOREIGN, Stranger};
use super::{BIG, EAGER_LIMIT, HUB, LONG, Star, in_each_mode, options, stepped};
use crate::harness::{Outcome, Rig, filled, pattern};

/// Where the message lies in its buffer.
const OFFSET: usize = 100;
/// What a reader's buffer holds before its read.
const UNTOUCHED: u8 = 0xee;

/// A long send of the hub's, whose request a stranger has.
struct Offer {
    to: Stranger,
    request: Vec<u8>,
    source: RendezvousHeader,
}

impl Offer {
    fn new(star: &mut Star, rig: &Rig) -> anyhow::Result<Self> {
        let mut to = Stranger::new(star, rig, FOREIGN)?;
        let part = filled(&mut star[HUB].pool, &pattern(1, BIG)).part(OFFSET..OFFSET + LONG)?;
        star[HUB].endpoint.send(1, to.peer, 0, part)?;
        let request = to.message(star);
        let source = RendezvousHeader::parse(&request[TagHeader::BYTES..])?.0;
        Ok(Self {
            to,
            request,
            source,
        })
    }

    /// `len` bytes from `offset` on, under the message's key.
    fn at(&self, offset: i64, len: usize) -> RemoteSlice {
        let address = self.source.address.wrapping_add_signed(offset);
        RemoteSlice::new(address, len as u64, self.source.key)
    }

    fn finish(&mut self) -> Outcome {
        self.request[0] = TagOpcode::Finished as u8;
        self.to.send(&self.request)
    }
}

/// The bytes that a read gives. One that fails must have been refused, and have written nothing.
#[track_caller]
fn read(star: &mut Star, reader: &mut Stranger, from: RemoteSlice) -> Option<Vec<u8>> {
    let blank = vec![UNTOUCHED; from.len() as usize];
    let target = filled(&mut reader.end.pool, &blank);
    reader.end.qp.sender().read(3, target, from).expect("room");
    let done = star.until(|_| reader.end.cq.poll().filter(|done| done.id() == 3));
    let cause = done.status().err().map(|failure| failure.cause);
    let mut target = done.into_buffer().expect("a buffer");
    target.set_len(blank.len()).expect("its own length");
    if cause.is_some() {
        assert_eq!(
            (cause, &target[..]),
            (Some(Cause::RemoteAccess), &blank[..])
        );
    }
    cause.is_none().then(|| target.to_vec())
}

/// Runs `test` on any card in both modes, and then under each quirk and all of them.
fn everywhere(test: impl Fn(&mut Star, &Rig) -> Outcome) -> Outcome {
    in_each_mode(options(), 0, &test)?;
    (Quirks::all().iter().chain([Quirks::all()])).try_for_each(|quirks| {
        stepped(0, Profile::infiniband().quirks(quirks), options(), 0, &test)
    })
}

#[test]
fn a_peer_reads_its_message_and_not_a_byte_beside_it() -> Outcome {
    everywhere(|star, rig| {
        for (offset, len) in [(-1, 1), (LONG as i64, 1), (0, LONG + 1)] {
            let mut offer = Offer::new(star, rig)?;
            let (whole, beside) = (offer.at(0, LONG), offer.at(offset, len));
            let message = pattern(1, BIG)[OFFSET..][..LONG].to_vec();
            assert_eq!(read(star, &mut offer.to, whole), Some(message));
            assert_eq!(read(star, &mut offer.to, beside), None);
            star[HUB].endpoint.remove_peer(offer.to.peer)?;
            assert!(star.sent(HUB, 1).status().is_err());
        }
        Ok(())
    })
}

#[test]
fn a_peer_cannot_write_a_source_that_others_may() -> Outcome {
    in_each_mode(options(), 0, |star, rig| {
        let mut to = Stranger::new(star, rig, FOREIGN)?;
        let region = rig.a.pd.create_region(LONG, Access::REMOTE_WRITE)?;
        star[HUB]
            .endpoint
            .send(1, to.peer, 0, region.clone().part(..)?)?;
        let source = RendezvousHeader::parse(&to.message(star)[TagHeader::BYTES..])?.0;
        assert_ne!(source.key, region.remote().key());
        to.end.qp.sender().write_inline(3, b"x", source.remote())?;
        let done = star.until(|_| to.end.cq.poll().filter(|done| done.id() == 3));
        let mut first = [1];
        region.read_at(0, &mut first)?;
        assert_eq!((done.is_ok(), first), (false, [0]));
        Ok(())
    })
}

#[test]
fn the_key_is_dead_after_the_fin() -> Outcome {
    everywhere(|star, rig| {
        let mut offer = Offer::new(star, rig)?;
        offer.finish()?;
        let sent = star.sent(HUB, 1);
        assert_eq!(sent.status(), Ok(()));
        let old = offer.at(0, LONG);
        assert_eq!(read(star, &mut offer.to, old), None);
        Ok(())
    })
}

#[test]
fn the_key_is_dead_on_every_connection_once_its_peer_has_failed() -> Outcome {
    everywhere(|star, rig| {
        let offer = Offer::new(star, rig)?;
        let mut again = Stranger::new(star, rig, FOREIGN)?;
        star[HUB].endpoint.disconnect(offer.to.peer)?;
        let sent = star.sent(HUB, 1);
        assert!(matches!(sent.status(), Err(TagError::PeerFailed(_))));
        assert_eq!(read(star, &mut again, offer.at(0, LONG)), None);
        Ok(())
    })
}

#[test]
fn the_key_is_dead_once_the_endpoint_is_dropped() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 0, |star, rig| {
        let _offer = Offer::new(star, rig)?;
        assert_eq!(rig.a.card().live_objects().windows, 32);
        star.nodes.clear();
        assert_eq!(rig.a.card().live_objects().windows, 0);
        Ok(())
    })
}

#[test]
fn an_old_key_stays_dead_when_its_tag_comes_round() -> Outcome {
    stepped(
        0,
        Profile::infiniband(),
        options().windows(1),
        0,
        |star, rig| {
            let mut offer = Offer::new(star, rig)?;
            let old = offer.at(0, LONG);
            for _ in 0..255 {
                offer.finish()?;
                let buffer = star.sent(HUB, 1).into_buffer().expect("a buffer");
                (star[HUB].endpoint).send(
                    1,
                    offer.to.peer,
                    0,
                    buffer.part(OFFSET..OFFSET + LONG)?,
                )?;
                offer.request = offer.to.message(star);
            }
            let new = RendezvousHeader::parse(&offer.request[TagHeader::BYTES..])?.0;
            assert_eq!(new.key, old.key());
            assert_eq!(read(star, &mut offer.to, old), None);
            Ok(())
        },
    )
}

#[test]
fn a_send_that_has_had_its_fin_succeeds_although_its_unbind_is_flushed() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 0, |star, rig| {
        let mut offer = Offer::new(star, rig)?;
        let mut again = Stranger::new(star, rig, FOREIGN)?;
        offer.finish()?;
        star.run_card();
        assert!(star[HUB].endpoint.poll().is_none());
        star[HUB].endpoint.disconnect(offer.to.peer)?;
        assert_eq!(star.sent(HUB, 1).status(), Ok(()));
        assert_eq!(read(star, &mut again, offer.at(0, LONG)), None);
        Ok(())
    })
}

#[test]
fn a_source_is_kept_until_the_kernel_has_destroyed_its_window() -> Outcome {
    stepped(0, Profile::infiniband(), options(), 0, |star, rig| {
        let offer = Offer::new(star, rig)?;
        star[HUB].endpoint.disconnect(offer.to.peer)?;
        star.run_card();
        rig.a.card().fabric().fail_command(1, libc::ENOMEM);
        assert!(star[HUB].endpoint.poll().is_none());
        assert_eq!(rig.a.card().live_objects().windows, 32);
        star[HUB].endpoint.check_health()?;
        assert!(matches!(star[HUB].endpoint.poll(), Some(Event::Sent(_))));
        assert_eq!(rig.a.card().live_objects().windows, 31);
        Ok(())
    })
}

#[test]
fn more_long_messages_than_windows_can_be_received_last_first() -> Outcome {
    in_each_mode(options().windows(2), 1, |star, _| {
        (0..100).for_each(|id| star[1].send(id, id, LONG));
        star.until_waiting(HUB, 100);
        for id in (0..100).rev() {
            star[HUB].recv(id, id, EXACT, BIG);
            drop(star.expect(HUB, id, id, LONG));
            assert_eq!(star.sent(1, id).status(), Ok(()));
        }
        Ok(())
    })
}

#[test]
fn a_long_send_that_can_get_no_window_is_refused_and_loses_nothing() -> Outcome {
    stepped(
        0,
        Profile::infiniband(),
        options().windows(0),
        1,
        |star, rig| {
            let (peer, source) = (
                star[1].peers[0],
                filled(&mut star[1].pool, &pattern(1, LONG)),
            );
            rig.b.card().fabric().fail_command(1, libc::ENOMEM);
            let refused = star[1].endpoint.send(1, peer, 0, source).unwrap_err();
            let (len, limit) = (LONG, EAGER_LIMIT as u32);
            assert_eq!(refused.reason, TagRefusal::NotReadable { len, limit });
            star[1].endpoint.send(1, peer, 0, refused.buffer)?;
            star[HUB].recv(2, 0, EXACT, BIG);
            drop((star.expect(HUB, 2, 1, LONG), star.sent(1, 1)));
            // The window serves the next send too.
            star.check_link(1);
            assert_eq!(rig.b.card().live_objects().windows, 1);
            Ok(())
        },
    )
}
