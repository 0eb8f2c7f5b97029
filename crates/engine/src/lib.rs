//! The pipeline that every action takes, whichever entrance it comes through.
//!
//! An entrance makes a [`Request`], which names a [`Principal`]. The judge rules on it and the gate gives an
//! [`Admission`]. Only an [`Authorized`] action can become [`Running`], and its output comes back only as a
//! [`Completed`], by which time its outcome is in the ledger and its caller's session is marked.

mod actors;
mod approvals;
mod context;
mod controls;
mod database_servers;
mod decisions;
mod error;
mod executor;
mod folders;
mod gate;
mod guard;
mod history;
mod hooked;
mod http;
mod integrations;
mod judges;
mod lasting;
mod late_answers;
mod mid_run;
mod neighbours;
mod notes;
mod openings;
mod orders;
mod pipeline;
mod plain_git;
mod policy_files;
mod previews;
mod principal;
mod refunds;
mod request;
mod review;
mod running;
mod secrets;
mod servers;
mod session_review;
mod sessions;
mod set_up;
mod team;
mod text_file;
mod timeline;
mod transcripts;
mod verification;
mod waiting;
mod well;
mod witnesses;

use aforge_sandbox::{Halt, Jobs, Sandbox};
use aforge_snapshot::Snapshots;
use aforge_vault::{DatabaseUrl, Vault, VaultError, Witness};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aforge_core::Tier;
use aforge_judge::Judge;

pub use actors::ActorsVersion;
pub use approvals::local_approver;
pub use context::ProjectContext;
pub use controls::person;
pub use decisions::{DecisionRequest, PendingDecision, RecordedDecision, decision_named};
pub use error::EngineError;
pub(crate) use executor::{Executor, PreviewResult};
pub use executor::{LiveJob, Reversal, RunReport, lost_value};
pub use folders::Folders;
pub use gate::Refusal;
pub(crate) use gate::{Gate, GatePass, LedgerGate, LedgerGateRequest, PreviewPermit, Proposal, standing_objections};
pub use history::{DatabaseDiff, PastRun, Whose};
pub use hooked::Returned;
pub use http::{choose_tls_provider, client_for, client_trusting, host_of, retry_after};
pub use integrations::Integrations;
pub use judges::{RemoteDecisionRequest, SignedRuling};
pub use openings::is_only_for_once;
pub use orders::{OrderAdmission, SignedOrder};
pub use pipeline::{Admission, Evaluation, Reply};
pub use policy_files::files_in;
pub use principal::{Authority, DelegatedScope, PERSON, Principal};
pub use request::{ApprovalRef, Request, RunOptions};
pub use review::{ExampleResult, Replayed, Suggestion};
pub use running::{Authorized, Completed, Running, Shown, WorkResult};
pub use secrets::Registry;
pub use servers::{Launch, expand_variables, secrets_of};
pub use session_review::{BuiltFolder, ChangedFile, Failure, Review, Section, Turn};
pub use sessions::{SESSION_TTL, SHARED_READING_TTL};
pub use team::Membership;
pub use text_file::{read_json, read_text, read_text_up_to, replace_json};
pub use timeline::{Filter, Line, Row, SessionSummary, Tally, Timeline, each_matching, lasting, local_time, moment};
pub use verification::Unverified;
pub use waiting::{MayBeHeld, Retried, TimedWait, Waited, retry_while_held};
pub use well::Well;
pub use witnesses::{KnownWitness, NotCosigned};

/// With less room than this on its disk, aforge may be unable to record a run.
const MIN_FREE_BYTES: u64 = 2 << 20;

/// Returns the trimmed value of an environment variable, or `None` if it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    if value.is_empty() {
        return None;
    }
    Some(value)
}

/// Returns the sandbox tier that `AFORGE_SANDBOX` asks for, or `None` if the choice is left to aforge.
fn wanted_tier() -> Result<Option<Tier>, EngineError> {
    let Some(name) = variable("AFORGE_SANDBOX") else {
        return Ok(None);
    };
    if name.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let tier = name.parse().map_err(|_| EngineError::UnknownTier(name))?;
    Ok(Some(tier))
}

