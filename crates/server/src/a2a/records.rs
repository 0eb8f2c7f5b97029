//! Tasks as the vault keeps them. Each change is one transaction, so that two servers never both carry one out.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use a2a::{Message, Part, Role, Task, TaskState, TaskStatus};
use aforge_core::Band;
use aforge_engine::{DelegatedScope, Engine};
use aforge_tools::history::status_of;
use aforge_vault::{Durability, StoredTask, TicketStatus, Vault, VaultError, Writer};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::ApiError;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub task: Task,
    pub owner: Owner,
    /// The tool and its arguments. They may hold secrets, so they go when the task ends.
    pub work: Option<(String, Value)>,
    pub ticket: Option<String>,
    /// The process that last took it up.
    pub process: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Owner {
    pub name: String,
    pub identity: Option<String>,
    pub band: Band,
    pub expires: Option<i64>,
    pub inherited: Option<DelegatedScope>,
}

pub(crate) struct Tasks {
    engine: Engine,
    folder: String,
    vault: Arc<Mutex<Option<Vault>>>,
    pub(super) changes: watch::Sender<()>,
    cancellations: Mutex<HashMap<String, CancellationToken>>,
    pub running: TaskTracker,
}

impl Record {
    pub(super) fn set_state(&mut self, state: TaskState, parts: Vec<Part>) {
        let (task_id, context_id) = (Some(self.task.id.clone()), Some(self.task.context_id.clone()));
        let message = (!parts.is_empty()).then(|| Message { task_id, context_id, ..Message::new(Role::Agent, parts) });
        self.work.take_if(|_| state.is_terminal());
        self.task.status = TaskStatus { state, message, timestamp: Some(std::time::SystemTime::now().into()) };
    }
}

impl Tasks {
    pub(crate) fn new(engine: &Engine, folder: &Path) -> Self {
        let (vault, changes, cancellations, running) = Default::default();
        Self {
            engine: engine.clone(),
            folder: folder.to_string_lossy().into_owned(),
            vault,
            changes,
            cancellations,
            running,
        }
    }

    pub(super) fn cancellations(&self) -> MutexGuard<'_, HashMap<String, CancellationToken>> {
        self.cancellations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn in_vault<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Vault, &str) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (engine, folder, kept) = (self.engine.clone(), self.folder.clone(), self.vault.clone());
        let blocking = tokio::task::spawn_blocking(move || {
            let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
            let vault = kept.take().map_or_else(|| engine.vault(), Ok)?;
            work(kept.insert(vault), &folder)
        });
        blocking.await?
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Record>, ApiError> {
        let id = id.to_owned();
        self.in_vault(move |vault, folder| read(vault.task(folder, &id)?)).await
    }

    /// Stores what `change` makes of the task, if anything. Returns the task as it then is, and whether it was changed.
    pub(super) async fn change(
        &self,
        id: &str,
        change: impl FnOnce(Option<Record>) -> Option<Record> + Send + 'static,
    ) -> Result<(Option<Record>, bool), ApiError> {
        let id = id.to_owned();
        let changed = self.in_vault(move |vault, folder| {
            vault.write(Durability::Now, |writer| {
                let before = read(writer.task(folder, &id)?)?;
                let Some(after) = change(before.clone()) else { return Ok((before, false)) };
                store(writer, folder, &after)?;
                Ok((Some(after), true))
            })
        });
        changed.await.inspect(|(_, is_changed)| _ = self.changes.send_if_modified(|()| *is_changed))
    }

    /// Over one actor's tasks, newest first, or with no actor over every task that has not ended.
    pub(super) async fn fold<T: Send + 'static>(
        &self,
        actor: Option<String>,
        mut all: T,
        add: impl Fn(&mut T, Record) + Send + 'static,
    ) -> Result<T, ApiError> {
        self.in_vault(move |vault, folder| {
            vault.each_task(folder, actor.as_deref(), |json| {
                Ok(serde_json::from_str(json).map(|record| add(&mut all, record))?)
            })?;
            Ok(all)
        })
        .await
    }

    /// Whether a person has yet to answer. A denial or an expiry ends every task that waits on the ticket.
    pub(super) async fn awaits(&self, id: &str, is_halted: bool) -> Result<bool, ApiError> {
        let id = id.to_owned();
        let asking = self.in_vault(move |vault, folder| {
            vault.deny_expired(Timestamp::now())?;
            let Some(ticket) = vault.ticket(&id)? else { return Ok(false) };
            let why = match status_of(&ticket) {
                "REJECTED" => "A person denied it. Nothing has run.",
                "EXPIRED" => "Its ticket expired. Nothing has run.",
                status => return Ok(status == "PENDING" || (status == "APPROVED" && is_halted)),
            };
            let waiting = waiting_on(vault, folder, &id)?;
            vault.write(Durability::Now, |writer| {
                for mut record in waiting {
                    record.set_state(TaskState::Rejected, vec![Part::text(why)]);
                    store(writer, folder, &record)?;
                }
                (ticket.status == TicketStatus::Denied).then(|| writer.close_ticket(&ticket)).transpose()?;
                Ok(false)
            })
        });
        asking.await.inspect(|awaits| _ = self.changes.send_if_modified(|()| !awaits))
    }

    /// Closes a ticket on which no task waits any more, so that nobody is asked about what will not run.
    pub(super) async fn withdraw(&self, id: String, by: String) -> Result<(), ApiError> {
        self.in_vault(move |vault, folder| {
            let ticket = vault
                .ticket(&id)?
                .filter(|ticket| matches!(ticket.status, TicketStatus::Open | TicketStatus::Approved));
            let (Some(ticket), []) = (ticket, waiting_on(vault, folder, &id)?.as_slice()) else { return Ok(()) };
            Ok(vault.write(Durability::Now, |writer| writer.withdraw(&ticket, &by))?)
        })
        .await
    }
}

/// Tasks that ask for the same action share a ticket.
fn waiting_on(vault: &Vault, folder: &str, ticket: &str) -> Result<Vec<Record>, VaultError> {
    let mut waiting = Vec::new();
    vault.each_task(folder, None, |json| {
        let record: Record = serde_json::from_str(json)?;
        waiting.extend(
            (record.task.status.state == TaskState::AuthRequired && record.ticket.as_deref() == Some(ticket))
                .then_some(record),
        );
        Ok(())
    })?;
    Ok(waiting)
}

fn store(writer: &Writer<'_>, folder: &str, record: &Record) -> Result<(), VaultError> {
    let (json, is_open) = (serde_json::to_string(record)?, !record.task.status.state.is_terminal());
    writer.store_task(
        &StoredTask { id: &record.task.id, folder, actor: &record.owner.name, is_open, json: &json },
        Timestamp::now(),
    )
}

fn read(json: Option<String>) -> Result<Option<Record>, ApiError> {
    Ok(json.map(|json| serde_json::from_str(&json)).transpose().map_err(VaultError::from)?)
}
