//! QEMU's command line, and the directory from which the guest sets itself up.

use std::env;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Machine;
use super::cache::{KernelFiles, Root};

/// The guest's own directories, which a share must not hide.
const RESERVED: &[&str] = &[
    "/boot", "/dev", "/etc", "/image", "/modules", "/proc", "/sys", "/usr/bin", "/usr/lib",
];

/// Any warning, oops or bad page panics the kernel, which ends QEMU. The watchdogs are off, since
/// a busy host trips them, and so is hardening that only slows an emulated processor.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 panic=-1 panic_on_warn=1 oops=panic panic_on_taint=0x2a0 \
    nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 no_timer_check tsc=reliable \
    mitigations=off init_on_alloc=0 cryptomgr.notests";

/// The command that boots `machine`. It connects to the cards' sockets and to the agent's, and
/// prints the console. `boot` is an empty directory that lasts as long as the guest.
pub fn command(machine: &Machine, boot: &Path, agent: &Path, cards: &[PathBuf]) -> Result<Command> {
    let shares = shares(machine)?;
    let root = Root::with(&machine.packages)?;
    let kernel = KernelFiles::get(machine.kernel, &root)?;
    kernel.add_modules(&root, &machine.modules, &boot.join("modules"))?;
    fs::write(boot.join("modules/wanted"), machine.modules.join(" "))?;
    fs::write(boot.join("init.sh"), include_str!("init.sh"))?;
    // Not `current_exe`, whose file is gone once Cargo has built a new one.
    fs::copy("/proc/self/exe", boot.join("agent"))?;
    symlink(env::current_dir()?, boot.join("cwd"))?;

    let (usr, memory) = (root.tree().join("usr"), machine.memory);
    let log_level = if machine.console { 7 } else { 5 };
    let mut qemu = root.command("bin/qemu-system-x86_64");
    qemu.env("QEMU_MODULE_DIR", usr.join("lib/x86_64-linux-gnu/qemu"))
        .arg("-L").arg(usr.join("share/qemu"))
        .arg("-L").arg(usr.join("share/seabios"))
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"])
        .args(["-run-with", "exit-with-parent=on"])
        .args(["-machine", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off,smm=off"])
        .args(["-accel", "tcg", "-cpu", "max,la57=off"])
        .args(["-smp", &machine.cpus.to_string(), "-m", &format!("{memory}G")])
        // The card reads and writes the guest's memory through this file.
        .args(["-object", &format!("memory-backend-memfd,id=ram,size={memory}G,share=on")])
        .arg("-kernel").arg(kernel.vmlinux)
        .arg("-initrd").arg(kernel.initramfs)
        .arg("-append")
        .arg(format!(
            "{KERNEL_ARGUMENTS} tsc_early_khz={} loglevel={log_level} MLX5_VM_KERNEL={} MLX5_VM_LINK={} MLX5_VM_CARDS={}",
            tsc_khz(), machine.kernel, machine.link(), machine.cards
        ))
        .args(["-chardev", "file,id=console,path=/dev/stdout,append=on", "-serial", "chardev:console"])
        .args(["-chardev", &format!("socket,id=agent,path={}", escape(agent)?)])
        .args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=agent"]);
    for (image, mode) in [(root.image(), "readonly"), (root.empty_disk(), "snapshot")] {
        qemu.args([
            "-drive",
            &format!("file={},format=raw,if=virtio,{mode}=on", escape(&image)?),
        ]);
    }
    let mut export = |tag: &str, path: &Path| -> Result<()> {
        let path = escape(path)?;
        qemu.args([
            "-virtfs",
            &format!("local,path={path},mount_tag={tag},security_model=none,multidevs=remap"),
        ]);
        Ok(())
    };
    export("boot", boot)?;
    for (index, share) in shares.iter().enumerate() {
        let tag = format!("share{index}");
        symlink(share, boot.join(&tag))?;
        export(&tag, share)?;
    }
    for socket in cards {
        // The guest stands still during each doorbell, so the card sees memory as it was then.
        let device = json!({
            "driver": "vfio-user-pci",
            "socket": {"type": "unix", "path": socket},
            "x-no-posted-writes": true,
            "x-msg-timeout": 120_000,
        });
        qemu.args(["-device", &device.to_string()]);
    }
    Ok(qemu)
}

/// The rate of the host's time stamp counter, which under emulation is the guest's too.
///
/// Left to measure it, a guest that a busy host interrupts can be out by a factor of four, and its
/// clocks and time-outs with it.
fn tsc_khz() -> u64 {
    // Being interrupted spoils only a reading that it falls in, so this takes the quickest of many.
    let reading = || {
        let readings = (0..100).map(|_| (Instant::now(), tsc(), Instant::now()));
        let quickest = readings.min_by_key(|&(before, _, after)| after - before);
        quickest.expect("there are readings")
    };
    let (start, first, _) = reading();
    thread::sleep(Duration::from_millis(20));
    let (end, last, _) = reading();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1e3) as u64
}

#[allow(unsafe_code)]
fn tsc() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    // A rate of zero has the kernel measure it.
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// The working directory and the machine's shares, less those that lie inside another.
fn shares(machine: &Machine) -> Result<Vec<PathBuf>> {
    let mut shares = vec![env::current_dir()?];
    for share in &machine.shares {
        let found = share
            .canonicalize()
            .with_context(|| format!("cannot share {}", share.display()))?;
        ensure!(
            found.is_dir(),
            "cannot share {}: it is not a directory",
            share.display()
        );
        shares.push(found);
    }
    shares.sort();
    shares.dedup_by(|later, earlier| later.starts_with(earlier));
    for share in &shares {
        ensure!(
            !RESERVED.iter().any(|own| Path::new(own).starts_with(share)),
            "cannot show {} in the guest, where it would hide the guest's own files",
            share.display()
        );
    }
    Ok(shares)
}

/// A path as the value of a QEMU option.
fn escape(path: &Path) -> Result<String> {
    let text = path
        .to_str()
        .with_context(|| format!("QEMU needs a UTF-8 path, not {path:?}"))?;
    Ok(text.replace(',', ",,"))
}
