//! The stream over which the two ends of a benchmark agree, one line of JSON at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DEFAULT_PORT: u16 = 7472;
const LONGEST_LINE: u64 = 16 << 10;

pub struct Control(BufReader<File>);

impl Control {
    fn new(stream: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(stream.into().into()))
    }

    fn over_tcp(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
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
        eprintln!("listening on {}", listener.local_addr()?);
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
