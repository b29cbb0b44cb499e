#![doc = include_str!("../README.md")]

mod card;
pub mod embedded;
#[cfg(feature = "pci")]
pub mod pci;

pub use card::{
    CardId, CqNumber, Defect, EthernetFeatures, Fault, Impairment, InlineHeaders, InlineLayer,
    Limits, Link, Profile, QpNumber, Quirks, Rule, UnknownProfile, Violation,
};
pub use embedded::{Card, Command, Fabric, LiveObjects, QueueMemory, Ring, Via};
