//! Running host programs.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The root of the workspace.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies inside the workspace")
}

/// The Cargo that started us, in the root of the workspace.
pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace());
    cargo
}

/// Ways to run a program that turn its failure into an error.
pub trait Checked {
    /// Runs it, with all its output on our standard error.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn read(&mut self) -> Result<Vec<u8>>;
    /// Runs it and returns its standard output as text.
    fn read_text(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.read()?)?)
    }
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        finish(self.stdout(io::stderr())).map(drop)
    }

    fn read(&mut self) -> Result<Vec<u8>> {
        finish(self)
    }
}

fn finish(command: &mut Command) -> Result<Vec<u8>> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        output.status
    );
    Ok(output.stdout)
}
