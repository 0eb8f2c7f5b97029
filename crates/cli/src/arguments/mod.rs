//! The command line. Doc comments here are the help text.
//!
//! This file imports the commands' argument types, so those commands import only from its submodules.

pub(crate) mod common;
pub(crate) mod jobs;
pub(crate) mod proposed;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use jiff::{Span, SpanRelativeTo, Timestamp};

use self::common::{Folder, PastRun, Placement, Policy, Undo};
use self::proposed::{Check, Run, Wrap};
use crate::error::Status;
use crate::federation::{self, McpAction};
use crate::serve::{Actors, Serve, Surface};
use crate::{audit, channels, chat, code, log, memory, plan, review, team, vault, well, witness};

/// A governed shell for AI agents: each command is judged, contained, undoable and recorded.
#[derive(Parser)]
#[command(
    name = "aforge",
    version,
    after_help = "Start with `aforge demo`.\nExit status of run and check: 75 held, 77 denied, 124 timed out, 125 aforge itself failed."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

/// Carries out a parsed command. `main` passes it to the commands that start other commands.
pub(crate) type Dispatch = fn(Command) -> Status;

// Only the arguments of the one that is called are built, which saves a third of a decision's time.
#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Judge a command, and if it is allowed, run it contained and undoable
    Run(Run),
    /// Say what `run` would decide, and why. Runs and records nothing
    Check(Check),
    /// Put back what a run changed
    Undo(Undo),
    /// Show what a run changed
    Diff {
        #[command(flatten)]
        run: PastRun,
        /// List the paths without their contents
        #[arg(long)]
        stat: bool,
    },
    /// List the receipts, oldest first
    Log {
        /// One JSON object a line
        #[arg(long)]
        json: bool,
        /// Only the newest N [default: 50, or all with --json or a filter]
        #[arg(long, short = 'n', value_name = "N")]
        last: Option<u32>,
        #[command(flatten)]
        wanted: log::Wanted,
    },
    /// List the agents' sessions, newest first
    Sessions {
        /// One JSON object a line
        #[arg(long)]
        json: bool,
        /// Only the newest N
        #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
        last: u32,
    },
    /// Tell what happened in a session, most important first
    Review(review::Arguments),
    /// Print an audit report for a period or a session. Exits 1 if the ledger is broken
    Report {
        #[arg(long, default_value = "html", ignore_case = true)]
        format: audit::Format,
        #[command(flatten)]
        wanted: log::Wanted,
    },
    /// List the actions that wait for a person, each with a preview of what it would do
    Holds {
        /// One JSON object a line
        #[arg(long)]
        json: bool,
        /// Keep showing tickets as they come, and ask about each
        #[arg(long, short)]
        watch: bool,
        /// The hook adds this to a listing that an agent asks for
        #[arg(long, hide = true, conflicts_with = "watch")]
        as_agent: bool,
    },
    /// Open the cockpit in your browser, signed in
    Open {
        #[command(flatten)]
        folder: Folder,
        /// Only print the link
        #[arg(long)]
        print: bool,
    },
    /// Send what the webhook, Telegram and A2A channels have yet to hear, and show how they stand. Exits 1 if one fails
    Channels {
        #[command(subcommand)]
        action: Option<channels::Action>,
        /// One JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Show or set the data from which your consent reliability is computed
    Well {
        #[command(subcommand)]
        change: Option<well::Change>,
        /// One JSON object, or null
        #[arg(long, global = true)]
        json: bool,
    },
    /// Let a held action run once, or lease it
    Approve {
        /// The ticket's id, or the start of it
        id: String,
        /// Allow this same action, or this host, for a time such as 30m, 1h or 7d
        #[arg(long = "for", value_name = "TIME", value_parser = time_from_now)]
        until: Option<Timestamp>,
        /// Allow it until the lease is revoked
        #[arg(long, conflicts_with = "until")]
        always: bool,
    },
    /// Refuse a held action
    Deny {
        /// The ticket's id, or the start of it
        id: String,
    },
    /// List or revoke the approvals that last
    Leases {
        #[command(subcommand)]
        action: Option<Leases>,
        /// One JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Run steps as one transaction: judged whole, approved once, resumable, and rolled back if they fail
    #[command(subcommand)]
    Plan(plan::Command),
    /// Build the project contained, and sign the provenance of its artifacts
    Build(plan::recipes::Build),
    /// Run whichever of Trivy, Semgrep, Gitleaks and Ruff are installed, and merge their findings as SARIF
    Audit(plan::recipes::Audit),
    /// Build, audit and release as [deploy] in aforge.toml says, and roll back if the release is unhealthy
    Deploy(plan::recipes::Deploy),
    /// Run Python or JavaScript with no files, network or processes. It can call governed tools
    Code(code::Arguments),
    /// Start, list, follow or stop background commands, plans and agents
    Jobs {
        #[command(subcommand)]
        action: Option<jobs::Action>,
        /// One JSON object a line
        #[arg(long, global = true)]
        json: bool,
        /// The hook adds this to what an agent asks for
        #[arg(long, hide = true, global = true)]
        as_agent: Option<String>,
    },
    /// Send a coding agent's commands, edits and tool calls through aforge
    Install {
        #[command(flatten)]
        placement: Placement,
        /// Let aforge run outside Codex's or Claude Code's own sandbox, which it replaces
        #[arg(long)]
        exempt: bool,
    },
    /// Take aforge out of an agent's settings
    Uninstall(Placement),
    /// Answer one tool call from an agent. `install` arranges for this to be run
    Hook(crate::hook::HookArguments),
    /// Show a ticket on the desktop, and take the answer. A hold starts this
    #[command(hide = true)]
    Notify { ticket: String },
    /// An interactive shell in which each command is a run
    Shell,
    /// Work with a language model whose every call is judged, contained, undoable and recorded
    Chat(chat::Arguments),
    /// Keep your own memories, and read, correct or forget those of agents
    Memory {
        #[command(subcommand)]
        action: Option<memory::Action>,
        /// One JSON object a line
        #[arg(long, global = true)]
        json: bool,
    },
    /// List the chat agent's runs, with their tokens, cost, time, holds and outcomes
    Scoreboard {
        /// One JSON object a line
        #[arg(long)]
        json: bool,
        /// Only the newest N
        #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
        last: u32,
    },
    /// Contain a whole agent that has no hooks, and show what it changed
    Wrap(Wrap),
    /// Serve the judge, the governed tools and your MCP servers over HTTP, MCP and A2A
    Serve(Serve),
    /// Serve them to one MCP client, on standard input and output
    Mcp {
        #[command(flatten)]
        surface: Surface,
        /// The name that receipts give the client
        #[arg(long, value_name = "NAME", default_value = "mcp")]
        actor: String,
        #[command(subcommand)]
        action: Option<McpAction>,
    },
    /// Show the state of the MCP servers and A2A agents that aforge fronts. Exits 1 if one is down
    Federation(federation::Arguments),
    /// List, add or remove the callers that `serve` knows
    Actors {
        #[command(subcommand)]
        change: Option<Actors>,
    },
    /// Print the public key that a forge needs to use this aforge as its judge
    JudgeKey,
    /// Stop every running command, and start no more
    Halt {
        /// On a machine that has joined a team: every machine, and not only this one
        #[arg(long)]
        team: bool,
    },
    /// End a halt
    Resume {
        /// On a machine that has joined a team: the halt of every machine
        #[arg(long)]
        team: bool,
    },
    /// Use a team's judge, policy, queue and ledger
    Join(team::Join),
    /// Go back to this machine's own
    Leave,
    /// Run the commands and plan steps that a team sends through NATS
    Worker(team::Work),
    /// Verify, export or checkpoint the ledger, prove a receipt, or import upstream's vaults
    #[command(subcommand)]
    Vault(vault::Command),
    /// Cosign a ledger's checkpoints, and refuse a fork or a rollback. Run it where the ledger's owner has no say
    Witness(witness::Arguments),
    /// Try a policy before relying on it
    #[command(subcommand)]
    Policy(Policy),
    /// Let this project's policy files loosen the rules, until they are next edited
    Trust {
        #[command(flatten)]
        folder: Folder,
        /// Take the trust back
        #[arg(long)]
        revoke: bool,
        /// Only show what trust would newly allow
        #[arg(long, conflicts_with = "revoke")]
        dry_run: bool,
    },
    /// Forget old snapshots and free their space
    Gc {
        /// Keep runs newer than this [default: snapshots.days in aforge.toml]
        #[arg(long)]
        days: Option<u32>,
        /// Keep this much history for each project [default: snapshots.mib in aforge.toml]
        #[arg(long)]
        mib: Option<u32>,
    },
    /// Prove by trial what this machine enforces
    Doctor,
    /// Print the script that completes aforge's commands in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder, such as ~/.local/share/man/man1
    Manuals { folder: PathBuf },
    /// Take a guided tour in a scratch project
    Demo {
        #[command(subcommand)]
        tour: Option<Tour>,
    },
}

#[derive(Subcommand)]
pub(crate) enum Tour {
    /// Put six business actions to the judge
    Enterprise,
}

#[derive(Subcommand)]
pub(crate) enum Leases {
    /// End a lease
    Revoke {
        /// The lease's id, or the start of it
        id: String,
    },
}

fn time_from_now(text: &str) -> Result<Timestamp, &'static str> {
    let length = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())).ok();
    let end = length.filter(|length| length.is_positive()).and_then(|length| Timestamp::now().checked_add(length).ok());
    end.ok_or("give a length of time, such as 30m, 1h or 7d")
}
