//! The embedded test suite on aarch64 and under the sanitizers.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::process::Checked;
use crate::toolchain::{AARCH64, Toolchain, UNSUPPORTED, X86_64};

const SUITE: [&str; 6] = [
    "test",
    "--locked",
    "--package",
    "mlx5-direct",
    "--test",
    "suite",
];

const SHORT_PROPERTY_TESTS: &str = "1500";

const LEAKS_ON_PURPOSE: &str = "a_forgotten_batch_or_a_qp_that_will_not_die_keeps_its_buffers";

const NOT_UNDER_QEMU: [&str; 5] = [
    // These read /proc/self/pagemap, where qemu-user does not show what they populated.
    "pools_and_regions_are_faulted_in",
    "ordinary_memory_needs_no_look_at_the_list_of_mappings",
    // qemu-user refuses MCAST_JOIN_GROUP.
    "groups_share_sockets_and_a_source_narrows_no_other_join",
    // These take minutes to emulate.
    "a_hundred_thousand_receives_pass_through_a_list_of_127",
    "the_card_still_matches_past_16_384_and_65_536_unexpected_messages",
];

#[derive(clap::Args)]
pub struct Aarch64Args {
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn aarch64(args: Aarch64Args) -> Result<ExitCode> {
    let toolchain = Toolchain::get()?;
    toolchain
        .cargo()
        .envs([toolchain.aarch64_unwinder()?])
        .args(SUITE)
        .args(["--lib", "--no-fail-fast", "--target", AARCH64, "--"])
        .args(NOT_UNDER_QEMU.iter().flat_map(|test| ["--skip", test]))
        .args(args.filters)
        .env("MLX5_TEST_OPERATIONS", SHORT_PROPERTY_TESTS)
        .run()?;
    Ok(ExitCode::SUCCESS)
}

/// The explanation has to be the first error, or it would drown in those that follow from it.
pub fn unsupported_target() -> Result<ExitCode> {
    let output = Toolchain::get()?
        .cargo()
        .args(["check", "--locked", "--keep-going", "--color", "never"])
        .args(["--package", "mlx5-direct", "--target", UNSUPPORTED])
        .output()?;
    let messages = String::from_utf8_lossy(&output.stderr);
    let first = messages.lines().find(|line| line.starts_with("error"));
    ensure!(
        first.is_some_and(|error| error.contains("mlx5-direct needs Linux on x86-64")),
        "a build for {UNSUPPORTED} does not begin by saying why it fails:\n{messages}"
    );
    println!("{UNSUPPORTED}: {}", first.unwrap_or_default());
    Ok(ExitCode::SUCCESS)
}

#[derive(Clone, Copy, ValueEnum)]
enum Sanitizer {
    Address,
    Thread,
}

#[derive(clap::Args)]
pub struct SanitizeArgs {
    #[arg(ignore_case = true)]
    sanitizer: Sanitizer,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn sanitize(args: SanitizeArgs) -> Result<ExitCode> {
    let toolchain = Toolchain::get()?;
    let mut cargo = toolchain.cargo();
    cargo.args(SUITE).args(["--target", X86_64]);
    match args.sanitizer {
        // Some tests ask for more memory than there is, and expect an error.
        Sanitizer::Address => cargo
            .env("RUSTFLAGS", "-Zsanitizer=address")
            .env("ASAN_OPTIONS", "allocator_may_return_null=1"),
        // It has to see the standard library's own synchronisation.
        Sanitizer::Thread => cargo
            .env("RUSTFLAGS", "-Zsanitizer=thread")
            .env("TSAN_OPTIONS", "halt_on_error=1")
            .arg("-Zbuild-std"),
    };
    // The sanitizers are unstable options.
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("MLX5_TEST_OPERATIONS", SHORT_PROPERTY_TESTS)
        .args(["--", "--skip", LEAKS_ON_PURPOSE])
        .args(args.filters)
        .run()?;
    Ok(ExitCode::SUCCESS)
}
