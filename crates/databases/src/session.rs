//! A login to one server, through which its databases are looked at, saved and restored.

use std::collections::BTreeMap;
use std::path::Path;

use aforge_core::{DATABASE_URL_VARIABLE, DatabaseLogin};
use aforge_inspect::{DatabaseAddress, ServerKind};
use aforge_snapshot::{Checkpoint, Contents, Database, DatabaseState, Server, Store};
use tempfile::NamedTempFile;

use crate::listeners::{FoundServer, Listener, port_of, runs_here};
use crate::logins::{Login, Ownership};
use crate::tools::Tools;
use crate::{DatabaseError, Databases, mysql, postgres};

/// A server, a login that works there, and what the server last said.
#[derive(Clone)]
pub(crate) struct Session {
    pub owner: Ownership,
    pub login: Login,
    pub survey: Survey,
}

/// What a server says of itself, in one quick query.
#[derive(Clone, Default)]
pub(crate) struct Survey {
    pub is_superuser: bool,
    pub major_version: u32,
    pub seconds_up: f64,
    pub databases: BTreeMap<String, Seen>,
}

/// What a survey shows of one database.
#[derive(Clone, Default)]
pub(crate) struct Seen {
    /// Whether the login could destroy what it holds.
    pub is_writable: bool,
    /// Whether the login has the rights to make it again, as far as a survey shows.
    pub is_restorable: bool,
    /// This changes with any write to the server.
    pub server_mark: Option<String>,
    /// This changes with any write to a row of this database, and not with those to others.
    pub own_mark: Option<String>,
    /// The seconds since any other client that is still connected to it did something.
    pub seconds_quiet: Option<f64>,
}

/// What a closer look shows of one database.
pub(crate) struct Measured {
    pub bytes: u64,
    /// This names something in it that the login could not make again.
    pub foreign_object: Option<String>,
}

impl Databases<'_> {
    pub(crate) fn server_at(&self, service: &str) -> Option<FoundServer> {
        if let Listener::Database(found) = self.listener_at(service) { Some(found) } else { None }
    }

    /// Logs in to a server that was used before.
    pub(crate) fn return_to(&self, server: &Server, store: &Store) -> Result<Session, DatabaseError> {
        let found = self.server_at(&server.service).filter(|found| found.server.kind == server.kind);
        let found = found.ok_or_else(|| DatabaseError::obstacle(format!("{} is not running there", server.kind)))?;
        self.log_in(self.ownership(found), &[], Some(store))
    }

    /// Logs in as the user who can save the most. With a store, that login is tried first the next time.
    pub(crate) fn log_in(
        &self,
        owner: Ownership,
        hints: &[DatabaseLogin],
        store: Option<&Store>,
    ) -> Result<Session, DatabaseError> {
        let server = owner.found.server.clone();
        let note = store.map(|store| store.login_note(&server)).transpose()?.flatten();
        let remembered: Option<Login> = note.and_then(|note| postcard::from_bytes(&note).ok());
        let is_remembered = |login: &Login| remembered.as_ref().is_some_and(|it| it.is_like(login));
        let mut hints = hints.to_vec();
        let mut wanted: Vec<String> = hints.iter().filter_map(|hint| hint.database.clone()).collect();
        wanted.extend(owner.names().map(str::to_owned));
        hints.extend(remembered.clone().map(|login| DatabaseLogin { user: login.user, database: login.database }));
        let mut logins = self.logins(&owner, &hints);
        logins.sort_by_key(|login| !is_remembered(login));

        let mut best: Option<Session> = None;
        let mut first_error = None;
        for login in logins {
            if login.is_private && best.as_ref().is_some_and(|best| best.can_restore_all(&wanted)) {
                continue;
            }
            let mut session = Session { owner: owner.clone(), login, survey: Survey::default() };
            if let Err(error) = session.ask(self) {
                first_error.get_or_insert(error);
                continue;
            }
            // Without a store nothing is saved yet, and any login that will do answers the question.
            let will_do = session.can_restore_all(&wanted) && (store.is_none() || is_remembered(&session.login));
            let is_last = will_do || session.survey.is_superuser;
            if is_last || best.as_ref().is_none_or(|best| session.restorable_count() > best.restorable_count()) {
                best = Some(session);
            }
            if is_last {
                break;
            }
        }
        let Some(session) = best else {
            let cause = first_error.map(|error| error.to_string()).unwrap_or_default();
            let next = "name its URL in the project's .env, or under databases.urls";
            return Err(DatabaseError::Obstacle(format!("aforge cannot log in ({cause}); {next}")));
        };
        if owner.found.is_forwarded && !runs_here(server.kind, session.survey.seconds_up) {
            return Err(DatabaseError::obstacle("the server behind that port does not run on this machine"));
        }
        if let Some(store) = store.filter(|_| !is_remembered(&session.login)) {
            store.set_login_note(&server, &postcard::to_stdvec(&session.login).map_err(DatabaseError::obstacle)?)?;
        }
        Ok(session)
    }
}

