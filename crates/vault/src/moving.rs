//! Moves a SQLite vault to PostgreSQL, byte for byte, so that its proofs and checkpoints still hold.

use crate::store::TABLES;
use crate::{Database, DatabaseUrl, Durability, Vault, VaultError, cells};

/// Two ledgers that went on from the same entries would be a fork. This stops an older aforge too.
const FREEZE: &str = "CREATE TRIGGER IF NOT EXISTS moved BEFORE INSERT ON entries BEGIN
    SELECT RAISE(ABORT, 'this vault has moved to PostgreSQL, so set AFORGE_DATABASE_URL'); END";

impl Vault {
    /// Only for a vault in a file.
    pub fn has_moved(&self) -> Result<bool, VaultError> {
        Ok(self.database.number("SELECT count(*) FROM sqlite_master WHERE name = 'moved'", &[])? > 0)
    }

    /// Returns how many entries there are. If it is cut short, it can be run again.
    pub fn move_to(&mut self, url: &DatabaseUrl) -> Result<i64, VaultError> {
        let (own, shared) = (&self.database, Database::open(Some(url), &self.path, &[])?);
        own.write(Durability::Now, || {
            own.execute(FREEZE, &[])?;
            let size = self.size()?;
            let last = |of: &Database| {
                of.row("SELECT entry FROM entries WHERE seq = ?1", cells![size - 1], |row| Ok(row.bytes(0)?.to_vec()))
            };
            shared.write(Durability::Now, || {
                if shared.row("SELECT seq FROM entries LIMIT 1", &[], |_| Ok(()))?.is_some() {
                    return if last(own)? == last(&shared)? { Ok(size) } else { Err(VaultError::OtherLedger) };
                }
                own.copy_to(&shared, &TABLES)?;
                // Each channel remembers a notice's number, so none may be used again.
                let used =
                    own.number("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'notices'", &[])?;
                shared.execute("SELECT setval('aforge.notices_seq_seq', ?1 + 1, false)", cells![used]).map(|()| size)
            })
        })
    }
}
