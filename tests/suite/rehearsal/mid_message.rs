//! A queue pair stops between two packets. No buffer may be lost, and no part may pass for a message.

use std::iter;

use anyhow::Result;
use mlx5_direct::sim::{Fabric, Fault, QpNumber};
use mlx5_direct::tagged::{ANY, Event, TagOptions};
use mlx5_direct::{
    Cause, CompletionQueue, ConnectOptions, Device, Op, Pool, PoolOptions, QpAttributes, QpOptions,
    QpState, QpType, QueuePair, Request, Srq, SrqOptions, TagHeader, TagSrqOptions, XrcOpen,
};

use super::{cause, stepped};
use crate::harness::{End, Host, Outcome, Rig, connect, filled, named_device, pattern, skip};

/// Four packets.
const LEN: usize = 4000;
const DEPTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Drop,
    Reset,
    Drain,
    Fail,
}

impl Stop {
    /// Gives the queue pair back if it still exists.
    fn apply(self, host: &Host, mut qp: QueuePair) -> Result<Option<QueuePair>> {
        match self {
            Self::Drop => return Ok(None),
            // A reset would lose what is outstanding, so the driver wants a drain first.
            Self::Reset if qp.outstanding() > 0 => {
                assert!(qp.reset().is_err());
                qp.drain()?;
            }
            Self::Reset => qp.reset()?,
            Self::Drain => qp.drain()?,
            Self::Fail => fail(host, qp.number())?,
        }
        Ok(Some(qp))
    }
}

fn fail(host: &Host, qp: mlx5_direct::QpNumber) -> std::io::Result<()> {
    host.card().inject(Fault::QpFatal(Some(QpNumber(qp.get()))))
}

/// Runs `test` with each way to stop, and with a function that moves one, two or three packets.
fn at_each_packet(test: impl Fn(&Rig, &Fabric, Stop, &dyn Fn()) -> Outcome) -> Outcome {
    for stop in [Stop::Drop, Stop::Reset, Stop::Drain, Stop::Fail] {
        for packets in 1..4 {
            stepped(packets, |rig, fabric| {
                test(rig, fabric, stop, &|| {
                    (0..packets).for_each(|_| assert!(fabric.step()))
                })
            })
            .map_err(|error| error.context(format!("{stop:?} after {packets} packets")))?;
        }
    }
    Ok(())
}

fn send(end: &mut End, seed: u64, srq: Option<&Srq>) -> Outcome {
    let request = Request::send(seed, filled(&mut end.pool, &pattern(seed, LEN)));
    match srq {
        Some(srq) => end.qp.sender().post(request.to_srq(srq.number()))?,
        None => end.qp.sender().post(request)?,
    }
    Ok(())
}

/// A shared queue whose every entry is posted.
struct Inbox {
    srq: Srq,
    cq: CompletionQueue,
    pool: Pool,
}

impl Inbox {
    fn new(host: &Host, srq: Srq, cq: CompletionQueue) -> Result<Self> {
        let pool = host.pd.create_pool(DEPTH, 4096)?;
        let mut inbox = Self { srq, cq, pool };
        inbox.refill()?;
        Ok(inbox)
    }

    fn refill(&mut self) -> Outcome {
        iter::from_fn(|| self.pool.take()).try_for_each(|buffer| Ok(self.srq.recv(0, buffer)?))
    }

    /// The cut message never succeeds, and a new sender then finds every entry of the queue.
    fn check_whole(&mut self, fabric: &Fabric, sender: &mut End) -> Outcome {
        fabric.run_until_idle();
        while let Some(done) = self.cq.poll() {
            assert_eq!(cause(&done), Some(Cause::Flushed));
        }
        assert_eq!(self.pool.available(), 1, "the half-filled buffer");
        self.refill()?;
        let is_xrc = sender.qp.options().qp_type == QpType::XrcInitiator;
        for seed in 0..DEPTH as u64 {
            send(sender, seed, is_xrc.then_some(&self.srq))?;
            fabric.run_until_idle();
            let done = self.cq.poll().expect("an entry for each message");
            assert!(done.data() == pattern(seed, LEN), "{done:?}");
        }
        Ok(())
    }
}

