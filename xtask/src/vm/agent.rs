//! The guest's end: this very program, started by `init.sh`, runs the host's jobs in turn.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{self, Event, Exit, Job, Request, Stream};

/// The user and group that `init.sh` calls `user`.
const ORDINARY_USER: u32 = 1000;

struct Host<'a>(Mutex<&'a File>);

impl Host<'_> {
    fn tell(&self, event: &Event) -> Result<()> {
        let port = self.0.lock().map_err(|_| anyhow!("a writer panicked"))?;
        protocol::send(*port, event)
    }

    fn forward(&self, stream: Stream, mut pipe: impl Read) -> Result<()> {
        let mut chunk = [0; 16 * 1024];
        loop {
            match pipe.read(&mut chunk)? {
                0 => return Ok(()),
                len => self.tell(&Event::Output(stream, chunk[..len].to_vec()))?,
            }
        }
    }
}

/// Runs jobs until the host asks for power-off.
pub fn serve() -> Result<ExitCode> {
    // Between jobs the agent kills every other process, which only a guest can stand.
    ensure!(
        std::fs::read_to_string("/proc/cmdline")?.contains("MLX5_VM_LINK="),
        "the agent runs only inside the guest of `cargo xtask vm`"
    );
    let port = File::options().read(true).write(true).open("/dev/agent")?;
    let host = Host(Mutex::new(&port));
    let mut requests = BufReader::new(&port);
    host.tell(&Event::Ready)?;
    while let Request::Run(job) = protocol::receive(&mut requests)? {
        let exit = run(&job, &host)?;
        host.tell(&Event::Exited(exit))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn run(job: &Job, host: &Host) -> Result<Exit> {
    let (program, args) = job.argv.split_first().context("a job without a program")?;
    let mut command = Command::new(program);
    command
        .args(args)
        .envs(job.env.iter().cloned())
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if job.user {
        command.uid(ORDINARY_USER).gid(ORDINARY_USER);
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let message = format!("cannot run {program:?} in the guest: {error}\n");
            host.tell(&Event::Output(Stream::Stderr, message.into_bytes()))?;
            return Ok(Exit::Code(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };
    let stdout = child.stdout.take().context("no output pipe")?;
    let stderr = child.stderr.take().context("no error pipe")?;
    thread::scope(|scope| {
        let (ended, end) = mpsc::channel();
        scope.spawn(|| host.forward(Stream::Stdout, stdout));
        scope.spawn(|| host.forward(Stream::Stderr, stderr));
        scope.spawn(move || ended.send(child.wait()));
        let status = end.recv_timeout(job.timeout);
        // What a job leaves behind would hold its pipes open, and its ports against the next job.
        // This spares only init and the caller, and fails when there is nothing to kill.
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        let Ok(status) = status else {
            return Ok(Exit::TimedOut);
        };
        let status = status?;
        Ok(match status.signal() {
            Some(signal) => Exit::Signal(signal.try_into()?),
            None => Exit::Code(status.code().context("no exit code")?.try_into()?),
        })
    })
}
