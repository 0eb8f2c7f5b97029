//! Defines the messages that aforge and its supervisor exchange, and how they are framed.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::{Ending, Limits, Rights, Tier, split_port};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::proxy::Proxy;
use crate::{JournalScope, Layout, RefusedWrite, Streams, Write as PathWrite, environment};

/// A message of up to this size is read with one call.
const USUAL_MESSAGE_LEN: u64 = 8192;

/// Holds what [`SandboxSpec::new`] needs to describe one run.
pub struct SpecInput<'a> {
    pub argv: Vec<String>,
    /// Isolated code ignores this folder and starts in `/`.
    pub cwd: PathBuf,
    pub rights: &'a Rights,
    pub tier: Tier,
    pub layout: Layout,
    /// The command's environment is made to point at this proxy.
    pub proxy: Option<&'a Proxy>,
    pub streams: Streams,
    /// The caller's own time limit applies if it is shorter than the limit in `rights`.
    pub timeout: Option<Duration>,
}

/// Tells the supervisor which command to start and how to confine it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub argv: Vec<String>,
    pub cwd: PathBuf,
    /// This is the command's whole environment. When a name appears twice, the later value wins.
    pub env: Vec<(OsString, OsString)>,
    pub tier: Tier,
    pub layout: Layout,
    pub reach: Reach,
    /// Isolated code reads only the system's own files, and can open no socket and start no process.
    pub is_isolated: bool,
    /// When this is set, the command can see this machine's processes and sockets.
    pub observes: bool,
    /// When this is set, the command may send signals to the project's background jobs.
    pub signals_jobs: bool,
    /// When this is set, the processes that the command leaves running go on as a job.
    pub detaches: bool,
    pub limits: Limits,
    /// The run is stopped after this long: the granted limit, or the caller's timeout if that is shorter.
    pub time: Duration,
    /// A command that shares the caller's terminal must stay in the caller's process group.
    pub has_terminal: bool,
    /// When this is set, the supervisor reports the command's writes. The command then needs a seccomp listener to start.
    pub journal: Option<JournalScope>,
}

/// Lists what the command may connect to, besides its own listeners.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Reach {
    /// When this is set, any other machine may be reached without the proxy.
    pub remote: bool,
    pub proxy_port: Option<u16>,
    /// Git's shims reach the broker on this port.
    pub broker_port: Option<u16>,
    /// A connection to one of these ports on this machine goes to the proxy, which logs in to the server there.
    pub proxied_ports: Vec<u16>,
    /// These ports on this machine are open to the command. `None` stands for every port.
    pub local_ports: Vec<Option<u16>>,
    /// The grant names these addresses as numbers, which is the only way to open a link-local one.
    pub addresses: Vec<IpAddr>,
    /// The command may connect to Unix sockets at or beneath these paths.
    pub sockets: Vec<PathBuf>,
    /// When this is set, the first connection to each service on this machine waits until aforge has heard of it.
    pub announces: bool,
}

/// aforge sends one of these to the supervisor to end a run early.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SupervisorCommand {
    /// The caller was signalled, and the command gets a moment to end by itself. With `forward`, the supervisor passes
    /// the signal on.
    Interrupt { signal: i32, forward: bool },
    /// The command must be killed at once, and the run is reported with this ending.
    Stop(Ending),
}

/// The supervisor sends one of these to aforge, and waits for the answer. That is zero or an error number, unless the
/// request says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SupervisorRequest {
    /// The command has begun to listen on a port, which the project's other runs may then reach. A socket file has port 0.
    Listening { inode: u64, port: u16 },
    /// The command wants to connect to `address`. If that is on this machine, `listeners` are the inodes of the sockets
    /// that listen there.
    MayConnect { address: SocketAddr, listeners: Vec<u64> },
    /// The command wants to connect to a socket file, which another of the project's runs may listen on.
    MayUseSocket { number: u64, path: String },
    /// The command is allowed to connect to this `localhost:PORT` or socket, and is about to. The answer is a
    /// [`crate::ConnectAnswer`].
    Connecting { service: String },
    /// The command has called `kill(2)` with these arguments.
    Signal { target: i32, signal: i32 },
    /// The command is about to write, and the supervisor waits on `processor`. The answer is a [`crate::WriteAnswer`].
    Write { write: PathWrite, processor: usize },
    /// The command has paused in its writing. The answer says whether it still has a file open.
    Checkpoint,
    /// The command is about to make a write that the supervisor cannot vouch for.
    LostTrack,
}

