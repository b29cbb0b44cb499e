//! XRC: domains, shared queues, and targets that outlive their creator.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::{env, io, process};

use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Cause, Completion, CompletionQueue, ConnectOptions, Device, Endpoint, Inline, Op, Pool,
    QpAttributes, QpHandle, QpNumber, QpOptions, QpState, QpType, Refusal, Request, Srq, SrqNumber,
    SrqOptions, XrcDomain, XrcOpen,
};

use super::{failure, refused};
use crate::harness::{
    ALL_ACCESS, End, Host, Outcome, Rig, connect, device_options, expect, filled, named_device,
    on_any_card, on_fabric, pattern, skip,
};

/// An XRC queue with a CQ and buffers of its own.
struct Inbox {
    srq: Srq,
    cq: CompletionQueue,
    pool: Pool,
}

impl Inbox {
    fn new(host: &Host, domain: &XrcDomain) -> anyhow::Result<Self> {
        let cq = host.device.create_cq(4)?;
        Ok(Self {
            srq: host.pd.create_xrc_srq(domain, &SrqOptions::new(4), &cq)?,
            cq,
            pool: host.pd.create_pool(4, 4096)?,
        })
    }

    /// Checks that a message from `sender` arrives here through `target`.
    fn hears(&mut self, sender: &mut End, target: QpNumber, len: usize) -> Outcome {
        let message = pattern(self.srq.number().get().into(), len);
        self.srq.recv(1, self.pool.take().expect("a free buffer"))?;
        let request = Request::send(2, filled(&mut sender.pool, &message)).immediate(3);
        sender.qp.sender().post(request.to_srq(self.srq.number()))?;
        expect(&mut sender.cq, 2).status()?;
        let done = expect(&mut self.cq, 1);
        assert_eq!(
            (done.data(), done.immediate(), done.queue_pair()),
            (&*message, Some(3), target)
        );
        assert_eq!(done.context(), Completion::NO_CONTEXT);
        Ok(())
    }
}

fn initiator(host: &Host) -> anyhow::Result<End> {
    host.end(&QpOptions::new(QpType::XrcInitiator))
}

fn connected(rig: &Rig, domain: &XrcDomain) -> anyhow::Result<(End, QpHandle)> {
    let target = domain.create_target(&ConnectOptions {
        access: ALL_ACCESS,
        ..ConnectOptions::default()
    })?;
    let sender = initiator(&rig.a)?;
    connect(&sender.qp, &target)?;
    Ok((sender, target))
}

#[test]
fn one_connection_reaches_every_queue_of_the_domain_with_every_operation() -> Outcome {
    on_any_card(|rig| {
        let domain = rig.b.device.create_xrc_domain()?;
        let (mut a, target) = connected(rig, &domain)?;
        let mut inboxes = [Inbox::new(&rig.b, &domain)?, Inbox::new(&rig.b, &domain)?];
        for len in [0, 8, 33, 4096, 1] {
            inboxes
                .iter_mut()
                .try_for_each(|it| it.hears(&mut a, target.number(), len))?;
        }
        // The queue that a request names decides the protection domain.
        let (region, srq) = (
            rig.b.pd.create_region(8, ALL_ACCESS)?,
            inboxes[0].srq.number(),
        );
        let mut batch = a.qp.sender().batch();
        batch.post(Request::write(0, Inline(&40u64.to_ne_bytes()), region.remote()).to_srq(srq))?;
        batch.post(
            Request::fetch_add(1, filled(&mut a.pool, &[0; 8]), region.remote(), 2).to_srq(srq),
        )?;
        batch.post(
            Request::read(2, filled(&mut a.pool, &[0; 8]), region.remote())
                .to_srq(srq)
                .fence(),
        )?;
        batch.ring();
        assert_eq!(expect(&mut a.cq, 0).op(), Op::Write);
        for (id, value) in [(1, 40u64), (2, 42)] {
            assert_eq!(
                expect(&mut a.cq, id).into_buffer().as_deref(),
                Some(&value.to_ne_bytes()[..])
            );
        }
        assert_eq!(
            a.qp.sender()
                .send_inline(0, b"no queue named")
                .unwrap_err()
                .reason,
            Refusal::WrongQpType
        );
        assert_eq!(inboxes[0].srq.query()?.depth, 4);
        Ok(())
    })
}

