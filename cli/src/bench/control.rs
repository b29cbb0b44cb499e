//! The stream over which the two ends of a benchmark agree, one line of JSON at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::report::remark;

const DEFAULT_PORT: u16 = 7472;
const LONGEST_LINE: u64 = 16 << 10;

pub struct Control(BufReader<File>);

impl Control {
    fn new(stream: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(stream.into().into()))
    }

    fn over_tcp(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        // A host that loses its power or its link closes nothing. This notices in six seconds.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &1)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &1)?;
        setsockopt(&stream, sockopt::TcpUserTimeout, &6000)?;
        Ok(Self::new(stream))
    }

    pub fn pair() -> Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        Ok((Self::new(near), Self::new(far)))
    }

    /// Waits for one client. A bare port means every local address.
    pub fn listen(address: &str) -> Result<Self> {
        let addresses = match address.trim().trim_start_matches(':').parse() {
            Ok(port) if !address.contains("::") => {
                vec![
                    (Ipv6Addr::UNSPECIFIED, port).into(),
                    (Ipv4Addr::UNSPECIFIED, port).into(),
                ]
            }
            _ => resolve(address)?,
        };
        let listener = TcpListener::bind(&addresses[..])
            .with_context(|| format!("cannot listen on {address:?}"))?;
        remark(format_args!("listening on {}", listener.local_addr()?));
        Self::over_tcp(listener.accept()?.0)
    }

    pub fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(&resolve(address)?[..]);
        Self::over_tcp(stream.with_context(|| {
            format!("cannot reach {address:?}; start `bench --listen` there first")
        })?)
    }

    fn write(&mut self, message: &Result<impl Serialize, String>) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.0
            .get_mut()
            .write_all(line.as_bytes())
            .context("the peer has gone")
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        self.write(&Ok(value))
    }

    /// Tells the peer why this end gives up, if it still listens.
    pub fn fail(&mut self, error: &anyhow::Error) {
        drop(self.write(&Err::<(), _>(format!("{error:#}"))));
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        self.0
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
            .context("the peer has gone")?;
        ensure!(!line.is_empty(), "the peer has gone");
        let message: Result<T, String> = serde_json::from_slice(&line)
            .map_err(|_| anyhow!("the peer is not this version of `mlx5-direct bench`"))?;
        message.map_err(|reason| anyhow!("the peer failed: {}", reason.escape_debug()))
    }

    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T> {
        // A peer that has given up may have said why.
        let sent = self.send(value);
        let received = self.receive()?;
        sent.map(|()| received)
    }

    /// Fails if the peer has hung up, with its reason if it gave one. It does not wait.
    pub fn check_peer(&mut self) -> Result<()> {
        let hung_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
        let stream = PollFd::new(self.0.get_ref().as_fd(), hung_up);
        if poll(&mut [stream], PollTimeout::ZERO) != Ok(1) {
            return Ok(());
        }
        loop {
            self.receive::<IgnoredAny>()?;
        }
    }

    /// Returns once the peer has come this far too.
    pub fn meet(&mut self) -> Result<()> {
        self.exchange(&())
    }
}

/// A host or an IP address of either family, with or without a port.
fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let text = address.trim();
    let addresses = match text.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => return Ok(vec![(ip, DEFAULT_PORT).into()]),
        Err(_) if text.contains(':') => text.to_socket_addrs(),
        Err(_) => (text, DEFAULT_PORT).to_socket_addrs(),
    };
    Ok(addresses
        .with_context(|| format!("cannot resolve {address:?}"))?
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_leave_out_its_port() {
        for (text, address) in [
            (" 127.0.0.1 ", "127.0.0.1:7472"),
            ("::1", "[::1]:7472"),
            ("[::1]", "[::1]:7472"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(resolve(text).unwrap(), [address.parse().unwrap()]);
        }
    }

    #[test]
    fn a_peer_that_waits_is_alive_and_one_that_has_hung_up_is_not() {
        let (mut near, mut far) = Control::pair().unwrap();
        far.send(&()).unwrap();
        near.check_peer().unwrap();
        drop(far);
        assert_eq!(
            near.check_peer().unwrap_err().to_string(),
            "the peer has gone"
        );
    }

    #[test]
    fn a_peers_reason_stays_text() {
        let (mut near, mut far) = Control::pair().unwrap();
        far.fail(&anyhow!("\x1b[2Jno card"));
        drop(far);
        assert_eq!(
            near.meet().unwrap_err().to_string(),
            "the peer failed: \\u{1b}[2Jno card"
        );
    }
}
