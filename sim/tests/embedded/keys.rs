//! Memory windows and dma-bufs.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use libc::{EBADF, EBUSY, EINVAL, EOPNOTSUPP};
use mlx5_sim::{Profile, Rule};
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::IntoBytes;

use crate::support::*;

const SEND_INVALIDATE: u32 = 0x01;
const WRITE: u32 = 0x08;
const UMR: u32 = 0x25;
const SMALL_FENCE: u32 = 0x20;
const BIND_ERROR: u8 = 0x06;
const REMOTE_ACCESS_ERROR: u8 = 0x13;

/// Returns the handle and the key.
fn window(context: &Context, kind: u8, data: u64) -> Answer<(u32, u32)> {
    let response = context.call(14, &bytes![context.pd, [kind, 0, 0, 0], data], 16)?;
    Ok((at(&response, 0), at(&response, 4)))
}

/// An RC QP that is connected to itself.
struct Loop<'a> {
    context: &'a Context,
    cq: Queue,
    qp: Queue,
    posted: u32,
}

impl<'a> Loop<'a> {
    fn new(context: &'a Context) -> Self {
        let cq = context.cq(-1).unwrap();
        let qp = context.qp(RC, cq);
        context.connect(qp);
        Self {
            context,
            cq,
            qp,
            posted: 0,
        }
    }

    /// Runs a request, and returns the syndrome of the last completion, or 0.
    fn run(&mut self, opcode: u32, key: u32, segments: &[u8]) -> u8 {
        self.context
            .post_with(self.qp, self.posted, opcode, SMALL_FENCE, key, segments);
        self.posted += (16 + segments.len() as u32).div_ceil(64);
        self.context.settle();
        let kinds = completions(self.cq);
        match kinds.iter().position(|&kind| kind == 13) {
            Some(failure) => peek(self.cq.ring + failure as u64 * 64 + 55),
            None => 0,
        }
    }

    fn write(&mut self, key: u32, address: u64, data: [u8; 4]) -> u8 {
        let remote = bytes![address.to_be(), key.to_be(), 0u32];
        self.run(
            WRITE,
            0,
            &bytes![remote[..], 0x8000_0004u32.to_be(), data, 0u64],
        )
    }

    /// Opens eight bytes of a region for writing, under `key`.
    fn bind(&mut self, key: u32, region: u32, address: u64) -> u8 {
        let control = bytes![
            0xb0u8,
            [0u8; 4],
            4u8,
            0u16,
            0x203c_6041u64.to_be(),
            [0u8; 32]
        ];
        let owner = (self.qp.number << 8 | key & 0xff).to_be();
        let fields = bytes![
            [0u8, 0, 0x20, 0],
            owner,
            0u64,
            address.to_be(),
            8u64.to_be(),
            [0u8; 32]
        ];
        let list = bytes![8u32.to_be(), region.to_be(), address.to_be(), [0u8; 48]];
        self.run(UMR, key, &[control, fields, list].concat())
    }

    fn invalidate(&mut self, key: u32) -> u8 {
        let control = bytes![0x98u8, [0u8; 7], 0x2000_6000u64.to_be(), [0u8; 32]];
        let fields = bytes![[0x40u8, 0, 0, 0, 0xff, 0xff, 0xff, 0], [0u8; 56]];
        self.run(UMR, key, &[control, fields].concat())
    }
}

/// A window's key, and the key and address of a region that peers cannot reach.
fn window_and_region(context: &Context, kind: u8) -> (u32, u32, u64) {
    let address = context.page();
    let (_, region) = context.register(address, 4096, 0x11).unwrap();
    (window(context, kind, 0).unwrap().1, region, address)
}

