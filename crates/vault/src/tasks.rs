//! The tasks that other agents have given this one, so that they outlive a restart.

use jiff::{SignedDuration, Timestamp};

use crate::{Database, Vault, VaultError, Writer, cells};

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
        select(self.database, folder, id)
    }

    pub fn store_task(&self, task: &StoredTask<'_>, now: Timestamp) -> Result<(), VaultError> {
        let (now, kept) = (now.as_microsecond(), KEPT_FOR.as_micros() as i64);
        let forget = "DELETE FROM tasks WHERE id = ?1 OR (folder = ?2 AND updated < ?3)";
        self.database.execute(forget, cells![task.id, task.folder, now - kept])?;
        self.database.insert(
            "tasks",
            "",
            cells![task.id, task.folder, task.actor, i64::from(task.is_open), now, task.json],
        )
    }
}

impl Vault {
    pub fn task(&self, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
        select(&self.database, folder, id)
    }

    /// Newest first: one actor's tasks, or with no actor everyone's open ones.
    pub fn each_task(
        &self,
        folder: &str,
        actor: Option<&str>,
        mut visit: impl FnMut(&str) -> Result<(), VaultError>,
    ) -> Result<(), VaultError> {
        let filter = "folder = ?1 AND (actor = ?2 OR (?2 IS NULL AND is_open = 1))";
        let sql = format!("SELECT task FROM tasks WHERE {filter} ORDER BY updated DESC");
        self.database.each(&sql, cells![folder, actor], |row| visit(row.text(0)?).map(|()| true))
    }
}

fn select(database: &Database, folder: &str, id: &str) -> Result<Option<String>, VaultError> {
    database.row("SELECT task FROM tasks WHERE id = ?1 AND folder = ?2", cells![id, folder], |row| {
        Ok(row.text(0)?.to_owned())
    })
}
