//! `bench`: latency, message rate and bandwidth, in loopback or between two hosts.

mod control;
mod frames;
mod measure;
mod plan;
mod results;
mod traffic;

use std::thread;

use anyhow::{Context, Result, ensure};
use mlx5_direct::Device;
use mlx5_direct::sim::Fabric;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use self::control::Control;
use self::measure::Station;
use self::plan::{Kind, Operation, Plan, Sizes};
use self::results::{Report, Row};
use crate::card::{DeviceArg, PathArgs};
use crate::{quantity, report};

#[derive(clap::Args)]
pub struct Args {
    /// What to measure. A listener learns it, and all else, from its peer
    #[arg(ignore_case = true, required_unless_present = "listen")]
    kind: Option<Kind>,
    #[command(flatten)]
    device: DeviceArg,
    /// The traffic: `send`, `write`, `read`, `tagged` or `frames`, or several apart by commas
    #[arg(long, value_delimiter = ',', default_value = "send", value_parser = Operation::parse)]
    op: Vec<Operation>,
    /// The bytes of each message: `64`, a list `8,4k`, or a doubling sweep `8..1M` [default: 8, and 64k for bw; frames 64 and 1514]
    #[arg(short, long, alias = "sizes", value_name = "BYTES", value_parser = Sizes::parse)]
    size: Option<Sizes>,
    /// How many messages to measure at each size [default: 100k for lat, 5M for rate, 20k for bw, and 1k on the software card]
    #[arg(short = 'n', long, alias = "iterations", value_parser = quantity::count)]
    count: Option<u64>,
    /// How many go first, unmeasured [default: a tenth of the count]
    #[arg(long, value_parser = quantity::number)]
    warmup: Option<u64>,
    /// How many are in flight in rate and bw, as far as 1 GiB of buffers goes
    #[arg(long, default_value_t = 128, value_parser = quantity::narrow::<u32>)]
    depth: u32,
    /// How many share a doorbell in rate and bw. Tagged messages have one each [default: 16, or the depth]
    #[arg(long, value_parser = quantity::narrow::<u32>)]
    batch: Option<u32>,
    /// Sends and writes of up to this size are copied into the request
    #[arg(long, value_name = "BYTES", default_value = "220", value_parser = quantity::size)]
    inline: usize,
    /// Receive frames on a striding queue, with strides of this size
    #[arg(long, value_name = "BYTES", value_parser = quantity::narrow::<u32>)]
    stride: Option<u32>,
    /// Let the card compress the CQEs of received frames
    #[arg(long)]
    compression: bool,
    /// The CPU to run on. In loopback a second, as in `2,3`, is the far end's
    #[arg(long, value_delimiter = ',', value_parser = quantity::narrow::<usize>)]
    cpu: Vec<usize>,
    /// Serve one `--connect` on this TCP address or port
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "7472", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against the `--listen` at this host, instead of in loopback
    #[arg(long, value_name = "HOST[:PORT]")]
    connect: Option<String>,
    #[command(flatten)]
    path: PathArgs,
}

