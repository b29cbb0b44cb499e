//! DC to and from `tests/peers/dc_peer.c`, which runs on libmlx5.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv6Addr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mlx5_direct::verbs::dc::{DcAddress, DcKey, DcPool, DcPoolOptions, DcTargetOptions};
use mlx5_direct::{Cause, Gid, Inline, Lid, QpNumber, RemoteKey, RemoteSlice, Request, SrqOptions};

use crate::harness::*;
use crate::libibverbs_peer::Peer;

fn finish(pool: &mut DcPool) -> Result<mlx5_direct::Completion> {
    let done = pool.wait_timeout(PATIENCE)?;
    done.status()?;
    Ok(done)
}

#[test]
fn every_operation_works_with_libmlx5_in_both_directions() -> Outcome {
    let Ok(command) = env::var("MLX5_TEST_DC_PEER") else {
        return skip("it needs the libmlx5 peer of `cargo xtask vm-test dc`");
    };
    on_any_card(|rig| {
        let mut words = command.split_whitespace();
        let mut process = Command::new(words.next().context("a program")?)
            .args(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut input = process.stdin.take().context("a pipe")?;
        let mut answers = BufReader::new(process.stdout.take().context("a pipe")?).lines();
        let theirs = answers.next().context("the peer gave no address")??;
        let mut ask = move |command: &str, wanted: &str| {
            writeln!(input, "{command}")?;
            let answer = answers
                .next()
                .with_context(|| format!("the peer died in `{command}`"))??;
            ensure!(
                answer == wanted,
                "`{command}` gave `{answer}`, not `{wanted}`"
            );
            Ok(())
        };

        let (pd, device) = (&rig.a.pd, &rig.a.device);
        let (mut srq, mut cq) = (pd.create_srq(&SrqOptions::new(4))?, device.create_cq(4)?);
        let mut buffers = pd.create_pool(8, 64 << 10)?;
        srq.fill(0, &mut buffers)?;
        let target =
            pd.create_dc_target(&DcTargetOptions::default().access(ALL_ACCESS), &srq, &cq)?;
        let (ours, region) = (target.address(), pd.create_region(1 << 16, ALL_ACCESS)?);

        // libmlx5 starts, at first with a wrong key.
        let (gid, offered) = (Ipv6Addr::from(ours.gid.octets()), region.remote());
        let aim = |key: u64| {
            let (lid, target) = (ours.lid.get(), ours.target.get());
            format!(
                "aim {lid} {gid} {target} {key} {} {}",
                offered.address(),
                offered.key().get()
            )
        };
        ask(&aim(ours.key.get() ^ 1), "ok")?;
        ask("send 1 8", "failed 10")?;
        ask(&aim(ours.key.get()), "ok")?;
        ask("send 2 50000", "ok")?;
        assert_eq!(expect(&mut cq, 0).data(), Peer::payload(2, 50_000));
        ask("send-imm 3 5", "ok")?;
        let message = expect(&mut cq, 0);
        assert_eq!(
            (message.data(), message.immediate()),
            (&Peer::payload(3, 5)[..], Some(3))
        );
        ask("write 100 4 30000", "ok")?;
        let mut written = vec![0; 30_000];
        region.read_at(100, &mut written)?;
        assert_eq!(written, Peer::payload(4, 30_000));
        region.write_at(64, &Peer::payload(5, 20_000))?;
        ask("read 64 5 20000", "ok")?;
        ask("add 8 7", "0")?;
        ask("swap 8 7 9", "7")?;
        ask("add 8 0", "9")?;

        // Then we do, likewise, with one initiator that so has to recover.
        let [lid, gid, number, key, memory, rkey] = theirs.split(' ').collect::<Vec<_>>()[..]
        else {
            anyhow::bail!("not an address: {theirs}");
        };
        let address = DcAddress {
            target: QpNumber::new(number.parse()?),
            key: DcKey::new(key.parse()?),
            lid: Lid::new(lid.parse()?),
            gid: Gid::new(gid.parse::<Ipv6Addr>()?.octets()),
            mtu: ours.mtu,
        };
        let remote = RemoteSlice::new(memory.parse()?, 1 << 20, RemoteKey::new(rkey.parse()?));
        let options = DcPoolOptions::default().initiators(1);
        let mut pool = pd.create_dc_pool(&options, device.create_cq(options.cq_capacity())?)?;
        let wrong = DcAddress {
            key: DcKey::new(address.key.get() ^ 1),
            ..address
        };
        let (wrong, peer) = (pool.add_peer(&wrong, 0)?, pool.add_peer(&address, 1)?);
        pool.send_inline(wrong, 0, b"refused")?;
        pool.send(peer, 1, filled(&mut buffers, &Peer::payload(6, 50_000)))?;
        pool.post(
            peer,
            Request::send(2, Inline(&Peer::payload(7, 5))).immediate(7),
        )?;
        // A refusal that is slow to come is overtaken, on a new initiator.
        let ends = (0..3).map(|_| pool.wait_timeout(PATIENCE));
        let mut ends = ends.collect::<Result<Vec<_>, _>>()?;
        ends.sort_by_key(|done| done.context());
        let ends = ends
            .into_iter()
            .map(|it| (it.id(), it.status().err().map(|it| it.cause)));
        assert!(ends.eq([(0, Some(Cause::RemoteAccess)), (1, None), (2, None)]));
        ask("receive 6", "50000")?;
        ask("receive 7", "5 7")?;
        pool.write(
            peer,
            3,
            filled(&mut buffers, &Peer::payload(8, 30_000)),
            remote.slice(100..)?,
        )?;
        drop(finish(&mut pool)?);
        ask("check 100 8 30000", "ok")?;
        ask("fill 64 9 20000", "ok")?;
        pool.read(
            peer,
            4,
            filled(&mut buffers, &[0; 20_000]),
            remote.slice(64..)?,
        )?;
        assert_eq!(
            &finish(&mut pool)?.into_buffer().context("a buffer")?[..],
            Peer::payload(9, 20_000)
        );
        let mut word = || filled(&mut buffers, &[0xff; 8]);
        pool.post(peer, Request::fetch_add(5, word(), remote, 7))?;
        pool.post(peer, Request::compare_swap(6, word(), remote, 7, 9))?;
        pool.post(peer, Request::fetch_add(7, word(), remote, 0))?;
        for old in [0_u64, 7, 9] {
            assert_eq!(
                finish(&mut pool)?.into_buffer().context("a buffer")?[..],
                old.to_ne_bytes()
            );
        }

        // The end of its input ends the peer.
        drop(ask);
        let status = process.wait()?;
        ensure!(status.success(), "the peer ended with {status}");
        Ok(())
    })
}
