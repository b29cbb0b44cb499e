//! Receive rings that must not go deaf, and cards that want more of a frame inline.

use etherparse::PacketBuilder;
use mlx5_direct::sim::{Fabric, InlineLayer, Profile};
use mlx5_direct::types::QpFault;
use mlx5_direct::{
    BufferList, Cause, Error, FlowRule, Inline, InlineParts, MacAddress, QpOptions, QpState, QpType,
};

use super::{all_ready, on_stepped_card, settle};
use crate::harness::{Outcome, filled, on_fabric, pattern};

fn raw(depth: u32) -> QpOptions {
    QpOptions::new(QpType::RawPacket).receive_depth(depth)
}

fn mac(station: u8) -> [u8; 6] {
    [2, 0, 0, 0, 7, station]
}

fn rule(station: u8) -> FlowRule {
    FlowRule {
        destination_mac: Some(MacAddress::new(mac(station)).into()),
        ..FlowRule::default()
    }
}

fn frame(station: u8, payload: usize) -> Vec<u8> {
    let headers = PacketBuilder::ethernet2(mac(0), mac(station))
        .ipv6([1; 16], [2; 16], 1)
        .tcp(1, 2, 3, 4);
    let mut frame = Vec::new();
    (headers.write(&mut frame, &pattern(1, payload))).expect("a frame");
    frame
}

#[test]
fn two_receivers_on_one_cq_get_every_frame_and_long_ones_cost_no_buffer() -> Outcome {
    on_stepped_card(|rig| {
        let (pd, mut cq) = (&rig.a.pd, rig.a.device.create_cq(512)?);
        let mut pool = pd.create_pool(16, 256)?;
        let mut qps = [(); 2].map(|()| pd.create_qp(&raw(8), &cq, &cq).expect("a QP"));
        let _flows = [qps[0].create_flow(&rule(1))?, qps[1].create_flow(&rule(2))?];
        for (id, qp) in (0..).zip(&mut qps) {
            qp.receiver().fill(id, &mut pool)?;
        }
        let (mut good, mut too_long) = ([0; 2], [0; 2]);
        for _ in 0..250 {
            for (station, payload) in [(1, 10), (2, 1000), (2, 10), (1, 1000), (2, 10), (1, 10)] {
                rig.a.card().inject_frame(&frame(station, payload));
            }
            settle(rig);
            for qp in &mut qps {
                cq.poll_frames(qp.receiver(), 32, |done| match done.status() {
                    Ok(()) => good[done.id() as usize] += 1,
                    Err(failure) => {
                        assert_eq!(failure.cause, Cause::LocalLength);
                        too_long[done.id() as usize] += 1;
                    }
                })?;
            }
        }
        assert_eq!((good, too_long), ([500; 2], [250; 2]));
        qps.iter().try_for_each(|qp| qp.check_health())?;
        Ok(())
    })
}

#[test]
fn a_failed_receive_queue_says_so_and_restarts_from_its_halves() -> Outcome {
    on_stepped_card(|rig| {
        let mut end = rig.a.end(&raw(4))?;
        let _flow = end.qp.create_flow(&rule(1))?;
        end.qp.activate()?;
        let (mut sender, mut receiver) = end.qp.split();
        let mut foreign = rig.a.device.create_pd()?.create_pool(1, 256)?;
        receiver.fill(0, &mut foreign)?;
        rig.a.card().inject_frame(&frame(1, 10));
        settle(rig);
        rig.a.card().fabric().start_command_log();
        let fault = QpFault::Request(Cause::LocalProtection);
        let queue_pair = receiver.number();
        assert_eq!(
            receiver.check_health(),
            Err(Error::QpFailed {
                queue_pair,
                fault,
                has_loans: false
            })
        );
        assert_eq!(receiver.query()?.state, QpState::Error);
        assert_eq!(
            rig.a.card().fabric().take_command_log().len(),
            0,
            "Linux would warn"
        );

        sender.drain()?;
        settle(rig);
        drop(all_ready(&mut end.cq));
        sender.reset(&mut receiver)?;
        sender.activate()?;
        receiver.fill(0, &mut end.pool)?;
        rig.a.card().inject_frame(&frame(1, 10));
        assert_eq!(end.cq.wait()?.data(), frame(1, 10));
        Ok(receiver.check_health()?)
    })
}

#[test]
fn a_port_that_demands_ip_or_transport_headers_gets_whole_frames() -> Outcome {
    for layer in [InlineLayer::Ip, InlineLayer::Transport] {
        on_fabric(
            Fabric::stepped(1),
            Profile::roce().inline_through(layer),
            |rig| {
                let mut end = rig.a.end(&raw(4).max_inline(200).send_segments(3))?;
                end.qp.activate()?;
                rig.a.card().capture_frames(true);
                for payload in 0..120 {
                    let frame = frame(1, payload);
                    let (front, back) = frame.split_at(payload % 70 + 1);
                    let mut list = BufferList::with_capacity(2);
                    list.push(filled(&mut end.pool, front))?;
                    list.push(filled(&mut end.pool, back))?;
                    let sender = end.qp.sender();
                    sender.send_frame(0, filled(&mut end.pool, &frame))?;
                    sender.send_frame(1, Inline(&frame))?;
                    sender.send_frame(2, InlineParts(&[front, back]))?;
                    sender.send_frame(3, list)?;
                    settle(rig);
                    assert!(all_ready(&mut end.cq).iter().all(|done| done.is_ok()));
                    assert_eq!(rig.a.card().take_frames(), vec![frame; 4]);
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}
