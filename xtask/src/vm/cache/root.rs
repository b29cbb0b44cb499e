//! A Debian 13 tree. It is the guest's `/usr`, and it holds the host's QEMU and other tools.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use walkdir::WalkDir;

use super::apt::Apt;
use crate::process::Checked;
use crate::vm::machine::Packages;

/// Change it with the steps of [`Root::build`], so that existing caches are not reused.
const REVISION: &str = "1";

const SUITES: &[&str] = &["trixie", "trixie-backports"];

const GIB: u64 = 1 << 30;

#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    // For the host. QEMU has had vfio-user since 10.1.
    "qemu-system-x86/trixie-backports", "qemu-system-common/trixie-backports",
    "qemu-system-data/trixie-backports", "seabios/trixie-backports",
    "base-files", "busybox-static", "e2fsprogs", "zstd", "libc6-dev", "libibverbs-dev", "librdmacm-dev",
    // The judges.
    "ibverbs-providers", "ibverbs-utils", "rdmacm-utils", "perftest", "python3-pyverbs",
    // For scripts, and for looking around.
    "bash", "coreutils", "dash", "diffutils", "ethtool", "findutils", "grep", "gzip", "iproute2",
    "iputils-ping", "jq", "kmod", "libc-bin", "mawk", "mount", "netbase", "procps", "sed", "strace",
    "util-linux",
];

/// The unpacked tree, and the disk images made from it.
pub struct Root {
    directory: PathBuf,
}

impl Root {
    /// Finds it in the cache, or builds it there.
    pub fn get() -> Result<Self> {
        let recipe = [&[REVISION], PACKAGES].concat();
        let directory = super::entry("root", &recipe, |output, scratch| {
            Self {
                directory: output.to_owned(),
            }
            .build(scratch)
        })?;
        Ok(Self { directory })
    }

    /// The same with `extra` packages. Each choice of them is an entry of its own.
    pub fn with(extra: &Packages) -> Result<Self> {
        let base = Self::get()?;
        if *extra == Packages::default() {
            return Ok(base);
        }
        let (whole, bare) = (extra.whole.join(" "), extra.bare.join(" "));
        let recipe = [&[REVISION, &whole, &bare], PACKAGES].concat();
        let directory = super::entry("packages", &recipe, |output, scratch| {
            Self {
                directory: output.to_owned(),
            }
            .extend(&base, extra, scratch)
        })?;
        Ok(Self { directory })
    }

    /// The tree itself, which also serves a C compiler as `--sysroot`.
    pub fn tree(&self) -> PathBuf {
        self.directory.join("tree")
    }

    /// An ext4 image of the tree. Under emulation it reads far faster than a 9p share.
    pub fn image(&self) -> PathBuf {
        self.directory.join("tree.ext4")
    }

    /// An empty ext4 image.
    pub fn empty_disk(&self) -> PathBuf {
        self.directory.join("empty.ext4")
    }

    /// Runs `usr/<program>` of the tree on the host, with the tree's own loader and libraries.
    pub fn command(&self, program: &str) -> Command {
        let libraries = self.tree().join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command
            .arg("--library-path")
            .arg(libraries)
            .arg(self.tree().join("usr").join(program));
        command
    }

    fn build(&self, scratch: &Path) -> Result<()> {
        let tree = self.tree();
        let apt = Apt::new(scratch, SUITES)?;
        apt.download_with_dependencies(PACKAGES)?;
        apt.unpack(&tree)?;
        symlink("mawk", tree.join("usr/bin/awk"))?;

        eprintln!("vm: compiling Python's modules");
        let tests = tree.join("usr/share/doc/rdma-core/tests");
        self.command("bin/gzip")
            .args(["--decompress", "--recursive"])
            .arg(&tests)
            .run()?;
        self.command("bin/python3")
            .args([
                "-s",
                "-m",
                "compileall",
                "-q",
                "--invalidation-mode=unchecked-hash",
            ])
            .arg(tests)
            .args(["python3", "python3.13"].map(|name| tree.join("usr/lib").join(name)))
            .env("PYTHONHOME", tree.join("usr"))
            .run()?;

        self.make_images()
    }

    fn extend(&self, base: &Root, extra: &Packages, scratch: &Path) -> Result<()> {
        let apt = Apt::new(scratch, SUITES)?;
        let mut wanted = PACKAGES.to_vec();
        wanted.extend(extra.whole.iter().map(String::as_str));
        let present = apt.resolve(PACKAGES)?;
        let missing: Vec<_> = apt
            .resolve(&wanted)?
            .into_iter()
            .filter(|(name, version)| present.get(name) != Some(version))
            .map(|(name, version)| format!("{name}={version}"))
            .chain(extra.bare.iter().cloned())
            .collect();
        if !missing.is_empty() {
            apt.download(&missing)?;
        }
        // Unpacking replaces a file instead of writing to it, so the trees can share theirs.
        Command::new("cp")
            .args(["--archive", "--link"])
            .args([base.tree(), self.tree()])
            .run()?;
        apt.unpack(&self.tree())?;
        self.make_images()
    }

    fn make_images(&self) -> Result<()> {
        eprintln!("vm: making disk images");
        let tree = self.tree();
        let mut used = 0;
        for file in WalkDir::new(&tree) {
            used += file?.metadata()?.len().next_multiple_of(4096);
        }
        let mke2fs = |image: &Path, size: u64| -> Result<Command> {
            fs::File::create(image)?.set_len(size)?;
            let mut command = self.command("sbin/mke2fs");
            command
                .env("MKE2FS_CONFIG", tree.join("etc/mke2fs.conf"))
                .args([
                    "-q",
                    "-t",
                    "ext4",
                    "-E",
                    "root_owner=0:0,assume_storage_prezeroed=1",
                ])
                .arg(image);
            Ok(command)
        };
        mke2fs(&self.image(), (2 * used).next_multiple_of(GIB))?
            .args(["-O", "^has_journal", "-d"])
            .arg(&tree)
            .run()?;
        mke2fs(&self.empty_disk(), GIB)?.run()
    }
}
