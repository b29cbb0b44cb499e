//! Messages in packets: what can fall between them, and how a connection recovers.

use std::time::Duration;

use super::rig::*;

const FLUSHED: u8 = 0x05;
const REMOTE_ACCESS: u8 = 0x13;
const RETRIES_EXHAUSTED: u8 = 0x15;
const WRITE_IMMEDIATE: u8 = 0x09;
const FETCH_ADD: u8 = 0x12;
const FENCE: u8 = 0x80;

impl Rig {
    /// Works, and waits out every timer and delay.
    fn settle(&mut self) {
        self.net.run_until_idle();
        // A failed queue asks to be looked at for ever.
        while self.net.next_deadline().is_some() && self.net.time() < Duration::from_secs(2) {
            self.tick();
        }
    }

    /// Posts `data` as a write, and gives the address that it is aimed at.
    fn post_write(&mut self, qp: &mut Qp, opcode: u8, data: &[u8]) -> u64 {
        let (source, target) = (self.store(data), self.alloc(data.len()));
        let gather = pointer(self.a.key, source, data.len() as u32);
        self.post(qp, opcode, &[remote(self.b.key, target), gather]);
        target
    }

    fn post_send(&mut self, qp: &mut Qp, data: &[u8]) {
        let source = self.store(data);
        self.post(qp, SEND, &[pointer(self.a.key, source, data.len() as u32)]);
    }

    /// How many bytes at `address` are those of `data`. The rest must be untouched.
    fn landed(&self, address: u64, data: &[u8]) -> usize {
        let found = self.read(address, data.len());
        let same = found.iter().zip(data).take_while(|(a, b)| a == b).count();
        assert!(found[same..].iter().all(|&byte| byte == 0));
        same
    }
}

#[test]
fn each_step_moves_one_packet_and_the_acknowledgement_comes_last() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    let data = pattern(2500);
    let target = rig.post_write(&mut near, WRITE, &data);
    for landed in [1024, 2048, 2500] {
        rig.net.step();
        assert_eq!(rig.landed(target, &data), landed);
        assert!(rig.peek(&mut near.cq).is_none());
    }
    assert_eq!(rig.statuses(&mut near), [0]);
}

#[test]
fn every_operation_runs_once_and_in_order_on_a_bad_path() {
    let delay = Duration::from_micros(20);
    let bad = Impairment::none()
        .delay(delay)
        .loss(0.03)
        .duplication(0.1)
        .reordering(0.03, delay);
    for seed in 0..40 {
        let mut rig = Rig::with(Profile::infiniband(), Doorbells::Trapped, seed);
        let [mut near, mut far] = [rig.a, rig.b].map(|node| rig.qp(node, Transport::Rc, |_| {}));
        rig.bring_up(&near, &far, &TO_RTS, |changes| {
            (changes.retry_count, changes.log_initiator_depth) = (Some(7), Some(2));
        });
        rig.bring_up(&far, &near, &TO_RTS, |_| {});
        rig.net.impair(rig.a.card, rig.b.card, bad);
        rig.net.impair(rig.b.card, rig.a.card, bad);

        let (counter, olds) = (rig.alloc(8), rig.alloc(64));
        let mut expected = Vec::new();
        for round in 0..8 {
            let data = pattern(1 + round * 1700);
            let len = data.len() as u32;
            let received = rig.post_receive(&mut far, len);
            rig.post_send(&mut near, &data);
            let written = rig.post_write(&mut near, WRITE, &data);
            let fetched = rig.alloc(data.len());
            let read = [remote(rig.b.key, written), pointer(rig.a.key, fetched, len)];
            rig.post(&mut near, READ, &read);
            let add = [
                remote(rig.b.key, counter),
                padded(1u64.to_be_bytes().into(), 16),
                pointer(rig.a.key, olds + 8 * round as u64, 8),
            ];
            rig.post(&mut near, FETCH_ADD, &add);
            expected.push((data, [received, written, fetched]));
        }
        rig.settle();

        assert_eq!(rig.statuses(&mut near), [0; 32], "seed {seed}");
        assert_eq!(rig.statuses(&mut far), [0; 8], "seed {seed}");
        for (data, places) in expected {
            assert!(places.iter().all(|&at| rig.read(at, data.len()) == data));
        }
        let counts: Vec<u8> = (0..8u64).flat_map(u64::to_ne_bytes).collect();
        assert_eq!(rig.read(olds, 64), counts, "seed {seed}");
        assert_eq!(rig.read(counter, 8), 8u64.to_ne_bytes(), "seed {seed}");
    }
}

