//! Running host programs.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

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
