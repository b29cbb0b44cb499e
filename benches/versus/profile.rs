//! Where a row's instructions go: the single-stepped addresses, by symbol and disassembled.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, mem, ptr};

use anyhow::{Context, Result, ensure};

/// Addresses that lie further apart than this are disassembled separately.
const GAP: usize = 1 << 15;

#[derive(Default)]
struct Symbol {
    steps: u64,
    listing: String,
}

/// The file that holds `address`, and where it is loaded.
fn locate(address: usize) -> Result<(PathBuf, usize)> {
    let find = |address| {
        // SAFETY: zero is a valid `Dl_info`, and `dladdr` only compares the address.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(ptr::without_provenance(address), &mut info) != 0).then_some(info)
        }
    };
    let info = find(address).with_context(|| format!("no file holds {address:#x}"))?;
    let program = find((locate as *const ()).addr()).context("cannot find this program")?;
    let file = if info.dli_fbase == program.dli_fbase {
        env::current_exe()?
    } else {
        // SAFETY: a successful `dladdr` gives the name of a file that is still loaded.
        OsStr::from_bytes(unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes()).into()
    };
    Ok((file, info.dli_fbase.addr()))
}

/// Lists every instruction that ran, with how often it did for each of `messages`.
pub fn listing(steps: &[usize], messages: u64) -> Result<String> {
    let mut counts = BTreeMap::<usize, u64>::new();
    (steps.iter()).for_each(|&address| *counts.entry(address).or_default() += 1);
    let each = |steps: u64| steps as f64 / messages as f64;
    let addresses: Vec<_> = counts.keys().copied().collect();
    let mut symbols = BTreeMap::<String, Symbol>::new();
    for run in addresses.chunk_by(|a, b| b - a < GAP) {
        let (file, base) = locate(run[0])?;
        // The kernel's vDSO is no file.
        if !file.exists() {
            continue;
        }
        let output = Command::new("objdump")
            .args(["-dCw", "-Mintel", "--no-show-raw-insn"])
            .arg(format!("--start-address={}", run[0] - base))
            .arg(format!("--stop-address={}", run[run.len() - 1] - base + 16))
            .arg(&file)
            .output()
            .context("cannot run objdump, which is in binutils")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "objdump failed: {complaint}");
        let (text, mut name) = (String::from_utf8_lossy(&output.stdout), "");
        for line in text.lines() {
            if let Some((_, symbol)) = line.strip_suffix(">:").and_then(|it| it.split_once('<')) {
                name = symbol.split("+0x").next().unwrap_or(symbol);
            } else if let Some((offset, instruction)) = line.trim().split_once(":\t")
                && let Ok(offset) = usize::from_str_radix(offset, 16)
                && let Some(count) = counts.remove(&(base + offset))
            {
                let symbol = symbols.entry(name.into()).or_default();
                symbol.steps += count;
                // A jump within the symbol need not name it again.
                let instruction = instruction.replace(&format!("<{name}+"), "<+");
                let count = each(count);
                writeln!(symbol.listing, "{count:9.2} {offset:8x}  {instruction}")?;
            }
        }
    }
    let mut symbols: Vec<_> = symbols.into_iter().collect();
    symbols.sort_by_key(|(_, symbol)| std::cmp::Reverse(symbol.steps));
    let total = each(steps.len() as u64);
    let mut text = format!("{total:9.2} in all, the meter's own included\n");
    for (name, symbol) in &symbols {
        writeln!(text, "{:9.2} {name}", each(symbol.steps))?;
    }
    if !counts.is_empty() {
        writeln!(text, "{:9.2} not disassembled", each(counts.values().sum()))?;
    }
    for (name, symbol) in &symbols {
        write!(text, "\n{name}:\n{}", symbol.listing)?;
    }
    Ok(text)
}