/// The supervisor sends this to aforge when the command has ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub ending: Ending,
    /// This many processes outlived the command and were told to stop.
    pub strays: u32,
    /// When this is set, the supervisor stays with what the command left running, and reports again when that has gone.
    pub stays: bool,
    pub contacted: Vec<String>,
    pub refused_connections: Vec<String>,
    pub refused_writes: Vec<RefusedWrite>,
}

impl Report {
    /// Makes a report of a run that left no process and tried no connection.
    pub(crate) fn new(ending: Ending) -> Self {
        Self {
            ending,
            strays: 0,
            stays: false,
            contacted: Vec::new(),
            refused_connections: Vec::new(),
            refused_writes: Vec::new(),
        }
    }
}

impl SandboxSpec {
    /// Describes a run from its rights, and from this process's environment and terminal.
    pub fn new(input: SpecInput<'_>) -> Self {
        let SpecInput { argv, cwd, rights, tier, layout, proxy, streams, timeout } = input;
        let granted_time = Duration::from_secs(rights.limits.seconds.into());
        Self {
            argv,
            cwd: if rights.isolated { "/".into() } else { cwd },
            env: environment::build(rights, tier, &layout, proxy),
            is_isolated: rights.isolated,
            tier,
            layout,
            reach: Reach::of(rights, proxy),
            observes: rights.observe,
            signals_jobs: rights.signal_jobs,
            detaches: rights.detach && streams.may_leave_job(),
            limits: rights.limits,
            time: granted_time.min(timeout.unwrap_or(Duration::MAX)),
            has_terminal: streams != Streams::Captured && std::fs::File::open("/dev/tty").is_ok(),
            journal: None,
        }
    }

    /// Returns whether the supervisor must check where modes, owners and times change. Read-only mounts do that under
    /// bubblewrap, but root owns the devices that are mounted there.
    pub(crate) fn needs_metadata_checks(&self) -> bool {
        self.tier == Tier::Landlock || rustix::process::geteuid().is_root()
    }
}

impl Reach {
    fn of(rights: &Rights, proxy: Option<&Proxy>) -> Self {
        let network = &rights.network;
        let local_ports: Vec<Option<u16>> = network.local.iter().map(|host| split_port(host).1).collect();
        let mut sockets = rights.sockets.clone();
        // A local PostgreSQL answers for its port on these sockets too, and its clients prefer them.
        for port in local_ports.iter().flatten() {
            for folder in ["/run/postgresql", "/tmp"] {
                sockets.push(format!("{folder}/.s.PGSQL.{port}").into());
            }
        }
        Self {
            remote: !network.direct.is_empty(),
            proxy_port: proxy.map(|proxy| proxy.port),
            broker_port: None,
            proxied_ports: proxy.map(Proxy::local_ports).unwrap_or_default(),
            addresses: network.direct.iter().filter_map(|host| split_port(host).0.parse().ok()).collect(),
            sockets,
            announces: false,
            local_ports,
        }
    }
}

/// Writes one message: its length as eight bytes, and then its postcard encoding.
pub fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let length = (body.len() as u64).to_ne_bytes();
    socket.write_all(&[&length, body.as_slice()].concat())
}

/// Waits for one message that was written by [`send`], and decodes it.
pub fn receive<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let length = u64::from_ne_bytes(length);
    let mut body = Vec::with_capacity(length.min(USUAL_MESSAGE_LEN) as usize);
    socket.take(length).read_to_end(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
