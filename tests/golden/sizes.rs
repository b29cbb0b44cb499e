//! The cases that size a queue.

use anyhow::{Result, ensure};
use mlx5_direct::sim::Fabric;
use mlx5_direct::{Error, QpOptions, QpType, SrqOptions};
use serde_json::Value;

use crate::bench::{Bench, Fields};
use crate::difference::Difference;

const MAX_WQE: u32 = 63 * 16;
const MAX_BLOCKS: u32 = 1 << 15;

/// The blocks of a ring with room for `depth` of the longest request that the QP can post, and the
/// bytes that a slot has for data.
fn tight_ring(options: &QpOptions) -> Option<(u32, u32)> {
    const ATOMIC: u32 = 32;
    let header = match options.qp_type {
        QpType::Ud => 16 + 48,
        QpType::XrcInitiator => 16 + 16 + 16,
        _ => 16 + 16,
    };
    let longest = header
        + (4 + options.max_inline)
            .max(16 * options.send_segments)
            .max(ATOMIC);
    let slot = longest.next_multiple_of(64);
    let blocks = (options.send_depth * slot / 64).next_power_of_two();
    (longest <= MAX_WQE && blocks <= MAX_BLOCKS).then_some((blocks, slot.min(MAX_WQE) - header))
}

pub fn queue_pair(case: &Value) -> Result<Vec<Difference>> {
    let (depth, segments) = (case.number("max_wr"), case.number("max_sge"));
    let options = QpOptions::new(case.qp_type())
        .send_depth(depth)
        .receive_depth(depth)
        .send_segments(segments)
        .receive_segments(segments)
        .max_inline(case.number("max_inline"));
    let bench = Bench::new(Fabric::null(), case, 4 * depth + 4)?;
    // XRC's own segment takes the place of one in the 512 bytes of a read.
    let max_segments = bench.pd.device().capabilities().max_segments
        - u32::from(case.qp_type() == QpType::XrcInitiator);
    let refused_by_libmlx5 = case.get("errno").is_some();
    let created = bench.pd.create_qp(&options, &bench.cq, &bench.cq);
    let Some((blocks, room)) = tight_ring(&options).filter(|_| segments <= max_segments) else {
        ensure!(
            matches!(created, Err(Error::OverLimit { .. })),
            "{created:?}"
        );
        if refused_by_libmlx5 {
            return Ok(Vec::new());
        } else if segments > max_segments {
            return Ok(vec![Difference::SegmentsWithinDeviceLimit]);
        }
        ensure!(32 + 4 + options.max_inline > MAX_WQE);
        return Ok(vec![Difference::WqeWithinSizeField]);
    };
    let qp = created?;
    let (granted, memory) = (qp.options(), bench.card.qps()[0]);
    let send_ring = memory.send_ring.expect("a send ring");
    // A tight ring that is full to its end is doubled, for the spare place.
    let is_doubled = send_ring.entries as u32 == 2 * blocks;
    ensure!(!is_doubled || depth >= 8 && depth.is_power_of_two());
    ensure!((send_ring.entries as u32 == blocks || is_doubled) && granted.send_depth == depth);
    ensure!(granted.max_inline == room - 4 && granted.send_segments == max_segments.min(room / 16));
    if refused_by_libmlx5 {
        return Ok(vec![Difference::TighterSendRing]);
    }

    let theirs = &case["granted"];
    let receive = memory.ring.map_or([0; 3], |ring| {
        [
            ring.entries,
            ring.stride.ilog2() as usize,
            send_ring.address - ring.address,
        ]
        .map(|it| it as u32)
    });
    ensure!(
        receive == ["rq_wqes", "rq_wqe_shift", "sq_offset"].map(|it| case.number(it)),
        "{receive:?}"
    );
    ensure!(granted.receive_depth == theirs.number("max_recv_wr"));
    ensure!(granted.receive_segments == theirs.number("max_recv_sge"));
    ensure!(blocks <= case.number("sq_wqebbs"), "{blocks} blocks");
    let same_ring = blocks == case.number("sq_wqebbs")
        && granted.max_inline == theirs.number("max_inline_data");
    Ok([
        (!same_ring).then_some(Difference::TighterSendRing),
        is_doubled.then_some(Difference::SparePlace),
        (depth != theirs.number("max_send_wr")).then_some(Difference::ExactDepth),
    ]
    .into_iter()
    .flatten()
    .collect())
}

pub fn shared_queue(case: &Value) -> Result<Vec<Difference>> {
    let (depth, theirs) = (case.number("max_wr"), &case["granted"]);
    let bench = Bench::new(Fabric::null(), case, 1)?;
    let srq = bench
        .pd
        .create_srq(&SrqOptions::new(depth).segments(case.number("max_sge")))?;
    let (granted, ring) = (srq.query()?, bench.card.srqs()[0].ring.expect("a ring"));
    ensure!(ring.stride as u32 == case.number("stride"));
    ensure!(granted.segments == theirs.number("max_sge") && granted.depth == depth);
    // The ring is the part of libmlx5's that it gives the card at first.
    ensure!(
        ring.entries as u32 == case.number("tail") - case.number("head") + 1,
        "{ring:?}"
    );
    Ok([
        (ring.entries as u32 != case.number("wqes")).then_some(Difference::NoSrqWaitList),
        (depth != theirs.number("max_wr")).then_some(Difference::ExactDepth),
    ]
    .into_iter()
    .flatten()
    .collect())
}
