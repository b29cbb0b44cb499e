//! Receive-side scaling: the Toeplitz hash of a frame's addresses and ports.

use zerocopy::IntoBytes;

use super::frame::{Headers, Layer3, Layer4};

bitflags::bitflags! {
    /// The header fields that go into a hash, as firmware numbers them.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct HashedFields: u8 {
        /// The IP source address.
        const SOURCE_IP = 1;
        /// The IP destination address.
        const DESTINATION_IP = 1 << 1;
        /// The TCP or UDP source port.
        const SOURCE_PORT = 1 << 2;
        /// The TCP or UDP destination port.
        const DESTINATION_PORT = 1 << 3;
    }
}

/// How a receive interface hashes frames. It knows one IP version and one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RssConfig {
    /// The Toeplitz key.
    pub key: [u8; Self::KEY_LEN],
    /// What it hashes.
    pub fields: HashedFields,
    /// The IP version whose addresses it hashes.
    pub version: Layer3,
    /// The transport whose ports it hashes.
    pub transport: Layer4,
    /// Both directions of a flow get one hash: each pair of fields is replaced by its OR and its XOR.
    pub symmetric: bool,
}

/// A frame's hash. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FrameHash {
    pub value: u32,
    /// Which headers went into it, as a CQE says it.
    pub kind: u8,
}

impl FrameHash {
    const IPV4: u8 = 1 << 2;
    const IPV6: u8 = 2 << 2;
    const TCP: u8 = 1 << 6;
    const UDP: u8 = 2 << 6;
}

impl RssConfig {
    /// The size of the key in bytes: four more than the longest input.
    pub const KEY_LEN: usize = 40;

    /// Fields that the frame lacks, or has for another IP version or transport, are left out.
    pub(super) fn hash(&self, headers: &Headers) -> FrameHash {
        let Some(packet) = &headers.packet else {
            return FrameHash::default();
        };
        let fields = &headers.fields;
        let (mut input, mut kind) = (Vec::new(), 0);
        let mut add = |pair: [&[u8]; 2], selectors: [HashedFields; 2], reported: u8| {
            let combined = |combine: fn(u8, u8) -> u8| -> Vec<u8> {
                let bytes = pair[0].iter().zip(pair[1]);
                bytes.map(|(&a, &b)| combine(a, b)).collect()
            };
            let pair = if self.symmetric {
                [combined(|a, b| a | b), combined(|a, b| a ^ b)]
            } else {
                pair.map(<[u8]>::to_vec)
            };
            for (field, selector) in pair.into_iter().zip(selectors) {
                if self.fields.contains(selector) {
                    input.extend(field);
                    kind |= reported;
                }
            }
        };
        if packet.version == self.version {
            let (start, reported) = match self.version {
                Layer3::Ipv4 => (12, FrameHash::IPV4),
                Layer3::Ipv6 => (0, FrameHash::IPV6),
            };
            add(
                [&fields.source_ip[start..], &fields.destination_ip[start..]],
                [HashedFields::SOURCE_IP, HashedFields::DESTINATION_IP],
                reported,
            );
        }
        if packet.transport == Some(self.transport) {
            let (source, destination, reported) = match self.transport {
                Layer4::Tcp => (
                    fields.tcp_source_port,
                    fields.tcp_destination_port,
                    FrameHash::TCP,
                ),
                Layer4::Udp => (
                    fields.udp_source_port,
                    fields.udp_destination_port,
                    FrameHash::UDP,
                ),
            };
            add(
                [source.as_bytes(), destination.as_bytes()],
                [HashedFields::SOURCE_PORT, HashedFields::DESTINATION_PORT],
                reported,
            );
        }
        FrameHash {
            value: toeplitz(&self.key, &input),
            kind,
        }
    }
}

/// The XOR, over the input's set bits, of the 32 bits of the key that start at the same position.
fn toeplitz(key: &[u8; RssConfig::KEY_LEN], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (&byte, window) in input.iter().zip(key.windows(5)) {
        let window = window
            .iter()
            .fold(0, |bits, &next| bits << 8 | u64::from(next));
        for bit in (0..8).filter(|bit| byte & 0x80 >> bit != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use etherparse::PacketBuilder;

    use super::*;

    /// The key, and below it the flows and hashes, of Microsoft's "Verifying the RSS Hash Calculation".
    const KEY: [u8; 40] =
        *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
        \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";

    /// The source, the destination, the hash of the addresses, and the hash with the ports.
    #[rustfmt::skip]
    const PUBLISHED: [(&str, &str, u32, u32); 8] = [
        ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e_8fc2, 0x51cc_c178),
        ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718_262a, 0xc626_b0ea),
        ("24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0_a5de, 0x5c2b_394a),
        ("38.27.205.30:48228", "209.142.163.6:2217", 0x8298_9176, 0xafc7_327f),
        ("153.39.163.191:44251", "202.188.127.2:1303", 0x5d18_09c5, 0x10e8_28a2),
        ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc1_8cd5, 0x4020_7d3d),
        ("[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", 0x0f0c_461c, 0xdde5_1bbf),
        ("[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251", "[fe80::200:f8ff:fe21:67cf]:38024", 0x4b61_e985, 0x02d1_feef),
    ];

    /// A TCP segment's headers, and a setting that hashes all four of their fields.
    fn segment(source: &str, destination: &str) -> (Headers, RssConfig) {
        let [source, destination] =
            [source, destination].map(|end| end.parse::<SocketAddr>().unwrap());
        let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let (ip, version) = match (source, destination) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => (
                link.ipv4(from.ip().octets(), to.ip().octets(), 64),
                Layer3::Ipv4,
            ),
            (SocketAddr::V6(from), SocketAddr::V6(to)) => (
                link.ipv6(from.ip().octets(), to.ip().octets(), 64),
                Layer3::Ipv6,
            ),
            _ => panic!("two IP versions"),
        };
        let mut frame = Vec::new();
        let tcp = ip.tcp(source.port(), destination.port(), 0, 0);
        tcp.write_to_vec(&mut frame, b"payload").unwrap();
        let config = RssConfig {
            key: KEY,
            fields: HashedFields::all(),
            version,
            transport: Layer4::Tcp,
            symmetric: false,
        };
        (Headers::parse(&frame).unwrap(), config)
    }

    #[test]
    fn hashes_equal_the_published_ones() {
        for (source, destination, of_addresses, with_ports) in PUBLISHED {
            let (headers, mut config) = segment(source, destination);
            let ip = if config.version == Layer3::Ipv4 {
                0x04
            } else {
                0x08
            };
            let expected = |value, kind| FrameHash { value, kind };
            assert_eq!(config.hash(&headers), expected(with_ports, ip | 0x40));
            config.transport = Layer4::Udp;
            assert_eq!(config.hash(&headers), expected(of_addresses, ip));
            config.transport = Layer4::Tcp;
            config.fields = HashedFields::SOURCE_IP | HashedFields::DESTINATION_IP;
            assert_eq!(config.hash(&headers), expected(of_addresses, ip));
        }
    }

    #[test]
    fn only_a_symmetric_hash_is_the_same_in_both_directions() {
        for (source, destination, ..) in PUBLISHED {
            let ((there, mut config), (back, _)) =
                (segment(source, destination), segment(destination, source));
            assert_ne!(config.hash(&there), config.hash(&back));
            config.symmetric = true;
            assert_eq!(config.hash(&there), config.hash(&back));
        }
    }
}
