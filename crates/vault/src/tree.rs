//! The RFC 6962 tree over the entries.
//!
//! The hashes of its larger subtrees are stored, so a proof reads a few rows however long the ledger is. They are only
//! an index: whatever is missing is worked out again from the entries.

use rusqlite::{Connection, OptionalExtension};
use tlog_tiles::{Hash, HashReader, node_hash, record_hash, split_stored_hash_index};

use crate::VaultError;

/// Subtrees of fewer than 2⁴ entries are not stored.
const LOWEST_STORED: u8 = 4;

/// Over a connection that holds the write lock.
pub(crate) struct Tree<'a>(pub &'a Connection);

impl Tree<'_> {
    /// Stores the subtrees that the newest entry has completed.
    pub(crate) fn grow(&self, size: i64) -> rusqlite::Result<()> {
        (LOWEST_STORED..=size.trailing_zeros() as u8)
            .try_for_each(|level| self.join(level, (size >> level) - 1).map(drop))
    }

    pub(crate) fn forget(&self) -> rusqlite::Result<()> {
        self.0.execute("DELETE FROM subtrees", []).map(drop)
    }

    pub(crate) fn root(&self, size: u64) -> Result<Hash, VaultError> {
        Ok(tlog_tiles::tree_hash(size, self)?)
    }

    pub(crate) fn inclusion(&self, index: u64, size: u64) -> Result<Vec<String>, VaultError> {
        Ok(tlog_tiles::prove_record(size, index, self)?.iter().map(Hash::to_string).collect())
    }

    /// Every tree extends the empty one, with no proof.
    pub(crate) fn consistency(&self, old: u64, size: u64) -> Result<Vec<String>, VaultError> {
        let hashes = if old == 0 { Vec::new() } else { tlog_tiles::prove_tree(size, old, self)? };
        Ok(hashes.iter().map(Hash::to_string).collect())
    }

    fn hash(&self, level: u8, position: i64) -> rusqlite::Result<Hash> {
        if level == 0 {
            let mut query = self.0.prepare_cached("SELECT entry FROM entries WHERE seq = ?1")?;
            return query.query_row([position], |row| Ok(record_hash(row.get_ref(0)?.as_bytes()?)));
        }
        let stored = (level >= LOWEST_STORED).then(|| {
            let mut query = self.0.prepare_cached("SELECT hash FROM subtrees WHERE place = ?1")?;
            query.query_row([place(level, position)], |row| row.get(0).map(Hash)).optional()
        });
        stored.transpose()?.flatten().map_or_else(|| self.join(level, position), Ok)
    }

    fn join(&self, level: u8, position: i64) -> rusqlite::Result<Hash> {
        let hash = node_hash(self.hash(level - 1, 2 * position)?, self.hash(level - 1, 2 * position + 1)?);
        if level >= LOWEST_STORED {
            let mut store = self.0.prepare_cached("INSERT OR REPLACE INTO subtrees VALUES (?1, ?2)")?;
            store.execute((place(level, position), hash.0))?;
        }
        Ok(hash)
    }
}

/// Places come in the order in which subtrees are completed, so new ones go at the table's end.
fn place(level: u8, position: i64) -> i64 {
    tlog_tiles::stored_hash_index(level, position.cast_unsigned()).cast_signed()
}

impl HashReader for Tree<'_> {
    fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tlog_tiles::Error> {
        let places = indexes.iter().map(|index| split_stored_hash_index(*index));
        let hashes = places.map(|(level, position)| self.hash(level, position.cast_signed()));
        hashes.collect::<Result<_, _>>().map_err(|error| tlog_tiles::Error::InvalidInput(error.to_string()))
    }
}
