//! The stores that differ between architectures, on ordinary memory.

use std::ptr::NonNull;

use super::doorbell::{Doorbell, DoorbellRecord, Register, Written};
use super::ring::Ring;
use super::shim;
use super::wqe::{DS_PER_WQEBB, WQEBB_BYTES};

const HALF: usize = 256;

#[repr(align(512))]
struct Aligned([u8; 2 * HALF]);

/// No byte is zero, and no two WQEBBs are alike.
fn numbered() -> Aligned {
    Aligned(std::array::from_fn(|at| (at % 251 + 1) as u8))
}

#[test]
fn blueflame_copies_its_wqebbs_round_the_end_of_the_ring() {
    let mut ring = numbered();
    for (start, wqebbs) in (0..2 * HALF)
        .step_by(WQEBB_BYTES)
        .flat_map(|at| (0..=4).map(move |n| (at, n)))
    {
        let (mut register, mut record) = (Aligned([0; 2 * HALF]), 0_u32);
        let wqe = Written {
            wqebb: 0xfff8 + (start / WQEBB_BYTES) as u32,
            ds: (wqebbs * DS_PER_WQEBB).max(1),
        };
        let mut halves = Register {
            next: NonNull::from(&mut register).cast(),
            half: HALF,
        };
        // SAFETY: the ring, the record and the register outlive the doorbell.
        unsafe {
            let wqes = Ring::new(NonNull::from(&mut ring).cast(), 2 * HALF / WQEBB_BYTES);
            let record = DoorbellRecord::new(NonNull::from(&mut record).cast());
            for _half in 0..2 {
                let mut doorbell = Doorbell::new(record, halves);
                doorbell.ring(wqes, wqe, None);
                halves = doorbell.register();
            }
        }
        // A bare control segment gets a plain doorbell.
        let len = (wqebbs as usize * WQEBB_BYTES).max(8);
        let mut expected: Vec<_> = ring
            .0
            .iter()
            .copied()
            .cycle()
            .skip(start)
            .take(len)
            .collect();
        expected.resize(HALF, 0);
        assert_eq!(register.0[..], expected.repeat(2));
        assert_eq!(u32::from_be(record), (wqe.wqebb + wqebbs.max(1)) & 0xffff);
    }
}

#[test]
fn a_racy_copy_moves_exactly_its_bytes() {
    let from = numbered().0;
    for (offset, len) in (0..3).flat_map(|at| (0..70).chain([128, 256]).map(move |n| (at, n))) {
        let (mut to, mut expected) = ([0; 300], [0; 300]);
        expected[1..][..len].copy_from_slice(&from[offset..][..len]);
        // SAFETY: both ranges are inside their arrays.
        unsafe { shim::racy_copy(to.as_mut_ptr().add(1), from.as_ptr().add(offset), len) };
        assert_eq!(to, expected);
    }
}
