//! Armed orders, as frames and as RDMA.

use mlx5_direct::ethernet::Armed;
use mlx5_direct::{Inline, QpOptions, QpType, Refusal, Request};

use super::{Wire, arrives, on_ethernet, send};
use crate::harness::{ALL_ACCESS, Outcome, expect, on_any_card, pattern};

#[test]
fn a_frame_of_any_length_leaves_only_when_fired_and_as_patched() -> Outcome {
    on_ethernet(|rig| {
        let mut wire = Wire::new(rig)?;
        let arm = |len| {
            wire.from
                .qp
                .sender()
                .arm(Request::frame(9, Inline(&wire.packet.frame(0, len))).offload_checksums())
        };
        let lengths = (18..=214).step_by(7);
        let mut orders = lengths
            .clone()
            .map(arm)
            .collect::<Result<Vec<Armed>, _>>()?;
        orders.pop().expect("an order").cancel();

        let other = wire.packet.frame(1, 20);
        send(&mut wire.from, &other);
        arrives(&mut wire.to, &other);
        wire.from.qp.sender().post(Request::nop(2))?;
        wire.from.qp.sender().flush();
        drop(expect(&mut wire.from.cq, 2));

        // Enough to go round the ring, so that orders straddle its end.
        for seed in 0..20 {
            for (order, len) in orders.iter_mut().zip(lengths.clone()) {
                order.patch(42, &pattern(seed, len));
                order.set_id(seed);
                wire.from.qp.sender().fire(order)?;
                arrives(&mut wire.to, &wire.packet.frame(seed, len));
                assert!(expect(&mut wire.from.cq, seed).timestamp().is_some());
                wire.to.qp.receiver().fill(7, &mut wire.to.pool)?;
            }
        }
        Ok(())
    })
}

#[test]
fn sends_and_writes_keep_their_options_and_their_place() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(
            &QpOptions::new(QpType::Rc)
                .max_inline(400)
                .access(ALL_ACCESS),
        )?;
        let region = rig.b.pd.create_region(4096, ALL_ACCESS)?;
        let sender = a.qp.sender();
        let mut write =
            sender.arm(Request::write(1, Inline(&[0; 400]), region.remote()).quiet())?;
        let empty = sender.arm(Request::send(2, Inline(&[])).immediate(77))?;
        write.bytes_mut().copy_from_slice(&pattern(3, 400));
        (5..7).for_each(|id| b.post_receive(id));
        sender.stage(Request::send(3, Inline(b"staged")))?;
        sender.fire(&write)?;
        sender.fire(&empty)?;
        assert_eq!(expect(&mut b.cq, 5).data(), b"staged");
        assert_eq!(expect(&mut b.cq, 6).immediate(), Some(77));
        let mut written = [0; 400];
        region.read_at(0, &mut written)?;
        assert_eq!(written[..], pattern(3, 400));
        drop([3, 2].map(|id| expect(&mut a.cq, id)));
        assert_eq!(a.qp.sender().outstanding(), 0);
        Ok(())
    })
}

#[test]
fn an_order_outlasts_a_full_queue_and_a_drain_and_fits_no_other_queue() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair_with(&QpOptions::new(QpType::Rc).send_depth(4))?;
        let order = a.qp.sender().arm(Request::send(1, Inline(b"order")))?;
        assert_eq!(b.qp.sender().fire(&order), Err(Refusal::OtherQueue));
        assert_eq!(
            a.qp.sender().arm(Request::frame(1, Inline(&[0; 20]))).err(),
            Some(Refusal::WrongQpType)
        );
        let too_long = a.qp.sender().arm(Request::send(1, Inline(&[0; 2000])));
        assert!(matches!(too_long, Err(Refusal::InlineTooLong { .. })));

        (0..5).for_each(|id| b.post_receive(id));
        let fired = std::iter::repeat_with(|| a.qp.sender().fire(&order))
            .take(5)
            .collect::<Vec<_>>();
        assert_eq!(fired, [Ok(()), Ok(()), Ok(()), Ok(()), Err(Refusal::Full)]);
        (0..4).for_each(|id| assert_eq!(expect(&mut b.cq, id).data(), b"order"));
        a.qp.drain()?;
        assert_eq!(std::iter::from_fn(|| a.cq.poll()).count(), 4);
        assert!(b.cq.poll().is_none());
        Ok(())
    })
}
