//! The proxy's own connections: to an address that was checked, or through the user's own proxy.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use aforge_core::{host_matches, split_port};
use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Cloud machines hand out their credentials at these too.
const METADATA_ADDRESSES: [&str; 2] = ["fd00:ec2::254", "100.100.100.200"];

pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Range {
    Public,
    Private,
    ThisMachine,
    LinkLocal,
}

pub(super) enum Unreached {
    Refused(String),
    Failed(String),
}

pub(super) struct UpstreamConnection {
    pub stream: Box<dyn Duplex>,
    pub is_private: bool,
    /// Set if plain requests go to the user's proxy, with the login that it needs.
    pub relayed: Option<Option<HeaderValue>>,
}

impl From<io::Error> for Unreached {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<hyper::Error> for Unreached {
    fn from(error: hyper::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Range {
    pub(crate) fn of(address: IpAddr) -> Self {
        let address = match address.to_canonical() {
            // A NAT64 gateway passes these on to the IPv4 address in their last four bytes.
            IpAddr::V6(ip) if ip.segments().starts_with(&[0x64, 0xff9b]) => {
                Ipv4Addr::from_bits(ip.to_bits() as u32).into()
            }
            address => address,
        };
        match address {
            _ if METADATA_ADDRESSES.contains(&address.to_string().as_str()) => Self::LinkLocal,
            IpAddr::V4(ip) if ip.is_link_local() => Self::LinkLocal,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::LinkLocal,
            _ if is_this_machine(address) => Self::ThisMachine,
            IpAddr::V4(ip) if ip.is_private() || matches!(ip.octets(), [0 | 224.., ..] | [100, 64..128, ..]) => {
                Self::Private
            }
            IpAddr::V6(ip) if ip.segments()[0] >= 0xfc00 => Self::Private,
            _ => Self::Public,
        }
    }
}

/// The kernel routes to one of its own addresses from that same address. The probe sends nothing.
fn is_this_machine(ip: IpAddr) -> bool {
    let any: IpAddr = if ip.is_ipv4() { [0_u8; 4].into() } else { [0_u8; 16].into() };
    let source =
        || UdpSocket::bind((any, 0)).and_then(|probe| probe.connect((ip, 9)).and_then(|()| probe.local_addr()));
    ip.is_loopback() || ip.is_unspecified() || source().is_ok_and(|source| source.ip() == ip)
}

/// Looks a host up. The outer error is a refusal. A link-local address must itself be listed, not a name for it.
pub fn permitted_addresses(host: &str, listed: &[String]) -> Result<io::Result<Vec<SocketAddr>>, String> {
    let (name, port) = split_port(host);
    let found: Vec<SocketAddr> = match (name, port.unwrap_or(443)).to_socket_addrs() {
        Ok(found) => found.collect(),
        Err(error) => return Ok(Err(error)),
    };
    let is_permitted = |address: &SocketAddr| match Range::of(address.ip()) {
        Range::Public => true,
        Range::Private | Range::ThisMachine => listed.iter().any(|pattern| host_matches(pattern, host)),
        Range::LinkLocal => {
            listed.iter().any(|pattern| !pattern.contains('*') && host_matches(pattern, &address.to_string()))
        }
    };
    let (permitted, refused): (Vec<_>, Vec<_>) = found.into_iter().partition(is_permitted);
    match refused.first().filter(|_| permitted.is_empty()).map(SocketAddr::ip) {
        Some(ip) if Range::of(ip) == Range::LinkLocal => Err(format!(
            "it leads to the link-local address {ip}; only listing that address under network.hosts opens it"
        )),
        Some(ip) => Err(format!(
            "it leads to the private address {ip}; ask with `aforge run --allow-host {}`, or list it under network.hosts",
            super::access::without_default_port(host)
        )),
        None => Ok(Ok(permitted)),
    }
}

/// With `is_plain`, the link may be one for plain HTTP requests only.
pub(super) async fn connect(host: &str, is_plain: bool, listed: Vec<String>) -> Result<UpstreamConnection, Unreached> {
    let name = host.to_owned();
    let found =
        tokio::task::spawn_blocking(move || permitted_addresses(&name, &listed)).await.map_err(io::Error::other)?;
    let found = found.map_err(Unreached::Refused)?;
    let is_private = found.iter().flatten().any(|address| Range::of(address.ip()) != Range::Public);
    let url: Uri = format!("{}://{host}", if is_plain { "http" } else { "https" }).parse().map_err(io::Error::other)?;
    // Behind a proxy, names often do not resolve at all.
    let Some(outer) = Matcher::from_env().intercept(&url).filter(|_| !aforge_core::is_loopback(host)) else {
        return Ok(UpstreamConnection { stream: Box::new(first_to_answer(found?).await?), is_private, relayed: None });
    };
    let address = format!("{}:{}", outer.uri().host().unwrap_or_default(), outer.uri().port_u16().unwrap_or(80));
    let stream = first_to_answer(tokio::net::lookup_host(address).await?.collect()).await?;
    if is_plain {
        return Ok(UpstreamConnection {
            stream: Box::new(stream),
            is_private: false,
            relayed: Some(outer.basic_auth().cloned()),
        });
    }
    let mut request =
        Request::connect(host).header(HOST, host).body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    request.headers_mut().extend(outer.basic_auth().map(|login| (PROXY_AUTHORIZATION, login.clone())));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    match sender.send_request(request).await? {
        answer if answer.status().is_success() => Ok(UpstreamConnection {
            stream: Box::new(TokioIo::new(hyper::upgrade::on(answer).await?)),
            is_private: false,
            relayed: None,
        }),
        answer => Err(Unreached::Failed(format!("your own proxy answered {}", answer.status()))),
    }
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
            .await
            .map_err(io::Error::from)
            .flatten()
        {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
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
