//! The card and the poller on a striding ring of frames, whose CQEs are compressed.

use crate::card::CqeImage;
use crate::explore::{reached, spawn, until};
use crate::mlx5::cq::{FrameBuffers, FrameReader, StrideGeometry};
use crate::mlx5::doorbell::DoorbellRecord;
use crate::mlx5::wqe::DataSegment;
use crate::rig::Rig;
use crate::shim::{self, Memory, Ordering};
use crate::types::LocalKey;

list! {
    compressed_sessions_lap_the_ring: BOTH, 3, "stopped inside a session";
}

const GEOMETRY: StrideGeometry = StrideGeometry {
    buffers: 2,
    strides: 2,
    stride_bytes: 8,
};
const STRIDES: usize = 4;
/// How many frames each burst has. The first crosses the CQ's end, and the poller comes to wait
/// on an entry that held its mini CQEs.
const BURSTS: [u8; 4] = [3, 1, 1, 2];

struct SameBuffers;

// SAFETY: the model's memory is kept until the execution ends.
unsafe impl FrameBuffers for SameBuffers {
    fn replacement(&mut self, _: impl FnOnce() -> u32) -> Option<DataSegment> {
        None
    }
}

/// Seven frames of one byte go through four strides and four CQ entries, in polls of two.
fn compressed_sessions_lap_the_ring() {
    let mut cq = Rig::<0>::new().cq(0, GEOMETRY.most_cqes());
    let (wqes, record) = (Memory::new(2, GEOMETRY.wqe_bytes()), Memory::record());
    let strides = Memory::new(STRIDES, GEOMETRY.stride_bytes as usize);
    let stride = |frame: u8| strides.at(usize::from(frame) % STRIDES * 8);
    let buffer = |wqe| {
        let address = stride(2 * wqe as u8).as_ptr().expose_provenance();
        DataSegment::new(address as u64, GEOMETRY.buffer_bytes(), LocalKey::new(1))
    };
    // SAFETY: everything is kept until the execution ends.
    let mut reader = unsafe {
        FrameReader::new(
            GEOMETRY,
            wqes.at(0),
            DoorbellRecord::new(record.at(0)),
            buffer,
        )
    };
    let card = spawn(move || {
        let mut sent = 0;
        for count in BURSTS {
            let posted = || u32::from_be(record.word(0).load(Ordering::Acquire));
            until(|| (2 * posted() >= u32::from(sent + count)).then_some(()));
            let land = |frame: u8| {
                // SAFETY: the stride lies in a buffer that is posted.
                unsafe { shim::ring_write(stride(frame), 10 + frame) };
                (100 + u32::from(frame), 1 << 16 | 1)
            };
            let frames: Vec<_> = (sent..sent + count).map(land).collect();
            cq.card
                .write_session(CqeImage::new(CqeImage::SEND, 0, 0), &frames);
            sent += count;
        }
    });

    let mut taken = 0;
    while taken < BURSTS.iter().sum() {
        // SAFETY: the CQ and the buffers are this ring's.
        let poll = || unsafe {
            let count = reader.poll(&mut cq.poller, &mut SameBuffers, (2, true), |frame, _| {
                assert_eq!(frame.bytes.as_ptr_range().start, stride(taken).as_ptr());
                assert_eq!(
                    (frame.bytes.len(), shim::ring_read(stride(taken))),
                    (1, 10 + taken)
                );
                assert_eq!(frame.cqe.rss_hash(), Some(100 + u32::from(taken)));
                assert_eq!(frame.cqe.own_ticks().is_some(), matches!(taken, 3 | 4));
                taken += 1;
            });
            assert!(reader.stop().is_none(), "a spent entry passed for a CQE");
            (count != 0).then_some(())
        };
        until(poll);
        if taken == 2 {
            reached("stopped inside a session");
        }
    }
    assert!(!reader.is_ready(&cq.poller));
    card.join();
}
