//! Weakens each ordering and barrier of the ring code in turn, and expects a loom model to fail.
//!
//! A scratch copy is compiled once, with every site behind a switch that a variable throws.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};
use walkdir::WalkDir;

use crate::process::{Checked, cargo, workspace};

const RINGS: &str = "src/mlx5";
const SHIM: &str = "src/mlx5/shim";

/// Most mutants fall to few preemptions, which is far quicker. `None` is each model's own bound.
const PREEMPTION_BOUNDS: [Option<u8>; 3] = [Some(0), Some(1), None];

const SWITCH: &str = r#"
fn is_mutant(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("LOOM_MUTANT").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
"#;

/// Ends the run at the first failure, and says which model that was.
const RUNNER: &str = r#"
#![allow(unsafe_code)]
// `exit` would drop loom's values outside their execution.
unsafe extern "C" { safe fn _exit(status: i32) -> !; }
fn main() {
    for model in loom_tests::models() {
        for &card in model.cards {
            std::panic::set_hook(Box::new(move |panic| {
                // Loom unwinds its idle threads with a panic that has no text.
                let Some(message) = panic.payload_as_str().map(str::trim) else { return };
                println!("{}::{card}: {}", model.name, message.lines().next().unwrap_or_default());
                _exit(42);
            }));
            model.check(card);
        }
    }
}
"#;
const MODEL_FAILED: i32 = 42;

#[derive(clap::Args)]
pub struct Args {
    /// Try only the mutants whose descriptions contain this, such as a file's name
    filter: Option<String>,
}

/// Puts the orderings and barriers of source files behind switches, and numbers them.
struct Mutator {
    site: Regex,
    descriptions: Vec<String>,
}

impl Mutator {
    /// A barrier is whatever function of an architecture's shim takes and returns nothing.
    fn new(shim: &str) -> Result<Self> {
        let declaration = Regex::new(r"pub\(crate\) fn (\w+)\(\) \{")?;
        let barriers: Vec<_> = declaration
            .captures_iter(shim)
            .map(|found| found[1].to_owned())
            .collect();
        ensure!(!barriers.is_empty(), "the shim declares no barrier");
        let site = format!(
            r"(?:\w+::)*\b(?:(?<ordering>Acquire|Release|AcqRel|SeqCst)\b|(?:{})\(\))",
            barriers.join("|")
        );
        Ok(Self {
            site: Regex::new(&site)?,
            descriptions: Vec::new(),
        })
    }

    fn mutate(&mut self, file: &str, source: &str) -> String {
        let mut mutated = String::new();
        for (number, line) in (1..).zip(source.lines()) {
            let (code, comment) = line.split_at(line.find("//").unwrap_or(line.len()));
            mutated += &self.site.replace_all(code, |found: &Captures| {
                let site = &found[0];
                let mut switch = |change: String| {
                    self.descriptions.push(format!("{file}:{number}: {change}"));
                    format!("crate::is_mutant({})", self.descriptions.len() - 1)
                };
                let Some(ordering) = found.name("ordering").map(|it| it.as_str()) else {
                    return format!("if !{} {{ {site} }}", switch(format!("no {site}")));
                };
                let weaker: &[_] = match ordering {
                    "AcqRel" => &["Acquire", "Release"],
                    _ => &["Relaxed"],
                };
                let arms = weaker.iter().map(|weaker| {
                    let switch = switch(format!("{ordering} to {weaker}"));
                    format!("if {switch} {{ std::sync::atomic::Ordering::{weaker} }} else ")
                });
                format!("{}{{ {site} }}", arms.collect::<String>())
            });
            mutated += comment;
            mutated.push('\n');
        }
        mutated
    }
}

/// Copies the workspace to `scratch` with its sites switched, and describes each mutant.
fn make_copy(scratch: &Path) -> Result<Vec<String>> {
    let shim = fs::read_to_string(workspace().join(SHIM).join("aarch64.rs"))?;
    let mut mutator = Mutator::new(&shim)?;
    if scratch.exists() {
        fs::remove_dir_all(scratch)?;
    }
    let files = WalkDir::new(workspace())
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| entry.file_name() != "target" && entry.file_name() != ".git");
    for entry in files {
        let entry = entry?;
        let file = entry.path().strip_prefix(workspace())?;
        if entry.file_type().is_dir() {
            fs::create_dir_all(scratch.join(file))?;
        } else if file.starts_with(RINGS) && !file.starts_with(SHIM) {
            let source = fs::read_to_string(entry.path())?;
            let mutated = mutator.mutate(&file.to_string_lossy(), &source);
            fs::write(scratch.join(file), mutated)?;
        } else if entry.file_type().is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(entry.path())?, scratch.join(file))?;
        } else if entry.file_type().is_file() {
            fs::copy(entry.path(), scratch.join(file))?;
        }
    }
    let edit = |file: &str, change: &dyn Fn(String) -> String| {
        let path = scratch.join("loom-tests").join(file);
        fs::write(&path, change(fs::read_to_string(&path)?))
    };
    edit("src/lib.rs", &|source| source + SWITCH)?;
    edit("tests/models.rs", &|_| format!("//! Mutants.{RUNNER}"))?;
    // Another version shares the dependencies' builds, and overwrites nothing of the real crate's.
    edit("Cargo.toml", &|manifest| {
        manifest.replace("\nversion.workspace = true", "\nversion = \"0.0.0\"")
    })?;
    Ok(mutator.descriptions)
}

