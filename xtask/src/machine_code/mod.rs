//! What loom cannot see: the barriers and doorbell stores in a release build's machine code.

mod listing;
mod rules;

use std::process::ExitCode;

use anyhow::{Result, ensure};

use self::listing::{Architecture, Barrier, Effect, Function};
use self::rules::Doorbell;
use crate::process::Checked;
use crate::toolchain::{AARCH64, Toolchain, X86_64};

pub fn run() -> Result<ExitCode> {
    let toolchain = Toolchain::get()?;
    let mut status = ExitCode::SUCCESS;
    for (target, architecture, syntax) in [
        (X86_64, Architecture::X86_64, "intel"),
        (AARCH64, Architecture::Aarch64, "aliases"),
    ] {
        toolchain
            .cargo()
            .args(["rustc", "--locked", "--release", "--target", target])
            .args(["--package", "machine-code-probe", "--crate-type", "cdylib"])
            .run()?;
        let library =
            (toolchain.target_directory().join(target)).join("release/libmachine_code_probe.so");
        let listing = toolchain
            .objdump(target)
            .args(["--disassemble", "--demangle", "--no-show-raw-insn"])
            .args(["-M", syntax])
            .arg(&library)
            .read_text()?;
        let mut functions = listing::parse(&listing, architecture);
        functions.retain(|it| role(it).is_some() || rings(it));

        let mut faults = Vec::new();
        for (name, _) in ROLES {
            if !functions.iter().any(|it| it.name.ends_with(name)) {
                faults.push(format!("no function's name ends with {name}"));
            }
        }
        let mut spoilt = 0;
        for function in &mut functions {
            match check(function, architecture)
                .and_then(|()| check_the_checks(function, architecture))
            {
                Ok(barriers) => spoilt += barriers,
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        if faults.is_empty() {
            let ringing = functions.iter().filter(|it| rings(it)).count();
            println!(
                "{target}: {ringing} functions ring doorbells in order; \
                 each of {spoilt} barriers is missed when it is taken out"
            );
        } else {
            eprintln!("in {}:\n{}", library.display(), faults.join("\n"));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

/// What a function does, which decides the rules that it is held to.
#[derive(Clone, Copy)]
enum Role {
    /// A lone producer's post, which rings these doorbells.
    Post(&'static [Doorbell]),
    /// A post that is not inlined, and so stores its result.
    UnusualPost,
    /// Part of a post, which leaves the doorbell to another function.
    PartOfPost,
    SharedPost,
    Arm,
    Receive,
    Poll,
    /// Decodes any CQE, and leaves the index of one that gives a completion to its caller.
    SlowPoll,
}

/// A post that has BlueFlame inlined calls `ring_plainly` for any other doorbell.
const BURST: &[Doorbell] = &[Doorbell::Burst];
const PLAIN: &[Doorbell] = &[Doorbell::Plain];

/// The probes, and the functions to which they leave all but the usual case, by how their names
/// end. Each has to be in the listing, and every instance of a generic one is checked.
const ROLES: &[(&str, Role)] = &[
    ("probe_send", Role::Post(BURST)),
    ("probe_write", Role::Post(BURST)),
    ("::submit_unusual", Role::UnusualPost),
    ("::ring_plainly", Role::Post(PLAIN)),
    ("probe_batch", Role::PartOfPost),
    ("probe_burst", Role::Post(BURST)),
    ("Drop>::drop::end", Role::Post(BURST)),
    ("probe_run", Role::Post(BURST)),
    ("probe_loan", Role::PartOfPost),
    ("probe_frames", Role::PartOfPost),
    ("::Burst>", Role::Post(BURST)),
    ("::place_unusual", Role::PartOfPost),
    ("probe_fire", Role::PartOfPost),
    ("::fire_sized", Role::Post(BURST)),
    ("::fire_any", Role::Post(BURST)),
    ("probe_tag_add", Role::Post(BURST)),
    ("probe_shared_send", Role::SharedPost),
    ("::ring_for_others", Role::SharedPost),
    ("CompletionQueue>::arm", Role::Arm),
    ("probe_receive", Role::Receive),
    ("probe_srq_receive", Role::Receive),
    ("probe_poll", Role::Poll),
    (rules::SLOW_POLL, Role::SlowPoll),
];

fn role(function: &Function) -> Option<Role> {
    let found = ROLES.iter().find(|(name, _)| function.name.ends_with(name));
    found.map(|&(_, role)| role)
}

fn rings(function: &Function) -> bool {
    let is_fence = |effect| effect == Effect::Barrier(Barrier::Doorbell);
    function.instructions.iter().any(|it| is_fence(it.effect))
}

/// Applies the rule for doorbells, and those of the function's role if it has one.
fn check(function: &Function, architecture: Architecture) -> Result<()> {
    let role = role(function);
    let before_record = (!matches!(role, Some(Role::Arm))).then_some(Barrier::Stores);
    let kinds = rules::doorbells(function, architecture, before_record)?;
    let Some(role) = role else { return Ok(()) };

    let wanted = match role {
        Role::Post(wanted) => wanted,
        Role::UnusualPost | Role::SharedPost => BURST,
        Role::Arm => PLAIN,
        Role::PartOfPost | Role::Receive | Role::Poll | Role::SlowPoll => &[],
    };
    ensure!(
        wanted.iter().all(|kind| kinds.contains(kind)),
        "{} does not ring {wanted:?} doorbells between two barriers",
        function.name
    );
    match role {
        Role::SharedPost | Role::Arm => return Ok(()),
        Role::Post(_) => rules::ends_with_doorbell(function, 1)?,
        Role::UnusualPost => rules::ends_with_doorbell(function, 2)?,
        Role::PartOfPost => {}
        Role::Receive => rules::ends_with_record(function, architecture, Barrier::Stores)?,
        Role::Poll => {
            rules::owner_before_body(function, architecture)?;
            rules::ends_with_record(function, architecture, Barrier::Loads)?;
        }
        Role::SlowPoll => {
            rules::owner_before_body(function, architecture)?;
            if architecture == Architecture::Aarch64 {
                rules::publishes_between_cqes(function)?;
            }
        }
    }
    rules::has_no_locked_instruction(function)
}

/// Takes each barrier out of a function in turn, expects the rules to notice, and counts them.
fn check_the_checks(function: &mut Function, architecture: Architecture) -> Result<usize> {
    let mut spoilt = 0;
    for index in 0..function.instructions.len() {
        let effect = function.instructions[index].effect;
        if !matches!(effect, Effect::Barrier(_)) {
            continue;
        }
        function.instructions[index].effect = Effect::None;
        ensure!(
            check(function, architecture).is_err(),
            "no rule needs the barrier at {:x} in {}",
            function.instructions[index].address,
            function.name
        );
        function.instructions[index].effect = effect;
        spoilt += 1;
    }
    Ok(spoilt)
}

#[cfg(test)]
mod tests {
    use std::fmt::Display;

    use super::*;

    /// The fault in an x86-64 doorbell whose register stores are `stores`, if it has one.
    fn fault(stores: &[(&str, u8)]) -> Option<String> {
        let stores = stores
            .iter()
            .map(|(size, offset)| format!("mov {size} PTR [rax+{offset:#x}],rcx"));
        let lines = ["mov DWORD PTR [rbx],ecx", "sfence"].map(String::from);
        let lines = (lines.into_iter().chain(stores)).chain(["sfence", "ret"].map(String::from));
        let lines: Vec<_> = lines.collect();
        fault_in("f", Architecture::X86_64, &lines)
    }

    #[test]
    fn a_plain_doorbell_is_one_store_of_64_bits() {
        assert_eq!(fault(&[("QWORD", 0)]), None);
        for torn in [[("DWORD", 0), ("DWORD", 4)], [("QWORD", 0), ("QWORD", 8)]] {
            assert!(fault(&torn).unwrap().contains("one 64-bit store"));
        }
        assert!(fault(&[]).unwrap().contains("missing"));
    }

    /// The fault that `check` finds in a function whose instructions are `lines`, if it has one.
    fn fault_in(name: &str, architecture: Architecture, lines: &[impl Display]) -> Option<String> {
        let body: String = (0..)
            .zip(lines)
            .map(|(address, line)| format!(" {address:x}:\t{line}\n"))
            .collect();
        let listing = format!("0 <{name}>:\n{body}");
        let function = &listing::parse(&listing, architecture)[0];
        check(function, architecture).err().map(|it| it.to_string())
    }

    #[test]
    fn no_store_sinks_below_a_doorbell() {
        let followed_by = |stores| {
            let store = "mov QWORD PTR [rax],rcx";
            let mut lines = vec!["mov DWORD PTR [rbx],ecx", "sfence", store, "sfence"];
            lines.extend(std::iter::repeat_n(store, stores).chain(["ret"]));
            fault_in("Sender::ring_plainly", Architecture::X86_64, &lines)
        };
        assert_eq!(followed_by(1), None);
        assert!(followed_by(2).unwrap().contains("another store"));
        assert!(followed_by(0).unwrap().contains("too few"));
    }

    #[test]
    fn the_slow_poll_fences_each_cqe_and_publishes_before_the_next() {
        let sound = [
            "ldarb w8, [x21]",
            "dmb oshld",
            "ldr w9, [x21, #32]",
            "dmb oshld",
            "stlr w8, [x9]",
            "b.ne 0 <f>",
            "ret",
        ];
        let swapped = |one, other| {
            let mut lines = sound;
            lines.swap(one, other);
            fault_in(rules::SLOW_POLL, Architecture::Aarch64, &lines)
        };
        assert_eq!(swapped(0, 0), None);
        assert!(swapped(1, 2).unwrap().contains("before the owner bit"));
        assert!(swapped(4, 5).unwrap().contains("not a record"));
    }

    #[test]
    fn a_burst_ascends_through_whole_blocks() {
        let burst =
            |offsets: &[u8]| fault(&Vec::from_iter(offsets.iter().map(|&it| ("XMMWORD", it))));
        assert_eq!(burst(&[0, 16, 32, 48]), None);
        assert!(burst(&[0, 32, 16, 48]).unwrap().contains("ascend"));
        assert!(burst(&[48, 32, 16, 0]).unwrap().contains("ascend"));
        assert!(burst(&[0, 16, 32]).unwrap().contains("inside a block"));
    }
}
