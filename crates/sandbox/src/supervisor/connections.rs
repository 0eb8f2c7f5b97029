//! Decides who a command may talk to: its own listeners and those of the project's other runs, and beyond them only
//! what the grant names.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::sockopt::BindToDevice;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrAny, SocketAddrUnix, SocketType, sockopt};

use super::calls::{Call, RequestChannel};
use super::paths::{path_to, real_path_of};
use super::sockets::{SocketFile, file_bound_by, internet_address, listening_sockets};
use crate::ConnectAnswer;
use crate::layout::is_under_any;
use crate::proxy::Range;
use crate::spec::{Reach, SupervisorRequest};

/// This is the size of `sockaddr_storage`.
const MAX_ADDRESS_LEN: usize = 128;
const MAX_REFUSALS_KEPT: usize = 16;
const MAX_CONTACTS_KEPT: usize = 200;
/// Listing the machine's listeners is slow, so one answer serves a burst of connections.
const OWNERSHIP_TTL: Duration = Duration::from_millis(250);
/// These sockets only look up users and groups, so every command may use them.
const NAME_SERVICES: [&str; 2] = ["/var/lib/sss/pipes/nss", "/run/systemd/userdb"];
/// The C library tries these sockets by itself and does without them, so refusing one is not reported.
const OPTIONAL_SERVICES: [&str; 4] = ["/run/nscd", "/run/systemd", "/run/dbus", "/dev/log"];

/// Decides the command's `connect` and `listen` calls, and remembers what it reached and what it was refused.
pub(super) struct Connections {
    reach: Reach,
    /// These are the inodes of the command's own listening sockets.
    own_sockets: HashSet<u64>,
    /// The command listens on these socket files.
    own_files: HashSet<SocketFile>,
    own_abstract_names: HashSet<Vec<u8>>,
    last_owned_port: Option<(u16, Instant)>,
    /// aforge need not hear again of connections to these services.
    announced: HashSet<String>,
    pub contacted: BTreeSet<String>,
    pub refused: BTreeSet<String>,
}

/// Represents a connection that has been allowed and not yet made.
pub(super) struct Connection {
    socket: OwnedFd,
    /// `None` dissolves a datagram socket's association.
    address: Option<SocketAddrAny>,
    /// Keeps a socket file's path meaning the file that was checked.
    _pinned: Option<OwnedFd>,
}

impl Connection {
    /// Returns whether [`Self::open`] could wait, because the socket is not known to be non-blocking.
    pub(super) fn may_block(&self) -> bool {
        !rustix::fs::fcntl_getfl(&self.socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
    }

    /// Connects the command's socket to the address that was checked.
    pub(super) fn open(self) -> Result<()> {
        match &self.address {
            Some(address) => rustix::net::connect(&self.socket, address),
            None => rustix::net::connect_unspec(&self.socket),
        }
    }
}

impl Connections {
    /// Starts with no listeners and no history.
    pub(super) fn new(reach: Reach) -> Self {
        Self {
            reach,
            own_sockets: HashSet::new(),
            own_files: HashSet::new(),
            own_abstract_names: HashSet::new(),
            last_owned_port: None,
            announced: HashSet::new(),
            contacted: BTreeSet::new(),
            refused: BTreeSet::new(),
        }
    }

    /// Carries out a `listen` call. The server is reachable from this machine only, whatever address it asked for.
    pub(super) fn listen(&mut self, call: &Call, aforge: &RequestChannel) -> Result<()> {
        let socket = call.descriptor(call.argument(0))?;
        if sockopt::socket_domain(&socket)? != AddressFamily::UNIX {
            bind_to_loopback(&socket)?;
        }
        rustix::net::listen(&socket, call.argument(1) as i32)?;
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        self.own_sockets.insert(inode);
        if let Ok(address) = SocketAddr::try_from(rustix::net::getsockname(&socket)?) {
            // If this fails, the server is there all the same, for this command alone.
            let _ = aforge.ask(&SupervisorRequest::Listening { inode, port: address.port() });
        }
        if let Ok(address) = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?) {
            if let Some(name) = address.abstract_name() {
                self.own_abstract_names.insert(name.to_vec());
            }
            if let Some(file) = file_bound_by(&socket) {
                let _ = aforge.ask(&SupervisorRequest::Listening { inode: file.number(), port: 0 });
                self.own_files.insert(file);
            }
        }
        Ok(())
    }

