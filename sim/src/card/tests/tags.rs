//! Tag matching, under each reading of it.

use super::rig::*;

const SYNC: u8 = 0;
const ADD: u8 = 1;
const REMOVE: u8 = 2;
const SIGNALLED_OPERATION: u8 = 0x80;

pub struct Tagged {
    pub rig: Rig,
    pub sender: Qp,
    pub receiver: Qp,
    pub command: Qp,
    pub srq: Srq,
    cq: Cq,
    next_free: u16,
}

fn header(operation: u8, tag: u64) -> Vec<u8> {
    [[operation, 0, 0, 0, 9, 8, 7, 6], tag.to_be_bytes()].concat()
}

impl Tagged {
    pub fn new(profile: Profile, seed: u64) -> Self {
        let mut rig = Rig::with(profile, Doorbells::Trapped, seed);
        let cq = rig.cq(rig.b, 7, CqeSize::Bytes64);
        let mut srq = rig.srq(
            rig.b,
            SrqKind::TagMatching {
                cq: cq.number,
                user_index: Srq::USER_INDEX,
                log_list_size: 3,
            },
        );
        let sender = rig.qp(rig.a, Transport::Rc, |_| {});
        let [receiver, command] = [true, false].map(|offload| {
            rig.qp(rig.b, Transport::Rc, |config| {
                (config.receive, config.rendezvous_offload) = (Receive::Shared(srq.number), offload)
            })
        });
        rig.connect(&sender, &receiver);
        rig.bring_up(&command, &command, &TO_RTS, |_| {});
        for _ in 0..32 {
            rig.post_shared(rig.b, &mut srq);
        }
        Self {
            rig,
            sender,
            receiver,
            command,
            srq,
            cq,
            next_free: 0,
        }
    }

    fn with(quirks: Quirks) -> Self {
        Self::new(Profile::infiniband().quirks(quirks), 1)
    }

    fn operate(&mut self, operation: u8, index: u16, count: Option<u16>, rest: &[u8]) {
        self.post_operation(operation, SIGNALLED_OPERATION, index, count, rest);
    }

    fn post_operation(
        &mut self,
        operation: u8,
        flags: u8,
        index: u16,
        count: Option<u16>,
        rest: &[u8],
    ) {
        let flags = if count.is_some() { flags | 0x40 } else { flags };
        let head = [
            &[operation << 4, flags][..],
            &index.to_be_bytes(),
            &[0; 2],
            &count.unwrap_or(0).to_be_bytes(),
            &[0; 8],
        ]
        .concat();
        let wqe = Rig::wqe(
            &self.command,
            0x28,
            0,
            0,
            &[&head[..], if rest.is_empty() { &[0; 16] } else { rest }].concat(),
        );
        self.rig.post_wqe(&mut self.command, &wqe);
    }

    /// Adds an entry, takes its completion, and gives its buffer.
    fn add(&mut self, tag: u64, mask: u64, len: u32) -> u64 {
        let buffer = self.rig.alloc(len as usize);
        self.next_free = (self.next_free + 1) % 8;
        self.operate(
            ADD,
            self.next_free,
            None,
            &[
                &tag.to_be_bytes()[..],
                &mask.to_be_bytes(),
                &pointer(self.rig.b.key, buffer, len),
            ]
            .concat(),
        );
        assert_eq!(self.codes(), [5]);
        buffer
    }

    fn send(&mut self, message: &[u8]) {
        let source = self.rig.store(message);
        self.rig.post(
            &mut self.sender,
            SEND,
            &[pointer(self.rig.a.key, source, message.len() as u32)],
        );
    }

    fn eager(&mut self, tag: u64, payload: &[u8]) {
        self.send(&[&header(3, tag), payload].concat());
    }

    fn rendezvous(&mut self, tag: u64, key: Mkey, payload: &[u8]) -> Vec<u8> {
        let source = self.rig.store(payload);
        let request = [
            &header(1, tag),
            &remote(key, source)[..12],
            &(payload.len() as u32).to_be_bytes(),
        ]
        .concat();
        self.send(&request);
        request
    }

