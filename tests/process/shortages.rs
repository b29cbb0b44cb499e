//! Errors that must name the host's real trouble, whether or not it has a card.

use mlx5_direct::{Device, Error};
use nix::sys::resource::{Resource, setrlimit};

use crate::harness::Outcome;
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
