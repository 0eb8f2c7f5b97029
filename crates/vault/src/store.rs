//! Opening the vault, and its transactions.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use tlog_tiles::{EMPTY_HASH, Hash, record_hash};

use crate::entry::LedgerKey;
use crate::tree::Tree;
use crate::{Database, DatabaseUrl, Durability, Team, Unsynced, VaultError, cells, key_file, rotation};

pub(crate) const TABLES: [&str; 12] = [
    "entries",
    "links",
    "subtrees",
    "spent_grants",
    "tickets",
    "marked_sessions",
    "notes",
    "pins",
    "tasks",
    "notices",
    "channels",
    "model_calls",
];
/// Each format's changes to the one before it, in SQLite.
const FORMATS: [&str; 4] = ["
    CREATE TABLE entries (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, entry TEXT NOT NULL);
    CREATE TABLE spent_grants (nonce TEXT PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE tickets (
        id TEXT PRIMARY KEY, subject TEXT NOT NULL, status TEXT NOT NULL, expires INTEGER NOT NULL, ticket TEXT NOT NULL
    );
    CREATE INDEX tickets_by_subject ON tickets (subject);
    CREATE TABLE marked_sessions (id TEXT PRIMARY KEY, conduct TEXT NOT NULL, expires INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE notes (actor TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL, time INTEGER NOT NULL, PRIMARY KEY (actor, id));", "
    CREATE TABLE pins (server TEXT NOT NULL, tool TEXT NOT NULL, definition TEXT NOT NULL, PRIMARY KEY (server, tool));
    CREATE TABLE tasks (
        id TEXT PRIMARY KEY, folder TEXT NOT NULL, actor TEXT NOT NULL, is_open INTEGER NOT NULL,
        updated INTEGER NOT NULL, task TEXT NOT NULL
    );
    CREATE INDEX tasks_by_time ON tasks (folder, updated);", "
    CREATE TABLE subtrees (place INTEGER PRIMARY KEY, hash BLOB NOT NULL);
    CREATE TABLE links (about TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (about, seq)) WITHOUT ROWID;
    INSERT OR IGNORE INTO links SELECT coalesce(entry ->> 'run', entry ->> 'ticket'), seq FROM entries
        WHERE CASE WHEN json_valid(entry) THEN entry ->> 'kind' NOT IN ('intent', 'decision') END;
    CREATE INDEX tickets_by_status ON tickets (status, expires);
    CREATE TABLE notices (seq INTEGER PRIMARY KEY AUTOINCREMENT, time INTEGER NOT NULL, ticket TEXT NOT NULL, notice TEXT NOT NULL);
    CREATE TABLE channels (id TEXT PRIMARY KEY, progress TEXT NOT NULL);", "
    CREATE TABLE model_calls (model TEXT NOT NULL, time INTEGER NOT NULL);"];

pub struct Vault {
    pub(crate) database: Database,
    pub(crate) key: LedgerKey,
    /// Of its file, whether or not that is used.
    pub(crate) path: PathBuf,
    pub(crate) team: Option<Team>,
    pub(crate) member: Option<String>,
}

/// Changes that are stored together or not at all.
pub struct Writer<'a> {
    pub(crate) database: &'a Database,
    pub(crate) tree: Tree<'a>,
    pub(crate) key: &'a LedgerKey,
    /// With one, a receipt or a ticket's change goes there at once, whatever becomes of the rest.
    pub team: Option<&'a Team>,
    pub(crate) member: Option<&'a str>,
    /// One transaction's receipts have neighbouring ids, so that they dirty one page of the index and not one each.
    pub(crate) next_id: Cell<u64>,
    /// The next entry's position, and the hash of the last.
    pub(crate) end: Cell<(i64, Hash)>,
}

impl Vault {
    pub fn open(path: &Path) -> Result<Self, VaultError> {
        Self::open_in(None, path)
    }

    /// In the shared database, or else in the file. Either way its key is beside the file, with the extension `key`.
    pub fn open_in(shared: Option<&DatabaseUrl>, path: &Path) -> Result<Self, VaultError> {
        let key = LedgerKey::new(key_file::read_or_create(&path.with_extension("key"))?);
        let database = Database::open(shared, path, &FORMATS)?;
        let mut vault = Self { database, key, path: path.to_owned(), team: None, member: None };
        if rotation::waiting_key(path).exists() {
            vault.write(Durability::WithNextWrite, |_| Ok::<_, VaultError>(()))?;
        }
        Ok(vault)
    }

    /// Puts on the disk whatever was written [`Durability::WithNextWrite`].
    pub fn sync(&self) -> Result<(), VaultError> {
        self.unsynced().iter().try_for_each(Unsynced::sync)
    }

    /// `None` where every write is synced.
    pub fn unsynced(&self) -> Option<Unsynced> {
        self.database.unsynced().filter(|_| self.team.is_none())
    }

    pub fn write<T, E: From<VaultError>>(
        &mut self,
        durability: Durability,
        changes: impl FnOnce(&Writer<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let Self { database, key, path, team, member } = self;
        database.write(durability, || {
            let last = "SELECT seq, entry FROM entries ORDER BY seq DESC LIMIT 1";
            let end = match database.row(last, &[], |row| Ok((row.integer(0)?, row.bytes(1)?.to_vec())))? {
                Some((seq, entry)) => {
                    if !key.is_named_in(&entry) {
                        *key = rotation::key_in_use(&path.with_extension("key"), &entry)?;
                    }
                    (seq + 1, record_hash(&entry))
                }
                None if database.is_shared() && path.exists() && Self::open(path)?.size()? > 0 => {
                    return Err(VaultError::NotMoved(path.clone()).into());
                }
                None => (0, EMPTY_HASH),
            };
            let writer = Writer {
                database,
                tree: Tree::new(database, end.0),
                key,
                team: team.as_ref(),
                member: member.as_deref(),
                next_id: new_number()?.into(),
                end: end.into(),
            };
            let result = changes(&writer)?;
            Ok(writer.tree.grow(writer.end.get().0).map(|()| result)?)
        })
    }
}

impl Writer<'_> {
    /// A write that changes nothing.
    pub fn try_the_disk(&self) -> Result<(), VaultError> {
        self.database.insert("spent_grants", "", cells!["trial", 0])?;
        self.database.execute("DELETE FROM spent_grants WHERE nonce = 'trial'", &[])
    }

    pub fn is_spent(&self, nonce: &str) -> Result<bool, VaultError> {
        Ok(self.database.row("SELECT nonce FROM spent_grants WHERE nonce = ?1", cells![nonce], |_| Ok(()))?.is_some())
    }

    /// A nonce is remembered for a day past its grant's expiry, in case the clock steps back.
    pub fn spend(&self, nonce: &str, expires: Timestamp, now: Timestamp) -> Result<(), VaultError> {
        // This reads the whole table, so only one nonce in 256 does it.
        if nonce.ends_with("00") {
            self.database.execute("DELETE FROM spent_grants WHERE expires < ?1 - 86400", cells![now.as_second()])?;
        }
        self.database.insert("spent_grants", "", cells![nonce, expires.as_second()])
    }
}

pub fn new_id() -> Result<String, VaultError> {
    new_number().map(as_id)
}

fn new_number() -> Result<u64, VaultError> {
    Ok(getrandom::u64()?)
}

pub(crate) fn as_id(number: u64) -> String {
    format!("{:014x}", number % (1 << 56))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::open_database;

    #[test]
    fn an_older_format_is_brought_up_to_date_and_a_newer_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vault.db");
        open_database(&path, &FORMATS[..1])
            .unwrap()
            .execute_batch(
                r#"INSERT INTO notes VALUES ('a', 'b', 'kept', 0);
                INSERT INTO entries VALUES (0, 'x', 'not JSON'),
                    (1, 'y', '{"id":"y","time":"2026-01-01T00:00:00Z","kind":"approve","ticket":"t","by":"me"}')"#,
            )
            .unwrap();

        let vault = Vault::open(&path).unwrap();
        assert_eq!(vault.receipts_about("t", 9).unwrap()[0].id, "y");
        let mut notes = Vec::new();
        for _ in 0..2 {
            let keep = |moved: Vec<crate::Note>| {
                notes.extend(moved.into_iter().map(|note| note.content));
                Ok::<_, VaultError>(())
            };
            vault.move_notes(keep).unwrap();
        }
        assert_eq!((notes, vault.pins("any").unwrap().len()), (vec!["kept".to_owned()], 0));
        assert!(matches!(open_database(&path, &FORMATS[..1]), Err(VaultError::Newer { found: 4, .. })));
    }
}
