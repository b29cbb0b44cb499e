//! Replays what libmlx5 sent to a real kernel, and expects that kernel's replies.

use std::collections::HashMap;

use mlx5_sim::embedded::{File, open_uverbs};
use mlx5_sim::{Fabric, LiveObjects, Profile};

use crate::support::*;

/// Whether a byte of a reply of this length depends on the card or the process, and not on the kernel.
///
/// The kernel was bound to an earlier software card, with other numbers and limits.
fn chosen_by_the_card(command: &str, len: usize, offset: usize) -> bool {
    match (command, len) {
        // The descriptor, the number of vectors and the size of the QP table.
        ("GET_CONTEXT", 4 | 72) => offset < 4,
        ("GET_CONTEXT", 80) => offset < 12,
        // GUIDs, counts of objects, optional features and the acknowledgement delay.
        ("QUERY_DEVICE", 304 | 416) => {
            matches!(offset, 8..24 | 52..56 | 60..64 | 72..76 | 80..88 | 96..100 | 108..112 | 120..124 | 132..144 | 156..160 | 170 | 184 | 224..232 | 280..284)
        }
        // The port's capability mask, the GID table's length, and the LIDs.
        ("QUERY_PORT", _) => matches!(offset, 0..4 | 16..20 | 22..26),
        ("QUERY_GID_ENTRY", _) => matches!(offset, 8..16),
        // Keys, object numbers and descriptors.
        ("REG_MR", _) | ("ALLOC_PD", 8) => offset >= 4,
        ("CREATE_SRQ", 24) => matches!(offset, 16..20),
        ("CREATE_SRQ", 8) | ("CREATE_COMP_CHANNEL", _) => offset < 4,
        // No traffic is replayed, so no completion event was read.
        ("DESTROY_CQ", _) => offset < 4,
        _ => false,
    }
}

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(['_', '.'], "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ')
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn number(text: &str) -> u64 {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
        .unwrap()
}

/// A value before and after the call.
fn change(text: &str) -> (u64, u64) {
    let (before, after) = text.split_once("->").unwrap_or((text, text));
    (number(before), number(after))
}

struct Replay {
    file: File,
    fabric: Fabric,
    heap: memmap2::MmapRaw,
    descriptors: HashMap<u64, Events>,
    compared: usize,
    next_qp: u32,
}

impl Replay {
    /// Moves the recorded process's heap pointers into our heap, and points its stack pointers at `response`.
    fn relocate(&self, input: &mut [u8], response: u64) {
        for word in input.chunks_exact_mut(8) {
            let value: u64 = at(word, 0);
            match value >> 40 {
                0x55 => word.copy_from_slice(&bytes![
                    self.heap.as_mut_ptr().expose_provenance() as u64 + (value & 0xf_ffff)
                ]),
                0x7f => word.copy_from_slice(&bytes![response]),
                _ => {}
            }
        }
    }

    fn last_command(&mut self) -> &'static str {
        let name = self.fabric.take_command_log().last().unwrap().name;
        self.fabric.start_command_log();
        // That card counted up, where this one would reuse a destroyed QP's number.
        self.next_qp += u32::from(name == "CREATE_QP");
        self.fabric.set_next_qp_number(self.next_qp).unwrap();
        name
    }

    fn compare(&mut self, command: &str, ours: &[u8], recorded: &[u8]) {
        if matches!(
            (command, ours.len()),
            ("CREATE_COMP_CHANNEL", 4) | ("GET_CONTEXT", 80)
        ) {
            self.descriptors
                .insert(at::<u32>(recorded, 0).into(), Events::adopt(at(ours, 0)));
        }
        let fixed =
            (0..ours.len()).filter(|&offset| !chosen_by_the_card(command, ours.len(), offset));
        let differing: Vec<_> = fixed
            .filter(|&offset| ours[offset] != recorded[offset])
            .collect();
        assert!(
            differing.is_empty(),
            "{command} differs at {differing:?}:\n{ours:02x?}\n{recorded:02x?}"
        );
        self.compared += 1;
    }

    fn write(&mut self, line: &str, reply: Option<&str>) {
        let recorded = reply
            .map(|reply| hex(field(reply.trim(), "out").unwrap()))
            .unwrap_or_default();
        let (mut input, mut response) = (hex(field(line, "in").unwrap()), vec![0; recorded.len()]);
        self.relocate(&mut input, address_of(&mut response));
        match (at::<u32>(&input, 0), input.get(32)) {
            // That card had DEVX and this one has not, so ask as libmlx5 does once it has been refused.
            (0, _) => input[24] = 0,
            (18, Some(&fd)) if fd != 0xff => {
                input[32..36].copy_from_slice(&bytes![self.descriptors[&fd.into()].number()])
            }
            _ => {}
        }
        assert_eq!(write(&self.file, &input), Ok(()), "{line}");
        let command = self.last_command();
        self.compare(command, &response, &recorded);
    }

    fn ioctl(&mut self, line: &str, attrs: &[&str]) {
        let [object, method, errno] =
            ["object", "method", "errno"].map(|name| number(field(line, name).unwrap()) as u16);
        if object == 0x1000 && errno == 0 {
            return; // A DEVX command.
        }
        let mut buffers = vec![Vec::new(); attrs.len()];
        let mut sent = Vec::new();
        for (attr, buffer) in attrs.iter().zip(&mut buffers) {
            let [id, len] = ["id", "len"].map(|name| number(field(attr, name).unwrap()) as u16);
            *buffer = field(attr, "in").map(hex).unwrap_or_default();
            buffer.resize(len.into(), 0);
            self.relocate(buffer, 0);
            let data = match field(attr, "data").map(change) {
                Some((fd, _)) if matches!((object, id), (3, 3 | 7) | (4, 12) | (5, 10)) => {
                    self.descriptors[&fd].number() as u64
                }
                Some((data, _)) => data,
                None => address_of(buffer),
            };
            sent.push((
                id,
                len,
                change(field(attr, "flags").unwrap()).0 as u16,
                data,
            ));
        }
        let (result, returned) = ioctl(&self.file, object, method, &sent);
        assert_eq!(result.err().unwrap_or(0), i32::from(errno), "{line}");
        let command = self.last_command();
        for ((attr, buffer), (id, len, flags, data)) in attrs.iter().zip(buffers).zip(returned) {
            assert_eq!(
                u64::from(flags),
                change(field(attr, "flags").unwrap()).1,
                "{line}\n{attr}"
            );
            match (field(attr, "out"), field(attr, "data").map(change)) {
                (Some(_), _) if command == "ALLOC_PD" && id == 0x1001 => {}
                (Some(out), _) => self.compare(command, &buffer, &hex(out)),
                (_, Some((_, fd))) if object == 16 => {
                    _ = self.descriptors.insert(fd, Events::adopt(data as i32))
                }
                (_, Some((0, handle))) if len == 0 => assert_eq!(data, handle, "{line}\n{attr}"),
                _ => {}
            }
        }
    }
}

