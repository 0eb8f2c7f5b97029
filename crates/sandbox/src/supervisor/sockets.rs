//! Reads socket addresses, and asks the kernel who holds a socket.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketType};

/// This is the kernel's `SOCK_DIAG_BY_FAMILY`.
const BY_FAMILY: u16 = 20;
/// This is the kernel's `UDIAG_SHOW_VFS`.
const SHOW_FILE: u32 = 2;
/// These are the length and the type of the `UNIX_DIAG_VFS` attribute.
const FILE_ATTRIBUTE: [u16; 2] = [12, 1];
const REQUEST_LEN: u32 = 40;
/// In a reply, the attributes follow an `nlmsghdr` and a `unix_diag_msg`.
const ATTRIBUTES_OFFSET: usize = 32;
/// `/proc/net/tcp` shows a listening socket with this state.
const LISTENING: &str = "0A";

/// Identifies a socket file as `sock_diag(7)` does, which reports only 32 bits of the inode.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct SocketFile {
    pub device: u64,
    pub inode: u32,
}

impl SocketFile {
    /// Returns the number under which the project's other runs know of it. No TCP socket's inode is as large.
    pub(super) fn number(&self) -> u64 {
        1 << 63 | self.device << 32 | u64::from(self.inode)
    }
}

/// Returns the file that a Unix socket is bound to.
///
/// The socket's path may by now lead to somebody else's socket, so the kernel is asked, through `sock_diag(7)`.
pub(super) fn file_bound_by(socket: &OwnedFd) -> Option<SocketFile> {
    let status = rustix::fs::fstat(socket).ok()?;
    let request = file_request(u32::try_from(status.st_ino).ok()?);
    let kernel =
        rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(rustix::net::netlink::SOCK_DIAG)).ok()?;
    rustix::io::write(&kernel, &request).ok()?;
    let mut reply = [0; 128];
    rustix::io::read(&kernel, &mut reply).ok()?;
    let [attribute, inode, device, ..] = reply.get(ATTRIBUTES_OFFSET..)?.as_chunks::<4>().0 else {
        return None;
    };
    if attribute[..] != FILE_ATTRIBUTE.map(u16::to_ne_bytes).concat() {
        return None;
    }
    // The kernel keeps the minor number in the low 20 bits.
    let device = u32::from_ne_bytes(*device);
    let device = rustix::fs::makedev(device >> 20, device & 0xf_ffff);
    Some(SocketFile { device, inode: u32::from_ne_bytes(*inode) })
}

/// Builds the netlink message that asks for the file of the Unix socket with this inode.
fn file_request(inode: u32) -> Vec<u8> {
    let mut request = Vec::new();
    // The `nlmsghdr` has a length, a type, flags, and zero for both the sequence number and the port.
    request.extend(REQUEST_LEN.to_ne_bytes());
    request.extend(BY_FAMILY.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.extend([0_u8; 8]);
    // The `unix_diag_req` has a family, padding, every state, the inode, what to show, and no cookie.
    request.extend([libc::AF_UNIX as u8, 0, 0, 0]);
    for field in [u32::MAX, inode, SHOW_FILE, u32::MAX, u32::MAX] {
        request.extend(field.to_ne_bytes());
    }
    request
}

/// Parses the bytes that follow the family in a `sockaddr_in` or a `sockaddr_in6`.
pub(super) fn internet_address(family: AddressFamily, bytes: &[u8]) -> Option<SocketAddr> {
    let (port, rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match family {
        AddressFamily::INET => Some((*rest.first_chunk::<4>()?, port).into()),
        AddressFamily::INET6 => {
            let after_flow_label = rest.get(4..)?;
            let (ip, scope) = after_flow_label.split_first_chunk::<16>()?;
            let scope = scope.first_chunk().map_or(0, |scope| u32::from_ne_bytes(*scope));
            Some(SocketAddrV6::new((*ip).into(), port, 0, scope).into())
        }
        _ => None,
    }
}

/// A socket that listens on a TCP port.
pub struct ListeningSocket {
    pub inode: u64,
    /// This user made it.
    pub user: u32,
}

/// Returns the sockets that listen on a TCP port, or `None` if the kernel's tables cannot be read.
pub fn listening_sockets(port: u16) -> Option<Vec<ListeningSocket>> {
    let mut tables = vec![File::open("/proc/net/tcp").ok()?];
    if let Ok(table) = File::open("/proc/net/tcp6") {
        tables.push(table);
    }
    let suffix = format!(":{port:04X}");
    let mut sockets = Vec::new();
    for table in tables {
        for line in BufReader::new(table).lines().skip(1) {
            let line = line.ok()?;
            let columns: Vec<&str> = line.split_ascii_whitespace().collect();
            // The kernel lists listeners first, so the rest of the table need not be read.
            let [_, local, _, LISTENING, _, _, _, user, _, inode, ..] = columns[..] else {
                break;
            };
            if local.ends_with(&suffix) {
                sockets.push(ListeningSocket { inode: inode.parse().unwrap_or(0), user: user.parse().unwrap_or(0) });
            }
        }
    }
    Some(sockets)
}
