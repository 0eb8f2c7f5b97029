//! `aforge federation` and `aforge mcp import`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::mask_secrets;
use aforge_engine::{Engine, person};
use aforge_federation::{Federation, Login, Offered, Probe, Registration, rank};
use aforge_integrations::{Agent, FoundServer};
use aforge_server::ApiError;
use clap::{Args, Subcommand};

use crate::arguments::common::Folder;
use crate::error::{CliError, Status};
use crate::explain::{detail, ignored_settings};
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, FAINT, GOOD, STRONG, counted, out, plain, say, tell};

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Answer with one JSON object, as /api/federation-probe does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folder: Folder,
}

#[derive(Subcommand)]
enum Action {
    /// List every tool
    Tools,
    /// Rank the tools for a request in words
    Route {
        #[arg(required = true)]
        request: Vec<String>,
    },
    /// Pin a server's held tools as they now are. Read what has changed first
    Accept { server: String },
    /// Sign in to a server with OAuth, in your browser
    Login {
        server: String,
        /// For a server that does not let clients register themselves
        #[arg(long, value_name = "ID")]
        client_id: Option<String>,
        /// The browser comes back to http://127.0.0.1:PORT/callback [default: any]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Remove a server's OAuth tokens from this machine
    Logout { server: String },
}

#[derive(Subcommand)]
pub(crate) enum McpAction {
    /// Copy an agent's MCP servers into your aforge.toml
    Import {
        /// claude, codex, gemini, copilot, opencode, or a file of settings [default: all five]
        #[arg(value_name = "AGENT|FILE")]
        source: Option<String>,
        /// Only say what would be copied
        #[arg(long)]
        dry_run: bool,
    },
}

/// Connects by itself, so it needs no running server.
pub(crate) fn federation(engine: &Engine, arguments: Arguments) -> Status {
    let context = engine.context(&arguments.folder.cwd)?;
    if let Some(config_error) = &context.config_error {
        return Err(CliError::Other(config_error.clone()));
    }
    ignored_settings(context.ignored_settings()).iter().for_each(|note| tell(CAUTION, "note", note));
    let servers = context.servers();
    if servers.is_empty() && !arguments.json {
        let file = plain(&engine.settings_file().to_string_lossy());
        return say(&format!(
            "No servers are named in settings that you trust. Add one under [servers] in {file}, or run `aforge mcp import`."
        ));
    }
    if let Some(action @ (Action::Login { server, .. } | Action::Logout { server })) = &arguments.action {
        let unknown = || CliError::Other(format!("there is no server {server}; `aforge federation` lists them"));
        let login = Login::of(engine, servers.get(server).ok_or_else(unknown)?).map_err(CliError::Other)?;
        let Action::Login { client_id, port, .. } = action else {
            return login.sign_out().map(|()| say(&format!("Signed out of {server}.")))?;
        };
        engine.folders.create()?;
        sign_in(&login, Registration { client_id: client_id.clone(), port: port.unwrap_or(0) })?;
        tell(GOOD, "signed in", &format!("to {server}"));
    }
    let federation = Federation::new(engine, &context.cwd, servers);
    aforge_tools::run(async {
        federation.start();
        federation.discover(DISCOVERY_TIMEOUT).await;
        let status = act(&federation, arguments).await;
        federation.close().await;
        Ok::<_, CliError>(status)
    })?
}

fn sign_in(login: &Login, registration: Registration) -> Result<(), CliError> {
    let signing_in = login.sign_in(registration, |page| {
        aforge_sandbox::show_in_browser(page.as_str().as_ref());
        tell(CAUTION, "waiting", &format!("sign in at {page}"));
    });
    aforge_tools::run(async {
        signing_in.await.map_err(|cause| CliError::Other(format!("could not sign in: {cause}")))
    })
}

async fn act(federation: &Federation, arguments: Arguments) -> Status {
    let (offers, mut out) = (federation.known_offers().await, out());
    let tools = || offers.iter().flat_map(|offers| offers.listed_tools());
    let mut is_well = true;
    match arguments.action {
        None if arguments.json => {
            let probe = federation.probe().await;
            write_json(&mut out, &probe)?;
            is_well = probe.summary.up == probe.summary.total;
        }
        None | Some(Action::Login { .. } | Action::Logout { .. }) => {
            let probe = federation.probe().await;
            tools().try_for_each(|tool| write_doubt(&mut out, tool))?;
            write_probe(&mut out, &probe)?;
            is_well = probe.summary.up == probe.summary.total;
        }
        Some(Action::Tools) => {
            for Offered { listed, .. } in tools() {
                let start: String = listed
                    .description
                    .iter()
                    .flat_map(|text| text.trim().lines().next())
                    .flat_map(str::chars)
                    .take(80)
                    .collect();
                writeln!(out, "{STRONG}{:<40}{STRONG:#} {}", listed.name, plain(&start))?;
            }
        }
        Some(Action::Route { request }) => {
            let routes = rank(&offers, &request.join(" "), None, 3);
            routes
                .iter()
                .try_for_each(|route| writeln!(out, "{STRONG}{:<40}{STRONG:#} {}", route.tool, plain(&route.reason)))?;
            is_well = !routes.is_empty();
            if !is_well {
                writeln!(out, "No tool fits that. `aforge federation tools` lists them.")?;
            }
        }
        Some(Action::Accept { server }) => {
            let accepted = federation.accept(&server, person()).await.map_err(ApiError::from)?;
            accepted.iter().try_for_each(|tool| write_doubt(&mut out, tool))?;
            writeln!(out, "{GOOD}accepted:{GOOD:#} {} of {}", counted(accepted.len(), "tool"), plain(&server))?;
        }
    }
    Ok(out.flush().map(|()| u8::from(!is_well))?)
}

fn write_doubt(out: &mut impl Write, tool: &Offered) -> io::Result<()> {
    let Some(doubt) = &tool.doubt else { return Ok(()) };
    writeln!(out, "{CAUTION}{}{CAUTION:#} {}", tool.listed.name, doubt.why)?;
    doubt.difference.lines().try_for_each(|line| writeln!(out, "  {}", plain(line)))
}

pub(crate) fn write_probe(out: &mut impl Write, probe: &Probe) -> io::Result<()> {
    for (name, organ) in &probe.organs {
        let (style, mut more) = (if organ.error.is_none() { GOOD } else { BAD }, String::new());
        let latency = organ.latency_ms.map(|latency| format!("{latency:.1} ms")).unwrap_or_default();
        organ.error.iter().for_each(|error| detail(&mut more, "why", error));
        organ.writes.iter().for_each(|path| detail(&mut more, "writes", path));
        organ
            .idle_rules
            .iter()
            .for_each(|rule| detail(&mut more, "note", &format!("the rule for {rule} matches no tool")));
        if !organ.held_tools.is_empty() {
            detail(
                &mut more,
                "held",
                &format!("{}; `aforge federation accept {name}` ends that", counted(organ.held_tools.len(), "tool")),
            );
        }
        let tools = counted(organ.tools, "tool");
        write!(
            out,
            "{STRONG}{name:<20}{STRONG:#} {style}{:<4}{style:#} {FAINT}{:<5}{FAINT:#} {latency:>9} {tools:>9}\n{more}",
            organ.status, organ.transport
        )?;
    }
    let summary = probe.summary;
    let style = [GOOD, CAUTION].get(summary.total - summary.up).unwrap_or(&BAD);
    writeln!(out, "{style}{}:{style:#} {} of {} up", summary.verdict, summary.up, summary.total)
}

pub(crate) fn import(engine: &Engine, folder: &Folder, McpAction::Import { source, dry_run }: McpAction) -> Status {
    let (context, mut out) = (engine.context(&folder.cwd)?, out());
    let mut files: Vec<PathBuf> = Vec::new();
    match source.as_ref().map(|source| (source.parse::<Agent>(), PathBuf::from(source))) {
        Some((Ok(agent), _)) => files = agent.server_files(&context),
        Some((_, file)) if file.is_file() => files.push(file),
        Some((_, file)) => {
            return Err(CliError::Other(format!(
                "{} is not a file, nor claude, codex, gemini, copilot or opencode",
                file.display()
            )));
        }
        None => Agent::ALL
            .iter()
            .flat_map(|agent| agent.server_files(&context))
            .for_each(|file| files.extend((!files.contains(&file)).then_some(file))),
    }
    let found = aforge_integrations::import_servers(engine, &files, &context, dry_run)?;
    for FoundServer { name, file, entry } in &found {
        let (name, mut more) = (plain(name), String::new());
        detail(&mut more, "from", &file.to_string_lossy());
        match entry {
            Ok(entry) => {
                let words = ["command", "args", "url"].iter().filter_map(|key| entry.get(*key));
                let words = words.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
                let line = mask_secrets(&words.filter_map(|word| word.as_str()).collect::<Vec<_>>().join(" "));
                if entry.contains_key("url") && !entry.contains_key("headers") {
                    detail(
                        &mut more,
                        "note",
                        &format!(
                            "the agent's sign-in is not copied; if it has one, run `aforge federation login {name}`"
                        ),
                    );
                }
                write!(out, "{GOOD}{name}:{GOOD:#} {}\n{more}", plain(&line))?
            }
            Err(why) => write!(out, "{CAUTION}{name}:{CAUTION:#} left out, since {}\n{more}", plain(why))?,
        }
    }
    let (count, file) =
        (found.iter().filter(|server| server.entry.is_ok()).count(), plain(&engine.settings_file().to_string_lossy()));
    match (count, counted(count, "server")) {
        (0, _) => writeln!(out, "There are no servers to add.")?,
        (_, servers) if dry_run => writeln!(out, "That would add {servers} to {file}. Nothing was changed.")?,
        (_, servers) => writeln!(
            out,
            "Added {servers} to {file}, for every project.\n\
             There, one that calls a service needs `hosts`, and one that changes the project may need `write = [\".\"]`.\n\
             Try them with `aforge federation`, and then replace them in the agent's settings with `aforge mcp`."
        )?,
    }
    Ok(out.flush().map(|()| 0)?)
}
