//! Errors that must name the host's real trouble, whether or not it has a card.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mlx5_direct::ethernet::tcp::{Path, Session, SessionOptions};
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::verbs::dc::DcPoolOptions;
use mlx5_direct::{Device, Error, MacAddress};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::harness::{Outcome, on_fabric};
use crate::{alone, in_child};

#[test]
fn no_descriptors_is_not_no_card() -> Outcome {
    let _turn = alone();
    in_child(|| {
        setrlimit(Resource::RLIMIT_NOFILE, 0, 0)?;
        for error in [
            Device::list().unwrap_err(),
            Device::open("mlx5_0").unwrap_err(),
        ] {
            assert_eq!(error.errno(), Some(libc::EMFILE), "{error}");
        }
        Ok(())
    })
}

/// Lets the address space grow by one more `step` at each try, so that each large allocation fails
/// in turn. Each such failure must blame `field`. It gives the first other result.
fn once_memory_suffices<T>(
    field: &str,
    step: u64,
    create: impl Fn() -> Result<T, Error>,
) -> Result<Result<T, Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"));
    let kib: u64 = size
        .context("VmSize")?
        .trim_end_matches("kB")
        .trim()
        .parse()?;
    let (usual, most) = getrlimit(Resource::RLIMIT_AS)?;
    for steps in 1..64 {
        setrlimit(Resource::RLIMIT_AS, (kib << 10) + steps * step, most)?;
        let result = create();
        setrlimit(Resource::RLIMIT_AS, usual, most)?;
        match result {
            Err(Error::NoMemory { reason, .. }) => assert!(reason.contains(field), "{reason}"),
            _ if steps == 1 => bail!("memory was never short"),
            other => return Ok(other),
        }
    }
    bail!("memory never sufficed")
}

#[test]
fn the_longest_dc_backlog_is_an_error_until_memory_suffices() -> Outcome {
    let _turn = alone();
    in_child(|| {
        on_fabric(Fabric::stepped(1), Profile::infiniband(), |rig| {
            let create = |backlog| {
                let options = DcPoolOptions::default().initiators(1).backlog(backlog);
                let cq = rig.a.device.create_cq(options.cq_capacity())?;
                rig.a.pd.create_dc_pool(&options, cq)
            };
            const LIMIT: u32 = 1 << 20;
            for backlog in [LIMIT + 1, u32::MAX] {
                assert_eq!(over_limit(create(backlog)), Some(("backlog", LIMIT.into())));
            }
            let pool = once_memory_suffices("backlog", 8 << 20, || create(LIMIT))??;
            assert_eq!(pool.options().backlog, LIMIT);
            Ok(())
        })
    })
}

#[test]
fn the_largest_session_buffer_is_an_error_until_memory_suffices() -> Outcome {
    let _turn = alone();
    in_child(|| {
        on_fabric(Fabric::stepped(1), Profile::roce(), |rig| {
            let [local_mac, next_hop_mac] =
                [&rig.a, &rig.b].map(|host| MacAddress::new(host.card().mac()));
            let path = Path {
                local_mac,
                next_hop_mac,
                vlan: None,
                mtu: 1500,
            };
            let (local, peer) = ("192.0.2.1:40000".parse()?, "192.0.2.2:9000".parse()?);
            let options = SessionOptions::default()
                .local(Some(local))
                .path(Some(path));
            let options = options.connect_timeout(Duration::ZERO);
            let connect =
                |buffer| Session::connect(&rig.a.device, peer, &options.clone().buffer(buffer));
            const LIMIT: u32 = 1 << 30;
            for buffer in [LIMIT + 1, u32::MAX] {
                assert_eq!(over_limit(connect(buffer)), Some(("buffer", LIMIT.into())));
            }
            // Nobody listens on the other card.
            let sent = once_memory_suffices("buffer", 256 << 20, || connect(LIMIT))?;
            assert!(matches!(sent, Err(Error::TimedOut { .. })), "{sent:?}");
            Ok(())
        })
    })
}

fn over_limit<T>(result: Result<T, Error>) -> Option<(&'static str, u64)> {
    match result {
        Err(Error::OverLimit { field, limit, .. }) => Some((field, limit)),
        _ => None,
    }
}

/// Makes this process's kernel answer `MADV_POPULATE_WRITE` as one before 5.14 does.
fn forget_populate() -> Outcome {
    const LOAD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
    const SKIP_UNLESS: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
    const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    let third_argument = std::mem::offset_of!(libc::seccomp_data, args) + 2 * size_of::<u64>();
    let mut filter = [
        (LOAD, 0, 0),
        (SKIP_UNLESS, libc::SYS_madvise as u32, 3),
        (LOAD, third_argument as u32, 0),
        (SKIP_UNLESS, libc::MADV_POPULATE_WRITE as u32, 1),
        (RETURN, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        (RETURN, libc::SECCOMP_RET_ALLOW, 0),
    ]
    .map(|(code, k, jf)| libc::sock_filter { code, jt: 0, jf, k });
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the kernel copies `program` and its instructions, which outlive the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

#[test]
fn an_old_kernel_is_refused_at_open() -> Outcome {
    let _turn = alone();
    in_child(|| {
        forget_populate()?;
        let error = Device::open("mlx5_0").unwrap_err();
        assert!(matches!(error, Error::Unsupported { .. }), "{error}");
        assert!(error.to_string().contains("Linux 5.14"), "{error}");
        Ok(())
    })
}
