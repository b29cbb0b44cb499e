//! The data path's calls, as a user's crate compiles them. `cargo xtask machine-code` reads the result.

// Only for the exported names. Results are forgotten, so that no drop adds code of its own.
#![allow(unsafe_code, missing_docs, clippy::forget_non_drop)]

use std::mem::forget;

use mlx5_direct::ethernet::Armed;
use mlx5_direct::{
    Buffer, BufferList, CompletionQueue, Inline, Receiver, RemoteSlice, Request, Sender,
    SharedSender, Srq, TagList, Wake,
};

#[unsafe(no_mangle)]
pub fn probe_send(sender: &mut Sender, bytes: &[u8]) {
    forget(sender.send_inline(1, bytes));
}

#[unsafe(no_mangle)]
pub fn probe_write(sender: &mut Sender, buffer: Buffer, remote: RemoteSlice) {
    forget(sender.write(1, buffer, remote));
}

#[unsafe(no_mangle)]
pub fn probe_batch(sender: &mut Sender, bytes: &[u8; 8]) {
    let mut batch = sender.batch();
    forget(batch.send_inline(1, bytes));
    forget(batch.send_inline(2, bytes));
    batch.ring();
}

#[unsafe(no_mangle)]
pub fn probe_burst(sender: &mut Sender, bytes: &[u8; 8], count: u64) {
    forget(sender.post_many(&mut (0..count).map(|id| Request::send(id, Inline(bytes)))));
}

#[unsafe(no_mangle)]
pub fn probe_run(sender: &mut Sender, list: BufferList, remotes: &[RemoteSlice]) {
    forget(sender.write_run(1, list, remotes));
}

#[unsafe(no_mangle)]
pub fn probe_frames(sender: &mut Sender, frames: &mut std::vec::IntoIter<Buffer>) {
    forget(sender.send_frames(1, frames));
}

#[unsafe(no_mangle)]
pub fn probe_loan(sender: &mut Sender, buffer: Buffer) {
    forget(sender.lend_for_writing_and_send(1, buffer, |remote| remote.to_bytes()));
}

/// Brings in the function that fires an order of each size.
#[unsafe(no_mangle)]
pub fn probe_order(sender: &Sender, bytes: &[u8]) -> Option<Armed> {
    sender.arm(Request::send(1, Inline(bytes))).ok()
}

#[unsafe(no_mangle)]
pub fn probe_fire(sender: &mut Sender, order: &Armed) {
    let _ = sender.fire(order);
}

#[unsafe(no_mangle)]
pub fn probe_shared_send(sender: &SharedSender, bytes: &[u8; 8]) {
    forget(sender.send_inline(1, bytes));
}

#[unsafe(no_mangle)]
pub fn probe_tag_add(list: &mut TagList, tag: u64, buffer: Buffer) {
    forget(list.add(1, tag, !0, buffer));
}

#[unsafe(no_mangle)]
pub fn probe_receive(receiver: &mut Receiver, buffer: Buffer) {
    forget(receiver.recv(1, buffer));
}

#[unsafe(no_mangle)]
pub fn probe_srq_receive(srq: &mut Srq, buffer: Buffer) {
    forget(srq.recv(1, buffer));
}

#[unsafe(no_mangle)]
pub fn probe_poll(cq: &mut CompletionQueue) -> u32 {
    let done = cq.poll();
    let number = done.as_ref().map_or(0, |done| done.queue_pair().get());
    forget(done);
    number
}

#[unsafe(no_mangle)]
pub fn probe_arm(cq: &mut CompletionQueue) {
    forget(cq.arm(Wake::Any));
}
