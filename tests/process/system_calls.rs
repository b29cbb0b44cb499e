//! Counts the system calls of a thread that sleeps, by tracing it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr, thread};

use anyhow::{Result, ensure};
use mlx5_direct::Device;
use mlx5_direct::cm::{self, Connection, Listener, Options};
use mlx5_direct::sim::{Fabric, Profile};
use nix::errno::Errno;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, alarm, fork, getppid};
use tokio::runtime::Builder;

use crate::alone;
use crate::harness::{Outcome, PATIENCE, skip};

const WAITS: usize = 12;
/// The exit status of a child that cannot be traced.
const NO_PTRACE: i32 = 2;
/// Nothing else in the child makes this call, so it marks the start and the end of each wait.
const MARK: libc::c_long = libc::SYS_getppid;
const SLEEPS: &[libc::c_long] = &[
    libc::SYS_ppoll,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];
/// None of these opens a descriptor.
const OTHERS: &[libc::c_long] = &[libc::SYS_read, libc::SYS_write, libc::SYS_futex];

/// Has `wait` take messages, each of which another thread sends a moment after the wait has begun.
fn serve(wait: fn(&mut Connection, &dyn Fn())) -> Outcome {
    let fabric = Fabric::new();
    let [near, far] = [(); 2].map(|()| fabric.add_card(Profile::roce()));
    // No round of probes falls among the waits.
    let options = |card| {
        let pd = Device::open_sim(card)?.create_pd()?;
        anyhow::Ok(Options::on(&pd).peer_timeout(Some(Duration::from_secs(3600))))
    };
    let (ours, theirs) = (options(&near)?, options(&far)?);
    let mut listener = Listener::bind_with((near.ipv4(), 0), &ours)?;
    let mut client = cm::Route::resolve(listener.local_addr(), &theirs)?.prepare(&theirs)?;
    client.start()?;
    let mut server = listener.request()?.prepare(&ours)?;
    server.start()?;
    client.establish()?;
    server.establish()?;
    let mut pool = server.pd().create_pool(WAITS, 64)?;
    server.receiver().fill(0, &mut pool)?;

    let marks = AtomicUsize::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            for sent in 0..WAITS {
                while marks.load(SeqCst) <= 2 * sent {
                    thread::sleep(Duration::from_millis(1));
                }
                thread::sleep(Duration::from_millis(10));
                client.sender().send_inline(0, b"wake up").unwrap();
            }
        });
        let commands = fabric.command_count();
        wait(&mut server, &|| _ = (getppid(), marks.fetch_add(1, SeqCst)));
        // On a real card each would be a system call too.
        ensure!(fabric.command_count() == commands);
        Ok(())
    })
}

/// The calls of a child's main thread, or `None` where there is no `ptrace`.
fn trace(body: impl FnOnce() -> Outcome) -> Result<Option<Vec<libc::c_long>>> {
    let ptrace = |request, child: Pid, address: usize, data: usize| {
        // SAFETY: the one request here that writes memory is given its buffer's address and size.
        Errno::result(unsafe { libc::ptrace(request, child.as_raw(), address, data) })
    };
    // SAFETY: the C library keeps its allocator usable in a child, and no other test is running.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        alarm::set(2 * PATIENCE.as_secs() as u32);
        let status = match ptrace(libc::PTRACE_TRACEME, Pid::from_raw(0), 0, 0) {
            Err(Errno::ENOSYS) => NO_PTRACE,
            traced => {
                let run = || traced.and_then(|_| raise(Signal::SIGSTOP)).is_ok() && body().is_ok();
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
                i32::from(!matches!(outcome, Ok(true)))
            }
        };
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(status) }
    };
    let mut calls = Vec::new();
    loop {
        let signal = match waitpid(child, None)? {
            WaitStatus::Exited(_, 0) => return Ok(Some(calls)),
            WaitStatus::Exited(_, NO_PTRACE) => return Ok(None),
            WaitStatus::Stopped(_, Signal::SIGSTOP) => {
                let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
                ptrace(libc::PTRACE_SETOPTIONS, child, 0, options as usize)?;
                0
            }
            WaitStatus::Stopped(_, signal) => signal as usize,
            WaitStatus::PtraceSyscall(_) => {
                // SAFETY: it is plain numbers, for which zero is valid.
                let mut info: libc::ptrace_syscall_info = unsafe { mem::zeroed() };
                let (size, address) = (size_of_val(&info), ptr::from_mut(&mut info));
                ptrace(
                    libc::PTRACE_GET_SYSCALL_INFO,
                    child,
                    size,
                    address.expose_provenance(),
                )?;
                if info.op == libc::PTRACE_SYSCALL_INFO_ENTRY {
                    // SAFETY: `op` says that this is the member in use.
                    calls.push(unsafe { info.u.entry.nr } as libc::c_long);
                }
                0
            }
            other => anyhow::bail!("{other:?}"),
        };
        ptrace(libc::PTRACE_SYSCALL, child, 0, signal)?;
    }
}

fn check(wait: fn(&mut Connection, &dyn Fn())) -> Outcome {
    let _alone = alone();
    let Some(calls) = trace(|| serve(wait))? else {
        return skip("this emulator has no ptrace");
    };
    let waits = Vec::from_iter(calls.split(|&call| call == MARK).skip(1).step_by(2));
    assert_eq!(waits.len(), WAITS);
    let has_slept = |wait: &&[libc::c_long]| wait.iter().any(|call| SLEEPS.contains(call));
    // The first sleep registers its descriptors with the runtime.
    let mut sleeps = waits.iter().copied().filter(has_slept).skip(1).peekable();
    assert!(sleeps.peek().is_some(), "{waits:?}");
    for calls in sleeps {
        let is_known = |call| SLEEPS.contains(call) || OTHERS.contains(call);
        assert!(calls.len() <= 5 && calls.iter().all(is_known), "{waits:?}");
    }
    Ok(())
}

/// Takes `WAITS` messages with `$wait`, each between two marks.
macro_rules! marked {
    ($mark:ident, $wait:expr) => {
        for _ in 0..WAITS {
            $mark();
            let done = $wait;
            $mark();
            assert_eq!(done.unwrap().data(), b"wake up");
        }
    };
}

#[test]
fn a_blocking_sleep_makes_at_most_five_system_calls_and_opens_no_descriptor() -> Outcome {
    check(|end, mark| marked!(mark, end.wait()))?;
    check(|end, mark| marked!(mark, end.receive_cq().unwrap().wait_timeout(PATIENCE)))
}

#[test]
fn an_awaited_sleep_makes_at_most_five_system_calls_and_opens_no_descriptor() -> Outcome {
    fn run(task: impl Future<Output = ()>) {
        let runtime = Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(task);
    }
    check(|end, mark| run(async { marked!(mark, end.wait_async().await) }))?;
    check(|end, mark| run(async { marked!(mark, end.receive_cq().unwrap().wait_async().await) }))
}
