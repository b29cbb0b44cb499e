//! The example host and the example target, on the software card.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::{fs, thread};

use anyhow::Result;
use mlx5_direct::sim::{Defect, Fabric, Fault, Profile};
use mlx5_direct::{Device, Error, RemoteKey, RemoteSlice, cm};
use tempfile::NamedTempFile;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::client::{Disk, Payload, Queue};
use crate::overwrite_and_verify;
use crate::protocol::{Command, DEFAULT_SUBSYSTEM, Descriptor, Response, Status, fabrics, opcode};
use crate::server::{Subsystem, serve};

const BLOCK: usize = 4096;
const BLOCKS: u64 = 512;

struct Target {
    fabric: Fabric,
    address: SocketAddr,
    file: NamedTempFile,
    /// For hosts, on the second card.
    options: cm::Options,
}

impl Target {
    /// It has one thread, so that all hosts share one SRQ.
    fn start() -> Result<Self> {
        let fabric = Fabric::new();
        let [card, hosts] = [(); 2].map(|()| fabric.add_card(Profile::roce()));
        let on = |card| anyhow::Ok(cm::Options::on(&Device::open_sim(card)?.create_pd()?));
        // Unlike /tmp, the build directory is seldom on a tmpfs, which may refuse O_DIRECT.
        let file = NamedTempFile::new_in(std::env::current_exe()?.with_file_name(""))?;
        let subsystem =
            Subsystem::open(DEFAULT_SUBSYSTEM, file.path(), Some(BLOCKS * BLOCK as u64))?;
        let listener = cm::Listener::bind_with((card.ipv4(), 0), &on(&card)?)?;
        let address = listener.local_addr();
        thread::spawn(|| serve(listener, subsystem, NonZeroUsize::MIN));
        Ok(Self {
            options: on(&hosts)?,
            fabric,
            address,
            file,
        })
    }

    fn disk(&self) -> Result<Disk> {
        Disk::connect(self.address, &self.options, DEFAULT_SUBSYSTEM, 1)
    }
}

fn status_of<T>(outcome: Result<T>) -> Option<Status> {
    outcome.err()?.downcast_ref().copied()
}

/// Sends any bytes as a command, on an idle queue.
fn send_raw(queue: &mut Queue, capsule: &[u8]) -> Result<Result<u64, Status>> {
    let mut pool = queue.pd().create_pool(2, 2 * BLOCK)?;
    let (mut message, connection) = (pool.take().unwrap(), &mut queue.connection);
    message.set(capsule)?;
    if connection.receiver().outstanding() == 0 {
        connection.receiver().recv(0, pool.take().unwrap())?;
    }
    connection.sender().send(0, message)?;
    loop {
        let done = connection.wait()?;
        done.status()?;
        if let Ok(response) = Response::read_from_bytes(done.data()) {
            return Ok(response.outcome());
        }
    }
}

#[test]
fn every_transfer_reaches_the_file_and_comes_back_whoever_ends_its_loan() -> Result<()> {
    let target = Target::start()?;
    for (kind, ended_by_target) in [
        (Descriptor::KEYED_WITH_INVALIDATE, 400),
        (Descriptor::KEYED, 0),
    ] {
        let mut disk = target.disk()?;
        disk.queue.descriptor_kind = kind;
        overwrite_and_verify(&mut disk, 200, 2 * BLOCK)?;
        let queue = &disk.queue;
        assert_eq!(
            (queue.loans, queue.ended_by_target, queue.most_in_flight),
            (400, ended_by_target, 64)
        );
        disk.shut_down()?;
    }
    let bytes = fs::read(target.file.path())?;
    let distinct: HashSet<_> = bytes.chunks(2 * BLOCK).filter(|it| it[0] != 0).collect();
    assert_eq!(distinct.len(), 200);
    assert_eq!(target.fabric.violations(), []);
    Ok(())
}

#[test]
fn a_damaged_transfer_is_noticed() -> Result<()> {
    let target = Target::start()?;
    let mut disk = target.disk()?;
    target.fabric.cards()[1].inject(Fault::Break(Defect::CorruptWrite))?;
    let error = overwrite_and_verify(&mut disk, 4, BLOCK).unwrap_err();
    assert!(error.to_string().contains("came back wrong"), "{error}");
    Ok(())
}