    fn drain(&mut self) -> Vec<Cqe> {
        self.rig.drain(&mut self.cq)
    }

    pub fn codes(&mut self) -> Vec<u8> {
        self.drain()
            .iter()
            .inspect(|cqe| assert_eq!(cqe.bytes[40], 1))
            .map(|cqe| cqe.bytes[41])
            .collect()
    }
}

#[test]
fn a_message_takes_the_oldest_entry_that_fits_its_tag() {
    let mut t = Tagged::with(Quirks::empty());
    let buffers = [
        t.add(0x20, u64::MAX, 8),
        t.add(0x10, 0xf0, 8),
        t.add(0x11, u64::MAX, 8),
    ];
    for index in [1, 2] {
        t.eager(0x11, b"data");
        let cqe = t.drain().remove(0);
        assert_eq!(
            (cqe.kind(), cqe.bytes[41], cqe.field(42, 2), cqe.len()),
            (2, 0xa, index, 4)
        );
        assert_eq!(
            (&cqe.bytes[..16], cqe.field(32, 4)),
            (&header(3, 0x11)[..], Srq::USER_INDEX.into())
        );
        assert_eq!(t.rig.read(buffers[index as usize], 4), b"data");
    }
    t.eager(0x11, b"data");
    t.send(&[0]);
    t.send(&header(2, 0x20));
    let summary: Vec<_> = t
        .drain()
        .iter()
        .map(|cqe| (cqe.bytes[41], cqe.counter(), cqe.len(), cqe.field(8, 8)))
        .collect();
    assert_eq!(summary, [(3, 0, 20, 0), (4, 1, 1, 0), (4, 2, 16, 0)]);
    t.operate(SYNC, 0, None, &[]);
    let sync = t.drain().remove(0);
    assert_eq!((sync.kind(), sync.bytes[41], sync.field(4, 2)), (6, 7, 1));
}

#[test]
fn a_late_entry_sleeps_until_the_counts_agree() {
    for (quirks, older, count) in [
        (Quirks::empty(), 0xa, 2),
        (Quirks::SUSPEND_ALL_MATCHING, 3, 3),
    ] {
        let mut t = Tagged::with(quirks);
        t.add(1, u64::MAX, 8);
        t.eager(9, b"");
        assert_eq!(t.codes(), [3]);
        t.add(2, u64::MAX, 8);
        t.eager(1, b"");
        t.eager(2, b"");
        assert_eq!(t.codes(), [older, 3]);
        t.operate(SYNC, 0, Some(count), &[]);
        assert_eq!(t.codes(), [7]);
        t.eager(2, b"");
        assert_eq!(t.codes(), [0xa]);
        t.operate(SYNC, 0, Some(count + 1), &[]);
        assert_eq!(t.rig.broken_rules(), [Rule::TagCount]);
    }
}

