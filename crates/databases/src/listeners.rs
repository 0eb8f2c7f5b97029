//! Finds out which program listens at a port or a socket.
//!
//! Only a server's own process counts, or a container engine that forwards to one. Anything else could be a tunnel to
//! another machine, however well it speaks the protocol.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use aforge_core::split_port;
use aforge_inspect::{ServerKind, parent_of, real_path};
use aforge_sandbox::{Job, listening_sockets};
use aforge_snapshot::Server;

use crate::Databases;

/// Docker and Podman hold a container's published port with one of these.
const FORWARDERS: [&str; 6] = ["docker-proxy", "rootlessport", "rootlesskit", "pasta", "pasta.avx2", "conmon"];
const MAX_ANCESTORS: usize = 64;
/// A server in a container may begin to serve this many seconds after its process began.
const LONGEST_START: f64 = 120.0;
const CLOCK_SLACK: f64 = 5.0;

/// What listens at a port or a socket.
pub(crate) enum Listener {
    Nobody,
    /// It is a job of the project's, and no database.
    Job,
    Database(FoundServer),
    Other,
}

/// A database server that listens on this machine.
#[derive(Debug, Clone)]
pub(crate) struct FoundServer {
    pub server: Server,
    /// Each is a `localhost:PORT` or a socket that leads to it. Some logins work only through a socket.
    pub routes: Vec<String>,
    /// Whether a command started it, so that no password may go to it which commands cannot read.
    pub is_sandboxed: bool,
    pub is_own_job: bool,
    /// Whether a container engine holds the port.
    pub is_forwarded: bool,
    /// Its program is in this folder, and its tools usually are too.
    pub program_folder: Option<PathBuf>,
}

/// The process that holds a listening socket.
#[derive(Clone, Copy)]
struct Holder {
    process: i32,
    /// This is `None` for a forwarder.
    kind: Option<ServerKind>,
}

/// Says whether a database server's own process listens on `port`, or a container's on a database's usual port.
pub fn is_database_port(port: u16) -> bool {
    holder_of_port(port).is_some_and(|holder| holder.kind.or(kind_by_port(port)).is_some())
}

impl Databases<'_> {
    /// `service` is `localhost:PORT` or the real path of a socket.
    pub(crate) fn listener_at(&self, service: &str) -> Listener {
        let jobs = self.setup.jobs.list();
        let root = self.host_env.project.as_ref().map(|project| &project.root);
        let port = port_of(service);
        let Some((holder, route)) = holder_at(service) else {
            let is_job = |port| jobs.iter().any(|job| job.project.as_ref() == root && job.ports().any(|it| it == port));
            return match port.filter(|_| !service.starts_with('/')) {
                Some(port) if listening_sockets(port).is_none_or(|sockets| sockets.is_empty()) => Listener::Nobody,
                Some(port) if is_job(port) => Listener::Job,
                _ => Listener::Other,
            };
        };
        let Some(kind) = holder.kind.or_else(|| self.kind_named_at(&route)).or(port.and_then(kind_by_port)) else {
            return Listener::Other;
        };

        let job_of = |holder: Holder| job_around(holder.process, &jobs);
        let mut routes = vec![route];
        for other in port.into_iter().flat_map(|port| usual_routes(kind, port)) {
            let is_same = |other: Holder| {
                other.kind == holder.kind && job_of(other).map(|job| &job.id) == job_of(holder).map(|job| &job.id)
            };
            if !routes.contains(&other) && holder_of(&other).is_some_and(is_same) {
                routes.push(other);
            }
        }
        // However it is reached, a server goes by its port if it has one.
        routes.sort_by_key(|route| route.starts_with('/'));
        let program = std::fs::read_link(format!("/proc/{}/exe", holder.process)).ok();
        Listener::Database(FoundServer {
            server: Server { kind, service: routes.first().cloned().unwrap_or_default() },
            routes,
            is_sandboxed: job_of(holder).is_some(),
            is_own_job: job_of(holder).is_some_and(|job| job.project.as_ref() == root),
            is_forwarded: holder.kind.is_none(),
            program_folder: program.and_then(|program| program.parent().map(Path::to_owned)),
        })
    }
}

/// Says whether a server that has been up for `seconds` could be one of this machine's processes.
///
/// A container's processes show in `/proc`. A container that is only a tunnel has none of that name and age.
pub(crate) fn runs_here(kind: ServerKind, seconds: f64) -> bool {
    let has_that_age =
        |process: i32| age_of(process).is_some_and(|age| (-CLOCK_SLACK..LONGEST_START).contains(&(age - seconds)));
    named_processes().any(|holder| holder.kind == Some(kind) && has_that_age(holder.process))
}

/// Returns the port that `service` is, or for whose server it is the socket.
pub(crate) fn port_of(service: &str) -> Option<u16> {
    if !service.starts_with('/') {
        return split_port(service).1;
    }
    if usual_routes(ServerKind::Mysql, ServerKind::Mysql.usual_port()).iter().any(|route| route == service) {
        return Some(ServerKind::Mysql.usual_port());
    }
    service.rsplit_once("/.s.PGSQL.")?.1.parse().ok()
}

