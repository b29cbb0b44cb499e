//! Tagged messages to and from `tests/peers/tag_peer.c`, which runs on libibverbs.

use std::env;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Access, Completion, CompletionQueue, Endpoint, Lid, Mtu, Op, Pool, PoolOptions, Psn, QpNumber,
    QpOptions, QueuePair, RendezvousHeader, TagHeader, TagOpcode, TagSrq, TagSrqOptions,
    UnexpectedCount,
};

use crate::harness::{Host, Outcome, Rig, expect, filled, next, on_any_card, skip};

const EXACT: u64 = !0;
/// Every byte differs, so that a wrong byte order cannot match.
const TAG: u64 = 0x8102_0304_0506_0708;
const CAPACITY: usize = 80_000;
/// Around the sizes that a completion entry can carry, and past the MTU.
const EAGER_SIZES: [usize; 7] = [0, 1, 32, 48, 64, 65, 9000];
const RENDEZVOUS_SIZES: [usize; 3] = [1, 4097, CAPACITY];

/// The C program, whose opening comment lists its commands.
pub struct Peer {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// Runs `test` beside a peer on the second card, if `MLX5_TEST_TAG_PEER` names the program.
    pub fn beside(test: impl Fn(&Rig, &mut Self) -> Outcome) -> Outcome {
        let Some(program) = env::var_os("MLX5_TEST_TAG_PEER") else {
            return skip("it needs the libibverbs peer of `cargo xtask vm-test tag-peer`");
        };
        let device = env::var("MLX5_TEST_PEER_DEVICE").or_else(|_| env::var("MLX5_TEST_DEVICE"))?;
        on_any_card(|rig| {
            let mut process = Command::new(&program)
                .arg(&device)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let answers = BufReader::new(process.stdout.take().context("a pipe")?).lines();
            let mut peer = Self { process, answers };
            test(rig, &mut peer)?;
            let status = peer.process.wait()?;
            ensure!(status.success(), "the peer ended with {status}");
            Ok(())
        })
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        writeln!(self.process.stdin.as_ref().context("a pipe")?, "{command}")?;
        Ok(self
            .answers
            .next()
            .with_context(|| format!("the peer died during `{command}`"))??)
    }

    pub fn expect(&mut self, command: &str, answer: &str) -> Outcome {
        let got = self.ask(command)?;
        ensure!(got == answer, "`{command}` gave `{got}`, not `{answer}`");
        Ok(())
    }

    /// What the peer sends, and requires to receive, under `tag`.
    pub fn payload(tag: u64, len: usize) -> Vec<u8> {
        (0..len)
            .map(|at| (tag as u8).wrapping_add((at + at / 251) as u8))
            .collect()
    }

