//! Opening the vault, and its transactions.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use tlog_tiles::{EMPTY_HASH, Hash, record_hash};

use crate::entry::LedgerKey;
use crate::length::{Length, remember_any_loss};
use crate::tree::{MAX_TREE_SIZE, Tree};
use crate::{Database, DatabaseUrl, Durability, Team, Unsynced, VaultError, cells, key_file, rotation};

/// The names of all the vault's tables.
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
/// Each element is one format's changes to the format before it, for SQLite.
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

/// The signed ledger, with the tickets, spent grants and other state that are stored beside it.
pub struct Vault {
    pub(crate) database: Database,
    pub(crate) key: LedgerKey,
    /// The path of the SQLite file. The key is beside that path even when PostgreSQL is used instead.
    pub(crate) path: PathBuf,
    /// On a member's machine, this is the server that holds the ledger and the tickets.
    pub(crate) team: Option<Team>,
    /// On a team's server, this is the name of the member being served.
    pub(crate) member: Option<String>,
}

/// An open write transaction, whose changes are stored together or not at all.
pub struct Writer<'a> {
    pub(crate) database: &'a Database,
    pub(crate) tree: Tree<'a>,
    pub(crate) key: &'a LedgerKey,
    /// With a team, a receipt or a change to a ticket goes to its server at once, even if the transaction then fails.
    pub team: Option<&'a Team>,
    pub(crate) member: Option<&'a str>,
    /// One transaction's receipts have neighbouring ids, so that they dirty one page of the index and not one each.
    pub(crate) next_id: Cell<u64>,
    pub(crate) end: Cell<LedgerEnd>,
}

/// The place where the next entry goes.
#[derive(Clone, Copy)]
pub(crate) struct LedgerEnd {
    /// The next entry's position, which is also the number of entries.
    pub next_seq: i64,
    /// The leaf hash of the last entry.
    pub last_hash: Hash,
}

impl Vault {
    /// Opens or creates the vault in the SQLite file at `path`.
    pub fn open(path: &Path) -> Result<Self, VaultError> {
        Self::open_in(None, path)
    }

    /// Opens the vault in the shared database if there is one, and otherwise in the file at `path`. Either way the key
    /// is beside `path`, with the extension `key`.
    pub fn open_in(shared: Option<&DatabaseUrl>, path: &Path) -> Result<Self, VaultError> {
        let key = LedgerKey::new(key_file::read_or_create(&path.with_extension("key"))?);
        let database = Database::open(shared, path, &FORMATS)?;
        let mut vault = Self { database, key, path: path.to_owned(), team: None, member: None };
        if rotation::pending_key_path(path).exists() {
            // Any write finishes a key rotation that was cut short.
            vault.write(Durability::WithNextWrite, |_| Ok::<_, VaultError>(()))?;
        }
        Ok(vault)
    }

    /// Puts on the disk whatever was written with [`Durability::WithNextWrite`].
    pub fn sync(&self) -> Result<(), VaultError> {
        if let Some(unsynced) = self.unsynced() {
            unsynced.sync()?;
        }
        Ok(())
    }

    /// Returns a handle that can sync the ledger later, or `None` if every write to the ledger is synced anyway.
    pub fn unsynced(&self) -> Option<Unsynced> {
        if self.team.is_some() {
            return None;
        }
        let mut unsynced = self.database.unsynced()?;
        unsynced.length = self.size().ok().map(|entries| Length { vault: self.path.clone(), entries });
        Some(unsynced)
    }

    /// Runs `changes` in one transaction, which holds the write lock and is rolled back if `changes` fails or panics.
    pub fn write<T, E: From<VaultError>>(
        &mut self,
        durability: Durability,
        changes: impl FnOnce(&Writer<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let Self { database, key, path, team, member } = self;
        let (result, added_up_to) = database.write(durability, || {
            let end = find_ledger_end(database, key, path)?;
            if !database.is_shared() {
                remember_any_loss(path, end.next_seq);
            }
            let writer = Writer {
                database,
                tree: Tree::new(database, end.next_seq),
                key,
                team: team.as_ref(),
                member: member.as_deref(),
                next_id: Cell::new(new_number()?),
                end: Cell::new(end),
            };
            let result = changes(&writer)?;
            writer.tree.grow(writer.end.get().next_seq)?;
            Ok::<_, E>((result, Some(writer.end.get().next_seq).filter(|entries| *entries > end.next_seq)))
        })?;
        if let Some(entries) = added_up_to.filter(|_| matches!(durability, Durability::Now) && !database.is_shared()) {
            Length { vault: path.clone(), entries }.note();
        }
        Ok(result)
    }
}

/// Reads the ledger's last entry, and reloads `key` if another process has rotated it. Call this with the write lock.
fn find_ledger_end(database: &Database, key: &mut LedgerKey, path: &Path) -> Result<LedgerEnd, VaultError> {
    let sql = "SELECT seq, entry FROM entries ORDER BY seq DESC LIMIT 1";
    let last = database.row(sql, &[], |row| Ok((row.integer(0)?, row.bytes(1)?.to_vec())))?;
    let Some((seq, entry)) = last else {
        if database.is_shared() && path.exists() && Vault::open(path)?.size()? > 0 {
            return Err(VaultError::NotMoved(path.to_owned()));
        }
        return Ok(LedgerEnd { next_seq: 0, last_hash: EMPTY_HASH });
    };
    if !key.is_named_in(&entry) {
        *key = rotation::key_in_use(&path.with_extension("key"), &entry)?;
    }
    let next_seq = position_after(seq)?;
    // Only an edited row has such a position, and the tree's arithmetic would overflow on it.
    if next_seq < 0 || next_seq.cast_unsigned() >= MAX_TREE_SIZE {
        return Err(VaultError::Malformed);
    }
    Ok(LedgerEnd { next_seq, last_hash: record_hash(&entry) })
}

/// Adds one to a position that came from the database or the network, and so may be any number.
pub(crate) fn position_after(seq: i64) -> Result<i64, VaultError> {
    seq.checked_add(1).ok_or(VaultError::Malformed)
}

impl Writer<'_> {
    /// Inserts a row and deletes it again, so that committing shows whether the vault can be written.
    pub fn try_the_disk(&self) -> Result<(), VaultError> {
        self.database.insert("spent_grants", "", cells!["trial", 0])?;
        self.database.execute("DELETE FROM spent_grants WHERE nonce = 'trial'", &[])
    }

    /// Returns whether the grant with this nonce has been used.
    pub fn is_spent(&self, nonce: &str) -> Result<bool, VaultError> {
        let row = self.database.row("SELECT nonce FROM spent_grants WHERE nonce = ?1", cells![nonce], |_| Ok(()))?;
        Ok(row.is_some())
    }

    /// Records that the grant with this nonce has been used.
    ///
    /// A nonce is remembered for a day past its grant's expiry, in case the clock steps back.
    pub fn spend(&self, nonce: &str, expires: Timestamp, now: Timestamp) -> Result<(), VaultError> {
        // This reads the whole table, so only one nonce in 256 does it.
        if nonce.ends_with("00") {
            self.database.execute("DELETE FROM spent_grants WHERE expires < ?1 - 86400", cells![now.as_second()])?;
        }
        self.database.insert("spent_grants", "", cells![nonce, expires.as_second()])
    }
}

/// Returns a random id of 14 hexadecimal digits, of the kind that receipts and tickets have.
pub fn new_id() -> Result<String, VaultError> {
    new_number().map(as_id)
}

fn new_number() -> Result<u64, VaultError> {
    Ok(getrandom::u64()?)
}

/// Formats the low 56 bits of `number` as an id.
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
