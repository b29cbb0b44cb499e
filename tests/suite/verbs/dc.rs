//! DC targets, and pools of initiators.

mod waiting;

use std::collections::BTreeMap;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::verbs::dc::{
    DcAddress, DcKey, DcPeer, DcPool, DcPoolOptions, DcTarget, DcTargetOptions,
};
use mlx5_direct::{
    AckTimeout, BufferList, Cause, Completion, CompletionQueue, ConnectOptions, Error, Failure,
    Inline, Mtu, Pool, QpNumber, QpOptions, QpType, Refusal, Request, Srq, SrqOptions,
};

use super::refused;
use crate::harness::*;

/// A target with all that it receives into.
struct Server {
    target: DcTarget,
    srq: Srq,
    cq: CompletionQueue,
    buffers: Pool,
}

impl Server {
    fn without_receives(host: &Host) -> anyhow::Result<Self> {
        let srq = host.pd.create_srq(&SrqOptions::new(512))?;
        let cq = host.device.create_cq(512)?;
        let options = DcTargetOptions::default().access(ALL_ACCESS).context(77);
        Ok(Self {
            target: host.pd.create_dc_target(&options, &srq, &cq)?,
            buffers: host.pd.create_pool(512, 4096)?,
            srq,
            cq,
        })
    }

    fn new(host: &Host) -> anyhow::Result<Self> {
        let mut server = Self::without_receives(host)?;
        server.srq.fill(0, &mut server.buffers)?;
        Ok(server)
    }

    fn add_to(&self, pool: &mut DcPool, context: u64) -> DcPeer {
        pool.add_peer(&self.target.address(), context).unwrap()
    }
}

fn sized(initiators: u32, depth: u32) -> DcPoolOptions {
    let quick = ConnectOptions::default().retry_count(1);
    let connection = match named_device() {
        None => quick.ack_timeout(AckTimeout::from_code(10).unwrap()),
        Some(_) => quick.retry_count(7),
    };
    (DcPoolOptions::default().initiators(initiators).depth(depth)).connection(connection)
}

fn pool_of(host: &Host, options: &DcPoolOptions) -> anyhow::Result<DcPool> {
    let cq = host.device.create_cq(options.cq_capacity())?;
    Ok(host.pd.create_dc_pool(options, cq)?)
}

#[track_caller]
fn done(pool: &mut DcPool) -> Completion {
    pool.wait_timeout(PATIENCE).expect("a completion")
}

type Ends = BTreeMap<u64, Vec<(u64, Option<Cause>)>>;

/// How every outstanding request ends, by its peer's context, in the order of completion.
fn drained(pool: &mut DcPool) -> Ends {
    let mut ends = Ends::new();
    while pool.outstanding() != 0 {
        let done = done(pool);
        let cause = done.status().err().map(|failure| failure.cause);
        ends.entry(done.context())
            .or_default()
            .push((done.id(), cause));
    }
    ends
}

fn stepped(test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), test)
}

#[test]
fn every_operation_works_at_once_and_after_waiting_for_an_initiator() -> Outcome {
    on_any_card(|rig| {
        let mut server = Server::new(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(1, 8).segments(2))?;
        let mut buffers = rig.a.pd.create_pool(32, 4096)?;
        let peers = [0, 1].map(|context| server.add_to(&mut pool, context));
        // Enough rounds to take each kind of WQE round the end of the ring.
        for round in 0..12 {
            let regions = [(); 2].map(|()| rig.b.pd.create_region(8192, ALL_ACCESS).unwrap());
            let (long, short) = (pattern(round, 3000), pattern(round, 1 + round as usize * 3));
            // The first peer has the only initiator, so all of the second's requests are parked.
            for (peer, region) in peers.into_iter().zip(&regions) {
                let (remote, mut list) = (region.remote(), BufferList::with_capacity(2));
                list.push(filled(&mut buffers, &long[..1000]))?;
                list.push(filled(&mut buffers, &long[1000..]))?;
                let mut part = |len| buffers.take().unwrap().part(..len).unwrap();
                pool.send(peer, 0, list)?;
                pool.post(peer, Request::send(1, Inline(&short)).immediate(9))?;
                pool.post(peer, Request::write(2, Inline(&short), remote.slice(64..)?))?;
                pool.read(peer, 3, part(short.len()), remote.slice(64..)?)?;
                pool.post(peer, Request::fetch_add(4, part(8), remote, 5))?;
                pool.post(peer, Request::compare_swap(5, part(8), remote, 5, 11))?;
            }
            // On a slow machine the pool may grow, and the two peers then run side by side.
            let mut ends = Vec::from_iter((0..12).map(|_| done(&mut pool)));
            ends.sort_by_key(Completion::context);
            let mut messages = Vec::from_iter((0..4).map(|_| expect(&mut server.cq, 0)));
            messages.sort_by_key(Completion::byte_len);
            for (context, region) in (0..).zip(&regions) {
                for (id, done) in (0..).zip(ends.drain(..6)) {
                    assert_eq!(
                        (done.status(), done.context(), done.id()),
                        (Ok(()), context, id)
                    );
                    if id == 3 {
                        let mut buffer = done.into_buffer().unwrap();
                        buffer.set_len(short.len())?;
                        assert_eq!(&buffer[..], short);
                    }
                }
                assert_eq!(
                    region
                        .atomic_u64(0)?
                        .load(std::sync::atomic::Ordering::Relaxed),
                    11
                );
                assert_eq!(messages.pop().unwrap().data(), long);
                let message = messages.remove(0);
                assert_eq!(message.data(), short);
                assert_eq!((message.immediate(), message.context()), (Some(9), 77));
            }
        }
        Ok(())
    })
}

