//! A signed checkpoint, and the cosignatures of C2SP witnesses on it.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use jiff::Timestamp;
use signed_note::{Note, Signature, StandardVerifier, Verifier, VerifierList};
use tlog_tiles::{Checkpoint, EMPTY_HASH, Hash, check_record, check_tree};

use crate::Break;

const COSIGNATURE_ALGORITHM: u8 = 4;
/// The arithmetic of proofs needs some room below 2⁶⁴.
const MAX_TREE_BYTES: u64 = 1 << 62;

#[derive(Debug, Clone)]
pub struct Head {
    pub origin: String,
    pub size: u64,
    pub(crate) root: Hash,
    /// What is signed, and then the whole note.
    body: String,
    note: String,
}

/// A witness's public key.
#[derive(Debug, Clone)]
pub struct WitnessKey {
    pub name: String,
    key: VerifyingKey,
}

impl Head {
    /// A note that passed through an editor or a mail keeps its meaning but not its line endings.
    pub fn parse(text: &str) -> Result<Self, Break> {
        let note: String = text.trim().lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
        let body = Note::from_bytes(note.as_bytes()).map_err(|_| Break::NotACheckpoint)?.text().to_vec();
        let checkpoint = Checkpoint::from_bytes(&body).ok().filter(|checkpoint| checkpoint.size() < MAX_TREE_BYTES);
        let (checkpoint, body) = checkpoint.zip(String::from_utf8(body).ok()).ok_or(Break::NotACheckpoint)?;
        Ok(Self {
            origin: checkpoint.origin().to_owned(),
            size: checkpoint.size(),
            root: *checkpoint.hash(),
            body,
            note,
        })
    }

    /// Whoever has signed each.
    pub fn is_of_same_tree(&self, other: &Self) -> bool {
        self.body == other.body
    }

    pub(crate) fn is_signed_by_one_of(&self, keys: &[String]) -> bool {
        let Ok(note) = Note::from_bytes(self.note.as_bytes()) else { return false };
        let keys = keys.iter().filter_map(|key| StandardVerifier::new(key).ok());
        keys.filter(|key| key.name() == self.origin)
            .any(|key| note.verify(&VerifierList::new(vec![Box::new(key)])).is_ok())
    }

    /// Whether the hashes show that this tree begins with the older one.
    pub(crate) fn extends(&self, (size, root): (u64, Hash), proof: &[String]) -> bool {
        match size {
            0 => proof.is_empty() && root == EMPTY_HASH && (self.size > 0 || self.root == EMPTY_HASH),
            _ => hashes(proof).and_then(|proof| check_tree(&proof, self.size, self.root, size, root)).is_ok(),
        }
    }

    pub(crate) fn includes(&self, (index, leaf): (u64, Hash), proof: &[String]) -> bool {
        hashes(proof).and_then(|proof| check_record(&proof, self.size, self.root, index, leaf)).is_ok()
    }

    /// Adds those of the lines that are signatures.
    #[must_use]
    pub fn with_signatures(mut self, lines: &str) -> Self {
        let signatures = lines.lines().filter(|line| Signature::from_bytes(line.as_bytes()).is_ok());
        self.note.extend(signatures.take(8).flat_map(|line| [line, "\n"]));
        self
    }

    /// When the witness vouched for this checkpoint, if it did.
    pub fn cosigned_by(&self, witness: &WitnessKey) -> Option<Timestamp> {
        let signatures = self.note.lines().filter_map(|line| Signature::from_bytes(line.as_bytes()).ok());
        signatures.filter(|line| line.name() == witness.name && line.id() == witness.id()).find_map(|line| {
            let (time, signature) = line.signature().split_first_chunk()?;
            let (time, signature) = (i64::from_be_bytes(*time), signature.try_into().ok()?);
            witness.key.verify_strict(self.cosigned_text(time).as_bytes(), &signature).ok()?;
            Timestamp::from_second(time).ok()
        })
    }

    /// The line that a witness adds.
    pub(crate) fn cosignature(&self, name: &str, secret: &SigningKey, time: i64) -> String {
        let (id, signature) = (WitnessKey::of(name, secret).id(), secret.sign(self.cosigned_text(time).as_bytes()));
        let bytes = [&id.to_be_bytes()[..], &time.to_be_bytes(), &signature.to_bytes()].concat();
        format!("— {name} {}\n", BASE64_STANDARD.encode(bytes))
    }

    fn cosigned_text(&self, time: i64) -> String {
        format!("cosignature/v1\ntime {time}\n{}", self.body)
    }
}

fn hashes(proof: &[String]) -> Result<Vec<Hash>, tlog_tiles::Error> {
    proof.iter().map(|hash| Hash::parse_hash(hash)).collect()
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.note)
    }
}

impl WitnessKey {
    pub(crate) fn of(name: &str, secret: &SigningKey) -> Self {
        Self { name: name.to_owned(), key: secret.verifying_key() }
    }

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
        let parse = || {
            let (name, rest) = text.trim().split_once('+')?;
            let typed = BASE64_STANDARD.decode(rest.split_once('+')?.1).ok()?;
            let key = Self { name: name.to_owned(), key: typed.get(1..)?.try_into().ok()? };
            (key.to_string() == text.trim()).then_some(key)
        };
        parse().ok_or("that is not a witness's key; `aforge witness key` prints one")
    }
}

impl fmt::Display for WitnessKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{:08x}+{}", self.name, self.id(), BASE64_STANDARD.encode(self.typed()))
    }
}

/// Checks a ledger's public key as a person gave it.
pub fn ledger_key(text: &str) -> Result<String, &'static str> {
    let key = StandardVerifier::new(text.trim()).map(|_| text.trim().to_owned());
    key.or(Err("that is not a ledger's public key; `aforge vault key` prints one"))
}