#[test]
fn a_queue_of_another_domain_is_out_of_reach() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _target) = connected(rig, &rig.b.device.create_xrc_domain()?)?;
        let mut stranger = Inbox::new(&rig.b, &rig.b.device.create_xrc_domain()?)?;
        stranger
            .srq
            .recv(1, stranger.pool.take().expect("a free buffer"))?;
        a.qp.sender()
            .post(Request::send(2, Inline(b"astray")).to_srq(stranger.srq.number()))?;
        assert_eq!(failure(&mut a.cq), (2, Cause::RemoteInvalidRequest));
        assert!(stranger.cq.poll().is_none());
        Ok(())
    })
}

#[test]
fn a_target_lives_until_its_last_handle_goes() -> Outcome {
    on_any_card(|rig| {
        let (domain, options) = (rig.b.device.create_xrc_domain()?, ConnectOptions::default());
        let (mut inbox, (mut a, created)) =
            (Inbox::new(&rig.b, &domain)?, connected(rig, &domain)?);
        let number = created.number();
        let [first, second] = [
            domain.open_target(number, &options)?,
            domain.open_target(number, &options)?,
        ];
        for handle in [created, first, second] {
            assert_eq!(
                (handle.number(), handle.state()?),
                (number, QpState::ReadyToSend)
            );
            inbox.hears(&mut a, number, 100)?;
        }
        refused(
            domain.open_target(number, &options),
            "is not an XRC target QP of this domain",
        );
        Ok(())
    })
}

#[test]
fn a_wrong_number_domain_or_type_is_a_clear_error() -> Outcome {
    on_any_card(|rig| {
        let (domain, options) = (rig.b.device.create_xrc_domain()?, ConnectOptions::default());
        let elsewhere = rig.b.device.create_xrc_domain()?.create_target(&options)?;
        let (rc, sender) = (rig.b.end(&QpOptions::default())?, initiator(&rig.b)?);
        for number in [
            QpNumber::new(0xab_cdef),
            elsewhere.number(),
            rc.qp.number(),
            sender.qp.number(),
        ] {
            refused(
                domain.open_target(number, &options),
                &format!("{number} is not an XRC target QP of this domain"),
            );
        }
        refused(
            rig.b.end(&QpOptions::new(QpType::XrcTarget)).map(drop),
            "which an XRC domain makes",
        );
        refused(Inbox::new(&rig.a, &domain).map(drop), "another open device");
        let inbox = Inbox::new(&rig.b, &domain)?;
        refused(
            rig.b
                .pd
                .create_qp(&QpOptions::default().srq(&inbox.srq), &rc.cq, &rc.cq),
            "is an XRC one",
        );
        Ok(())
    })
}

#[test]
fn an_initiator_is_created_with_no_srq_and_no_receive_ring() -> Outcome {
    on_fabric(Fabric::new(), Profile::infiniband(), |rig| {
        let mut a = initiator(&rig.a)?;
        assert_eq!(
            (rig.a.card().qps()[0].ring, a.qp.options().receive_depth),
            (None, 0)
        );
        let buffer = a.buffer();
        assert_eq!(
            a.qp.receiver().recv(0, buffer).unwrap_err().reason,
            Refusal::NoQueue
        );
        let srq = rig.a.pd.create_srq(&SrqOptions::new(1))?;
        refused(
            rig.a
                .end(&QpOptions::new(QpType::XrcInitiator).srq(&srq))
                .map(drop),
            "cannot receive",
        );
        let astray = Request::nop(0).to_srq(SrqNumber::new(1));
        a.qp.connect(&a.qp.endpoint()?)?;
        assert_eq!(
            a.qp.sender().post(astray).unwrap_err().reason,
            Refusal::WrongQpType
        );
        Ok(())
    })
}

#[test]
fn a_file_shares_a_domain_between_two_opens_of_the_device() -> Outcome {
    on_any_card(|rig| {
        let file = tempfile::tempfile()?;
        let other = match named_device() {
            Some(_) => Device::open_with(&rig.b.device.info().name, &device_options())?,
            None => Device::open_sim_with(rig.b.card(), &device_options())?,
        };
        refused(other.open_xrc_domain(&file, XrcOpen::Existing), "has no");
        let theirs = other.open_xrc_domain(&file, XrcOpen::CreateNew)?;
        refused(
            rig.b.device.open_xrc_domain(&file, XrcOpen::CreateNew),
            "already",
        );
        let ours = rig.b.device.open_xrc_domain(&file, XrcOpen::OpenOrCreate)?;
        let (mut a, created) = connected(rig, &theirs)?;
        let opened = ours.open_target(created.number(), &ConnectOptions::default())?;
        drop((created, theirs, other));
        Inbox::new(&rig.b, &ours)?.hears(&mut a, opened.number(), 100)
    })
}

