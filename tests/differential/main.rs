//! Sends the same commands, good and bad, to the embedded face and to Linux 6.12 driving the same
//! software card, and requires the same answers. `cargo xtask vm-test differential` runs it.
//!
//! `MLX5_TEST_SUBJECT` keeps only the subjects whose names contain it, and
//! `MLX5_TEST_STRIDE=N` only every Nth of the altered values.

mod abi;
mod cm;
mod command;
mod qp;
mod session;
mod subjects;
mod tolerated;
mod variation;

use std::path::{Path, PathBuf};
use std::{env, fs};

use memmap2::MmapMut;
use mlx5_sim::{Card, Fabric, Profile, embedded};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::mman::{ProtFlags, mprotect};

use command::{Command, Node, Transport, address, little_endian};
use session::{Session, place};
use subjects::{Effect, Subject};
use variation::Variation;

/// An errno, or the answered command and its witness.
type Outcome = Result<Vec<Command>, Errno>;

/// The two sides, and the memory that they are both given.
struct Bench {
    node: PathBuf,
    card: Card,
    ethernet: bool,
    transport: Transport,
    arena: MmapMut,
    stride: usize,
}

impl Bench {
    fn new(device: &str, transport: Transport) -> anyhow::Result<Self> {
        let sysfs = PathBuf::from("/sys/class/infiniband").join(device);
        let ethernet = fs::read_to_string(sysfs.join("ports/1/link_layer"))?.trim() == "Ethernet";
        let uverbs = fs::read_dir(sysfs.join("device/infiniband_verbs"))?
            .next()
            .expect("a uverbs node")?;
        let profile = if ethernet {
            Profile::roce().tag_matching(true)
        } else {
            Profile::infiniband()
        };
        Ok(Self {
            node: PathBuf::from("/dev/infiniband").join(uverbs.file_name()),
            card: Fabric::new().add_card(profile),
            ethernet,
            transport,
            arena: arena()?,
            stride: env::var("MLX5_TEST_STRIDE").map_or(Ok(1), |stride| stride.parse())?,
        })
    }

    /// The kernel's session, then the embedded face's.
    fn open(&self) -> [Session; 2] {
        let kernel = |path: &Path| {
            fs::File::options()
                .read(true)
                .write(true)
                .open(path)
                .map(Node::Kernel)
        };
        let nodes = [
            (
                kernel(&self.node),
                kernel(Path::new("/dev/infiniband/rdma_cm")),
            ),
            (
                embedded::open_uverbs(&self.card).map(Node::Embedded),
                embedded::open_rdma_cm(self.card.fabric()).map(Node::Embedded),
            ),
        ];
        nodes.map(|(uverbs, cm)| {
            let cm = cm.expect("rdma_cm opens");
            fcntl(cm.fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).expect("a descriptor");
            Session {
                uverbs: uverbs.expect("uverbs opens"),
                cm,
                transport: self.transport,
                ethernet: self.ethernet,
                arena: address(self.arena.as_ptr()),
                made: Default::default(),
            }
        })
    }

    fn reopen(&self, old: [Session; 2]) -> [Session; 2] {
        drop(old);
        self.open()
    }

    /// Returns how many variations were compared, and a line for each difference.
    fn compare(&self, subject: &Subject) -> (usize, Vec<String>) {
        let mut sessions = self.open();
        let mut variations = Variation::all(&(subject.command)(&mut sessions[0]));
        let mut values = 0;
        variations.retain(|variation| {
            let name = variation.to_string();
            let is_value = matches!(variation, Variation::Set { .. } | Variation::Toggle { .. });
            values += usize::from(is_value);
            (subject.focus.is_empty() || subject.focus.iter().any(|word| name.contains(word)))
                && (!is_value || values.is_multiple_of(self.stride))
                && !tolerated::is_fatal(&subject.name, &name)
        });
        let mut report = Vec::new();
        for variation in &variations {
            let [kernel, embedded] = sessions
                .each_mut()
                .map(|session| attempt(subject, variation, session));
            for difference in differences(&kernel, &embedded) {
                let line = format!(
                    "{:?} {} {variation}: {difference}",
                    self.transport, subject.name
                );
                report.extend((!tolerated::covers(&line)).then_some(line));
            }
            if kernel.is_ok() != embedded.is_ok() {
                sessions = self.reopen(sessions);
            } else if kernel.is_ok() || matches!(variation, Variation::Repeated) {
                match subject.effect {
                    Effect::Harmless => {}
                    Effect::MovesQp => sessions.iter_mut().for_each(Session::destroy_qp),
                    Effect::Lasting => sessions = self.reopen(sessions),
                }
            }
        }
        (variations.len(), report)
    }
}

