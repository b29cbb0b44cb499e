//! Pools, regions, the caller's own memory, and the raw layer.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::NonNull;

use memmap2::{MmapMut, MmapOptions};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::{
    Access, Cause, Error, NumaNode, Pages, Placement, PoolOptions, Region, RemoteSlice, raw,
};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::{failure, refused};
use crate::harness::{
    ALL_ACCESS, Outcome, Rig, expect, filled, named_device, on_any_card, on_fabric, pattern, skip,
};

const HUGE_PAGE: usize = 2 << 20;

/// Checks that a peer can write and read `region` at `offset`.
fn exercise(rig: &Rig, region: &Region, offset: usize) -> Outcome {
    let (mut a, _b) = rig.pair()?;
    let (message, mut landed) = (pattern(offset as u64, 100), [0; 100]);
    let remote =
        RemoteSlice::from_bytes(&region.remote().to_bytes())?.slice(offset..offset + 100)?;
    a.qp.sender()
        .write(1, filled(&mut a.pool, &message), remote)?;
    a.qp.sender()
        .read(2, filled(&mut a.pool, &[0; 100]), remote)?;
    expect(&mut a.cq, 1).status()?;
    assert_eq!(
        expect(&mut a.cq, 2).into_buffer().as_deref(),
        Some(&*message)
    );
    region.read_at(offset, &mut landed)?;
    assert_eq!(landed[..], message);
    Ok(())
}

fn map_shared(file: &File, len: usize) -> std::io::Result<MmapMut> {
    file.set_len(len as u64)?;
    // SAFETY: the file has no name, so nothing else can change it.
    unsafe { MmapMut::map_mut(file) }
}

/// The value of a `name: value` line of a file in /proc.
fn figure(text: &str, name: &str) -> usize {
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .expect(name);
    line.trim_matches([':', ' ', 'k', 'B']).parse().expect(name)
}

fn free_huge_pages() -> usize {
    let free = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    free.map_or(0, |text| text.trim().parse().expect("a count"))
}

/// What `/proc/self/{file}` says from the mapping that starts at `address` on.
fn about_mapping(file: &str, address: usize) -> anyhow::Result<String> {
    let text = fs::read_to_string(Path::new("/proc/self").join(file))?;
    let at = text.find(&format!("\n{address:x}")).expect("the mapping");
    Ok(text[at + 1..].to_owned())
}

#[test]
fn a_pools_buffers_are_aligned_apart_and_all_come_back() -> Outcome {
    on_any_card(|rig| {
        for (size, alignment) in [(1, 1), (100, 512), (4097, 4096), (10, 1 << 16)] {
            let mut pool = rig
                .a
                .pd
                .create_pool_with(&PoolOptions::new(5, size).alignment(alignment))?;
            let buffers: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
            let starts: Vec<_> = buffers.iter().map(|it| it.as_ptr().addr()).collect();
            assert!(starts.iter().all(|start| start % alignment.max(64) == 0));
            assert!(starts.is_sorted_by(|a, b| a + size <= *b) && starts.len() == 5);
            assert!(
                buffers
                    .iter()
                    .all(|it| it.len() == size && it.remote().is_none())
            );
            std::thread::spawn(|| drop(buffers))
                .join()
                .expect("no panic");
            assert_eq!(pool.available(), 5);
        }
        Ok(())
    })
}

#[test]
fn a_peer_may_read_a_pool_that_asks_for_it_and_never_write_it() -> Outcome {
    on_any_card(|rig| {
        let (mut a, _b) = rig.pair()?;
        let options = PoolOptions::new(2, 64)
            .remote_read(true)
            .relaxed_ordering(true);
        let published = filled(
            &mut rig.b.pd.create_pool_in(vec![0; 400], &options)?,
            b"published",
        )
        .freeze();
        let remote = published.remote().expect("a readable pool");
        a.qp.sender()
            .read(1, filled(&mut a.pool, &[0; 9]), remote)?;
        assert_eq!(
            expect(&mut a.cq, 1).into_buffer().as_deref(),
            Some(&*published)
        );
        a.qp.sender().write_inline(2, b"defaced", remote)?;
        assert_eq!(
            (failure(&mut a.cq), &*published),
            ((2, Cause::RemoteAccess), &b"published"[..])
        );
        let error = refused(
            rig.b.pd.create_pool_in(vec![1; 100], &options),
            "size of the buffers",
        );
        assert_eq!(error.memory, [1; 100]);
        Ok(())
    })
}

