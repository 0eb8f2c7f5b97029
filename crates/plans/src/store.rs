//! `plans.db`. Each change is on the disk before the work that follows it begins.
//!
//! Whoever works on a plan holds a lock on a file of its own, so a plan that is running and not locked was killed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::Digest;
use aforge_forge::{Durability, Forge, TicketStatus, open_database};
use jiff::Timestamp;
use rusqlite::{Connection, Params};

use crate::{Plan, PlanError, Record, Status, StepState};

/// Each format's changes to the one before it.
const FORMATS: [&str; 1] = ["
    CREATE TABLE plans (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, folder TEXT NOT NULL, digest TEXT NOT NULL, record TEXT NOT NULL
    );
    CREATE INDEX plans_by_digest ON plans (digest);
    CREATE TABLE manifests (digest TEXT PRIMARY KEY, manifest TEXT NOT NULL);
    CREATE TABLE steps (plan TEXT NOT NULL, place INTEGER NOT NULL, state TEXT NOT NULL, output TEXT, PRIMARY KEY (plan, place));"];
const MOST_LISTED: u32 = 100;
/// Whoever only looks holds a lock for an instant.
const LOCK_TRIES: u32 = 20;

pub struct Store {
    connection: Connection,
    locks: PathBuf,
}

/// One plan's record, and the sole right to change it.
pub(crate) struct Journal {
    store: Store,
    pub record: Record,
    /// When the process that last worked on it died, if it did.
    pub death: Option<Timestamp>,
    lock: File,
}

impl Store {
    pub fn open(forge: &Forge) -> Result<Self, PlanError> {
        forge.folders.create()?;
        let connection = open_database(&forge.folders.state.join("plans.db"), &FORMATS)?;
        connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
        Ok(Self { connection, locks: forge.folders.state.join("plan-locks") })
    }

    /// The newest in and beneath a folder, newest first, without their steps.
    pub fn list(&self, folder: &Path, actor: Option<&str>) -> Result<Vec<Record>, PlanError> {
        let filter = "instr(folder || '/', ?1 || '/') = 1 AND (?2 IS NULL OR record ->> 'actor' = ?2)";
        self.select(filter, (folder.to_string_lossy().trim_end_matches('/'), actor))
    }

    pub fn find(&self, prefix: &str) -> Result<Record, PlanError> {
        let typed = prefix.trim().to_lowercase();
        let digits = typed.strip_prefix("plan-").unwrap_or(&typed);
        let mut found = self.select("?1 != '' AND instr(id, 'plan-' || ?1) = 1", [digits])?;
        match found.pop() {
            None => Err(PlanError::NotFound(format!("there is no plan {typed:.80}; `aforge plan status` lists them"))),
            Some(record) if found.is_empty() => self.with_steps(record),
            Some(_) => Err(PlanError::Invalid(format!("more than one plan begins with {typed}; give more of the id"))),
        }
    }

    pub(crate) fn plan_of(&self, id: &str) -> Result<Plan, PlanError> {
        let query = "SELECT manifest FROM manifests JOIN plans USING (digest) WHERE id = ?1";
        Plan::checked(serde_json::from_str(&self.connection.query_row(query, [id], |row| row.get::<_, String>(0))?)?)
    }

    /// The last run of the same plan, in the same folder and by the same actor.
    pub(crate) fn last_like(&self, digest: &Digest, like: &Record) -> Result<Option<Record>, PlanError> {
        let filter = "digest = ?1 AND folder = ?2 AND record ->> 'actor' = ?3";
        let found = self.select(filter, (digest.as_str(), like.folder.to_string_lossy(), &like.actor))?;
        found.into_iter().next().map(|record| self.with_steps(record)).transpose()
    }

    pub(crate) fn add(mut self, plan: &Plan, digest: &Digest, record: Record) -> Result<Journal, PlanError> {
        let (lock, transaction) = (self.lock(&record.id)?, self.connection.transaction()?);
        let manifest = (digest.as_str(), serde_json::to_string(&plan.manifest)?);
        transaction.execute("INSERT OR IGNORE INTO manifests VALUES (?1, ?2)", manifest)?;
        let row = (&record.id, record.folder.to_string_lossy(), digest.as_str(), serde_json::to_string(&record)?);
        transaction.execute("INSERT INTO plans (id, folder, digest, record) VALUES (?1, ?2, ?3, ?4)", row)?;
        record.steps.iter().enumerate().try_for_each(|step| write_step(&transaction, &record.id, step))?;
        transaction.commit()?;
        Ok(Journal { store: self, record, death: None, lock })
    }

    pub(crate) fn take(self, id: &str) -> Result<Journal, PlanError> {
        let (lock, record) = (self.lock(id)?, self.find(id)?);
        let death = (record.status == Status::Running)
            .then(|| Timestamp::try_from(lock.metadata().ok()?.modified().ok()?).ok());
        Ok(Journal { store: self, record, death: death.flatten(), lock })
    }

    /// A plan that is held has no process to stop, so its tickets are withdrawn.
    pub fn cancel(self, forge: &Forge, record: &Record, by: &str) -> Result<(), PlanError> {
        if record.status != Status::Held || forge.jobs.list().iter().any(|job| job.id == record.id) {
            return Ok(forge.cancel(&record.id).map(drop)?);
        }
        let (mut journal, mut vault) = (self.take(&record.id)?, forge.vault()?);
        let tickets = journal
            .record
            .tickets
            .iter()
            .filter_map(|id| vault.ticket(id).transpose())
            .collect::<Result<Vec<_>, _>>()?;
        let mut open = tickets.iter().filter(|ticket| ticket.status == TicketStatus::Open);
        vault.write(Durability::Now, |writer| open.try_for_each(|ticket| writer.withdraw(ticket, by)))?;
        journal.change(|record| {
            (record.status, record.reasons) = (Status::Interrupted, vec!["it was cancelled".to_owned()]);
            (record.tickets, record.leases_needed) = Default::default();
        })
    }

    fn lock(&self, id: &str) -> Result<File, PlanError> {
        let file = std::fs::create_dir_all(&self.locks)
            .and_then(|()| File::options().create(true).append(true).open(self.locks.join(id)))?;
        for _ in 0..LOCK_TRIES {
            if file.try_lock().is_ok() {
                return Ok(file);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(PlanError::Conflict(format!("{id} is under way in another process; `aforge plan status {id}` shows it")))
    }

    fn select(&self, filter: &str, params: impl Params) -> Result<Vec<Record>, PlanError> {
        let sql = format!("SELECT record FROM plans WHERE {filter} ORDER BY seq DESC LIMIT {MOST_LISTED}");
        let mut query = self.connection.prepare(&sql)?;
        let rows = query.query_map(params, |row| row.get::<_, String>(0))?;
        rows.map(|row| self.as_it_stands(serde_json::from_str(&row?)?)).collect()
    }

    fn as_it_stands(&self, record: Record) -> Result<Record, PlanError> {
        let is_locked = || File::open(self.locks.join(&record.id)).is_ok_and(|file| file.try_lock_shared().is_err());
        if record.status != Status::Running || is_locked() {
            return Ok(record);
        }
        // It may have ended since it was read.
        let query = "SELECT record FROM plans WHERE id = ?1";
        let text: String = self.connection.query_row(query, [&record.id], |row| row.get(0))?;
        Ok(match serde_json::from_str(&text)? {
            killed @ Record { status: Status::Running, .. } => {
                Record { status: Status::Interrupted, reasons: vec!["its process died".to_owned()], ..killed }
            }
            ended => ended,
        })
    }

    fn with_steps(&self, record: Record) -> Result<Record, PlanError> {
        let mut query = self.connection.prepare("SELECT state, output FROM steps WHERE plan = ?1 ORDER BY place")?;
        let rows = query.query_map([&record.id], |row| Ok((row.get::<_, String>(0)?, row.get(1)?)))?;
        let steps = rows.map(|row| {
            let (state, output) = row?;
            Ok(StepState { output, ..serde_json::from_str(&state)? })
        });
        Ok(Record { steps: steps.collect::<Result<_, PlanError>>()?, ..record })
    }
}

fn write_step(connection: &Connection, plan: &str, (place, state): (usize, &StepState)) -> Result<(), PlanError> {
    let row = (plan, place as i64, serde_json::to_string(state)?, &state.output);
    Ok(connection.prepare_cached("INSERT OR REPLACE INTO steps VALUES (?1, ?2, ?3, ?4)")?.execute(row).map(drop)?)
}

impl Journal {
    /// If this fails, a crash seems earlier than it was, and more edits are taken for other people's.
    pub(crate) fn show_life(&self) {
        let _ = self.lock.set_modified(std::time::SystemTime::now());
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(&mut Record)) -> Result<(), PlanError> {
        change(&mut self.record);
        let (record, transaction) = (&mut self.record, self.store.connection.transaction()?);
        transaction
            .execute("UPDATE plans SET record = ?2 WHERE id = ?1", (&record.id, serde_json::to_string(record)?))?;
        if record.is_over() {
            record.steps.iter_mut().for_each(|step| step.output = None);
        }
        record.steps.iter().enumerate().try_for_each(|step| write_step(&transaction, &record.id, step))?;
        transaction.commit()?;
        if record.is_over() {
            // Whoever takes it next finds nothing to do, so it needs no lock.
            let _ = std::fs::remove_file(self.store.locks.join(&record.id));
        }
        Ok(())
    }

    pub(crate) fn change_step(
        &mut self,
        place: usize,
        change: impl FnOnce(&mut StepState),
    ) -> Result<StepState, PlanError> {
        let lost = || PlanError::NotFound(format!("plans.db has lost step {}; run the plan afresh", place + 1));
        let state = self.record.steps.get_mut(place).ok_or_else(lost)?;
        change(state);
        write_step(&self.store.connection, &self.record.id, (place, state)).map(|()| state.clone())
    }
}
