//! Connections by address.

mod accepting;
mod asynchronous;
mod closing;
mod connections;
mod datagrams;
mod failures;
mod power_loss;
mod queues;
mod restarts;
mod tagged;
mod unmarked;
mod waiting;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::thread;

use anyhow::{Context, Result};
use mlx5_direct::cm::{self, Connection, Listener, Options};
use mlx5_direct::{Completion, Gid, Op};

use crate::harness::{Host, Outcome, PATIENCE, Rig, is_readable, named_device, on_any_card};

/// A server's host and a client's, with their addresses of one IP family.
struct Net<'a> {
    server: &'a Host,
    client: &'a Host,
    server_ip: IpAddr,
    client_ip: IpAddr,
}

impl<'a> Net<'a> {
    /// `None` if a named card has no address of that family.
    fn new(rig: &'a Rig, ipv6: bool) -> Result<Option<Self>> {
        // A host reaches its own addresses without the cable, so a second card would go unused.
        let (server, client) = (
            &rig.a,
            if named_device().is_some() {
                &rig.a
            } else {
                &rig.b
            },
        );
        let ips = address_of(server, ipv6)?.zip(address_of(client, ipv6)?);
        Ok(ips.map(|(server_ip, client_ip)| Self {
            server,
            client,
            server_ip,
            client_ip,
        }))
    }

    fn ipv4(rig: &'a Rig) -> Result<Self> {
        Self::new(rig, false)?.context("give the card's interface an IPv4 address")
    }

    fn server_options(&self) -> Options {
        Options::on(&self.server.pd).timeout(PATIENCE)
    }

    fn client_options(&self) -> Options {
        Options::on(&self.client.pd).timeout(PATIENCE)
    }

    fn listen(&self) -> Result<Listener> {
        Ok(Listener::bind_with(
            (self.server_ip, 0),
            &self.server_options(),
        )?)
    }

    /// The server's end and the client's.
    fn pair(&self) -> Result<(Connection, Connection)> {
        self.pair_with(&self.server_options(), &self.client_options())
    }

    fn pair_with(&self, server: &Options, client: &Options) -> Result<(Connection, Connection)> {
        let mut listener = self.listen()?;
        let address = listener.local_addr();
        let (server, client) = both(
            || listener.request_timeout(PATIENCE)?.accept(server),
            || cm::connect_with(address, client),
        );
        Ok((server?, client?))
    }

    /// As `pair_with`, on one thread, which lets a stepped fabric's clock run free.
    fn pair_by_steps(
        &self,
        server: &Options,
        client: &Options,
    ) -> Result<(Connection, Connection)> {
        shake_hands(&mut self.listen()?, server, client)
    }

    /// Sends a request, without waiting for the answer.
    fn knock(&self, address: SocketAddr) -> Result<Connection> {
        let options = self.client_options();
        let mut client = cm::Route::resolve(address, &options)?.prepare(&options)?;
        client.start()?;
        Ok(client)
    }
}

/// Connects to `listener` on one thread, and gives the server's end and the client's.
fn shake_hands(
    listener: &mut Listener,
    server: &Options,
    client: &Options,
) -> Result<(Connection, Connection)> {
    let mut client = cm::Route::resolve(listener.local_addr(), client)?.prepare(client)?;
    client.start()?;
    let mut server = listener.request()?.prepare(server)?;
    server.start()?;
    client.establish()?;
    server.establish()?;
    Ok((server, client))
}

fn address_of(host: &Host, ipv6: bool) -> Result<Option<IpAddr>> {
    if named_device().is_none() {
        return Ok(Some(if ipv6 {
            host.card().ipv6().into()
        } else {
            host.card().ipv4().into()
        }));
    }
    let interfaces = &host.device.info().interfaces;
    let addresses =
        nix::ifaddrs::getifaddrs()?.filter(|entry| interfaces.contains(&entry.interface_name));
    let mut ips = addresses.filter_map(|entry| match entry.address? {
        address if ipv6 => Some(IpAddr::V6(address.as_sockaddr_in6()?.ip())),
        address => Some(IpAddr::V4(address.as_sockaddr_in()?.ip())),
    });
    Ok(ips.find(|&ip| !Gid::from(ip).is_link_local()))
}

fn on_any_net(test: impl Fn(&Net<'_>) -> Outcome) -> Outcome {
    on_any_card(|rig| test(&Net::ipv4(rig)?))
}

/// Runs two blocking calls at once.
fn both<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        (first.join().expect("the other thread not to panic"), second)
    })
}

/// Runs an event loop for one source, which is asked only when its descriptor is readable.
fn when_readable<S: AsFd, T>(
    source: &mut S,
    ask: impl Fn(&mut S) -> mlx5_direct::Result<Option<T>>,
) -> mlx5_direct::Result<T> {
    loop {
        assert!(is_readable(&*source, PATIENCE), "nothing ended the sleep");
        if let Some(answer) = ask(source)? {
            return Ok(answer);
        }
    }
}

fn succeeded(connection: &mut Connection) -> Result<Completion> {
    let done = connection.wait_timeout(PATIENCE)?;
    done.status()?;
    Ok(done)
}

/// Sends a message and checks that it arrives.
fn deliver(from: &mut Connection, to: &mut Connection, message: &[u8]) -> Outcome {
    let buffer = to.pd().create_pool(1, 64)?.take().context("a buffer")?;
    to.receiver().recv(1, buffer)?;
    from.sender().send_inline(2, message)?;
    assert_eq!(succeeded(to)?.data(), message);
    assert_eq!(succeeded(from)?.op(), Op::Send);
    Ok(())
}
