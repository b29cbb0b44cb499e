//! A kernel-bypass driver for NVIDIA ConnectX cards.

mod mlx5;
mod uverbs_ioctl;
mod verbs;
