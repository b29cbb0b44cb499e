//! CQs that are resized or moderated while in use.

use std::os::fd::AsFd;
use std::time::Duration;

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{CqOptions, CqeSize, Error, QpOptions, Wake};

use crate::harness::*;

fn options(depth: u32) -> QpOptions {
    QpOptions::default().send_depth(depth).receive_depth(depth)
}

#[test]
fn waiting_completions_keep_their_order_and_bytes_through_every_resize() -> Outcome {
    on_any_card(|rig| {
        for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
            let mut a = rig.a.end(&options(16))?;
            let cq = (rig.b.device).create_cq_with(&CqOptions::new(32).entry_size(size))?;
            let mut b = End {
                qp: rig.b.pd.create_qp(&options(16), &cq, &cq)?,
                cq,
                pool: rig.b.pd.create_pool(16, 256)?,
            };
            connect(&a.qp, &b.qp)?;
            // Lengths on both sides of what a CQE holds, and enough rounds to lap the smaller rings.
            let message = |id: u64| pattern(id, (id * 7 % 90) as usize);
            let mut sent = 0;
            for (round, capacity) in [500, 32, 100, 32, 32, 3000]
                .repeat(5)
                .into_iter()
                .enumerate()
            {
                let ids = sent..sent + round as u64 * 5 % 17;
                sent = ids.end;
                for id in ids.clone() {
                    b.post_receive(id);
                    a.qp.sender().send(id, filled(&mut a.pool, &message(id)))?;
                    if round % 2 == 0 {
                        drop(expect(&mut a.cq, id));
                    }
                }
                b.cq.resize(capacity)?;
                assert!((capacity..2 * capacity + 128).contains(&b.cq.capacity()));
                for id in ids {
                    assert_eq!(expect(&mut b.cq, id).data(), message(id));
                    if round % 2 == 1 {
                        drop(expect(&mut a.cq, id));
                    }
                }
                assert!(b.cq.poll().is_none());
            }
        }
        Ok(())
    })
}

#[test]
fn a_cq_grows_to_take_more_queues_and_never_shrinks_below_them() -> Outcome {
    on_any_card(|rig| {
        let mut cq = rig.a.device.create_cq(16)?;
        assert!(rig.a.pd.create_qp(&options(256), &cq, &cq).is_err());
        cq.resize(512)?;
        let qp = rig.a.pd.create_qp(&options(256), &cq, &cq)?;
        let capacity = cq.capacity();
        let complaint = cq.resize(16).unwrap_err().to_string();
        assert!(complaint.contains("below the 512"), "{complaint}");
        assert!(cq.resize(u32::MAX).is_err());
        assert_eq!(cq.capacity(), capacity);
        drop(qp);
        cq.resize(16)?;
        assert!(cq.capacity() < 512);
        Ok(())
    })
}

#[test]
fn a_dropped_qp_is_kept_until_its_last_moved_cqe_has_been_passed() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let (mut a, mut b) = rig.pair_with(&options(128))?;
        for id in 0..128 {
            b.post_receive(id);
            a.qp.sender().send_inline(id, b"x")?;
        }
        rig.a.card().fabric().run_until_idle();
        let End { qp, mut cq, .. } = a;
        drop(qp);
        let complaint = cq.resize(1).unwrap_err().to_string();
        assert!(complaint.contains("dropped queues"), "{complaint}");
        cq.resize(2000)?;
        cq.check_health()?;
        assert!(cq.poll().is_none());
        Ok(cq.resize(1)?)
    })
}

#[test]
fn a_refused_resize_loses_nothing() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let (mut a, mut b) = rig.pair()?;
        b.post_receive(7);
        a.qp.sender().send_inline(1, b"kept")?;
        let fabric = rig.a.card().fabric();
        fabric.run_until_idle();
        fabric.fail_command(1, libc::ENOMEM);
        assert!(b.cq.resize(5000).is_err());
        assert_eq!(expect(&mut b.cq, 7).data(), b"kept");
        Ok(())
    })
}

#[test]
fn moderation_holds_the_event_back_but_not_the_completions() -> Outcome {
    on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
        let (mut a, mut b) = rig.pair()?;
        b.cq.moderate(3, Duration::from_micros(4095))?;
        b.cq.arm(Wake::Any)?;
        for id in 0..3 {
            b.post_receive(id);
            a.qp.sender().send_inline(id, b"x")?;
            let arrived = until(|| {
                rig.a.card().fabric().step();
                b.cq.poll()
            });
            assert_eq!(arrived.id(), id);
            let readable = is_readable(b.cq.as_fd(), Duration::ZERO);
            assert_eq!(readable, id == 2, "after completion {id}");
        }
        Ok(())
    })
}

#[test]
fn a_moderated_cq_wakes_its_sleeper_for_a_lone_completion() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let too_long = b.cq.moderate(8, Duration::from_nanos(4_095_001));
        assert!(matches!(too_long, Err(Error::OverLimit { .. })));
        b.cq.moderate(1000, Duration::from_millis(4))?;
        b.cq.arm(Wake::Any)?;
        b.post_receive(1);
        a.qp.sender().send_inline(1, b"x")?;
        assert!(is_readable(b.cq.as_fd(), PATIENCE));
        drop(expect(&mut b.cq, 1));
        Ok(b.cq.moderate(0, Duration::ZERO)?)
    })
}
