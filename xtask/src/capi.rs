//! Installs the C API under a scratch prefix, and uses it from there as a C or C++ project would.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::process::{Checked, workspace};
use crate::toolchain::install_once;

/// Debian 12's is too old for the 2024 edition. It has cbindgen inside, so it also fixes the header.
const CARGO_C: &str = "cargo-c=0.10.19";
const STRICT: [&str; 5] = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"];
const SANITIZE: [&str; 2] = ["-g", "-fsanitize=address"];

#[derive(clap::Args)]
pub struct Args {
    /// Replace capi/include/mlx5_direct.h with the header that is generated now
    #[arg(long)]
    bless: bool,
}

#[derive(Clone, Copy)]
enum Linking {
    Shared,
    Static,
}

const PROGRAMS: [(&str, Linking); 3] = [
    ("examples/client.c", Linking::Static),
    ("examples/tick_to_trade.cpp", Linking::Shared),
    ("tests/api.c", Linking::Shared),
];

struct Installed(TempDir);

impl Installed {
    /// A debug build, which has the library's assertions and is quick to make.
    fn new() -> Result<Self> {
        let tools = workspace().join("target/cargo-c");
        install_once(&tools, &[CARGO_C.into()])?;
        let prefix = TempDir::with_prefix("mlx5-capi-")?;
        Command::new(tools.join("bin/cargo-cinstall"))
            .current_dir(workspace())
            .args(["cinstall", "--debug", "--locked", "--libdir=lib"])
            .args(["--package=mlx5-direct-capi", "--prefix"])
            .arg(prefix.path())
            // cargo-c has a Cargo of its own, whose builds would keep replacing the workspace's.
            .args(["--target-dir", "target/capi"])
            .run()?;
        Ok(Self(prefix))
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside)
    }

    /// A command that runs in the prefix, and finds the library there.
    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .env("PKG_CONFIG_PATH", self.path("lib/pkgconfig"))
            .env("LD_LIBRARY_PATH", self.path("lib"));
        command
    }

    /// Compiles one file with the flags that pkg-config gives.
    fn compile(&self, source: &Path, linking: Linking, flags: &[&str], to: &Path) -> Result<()> {
        let (compiler, standard) = match source.extension().is_some_and(|it| it == "c") {
            true => ("cc", "-std=c11"),
            false => ("c++", "-std=c++17"),
        };
        let mut query = self.command("pkg-config");
        query.args(["--cflags", "--libs", "mlx5-direct"]);
        let found = match linking {
            Linking::Shared => query.read_text()?,
            Linking::Static => {
                (query.arg("--static").read_text()?).replace("-lmlx5_direct", "-l:libmlx5_direct.a")
            }
        };
        (self
            .command(compiler)
            .arg(standard)
            .args(STRICT)
            .args(flags))
        .arg(source)
        .args(found.split_whitespace())
        .args(["-pthread", "-Wl,--gc-sections", "-o"])
        .arg(to)
        .run()
    }

    fn check_header(&self, bless: bool) -> Result<()> {
        let generated = fs::read_to_string(self.path("include/mlx5_direct.h"))?;
        let kept = workspace().join("capi/include/mlx5_direct.h");
        if bless {
            fs::write(&kept, &generated)?;
        }
        ensure!(
            fs::read_to_string(&kept)? == generated,
            "{} is out of date; run `cargo xtask capi-test --bless`",
            kept.display()
        );
        // Each prototype starts a line, and its comment has these two.
        let calls: Vec<_> = (generated.lines())
            .filter(|line| !line.starts_with([' ', '/', '#']) && !line.starts_with("typedef"))
            .filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next())
            .filter(|name| name.starts_with("mlx5d_"))
            .collect();
        let programs =
            PROGRAMS.map(|(source, _)| fs::read_to_string(workspace().join("capi").join(source)));
        let programs = programs.into_iter().collect::<Result<String, _>>()?;
        let words: HashSet<_> = programs
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .collect();
        let unused: Vec<_> = calls.iter().filter(|&it| !words.contains(it)).collect();
        ensure!(unused.is_empty(), "no test or example calls {unused:?}");
        let calls = calls.len();
        for label in [" * Memory: ", " * Threads: "] {
            let said = generated.matches(label).count();
            ensure!(said == calls, "{said} of {calls} calls have `{label}`");
        }
        Ok(())
    }
}

/// Builds `capi/examples/NAME.c` as a program that needs no installation.
pub fn build_example(name: &str, directory: &Path) -> Result<()> {
    let source = workspace().join(format!("capi/examples/{name}.c"));
    let output = std::path::absolute(directory.join(name))?;
    Installed::new()?.compile(&source, Linking::Static, &["-s"], &output)
}

pub fn test(args: Args) -> Result<ExitCode> {
    let installed = Installed::new()?;
    installed.check_header(args.bless)?;
    let sources = ["examples", "tests"].map(|it| workspace().join("capi").join(it));
    installed
        .command("cp")
        .arg("-r")
        .args(sources)
        .arg(".")
        .run()?;

    let program = installed.path("program");
    for (source, linking) in PROGRAMS {
        eprintln!("--- {source}, by pkg-config");
        installed.compile(&installed.path(source), linking, &SANITIZE, &program)?;
        installed.command(&program).run()?;
    }

    eprintln!("--- the examples, by CMake");
    let flags = [STRICT.join(" "), SANITIZE.join(" ")].join(" ");
    (installed.command("cmake"))
        .args(["-S", "examples", "-B", "build", "--log-level=WARNING"])
        .args(["C", "CXX"].map(|language| format!("-DCMAKE_{language}_FLAGS={flags}")))
        .run()?;
    installed
        .command("cmake")
        .args(["--build", "build"])
        .run()?;
    for program in ["build/client", "build/tick_to_trade"] {
        installed.command(installed.path(program)).run()?;
    }
    Ok(ExitCode::SUCCESS)
}
