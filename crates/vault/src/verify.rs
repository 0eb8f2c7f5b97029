//! Checks a ledger one line at a time, in constant memory.
//!
//! Each entry hashes the whole of the one before it, so the last entry's signature vouches for them all.

use serde_json::Value;
use tlog_tiles::{EMPTY_HASH, Hash, node_hash, record_hash};

use crate::Head;
use crate::canonical::Canonical;
use crate::entry::{ENTRY_VERSION, is_signed_by};

/// The reason why a ledger, a checkpoint or a proof failed verification.
///
/// Entries are numbered from 1 here, as the lines of an export are.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Break {
    #[error("entry {entry} is not a ledger entry: {cause}")]
    Unreadable { entry: u64, cause: String },
    #[error(
        "entry {entry} has format {found}, which this aforge does not read; it was changed, or aforge needs upgrading"
    )]
    Version { entry: u64, found: String },
    #[error("entry {entry} is out of place: entries were removed, added or reordered")]
    OutOfPlace { entry: u64 },
    #[error("entry {entry} was changed after it was signed")]
    Changed { entry: u64 },
    #[error("entry {entry} is not signed by {expected}")]
    OtherSigner { entry: u64, expected: String },
    #[error("the checkpoint is not a signed checkpoint; make one with `aforge vault checkpoint`")]
    NotACheckpoint,
    #[error(
        "the checkpoint is not signed by this ledger's key: it was changed, belongs to another ledger, or is older than that key"
    )]
    CheckpointSignature,
    #[error("the checkpoint covers {covered} entries, but only {found} are here: the tail was cut")]
    Truncated { covered: u64, found: u64 },
    #[error("the first {covered} entries are not the ones that the checkpoint covers: the ledger was rewritten")]
    Rewritten { covered: u64 },
    #[error("no entry is signed by {0}: this is another ledger, or it was cut before that key took over")]
    NeverSigned(String),
    #[error("the file is empty, so nothing in it is signed by that key; export the ledger again")]
    Empty,
    #[error("there is no checkpoint to look for a cosignature on; give one with --checkpoint")]
    NothingToCosign,
    #[error("the witness {0} has not cosigned the checkpoint")]
    Unwitnessed(String),
    #[error("the proof does not hold: {0}")]
    Proof(String),
}

/// What verification found of a ledger that is intact.
#[derive(Debug)]
pub struct Verified {
    pub(crate) entries: u64,
    pub(crate) root: Hash,
    signers: Vec<String>,
}

/// Verifies a ledger: pass each line to [`Verifier::feed`] in order, and then call [`Verifier::finish`].
pub struct Verifier {
    /// A key that must be among the signers.
    trusted: Option<String>,
    /// The keys that have signed so far. Each was named by the last entry of the key before it.
    signers: Vec<String>,
    checkpoint: Option<Head>,
    entries: u64,
    last: Canonical,
    last_leaf: Hash,
    /// The buffer for the line being read. It changes places with `last`, so that neither is allocated again.
    current: Canonical,
    /// The roots of the complete subtrees of the RFC 6962 tree, largest first.
    subtrees: Vec<Hash>,
    root_at_checkpoint: Hash,
}

impl Verified {
    /// Returns the number of entries in the ledger.
    pub fn entries(&self) -> u64 {
        self.entries
    }

    /// Returns the root hash of the ledger's tree, in base64.
    pub fn root(&self) -> String {
        self.root.to_string()
    }

    /// Returns the public keys that signed the ledger, oldest first.
    pub fn signers(&self) -> &[String] {
        &self.signers
    }
}

impl Verifier {
    /// Starts a verification, against `checkpoint` if there is one.
    ///
    /// `trusted` may be any key that the ledger has had. Without it, the first entry's key is taken on trust.
    pub fn new(trusted: Option<&str>, checkpoint: Option<Head>) -> Self {
        Self {
            trusted: trusted.map(str::to_owned),
            signers: Vec::new(),
            checkpoint,
            entries: 0,
            last: Canonical::default(),
            last_leaf: EMPTY_HASH,
            current: Canonical::default(),
            subtrees: Vec::new(),
            root_at_checkpoint: EMPTY_HASH,
        }
    }

