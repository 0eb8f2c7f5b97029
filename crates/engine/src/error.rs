//! The ways in which aforge itself can fail. A refusal is not among them: it is a verdict.

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::{EncodeError, Ending};
use aforge_judge::{PolicyError, SignError};
use aforge_sandbox::SandboxError;
use aforge_snapshot::SnapshotError;
use aforge_vault::{TicketError, VaultError};

/// A failure of aforge itself, with a message for the person who must put it right.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// A person has tried to lease a socket that would hand over their keys or their machine.
    #[error(
        "that socket gives a command your keys or the whole machine, so it is opened for one run at most; run `aforge approve {0}`"
    )]
    OnlyOnce(String),
    #[error("cannot find your home folder; set HOME")]
    NoHome,
    #[error("AFORGE_SANDBOX is {0:?}; set it to bubblewrap, landlock or uncontained, or unset it")]
    UnknownTier(String),
    #[error("cannot keep aforge's state in {}: {source}; make it writable, or set AFORGE_HOME to a folder that is", path.display())]
    State { path: PathBuf, source: io::Error },
    #[error("cannot work in {}: {source}; name an existing folder with --cwd, or if a run deleted it, give `aforge undo` that run's id", path.display())]
    Folder { path: PathBuf, source: io::Error },
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}; the files under /etc take sudo", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("the agent's settings in {} cannot be used: {problem}; mend that file", path.display())]
    AgentSettings { path: PathBuf, problem: String },
    #[error("{0:?} cannot name an actor; use up to 64 letters, digits and -_.@, and none of aforge's own names")]
    ActorName(String),
    #[error("there is no actor {0}; `aforge actors` lists them")]
    NoSuchActor(String),
    #[error("no job begins with {0}, or it has ended; `aforge jobs` lists those that are running")]
    NoSuchJob(String),
    #[error("could not stop the job: {0}; `aforge halt` stops everything")]
    Cancel(io::Error),
    #[error("{0}")]
    Channel(String),
    #[error("the WELL data in {} cannot be used: {problem}; `aforge well set --help` lists its fields", path.display())]
    Well { path: PathBuf, problem: String },
    #[error("aforge's state, {}, is inside the project, where commands could change it; set AFORGE_HOME to a folder outside", .0.display())]
    StateInProject(PathBuf),
    #[error("there is no project here; go to its folder, or name it with --cwd")]
    NoProject,
    #[error(
        "no run in this project has changes left to undo; `aforge log` lists the runs, and any of their ids can be given"
    )]
    NothingToUndo,
    #[error("the ticket is approved, but its change was not applied: {cause}; `aforge undo {id}` says more")]
    NotApplied { id: String, cause: String },
    #[error("that run is not one of this session's; only a person can undo it")]
    NotOwnRun,
    #[error("this machine's vault is in PostgreSQL; set AFORGE_DATABASE_URL, or to keep a ledger in files remove {}", .0.display())]
    VaultIsShared(PathBuf),
    #[error("there is no session {0}; `aforge sessions` lists them")]
    NoSuchSession(String),
    #[error("no agent has had a session in this project; `aforge sessions` lists those in others")]
    NoSessionHere,
    #[error("there is no run {0}; `aforge log` lists them")]
    NoSuchRun(String),
    #[error("more than one receipt begins with {0}; give more of the id")]
    AmbiguousRun(String),
    #[error("the command ended with status {exit}, but that could not be recorded: {source}")]
    Unrecorded { exit: u8, source: VaultError },
    #[error("this machine is halted until `aforge resume`, but that could not be recorded: {0}")]
    HaltUnrecorded(Box<Self>),
    #[error("the halt stays until its end can be recorded: {0}")]
    StillHalted(Box<Self>),
    #[error("the call was not sent: {}", if let Ending::Failed(cause) = .0 { cause } else { "it was stopped" })]
    Unsent(Ending),
    #[error(
        "the settings of {0} have changed, gone, or are no longer trusted, so nothing was sent; try again, or run `aforge federation`"
    )]
    Reconfigured(String),
    #[error("its settings name ${{{0}}}, which is not set where aforge runs; set that variable")]
    Unset(String),
    #[error("this machine has not joined a team; `aforge join URL --token KEY` does that")]
    NoTeam,
    #[error("cannot join: {0}")]
    Join(String),
    #[error(
        "a machine either has the team's database or joins its server; unset AFORGE_DATABASE_URL, or use another AFORGE_HOME"
    )]
    ServerAndMember,
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Ticket(#[from] TicketError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Sign(#[from] SignError),
    #[error(transparent)]
    Encode(#[from] EncodeError),
}

impl EngineError {
    /// Says whether the error means only that a session or a turn has nothing to undo in one project.
    pub fn means_no_changes(&self) -> bool {
        matches!(self, Self::NothingToUndo | Self::Snapshot(SnapshotError::NoSession | SnapshotError::NoTurn))
    }

    /// Returns a function for `map_err` that reports a failure to keep aforge's state at `path`.
    pub fn state(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::State { path: path.to_owned(), source }
    }

    /// Returns a function for `map_err` that reports a failure to write `path`.
    pub fn write(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Write { path: path.to_owned(), source }
    }

    /// Returns a function for `map_err` that reports a problem in the coding agent's settings at `path`.
    pub fn agent_settings<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self {
        move |problem| Self::AgentSettings { path: path.to_owned(), problem: problem.to_string() }
    }

    /// Returns a function for `map_err` that reports a failure to read `path`.
    pub fn read(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Read { path: path.to_owned(), source }
    }
}
