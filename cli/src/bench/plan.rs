//! What one measurement is, as both of its ends know it.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use mlx5_direct::tagged::TagOptions;
use serde::{Deserialize, Serialize};

use crate::quantity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Latency: half a ping-pong's round trip, or the whole of a read
    #[value(alias = "latency")]
    Lat,
    /// Messages a second
    Rate,
    /// Bandwidth
    #[value(alias = "bandwidth")]
    Bw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
    /// Through the tag endpoint
    #[value(alias = "tag")]
    Tagged,
    /// Raw Ethernet
    #[value(alias = "frame")]
    Frames,
}

impl Operation {
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::from_str(text.trim(), true)
            .map_err(|_| "write send, write, read, tagged or frames".into())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub kind: Kind,
    pub op: Operation,
    pub size: usize,
    pub warmup: u64,
    pub count: u64,
    pub depth: u32,
    pub batch: u32,
    /// Whether the data is copied into the request.
    pub inline: bool,
    /// These two are for the queue that receives frames.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stride: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compression: bool,
}

impl Plan {
    const MAX_DEPTH: u32 = 4096;
    /// What each of an end's pools may take.
    const MAX_POOL: usize = 1 << 30;

    /// The deepest queue, up to `depth`, whose buffers stay within the limit.
    pub fn fitting_depth(depth: u32, size: usize) -> u32 {
        depth.min((Self::MAX_POOL / size.max(1)).max(1) as u32)
    }

    pub fn check_depth(depth: u32) -> Result<()> {
        ensure!(
            (1..=Self::MAX_DEPTH).contains(&depth),
            "--depth is {depth}, and must be from 1 to {}",
            Self::MAX_DEPTH
        );
        Ok(())
    }

    /// A listener checks too, since the plan comes from its peer.
    pub fn check(&self) -> Result<()> {
        let Self {
            size, depth, batch, ..
        } = *self;
        ensure!(
            (1..=TagOptions::MAX_MESSAGE).contains(&size),
            "--size is {size}, and must be from 1 byte to 1 GiB"
        );
        Self::check_depth(depth)?;
        ensure!(
            depth == Self::fitting_depth(depth, size),
            "{depth} buffers of {size} bytes exceed the limit of 1 GiB"
        );
        ensure!(
            (1..=depth).contains(&batch),
            "--batch is {batch}, and must be from 1 to the depth of {depth}"
        );
        if self.op == Operation::Frames {
            ensure!(
                self.kind != Kind::Lat,
                "frames are measured by `rate` or `bw`"
            );
            ensure!(
                (60..=9014).contains(&size),
                "--size is {size}, and a frame has from 60 to 9014 bytes"
            );
        }
        ensure!(
            self.warmup.checked_add(self.count).is_some(),
            "--warmup and --count are too large"
        );
        Ok(())
    }
}

/// The sizes of a sweep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

impl Sizes {
    /// A list such as `8,64,4k`, in which `8..1M` stands for every doubling between the two.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut sizes = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once("..").unwrap_or((item, item));
            let (first, last) = (
                quantity::size(first)?,
                quantity::size(last.trim_start_matches('='))?,
            );
            if first == 0 || first > last {
                return Err("a size is at least 1, and a range goes upwards, as in 8..1M".into());
            }
            sizes.extend(
                std::iter::successors(Some(first), |size| size.checked_mul(2))
                    .take_while(|&size| size < last),
            );
            sizes.push(last);
        }
        Ok(Self(sizes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_doubles_and_ends_on_its_last_size() {
        assert_eq!(
            Sizes::parse("3, 1k .. 5K,8..=16"),
            Ok(Sizes(vec![3, 1024, 2048, 4096, 5120, 8, 16]))
        );
        for text in ["0..8", "8..4", "8,", "..8"] {
            assert!(Sizes::parse(text).is_err(), "{text}");
        }
    }
}
