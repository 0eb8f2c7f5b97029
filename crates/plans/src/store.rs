//! Where plans are kept. Each change is stored before the work that follows it begins.
//!
//! Whoever works on a plan holds a lock on a file of its own, so a plan that is running and not locked was killed. The
//! lock, the project and its snapshots are one machine's, so no other machine takes a plan up.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_core::Digest;
use aforge_engine::Engine;
use aforge_vault::{Cell, Database, Durability, TicketStatus, VaultError, cells, own_key};

use crate::{Plan, PlanError, Record, Status, StepState};

/// Each format's changes to the one before it, in SQLite.
const FORMATS: [&str; 1] = ["
    CREATE TABLE plans (
        id TEXT PRIMARY KEY, created INTEGER NOT NULL, folder TEXT NOT NULL, actor TEXT NOT NULL, digest TEXT NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX plans_by_digest ON plans (digest);
    CREATE INDEX plans_by_time ON plans (created);
    CREATE TABLE manifests (digest TEXT PRIMARY KEY, manifest TEXT NOT NULL);
    CREATE TABLE steps (plan TEXT NOT NULL, place INTEGER NOT NULL, state TEXT NOT NULL, output TEXT, PRIMARY KEY (plan, place));"];
const MAX_LISTED: u32 = 100;
/// Whoever only looks holds a lock for an instant.
const LOCK_TRIES: u32 = 20;

pub struct Store {
    database: Database,
    machine: String,
    locks: PathBuf,
}

/// One plan's record, and the sole right to change it.
pub(crate) struct Journal {
    store: Store,
    pub record: Record,
    _lock: File,
}

impl Store {
    pub fn open(engine: &Engine) -> Result<Self, PlanError> {
        engine.folders.create()?;
        let state = &engine.folders.state;
        let database = Database::open(engine.database.as_ref(), &state.join("plans.db"), &FORMATS)?;
        database.leave_no_trace()?;
        let machine = Digest::of_bytes(own_key(&state.join("machine.key"))?.verifying_key().as_bytes());
        Ok(Self { database, machine: format!("{:.16}", machine.as_str()), locks: state.join("plan-locks") })
    }

    /// Copies the plans in this machine's file to the shared database.
    pub fn move_in(engine: &Engine) -> Result<(), PlanError> {
        let (own, shared) = (Self::open(&engine.unshared())?.database, Self::open(engine)?.database);
        Ok(shared.write(Durability::Now, || own.copy_to(&shared, &["plans", "manifests", "steps"]))?)
    }

    /// The newest in and beneath a folder, newest first, without their steps.
    pub fn list(&self, folder: &Path, actor: Option<&str>) -> Result<Vec<Record>, PlanError> {
        let filter = "substr(folder || '/', 1, length(?1) + 1) = ?1 || '/' AND (?2 IS NULL OR actor = ?2)";
        self.select(filter, cells![folder.to_string_lossy().trim_end_matches('/'), actor])
    }

    pub fn find(&self, prefix: &str) -> Result<Record, PlanError> {
        let typed = prefix.trim().to_lowercase();
        let digits = typed.strip_prefix("plan-").unwrap_or(&typed);
        let mut found = self.select("?1 != '' AND substr(id, 6, length(?1)) = ?1", cells![digits])?;
        match found.pop() {
            None => Err(PlanError::NotFound(format!("there is no plan {typed:.80}; `aforge plan status` lists them"))),
            Some(record) if found.is_empty() => self.with_steps(record),
            Some(_) => Err(PlanError::Invalid(format!("more than one plan begins with {typed}; give more of the id"))),
        }
    }

    pub(crate) fn plan_of(&self, id: &str) -> Result<Plan, PlanError> {
        let query = "SELECT manifest FROM manifests JOIN plans USING (digest) WHERE id = ?1";
        Plan::checked(self.database.row(query, cells![id], |row| row.json(0))?.ok_or(VaultError::Malformed)?)
    }

    /// The last run of the same plan, in the same folder and by the same actor.
    pub(crate) fn last_like(&self, digest: &Digest, like: &Record) -> Result<Option<Record>, PlanError> {
        let (filter, folder) = ("digest = ?1 AND folder = ?2 AND actor = ?3", like.folder.to_string_lossy());
        let found = self.select(filter, cells![digest.as_str(), &folder, &like.actor])?;
        found
            .into_iter()
            .find(|record| record.machine == self.machine)
            .map(|record| self.with_steps(record))
            .transpose()
    }

    pub(crate) fn add(self, plan: &Plan, digest: &Digest, record: Record) -> Result<Journal, PlanError> {
        let (lock, record) = (self.lock(&record.id)?, Record { machine: self.machine.clone(), ..record });
        let (manifest, json) = (serde_json::to_string(&plan.manifest)?, serde_json::to_string(&record)?);
        self.database.write(Durability::Now, || {
            let (created, folder) = (record.created.as_microsecond(), record.folder.to_string_lossy());
            self.database.insert("manifests", "ON CONFLICT DO NOTHING", cells![digest.as_str(), &manifest])?;
            self.database.insert(
                "plans",
                "",
                cells![&record.id, created, &folder, &record.actor, digest.as_str(), &json],
            )?;
            record.steps.iter().enumerate().try_for_each(|step| self.write_step(&record.id, step))
        })?;
        Ok(Journal { store: self, record, _lock: lock })
    }

    pub(crate) fn take(self, id: &str) -> Result<Journal, PlanError> {
        let (lock, record) = (self.lock(id)?, self.find(id)?);
        if record.machine != self.machine {
            return Err(PlanError::Conflict(format!(
                "{id} was started on another machine, and only that one can go on with it"
            )));
        }
        Ok(Journal { store: self, record, _lock: lock })
    }

    /// A plan that is held has no process to stop, so its tickets are withdrawn.
    pub fn cancel(self, engine: &Engine, record: &Record, by: &str) -> Result<(), PlanError> {
        if record.status != Status::Held || engine.jobs.list().iter().any(|job| job.id == record.id) {
            return Ok(engine.cancel(&record.id).map(drop)?);
        }
        let (mut journal, mut vault) = (self.take(&record.id)?, engine.vault()?);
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
        let busy =
            || PlanError::Conflict(format!("{id} is under way in another process; `aforge plan status {id}` shows it"));
        self.try_lock(id)?.ok_or_else(busy)
    }

    /// Takes the lock that a plan names, if it names one. It is held until the file is dropped.
    pub(crate) fn lock_for(&self, plan: &Plan) -> Result<Option<File>, PlanError> {
        let Some(name) = &plan.manifest.lock else { return Ok(None) };
        let busy = || {
            PlanError::Conflict(format!("another plan is under way with {name:.200}; try again once that has ended"))
        };
        self.try_lock(&format!("named-{}", Digest::of_bytes(name.as_bytes())))?.ok_or_else(busy).map(Some)
    }

    fn try_lock(&self, name: &str) -> Result<Option<File>, PlanError> {
        std::fs::create_dir_all(&self.locks)?;
        let file = File::options().create(true).append(true).open(self.locks.join(name))?;
        for _ in 0..LOCK_TRIES {
            if file.try_lock().is_ok() {
                return Ok(Some(file));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }

    fn select(&self, filter: &str, cells: &[Cell<'_>]) -> Result<Vec<Record>, PlanError> {
        let sql = format!("SELECT record FROM plans WHERE {filter} ORDER BY created DESC LIMIT {MAX_LISTED}");
        self.database
            .rows(&sql, cells, |row| row.json(0))?
            .into_iter()
            .map(|record| self.as_it_stands(record))
            .collect()
    }

    fn as_it_stands(&self, record: Record) -> Result<Record, PlanError> {
        let is_locked = || File::open(self.locks.join(&record.id)).is_ok_and(|file| file.try_lock_shared().is_err());
        if record.status != Status::Running || record.machine != self.machine || is_locked() {
            return Ok(record);
        }
        // It may have ended since it was read.
        let query = "SELECT record FROM plans WHERE id = ?1";
        Ok(match self.database.row(query, cells![&record.id], |row| row.json(0))?.unwrap_or(record) {
            killed @ Record { status: Status::Running, .. } => {
                Record { status: Status::Interrupted, reasons: vec!["its process died".to_owned()], ..killed }
            }
            ended => ended,
        })
    }

    fn with_steps(&self, record: Record) -> Result<Record, PlanError> {
        let query = "SELECT state, output FROM steps WHERE plan = ?1 ORDER BY place";
        let steps = self.database.rows(query, cells![&record.id], |row| {
            Ok(StepState { output: row.text(1).ok().map(str::to_owned), ..row.json(0)? })
        })?;
        Ok(Record { steps, ..record })
    }

    fn write_step(&self, plan: &str, (place, state): (usize, &StepState)) -> Result<(), PlanError> {
        let on_conflict = "ON CONFLICT (plan, place) DO UPDATE SET state = excluded.state, output = excluded.output";
        let json = serde_json::to_string(state)?;
        Ok(self.database.insert("steps", on_conflict, cells![plan, place as i64, &json, state.output.as_deref()])?)
    }
}

impl Journal {
    pub(crate) fn change(&mut self, change: impl FnOnce(&mut Record)) -> Result<(), PlanError> {
        change(&mut self.record);
        let Self { store, record, .. } = self;
        if record.is_over() {
            record.steps.iter_mut().for_each(|step| step.output = None);
        }
        store.database.write(Durability::Now, || {
            let json = serde_json::to_string(record)?;
            store.database.execute("UPDATE plans SET record = ?2 WHERE id = ?1", cells![&record.id, &json])?;
            record.steps.iter().enumerate().try_for_each(|step| store.write_step(&record.id, step))
        })?;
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
        let lost =
            || PlanError::NotFound(format!("the plan's record has lost step {}; run the plan afresh", place + 1));
        let state = self.record.steps.get_mut(place).ok_or_else(lost)?;
        change(state);
        // A power cut may take back a step that can be repeated, as it may that step's files.
        let durability = if state.is_irreversible { Durability::Now } else { Durability::WithNextWrite };
        self.store.database.write(durability, || self.store.write_step(&self.record.id, (place, state)))?;
        Ok(state.clone())
    }
}
