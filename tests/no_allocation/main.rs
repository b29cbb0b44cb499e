//! The data path never allocates or frees, whether it succeeds, is refused or fails.

#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../suite/harness.rs"]
mod harness;
mod tagged;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use mlx5_direct::{
    Access, BufferList, Cause, Completion, CompletionQueue, ConnectOptions, Held, Inline,
    InlineParts, Op, QpOptions, QpType, Refusal, Request, SrqOptions, TagHeader, TagSrqOptions,
    UnexpectedCount,
};

use self::harness::{ALL_ACCESS, Outcome, connect, filled, on_any_card, until};

thread_local! {
    /// The card's thread has its own count, which nobody reads.
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work. The other methods' defaults call these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: `GlobalAlloc::alloc` is given no empty layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: `alloc` got this pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `round` often enough to lap every ring, from the very first post on.
#[track_caller]
fn without_the_allocator(rounds: u64, round: impl FnMut(u64) -> Outcome) -> Outcome {
    let before = CALLS.get();
    (0..rounds).try_for_each(round)?;
    assert_eq!(CALLS.get() - before, 0, "calls to the allocator");
    Ok(())
}

#[track_caller]
fn polled(cq: &mut CompletionQueue, op: Op) -> Completion {
    let done = until(|| cq.poll());
    assert_eq!((done.status(), done.op()), (Ok(()), op));
    done
}

#[test]
#[should_panic(expected = "calls to the allocator")]
fn an_allocation_is_noticed() {
    drop(without_the_allocator(1, |round| {
        drop(black_box(Box::new(round)));
        Ok(())
    }));
}

#[test]
fn on_rc() -> Outcome {
    on_any_card(|rig| {
        let options = QpOptions::default()
            .send_depth(8)
            .receive_depth(4)
            .access(ALL_ACCESS);
        let (mut a, mut b) = rig.pair_with(&options)?;
        let (theirs, ours) = (
            rig.b.pd.create_region(4096, ALL_ACCESS)?,
            rig.a.pd.create_region(64, Access::empty())?,
        );
        let (remote, mut spare_list) = (theirs.remote(), Some(BufferList::with_capacity(2)));
        without_the_allocator(80, |id| {
            (0..3).for_each(|_| b.post_receive(id));
            let frozen = filled(&mut a.pool, &[1; 100]).freeze();
            let mut list = spare_list.take().expect("the list");
            list.push(frozen.clone())?;
            list.push(ours.clone().part(..8)?)?;
            let sender = a.qp.sender();
            sender.send_inline(id, b"in the CQE")?;
            sender.stage(Request::send(id, frozen.part(1..)?).immediate(1))?;
            sender.ring();
            let mut batch = sender.batch();
            batch.send(id, list)?;
            batch.write_inline(id, b"word", remote)?;
            batch.read(id, filled(&mut a.pool, &[0; 200]), remote)?;
            batch.post(Request::fetch_add(id, ours.clone().part(8..16)?, remote, 1).fence())?;
            batch.ring();
            sender.post(Request::nop(id).unsignalled())?;
            assert!(sender.send_inline(id, &[0; 1000]).is_err());
            sender.flush();
            for op in [
                Op::Send,
                Op::Send,
                Op::Send,
                Op::Write,
                Op::Read,
                Op::FetchAdd,
                Op::Nop,
            ] {
                if let Some(Held::List(mut list)) = polled(&mut a.cq, op).into_memory() {
                    list.clear();
                    spare_list = Some(list);
                }
            }
            until(|| (a.cq.poll().is_none() && a.qp.sender().room() == 8).then_some(()));
            let mut left = 3;
            until(|| {
                left -= b.cq.poll_each(3, |done| assert!(!done.data().is_empty()));
                (left == 0).then_some(())
            });
            Ok(theirs.read_at(0, &mut [0; 8])?)
        })?;

        without_the_allocator(1, |id| {
            let beyond = mlx5_direct::RemoteSlice::new(remote.address() + 4096, 8, remote.key());
            (0..8).try_for_each(|_| {
                a.qp.sender()
                    .write(id, filled(&mut a.pool, b"too far"), beyond)
            })?;
            assert_eq!(
                a.qp.sender().post(Request::nop(id)).unwrap_err().reason,
                Refusal::Full
            );
            let causes = [(); 8].map(|()| until(|| a.cq.poll()).status().unwrap_err().cause);
            assert_eq!(causes[..2], [Cause::RemoteAccess, Cause::Flushed]);
            Ok(())
        })
    })
}

#[test]
fn on_ud_and_a_shared_queue() -> Outcome {
    on_any_card(|rig| {
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(3))?;
        let options = QpOptions::new(QpType::Ud).send_depth(4);
        let (mut a, mut b) = (rig.a.end(&options)?, rig.b.end(&options.srq(&srq))?);
        a.qp.activate()?;
        b.qp.activate()?;
        let (handle, link) = (
            a.qp.recipient(&b.qp.endpoint()?)?.address_handle().clone(),
            rig.b.device.port(Default::default())?.link_layer,
        );
        without_the_allocator(80, |id| {
            srq.recv(id, b.buffer())?;
            let to = handle.destination(b.qp.number(), ConnectOptions::DEFAULT_QUEUE_KEY);
            a.qp.sender()
                .post(Request::send(id, Inline(b"datagram")).to(&to))?;
            let done = polled(&mut b.cq, Op::Receive);
            assert_eq!(
                done.datagram().map(|it| it.source(link).qp),
                Some(a.qp.number())
            );
            Ok(polled(&mut a.cq, Op::Send).status()?)
        })
    })
}

