//! A kernel-bypass driver for NVIDIA ConnectX cards, with no libibverbs and no C.
//!
//! **It has not yet run on silicon.** `HARDWARE.md` has the evidence so far.
//!
//! A post moves its buffer into the queue, and the request's [`Completion`] moves it back. Handles
//! can be dropped in any order. The data path never allocates, locks or enters the kernel.
//!
//! | To | Start at |
//! |---|---|
//! | Connect by IP address | [`cm`] |
//! | Send and receive by tag | [`tagged`] |
//! | Open a card, and connect by hand | [`Device`], [`ProtectionDomain::create_qp`], [`QpHandle::connect`] |
//! | Post and poll | [`Sender`], [`Request`], [`Receiver`], [`Srq`], [`CompletionQueue`] |
//! | Register memory | [`Pool`], [`Region`], [`raw`] |
//! | Receive market data and send orders | [`ethernet`] |
//! | Take raw Ethernet frames | [`QpHandle::subscribe`], [`FlowRule`], [`Clock`] |
//!
//! The `sim` feature adds a software card for tests, `tokio` awaitable connections and completions,
//! and `smoltcp` TCP sessions.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!(
    "mlx5-direct needs Linux on x86-64 or little-endian aarch64: it speaks the Linux RDMA ABI, and \
     has the barriers that order memory against the card for those two architectures only"
);

pub mod cm;
pub mod ethernet;
mod mlx5;
mod os;
pub mod tagged;
pub mod types;
mod uverbs_ioctl;
pub mod verbs;

// The names that most programs use. Every other name is in its topic's module alone.
pub use ethernet::{Flow, Subscription};
pub use mlx5::completion::Completion;
pub use mlx5::cqe::{Checksum, FrameInfo, VlanTag};
pub use mlx5::operation::shape;
pub use mlx5::payload::{Inline, InlineParts, Source, Target};
pub use mlx5::request::Request;
pub use mlx5::tm::{
    BadTagHeader, ListOptions, RendezvousHeader, TagHandle, TagHeader, TagOpcode, UnexpectedCount,
};
pub use mlx5::wqe::Destination;
pub use mlx5::wqe::ethernet::FrameSource;
/// The software card, for testing a program without hardware.
#[cfg(feature = "sim")]
pub use mlx5_sim as sim;
pub use types::{
    Access, AckTimeout, AddressAttributes, AsyncEvent, BadRemoteSlice, Capabilities, Cause,
    CqNumber, DeviceInfo, DeviceOptions, Error, EthernetCapabilities, Failure, FlowRule, Gid,
    GidEntry, GidIndex, GidType, GlobalRoute, Guid, IpMatch, Lid, LinkLayer, LocalKey, MacAddress,
    Masked, Missing, Mtu, Op, OutOfBounds, PortInfo, PortMatch, PortNumber, PortState, Psn,
    QpAttributes, QpFlags, QpNumber, QpState, QpType, QueueKey, Refusal, Refused, RemoteKey,
    RemoteSlice, Result, RnrRetry, RnrTimer, SrqNumber, TagCapabilities, Transport,
};
pub use verbs::cq::{CompletionQueue, CqHandle, CqOptions, CqeSize, Wake};
pub use verbs::memory::{
    Buffer, BufferList, Frozen, Held, NotRegistered, NumaNode, Pages, Part, Placement, Pool,
    PoolOptions, Region, raw,
};
pub use verbs::qp::{
    Batch, QpHandle, QpInfo, QpOptions, QueuePair, Receiver, Sender, SharedSender,
};
pub use verbs::srq::{Srq, SrqHandle, SrqInfo, SrqOptions, TagList, TagSrq, TagSrqOptions};
pub use verbs::{
    AddressHandle, Clock, ConnectOptions, Datagram, DatagramSource, Device, Endpoint, GidChoice,
    ProtectionDomain, PtpTime, ReceivedRoute, Recipient, Timestamp, XrcDomain, XrcOpen,
};

/// Runs the manual's examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/errors.md")]
    struct Errors;
    #[doc = include_str!("../docs/ethernet.md")]
    struct Ethernet;
    #[doc = include_str!("../docs/loans.md")]
    struct Loans;
    #[doc = include_str!("../docs/line-rate.md")]
    struct LineRate;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/servers.md")]
    struct Servers;
    #[doc = include_str!("../docs/software-card.md")]
    struct SoftwareCard;
    #[doc = include_str!("../docs/trading.md")]
    struct Trading;
    #[doc = include_str!("../docs/verbs.md")]
    struct Verbs;
}
