//! A C2SP witness: it remembers the last checkpoint of each ledger, and cosigns only one that extends it.

use std::path::Path;

use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use tlog_tiles::{EMPTY_HASH, Hash};

use crate::entry::fingerprint;
use crate::{Head, VaultError, WitnessKey, open_database, own_key};

const FORMAT: &str = "CREATE TABLE latest (origin TEXT PRIMARY KEY, checkpoint TEXT NOT NULL);";
const MAX_HASHES: usize = 63;

/// Anyone may send a checkpoint again, so the number of signatures that are stored with it is bounded.
const MAX_NOTE_LINES: usize = 64;

/// A witness, with its key and its database of the last checkpoint that it cosigned for each ledger.
pub struct Witness {
    connection: Connection,
    secret: SigningKey,
    /// The public keys of the ledgers that it watches.
    logs: Vec<String>,
}

/// The parsed body of an `add-checkpoint` request.
struct AddCheckpoint {
    /// The size of the last checkpoint that the sender believes this witness to have.
    old_size: u64,
    proof: Vec<String>,
    head: Head,
}

/// The reason why a witness did not cosign a checkpoint.
#[derive(Debug, thiserror::Error)]
pub enum Unwitnessed {
    #[error("the request is not an `old` line, at most 63 hashes, an empty line and a checkpoint at least that large")]
    Malformed,
    #[error("this witness does not watch that ledger; start it with --log and the ledger's key")]
    UnknownLedger,
    #[error(
        "no key that this witness knows has signed the checkpoint; after a rotation, give it the new key with --log"
    )]
    UnknownSigner,
    /// The request did not start from `latest`, the size that was last cosigned. Unless the ledger is shorter than
    /// that, the sender can ask again.
    #[error("{latest}")]
    OtherSize { latest: u64, offered: Box<Head> },
    #[error("{} with {} entries does not extend the {latest} that were cosigned", offered.origin, offered.size)]
    Fork { latest: u64, offered: Box<Head> },
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Witness {
    /// Opens or creates a witness in `folder`. `logs` holds the public keys of the ledgers that it watches.
    pub fn open(folder: &Path, logs: Vec<String>) -> Result<Self, VaultError> {
        let connection = open_database(&folder.join("witness.db"), &[FORMAT])?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        Ok(Self { connection, secret: own_key(&folder.join("witness.key"))?, logs })
    }

    /// Returns the public key that checks this witness's cosignatures.
    pub fn key(&self) -> WitnessKey {
        WitnessKey::of(&format!("aforge-witness/{}", fingerprint(&self.secret.verifying_key())), &self.secret)
    }

    /// Returns the last checkpoint that was cosigned for the ledger `origin`, with this witness's cosignature.
    pub fn latest(&self, origin: &str) -> Result<Option<Head>, VaultError> {
        latest(&self.connection, origin)
    }

    /// Answers the body of an `add-checkpoint` request. The checkpoint is on the disk before it is cosigned for anyone.
    pub fn add_checkpoint(&mut self, request: &[u8], now: Timestamp) -> Result<String, Unwitnessed> {
        let AddCheckpoint { old_size, proof, head } = parse_request(request).ok_or(Unwitnessed::Malformed)?;
        if !self.logs.iter().any(|key| key.split('+').next() == Some(&head.origin)) {
            return Err(Unwitnessed::UnknownLedger);
        }
        if !head.is_signed_by_one_of(&self.logs) {
            return Err(Unwitnessed::UnknownSigner);
        }
        if old_size > head.size {
            return Err(Unwitnessed::Malformed);
        }
        let cosignature = head.cosignature(&self.key().name, &self.secret, now.as_second());
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(VaultError::from)?;
        let known = latest(&transaction, &head.origin)?;
        let known_size = known.as_ref().map_or(0, |known| known.size);
        let known_root = known.as_ref().map_or(EMPTY_HASH, |known| known.root);
        if old_size != known_size {
            return Err(Unwitnessed::OtherSize { latest: known_size, offered: head.into() });
        }
        if !head.extends(known_size, known_root, &proof) {
            return Err(Unwitnessed::Fork { latest: known_size, offered: head.into() });
        }
        let origin = head.origin.clone();
        let note = head.with_signatures(&cosignature).to_string();
        transaction
            .execute("INSERT OR REPLACE INTO latest VALUES (?1, ?2)", [origin, note])
            .map_err(VaultError::from)?;
        transaction.commit().map_err(VaultError::from)?;
        Ok(cosignature)
    }
}

fn latest(connection: &Connection, origin: &str) -> Result<Option<Head>, VaultError> {
    let sql = "SELECT checkpoint FROM latest WHERE origin = ?1";
    let note: Option<String> = connection.query_row(sql, [origin], |row| row.get(0)).optional()?;
    let Some(note) = note else {
        return Ok(None);
    };
    let head = Head::parse(&note).map_err(|cause| VaultError::Sign(cause.to_string()))?;
    Ok(Some(head))
}

fn parse_request(request: &[u8]) -> Option<AddCheckpoint> {
    let (header, note) = std::str::from_utf8(request).ok()?.split_once("\n\n")?;
    let mut lines = header.split('\n');
    let size_text = lines.next()?.strip_prefix("old ")?;
    let old_size: u64 = size_text.parse().ok()?;
    // A sign or a leading zero is not allowed.
    if old_size.to_string() != size_text {
        return None;
    }
    let mut proof = Vec::new();
    for line in lines {
        if Hash::parse_hash(line).is_err() {
            return None;
        }
        proof.push(line.to_owned());
    }
    if proof.len() > MAX_HASHES || note.lines().count() > MAX_NOTE_LINES {
        return None;
    }
    let head = Head::parse(note).ok()?;
    Some(AddCheckpoint { old_size, proof, head })
}
