//! The standard streams of a command that aforge itself talks to, such as an MCP server.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::OnceLock;

use aforge_core::{Rights, Tier};

use crate::TemporaryHosts;

/// The server's side of its connection to aforge.
pub struct Connection {
    pub(crate) input: PipeReader,
    pub(crate) output: PipeWriter,
    pub given: SecretEnv,
    pub temporary_hosts: TemporaryHosts,
    /// What the server was started with.
    pub granted: OnceLock<(Rights, Tier)>,
}

/// What a server is started with that is in no receipt, since it may be secret.
#[derive(Clone, Default)]
pub struct SecretEnv {
    pub variables: Vec<(String, String)>,
    /// Arguments as the action has them, each with the variables in it replaced.
    pub secret_words: BTreeMap<String, String>,
}

impl Connection {
    /// Also returns aforge's side.
    pub fn new(given: SecretEnv) -> io::Result<(Self, PipeReader, PipeWriter)> {
        let ((input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        Ok((
            Self { input, output, given, temporary_hosts: TemporaryHosts::default(), granted: OnceLock::new() },
            replies,
            requests,
        ))
    }
}
