//! Loans write what libmlx5 writes for type 2 windows. `tests/data/keys.json` holds its bytes.

use std::{ptr, slice};

use anyhow::{Context, Result};
use mlx5_direct::raw::Segment;
use mlx5_direct::sim::Fabric;
use mlx5_direct::verbs::loan::Loan;
use mlx5_direct::{Access, Inline, LocalKey, QpOptions, Request, Sender};
use serde_json::Value;

use crate::bench::{Bench, FILLS, Fields, Watch, complete_send};

const WQEBB: usize = 64;
const REMOTE_WRITE: u32 = 2;
const REMOTE_READ: u32 = 4;

/// Whether loans can make these requests. They never fence a window's request or leave an
/// invalidation unsignalled, they give one right at a time, and they invalidate only what was bound.
fn is_possible(case: &Value) -> bool {
    let mut may_be_bound = case.number("index") != 0;
    let requests = case["requests"].as_array().expect("requests");
    requests.iter().all(|request| match request.text("op") {
        "bind" => {
            may_be_bound = true;
            !request.flag("fence")
                && [REMOTE_WRITE, REMOTE_READ].contains(&request.number("access"))
        }
        "local_invalidate" => may_be_bound && !request.flag("fence") && request.flag("signalled"),
        op => op == "send",
    })
}

struct Replay<'a> {
    file: &'a Value,
    /// In hexadecimal, changed to fit our window's keys.
    expected: String,
    /// Where the next WQE starts in it, in bytes.
    at: usize,
    loan: Option<Loan>,
}

fn memory_of(file: &Value, len: u32) -> Segment {
    let address = ptr::without_provenance_mut(file.wide("memory") as usize);
    // SAFETY: this goes only to a null fabric, which never reads a ring.
    unsafe { Segment::new(address, len, LocalKey::new(file.number("lkey"))) }
}

impl Replay<'_> {
    fn patch(&mut self, offset: usize, bytes: &[u8]) {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let start = 2 * (self.at + offset);
        self.expected.replace_range(start..start + hex.len(), &hex);
    }

    fn byte(&self, offset: usize) -> Result<u8> {
        Ok(u8::from_str_radix(
            &self.expected[2 * (self.at + offset)..][..2],
            16,
        )?)
    }

    fn post(&mut self, sender: &mut Sender, request: &Value) -> Result<()> {
        let len = request.number("length");
        let memory = memory_of(self.file, len);
        match request.text("op") {
            "bind" => {
                let loan = match request.number("access") {
                    REMOTE_WRITE => sender.lend_for_writing(0, memory)?,
                    _ => sender.lend_for_reading(0, memory)?,
                };
                let key = self.loan.insert(loan).remote().key().get();
                // The control segment has the old key, and the context the new tag.
                self.patch(12, &(key - 1).to_be_bytes());
                self.patch(71, &[key as u8]);
                // The one difference: our binds ask for no CQE.
                self.patch(11, &[self.byte(11)? & !0x08]);
            }
            "local_invalidate" => {
                let loan = self.loan.context("no loan")?;
                sender.reclaim(0, loan)?;
                self.patch(12, &loan.remote().key().get().to_be_bytes());
            }
            _ => {
                macro_rules! stage {
                    ($request:expr) => {{
                        let mut ours = $request;
                        if request.flag("fence") {
                            ours = ours.fence();
                        }
                        if !request.flag("signalled") {
                            ours = ours.unsignalled();
                        }
                        sender.stage(ours)?
                    }};
                }
                if request.flag("copied") {
                    // The recorder's own bytes, which follow the inline header.
                    let data = (20..20 + len as usize).map(|at| self.byte(at));
                    let data = data.collect::<Result<Vec<_>>>()?;
                    stage!(Request::send(0, Inline(&data)));
                } else {
                    stage!(Request::send(0, memory));
                }
            }
        }
        self.at += (usize::from(self.byte(7)?) * 16).next_multiple_of(WQEBB);
        Ok(())
    }
}

