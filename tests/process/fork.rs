//! A child neither disturbs nor destroys what its parent has open.

use std::fmt::Debug;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::ensure;
use mlx5_direct::cm::{self, Listener, Options};
use mlx5_direct::ethernet::{Feed, FeedEvent, FeedOptions, FrameQueue, FrameQueueOptions};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::TagOptions;
use mlx5_direct::verbs::dc::DcPoolOptions;
use mlx5_direct::{Device, Error, Inline, QpOptions, QpState, Request, Wake};

use crate::harness::{
    ALL_ACCESS, Outcome, PATIENCE, expect, filled, is_readable, named_device, on_any_card, skip,
};
use crate::{alone, exchange, in_child};

fn refused<T: Debug>(result: Result<T, Error>) -> Outcome {
    ensure!(matches!(result, Err(Error::Forked { .. })), "{result:?}");
    Ok(())
}

/// Counts the writable mappings of a card's registers, but not the embedded card's own large one.
fn register_mappings() -> anyhow::Result<usize> {
    let len = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let maps = fs::read_to_string("/proc/self/maps")?;
    Ok((maps.lines())
        .filter(|line| line.contains("/uverbs") || line.contains("memfd:mlx5-sim"))
        .filter(|line| line.contains(" rw-s ") && len(line) <= Some(1 << 20))
        .count())
}

#[test]
fn what_a_child_posts_never_reaches_the_card() -> Outcome {
    let _turn = alone();
    on_any_card(|rig| {
        for blueflame in [true, false] {
            let (mut a, mut b) = rig.pair_with(&QpOptions::default().blueflame(blueflame))?;
            b.post_receive(7);
            assert!(register_mappings()? > 0);
            in_child(|| {
                a.qp.sender().send_inline(1, b"from the child")?;
                a.qp.sender().batch().send_inline(2, b"and again")?;
                let left = register_mappings()?;
                ensure!(left == 0, "the child has {left} register mappings");
                refused(a.cq.wait())
            })?;
            a.qp.sender().send_inline(3, b"from the parent")?;
            assert_eq!(expect(&mut b.cq, 7).data(), b"from the parent");
            drop(expect(&mut a.cq, 3));
            exchange(&mut a, &mut b, b"still in step")?;
        }
        Ok(())
    })
}

#[test]
fn a_child_that_drops_everything_destroys_nothing() -> Outcome {
    let _turn = alone();
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let region = rig.b.pd.create_region(4096, ALL_ACCESS)?;
        b.post_receive(7);
        let buffer = filled(&mut a.pool, b"before");
        let mut held = Some((a, b, region, buffer, rig.a.device.create_pd()?));
        in_child(|| {
            drop(held.take());
            Ok(())
        })?;
        let (mut a, mut b, region, mut buffer, pd) = held.expect("the parent's copy");
        // Pages that were pinned before the fork are still the ones that the card sees.
        buffer.set(b"after the fork")?;
        a.qp.sender().write(1, buffer, region.remote())?;
        let buffer = expect(&mut a.cq, 1).into_buffer().expect("its buffer");
        let mut written = [0; 14];
        region.read_at(0, &mut written)?;
        assert_eq!(&written, b"after the fork");
        a.qp.sender().send(2, buffer)?;
        assert_eq!(expect(&mut b.cq, 7).data(), b"after the fork");
        pd.create_pool(1, 64)?;
        Ok(())
    })
}

#[test]
fn a_child_can_neither_give_commands_nor_take_events() -> Outcome {
    let _turn = alone();
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let roomy = rig.a.device.create_cq(1024)?;
        b.cq.arm(Wake::Any)?;
        exchange(&mut a, &mut b, b"wakes")?;
        b.cq.arm(Wake::Any)?;
        b.post_receive(7);
        a.qp.sender().send_inline(8, b"wakes again")?;
        assert!(is_readable(&b.cq, PATIENCE));
        in_child(|| {
            refused(b.cq.arm(Wake::Any))?;
            refused(b.cq.check_health())?;
            refused(rig.a.device.next_event())?;
            refused(rig.a.device.create_pd())?;
            refused(rig.a.device.create_cq(16))?;
            refused(rig.a.pd.create_pool(1, 64))?;
            refused(rig.a.pd.create_qp(&QpOptions::default(), &roomy, &roomy))?;
            refused(a.qp.drain())
        })?;
        assert!(is_readable(&b.cq, Duration::ZERO));
        assert_eq!(a.qp.state()?, QpState::ReadyToSend);
        Ok(())
    })
}

#[test]
fn a_child_can_open_the_device_for_itself() -> Outcome {
    let _turn = alone();
    if named_device().is_none() {
        return skip("the embedded card lives in one process");
    }
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        in_child(|| {
            on_any_card(|own| {
                let (mut c, mut d) = own.pair()?;
                exchange(&mut c, &mut d, b"the child's own")
            })
        })?;
        exchange(&mut a, &mut b, b"the parent's")
    })
}

#[test]
fn a_spawned_program_inherits_no_descriptor() -> Outcome {
    let _turn = alone();
    let inherited = || {
        let listing = Command::new("ls").arg("/proc/self/fd").output()?;
        ensure!(listing.status.success());
        Ok(String::from_utf8(listing.stdout)?)
    };
    let before = inherited()?;
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let _listener = Listener::bind_with("0.0.0.0:0", &Options::on(&rig.a.pd))?;
        assert_eq!(inherited()?, before);
        exchange(&mut a, &mut b, b"after the program")
    })
}

