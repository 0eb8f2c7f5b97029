//! Plans the undo of a record's databases together with that of its files, and restores the databases.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aforge_snapshot::{
    Change, Checkpoint, Database, DatabaseChange, DatabaseState, Latest, Left, Reason, Record, Recorder, Selection,
    Server, SnapshotError, Store, UndoPlan, main_file,
};

use crate::session::Session;
use crate::watch::obstacle_of;
use crate::{DatabaseError, Databases, sqlite};

/// The steps that would undo a record. What is left of its databases is among what `files` leaves.
pub struct WholePlan {
    pub files: UndoPlan,
    pub databases: Vec<DatabaseStep>,
}

/// Takes one database from the state that it is in to the one that it had.
pub struct DatabaseStep {
    pub database: Database,
    pub present: DatabaseState,
    pub wanted: DatabaseState,
    /// An SQLite database has none.
    session: Option<Session>,
}

impl Databases<'_> {
    /// Plans an undo. This takes a checkpoint of each database as it is now.
    ///
    /// A database on a server is selected if no path is, or if the project's root is.
    pub fn plan_undo(
        &self,
        store: &Store,
        record: &Record,
        selection: Selection<'_>,
    ) -> Result<WholePlan, SnapshotError> {
        let mut changes = store.database_changes(record)?;
        if changes.is_empty() || record.is_open {
            return Ok(WholePlan { files: store.plan_undo(record, selection)?, databases: Vec::new() });
        }
        let count = changes.len();
        changes
            .retain(|change| selection.paths.is_empty() || selection.paths.iter().any(|it| selects(it, change, store)));
        let of_files = store.changes(record)?;
        let mut plan =
            WholePlan { files: plan_files(store, record, selection, &of_files, &changes)?, databases: Vec::new() };
        plan.files.is_partial |= changes.len() < count;

        let mut sessions: BTreeMap<Server, Result<Session, String>> = BTreeMap::new();
        for change in changes {
            let (present, session) = match &change.database {
                Database::Sqlite(path) if is_undone_as_files(path, &of_files, &plan.files) => continue,
                Database::Sqlite(path) => {
                    let present = obstacle_of(self.sqlite_state(store, path))?;
                    let has_files = of_files.iter().any(|file| main_file(&file.path) == path);
                    let is_saved = |state: &DatabaseState| state.checkpoint().is_some();
                    if has_files && !(present.as_ref().is_ok_and(is_saved) && is_kept(store, &change.before)) {
                        continue;
                    }
                    plan.files.steps.retain(|step| main_file(&step.path) != path);
                    plan.files.left.retain(|left| main_file(&left.path) != path);
                    (present.and_then(|it| if is_saved(&it) { Ok(it) } else { Err("it is gone".to_owned()) }), None)
                }
                Database::Served { server, name } => {
                    if !sessions.contains_key(server) {
                        sessions.insert(server.clone(), obstacle_of(self.return_to(server, store))?);
                    }
                    match sessions.get(server).cloned().unwrap_or_else(|| Err(String::new())) {
                        Ok(session) => (obstacle_of(session.state_of(self, store, name))?, Some(session)),
                        Err(reason) => (Err(reason), None),
                    }
                }
            };
            let hindrance = match &present {
                _ if change.is_empty() => continue,
                Ok(present) if present.is_same_as(&change.before) => continue,
                Ok(present) => hindrance(store, &change, present, selection.force),
                Err(reason) => Some(Reason::NotRestored(reason.clone())),
            };
            if let Some(reason) = hindrance {
                plan.files.left.push(Left { path: change.database.to_string().into(), reason });
            } else if let Ok(present) = present {
                plan.databases.push(DatabaseStep {
                    database: change.database,
                    present,
                    wanted: change.before,
                    session,
                });
            }
        }
        Ok(plan)
    }

    /// Carries out one step inside the undo's own record. Returns the reason if the database had to be left.
    pub fn restore(&self, recorder: &Recorder, step: &mut DatabaseStep) -> Result<Option<Reason>, SnapshotError> {
        let (store, record) = (recorder.store(), recorder.record());
        // The plan's checkpoint took a while, and what was written meanwhile is in none.
        match obstacle_of(self.present_state(store, step))? {
            Ok(now) if now.is_same_as(&step.present) => {}
            Ok(_) => return Ok(Some(Reason::NotRestored("another program is writing to it; stop that".to_owned()))),
            Err(reason) => return Ok(Some(Reason::NotRestored(reason))),
        }
        store.begin_database_changes(record, &BTreeMap::from([(step.database.clone(), step.present.clone())]), true)?;
        store.unsynced().sync()?;

        let (present, wanted) = (step.present.checkpoint(), step.wanted.checkpoint());
        let restored = obstacle_of(match (&step.database, &step.session, wanted) {
            (Database::Served { name, .. }, Some(session), _) => session.restore(self, store, name, present, wanted),
            (Database::Sqlite(path), _, Some(wanted)) => self.restore_sqlite(path, &store.checkpoint_path(wanted)),
            _ => Err(DatabaseError::obstacle("it has no checkpoint")),
        })?;
        let after = match step.wanted.checkpoint().cloned().filter(|_| restored.is_ok()) {
            Some(checkpoint) => self.restored_state(store, step, checkpoint),
            None => self.present_state(store, step),
        };
        let after = obstacle_of(after)?.unwrap_or(DatabaseState::Unknown);
        let change =
            DatabaseChange { database: step.database.clone(), before: step.present.clone(), after, is_shared: false };
        store.end_database_change(record, &change)?;
        Ok(restored.err().map(Reason::NotRestored))
    }

    fn present_state(&self, store: &Store, step: &mut DatabaseStep) -> Result<DatabaseState, DatabaseError> {
        match (&step.database, &mut step.session) {
            (Database::Served { name, .. }, Some(session)) => {
                session.refresh(self)?;
                session.state_of(self, store, name)
            }
            (Database::Sqlite(path), _) => self.sqlite_state(store, path),
            (Database::Served { .. }, None) => Ok(DatabaseState::Unknown),
        }
    }

    /// A server may word a restored schema in another way. With the same rows it still counts as the checkpoint's state,
    /// so that the run before can be undone in turn.
    fn restored_state(
        &self,
        store: &Store,
        step: &mut DatabaseStep,
        checkpoint: Checkpoint,
    ) -> Result<DatabaseState, DatabaseError> {
        let (Database::Served { name, .. }, Some(session)) = (&step.database, &mut step.session) else {
            return self.present_state(store, step);
        };
        session.refresh(self)?;
        let marks = session.marks(name);
        let (file, contents) = session.dump(self, store, name)?;
        let [restored, saved] =
            [&contents, &checkpoint.contents].map(|it| it.tables.iter().map(|(name, table)| (name, table.contents)));
        if !restored.eq(saved) {
            return Ok(DatabaseState::Saved(store.keep_checkpoint(&step.database, marks, file, contents)?));
        }
        store.set_latest_checkpoint(
            &step.database,
            &Latest { marks, digest: contents.digest, checkpoint: checkpoint.clone() },
        )?;
        Ok(DatabaseState::Saved(checkpoint))
    }
}

