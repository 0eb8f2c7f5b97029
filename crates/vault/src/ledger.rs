//! Appending receipts and reading them back.

use aforge_core::{Event, Receipt};
use jiff::Timestamp;
use rusqlite::OptionalExtension;
use tlog_tiles::{EMPTY_HASH, record_hash};

use crate::store::as_id;
use crate::{Durability, Vault, VaultError, Verified, Writer};

impl Writer<'_> {
    pub fn append(&self, event: Event) -> Result<Receipt, VaultError> {
        let last = self
            .transaction
            .prepare_cached("SELECT seq, entry FROM entries ORDER BY seq DESC LIMIT 1")?
            .query_row([], |row| Ok((row.get::<_, i64>(0)? + 1, record_hash(row.get_ref(1)?.as_bytes()?))))
            .optional()?;
        let (seq, prev) = last.unwrap_or((0, EMPTY_HASH));
        let receipt = Receipt {
            id: as_id(self.next_id.replace(self.next_id.get().wrapping_add(1))),
            time: Timestamp::now(),
            event,
        };
        let entry = self.key.seal(seq, prev, &receipt)?;
        self.transaction.prepare_cached("INSERT INTO entries VALUES (?1, ?2, ?3)")?.execute((
            seq,
            &receipt.id,
            entry,
        ))?;
        Ok(receipt)
    }
}

impl Vault {
    pub fn record(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.write(Durability::Now, |writer| writer.append(event))
    }

    pub fn receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        Ok(self.receipts_starting_with(id)?.into_iter().find(|receipt| receipt.id == id))
    }

    /// Receipts whose id begins with `prefix`. Two are enough to tell that a prefix is ambiguous.
    pub fn receipts_starting_with(&self, prefix: &str) -> Result<Vec<Receipt>, VaultError> {
        let mut query =
            self.connection.prepare("SELECT entry FROM entries WHERE id >= ?1 AND id < ?1 || '~' LIMIT 2")?;
        let entries = query.query_map([prefix], |row| row.get::<_, String>(0))?;
        entries.map(|entry| Ok(serde_json::from_str(&entry?)?)).collect()
    }

    /// Calls `visit` with each stored line, oldest first; with `last`, only that many of the newest.
    pub fn each_entry<E: From<VaultError>>(
        &self,
        last: Option<u32>,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql =
            "SELECT entry FROM entries WHERE ?1 IS NULL OR seq > (SELECT max(seq) FROM entries) - ?1 ORDER BY seq";
        let mut query = self.connection.prepare(sql).map_err(VaultError::from)?;
        let mut rows = query.query([last]).map_err(VaultError::from)?;
        while let Some(row) = rows.next().map_err(VaultError::from)? {
            // A row that is not text was not written by aforge. The verifier reports it as unreadable.
            visit(row.get_ref(0).map_err(VaultError::from)?.as_bytes().unwrap_or(b"null"))?;
        }
        Ok(())
    }

    /// Calls `visit` with each receipt, newest first, until it says to stop.
    pub fn each_newest(&self, mut visit: impl FnMut(Receipt) -> bool) -> Result<(), VaultError> {
        let mut query = self.connection.prepare("SELECT entry FROM entries ORDER BY seq DESC")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()?
            && visit(serde_json::from_str(&row.get::<_, String>(0)?)?)
        {}
        Ok(())
    }

    /// How many entries the ledger had with this one, and the leaf hash that covers them all.
    pub fn position_of(&self, id: &str) -> Result<(i64, String), VaultError> {
        let read = |row: &rusqlite::Row<'_>| {
            Ok((row.get::<_, i64>(0)? + 1, record_hash(row.get_ref(1)?.as_bytes()?).to_string()))
        };
        Ok(self.connection.query_row("SELECT seq, entry FROM entries WHERE id = ?1", [id], read)?)
    }

    pub fn public_key(&self) -> &str {
        self.key.public()
    }

    /// Takes the proof of a verification, so that a broken vault is never vouched for.
    pub fn checkpoint(&self, verified: &Verified) -> Result<String, VaultError> {
        self.key.checkpoint(verified.entries, verified.root)
    }
}
