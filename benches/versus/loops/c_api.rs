//! Programs in C on both sides. Ours, c_api/program.c, is linked with the C API's static library
//! by the C compiler, so nothing is optimised across the two languages.

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, mem, ptr};

use anyhow::{Context, Result, anyhow, ensure};

use super::Loop;
use super::Set::Other;
use super::program::{Setup, theirs};
use super::traffic::Traffic::{self, Echoes, Messages, Requests, WriteRuns};
use super::{echo, frames, sends};
use crate::card::{Queue, opcode};
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport};

const ECHOING: Setup = Setup::receiving(64).qps(8).depth(128);

/// Both sides name their turn alike.
macro_rules! row {
    ($name:literal, $setup:expr, $traffic:expr, $turn:literal) => {
        Loop::new($name, Other)
            .ours(|probe| ours(probe, &$setup, $traffic, $turn))
            .libmlx5(|probe, peer| theirs(probe, peer, &$setup, $traffic, $turn))
    };
}

#[rustfmt::skip]
pub const ROWS: &[Loop] = &[
    row!("c_echo", echo::LEAN, Echoes, "echo_lean"),
    row!("c_echo_own", ECHOING, Echoes, "echo_own"),
    row!("c_write_run_x16", sends::BLOCKS, WriteRuns, "write_run"),
    row!("c_frames", frames::RECEIVING, Messages, "frames_recv"),
    row!("c_frames_send", frames::SENDING, Requests(opcode::SEND), "frames_send"),
];

fn run(command: &mut Command) -> Result<()> {
    let status = (command.status()).with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(())
}

/// Gives the address of the loaded program's handle. It is a shared object only so that the meter
/// can call it: the library's symbols stay inside, and calls to them are direct.
fn build_and_load() -> Result<usize> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let target = scratch.parent().context("no target directory")?;
    run(Command::new(env!("CARGO"))
        .current_dir(root)
        .args(["rustc", "--quiet", "--release", "--crate-type=staticlib"])
        .args(["--package=mlx5-direct-capi", "--target-dir"])
        .arg(target))?;
    let program = tempfile::NamedTempFile::new_in(scratch)?.into_temp_path();
    run(Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .current_dir(root)
        .args(["-O2", "-Wall", "-shared", "-fPIC", "-Icapi/include"])
        .arg("benches/versus/c_api/program.c")
        .arg(target.join("release/libmlx5_direct_capi.a"))
        .args(["-Wl,--exclude-libs,ALL,--gc-sections,-z,defs", "-lm", "-o"])
        .arg(&program))?;
    // It stays, for `--profile` to disassemble.
    let path = scratch.join("c_api.so");
    program.persist(&path)?;
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the library is the one just built.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    ensure!(!library.is_null(), "cannot load {}", path.display());
    Ok(library.expose_provenance())
}

fn symbol(name: &str) -> Result<*mut c_void> {
    static LIBRARY: OnceLock<Result<usize>> = OnceLock::new();
    let library =
        (LIBRARY.get_or_init(build_and_load).as_ref()).map_err(|error| anyhow!("{error:#}"))?;
    let library = ptr::with_exposed_provenance_mut(*library);
    // SAFETY: the handle is never closed.
    let symbol = unsafe { libc::dlsym(library, CString::new(name)?.as_ptr()) };
    ensure!(!symbol.is_null(), "c_api/program.c has no {name}");
    Ok(symbol)
}

/// The header's `MLX5D_QUEUES_*`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Kind {
    Cq,
    Qp,
    Srq,
}

fn queues(kind: Kind) -> Result<Vec<Queue>> {
    type Find = extern "C" fn(Kind, usize, &mut [usize; 4], &mut [u32; 5]) -> bool;
    // SAFETY: that is the C function's type.
    let find = unsafe { mem::transmute::<*mut c_void, Find>(symbol("program_queue")?) };
    let queue = |index| {
        let (mut addresses, mut numbers) = ([0; 4], [0; 5]);
        find(kind, index, &mut addresses, &mut numbers).then(|| {
            let [ring, send_ring, record, uar] = addresses;
            let [entries, stride, send_blocks, number, user_index] = numbers;
            Queue {
                ring,
                send_ring,
                record,
                uar,
                entries,
                stride,
                send_blocks,
                number,
                user_index,
                live: 1,
            }
        })
    };
    Ok((0..).map_while(queue).collect())
}

fn ours(probe: &mut Probe, setup: &Setup, traffic: Traffic, name: &str) -> Result<()> {
    type Open = extern "C" fn(bool, u32, u32, u32, u32);
    // SAFETY: those are the C functions' types. Rows run one at a time, so the program is ours.
    let (open, turn, close) = unsafe {
        (
            mem::transmute::<*mut c_void, Open>(symbol("program_open")?),
            mem::transmute::<*mut c_void, extern "C" fn() -> u64>(symbol(&format!("turn_{name}"))?),
            mem::transmute::<*mut c_void, extern "C" fn()>(symbol("program_close")?),
        )
    };
    let is_raw = setup.transport == Transport::RawPacket;
    open(
        is_raw,
        setup.receives as u32,
        setup.qps,
        setup.depth,
        setup.len,
    );
    let srq = queues(Kind::Srq)?.pop();
    let card = StandIn::new(setup.transport, queues(Kind::Cq)?, queues(Kind::Qp)?, srq);
    let outcome = traffic.play(probe, setup, card, &mut || turn());
    close();
    outcome
}