#[test]
fn a_message_longer_than_the_window_takes_one_round_trip_for_each() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    let delay = Duration::from_millis(1);
    rig.net
        .impair(rig.a.card, rig.b.card, Impairment::none().delay(delay));
    let data = pattern(600 << 10);
    let target = rig.post_write(&mut near, WRITE, &data);
    rig.settle();
    assert_eq!(rig.statuses(&mut near), [0]);
    assert_eq!(rig.landed(target, &data), data.len());
    assert_eq!(rig.net.time(), 3 * delay);
}

#[test]
fn without_acknowledgements_failed_and_flushed_writes_have_landed() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.net
        .impair(rig.b.card, rig.a.card, Impairment::partition());
    let data = pattern(3000);
    let targets = [(); 2].map(|()| rig.post_write(&mut near, WRITE, &data));
    rig.settle();
    assert_eq!(rig.statuses(&mut near), [RETRIES_EXHAUSTED, FLUSHED]);
    assert_eq!(targets.map(|at| rig.landed(at, &data)), [3000; 2]);
}

#[test]
fn a_responder_loses_its_acknowledgements_and_read_responses() {
    for opcode in [WRITE, READ] {
        let mut rig = Rig::new();
        let (mut near, _far) = rig.pair(Transport::Rc);
        let fault = Fault::LosePackets { times: 1 };
        rig.net.inject(rig.b.card, fault).unwrap();
        rig.post_write(&mut near, opcode, b"data");
        assert_eq!(rig.statuses(&mut near), NONE);
        rig.tick();
        assert_eq!(rig.statuses(&mut near), [0]);
    }
}

#[test]
fn a_struck_write_fails_with_all_or_part_of_it_landed_and_nothing_after_it() {
    let mut tears = std::collections::BTreeSet::new();
    for seed in 0..20 {
        for (fault, len) in [
            (Fault::UnacknowledgedWrite, 3000),
            (Fault::TornWrite, 3000),
            (Fault::TornWrite, 65),
        ] {
            let mut rig = Rig::with(Profile::infiniband(), Doorbells::Trapped, seed);
            let (mut near, mut far) = rig.pair(Transport::Rc);
            rig.post_receive(&mut far, 1);
            rig.net.inject(rig.b.card, fault).unwrap();
            let data = pattern(len);
            let struck = rig.post_write(&mut near, WRITE_IMMEDIATE, &data);
            let later = rig.post_write(&mut near, WRITE, &data);
            rig.settle();
            assert_eq!(rig.statuses(&mut near), [RETRIES_EXHAUSTED, FLUSHED]);
            assert_eq!(rig.landed(later, &data), 0);
            let (landed, notices) = (rig.landed(struck, &data), rig.statuses(&mut far));
            if fault == Fault::TornWrite {
                assert!((64..len).contains(&landed) && landed % 64 == 0);
                assert_eq!(notices, NONE);
                tears.insert(landed);
            } else {
                assert_eq!((landed, notices), (len, vec![0]));
            }
        }
    }
    assert!(tears.len() > 10);
}

#[test]
fn a_packet_too_long_for_the_receivers_port_is_lost() {
    let mut rig = Rig::new();
    let (mut near, far) = rig.pair(Transport::Rc);
    rig.net.set_port_mtu(rig.b.card, 512);
    rig.post_write(&mut near, WRITE, &pattern(512));
    rig.post_write(&mut near, WRITE, &pattern(513));
    rig.settle();
    assert_eq!(rig.statuses(&mut near), [0, RETRIES_EXHAUSTED]);
    assert_eq!(rig.state(&far), QpState::Rts);
}

