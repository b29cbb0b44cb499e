//! From objdump's text to what each instruction does to memory.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Barrier {
    /// `dmb oshst`
    Stores,
    /// `dmb oshld`
    Loads,
    /// `sfence` or `dsb st`
    Doorbell,
}

/// An access to memory other than the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access<'a> {
    pub bytes: u8,
    /// The registers that make up its address.
    pub base: &'a str,
    pub offset: i64,
    /// It has release or acquire semantics, as every access on x86-64 has.
    pub is_ordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<'a> {
    None,
    Load(Access<'a>),
    Store(Access<'a>),
    Barrier(Barrier),
    /// An atomic read-modify-write, or a fence that the driver has no use for.
    Locked,
    /// With its operand, which names the callee of a direct call.
    Call(&'a str),
    Branch(u64),
    Jump(u64),
    /// A return, or a jump through a register.
    Leave,
    Trap,
}

pub struct Instruction<'a> {
    pub address: u64,
    pub text: &'a str,
    pub effect: Effect<'a>,
}

pub struct Function<'a> {
    pub name: &'a str,
    pub instructions: Vec<Instruction<'a>>,
}

impl Function<'_> {
    pub fn index_by_address(&self) -> HashMap<u64, usize> {
        let addresses = self.instructions.iter().map(|it| it.address);
        addresses.zip(0..).collect()
    }
}

/// Reads `objdump --disassemble --no-show-raw-insn`, in Intel's syntax for x86-64.
pub fn parse(listing: &str, architecture: Architecture) -> Vec<Function<'_>> {
    let mut functions = Vec::new();
    for line in listing.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|it| it.split_once(" <")) {
            let instructions = Vec::new();
            functions.push(Function { name, instructions });
        } else if let Some((address, text)) = line.split_once(":\t")
            && let (Some(address), Some(function)) = (hex(address), functions.last_mut())
        {
            let (mnemonic, operands) = text.split_once([' ', '\t']).unwrap_or((text, ""));
            let effect = match architecture {
                Architecture::X86_64 => x86_64(mnemonic, operands.trim()),
                Architecture::Aarch64 => aarch64(mnemonic, operands.trim()),
            };
            function.instructions.push(Instruction {
                address,
                text,
                effect,
            });
        }
    }
    functions
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim(), 16).ok()
}

/// The address in `…, 1a2b <symbol+0x10>`.
fn target(operands: &str) -> Option<u64> {
    hex(operands.split_once(" <")?.0.rsplit(',').next()?)
}

fn x86_64<'a>(mnemonic: &str, operands: &'a str) -> Effect<'a> {
    static MEMORY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\w+) PTR (?:\w+:)?\[(.+?)(?:([+-])0x(\w+))?\]").expect("a valid pattern")
    });
    let operands = operands.split('#').next().unwrap_or_default();
    match (mnemonic, target(operands)) {
        ("sfence", _) => return Effect::Barrier(Barrier::Doorbell),
        ("lock" | "mfence" | "lfence", _) => return Effect::Locked,
        ("xchg", _) if operands.contains('[') => return Effect::Locked,
        ("call", _) => return Effect::Call(operands),
        ("ud2" | "int3", _) => return Effect::Trap,
        ("ret" | "jmp", None) => return Effect::Leave,
        ("jmp", Some(to)) => return Effect::Jump(to),
        (_, Some(to)) if mnemonic.starts_with('j') => return Effect::Branch(to),
        _ => {}
    }
    let is_padding = mnemonic == "nop" || operands.contains("nop ");
    let found = MEMORY.captures(operands);
    let Some(found) = found.filter(|it| !is_padding && !it[2].contains("rsp")) else {
        return Effect::None;
    };
    let distance = found.get(4).and_then(|it| hex(it.as_str())).unwrap_or(0) as i64;
    let is_negative = found.get(3).is_some_and(|sign| sign.as_str() == "-");
    let sizes = ["BYTE", "WORD", "DWORD", "QWORD", "XMMWORD", "YMMWORD"];
    let access = Access {
        bytes: 1 << sizes.iter().position(|&it| it == &found[1]).unwrap_or(6),
        base: found.get(2).map_or("", |it| it.as_str()),
        offset: if is_negative { -distance } else { distance },
        is_ordered: true,
    };
    if operands.starts_with(&found[0]) && !matches!(mnemonic, "cmp" | "test" | "bt" | "push") {
        Effect::Store(access)
    } else {
        Effect::Load(access)
    }
}

fn aarch64<'a>(mnemonic: &str, operands: &'a str) -> Effect<'a> {
    static MEMORY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\[([xs].+?)(?:, #(-?\d+))?\]").expect("a valid pattern"));
    static LOCKED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new("^(dmb|dsb|cas|swp|lda?x|ld(add|set|clr|eor|[su]m))").expect("a valid pattern")
    });
    match (mnemonic, target(operands)) {
        ("dmb", _) if operands == "oshst" => return Effect::Barrier(Barrier::Stores),
        ("dmb", _) if operands == "oshld" => return Effect::Barrier(Barrier::Loads),
        ("dsb", _) if operands == "st" => return Effect::Barrier(Barrier::Doorbell),
        _ if LOCKED.is_match(mnemonic) => return Effect::Locked,
        // The compiler leaves the choice of atomic instructions to these functions.
        ("bl", _) if operands.contains("<__aarch64_") => return Effect::Locked,
        ("bl" | "blr", _) => return Effect::Call(operands),
        ("brk" | "udf", _) => return Effect::Trap,
        ("ret" | "br", _) => return Effect::Leave,
        ("b", Some(to)) => return Effect::Jump(to),
        ("cbz" | "cbnz" | "tbz" | "tbnz", Some(to)) => return Effect::Branch(to),
        (_, Some(to)) if mnemonic.starts_with("b.") => return Effect::Branch(to),
        _ => {}
    }
    let found = MEMORY.captures(operands);
    let Some(found) = found.filter(|it| !it[1].starts_with("sp") && !it[1].starts_with("x29"))
    else {
        return Effect::None;
    };
    let each = match (mnemonic.as_bytes().last(), operands.as_bytes()[0]) {
        (Some(b'b'), _) | (_, b'b') => 1,
        (Some(b'h'), _) | (_, b'h') => 2,
        (Some(b'w'), _) | (_, b'w' | b's') => 4,
        (_, b'x' | b'd') => 8,
        _ => 16,
    };
    let access = Access {
        bytes: if mnemonic.ends_with('p') {
            2 * each
        } else {
            each
        },
        base: found.get(1).map_or("", |it| it.as_str()),
        offset: (found.get(2).and_then(|it| it.as_str().parse().ok())).unwrap_or(0),
        is_ordered: mnemonic.starts_with("stl") || mnemonic.starts_with("lda"),
    };
    if mnemonic.starts_with("st") {
        Effect::Store(access)
    } else {
        Effect::Load(access)
    }
}
