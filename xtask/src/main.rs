//! Developer commands: `cargo xtask --help`.

mod capi;
mod count_peers;
mod loom_mutants;
mod machine_code;
mod other_builds;
mod process;
mod toolchain;
mod upstream;
mod vm;
mod vm_test;

use std::process::ExitCode;

use clap::Parser;

/// Developer commands for mlx5-direct.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a program on a real Linux kernel whose mlx5 drivers are bound to the software card
    Vm(vm::command::Args),
    /// Run the scenarios in xtask/scenarios on real kernels
    VmTest(vm_test::Args),
    /// Install the C API under a scratch prefix, and build and run C and C++ programs from there
    CapiTest(capi::Args),
    /// Run rdma-core's own Python tests on the software card
    Upstream(upstream::Args),
    /// Count the instructions that UCX and DPDK run for a message, on the software card
    CountPeers(count_peers::Args),
    /// Weaken each ordering and barrier of the rings in turn, and expect a loom model to fail
    LoomMutants(loom_mutants::Args),
    /// Check the barriers and doorbell stores in release builds for x86-64 and aarch64
    MachineCode,
    /// Run the embedded tests on aarch64 under qemu-user, built by the oldest supported Rust
    Aarch64(other_builds::Aarch64Args),
    /// Check that a build for an unsupported target says why it fails
    UnsupportedTarget,
    /// Run the embedded suite under AddressSanitizer or ThreadSanitizer
    Sanitize(other_builds::SanitizeArgs),
    /// The guest's end of `vm`
    #[command(hide = true)]
    VmAgent,
}

fn main() -> anyhow::Result<ExitCode> {
    match Task::parse() {
        Task::Vm(args) => vm::command::run(args),
        Task::VmTest(args) => vm_test::run(args),
        Task::CapiTest(args) => capi::test(args),
        Task::Upstream(args) => upstream::run(args),
        Task::CountPeers(args) => count_peers::run(args),
        Task::LoomMutants(args) => loom_mutants::run(args),
        Task::MachineCode => machine_code::run(),
        Task::Aarch64(args) => other_builds::aarch64(args),
        Task::UnsupportedTarget => other_builds::unsupported_target(),
        Task::Sanitize(args) => other_builds::sanitize(args),
        Task::VmAgent => vm::agent::serve(),
    }
}