impl Session {
    pub(crate) fn server(&self) -> &Server {
        &self.owner.found.server
    }

    pub(crate) fn database(&self, name: &str) -> Database {
        Database::Served { server: self.server().clone(), name: name.to_owned() }
    }

    /// Surveys the server again.
    pub(crate) fn refresh(&mut self, databases: &Databases<'_>) -> Result<(), DatabaseError> {
        // A command may have stopped the server, and put one of its own in its place.
        if self.login.is_private && databases.server_at(&self.login.route).is_none_or(|found| found.is_sandboxed) {
            return Err(DatabaseError::obstacle(format!("{} is not running there", self.server().kind)));
        }
        self.ask(databases)
    }

    fn ask(&mut self, databases: &Databases<'_>) -> Result<(), DatabaseError> {
        self.survey = match self.server().kind {
            ServerKind::Postgres => postgres::survey(&self.login)?,
            ServerKind::Mysql => mysql::survey(&self.tools(databases)?)?,
        };
        Ok(())
    }

    /// Says whether the login could destroy anything in the database. If the server does not say, it could.
    pub(crate) fn can_destroy(&self, name: &str) -> bool {
        let was_granted = || {
            self.server().kind == ServerKind::Postgres && postgres::may_change_tables(&self.login, name).unwrap_or(true)
        };
        self.survey.databases.get(name).is_some_and(|seen| seen.is_writable || was_granted())
    }

    fn can_restore_all(&self, names: &[String]) -> bool {
        names.iter().filter_map(|name| self.survey.databases.get(name)).all(|seen| seen.is_restorable)
    }

    fn restorable_count(&self) -> usize {
        self.survey.databases.values().filter(|seen| seen.is_restorable).count()
    }

