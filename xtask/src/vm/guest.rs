//! A running guest, seen from the host.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use mlx5_sim::Rule;
use mlx5_sim::pci::Server;
use tempfile::TempDir;

use super::protocol::{self, Event, Exit, Job, Request, Stream};
use super::{Machine, qemu};

/// How long a guest may take to kill a job that timed out, or to power off.
const GRACE: Duration = Duration::from_secs(45);

/// How many of the console's last lines an error shows.
const CONSOLE_LINES: usize = 120;

enum Message {
    Connected(UnixStream),
    Agent(Event),
    Console(String),
    QemuEnded,
}

struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A booted guest. Dropping it pulls the plug. After any error it is of no further use.
pub struct Guest {
    // Fields drop in this order: QEMU goes before its cards and its files.
    qemu: Qemu,
    cards: Option<Server>,
    _files: TempDir,
    messages: Receiver<Message>,
    agent: Option<UnixStream>,
    console: VecDeque<String>,
    echo_console: bool,
    late_doorbells: bool,
}

impl Guest {
    /// Boots `machine` until its cards' links are up, within `timeout`. What the cache lacks is
    /// built first, however long that takes.
    pub fn boot(machine: &Machine, timeout: Duration) -> Result<Self> {
        let files = tempfile::Builder::new().prefix("mlx5-vm-").tempdir()?;
        let (boot, agent) = (files.path().join("boot"), files.path().join("agent"));
        fs::create_dir(&boot)?;
        let listener = UnixListener::bind(&agent)?;
        let cards = (machine.cards > 0)
            .then(|| Server::start(machine.profiles(), files.path()))
            .transpose()
            .context("cannot start the card")?;
        let sockets = cards.as_ref().map_or(&[][..], Server::sockets);
        let (console, console_writer) = io::pipe()?;
        let qemu = qemu::command(machine, &boot, &agent, sockets)?
            .stdin(Stdio::null())
            .stdout(console_writer.try_clone()?)
            .stderr(console_writer)
            .spawn()
            .context("cannot start QEMU")?;

        let (sender, messages) = mpsc::channel();
        let agent_sender = sender.clone();
        thread::spawn(move || relay_agent(&listener, &agent_sender));
        thread::spawn(move || relay_console(console, &sender));
        let mut guest = Self {
            qemu: Qemu(qemu),
            cards,
            _files: files,
            messages,
            agent: None,
            console: VecDeque::new(),
            echo_console: machine.console,
            late_doorbells: machine.late_doorbells,
        };
        match guest.next(Instant::now() + timeout, "booting")? {
            Some(Event::Ready) => guest.check_cards().map(|()| guest),
            _ => Err(guest.failure("the guest died while booting")),
        }
    }

    /// Runs `job`, handing its output to `output` as it comes. Processes that it leaves are killed.
    ///
    /// It is an error if the guest hangs or dies, as it does on any kernel warning, or if a card
    /// reports a broken rule.
    pub fn run(
        &mut self,
        job: &Job,
        mut output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Exit> {
        self.request(&Request::Run(job.clone()))?;
        let deadline = Instant::now() + job.timeout + GRACE;
        loop {
            match self.next(deadline, "running the program")? {
                Some(Event::Output(stream, bytes)) => output(stream, &bytes)?,
                Some(Event::Exited(exit)) => return self.check_cards().map(|()| exit),
                _ => return Err(self.failure("the guest died while running the program")),
            }
        }
    }

    /// Shuts the guest down, which is also a test of the drivers' and the cards' teardown.
    pub fn power_off(mut self) -> Result<()> {
        self.request(&Request::PowerOff)?;
        let deadline = Instant::now() + GRACE;
        while self.next(deadline, "powering off")?.is_some() {}
        // A panic ends QEMU as cleanly as a power-off does.
        let powered_down = self
            .console
            .iter()
            .any(|line| line.ends_with("reboot: Power down"));
        if !powered_down || !self.qemu.0.wait()?.success() {
            return Err(self.failure("the guest died while powering off"));
        }
        self.check_cards()
    }

    /// The last lines of the console, under a heading.
    pub fn console(&self) -> String {
        let lines: Vec<_> = self.console.iter().map(String::as_str).collect();
        format!("--- the guest's console ---\n{}", lines.join("\n"))
    }

    fn request(&mut self, request: &Request) -> Result<()> {
        protocol::send(self.agent.as_ref().context("no agent")?, request)
            .map_err(|error| self.failure(&format!("the guest is gone: {error}")))
    }

    /// The agent's next event, or `None` once QEMU has ended.
    fn next(&mut self, deadline: Instant, activity: &str) -> Result<Option<Event>> {
        loop {
            let message = match deadline.checked_duration_since(Instant::now()) {
                Some(left) => self.messages.recv_timeout(left),
                None => Err(RecvTimeoutError::Timeout),
            };
            match message {
                Ok(Message::Connected(agent)) => self.agent = Some(agent),
                Ok(Message::Agent(event)) => return Ok(Some(event)),
                Ok(Message::Console(line)) => self.record(line),
                Ok(Message::QemuEnded) | Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {
                    return Err(self.failure(&format!("the guest timed out while {activity}")));
                }
            }
        }
    }

    fn record(&mut self, line: String) {
        if self.echo_console {
            eprintln!("{line}");
        }
        // The kernel marks so the frames of a stack trace that it only guesses at.
        if line.contains("]  ? ") {
            return;
        }
        if self.console.len() == CONSOLE_LINES {
            self.console.pop_front();
        }
        self.console.push_back(line);
    }

    fn violations(&self) -> String {
        /// What a good doorbell breaks once the kernel has reset or destroyed its queue.
        const LATE: [Rule; 5] = [
            Rule::DoorbellTarget,
            Rule::DoorbellBeforeRecord,
            Rule::SendBeforeReady,
            Rule::RingOverrun,
            Rule::BlueFlameOrder,
        ];
        self.cards
            .iter()
            .flat_map(Server::violations)
            .filter(|violation| !(self.late_doorbells && LATE.contains(&violation.rule)))
            .map(|violation| format!("\ncard violation: {violation}"))
            .collect()
    }

    fn check_cards(&self) -> Result<()> {
        let violations = self.violations();
        if !violations.is_empty() {
            bail!("the guest broke the card's rules{violations}");
        }
        Ok(())
    }

    fn failure(&self, what: &str) -> Error {
        let console = if self.echo_console {
            String::new()
        } else {
            format!("\n{}", self.console())
        };
        anyhow!("{what}{}{console}", self.violations())
    }
}

/// Ends with an error when either side goes away, which the other relay reports.
fn relay_agent(listener: &UnixListener, messages: &Sender<Message>) -> Result<()> {
    let (port, _) = listener.accept()?;
    messages.send(Message::Connected(port.try_clone()?))?;
    let mut events = BufReader::new(port);
    loop {
        messages.send(Message::Agent(protocol::receive(&mut events)?))?;
    }
}

fn relay_console(console: io::PipeReader, messages: &Sender<Message>) -> Result<()> {
    for line in BufReader::new(console)
        .split(b'\n')
        .map_while(io::Result::ok)
    {
        messages.send(Message::Console(
            String::from_utf8_lossy(&line).trim_end().to_owned(),
        ))?;
    }
    Ok(messages.send(Message::QemuEnded)?)
}