    /// Checks a `connect` call, and returns the connection to make if it is allowed.
    pub(super) fn permit(&mut self, call: &Call, aforge: &RequestChannel) -> Result<Connection> {
        let socket = call.descriptor(call.argument(0))?;
        let length = (call.argument(2) as u32 as usize).min(MAX_ADDRESS_LEN);
        let bytes = call.bytes_at(call.argument(1), length)?;
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let family = AddressFamily::from_raw(u16::from_ne_bytes(*family));
        if family == AddressFamily::UNSPEC {
            return Ok(Connection { socket, address: None, _pinned: None });
        }
        if family == AddressFamily::UNIX {
            return self.permit_unix(call, socket, rest, aforge);
        }
        let address = internet_address(family, rest).ok_or(Errno::AFNOSUPPORT)?;
        let is_stream = sockopt::socket_type(&socket)? == SocketType::STREAM;
        if let Some(port) = self.reach.proxy_port
            && self.reach.proxied_ports.contains(&address.port())
            && address.ip().to_canonical().is_loopback()
        {
            let own = Ipv4Addr::LOCALHOST;
            let ip: IpAddr = if address.is_ipv4() { own.into() } else { own.to_ipv6_mapped().into() };
            return Ok(Connection { socket, address: Some(SocketAddr::new(ip, port).into()), _pinned: None });
        }
        self.permit_address(address, is_stream, aforge)?;
        Ok(Connection { socket, address: Some(address.into()), _pinned: None })
    }

    /// `sun_path` holds either a zero byte and an abstract name, or the path of a socket file.
    fn permit_unix(
        &mut self,
        call: &Call,
        socket: OwnedFd,
        sun_path: &[u8],
        aforge: &RequestChannel,
    ) -> Result<Connection> {
        if let [0, name @ ..] = sun_path {
            if !self.own_abstract_names.contains(name) {
                return Err(Errno::CONNREFUSED);
            }
            let address = SocketAddrUnix::new_abstract_name(name)?;
            return Ok(Connection { socket, address: Some(address.into()), _pinned: None });
        }
        let path = sun_path.split(|&byte| byte == 0).next().unwrap_or_default();
        let file = call.pin(libc::AT_FDCWD, Path::new(OsStr::from_bytes(path)), true)?;
        self.permit_file(&file, aforge)?;
        let address = SocketAddrUnix::new(path_to(&file))?;
        Ok(Connection { socket, address: Some(address.into()), _pinned: Some(file) })
    }

    fn permit_file(&mut self, file: &OwnedFd, aforge: &RequestChannel) -> Result<()> {
        let path = real_path_of(file)?;
        let status = rustix::fs::fstat(file)?;
        let socket_file = SocketFile { device: status.st_dev, inode: status.st_ino as u32 };
        if self.own_files.contains(&socket_file) || is_under_any(&path, &NAME_SERVICES) {
            return Ok(());
        }
        if is_under_any(&path, &self.reach.sockets) {
            return self.announce(&path.to_string_lossy(), aforge);
        }
        if is_under_any(&path, &OPTIONAL_SERVICES) {
            return Err(Errno::ACCESS);
        }
        let path = path.display().to_string();
        if aforge.ask(&SupervisorRequest::MayUseSocket { number: socket_file.number(), path: path.clone() }).is_err() {
            return self.refuse(path);
        }
        self.refused.remove(&path);
        self.announce(&path, aforge)
    }

