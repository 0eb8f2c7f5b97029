//! The tasks that other agents have given this one, so that they outlive a restart.

use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension};

use crate::{Vault, VaultError, Writer};

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct StoredTask<'a> {
    pub id: &'a str,
    /// That of the server which took it.
    pub folder: &'a str,
    pub actor: &'a str,
    pub is_open: bool,
    pub json: &'a str,
}

impl Writer<'_> {
    pub fn task(&self, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
        select(&self.transaction, folder, id)
    }

    pub fn store_task(&self, task: &StoredTask<'_>, now: Timestamp) -> Result<(), VaultError> {
        let (now, kept) = (now.as_microsecond(), KEPT_FOR.as_micros() as i64);
        self.transaction.execute("DELETE FROM tasks WHERE folder = ?1 AND updated < ?2", (task.folder, now - kept))?;
        let row = (task.id, task.folder, task.actor, task.is_open, now, task.json);
        Ok(self.transaction.execute("INSERT OR REPLACE INTO tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6)", row).map(drop)?)
    }
}

impl Vault {
    pub fn task(&self, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
        select(&self.connection, folder, id)
    }

    /// Newest first: one actor's tasks, or with no actor everyone's open ones.
    pub fn each_task(
        &self,
        folder: &str,
        actor: Option<&str>,
        mut visit: impl FnMut(&str) -> Result<(), VaultError>,
    ) -> Result<(), VaultError> {
        let filter = "folder = ?1 AND (actor = ?2 OR (?2 IS NULL AND is_open))";
        let mut query =
            self.connection.prepare(&format!("SELECT task FROM tasks WHERE {filter} ORDER BY updated DESC"))?;
        let mut tasks = query.query_map((folder, actor), |row| row.get::<_, String>(0))?;
        tasks.try_for_each(|task| visit(&task?))
    }
}

fn select(connection: &Connection, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
    let mut query = connection.prepare_cached("SELECT task FROM tasks WHERE id = ?1 AND folder = ?2")?;
    Ok(query.query_row((id, folder), |row| row.get(0)).optional()?)
}
