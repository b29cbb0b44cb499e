//! The cards that a test runs on, and shorthands for using them.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{env, thread};

use mlx5_direct::sim::{Card, Fabric, Profile};
use mlx5_direct::{
    Access, Buffer, Completion, CompletionQueue, Device, DeviceOptions, Pool, ProtectionDomain,
    QpOptions, QueuePair, Transport,
};
use nix::poll::{PollFd, PollFlags, ppoll};

pub type Outcome = anyhow::Result<()>;

/// Long enough for a loaded machine that emulates another.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const ALL_ACCESS: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// One end of a link.
pub struct Host {
    pub device: Device,
    pub pd: ProtectionDomain,
    card: Option<Card>,
}

/// Two hosts that can reach each other.
pub struct Rig {
    pub a: Host,
    pub b: Host,
}

/// A queue pair with a CQ of its own and 256 buffers of 4 KiB.
pub struct End {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub pool: Pool,
}

pub fn device_options() -> DeviceOptions {
    let transport = match env::var("MLX5_TEST_TRANSPORT")
        .unwrap_or_default()
        .trim()
        .to_lowercase()
        .as_str()
    {
        "" | "ioctl" => Transport::Ioctl,
        "write" => Transport::Write,
        other => panic!("MLX5_TEST_TRANSPORT is {other:?}, not ioctl or write"),
    };
    // A second card's interface may be in another network namespace, as it is in the VM.
    let has_two_cards =
        env::var("MLX5_TEST_PEER_DEVICE").is_ok_and(|it| Some(it) != named_device());
    DeviceOptions::default()
        .transport(transport)
        .any_namespace(has_two_cards)
}

/// The card that the suite was pointed at, if it is not the embedded one.
pub fn named_device() -> Option<String> {
    env::var("MLX5_TEST_DEVICE").ok()
}

/// Says why a test does nothing, past the runner's capture of its output.
pub fn skip(why: &str) -> Outcome {
    let test = thread::current();
    Ok(writeln!(
        std::io::stderr(),
        "skipped {}: {why}",
        test.name().unwrap_or("a test")
    )?)
}

/// Runs `test` on the named card, or on both link types of the embedded one.
pub fn on_any_card(test: impl Fn(&Rig) -> Outcome) -> Outcome {
    let Some(name) = named_device() else {
        return on_embedded_card(test);
    };
    let peer = env::var("MLX5_TEST_PEER_DEVICE").unwrap_or_else(|_| name.clone());
    let options = device_options();
    let open = |name: &str| Host::new(Device::open_with(name, &options)?, None);
    test(&Rig {
        a: open(&name)?,
        b: open(&peer)?,
    })
}

/// Runs a test that needs the embedded card's controls, on both link types.
pub fn on_embedded_card(test: impl Fn(&Rig) -> Outcome) -> Outcome {
    if named_device().is_some() {
        return skip("it needs the embedded card's fault injection");
    }
    [Profile::infiniband(), Profile::roce().tag_matching(true)]
        .into_iter()
        .try_for_each(|profile| on_fabric(Fabric::new(), profile, &test))
}

/// Runs `test` on two cards of `fabric`, then checks that it broke no rule and left nothing behind.
pub fn on_fabric(fabric: Fabric, profile: Profile, test: impl FnOnce(&Rig) -> Outcome) -> Outcome {
    if named_device().is_some() {
        return skip("it needs a chosen profile of the embedded card");
    }
    let open = |card: Card| Host::new(Device::open_sim_with(&card, &device_options())?, Some(card));
    let rig = Rig {
        a: open(fabric.add_card(profile.clone()))?,
        b: open(fabric.add_card(profile))?,
    };
    let outcome = test(&rig);
    drop(rig);
    assert_eq!(
        fabric.violations(),
        [],
        "the driver broke a rule of the card"
    );
    outcome?;
    assert_eq!(
        fabric.live_objects(),
        Default::default(),
        "kernel objects were left behind"
    );
    assert_eq!(fabric.unknown_destroys(), 0, "a handle was destroyed twice");
    Ok(())
}

impl Host {
    pub fn new(device: Device, card: Option<Card>) -> anyhow::Result<Self> {
        Ok(Self {
            pd: device.create_pd()?,
            device,
            card,
        })
    }

    /// Only for tests that run on the embedded card alone.
    pub fn card(&self) -> &Card {
        self.card
            .as_ref()
            .expect("this test needs the embedded card")
    }

    /// A queue pair that is not connected yet.
    pub fn end(&self, options: &QpOptions) -> anyhow::Result<End> {
        let cq = self
            .device
            .create_cq(options.send_cq_capacity() + options.receive_cq_capacity())?;
        Ok(End {
            qp: self.pd.create_qp(options, &cq, &cq)?,
            cq,
            pool: self.pd.create_pool(256, 4096)?,
        })
    }
}

impl Rig {
    /// Two RC queue pairs, connected, which allow every remote access.
    pub fn pair(&self) -> anyhow::Result<(End, End)> {
        self.pair_with(&QpOptions::default().access(ALL_ACCESS))
    }

    pub fn pair_with(&self, options: &QpOptions) -> anyhow::Result<(End, End)> {
        let (a, b) = (self.a.end(options)?, self.b.end(options)?);
        connect(&a.qp, &b.qp)?;
        Ok((a, b))
    }
}

pub fn connect(a: &mlx5_direct::QpHandle, b: &mlx5_direct::QpHandle) -> mlx5_direct::Result<()> {
    a.connect(&b.endpoint()?)?;
    b.connect(&a.endpoint()?)
}

/// The next completion, good or bad.
#[track_caller]
pub fn next(cq: &mut CompletionQueue) -> Completion {
    cq.wait_timeout(PATIENCE).expect("a completion")
}

/// The next completion, which must be a success with that id.
#[track_caller]
pub fn expect(cq: &mut CompletionQueue, id: u64) -> Completion {
    let done = next(cq);
    assert_eq!((done.status(), done.id()), (Ok(()), id));
    done
}

/// Bytes that differ with `seed` and with their place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64)
        .map(|at| {
            ((seed << 32 | at)
                .wrapping_add(1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                >> 56) as u8
        })
        .collect()
}

/// A buffer that holds `bytes`.
#[track_caller]
pub fn filled(pool: &mut Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().expect("a free buffer");
    buffer.set(bytes).expect("a buffer that is big enough");
    buffer
}

impl End {
    #[track_caller]
    pub fn buffer(&mut self) -> Buffer {
        self.pool.take().expect("a free buffer")
    }

    #[track_caller]
    pub fn post_receive(&mut self, id: u64) {
        let buffer = self.buffer();
        self.qp
            .receiver()
            .recv(id, buffer)
            .expect("room for a receive");
    }
}

pub fn is_readable(descriptor: impl AsFd, within: Duration) -> bool {
    let mut watched = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
    ppoll(&mut watched, Some(within.into()), None).expect("a pollable descriptor") == 1
}

/// Tries until `attempt` gives something, leaving the CPU to the other threads in between.
#[track_caller]
pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut waiting_since = None;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        let since = waiting_since.get_or_insert_with(std::time::Instant::now);
        assert!(since.elapsed() < PATIENCE, "nothing happened in time");
        thread::yield_now();
    }
}
