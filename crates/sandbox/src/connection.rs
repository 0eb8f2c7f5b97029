//! Holds the standard streams of a command that aforge itself talks to, such as an MCP server.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::OnceLock;

use aforge_core::{Rights, Tier};

use crate::TemporaryHosts;

/// Holds a server's side of its connection to aforge.
pub struct Connection {
    /// The server reads aforge's requests from this pipe, as its standard input.
    pub(crate) input: PipeReader,
    /// The server writes its replies to this pipe, as its standard output.
    pub(crate) output: PipeWriter,
    /// The server is started with these secrets.
    pub given: SecretEnv,
    /// The server may reach these hosts for the length of a call.
    pub temporary_hosts: TemporaryHosts,
    /// The server's rights and tier are stored here when it starts.
    pub granted: OnceLock<(Rights, Tier)>,
}

/// Holds the values that a server is started with and that stay out of every receipt, since they may be secret.
#[derive(Clone, Default)]
pub struct SecretEnv {
    pub variables: Vec<(String, String)>,
    /// Maps an argument as the action has it to the same argument with its variables expanded.
    pub secret_words: BTreeMap<String, String>,
}

impl Connection {
    /// Returns the server's side, then the pipe from which aforge reads replies, then the pipe to which it writes
    /// requests.
    pub fn new(given: SecretEnv) -> io::Result<(Self, PipeReader, PipeWriter)> {
        let (input, requests) = io::pipe()?;
        let (replies, output) = io::pipe()?;
        let temporary_hosts = TemporaryHosts::default();
        let connection = Self { input, output, given, temporary_hosts, granted: OnceLock::new() };
        Ok((connection, replies, requests))
    }
}
