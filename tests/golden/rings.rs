//! The cases that post to a ring or arm a CQ.

use anyhow::{Result, bail, ensure};
use mlx5_direct::sim::{Fabric, QueueMemory};
use mlx5_direct::{
    AddressAttributes, Destination, GidIndex, GlobalRoute, Inline, InlineParts, Lid, ListOptions,
    QpFlags, QpNumber, QpOptions, QpType, QueueKey, RemoteKey, RemoteSlice, Request, SrqNumber,
    SrqOptions, TagSrqOptions, UnexpectedCount, Wake,
};
use serde_json::Value;

use crate::bench::{Bench, FILLS, Fields, Watch, complete_send};
use crate::difference::Difference;

const BLOCK: usize = 64;
const UAR: usize = 4096;
const END_OF_LIST: &str = "00000000000001000000000000000000";

/// A send ring with its record and its UAR page.
pub struct SendSide([Watch; 3]);

impl SendSide {
    pub fn watch(qp: &QueueMemory, fill: u8) -> Self {
        let ring = qp.send_ring.expect("a send ring");
        Self([
            Watch::filled("ring", ring.address, ring.size(), fill),
            Watch::filled("record", qp.record.expect("a record"), 8, fill),
            Watch::filled("UAR", qp.uar.expect("a UAR"), UAR, fill),
        ])
    }

    pub fn expect(&self, case: &Value, wqe: &str, uar: &str) -> Result<()> {
        self.0[0].expect(case.number("index") as usize * BLOCK, wqe)?;
        self.0[1].expect(0, case.text("dbrec"))?;
        self.0[2].expect(case.number("uar_offset") as usize, uar)
    }
}

/// Gives `$request` the case's flags and posts it: alone, or as each of a batch's copies.
macro_rules! post {
    ($sender:expr, $case:expr, $request:expr) => {{
        let build = || {
            let mut request = $request;
            if $case.flag("fence") {
                request = request.fence();
            }
            if $case.flag("solicited") {
                request = request.solicited();
            }
            if $case.flag("signalled") {
                request.signalled()
            } else {
                request.unsignalled()
            }
        };
        if $case.number("copies") == 1 {
            $sender.post(build()).map_err(|refused| refused.reason)?;
        } else {
            let mut batch = $sender.batch();
            for _ in 0..$case.number("copies") {
                batch.post(build()).map_err(|refused| refused.reason)?;
            }
        }
    }};
}

/// Posts the case's send or write, whose payload `$data` makes.
macro_rules! post_source {
    ($sender:expr, $case:expr, $to:expr, $data:expr) => {{
        let (case, to) = ($case, $to);
        let (send, write) = (
            || Request::send(0, $data),
            || Request::write(0, $data, remote(case)),
        );
        let srq = || SrqNumber::new(case.number("remote_srqn"));
        match (case.qp_type(), case.text("opcode"), to) {
            (QpType::Rc, "SEND", _) => post!($sender, case, send()),
            (QpType::Rc, "SEND_WITH_IMM", _) => {
                post!($sender, case, send().immediate(case.number("imm")))
            }
            (QpType::Rc, "SEND_WITH_INV", _) => {
                let key = RemoteKey::new(case.number("invalidate_rkey"));
                post!($sender, case, Request::send_invalidate(0, $data, key))
            }
            (QpType::Rc, "RDMA_WRITE", _) => post!($sender, case, write()),
            (QpType::Rc, "RDMA_WRITE_WITH_IMM", _) => {
                post!($sender, case, write().immediate(case.number("imm")))
            }
            (QpType::Ud, "SEND", Some(to)) => post!($sender, case, send().to(to)),
            (QpType::Ud, "SEND_WITH_IMM", Some(to)) => {
                post!($sender, case, send().immediate(case.number("imm")).to(to))
            }
            (QpType::XrcInitiator, "SEND", _) => post!($sender, case, send().to_srq(srq())),
            (QpType::XrcInitiator, "RDMA_WRITE", _) => post!($sender, case, write().to_srq(srq())),
            other => bail!("unknown request {other:?}"),
        }
    }};
}