/// Holds the device, the domain's file and the initiator's endpoint, one to a line.
const CREATOR: &str = "MLX5_TEST_XRC_CREATOR";

/// Creates and connects a target, prints its endpoint, and exits with nothing dropped once told to.
fn be_the_creator(orders: &str) -> Outcome {
    let [device, path, initiator] = orders.lines().collect::<Vec<_>>()[..] else {
        anyhow::bail!("bad orders")
    };
    let domain = Device::open_with(device, &device_options())?
        .open_xrc_domain(File::open(path)?, XrcOpen::Existing)?;
    let target = domain.create_target(&ConnectOptions::default())?;
    target.connect(&initiator.parse()?)?;
    println!("\n{}", target.endpoint()?);
    io::stdin().read_to_end(&mut Vec::new())?;
    process::exit(0)
}

#[test]
fn the_opener_still_receives_after_the_creating_process_has_exited() -> Outcome {
    if let Ok(orders) = env::var(CREATOR) {
        return be_the_creator(&orders);
    }
    if named_device().is_none() {
        return skip("the embedded card lives in one process");
    }
    on_any_card(|rig| {
        let file = tempfile::NamedTempFile::new()?;
        let domain = rig.b.device.open_xrc_domain(&file, XrcOpen::CreateNew)?;
        let (mut inbox, mut a) = (Inbox::new(&rig.b, &domain)?, initiator(&rig.a)?);
        let orders = format!(
            "{}\n{}\n{}",
            rig.b.device.info().name,
            file.path().display(),
            a.qp.endpoint()?
        );
        let mut creator = Command::new(env::current_exe()?)
            .args(["--nocapture", "the_opener_still_receives_after"])
            .env(CREATOR, orders)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(creator.stdout.take().expect("a pipe")).lines();
        let target: Endpoint = lines
            .find_map(|line| line.ok()?.parse().ok())
            .expect("the creator's endpoint");
        let opened = domain.open_target(target.qp, &ConnectOptions::default())?;
        a.qp.connect(&target)?;
        inbox.hears(&mut a, target.qp, 100)?;
        // Waiting closes its input.
        assert!(creator.wait()?.success());
        inbox.hears(&mut a, target.qp, 200)?;
        assert_eq!(opened.query()?.attributes.remote_qp, Some(a.qp.number()));
        drop(opened);
        refused(
            domain.open_target(target.qp, &ConnectOptions::default()),
            "is not an XRC target",
        );
        Ok(())
    })
}

#[test]
fn whichever_handle_resets_a_target_none_connects_it_over_its_old_receives() -> Outcome {
    on_any_card(|rig| {
        for (resets, connects) in [(0, 0), (0, 1), (1, 0), (1, 2)] {
            let domain = rig.b.device.create_xrc_domain()?;
            let mut inbox = Inbox::new(&rig.b, &domain)?;
            let (mut sender, target) = connected(rig, &domain)?;
            let open = || domain.open_target(target.number(), &ConnectOptions::default());
            let handles = [target.clone(), open()?, open()?];
            (inbox.srq).recv(1, inbox.pool.take().expect("a free buffer"))?;
            let request = Request::send(2, filled(&mut sender.pool, b"old"));
            sender
                .qp
                .sender()
                .post(request.to_srq(inbox.srq.number()))?;
            expect(&mut sender.cq, 2).status()?;

            handles[resets].modify(&QpAttributes::for_state(QpState::Reset))?;
            let successor = initiator(&rig.a)?.qp.endpoint()?;
            let refusal = handles[connects].connect(&successor).unwrap_err();
            assert!(
                refusal.to_string().contains("poll its SRQ's CQ"),
                "{refusal}"
            );
            assert_eq!(expect(&mut inbox.cq, 1).data(), b"old");
            handles[connects].connect(&successor)?;
        }
        Ok(())
    })
}
