//! The arguments that both the parser and the commands use. Doc comments here are the help text.

use std::path::PathBuf;
use std::time::Duration;

use aforge_integrations::Agent;
use clap::{Args, Subcommand};

#[derive(Args)]
pub(crate) struct Placement {
    /// claude, codex, gemini, copilot, opencode, cursor, factory or cline. With none, each that is found
    #[arg(value_parser = agent)]
    pub agent: Option<Agent>,
    /// In this project's settings, instead of your own
    #[arg(long)]
    pub project: bool,
    /// In the machine's settings, which no project can override. Takes root
    #[arg(long, conflicts_with = "project")]
    pub system: bool,
    /// Only show what would change
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub folder: Folder,
}

#[derive(Args, Clone)]
pub(crate) struct Folder {
    /// Act as if started in this folder
    #[arg(long, value_name = "FOLDER", default_value = ".", hide_default_value = true)]
    pub cwd: PathBuf,
}

#[derive(Args)]
pub(crate) struct PastRun {
    /// A run's id from `aforge log` [default: the project's last run that changed files and is not yet undone]
    pub id: Option<String>,
    /// All that one session changed [default: the last session that changed files]
    #[arg(long, value_name = "ID", num_args = 0..=1, default_missing_value = "", conflicts_with = "id")]
    pub session: Option<String>,
    /// What one prompt of that session led to, by its number in `aforge review` [default: the last that changed something]
    #[arg(long, value_name = "N", conflicts_with = "id")]
    pub turn: Option<Option<usize>>,
    #[command(flatten)]
    pub folder: Folder,
}

#[derive(Args)]
pub(crate) struct Undo {
    #[command(flatten)]
    pub run: PastRun,
    /// List what would be put back
    #[arg(long)]
    pub dry_run: bool,
    /// Take back only the changes to this file or folder; may be repeated
    #[arg(long = "path", value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Also put back the files that somebody else has changed
    #[arg(long)]
    pub force: bool,
    /// The hook adds this to an undo that an agent asks for
    #[arg(long, hide = true)]
    pub as_agent: Option<String>,
    /// The hook adds this too, if the agent names its session
    #[arg(long, hide = true, requires = "as_agent")]
    pub agent_session: Option<String>,
}

#[derive(Args)]
pub(crate) struct Candidate {
    /// A settings or Cedar file to lay over the policy
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub folder: Folder,
}

#[derive(Subcommand)]
pub(crate) enum Policy {
    /// Run the examples in your settings and tool files. Exits 1 if one fails
    Test(Candidate),
    /// Show which of this project's past decisions the policy would change
    Replay(Candidate),
    /// Propose narrow rules for what you keep approving in this project
    Suggest {
        #[command(flatten)]
        folder: Folder,
        /// How many approvals earn a rule
        #[arg(long, value_name = "N", default_value_t = 2)]
        after: usize,
    },
    /// Print the Cedar schema that policies are checked against
    Schema,
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("give a number of seconds, such as 30 or 0.5")
}

pub(crate) fn agent(name: &str) -> Result<Agent, &'static str> {
    name.parse().map_err(|_| "give claude, codex, gemini, copilot, opencode, cursor, factory or cline; `aforge wrap` is for any other agent")
}
