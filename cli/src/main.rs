//! The `mlx5-direct` command.

fn main() {}
