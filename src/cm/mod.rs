//! Connections by IP address and port, in the manner of `std::net`.
//!
//! A whole client, here against an echo server on the embedded software card. On a real card,
//! `cm::connect("192.0.2.7:7471")` finds the device by itself.
//!
//! ```
//! # use mlx5_direct::{Device, Op, Result};
//! # let card = mlx5_sim::Fabric::new().add_card(mlx5_sim::Profile::roce());
//! # let pd = Device::open_sim(&card)?.create_pd()?;
//! # let mut listener = cm::Listener::bind_with((card.ipv4(), 7471), &cm::Options::on(&pd))?;
//! # let server = listener.local_addr();
//! # let echo = std::thread::spawn(move || -> Result<()> {
//! #     let mut peer = listener.accept()?;
//! #     let buffer = peer.pd().create_pool(1, 64)?.take().unwrap();
//! #     peer.receiver().recv(0, buffer)?;
//! #     let message = peer.wait()?.into_buffer().unwrap();
//! #     peer.sender().send(0, message)?;
//! #     while peer.wait().is_ok() {}
//! #     Ok(())
//! # });
//! use mlx5_direct::cm;
//!
//! let mut connection = cm::connect_with(server, &cm::Options::on(&pd))?;
//! let mut pool = connection.pd().create_pool(16, 4096)?;
//! connection.receiver().recv(1, pool.take().expect("a free buffer"))?;
//! connection.sender().send_inline(2, b"hello")?;
//! let reply = loop {
//!     let done = connection.wait()?;
//!     done.status()?;
//!     if done.op() == Op::Receive {
//!         break done.into_buffer().expect("the buffer that was posted");
//!     }
//! };
//! assert_eq!(&reply[..], b"hello");
//! connection.disconnect()?;
//! # echo.join().unwrap()?;
//! # Ok::<(), mlx5_direct::Error>(())
//! ```
//!
//! | | Blocking | For an event loop |
//! |---|---|---|
//! | Connect | [`connect`] | [`Resolver`], [`Route::prepare`], [`Connection::start`] |
//! | Accept | [`Listener::accept`] | [`Listener::try_request`], [`Request::prepare`], [`Connection::start`] |
//! | Add a tag peer | [`connect_tagged`], [`Request::accept_tagged`] | [`Route::start_tagged`], [`Request::start_tagged`] |
//! | Find a UD service | [`lookup`] | [`Lookup`] |
//! | Join a group | [`Membership::join`] | [`Membership::start`] |

mod attempts;
mod closing;
mod connection;
mod datagram;
mod devices;
mod failure;
mod handshakes;
mod keepalive;
mod link;
mod listener;
mod mtu;
mod multicast;
mod options;
mod queue_pairs;
mod route;
mod shared_devices;
mod tagged;

use std::net::{SocketAddr, ToSocketAddrs};

pub use crate::types::RejectReason;
pub use connection::{Connection, Parts};
#[cfg(feature = "tokio")]
pub use datagram::lookup_async;
pub use datagram::{
    DatagramListener, DatagramRequest, DatagramTarget, Lookup, MAX_ANSWER_DATA, MAX_LOOKUP_DATA,
    QUEUE_KEY, datagram_qp_options, lookup,
};
pub use link::{Event, Link, State};
pub use listener::{Listener, Request};
pub use multicast::Membership;
pub use options::{MAX_ACCEPT_DATA, MAX_REJECT_DATA, MAX_REQUEST_DATA, Options};
pub use route::{Resolver, Route};
#[cfg(feature = "tokio")]
pub use tagged::connect_tagged_async;
pub use tagged::{TAG_DATA, TagLink, connect_tagged};

#[cfg(doctest)]
#[doc = include_str!("../../docs/connections.md")]
struct Manual;

use self::attempts::first_success;
#[cfg(feature = "tokio")]
use self::attempts::first_success_async;
use crate::types::Result;

/// Connects to a listener, on the device that the route leaves by, with a new protection domain
/// and its own CQs. Such connections share one open [`Device`](crate::Device) for each card.
/// Of a name's addresses, it takes the first that answers.
#[doc(alias = "rdma_connect")]
pub fn connect(address: impl ToSocketAddrs) -> Result<Connection> {
    connect_with(address, &Options::default())
}

/// As [`connect`], with options.
#[doc(alias = "rdma_create_ep")]
pub fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Connection> {
    options::private_data("connect", &options.private_data, MAX_REQUEST_DATA)?;
    first_success("connect", address.to_socket_addrs(), options, |peer| {
        let deadline = options.deadline();
        let mut connection = Route::resolve(peer, options)?.prepare(options)?;
        connection.link_mut().establish_within(deadline.left())?;
        Ok(connection)
    })
}

/// As [`connect_with`], for a tokio runtime with I/O and time enabled. Dropping the future
/// withdraws the request.
#[cfg(feature = "tokio")]
pub async fn connect_async(
    address: impl tokio::net::ToSocketAddrs,
    options: &Options,
) -> Result<Connection> {
    options::private_data("connect", &options.private_data, MAX_REQUEST_DATA)?;
    first_success_async("connect", address, options, |peer| async move {
        let deadline = options.deadline();
        let mut connection = Route::resolve_async(peer, options)
            .await?
            .prepare(options)?;
        connection
            .link_mut()
            .establish_async_within(deadline.left())
            .await?;
        Ok(connection)
    })
    .await
}

/// An IPv4 address in IPv6's form becomes the IPv4 one.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