    /// Checks that `line` follows the lines before it. The ledger is not verified until [`Self::finish`] passes too.
    pub fn feed(&mut self, line: &[u8]) -> Result<(), Break> {
        let number = self.entries + 1;
        let unreadable = |cause: String| Break::Unreadable { entry: number, cause };
        self.current.read(line).map_err(|error| unreadable(error.to_string()))?;
        let field = |name: &str| {
            let value = self.current.field(name).and_then(|value| std::str::from_utf8(value).ok());
            value.ok_or_else(|| unreadable(format!("it has no {} field", name.trim_end_matches(':'))))
        };

        let version = field("\"v\":")?;
        if version.parse() != Ok(ENTRY_VERSION) {
            return Err(Break::Version { entry: number, found: aforge_core::start_of(version, 20) });
        }
        if field("\"seq\":")?.parse() != Ok(self.entries) {
            return Err(Break::OutOfPlace { entry: number });
        }
        if unquoted(field("\"prev\":")?) != self.last_leaf.to_string() {
            // Either end of the link may be at fault, and the signature tells which.
            self.check_last_signature()?;
            return Err(Break::Changed { entry: number });
        }
        let signer = unquoted(field("\"signer\":")?);
        let successor = successor_in(&self.last);
        let expected = successor.or(self.signers.last().map(String::as_str));
        if let Some(expected) = expected
            && expected != signer
        {
            self.check_last_signature()?;
            return Err(Break::OtherSigner { entry: number, expected: expected.to_owned() });
        }
        let is_new_signer = successor.is_some() || self.signers.is_empty();
        if is_new_signer {
            self.check_last_signature()?;
            self.signers.push(signer.to_owned());
        }

        self.last_leaf = record_hash(&self.current.text);
        std::mem::swap(&mut self.last, &mut self.current);
        self.grow_tree(self.last_leaf);
        Ok(())
    }

    /// Checks the last entry's signature, which vouches for all the entries, and then the trusted key and the
    /// checkpoint.
    pub fn finish(self) -> Result<Verified, Break> {
        self.check_last_signature()?;
        if let Some(trusted) = &self.trusted
            && self.entries > 0
            && !self.signers.contains(trusted)
        {
            return Err(Break::NeverSigned(trusted.clone()));
        }
        if let Some(checkpoint) = &self.checkpoint {
            self.check_checkpoint(checkpoint)?;
        }
        Ok(Verified { entries: self.entries, root: self.root(), signers: self.signers })
    }

    fn check_checkpoint(&self, checkpoint: &Head) -> Result<(), Break> {
        let covered = checkpoint.size;
        let keys = [&self.signers, self.trusted.as_slice()].concat();
        let is_of_this_ledger = keys.iter().all(|key| key.split('+').next() == Some(&checkpoint.origin));
        // This comes before the signature, since a tail that was cut may have taken the checkpoint's key with it.
        if self.entries < covered && is_of_this_ledger {
            return Err(Break::Truncated { covered, found: self.entries });
        }
        if !keys.is_empty() && !checkpoint.is_signed_by_one_of(&keys) {
            return Err(Break::CheckpointSignature);
        }
        if self.root_at_checkpoint != checkpoint.root {
            return Err(Break::Rewritten { covered });
        }
        Ok(())
    }

    fn check_last_signature(&self) -> Result<(), Break> {
        let Some(key) = self.signers.last() else {
            return Ok(());
        };
        if let Ok(entry) = serde_json::from_slice::<Value>(&self.last.text)
            && is_signed_by(&entry, key)
        {
            return Ok(());
        }
        Err(Break::Changed { entry: self.entries })
    }

    fn grow_tree(&mut self, leaf: Hash) {
        let completed = self.subtrees.len().saturating_sub(self.entries.trailing_ones() as usize);
        let merged = self.subtrees.drain(completed..).rev().fold(leaf, |right, left| node_hash(left, right));
        self.subtrees.push(merged);
        self.entries += 1;
        if self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.size == self.entries) {
            self.root_at_checkpoint = self.root();
        }
    }

    fn root(&self) -> Hash {
        self.subtrees.iter().copied().rev().reduce(|right, left| node_hash(left, right)).unwrap_or(EMPTY_HASH)
    }
}

fn unquoted(value: &str) -> &str {
    value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or_default()
}

/// Returns the key that takes over after `entry`, if `entry` retires a key.
fn successor_in(entry: &Canonical) -> Option<&str> {
    if entry.field("\"kind\":")? != b"\"retire\"" {
        return None;
    }
    let successor = std::str::from_utf8(entry.field("\"successor\":")?).ok()?;
    Some(unquoted(successor))
}

#[cfg(test)]
mod tests;
