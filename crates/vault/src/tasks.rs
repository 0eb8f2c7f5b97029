//! The tasks that other agents have given this one, so that they outlive a restart.

use jiff::{SignedDuration, Timestamp};

use crate::{Database, Vault, VaultError, Writer, cells};

const RETENTION: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A task in the form in which it is stored.
pub struct StoredTask<'a> {
    pub id: &'a str,
    /// The working folder of the server that took the task.
    pub folder: &'a str,
    pub actor: &'a str,
    pub is_open: bool,
    pub json: &'a str,
}

impl Writer<'_> {
    /// Returns the JSON of a task, as this transaction sees it.
    pub fn task(&self, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
        select(self.database, folder, id)
    }

    /// Stores or replaces a task, and deletes the tasks of its folder that have not changed for a week.
    pub fn store_task(&self, task: &StoredTask<'_>, now: Timestamp) -> Result<(), VaultError> {
        let now = now.as_microsecond();
        let cutoff = now.saturating_sub(RETENTION.as_micros() as i64);
        let delete = "DELETE FROM tasks WHERE id = ?1 OR (folder = ?2 AND updated < ?3)";
        self.database.execute(delete, cells![task.id, task.folder, cutoff])?;
        self.database.insert(
            "tasks",
            "",
            cells![task.id, task.folder, task.actor, i64::from(task.is_open), now, task.json],
        )
    }
}

impl Vault {
    /// Returns the JSON of the task with this id, if the server in `folder` took it.
    pub fn task(&self, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
        select(&self.database, folder, id)
    }

    /// Calls `visit` with the JSON of each of an actor's tasks, newest first. With no actor, it visits everyone's open
    /// tasks.
    pub fn each_task(
        &self,
        folder: &str,
        actor: Option<&str>,
        mut visit: impl FnMut(&str) -> Result<(), VaultError>,
    ) -> Result<(), VaultError> {
        let filter = "folder = ?1 AND (actor = ?2 OR (?2 IS NULL AND is_open = 1))";
        let sql = format!("SELECT task FROM tasks WHERE {filter} ORDER BY updated DESC");
        self.database.each(&sql, cells![folder, actor], |row| {
            visit(row.text(0)?)?;
            Ok(true)
        })
    }
}

fn select(database: &Database, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
    database.row("SELECT task FROM tasks WHERE id = ?1 AND folder = ?2", cells![id, folder], |row| {
        Ok(row.text(0)?.to_owned())
    })
}