#[test]
fn a_receiver_with_its_own_queue_gives_every_buffer_back() -> Outcome {
    at_each_packet(|rig, fabric, stop, move_packets| {
        let (mut a, mut b) = rig.pair()?;
        let buffers = b.pool.available();
        (0..2).for_each(|id| b.post_receive(id));
        send(&mut a, 9, None)?;
        move_packets();
        let _kept = stop.apply(&rig.b, b.qp)?;
        assert_eq!(cause(&a.cq.wait()?), Some(Cause::RetriesExhausted));
        fabric.run_until_idle();
        while let Some(done) = b.cq.poll() {
            assert_eq!(cause(&done), Some(Cause::Flushed));
        }
        assert_eq!(b.pool.available(), buffers);
        Ok(())
    })
}

#[test]
fn a_senders_buffer_is_not_read_once_it_is_back() -> Outcome {
    at_each_packet(|rig, fabric, stop, move_packets| {
        let (mut a, mut b) = rig.pair()?;
        let buffers = a.pool.available();
        b.post_receive(1);
        send(&mut a, 9, None)?;
        move_packets();
        let _kept = stop.apply(&rig.a, a.qp)?;
        fabric.run_until_idle();
        while let Some(done) = a.cq.poll() {
            assert_eq!(cause(&done), Some(Cause::Flushed));
        }
        assert_eq!(a.pool.available(), buffers);
        assert!(b.cq.poll().is_none());
        Ok(())
    })
}

#[test]
fn an_srq_keeps_the_entry_that_a_stopped_qp_was_filling() -> Outcome {
    at_each_packet(|rig, fabric, stop, move_packets| {
        let srq = rig.b.pd.create_srq(&SrqOptions::new(DEPTH as u32))?;
        let mut inbox = Inbox::new(&rig.b, srq, rig.b.device.create_cq(64)?)?;
        let link = |inbox: &Inbox| {
            let options = QpOptions::default().send_depth(0).srq(&inbox.srq);
            let qp = rig.b.pd.create_qp(&options, &inbox.cq, &inbox.cq)?;
            let sender = rig.a.end(&QpOptions::default())?;
            connect(&sender.qp, &qp)?;
            anyhow::Ok((sender, qp))
        };
        let (mut sender, qp) = link(&inbox)?;
        send(&mut sender, 9, None)?;
        move_packets();
        let _kept = stop.apply(&rig.b, qp)?;
        let (mut successor, _qp) = link(&inbox)?;
        inbox.check_whole(fabric, &mut successor)
    })
}

#[test]
fn an_xrc_queue_keeps_the_entry_that_a_stopped_target_was_filling() -> Outcome {
    at_each_packet(|rig, fabric, stop, move_packets| {
        let (domain, cq) = (
            rig.b.device.create_xrc_domain()?,
            rig.b.device.create_cq(64)?,
        );
        let srq = (rig.b.pd).create_xrc_srq(&domain, &SrqOptions::new(DEPTH as u32), &cq)?;
        let mut inbox = Inbox::new(&rig.b, srq, cq)?;
        let link = || {
            let target = domain.create_target(&ConnectOptions::default())?;
            let sender = rig.a.end(&QpOptions::new(QpType::XrcInitiator))?;
            connect(&sender.qp, &target)?;
            anyhow::Ok((sender, target))
        };
        let (mut sender, target) = link()?;
        send(&mut sender, 9, Some(&inbox.srq))?;
        move_packets();
        // A target has no rings to drain, so one that lives on is stopped by the card.
        let kept = (stop != Stop::Drop).then_some(target);
        if let Some(target) = &kept {
            fail(&rig.b, target.number())?;
        }
        let (mut successor, _target) = link()?;
        inbox.check_whole(fabric, &mut successor)
    })
}

