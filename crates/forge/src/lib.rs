//! The one path: inspect, judge, gate, snapshot, sandbox, receipt.
//!
//! Every entrance builds an [`Action`](aforge_core::Action) and calls [`Engine::perform`]. None has a gate of its own.

mod actors;
mod agents;
mod approvals;
mod card;
mod channels;
mod context;
mod controls;
mod decisions;
mod error;
mod folders;
mod history;
mod hosts;
mod http;
mod judges;
mod orders;
mod path;
mod policy_files;
mod previews;
mod review;
mod servers;
mod sign_in;
mod team;
mod text_file;
mod timeline;
mod verification;
mod well;
mod witnesses;

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use aforge_core::Tier;
use aforge_exec::{Halt, Jobs, Sandbox, Snapshots};
use aforge_judge::Judge;

pub use actors::ActorsVersion;
pub use aforge_exec::{
    Authorized, Change, Collected, Connection, DEGRADED_RULE, Detached, Job, JobDaemon, LEASE_RULE, Listed, LiveJob,
    Node, OpenCall, Progress, RATE_RULE, Record, Refusal, RunReport, SUPERVISOR_ARGUMENT, SecretEnv, Side,
    SnapshotError, Store, Streams, TAKEN_RULE, UndoPlan, WATCHER_ARGUMENT, exit_at_once, show_in_browser,
    supervisor_main, watcher_main,
};
pub use aforge_inspect::{
    FinalShellState, LeftVariable, injection_signs, is_unfinished, kind_by_name, literal_words, real_path, words_of,
};
pub use aforge_judge::{
    Chat, Content, Deployment, Endpoint, FLOORS, Judgement, KILL_SWITCH, SCHEMA, ServerSettings, ToolRule,
    screen_reply, screen_request,
};
pub use aforge_vault::{
    Answer, Break, Cell, Database, DatabaseUrl, Durability, Format, Head, ImportReport, Importer, KnownActor, Member,
    Note, OrderClaim, Proof, Proven, StoredTask, Ticket, TicketError, TicketStatus, Unproven, Unwitnessed, Vault,
    VaultError, Verified, Verifier, Witness, WitnessKey, Writer, cells, ledger_key, new_id, open_database, own_key,
};
pub use agents::{Agent, AgentCall, FileEdit, FoundServer, Installation, Intent, Launcher, Level, Reply};
pub use approvals::{Waited, local_approver};
pub use card::{CHANGED_RULE, TicketView};
pub use channels::{ChannelState, Notifier, acknowledgement, typed_answer};
pub use context::ProjectContext;
pub use controls::person;
pub use decisions::{DecisionRequest, PendingDecision, RecordedDecision, decision_named};
pub use error::EngineError;
pub use folders::Folders;
pub use history::PastRun;
pub use http::{choose_tls_provider, client_for, host_of};
pub use judges::{RemoteDecisionRequest, UNREACHABLE_RULE, Verdict};
pub use orders::SignedOrder;
pub use path::{Evaluation, Performed, RunOptions};
pub use review::{ExampleResult, Replayed, Suggestion};
pub use servers::{Launch, expand_variables, secrets_of};
pub use sign_in::SignIn;
pub use team::Membership;
pub use text_file::{read_text, read_text_up_to};
pub use timeline::{Filter, Line, Tally, each_matching, lasting, local_time, moment};
pub use verification::Unverified;
pub use well::Well;
pub use witnesses::{KnownWitness, NotCosigned};

/// `None` if it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

#[derive(Clone)]
pub struct Engine {
    pub folders: Folders,
    pub sandbox: Sandbox,
    pub jobs: Jobs,
    /// Where the vault and the plans are, if not in files.
    pub database: Option<DatabaseUrl>,
    /// Whether a vault file is opened even when it has moved, and so is out of date.
    opens_moved_vault: bool,
    joined: Option<Arc<team::Joined>>,
    /// Whether upstream's names for stores and sinks count too.
    reads_upstream_names: bool,
    halt: Halt,
    snapshots: Snapshots,
    judge: Arc<OnceLock<Judge>>,
    /// The address of upstream arifOS.
    upstream: Option<String>,
    /// Whether threads of this process are seeing to the channels.
    has_notifier: Arc<AtomicBool>,
    /// Those that the person named to this process. Each gets the default card if it has none.
    named_models: Vec<String>,
}

