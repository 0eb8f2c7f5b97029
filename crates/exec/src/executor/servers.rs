//! MCP servers: one that runs in the sandbox with its streams held by aforge, and one call to any server.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::OnceLock;
use std::time::Instant;

use aforge_core::{Ending, Network, Outcome, Output, Rights, Tier};

use super::{Executor, Failure, Ran};
use crate::snapshot::{OpenRecord, Purpose};
use crate::{Cleared, Loans, Store};

/// The server's side of its connection to aforge.
pub struct Connection {
    pub(crate) input: PipeReader,
    pub(crate) output: PipeWriter,
    pub(crate) given: Given,
    pub loans: Loans,
    /// What the server was started with.
    pub granted: OnceLock<(Rights, Tier)>,
}

/// What a server is started with that is in no receipt, since it may be secret.
#[derive(Clone, Default)]
pub struct Given {
    pub variables: Vec<(String, String)>,
    /// Arguments as the action has them, each with the variables in it replaced.
    pub secret_words: BTreeMap<String, String>,
}

impl Connection {
    /// Also returns aforge's side.
    pub fn new(given: Given) -> io::Result<(Self, PipeReader, PipeWriter)> {
        let ((input, requests), (replies, output)) = (io::pipe()?, io::pipe()?);
        Ok((Self { input, output, given, loans: Loans::default(), granted: OnceLock::new() }, replies, requests))
    }
}

/// A call that has passed the gate and whose snapshot is taken, so that it may be sent.
#[must_use]
pub struct OpenCall {
    cleared: Cleared,
    record: Option<(Store, OpenRecord)>,
    ran: Ran,
    started: Instant,
}

impl OpenCall {
    pub fn run(&self) -> &str {
        self.cleared.run()
    }

    pub fn network(&self) -> &Network {
        &self.cleared.rights().network
    }
}

impl Executor<'_> {
    /// If there can be no snapshot, the call must not be sent, and its outcome comes back instead.
    pub fn open_call(&self, cleared: Cleared) -> Result<OpenCall, Box<Ran>> {
        let mut ran = Ran::default();
        let project = self.site.project.as_ref().filter(|_| cleared.needs_snapshot());
        let record = project.map(|project| {
            let mut store = self.recovered_store(project, &mut ran)?;
            let (unguarded, session) = (&cleared.rights().unguarded, cleared.action().session.as_deref());
            let purpose = Purpose { unguarded, session, outside: &cleared.preview().outside, ..Purpose::default() };
            let open = store.begin(cleared.run(), &purpose, self.retention, &self.watcher())?;
            project.hooks_folder();
            Ok((store, open))
        });
        match record.transpose() {
            Ok(record) => Ok(OpenCall { cleared, record, ran, started: Instant::now() }),
            Err(error) => {
                ran.note_failure(Err(Failure::Snapshot(error)));
                Err(Box::new(ran))
            }
        }
    }

    pub fn close_call(&self, call: OpenCall, ending: Ending, reply: Option<Output>) -> Ran {
        let OpenCall { record, mut ran, started, .. } = call;
        let milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        ran.take_in((Outcome { milliseconds, stdout: reply, ..Outcome::new(ending) }, Default::default()));
        if let Some((project, (mut store, open))) = self.site.project.as_ref().zip(record) {
            let closed = self.close(&mut store, &open.record, project, &mut ran).map_err(Failure::Afterwards);
            let counted = closed.map(|changes| ran.note_changes(&changes));
            ran.note_failure(counted);
            // What cannot be collected now is collected later, and `aforge gc` says why.
            let _ = self.snapshots.collect_if_due(&store);
        }
        ran
    }
}