#[test]
fn on_a_tag_list() -> Outcome {
    on_any_card(|rig| {
        let options = TagSrqOptions::new(3).untagged_depth(40);
        let (mut cq, mut pool) = (
            rig.b.device.create_cq(options.cq_capacity())?,
            rig.b.pd.create_pool(64, 64)?,
        );
        let mut srq = rig.b.pd.create_tag_srq(&options, &cq)?;
        let qp = rig
            .b
            .pd
            .create_qp(&QpOptions::default().send_depth(0).srq(&srq), &cq, &cq)?;
        let mut a = rig.a.end(&QpOptions::default())?;
        connect(&a.qp, &qp)?;
        (0..40).try_for_each(|id| srq.untagged.recv(id, filled(&mut pool, b"")))?;
        without_the_allocator(80, |id| {
            srq.list.add(id, 1, !0, filled(&mut pool, b""))?;
            let unwanted = srq.list.add(id, 2, !0, filled(&mut pool, b""))?;
            srq.list
                .remove_and_sync(id, unwanted, UnexpectedCount::new(id as u16))?;
            assert_eq!(
                until(|| cq.poll()).status().unwrap_err().cause,
                Cause::Removed
            );
            polled(&mut cq, Op::TagRemove).status()?;
            for tag in [1, 2] {
                a.qp.sender().send(
                    id,
                    InlineParts(&[&TagHeader::eager(tag, 0).to_bytes(), b"body"]),
                )?;
                polled(&mut a.cq, Op::Send).status()?;
            }
            assert_eq!(polled(&mut cq, Op::TagReceive).data(), b"body");
            Ok(srq.untagged.recv(
                id,
                polled(&mut cq, Op::Unexpected)
                    .into_buffer()
                    .expect("a buffer"),
            )?)
        })
    })
}

#[test]
fn on_raw_ethernet() -> Outcome {
    use mlx5_direct::sim::{Fabric, InlineHeaders, Profile};
    let profile = Profile::roce().inline_headers(InlineHeaders::Layer2);
    harness::on_fabric(Fabric::new(), profile, |rig| {
        let options = QpOptions::new(QpType::RawPacket).send_depth(8);
        let (mut a, mut b) = (rig.a.end(&options)?, rig.b.end(&options)?);
        let _flow = b.qp.create_flow(&mlx5_direct::FlowRule::default())?;
        let clock = rig.b.device.clock()?;
        a.qp.activate()?;
        without_the_allocator(80, |id| {
            b.qp.receiver().fill(id, &mut b.pool)?;
            let frames = &mut (0..3).map(|_| Request::frame(id, filled(&mut a.pool, &[2; 60])));
            a.qp.sender().post_many(frames)?;
            a.qp.sender().send_frame(id, Inline(&[2; 60]))?;
            assert!(a.qp.sender().send_frame(id, Inline(&[])).is_err());
            (0..4).for_each(|_| drop(polled(&mut a.cq, Op::Send)));
            assert!(polled(&mut b.cq, Op::Receive).frame().is_some());
            let mut left = 3;
            let each = |done: &Completion| {
                black_box(clock.time(done.timestamp().expect("a stamp")));
            };
            until(|| {
                left -= b.cq.poll_frames(b.qp.receiver(), left, each).ok()?;
                (left == 0).then_some(())
            });
            Ok(())
        })
    })
}

#[test]
fn from_a_tick_to_an_order() -> Outcome {
    use mlx5_direct::ethernet::{Feed, FeedOptions};
    use mlx5_direct::sim::{Fabric, Profile};
    harness::on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let mut feed = Feed::new(&FeedOptions::default().depth(8))?;
        let line = feed.add_line(&rig.b.device, rig.b.card().interface_name())?;
        feed.subscribe(line, "233.252.0.1:2".parse()?, 7)?;
        let (mut a, mut tick) = (rig.a.end(&QpOptions::new(QpType::RawPacket))?, Vec::new());
        let ip =
            etherparse::PacketBuilder::ethernet2([2; 6], [1; 6]).ipv4([9; 4], [233, 252, 0, 1], 1);
        ip.udp(1, 2).write(&mut tick, b"tick")?;
        a.qp.activate()?;
        without_the_allocator(40, |id| {
            let order = a.qp.sender().arm(Request::frame(id, Inline(&tick)))?;
            a.qp.sender().fire(&order)?;
            drop(polled(&mut a.cq, Op::Send));
            until(|| (feed.poll(1, |it| assert_eq!(it.tag(), 7)) == 1).then_some(()));
            Ok(())
        })
    })
}