/// Memory that ends in a page that cannot be pinned, so that an oversized ring is always refused.
#[allow(unsafe_code)]
fn arena() -> anyhow::Result<MmapMut> {
    let mut arena = MmapMut::map_anon(place::END as usize + 4096)?;
    let guard = std::ptr::NonNull::from(&mut arena[place::END as usize..]);
    // SAFETY: only the arena's address is ever used.
    unsafe { mprotect(guard.cast(), guard.len(), ProtFlags::PROT_NONE) }?;
    Ok(arena)
}

fn attempt(subject: &Subject, variation: &Variation, session: &mut Session) -> Outcome {
    let command = variation.apply((subject.command)(session));
    if matches!(variation, Variation::Repeated) {
        let _ = session.try_send(command.clone());
    }
    let mut answered = vec![session.try_send(command)?];
    if let Some(witness) = &subject.witness {
        let witness = witness(session);
        answered.push(session.send(witness));
    }
    Ok(answered)
}

fn differences(kernel: &Outcome, embedded: &Outcome) -> Vec<String> {
    let verdict = |outcome: &Outcome| {
        outcome
            .as_ref()
            .err()
            .map_or("success".into(), |errno| format!("{errno:?}"))
    };
    let show = |bytes: &[u8]| match bytes.len() {
        ..=8 => format!("{:#x}", little_endian(bytes)),
        _ => format!("{bytes:02x?}"),
    };
    match (kernel, embedded) {
        (Ok(kernel), Ok(embedded)) => (kernel.iter().flat_map(Command::answers))
            .zip(embedded.iter().flat_map(Command::answers))
            .filter(|&((name, theirs), (_, ours))| theirs != ours && !tolerated::is_identity(name))
            .map(|((name, theirs), (_, ours))| {
                format!(
                    "{name} is {} from the kernel, {} embedded; they differ in {:#x}",
                    show(theirs),
                    show(ours),
                    little_endian(theirs) ^ little_endian(ours)
                )
            })
            .collect(),
        (Err(kernel), Err(embedded)) if kernel == embedded => Vec::new(),
        _ => vec![format!(
            "{} from the kernel, {} embedded",
            verdict(kernel),
            verdict(embedded)
        )],
    }
}

fn compare_all(transport: Transport, subjects: fn(bool) -> Vec<Subject>) -> anyhow::Result<()> {
    let (Ok(device), Ok("6.12")) = (
        env::var("MLX5_TEST_DEVICE"),
        env::var("MLX5_VM_KERNEL").as_deref(),
    ) else {
        eprintln!(
            "skipped: it needs Linux 6.12 on the software card; run `cargo xtask vm-test differential`"
        );
        return Ok(());
    };
    let bench = Bench::new(&device, transport)?;
    let wanted = env::var("MLX5_TEST_SUBJECT").unwrap_or_default();
    let (mut compared, mut different) = (0, 0);
    for subject in subjects(bench.ethernet)
        .iter()
        .filter(|subject| subject.name.contains(&wanted))
    {
        let (count, report) = bench.compare(subject);
        report.iter().for_each(|line| println!("{line}"));
        compared += count;
        different += report.len();
    }
    println!("{compared} commands compared by {transport:?}");
    assert_eq!(different, 0, "differences");
    Ok(())
}

#[test]
fn by_ioctl() -> anyhow::Result<()> {
    compare_all(Transport::Ioctl, subjects::uverbs)
}

#[test]
fn by_write() -> anyhow::Result<()> {
    compare_all(Transport::Write, subjects::uverbs)
}

#[test]
fn rdma_cm() -> anyhow::Result<()> {
    compare_all(Transport::Write, subjects::rdma_cm)
}
