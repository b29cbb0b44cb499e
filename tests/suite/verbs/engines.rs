//! What a storage engine asks of buffers: indices, slices, several cards, and `Bytes`.

use std::iter::from_fn;

use bytes::Bytes;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Held, PoolOptions, Refusal};

use crate::harness::{Outcome, expect, filled, on_any_card, on_fabric, pattern};

#[test]
fn a_pools_extent_holds_its_buffers_in_the_order_of_their_indices() -> Outcome {
    on_any_card(|rig| {
        let options = PoolOptions::new(5, 100).alignment(512);
        let mut pool = rig.a.pd.create_pool_in(vec![0; 4000], &options)?;
        let (extent, buffers): (_, Vec<_>) = (pool.extent(), from_fn(|| pool.take()).collect());
        assert_eq!(extent.len(), 5 * 512);
        for (index, buffer) in buffers.into_iter().enumerate() {
            assert_eq!(buffer.as_ptr().addr(), extent.addr().get() + index * 512);
            assert_eq!((buffer.index(), buffer.freeze().index()), (index, index));
        }
        Ok(())
    })
}

#[test]
fn a_frozen_buffer_loses_its_header_and_fans_out() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let mut pool = rig.a.pd.create_pool(1, 64)?;
        let message = filled(&mut pool, b"head:body.").freeze();
        let body = message.slice(5..)?.slice(..4)?;
        assert!(message.slice(..11).is_err() && body.slice(1..5).is_err());
        drop(message);
        assert_eq!(body.bytes(), b"body");
        for (id, copy) in [(1, body.clone()), (2, body)] {
            assert_eq!(pool.available(), 0);
            b.post_receive(id);
            a.qp.sender().send(id, copy)?;
            assert_eq!(expect(&mut b.cq, id).data(), b"body");
            let held = expect(&mut a.cq, id).into_memory();
            assert!(matches!(held, Some(Held::Frozen(all)) if &*all == b"head:body."));
        }
        assert_eq!(pool.available(), 1);
        Ok(())
    })
}

#[test]
fn one_pool_sends_and_receives_on_two_cards() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let mut pool = rig.a.pd.create_pool(2, 256)?;
        let on_b = pool.register_in(&rig.b.pd)?;
        // The short one arrives in its CQE.
        for message in [pattern(1, 200), pattern(2, 8)] {
            let landing = filled(&mut pool, b"").part(..)?;
            b.qp.receiver().recv(1, on_b.apply(landing)?)?;
            a.qp.sender().send(2, filled(&mut pool, &message))?;
            expect(&mut a.cq, 2).status()?;
            let received = expect(&mut b.cq, 1).into_buffer().expect("a buffer");
            assert_eq!((&received[..], received.domain()), (&*message, &rig.a.pd));

            a.post_receive(3);
            b.qp.sender()
                .send(4, on_b.apply(received.freeze().part(..)?)?)?;
            assert_eq!(expect(&mut a.cq, 3).data(), message);
            expect(&mut b.cq, 4).status()?;
        }
        let foreign = on_b.apply(filled(&mut a.pool, b"x").part(..)?);
        assert_eq!(foreign.unwrap_err().reason, Refusal::OtherPool);
        Ok(())
    })
}

#[test]
fn a_further_registration_is_made_once_and_goes_with_the_last_buffer() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let pinned = || [&rig.a, &rig.b].map(|host| host.card().pinned_bytes());
        let before = pinned();
        let mut pool = rig.a.pd.create_pool(1, 1 << 16)?;
        for domain in [&rig.b.pd, &rig.a.pd, &rig.b.pd] {
            pool.register_in(domain)?;
        }
        let buffer = pool.take();
        drop(pool);
        assert_eq!(pinned(), before.map(|bytes| bytes + (1 << 16)));
        drop(buffer);
        assert_eq!(pinned(), before);
        Ok(())
    })
}

#[test]
fn received_data_becomes_bytes_and_is_posted_again_with_no_copy() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let (key, message) = (b.pool.key(), pattern(3, 100));
        b.post_receive(1);
        a.qp.sender().send(2, filled(&mut a.pool, &message))?;
        expect(&mut a.cq, 2).status()?;
        let buffer = expect(&mut b.cq, 1).into_buffer().expect("a buffer");
        let start = buffer.as_ptr();
        let tail = Bytes::from(buffer).slice(40..);
        assert_eq!(tail.as_ptr(), start.wrapping_add(40));

        let part = key.find(&tail).expect("it lies in the pool");
        assert_eq!(Bytes::from(part.clone()).as_ptr(), tail.as_ptr());
        let unfrozen = filled(&mut b.pool, b"still writable");
        for elsewhere in [&tail[..0], &message[40..], &unfrozen] {
            assert!(key.find(elsewhere).is_none());
        }
        assert!(a.pool.key().find(&tail).is_none());
        drop((tail, unfrozen));

        a.post_receive(3);
        b.qp.sender().send(4, part)?;
        assert_eq!(expect(&mut a.cq, 3).data(), &message[40..]);
        expect(&mut b.cq, 4).status()?;
        assert_eq!(b.pool.available(), b.pool.count());
        Ok(())
    })
}