#[test]
fn a_half_filled_shared_buffer_is_flushed_by_an_error_and_lost_by_a_reset() {
    for (state, completions) in [(QpState::Error, vec![FLUSHED]), (QpState::Reset, vec![])] {
        let mut rig = Rig::new();
        let mut srq = rig.srq(rig.b, SrqKind::Basic);
        let mut near = rig.qp(rig.a, Transport::Rc, |_| {});
        let mut far = rig.qp(rig.b, Transport::Rc, |config| {
            config.receive = Receive::Shared(srq.number)
        });
        rig.connect(&near, &far);
        let (data, buffer) = (pattern(2000), rig.alloc(2000));
        rig.post_shared_at(&mut srq, 0, &pointer(rig.b.key, buffer, 2000));
        rig.post_send(&mut near, &data);
        rig.net.step();
        rig.set_state(&far, state);
        rig.settle();
        assert_eq!(rig.statuses(&mut far), completions);
        assert_eq!(rig.statuses(&mut near), [RETRIES_EXHAUSTED]);
        assert_eq!(rig.landed(buffer, &data), 1024);
        assert_eq!(rig.net.query_srq(srq.number).unwrap().consumed, 1);
    }
}

#[test]
fn a_key_that_goes_in_the_middle_of_a_request_stops_it() {
    for opcode in [WRITE, READ] {
        let mut rig = Rig::new();
        let (mut near, _far) = rig.pair(Transport::Rc);
        rig.post_write(&mut near, opcode, &pattern(5000));
        rig.net.step();
        rig.net.step();
        rig.net.destroy_mkey(rig.b.key).unwrap();
        assert_eq!(rig.statuses(&mut near), [REMOTE_ACCESS]);
    }
}

#[test]
fn a_write_overtakes_an_earlier_read_unless_it_is_fenced() {
    for flags in [SIGNALLED, SIGNALLED | FENCE] {
        let mut rig = Rig::new();
        let (mut near, _far) = rig.pair(Transport::Rc);
        let data = pattern(50_000);
        let (source, fetched) = (rig.store(&data), rig.alloc(data.len()));
        let read = [
            remote(rig.b.key, source),
            pointer(rig.a.key, fetched, 50_000),
        ];
        rig.post(&mut near, READ, &read);
        let write = [remote(rig.b.key, source + 49_999), inline(&[0])].concat();
        rig.post_with(&mut near, WRITE, flags, 0, &write);
        assert_eq!(rig.statuses(&mut near), [0, 0]);
        assert_eq!(rig.read(fetched, 50_000) == data, flags & FENCE != 0);
    }
}

#[test]
fn a_read_is_answered_in_full_before_a_later_request_is_refused() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.post_write(&mut near, READ, &pattern(50_000));
    rig.post(&mut near, WRITE, &[remote(Mkey(7), 0), inline(b"x")]);
    assert_eq!(rig.statuses(&mut near), [0, REMOTE_ACCESS]);
}

#[test]
fn an_unreliable_message_that_loses_a_packet_leaves_its_buffer_to_the_next() {
    let mut rig = Rig::new();
    let (mut near, mut far) = rig.pair(Transport::Uc);
    let buffer = rig.post_receive(&mut far, 3000);
    rig.post_send(&mut near, &[9; 3000]);
    rig.net.step();
    let fault = Fault::LosePackets { times: 1 };
    rig.net.inject(rig.a.card, fault).unwrap();
    rig.post_send(&mut near, &pattern(2000));
    assert_eq!(rig.statuses(&mut near), [0, 0]);
    assert_eq!(rig.one(&mut far.cq).len(), 2000);
    assert_eq!(rig.read(buffer, 2000), pattern(2000));
}

#[test]
fn a_send_queue_drains_only_when_the_request_under_way_has_ended() {
    let mut rig = Rig::new();
    let (mut near, _far) = rig.pair(Transport::Rc);
    for _ in 0..2 {
        rig.post_write(&mut near, WRITE, &pattern(3000));
    }
    rig.net.step();
    rig.set_state(&near, QpState::Sqd);
    assert_eq!(rig.events(), []);
    assert_eq!(rig.statuses(&mut near), [0]);
    let drained = EventKind::Qp(near.number, QpEvent::SendQueueDrained);
    assert_eq!(rig.events(), [drained]);
}
