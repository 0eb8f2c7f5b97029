//! Appending receipts and reading them back.

use aforge_core::{Event, Receipt};
use jiff::Timestamp;
use rusqlite::{Connection, Params};
use tlog_tiles::record_hash;

use crate::entry::LedgerKey;
use crate::store::as_id;
use crate::tree::Tree;
use crate::{Durability, Head, Vault, VaultError, Verified, Writer};

/// What the entries that retire a key are linked to.
pub(crate) const KEYS: &str = "keys";

/// An entry as it is stored.
pub(crate) struct Stored {
    pub seq: i64,
    pub text: String,
    pub receipt: Receipt,
}

impl Writer<'_> {
    pub fn append(&self, event: Event) -> Result<Receipt, VaultError> {
        self.append_signed(event, self.key)
    }

    pub(crate) fn append_signed(&self, event: Event, key: &LedgerKey) -> Result<Receipt, VaultError> {
        let (seq, prev) = self.end.get();
        let receipt = Receipt {
            id: as_id(self.next_id.replace(self.next_id.get().wrapping_add(1))),
            time: Timestamp::now(),
            event,
        };
        let entry = key.seal(seq, prev, &receipt)?;
        let mut insert = self.transaction.prepare_cached("INSERT INTO entries VALUES (?1, ?2, ?3)")?;
        insert.execute((seq, &receipt.id, &entry))?;
        if let Some(about) = link_of(&receipt.event) {
            self.transaction.prepare_cached("INSERT OR IGNORE INTO links VALUES (?1, ?2)")?.execute((about, seq))?;
        }
        self.end.set((seq + 1, record_hash(entry.as_bytes())));
        Tree(&self.transaction).grow(seq + 1)?;
        Ok(receipt)
    }

    pub(crate) fn size(&self) -> u64 {
        self.end.get().0.cast_unsigned()
    }
}

/// What an entry can be found by, besides its id. A lease can cover any number of runs, so those are not linked to it.
fn link_of(event: &Event) -> Option<&str> {
    match event {
        Event::Intent { .. } | Event::Decision { .. } => None,
        Event::Retire { .. } => Some(KEYS),
        Event::Imported(record) => Some(&record.sha256),
        _ => event.ticket().or(event.outcome().map(|(run, _)| run)),
    }
}

fn select(connection: &Connection, rest: &str, params: impl Params) -> Result<Vec<Stored>, VaultError> {
    let mut query = connection.prepare_cached(&format!("SELECT seq, entry FROM entries {rest}"))?;
    let rows = query.query_and_then(params, |row| {
        let text: String = row.get(1)?;
        Ok(Stored { seq: row.get(0)?, receipt: serde_json::from_str(&text)?, text })
    })?;
    rows.collect()
}

/// Two are enough to tell that a prefix is ambiguous.
pub(crate) fn starting_with(connection: &Connection, prefix: &str) -> Result<Vec<Stored>, VaultError> {
    select(connection, "WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2", [prefix])
}

/// Oldest first: a run's outcomes, or a ticket's refusals and answers.
pub(crate) fn linked_to(connection: &Connection, about: &str, most: u32) -> Result<Vec<Stored>, VaultError> {
    select(connection, "JOIN links USING (seq) WHERE about = ?1 ORDER BY links.seq LIMIT ?2", (about, most))
}

fn receipts(stored: Vec<Stored>) -> Vec<Receipt> {
    stored.into_iter().map(|entry| entry.receipt).collect()
}

impl Vault {
    pub fn record(&mut self, event: Event) -> Result<Receipt, VaultError> {
        self.write(Durability::Now, |writer| writer.append(event))
    }

    pub fn receipt(&self, id: &str) -> Result<Option<Receipt>, VaultError> {
        Ok(self.receipts_starting_with(id)?.into_iter().find(|receipt| receipt.id == id))
    }

    /// At most two.
    pub fn receipts_starting_with(&self, prefix: &str) -> Result<Vec<Receipt>, VaultError> {
        starting_with(&self.connection, prefix).map(receipts)
    }

    /// The first of a run's outcomes, or of a ticket's refusals and answers.
    pub fn receipts_about(&self, id: &str, most: u32) -> Result<Vec<Receipt>, VaultError> {
        linked_to(&self.connection, id, most).map(receipts)
    }

    pub fn size(&self) -> Result<i64, VaultError> {
        Ok(self.connection.query_row("SELECT coalesce(max(seq) + 1, 0) FROM entries", [], |row| row.get(0))?)
    }

    /// Calls `visit` with each stored line from position `first` on.
    pub fn each_entry<E: From<VaultError>>(
        &self,
        first: i64,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql = "SELECT entry FROM entries WHERE seq >= ?1 ORDER BY seq";
        let mut query = self.connection.prepare(sql).map_err(VaultError::from)?;
        let mut rows = query.query([first]).map_err(VaultError::from)?;
        while let Some(row) = rows.next().map_err(VaultError::from)? {
            // A row that is not text was not written by aforge. The verifier reports it as unreadable.
            visit(row.get_ref(0).map_err(VaultError::from)?.as_bytes().unwrap_or(b"null"))?;
        }
        Ok(())
    }

    /// Calls `visit` with each receipt before position `end` and its position, newest first, until it says to stop.
    pub fn each_before(
        &self,
        end: i64,
        mut visit: impl FnMut(i64, Receipt) -> Result<bool, VaultError>,
    ) -> Result<(), VaultError> {
        let mut query = self.connection.prepare("SELECT seq, entry FROM entries WHERE seq < ?1 ORDER BY seq DESC")?;
        let mut rows = query.query([end])?;
        while let Some(row) = rows.next()?
            && visit(row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?)?)?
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
        &self.key.public
    }

    /// A checkpoint of what a verification has found to be intact, or with none, of the tree as it is stored.
    pub fn checkpoint(&mut self, verified: Option<&Verified>) -> Result<Head, VaultError> {
        let note = self.write(Durability::WithNextWrite, |writer| {
            let (tree, size) = (Tree(&writer.transaction), verified.map_or(writer.size(), Verified::entries));
            let stored = tree.root(size)?;
            let root = verified.map_or(stored, |verified| verified.root);
            if root != stored {
                tree.forget()?;
            }
            writer.key.checkpoint(size, root)
        })?;
        // If a power cut took back an entry that a checkpoint covers, that would look like tampering.
        self.sync()?;
        Head::parse(&note).map_err(|cause| VaultError::Sign(cause.to_string()))
    }

    /// The hashes which show that the first `size` entries begin with the first `old`.
    pub fn consistency(&mut self, old: u64, size: u64) -> Result<Vec<String>, VaultError> {
        self.write(Durability::WithNextWrite, |writer| Tree(&writer.transaction).consistency(old, size))
    }
}