impl Engine {
    /// Touches nothing on the disk. With no tier wanted, the strongest available is used.
    pub fn new(folders: Folders, wanted: Option<Tier>) -> Self {
        let state = |name: &str| -> PathBuf { folders.state.join(name) };
        let (halt, snapshots) = (Halt::new(state("halted")), Snapshots::new(state("snapshots")));
        Self {
            sandbox: Sandbox::new(wanted, &folders.state),
            jobs: Jobs::new(&folders.state),
            database: None,
            opens_moved_vault: false,
            joined: None,
            reads_upstream_names: false,
            halt,
            snapshots,
            folders,
            judge: Arc::default(),
            upstream: None,
            has_notifier: Arc::default(),
            named_models: Vec::new(),
        }
    }

    pub fn from_environment(reads_upstream_names: bool) -> Result<Self, EngineError> {
        let wanted = std::env::var_os("AFORGE_SANDBOX").map(|name| name.to_string_lossy().trim().to_owned());
        let wanted = wanted.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("auto"));
        let wanted = wanted.map(|name| name.parse().map_err(|_| EngineError::UnknownTier(name))).transpose()?;
        let upstream = variable("ARIFOS_MCP_URL");
        let mut engine = Self { upstream, reads_upstream_names, ..Self::new(Folders::locate()?, wanted) };
        if !variable("AFORGE_WATCH").is_some_and(|value| value.eq_ignore_ascii_case("off")) {
            engine.snapshots = engine.snapshots.with_watchers();
        }
        let database = engine.variable(DatabaseUrl::VARIABLE, &["POSTGRES_URL", "DATABASE_URL"]);
        match (database, team::Joined::load(&engine.folders)?) {
            (Some(_), Some(_)) => Err(EngineError::ServerAndMember),
            (Some(url), None) => Ok(engine.sharing(DatabaseUrl::parse(&url)?)),
            (None, Some(joined)) => Ok(engine.in_team(joined)),
            (None, None) => Ok(engine),
        }
    }

    /// Upstream's names are generic, and so are taken to be those of the user's own application unless asked for.
    pub fn variable(&self, own: &str, upstreams: &[&str]) -> Option<String> {
        variable(own).or_else(|| upstreams.iter().filter(|_| self.reads_upstream_names).find_map(|name| variable(name)))
    }

    fn sharing(self, url: DatabaseUrl) -> Self {
        let engine = Self { database: Some(url), ..self };
        let asked = engine.clone();
        let ask = move || asked.vault().ok()?.is_halted().ok();
        Self { halt: engine.halt.clone().also_asking(ask), ..engine }
    }

    /// The same with its own files, whatever database is named.
    #[must_use]
    pub fn unshared(&self) -> Self {
        Self { database: None, opens_moved_vault: true, ..self.clone() }
    }

    pub fn with_models(&self, named: impl IntoIterator<Item = String>) -> Self {
        Self { named_models: named.into_iter().collect(), ..self.clone() }
    }

    pub fn vault(&self) -> Result<Vault, EngineError> {
        self.folders.create()?;
        let team = self.joined.as_ref().map(|joined| joined.team.clone());
        let vault = Vault::open_in(self.database.as_ref(), &self.folders.state.join("vault.db"))?;
        let needs_own = self.database.is_none() && team.is_none() && !self.opens_moved_vault;
        if needs_own && vault.has_moved()? { Err(VaultError::Moved.into()) } else { Ok(vault.in_team(team)) }
    }

    /// Whether the vault is in a database that this process was not told of. Makes no vault where there is none.
    pub fn has_lost_its_vault(&self) -> bool {
        self.folders.state.join("vault.db").exists()
            && matches!(self.vault(), Err(EngineError::Vault(VaultError::Moved)))
    }

    /// It has a key and a memory of its own, and needs no ledger here.
    pub fn witness(&self, logs: Vec<String>) -> Result<Witness, EngineError> {
        self.folders.create()?;
        Ok(Witness::open(&self.folders.state, logs)?)
    }

    pub fn tier(&self) -> Result<Tier, EngineError> {
        Ok(self.sandbox.tier()?)
    }

    pub fn has_upstream(&self) -> bool {
        self.upstream.is_some()
    }

    pub fn is_halted(&self) -> bool {
        self.halt.is_on()
    }

    /// Whether this member has halted itself, which no worker knows of.
    pub fn is_halted_alone(&self) -> bool {
        self.joined.is_some() && self.halt.has_flag()
    }

    /// Never waits for a server, so it suits a loop that asks again and again.
    pub fn was_seen_halted(&self) -> bool {
        self.halt.was_seen_on()
    }
}
