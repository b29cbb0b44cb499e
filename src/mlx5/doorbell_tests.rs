//! The stores that differ between architectures, on ordinary memory.

use std::ptr::NonNull;

use super::doorbell::{Doorbell, Record, Register};
use super::payload::WqeWriter;
use super::shim;
use super::wqe::{BLOCK, UNITS_PER_BLOCK};

const HALF: usize = 256;

#[repr(align(512))]
struct Aligned([u8; 2 * HALF]);

/// No byte is zero, and no two blocks are alike.
fn numbered() -> Aligned {
    Aligned(std::array::from_fn(|at| (at % 251 + 1) as u8))
}

#[test]
fn a_burst_copies_its_blocks_round_the_end_of_the_ring() {
    let mut ring = numbered();
    for (start, blocks) in (0..2 * HALF)
        .step_by(BLOCK)
        .flat_map(|at| (0..=4).map(move |n| (at, n)))
    {
        let (mut register, mut record) = (Aligned([0; 2 * HALF]), 0_u32);
        let base = NonNull::from(&mut ring).cast();
        let wqe = WqeWriter {
            ring: base,
            // SAFETY: the block is inside the ring.
            first: unsafe { base.add(start) },
            byte_mask: 2 * HALF - 1,
            start,
        };
        let halves = Register {
            next: NonNull::from(&mut register).cast(),
            half: HALF,
        };
        // SAFETY: the ring, the record and the register outlive the doorbell.
        unsafe {
            let mut doorbell =
                Doorbell::new(Record::new(NonNull::from(&mut record).cast()), halves);
            for _half in 0..2 {
                doorbell.ring(0x1_0203, wqe, blocks * UNITS_PER_BLOCK);
            }
        }
        // A WQE that does not go by itself gets a plain doorbell.
        let len = (blocks as usize * BLOCK).max(8);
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
        assert_eq!(u32::from_be(record), 0x0203);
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
