//! Bad commands get the errno that Linux 6.12's source gives them, and leave nothing behind.

use libc::*;
use mlx5_sim::embedded::open_uverbs;
use mlx5_sim::{Fabric, Profile};
use zerocopy::IntoBytes;

use crate::support::{
    self, Attr, Context, EXTENDED, Queue, RAW, RC, TO_INIT, TO_RTR, TO_RTS, UD, address_of,
    anonymous, at, map, raw_ioctl,
};

#[test]
fn ioctl_headers_and_attributes() {
    let context = Context::stepped(Profile::infiniband());
    let header = |len: u16, method: u16, reserved: u64, driver: u32| {
        raw_ioctl(
            &context.file,
            &mut bytes![len, 0u16, method, 0u16, reserved, driver, 0u32],
        )
    };
    assert_eq!(header(40, 2, 0, 1), Err(EINVAL));
    assert_eq!(header(24, 2, 1, 1), Err(EPROTONOSUPPORT));
    assert_eq!(header(24, 2, 0, 14), Err(EINVAL));
    assert_eq!(header(24, 99, 0, 1), Err(EPROTONOSUPPORT));

    let mut response = [0xee; 56];
    let (port, out): (Attr, Attr) = ((0, 8, 1, 1), (1, 56, 1, address_of(&mut response)));
    let query = |attrs: &[Attr]| support::ioctl(&context.file, 0, 2, attrs).0;
    assert_eq!(
        query(&[port]),
        Err(EINVAL),
        "a mandatory attribute is missing"
    );
    assert_eq!(
        query(&[port, port, out]),
        Err(EINVAL),
        "an attribute comes twice"
    );
    assert_eq!(
        query(&[(0, 1, 1, 1), out]),
        Err(EINVAL),
        "a constant is short"
    );
    assert_eq!(
        query(&[(0, 8, 1, 2), out]),
        Err(EINVAL),
        "there is no such port"
    );
    assert_eq!(query(&[port, (1, 56, 1, 0)]), Err(EFAULT));
    assert_eq!(query(&[port, out, (9, 0, 1, 0)]), Err(EPROTONOSUPPORT));
    assert_eq!(
        query(&[port, out, (9, 0, 0, 0)]),
        Ok(()),
        "an unknown optional attribute is ignored"
    );
    assert_eq!(response[48..], [0; 8], "the rest of the buffer is cleared");
}

#[test]
fn write_framing() {
    let context = Context::stepped(Profile::infiniband());
    let write = |bytes: Vec<u8>| support::write(&context.file, &bytes);
    assert_eq!(write(bytes![4u32]), Err(EINVAL));
    assert_eq!(
        write(bytes![4u32, 4u16, 0u16, 0u32]),
        Err(EINVAL),
        "the length is not the write's"
    );
    assert_eq!(write(bytes![4u32, 2u16, 0u16]), Err(ENOSPC));
    assert_eq!(write(bytes![0x104u32, 2u16, 0u16]), Err(EINVAL));
    assert_eq!(
        write(bytes![23u32, 4u16, 0u16, 0u64]),
        Err(EOPNOTSUPP),
        "mlx5 arms by doorbell"
    );
    assert_eq!(
        write(bytes![1 | EXTENDED, 1u16, 38u16, 0u64, 0u64, 0u64]),
        Err(EINVAL),
        "output without a buffer"
    );
    assert_eq!(context.call(1, &[], 8).err(), Some(ENOSPC));
    assert_eq!(
        context.call(4, &bytes![context.pd, 1u32], 0).err(),
        Some(EOPNOTSUPP),
        "unknown bytes are set"
    );
    assert_eq!(
        context.call(3, &[], 4).err(),
        Some(EFAULT),
        "no room for the driver's response"
    );
}

#[test]
fn one_context_comes_before_everything() {
    let card = Fabric::stepped(0).add_card(Profile::infiniband());
    let file = open_uverbs(&card).unwrap();
    assert_eq!(
        support::write(&file, &bytes![3u32, 4u16, 2u16, address_of(&mut [0; 8])]),
        Err(EINVAL)
    );
    assert_eq!(map(&file, 7 << 20, false).err(), Some(EINVAL));
    assert_eq!(
        Context::open(&card).call(0, &bytes![16u32, 4u32], 80).err(),
        Some(EINVAL)
    );
}

