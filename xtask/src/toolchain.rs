//! The oldest Rust that the library supports, with other targets and their tools, from conda-forge.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Checked, workspace};

pub const X86_64: &str = "x86_64-unknown-linux-gnu";
pub const AARCH64: &str = "aarch64-unknown-linux-gnu";
/// One that the library has to refuse.
pub const UNSUPPORTED: &str = "wasm32-unknown-unknown";

const AARCH64_GCC: &str = "aarch64-conda-linux-gnu-gcc";
const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");

/// Installs packages from conda-forge in `prefix`, unless they are there.
pub fn install_once(prefix: &Path, packages: &[String]) -> Result<()> {
    let (receipt, wanted) = (prefix.join("receipt"), packages.join("\n"));
    if fs::read_to_string(&receipt).ok().as_ref() != Some(&wanted) {
        eprintln!("installing {} in {}, once", packages[0], prefix.display());
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .args(packages)
            .run()
            .context("this needs micromamba, to install packages from conda-forge")?;
        fs::write(receipt, wanted)?;
    }
    Ok(())
}

pub struct Toolchain {
    prefix: PathBuf,
}

impl Toolchain {
    /// Installs it under `target`, unless it is there.
    pub fn get() -> Result<Self> {
        let prefix = workspace().join(format!("target/rust-{VERSION}"));
        let rust = ["rust", "rust-src"].map(String::from).into_iter();
        let packages: Vec<_> = rust
            .chain([AARCH64, UNSUPPORTED].map(|target| format!("rust-std-{target}")))
            .map(|name| format!("{name}={VERSION}"))
            .chain(["gcc_impl_linux-aarch64", "qemu-execve-aarch64"].map(String::from))
            .collect();
        install_once(&prefix, &packages)?;
        Ok(Self { prefix })
    }

    fn program(&self, name: &str) -> PathBuf {
        self.prefix.join("bin").join(name)
    }

    /// Its Cargo, in the root of the workspace. It can link and run programs for aarch64.
    pub fn cargo(&self) -> Command {
        const FOR_AARCH64: &str = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU";
        let mut cargo = Command::new(self.program("cargo"));
        cargo
            .current_dir(workspace())
            .env("RUSTC", self.program("rustc"))
            .env("CARGO_TARGET_DIR", self.target_directory())
            .env("CARGO_INCREMENTAL", "0")
            .env(format!("{FOR_AARCH64}_LINKER"), self.program(AARCH64_GCC))
            .env(
                format!("{FOR_AARCH64}_RUNNER"),
                self.program("qemu-execve-aarch64"),
            )
            .env(
                "QEMU_LD_PREFIX",
                self.prefix.join("aarch64-conda-linux-gnu/sysroot"),
            );
        cargo
    }

    /// The setting that shows QEMU's guest the unwinder, which lies with the linker and not in the sysroot.
    pub fn aarch64_unwinder(&self) -> Result<(&'static str, String)> {
        let library = Command::new(self.program(AARCH64_GCC))
            .arg("-print-file-name=libgcc_s.so.1")
            .read_text()?;
        let (directory, _) = library.rsplit_once('/').context("gcc has no libgcc_s")?;
        Ok(("QEMU_SET_ENV", format!("LD_LIBRARY_PATH={directory}")))
    }

    pub fn target_directory(&self) -> PathBuf {
        workspace().join("target/oldest-rust")
    }

    pub fn objdump(&self, target: &str) -> Command {
        Command::new(self.program(&format!("{}-objdump", target.replace("unknown", "conda"))))
    }
}
