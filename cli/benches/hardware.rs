//! The standard measurements on a card, in loopback, beside perftest where that is installed.
//!
//! `cargo bench --bench hardware -- --device mlx5_0`

use std::io::ErrorKind;
use std::process::{Command, ExitCode, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use mlx5_direct::{Device, Error, GidChoice, LinkLayer, PortNumber};
use serde_json::Value;

#[derive(Parser)]
#[command(
    name = "hardware",
    about = "The standard measurements on a card, beside perftest"
)]
struct Args {
    /// The card [default: the machine's first]
    #[arg(short, long)]
    device: Option<String>,
    /// A few messages each, to show that everything runs
    #[arg(long)]
    quick: bool,
    /// The `mlx5-direct` command to measure with
    #[arg(long, default_value = env!("CARGO_BIN_EXE_mlx5-direct"))]
    command: String,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// One kind of measurement, in our terms and in perftest's.
struct Kind {
    name: &'static str,
    size: u32,
    count: u32,
    unit: &'static str,
    /// Where our JSON has the figure, and what makes it `unit`.
    figure: (&'static str, f64),
    suffix: &'static str,
    options: &'static [&'static str],
}

/// perftest's `--output` gives the mean latency, and ours is the median.
const KINDS: [Kind; 3] = [
    Kind {
        name: "lat",
        size: 8,
        count: 100_000,
        unit: "µs",
        figure: ("/latency_ns/p50", 1e-3),
        suffix: "lat",
        options: &["--output=latency"],
    },
    Kind {
        name: "rate",
        size: 8,
        count: 4_000_000,
        unit: "M/s",
        figure: ("/messages_per_second", 1e-6),
        suffix: "bw",
        options: &[
            "--output=message_rate",
            "--post_list=16",
            "--cq-mod=16",
            "--tx-depth=128",
        ],
    },
    Kind {
        name: "bw",
        size: 65536,
        count: 20_000,
        unit: "Gb/s",
        figure: ("/gigabits_per_second", 1.0),
        suffix: "bw",
        options: &["--output=bandwidth", "--report_gbits", "--tx-depth=128"],
    },
];

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let name = args
        .device
        .clone()
        .map_or_else(|| Ok(Device::list()?.remove(0).name), Ok::<_, Error>);
    let device = match name.and_then(|name| Device::open(&name)) {
        Err(error @ Error::NoDevice(_)) => {
            println!(
                "There is no card to measure: {error}.\n`cargo bench --bench versus` measures CPU cost, and needs none."
            );
            // A plain `cargo bench` goes on to the other benchmarks.
            return Ok(ExitCode::from(u8::from(args.device.is_some())));
        }
        other => other?,
    };
    let info = device.info();
    println!("{}, firmware {}, in loopback", info.name, info.firmware);
    println!(
        "{:<6}{:<8}{:>7}{:>14}{:>14}",
        "", "op", "bytes", "mlx5-direct", "perftest"
    );
    for kind in &KINDS {
        let count = if args.quick { 128 } else { kind.count };
        for op in ["send", "write", "read", "tagged"] {
            let ours = ours(&args.command, &device, kind, op, count)?;
            let theirs = match op {
                "tagged" => "-".to_owned(),
                _ => perftest(&device, kind, op, count)?
                    .map_or("not installed".to_owned(), |it| format!("{it:.3}")),
            };
            println!(
                "{:<6}{op:<8}{:>7}{ours:>14.3}{theirs:>14} {}",
                kind.name, kind.size, kind.unit
            );
        }
    }
    println!("Our latency is the median, and perftest's the mean.");
    if info.is_simulated() {
        println!("The card is simulated: these figures say nothing of hardware.");
    }
    Ok(ExitCode::SUCCESS)
}

fn ours(command: &str, device: &Device, kind: &Kind, op: &str, count: u32) -> Result<f64> {
    let output = Command::new(command)
        .args([
            "bench",
            kind.name,
            "--json",
            "--device",
            &device.info().name,
            "--op",
            op,
        ])
        .args([format!("--size={}", kind.size), format!("--count={count}")])
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "`mlx5-direct bench {} --op {op}` failed",
        kind.name
    );
    let report: Value = serde_json::from_slice(&output.stdout)?;
    let figure = report["results"][0]
        .pointer(kind.figure.0)
        .and_then(Value::as_f64);
    Ok(figure.context("the report has no figure")? * kind.figure.1)
}

/// `None` if the program is not installed.
fn perftest(device: &Device, kind: &Kind, op: &str, count: u32) -> Result<Option<f64>> {
    let program = format!("ib_{op}_{}", kind.suffix);
    let mut options = vec![
        format!("--ib-dev={}", device.info().name),
        format!("--size={}", kind.size),
        format!("--iters={count}"),
    ];
    if device.port(PortNumber::FIRST)?.link_layer == LinkLayer::Ethernet {
        options.push(format!(
            "--gid-index={}",
            GidChoice::Auto
                .pick(&device.gids(PortNumber::FIRST)?)?
                .index
        ));
    }
    if kind.name == "rate" && op != "read" {
        options.push(format!("--inline_size={}", kind.size));
    }
    let command = || {
        let mut command = Command::new(&program);
        command.args(&options).args(kind.options).arg("--CPU-freq");
        command
    };
    let mut server = match command().stdout(Stdio::null()).spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    // The server does not say when it listens, so the client tries until it does.
    let mut complaint = String::new();
    for _ in 0..50 {
        thread::sleep(Duration::from_millis(200));
        let output = command().arg("127.0.0.1").output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        if let Some(figure) = text
            .split_whitespace()
            .last()
            .and_then(|word| word.parse().ok())
            .filter(|_| output.status.success())
        {
            server.wait()?;
            return Ok(Some(figure));
        }
        complaint = format!("{text}{}", String::from_utf8_lossy(&output.stderr));
        if server.try_wait()?.is_some() {
            break;
        }
    }
    server.kill()?;
    server.wait()?;
    bail!("{program} failed: {complaint}")
}
