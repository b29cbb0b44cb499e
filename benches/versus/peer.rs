//! Builds the C in peer/ against libmlx5 and loads it, so that one meter and one card serve all.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering;
use std::{env, fs, mem};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::card::{Card, Queue, Queues};
use crate::loops::program::Setup;
use crate::meter::Meter;
use crate::stand_in::{StandIn, Transport};
use crate::workload::{Arguments, Fixture, Poster, Shape};

const ADVICE: &str = "install rdma-core with its headers (on Debian: libibverbs-dev and \
    ibverbs-providers), or name an installation with `-- --prefix DIR`";

/// It mirrors `enum mode` in peer.h.
#[repr(C)]
enum Mode {
    Fastest,
    Locked,
}

/// It mirrors `struct null_device`.
#[repr(C)]
struct NullDevice {
    cqs: [Queue; 1024],
    qps: [Queue; 1024],
    srqs: [Queue; 1024],
}

type Open = unsafe extern "C" fn(Mode, *const c_char, &Shape, &Arguments) -> *const Arguments;
type Loop = unsafe extern "C" fn();

pub struct Peer {
    /// The address of the library's handle. It is never closed.
    library: usize,
    sysfs: CString,
    /// The name of libmlx5's file, which ends in rdma-core's version.
    pub version: String,
    _directory: TempDir,
}

impl Peer {
    /// # Safety
    /// No other thread runs, since this edits the environment.
    pub unsafe fn load(prefix: Option<&Path>) -> Result<Self> {
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"MLX5_")) {
            // SAFETY: no other thread runs, so none reads the environment.
            unsafe { env::remove_var(name) };
        }
        let prefix = (prefix.map(|it| it.canonicalize().context(it.display().to_string())))
            .transpose()
            .context("cannot use the prefix")?;
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let path = c_path(&build(directory.path(), prefix.as_deref())?)?;
        // Deep binding sends libibverbs's system calls, and no others, to the null device.
        // SAFETY: the library is the one just built.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_DEEPBIND) };
        if library.is_null() {
            // SAFETY: a failure leaves a message.
            let reason = unsafe { CStr::from_ptr(libc::dlerror()) };
            anyhow::bail!("cannot load libmlx5: {reason:?}; {ADVICE}");
        }
        let mut peer = Self {
            library: library.expose_provenance(),
            sysfs: c_path(&write_sysfs(directory.path())?)?,
            version: String::new(),
            _directory: directory,
        };
        let file = peer.libmlx5_file()?;
        if let Some(prefix) = prefix.filter(|prefix| !file.starts_with(prefix)) {
            bail!("there is no libmlx5 in {}/lib", prefix.display());
        }
        peer.version = file.file_name().unwrap_or_default().display().to_string();
        Ok(peer)
    }

    pub fn symbol(&self, name: &str) -> Result<*mut c_void> {
        let library = std::ptr::with_exposed_provenance_mut(self.library);
        // SAFETY: the handle is open.
        let symbol = unsafe { libc::dlsym(library, CString::new(name)?.as_ptr()) };
        ensure!(!symbol.is_null(), "peer/ has no {name}");
        Ok(symbol)
    }

    pub fn function(&self, name: &str) -> Result<Loop> {
        // SAFETY: every name that is passed here is that of a `void (void)`.
        Ok(unsafe { mem::transmute::<*mut c_void, Loop>(self.symbol(name)?) })
    }

    fn libmlx5_file(&self) -> Result<PathBuf> {
        // SAFETY: zero is a valid `Dl_info`, and a success fills in the name.
        let name = unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            ensure!(libc::dladdr(self.symbol("mlx5dv_init_obj")?, &mut info) != 0);
            CStr::from_ptr(info.dli_fname)
        };
        Ok(Path::new(std::ffi::OsStr::from_bytes(name.to_bytes())).canonicalize()?)
    }

    /// The C side has one set of queues, hence `&mut`.
    pub fn fixture(&mut self, shape: &Shape) -> Result<Box<dyn Fixture + '_>> {
        let mode = if shape.shared_sender {
            Mode::Locked
        } else {
            Mode::Fastest
        };
        // SAFETY: the types mirror the C ones, and the C side changes no queue until it is closed.
        let (arguments, device) = unsafe {
            let open = mem::transmute::<*mut c_void, Open>(self.symbol("peer_open")?);
            let arguments = open(mode, self.sysfs.as_ptr(), shape, &Arguments::new(shape));
            (
                &*arguments,
                &*self.symbol("null_device")?.cast::<NullDevice>(),
            )
        };
        let is_live = |queue: &Queue| queue.live != 0;
        let queues = Queues {
            cq: device.cqs[0],
            srq: Some(device.srqs[0]).filter(is_live),
            qps: device.qps.iter().copied().take_while(is_live).collect(),
        };
        Ok(Box::new(Theirs {
            peer: self,
            card: Card::new(queues, shape, arguments, 1, false),
            arguments,
            close: self.function("peer_close")?,
        }))
    }

    /// Opens the program of peer/program.c, whose turn is the `TURN` of that name. `setup` mirrors
    /// `struct setup`.
    pub fn program(&mut self, setup: &Setup, name: &str) -> Result<Program<'_>> {
        type Open = unsafe extern "C" fn(*const c_char, &Setup);
        let (open, turn) = (
            self.symbol("program_open")?,
            self.symbol(&format!("turn_{name}"))?,
        );
        let close = self.function("program_close")?;
        // SAFETY: the types mirror the C ones, and `&mut self` shows that no other queues are open.
        let turn = unsafe {
            mem::transmute::<*mut c_void, Open>(open)(self.sysfs.as_ptr(), setup);
            mem::transmute::<*mut c_void, Turn>(turn)
        };
        Ok(Program {
            peer: self,
            turn,
            close,
        })
    }
}

