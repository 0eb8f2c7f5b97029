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

pub struct Witness {
    connection: Connection,
    secret: SigningKey,
    /// The public keys of the ledgers that it watches.
    logs: Vec<String>,
}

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
    /// The request did not start from this size. Unless the ledger is shorter, it can ask again.
    #[error("{latest}")]
    OtherSize { latest: u64, offered: Box<Head> },
    #[error("{} with {} entries does not extend the {latest} that were cosigned", offered.origin, offered.size)]
    Fork { latest: u64, offered: Box<Head> },
    #[error(transparent)]
    Vault(#[from] VaultError),
}

impl Witness {
    pub fn open(folder: &Path, logs: Vec<String>) -> Result<Self, VaultError> {
        let connection = open_database(&folder.join("witness.db"), &[FORMAT])?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        Ok(Self { connection, secret: own_key(&folder.join("witness.key"))?, logs })
    }

    pub fn key(&self) -> WitnessKey {
        WitnessKey::of(&format!("aforge-witness/{}", fingerprint(&self.secret.verifying_key())), &self.secret)
    }

    /// With this witness's cosignature.
    pub fn latest(&self, origin: &str) -> Result<Option<Head>, VaultError> {
        latest(&self.connection, origin)
    }

    /// Answers the body of an `add-checkpoint` request. The checkpoint is on the disk before it is cosigned for anyone.
    pub fn add_checkpoint(&mut self, request: &[u8], now: Timestamp) -> Result<String, Unwitnessed> {
        let (old, proof, head) = parse_request(request).ok_or(Unwitnessed::Malformed)?;
        if !self.logs.iter().any(|key| key.split('+').next() == Some(&head.origin)) {
            return Err(Unwitnessed::UnknownLedger);
        } else if !head.is_signed_by_one_of(&self.logs) {
            return Err(Unwitnessed::UnknownSigner);
        } else if old > head.size {
            return Err(Unwitnessed::Malformed);
        }
        let cosignature = head.cosignature(&self.key().name, &self.secret, now.as_second());
        let lock =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(VaultError::from)?;
        let known = latest(&lock, &head.origin)?.map_or((0, EMPTY_HASH), |known| (known.size, known.root));
        if old != known.0 {
            return Err(Unwitnessed::OtherSize { latest: known.0, offered: head.into() });
        } else if !head.extends(known, &proof) {
            return Err(Unwitnessed::Fork { latest: known.0, offered: head.into() });
        }
        let row = (head.origin.clone(), head.with_signatures(&cosignature).to_string());
        let stored = lock.execute("INSERT OR REPLACE INTO latest VALUES (?1, ?2)", row).and_then(|_| lock.commit());
        Ok(stored.map(|()| cosignature).map_err(VaultError::from)?)
    }
}

fn latest(connection: &Connection, origin: &str) -> Result<Option<Head>, VaultError> {
    let sql = "SELECT checkpoint FROM latest WHERE origin = ?1";
    let note: Option<String> = connection.query_row(sql, [origin], |row| row.get(0)).optional()?;
    note.map(|note| Head::parse(&note).map_err(|cause| VaultError::Sign(cause.to_string()))).transpose()
}

fn parse_request(request: &[u8]) -> Option<(u64, Vec<String>, Head)> {
    let (front, note) = std::str::from_utf8(request).ok()?.split_once("\n\n")?;
    let mut lines = front.split('\n');
    let size = lines.next()?.strip_prefix("old ")?;
    let old = size.parse::<u64>().ok().filter(|old| old.to_string() == size)?;
    let proof: Vec<String> =
        lines.map(|line| Hash::parse_hash(line).ok().map(|_| line.to_owned())).collect::<Option<_>>()?;
    // Anyone may send a checkpoint again, so the signatures that are stored with it are bounded.
    let head = Head::parse(note).ok().filter(|_| note.lines().count() <= 64)?;
    (proof.len() <= MAX_HASHES).then_some((old, proof, head))
}
