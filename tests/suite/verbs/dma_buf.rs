//! Memory that the CPU never touches. A memfd stands in for it on the embedded card, and a udmabuf
//! over that memfd on the real kernel. No GPU takes part.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use mlx5_direct::verbs::memory::DmaBuf;
use mlx5_direct::{Access, BufferList, Cause, Held, QpOptions, Refusal, Request, SrqOptions};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::harness::*;

const UDMABUF: &str = "/dev/udmabuf";
const FILE_BYTES: u64 = 64 << 10;
/// Not on a page, so that an address which ignored it would show.
const OFFSET: u64 = 4096 + 24;
const LEN: usize = 20_000;

/// A registered range, with the file through which the test alone sees its bytes.
struct Exported {
    memory: DmaBuf,
    file: File,
}

#[allow(unsafe_code)]
fn export(file: &File) -> anyhow::Result<OwnedFd> {
    const UDMABUF_CREATE: libc::Ioctl = 0x4018_7542;
    if named_device().is_none() {
        return Ok(file.try_clone()?.into());
    }
    fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    // The descriptor with no flags, the offset and the size.
    let request = [file.as_raw_fd() as u64, 0, FILE_BYTES];
    let exporter = File::options().read(true).write(true).open(UDMABUF)?;
    // SAFETY: the kernel only reads the request, and returns a descriptor that nobody owns yet.
    unsafe {
        let fd =
            nix::errno::Errno::result(libc::ioctl(exporter.as_raw_fd(), UDMABUF_CREATE, &request))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

fn new_file() -> anyhow::Result<File> {
    let file = File::from(memfd_create(c"dma-buf", MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(FILE_BYTES)?;
    Ok(file)
}

impl Exported {
    fn new(host: &Host, access: Access) -> anyhow::Result<Self> {
        let file = new_file()?;
        let memory = (host.pd).register_dma_buf(export(&file)?, OFFSET, LEN, access)?;
        Ok(Self { memory, file })
    }

    fn bytes(&self, at: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, OFFSET + at).unwrap();
        bytes
    }
}

fn with_an_exporter(test: impl Fn(&Rig) -> Outcome) -> Outcome {
    if named_device().is_some() && File::options().write(true).open(UDMABUF).is_err() {
        return skip("this kernel has no udmabuf, or this user may not open it");
    }
    on_any_card(test)
}

#[test]
fn it_is_sent_read_into_and_offered_to_a_peer() -> Outcome {
    with_an_exporter(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let ours = Exported::new(&rig.a, Access::empty())?;
        let theirs = Exported::new(&rig.b, ALL_ACCESS)?;
        let bytes = pattern(1, LEN);
        ours.file.write_all_at(&bytes, OFFSET)?;
        let part = |range: std::ops::Range<usize>| ours.memory.clone().part(range);

        b.post_receive(1);
        a.qp.sender().send(1, part(100..3100)?)?;
        assert_eq!(expect(&mut b.cq, 1).data(), &bytes[100..3100]);
        assert!(matches!(
            expect(&mut a.cq, 1).into_memory(),
            Some(Held::DmaBuf(_))
        ));

        let remote = theirs.memory.remote();
        a.qp.sender()
            .write(2, part(0..9000)?, remote.slice(11_000..)?)?;
        drop(expect(&mut a.cq, 2));
        assert_eq!(theirs.bytes(11_000, 9000), &bytes[..9000]);

        // Results this small are what a card could put in a CQE.
        a.qp.sender()
            .read(3, part(15_000..15_008)?, remote.slice(11_000..)?)?;
        assert_eq!(expect(&mut a.cq, 3).data(), b"");
        assert_eq!(ours.bytes(15_000, 8), &bytes[..8]);
        a.qp.sender()
            .post(Request::fetch_add(4, part(16..24)?, remote, 5))?;
        drop(expect(&mut a.cq, 4));
        assert_eq!(ours.bytes(16, 8), [0; 8]);
        assert_ne!(theirs.bytes(0, 8), [0; 8]);

        assert!(part(0..LEN + 1).is_err());
        let message = filled(&mut b.pool, b"not allowed");
        b.qp.sender().write(5, message, ours.memory.remote())?;
        assert_eq!(
            next(&mut b.cq).status().unwrap_err().cause,
            Cause::RemoteAccess
        );
        Ok(())
    })
}

#[test]
fn an_older_queue_that_copies_small_messages_refuses_it_even_in_a_list() -> Outcome {
    with_an_exporter(|rig| {
        let mut end = rig.a.end(&QpOptions::default().receive_segments(2))?;
        let mut srq = rig.a.pd.create_srq(&SrqOptions::new(4))?;
        let memory = Exported::new(&rig.a, Access::empty())?.memory;
        let refused = end.qp.receiver().recv(1, memory.part(..64)?).unwrap_err();
        assert_eq!(refused.reason, Refusal::NotHostMemory);
        let refused = srq.recv(1, refused.buffer).unwrap_err();
        assert_eq!(refused.reason, Refusal::NotHostMemory);

        let mut list = BufferList::with_capacity(2);
        list.push(refused.buffer)?;
        list.push(end.buffer())?;
        let refused = end.qp.receiver().recv(1, list).unwrap_err();
        assert_eq!(refused.reason, Refusal::NotHostMemory);
        let mut list = refused.buffer;
        list.clear();
        list.push(end.buffer().part(..64)?)?;
        Ok(end.qp.receiver().recv(1, list)?)
    })
}

#[test]
fn a_small_message_reaches_it_through_the_card_alone() -> Outcome {
    with_an_exporter(|rig| {
        let older = (rig.b.pd).create_srq(&SrqOptions::new(4).scatter_to_cqe(false))?;
        let exported = Exported::new(&rig.b, Access::empty())?;
        let (mut a, mut b) = rig.pair_with(&QpOptions::default())?;
        assert!(a.qp.options().scatter_to_cqe && !b.qp.options().scatter_to_cqe);
        b.qp.receiver()
            .recv(1, exported.memory.clone().part(7..100)?)?;
        a.qp.sender().send_inline(1, b"small")?;
        let done = expect(&mut b.cq, 1);
        assert_eq!((done.byte_len(), done.data()), (5, &[][..]));
        assert_eq!(exported.bytes(7, 5), b"small");

        let Exported { memory, file } = exported;
        for (mut srq, at) in [
            (older, 200),
            (rig.b.pd.create_srq(&SrqOptions::new(4))?, 300),
        ] {
            let mut a = rig.a.end(&QpOptions::default())?;
            let mut b = (rig.b).end(&QpOptions::default().srq(&srq).scatter_to_cqe(true))?;
            connect(&a.qp, &b.qp)?;
            srq.recv(2, memory.clone().part(at..at + 100)?)?;
            a.qp.sender().send_inline(2, b"shared")?;
            let Some(Held::DmaBuf(memory)) = expect(&mut b.cq, 2).into_memory() else {
                panic!("the dma-buf did not come back");
            };
            let file = file.try_clone()?;
            assert_eq!(Exported { memory, file }.bytes(at as u64, 6), b"shared");
        }
        Ok(())
    })
}

#[test]
fn a_frame_is_refused_where_the_cpu_would_copy_its_header() -> Outcome {
    use mlx5_direct::QpType;
    use mlx5_direct::sim::{Fabric, Profile};
    on_fabric(Fabric::new(), Profile::connectx4_lx(), |rig| {
        assert_ne!(rig.a.device.capabilities().ethernet.inline_header_bytes, 0);
        let mut end = rig.a.end(&QpOptions::new(QpType::RawPacket))?;
        end.qp.activate()?;
        let mut list = BufferList::with_capacity(1);
        list.push(Exported::new(&rig.a, Access::empty())?.memory.part(..60)?)?;
        let refused = end.qp.sender().post(Request::frame(1, list)).unwrap_err();
        assert_eq!(refused.reason, Refusal::NotHostMemory);
        Ok(())
    })
}

#[test]
fn a_bad_descriptor_or_range_is_named() -> Outcome {
    with_an_exporter(|rig| {
        let (fd, (socket, _)) = (export(&new_file()?)?, std::io::pipe()?);
        for (fd, offset, len, complaint) in [
            (fd.as_fd(), 0, 0, "length is zero"),
            (fd.as_fd(), FILE_BYTES, 1, "has no 1 bytes at offset 65536"),
            (fd.as_fd(), u64::MAX, 4096, "has no 4096 bytes"),
            (socket.as_fd(), 0, 4096, "is not a dma-buf"),
        ] {
            let result = rig.a.pd.register_dma_buf(fd, offset, len, ALL_ACCESS);
            let error = result.unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        Ok(())
    })
}

/// Its addresses are offsets, which may equal a pool's. That key would then open others' buffers.
#[test]
fn a_pools_key_is_never_applied_to_it() -> Outcome {
    use mlx5_direct::sim::{Fabric, Profile};
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let pool = rig.a.pd.create_pool(1, 4096)?;
        let (file, offset) = (new_file()?, pool.extent().addr().get() as u64);
        file.set_len(offset + 4096)?;
        let memory = (rig.a.pd).register_dma_buf(&file, offset, 4096, Access::empty())?;
        let applied = pool.key().apply(memory.part(..)?);
        assert_eq!(applied.unwrap_err().reason, Refusal::OtherPool);
        Ok(())
    })
}
