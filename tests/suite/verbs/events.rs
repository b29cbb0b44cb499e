//! Completion events and asynchronous events.

use std::thread;
use std::time::Duration;

use mlx5_direct::sim::{self, Fault};
use mlx5_direct::{
    Access, AsyncEvent, Cause, CqOptions, Error, Inline, PortNumber, QpOptions, Request,
    SrqOptions, Wake,
};

use super::{await_event, failure, on_stepped_card, ready_ids, settle};
use crate::harness::{
    Outcome, PATIENCE, connect, is_readable, on_any_card, on_embedded_card, until,
};

#[test]
fn an_armed_cq_wakes_on_each_vector_and_arming_clears_it() -> Outcome {
    on_any_card(|rig| {
        for vector in [0, rig.a.device.capabilities().completion_vectors - 1] {
            let mut cq = rig
                .a
                .device
                .create_cq_with(&CqOptions::new(256).vector(vector))?;
            let mut qp = rig.a.pd.create_qp(&QpOptions::default(), &cq, &cq)?;
            qp.connect(&qp.endpoint()?)?;
            // More rounds than the arming sequence number has values.
            for id in 0..6 {
                cq.arm(Wake::Any)?;
                assert!(!is_readable(&cq, Duration::ZERO));
                qp.sender().post(Request::nop(id))?;
                assert!(is_readable(&cq, PATIENCE));
                assert_eq!(ready_ids(&mut cq), [id]);
            }
        }
        Ok(())
    })
}

#[test]
fn a_cq_armed_for_solicited_messages_sleeps_through_the_others() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        (0..2).for_each(|id| b.post_receive(id));
        b.cq.arm(Wake::Solicited)?;
        a.qp.sender().send_inline(0, b"routine")?;
        assert_eq!(until(|| b.cq.poll()).id(), 0);
        assert!(!is_readable(&b.cq, Duration::from_millis(20)));
        a.qp.sender()
            .post(Request::send(1, Inline(b"urgent")).solicited())?;
        assert!(is_readable(&b.cq, PATIENCE));
        assert_eq!(ready_ids(&mut b.cq), [1]);
        Ok(())
    })
}

#[test]
fn arm_then_poll_misses_nothing_wherever_the_completion_falls() -> Outcome {
    on_stepped_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        for (id, moment) in (0..).zip([0, 1, 2, 2, 0, 2, 1, 1, 2]) {
            a.qp.sender().post(Request::nop(id))?;
            let card_works_at = |now| (now == moment).then(|| settle(rig));
            card_works_at(0);
            a.cq.arm(Wake::Any)?;
            card_works_at(1);
            let mut ids = ready_ids(&mut a.cq);
            card_works_at(2);
            if ids.is_empty() {
                assert!(
                    is_readable(&a.cq, Duration::ZERO),
                    "request {id} would sleep for ever"
                );
                ids = ready_ids(&mut a.cq);
            }
            assert_eq!(ids, [id]);
        }
        Ok(())
    })
}

#[test]
fn two_threads_that_sleep_on_their_descriptors_never_miss_each_other() -> Outcome {
    on_any_card(|rig| {
        let (a, b) = rig.pair()?;
        thread::scope(|scope| {
            for (starts, mut end) in [(true, a), (false, b)] {
                scope.spawn(move || {
                    (0..100).for_each(|id| end.post_receive(id));
                    for round in 0..100 {
                        if starts {
                            end.qp
                                .sender()
                                .post(Request::send(1000, Inline(b"ping")).unsignalled())
                                .expect("room");
                        }
                        // With no time-out to fall back on, unlike `wait`.
                        loop {
                            end.cq.arm(Wake::Any).expect("a live CQ");
                            if ready_ids(&mut end.cq).contains(&round) {
                                break;
                            }
                            assert!(is_readable(&end.cq, PATIENCE), "asleep in round {round}");
                        }
                        if !starts {
                            end.qp
                                .sender()
                                .post(Request::send(1000, Inline(b"pong")).unsignalled())
                                .expect("room");
                        }
                    }
                    // The last message must leave before its queue pair goes.
                    end.qp.sender().post(Request::nop(2000)).expect("room");
                    until(|| end.cq.poll().filter(|done| done.id() == 2000))
                });
            }
        });
        Ok(())
    })
}

#[test]
fn a_wait_times_out_and_the_queue_still_works() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        assert!(matches!(
            a.cq.wait_timeout(Duration::from_millis(5)),
            Err(Error::TimedOut { .. })
        ));
        a.qp.sender().post(Request::nop(1))?;
        assert_eq!(a.cq.wait()?.id(), 1);
        Ok(())
    })
}

#[test]
fn a_qp_that_its_peer_breaks_raises_typed_events() -> Outcome {
    on_any_card(|rig| {
        let srq = rig.b.pd.create_srq(&SrqOptions::new(1))?;
        let mut a = rig.a.end(&QpOptions::default())?;
        let b = rig
            .b
            .end(&QpOptions::default().access(Access::REMOTE_WRITE).srq(&srq))?;
        connect(&a.qp, &b.qp)?;
        let closed = rig.b.pd.create_region(8, Access::empty())?;
        a.qp.sender().write_inline(1, b"denied", closed.remote())?;
        assert_eq!(failure(&mut a.cq), (1, Cause::RemoteAccess));
        await_event(&rig.b.device, AsyncEvent::QpAccessError(b.qp.number()));
        await_event(&rig.b.device, AsyncEvent::LastReceiveReached(b.qp.number()));
        assert!(!is_readable(&rig.b.device, Duration::ZERO));
        Ok(())
    })
}

#[test]
fn faults_of_the_port_a_qp_a_cq_and_the_device_each_have_their_event() -> Outcome {
    on_embedded_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let (qp, cq) = (a.qp.number(), a.cq.number());
        a.post_receive(1);
        for (fault, event) in [
            (Fault::LinkDown, AsyncEvent::PortDown(PortNumber::FIRST)),
            (Fault::LinkUp, AsyncEvent::PortActive(PortNumber::FIRST)),
            (
                Fault::CqError(Some(sim::CqNumber(cq.get()))),
                AsyncEvent::CqError(cq),
            ),
        ] {
            rig.a.card().inject(fault)?;
            await_event(&rig.a.device, event);
        }
        assert_eq!(a.cq.check_health(), Err(Error::CqFailed(cq)));
        assert_eq!(failure(&mut a.cq), (1, Cause::Stopped));

        let (a, _b) = rig.pair()?;
        assert_ne!(a.qp.number(), qp);
        rig.a
            .card()
            .inject(Fault::QpFatal(Some(sim::QpNumber(a.qp.number().get()))))?;
        await_event(&rig.a.device, AsyncEvent::QpFatal(a.qp.number()));
        rig.a.card().remove();
        assert!(matches!(
            rig.a.device.check_health(),
            Err(Error::DeviceRemoved { .. })
        ));
        await_event(&rig.a.device, AsyncEvent::DeviceFatal);
        Ok(())
    })
}
