//! Tasks as the vault keeps them. Each change is one transaction, so that two servers never both carry one out.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use a2a::{Message, Part, Role, Task, TaskState, TaskStatus};
use aforge_core::Band;
use aforge_federation::Authority;
use aforge_forge::{Durability, Forge, StoredTask, Vault, VaultError};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Fault;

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
    pub inherited: Option<Authority>,
}

pub(crate) struct Tasks {
    forge: Forge,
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
    pub(crate) fn new(forge: &Forge, folder: &Path) -> Self {
        let (vault, changes, cancellations, running) = Default::default();
        Self {
            forge: forge.clone(),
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
        work: impl FnOnce(&mut Vault, &str) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (forge, folder, kept) = (self.forge.clone(), self.folder.clone(), self.vault.clone());
        let blocking = tokio::task::spawn_blocking(move || {
            let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
            let vault = kept.take().map_or_else(|| forge.vault(), Ok)?;
            work(kept.insert(vault), &folder)
        });
        blocking.await?
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Record>, Fault> {
        let id = id.to_owned();
        self.in_vault(move |vault, folder| read(vault.task(folder, &id)?)).await
    }

    /// Stores what `change` makes of the task, if anything. Returns the task as it then is, and whether it was changed.
    pub(super) async fn change(
        &self,
        id: &str,
        change: impl FnOnce(Option<Record>) -> Option<Record> + Send + 'static,
    ) -> Result<(Option<Record>, bool), Fault> {
        let id = id.to_owned();
        let changed = self.in_vault(move |vault, folder| {
            vault.write(Durability::Now, |writer| {
                let before = read(writer.task(folder, &id)?)?;
                let Some(after) = change(before.clone()) else { return Ok((before, false)) };
                let (json, is_open) = (serde_json::to_string(&after).map_err(VaultError::from)?, after.work.is_some());
                writer.store_task(
                    &StoredTask { id: &id, folder, actor: &after.owner.name, is_open, json: &json },
                    Timestamp::now(),
                )?;
                Ok((Some(after), true))
            })
        });
        changed.await.inspect(|(_, is_changed)| _ = self.changes.send_if_modified(|()| *is_changed))
    }

    /// Over one actor's tasks, newest first, or with no actor over every task that has work left.
    pub(super) async fn fold<T: Send + 'static>(
        &self,
        actor: Option<String>,
        mut all: T,
        add: impl Fn(&mut T, Record) + Send + 'static,
    ) -> Result<T, Fault> {
        self.in_vault(move |vault, folder| {
            vault.each_task(folder, actor.as_deref(), |json| {
                Ok(serde_json::from_str(json).map(|record| add(&mut all, record))?)
            })?;
            Ok(all)
        })
        .await
    }
}

fn read(json: Option<String>) -> Result<Option<Record>, Fault> {
    Ok(json.map(|json| serde_json::from_str(&json)).transpose().map_err(VaultError::from)?)
}