#[test]
fn a_pool_has_relaxed_ordering_unless_it_is_turned_off() -> Outcome {
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let fabric = rig.a.card().fabric();
        let default = PoolOptions::new(1, 64);
        for (options, relaxed) in [(default, true), (default.relaxed_ordering(false), false)] {
            fabric.start_command_log();
            let _pool = rig.a.pd.create_pool_with(&options)?;
            let log = fabric.take_command_log();
            let access = 1 | u32::from(relaxed) << 20;
            assert!(
                log[0].detail.contains(&format!("access: {access} ")),
                "{log:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn pools_and_regions_are_faulted_in() -> Outcome {
    // The embedded card touches only a sample of a registration this large.
    const LEN: usize = 20 << 20;
    on_fabric(Fabric::new(), Profile::roce(), |rig| {
        let buffer = rig.a.pd.create_pool(1, LEN)?.take().expect("a free buffer");
        let region = rig.a.pd.create_region(LEN, Access::empty())?;
        let page = figure(&fs::read_to_string("/proc/self/smaps")?, "KernelPageSize") << 10;
        for start in [buffer.as_ptr().addr(), region.remote().address() as usize] {
            let mut entries = vec![0; LEN / page * 8];
            File::open("/proc/self/pagemap")?
                .read_exact_at(&mut entries, (start / page * 8) as u64)?;
            // Present, and not the zero page that everyone shares.
            assert!(entries.chunks(8).all(|entry| entry[7] & 0x81 == 0x81));
        }
        Ok(())
    })
}

#[test]
fn huge_pages_back_a_pool_a_region_and_a_callers_file() -> Outcome {
    if free_huge_pages() < 4 {
        return skip("it needs four free huge pages of 2 MiB");
    }
    on_any_card(|rig| {
        let placement = Placement::new().pages(Pages::Huge2MiB);
        let before = free_huge_pages();
        let mut pool = rig
            .a
            .pd
            .create_pool_with(&PoolOptions::new(3, 1 << 20).placement(placement))?;
        let region =
            rig.b
                .pd
                .create_region_with(5000, ALL_ACCESS, placement.node(NumaNode::OfCard))?;
        let buffer = filled(&mut pool, b"from a huge page");
        for start in [buffer.as_ptr().addr(), region.remote().address() as usize] {
            assert_eq!(
                figure(&about_mapping("smaps", start)?, "KernelPageSize"),
                2048
            );
        }
        assert_eq!((free_huge_pages(), region.len()), (before - 3, 5000));
        exercise(rig, &region, 4900)?;
        let (mut a, mut b) = rig.pair()?;
        b.post_receive(1);
        a.qp.sender().send(2, buffer)?;
        assert_eq!(expect(&mut b.cq, 1).data(), b"from a huge page");

        let file = File::from(memfd_create(
            "huge",
            MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB,
        )?);
        exercise(
            rig,
            &rig.b
                .pd
                .register(map_shared(&file, HUGE_PAGE)?, ALL_ACCESS)?,
            HUGE_PAGE - 100,
        )?;
        expect(&mut a.cq, 2).status()?;
        drop((pool, region, file));
        if let Ok(file) = tempfile::tempfile_in("/dev/hugepages") {
            exercise(
                rig,
                &rig.b
                    .pd
                    .register(map_shared(&file, HUGE_PAGE)?, ALL_ACCESS)?,
                0,
            )?;
        }
        Ok(())
    })
}

#[test]
fn a_lack_of_huge_pages_says_how_to_reserve_them() -> Outcome {
    on_any_card(|rig| {
        for (pages, path) in [
            (Pages::Huge2MiB, "hugepages-2048kB/nr_hugepages"),
            (Pages::Huge1GiB, "hugepages-1048576kB"),
        ] {
            let options =
                PoolOptions::new(1 << 14, 1 << 30).placement(Placement::new().pages(pages));
            assert!(matches!(
                refused(rig.a.pd.create_pool_with(&options), path),
                Error::NoMemory { .. }
            ));
            refused(rig.a.pd.create_pool_in(vec![0; 64], &options), "placement");
        }
        Ok(())
    })
}

#[test]
fn a_pool_lies_on_the_node_that_it_asks_for_or_fails() -> Outcome {
    on_any_card(|rig| {
        let create = |node| {
            rig.a.pd.create_pool_with(
                &PoolOptions::new(16, 4096).placement(Placement::new().node(node)),
            )
        };
        let node = rig.a.device.info().numa_node.unwrap_or(0);
        let buffer = match create(NumaNode::Number(node)) {
            Err(error @ Error::Unsupported { .. }) => return skip(&error.to_string()),
            created => created?.take().expect("a free buffer"),
        };
        let about = about_mapping("numa_maps", buffer.as_ptr().addr())?;
        let words: Vec<_> = about.lines().next().expect("a line").split(' ').collect();
        let nodes: Vec<_> = words
            .iter()
            .filter_map(|it| it.strip_prefix('N')?.split('=').next())
            .collect();
        assert_eq!(
            (words[1], nodes),
            (&*format!("bind:{node}"), vec![&*node.to_string()])
        );
        refused(
            create(NumaNode::Number(1000)),
            "NUMA node 1000 does not exist",
        );
        match create(NumaNode::OfCard) {
            Err(_)
                if rig.a.device.info().numa_node.is_none()
                    && Path::new("/sys/devices/system/node/node1").exists() => {}
            created => assert_eq!(created?.available(), 16),
        }
        Ok(())
    })
}

#[test]
fn the_callers_memory_is_registered_and_comes_back() -> Outcome {
    on_any_card(|rig| {
        let region = rig
            .b
            .pd
            .register(vec![1u8; 1000], ALL_ACCESS | Access::RELAXED_ORDERING)?;
        exercise(rig, &region, 900)?;
        assert!(
            region.remote().slice(901..1001).is_err() && region.write_at(999, &[0; 2]).is_err()
        );
        assert!(region.read_at(usize::MAX, &mut [0]).is_err() && region.atomic_u64(1000).is_err());
        let (remote, clone) = (region.remote(), region.clone());
        let region = region
            .into_inner::<Vec<u8>>()
            .expect_err("a clone is alive");
        drop(clone);
        let memory = region.into_inner::<Vec<u8>>().expect("the last handle");
        assert_eq!(memory, [vec![1; 900], pattern(900, 100)].concat());
        let (mut a, _b) = rig.pair()?;
        a.qp.sender().write_inline(1, b"too late", remote)?;
        assert_eq!(failure(&mut a.cq), (1, Cause::RemoteAccess));
        Ok(())
    })
}

#[test]
fn shared_mappings_of_memory_files_work() -> Outcome {
    on_any_card(|rig| {
        for file in [
            tempfile::tempfile_in("/dev/shm")?,
            memfd_create("a b", MFdFlags::empty())?.into(),
        ] {
            exercise(
                rig,
                &rig.b.pd.register(map_shared(&file, 8192)?, ALL_ACCESS)?,
                4050,
            )?;
            let mut landed = [0; 100];
            file.read_exact_at(&mut landed, 4050)?;
            assert_eq!(landed[..], pattern(4050, 100));
        }
        Ok(())
    })
}

#[test]
fn a_writable_shared_mapping_of_a_disk_file_is_refused_by_name() -> Outcome {
    let directory =
        std::env::var("MLX5_TEST_DISK").unwrap_or(env!("CARGO_TARGET_TMPDIR").to_owned());
    let on_disk = statfs(Path::new(&directory)).is_ok_and(|it| it.filesystem_type() != TMPFS_MAGIC);
    let file = tempfile::Builder::new()
        .prefix("a journal")
        .tempfile_in(&directory)
        .ok();
    let Some(file) = file.filter(|file| on_disk && map_shared(file.as_file(), 8192).is_ok()) else {
        return skip("it needs MLX5_TEST_DISK to name a directory on a disk");
    };
    on_any_card(|rig| {
        let (pd, name) = (
            &rig.b.pd,
            format!("mapping of the disk file {:?}", file.path().canonicalize()?),
        );
        let map = refused(
            pd.register(map_shared(file.as_file(), 8192)?, Access::empty()),
            &name,
        )
        .memory;
        let mut map = refused(pd.create_pool_in(map, &PoolOptions::new(1, 64)), &name).memory;
        // SAFETY: the mapping outlives both registrations, and the card is given no work.
        unsafe {
            let bytes = NonNull::from(&mut map[5000..5001]);
            refused(
                raw::Registration::new(pd, bytes, Access::REMOTE_WRITE),
                &name,
            );
            // A mapping that the card only reads does the file no harm.
            raw::Registration::new(pd, bytes, Access::REMOTE_READ)?.deregister()?;
        }
        // SAFETY: nothing else changes the file.
        let private = unsafe { MmapOptions::new().map_copy(file.as_file()) }?;
        exercise(rig, &pd.register(private, ALL_ACCESS)?, 0)
    })
}

#[test]
fn a_region_reaches_past_4_gib() -> Outcome {
    const LEN: usize = (4 << 30) + (1 << 20);
    let available = figure(&fs::read_to_string("/proc/meminfo")?, "MemAvailable") << 10;
    if named_device().is_some() && available < LEN + (512 << 20) {
        return skip("a kernel would pin more memory than is free");
    }
    on_any_card(|rig| {
        let region = rig.b.pd.register(
            MmapOptions::new().len(LEN).no_reserve_swap().map_anon()?,
            ALL_ACCESS,
        )?;
        for offset in [(4 << 30) - 50, LEN - 100] {
            exercise(rig, &region, offset)?;
        }
        let (mut a, mut b) = rig.pair()?;
        a.post_receive(1);
        b.qp.sender().send(2, region.clone().part(LEN - 100..)?)?;
        assert_eq!(expect(&mut a.cq, 1).data(), pattern(LEN as u64 - 100, 100));
        // Where a 32-bit offset would have put them.
        for offset in [0, (1 << 20) - 100] {
            let mut bytes = [1; 100];
            region.read_at(offset, &mut bytes)?;
            assert_eq!(bytes, [0; 100]);
        }
        refused(region.part(..), "limit of 1073741824");
        Ok(())
    })
}

#[test]
fn raw_segments_send_receive_and_read() -> Outcome {
    on_any_card(|rig| {
        let (mut a, mut b) = rig.pair()?;
        let (mut ours, mut theirs) = ([pattern(6, 100), vec![0; 100]].concat(), vec![0u8; 200]);
        let (our_bytes, their_bytes) =
            (NonNull::from(&mut ours[..]), NonNull::from(&mut theirs[..]));
        // SAFETY: both vectors outlive their registrations, and are not touched until those are gone.
        let (local, remote) = unsafe {
            (
                raw::Registration::new(&rig.a.pd, our_bytes, Access::LOCAL_WRITE)?,
                raw::Registration::new(
                    &rig.b.pd,
                    their_bytes,
                    Access::LOCAL_WRITE | Access::REMOTE_READ,
                )?,
            )
        };
        let segment = |bytes: NonNull<[u8]>, key, at, len| {
            // SAFETY: each range is inside its registration, and each request completes below.
            unsafe { raw::Segment::new(bytes.cast::<u8>().as_ptr().add(at), len, key) }
        };
        // The second is short enough to arrive in its CQE.
        for (at, len) in [(0, 80), (80, 20)] {
            b.qp.receiver()
                .recv(1, segment(their_bytes, remote.local_key(), at, 100))?;
            a.qp.sender()
                .send(2, segment(our_bytes, local.local_key(), at, len))?;
            let done = expect(&mut b.cq, 1);
            assert_eq!((done.byte_len(), done.data()), (len as usize, &[][..]));
            assert!(done.into_memory().is_none() && expect(&mut a.cq, 2).into_memory().is_none());
        }
        a.qp.sender().read(
            3,
            segment(our_bytes, local.local_key(), 100, 100),
            remote.remote(),
        )?;
        expect(&mut a.cq, 3).status()?;
        local.deregister()?;
        remote.deregister()?;
        assert_eq!(
            (ours, &theirs[..100]),
            (pattern(6, 100).repeat(2), &*pattern(6, 100))
        );
        Ok(())
    })
}