#[test]
fn a_window_is_an_object_of_its_domain() {
    let context = Context::stepped(Profile::infiniband());
    assert_eq!(window(&context, 3, 0), Err(EINVAL));
    assert_eq!(window(&context, 2, 1), Err(EOPNOTSUPP));
    let [first, second] = [1, 2].map(|kind| window(&context, kind, 0).unwrap().0);
    assert_eq!(context.card.live_objects().windows, 2);
    assert_eq!(context.free(4, context.pd), Err(EBUSY));
    assert_eq!(context.free(13, first), Err(EINVAL));
    context.free(16, first).unwrap();
    ioctl(&context.file, 8, 0, &[(0, 0, 1, second.into())])
        .0
        .unwrap();
    context.free(4, context.pd).unwrap();
}

#[test]
fn a_dead_key_touches_nothing() {
    type End = fn(&mut Loop<'_>, u32, u32, u64);
    let ends: [End; 3] = [
        |qp, key, _, _| assert_eq!(qp.invalidate(key), 0),
        |qp, key, region, address| {
            qp.context.post_receive(qp.qp, 0, address + 64, region);
            assert_eq!(qp.run(SEND_INVALIDATE, key, &[]), 0);
            assert!(completions(qp.cq).contains(&4));
        },
        |qp, key, region, address| {
            assert_eq!(qp.invalidate(key), 0);
            assert_eq!(qp.bind(key + 1, region, address), 0);
        },
    ];
    for end in ends {
        let context = Context::stepped(Profile::infiniband());
        let (key, region, address) = window_and_region(&context, 2);
        let mut qp = Loop::new(&context);
        assert_eq!(qp.bind(key, region, address), 0);
        assert_eq!(qp.write(key, address, *b"live"), 0);
        end(&mut qp, key, region, address);
        assert_eq!(qp.write(key, address, *b"dead"), REMOTE_ACCESS_ERROR);
        assert_eq!(&peek::<[u8; 4]>(address), b"live");
        assert_eq!(context.card.fabric().violations(), []);
    }
}

#[test]
fn a_window_serves_only_its_own_qp_and_bytes() {
    let context = Context::stepped(Profile::infiniband());
    let (key, region, address) = window_and_region(&context, 2);
    let mut owner = Loop::new(&context);
    assert_eq!(owner.bind(key, region, address), 0);
    assert_eq!(
        Loop::new(&context).write(key, address, *b"else"),
        REMOTE_ACCESS_ERROR
    );
    assert_eq!(Loop::new(&context).invalidate(key), BIND_ERROR);
    assert_eq!(Loop::new(&context).bind(key, region, address), BIND_ERROR);
    assert_eq!(owner.write(key, address + 5, *b"past"), REMOTE_ACCESS_ERROR);
    assert_eq!(peek::<[u8; 16]>(address), [0; 16]);
}

#[test]
fn a_peer_cannot_invalidate_a_window_of_type_1() {
    let context = Context::stepped(Profile::infiniband());
    let (key, region, address) = window_and_region(&context, 1);
    let mut qp = Loop::new(&context);
    assert_eq!(qp.bind(key, region, address), 0);
    context.post_receive(qp.qp, 0, address + 64, region);
    assert_eq!(qp.run(SEND_INVALIDATE, key, &[]), REMOTE_ACCESS_ERROR);
}

#[test]
fn a_window_stays_bound_to_the_number_of_a_destroyed_qp() {
    let context = Context::stepped(Profile::infiniband());
    let (_, region, address) = window_and_region(&context, 2);
    let (handle, key) = window(&context, 2, 0).unwrap();
    let mut first = Loop::new(&context);
    assert_eq!(first.bind(key, region, address), 0);
    context.destroy(27, first.qp).unwrap();
    let mut heir = Loop::new(&context);
    assert_eq!(heir.qp.number, first.qp.number);
    assert_eq!(heir.write(key, address, *b"heir"), 0);
    context.free(16, handle).unwrap();
    assert_eq!(heir.write(key, address, *b"dead"), REMOTE_ACCESS_ERROR);
}

#[test]
fn the_request_after_a_bind_needs_the_small_fence() {
    for (fence, broken) in [(0, true), (0x20, false), (0x40, true), (0x80, false)] {
        let context = Context::stepped(Profile::infiniband());
        let (key, region, address) = window_and_region(&context, 2);
        let mut qp = Loop::new(&context);
        assert_eq!(qp.bind(key, region, address), 0);
        context.post_with(qp.qp, qp.posted, WRITE, fence, 0, &[0; 16]);
        context.settle();
        let violations = context.card.fabric().violations();
        let rules: Vec<_> = violations.iter().map(|violation| violation.rule).collect();
        assert_eq!(rules, Vec::from_iter(broken.then_some(Rule::BindFence)));
    }
}

/// Returns the handle and the key.
fn register_dma_buf(
    context: &Context,
    fd: i32,
    [offset, length, iova]: [u64; 3],
    access: u64,
) -> Answer<(u32, u32)> {
    let (mut lkey, mut rkey) = (0u32, 0u32);
    let attrs = [
        (0, 0, 1, 0),
        (1, 0, 1, context.pd.into()),
        (2, 8, 1, offset),
        (3, 8, 1, length),
        (4, 8, 1, iova),
        (5, 4, 1, fd as u64),
        (6, 4, 1, access),
        (7, 4, 1, address_of(lkey.as_mut_bytes())),
        (8, 4, 1, address_of(rkey.as_mut_bytes())),
    ];
    let (result, attrs) = ioctl(&context.file, 7, 4, &attrs);
    result.map(|()| (attrs[0].3 as u32, rkey))
}

fn memfd(len: u64) -> File {
    let file = File::from(memfd_create("dma-buf", MFdFlags::MFD_CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}

#[test]
fn a_dma_buf_is_reached_by_its_iova_and_locks_no_memory() {
    let context = Context::stepped(Profile::infiniband());
    let mut qp = Loop::new(&context);
    context
        .card
        .set_memlock_limit(Some(context.card.pinned_bytes()));
    let (file, pinned) = (memfd(1 << 18), context.card.pinned_bytes());
    let lent = file.try_clone().unwrap();
    let (handle, key) =
        register_dma_buf(&context, lent.as_raw_fd(), [0x1_0010, 64, 0x10], 3).unwrap();
    drop(lent);
    assert_eq!(context.card.pinned_bytes(), pinned);
    assert_eq!(qp.write(key, 0x14, *b"iova"), 0);
    context.free(13, handle).unwrap();
    assert_eq!(qp.write(key, 0x14, *b"dead"), REMOTE_ACCESS_ERROR);
    let mut bytes = [0; 4];
    file.read_exact_at(&mut bytes, 0x1_0014).unwrap();
    assert_eq!((&bytes, context.card.pinned_bytes()), (b"iova", pinned));
}

#[test]
fn a_dma_buf_is_checked_as_the_kernel_checks_it() {
    let context = Context::stepped(Profile::infiniband());
    let (file, (pipe, _writer)) = (memfd(8192), std::io::pipe().unwrap());
    let fd = file.as_raw_fd();
    for (why, fd, range, access, errno) in [
        ("past its end", fd, [4096, 4097, 0], 1, EINVAL),
        ("an end that wraps", fd, [4096, u64::MAX, 0], 1, EINVAL),
        ("no bytes", fd, [0, 0, 0], 1, EINVAL),
        (
            "an iova at another place in its page",
            fd,
            [8, 8, 0],
            1,
            EINVAL,
        ),
        ("remote writes without local ones", fd, [0, 8, 0], 2, EINVAL),
        ("the right to bind windows", fd, [0, 8, 0], 0x11, EINVAL),
        ("a pipe", pipe.as_raw_fd(), [0, 8, 0], 1, EINVAL),
        ("no descriptor", -1, [0, 8, 0], 1, EBADF),
    ] {
        assert_eq!(
            register_dma_buf(&context, fd, range, access),
            Err(errno),
            "{why}"
        );
    }
    assert_eq!(context.card.live_objects().mrs, 0);
    context.free(4, context.pd).unwrap();
}
