//! The RFC 6962 tree over the entries.
//!
//! The hashes of its larger subtrees are stored, so a proof reads a few rows however long the ledger is. They are only
//! an index: whatever is missing is worked out again from the entries.

use std::cell::RefCell;
use std::collections::HashMap;

use tlog_tiles::{Hash, HashReader, node_hash, record_hash, split_stored_hash_index};

use crate::{Cell, Database, VaultError, cells};

/// Subtrees of fewer than 2⁴ entries are not stored.
const LOWEST_STORED: u8 = 4;

/// For one transaction, which holds the write lock.
pub(crate) struct Tree<'a> {
    database: &'a Database,
    /// The ledger's size when the transaction began.
    size_before: i64,
    /// By their places: the new leaves, and the subtrees that have been worked out.
    known: RefCell<HashMap<i64, Hash>>,
    /// By their positions: the leaves that were last read, which are those of one of the smallest stored subtrees.
    leaves: RefCell<Vec<(i64, Hash)>>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(database: &'a Database, size_before: i64) -> Self {
        Self { database, size_before, known: RefCell::default(), leaves: RefCell::default() }
    }

    pub(crate) fn add_leaf(&self, position: i64, hash: Hash) {
        self.known.borrow_mut().insert(place(0, position), hash);
    }

    /// Stores the subtrees that the new leaves have completed.
    pub(crate) fn grow(&self, size: i64) -> Result<(), VaultError> {
        (self.size_before + 1..=size).try_for_each(|size| {
            (LOWEST_STORED..=size.trailing_zeros() as u8)
                .try_for_each(|level| self.hash(level, (size >> level) - 1).map(drop))
        })
    }

    pub(crate) fn forget(&self) -> Result<(), VaultError> {
        self.database.execute("DELETE FROM subtrees", &[])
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

    fn hash(&self, level: u8, position: i64) -> Result<Hash, VaultError> {
        if let Some(hash) = self.known.borrow().get(&place(level, position)) {
            return Ok(*hash);
        } else if level == 0 {
            return self.leaf(position);
        }
        let may_be_stored = level >= LOWEST_STORED && (position + 1) << level <= self.size_before;
        let stored = may_be_stored.then(|| {
            let read = |row: crate::Row<'_>| row.bytes(0)?.try_into().map(Hash).or(Err(VaultError::Malformed));
            self.database.row("SELECT hash FROM subtrees WHERE place = ?1", cells![place(level, position)], read)
        });
        stored.transpose()?.flatten().map_or_else(|| self.join(level, position), Ok)
    }

    fn leaf(&self, position: i64) -> Result<Hash, VaultError> {
        let find = || self.leaves.borrow().iter().find_map(|(seq, hash)| (*seq == position).then_some(*hash));
        if find().is_none() {
            let first = position >> LOWEST_STORED << LOWEST_STORED;
            let (sql, end) =
                ("SELECT seq, entry FROM entries WHERE seq >= ?1 AND seq < ?2", first + (1 << LOWEST_STORED));
            let read = |row: crate::Row<'_>| Ok((row.integer(0)?, record_hash(row.bytes(1)?)));
            self.leaves.replace(self.database.rows(sql, cells![first, end.min(self.size_before)], read)?);
        }
        find().ok_or(VaultError::Malformed)
    }

    fn join(&self, level: u8, position: i64) -> Result<Hash, VaultError> {
        let hash = node_hash(self.hash(level - 1, 2 * position)?, self.hash(level - 1, 2 * position + 1)?);
        if level >= LOWEST_STORED {
            let row = [place(level, position).into(), Cell::Bytes(&hash.0)];
            self.database.insert("subtrees", "ON CONFLICT (place) DO UPDATE SET hash = excluded.hash", &row)?;
            self.known.borrow_mut().insert(place(level, position), hash);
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