fn remote(case: &Value) -> RemoteSlice {
    let key = RemoteKey::new(case.number("rkey"));
    RemoteSlice::new(case.wide("remote_addr"), 1 << 20, key)
}

fn destination(bench: &Bench, case: &Value) -> Result<Option<Destination>> {
    if case.qp_type() != QpType::Ud {
        return Ok(None);
    }
    let route = case.get("grh").map(|grh| GlobalRoute {
        destination: grh.text("dgid").parse().expect("a GID"),
        source_index: GidIndex::new(grh.number("sgid_index") as u8),
        flow_label: grh.number("flow_label"),
        hop_limit: grh.number("hop_limit") as u8,
        traffic_class: grh.number("traffic_class") as u8,
    });
    let handle = bench.pd.create_address_handle(&AddressAttributes {
        lid: Lid::new(case.number("dlid") as u16),
        service_level: case.number("sl") as u8,
        source_path_bits: case.number("src_path_bits") as u8,
        static_rate: case.number("static_rate") as u8,
        route,
        ..AddressAttributes::default()
    })?;
    let qp = QpNumber::new(case.number("remote_qpn"));
    Ok(Some(
        handle.destination(qp, QueueKey::new(case.number("qkey"))),
    ))
}

fn unhex(digits: &Value) -> Vec<u8> {
    let digits = digits.as_str().expect("hexadecimal digits");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).expect("hexadecimal digits");
    (0..digits.len()).step_by(2).map(byte).collect()
}

pub fn send(case: &Value) -> Result<Vec<Difference>> {
    /// The two hexadecimal digits of a datagram's WQE that hold its source GID's index.
    const GID_INDEX: std::ops::Range<usize> = 89..91;
    if case.get("grh").is_none() {
        return send_exactly(case).map(|()| Vec::new());
    }
    // The card has one GID, and the case names a third.
    let refusal = send_exactly(case)
        .expect_err("an empty GID entry")
        .to_string();
    ensure!(
        refusal.contains("source_index 2 is an empty entry"),
        refusal
    );
    let mut case = case.clone();
    case["grh"]["sgid_index"] = 0.into();
    for name in ["wqe", "uar"] {
        let mut bytes = case.text(name).to_owned();
        bytes.replace_range(GID_INDEX, "00");
        case[name] = bytes.into();
    }
    send_exactly(&case).map(|()| vec![Difference::SourceGidMustExist])
}

fn send_exactly(case: &Value) -> Result<()> {
    for fill in FILLS {
        let mut bench = Bench::new(Fabric::null(), case, 8)?;
        let mut options = QpOptions::new(case.qp_type())
            .send_depth(8)
            .receive_depth(0)
            .send_segments(4)
            .max_inline(240);
        options
            .flags
            .set(QpFlags::SIGNAL_ALL, case.flag("sq_sig_all"));
        let mut qp = bench.ready_qp(&options)?;
        let (memory, cq) = (bench.card.qps()[0], bench.card.cqs()[0]);
        let blocks = memory.send_ring.map(|ring| ring.entries as u32);
        ensure!(
            blocks == Some(case.number("sq_wqebbs")),
            "the ring would wrap elsewhere"
        );
        let (to, sender) = (destination(&bench, case)?, qp.sender());
        for nth in 0..case.number("doorbells_before") {
            sender.post(Request::nop(0))?;
            complete_send(&cq, &memory, nth);
            ensure!(bench.cq.poll().is_some_and(|done| done.is_ok()));
        }
        let watch = SendSide::watch(&memory, fill);
        let inline = case["inline"].as_array().into_iter().flatten();
        let inline: Vec<_> = inline.map(unhex).collect();
        let parts: Vec<_> = inline.iter().map(Vec::as_slice).collect();
        let lone = || case.lone_segment().expect("one segment");
        let swap = || {
            Request::compare_swap(
                0,
                lone(),
                remote(case),
                case.wide("compare"),
                case.wide("swap"),
            )
        };
        match (case.text("opcode"), &parts[..], case.lone_segment()) {
            ("RDMA_READ", _, Some(_)) => {
                post!(sender, case, Request::read(0, lone(), remote(case)))
            }
            ("RDMA_READ", _, None) => {
                post!(sender, case, Request::read(0, case.list(), remote(case)))
            }
            ("FAA", ..) => post!(
                sender,
                case,
                Request::fetch_add(0, lone(), remote(case), case.wide("add"))
            ),
            ("CAS", ..) if case.qp_type() == QpType::Rc => post!(sender, case, swap()),
            ("CAS", ..) => post!(
                sender,
                case,
                swap().to_srq(SrqNumber::new(case.number("remote_srqn")))
            ),
            (_, [], Some(_)) => post_source!(sender, case, to.as_ref(), lone()),
            (_, [], None) => post_source!(sender, case, to.as_ref(), case.list()),
            (_, [bytes], _) => post_source!(sender, case, to.as_ref(), Inline(bytes)),
            (_, parts, _) => post_source!(sender, case, to.as_ref(), InlineParts(parts)),
        }
        watch.expect(case, case.text("wqe"), case.text("uar"))?;
    }
    Ok(())
}

