//! A signed checkpoint, and the cosignatures of C2SP witnesses on it.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use jiff::Timestamp;
use signed_note::{Note, Signature, StandardVerifier, Verifier, VerifierList};
use tlog_tiles::{Checkpoint, EMPTY_HASH, Hash, check_record, check_tree};

use crate::Break;
use crate::tree::MAX_TREE_SIZE;

const COSIGNATURE_ALGORITHM: u8 = 4;
const MAX_ADDED_SIGNATURES: usize = 8;

/// A checkpoint: a signed note that gives the size and the root hash of a ledger at one moment.
#[derive(Debug, Clone)]
pub struct Head {
    /// The name of the ledger.
    pub origin: String,
    /// The number of entries that the checkpoint covers.
    pub size: u64,
    pub(crate) root: Hash,
    /// The text that the signatures cover.
    body: String,
    /// The body, followed by its signatures.
    note: String,
}

/// A witness's public key.
#[derive(Debug, Clone)]
pub struct WitnessKey {
    pub name: String,
    key: VerifyingKey,
}

impl Head {
    /// Parses a checkpoint without checking its signatures.
    ///
    /// Line endings are normalised first, since an editor or a mail program may have changed them.
    pub fn parse(text: &str) -> Result<Self, Break> {
        let mut note = String::new();
        for line in text.trim().lines() {
            note.push_str(line.trim_end());
            note.push('\n');
        }
        let parsed = Note::from_bytes(note.as_bytes()).map_err(|_| Break::NotACheckpoint)?;
        let checkpoint = Checkpoint::from_bytes(parsed.text()).map_err(|_| Break::NotACheckpoint)?;
        if checkpoint.size() >= MAX_TREE_SIZE {
            return Err(Break::NotACheckpoint);
        }
        let body = String::from_utf8(parsed.text().to_vec()).map_err(|_| Break::NotACheckpoint)?;
        Ok(Self {
            origin: checkpoint.origin().to_owned(),
            size: checkpoint.size(),
            root: *checkpoint.hash(),
            body,
            note,
        })
    }

    /// Returns whether two checkpoints say the same thing, whoever has signed each.
    pub fn is_of_same_tree(&self, other: &Self) -> bool {
        self.body == other.body
    }

    /// Returns whether one of the verifier keys belongs to this ledger and has signed the checkpoint.
    pub(crate) fn is_signed_by_one_of(&self, keys: &[String]) -> bool {
        let Ok(note) = Note::from_bytes(self.note.as_bytes()) else {
            return false;
        };
        for key in keys {
            let Ok(verifier) = StandardVerifier::new(key) else {
                continue;
            };
            if verifier.name() != self.origin {
                continue;
            }
            if note.verify(&VerifierList::new(vec![Box::new(verifier)])).is_ok() {
                return true;
            }
        }
        false
    }

    /// Returns whether `proof` shows that this tree begins with the older tree of the given size and root.
    pub(crate) fn extends(&self, old_size: u64, old_root: Hash, proof: &[String]) -> bool {
        if old_size == 0 {
            return proof.is_empty() && old_root == EMPTY_HASH && (self.size > 0 || self.root == EMPTY_HASH);
        }
        let Ok(hashes) = parse_hashes(proof) else {
            return false;
        };
        check_tree(&hashes, self.size, self.root, old_size, old_root).is_ok()
    }

    /// Returns whether `proof` shows that this tree has `leaf` at `index`.
    pub(crate) fn includes(&self, index: u64, leaf: Hash, proof: &[String]) -> bool {
        let Ok(hashes) = parse_hashes(proof) else {
            return false;
        };
        check_record(&hashes, self.size, self.root, index, leaf).is_ok()
    }

    /// Adds to the note the first eight of `lines` that have the form of a signature. They are not verified.
    #[must_use]
    pub fn with_signatures(mut self, lines: &str) -> Self {
        let signatures = lines.lines().filter(|line| Signature::from_bytes(line.as_bytes()).is_ok());
        for line in signatures.take(MAX_ADDED_SIGNATURES) {
            self.note.push_str(line);
            self.note.push('\n');
        }
        self
    }

    /// Returns the time at which `witness` cosigned this checkpoint, or `None` if it has no valid cosignature here.
    pub fn cosigned_by(&self, witness: &WitnessKey) -> Option<Timestamp> {
        for line in self.note.lines() {
            let Ok(signature) = Signature::from_bytes(line.as_bytes()) else {
                continue;
            };
            if signature.name() != witness.name || signature.id() != witness.id() {
                continue;
            }
            if let Some(time) = self.verify_cosignature(witness, signature.signature()) {
                return Some(time);
            }
        }
        None
    }

    /// Returns the time that a cosignature gives, if the cosignature is valid.
    fn verify_cosignature(&self, witness: &WitnessKey, cosignature: &[u8]) -> Option<Timestamp> {
        let (time, signature) = cosignature.split_first_chunk()?;
        let time = i64::from_be_bytes(*time);
        let signature = ed25519_dalek::Signature::from_slice(signature).ok()?;
        if witness.key.verify_strict(self.cosigned_text(time).as_bytes(), &signature).is_err() {
            return None;
        }
        Timestamp::from_second(time).ok()
    }

    /// Returns the signature line that a witness adds to this checkpoint. `time` is in seconds since 1970.
    pub(crate) fn cosignature(&self, name: &str, secret: &SigningKey, time: i64) -> String {
        let id = WitnessKey::of(name, secret).id();
        let signature = secret.sign(self.cosigned_text(time).as_bytes());
        let bytes = [&id.to_be_bytes()[..], &time.to_be_bytes(), &signature.to_bytes()].concat();
        format!("— {name} {}\n", BASE64_STANDARD.encode(bytes))
    }

    fn cosigned_text(&self, time: i64) -> String {
        format!("cosignature/v1\ntime {time}\n{}", self.body)
    }
}

fn parse_hashes(proof: &[String]) -> Result<Vec<Hash>, tlog_tiles::Error> {
    proof.iter().map(|hash| Hash::parse_hash(hash)).collect()
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.note)
    }
}

impl WitnessKey {
    /// Returns the public key of the witness that has this name and secret key.
    pub(crate) fn of(name: &str, secret: &SigningKey) -> Self {
        Self { name: name.to_owned(), key: secret.verifying_key() }
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('+')?;
        let (_id, encoded) = rest.split_once('+')?;
        let typed = BASE64_STANDARD.decode(encoded).ok()?;
        let key = Self { name: name.to_owned(), key: typed.get(1..)?.try_into().ok()? };
        // Writing the key out again checks its id and its algorithm.
        if key.to_string() != text {
            return None;
        }
        Some(key)
    }

    /// Returns the key's bytes, after the byte that names its algorithm.
    fn typed(&self) -> Vec<u8> {
        [&[COSIGNATURE_ALGORITHM], self.key.as_bytes().as_slice()].concat()
    }

    fn id(&self) -> u32 {
        signed_note::key_id(&self.name, &self.typed())
    }
}

impl std::str::FromStr for WitnessKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text.trim()).ok_or("that is not a witness's key; `aforge witness key` prints one")
    }
}

impl fmt::Display for WitnessKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{:08x}+{}", self.name, self.id(), BASE64_STANDARD.encode(self.typed()))
    }
}

/// Checks the form of a ledger's public key that a person gave, and returns the key without surrounding space.
pub fn ledger_key(text: &str) -> Result<String, &'static str> {
    let key = text.trim();
    if StandardVerifier::new(key).is_err() {
        return Err("that is not a ledger's public key; `aforge vault key` prints one");
    }
    Ok(key.to_owned())
}
