//! The embedded face: Linux's uverbs and rdma_cm device files, played in-process.
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {}
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Violation {}

#[derive(Clone, Debug, Default)]
pub struct Fabric {}
impl Fabric {
    pub fn new() -> Self {
        Self {}
    }
    pub fn stepped(_seed: u64) -> Self {
        Self {}
    }
    pub fn step(&self) -> bool {
        false
    }
    pub fn run_until_idle(&self) {}
    pub fn add_card(&self, _profile: Profile) -> Card {
        Card {
            fabric: self.clone(),
        }
    }
    pub fn violations(&self) -> Vec<Violation> {
        Vec::new()
    }
}

#[derive(Clone, Debug)]
pub struct Card {
    fabric: Fabric,
}
impl Card {
    pub fn name(&self) -> &str {
        "mlx5_sim0"
    }
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }
    pub fn interface_name(&self) -> &str {
        "sim0"
    }
    pub fn interface_index(&self) -> u32 {
        1000
    }
    pub fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 1)
    }
    pub fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)
    }
}

pub fn open_uverbs(_card: &Card) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
pub fn open_rdma_cm(_fabric: &Fabric) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
pub fn read_sysfs(_card: &Card, _path: &str) -> io::Result<String> {
    Err(io::ErrorKind::NotFound.into())
}

#[derive(Debug)]
pub struct File {
    fd: OwnedFd,
}
impl File {
    pub unsafe fn ioctl(&self, _request: u32, _header: *mut u8) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    pub unsafe fn write(&self, _bytes: &[u8]) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }
    pub fn mmap(&self, _offset: u64, _len: usize, _writable: bool) -> io::Result<(OwnedFd, u64)> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