/// Returns how many replies were compared.
fn replay(recording: &str, first_cq: u32, first_qp: u32) -> usize {
    let fabric = Fabric::stepped(0);
    let card = fabric.add_card(Profile::infiniband());
    // The recorded kernel had two UARs of its own.
    let _kernel = [Context::open(&card), Context::open(&card)];
    let before = fabric.live_objects();
    fabric.set_next_cq_number(first_cq).unwrap();
    fabric.set_next_qp_number(first_qp).unwrap();
    fabric.start_command_log();
    let mut replay = Replay {
        file: open_uverbs(&card).unwrap(),
        fabric,
        heap: anonymous(2 << 20),
        descriptors: HashMap::new(),
        compared: 0,
        next_qp: first_qp,
    };
    let mut lines = recording.lines().peekable();
    while let Some(line) = lines.next() {
        let details: Vec<_> =
            std::iter::from_fn(|| lines.next_if(|line| line.starts_with("  "))).collect();
        match line.split(' ').next() {
            Some("write") => replay.write(line, details.first().copied()),
            Some("ioctl") => replay.ioctl(line, &details),
            Some("mmap") => {
                _ = map(
                    &replay.file,
                    number(field(line, "offset").unwrap()),
                    field(line, "prot") == Some("2"),
                )
                .expect(line)
            }
            _ => {}
        }
    }
    let mut expected: LiveObjects = before;
    expected.files += 1;
    assert_eq!(replay.fabric.live_objects(), expected);
    replay.compared
}

#[test]
fn ioctl_replies_equal_the_kernels() {
    assert!(replay(include_str!("recordings/uverbs-ioctl.txt"), 0x15, 0x104) > 50);
}

#[test]
fn write_replies_equal_the_kernels() {
    assert!(replay(include_str!("recordings/uverbs-write.txt"), 0x17, 0x108) > 40);
}