/// Posts the case's receive until it has reached its index, and checks that last one.
macro_rules! check_receive {
    ($queue:expr, $memory:expr, $case:expr, $wqe:expr, $fill:expr) => {{
        let (case, memory) = ($case, $memory);
        let ring = memory.ring.expect("a receive ring");
        ensure!(ring.stride as u32 == case.number("stride"));
        let mut post = || match case.lone_segment() {
            Some(segment) => $queue.recv(0, segment).map_err(|refused| refused.reason),
            None => $queue
                .recv(0, case.list())
                .map_err(|refused| refused.reason),
        };
        (0..case.number("index")).try_for_each(|_| post())?;
        let start = case.number("index") as usize * ring.stride;
        // An SRQ's WQE begins with a link that dates from its creation.
        let link = if case.text("name").starts_with("srq") {
            16
        } else {
            0
        };
        Watch::filled(
            "ring",
            ring.address + start + link,
            ring.stride - link,
            $fill,
        );
        let watch = Watch::as_it_is("ring", ring.address, ring.size());
        let record = Watch::filled("record", memory.record.expect("a record"), 8, $fill);
        post()?;
        watch.expect(start, $wqe)?;
        record.expect(0, case.text("dbrec"))?;
    }};
}

pub fn receive(case: &Value) -> Result<Vec<Difference>> {
    for fill in FILLS {
        let bench = Bench::new(Fabric::null(), case, 16)?;
        let options = QpOptions::default()
            .send_depth(1)
            .receive_depth(case.number("wqes"));
        let mut qp = bench.ready_qp(&options.receive_segments(case.number("max_sge")))?;
        check_receive!(
            qp.receiver(),
            bench.card.qps()[0],
            case,
            case.text("wqe"),
            fill
        );
    }
    Ok(Vec::new())
}

pub fn shared_receive(case: &Value) -> Result<Vec<Difference>> {
    let mut wqe = case.text("wqe").to_owned();
    let segments = case["sges"].as_array().expect("sges");
    let empty = segments.iter().position(|it| it.number("length") == 0);
    if let Some(index) = empty {
        // The later segments move up, and the end of the list takes the last one's place.
        let digits = END_OF_LIST.len();
        wqe.insert_str((1 + segments.len()) * digits, END_OF_LIST);
        wqe.replace_range((1 + index) * digits..(2 + index) * digits, "");
    }
    for fill in FILLS {
        let bench = Bench::new(Fabric::null(), case, 1)?;
        let mut srq = bench
            .pd
            .create_srq(&SrqOptions::new(7).segments(case.number("max_sge")))?;
        check_receive!(srq, bench.card.srqs()[0], case, &wqe, fill);
    }
    Ok(Vec::from_iter(
        empty.map(|_| Difference::EmptySrqSegmentLeftOut),
    ))
}