impl Args {
    fn plans(&self, kind: Kind, simulated: bool) -> Result<Vec<Plan>> {
        let (size, count) = match kind {
            Kind::Lat => (8, 100_000),
            Kind::Rate => (8, 5_000_000),
            Kind::Bw => (64 << 10, 20_000),
        };
        let has_frames = self.op.contains(&Operation::Frames);
        ensure!(
            has_frames || (self.stride, self.compression) == (None, false),
            "--stride and --compression are for --op frames"
        );
        let size = if has_frames {
            size.clamp(64, 1514)
        } else {
            size
        };
        let count = self.count.unwrap_or(if simulated { 1000 } else { count });
        let warmup = self.warmup.unwrap_or(count / 10);
        let sizes = self.size.clone().map_or(vec![size], |sizes| sizes.0);
        let mut plans = Vec::new();
        for (&op, &size) in self
            .op
            .iter()
            .flat_map(|op| sizes.iter().map(move |size| (op, size)))
        {
            // An answer can be due before the completion of the last one.
            let (asked_depth, batch) = if kind == Kind::Lat {
                (2, 1)
            } else {
                (self.depth, self.batch.unwrap_or(self.depth.min(16)))
            };
            Plan::check_depth(asked_depth)?;
            let depth = Plan::fitting_depth(asked_depth, size);
            let batch = if depth < asked_depth {
                batch.min(depth)
            } else {
                batch
            };
            let inline = size <= self.inline && matches!(op, Operation::Send | Operation::Write);
            let plan = Plan {
                kind,
                op,
                size,
                warmup,
                count,
                depth,
                batch,
                inline,
                stride: self.stride,
                compression: self.compression,
            };
            plan.check()?;
            plans.push(plan);
        }
        Ok(plans)
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let loopback = args.listen.is_none() && args.connect.is_none();
    ensure!(
        args.cpu.len() <= 1 + usize::from(loopback),
        "--cpu takes one CPU, or two in loopback"
    );
    ensure!(
        loopback || args.device.profile()?.is_none(),
        "the embedded card reaches no other process: leave out --listen and --connect, or use `cargo xtask vm`"
    );
    let embedded = (args.device.profile()?).map(|profile| Fabric::new().add_card(profile));
    let device = match &embedded {
        Some(card) => Device::open_sim(card)?,
        None => args.device.open()?,
    };
    let station = Station {
        pd: device.create_pd()?,
        connection: args.path.connection(),
        embedded,
    };
    let mut simulated = device.info().is_simulated();
    let (near_cpu, far_cpu) = (args.cpu.first().copied(), args.cpu.get(1).copied());
    let results = if let Some(address) = &args.listen {
        serve(&station, Control::listen(address)?, near_cpu).map(|()| Vec::new())?
    } else {
        let plans = args.plans(
            args.kind.context("say what to measure: lat, rate or bw")?,
            simulated,
        )?;
        match &args.connect {
            Some(address) => drive(
                &station,
                Control::connect(address)?,
                near_cpu,
                &plans,
                &mut simulated,
            )?,
            None => thread::scope(|scope| {
                let (near, far) = Control::pair()?;
                // Its failure reaches this end through the stream.
                scope.spawn(|| serve(&station, far, far_cpu));
                drive(&station, near, near_cpu, &plans, &mut simulated)
            })?,
        }
    };
    Ok(Report {
        device: device.info().name.clone(),
        simulated,
        loopback,
        results,
    })
}

fn drive(
    station: &Station,
    control: Control,
    cpu: Option<usize>,
    plans: &[Plan],
    simulated: &mut bool,
) -> Result<Vec<Row>> {
    converse(control, cpu, |control| {
        *simulated |= control.exchange(simulated)?;
        let bar = report::progress(
            plans
                .iter()
                .fold(0, |sum, plan| sum.saturating_add(plan.warmup + plan.count)),
        );
        let mut rows = Vec::new();
        for &plan in plans {
            bar.set_message(format!("{:?} of {} bytes", plan.op, plan.size));
            control.send(&Some(plan))?;
            let (measurement, matches) = station.measure(plan, control, &bar)?;
            rows.push(Row::new(plan, measurement, matches));
        }
        control.send(&None::<Plan>).map(|()| rows)
    })
}

fn serve(station: &Station, control: Control, cpu: Option<usize>) -> Result<()> {
    converse(control, cpu, |control| {
        control.exchange(&station.pd.device().info().is_simulated())?;
        while let Some(plan) = control.receive::<Option<Plan>>()? {
            plan.check()?;
            station.answer(plan, control)?;
        }
        Ok(())
    })
}

/// Runs one end on its CPU, and tells the peer if it fails.
fn converse<T>(
    mut control: Control,
    cpu: Option<usize>,
    part: impl FnOnce(&mut Control) -> Result<T>,
) -> Result<T> {
    cpu.map_or(Ok(()), pin)
        .and_then(|()| part(&mut control))
        .inspect_err(|error| control.fail(error))
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    let pinned = set
        .set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    pinned.with_context(|| format!("--cpu {cpu} is not a CPU that this process may use"))
}
