//! What loom cannot see: the barriers and doorbell stores in a release build's machine code.

mod listing;
mod rules;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::listing::{Architecture, Barrier, Effect, Function};
use self::rules::Doorbell;
use crate::process::Checked;
use crate::toolchain::{AARCH64, Toolchain, X86_64};

pub fn run() -> Result<ExitCode> {
    let toolchain = Toolchain::get()?;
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
        let functions = listing::parse(&listing, architecture);
        let ringing =
            check(&functions, architecture).with_context(|| format!("in {}", library.display()))?;
        let spoilt = check_the_checks(functions, architecture)?;
        println!(
            "{target}: {ringing} functions ring doorbells in order; \
             each of {spoilt} barriers is missed when it is taken out"
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// Applies every rule, and says how many functions ring a doorbell.
fn check(functions: &[Function], architecture: Architecture) -> Result<usize> {
    let probe = |name: &str| {
        let found = |it: &&Function| it.name.strip_prefix("probe_") == Some(name);
        (functions.iter().find(found)).with_context(|| format!("no probe for {name}"))
    };

    let mut ringing = Vec::new();
    for function in functions.iter().filter(|it| rings(it)) {
        let is_arm = function.name.ends_with("arm");
        let before_record = (!is_arm).then_some(Barrier::Stores);
        let kinds = rules::doorbells(function, architecture, before_record)?;
        ringing.push((function.name, kinds));
    }
    let both = [Doorbell::Plain, Doorbell::Burst];
    for (name, wanted) in [
        ("probe_send", &both[..]),
        ("probe_write", &both),
        ("probe_batch", &both[..1]),
        ("probe_burst", &both),
        ("probe_shared_send", &both),
        ("ring_for_others", &both),
        ("probe_tag_add", &both),
        ("arm", &both[..1]),
    ] {
        let mut found = ringing
            .iter()
            .filter(|it| it.0.to_lowercase().contains(name));
        ensure!(
            found.any(|(_, kinds)| wanted.iter().all(|kind| kinds.contains(kind))),
            "{name} does not ring {wanted:?} doorbells between two barriers"
        );
    }

    for name in ["send", "write", "batch", "burst", "tag_add"] {
        rules::ends_with_doorbell(probe(name)?)?;
        rules::has_no_locked_instruction(probe(name)?)?;
    }
    for (name, barrier) in [
        ("receive", Barrier::Stores),
        ("srq_receive", Barrier::Stores),
        ("poll", Barrier::Loads),
    ] {
        rules::ends_with_record(probe(name)?, architecture, barrier)?;
        rules::has_no_locked_instruction(probe(name)?)?;
    }
    rules::owner_before_body(probe("poll")?, architecture)?;
    Ok(ringing.len())
}

fn rings(function: &Function) -> bool {
    let is_fence = |effect| effect == Effect::Barrier(Barrier::Doorbell);
    function.instructions.iter().any(|it| is_fence(it.effect))
}

/// Takes each barrier out of the probes' listing in turn, and expects the rules to notice.
fn check_the_checks(mut functions: Vec<Function>, architecture: Architecture) -> Result<usize> {
    functions.retain(|it| it.name.starts_with("probe_") || rings(it));
    let mut spoilt = 0;
    for function in 0..functions.len() {
        for index in 0..functions[function].instructions.len() {
            let effect = functions[function].instructions[index].effect;
            if !matches!(effect, Effect::Barrier(_)) {
                continue;
            }
            functions[function].instructions[index].effect = Effect::None;
            ensure!(
                check(&functions, architecture).is_err(),
                "no rule needs the barrier at {:x} in {}",
                functions[function].instructions[index].address,
                functions[function].name
            );
            functions[function].instructions[index].effect = effect;
            spoilt += 1;
        }
    }
    Ok(spoilt)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fault in an x86-64 doorbell whose register stores are `stores`, if it has one.
    fn fault(stores: &[(&str, u8)]) -> Option<String> {
        let stores = stores
            .iter()
            .map(|(size, offset)| format!("mov {size} PTR [rax+{offset:#x}],rcx"));
        let lines = ["mov DWORD PTR [rbx],ecx", "sfence"].map(String::from);
        let lines = (lines.into_iter().chain(stores)).chain(["sfence", "ret"].map(String::from));
        let body: String = (0..)
            .zip(lines)
            .map(|(address, line)| format!(" {address:x}:\t{line}\n"))
            .collect();
        let listing = format!("0 <f>:\n{body}");
        let function = &listing::parse(&listing, Architecture::X86_64)[0];
        let kinds = rules::doorbells(function, Architecture::X86_64, Some(Barrier::Stores));
        kinds.err().map(|fault| fault.to_string())
    }

    #[test]
    fn a_plain_doorbell_is_one_store_of_64_bits() {
        assert_eq!(fault(&[("QWORD", 0)]), None);
        for torn in [[("DWORD", 0), ("DWORD", 4)], [("QWORD", 0), ("QWORD", 8)]] {
            assert!(fault(&torn).unwrap().contains("one 64-bit store"));
        }
        assert!(fault(&[]).unwrap().contains("missing"));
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
