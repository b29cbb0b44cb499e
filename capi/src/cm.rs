//! Connecting by address.

use std::ffi::{c_char, c_void};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mlx5_direct::Error;
use mlx5_direct::cm::{Event, Link, Listener, Options, Request, Route};

use crate::arguments::{close, handle, slice, text, timeout};
use crate::device::{
    MLX5D_EVENT_ADDRESS_CHANGED, MLX5D_EVENT_DISCONNECTED, MLX5D_EVENT_ESTABLISHED,
    MLX5D_EVENT_NONE, MLX5D_EVENT_OTHER, mlx5d_pd,
};
use crate::qp::mlx5d_qp;
use crate::status::{Outcome, guard, invalid, mlx5d_status};

/// Listens for connections. RDMA's ports are apart from TCP's.
pub struct mlx5d_listener(Listener);

/// The way to a peer that has no connection yet: one that was resolved, or one that asked a listener.
pub struct mlx5d_route {
    way: Option<Way>,
    pub(crate) peer_timeout: Option<Duration>,
}

pub(crate) enum Way {
    Out(Route),
    In(Request),
}

/// The control side of a connection.
pub struct mlx5d_link(Link);

impl mlx5d_route {
    fn new(way: Way) -> Self {
        Self {
            way: Some(way),
            peer_timeout: Options::default().peer_timeout,
        }
    }

    fn used() -> mlx5d_status {
        invalid("the route has been used; close it")
    }

    fn way(&self) -> Outcome<&Way> {
        self.way.as_ref().ok_or_else(Self::used)
    }

    pub(crate) fn take(&mut self) -> Outcome<Way> {
        self.way.take().ok_or_else(Self::used)
    }
}

fn options_on(pd: Option<&mlx5d_pd>) -> Options {
    pd.map_or_else(Options::default, |pd| Options::on(&pd.0))
}

/// Tries each of a name's addresses in turn.
fn resolve(address: &str, options: &Options) -> Outcome<Route> {
    let unknown = |reason: &dyn std::fmt::Display| {
        invalid(format_args!("cannot resolve {address:?}: {reason}"))
    };
    let peers = address.to_socket_addrs().map_err(|error| unknown(&error))?;
    let mut last: Option<Error> = None;
    for peer in peers {
        match Route::resolve(peer, options) {
            Ok(route) => return Ok(route),
            Err(error) => last = Some(error),
        }
    }
    Err(last.map_or_else(|| unknown(&"it has no address"), Into::into))
}

fn prepare(route: &mut mlx5d_route, qp: &mlx5d_qp, data: &[u8]) -> Outcome<Link> {
    let mut options = Options::default()
        .private_data(data)
        .peer_timeout(route.peer_timeout);
    options.qp = qp.0.options().clone();
    Ok(match route.take()? {
        Way::Out(route) => route.prepare_qp(&qp.0, &options),
        Way::In(request) => request.prepare_qp(&qp.0, &options),
    }?)
}

pub(crate) fn event_code(event: Option<Event>) -> u32 {
    match event {
        None => MLX5D_EVENT_NONE,
        Some(Event::Established) => MLX5D_EVENT_ESTABLISHED,
        Some(Event::Disconnected) => MLX5D_EVENT_DISCONNECTED,
        Some(Event::AddressChanged) => MLX5D_EVENT_ADDRESS_CHANGED,
        Some(_) => MLX5D_EVENT_OTHER,
    }
}

/// Finds the route to `"host:port"` or `"[ipv6]:port"`, and waits for it. With a NULL `pd`, the
/// route picks the device. The software card needs a `pd`.
///
/// Memory: the caller closes `*route`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_resolve(
    pd: Option<&mlx5d_pd>,
    address: *const c_char,
    route: Option<&mut *mut mlx5d_route>,
) -> mlx5d_status {
    guard(|| {
        cleared!(route);
        // SAFETY: the string ends in a NUL (rule 1).
        let address = unsafe { text(address, "address") }?;
        *route = handle(mlx5d_route::new(Way::Out(resolve(
            address,
            &options_on(pd),
        )?)));
        Ok(())
    })
}

/// Listens on `"address:port"`. `0.0.0.0` or `[::]` is every device, and port 0 is any. `pd` may be
/// NULL, except on the software card.
///
/// Memory: the caller closes `*listener`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_listen(
    pd: Option<&mlx5d_pd>,
    address: *const c_char,
    listener: Option<&mut *mut mlx5d_listener>,
) -> mlx5d_status {
    guard(|| {
        cleared!(listener);
        // SAFETY: the string ends in a NUL (rule 1).
        let address = unsafe { text(address, "address") }?;
        *listener = handle(mlx5d_listener(Listener::bind_with(
            address,
            &options_on(pd),
        )?));
        Ok(())
    })
}

/// Gives the port that it listens on.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `listener`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_listener_port(
    listener: Option<&mut mlx5d_listener>,
    port: Option<&mut u16>,
) -> mlx5d_status {
    guard(|| {
        given!(listener, port);
        *port = listener.0.local_addr().port();
        Ok(())
    })
}

