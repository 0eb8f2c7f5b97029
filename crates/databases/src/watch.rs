//! Follows one run's use of databases, and notes in its record how each was before and after.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use aforge_core::{DatabaseLogin, Effect, EffectKind, Place};
use aforge_inspect::{Project, ServerKind, real_path};
use aforge_snapshot::{Database, DatabaseChange, DatabaseState, Kind, Recorder, Server, SnapshotError, main_file};

use crate::listeners::{Listener, port_of};
use crate::logins::Ownership;
use crate::session::Session;
use crate::{DatabaseError, Databases, sqlite};

/// A server takes a moment to notice that the run's own clients have gone, so it is asked this many times.
const LINGER_CHECKS: u32 = 4;
const LINGER_PAUSE: Duration = Duration::from_millis(25);

/// The databases that one run, or the job that it left, has used so far.
#[derive(Default)]
pub struct Watch {
    /// This is false for a command that is understood, and only reads from servers.
    may_write: bool,
    /// This is false if the command is understood, and each of its changes is to a database that it names.
    may_write_anywhere: bool,
    /// The command says that it changes the databases of these names.
    named: BTreeSet<String>,
    /// The command names each of these logins to the server on that port.
    hints: Vec<(u16, DatabaseLogin)>,
    servers: BTreeMap<Server, WatchedServer>,
    before: BTreeMap<Database, DatabaseState>,
    has_called_job: bool,
}

struct WatchedServer {
    session: Session,
    /// The server had these databases when the run first connected.
    existing: BTreeSet<String>,
    since: Instant,
    unsaved: Option<Unsaved>,
}

/// What a run is about to connect to.
pub enum Destination {
    /// Nothing listens there yet.
    Nobody,
    /// There is nothing to save for it.
    Other,
    /// Something must be saved first, by [`Watch::before_connection`].
    Watched(Box<Target>),
}

/// A database server, or else a job, which may write to the databases that it uses.
pub struct Target(Option<Ownership>);

/// A server that has something of which no checkpoint could be taken.
#[derive(Debug, Clone)]
pub struct Unsaved {
    pub server: String,
    /// These words can follow "since".
    pub reason: String,
}

impl Watch {
    /// Begins to follow a command that has these effects.
    pub fn new(effects: &[Effect]) -> Self {
        let may_write =
            |effect: &Effect| effect.kind.is_opaque() || (effect.kind.is_outward() && effect.kind != EffectKind::Fetch);
        let hint = |effect: &Effect| Some((port_of(&effect.target)?, (**effect.login.as_ref()?).clone()));
        let changes = || effects.iter().filter(|effect| may_write(effect));
        let name_of = |effect: &Effect| effect.login.as_ref()?.database.clone();
        let may_write_anywhere = changes().any(|effect| effect.place != Place::Database || name_of(effect).is_none());
        Self {
            may_write: changes().next().is_some(),
            may_write_anywhere,
            named: effects
                .iter()
                .filter(|effect| may_write_anywhere || may_write(effect))
                .filter_map(name_of)
                .collect(),
            hints: effects.iter().filter_map(hint).collect(),
            ..Self::default()
        }
    }

    /// Looks at what listens at `service`, which is `localhost:PORT` or the path of a socket.
    pub fn destination(&self, databases: &Databases<'_>, service: &str) -> Destination {
        if databases.host_env.project.is_none() || databases.setup.leaves_unsaved(service) {
            return Destination::Other;
        }
        // A server that has been saved need not be looked for again.
        let known = self.servers.values().find(|it| it.session.owner.found.routes.iter().any(|route| route == service));
        let owner = match known
            .map_or_else(|| databases.listener_at(service), |it| Listener::Database(it.session.owner.found.clone()))
        {
            Listener::Nobody => return Destination::Nobody,
            Listener::Other => return Destination::Other,
            Listener::Job => return Destination::Watched(Target(None).into()),
            Listener::Database(found) => {
                known.map_or_else(|| databases.ownership(found), |it| it.session.owner.clone())
            }
        };
        if databases.setup.leaves_unsaved(&owner.found.server.service) || !(self.may_write || owner.is_projects()) {
            return Destination::Other;
        }
        Destination::Watched(Target(Some(owner)).into())
    }

    /// Makes sure of a checkpoint of all that the run could destroy through `target`.
    ///
    /// Returns what could not be saved, if a person must be asked about that.
    pub fn before_connection(
        &mut self,
        databases: &Databases<'_>,
        recorder: &Recorder,
        target: Target,
    ) -> Result<Option<Unsaved>, SnapshotError> {
        let Target(Some(owner)) = target else {
            return self.before_call(databases, recorder).map(|()| None);
        };
        let (server, is_own_job) = (owner.found.server.clone(), owner.found.is_own_job);
        if !self.servers.contains_key(&server) {
            let port = port_of(&server.service);
            let hints: Vec<_> =
                self.hints.iter().filter(|(at, _)| Some(*at) == port).map(|(_, it)| it.clone()).collect();
            match obstacle_of(databases.log_in(owner, &hints, Some(recorder.store())))? {
                Ok(session) => self.save_server(databases, recorder, session, self.reaches_all_of(&server))?,
                Err(reason) => {
                    return Ok(
                        Some(Unsaved { server: server.service, reason }).filter(|_| self.may_write && !is_own_job)
                    );
                }
            }
        }
        Ok(self.servers.get(&server).and_then(|it| it.unsaved.clone()).filter(|_| self.may_write && !is_own_job))
    }

