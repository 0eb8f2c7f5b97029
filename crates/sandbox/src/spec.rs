//! What aforge and its supervisor say to each other.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::{Ending, Limits, Rights, Tier, is_secret_variable, split_port};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::proxy::Proxy;
use crate::questions::needs_name_service;
use crate::{Layout, Streams};

/// Bash runs or reads what these name before it runs the command that was judged.
const STARTUP_VARIABLES: [&str; 5] = ["BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "CDPATH"];
/// Some tools will not start without a token, so they get this in place of one that the proxy adds.
const STAND_IN_TOKEN: &str = "added-by-aforge";

#[derive(Debug, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub argv: Vec<String>,
    pub cwd: PathBuf,
    pub env: Vec<(OsString, OsString)>,
    pub tier: Tier,
    pub layout: Layout,
    pub reach: Reach,
    pub is_isolated: bool,
    pub observes: bool,
    pub signals_jobs: bool,
    /// Whether what the command leaves running may stay.
    pub detaches: bool,
    pub limits: Limits,
    /// The time limit, or the caller's own if that is shorter.
    pub time: Duration,
    /// Whether the command shares the caller's terminal, and so must stay in its process group.
    pub has_terminal: bool,
}

/// What the command may connect to, besides its own listeners.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Reach {
    /// Whether any other machine may be reached without the proxy.
    pub remote: bool,
    pub proxy_port: Option<u16>,
    /// Ports on this machine. `None` is any.
    pub local_ports: Vec<Option<u16>>,
    /// Addresses that the grant names as numbers, which lets it name a link-local one.
    pub addresses: Vec<IpAddr>,
    pub sockets: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SupervisorCommand {
    /// The caller was signalled. The command gets a moment to end by itself.
    Interrupt {
        signal: i32,
        forward: bool,
    },
    Stop(Ending),
}

/// A supervisor waits for the answer to each of these: zero, or an error number.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SupervisorRequest {
    Listening {
        inode: u64,
        port: u16,
    },
    /// `listeners` are the inodes of the sockets at that address, if it is on this machine.
    MayConnect {
        address: SocketAddr,
        listeners: Vec<u64>,
    },
    Signal {
        target: i32,
        signal: i32,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub ending: Ending,
    pub strays: u32,
    /// Whether the supervisor stays with what the command left running. It then reports again when that has gone.
    pub stays: bool,
    pub contacted: Vec<String>,
    pub refused_connections: Vec<String>,
}

impl Report {
    pub(crate) fn new(ending: Ending) -> Self {
        Self { ending, strays: 0, stays: false, contacted: Vec::new(), refused_connections: Vec::new() }
    }
}

impl SandboxSpec {
    pub fn new(
        (argv, cwd): (Vec<String>, PathBuf),
        rights: &Rights,
        (tier, layout): (Tier, Layout),
        proxy: Option<&Proxy>,
        (streams, timeout): (Streams, Option<Duration>),
    ) -> Self {
        Self {
            argv,
            cwd: if rights.isolated { "/".into() } else { cwd },
            // With no HOME, an interpreter asks the name service for it, over a socket.
            env: if rights.isolated {
                vec![("HOME".into(), "/nonexistent".into())]
            } else {
                environment(rights, tier, &layout, proxy)
            },
            is_isolated: rights.isolated,
            tier,
            layout,
            reach: Reach::of(rights, proxy),
            observes: rights.observe,
            signals_jobs: rights.signal_jobs,
            detaches: rights.detach && streams.may_leave_job(),
            limits: rights.limits,
            time: Duration::from_secs(rights.limits.seconds.into()).min(timeout.unwrap_or(Duration::MAX)),
            has_terminal: streams != Streams::Captured && std::fs::File::open("/dev/tty").is_ok(),
        }
    }
}

/// Of two values for one name, the later wins.
fn environment(rights: &Rights, tier: Tier, layout: &Layout, proxy: Option<&Proxy>) -> Vec<(OsString, OsString)> {
    let passes = |name: &str| {
        let is_among = |names: &[String]| names.iter().any(|listed| listed == name);
        let is_withheld = is_among(&rights.concealed) || (is_secret_variable(name) && !is_among(&rights.variables));
        let is_other_proxy = proxy.is_some() && name.to_ascii_lowercase().ends_with("_proxy");
        let runs_code = STARTUP_VARIABLES.contains(&name) || name.starts_with("BASH_FUNC_");
        !(runs_code
            || is_other_proxy
            || name == aforge_core::DATABASE_URL_VARIABLE
            || (is_withheld && tier != Tier::Uncontained))
    };
    let callers = std::env::vars_os().filter(|(name, _)| passes(&name.to_string_lossy()));
    if tier == Tier::Uncontained {
        return callers.collect();
    }
    // Without its capabilities root cannot give files away, and tar would fail on trying. Older versions of nyc write
    // their helpers into the home.
    let tar = rustix::process::geteuid().is_root().then(|| ("TAR_OPTIONS".into(), "--no-same-owner".into()));
    let nyc = ("SPAWN_WRAP_SHIM_ROOT".into(), layout.spare_scratch.clone().unwrap_or_else(|| "/tmp".into()).into());
    let mut env: Vec<(OsString, OsString)> =
        tar.into_iter().chain([nyc, ("AFORGE_CONTAINED".into(), "1".into())]).chain(callers).collect();
    env.extend(layout.spare_scratch.iter().map(|folder| ("TMPDIR".into(), folder.into())));
    env.extend(proxy.iter().flat_map(|proxy| proxy.variables(&rights.network)));
    let lent = rights.network.credentials.iter().filter_map(|credential| credential.variable());
    env.extend(lent.map(|name| (name.into(), STAND_IN_TOKEN.into())));
    // The supervisor cannot see where a datagram goes, so names are looked up over TCP.
    env.extend(needs_name_service(&rights.network).then(|| ("RES_OPTIONS".into(), "use-vc".into())));
    env
}

impl Reach {
    fn of(rights: &Rights, proxy: Option<&Proxy>) -> Self {
        let network = &rights.network;
        let local_ports: Vec<Option<u16>> = network.local.iter().map(|host| split_port(host).1).collect();
        // A local PostgreSQL answers for its port on these too, and its clients prefer them.
        let beside = local_ports
            .iter()
            .flatten()
            .flat_map(|port| ["/run/postgresql", "/tmp"].map(|folder| format!("{folder}/.s.PGSQL.{port}").into()));
        Self {
            remote: !network.direct.is_empty(),
            proxy_port: proxy.map(|proxy| proxy.port),
            addresses: network.direct.iter().filter_map(|host| split_port(host).0.parse().ok()).collect(),
            sockets: rights.sockets.iter().cloned().chain(beside).collect(),
            local_ports,
        }
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[&(body.len() as u64).to_ne_bytes(), body.as_slice()].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut length, mut body) = ([0; 8], Vec::new());
    socket.read_exact(&mut length)?;
    socket.take(u64::from_ne_bytes(length)).read_to_end(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
