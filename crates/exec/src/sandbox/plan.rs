//! What aforge and its warden say to each other.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::{Ending, Limits, Rights, Tier, is_secret_variable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Layout;

/// Bash runs or reads what these name before it runs the command that was judged.
const STARTUP_VARIABLES: [&str; 5] = ["BASH_ENV", "ENV", "SHELLOPTS", "BASHOPTS", "CDPATH"];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub argv: Vec<String>,
    pub cwd: PathBuf,
    pub env: Vec<(OsString, OsString)>,
    pub tier: Tier,
    pub layout: Layout,
    pub reach: Reach,
    pub observes: bool,
    pub limits: Limits,
    /// The time limit, or the caller's own if that is shorter.
    pub time: Duration,
    /// Whether the command shares the caller's terminal, and so must stay in its process group.
    pub has_terminal: bool,
}

/// What the command may connect to, besides its own listeners.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Reach {
    pub remote: bool,
    /// Ports on this machine. `None` is any.
    pub local_ports: Vec<Option<u16>>,
    /// Addresses that the grant names as numbers, which lets it name a link-local one.
    pub addresses: Vec<IpAddr>,
    pub sockets: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// The caller was signalled. The command gets a moment to end by itself.
    Interrupt {
        signal: i32,
        forward: bool,
    },
    Stop(Ending),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub ending: Ending,
    pub strays: u32,
    pub refused_connections: Vec<String>,
}

impl Plan {
    pub(crate) fn new(
        argv: Vec<String>,
        cwd: PathBuf,
        rights: &Rights,
        tier: Tier,
        layout: Layout,
        timeout: Option<Duration>,
    ) -> Self {
        let passes = |name: &str| {
            let is_withheld = is_secret_variable(name)
                && tier != Tier::Uncontained
                && !rights.variables.iter().any(|lent| lent == name);
            !(is_withheld || STARTUP_VARIABLES.contains(&name) || name.starts_with("BASH_FUNC_"))
        };
        let mut env: Vec<_> = std::env::vars_os().filter(|(name, _)| passes(&name.to_string_lossy())).collect();
        env.extend(layout.spare_scratch.iter().map(|folder| ("TMPDIR".into(), folder.into())));
        if tier != Tier::Uncontained {
            // These come first, so that the caller's own values win. Without its capabilities root cannot give files
            // away, and tar would fail on trying. Older versions of nyc write their helpers into the home.
            let tar = rustix::process::geteuid().is_root().then(|| ("TAR_OPTIONS".into(), "--no-same-owner".into()));
            let nyc =
                ("SPAWN_WRAP_SHIM_ROOT".into(), layout.spare_scratch.clone().unwrap_or_else(|| "/tmp".into()).into());
            env.splice(..0, tar.into_iter().chain([nyc]));
        }
        let time = Duration::from_secs(rights.limits.seconds.into()).min(timeout.unwrap_or(Duration::MAX));
        let has_terminal = std::fs::File::open("/dev/tty").is_ok();
        Self {
            argv,
            cwd,
            env,
            tier,
            layout,
            reach: Reach::of(rights),
            observes: rights.observe,
            limits: rights.limits,
            time,
            has_terminal,
        }
    }
}

impl Reach {
    fn of(rights: &Rights) -> Self {
        let mut reach = Self { sockets: rights.sockets.clone(), ..Self::default() };
        for host in &rights.hosts {
            let (name, port) = host
                .rsplit_once(':')
                .and_then(|(name, port)| Some((name, Some(port.parse().ok()?))))
                .unwrap_or((host, None));
            let address = name.trim_matches(['[', ']']).parse::<IpAddr>().ok();
            if name == "localhost" || address.is_some_and(|address| address.is_loopback() || address.is_unspecified()) {
                reach.local_ports.push(port);
            } else {
                reach.remote = true;
                reach.addresses.extend(address);
            }
        }
        reach
    }
}

pub(crate) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[&(body.len() as u64).to_ne_bytes(), body.as_slice()].concat())
}

pub(crate) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut length, mut body) = ([0; 8], Vec::new());
    socket.read_exact(&mut length)?;
    socket.take(u64::from_ne_bytes(length)).read_to_end(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
