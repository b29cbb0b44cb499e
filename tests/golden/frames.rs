//! The cases that send Ethernet frames. `record/frames.sh` makes their file.

use anyhow::{Result, ensure};
use mlx5_direct::raw::Segment;
use mlx5_direct::sim::{Fabric, InlineHeaders, Profile};
use mlx5_direct::{
    BufferList, FrameSource, Inline, InlineParts, LocalKey, QpOptions, QpType, Request, Sender,
};
use serde_json::Value;

use crate::bench::{Bench, FILLS, Fields, complete_send};
use crate::rings::SendSide;

const MEMORY: usize = 4096;

fn post<S: FrameSource>(sender: &mut Sender, case: &Value, source: impl Fn() -> S) -> Result<()> {
    let request = || {
        let mut request = Request::frame(0, source());
        if case.flag("checksums") {
            request = request.offload_checksums();
        }
        if case.flag("signalled") {
            request
        } else {
            request.unsignalled()
        }
    };
    match case.number("copies") {
        1 => sender.post(request()),
        copies => sender
            .post_many(&mut (0..copies).map(|_| request()))
            .map(drop),
    }
    .map_err(|refused| refused.reason.into())
}

/// The golden bytes, with each address in libmlx5's memory moved to the same place in ours.
fn relocated(golden: &str, theirs: u64, ours: u64) -> String {
    let words = (0..golden.len()).step_by(16).map(|at| &golden[at..at + 16]);
    let relocate =
        |word: &str| match u64::from_str_radix(word, 16).map(|it| it.wrapping_sub(theirs)) {
            Ok(offset) if offset < MEMORY as u64 => format!("{:016x}", ours + offset),
            _ => word.to_owned(),
        };
    words.map(relocate).collect()
}

fn send(file: &Value, case: &Value, fill: u8) -> Result<()> {
    let mode = if case.flag("inline_header") {
        InlineHeaders::Layer2
    } else {
        InlineHeaders::NotRequired
    };
    let mut bench = Bench::with_card(
        Fabric::null(),
        Profile::roce().inline_headers(mode),
        case,
        8,
    )?;
    let options = QpOptions::new(QpType::RawPacket)
        .send_depth(8)
        .receive_depth(0);
    let mut qp = bench.ready_qp(&options.send_segments(4).max_inline(240))?;
    let (queue, cq, sender) = (bench.card.qps()[0], bench.card.cqs()[0], qp.sender());
    for nth in 0..case.number("index") {
        sender.post(Request::nop(0))?;
        complete_send(&cq, &queue, nth);
        ensure!(bench.cq.poll().is_some_and(|done| done.is_ok()));
    }
    let memory: Vec<u8> = (0..MEMORY).map(|at| (at % 251) as u8).collect();
    let (mut pieces, mut start) = (Vec::new(), 0);
    for len in case["pieces"].as_array().expect("pieces") {
        let len = len.as_u64().expect("a length") as usize;
        pieces.push(&memory[start..][..len]);
        start += len + file.number("gap") as usize;
    }
    let key = LocalKey::new(file.number("lkey"));
    // SAFETY: the memory outlives the post, and a null fabric never reads it.
    let segment =
        |piece: &[u8]| unsafe { Segment::new(piece.as_ptr().cast_mut(), piece.len() as u32, key) };
    let watch = SendSide::watch(&queue, fill);
    match (case.flag("copied"), &pieces[..]) {
        (true, [only]) => post(sender, case, || Inline(only)),
        (true, _) => post(sender, case, || InlineParts(&pieces)),
        (false, [only]) => post(sender, case, || segment(only)),
        (false, _) => post(sender, case, || {
            let mut list = BufferList::with_capacity(4);
            pieces
                .iter()
                .for_each(|piece| list.push(segment(piece)).expect("four at most"));
            list
        }),
    }?;
    let [wqe, uar] = ["wqe", "uar"].map(|name| {
        relocated(
            case.text(name),
            file.wide("memory"),
            memory.as_ptr().addr() as u64,
        )
    });
    watch.expect(case, &wqe, &uar)
}

#[test]
fn frames() {
    let file: Value =
        serde_json::from_str(include_str!("../data/frames.json")).expect("valid JSON");
    let cases = file["frames"].as_array().expect("cases");
    for mode in [false, true] {
        assert!(cases.iter().any(|case| case.flag("inline_header") == mode));
    }
    for case in cases {
        for fill in FILLS {
            send(&file, case, fill).unwrap_or_else(|error| panic!("{error:#}\nin {case}"));
        }
    }
    println!("frames: {0} of {0} cases equal", cases.len());
}
