//! Takes a checkpoint of a development database before a run uses it, and restores that when the run is undone.
//!
//! A [`Watch`] hears of a run's connections and writes, and notes each database's state before and after in the run's
//! record. Every dump and restore is done by the engine's own tools in a sandbox. A checkpoint holds one database, and
//! nothing that belongs to its whole server, such as roles.

mod diff;
mod dump;
mod listeners;
mod logins;
mod mysql;
mod postgres;
mod session;
mod sqlite;
mod tools;
mod undo;
mod watch;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use aforge_core::{DatabaseLogin, host_matches, is_loopback, split_port, start_of};
use aforge_inspect::{Coverage, DatabaseProbe, HostEnv};
use aforge_judge::{DatabaseSettings, Settings};
use aforge_sandbox::{Jobs, Sandbox};
use aforge_snapshot::{SnapshotError, Watcher};

pub use crate::diff::table_changes;
use crate::listeners::Listener;
pub use crate::listeners::is_database_port;
pub use crate::sqlite::{SQLITE_ARGUMENT, sqlite_main};
pub use crate::undo::{DatabaseStep, WholePlan};
pub use crate::watch::{Destination, Target, Unsaved, Watch};

const MAX_REASON_LEN: usize = 300;

/// The reason why a database could not be saved or restored.
#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    /// The server or a tool stood in the way. The words can follow "since".
    #[error("{0}")]
    Obstacle(String),
    #[error(transparent)]
    Store(#[from] SnapshotError),
}

/// What one project's settings say of databases, and what the servers have answered so far.
#[derive(Debug)]
pub struct DatabaseSetup {
    settings: DatabaseSettings,
    /// The settings open these hosts to commands.
    hosts: Vec<String>,
    is_network_open: bool,
    sandbox: Sandbox,
    jobs: Jobs,
    /// The gate inspects an action again, and must find what the judge found.
    answers: Mutex<BTreeMap<(String, DatabaseLogin), Coverage>>,
}

/// Gives access to the databases of one project.
#[derive(Clone, Copy)]
pub struct Databases<'a> {
    pub setup: &'a DatabaseSetup,
    pub host_env: &'a HostEnv,
    /// This hears of a checkpoint's progress, and can stop it.
    pub on_progress: Watcher<'a>,
}

impl DatabaseError {
    fn obstacle(words: impl std::fmt::Display) -> Self {
        Self::Obstacle(start_of(&words.to_string(), MAX_REASON_LEN))
    }
}

impl DatabaseSetup {
    /// Takes what is needed from the settings. Nothing is looked at until a command uses a database.
    pub fn new(settings: &Settings, sandbox: Sandbox, jobs: Jobs) -> Self {
        Self {
            settings: settings.databases.clone(),
            hosts: settings.hosts.clone(),
            is_network_open: settings.is_network_open,
            sandbox,
            jobs,
            answers: Mutex::default(),
        }
    }

    fn lists(&self, service: &str) -> bool {
        self.hosts.iter().any(|listed| is_loopback(listed) && host_matches(listed, service))
    }

    fn leaves_unsaved(&self, service: &str) -> bool {
        self.settings.unsaved.iter().any(|listed| host_matches(listed, service) || listed.eq_ignore_ascii_case(service))
    }
}

impl DatabaseProbe for DatabaseSetup {
    fn coverage(&self, host_env: &HostEnv, service: &str, login: &DatabaseLogin) -> Coverage {
        let mut answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        let databases = Databases { setup: self, host_env, on_progress: &|_| ControlFlow::Continue(()) };
        answers.entry((service.to_owned(), login.clone())).or_insert_with(|| databases.coverage(service, login)).clone()
    }

    fn reaches_remote_servers(&self) -> bool {
        let is_direct =
            |host: &String| !is_loopback(host) && split_port(host).1.is_some_and(|port| port != 443 && port != 80);
        self.is_network_open || self.hosts.iter().any(is_direct)
    }
}

impl Databases<'_> {
    /// Says whether one of the project's jobs serves `service`, so that no ticket is needed to reach it.
    pub fn is_jobs(&self, service: &str) -> bool {
        matches!(self.listener_at(service), Listener::Database(found) if found.is_own_job)
    }

    /// With no database in `login`, the answer is about those that the project names.
    fn coverage(&self, service: &str, login: &DatabaseLogin) -> Coverage {
        let Listener::Database(found) = self.listener_at(service) else { return Coverage::Foreign };
        let owner = self.ownership(found);
        let is_projects = login.database.as_deref().map_or(owner.is_projects(), |name| owner.includes(name));
        if !is_projects || self.setup.leaves_unsaved(&owner.found.server.service) {
            return Coverage::Foreign;
        }
        let check = || {
            let session = self.log_in(owner, std::slice::from_ref(login), None)?;
            session.tools(self)?;
            let is_meant =
                |name: &&String| login.database.as_ref().map_or(session.owner.includes(name), |it| it == *name);
            session.survey.databases.keys().filter(is_meant).try_for_each(|name| session.check(self, name))
        };
        match check() {
            Ok(()) => Coverage::Saved,
            Err(error) => Coverage::NotSaved(error.to_string()),
        }
    }
}

/// Passes a dump through every reader of dumps, and writes nothing. It lets a fuzzer reach them with no server.
pub fn read_dump(bytes: &[u8]) -> std::io::Result<()> {
    use dump::Outline;
    let (mut postgres, mut mysql) = (postgres::DumpOutline::default(), mysql::DumpOutline::default());
    dump::each_piece(bytes, |piece| {
        postgres.take(piece);
        mysql.take(piece);
        Ok(())
    })?;
    drop((postgres.finish(), mysql.finish()));
    postgres::write_part(bytes, postgres::Part::Creation, &mut std::io::sink())?;
    postgres::write_part(bytes, postgres::Part::Contents { is_superuser: false }, &mut std::io::sink())
}