    /// Lets aforge save what the command could destroy through a service on this machine.
    fn announce(&mut self, service: &str, aforge: &RequestChannel) -> Result<()> {
        if !self.reach.announces || self.announced.contains(service) {
            return Ok(());
        }
        match aforge.request(&SupervisorRequest::Connecting { service: service.to_owned() }) {
            Some(ConnectAnswer::Proceed) => _ = self.announced.insert(service.to_owned()),
            Some(ConnectAnswer::ProceedOnce) => {}
            Some(ConnectAnswer::Refuse) | None => return Err(Errno::ACCESS),
        }
        Ok(())
    }

    fn permit_address(&mut self, address: SocketAddr, is_stream: bool, aforge: &RequestChannel) -> Result<()> {
        let ip = address.ip().to_canonical();
        let port = address.port();
        let address = SocketAddr::new(ip, port);
        let range = Range::of(ip);
        let is_local = range == Range::ThisMachine;
        // Name look-ups, the proxy and the command's own servers are not recorded as contacts.
        let is_for_names = port == 53 || (!is_stream && range != Range::LinkLocal);
        if self.reach.remote && is_for_names {
            return Ok(());
        }
        if is_local
            && (self.was_recently_own(port) || [self.reach.proxy_port, self.reach.broker_port].contains(&Some(port)))
        {
            return Ok(());
        }

        let name = if is_local { format!("localhost:{port}") } else { address.to_string() };
        let is_service = is_local && is_stream;
        if self.is_granted(ip, port, range) {
            return self.contact(name, is_service, aforge);
        }
        let mut listeners = Vec::new();
        if is_local {
            listeners = listening_sockets(port).ok_or(Errno::ACCESS)?.iter().map(|socket| socket.inode).collect();
            if listeners.is_empty() {
                return Err(Errno::CONNREFUSED);
            }
            listeners.retain(|inode| !self.own_sockets.contains(inode));
            if listeners.is_empty() {
                self.last_owned_port = Some((port, Instant::now()));
                return Ok(());
            }
        }
        if aforge.ask(&SupervisorRequest::MayConnect { address, listeners }).is_err() {
            return self.refuse(name);
        }
        self.refused.remove(&name);
        self.contact(name, is_service, aforge)
    }

    fn was_recently_own(&self, port: u16) -> bool {
        let Some((owned_port, checked_at)) = self.last_owned_port else {
            return false;
        };
        owned_port == port && checked_at.elapsed() < OWNERSHIP_TTL
    }

    fn is_granted(&self, ip: IpAddr, port: u16, range: Range) -> bool {
        if self.reach.addresses.contains(&ip) {
            return true;
        }
        match range {
            Range::ThisMachine => {
                self.reach.local_ports.contains(&None) || self.reach.local_ports.contains(&Some(port))
            }
            // Cloud machines hand out their credentials at a link-local address.
            Range::LinkLocal => false,
            Range::Public | Range::Private => self.reach.remote,
        }
    }

    fn contact(&mut self, destination: String, is_service: bool, aforge: &RequestChannel) -> Result<()> {
        if is_service {
            self.announce(&destination, aforge)?;
        }
        if self.contacted.len() < MAX_CONTACTS_KEPT {
            self.contacted.insert(destination);
        } else {
            self.contacted.insert("…".to_owned());
        }
        Ok(())
    }

    fn refuse(&mut self, destination: String) -> Result<()> {
        if self.refused.len() < MAX_REFUSALS_KEPT {
            self.refused.insert(destination);
        }
        Err(Errno::ACCESS)
    }
}

fn bind_to_loopback(socket: &OwnedFd) -> Result<()> {
    if nix::sys::socket::getsockopt(socket, BindToDevice).is_ok_and(|device| device == "lo") {
        return Ok(());
    }
    nix::sys::socket::setsockopt(socket, BindToDevice, &"lo".into()).map_err(|_| Errno::ACCESS)
}
