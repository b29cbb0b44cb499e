//! The record of every message, kept apart from the driver's.

use std::collections::BTreeMap;

use crate::memory::{self, HEADER};

/// One direction of a connection or of a pair of tag peers, named by the sending side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sender {
    End(usize),
    Peer(usize),
}

#[derive(Debug)]
pub struct Message {
    pub sender: Sender,
    pub tag: u64,
    pub bytes: Vec<u8>,
    /// Its sender has been told that it arrived.
    pub is_confirmed: bool,
    pub is_received: bool,
    /// It has no completion, so only a close can confirm it.
    pub is_injected: bool,
}

#[derive(Default)]
pub struct Messages {
    pub all: Vec<Message>,
    /// The latest to be received of each sender's messages with each tag.
    latest: BTreeMap<(Sender, u64), usize>,
}

impl Messages {
    /// The number and the bytes of a new message.
    pub fn compose(&mut self, sender: Sender, tag: u64, len: usize) -> (usize, Vec<u8>) {
        let number = self.all.len();
        let bytes = memory::message([tag as u8; HEADER], number, len);
        self.all.push(Message {
            sender,
            tag,
            bytes: bytes.clone(),
            is_confirmed: false,
            is_received: false,
            is_injected: false,
        });
        (number, bytes)
    }

    /// Forgets the last message, which was refused.
    pub fn withdraw(&mut self) {
        self.all.pop();
    }

    /// Checks that `data` is an intact message of `sender`'s, which has neither come twice nor
    /// been overtaken by one with the same tag. It returns the message's number.
    pub fn receive(&mut self, sender: Option<Sender>, tag: u64, data: &[u8]) -> usize {
        let number = memory::number_of(data).filter(|&number| number < self.all.len());
        let number = number.unwrap_or_else(|| panic!("nobody sent {data:x?}"));
        let message = &mut self.all[number];
        assert!(
            data == message.bytes,
            "message {number} is damaged: {data:x?}"
        );
        assert_eq!(
            (Some(message.sender), message.tag),
            (sender, tag),
            "message {number}"
        );
        let before = self.latest.insert((message.sender, tag), number);
        assert!(
            before < Some(number),
            "message {number} came after {before:?}"
        );
        message.is_received = true;
        number
    }

    pub fn of(&self, sender: Sender) -> impl Iterator<Item = (usize, &Message)> {
        (self.all.iter().enumerate()).filter(move |(_, message)| message.sender == sender)
    }

    /// Checks that whatever `sender` was told had arrived has been received.
    pub fn assert_none_lost(&self, sender: Sender) {
        for (number, message) in self.of(sender) {
            assert!(
                message.is_received || !message.is_confirmed,
                "message {number} of {sender:?} was confirmed, and never received"
            );
        }
    }
}