fn build(scratch: &Path) -> Result<PathBuf> {
    let messages = cargo()
        .current_dir(scratch)
        .args(["test", "--no-run", "--package", "loom-tests"])
        .args([
            "--message-format",
            "json-render-diagnostics",
            "--target-dir",
        ])
        .arg(workspace().join("target"))
        .read_text()?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    (messages.lines().rev().find_map(executable)).context("Cargo built no models")
}

/// The first failure of a model, if there is one.
fn first_failure(models: &Path, mutant: Option<usize>) -> Result<Option<String>> {
    for bound in PREEMPTION_BOUNDS {
        let mut command = Command::new(models);
        command.env_clear();
        command.envs(mutant.map(|number| ("LOOM_MUTANT", number.to_string())));
        command.envs(bound.map(|bound| ("LOOM_MAX_PREEMPTIONS", bound.to_string())));
        let output = command.output()?;
        match output.status.code() {
            Some(0) => {}
            Some(MODEL_FAILED) => return Ok(Some(String::from_utf8(output.stdout)?)),
            _ => bail!("the models crashed: {}", output.status),
        }
    }
    Ok(None)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let scratch = workspace().join("target/loom-mutants");
    let descriptions = make_copy(&scratch)?;
    let filter = args.filter.unwrap_or_default();
    let mut mutants: Vec<_> = descriptions.iter().enumerate().collect();
    mutants.retain(|(_, description)| description.contains(filter.trim()));
    ensure!(!mutants.is_empty(), "no mutant matches {filter:?}");

    let models = build(&scratch)?;
    if let Some(failure) = first_failure(&models, None)? {
        bail!("a model fails with no mutant: {failure}");
    }
    let mut caught = 0;
    for &(number, description) in &mutants {
        match first_failure(&models, Some(number))? {
            Some(failure) => {
                caught += 1;
                println!("caught    {description}\n          {}", failure.trim());
            }
            None => println!("SURVIVED  {description}: write a model, or remove it"),
        }
    }
    println!("{caught} of {} mutants caught", mutants.len());
    Ok(ExitCode::from(u8::from(caught != mutants.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_site_is_found_and_comments_are_not() -> Result<()> {
        let mut mutator = Mutator::new("pub(crate) fn new_barrier() {\n")?;
        let source = "a.load(Ordering::Acquire); // Release\n\
                      shim::new_barrier(); new_barrier(); Released;\n\
                      a.swap(1, AcqRel); a.load(Ordering::Relaxed);\n";
        let mutated = mutator.mutate("f", source);
        assert_eq!(
            mutator.descriptions,
            [
                "f:1: Acquire to Relaxed",
                "f:2: no shim::new_barrier()",
                "f:2: no new_barrier()",
                "f:3: AcqRel to Acquire",
                "f:3: AcqRel to Release",
            ]
        );
        assert!(mutated.contains("if !crate::is_mutant(1) { shim::new_barrier() };"));
        Ok(())
    }
}