fn replay(file: &Value, case: &Value, fill: u8) -> Result<()> {
    let mut bench = Bench::new(Fabric::null(), case, 64)?;
    let options = QpOptions::default()
        .send_depth(20)
        .receive_depth(1)
        .loans(1);
    let mut qp = bench.ready_qp(&options.access(Access::REMOTE_READ | Access::REMOTE_WRITE))?;
    let (cq_memory, memory) = (bench.card.cqs()[0], bench.card.qps()[0]);
    let ring = memory.send_ring.context("a send ring")?;
    assert_eq!(ring.entries as u32, file.number("sq_wqebbs"));
    let mut replay = Replay {
        file,
        expected: case.text("wqe").to_owned(),
        at: 0,
        loan: None,
    };

    let (requests, index) = (
        case["requests"].as_array().context("requests")?,
        case.number("index"),
    );
    let needs_loan = case.flag("after_bind") || requests[0].text("op") == "local_invalidate";
    // A no-op takes the fence off a request that does not follow its bind.
    let needs_nop = needs_loan && !case.flag("after_bind");
    for nth in 0..index - 3 * u32::from(needs_loan) - u32::from(needs_nop) {
        qp.sender().post(Request::nop(0))?;
        complete_send(&cq_memory, &memory, nth);
        bench.cq.poll().context("a completion")?.status()?;
    }
    if needs_loan {
        replay.loan = Some(qp.sender().lend_for_writing(0, memory_of(file, 512))?);
        qp.sender().ring();
    }
    if needs_nop {
        qp.sender().post(Request::nop(0))?;
    }

    let wqes = Watch::filled("ring", ring.address, ring.size(), fill);
    let record = Watch::as_it_is("record", memory.record.context("a record")?, 8);
    for request in requests {
        replay.post(qp.sender(), request)?;
    }
    qp.sender().ring();
    wqes.expect(index as usize * WQEBB, &replay.expected)?;
    record.expect(0, case.text("dbrec"))
}

#[test]
fn windows() {
    let file: Value = serde_json::from_str(include_str!("../data/keys.json")).expect("valid JSON");
    let cases = file["windows"].as_array().expect("a section");
    let possible: Vec<_> = cases.iter().filter(|case| is_possible(case)).collect();
    assert_eq!(possible.len(), 13);
    for (case, fill) in possible
        .into_iter()
        .flat_map(|case| FILLS.map(|fill| (case, fill)))
    {
        replay(&file, case, fill).unwrap_or_else(|error| panic!("{error:#}\nin {case}"));
    }
}

/// So the cases above cover it too. The ring ends at each of its WQEBBs in turn.
#[test]
fn a_loan_that_is_sent_in_one_call_writes_what_two_calls_write() -> Result<()> {
    let file: Value = serde_json::from_str(include_str!("../data/keys.json"))?;
    let case = &file["windows"][0];
    let rings = |in_one_call: bool, len: usize, nops: u32| -> Result<_> {
        let mut bench = Bench::new(Fabric::null(), case, 64)?;
        let options = QpOptions::default()
            .send_depth(20)
            .receive_depth(1)
            .loans(1);
        let mut qp = bench.ready_qp(&options.access(Access::REMOTE_WRITE))?;
        let (cq_memory, memory) = (bench.card.cqs()[0], bench.card.qps()[0]);
        for nth in 0..nops {
            qp.sender().post(Request::nop(0))?;
            complete_send(&cq_memory, &memory, nth);
            bench.cq.poll().context("a completion")?.status()?;
        }
        let (sender, lent, message) = (qp.sender(), memory_of(&file, 512), vec![0x5a; len]);
        if in_one_call {
            let _ = sender.lend_for_writing_and_send(0, lent, |_| &message)?;
        } else {
            let _ = sender.lend_for_writing(0, lent)?;
            sender.inject(Request::send(0, Inline(&message)))?;
        }
        let ring = memory.send_ring.context("a send ring")?;
        let record = memory.record.context("a record")?;
        let copy = |at, len| {
            // SAFETY: both are mapped while the QP lives, and a null fabric never writes them.
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(at), len) }.to_vec()
        };
        Ok((copy(ring.address, ring.size()), copy(record, 8)))
    };
    let wqebbs = file.number("sq_wqebbs");
    for (len, nops) in [0, 24, 64]
        .into_iter()
        .flat_map(|len| (wqebbs - 5..=wqebbs).map(move |nops| (len, nops)))
    {
        assert!(
            rings(true, len, nops)? == rings(false, len, nops)?,
            "{len} bytes after {nops} no-ops"
        );
    }
    Ok(())
}