#[test]
fn a_child_that_drops_a_connection_does_not_end_it() -> Outcome {
    let _turn = alone();
    if env::var_os("MLX5_VM_KERNEL").is_none() {
        return skip("it needs the VM's kernel and address");
    }
    on_any_card(|rig| {
        let options = Options::on(&rig.a.pd).timeout(PATIENCE);
        let mut listener = Listener::bind_with("192.0.2.1:0", &options)?;
        let address = listener.local_addr();
        let (server, client) = thread::scope(|scope| {
            let client = scope.spawn(|| cm::connect_with(address, &options));
            let mut server = listener.request_timeout(PATIENCE)?.prepare(&options)?;
            server.establish()?;
            anyhow::Ok((server, client.join().expect("no panic")?))
        })?;
        let mut held = Some((listener, server, client));
        in_child(|| {
            drop(held.take());
            Ok(())
        })?;
        let (_listener, mut server, mut client) = held.expect("the parent's copy");
        let mut pool = rig.a.pd.create_pool(1, 64)?;
        server.receiver().recv(1, pool.take().expect("a buffer"))?;
        client.sender().send_inline(2, b"still connected")?;
        assert_eq!(server.wait_timeout(PATIENCE)?.data(), b"still connected");
        // The ids are alive too, or this could not reach the other end.
        client.disconnect()?;
        let end = server.wait_timeout(PATIENCE);
        ensure!(matches!(end, Err(Error::Disconnected { .. })), "{end:?}");
        Ok(())
    })
}

#[test]
fn a_child_that_uses_a_feed_is_told_and_leaves_it_to_the_parent() -> Outcome {
    let _turn = alone();
    let fabric = Fabric::new();
    let card = fabric.add_card(Profile::roce());
    let device = Device::open_sim(&card)?;
    let mut feed = Feed::new(&FeedOptions::default().depth(16))?;
    let line = feed.add_line(&device, card.interface_name())?;
    let key = feed.subscribe(line, "233.252.0.1:30001".parse()?, 7)?;
    fabric.run_until_idle();
    in_child(|| {
        let event = feed.next_event();
        let is_told = matches!(event, Some(FeedEvent::Failed(_, Error::Forked { .. })));
        ensure!(is_told && feed.next_event().is_none(), "{event:?}");
        refused(feed.wait_timeout(PATIENCE))?;
        refused(feed.unsubscribe(key))?;
        refused(feed.statistics(line))
    })?;

    feed.arm();
    let mut frame = Vec::new();
    etherparse::PacketBuilder::ethernet2([2; 6], [1, 0, 0x5e, 0x7c, 0, 1])
        .ipv4([192, 0, 2, 9], [233, 252, 0, 1], 1)
        .udp(1, 30001)
        .write(&mut frame, b"tick")?;
    card.inject_frame(&frame);
    fabric.run_until_idle();
    ensure!(is_readable(&feed, Duration::ZERO), "no wake-up");
    assert_eq!(feed.poll(8, |it| assert_eq!(it.payload(), b"tick")), 1);
    Ok(())
}

#[test]
fn a_child_that_accepts_leaves_the_parents_handshakes_alone() -> Outcome {
    let _turn = alone();
    let fabric = Fabric::new();
    let card = fabric.add_card(Profile::roce());
    let options = Options::on(&Device::open_sim(&card)?.create_pd()?).timeout(PATIENCE);
    let mut listener = Listener::bind_with((card.ipv4(), 0), &options)?;
    let mut client = cm::Route::resolve(listener.local_addr(), &options)?.prepare(&options)?;
    client.start()?;
    let slow = listener.accept_timeout(Duration::from_millis(1));
    ensure!(matches!(slow, Err(Error::TimedOut { .. })), "{slow:?}");
    client.establish()?;
    fabric.run_until_idle();
    in_child(|| {
        let end = listener.accept();
        ensure!(
            matches!(end, Err(Error::CredentialsChanged { .. })),
            "{end:?}"
        );
        Ok(())
    })?;
    assert_eq!(
        listener.accept_timeout(PATIENCE)?.peer_addr(),
        client.local_addr()
    );
    Ok(())
}

/// Each is what the manual has a busy loop call now and then, or a sleeping one call always.
#[test]
fn every_loop_of_a_child_ends_in_an_error() -> Outcome {
    let _turn = alone();
    let fabric = Fabric::new();
    let device = Device::open_sim(&fabric.add_card(Profile::roce()))?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(256)?);
    let mut qp = pd.create_qp(&QpOptions::default(), &cq, &cq)?;
    qp.connect(&qp.endpoint()?)?;
    let mut tags = pd.create_tag_endpoint(&TagOptions::default().peers(1))?;
    let mut frames = FrameQueue::new(&device, &FrameQueueOptions::default().depth(16))?;
    let options = DcPoolOptions::default().initiators(1);
    let mut pool = pd.create_dc_pool(&options, device.create_cq(options.cq_capacity())?)?;
    fabric.run_until_idle();
    in_child(|| {
        while qp.sender().inject(Request::send(0, Inline(b"x"))).is_ok() {}
        refused(cq.wait())?;
        refused(qp.check_health())?;
        refused(qp.reset())?;
        refused(tags.check_health())?;
        refused(tags.wait())?;
        refused(frames.check_health())?;
        refused(frames.wait_timeout(PATIENCE))?;
        refused(pool.check_health())?;
        refused(pool.wait())
    })
}
