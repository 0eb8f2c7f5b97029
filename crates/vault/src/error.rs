//! The ways in which the vault can fail.

use std::path::{Path, PathBuf};

use aforge_core::EncodeError;

/// A failure to read or write the vault. Each message says what to do next.
#[derive(Debug, thiserror::Error)]
pub enum VaultError {
    #[error("cannot use {path}: {source}; check that it is writable and that the disk has room")]
    Open { path: PathBuf, source: rusqlite::Error },
    #[error("{path} has format {found}, which is newer than this aforge reads; upgrade aforge")]
    Newer { path: PathBuf, found: u32 },
    #[error("the vault cannot be read or written: {0}; check that it is writable and that the disk has room")]
    Store(#[from] rusqlite::Error),
    #[error("AFORGE_DATABASE_URL cannot be used: {0}; it is such as postgres://USER:PASSWORD@HOST/DATABASE")]
    Address(String),
    /// No connection to the database could be had. Nothing was sent, so it is safe to try again.
    #[error("cannot reach the vault's database: {0}; check it, and AFORGE_DATABASE_URL")]
    Unreachable(String),
    /// The team's server did not answer. It may have carried out the request.
    #[error("the team's server cannot be reached ({0}); nothing runs until it can")]
    TeamUnreachable(String),
    #[error("the team's server refused: {0}")]
    Team(String),
    /// A member asked the team's server for something that is not the member's to do.
    #[error("{0}")]
    NotAMembers(String),
    #[error("this machine has joined a team, whose server has the ledger; run this there")]
    OnTheServer,
    /// The connection to the database broke. The database may have carried out what was sent.
    #[error("the connection to the vault's database was lost: {0}")]
    Lost(String),
    #[error("the vault's database failed: {0}")]
    Postgres(String),
    #[error(
        "the vault's tables could not be made or upgraded ({0}); run `aforge vault setup --role ROLE` as the database's owner"
    )]
    NotSetUp(Box<Self>),
    #[error("the database is empty, and {} has a ledger with the same key; run `aforge vault migrate`, or use another AFORGE_HOME", .0.display())]
    NotMoved(PathBuf),
    #[error(
        "the ledger had {had} entries, and the newest were lost, as when vault.db is copied without vault.db-wal; restore both from a backup, and then, or to accept the loss, remove {}",
        note.display()
    )]
    Shortened { had: i64, note: PathBuf },
    #[error("this machine's vault has moved to PostgreSQL; set AFORGE_DATABASE_URL")]
    Moved,
    #[error("the database already holds another ledger; name an empty one in AFORGE_DATABASE_URL")]
    OtherLedger,
    #[error("the vault has a row missing, or one that aforge did not write; run `aforge vault verify`")]
    Malformed,
    #[error("the record could not be synced to the disk: {0}; check the disk")]
    Sync(std::io::Error),
    #[error("the vault holds a record that cannot be read: {0}; run `aforge vault verify`")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error("the system gave no random bytes for an id: {0}")]
    Random(#[from] getrandom::Error),
    #[error("could not sign with the vault's key: {0}")]
    Sign(String),
    #[error("the ledger's tree cannot be read ({0}); run `aforge vault verify`")]
    Tree(#[from] tlog_tiles::Error),
    #[error("cannot use the key {}: {source}; check that its folder is writable", path.display())]
    KeyFile { path: PathBuf, source: std::io::Error },
    #[error("{} is not a key that this aforge reads; restore it from a backup, or upgrade aforge", .0.display())]
    Key(PathBuf),
    #[error("{} did not sign the ledger's last entry; copy that key from a backup or from a server that shares this vault, or move vault.db* aside to start a new ledger", .0.display())]
    OtherKey(PathBuf),
}

impl VaultError {
    /// Returns whether the error is transient: a database or a server is away, and may come back.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Lost(_) | Self::TeamUnreachable(_))
    }

    /// Returns a function for `map_err` that blames an I/O error on the key file at `path`.
    pub(crate) fn key_file(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::KeyFile { path: path.to_owned(), source }
    }
}
