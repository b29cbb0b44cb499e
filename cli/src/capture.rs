//! `capture`: writes what a tap sees to a pcapng file.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mlx5_direct::ethernet::{Tap, TapOptions};
use mlx5_direct::{Clock, Device, PortNumber};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use serde::Serialize;

use crate::card::DeviceArg;
use crate::quantity;
use crate::report::{Report, SIMULATED, remark};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The pcapng file to write, or `-` for standard output
    file: PathBuf,
    #[command(flatten)]
    device: DeviceArg,
    /// The card's port
    #[arg(long, default_value_t = 1, value_parser = quantity::narrow::<u8>)]
    port: u8,
    /// Stop after this many frames [default: at Ctrl-C]
    #[arg(short, long, value_parser = quantity::count)]
    count: Option<u64>,
    /// Stop after this many seconds
    #[arg(long, value_parser = quantity::count)]
    seconds: Option<u64>,
    /// Keep this many bytes of each frame; 0 keeps all
    #[arg(short, long, default_value = "0", value_parser = quantity::size)]
    snap: usize,
    /// How many frames can wait to be written
    #[arg(long, default_value_t = 2048, value_parser = quantity::narrow::<u32>)]
    depth: u32,
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    frames: u64,
    /// Longer than the MTU was at the start.
    too_long: u64,
    /// The port's count, which includes other programs' rings.
    port_drops: Option<u32>,
    simulated: bool,
    /// Standard output holds the capture.
    #[serde(skip)]
    is_piped: bool,
}

impl Summary {
    fn text(&self) -> String {
        let drops = self
            .port_drops
            .map_or("an unknown number".into(), |it| it.to_string());
        let mut text = format!(
            "{} frames captured, {} too long, {drops} dropped by the port for want of a buffer",
            self.frames, self.too_long
        );
        if self.simulated {
            text = format!("{text}\n{SIMULATED}");
        }
        text
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_piped {
            Ok(())
        } else {
            writeln!(f, "{}", self.text())
        }
    }
}

impl Report for Summary {}

struct Capture<W: Write> {
    tap: Tap,
    clock: Clock,
    file: PcapNgWriter<W>,
    snap: usize,
    frames: u64,
}

