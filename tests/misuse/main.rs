//! Misuse does not compile.
//!
//! Each file in `cases` has to give exactly the errors that its `//~` comments name, on those lines.
//! Error codes are stable where the compiler's wording is not.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

/// The library as Cargo last built it, beside this test.
fn library(directory: &Path) -> Result<PathBuf> {
    let mut builds = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with("libmlx5_direct-") && name.ends_with(".rlib") {
            builds.push((entry.metadata()?.modified()?, entry.path()));
        }
    }
    Ok(builds.into_iter().max().context("no library")?.1)
}

fn check(case: &str) -> Result<()> {
    let source =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/misuse/cases/{case}.rs"));
    let expected: BTreeSet<_> = (1..)
        .zip(fs::read_to_string(&source)?.lines())
        .filter_map(|(number, line)| Some((number, line.split_once("//~ ")?.1.to_owned())))
        .collect();

    let test = env::current_exe()?;
    let directory = test.parent().context("the test's directory")?;
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args([
            "--error-format=json",
            "--out-dir",
            env!("CARGO_TARGET_TMPDIR"),
        ])
        .arg(format!("-Ldependency={}", directory.display()))
        .arg(format!(
            "--extern=mlx5_direct={}",
            library(directory)?.display()
        ))
        .arg(source)
        .output()?;

    let (mut found, mut text) = (BTreeSet::new(), String::new());
    for line in String::from_utf8(output.stderr)?.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        text += message["rendered"].as_str().unwrap_or_default();
        let spans = message["spans"].as_array().into_iter().flatten();
        for span in spans.filter(|span| message["level"] == "error" && span["is_primary"] == true) {
            let code = message["code"]["code"].as_str().unwrap_or("no code");
            found.insert((span["line_start"].as_u64().unwrap_or(0), code.to_owned()));
        }
    }
    assert!(!output.status.success(), "{case} compiles");
    assert_eq!(found, expected, "{text}");
    Ok(())
}

#[test]
fn a_buffer_cannot_be_used_after_it_is_posted() -> Result<()> {
    check("posted_buffer")
}

#[test]
fn remotely_writable_memory_gives_no_slice() -> Result<()> {
    check("region_slice")
}

#[test]
fn a_half_with_one_producer_cannot_be_shared() -> Result<()> {
    check("shared_half")
}

#[test]
fn the_card_cannot_be_told_to_write_shared_bytes() -> Result<()> {
    check("read_only_target")
}

/// That would read as empty if the message had stayed in its CQE.
#[test]
fn a_message_that_is_shown_in_place_cannot_pass_for_a_completion() -> Result<()> {
    check("shown_message")
}