/// The orders seen, over many seeds, when a removal races a match. A failed removal is 0x86.
fn races(quirks: Quirks) -> Vec<Vec<u8>> {
    let order = |seed| {
        let mut t = Tagged::new(Profile::infiniband().quirks(quirks), seed);
        t.add(1, u64::MAX, 8);
        t.eager(1, b"");
        t.operate(REMOVE, 0, None, &[]);
        t.drain()
            .iter()
            .map(|cqe| {
                if cqe.bytes[41] == 6 {
                    6 | !cqe.bytes[0] & 0x80
                } else {
                    cqe.bytes[41]
                }
            })
            .collect()
    };
    (0..40)
        .map(order)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

#[test]
fn exactly_one_of_a_removal_and_a_match_wins() {
    assert_eq!(races(Quirks::empty()), [[6, 3], [0xa, 0x86]]);
    assert_eq!(
        races(Quirks::FAILED_REMOVE_FIRST),
        [[6, 3], [0xa, 0x86], [0x86, 0xa]]
    );
}

#[test]
fn a_two_step_match_delivers_its_data_with_the_second_step() {
    for (quirks, len) in [
        (Quirks::empty(), 2000),
        (Quirks::TWO_STEP_EAGER, 4),
        (Quirks::empty(), 100_000),
    ] {
        let mut t = Tagged::with(quirks);
        let (buffer, data) = (t.add(1, u64::MAX, len as u32), pattern(len));
        t.eager(1, &data);
        t.rig.net.step();
        let first = t.rig.peek(&mut t.cq).unwrap();
        assert_eq!(
            (first.kind(), first.bytes[41], first.field(8, 8)),
            (6, 1, 1)
        );
        assert_ne!(t.rig.read(buffer, len), data);
        let second = t.drain().remove(0);
        assert_eq!(
            (
                second.kind(),
                second.bytes[41],
                second.field(8, 8),
                second.len()
            ),
            (2, 2, 0, len as u64)
        );
        assert_eq!(t.rig.read(buffer, len), data);
    }
}

#[test]
fn data_lags_behind_later_messages_only_with_the_quirk() {
    for lagging in [Quirks::empty(), Quirks::LAGGING_DATA] {
        let lags = (0..20).any(|seed| {
            let mut t = Tagged::new(
                Profile::infiniband().quirks(Quirks::TWO_STEP_EAGER | lagging),
                seed,
            );
            t.add(1, u64::MAX, 8);
            t.eager(1, b"");
            t.eager(2, b"");
            t.codes() == [1, 3, 2]
        });
        assert_eq!(lags, !lagging.is_empty());
    }
}

#[test]
fn an_eager_overflow_is_fatal_unless_the_quirk_says_otherwise() {
    let mut t = Tagged::with(Quirks::empty());
    t.add(1, u64::MAX, 3);
    t.eager(1, b"four");
    assert_eq!(
        (
            t.codes(),
            t.rig.statuses(&mut t.sender),
            t.rig.state(&t.receiver)
        ),
        (vec![1, 0xc], vec![0x12], QpState::Error)
    );

    let mut t = Tagged::with(Quirks::SURVIVABLE_EAGER_OVERFLOW);
    let buffer = t.add(1, u64::MAX, 3);
    t.eager(1, b"four");
    assert_eq!(
        (
            t.drain()[0].len(),
            t.rig.read(buffer, 4),
            t.rig.state(&t.receiver)
        ),
        (4, b"fou\0".into(), QpState::Rts)
    );
}

#[test]
fn the_card_fetches_a_rendezvous_and_sends_fin_until_it_is_taken() {
    for (quirks, fin_len) in [(Quirks::empty(), 32), (Quirks::SHORT_FIN, 16)] {
        let mut t = Tagged::with(quirks);
        let (buffer, data) = (t.add(1, u64::MAX, 5000), pattern(5000));
        let mut fin = t.rendezvous(1, t.rig.a.key, &data);
        assert_eq!(
            (
                t.codes(),
                t.rig.read(buffer, 5000),
                t.rig.statuses(&mut t.sender)
            ),
            (vec![1, 2], data, vec![0])
        );
        let landing = t.rig.post_receive(&mut t.sender, 64);
        t.rig.tick();
        fin[0] = 2;
        assert_eq!(t.rig.one(&mut t.sender.cq).len(), fin_len as u64);
        assert_eq!(t.rig.read(landing, fin_len), fin[..fin_len]);
    }
}

#[test]
fn software_gets_a_rendezvous_that_the_card_cannot_fetch() {
    let plain = Profile::infiniband();
    let two_steps = plain.clone().quirks(Quirks::TWO_STEP_SOFTWARE_RENDEZVOUS);
    for (profile, room, codes) in [
        (plain.clone().rendezvous_offload(false), 100, vec![0xb]),
        (plain, 99, vec![0xb]),
        (two_steps, 99, vec![9, 2]),
    ] {
        let mut t = Tagged::new(profile, 1);
        let buffer = t.add(1, u64::MAX, room);
        let request = t.rendezvous(1, t.rig.a.key, &pattern(100));
        assert_eq!((t.codes(), t.rig.read(buffer, 32)), (codes, request));
    }
}

#[test]
fn a_rendezvous_with_a_bad_key_is_cancelled() {
    let mut t = Tagged::with(Quirks::empty());
    t.add(1, u64::MAX, 8);
    t.rendezvous(1, Mkey(5), b"data");
    assert_eq!(
        (t.codes(), t.rig.state(&t.receiver)),
        (vec![1, 0xc], QpState::Error)
    );
}

#[test]
fn an_addition_must_name_a_free_entry() {
    for next in [0, 1, 8] {
        let mut t = Tagged::with(Quirks::empty());
        t.add(1, u64::MAX, 8);
        t.operate(ADD, next, None, &[0; 32]);
        assert_eq!(
            (t.rig.broken_rules(), t.rig.statuses(&mut t.command)),
            (vec![Rule::TagChain], vec![2])
        );
    }
}

#[test]
fn a_card_may_insist_on_33_buffers() {
    let mut t = Tagged::with(Quirks::NEEDS_33_BUFFERS | Quirks::QP_USER_INDEX);
    t.eager(1, b"");
    assert_eq!(
        (t.codes(), t.rig.broken_rules()),
        (vec![], vec![Rule::TagBuffers])
    );
    t.rig.post_shared(t.rig.b, &mut t.srq);
    t.rig.tick();
    assert_eq!(t.drain()[0].field(32, 4), u64::from(Qp::USER_INDEX));
}

#[test]
fn a_broken_card_matches_the_wrong_entry_and_spoils_what_it_fetches() {
    let mut t = Tagged::new(
        Profile::infiniband()
            .defect(Defect::WrongTagMatch)
            .defect(Defect::CorruptRendezvous),
        1,
    );
    let buffers = [t.add(1, u64::MAX, 2), t.add(2, u64::MAX, 2)];
    t.rendezvous(1, t.rig.a.key, &[1, 1]);
    assert_eq!(t.codes(), [1, 2]);
    assert_eq!(
        buffers.map(|buffer| t.rig.read(buffer, 2)),
        [[0, 0], [1, 0xfe]]
    );
}

#[test]
fn an_entry_added_while_an_unexpected_message_arrives_is_late() {
    let mut t = Tagged::with(Quirks::empty());
    let buffer = pointer(t.rig.b.key, t.rig.alloc(4000), 4000);
    t.rig.write(t.srq.ring + 16, &buffer);
    t.eager(1, &pattern(3000));
    t.rig.net.step();
    let lost = Fault::LosePackets { times: 2 };
    t.rig.net.inject(t.rig.a.card, lost).unwrap();
    assert_eq!(t.codes(), NONE);
    t.add(1, u64::MAX, 8);
    t.eager(1, b"");
    assert_eq!(t.codes(), [3, 3]);
}

#[test]
fn a_match_that_is_cut_off_is_cancelled() {
    for rendezvous in [false, true] {
        let mut t = Tagged::with(Quirks::empty());
        let (buffer, data) = (t.add(1, u64::MAX, 9000), pattern(9000));
        if rendezvous {
            t.rendezvous(1, t.rig.a.key, &data);
        } else {
            t.eager(1, &data);
        }
        while t.rig.read(buffer, 1) == [0] {
            assert!(t.rig.net.step());
        }
        t.rig.set_state(&t.receiver, QpState::Error);
        assert_eq!(t.codes(), [1, 0xc]);
        assert_eq!(t.rig.read(buffer + 8999, 1), [0]);
    }
}

#[test]
fn of_unsignalled_operations_only_syncs_free_their_own_slots() {
    for (operation, broken) in [(SYNC, None), (REMOVE, Some(Rule::RingOverrun))] {
        let mut tagged = Tagged::with(Quirks::empty());
        for _ in 0..=1 << Qp::LOG_BLOCKS {
            tagged.post_operation(operation, 0, 0, Some(0), &[]);
            tagged.rig.net.run_until_idle();
        }
        assert_eq!(tagged.rig.broken_rules().first().copied(), broken);
    }
}
