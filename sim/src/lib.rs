//! A software ConnectX card.

mod card;
pub mod embedded;
#[cfg(feature = "pci")]
pub mod pci;

pub use embedded::{Card, Fabric, Profile, Violation};
