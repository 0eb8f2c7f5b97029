//! Classifies IP addresses, and decides which of a host's addresses may be connected to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use aforge_core::{host_matches, split_port};

use super::access::without_default_port;

/// Cloud machines hand out their credentials at these addresses, as well as at a link-local one.
const METADATA_ADDRESSES: [&str; 2] = ["fd00:ec2::254", "100.100.100.200"];

/// Says what kind of network an address belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Range {
    Public,
    /// The address is in a private, shared, multicast or reserved block.
    Private,
    /// The address is a loopback address or that of one of this machine's interfaces.
    ThisMachine,
    /// The address is link-local, or is that of a cloud's metadata service.
    LinkLocal,
}

/// Says why a host has no address to connect to.
pub(crate) enum ResolveError {
    /// The name could not be looked up.
    Lookup(io::Error),
    /// None of the host's addresses is permitted. The text says what would open it.
    Refused(String),
    /// The host is on a private network, at this address, and is not listed.
    Private(IpAddr),
}

impl Range {
    /// Classifies an address. An IPv4 address that is embedded in an IPv6 one counts as itself.
    pub(crate) fn of(address: IpAddr) -> Self {
        let address = without_nat64_prefix(address.to_canonical());
        if is_link_local(address) {
            return Self::LinkLocal;
        }
        if is_this_machine(address) {
            return Self::ThisMachine;
        }
        if is_private(address) {
            return Self::Private;
        }
        Self::Public
    }
}

/// A NAT64 gateway passes its addresses on to the IPv4 address in their last four bytes.
fn without_nat64_prefix(address: IpAddr) -> IpAddr {
    if let IpAddr::V6(ip) = address
        && ip.segments().starts_with(&[0x64, 0xff9b])
    {
        return Ipv4Addr::from_bits(ip.to_bits() as u32).into();
    }
    address
}

fn is_link_local(address: IpAddr) -> bool {
    if METADATA_ADDRESSES.contains(&address.to_string().as_str()) {
        return true;
    }
    match address {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [0 | 224.., ..] | [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.segments()[0] >= 0xfc00,
    }
}

/// The kernel routes to one of its own addresses from that same address.
fn is_this_machine(ip: IpAddr) -> bool {
    if ip.is_loopback() || ip.is_unspecified() {
        return true;
    }
    source_address_for(ip).is_ok_and(|source| source.ip() == ip)
}

/// Returns the address from which the kernel would send to `ip`. The probe sends nothing.
fn source_address_for(ip: IpAddr) -> io::Result<SocketAddr> {
    let any: IpAddr = if ip.is_ipv4() { [0_u8; 4].into() } else { [0_u8; 16].into() };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect((ip, 9))?;
    probe.local_addr()
}

/// Looks `host` up, and returns those of its addresses that may be connected to.
///
/// A private address is permitted only if the host is `listed`. A link-local address must itself be listed, not a name
/// for it. The outer error is a refusal, and the inner error is a failed look-up.
pub fn permitted_addresses(host: &str, listed: &[String]) -> Result<io::Result<Vec<SocketAddr>>, String> {
    match resolve(host, listed) {
        Ok(addresses) => Ok(Ok(addresses)),
        Err(ResolveError::Lookup(error)) => Ok(Err(error)),
        Err(ResolveError::Refused(reason)) => Err(reason),
        Err(ResolveError::Private(ip)) => Err(refusal_reason(ip, host)),
    }
}

/// Looks `host` up, and returns the addresses that are permitted by the rules given at [`permitted_addresses`].
pub(crate) fn resolve(host: &str, listed: &[String]) -> Result<Vec<SocketAddr>, ResolveError> {
    let (name, port) = split_port(host);
    let found = (name, port.unwrap_or(443)).to_socket_addrs().map_err(ResolveError::Lookup)?;
    let mut permitted = Vec::new();
    let mut refused = Vec::new();
    for address in found {
        if is_permitted(address, host, listed) {
            permitted.push(address);
        } else {
            refused.push(address);
        }
    }
    if permitted.is_empty()
        && let Some(address) = refused.first()
    {
        if Range::of(address.ip()) == Range::Private {
            return Err(ResolveError::Private(address.ip()));
        }
        return Err(ResolveError::Refused(refusal_reason(address.ip(), host)));
    }
    Ok(permitted)
}

fn is_permitted(address: SocketAddr, host: &str, listed: &[String]) -> bool {
    match Range::of(address.ip()) {
        Range::Public => true,
        Range::Private | Range::ThisMachine => listed.iter().any(|pattern| host_matches(pattern, host)),
        Range::LinkLocal => {
            listed.iter().any(|pattern| !pattern.contains('*') && host_matches(pattern, &address.to_string()))
        }
    }
}

fn refusal_reason(ip: IpAddr, host: &str) -> String {
    if Range::of(ip) == Range::LinkLocal {
        return format!(
            "it leads to the link-local address {ip}; only listing that address under network.hosts opens it"
        );
    }
    format!(
        "it leads to the private address {ip}; ask with `aforge run --allow-host {}`, or list it under network.hosts",
        without_default_port(host)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbers need no look-up, and nothing is sent.
    #[test]
    fn private_and_link_local_addresses_must_be_listed() {
        for (host, listed, is_permitted) in [
            ("192.0.2.7:443", "", true),
            ("10.1.2.3:443", "", false),
            ("100.64.0.1:443", "", false),
            ("[::ffff:192.168.0.1]:443", "", false),
            ("[64:ff9b::a00:1]:443", "", false),
            ("[fd12::1]:443", "", false),
            ("2130706433:80", "", false),
            ("10.1.2.3:443", "10.1.2.3", true),
            ("10.1.2.3:443", "10.1.2.3:80", false),
            ("169.254.7.7:80", "*", false),
            ("0xa9fe0707:80", "0xa9fe0707", false),
            ("169.254.7.7:80", "169.254.7.7", true),
        ] {
            assert_eq!(permitted_addresses(host, &[listed.to_owned()]).is_ok(), is_permitted, "{host} with {listed:?}");
        }
    }
}
