//! What tests use to break a fabric and to look inside it.

use libc::{EIO, ENOMEM, EPERM};
use mlx5_sim::embedded::{open_uverbs, read_sysfs};
use mlx5_sim::{Fabric, Fault, LiveObjects, Profile, Via};

use crate::support::*;

#[test]
fn the_chosen_command_fails_once_and_is_logged() {
    let context = Context::stepped(Profile::infiniband());
    let fabric = context.card.fabric();
    let start = fabric.command_count();
    fabric.start_command_log();
    fabric.fail_command(2, ENOMEM);
    fabric.fail_next("reg_mr", EIO);
    assert_eq!(
        [(); 3].map(|()| context.cq(-1).err()),
        [None, Some(ENOMEM), None]
    );
    assert_eq!(
        [(); 2].map(|()| context.register(context.page(), 64, 1).err()),
        [Some(EIO), None]
    );
    assert_eq!(
        (
            fabric.command_count() - start,
            fabric.cancel_failures(),
            fabric.live_objects().cqs
        ),
        (5, 0, 2)
    );
    let log = fabric.take_command_log();
    assert_eq!(
        (log[1].name, log[1].via, log[1].errno),
        ("CREATE_CQ", Via::Write, Some(ENOMEM))
    );
    assert!(log[4].detail.contains("length: 64"), "{log:?}");
}

#[test]
fn every_pin_counts_against_the_limit() {
    let context = Context::stepped(Profile::infiniband());
    let (card, [first, second, third]) = (&context.card, [(); 3].map(|()| context.page()));
    let pinned =
        || [first, second, third].map(|page| card.is_pinned(page as usize..page as usize + 1));
    card.set_memlock_limit(Some(3 * 4096));
    let (straddling, _) = context.register(first + 4000, 200, 1).unwrap();
    let (inner, _) = context.register(second, 1, 0).unwrap();
    assert_eq!(context.register(second, 1, 0).err(), Some(ENOMEM));
    assert_eq!(pinned(), [true, true, false]);
    context.free(13, straddling).unwrap();
    assert_eq!(
        (pinned(), card.pinned_bytes()),
        ([false, true, false], 4096)
    );
    context.free(13, inner).unwrap();
    assert_eq!(pinned(), [false; 3]);
    card.set_memlock_limit(Some(0));
    assert_eq!(context.register(first, 1, 0).err(), Some(EPERM));
}

#[test]
fn closing_a_file_frees_everything() {
    let context = Context::stepped(Profile::roce());
    let (card, cq) = (context.card.clone(), context.cq(-1).unwrap());
    let _ = [RC, UD, RAW].map(|kind| context.qp(kind, cq));
    context.register(context.page(), 64, 1).unwrap();
    let live = card.live_objects();
    assert_eq!(
        (
            live.files, live.uars, live.pds, live.cqs, live.qps, live.mrs
        ),
        (1, 1, 1, 1, 3, 1)
    );
    let uar = context.uar;
    drop(context);
    assert_eq!(
        (card.live_objects(), card.pinned_bytes(), card.qps()),
        (LiveObjects::default(), 0, vec![])
    );
    assert_eq!(Context::open(&card).uar, uar);
}

#[test]
fn a_removed_card_is_silent_and_lets_go() {
    let context = Context::stepped(Profile::infiniband());
    let channel = context.channel();
    let cq = context.cq(channel.number()).unwrap();
    let qp = context.qp(RC, cq);
    context.connect(qp);
    context.post_send(qp, 0, NOP, &[]);
    context.card.remove();
    context.post_send(qp, 1, NOP, &[]);
    context.settle();
    assert_eq!(
        (completions(cq), context.events.drain(), channel.read()),
        (vec![], vec![(0, 8)], Some(vec![]))
    );
    assert_eq!(context.card.pinned_bytes(), 0);
    assert_eq!(
        [
            context.query(qp).err(),
            context.cq(-1).err(),
            errno(open_uverbs(&context.card)).err()
        ],
        [Some(EIO); 3]
    );
    assert!(read_sysfs(&context.card, "fw_ver").is_err());
    assert_eq!(
        (context.destroy(20, cq), context.destroy(27, qp)),
        (Ok(0), Ok(0))
    );
}

#[test]
fn link_changes_are_events() {
    let context = Context::stepped(Profile::roce());
    let state = || context.call(2, &bytes![1u64], 40).unwrap()[26];
    context.card.inject(Fault::LinkDown).unwrap();
    assert_eq!(state(), 1);
    context.card.inject(Fault::LinkUp).unwrap();
    assert_eq!(
        (state(), context.events.drain()),
        (4, vec![(1, 10), (1, 9)])
    );
}

#[test]
fn a_paused_fabric_waits_and_a_command_takes_in_doorbells() {
    let context = Context::open(&Fabric::new().add_card(Profile::infiniband()));
    let cq = context.cq(-1).unwrap();
    let qp = context.qp(RC, cq);
    context.connect(qp);
    context.card.fabric().pause();
    context.post_send(qp, 0, NOP, &[]);
    context.query(qp).unwrap();
    assert!(completions(cq).is_empty());
    context.card.fabric().resume();
    context.post_send(qp, 1, NOP, &[]);
    context.destroy(27, qp).unwrap();
    assert_eq!(completions(cq), [0, 0]);
}

#[test]
fn a_null_fabric_leaves_the_drivers_bytes_to_be_read() {
    let fabric = Fabric::null();
    let context = Context::open(&fabric.add_card(Profile::infiniband()));
    fabric.set_next_qp_number(0xa1b2c).unwrap();
    fabric.set_next_cq_number(0x3d4e5).unwrap();
    let cq = context.cq(-1).unwrap();
    let qp = context.qp(RC, cq);
    context.connect(qp);
    context.post_send(qp, 0, NOP, &[]);
    context.arm(cq, 0, 0);
    context.modify(qp, 6, 1, |_| {}).unwrap();
    context.settle();

    let (memory, cq_memory) = (context.card.qps()[0], context.card.cqs()[0]);
    let send_ring = memory.send_ring.unwrap();
    assert_eq!(
        (memory.number, memory.user_index, send_ring.size()),
        (0xa1b2c, Some(7), 1024)
    );
    let doorbell = [0, 0, 0, 0, 0x0a, 0x1b, 0x2c, 1];
    assert_eq!(
        [send_ring.address, memory.uar.unwrap() + 0x800]
            .map(|address| peek::<[u8; 8]>(address as u64)),
        [doorbell; 2]
    );
    assert_eq!(
        peek::<[u8; 8]>(cq_memory.uar.unwrap() as u64 + 0x20),
        [0, 0, 0, 0, 0, 3, 0xd4, 0xe5]
    );
    assert_eq!(
        (
            peek::<u64>(cq_memory.record.unwrap() as u64),
            completions(cq)
        ),
        (0, vec![])
    );
}
