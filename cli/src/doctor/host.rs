//! What the machine offers, whatever its cards.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::Pid;

use super::{Finding, Verdict};

/// A machine, seen through the files below its root.
pub(super) struct Host(PathBuf);

impl Host {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.to_owned())
    }

    fn has(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.join(path)).unwrap_or_default()
    }

    /// The first word after `key` in a file of `key: value` lines.
    fn field(&self, path: &str, key: &str) -> Option<String> {
        self.read(path).lines().find_map(|line| {
            Some(
                line.strip_prefix(key)?
                    .split_whitespace()
                    .next()?
                    .to_owned(),
            )
        })
    }

    fn names(&self, directory: &str, prefix: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(directory))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        names
    }

    fn is_container(&self) -> bool {
        [
            ".dockerenv",
            "run/.containerenv",
            "run/systemd/container",
            "run/secrets/kubernetes.io",
        ]
        .iter()
        .any(|path| self.has(path))
    }

    /// Each is known by what it registers, which also holds when it is built into the kernel.
    pub(super) fn modules(&self) -> Vec<Finding> {
        let place = if self.is_container() {
            " on the container's host"
        } else {
            ""
        };
        let modules = [
            ("mlx5_core", "sys/bus/pci/drivers/mlx5_core", None),
            ("mlx5_ib", "sys/bus/auxiliary/drivers/mlx5_ib.rdma", None),
            ("ib_uverbs", "sys/class/infiniband_verbs", None),
            (
                "rdma_ucm",
                "sys/class/misc/rdma_cm",
                Some("connecting by IP address"),
            ),
        ];
        let judge = |(module, sign, only_for): (&str, &str, Option<&str>)| {
            let fix = format!(
                "run `modprobe {module}`{place}, and list it in /etc/modules-load.d/rdma.conf"
            );
            match only_for {
                _ if self.has(sign) => Finding::ok("modules", format!("{module} is loaded")),
                Some(use_) => Finding::warn(
                    "modules",
                    format!("{module} is not loaded, and {use_} needs it"),
                    fix,
                ),
                None => Finding::fail("modules", format!("{module} is not loaded"), fix),
            }
        };
        modules.map(judge).into()
    }

    pub(super) fn nodes(&self) -> Vec<Finding> {
        let names = self.names("sys/class/infiniband_verbs", "uverbs");
        if names.is_empty() {
            let detail = "the kernel offers no /dev/infiniband/uverbs node";
            return vec![Finding::fail(
                "nodes",
                detail,
                "load the modules, then look in `dmesg` for mlx5 errors",
            )];
        }
        let mut findings: Vec<_> = names.iter().map(|name| self.node(name)).collect();
        // A container is usually given only some of the host's cards.
        if findings.iter().any(|it| it.result == Verdict::Ok) {
            let failures = findings.iter_mut().filter(|it| it.result == Verdict::Fail);
            failures.for_each(|it| it.result = Verdict::Warn);
        }
        findings.extend(
            self.has("sys/class/misc/rdma_cm")
                .then(|| self.node("rdma_cm")),
        );
        findings
    }

    fn node(&self, name: &str) -> Finding {
        let node = format!("/dev/infiniband/{name}");
        let Err(error) = fs::File::options()
            .read(true)
            .write(true)
            .open(self.0.join(&node[1..]))
        else {
            return Finding::ok("nodes", format!("{node} opens"));
        };
        // A container's device cgroup refuses with EPERM, where a file's mode gives EACCES.
        let by_mode = error.raw_os_error() == Some(nix::libc::EACCES);
        let fix = match error.kind() {
            _ if by_mode => format!("run `chmod 666 {node}`, or install rdma-core's udev rules"),
            _ if self.is_container() => {
                format!("start the container with `--device {node}`, or use an RDMA device plugin")
            }
            ErrorKind::NotFound => {
                format!("run `udevadm trigger`; in a container, pass `--device {node}`")
            }
            _ => "check `rdma system` for the network namespace, and the cgroup's device list"
                .to_owned(),
        };
        let finding = if name == "rdma_cm" {
            Finding::warn
        } else {
            Finding::fail
        };
        finding("nodes", format!("{node}: {error}"), fix)
    }

    /// The kernel honours `CAP_IPC_LOCK` only in the initial user namespace.
    pub(super) fn can_lock_any_memory(&self) -> bool {
        const CAP_IPC_LOCK: u64 = 1 << 14;
        let effective = self
            .field("proc/self/status", "CapEff:")
            .and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        let initial =
            self.read("proc/self/uid_map")
                .split_whitespace()
                .eq(["0", "0", "4294967295"]);
        initial && effective.is_some_and(|bits| bits & CAP_IPC_LOCK != 0)
    }

    pub(super) fn huge_pages(&self) -> Finding {
        let number = |key| {
            self.field("proc/meminfo", key)
                .and_then(|text| text.parse::<u64>().ok())
                .unwrap_or(0)
        };
        match number("HugePages_Free:") {
            0 => Finding::warn(
                "huge-pages",
                "none is free, so pools cannot ask for them",
                "run `sysctl vm.nr_hugepages=512`; large pools then miss the card's address cache less",
            ),
            free => Finding::ok(
                "huge-pages",
                format!(
                    "{free} of {} are free",
                    HumanBytes(number("Hugepagesize:") * 1024)
                ),
            ),
        }
    }

    pub(super) fn numa(&self, card: &str, node: Option<u32>, allowed_cpus: &[usize]) -> Finding {
        let nodes = self.names("sys/devices/system/node", "node").len();
        let Some(node) = node.filter(|_| nodes > 1) else {
            return match nodes {
                0 | 1 => Finding::ok("numa", format!("{card}: the machine has one NUMA node")),
                _ => Finding::warn(
                    "numa",
                    format!(
                        "{card}: the firmware does not say which of {nodes} NUMA nodes it is on"
                    ),
                    "update the BIOS, or write the node to the card's `numa_node` file in /sys/bus/pci/devices",
                ),
            };
        };
        let is_near =
            |cpu: &usize| self.has(&format!("sys/devices/system/node/node{node}/cpu{cpu}"));
        match allowed_cpus.iter().filter(|cpu| !is_near(cpu)).count() {
            0 => Finding::ok(
                "numa",
                format!("{card}: this process runs on the card's NUMA node, {node}"),
            ),
            far => Finding::warn(
                "numa",
                format!(
                    "{card}: it is on NUMA node {node}, and {far} of this process's CPUs are not"
                ),
                format!("start the program with `numactl --cpunodebind={node} --membind={node}`"),
            ),
        }
    }
}

