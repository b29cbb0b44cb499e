use std::sync::Arc;
use std::thread::{self, Scope};

use mlx5_direct::{Buffer, CompletionQueue, Pool, Receiver, Sender, SharedSender, Srq, TagList};

pub fn sender<'a>(threads: &'a Scope<'a, '_>, sender: &'a mut Sender) {
    threads.spawn(move || sender.send_inline(1, b"a"));
    threads.spawn(move || sender.send_inline(2, b"b")); //~ E0382
}

pub fn sender_in_an_arc(sender: Arc<Sender>) {
    thread::spawn(move || sender.send_inline(1, b"a")); //~ E0596
}

pub fn sender_by_clone(sender: &Sender) -> Sender {
    Sender::clone(sender) //~ E0277
}

pub fn receiver(receiver: Arc<Receiver>, buffer: Buffer) {
    thread::spawn(move || receiver.recv(1, buffer)); //~ E0596
}

pub fn srq(srq: Arc<Srq>, buffer: Buffer) {
    thread::spawn(move || srq.recv(1, buffer)); //~ E0596
}

pub fn tag_list(list: Arc<TagList>, buffer: Buffer) {
    thread::spawn(move || list.add(1, 7, !0, buffer)); //~ E0596
}

pub fn poller(cq: Arc<CompletionQueue>) {
    thread::spawn(move || cq.poll()); //~ E0596
}

pub fn pool(pool: Arc<Pool>) {
    thread::spawn(move || pool.take()); //~ E0596
}

pub fn the_shared_sender_is_allowed<'a>(threads: &'a Scope<'a, '_>, sender: &'a SharedSender) {
    threads.spawn(move || sender.send_inline(1, b"a"));
    threads.spawn(move || sender.send_inline(2, b"b"));
}