fn usual_routes(kind: ServerKind, port: u16) -> Vec<String> {
    let sockets = match kind {
        ServerKind::Postgres => vec![format!("/run/postgresql/.s.PGSQL.{port}"), format!("/tmp/.s.PGSQL.{port}")],
        ServerKind::Mysql if port == kind.usual_port() => {
            ["/run/mysqld/mysqld.sock", "/var/lib/mysql/mysql.sock", "/tmp/mysql.sock"].map(str::to_owned).into()
        }
        ServerKind::Mysql => Vec::new(),
    };
    let sockets = sockets.into_iter().map(|socket| real_path(Path::new(&socket)).to_string_lossy().into_owned());
    [format!("localhost:{port}")].into_iter().chain(sockets).collect()
}

fn kind_by_port(port: u16) -> Option<ServerKind> {
    [ServerKind::Postgres, ServerKind::Mysql].into_iter().find(|kind| kind.usual_port() == port)
}

/// Returns the holder with its route. A port that nobody listens on stands for its usual sockets, as it does for clients.
fn holder_at(service: &str) -> Option<(Holder, String)> {
    if let Some(holder) = holder_of(service) {
        return Some((holder, service.to_owned()));
    }
    let port = split_port(service).1.filter(|port| listening_sockets(*port).is_some_and(|it| it.is_empty()))?;
    let kind = kind_by_port(port).unwrap_or(ServerKind::Postgres);
    usual_routes(kind, port).into_iter().skip(1).find_map(|socket| Some((holder_of(&socket)?, socket)))
}

fn holder_of(route: &str) -> Option<Holder> {
    if !route.starts_with('/') {
        return holder_of_port(split_port(route).1?);
    }
    // To ask who listens takes a connection, which other programs' sockets are spared.
    if ![".s.PGSQL.", "mysql", "maria"].iter().any(|sign| route.contains(sign)) {
        return None;
    }
    let peer = rustix::net::sockopt::socket_peercred(UnixStream::connect(route).ok()?).ok()?;
    named_process(peer.pid.as_raw_pid()).filter(|holder| holder.kind.is_some())
}

/// Every socket on the port must be the holder's, or a connection could go to somebody else.
fn holder_of_port(port: u16) -> Option<Holder> {
    let sockets = listening_sockets(port).filter(|sockets| !sockets.is_empty())?;
    let candidates: Vec<Holder> = named_processes().collect();
    let mut holders = sockets.iter().map(|socket| {
        let link = PathBuf::from(format!("socket:[{}]", socket.inode));
        candidates.iter().copied().find(|holder| match std::fs::read_dir(format!("/proc/{}/fd", holder.process)) {
            Ok(descriptors) => descriptors.flatten().any(|it| it.path().read_link().is_ok_and(|file| file == link)),
            // Another user's descriptors cannot be seen, so that user's server is taken to be the holder.
            Err(_) => {
                is_run_by(holder.process, socket.user) && (holder.kind.is_some() || names_port(holder.process, port))
            }
        })
    });
    let first = holders.next()??;
    holders.all(|other| other.is_some_and(|other| other.kind == first.kind)).then_some(first)
}

fn is_run_by(process: i32, user: u32) -> bool {
    Path::new(&format!("/proc/{process}")).metadata().is_ok_and(|folder| folder.uid() == user)
}

fn names_port(process: i32, port: u16) -> bool {
    let arguments = std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&arguments).contains(&format!("-host-port\0{port}\0"))
}

/// Yields the processes that are named like a server or a forwarder.
fn named_processes() -> impl Iterator<Item = Holder> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| named_process(entry.file_name().to_str()?.parse().ok()?))
}

fn named_process(process: i32) -> Option<Holder> {
    let kind = match std::fs::read_to_string(format!("/proc/{process}/comm")).ok()?.trim_end() {
        "postgres" | "postmaster" => Some(ServerKind::Postgres),
        "mysqld" | "mariadbd" => Some(ServerKind::Mysql),
        name if FORWARDERS.contains(&name) => None,
        _ => return None,
    };
    Some(Holder { process, kind })
}

fn job_around(process: i32, jobs: &[Job]) -> Option<&Job> {
    if jobs.is_empty() {
        return None;
    }
    let mut ancestors = std::iter::successors(Some(process), |child| parent_of(*child)).take(MAX_ANCESTORS);
    ancestors.find_map(|ancestor| jobs.iter().find(|job| job.sandbox == ancestor))
}

/// Returns the seconds since a process began.
fn age_of(process: i32) -> Option<f64> {
    /// The start time is this many fields after the process's name.
    const START_FIELD: usize = 19;
    let status = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let ticks: f64 = status.rsplit(')').next()?.split_whitespace().nth(START_FIELD)?.parse().ok()?;
    let uptime: f64 = std::fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    Some(uptime - ticks / rustix::param::clock_ticks_per_second() as f64)
}
