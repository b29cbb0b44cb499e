//! Building the host programs that scenarios run in the guest.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use serde_json::Value;

use crate::process::{Checked, cargo, workspace};
use crate::vm::{Packages, Root};

/// A program that a scenario finds on its `PATH`, under its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// A target of the workspace. `kind` is Cargo's word for it.
    Cargo { kind: String, name: String },
    /// `tests/peers/NAME.c`, linked with the guest's libibverbs, libmlx5 and librdmacm. Lines
    /// of it that start with `//: cc` give the compiler more arguments.
    C { name: String },
    /// `capi/examples/NAME.c`, linked statically with the C API.
    Capi { name: String },
}

impl FromStr for Program {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':') {
            Some((kind @ ("bin" | "example" | "test" | "bench"), name)) => Self::Cargo {
                kind: kind.into(),
                name: name.into(),
            },
            Some(("c", name)) => Self::C { name: name.into() },
            Some(("capi", name)) => Self::Capi { name: name.into() },
            _ => bail!(
                "`{text}` is not KIND:NAME, with a kind of bin, example, test, bench, c or capi"
            ),
        })
    }
}

/// Builds `programs`, each for a guest with those packages, and puts them in `directory`.
pub fn build(programs: &BTreeMap<&Program, &Packages>, directory: &Path) -> Result<()> {
    let mut targets = Vec::new();
    for (program, packages) in programs {
        match program {
            Program::Cargo { kind, name } => targets.push((kind.as_str(), name.as_str())),
            Program::Capi { name } => crate::capi::build_example(name, directory)?,
            Program::C { name } => {
                let source = workspace().join(format!("tests/peers/{name}.c"));
                compiler(&source, packages, directory)?.run()?;
            }
        }
    }
    if targets.is_empty() {
        return Ok(());
    }
    // `--workspace` gives the features of `cargo test --workspace`, whose build is then reused.
    let messages = cargo()
        .args([
            "build",
            "--workspace",
            "--message-format=json-render-diagnostics",
        ])
        .args(
            targets
                .iter()
                .map(|(kind, name)| format!("--{kind}={name}")),
        )
        .read_text()?;
    let messages: Vec<Value> = messages
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    for (kind, name) in targets {
        let executable = messages
            .iter()
            .filter(|message| {
                message["target"]["name"] == name && message["target"]["kind"][0] == kind
            })
            .find_map(|message| message["executable"].as_str())
            .with_context(|| format!("Cargo built no {kind} named {name}"))?;
        fs::copy(executable, directory.join(name))?;
    }
    Ok(())
}

/// The command that compiles `source` for a guest with `packages`, into `directory`.
pub fn compiler(source: &Path, packages: &Packages, directory: &Path) -> Result<Command> {
    let text =
        fs::read_to_string(source).with_context(|| format!("cannot read {}", source.display()))?;
    let arguments = text.lines().filter_map(|line| line.strip_prefix("//: cc "));
    let tree = Root::with(packages)?.tree();
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-g", "-Wall", "-Wextra", "-Werror", "--sysroot"])
        .arg(&tree)
        // Debian's gcc would otherwise still find the host's C library first.
        .arg("-B")
        .arg(tree.join("usr/lib/x86_64-linux-gnu"))
        .arg(source)
        .args(arguments.flat_map(str::split_whitespace))
        .args(["-libverbs", "-lmlx5", "-lrdmacm", "-o"])
        .arg(directory.join(source.file_stem().unwrap_or_default()));
    Ok(cc)
}
