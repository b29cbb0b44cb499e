//! Against `tests/peers/tag_peer.c`, whose path is in `MLX5_TEST_TAG_PEER`.

use std::env;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, ensure};
use mlx5_direct::tagged::{ANY, EXACT, PeerAddress, PeerTerms};
use mlx5_direct::{ConnectOptions, Endpoint, Lid, Mtu, PoolOptions, Psn, QpNumber};

use super::{HUB, Star, options};
use crate::harness::{Outcome, filled, named_device, on_any_card, skip};

const EAGER_LIMIT: usize = 4096;
const LONGEST: usize = 300_000;

struct Program {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Program {
    fn start(path: &str, device: &str) -> anyhow::Result<Self> {
        let mut command = Command::new(path);
        let mut child = (command
            .arg(device)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()))
        .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        Ok(Self { child, answers })
    }

    fn ask(&mut self, command: &str) -> anyhow::Result<String> {
        writeln!(self.child.stdin.as_mut().context("no pipe")?, "{command}")?;
        Ok(self.answers.next().context("the peer has ended")??)
    }

    fn expect(&mut self, command: &str, answer: &str) -> Outcome {
        let got = self.ask(command)?;
        ensure!(got == answer, "`{command}` gave `{got}`, not `{answer}`");
        Ok(())
    }

    fn connect(&mut self, local: &PeerAddress) -> anyhow::Result<PeerAddress> {
        let (sending, receiving) = (local.sending.qp.get(), local.receiving.qp.get());
        let answer = self.ask(&format!(
            "connect {} {sending} {receiving}",
            local.sending.lid
        ))?;
        let numbers: Vec<u32> = answer
            .split(' ')
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        let endpoint = |qp| Endpoint {
            qp: QpNumber::new(qp),
            lid: Lid::new(numbers[0] as u16),
            read_depth: 4,
            ..local.sending
        };
        Ok(PeerAddress {
            sending: endpoint(numbers[1]),
            receiving: endpoint(numbers[2]),
            terms: PeerTerms::foreign(EAGER_LIMIT as u32),
        })
    }
}

fn payload(tag: u64, len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (tag as usize + at + at / 251) as u8)
        .collect()
}

/// Each size, to a receive that is posted first and to one that is not.
fn exchange(star: &mut Star, program: &mut Program) -> Outcome {
    let sizes = [0, 8, 2000, EAGER_LIMIT, EAGER_LIMIT + 1, LONGEST];
    let cases = sizes
        .into_iter()
        .flat_map(|len| [(len, true), (len, false)]);
    for (tag, (len, expected)) in (0x0102_0304_0506_0700u64..).zip(cases) {
        let (peer, long) = (star[HUB].peers[0], len > EAGER_LIMIT);
        if expected {
            program.expect(&format!("post {tag} {EXACT} {LONGEST}"), "ok")?;
        }
        let source = filled(&mut star[HUB].pool, &payload(tag, len));
        star[HUB].endpoint.send(1, peer, tag, source)?;
        let how = if expected { "matched" } else { "unexpected" };
        program.expect("next", &format!("{how} {tag} {len}"))?;
        let sent = star.sent(HUB, 1);
        sent.status()?;

        let send = format!("{} {tag} {len}", if long { "rendezvous" } else { "eager" });
        if !expected {
            program.expect(&send, "ok")?;
            star.until_waiting(HUB, 1);
        }
        let target = sent.into_buffer().context("no buffer")?;
        star[HUB].endpoint.recv(2, 0, ANY, target)?;
        if expected {
            program.expect(&send, "ok")?;
        }
        let done = star.received(HUB, 2);
        done.status()?;
        ensure!(
            done.envelope()
                .is_some_and(|it| (it.peer, it.tag) == (peer, tag))
        );
        ensure!(
            done.data() == payload(tag, len),
            "wrong bytes from `{send}`"
        );
        if long {
            program.expect("next", &format!("fin {tag} {len}"))?;
        }
    }
    let by_card = if star[HUB].is_offloaded() {
        sizes.len()
    } else {
        0
    };
    ensure!(
        star[HUB].counts().card_matches == by_card as u64,
        "{:?}",
        star[HUB].counts()
    );
    Ok(())
}

#[test]
fn eager_and_rendezvous_messages_pass_both_ways() -> Outcome {
    let (Ok(path), Some(device)) = (env::var("MLX5_TEST_TAG_PEER"), named_device()) else {
        return skip("it needs the libibverbs peer: run `cargo xtask vm-test tag-peer`");
    };
    let device = env::var("MLX5_TEST_PEER_DEVICE").unwrap_or(device);
    let connection = ConnectOptions {
        psn: Some(Psn::new(0)),
        mtu: Mtu::from_bytes(1024),
        ..ConnectOptions::default()
    };
    let options = options()
        .eager_limit(EAGER_LIMIT as u32)
        .connection(connection);
    on_any_card(|rig| {
        for list_size in [127, 0] {
            let mut program = Program::start(&path, &device)?;
            let star = &mut Star::new(rig, &options.clone().list_size(list_size), 0)?;
            let hub = &mut star[HUB];
            ensure!(
                hub.is_offloaded() == (list_size != 0),
                "the card has no tag list"
            );
            hub.pool =
                (rig.a.pd).create_pool_with(&PoolOptions::new(2, LONGEST).remote_read(true))?;
            let peer = hub.endpoint.create_peer()?;
            let remote = program.connect(&hub.endpoint.address(peer)?)?;
            hub.endpoint.connect(peer, &remote)?;
            hub.peers.push(peer);
            exchange(star, &mut program)?;
            // Waiting closes its input, which ends it.
            ensure!(program.child.wait()?.success(), "the peer failed");
        }
        Ok(())
    })
}
