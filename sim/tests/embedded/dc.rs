//! The commands of DC initiators and targets.

use libc::{EINVAL, EOPNOTSUPP};
use mlx5_sim::Profile;
use zerocopy::IntoBytes;

use crate::support::*;

const DRIVER: u8 = 0xff;
const TARGET: u32 = 0x10;
const INITIATOR: u32 = 0x20;
const ACCESS_KEY: u64 = 0x0102_0304_0506_0708;
const TARGET_TO_RTR: u32 = 0x8181;

/// An SRQ that holds one buffer. Returns its handle and the buffer's address.
fn srq(context: &Context) -> (u32, u64) {
    let (ring, record, buffer) = (context.page(), context.page(), context.page());
    let (_, key) = context.register(buffer, 4096, 1).unwrap();
    let request = bytes![
        ring,
        context.pd,
        15u32,
        1u32,
        0u32,
        ring,
        record,
        0u64,
        0xff_ffffu32,
        0u32
    ];
    let handle = at(&context.call(32, &request, 24).unwrap(), 0);
    poke(
        ring,
        &bytes![
            1u32.to_be(),
            [0u32; 3],
            64u32.to_be(),
            key.to_be(),
            buffer.to_be()
        ],
    );
    poke(record, &1u32.to_be_bytes());
    (handle, buffer)
}

fn create(
    context: &Context,
    cq: Queue,
    srq: Option<u32>,
    flags: u32,
    receives: u32,
) -> Answer<Queue> {
    let (ring, record) = (context.page(), context.page());
    let has_srq = u8::from(srq.is_some());
    let core = bytes![
        ring,
        context.pd,
        cq.handle,
        cq.handle,
        srq.unwrap_or(0),
        [16, receives, 1, receives, 0],
        [0, DRIVER, has_srq, 0],
        [0u32; 4]
    ];
    let data = match flags {
        TARGET => bytes![[0u32; 7], flags, 7u32, 0u32, ACCESS_KEY, 0u64],
        _ => bytes![
            ring + SEND_RING,
            record,
            [16u32, 0, 0],
            flags | 1 << 10,
            8u32,
            context.uar,
            [0u64; 2]
        ],
    };
    let response = context.call_extended(24, &core, &data, 40)?;
    Ok(Queue {
        handle: at(&response, 0),
        number: at(&response, 4),
        ring,
        record,
    })
}

/// Takes a target to RTR with room for the driver's response, and returns its number.
fn start_target(context: &Context, target: Queue) -> Answer<u32> {
    let mut command = bytes![
        [0u8; 31],
        1u8,
        [0u8; 32],
        target.handle,
        TARGET_TO_RTR,
        [0u32; 6],
        [2u8, 0, 3],
        [0u8; 21]
    ];
    let (mut core, mut response) = ([0u32; 2], [0u32; 4]);
    let attrs = [
        (2, 8, 1, (EXTENDED | 26).into()),
        (0, command.len() as u16, 1, address_of(&mut command)),
        (1, 8, 1, address_of(core.as_mut_bytes())),
        (0x1001, 16, 1, address_of(response.as_mut_bytes())),
    ];
    ioctl(&context.file, 0, 0, &attrs).0.map(|()| response[1])
}

#[test]
fn creation_is_checked_as_the_kernel_checks_it() {
    let context = Context::stepped(Profile::infiniband());
    let cq = context.cq(-1).unwrap();
    for (flags, receives) in [(0, 0), (TARGET | INITIATOR, 0), (TARGET, 0), (INITIATOR, 1)] {
        assert_eq!(
            create(&context, cq, None, flags, receives).err(),
            Some(EINVAL)
        );
    }
    let context = Context::stepped(Profile::connectx4_lx());
    let cq = context.cq(-1).unwrap();
    assert_eq!(
        create(&context, cq, None, INITIATOR, 0).err(),
        Some(EOPNOTSUPP)
    );
}

#[test]
fn a_target_gets_its_number_at_rtr_and_an_initiator_reaches_it() {
    let context = Context::stepped(Profile::infiniband());
    let (cq, (srq, buffer)) = (context.cq(-1).unwrap(), srq(&context));
    let target = create(&context, cq, Some(srq), TARGET, 0).unwrap();
    assert_eq!(
        (target.number, start_target(&context, target)),
        (0, Err(EINVAL))
    );
    context.modify(target, 1, TO_INIT, |_| {}).unwrap();
    assert_eq!(
        context.modify(target, 2, TARGET_TO_RTR, |_| {}),
        Err(EINVAL)
    );
    let number = start_target(&context, target).unwrap();
    for state in [0, 3, 6] {
        assert_eq!(context.modify(target, state, 1, |_| {}), Err(EINVAL));
    }

    let initiator = create(&context, cq, None, INITIATOR, 0).unwrap();
    assert_eq!(context.modify(initiator, 1, TO_INIT, |_| {}), Err(EINVAL));
    for (state, mask) in [(1, 0x31), (2, 0x101), (3, TO_RTS)] {
        context.modify(initiator, state, mask, |_| {}).unwrap();
    }
    let vector = bytes![
        ACCESS_KEY.to_be(),
        (number | 1 << 31).to_be(),
        0u16,
        context.card.lid().to_be(),
        [0u8; 32]
    ];
    context.post_send(
        initiator,
        0,
        SEND,
        &bytes![vector[..], 0x8000_0002u32.to_be(), *b"dc", [0u8; 10]],
    );
    context.settle();
    assert_eq!(
        (completions(cq), &peek::<[u8; 2]>(buffer)),
        (vec![2, 0], b"dc")
    );
    assert_eq!(
        [initiator, target].map(|qp| context.destroy(27, qp)),
        [Ok(0); 2]
    );
    assert_eq!(
        (context.events.drain(), context.card.fabric().violations()),
        (vec![], vec![])
    );
}