/// The handle through which every action is judged, run and recorded. Clones share their sessions and judge.
#[derive(Clone)]
pub struct Engine {
    /// The folders that hold aforge's state and settings.
    pub folders: Folders,
    /// The sandbox in which commands run.
    pub sandbox: Sandbox,
    /// The register of running jobs.
    pub jobs: Jobs,
    /// The database that holds the vault and the plans. Without one, they are kept in files.
    pub database: Option<DatabaseUrl>,
    /// Whether a vault file is opened even when it has moved, and so is out of date.
    opens_moved_vault: bool,
    joined: Option<Arc<team::Joined>>,
    /// Whether upstream's names for stores and sinks count too.
    reads_upstream_names: bool,
    halt: Halt,
    snapshots: Snapshots,
    sessions: Arc<sessions::Sessions>,
    watched_servers: Arc<executor::WatchedServers>,
    judge: Arc<OnceLock<Judge>>,
    /// The address of upstream arifOS.
    upstream: Option<String>,
    integrations: &'static dyn Integrations,
    /// The models that the person named to this process. Each gets the default card if it has none.
    named_models: Vec<String>,
}

impl Engine {
    /// Makes an engine without touching the disk. If no tier is wanted, the strongest available is used.
    pub fn new(folders: Folders, wanted: Option<Tier>, integrations: &'static dyn Integrations) -> Self {
        let state = |name: &str| -> PathBuf { folders.state.join(name) };
        let halt = Halt::new(state("halted"));
        let snapshots = Snapshots::new(state("snapshots"));
        Self {
            sandbox: Sandbox::new(wanted, &folders.state),
            jobs: Jobs::new(&folders.state),
            database: None,
            opens_moved_vault: false,
            joined: None,
            reads_upstream_names: false,
            halt,
            snapshots,
            sessions: Arc::default(),
            watched_servers: Arc::default(),
            folders,
            judge: Arc::default(),
            upstream: None,
            integrations,
            named_models: Vec::new(),
        }
    }

    /// Makes an engine with the folders, sandbox tier and database that the environment names, and the team that this
    /// machine has joined.
    pub fn from_environment(
        reads_upstream_names: bool,
        integrations: &'static dyn Integrations,
    ) -> Result<Self, EngineError> {
        let wanted = wanted_tier()?;
        let upstream = variable("ARIFOS_MCP_URL");
        let folders = Folders::locate()?;
        let engine = Self { upstream, reads_upstream_names, ..Self::new(folders, wanted, integrations) };
        let database = engine.variable(DatabaseUrl::VARIABLE, &["POSTGRES_URL", "DATABASE_URL"]);
        match (database, team::Joined::load(&engine.folders)?) {
            (Some(_), Some(_)) => Err(EngineError::ServerAndMember),
            (Some(url), None) => Ok(engine.sharing(DatabaseUrl::parse(&url)?)),
            (None, Some(joined)) => Ok(engine.in_team(joined)),
            (None, None) => Ok(engine),
        }
    }

    /// Returns the variable `own`, or else the first of `upstreams` that is set. Upstream's names are generic and may
    /// belong to the user's own application, so they are read only if the user asked for that.
    pub fn variable(&self, own: &str, upstreams: &[&str]) -> Option<String> {
        if let Some(value) = variable(own) {
            return Some(value);
        }
        if !self.reads_upstream_names {
            return None;
        }
        upstreams.iter().find_map(|name| variable(name))
    }

    /// Returns an engine that keeps its vault in the database, and obeys a halt that is recorded there.
    fn sharing(self, url: DatabaseUrl) -> Self {
        let engine = Self { database: Some(url), ..self };
        let asked = engine.clone();
        let ask = move || asked.vault().ok()?.is_halted().ok();
        Self { halt: engine.halt.clone().also_asking(ask, || !aforge_vault::is_writing()), ..engine }
    }

    /// Returns a copy of this engine that uses its own files, whatever database is named.
    #[must_use]
    pub fn unshared(&self) -> Self {
        Self { database: None, opens_moved_vault: true, ..self.clone() }
    }