pub fn tag(case: &Value) -> Result<Vec<Difference>> {
    const FLAGS: usize = 17;
    const COUNT: usize = 22;
    const TAG: usize = 32;
    let count = UnexpectedCount::new(case.number("unexpected_cnt") as u16);
    let (operation, signalled, sync) = (case.text("op"), case.flag("signalled"), case.flag("sync"));
    let mut expected = [case.text("wqe"), case.text("uar")].map(str::to_owned);
    let mut differences = Vec::new();
    let mut differ = |difference, at: usize, digits: String| {
        differences.push(difference);
        for bytes in &mut expected {
            bytes.replace_range(2 * at..2 * at + digits.len(), &digits);
        }
    };
    if operation == "add" {
        let masked = case.wide("tag") & case.wide("mask");
        differ(Difference::TagMaskedFirst, TAG, format!("{masked:016x}"));
    } else if !signalled {
        differ(
            Difference::RemovalAndSyncSignalled,
            FLAGS,
            if sync { "c0" } else { "80" }.into(),
        );
    }
    if operation == "sync" && !sync {
        differ(Difference::SyncCarriesCount, FLAGS, "c0".into());
        differ(
            Difference::SyncCarriesCount,
            COUNT,
            format!("{:04x}", count.get()),
        );
    }

    for fill in FILLS {
        let options = TagSrqOptions::new(15).operations(case.number("sq_wqebbs"));
        let bench = Bench::new(Fabric::null(), case, options.cq_capacity())?;
        let mut list = bench.pd.create_tag_srq(&options, &bench.cq)?.list;
        let mut last = None;
        for _ in 0..case.number("doorbells_before") {
            last = Some(list.add(0, 0, 0, mlx5_direct::BufferList::with_capacity(0))?);
        }
        let last = last.expect("an earlier entry");
        let watch = SendSide::watch(&bench.card.qps()[0], fill);
        match operation {
            "add" => {
                let options = ListOptions {
                    signalled,
                    handled: sync.then_some(count),
                };
                list.add_with(0, case.wide("tag"), case.wide("mask"), case.list(), options)?;
            }
            "del" if sync => list.remove_and_sync(0, last, count)?,
            "del" => list.remove(0, last)?,
            "sync" => list.sync(0, count)?,
            other => bail!("unknown operation {other}"),
        }
        watch.expect(case, &expected[0], &expected[1])?;
    }
    Ok(differences)
}

/// Only a working card raises events, so this one is stepped, and is left alone for the last arming.
pub fn arm(case: &Value) -> Result<Vec<Difference>> {
    let mut bench = Bench::new(Fabric::stepped(0), case, 1024)?;
    let mut qp = bench.ready_qp(&QpOptions::default().send_depth(1024).receive_depth(0))?;
    let (polled, events) = (case.number("polled"), case.number("events_before"));
    // A round of one request for each event, then the rest in rounds that the CQ can hold.
    let mut done = 0;
    while done < polled {
        let round = if done < events {
            bench.cq.arm(Wake::Any)?;
            1
        } else {
            (polled - done).min(1024)
        };
        (0..round).try_for_each(|_| qp.sender().post(Request::nop(0)))?;
        bench.card.fabric().run_until_idle();
        ensure!(std::iter::from_fn(|| bench.cq.poll()).count() == round as usize);
        done += round;
    }
    let memory = bench.card.cqs()[0];
    let record = Watch::as_it_is("record", memory.record.expect("a record"), 8);
    let uar = Watch::as_it_is("UAR", memory.uar.expect("a UAR"), UAR);
    bench.cq.arm(if case.flag("solicited_only") {
        Wake::Solicited
    } else {
        Wake::Any
    })?;
    record.expect(0, case.text("dbrec"))?;
    uar.expect(case.number("uar_offset") as usize, case.text("uar"))?;
    Ok(Vec::new())
}
