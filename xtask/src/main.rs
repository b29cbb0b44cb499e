//! Developer commands: `cargo xtask --help`.

mod process;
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
    /// Run rdma-core's own Python tests on the software card
    Upstream(upstream::Args),
    /// The guest's end of `vm`
    #[command(hide = true)]
    VmAgent,
}

fn main() -> anyhow::Result<ExitCode> {
    match Task::parse() {
        Task::Vm(args) => vm::command::run(args),
        Task::VmTest(args) => vm_test::run(args),
        Task::Upstream(args) => upstream::run(args),
        Task::VmAgent => vm::agent::serve(),
    }
}