/// Waits for a peer to ask for a connection. With a time-out of 0 it only looks.
///
/// Memory: the caller closes `*route`.
/// Threads: one at a time for `listener`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_listener_next(
    listener: Option<&mut mlx5d_listener>,
    timeout_ns: i64,
    route: Option<&mut *mut mlx5d_route>,
) -> mlx5d_status {
    guard(|| {
        cleared!(route);
        given!(listener);
        *route = handle(mlx5d_route::new(Way::In(
            listener.0.request_timeout(timeout(timeout_ns))?,
        )));
        Ok(())
    })
}

/// Gives a descriptor that is readable when a peer may be asking.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `listener`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_listener_fd(
    listener: Option<&mut mlx5d_listener>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(listener, fd);
        *fd = listener.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Closes it. Its connections go on. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_listener_close(listener: Option<Box<mlx5d_listener>>) -> mlx5d_status {
    close(listener)
}

/// Gives a protection domain on the route's device, in which to make the queue pair.
///
/// Memory: the caller closes `*pd`.
/// Threads: one at a time for `route`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_route_pd(
    route: Option<&mut mlx5d_route>,
    pd: Option<&mut *mut mlx5d_pd>,
) -> mlx5d_status {
    guard(|| {
        cleared!(pd);
        given!(route);
        *pd = handle(mlx5d_pd(
            match route.way()? {
                Way::Out(route) => route.pd(),
                Way::In(request) => request.pd(),
            }
            .clone(),
        ));
        Ok(())
    })
}

/// Gives the private data of a peer that asked a listener, padded with zeros.
///
/// Memory: the bytes are the route's, until it is used or closed.
/// Threads: one at a time for `route`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_route_data(
    route: Option<&mut mlx5d_route>,
    data: Option<&mut *const u8>,
    len: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(route, data, len);
        let bytes = match route.way()? {
            Way::Out(_) => &[],
            Way::In(request) => request.private_data(),
        };
        (*data, *len) = (bytes.as_ptr(), bytes.len());
        Ok(())
    })
}

/// Sets how long the peer's host may be silent before the connection fails, which is 15 s by default.
/// With `MLX5D_FOREVER` that host is never probed.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `route`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_route_peer_timeout(
    route: Option<&mut mlx5d_route>,
    timeout_ns: i64,
) -> mlx5d_status {
    guard(|| {
        given!(route);
        route.way()?;
        route.peer_timeout = (timeout_ns >= 0).then(|| timeout(timeout_ns));
        Ok(())
    })
}

/// Asks for the connection or accepts it, for a new RC queue pair, without waiting. Post receives
/// first. The peer gets up to 56 bytes of `data` in a request, or 196 in an acceptance. It uses the
/// route up.
///
/// Memory: the caller closes `*link`. The caller still closes the route.
/// Threads: one at a time for `route` and for `qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_route_start(
    route: Option<&mut mlx5d_route>,
    qp: Option<&mut mlx5d_qp>,
    data: *const c_void,
    len: usize,
    link: Option<&mut *mut mlx5d_link>,
) -> mlx5d_status {
    guard(|| {
        cleared!(link);
        given!(route, qp);
        // SAFETY: the array is as long as its count says (rule 1).
        let data = unsafe { slice(data.cast(), len, "data") }?;
        let mut started = prepare(route, qp, data)?;
        started.start()?;
        *link = handle(mlx5d_link(started));
        Ok(())
    })
}

/// Closes it. A peer that asked and was not accepted is rejected. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_route_close(route: Option<Box<mlx5d_route>>) -> mlx5d_status {
    close(route)
}

/// Waits for the end of the handshake.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_establish(link: Option<&mut mlx5d_link>) -> mlx5d_status {
    guard(|| {
        given!(link);
        Ok(link.0.establish()?)
    })
}

/// Gives the peer's private data, padded with zeros.
///
/// Memory: the bytes are the link's, until the next call on it.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_data(
    link: Option<&mut mlx5d_link>,
    data: Option<&mut *const u8>,
    len: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(link, data, len);
        (*data, *len) = (link.0.private_data().as_ptr(), link.0.private_data().len());
        Ok(())
    })
}

/// Writes the peer's `"address:port"`. 64 bytes hold any.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_link_peer(
    link: Option<&mut mlx5d_link>,
    address: *mut c_char,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(link);
        // SAFETY: the array is as long as its count says (rule 1).
        let address = unsafe { crate::arguments::slice_mut(address.cast(), len, "address") }?;
        let peer: SocketAddr = link.0.peer_addr();
        crate::memory::copy_out(format!("{peer}\0").as_bytes(), address)
    })
}

/// Gives the next `MLX5D_EVENT_*`, without waiting. A failure closes the connection.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_next_event(
    link: Option<&mut mlx5d_link>,
    event: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(link, event);
        *event = event_code(link.0.next_event()?);
        Ok(())
    })
}

/// Gives a descriptor that is readable when the link may have an event.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_fd(
    link: Option<&mut mlx5d_link>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(link, fd);
        *fd = link.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Reads all events, and fails if the connection has ended. A loop that only polls cannot see the
/// peer go, so it calls this now and then.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_check(link: Option<&mut mlx5d_link>) -> mlx5d_status {
    guard(|| {
        given!(link);
        Ok(link.0.check_health()?)
    })
}

/// Closes it. That ends the connection at once, so first wait for the completion of the last send,
/// or of an `mlx5d_nop`. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_link_close(link: Option<Box<mlx5d_link>>) -> mlx5d_status {
    close(link)
}
