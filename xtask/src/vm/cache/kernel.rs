//! One of Debian's kernels, with an initramfs that holds the modules that the guest loads.
//!
//! Everything is decompressed on the host, since that takes seconds under emulation.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::Root;
use super::apt::Apt;
use crate::process::Checked;
use crate::vm::machine::Kernel;

/// Change it with the steps of [`build`], so that existing caches are not reused.
const REVISION: &str = "2";

/// A kernel that has no such module has the code built in.
#[rustfmt::skip]
const MODULES: &[&str] = &[
    "virtio_pci", "virtio_console", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4",
    "mlx5_core", "mlx5_ib", "rdma_ucm", "ib_umad", "ib_ipoib", "8021q",
];

/// The rest of the set-up comes from the host at each boot.
const INIT: &str = r#"#!/busybox sh
set -e
/busybox mkdir -p /proc /sys /dev /boot
/busybox mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
/load virtio_pci 9pnet_virtio 9p
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose boot /boot
. /boot/init.sh
"#;

/// Loads modules after those that they depend on. Unless told otherwise, mlx5_core has mlx5_ib
/// make and destroy thousands of memory keys for its cache.
const LOAD: &str = r#"#!/busybox sh
set -e
load() {
    local name
    for name; do
        [ -e "/modules/$name.ko" ] && [ ! -e "/sys/module/$name/initstate" ] || continue
        read -r depends <"/modules/$name.depends"
        load $depends
        case $name in
        mlx5_core) insmod "/modules/$name.ko" prof_sel=0 ;;
        *) insmod "/modules/$name.ko" ;;
        esac
    done
}
load "$@"
"#;

/// What QEMU boots.
pub struct KernelFiles {
    /// The kernel as an ELF file.
    pub vmlinux: PathBuf,
    pub initramfs: PathBuf,
    /// Every module as it is packaged, compressed or not, in a file of its bare name.
    modules: PathBuf,
    /// The kernel's `modules.builtin`.
    built_in: PathBuf,
}

impl KernelFiles {
    /// Finds them in the cache, or builds them there.
    pub fn get(kernel: Kernel, root: &Root) -> Result<Self> {
        let suite = match kernel {
            Kernel::V6_1 => "bookworm",
            Kernel::V6_12 => "trixie",
            Kernel::Latest => "trixie-backports",
        };
        let recipe = [&[REVISION, suite, INIT, LOAD], MODULES].concat();
        let directory = super::entry(&format!("kernel-{kernel}"), &recipe, |output, scratch| {
            build(suite, root, &Self::within(output), scratch)
        })?;
        Ok(Self::within(&directory))
    }

    fn within(directory: &Path) -> Self {
        Self {
            vmlinux: directory.join("vmlinux"),
            initramfs: directory.join("initramfs"),
            modules: directory.join("modules"),
            built_in: directory.join("modules.builtin"),
        }
    }

    /// Writes further modules to `output`, in the form that the guest's `/load` takes.
    pub fn add_modules(&self, root: &Root, names: &[String], output: &Path) -> Result<()> {
        let built_in = fs::read_to_string(&self.built_in)?.replace('-', "_");
        for name in names {
            ensure!(
                self.modules.join(name).exists() || built_in.contains(&format!("/{name}.ko")),
                "this kernel has no module called {name}"
            );
        }
        self.copy_modules(root, names.to_vec(), MODULES, output)
    }

    /// Writes `NAME.ko` and `NAME.depends` for `wanted` and all that they depend on, but for those
    /// that the guest has already.
    fn copy_modules(
        &self,
        root: &Root,
        mut wanted: Vec<String>,
        present: &[&str],
        output: &Path,
    ) -> Result<()> {
        fs::create_dir_all(output)?;
        let mut copied: BTreeSet<_> = present.iter().map(ToString::to_string).collect();
        while let Some(name) = wanted.pop() {
            let source = self.modules.join(&name);
            let module = output.join(format!("{name}.ko"));
            if !source.exists() || !copied.insert(name) {
                continue;
            }
            fs::write(&module, decompress(root, &source)?)?;
            let depends = root
                .command("sbin/modinfo")
                .args(["--field", "depends"])
                .arg(&module)
                .read_text()?;
            let depends = depends.trim().replace('-', "_").replace(',', " ");
            fs::write(module.with_extension("depends"), format!("{depends}\n"))?;
            wanted.extend(depends.split_whitespace().map(String::from));
        }
        Ok(())
    }
}

fn build(suite: &str, root: &Root, output: &KernelFiles, scratch: &Path) -> Result<()> {
    let tree = scratch.join("tree");
    let apt = Apt::new(scratch, &[suite])?;
    apt.download(&packages(&apt)?)?;
    apt.unpack(&tree)?;

    eprintln!("vm: decompressing the kernel and its modules");
    let mut image = None;
    fs::create_dir(&output.modules)?;
    for file in WalkDir::new(&tree) {
        let file = file?;
        let name = file.file_name().to_string_lossy();
        if name.starts_with("vmlinuz") && file.file_type().is_file() {
            image = Some(fs::read(file.path())?);
        } else if name == "modules.builtin" {
            fs::copy(file.path(), &output.built_in)?;
        } else if let Some((module, _)) = name.split_once(".ko") {
            fs::rename(file.path(), output.modules.join(module.replace('-', "_")))?;
        }
    }
    let image = image.context("the packages hold no vmlinuz")?;
    let compressed = scratch.join("payload");
    fs::write(
        &compressed,
        payload(&image).context("vmlinuz is not a bzImage")?,
    )?;
    fs::write(&output.vmlinux, decompress(root, &compressed)?)?;

    let initramfs = scratch.join("initramfs");
    let wanted = MODULES.iter().map(ToString::to_string).collect();
    output.copy_modules(root, wanted, &[], &initramfs.join("modules"))?;
    fs::copy(
        root.tree().join("usr/bin/busybox"),
        initramfs.join("busybox"),
    )?;
    for (name, script) in [("init", INIT), ("load", LOAD)] {
        fs::write(initramfs.join(name), script)?;
        fs::set_permissions(initramfs.join(name), Permissions::from_mode(0o755))?;
    }
    let archive = Command::new(root.tree().join("usr/bin/busybox"))
        .args([
            "sh",
            "-c",
            "set -o pipefail; find . | cpio -o -H newc -R 0:0",
        ])
        .current_dir(&initramfs)
        .read()?;
    Ok(fs::write(&output.initramfs, archive)?)
}

/// The packages of the suite's current kernel. Newer kernels are split into several.
fn packages(apt: &Apt) -> Result<Vec<String>> {
    let image = apt
        .depends("linux-image-amd64")?
        .into_iter()
        .find(|name| name.starts_with("linux-image-"))
        .context("linux-image-amd64 depends on no kernel")?;
    let mut packages = apt.depends(&image)?;
    let parts = ["linux-base-", "linux-binary-", "linux-modules-"];
    packages.retain(|name| parts.iter().any(|part| name.starts_with(part)));
    packages.push(image);
    Ok(packages)
}

/// The compressed kernel inside a bzImage, as the x86 boot protocol locates it, without the length
/// that the kernel's build appends.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTS)?) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    image
        .get(start..)?
        .get(..word(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

/// Reads a file that is compressed with xz or zstd, or not at all.
fn decompress(root: &Root, file: &Path) -> Result<Vec<u8>> {
    root.command("bin/zstd")
        .args(["--decompress", "--stdout", "--force"])
        .stdin(File::open(file)?)
        .read()
}