#[test]
fn greedy_peers_take_turns_and_each_keeps_its_order() -> Outcome {
    const PEERS: usize = 9;
    const DEPTH: u32 = 4;
    stepped(|rig| {
        let mut server = Server::new(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(2, DEPTH))?;
        let peers: Vec<_> = (0..PEERS)
            .map(|it| server.add_to(&mut pool, it as u64))
            .collect();
        let (mut posted, mut completed, mut arrived) = ([0_u8; PEERS], [0; PEERS], [0; PEERS]);
        for _ in 0..400 {
            // Always in the same order, which favours the first if the pool lets it.
            for (at, &peer) in peers.iter().enumerate() {
                let message = |posted: &[u8; PEERS]| [at as u8, posted[at]];
                while pool
                    .send_inline(peer, posted[at].into(), &message(&posted))
                    .is_ok()
                {
                    posted[at] += 1;
                }
            }
            let done = done(&mut pool);
            let count = &mut completed[done.context() as usize];
            assert_eq!((done.status(), done.id()), (Ok(()), *count));
            *count += 1;
            let (least, most) = (completed.iter().min(), completed.iter().max());
            assert!(
                most.unwrap() - least.unwrap() <= 2 * u64::from(DEPTH),
                "{completed:?}"
            );
        }
        while let Some(message) = server.cq.poll() {
            let &[at, serial] = message.data() else {
                panic!("{message:?}")
            };
            assert_eq!(serial, arrived[usize::from(at)]);
            arrived[usize::from(at)] += 1;
        }
        assert!(arrived.iter().all(|&count| count >= 36), "{arrived:?}");
        Ok(())
    })
}

#[test]
fn a_bad_peer_fails_only_its_own_requests_and_is_tried_afresh() -> Outcome {
    on_any_card(|rig| {
        let mut server = Server::new(&rig.b)?;
        let good = server.target.address();
        let wrong_key = DcAddress {
            key: DcKey::new(!good.key.get()),
            ..good
        };
        let missing = DcAddress {
            target: QpNumber::new(good.target.get() + 5000),
            ..good
        };
        for (address, cause) in [
            (wrong_key, Cause::RemoteAccess),
            (missing, Cause::RetriesExhausted),
        ] {
            let mut pool = pool_of(&rig.a, &sized(1, 8))?;
            let (bad, good) = (pool.add_peer(&address, 0)?, pool.add_peer(&good, 1)?);
            for _ in 0..2 {
                // The first is on the card, and the rest are parked behind the good peer's.
                for id in 0..3 {
                    pool.send_inline(bad, id, b"lost")?;
                    pool.send_inline(good, id, &[id as u8])?;
                }
                let (ends, flushed) = (drained(&mut pool), Some(Cause::Flushed));
                assert_eq!(ends[&0], [(0, Some(cause)), (1, flushed), (2, flushed)]);
                assert_eq!(ends[&1], [(0, None), (1, None), (2, None)]);
                (0..3).for_each(|id| assert_eq!(expect(&mut server.cq, 0).data(), [id]));
            }
        }
        Ok(())
    })
}