    /// Finds the server's programs for dumping and for running SQL.
    pub(crate) fn tools<'a>(&'a self, databases: &'a Databases<'a>) -> Result<Tools<'a>, DatabaseError> {
        Tools::find(databases, &self.owner.found, &self.login, self.survey.major_version)
    }

    /// Fails with the reason if no checkpoint of the database could be taken, or restored.
    pub(crate) fn check(&self, databases: &Databases<'_>, name: &str) -> Result<(), DatabaseError> {
        let user = self.login.user.as_deref().unwrap_or("your own user");
        if self.holds_vault(databases, name) {
            return Err(DatabaseError::obstacle(format!("{name} holds aforge's ledger, and {user} could change that")));
        }
        if !self.survey.databases.get(name).is_some_and(|seen| seen.is_restorable) {
            return Err(DatabaseError::obstacle(format!("{user} lacks the rights to restore {name}")));
        }
        let Measured { bytes, foreign_object } = match self.server().kind {
            ServerKind::Postgres => postgres::measure(&self.login, name)?,
            ServerKind::Mysql => mysql::measure(&self.tools(databases)?, name)?,
        };
        if let Some(object) = foreign_object.filter(|_| !self.survey.is_superuser) {
            return Err(DatabaseError::obstacle(format!("{user} lacks the rights to restore {object} in {name}")));
        }
        let max_mib = databases.setup.settings.max_mib;
        if bytes > u64::from(max_mib) << 20 {
            return Err(DatabaseError::obstacle(format!(
                "{name} is over the {max_mib} MiB that databases.max_mib allows"
            )));
        }
        Ok(())
    }

    fn holds_vault(&self, databases: &Databases<'_>, name: &str) -> bool {
        let url = databases.host_env.env.get(DATABASE_URL_VARIABLE);
        let Some(DatabaseAddress::Server(vault)) = url.and_then(|url| DatabaseAddress::parse(url, Path::new("/")))
        else {
            return false;
        };
        // The vault may be reached through a pooler, whose port is another.
        vault.service().is_some() && vault.name.as_deref() == Some(name) && port_of(&self.server().service).is_some()
    }

    /// Returns what will have changed if the database is written after the last survey.
    pub(crate) fn marks(&self, name: &str) -> Vec<String> {
        let Some(seen) = self.survey.databases.get(name) else { return Vec::new() };
        // A database's own mark misses a sequence that is set, which only the project's databases are worth a dump to find.
        let own = seen.own_mark.clone().filter(|_| !self.owner.names().any(|own| own == name));
        seen.server_mark.clone().into_iter().chain(own).collect()
    }

    /// Returns the database's state at the last survey, and takes a checkpoint unless there is one of that state.
    pub(crate) fn state_of(
        &self,
        databases: &Databases<'_>,
        store: &Store,
        name: &str,
    ) -> Result<DatabaseState, DatabaseError> {
        if !self.survey.databases.contains_key(name) {
            return Ok(DatabaseState::Absent);
        }
        let (database, marks) = (self.database(name), self.marks(name));
        if let Some(latest) = store.latest_checkpoint(&database)?
            && latest.marks.iter().any(|mark| marks.contains(mark))
        {
            return Ok(DatabaseState::Saved(latest.checkpoint));
        }
        self.check(databases, name)?;
        let (file, contents) = self.dump(databases, store, name)?;
        Ok(DatabaseState::Saved(store.keep_checkpoint(&database, marks, file, contents)?))
    }

    pub(crate) fn dump(
        &self,
        databases: &Databases<'_>,
        store: &Store,
        name: &str,
    ) -> Result<(NamedTempFile, Contents), DatabaseError> {
        tracing::debug!(server = self.server().service, "taking a checkpoint of a database");
        let (tools, file) = (self.tools(databases)?, store.new_checkpoint_file()?);
        let contents = match self.server().kind {
            ServerKind::Postgres => postgres::dump(&tools, name, file.as_file())?,
            ServerKind::Mysql => mysql::dump(&tools, name, file.as_file())?,
        };
        Ok((file, contents))
    }

    /// Takes the database from its `present` state to the `wanted` one, where `None` is its absence.
    pub(crate) fn restore(
        &self,
        databases: &Databases<'_>,
        store: &Store,
        name: &str,
        present: Option<&Checkpoint>,
        wanted: Option<&Checkpoint>,
    ) -> Result<(), DatabaseError> {
        let tools = self.tools(databases)?;
        let [present, wanted] = [present, wanted].map(|it| it.map(|checkpoint| store.checkpoint_path(checkpoint)));
        match (self.server().kind, wanted) {
            (ServerKind::Postgres, None) => postgres::drop_database(&self.login, name),
            (ServerKind::Postgres, Some(dump)) => postgres::restore(&tools, &self.survey, name, &dump),
            (ServerKind::Mysql, wanted) => mysql::restore(&tools, name, present.as_deref(), wanted.as_deref()),
        }
    }
}
