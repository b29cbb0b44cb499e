//! A caller's code panics in the middle of a control-path call, and the program carries on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{Access, CompletionQueue, Device, QpOptions, QueuePair};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::alone;
use crate::harness::{End, Host, Outcome, Rig, connect, expect};

/// Memory that panics when it is dropped.
struct Brittle(Vec<u8>);

impl AsMut<[u8]> for Brittle {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        resume_unwind(Box::new("a drop"));
    }
}

/// A subscriber that panics at the first event of a module, as `println!` does on a closed pipe.
struct PanicsIn(&'static str);

impl Subscriber for PanicsIn {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with(self.0)
    }

    fn event(&self, _: &Event<'_>) {
        if !std::thread::panicking() {
            resume_unwind(Box::new("a subscriber"));
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Leaking is the safe way out of a panic, so this counts no objects afterwards.
fn on_card_that_may_leak(test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    let (_turn, fabric) = (alone(), Fabric::new());
    let [a, b] = [(); 2].map(|()| {
        let card = fabric.add_card(Profile::infiniband());
        Host::new(Device::open_sim(&card)?, Some(card))
    });
    test(&Rig { a: a?, b: b? })?;
    assert_eq!(fabric.violations(), []);
    Ok(())
}

#[track_caller]
fn must_panic<T>(call: impl FnOnce() -> T) {
    assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
}

#[track_caller]
fn with_a_panic_in<T>(module: &'static str, call: impl FnOnce() -> T) {
    must_panic(|| tracing::subscriber::with_default(PanicsIn(module), call));
}

/// A queue pair whose receive CQ holds a message that has not been polled.
fn with_a_message(rig: &Rig, cqs: [&CompletionQueue; 2]) -> anyhow::Result<(QueuePair, End)> {
    let mut qp = (rig.a.pd).create_qp(&QpOptions::default(), cqs[0], cqs[1])?;
    let mut peer = rig.b.end(&QpOptions::default())?;
    connect(&qp, &peer.qp)?;
    let buffer = rig.a.pd.create_pool(1, 4096)?.take().expect("a buffer");
    qp.receiver().recv(1, buffer)?;
    peer.qp.sender().send_inline(2, &[7; 64])?;
    drop(expect(&mut peer.cq, 2));
    rig.a.card().fabric().run_until_idle();
    Ok((qp, peer))
}

/// The card holds a new queue pair's receive, so no CQE of a dead one may complete it.
fn check_successor(rig: &Rig, cq: &mut CompletionQueue) -> Outcome {
    let mut successor = rig.a.pd.create_qp(&QpOptions::default(), cq, cq)?;
    let buffer = rig.a.pd.create_pool(1, 4096)?.take().expect("a buffer");
    successor.receiver().recv(3, buffer)?;
    let early = std::iter::from_fn(|| cq.poll()).find(|done| done.id() == 3);
    assert!(early.is_none(), "{early:?}");
    Ok(())
}

#[test]
fn memory_that_panics_when_freed_leaves_no_stale_completion() -> Outcome {
    on_card_that_may_leak(|rig| {
        let mut sends = rig.a.device.create_cq(1024)?;
        let mut receives = rig.a.device.create_cq(1024)?;
        let (second, _peer) = with_a_message(rig, [&sends, &receives])?;
        let (mut first, _peer) = with_a_message(rig, [&sends, &sends])?;
        let region = rig.a.pd.register(Brittle(vec![0; 64]), Access::empty())?;
        first.receiver().recv(4, region.part(..)?)?;
        drop(first);
        assert!(sends.poll().is_none());
        // This is the call that frees what the first one left behind.
        must_panic(|| drop(second));
        sends.check_health()?;
        check_successor(rig, &mut receives)
    })
}

#[test]
fn a_subscriber_that_panics_in_a_drop_leaves_no_stale_completion() -> Outcome {
    on_card_that_may_leak(|rig| {
        let mut cq = rig.a.device.create_cq(1024)?;
        let (qp, _peer) = with_a_message(rig, [&cq, &cq])?;
        with_a_panic_in("mlx5_direct", || drop(qp));
        check_successor(rig, &mut cq)
    })
}

#[test]
fn a_qp_whose_reset_was_cut_short_does_not_run_its_old_requests_again() -> Outcome {
    on_card_that_may_leak(|rig| {
        let mut cq = rig.a.device.create_cq(1024)?;
        let (mut qp, peer) = with_a_message(rig, [&cq, &cq])?;
        let _returned = expect(&mut cq, 1);
        // The card logs a command once it has run, and the rings are rewound after that.
        with_a_panic_in("mlx5_sim", || qp.reset());
        let error = qp.connect(&peer.qp.endpoint()?).expect_err("a refusal");
        assert!(error.to_string().contains("panic"), "{error}");
        Ok(())
    })
}
