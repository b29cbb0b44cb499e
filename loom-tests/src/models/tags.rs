//! A tag list, edited on one thread and polled on another while a message arrives.

use crate::card::CardTagList;
use crate::explore::{keep, reached, spawn, until};
use crate::mlx5::cq::CompletionRing;
use crate::mlx5::rq::ReceivePoster;
use crate::mlx5::tm::{ListOptions, TagEntries, TagHandle, TagListRing, UnexpectedCount};
use crate::mlx5::user_index::Mode;
use crate::rig::{Buffer, Home, Rig, post_when_room};
use crate::types::{Cause, Op, Refusal};

list! {
    tag_removal_races_a_match: BOTH, 2, "removed", "matched first", "stale";
    tag_addition_races_a_message: BOTH, 2, "matched", "unexpected";
}

const TAG: u64 = 7;
const MESSAGE: u8 = 42;
/// Where the card's count of unexpected messages begins.
const NONE_UNEXPECTED: UnexpectedCount = UnexpectedCount::new(u16::MAX);

/// The ids of the requests.
const FIRST: u64 = 0;
const SECOND: u64 = 1;
const UNTAGGED: u64 = 2;
const REMOVAL: u64 = 3;
const SYNC: u64 = 4;

/// A list of one entry, with one untagged buffer posted.
fn tag_list(rig: &Rig<3>) -> (TagListRing, CardTagList, CompletionRing) {
    let cq = rig.cq(0, 8);
    let commands = rig.send_queue(cq.key, Mode::Tagged, 8, 1);
    let (mut srq, feeds) = rig.srq(1);
    let entries = keep(TagEntries::new(2));
    rig.feed((srq.queue, feeds), cq.key, 0, Some(entries));
    srq.receiver.post(UNTAGGED, rig.buffers[2].take()).unwrap();
    // SAFETY: the entries are kept until the execution ends.
    let list = unsafe { TagListRing::new(commands.sender, entries, 0) };
    let card = CardTagList::new(commands.card, srq.card, cq.card);
    (list, card, cq.poller)
}

fn add(list: &mut TagListRing, id: u64, tag: u64, home: &'static Home) -> TagHandle {
    post_when_room(home.take(), |buffer| {
        list.add(id, tag, u64::MAX, buffer, ListOptions::default())
    })
}

/// Does what has been posted, takes the message, and goes on until a sync.
fn run_card(mut card: CardTagList, in_two_steps: bool) -> CardTagList {
    let mut synced = card.commands.try_fetch().is_some_and(|it| card.execute(it));
    card.deliver(TAG, &[MESSAGE], in_two_steps);
    while !synced {
        let operation = card.commands.fetch();
        synced = card.execute(operation);
    }
    card
}

/// Every completion up to the sync's, less the notices. Each message is checked.
fn poll_until_sync(poller: &mut CompletionRing) -> Vec<(u64, Op, Option<Cause>)> {
    let mut seen = Vec::new();
    loop {
        let done = until(|| poller.poll());
        match (done.id(), done.op(), done.cause()) {
            (SYNC, Op::TagSync, None) => return seen,
            (_, Op::TagMatched, None) => assert_eq!(done.tag(), Some(TAG)),
            outcome => {
                seen.push(outcome);
                if done.byte_len() != 0 {
                    assert_eq!(Buffer::of(done).byte(), MESSAGE);
                }
            }
        }
    }
}

/// Exactly one of the two wins, and the removal never takes the entry's next receive.
fn tag_removal_races_a_match() {
    let rig = Rig::new();
    let (mut list, mut card, mut poller) = tag_list(&rig);
    let first = add(&mut list, FIRST, TAG, rig.buffers[0]);
    let addition = card.commands.fetch();
    card.execute(addition);
    let card = spawn(move || run_card(card, true));
    let poller = spawn(move || poll_until_sync(&mut poller));

    let removal = list.remove(REMOVAL, first, None);
    add(&mut list, SECOND, TAG + 1, rig.buffers[1]);
    list.sync(SYNC, NONE_UNEXPECTED).unwrap();
    card.join().commands.check_doorbells();
    let matched = (FIRST, Op::TagReceive, None);
    match (removal, &poller.join()[..]) {
        (Err(Refusal::StaleTag), &[only]) if only == matched => reached("stale"),
        (
            Ok(()),
            &[
                receive,
                (REMOVAL, Op::TagRemove, Some(Cause::AlreadyMatched)),
            ],
        ) if receive == matched => {
            reached("matched first");
        }
        (
            Ok(()),
            [
                (FIRST, Op::TagReceive, Some(Cause::Removed)),
                (REMOVAL, Op::TagRemove, None),
                (UNTAGGED, Op::Unexpected, None),
            ],
        ) => reached("removed"),
        other => panic!("an impossible outcome: {other:?}"),
    }
    assert!(rig.buffers[0].is_free() && !rig.buffers[1].is_free());
}

/// The message lands once: in the tagged receive, or as unexpected with that receive left posted.
fn tag_addition_races_a_message() {
    let rig = Rig::new();
    let (mut list, card, mut poller) = tag_list(&rig);
    let card = spawn(move || run_card(card, false));
    let poller = spawn(move || poll_until_sync(&mut poller));

    add(&mut list, FIRST, TAG, rig.buffers[0]);
    list.sync(SYNC, NONE_UNEXPECTED).unwrap();
    card.join().commands.check_doorbells();
    match poller.join()[..] {
        [(FIRST, Op::TagReceive, None)] => reached("matched"),
        [(UNTAGGED, Op::Unexpected, None)] if !rig.buffers[0].is_free() => reached("unexpected"),
        ref other => panic!("an impossible outcome: {other:?}"),
    }
}
