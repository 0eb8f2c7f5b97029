//! `aforge serve`, `aforge open`, `aforge mcp` and `aforge actors`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;

use aforge_core::Band;
use aforge_engine::Engine;
use aforge_sandbox::show_in_browser;
use aforge_server::{Listening, Role, Server};
use clap::{Args, Subcommand};

use crate::arguments::common::Folder;
use crate::channels;
use crate::error::Status;
use crate::terminal::{CAUTION, GOOD, say, tell};

const DEFAULT_RATE: NonZeroU32 = NonZeroU32::MIN.saturating_add(19_999);

#[derive(Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    surface: Surface,
    /// Any but a loopback address takes TLS and keys
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// 0 picks a free one [default: 7071; 51001 for mind; 51002 for memory]
    #[arg(long, env = "AF_FORGE_PORT")]
    port: Option<u16>,
    /// The address and the port together, such as 127.0.0.1:7071
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "host", value_parser = address_and_port)]
    listen: Option<SocketAddr>,
    /// all; judge, which runs nothing; forge, which asks the [judge] in aforge.toml; or mind or memory, for that verb alone
    #[arg(long, default_value = "all", value_parser = |name: &str| name.parse::<Role>().or(Err("give all, judge, forge, mind or memory")))]
    role: Role,
    /// The certificate chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A host name by which clients reach this server. Every caller then needs a key
    #[arg(long)]
    name: Vec<String>,
    /// The most requests a second from one actor
    #[arg(long, value_name = "N", default_value_t = DEFAULT_RATE)]
    rate: NonZeroU32,
    /// Print one line of JSON for each receipt
    #[arg(long)]
    log: bool,
    /// Also read upstream's names for stores and sinks, such as DATABASE_URL and NATS_URL
    #[arg(long)]
    pub upstream_env: bool,
}

#[derive(Args)]
pub(crate) struct Surface {
    #[command(flatten)]
    pub folder: Folder,
    /// List the older names of the verbs too. They can always be called
    #[arg(long)]
    list_aliases: bool,
}

#[derive(Subcommand)]
pub(crate) enum Actors {
    /// Print a new API key, which replaces any that the actor had
    Add {
        name: String,
        /// OBSERVE_ONLY, SYSTEM_CRON_WRITE (seals), LIMITED_MUTATE (acts), FULL (both) or SOVEREIGN (approves too)
        #[arg(long, default_value = "FULL", value_parser = |name: &str| name.replace('-', "_").parse::<Band>().or(Err("--help lists the bands")))]
        band: Band,
    },
    /// Withdraw an actor's key, which ends its sessions
    Remove { name: String },
}

pub(crate) fn address(text: &str) -> Result<IpAddr, &'static str> {
    let text = if text.eq_ignore_ascii_case("localhost") { "127.0.0.1" } else { text.trim_matches(['[', ']']) };
    text.parse().or(Err("give an IP address, such as 127.0.0.1"))
}

fn address_and_port(text: &str) -> Result<SocketAddr, &'static str> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| address(host).ok().zip(port.parse().ok()));
    parts.map(SocketAddr::from).ok_or("give an IP address and a port, such as 127.0.0.1:7071")
}

pub(crate) fn serve(engine: &Engine, arguments: Serve) -> Status {
    let Serve { surface, host, port, role, tls_cert, tls_key, name: names, rate, listen, log, .. } = arguments;
    let listening = Listening {
        address: listen.unwrap_or(SocketAddr::new(host, port.unwrap_or(role.default_port()))),
        tls: tls_cert.zip(tls_key),
        names,
        rate,
    };
    let server = Server::new(engine, &surface.folder.cwd, role, surface.list_aliases)?;
    let (channels, sinks) =
        (channels::start_quietly(engine, true)?, server.telemetry.start(log, |cause| tell(CAUTION, "note", cause))?);
    let on_ready = |url: &str| {
        let next = "to act, a caller needs a key from `aforge actors add NAME`; `aforge open` shows the cockpit";
        tell(GOOD, "serving", &format!("{url} with MCP at /mcp; {next}"));
        channels.iter().for_each(|name| tell(GOOD, "asking", &format!("tickets also go to {name}")));
        sinks.iter().for_each(|name| tell(GOOD, "telemetry", &format!("receipts also go to {name}")));
    };
    server.serve_http(&listening, on_ready)?;
    Ok(0)
}

/// With no server running, this process is one until it is stopped.
pub(crate) fn open(engine: &Engine, folder: &Folder, only_prints: bool) -> Status {
    let sign_in = |url: &str| {
        let sign_in = aforge_server::new_sign_in(engine, url)?;
        let how = if !only_prints && show_in_browser(&sign_in.page) { "if no browser opens, use" } else { "open" };
        tell(GOOD, "cockpit", &format!("{how} this link, which works once and for two minutes"));
        say(&sign_in.link)
    };
    if let Some(url) = aforge_server::running_cockpit(engine)? {
        return sign_in(&url);
    }
    let (server, mut status) = (Server::new(engine, &folder.cwd, Role::All, false)?, Ok(0));
    channels::start(engine)?;
    let listening =
        Listening { address: (Ipv4Addr::LOCALHOST, 0).into(), tls: None, names: Vec::new(), rate: DEFAULT_RATE };
    server.serve_http(&listening, |url| {
        status = sign_in(url);
        tell(GOOD, "serving", "the cockpit, until Ctrl-C");
    })?;
    status
}

pub(crate) fn mcp(engine: &Engine, surface: &Surface, actor: &str) -> Status {
    channels::start_quietly(engine, false)?;
    Server::new(engine, &surface.folder.cwd, Role::All, surface.list_aliases)?.serve_stdio(actor)?;
    Ok(0)
}

pub(crate) fn actors(engine: &Engine, change: Option<Actors>) -> Status {
    if engine.membership().is_some() {
        tell(CAUTION, "note", "these keys open only this machine's `aforge serve`; the team's are on its server");
    }
    match change {
        Some(Actors::Add { name, band }) => {
            let key = engine.add_actor(&name, band)?;
            tell(
                GOOD,
                "added",
                &format!("{name}, in the {band} band; send this as `Authorization: Bearer KEY`. It is shown only now"),
            );
            say(&key)
        }
        Some(Actors::Remove { name }) => {
            engine.remove_actor(&name).map(|()| say(&format!("{name}'s key no longer works.")))?
        }
        None => {
            let lines: Vec<String> =
                engine.actors()?.iter().map(|actor| format!("{:<24} {}", actor.name, actor.band)).collect();
            say(&if lines.is_empty() {
                "There are no actors. `aforge actors add NAME` makes one.".to_owned()
            } else {
                lines.join("\n")
            })
        }
    }
}