#[test]
fn handles_are_typed_counted_and_reused() {
    let context = Context::stepped(Profile::infiniband());
    let (mr, _) = context.register(context.page(), 64, 1).unwrap();
    let cq = context.cq(-1).unwrap();
    let qp = context.qp(RC, cq);
    assert_eq!(context.free(4, context.pd), Err(EBUSY));
    assert_eq!(context.destroy(20, cq), Err(EBUSY));
    assert_eq!(context.free(4, mr), Err(EINVAL), "a region is no domain");
    assert_eq!(context.free(13, mr), Ok(()));
    assert_eq!(context.free(13, mr), Err(ENOENT));
    assert_eq!(context.card.fabric().unknown_destroys(), 2);
    assert_eq!(context.cq(-1).unwrap().handle, mr);
    assert_eq!(
        (
            context.destroy(27, qp),
            context.destroy(20, cq),
            context.free(4, context.pd)
        ),
        (Ok(0), Ok(0), Ok(()))
    );
}

#[test]
fn regions() {
    let mapping = anonymous(3 * 4096);
    let context = Context::stepped(Profile::infiniband());
    let start = mapping.as_mut_ptr().expose_provenance() as u64;
    let register = |address, len, access| context.register(address, len, access).err();
    assert_eq!(register(start, 0, 1), Some(EINVAL));
    assert_eq!(register(start, u64::MAX, 1), Some(EINVAL));
    assert_eq!(
        register(start, 64, 2),
        Some(EINVAL),
        "remote write needs local write"
    );
    assert_eq!(register(start, 64, 1 << 10), Some(EINVAL));
    assert_eq!(register(start, 64, 1 << 6), Some(EOPNOTSUPP));
    assert_eq!(
        register(4096, 64, 0),
        Some(EFAULT),
        "nothing is mapped so low"
    );
    // SAFETY: the middle page of our own mapping, which nothing refers to.
    let status = unsafe { mprotect(mapping.as_mut_ptr().add(4096).cast(), 4096, PROT_READ) };
    assert_eq!(status, 0);
    assert_eq!(register(start, 3 * 4096, 1), Some(EFAULT));
    assert_eq!(context.card.pinned_bytes(), 0);
    assert_eq!(register(start, 3 * 4096, 4 | 1 << 20), None);
}

#[test]
fn queue_pair_rings() {
    let context = Context::stepped(Profile::infiniband());
    let cq = context.cq(-1).unwrap();
    let before = (context.card.live_objects(), context.card.pinned_bytes());
    let cases: [(&str, usize, u32); 7] = [
        ("a send ring that is no power of two", 16, 12),
        ("a send ring past the limit", 16, 1 << 16),
        ("no UAR named on a context without static ones", 28, 0),
        ("an unknown flag", 28, 1 << 10 | 1 << 20),
        ("the reserved user index", 32, 0xff_ffff),
        ("a UAR that was never allocated", 36, 999),
        ("reserved bytes", 52, 1 << 16),
    ];
    for (what, offset, value) in cases {
        let mut data = context.qp_data();
        data[offset..offset + 4].copy_from_slice(value.as_bytes());
        assert_eq!(
            context.qp_with(RC, context.pd, cq, 0, &data).err(),
            Some(EINVAL),
            "{what}"
        );
    }
    let mut data = context.qp_data();
    data[0] = 16;
    assert_eq!(
        context.qp_with(RC, context.pd, cq, 0, &data).err(),
        Some(EINVAL),
        "a misaligned ring"
    );
    assert_eq!(
        (context.card.live_objects(), context.card.pinned_bytes()),
        before
    );
    assert_eq!(
        context.destroy(20, cq),
        Ok(0),
        "no failure left the CQ busy"
    );
}

fn create_by_method(context: &Context, kind: u8, cq: Queue, flags: u64) -> Option<i32> {
    let (mut caps, mut granted, mut number, mut data) =
        ([16u32, 16, 1, 1, 0], [0; 20], [0; 4], context.qp_data());
    let attrs = [
        (0, 0, 1, 0),
        (2, 0, 1, context.pd.into()),
        (4, 0, 1, cq.handle.into()),
        (5, 0, 1, cq.handle.into()),
        (7, 8, 1, 0),
        (8, 20, 1, address_of(caps.as_mut_bytes())),
        (9, 8, 1, kind.into()),
        (10, 4, 1, flags),
        (13, 20, 1, address_of(&mut granted)),
        (14, 4, 1, address_of(&mut number)),
        (0x1000, 56, 1, address_of(&mut data)),
    ];
    support::ioctl(&context.file, 4, 0, &attrs).0.err()
}