type Turn = unsafe extern "C" fn() -> u64;

/// libmlx5's side of a whole loop.
pub struct Program<'a> {
    peer: &'a Peer,
    turn: Turn,
    close: Loop,
}

impl Program<'_> {
    pub fn stand_in(&self, transport: Transport) -> Result<StandIn> {
        // SAFETY: the type mirrors the C one, which changes only when queues are made or destroyed.
        let device = unsafe { &*self.peer.symbol("null_device")?.cast::<NullDevice>() };
        let live = |all: &[Queue]| {
            all.iter()
                .copied()
                .take_while(|it| it.live != 0)
                .collect::<Vec<_>>()
        };
        let srq = live(&device.srqs).pop();
        Ok(StandIn::new(
            transport,
            live(&device.cqs),
            live(&device.qps),
            srq,
        ))
    }

    /// Gives the program's sum so far.
    pub fn turn(&mut self) -> u64 {
        // SAFETY: the queues are open, and the row gives its turn the set-up that it needs.
        unsafe { (self.turn)() }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the queues are open, and no turn is running.
        unsafe { (self.close)() }
    }
}

fn c_path(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn build(directory: &Path, prefix: Option<&Path>) -> Result<PathBuf> {
    let library = directory.join("peer.so");
    let sources = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/versus/peer"));
    let mut files =
        (fs::read_dir(sources)?.map(|entry| Ok(entry?.path()))).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|it| it == "c"));
    files.sort();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-O2", "-Wall", "-Wfatal-errors", "-shared", "-fPIC", "-o"])
        .arg(&library)
        .args(files);
    if let Some(prefix) = prefix {
        let libraries = prefix.join("lib");
        cc.arg("-I").arg(prefix.join("include"));
        cc.arg("-L").arg(&libraries);
        cc.args(["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker"]);
        cc.arg(&libraries);
    }
    // Nothing calls libmlx5 by name, but it must be loaded for its version to be found.
    cc.arg("-Wl,--no-as-needed");
    let output =
        (cc.args(["-libverbs", "-lmlx5"]).output()).context("cannot run the C compiler")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first_error = complaint.lines().find(|line| line.contains("error"));
    ensure!(
        output.status.success(),
        "found no usable libmlx5: {ADVICE}. The C compiler said: {}",
        first_error.unwrap_or(&complaint)
    );
    Ok(library)
}

/// What libibverbs reads to find the null device.
fn write_sysfs(directory: &Path) -> Result<PathBuf> {
    const CONNECTX_5: &str = "pci:v000015B3d00001017sv000015B3sd00000007bc02sc07i00";
    let root = directory.join("sys");
    for (file, line) in [
        ("infiniband_verbs/abi_version", "6"),
        ("infiniband_verbs/uverbs0/abi_version", "1"),
        ("infiniband_verbs/uverbs0/ibdev", "null_0"),
        ("infiniband_verbs/uverbs0/dev", "1:3"),
        ("infiniband/null_0/node_type", "1: CA"),
        ("infiniband/null_0/device/modalias", CONNECTX_5),
    ] {
        let path = root.join("class").join(file);
        fs::create_dir_all(path.parent().context("a directory")?)?;
        fs::write(path, format!("{line}\n"))?;
    }
    Ok(root)
}

struct Theirs<'a> {
    peer: &'a Peer,
    card: Card,
    arguments: &'a Arguments,
    close: Loop,
}

impl Fixture for Theirs<'_> {
    fn run(&mut self, name: &str, meter: Meter) -> Result<u64> {
        let run = (self.peer).function(&format!("libmlx5_{name}"))?;
        // SAFETY: the queues are open, and the row gives its loops the shape that they need.
        Ok(meter.read(&mut || unsafe { run() }))
    }

    fn posters(&mut self) -> Result<[Poster<'_>; 2]> {
        let run = self.peer.function("libmlx5_send_shared")?;
        // SAFETY: the queues are open, and this shape's QP has its locks.
        Ok([run; 2].map(|run| Box::new(move || unsafe { run() }) as Poster))
    }

    fn card(&mut self) -> &mut Card {
        &mut self.card
    }

    fn sum(&self) -> u64 {
        self.arguments.sum.load(Ordering::Relaxed)
    }
}

impl Drop for Theirs<'_> {
    fn drop(&mut self) {
        // SAFETY: the queues are open, and no loop is running.
        unsafe { (self.close)() }
    }
}