impl<W: Write> Capture<W> {
    fn new(device: &Device, tap: Tap, snap: usize, output: W) -> Result<Self> {
        let (info, mut file) = (device.info(), PcapNgWriter::new(output)?);
        let snap = u32::try_from(snap).unwrap_or(0);
        let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, snap);
        interface.options = vec![
            InterfaceDescriptionOption::IfName(
                info.interfaces.first().unwrap_or(&info.name).into(),
            ),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ];
        file.write_pcapng_block(interface)?;
        let snap = if snap == 0 { usize::MAX } else { snap as usize };
        Ok(Self {
            tap,
            clock: device.clock()?,
            file,
            snap,
            frames: 0,
        })
    }

    /// Writes what is in the ring now, until there are `count` frames in all.
    fn write_backlog(&mut self, count: u64) -> Result<()> {
        let most = (count - self.frames).min(self.tap.backlog().into());
        let mut outcome = Ok(0);
        self.tap.poll(most as usize, |frame, stamp| {
            if outcome.is_ok() {
                outcome = self.file.write_pcapng_block(EnhancedPacketBlock {
                    interface_id: 0,
                    timestamp: Duration::from_nanos(self.clock.time(stamp).as_nanos()),
                    original_len: frame.len() as u32,
                    data: frame[..frame.len().min(self.snap)].into(),
                    options: Vec::new(),
                });
                self.frames += 1;
            }
        });
        outcome.context("cannot write the capture")?;
        self.file
            .get_mut()
            .flush()
            .context("cannot write the capture")
    }

    fn run(&mut self, count: u64, duration: Duration, signals: &SignalFd) -> Result<()> {
        /// How soon a card that has gone is noticed.
        const LONGEST_SLEEP_MS: u8 = 200;
        let start = Instant::now();
        loop {
            let is_last = signals.read_signal()?.is_some() || start.elapsed() >= duration;
            self.tap.check_health()?;
            self.tap.arm()?;
            self.write_backlog(count)?;
            if is_last || self.frames == count {
                return Ok(());
            }
            let mut sources =
                [self.tap.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut sources, LONGEST_SLEEP_MS) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

pub fn run(args: &Args, json: bool) -> Result<Summary> {
    let is_piped = args.file.as_os_str() == "-";
    ensure!(
        !(is_piped && json),
        "standard output cannot hold both the capture and JSON: name a file"
    );
    ensure!(
        !(is_piped && io::stdout().is_terminal()),
        "a capture is not text: name a file, or use a pipe"
    );
    // Before a software card starts its thread, which would otherwise take the signal.
    let ends = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    ends.thread_block()?;
    let signals = SignalFd::with_flags(&ends, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let (device, port) = (args.device.open()?, PortNumber::new(args.port));
    let drops_before = device.port_out_of_buffer(port).ok();
    // The tap comes first, so that a failure leaves an earlier capture in the file.
    let tap = Tap::new(&device, &TapOptions::default().port(port).depth(args.depth))?;
    let output: Box<dyn Write> = match is_piped {
        true => Box::new(io::stdout().lock()),
        false => Box::new(
            File::create(&args.file).with_context(|| format!("cannot write {:?}", args.file))?,
        ),
    };
    let mut capture = Capture::new(
        &device,
        tap,
        args.snap,
        BufWriter::with_capacity(1 << 20, output),
    )?;
    remark(format_args!("capturing on {}", device.info().name));
    let duration = args.seconds.map_or(Duration::MAX, Duration::from_secs);
    let is_broken_pipe = |error: &anyhow::Error| {
        let mut causes = error
            .chain()
            .filter_map(|it| it.downcast_ref::<io::Error>());
        causes.any(|it| it.kind() == io::ErrorKind::BrokenPipe)
    };
    match capture.run(args.count.unwrap_or(u64::MAX), duration, &signals) {
        // The reader has seen all that it wants.
        Err(error) if is_broken_pipe(&error) => {}
        other => other?,
    }
    let drops = device.port_out_of_buffer(port).ok().zip(drops_before);
    let summary = Summary {
        frames: capture.frames,
        too_long: capture.tap.too_long(),
        port_drops: drops.map(|(after, before)| after.wrapping_sub(before)),
        simulated: device.info().is_simulated(),
        is_piped,
    };
    if is_piped {
        remark(summary.text());
    }
    Ok(summary)
}

#[cfg(test)]
mod tests {
    use mlx5_direct::sim::{Fabric, Profile};
    use pcap_file::pcapng::{Block, PcapNgReader};

    use super::*;

    #[test]
    fn frames_are_snapped_and_have_the_cards_stamps() -> Result<()> {
        let card = Fabric::new().add_card(Profile::roce());
        let device = Device::open_sim(&card)?;
        let tap = Tap::new(&device, &TapOptions::default().depth(8))?;
        let mut capture = Capture::new(&device, tap, 80, Vec::new())?;
        let before = capture.clock.now()?.as_nanos();
        [60, 200, 300]
            .into_iter()
            .for_each(|len| card.inject_frame(&vec![2; len]));
        card.fabric().run_until_idle();
        capture.write_backlog(2)?;
        let after = capture.clock.now()?.as_nanos();

        let (file, mut lengths) = (capture.file.into_inner(), Vec::new());
        let mut reader = PcapNgReader::new(&file[..])?;
        while let Some(block) = reader.next_block() {
            if let (Block::EnhancedPacket(packet), _) = block? {
                // The software card's clock registers may lag its stamps.
                assert!(
                    (before..after + 1_000_000_000).contains(&(packet.timestamp.as_nanos() as u64))
                );
                lengths.push((packet.data.len(), packet.original_len));
            }
        }
        assert_eq!(lengths, [(60, 60), (80, 200)]);
        Ok(())
    }
}
