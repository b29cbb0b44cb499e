use mlx5_direct::{Buffer, Completion, Receiver, Sender, SharedSender, Srq, TagList};

pub fn written_while_it_is_sent(sender: &mut Sender, mut buffer: Buffer) {
    let _ = sender.send(1, buffer);
    buffer[0] = 1; //~ E0382
}

pub fn posted_twice(sender: &SharedSender, buffer: Buffer) {
    let _ = sender.send(1, buffer);
    let _ = sender.send(2, buffer); //~ E0382
}

pub fn read_while_the_card_writes(receiver: &mut Receiver, buffer: Buffer) -> u8 {
    let _ = receiver.recv(1, buffer);
    buffer[0] //~ E0382
}

pub fn slice_taken_before_the_post(srq: &mut Srq, buffer: Buffer) -> u8 {
    let bytes = &buffer[..];
    let _ = srq.recv(1, buffer); //~ E0505
    bytes[0]
}

pub fn message_read_after_its_buffer_is_posted_again(list: &mut TagList, done: Completion) -> u8 {
    let message = done.data();
    let _ = list.add(1, 7, !0, done.into_buffer().unwrap()); //~ E0505
    message[0]
}

pub fn a_refusal_gives_it_back(sender: &mut Sender, buffer: Buffer) -> Option<u8> {
    Some(sender.send(1, buffer).err()?.buffer[0])
}
