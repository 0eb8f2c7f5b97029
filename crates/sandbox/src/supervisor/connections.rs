//! Who a command may talk to: its own listeners and those of the project's other runs, and beyond them only what the grant names.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::sockopt::BindToDevice;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrAny, SocketAddrUnix, SocketType, sockopt};

use super::calls::{Call, CallHandler, path_to, real_path_of};
use crate::proxy::Range;
use crate::spec::{Reach, SupervisorRequest};

const MAX_REFUSALS_KEPT: usize = 16;
const MAX_CONTACTS_KEPT: usize = 200;
/// Listing the machine's listeners is slow, so one answer serves a burst of connections.
const OWNERSHIP_TTL: Duration = Duration::from_millis(250);
/// These only look up users and groups.
const NAME_SERVICES: [&str; 2] = ["/var/lib/sss/pipes/nss", "/run/systemd/userdb"];
/// The C library tries these by itself and does without them, so refusing them is no news.
const TRIED_UNASKED: [&str; 4] = ["/run/nscd", "/run/systemd", "/run/dbus", "/dev/log"];

pub(super) struct Connections {
    reach: Reach,
    /// The inodes of the command's own listening sockets.
    own_sockets: HashSet<u64>,
    /// The device and inode of each socket file that it listens on.
    own_files: HashSet<(u64, u32)>,
    own_abstract_names: HashSet<Vec<u8>>,
    last_owned_port: Option<(u16, Instant)>,
    pub contacted: BTreeSet<String>,
    pub refused: BTreeSet<String>,
}

/// A connection that has been allowed and not yet made.
pub(super) struct Connection {
    socket: OwnedFd,
    /// `None` dissolves a datagram socket's association.
    address: Option<SocketAddrAny>,
    /// Keeps a socket file's path meaning the file that was checked.
    _pinned: Option<OwnedFd>,
}

impl Connection {
    pub(super) fn may_block(&self) -> bool {
        !rustix::fs::fcntl_getfl(&self.socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
    }

    pub(super) fn open(self) -> Result<()> {
        match &self.address {
            Some(address) => rustix::net::connect(&self.socket, address),
            None => rustix::net::connect_unspec(&self.socket),
        }
    }
}

impl Connections {
    pub(super) fn new(reach: Reach) -> Self {
        let (own_sockets, own_files, own_abstract_names, contacted, refused) = Default::default();
        Self { reach, own_sockets, own_files, own_abstract_names, last_owned_port: None, contacted, refused }
    }

    /// A server is reachable from this machine only, whatever address it asked for.
    pub(super) fn listen(&mut self, call: &Call, aforge: &CallHandler) -> Result<()> {
        let socket = call.descriptor(call.argument(0))?;
        let is_local = sockopt::socket_domain(&socket)? == AddressFamily::UNIX;
        if !is_local && !nix::sys::socket::getsockopt(&socket, BindToDevice).is_ok_and(|device| device == "lo") {
            nix::sys::socket::setsockopt(&socket, BindToDevice, &"lo".into()).map_err(|_| Errno::ACCESS)?;
        }
        rustix::net::listen(&socket, call.argument(1) as i32)?;
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        self.own_sockets.insert(inode);
        if let Ok(address) = SocketAddr::try_from(rustix::net::getsockname(&socket)?) {
            // If this fails, the server is there all the same, for this command alone.
            let _ = aforge.ask(&SupervisorRequest::Listening { inode, port: address.port() });
        }
        if let Ok(address) = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?) {
            self.own_abstract_names.extend(address.abstract_name().map(<[u8]>::to_vec));
            self.own_files.extend(file_bound_by(&socket));
        }
        Ok(())
    }

    pub(super) fn permit(&mut self, call: &Call, aforge: &CallHandler) -> Result<Connection> {
        let socket = call.descriptor(call.argument(0))?;
        let bytes = call.bytes_at(call.argument(1), (call.argument(2) as u32 as usize).min(128))?;
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let (address, pinned) = match (AddressFamily::from_raw(u16::from_ne_bytes(*family)), rest) {
            (AddressFamily::UNSPEC, _) => (None, None),
            (AddressFamily::UNIX, [0, name @ ..]) if self.own_abstract_names.contains(name) => {
                (Some(SocketAddrUnix::new_abstract_name(name)?.into()), None)
            }
            (AddressFamily::UNIX, [0, ..]) => return Err(Errno::CONNREFUSED),
            (AddressFamily::UNIX, path) => {
                let path = path.split(|&byte| byte == 0).next().unwrap_or_default();
                let file = call.pin(libc::AT_FDCWD, Path::new(OsStr::from_bytes(path)), true)?;
                self.permit_file(&file)?;
                (Some(SocketAddrUnix::new(path_to(&file))?.into()), Some(file))
            }
            (family, rest) => {
                let address = internet_address(family, rest).ok_or(Errno::AFNOSUPPORT)?;
                self.permit_address(address, sockopt::socket_type(&socket)? == SocketType::STREAM, aforge)?;
                (Some(address.into()), None)
            }
        };
        Ok(Connection { socket, address, _pinned: pinned })
    }