    /// Saves the project's databases on a server and, with `saves_all`, every other that the login could destroy.
    fn save_server(
        &mut self,
        databases: &Databases<'_>,
        recorder: &Recorder,
        mut session: Session,
        saves_all: bool,
    ) -> Result<(), SnapshotError> {
        let since = Instant::now();
        let (mut states, mut unsaved) = (BTreeMap::new(), None);
        let existing: BTreeSet<String> = session.survey.databases.keys().cloned().collect();
        for name in &existing {
            let is_named = session.owner.names().any(|own| own == name) || self.named.contains(name);
            if !is_named && !((saves_all || session.owner.includes(name)) && session.can_destroy(name)) {
                continue;
            }
            match obstacle_of(session.state_of(databases, recorder.store(), name))? {
                Ok(state) => _ = states.insert(session.database(name), state),
                // Somebody else has dropped it meanwhile.
                Err(_) if session.refresh(databases).is_ok() && !session.survey.databases.contains_key(name) => {}
                Err(reason) => _ = unsaved.get_or_insert(Unsaved { server: session.server().service.clone(), reason }),
            }
        }
        self.begin(recorder, states, self.may_write || self.has_called_job)?;
        self.servers.insert(session.server().clone(), WatchedServer { session, existing, since, unsaved });
        Ok(())
    }

    /// A statement stays in its database on PostgreSQL. On MySQL a trigger or a routine can write to any other.
    fn reaches_all_of(&self, server: &Server) -> bool {
        self.may_write_anywhere || self.has_called_job || (self.may_write && server.kind == ServerKind::Mysql)
    }

    /// Saves the databases that the project's jobs use. One that cannot be saved was asked about when the job connected.
    fn before_call(&mut self, databases: &Databases<'_>, recorder: &Recorder) -> Result<(), SnapshotError> {
        if recorder.record().kind == Kind::Job || std::mem::replace(&mut self.has_called_job, true) {
            return Ok(());
        }
        let store = recorder.store();
        let mut paths = store.paths_written_by_jobs()?;
        for DatabaseChange { database, .. } in store.databases_of_jobs(None)? {
            match database {
                Database::Sqlite(path) => paths.push(path),
                Database::Served { server, .. } if self.servers.contains_key(&server) => {}
                Database::Served { server, .. } => {
                    if let Ok(session) = obstacle_of(databases.return_to(&server, store))? {
                        self.save_server(databases, recorder, session, true)?;
                    }
                }
            }
        }
        paths.iter().try_for_each(|path| self.save_file(databases, recorder, main_file(path)))
    }

    /// Takes a checkpoint if `path` is part of an SQLite database that the run is about to write for the first time.
    pub fn before_write(
        &mut self,
        databases: &Databases<'_>,
        recorder: &mut Recorder,
        path: &Path,
    ) -> Result<(), SnapshotError> {
        let path = main_file(path);
        if sqlite::is_database(path) && !recorder.has_written(path)? {
            self.save_file(databases, recorder, path)?;
        }
        Ok(())
    }

    /// A database that cannot be saved this way is still saved as the files that it is.
    fn save_file(&mut self, databases: &Databases<'_>, recorder: &Recorder, path: &Path) -> Result<(), SnapshotError> {
        let database = Database::Sqlite(path.to_owned());
        let Ok(inside) = path.strip_prefix(recorder.store().root()) else { return Ok(()) };
        if self.before.contains_key(&database)
            || databases.host_env.project.is_none()
            || !sqlite::is_database(path)
            || inside.ancestors().any(Project::is_named_like_tool_output)
            || real_path(path) != path
        {
            return Ok(());
        }
        match obstacle_of(databases.sqlite_state(recorder.store(), path))? {
            Ok(state) => self.begin(recorder, BTreeMap::from([(database, state)]), true),
            Err(_) => Ok(()),
        }
    }

    fn begin(
        &mut self,
        recorder: &Recorder,
        states: BTreeMap<Database, DatabaseState>,
        may_write: bool,
    ) -> Result<(), SnapshotError> {
        let (store, record) = (recorder.store(), recorder.record());
        // A job lasts while runs and people come and go, so what happens to its databases is not its own doing alone.
        store.begin_database_changes(record, &states, may_write && record.kind != Kind::Job)?;
        if may_write {
            store.unsynced().sync()?;
        }
        self.before.extend(states);
        Ok(())
    }