#[test]
fn in_a_shared_domain_only_the_handle_that_hears_the_event_resets_a_connected_target() -> Outcome {
    stepped(1, |rig, _| {
        let (file, options) = (tempfile::tempfile()?, ConnectOptions::default());
        let ours = rig.b.device.open_xrc_domain(&file, XrcOpen::CreateNew)?;
        let theirs = Device::open_sim(rig.b.card())?.open_xrc_domain(&file, XrcOpen::Existing)?;
        let created = ours.create_target(&options)?;
        let opened = theirs.open_target(created.number(), &options)?;
        let peer = rig
            .a
            .end(&QpOptions::new(QpType::XrcInitiator))?
            .qp
            .endpoint()?;
        let reset = QpAttributes::for_state(QpState::Reset);
        opened.modify(&reset)?;
        opened.connect(&peer)?;

        rig.b.card().hold_last_wqe_events(true);
        let refusal = opened.modify(&reset).unwrap_err().to_string();
        assert!(refusal.contains("the handle that created it"), "{refusal}");
        assert_eq!(opened.state()?, QpState::ReadyToSend);
        let waited = created.modify(&reset);
        assert!(
            matches!(waited, Err(mlx5_direct::Error::TimedOut { .. })),
            "{waited:?}"
        );
        assert!(opened.modify(&reset).is_err());
        rig.b.card().hold_last_wqe_events(false);
        Ok(created.modify(&reset)?)
    })
}

#[test]
fn so_it_does_in_a_shared_domain_whichever_handle_is_the_last() -> Outcome {
    for (creator_is_last, resets) in [(true, false), (false, false), (true, true)] {
        stepped(1, |rig, fabric| {
            let (file, other) = (tempfile::tempfile()?, Device::open_sim(rig.b.card())?);
            let ours = rig.b.device.open_xrc_domain(&file, XrcOpen::CreateNew)?;
            let theirs = other.open_xrc_domain(&file, XrcOpen::Existing)?;
            let (cq, options) = (rig.b.device.create_cq(64)?, ConnectOptions::default());
            let srq = (rig.b.pd).create_xrc_srq(&ours, &SrqOptions::new(DEPTH as u32), &cq)?;
            let mut inbox = Inbox::new(&rig.b, srq, cq)?;
            let link = || {
                let target = ours.create_target(&options)?;
                let sender = rig.a.end(&QpOptions::new(QpType::XrcInitiator))?;
                connect(&sender.qp, &target)?;
                anyhow::Ok((sender, target))
            };
            let (mut sender, created) = link()?;
            let number = created.number();
            let mut handles = vec![created, theirs.open_target(number, &options)?];
            drop(handles.remove(creator_is_last.into()));
            assert_eq!(handles[0].state()?, QpState::ReadyToSend);

            send(&mut sender, 9, Some(&inbox.srq))?;
            (0..2).for_each(|_| assert!(fabric.step()));
            if resets {
                handles[0].modify(&QpAttributes::for_state(QpState::Reset))?;
                for handle in [&handles[0], &ours.open_target(number, &options)?] {
                    let refusal = handle.connect(&sender.qp.endpoint()?).unwrap_err();
                    assert!(refusal.to_string().contains("poll its SRQ's CQ"));
                }
            } else {
                handles.clear();
                assert!(
                    [&ours, &theirs]
                        .iter()
                        .all(|it| it.open_target(number, &options).is_err())
                );
            }
            let (mut successor, _target) = link()?;
            inbox.check_whole(fabric, &mut successor)
        })?;
    }
    Ok(())
}