    fn permit_file(&mut self, file: &OwnedFd) -> Result<()> {
        let (path, status) = (real_path_of(file)?, rustix::fs::fstat(file)?);
        let is_granted = self
            .reach
            .sockets
            .iter()
            .map(AsRef::as_ref)
            .chain(NAME_SERVICES.map(Path::new))
            .any(|socket| path.starts_with(socket));
        match is_granted || self.own_files.contains(&(status.st_dev, status.st_ino as u32)) {
            true => Ok(()),
            false if TRIED_UNASKED.iter().any(|service| path.starts_with(service)) => Err(Errno::ACCESS),
            false => self.refuse(path.display().to_string()),
        }
    }

    fn permit_address(&mut self, address: SocketAddr, is_stream: bool, aforge: &CallHandler) -> Result<()> {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        let (address, range) = (SocketAddr::new(ip, port), Range::of(ip));
        let is_local = range == Range::ThisMachine;
        let was_own = self.last_owned_port.is_some_and(|(owned, when)| owned == port && when.elapsed() < OWNERSHIP_TTL);
        let is_for_names = self.reach.remote && (port == 53 || (!is_stream && range != Range::LinkLocal));
        if is_for_names || (is_local && (was_own || self.reach.proxy_port == Some(port))) {
            return Ok(());
        }
        let is_granted = self.reach.addresses.contains(&ip)
            || match range {
                Range::ThisMachine => {
                    self.reach.local_ports.iter().any(|granted| granted.is_none_or(|granted| granted == port))
                }
                // Cloud machines hand out their credentials at a link-local address.
                Range::LinkLocal => false,
                Range::Public | Range::Private => self.reach.remote,
            };
        let name = if is_local { format!("localhost:{port}") } else { address.to_string() };
        if !is_granted {
            let mut listeners = if is_local { listeners_on(port).ok_or(Errno::ACCESS)? } else { Vec::new() };
            if is_local && listeners.is_empty() {
                return Err(Errno::CONNREFUSED);
            }
            listeners.retain(|inode| !self.own_sockets.contains(inode));
            if is_local && listeners.is_empty() {
                self.last_owned_port = Some((port, Instant::now()));
                return Ok(());
            }
            if aforge.ask(&SupervisorRequest::MayConnect { address, listeners }).is_err() {
                return self.refuse(name);
            }
        }
        self.contacted.insert(if self.contacted.len() < MAX_CONTACTS_KEPT { name } else { "…".to_owned() });
        Ok(())
    }

    fn refuse(&mut self, destination: String) -> Result<()> {
        if self.refused.len() < MAX_REFUSALS_KEPT {
            self.refused.insert(destination);
        }
        Err(Errno::ACCESS)
    }
}

/// The device and inode of the file that a socket is bound to.
///
/// Its path may by now lead to somebody else's socket, so the kernel is asked, through `sock_diag(7)`.
fn file_bound_by(socket: &OwnedFd) -> Option<(u64, u32)> {
    const BY_FAMILY: u16 = 20;
    const SHOW_FILE: u32 = 2;
    const FILE_ATTRIBUTE: [u16; 2] = [12, 1];
    let inode = u32::try_from(rustix::fs::fstat(socket).ok()?.st_ino).ok()?;
    let header =
        [&40_u32.to_ne_bytes()[..], &BY_FAMILY.to_ne_bytes(), &(libc::NLM_F_REQUEST as u16).to_ne_bytes(), &[0; 8]]
            .concat();
    let query = [u32::MAX, inode, SHOW_FILE, u32::MAX, u32::MAX].map(u32::to_ne_bytes).concat();
    let kernel =
        rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(rustix::net::netlink::SOCK_DIAG)).ok()?;
    rustix::io::write(&kernel, &[&header[..], &[libc::AF_UNIX as u8, 0, 0, 0], &query].concat()).ok()?;
    let mut reply = [0; 128];
    rustix::io::read(&kernel, &mut reply).ok()?;
    let [attribute, inode, device, ..] = reply.get(32..)?.as_chunks::<4>().0 else { return None };
    let device = u32::from_ne_bytes(*device);
    (attribute[..] == FILE_ATTRIBUTE.map(u16::to_ne_bytes).concat())
        .then(|| (rustix::fs::makedev(device >> 20, device & 0xf_ffff), u32::from_ne_bytes(*inode)))
}

fn internet_address(family: AddressFamily, bytes: &[u8]) -> Option<SocketAddr> {
    let (port, rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match family {
        AddressFamily::INET => Some((*rest.first_chunk::<4>()?, port).into()),
        AddressFamily::INET6 => {
            let (ip, scope) = rest.get(4..)?.split_first_chunk::<16>()?;
            Some(
                SocketAddrV6::new(
                    (*ip).into(),
                    port,
                    0,
                    scope.first_chunk().map_or(0, |scope| u32::from_ne_bytes(*scope)),
                )
                .into(),
            )
        }
        _ => None,
    }
}

/// The inodes of the sockets that listen on a port. The kernel lists listeners first.
fn listeners_on(port: u16) -> Option<Vec<u64>> {
    let (mut inodes, suffix) = (Vec::new(), format!(":{port:04X}"));
    let tables = [Some(std::fs::File::open("/proc/net/tcp").ok()?), std::fs::File::open("/proc/net/tcp6").ok()];
    for table in tables.into_iter().flatten() {
        for line in BufReader::new(table).lines().skip(1) {
            match line.ok()?.split_ascii_whitespace().collect::<Vec<_>>().as_slice() {
                [_, local, _, "0A", _, _, _, _, _, inode, ..] => {
                    inodes.extend(local.ends_with(&suffix).then(|| inode.parse().unwrap_or(0)))
                }
                _ => break,
            }
        }
    }
    Some(inodes)
}