    /// Returns a copy of this engine in which each named model gets the default card if it has none.
    pub fn with_models(&self, named: impl IntoIterator<Item = String>) -> Self {
        Self { named_models: named.into_iter().collect(), ..self.clone() }
    }

    /// Opens the vault. A vault file that has moved to a database is out of date, and is refused.
    pub fn vault(&self) -> Result<Vault, EngineError> {
        self.folders.create()?;
        let team = self.joined.as_ref().map(|joined| joined.team.clone());
        let (file, mark) = (self.folders.state.join("vault.db"), self.shared_vault_mark());
        let needs_own = self.database.is_none() && team.is_none() && !self.opens_moved_vault;
        if needs_own && !file.exists() && mark.exists() {
            return Err(EngineError::VaultIsShared(mark));
        }
        let vault = Vault::open_in(self.database.as_ref(), &file)?;
        // An empty database beside a ledger in files is only waiting for `vault migrate`.
        if self.database.is_some() && !mark.exists() && (!file.exists() || vault.size()? > 0) {
            std::fs::write(&mark, "").map_err(EngineError::state(&mark))?;
        }
        if needs_own && vault.has_moved()? {
            return Err(VaultError::Moved.into());
        }
        Ok(vault.in_team(team))
    }

    /// This file is there once the vault has been opened in PostgreSQL, so that a shell that lacks the URL starts no
    /// second ledger.
    fn shared_vault_mark(&self) -> PathBuf {
        self.folders.state.join("vault-is-shared")
    }

    /// Says whether the vault has moved to a database that this process was not told of. Asking makes no vault where
    /// there is none.
    pub fn has_lost_its_vault(&self) -> bool {
        self.folders.state.join("vault.db").exists()
            && matches!(self.vault(), Err(EngineError::Vault(VaultError::Moved)))
    }

    /// Opens this machine's witness for the given logs. A witness has its own key and state, and needs no ledger here.
    pub fn witness(&self, logs: Vec<String>) -> Result<Witness, EngineError> {
        self.folders.create()?;
        Ok(Witness::open(&self.folders.state, logs)?)
    }

    /// Fails if a run that changes files could not be recorded and undone in this project.
    pub fn check_state(&self, context: &ProjectContext) -> Result<(), EngineError> {
        let state = &self.folders.state;
        self.vault()?.write(aforge_vault::Durability::WithNextWrite, |_| Ok::<_, VaultError>(()))?;
        for folder in [state.clone(), state.join("snapshots")].iter().filter(|folder| folder.exists()) {
            tempfile::tempfile_in(folder).map_err(EngineError::state(folder))?;
        }
        if aforge_snapshot::free_bytes(state) < MIN_FREE_BYTES {
            return Err(EngineError::state(state)(std::io::ErrorKind::StorageFull.into()));
        }
        if let Some(root) = context.project().filter(|root| self.snapshots.has(root)) {
            self.snapshots.open(root)?.check()?;
        }
        Ok(())
    }

    /// Returns the path of the user's own aforge.toml.
    pub fn settings_file(&self) -> PathBuf {
        self.folders.settings.join("aforge.toml")
    }

    /// Returns the sandbox tier at which commands run.
    pub fn tier(&self) -> Result<Tier, EngineError> {
        Ok(self.sandbox.tier()?)
    }

    /// Says whether the address of an upstream arifOS is set.
    pub fn has_upstream(&self) -> bool {
        self.upstream.is_some()
    }

    /// Says whether a halt is in force. This may ask the database or the team's server.
    pub fn is_halted(&self) -> bool {
        self.halt.is_on()
    }

    /// Says whether this member of a team has halted itself, which no worker knows of.
    pub fn is_halted_alone(&self) -> bool {
        self.joined.is_some() && self.halt.has_flag()
    }

    /// Says whether a halt has been seen. This never waits for a server, so it suits a polling loop.
    pub fn was_seen_halted(&self) -> bool {
        self.halt.was_seen_on()
    }
}