#[test]
fn a_malformed_command_gets_its_error_and_changes_nothing() -> Result<()> {
    let target = Target::start()?;
    let mut disk = target.disk()?;
    let write = |first, blocks| Command::transfer(opcode::WRITE, 1, first, blocks);
    let with = |mut command: Command, kind, address, len| {
        command.data = Descriptor::keyed(RemoteSlice::new(address, len, RemoteKey::new(0)), kind);
        command
    };
    let in_capsule = |command, offset, len| with(command, Descriptor::IN_CAPSULE, offset, len);
    let read = Command::transfer(opcode::READ, 1, 0, 1);
    for (command, data, status) in [
        (Command::new(0x90, 1, &[]), 0, Status::INVALID_OPCODE),
        (
            Command {
                flags: 0,
                ..write(0, 1)
            },
            0,
            Status::INVALID_FIELD,
        ),
        (
            Command::transfer(opcode::WRITE, 2, 0, 1),
            0,
            Status::INVALID_NAMESPACE,
        ),
        (write(BLOCKS, 1), 0, Status::BLOCK_OUT_OF_RANGE),
        (write(u64::MAX, 2), 0, Status::BLOCK_OUT_OF_RANGE),
        (write(0, 33), 0, Status::INVALID_FIELD),
        (write(0, 1), 0, Status::WRONG_DATA_LENGTH),
        (
            with(write(0, 1), 0x20, 0, 4096),
            0,
            Status::WRONG_DESCRIPTOR_TYPE,
        ),
        (
            in_capsule(write(0, 1), 0, 4096),
            4095,
            Status::WRONG_DATA_LENGTH,
        ),
        (
            in_capsule(write(0, 1), u64::MAX, 4096),
            4096,
            Status::WRONG_DATA_OFFSET,
        ),
        (
            in_capsule(read, 0, 4096),
            4096,
            Status::WRONG_DESCRIPTOR_TYPE,
        ),
        (
            Command::fabrics(fabrics::CONNECT, &[]),
            0,
            Status::OUT_OF_SEQUENCE,
        ),
        (
            Command::fabrics(fabrics::GET_PROPERTY, &[]),
            0,
            Status::INVALID_OPCODE,
        ),
    ] {
        let capsule = [command.as_bytes(), &vec![1; data]].concat();
        assert_eq!(send_raw(&mut disk.queue, &capsule)?, Err(status));
    }
    for len in [0, 63] {
        let answer = send_raw(&mut disk.queue, &read.as_bytes()[..len])?;
        assert_eq!(answer, Err(Status::INVALID_FIELD));
    }
    assert!(fs::read(target.file.path())?.iter().all(|&byte| byte == 0));

    let capsule = [in_capsule(write(1, 1), 0, 4096).as_bytes(), &[7; BLOCK]].concat();
    assert_eq!(send_raw(&mut disk.queue, &capsule)?, Ok(0));
    assert_eq!(fs::read(target.file.path())?[BLOCK..2 * BLOCK], [7; BLOCK]);
    Ok(())
}

#[test]
fn a_wrong_name_depth_or_order_is_refused() -> Result<()> {
    let target = Target::start()?;
    let (address, options) = (target.address, &target.options);
    let other = Disk::connect(address, options, "nqn.2014-08.org.example:other", 1);
    assert_eq!(status_of(other), Some(Status::CONNECT_PARAMETERS));
    let absent = Disk::connect(address, options, DEFAULT_SUBSYSTEM, 2);
    assert_eq!(status_of(absent), Some(Status::INVALID_NAMESPACE));

    let too_deep = Queue::open(address, options, (0, 0), 32).err().unwrap();
    let Some(Error::Rejected { private_data, .. }) = too_deep.downcast_ref() else {
        panic!("{too_deep}");
    };
    assert_eq!(private_data[..4], [0, 0, 5, 0]);

    let mut unjoined = Queue::open(address, options, (1, 1), 4)?;
    let flush = unjoined.execute(Command::new(opcode::FLUSH, 1, &[]), Payload::None);
    assert_eq!(status_of(flush), Some(Status::OUT_OF_SEQUENCE));
    Ok(())
}

#[test]
fn hosts_that_break_their_queues_or_stall_harm_no_other() -> Result<()> {
    let target = Target::start()?;
    let mut healthy = target.disk()?;

    let mut bad_key = Command::transfer(opcode::READ, 1, 0, 1);
    bad_key.data = Descriptor::keyed(
        RemoteSlice::new(0, 4096, RemoteKey::new(0x100)),
        Descriptor::KEYED,
    );
    for capsule in [bad_key.as_bytes(), &[0; 2 * BLOCK]] {
        assert!(send_raw(&mut target.disk()?.queue, capsule).is_err());
    }
    // These post no receive, so their answers never leave. Together they outnumber the SRQ.
    let mut stalled = Vec::new();
    for _ in 0..5 {
        let mut queue = Queue::open(target.address, &target.options, (1, 1), 64)?;
        for _ in 0..64 {
            queue
                .connection
                .sender()
                .send_inline(0, Command::new_zeroed().as_bytes())?;
            queue.connection.wait()?.status()?;
        }
        stalled.push(queue);
    }
    overwrite_and_verify(&mut healthy, 100, BLOCK)
}