#[test]
fn a_post_that_follows_a_polled_failure_is_carried_out() -> Outcome {
    on_any_card(|rig| {
        let mut server = Server::new(&rig.b)?;
        let mut pool = pool_of(&rig.a, &sized(1, 8))?;
        let peer = server.add_to(&mut pool, 0);
        let too_long = rig.a.pd.create_region(5000, Default::default())?;
        pool.send(peer, 0, too_long.part(..)?)?;
        pool.send_inline(peer, 1, b"flushed")?;
        assert_eq!(
            done(&mut pool).status().unwrap_err().cause,
            Cause::RemoteInvalidRequest
        );
        pool.send_inline(peer, 2, b"afresh")?;
        assert_eq!(
            drained(&mut pool)[&0],
            [(1, Some(Cause::Flushed)), (2, None)]
        );
        assert_eq!(super::failure(&mut server.cq), (0, Cause::LocalLength));
        assert_eq!(expect(&mut server.cq, 0).data(), b"afresh");
        Ok(())
    })
}

#[test]
fn one_cq_serves_a_pool_and_a_target() -> Outcome {
    on_any_card(|rig| {
        let (options, pd) = (sized(1, 4), &rig.a.pd);
        let mut pool = pool_of(&rig.a, &options)?;
        pool.resize_cq(options.cq_capacity() + 200)?;
        let (mut srq, mut buffers) = (
            pd.create_srq(&SrqOptions::new(200))?,
            pd.create_pool(2, 64)?,
        );
        srq.fill(0, &mut buffers)?;
        let key = DcKey::new(5);
        let target =
            pd.create_dc_target(&DcTargetOptions::default().key(Some(key)), &srq, pool.cq())?;
        assert_eq!(target.address().key, key);
        let bad = pool.add_peer(
            &DcAddress {
                key: DcKey::new(6),
                ..target.address()
            },
            0,
        )?;
        let itself = pool.add_peer(&target.address(), 0)?;
        pool.send_inline(bad, 0, b"x")?;
        (0..4).try_for_each(|id| pool.send_inline(itself, id, &[id as u8]))?;
        let mut arrived = Vec::<u8>::new();
        until(|| {
            pool.poll_in_place(&mut srq, 8, |shown| arrived.extend(shown.data()));
            (arrived == [0_u8, 1, 2, 3] && pool.outstanding() == 0).then_some(())
        });
        Ok(())
    })
}

#[test]
fn every_buffer_comes_back_when_the_card_is_removed() -> Outcome {
    stepped(|rig| {
        let mut server = Server::new(&rig.a)?;
        let (mut pool, mut buffers) =
            (pool_of(&rig.a, &sized(1, 4))?, rig.a.pd.create_pool(9, 64)?);
        for context in 0..3 {
            let peer = server.add_to(&mut pool, context);
            (0..3).try_for_each(|id| pool.send(peer, id, filled(&mut buffers, b"x")))?;
        }
        rig.a.card().remove();
        (0..9).for_each(|_| assert!(done(&mut pool).into_buffer().is_some()));
        assert!(matches!(
            pool.wait_timeout(PATIENCE),
            Err(Error::DeviceRemoved { .. })
        ));
        (0..512).for_each(|_| assert!(next(&mut server.cq).into_buffer().is_some()));
        Ok(())
    })
}