#[test]
fn create_flags_depend_on_the_command() {
    let context = Context::stepped(Profile::roce());
    let cq = context.cq(-1).unwrap();
    for (kind, bit, by_write, by_method) in [
        (RC, 1, None, Some(EINVAL)),
        (RC, 11, None, Some(EINVAL)),
        (RC, 12, Some(EINVAL), None),
        (RC, 2, Some(EOPNOTSUPP), Some(EINVAL)),
        (UD, 1, None, None),
        (UD, 8, Some(EOPNOTSUPP), Some(EINVAL)),
        (UD, 10, Some(EOPNOTSUPP), Some(EINVAL)),
        (RAW, 8, None, None),
        (RAW, 9, None, None),
        (RAW, 20, Some(EINVAL), Some(EINVAL)),
    ] {
        let written = context
            .qp_with(kind, context.pd, cq, 1 << bit, &context.qp_data())
            .err();
        assert_eq!(
            (written, create_by_method(&context, kind, cq, 1 << bit)),
            (by_write, by_method),
            "type {kind}, bit {bit}"
        );
    }
    context.card.set_net_raw(false);
    assert_eq!(create_by_method(&context, RAW, cq, 0), Some(EPERM));
}

#[test]
fn modify_masks_are_exact() {
    let context = Context::stepped(Profile::infiniband());
    let qp = context.qp(RC, context.cq(-1).unwrap());
    let modify = |state, mask| context.modify(qp, state, mask, |_| {});
    assert_eq!(modify(6, 1), Err(EINVAL), "reset does not lead to error");
    assert_eq!(modify(2, TO_RTR), Err(EINVAL));
    assert_eq!(modify(1, TO_INIT | 1 << 21), Err(EOPNOTSUPP));
    for (state, mask) in [(1, TO_INIT), (2, TO_RTR), (3, TO_RTS)] {
        for bit in (1..21).map(|bit| 1 << bit).filter(|bit| mask & bit != 0) {
            assert_eq!(
                modify(state, mask & !bit),
                Err(EINVAL),
                "state {state} without {bit:#x}"
            );
        }
        assert_eq!(
            modify(state, mask | 1 << 6),
            Err(EINVAL),
            "a queue key is surplus on RC"
        );
        assert_eq!(modify(state, mask), Ok(()));
    }
    assert_eq!(modify(4, 1), Err(EINVAL), "mlx5 does not drain");
}

#[test]
fn roce_paths_need_a_global_route_that_resolves() {
    let context = Context::stepped(Profile::roce());
    let qp = context.qp(RC, context.cq(-1).unwrap());
    context.modify(qp, 1, TO_INIT, |_| {}).unwrap();
    assert_eq!(context.modify(qp, 2, TO_RTR, |_| {}), Err(EINVAL));
    let route = |ip: &str, source_index: u8| {
        context.modify(qp, 2, TO_RTR, |command| {
            command[..16].copy_from_slice(&ip.parse::<std::net::Ipv6Addr>().unwrap().octets());
            (command[24], command[30]) = (source_index, 1);
        })
    };
    assert_eq!(
        route("::ffff:192.0.2.1", 9),
        Err(ENODATA),
        "an empty table entry"
    );
    assert_eq!(route("::ffff:192.0.2.1", 200), Err(EINVAL));
    assert_eq!(
        route("::ffff:192.0.2.1", 5),
        Err(EINVAL),
        "the families differ"
    );
    assert_eq!(route("::ffff:192.0.2.200", 3), Err(ETIMEDOUT));
    assert_eq!(route("::ffff:198.51.100.1", 3), Err(ENETUNREACH));
    assert_eq!(route("::ffff:192.0.2.1", 3), Ok(()));
    assert_eq!(
        at::<[u8; 2]>(&context.query(qp).unwrap(), 24),
        [3, 64],
        "the route's hop limit is used"
    );
}

#[test]
fn descriptors_must_be_this_files_channels() {
    let context = Context::stepped(Profile::infiniband());
    let foreign = Context::open(&context.card).channel();
    for fd in [foreign.number(), context.events.number(), 1, i32::MAX] {
        assert_eq!(context.cq(fd).err(), Some(EBADF));
    }
}

#[test]
fn mappings() {
    let context = Context::stepped(Profile::infiniband().blueflame(false));
    let refusal = |command: u64, writable| map(&context.file, command << 20, writable).err();
    assert_eq!([refusal(5, false), refusal(7, false)], [None; 2]);
    assert_eq!(
        [refusal(5, true), refusal(7, true), refusal(2, true)],
        [Some(EPERM); 3]
    );
    assert_eq!(
        refusal(3, true),
        Some(EINVAL),
        "dynamic mode has no static pages"
    );
}
