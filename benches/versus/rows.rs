//! The rows of single calls. Whole loops are in loops/.
//!
//! A row is a round of steps. To add one, list it here, and write any new loop in calls.rs and in
//! peer/ under the same name.

use anyhow::Result;

use self::Step::{Card as CardDoes, Measure, OtherThread, Run};
use crate::card::Card;
use crate::workload::Column::{Libmlx5, Raw, Safe};
use crate::workload::{BATCH, BURST, Column, Link, ROUND, Receives, Shape, TAG_ROUND};

#[derive(Clone, Copy)]
pub enum Step {
    Run(&'static str),
    Measure(&'static str),
    Card(fn(&mut Card) -> Result<()>),
    /// The rest of the round runs on a second thread and CPU.
    OtherThread,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub shape: Shape,
    /// What the cost of the measured steps is divided by.
    pub calls: u64,
    pub steps: &'static [Step],
    pub columns: &'static [Column],
}

impl Row {
    const fn new(name: &'static str, calls: u64, shape: Shape, steps: &'static [Step]) -> Self {
        Self {
            name,
            shape,
            calls,
            steps,
            columns: &[Safe, Raw, Libmlx5],
        }
    }

    const fn only(self, columns: &'static [Column]) -> Self {
        Self { columns, ..self }
    }

    /// Where the second thread's steps begin, if it has any.
    pub fn handover(&self) -> Option<usize> {
        self.steps.iter().position(|it| matches!(it, OtherThread))
    }
}

const BATCHES: u64 = ROUND / BATCH;
const BURSTS: u64 = ROUND / BURST;

const PLAIN: Shape = Shape::PLAIN;
const SRQ: Shape = Shape::receiving(Receives::Shared);
const TAGS: Shape = Shape::receiving(Receives::Tagged);
const ENDPOINT: Shape = Shape::receiving(Receives::Endpoint);
const CROWD: Shape = Shape {
    queue_pairs: 1000,
    depth: 4,
    ..PLAIN
};
const SHARED_SENDER: Shape = Shape {
    shared_sender: true,
    ..PLAIN
};

const EXECUTE: Step = CardDoes(Card::execute);
const DELIVER: Step = CardDoes(Card::deliver);
const DELIVER_SMALL: Step = CardDoes(Card::deliver_small);
const CHECK_COPIES: Step = CardDoes(Card::check_small_copies);
const MATCH: Step = CardDoes(Card::match_tags);
// Additions are unsignalled, so these two free the command queue.
const SYNC: Step = Run("tag_sync");
const DRAIN: Step = Run("drain");

/// The rows of the geometric mean.
#[rustfmt::skip]
pub const MAIN: &[Row] = &[
    Row::new("send_inline8", ROUND, PLAIN, &[Measure("send_inline8"), EXECUTE, Run("poll_send")]),
    Row::new("write_1sge", ROUND, PLAIN, &[Measure("write_one"), EXECUTE, Run("poll_send")]),
    Row::new("write_x16", BATCHES, PLAIN, &[Measure("write_batch"), EXECUTE, Run("retire_batch")]),
    Row::new("post_recv", ROUND, PLAIN, &[Measure("recv"), DELIVER, Run("poll_recv")]),
    Row::new("post_srq_recv", ROUND, SRQ, &[Measure("srq_recv"), DELIVER, Run("poll_srq_recv")]),
    Row::new("poll_send", ROUND, PLAIN, &[Run("write_one"), EXECUTE, Measure("poll_send")]),
    Row::new("poll_recv", ROUND, PLAIN, &[Run("recv"), DELIVER, Measure("poll_recv")]),
    Row::new("poll_srq_recv", ROUND, SRQ, &[Run("srq_recv"), DELIVER, Measure("poll_srq_recv")]),
    Row::new("poll_send_x16", BATCHES, PLAIN, &[Run("write_one"), EXECUTE, Measure("poll_send_batch")]),
    Row::new("poll_recv_x16", BATCHES, PLAIN, &[Run("recv"), DELIVER, Measure("poll_recv_batch")]),
    Row::new("poll_empty", ROUND, PLAIN, &[Measure("poll_empty")]),
    Row::new("tag_add", TAG_ROUND, TAGS, &[Measure("tag_add"), SYNC, EXECUTE, DRAIN, MATCH, Run("poll_match")]),
    Row::new("tag_del", TAG_ROUND, TAGS, &[Run("tag_add"), SYNC, EXECUTE, DRAIN, Measure("tag_del"), EXECUTE, DRAIN]),
    Row::new("poll_tag_match", TAG_ROUND, TAGS, &[Run("tag_add"), SYNC, EXECUTE, DRAIN, MATCH, Measure("poll_match")]),
];

/// What ends the name of a main row's twin, whose poll has an `lfence` for each CQE.
pub const FENCED: &str = "_lfence";

#[rustfmt::skip]
pub const EXTRA: &[Row] = &[
    Row::new("send_inline_any8", ROUND, Shape::inline(8), &[Measure("send_inline_any"), EXECUTE, Run("poll_send")]).only(&[Safe, Libmlx5]),
    Row::new("send_inline_any64", ROUND, Shape::inline(64), &[Measure("send_inline_any"), EXECUTE, Run("poll_send")]).only(&[Safe, Libmlx5]),
    Row::new("send_shared", ROUND, SHARED_SENDER, &[Measure("send_shared"), EXECUTE, Run("poll_send")]).only(&[Safe, Libmlx5]),
    Row::new("write_x16_by_calls", BATCHES, PLAIN, &[Measure("write_batch_by_calls"), EXECUTE, Run("retire_batch")]).only(&[Safe, Raw]),
    Row::new("retire_x16", BATCHES, PLAIN, &[Run("write_batch"), EXECUTE, Measure("retire_batch")]),
    Row::new("poll_recv_in_cqe", ROUND, PLAIN, &[Run("recv"), DELIVER_SMALL, Measure("poll_recv"), CHECK_COPIES]),
    Row::new("poll_send_1000_qps", ROUND, CROWD, &[Run("write_spread"), EXECUTE, Measure("poll_send")]),
    Row::new("write_other_thread", ROUND, PLAIN, &[Measure("write_one"), EXECUTE, OtherThread, Run("poll_send")]),
    Row::new("poll_other_thread", ROUND, PLAIN, &[Run("write_one"), EXECUTE, OtherThread, Measure("poll_send")]),
    Row::new("tagged_message", BATCH, ENDPOINT, &[Measure("tagged_post"), EXECUTE, Measure("tagged_poll")]).only(&[Safe, Libmlx5]),
    Row::new("frames_send_x32", BURSTS, Shape::on(Link::Ethernet), &[Measure("send_frames"), EXECUTE, Run("retire_frames")]),
    Row::new("frames_send_header_x32", BURSTS, Shape::on(Link::EthernetInlineHeader), &[Measure("send_frames"), EXECUTE, Run("retire_frames")]).only(&[Safe, Libmlx5]),
    Row::new("frames_recv_x32", BURSTS, Shape::on(Link::Ethernet), &[Run("offer_frames"), DELIVER, Measure("recv_frames")]),
    Row::new("poll_send_lfence", ROUND, PLAIN, &[Run("write_one"), EXECUTE, Measure("poll_send_lfence")]).only(&[Safe]),
    Row::new("poll_recv_lfence", ROUND, PLAIN, &[Run("recv"), DELIVER, Measure("poll_recv_lfence")]).only(&[Safe]),
    Row::new("poll_srq_recv_lfence", ROUND, SRQ, &[Run("srq_recv"), DELIVER, Measure("poll_recv_lfence")]).only(&[Safe]),
    Row::new("poll_send_x16_lfence", BATCHES, PLAIN, &[Run("write_one"), EXECUTE, Measure("poll_send_batch_lfence")]).only(&[Safe]),
    Row::new("poll_recv_x16_lfence", BATCHES, PLAIN, &[Run("recv"), DELIVER, Measure("poll_recv_batch_lfence")]).only(&[Safe]),
    Row::new("poll_tag_match_lfence", TAG_ROUND, TAGS, &[Run("tag_add"), SYNC, EXECUTE, DRAIN, MATCH, Measure("poll_match_lfence")]).only(&[Safe]),
];
