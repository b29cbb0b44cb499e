use mlx5_direct::{Frozen, Inline, Receiver, RemoteSlice, Sender};

pub fn receive_into_a_frozen_buffer(receiver: &mut Receiver, frozen: Frozen) {
    let _ = receiver.recv(1, frozen); //~ E0277
}

pub fn read_into_inline_data(sender: &mut Sender, remote: RemoteSlice) {
    let _ = sender.read(1, Inline(&[0; 8]), remote); //~ E0277
}

pub fn sending_one_is_allowed(sender: &mut Sender, frozen: Frozen) {
    let _ = sender.send(1, frozen);
}
