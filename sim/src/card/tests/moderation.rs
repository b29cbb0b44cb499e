//! When a moderated completion queue raises its event.

use std::time::Duration;

use super::rig::*;

const NOP: u8 = 0;

fn moderated(count: u16, period: u16) -> (Rig, Qp) {
    let mut rig = Rig::new();
    let (qp, _far) = rig.pair(Transport::Rc);
    let moderation = Moderation { count, period };
    rig.net.moderate_cq(qp.cq.number, moderation).unwrap();
    (rig, qp)
}

fn arm(rig: &mut Rig, qp: &Qp, sequence: u32) {
    let request = sequence << 28 | qp.cq.consumed;
    rig.set_record(qp.cq.record + 4, request);
    let doorbell = [request, qp.cq.number.0].map(u32::to_be_bytes);
    rig.store_to_uar(qp.node, 0x20, doorbell.as_flattened());
}

/// Completes one request, and counts the events since the last call.
fn complete(rig: &mut Rig, qp: &mut Qp) -> usize {
    rig.post(qp, NOP, &[]);
    assert_eq!(rig.statuses(qp), [0]);
    rig.events().len()
}

#[test]
fn the_count_ends_the_wait() {
    let (mut rig, mut qp) = moderated(3, 100);
    for sequence in 0..2 {
        arm(&mut rig, &qp, sequence);
        assert_eq!([(); 4].map(|()| complete(&mut rig, &mut qp)), [0, 0, 1, 0]);
        assert_eq!(rig.net.next_deadline(), None);
    }
}

#[test]
fn the_period_runs_from_the_first_completion() {
    let (mut rig, mut qp) = moderated(3, 100);
    arm(&mut rig, &qp, 0);
    for now in [1000, 1099] {
        rig.net.set_time(Duration::from_micros(now));
        assert_eq!(complete(&mut rig, &mut qp), 0);
    }
    rig.tick();
    assert_eq!(
        (rig.net.time().as_micros(), rig.events()),
        (1100, vec![EventKind::Completion(qp.cq.number)])
    );
}

#[test]
fn a_zero_turns_moderation_off() {
    for (count, period) in [(0, 100), (3, 0)] {
        let (mut rig, mut qp) = moderated(count, period);
        arm(&mut rig, &qp, 0);
        assert_eq!(complete(&mut rig, &mut qp), 1);
    }
}

#[test]
fn a_held_event_goes_with_its_queue() {
    let (mut rig, mut qp) = moderated(3, 100);
    arm(&mut rig, &qp, 0);
    assert_eq!(complete(&mut rig, &mut qp), 0);
    rig.net.destroy_qp(qp.number).unwrap();
    rig.net.destroy_cq(qp.cq.number).unwrap();
    assert_eq!(rig.net.next_deadline(), None);
}
