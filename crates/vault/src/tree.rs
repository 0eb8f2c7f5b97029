//! The RFC 6962 tree over the entries.
//!
//! The hashes of its larger subtrees are stored, so a proof reads a few rows however long the ledger is. They are only
//! an index: whatever is missing is worked out again from the entries.

use std::cell::RefCell;
use std::collections::HashMap;

use tlog_tiles::{Hash, HashReader, node_hash, record_hash, split_stored_hash_index};

use crate::{Cell, Database, VaultError, cells};

/// Subtrees of fewer than 2⁴ entries are not stored.
const MIN_STORED_LEVEL: u8 = 4;

/// A tree must have fewer entries than this, since the arithmetic of proofs needs some room below 2⁶⁴.
pub(crate) const MAX_TREE_SIZE: u64 = 1 << 62;

/// The tree as one transaction sees it. That transaction holds the write lock.
pub(crate) struct Tree<'a> {
    database: &'a Database,
    /// The ledger's size when the transaction began.
    size_before: i64,
    /// The hashes of the new leaves and of the subtrees that have been computed, by their storage index.
    known: RefCell<HashMap<i64, Hash>>,
    /// The positions and hashes of the leaves that were last read, which make up one of the smallest stored subtrees.
    leaves: RefCell<Vec<(i64, Hash)>>,
}

impl<'a> Tree<'a> {
    /// Makes the tree for a transaction that begins with `size_before` entries, which must be below [`MAX_TREE_SIZE`].
    pub(crate) fn new(database: &'a Database, size_before: i64) -> Self {
        Self { database, size_before, known: RefCell::default(), leaves: RefCell::default() }
    }

    /// Remembers the hash of an entry that this transaction has appended.
    pub(crate) fn add_leaf(&self, position: i64, hash: Hash) {
        self.known.borrow_mut().insert(storage_index(0, position), hash);
    }

    /// Stores the subtrees that the new leaves have completed.
    pub(crate) fn grow(&self, size: i64) -> Result<(), VaultError> {
        for reached in self.size_before + 1..=size {
            let highest_completed = reached.trailing_zeros() as u8;
            for level in MIN_STORED_LEVEL..=highest_completed {
                self.hash(level, (reached >> level) - 1)?;
            }
        }
        Ok(())
    }

    /// Deletes the stored subtrees, so that later transactions compute them again from the entries.
    pub(crate) fn forget(&self) -> Result<(), VaultError> {
        self.database.execute("DELETE FROM subtrees", &[])
    }

    /// Returns the root hash of the first `size` entries.
    pub(crate) fn root(&self, size: u64) -> Result<Hash, VaultError> {
        Ok(tlog_tiles::tree_hash(size, self)?)
    }

    /// Returns the hashes which prove that the entry at `index` is among the first `size` entries.
    pub(crate) fn inclusion(&self, index: u64, size: u64) -> Result<Vec<String>, VaultError> {
        Ok(tlog_tiles::prove_record(size, index, self)?.iter().map(Hash::to_string).collect())
    }

    /// Returns the hashes which prove that the first `size` entries begin with the first `old` entries.
    pub(crate) fn consistency(&self, old: u64, size: u64) -> Result<Vec<String>, VaultError> {
        // Every tree extends the empty one, with no proof.
        if old == 0 {
            return Ok(Vec::new());
        }
        Ok(tlog_tiles::prove_tree(size, old, self)?.iter().map(Hash::to_string).collect())
    }

    /// Returns the hash of the subtree of `2^level` entries that is at `position` within its level.
    fn hash(&self, level: u8, position: i64) -> Result<Hash, VaultError> {
        if let Some(hash) = self.known.borrow().get(&storage_index(level, position)) {
            return Ok(*hash);
        }
        if level == 0 {
            return self.leaf(position);
        }
        let may_be_stored = level >= MIN_STORED_LEVEL && (position + 1) << level <= self.size_before;
        if may_be_stored && let Some(hash) = self.stored_hash(level, position)? {
            return Ok(hash);
        }
        self.compute_hash(level, position)
    }

    fn stored_hash(&self, level: u8, position: i64) -> Result<Option<Hash>, VaultError> {
        self.database.row("SELECT hash FROM subtrees WHERE place = ?1", cells![storage_index(level, position)], |row| {
            let bytes = row.bytes(0)?.try_into().map_err(|_| VaultError::Malformed)?;
            Ok(Hash(bytes))
        })
    }

    fn leaf(&self, position: i64) -> Result<Hash, VaultError> {
        if let Some(hash) = self.cached_leaf(position) {
            return Ok(hash);
        }
        let first = position >> MIN_STORED_LEVEL << MIN_STORED_LEVEL;
        let end = first.saturating_add(1 << MIN_STORED_LEVEL).min(self.size_before);
        let sql = "SELECT seq, entry FROM entries WHERE seq >= ?1 AND seq < ?2";
        let leaves =
            self.database.rows(sql, cells![first, end], |row| Ok((row.integer(0)?, record_hash(row.bytes(1)?))))?;
        self.leaves.replace(leaves);
        self.cached_leaf(position).ok_or(VaultError::Malformed)
    }

    fn cached_leaf(&self, position: i64) -> Option<Hash> {
        let leaves = self.leaves.borrow();
        let (_, hash) = leaves.iter().find(|(seq, _)| *seq == position)?;
        Some(*hash)
    }

    /// Computes a subtree's hash from its two halves, and stores it if the subtree is large enough.
    fn compute_hash(&self, level: u8, position: i64) -> Result<Hash, VaultError> {
        let left = self.hash(level - 1, 2 * position)?;
        let right = self.hash(level - 1, 2 * position + 1)?;
        let hash = node_hash(left, right);
        if level >= MIN_STORED_LEVEL {
            let row = [storage_index(level, position).into(), Cell::Bytes(&hash.0)];
            self.database.insert("subtrees", "ON CONFLICT (place) DO UPDATE SET hash = excluded.hash", &row)?;
            self.known.borrow_mut().insert(storage_index(level, position), hash);
        }
        Ok(hash)
    }
}

/// Returns a subtree's storage index. Indexes follow the order in which subtrees are completed, so new rows go at the
/// table's end.
fn storage_index(level: u8, position: i64) -> i64 {
    tlog_tiles::stored_hash_index(level, position.cast_unsigned()).cast_signed()
}

impl HashReader for Tree<'_> {
    fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tlog_tiles::Error> {
        let mut hashes = Vec::with_capacity(indexes.len());
        for index in indexes {
            let (level, position) = split_stored_hash_index(*index);
            match self.hash(level, position.cast_signed()) {
                Ok(hash) => hashes.push(hash),
                Err(error) => return Err(tlog_tiles::Error::InvalidInput(error.to_string())),
            }
        }
        Ok(hashes)
    }
}