    /// Notes how the run has left each database that it used, and returns those that changed.
    pub fn finish(&mut self, databases: &Databases<'_>, recorder: &Recorder) -> Result<Vec<Database>, SnapshotError> {
        if self.has_called_job {
            self.adopt_from_jobs(databases, recorder)?;
        }
        let mut changes = Vec::new();
        let mut servers = std::mem::take(&mut self.servers);
        for watched in servers.values_mut() {
            changes.extend(self.changes_on(databases, recorder, watched)?);
        }
        self.servers = servers;
        for (database, before) in &self.before {
            if let Database::Sqlite(path) = database {
                let after =
                    obstacle_of(databases.sqlite_state(recorder.store(), path))?.unwrap_or(DatabaseState::Unknown);
                changes.push(DatabaseChange {
                    database: database.clone(),
                    before: before.clone(),
                    after,
                    is_shared: false,
                });
            }
        }
        let mut changed = Vec::new();
        for change in changes {
            recorder.store().end_database_change(recorder.record(), &change)?;
            changed.extend((!change.is_empty()).then(|| change.database.clone()));
            self.before.insert(change.database, change.after);
        }
        Ok(changed)
    }

    /// A job that first used a database during the call took the checkpoint itself.
    fn adopt_from_jobs(&mut self, databases: &Databases<'_>, recorder: &Recorder) -> Result<(), SnapshotError> {
        let mut adopted = recorder.store().databases_of_jobs(Some(recorder.record()))?;
        adopted.retain(|change| !self.before.contains_key(&change.database));
        for DatabaseChange { database, before, .. } in adopted {
            if let Database::Served { server, .. } = &database
                && !self.servers.contains_key(server)
            {
                let Ok(session) = obstacle_of(databases.return_to(server, recorder.store()))? else { continue };
                let existing = session.survey.databases.keys().cloned().collect();
                self.servers
                    .insert(server.clone(), WatchedServer { session, existing, since: Instant::now(), unsaved: None });
            }
            self.begin(recorder, BTreeMap::from([(database, before)]), true)?;
        }
        Ok(())
    }

    fn changes_on(
        &self,
        databases: &Databases<'_>,
        recorder: &Recorder,
        watched: &mut WatchedServer,
    ) -> Result<Vec<DatabaseChange>, SnapshotError> {
        let WatchedServer { session, existing, since, .. } = watched;
        let may_write = self.may_write || self.has_called_job;
        let mut is_reached = session.refresh(databases).is_ok();
        let mut names = existing.clone();
        names.retain(|name| self.before.contains_key(&session.database(name)));
        for (name, seen) in &session.survey.databases {
            let could_create = self.reaches_all_of(session.server()) || self.named.contains(name);
            if could_create && seen.is_writable && !existing.contains(name) {
                names.insert(name.clone());
            }
        }

        let mut changes = Vec::new();
        for name in names {
            let database = session.database(&name);
            let before = self.before.get(&database).cloned().unwrap_or(DatabaseState::Absent);
            let after =
                if is_reached { obstacle_of(session.state_of(databases, recorder.store(), &name))?.ok() } else { None };
            let after = after.unwrap_or_else(|| if may_write { DatabaseState::Unknown } else { before.clone() });
            let mut change = DatabaseChange { database, before, after, is_shared: false };
            // Clients that have come and gone leave no trace, and another project's database more likely had some.
            change.is_shared =
                !(session.owner.includes(&name) || self.named.contains(&name) || !session.owner.is_projects());
            let has_other_client = |session: &Session| {
                let quiet = session.survey.databases.get(&name).and_then(|seen| seen.seconds_quiet);
                quiet.is_some_and(|seconds| seconds <= since.elapsed().as_secs_f64())
            };
            if !change.is_empty() && !self.has_called_job {
                for _ in 0..LINGER_CHECKS {
                    if is_reached && has_other_client(session) {
                        std::thread::sleep(LINGER_PAUSE);
                        is_reached = session.refresh(databases).is_ok();
                    }
                }
                change.is_shared |= has_other_client(session);
            }
            changes.push(change);
        }
        *existing = session.survey.databases.keys().cloned().collect();
        Ok(changes)
    }

    /// Goes on, after [`Self::finish`], with the record of the job that the run has left.
    pub fn hand_over_to_job(&mut self, recorder: &Recorder) -> Result<(), SnapshotError> {
        let mut states = std::mem::take(&mut self.before);
        states.retain(|_, state| state.checkpoint().is_some());
        self.has_called_job = false;
        if states.is_empty() { Ok(()) } else { self.begin(recorder, states, false) }
    }
}

/// Parts an obstacle, which is reported, from a failure of the store, which stops the work.
pub(crate) fn obstacle_of<T>(result: Result<T, DatabaseError>) -> Result<Result<T, String>, SnapshotError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(DatabaseError::Obstacle(reason)) => {
            tracing::debug!(reason, "a database could not be saved or restored");
            Ok(Err(reason))
        }
        Err(DatabaseError::Store(error)) => Err(error),
    }
}