fn selects(path: &Path, change: &DatabaseChange, store: &Store) -> bool {
    match &change.database {
        Database::Sqlite(file) => file.starts_with(path),
        Database::Served { .. } => store.root() == path,
    }
}

/// A selected path need have no change of a file beneath it, if it selects a database.
fn plan_files(
    store: &Store,
    record: &Record,
    selection: Selection<'_>,
    of_files: &[Change],
    of_databases: &[DatabaseChange],
) -> Result<UndoPlan, SnapshotError> {
    let mut paths: Vec<PathBuf> = selection.paths.to_vec();
    paths.retain(|path| {
        of_files.iter().any(|file| file.path.starts_with(path))
            || !of_databases.iter().any(|it| selects(path, it, store))
    });
    if paths.is_empty() && !selection.paths.is_empty() {
        let mut nothing = UndoPlan::default();
        nothing.is_partial = !of_files.is_empty();
        return Ok(nothing);
    }
    store.plan_undo(record, Selection { paths: &paths, ..selection })
}

/// Says whether an SQLite database is left to the undo of files, which brings back its very bytes.
///
/// It is if the run made it, or if it is one file that nobody has open or has changed since.
fn is_undone_as_files(path: &Path, changes: &[Change], plan: &UndoPlan) -> bool {
    let mut own = changes.iter().filter(|change| main_file(&change.path) == path);
    if own.clone().any(|change| change.path == path && !change.before.as_ref().is_some_and(|node| node.is_file())) {
        return true;
    }
    own.all(|change| change.path == path)
        && plan.steps.iter().any(|step| step.path == path)
        && plan.left.iter().all(|left| main_file(&left.path) != path)
        && !sqlite::log_of(path).exists()
}

fn is_kept(store: &Store, state: &DatabaseState) -> bool {
    state.checkpoint().is_none_or(|checkpoint| store.checkpoint_path(checkpoint).exists())
}

/// Returns the reason why a database that is not as it was before the run must be left as it is.
fn hindrance(store: &Store, change: &DatabaseChange, present: &DatabaseState, force: bool) -> Option<Reason> {
    if !is_kept(store, &change.before) {
        return Some(Reason::NotSaved);
    }
    // An undo that was killed may have made the database again, and not yet filled it.
    let is_half_made = matches!(change.after, DatabaseState::Absent)
        && present.checkpoint().is_some_and(|it| it.contents.tables.is_empty());
    if force {
        return None;
    }
    if change.is_shared || matches!(change.after, DatabaseState::Unknown) {
        return Some(Reason::SharedDatabase);
    }
    (!present.is_same_as(&change.after) && !is_half_made).then_some(Reason::Edited)
}
