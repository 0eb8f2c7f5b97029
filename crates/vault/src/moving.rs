//! Moves a SQLite vault to PostgreSQL, byte for byte, so that its proofs and checkpoints still hold.

use crate::store::TABLES;
use crate::{Database, DatabaseUrl, Durability, Vault, VaultError, cells};

/// This trigger stops further appends, even by an older aforge. Two ledgers that went on from the same entries would be
/// a fork.
const FREEZE: &str = "CREATE TRIGGER IF NOT EXISTS moved BEFORE INSERT ON entries BEGIN
    SELECT RAISE(ABORT, 'this vault has moved to PostgreSQL, so set AFORGE_DATABASE_URL'); END";

impl Vault {
    /// Returns whether this vault has been moved to PostgreSQL. Call this only on a vault in a SQLite file.
    pub fn has_moved(&self) -> Result<bool, VaultError> {
        Ok(self.database.number("SELECT count(*) FROM sqlite_master WHERE name = 'moved'", &[])? > 0)
    }

    /// Freezes this vault, copies it to the database at `url`, and returns the number of entries. A move that was cut
    /// short can be run again.
    pub fn move_to(&mut self, url: &DatabaseUrl) -> Result<i64, VaultError> {
        let local = &self.database;
        let shared = Database::open(Some(url), &self.path, &[])?;
        local.write(Durability::Now, || {
            local.execute(FREEZE, &[])?;
            let size = self.size()?;
            shared.write(Durability::Now, || copy_vault(local, &shared, size))?;
            Ok(size)
        })
    }
}

/// Copies every table, unless `shared` already has this ledger. Call this with the write locks of both databases.
fn copy_vault(local: &Database, shared: &Database, size: i64) -> Result<(), VaultError> {
    let has_entries = shared.row("SELECT seq FROM entries LIMIT 1", &[], |_| Ok(()))?.is_some();
    if has_entries {
        let last = size.saturating_sub(1);
        if entry_at(local, last)? != entry_at(shared, last)? {
            return Err(VaultError::OtherLedger);
        }
        return Ok(());
    }
    local.copy_to(shared, &TABLES)?;
    // Each channel remembers a notice's number, so none may be used again.
    let used = local.number("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'notices'", &[])?;
    shared.execute("SELECT setval('aforge.notices_seq_seq', ?1 + 1, false)", cells![used])
}

fn entry_at(database: &Database, seq: i64) -> Result<Option<Vec<u8>>, VaultError> {
    database.row("SELECT entry FROM entries WHERE seq = ?1", cells![seq], |row| Ok(row.bytes(0)?.to_vec()))
}
