//! Fetching Debian packages with the host's apt, which checks their signatures, without touching
//! the host's own lists or packages and without root.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressIterator, ProgressStyle};

use crate::process::Checked;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A private apt state, in which nothing is installed.
pub struct Apt {
    state: PathBuf,
}

impl Apt {
    /// Fetches the package lists of `suites` into a new state under `scratch`.
    pub fn new(scratch: &Path, suites: &[&str]) -> Result<Self> {
        ensure!(
            Path::new(KEYRING).exists(),
            "{KEYRING} is missing: install the package debian-archive-keyring"
        );
        let apt = Self {
            state: scratch.join("apt"),
        };
        for directory in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(apt.state.join(directory))?;
        }
        let (mirror, suites) = (mirror()?, suites.join(" "));
        fs::write(
            apt.state.join("debian.sources"),
            format!(
                "Types: deb\nURIs: {mirror}\nSuites: {suites}\nComponents: main\nSigned-By: {KEYRING}\n"
            ),
        )?;
        fs::write(apt.state.join("status"), "")?;
        // The host's configuration stays in force for its proxy, but its hooks are not ours to run.
        fs::write(
            apt.state.join("apt.conf"),
            "#clear APT::Update;\n#clear APT::Architectures;\n#clear APT::Default-Release;\n\
             #clear Acquire::IndexTargets::deb::DEP-11;\n\
             APT::Architecture \"amd64\";\nAPT::Install-Recommends \"false\";\n\
             APT::Get::AllowUnauthenticated \"false\";\nAcquire::AllowInsecureRepositories \"false\";\n\
             Acquire::Languages \"none\";\nAcquire::Retries \"3\";\n",
        )?;
        eprintln!("vm: fetching the package lists of {suites}");
        apt.command("apt-get")
            .args(["update", "--error-on=any"])
            .run()?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("LC_ALL", "C")
            .arg("-c")
            .arg(self.state.join("apt.conf"));
        for (option, path) in [
            ("Dir::State", ""),
            ("Dir::State::lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
            ("Dir::Cache::archives", "archives"),
            ("Dir::Etc::sourcelist", "debian.sources"),
            ("Dir::Etc::sourceparts", "empty"),
            ("Dir::Etc::preferences", "none"),
            ("Dir::Etc::preferencesparts", "empty"),
        ] {
            command
                .arg("-o")
                .arg(format!("{option}={}", self.state.join(path).display()));
        }
        if !io::stderr().is_terminal() {
            command.arg("--quiet=2");
        }
        command
    }

    /// The names of the packages that `package` depends on.
    pub fn depends(&self, package: &str) -> Result<Vec<String>> {
        let listing = self
            .command("apt-cache")
            .args(["depends", "--important", package])
            .read_text()?;
        let names = listing
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(String::from).collect())
    }

    /// The name and version of each package that installing `packages` takes.
    pub fn resolve(&self, packages: &[&str]) -> Result<BTreeMap<String, String>> {
        let plan = self
            .command("apt-get")
            .args(["install", "--simulate", "--yes"])
            .args(packages)
            .read_text()?;
        let installs = plan.lines().filter_map(|line| {
            let (name, rest) = line.strip_prefix("Inst ")?.split_once(" (")?;
            Some((name.to_owned(), rest.split_once(' ')?.0.to_owned()))
        });
        Ok(installs.collect())
    }

    /// Downloads `packages` and all that they depend on.
    pub fn download_with_dependencies(&self, packages: &[&str]) -> Result<()> {
        eprintln!(
            "vm: downloading {} packages and their dependencies",
            packages.len()
        );
        self.command("apt-get")
            .args(["install", "--download-only", "--yes"])
            .args(packages)
            .run()
    }

    /// Downloads `packages` alone.
    pub fn download(&self, packages: &[String]) -> Result<()> {
        eprintln!("vm: downloading {}", packages.join(" "));
        let archives = self.state.join("archives");
        self.command("apt-get")
            .arg("download")
            .args(packages)
            .current_dir(archives)
            .run()
    }

    /// Unpacks what was downloaded into `tree`. No package's scripts run.
    pub fn unpack(self, tree: &Path) -> Result<()> {
        let mut packages = Vec::new();
        for file in fs::read_dir(self.state.join("archives"))? {
            packages.push(file?.path());
        }
        packages.retain(|path| path.extension().is_some_and(|extension| extension == "deb"));
        eprintln!("vm: unpacking {} packages", packages.len());
        let bar = ProgressBar::new(packages.len() as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}")?);
        for package in packages.iter().progress_with(bar) {
            Command::new("dpkg-deb")
                .arg("--extract")
                .arg(package)
                .arg(tree)
                .run()?;
        }
        Ok(())
    }
}

/// The Debian mirror in the host's apt sources.
fn mirror() -> Result<String> {
    if let Ok(mirror) = std::env::var("MLX5_VM_MIRROR") {
        return Ok(mirror.trim().to_owned());
    }
    let first = |filter: &[&str]| -> Result<Option<String>> {
        let uris = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)"])
            .args(filter)
            .read_text()?;
        Ok(uris.lines().next().map(String::from))
    };
    if let Some(mirror) = first(&["Origin: Debian", "Label: Debian"])? {
        return Ok(mirror);
    }
    // Until the host's first `apt-get update`, a source is known only by its suite.
    let os_release = fs::read_to_string("/etc/os-release")?;
    let codename = os_release
        .lines()
        .find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let release = format!("Release: {}", codename.unwrap_or("sid"));
    first(&["--no-release-info", &release, "Component: main"])?
        .filter(|_| os_release.lines().any(|line| line == "ID=debian"))
        .context(
            "the host's apt sources name no Debian mirror: set MLX5_VM_MIRROR to the URL of one",
        )
}
