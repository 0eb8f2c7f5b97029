//! Checks a ledger one line at a time, in constant memory.
//!
//! Each entry hashes the whole of the one before it, so the last entry's signature vouches for them all.

use aforge_core::canonical_json;
use serde_json::Value;
use signed_note::{Note, StandardVerifier, VerifierList};
use tlog_tiles::{Checkpoint, EMPTY_HASH, Hash, node_hash, record_hash};

use crate::entry::{ENTRY_VERSION, is_signed_by};
use crate::strict_json;

/// Entries are numbered from 1 here, as the lines of an export are.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Break {
    #[error("entry {entry} is not a ledger entry: {cause}")]
    Unreadable { entry: u64, cause: String },
    #[error(
        "entry {entry} has format {found}, which this aforge does not read; it was changed, or aforge needs upgrading"
    )]
    Version { entry: u64, found: Value },
    #[error("entry {entry} is out of place: entries were removed, added or reordered")]
    OutOfPlace { entry: u64 },
    #[error("entry {entry} was changed after it was signed")]
    Changed { entry: u64 },
    #[error("entry {entry} is not signed by {expected}")]
    OtherSigner { entry: u64, expected: String },
    #[error("the checkpoint is not a signed checkpoint; make one with `aforge vault checkpoint`")]
    NotACheckpoint,
    #[error("the checkpoint is not signed by this ledger's key: it was changed, or it belongs to another ledger")]
    CheckpointSignature,
    #[error("the checkpoint covers {covered} entries, but only {found} are here: the tail was cut")]
    Truncated { covered: u64, found: u64 },
    #[error("the first {covered} entries are not the ones that the checkpoint covers: the ledger was rewritten")]
    Rewritten { covered: u64 },
}

#[derive(Debug)]
pub struct Verified {
    pub(crate) entries: u64,
    pub(crate) root: Hash,
    signer: Option<String>,
}

pub struct Verifier {
    signer: Option<String>,
    checkpoint: Option<(Note, Checkpoint)>,
    entries: u64,
    last: Option<(Value, Hash)>,
    /// The roots of the complete subtrees of the RFC 6962 tree, largest first.
    subtrees: Vec<Hash>,
    root_at_checkpoint: Hash,
}

impl Verified {
    pub fn entries(&self) -> u64 {
        self.entries
    }

    pub fn root(&self) -> String {
        self.root.to_string()
    }

    pub fn signer(&self) -> Option<&str> {
        self.signer.as_deref()
    }
}

impl Verifier {
    /// Without `signer`, the key that the first entry names is taken on trust.
    pub fn new(signer: Option<&str>, checkpoint: Option<&str>) -> Result<Self, Break> {
        Ok(Self {
            signer: signer.map(str::to_owned),
            checkpoint: checkpoint.map(|text| parse_checkpoint(text).ok_or(Break::NotACheckpoint)).transpose()?,
            entries: 0,
            last: None,
            subtrees: Vec::new(),
            root_at_checkpoint: EMPTY_HASH,
        })
    }

    pub fn feed(&mut self, line: &[u8]) -> Result<(), Break> {
        let number = self.entries + 1;
        let unreadable = |cause: String| Break::Unreadable { entry: number, cause };
        let entry = strict_json::parse(line).map_err(|error| unreadable(error.to_string()))?;
        let field = |name: &str| entry.get(name).ok_or_else(|| unreadable(format!("it has no {name:?} field")));

        if *field("v")? != ENTRY_VERSION {
            return Err(Break::Version { entry: number, found: field("v")?.clone() });
        }
        if *field("seq")? != self.entries {
            return Err(Break::OutOfPlace { entry: number });
        }
        let named = field("signer")?.as_str().unwrap_or_default();
        let expected = self.signer.get_or_insert_with(|| named.to_owned()).clone();
        if expected != named {
            self.check_last_signature()?;
            return Err(Break::OtherSigner { entry: number, expected });
        }
        if *field("prev")? != self.last.as_ref().map_or(EMPTY_HASH, |(_, leaf)| *leaf).to_string() {
            // Either end of the link may be at fault, and the signature tells which.
            self.check_last_signature()?;
            return Err(Break::Changed { entry: number });
        }

        let leaf = record_hash(canonical_json(&entry).map_err(|error| unreadable(error.to_string()))?.as_bytes());
        self.grow_tree(leaf);
        self.last = Some((entry, leaf));
        Ok(())
    }

    pub fn finish(self) -> Result<Verified, Break> {
        self.check_last_signature()?;
        if let Some((note, checkpoint)) = &self.checkpoint {
            let covered = checkpoint.size();
            if self.signer.is_some() {
                let key = self.key().ok_or(Break::CheckpointSignature)?;
                note.verify(&VerifierList::new(vec![Box::new(key)])).map_err(|_| Break::CheckpointSignature)?;
            }
            if self.entries < covered {
                return Err(Break::Truncated { covered, found: self.entries });
            }
            if self.root_at_checkpoint != *checkpoint.hash() {
                return Err(Break::Rewritten { covered });
            }
        }
        Ok(Verified { entries: self.entries, root: self.root(), signer: self.signer })
    }

    fn key(&self) -> Option<StandardVerifier> {
        StandardVerifier::new(self.signer.as_deref()?).ok()
    }

    fn check_last_signature(&self) -> Result<(), Break> {
        match &self.last {
            Some((entry, _)) if !self.key().is_some_and(|key| is_signed_by(entry, &key)) => {
                Err(Break::Changed { entry: self.entries })
            }
            _ => Ok(()),
        }
    }

    fn grow_tree(&mut self, leaf: Hash) {
        let completed = self.subtrees.len().saturating_sub(self.entries.trailing_ones() as usize);
        let merged = self.subtrees.drain(completed..).rev().fold(leaf, |right, left| node_hash(left, right));
        self.subtrees.push(merged);
        self.entries += 1;
        if self.checkpoint.as_ref().is_some_and(|(_, checkpoint)| checkpoint.size() == self.entries) {
            self.root_at_checkpoint = self.root();
        }
    }

    fn root(&self) -> Hash {
        self.subtrees.iter().copied().rev().reduce(|right, left| node_hash(left, right)).unwrap_or(EMPTY_HASH)
    }
}

/// A note that passed through an editor or a mail keeps its meaning but not its line endings.
fn parse_checkpoint(text: &str) -> Option<(Note, Checkpoint)> {
    let text: String = text.trim().lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
    let note = Note::from_bytes(text.as_bytes()).ok()?;
    let checkpoint = Checkpoint::from_bytes(note.text()).ok()?;
    Some((note, checkpoint))
}

#[cfg(test)]
mod tests;
