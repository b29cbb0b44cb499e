//! The card against WQEs built byte by byte, with none of the card's own layouts.

mod connected;
mod datagram;
mod dc;
mod doorbells;
mod ethernet;
mod golden;
mod keys;
mod moderation;
mod packets;
mod queues;
mod rig;
mod robustness;
mod tags;