/// No event announces these completions, so a loop that sleeps after an empty poll would hang.
#[test]
fn no_poll_is_empty_while_it_gives_the_backlog_back() -> Outcome {
    for in_place in [false, true] {
        stepped(|rig| {
            let server = Server::new(&rig.b)?;
            let mut pool = pool_of(&rig.a, &sized(1, 4))?;
            let mut srq = rig.a.pd.create_srq(&SrqOptions::new(1))?;
            let mut wrong = server.target.address();
            wrong.key = DcKey::new(!wrong.key.get());
            let (bad, good) = (pool.add_peer(&wrong, 0)?, server.add_to(&mut pool, 1));
            pool.send_inline(bad, 0, b"refused")?;
            pool.send_inline(good, 1, b"parked")?;
            // With the card gone, the kernel refuses to restart the only initiator.
            rig.a.card().fabric().run_until_idle();
            rig.a.card().inject(mlx5_direct::sim::Fault::Removal)?;
            let mut until_empty = |pool: &mut DcPool| {
                let mut causes = Vec::new();
                let mut note = |status: Result<(), Failure>| causes.push(status.unwrap_err().cause);
                match in_place {
                    true => {
                        while pool.poll_in_place(&mut srq, 8, |done| note(done.status())) != 0 {}
                    }
                    false => {
                        std::iter::from_fn(|| pool.poll()).for_each(|done| note(done.status()))
                    }
                }
                causes
            };
            let causes = until_empty(&mut pool);
            assert_eq!(causes, [Cause::RemoteAccess, Cause::Stopped]);
            for id in 2..5 {
                pool.send_inline(good, id, b"later")?;
                assert_eq!(until_empty(&mut pool), [Cause::Stopped]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_target_that_is_dropped_in_mid_message_loses_no_receive() -> Outcome {
    (0..12).try_for_each(|steps| {
        stepped(|rig| {
            let mut server = Server::new(&rig.b)?;
            let mut pool = pool_of(&rig.a, &sized(1, 4))?;
            let peer = server.add_to(&mut pool, 0);
            pool.send(
                peer,
                0,
                rig.a.pd.create_region(4096, Default::default())?.part(..)?,
            )?;
            (0..steps).for_each(|_| _ = rig.a.card().fabric().step());
            drop(server.target);
            drop(done(&mut pool));
            while server.cq.poll().is_some() {}
            server.srq.fill(0, &mut server.buffers)?;

            let successor =
                (rig.b.pd).create_dc_target(&Default::default(), &server.srq, &server.cq)?;
            let peer = pool.add_peer(&successor.address(), 0)?;
            for id in 0..512 {
                pool.send_inline(peer, id, b"x")?;
                assert!(done(&mut pool).is_ok());
            }
            Ok(())
        })
    })
}

#[test]
fn bad_options_and_requests_are_named() -> Outcome {
    on_any_card(|rig| {
        let (server, other) = (Server::new(&rig.b)?, Server::new(&rig.b)?);
        assert_ne!(server.target.address().key, other.target.address().key);
        refused(pool_of(&rig.a, &sized(0, 4)), "initiators is zero");
        refused(pool_of(&rig.a, &sized(65, 4)), "initiators is 65");
        refused(
            rig.a.end(&QpOptions::new(QpType::DcInitiator)).map(drop),
            "create_dc_pool",
        );
        let mut pool = pool_of(&rig.a, &sized(1, 4))?;
        let mtu = Mtu::from_bytes(256).unwrap();
        refused(
            pool.add_peer(
                &DcAddress {
                    mtu,
                    ..server.target.address()
                },
                0,
            ),
            "MTU of 256",
        );
        let foreign = server.add_to(&mut pool_of(&rig.a, &sized(1, 4))?, 0);
        for peer in [0, 1].map(|context| server.add_to(&mut pool, context)) {
            pool.send_inline(peer, 0, b"x")?;
            refused(pool.send_inline(peer, 0, &[0; 45]), "max_inline of 44");
            assert_eq!(
                pool.post(peer, Request::nop(0)).unwrap_err().reason,
                Refusal::WrongQpType
            );
        }
        refused(pool.send_inline(foreign, 0, b"x"), "another DC pool");
        Ok(())
    })?;
    on_fabric(Fabric::new(), Profile::roce().dc(false), |rig| {
        refused(pool_of(&rig.a, &sized(1, 4)), "does not offer it");
        refused(Server::new(&rig.a).map(drop), "does not offer it");
        Ok(())
    })
}

/// With `MLX5_TEST_PEERS=10000` and `--nocapture`, this gives the figures of `docs/dc.md`.
#[test]
fn pinned_memory_does_not_grow_with_the_peers_as_it_does_on_rc() -> Outcome {
    fn resident() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        line.unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()
            .unwrap()
            << 10
    }
    let peers: u32 = std::env::var("MLX5_TEST_PEERS").map_or(Ok(200), |text| text.parse())?;
    on_fabric(Fabric::null(), Profile::infiniband(), |rig| {
        let (pd, device) = (&rig.a.pd, &rig.a.device);
        let srq = pd.create_srq(&SrqOptions::new(1024))?;
        let used = || [rig.a.card().pinned_bytes(), resident()];
        let report = |name: &str, before: [u64; 2]| {
            let [pinned, resident] = [0, 1].map(|at| used()[at].saturating_sub(before[at]) >> 10);
            println!("{name}, {peers} peers: {pinned} KiB pinned, {resident} KiB resident");
            pinned
        };
        let (before, options) = (used(), DcPoolOptions::default());
        let mut pool =
            pd.create_dc_pool(&options, device.create_cq(options.cq_capacity() + 1024)?)?;
        let target = pd.create_dc_target(&DcTargetOptions::default(), &srq, pool.cq())?;
        let without_peers = used()[0];
        (0..peers).try_for_each(|_| pool.add_peer(&target.address(), 0).map(drop))?;
        assert_eq!(used()[0], without_peers);
        let dc = report("DC", before);

        let (before, cq) = (used(), device.create_cq(peers * options.depth + 1024)?);
        let each = QpOptions::default()
            .send_depth(options.depth)
            .max_inline(44)
            .srq(&srq);
        let qps = (0..peers).map(|_| pd.create_qp(&each, &cq, &cq));
        let _qps = qps.collect::<Result<Vec<_>, _>>()?;
        assert!(report("RC", before) > dc);
        Ok(())
    })
}
