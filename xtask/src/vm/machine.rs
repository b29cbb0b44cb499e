//! What a guest is made of.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use mlx5_sim::{Profile, UnknownProfile};

/// One of Debian's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kernel {
    /// From Debian 12
    #[value(name = "6.1")]
    V6_1,
    /// From Debian 13
    #[value(name = "6.12")]
    V6_12,
    /// The newest in Debian 13's backports
    Latest,
}

/// The link type of the cards' ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Link {
    /// InfiniBand, with IPoIB
    #[value(alias = "infiniband")]
    Ib,
    /// Ethernet, with RoCE
    #[value(alias = "ethernet", alias = "roce")]
    Eth,
}

fn write_name(value: &impl ValueEnum, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.pad(value.to_possible_value().ok_or(fmt::Error)?.get_name())
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(self, f)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(self, f)
    }
}

/// Debian packages beyond those that every guest has.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::Args)]
pub struct Packages {
    /// Add packages of Debian 13 to the guest, with all that they depend on
    #[arg(long = "package", value_name = "NAME,...", value_delimiter = ',', value_parser = package)]
    pub whole: Vec<String>,
    /// Add packages without their dependencies
    #[arg(long = "bare-package", value_name = "NAME,...", value_delimiter = ',', value_parser = package)]
    pub bare: Vec<String>,
}

fn profile(text: &str) -> Result<String, UnknownProfile> {
    text.parse::<Profile>().map(|_| text.trim().to_owned())
}

/// Refuses what apt would read as an option, a pattern, a file or a removal.
fn package(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && !name.ends_with('-')
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "+-./".contains(letter));
    valid
        .then_some(name)
        .ok_or("expected a Debian package, such as nvme-cli or fio/trixie-backports")
}

/// The kernel takes `-` and `_` in a module's name for the same.
fn module(text: &str) -> Result<String, &'static str> {
    let name = text.trim().trim_end_matches(".ko").replace('-', "_");
    let valid = !name.is_empty()
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    valid
        .then_some(name)
        .ok_or("expected a kernel module, such as nvmet-rdma")
}

/// The guest's kernel, programs and hardware.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, clap::Args)]
pub struct Machine {
    /// The kernel to boot
    #[arg(long, ignore_case = true, default_value_t = Machine::default().kernel)]
    pub kernel: Kernel,
    /// The link type of the cards
    #[arg(long, ignore_case = true, default_value_t = Machine::default().link)]
    pub link: Link,
    /// Imitate a real card, such as cx4lx, cx5, cx6dx, cx6-ib or vf. It decides the link type
    #[arg(long, value_name = "NAME", conflicts_with = "link", value_parser = profile)]
    pub profile: Option<String>,
    /// One card, two on one link, or none
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=2), default_value_t = Machine::default().cards)]
    pub cards: u8,
    /// Cards that offer no BlueFlame
    #[arg(long)]
    pub no_blueflame: bool,
    /// Ethernet cards in real-time mode, which keep the PTP time themselves
    #[arg(long)]
    pub real_time_clock: bool,
    /// Excuse doorbells for queues that are gone, which unbinding a busy card causes
    #[arg(long)]
    pub late_doorbells: bool,
    /// Virtual processors
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=8), default_value_t = Machine::default().cpus)]
    pub cpus: u8,
    /// The guest's memory
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u8).range(1..=64), default_value_t = Machine::default().memory)]
    pub memory: u8,
    #[command(flatten)]
    pub packages: Packages,
    /// Load more of the kernel's modules, with all that they depend on
    #[arg(long = "module", value_name = "NAME,...", value_delimiter = ',', value_parser = module)]
    pub modules: Vec<String>,
    /// A further host directory to show in the guest, under the same path
    #[arg(long = "share", value_name = "DIR")]
    pub shares: Vec<PathBuf>,
    /// Print the guest's console on standard error
    #[arg(long)]
    pub console: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            kernel: Kernel::V6_12,
            link: Link::Ib,
            profile: None,
            cards: 1,
            no_blueflame: false,
            real_time_clock: false,
            late_doorbells: false,
            cpus: 1,
            memory: 1,
            packages: Packages::default(),
            modules: Vec::new(),
            shares: Vec::new(),
            console: false,
        }
    }
}

impl Machine {
    fn card(&self) -> Profile {
        let profile = match (&self.profile, self.link) {
            (Some(name), _) => name.parse().expect("the option's parser has checked it"),
            (None, Link::Ib) => Profile::infiniband(),
            // Unlike a real Ethernet port, so that the tag list is tested on both link types.
            (None, Link::Eth) => Profile::roce().tag_matching(true),
        };
        profile
            .blueflame(!self.no_blueflame)
            .real_time_clock(self.real_time_clock)
    }

    /// The link type, whether it was chosen by name or by a profile.
    pub fn link(&self) -> Link {
        match self.card().link() {
            mlx5_sim::Link::InfiniBand => Link::Ib,
            mlx5_sim::Link::Ethernet => Link::Eth,
        }
    }

    /// One profile for each card.
    pub(super) fn profiles(&self) -> Vec<Profile> {
        vec![self.card(); self.cards.into()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_reach_apt_and_the_guests_shell() {
        assert_eq!(package(" G++ ").as_deref(), Ok("g++"));
        assert_eq!(module("nvmet-rdma.ko").as_deref(), Ok("nvmet_rdma"));
        for text in ["", "-o=x", "./x.deb", "a b", "?essential", "../x", "a*"] {
            assert!(package(text).is_err() && module(text).is_err(), "{text}");
        }
    }
}