    /// Connects the peer to our two QPs, which must start from PSN 0. Returns its own two, the
    /// sending one first.
    pub fn connect(&mut self, sending: &Endpoint, receiving: QpNumber) -> Result<[Endpoint; 2]> {
        let (lid, qp) = (sending.lid.get(), sending.qp.get());
        let theirs = self.ask(&format!("connect {lid} {qp} {}", receiving.get()))?;
        let theirs: Vec<u32> = theirs
            .split(' ')
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        let lid = Lid::new(theirs[0].try_into()?);
        Ok([theirs[1], theirs[2]].map(|qp| Endpoint {
            qp: QpNumber::new(qp),
            lid,
            mtu: Mtu::Bytes1024,
            read_depth: 4,
            ..*sending
        }))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Our side, on the tag list API.
struct Ours {
    sending: QueuePair,
    _receiving: QueuePair,
    srq: TagSrq,
    sends: CompletionQueue,
    arrivals: CompletionQueue,
    /// Remotely readable, as the source of a rendezvous has to be.
    pool: Pool,
    handled: u16,
}

impl Ours {
    fn new(host: &Host, peer: &mut Peer) -> Result<Self> {
        let list = TagSrqOptions::new(7).untagged_depth(64);
        let mut options = QpOptions::default().access(Access::REMOTE_READ);
        options.connection.psn = Some(Psn::new(0));
        let arrivals = host.device.create_cq(list.cq_capacity())?;
        let sends = host.device.create_cq(options.send_cq_capacity())?;
        let mut srq = host.pd.create_tag_srq(&list, &arrivals)?;
        let mut pool = host
            .pd
            .create_pool_with(&PoolOptions::new(72, CAPACITY).remote_read(true))?;
        for id in 1000..1064 {
            srq.untagged
                .recv(id, pool.take().context("a free buffer")?)?;
        }
        let options = options.srq(&srq);
        let sending = host.pd.create_qp(&options, &sends, &arrivals)?;
        let _receiving = host
            .pd
            .create_qp(&options.send_depth(0), &arrivals, &arrivals)?;
        let [their_sending, their_receiving] =
            peer.connect(&sending.endpoint()?, _receiving.number())?;
        sending.connect(&their_receiving)?;
        _receiving.connect(&their_sending)?;
        Ok(Self {
            sending,
            _receiving,
            srq,
            sends,
            arrivals,
            pool,
            handled: 0,
        })
    }

    fn send(&mut self, header: TagHeader, rest: &[u8]) -> Outcome {
        let message = filled(&mut self.pool, &[&header.to_bytes(), rest].concat());
        self.sending.sender().send(1, message)?;
        Ok(expect(&mut self.sends, 1).status()?)
    }

    /// Offers a payload for the peer to read, and waits for its FIN.
    fn send_rendezvous(&mut self, tag: u64, len: usize) -> Outcome {
        let source = filled(&mut self.pool, &Peer::payload(tag, len));
        let remote = source.remote().context("a readable pool")?;
        let request = RendezvousHeader {
            address: remote.address(),
            key: remote.key(),
            len: len as u32,
        };
        let header = TagHeader {
            opcode: TagOpcode::Rendezvous,
            context: 0x0a0b_0c0d,
            tag,
        };
        self.send(header, &request.to_bytes())?;
        let fin = self.arrival(Op::Receive)?;
        assert_eq!(
            TagHeader::parse(fin.data())?.0,
            TagHeader {
                opcode: TagOpcode::Finished,
                ..header
            }
        );
        Ok(())
    }

    /// Adds a receive, and waits until the card can match it.
    fn post(&mut self, tag: u64, mask: u64) -> Outcome {
        self.srq
            .list
            .add(2, tag, mask, self.pool.take().context("a free buffer")?)?;
        self.srq.list.sync(3, UnexpectedCount::new(self.handled))?;
        Ok(expect(&mut self.arrivals, 3).status()?)
    }

    /// The next arrival that is more than a notice.
    fn arrival(&mut self, op: Op) -> Result<Completion> {
        let done = std::iter::repeat_with(|| next(&mut self.arrivals))
            .find(|done| done.op() != Op::TagMatched)
            .context("an arrival")?;
        done.status()?;
        assert_eq!(done.op(), op);
        self.handled += u16::from(op == Op::Unexpected);
        Ok(done)
    }
}

#[test]
fn our_eager_messages_reach_libibverbs() -> Outcome {
    Peer::beside(|rig, peer| {
        let mut ours = Ours::new(&rig.a, peer)?;
        for len in EAGER_SIZES {
            let tag = TAG + len as u64;
            ours.send(TagHeader::eager(tag, 0), &Peer::payload(tag, len))?;
            peer.expect("next", &format!("unexpected {tag} {len}"))?;
            peer.expect(&format!("post {TAG} {} {CAPACITY}", EXACT << 16), "ok")?;
            ours.send(TagHeader::eager(tag, 0), &Peer::payload(tag, len))?;
            peer.expect("next", &format!("matched {tag} {len}"))?;
        }
        Ok(())
    })
}

#[test]
fn eager_messages_of_libibverbs_reach_us() -> Outcome {
    Peer::beside(|rig, peer| {
        let mut ours = Ours::new(&rig.a, peer)?;
        for len in EAGER_SIZES {
            let tag = TAG + len as u64;
            let payload = Peer::payload(tag, len);
            peer.expect(&format!("eager {tag} {len}"), "ok")?;
            let done = ours.arrival(Op::Unexpected)?;
            assert_eq!(
                TagHeader::parse(done.data())?,
                (TagHeader::eager(tag, 0), &payload[..])
            );
            ours.post(TAG, EXACT << 16)?;
            peer.expect(&format!("eager {tag} {len}"), "ok")?;
            let done = ours.arrival(Op::TagReceive)?;
            assert_eq!((done.tag(), done.data()), (Some(tag), &payload[..]));
        }
        Ok(())
    })
}

#[test]
fn our_rendezvous_are_finished_by_the_peer_or_its_card() -> Outcome {
    Peer::beside(|rig, peer| {
        let mut ours = Ours::new(&rig.a, peer)?;
        for len in RENDEZVOUS_SIZES {
            ours.send_rendezvous(TAG, len)?;
            peer.expect("next", &format!("unexpected {TAG} {len}"))?;
            peer.expect(&format!("post {TAG} {EXACT} {CAPACITY}"), "ok")?;
            ours.send_rendezvous(TAG, len)?;
            peer.expect("next", &format!("matched {TAG} {len}"))?;
        }
        Ok(())
    })
}

#[test]
fn rendezvous_of_libibverbs_are_finished_by_us_or_our_card() -> Outcome {
    Peer::beside(|rig, peer| {
        let mut ours = Ours::new(&rig.a, peer)?;
        for len in RENDEZVOUS_SIZES {
            let payload = Peer::payload(TAG, len);
            peer.expect(&format!("rendezvous {TAG} {len}"), "ok")?;
            let request = ours.arrival(Op::Unexpected)?;
            let (header, rest) = TagHeader::parse(request.data())?;
            assert_eq!((header.opcode, header.tag), (TagOpcode::Rendezvous, TAG));
            let target = filled(&mut ours.pool, &vec![0; len]);
            ours.sending
                .sender()
                .read(4, target, RendezvousHeader::parse(rest)?.0.remote())?;
            assert_eq!(
                expect(&mut ours.sends, 4).into_buffer().as_deref(),
                Some(&payload[..])
            );
            ours.send(
                TagHeader {
                    opcode: TagOpcode::Finished,
                    ..header
                },
                &[],
            )?;
            peer.expect("next", &format!("fin {TAG} {len}"))?;

            ours.post(TAG, EXACT)?;
            peer.expect(&format!("rendezvous {TAG} {len}"), "ok")?;
            let done = ours.arrival(Op::TagReceive)?;
            assert_eq!((done.tag(), done.data()), (Some(TAG), &payload[..]));
            peer.expect("next", &format!("fin {TAG} {len}"))?;
        }
        Ok(())
    })
}
