//! The ways in which a good command is made different, and mostly bad.

use std::fmt;

use crate::abi::Field;
use crate::command::{Command, Framing, Role, little_endian};

/// An attribute number that no method has.
const UNKNOWN_ATTRIBUTE: u16 = 0x0fff;

#[derive(Clone, Debug)]
pub enum Variation {
    Unchanged,
    /// Sent twice; the second answer counts.
    Repeated,
    Set {
        part: usize,
        field: Field,
        value: u64,
    },
    Toggle {
        part: usize,
        field: Field,
        bit: usize,
    },
    Omit {
        part: usize,
        name: &'static str,
    },
    Shorten {
        part: usize,
        name: &'static str,
    },
    Lengthen {
        part: usize,
        name: &'static str,
        fill: u8,
    },
    UnknownAttribute {
        mandatory: bool,
    },
}

impl fmt::Display for Variation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unchanged => write!(f, "unchanged"),
            Self::Repeated => write!(f, "repeated"),
            Self::Set { field, value, .. } => write!(f, "{}={value:#x}", field.name),
            Self::Toggle { field, bit, .. } => write!(f, "{}^{:#x}", field.name, 1u64 << bit),
            Self::Omit { name, .. } => write!(f, "{name} omitted"),
            Self::Shorten { name, .. } => write!(f, "{name} shortened"),
            Self::Lengthen { name, fill, .. } => write!(f, "{name} lengthened by {fill:#x}"),
            Self::UnknownAttribute { mandatory } => {
                write!(f, "unknown attribute, mandatory={mandatory}")
            }
        }
    }
}

impl Variation {
    /// Every variation of `command`.
    pub fn all(command: &Command) -> Vec<Self> {
        let mut all = vec![Self::Unchanged, Self::Repeated];
        if matches!(command.framing, Framing::Method { .. }) {
            all.extend([true, false].map(|mandatory| Self::UnknownAttribute { mandatory }));
        }
        for (index, part) in command.parts.iter().enumerate() {
            let name = part.name;
            // rdma_cm reads a whole request however little was written, so it would read our heap.
            let may_shrink = part.role != Role::Input || !matches!(command.framing, Framing::Cm(_));
            all.extend(may_shrink.then_some(Self::Omit { part: index, name }));
            if matches!(part.role, Role::Input | Role::Output) {
                all.extend(
                    (may_shrink && part.bytes.len() > 8)
                        .then_some(Self::Shorten { part: index, name }),
                );
                all.push(Self::Lengthen {
                    part: index,
                    name,
                    fill: 0,
                });
            }
            if part.role == Role::Input {
                all.push(Self::Lengthen {
                    part: index,
                    name,
                    fill: 0xff,
                });
            }
            if matches!(part.role, Role::Input | Role::Object) {
                all.extend(part.fields().flat_map(|field| Self::of_field(index, field)));
            }
        }
        all
    }

    fn of_field(part: usize, field: &Field) -> Vec<Self> {
        let named = |ends: &[&str]| ends.iter().any(|end| field.name.ends_with(end));
        let bits = 8 * field.bytes.len().min(8);
        let ones = u64::MAX >> (64 - bits);
        let values = if named(&[".response", ".optval", "user_handle", ".uid"])
            || field.name.contains(".alt_")
        {
            // The embedded face trusts the addresses of buffers, a user handle is opaque, and the driver
            // sets no alternate path.
            vec![]
        } else if named(&["flags", "attr_mask"]) {
            let toggle = |bit| Self::Toggle {
                part,
                field: field.clone(),
                bit,
            };
            return (0..bits.min(26)).chain([bits - 1]).map(toggle).collect();
        } else if named(&[".id"]) {
            // Each side numbers its ids in its own way.
            vec![ones]
        } else if named(&["type", "state", "mtu"]) {
            (0..=10).chain([ones]).collect()
        } else if named(&["_addr", ".start"]) {
            vec![0, ones]
        } else if bits == 32
            && named(&[
                "_wr",
                "_sge",
                "cqe",
                "_count",
                "_tags",
                "_inline_data",
                "limit",
            ])
        {
            vec![0, 1, 3, 31, 32, 127, 128, 1 << 15, 1 << 23, ones]
        } else {
            vec![0, 1, 2, ones]
        };
        values
            .into_iter()
            .map(|value| Self::Set {
                part,
                field: field.clone(),
                value,
            })
            .collect()
    }

    pub fn apply(&self, mut command: Command) -> Command {
        let mut set = |part: usize, field: &Field, change: &dyn Fn(u64) -> u64| {
            let bytes = &mut command.parts[part].bytes[field.bytes.clone()];
            let value = change(little_endian(bytes)).to_le_bytes();
            bytes
                .iter_mut()
                .zip(value)
                .for_each(|(byte, new)| *byte = new);
        };
        match *self {
            Self::Unchanged | Self::Repeated => {}
            Self::Set {
                part,
                ref field,
                value,
            } => set(part, field, &|_| value),
            Self::Toggle {
                part,
                ref field,
                bit,
            } => set(part, field, &|old| old ^ 1 << bit),
            Self::Omit { part, .. } => drop(command.parts.remove(part)),
            Self::Shorten { part, .. } => {
                let bytes = &mut command.parts[part].bytes;
                bytes.truncate(bytes.len() - 8);
            }
            Self::Lengthen { part, fill, .. } => command.parts[part].bytes.extend([fill; 8]),
            Self::UnknownAttribute { mandatory } => {
                command = command.input(UNKNOWN_ATTRIBUTE, "unknown", 1u32);
                command.parts.last_mut().expect("just added").flags = mandatory.into();
            }
        }
        command
    }
}