#[test]
fn a_tag_match_that_is_cut_off_gives_its_receive_back() -> Outcome {
    at_each_packet(|rig, fabric, stop, move_packets| {
        let mut cq = rig.b.device.create_cq(1024)?;
        let mut srq = rig.b.pd.create_tag_srq(&TagSrqOptions::new(7), &cq)?;
        let receiving = QpOptions::default().send_depth(0).srq(&srq);
        let qp = rig.b.pd.create_qp(&receiving, &cq, &cq)?;
        let mut peer = rig.a.end(&QpOptions::default())?;
        connect(&peer.qp, &qp)?;
        let mut pool = rig.b.pd.create_pool(1, 4096)?;
        srq.list.add(1, 5, !0, pool.take().expect("a buffer"))?;
        fabric.run_until_idle();
        while cq.poll().is_some() {}

        let message = [&TagHeader::eager(5, 0).to_bytes()[..], &pattern(1, LEN)].concat();
        (peer.qp.sender()).send(2, filled(&mut peer.pool, &message))?;
        move_packets();
        assert_eq!(cq.poll().map(|done| done.op()), Some(Op::TagMatched));
        let _kept = stop.apply(&rig.b, qp)?;
        fabric.run_until_idle();
        let causes: Vec<_> = iter::from_fn(|| cq.poll()).map(|it| cause(&it)).collect();
        assert_eq!(causes, [Some(Cause::MatchCancelled)]);
        assert_eq!(pool.available(), 1);
        Ok(())
    })
}

/// Ends a tag endpoint's peer after each number of steps: in an eager message or a rendezvous, expected or
/// not, with the card's list and without.
#[test]
fn a_tag_endpoints_receive_gets_a_whole_message_or_none() -> Outcome {
    if named_device().is_some() {
        return skip("it needs a stepped fabric");
    }
    let (mut whole, mut cut) = (0, 0);
    for case in 0..16 * 12 {
        let [rendezvous, expected, offloaded, removes] =
            [0, 1, 2, 3].map(|bit| case >> bit & 1 == 1);
        let steps = case >> 4;
        stepped(case, |rig, fabric| {
            let options = (TagOptions::default().peers(2).credits(2)).eager_limit(if rendezvous {
                256
            } else {
                4096
            });
            let options = if offloaded {
                options
            } else {
                options.list_size(0)
            };
            let mut a = rig.a.pd.create_tag_endpoint(&options)?;
            let mut b = rig.b.pd.create_tag_endpoint(&options)?;
            let (near, far) = (a.create_peer()?, b.create_peer()?);
            a.connect(near, &b.address(far)?)?;
            b.connect(far, &a.address(near)?)?;
            let readable = PoolOptions::new(1, 4096).remote_read(true);
            let mut source = rig.a.pd.create_pool_with(&readable)?;
            let mut sink = rig.b.pd.create_pool(1, 4096)?;
            let mut receive = None;
            if expected {
                receive = Some(b.recv(1, 0, ANY, sink.take().expect("a buffer"))?);
            }
            fabric.run_until_idle();

            a.send(2, near, 7, filled(&mut source, &pattern(case, LEN)))?;
            for _ in 0..steps {
                fabric.step();
                b.probe(0, ANY);
            }
            if removes {
                b.remove_peer(far)?;
            } else {
                fail(&rig.b, b.queue_pairs(far)?.1.number())?;
            }
            let receive = match receive {
                Some(receive) => receive,
                None => b.recv(1, 0, ANY, sink.take().expect("a buffer"))?,
            };
            let mut ends = Vec::new();
            for round in 0..6 {
                if round == 3 {
                    b.cancel(receive);
                }
                fabric.run_until_idle();
                b.check_health()?;
                ends.extend(iter::from_fn(|| b.poll()).filter_map(|event| match event {
                    Event::Received(done) => Some(done),
                    _ => None,
                }));
            }
            match &ends[..] {
                [done] if done.status().is_err() => cut += 1,
                [done] if done.data() == pattern(case, LEN) => whole += 1,
                other => panic!("case {case}: {other:?}"),
            }
            drop(ends);
            assert_eq!(sink.available(), 1, "case {case}");
            Ok(())
        })
        .map_err(|error| error.context(format!("case {case}")))?;
    }
    assert!(whole > 30 && cut > 30, "{whole} whole, {cut} cut");
    Ok(())
}