pub(super) fn allowed_cpus() -> nix::Result<Vec<usize>> {
    let set = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .collect())
}

pub(super) fn memlock_limit() -> nix::Result<u64> {
    Ok(getrlimit(Resource::RLIMIT_MEMLOCK)?.0)
}

pub(super) fn memlock(limit: u64, exempt: bool) -> Finding {
    const TOO_LITTLE_FOR_RINGS: u64 = 1 << 20;
    const FIX: &str = "run `ulimit -l unlimited`; make it last with `memlock` in /etc/security/limits.conf, systemd's \
                       `LimitMEMLOCK=infinity` or docker's `--ulimit memlock=-1`";
    let detail = format!(
        "rings and buffers together may pin only {}",
        HumanBytes(limit)
    );
    match limit {
        RLIM_INFINITY => Finding::ok("memlock", "unlimited"),
        _ if exempt => Finding::ok(
            "memlock",
            format!("{}, but this process has CAP_IPC_LOCK", HumanBytes(limit)),
        ),
        ..TOO_LITTLE_FOR_RINGS => Finding::fail("memlock", detail, FIX),
        _ => Finding::warn("memlock", detail, FIX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine with just these files.
    fn machine(files: &[(&str, &str)]) -> (tempfile::TempDir, Host) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let host = Host::new(root.path());
        (root, host)
    }

    #[track_caller]
    fn assert_finding(finding: &Finding, result: Verdict, fix: &str) {
        assert!(
            finding.result == result && finding.fix.as_deref().unwrap_or("").contains(fix),
            "{finding:?}"
        );
    }

    #[test]
    fn a_missing_module_is_named_and_rdma_ucm_is_optional() {
        let (_root, host) = machine(&[
            ("sys/bus/pci/drivers/mlx5_core/bind", ""),
            ("sys/class/infiniband_verbs/abi_version", "6"),
        ]);
        let [core, ib, uverbs, cm] = &host.modules()[..] else {
            panic!("four modules")
        };
        assert_eq!((core.result, uverbs.result), (Verdict::Ok, Verdict::Ok));
        assert_finding(ib, Verdict::Fail, "modprobe mlx5_ib");
        assert_finding(cm, Verdict::Warn, "modprobe rdma_ucm");
    }

    #[test]
    fn a_missing_node_has_another_fix_in_a_container() {
        let known = ("sys/class/infiniband_verbs/uverbs3/dev", "231:195");
        assert_finding(&machine(&[known]).1.nodes()[0], Verdict::Fail, "udevadm");
        let (_root, container) = machine(&[known, (".dockerenv", "")]);
        assert_finding(
            &container.nodes()[0],
            Verdict::Fail,
            "container with `--device /dev/infiniband/uverbs3`",
        );
        let (_root, sound) = machine(&[known, ("dev/infiniband/uverbs3", "")]);
        assert_eq!(sound.nodes()[0].result, Verdict::Ok);
    }

    #[test]
    fn memlock_is_judged_by_its_size_unless_the_process_is_exempt() {
        assert_finding(&memlock(64 << 10, false), Verdict::Fail, "ulimit -l");
        assert_finding(&memlock(8 << 20, false), Verdict::Warn, "ulimit -l");
        assert_eq!(
            [
                memlock(64 << 10, true).result,
                memlock(RLIM_INFINITY, false).result
            ],
            [Verdict::Ok; 2]
        );
        let root = ("proc/self/status", "CapEff:\t000001ffffffffff\n");
        assert!(
            machine(&[root, ("proc/self/uid_map", " 0 0 4294967295\n")])
                .1
                .can_lock_any_memory()
        );
        assert!(
            !machine(&[root, ("proc/self/uid_map", " 0 1000 1\n")])
                .1
                .can_lock_any_memory()
        );
    }

    #[test]
    fn huge_pages_count_only_when_free() {
        let (_root, host) = machine(&[(
            "proc/meminfo",
            "HugePages_Total: 8\nHugePages_Free: 0\nHugepagesize: 2048 kB\n",
        )]);
        assert_finding(&host.huge_pages(), Verdict::Warn, "vm.nr_hugepages");
        let (_root, host) =
            machine(&[("proc/meminfo", "HugePages_Free: 5\nHugepagesize: 2048 kB\n")]);
        assert_eq!(host.huge_pages().detail, "5 of 2.00 MiB are free");
    }

    #[test]
    fn cpus_far_from_the_card_are_a_finding() {
        let (_root, host) = machine(&[
            ("sys/devices/system/node/node0/cpu0", ""),
            ("sys/devices/system/node/node1/cpu1", ""),
        ]);
        assert_eq!(host.numa("mlx5_0", Some(1), &[1]).result, Verdict::Ok);
        assert_finding(
            &host.numa("mlx5_0", Some(1), &[0, 1]),
            Verdict::Warn,
            "--cpunodebind=1",
        );
        assert_finding(&host.numa("mlx5_0", None, &[0]), Verdict::Warn, "numa_node");
    }
}
