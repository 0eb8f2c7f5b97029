//! What each running server says of itself, so that those which share a vault can be compared.
//!
//! A server's row is among those of the channels, which likewise hold one piece of JSON under a name.

use std::path::PathBuf;

use aforge_core::Digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Vault, VaultError, Writer, cells};

/// One server's last word.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ServerReport {
    pub id: String,
    pub folder: PathBuf,
    /// These are the digests of the program that is running and of the policy that is in force.
    pub binary: Digest,
    pub policy: Digest,
    pub time: Timestamp,
}

impl Writer<'_> {
    /// Stores a server's report in place of its last one.
    pub fn report_server(&self, report: &ServerReport) -> Result<(), VaultError> {
        let sql = "INSERT INTO channels VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET progress = ?2";
        self.database.execute(sql, cells![&row_of(&report.id), &serde_json::to_string(report)?])
    }

    /// Forgets a server that has stopped.
    pub fn forget_server(&self, id: &str) -> Result<(), VaultError> {
        self.database.execute("DELETE FROM channels WHERE id = ?1", cells![&row_of(id)])
    }
}

impl Vault {
    /// Returns the last report of each server, however old it is.
    pub fn server_reports(&self) -> Result<Vec<ServerReport>, VaultError> {
        self.database.rows("SELECT progress FROM channels WHERE id LIKE 'server %' ORDER BY id", &[], |row| row.json(0))
    }
}

fn row_of(id: &str) -> String {
    format!("server {id}")
}
