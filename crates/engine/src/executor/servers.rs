//! MCP servers: one that runs in the sandbox with its streams held by aforge, and one call to any server.

use std::time::Instant;

use aforge_core::{Ending, Network, Outcome, Output};

use super::{ExecError, Executor, RunReport};
use crate::Authorized;
use aforge_snapshot::{OpenRecord, Purpose, Store};

/// A call that has passed the gate and whose snapshot is taken, so that it may be sent.
#[must_use]
pub struct OpenCall {
    authorized: Authorized,
    record: Option<(Store, OpenRecord)>,
    ran: RunReport,
    started: Instant,
}

impl OpenCall {
    pub fn run(&self) -> &str {
        self.authorized.run()
    }

    pub fn network(&self) -> &Network {
        &self.authorized.rights().network
    }
}

impl Executor<'_> {
    /// If there can be no snapshot, the call must not be sent, and its outcome comes back instead.
    pub(crate) fn open_call(&self, authorized: Authorized) -> Result<OpenCall, Box<RunReport>> {
        let mut ran = RunReport::default();
        let project = self.host_env.project.as_ref().filter(|_| authorized.needs_snapshot());
        let record = project.map(|project| {
            let mut store = self.recovered_store(project, &mut ran)?;
            let (unguarded, session) = (&authorized.rights().unguarded, authorized.action().session.as_deref());
            let purpose = Purpose { unguarded, session, outside: &authorized.preview().outside, ..Purpose::default() };
            let open = store.begin(authorized.run(), &purpose, self.retention, &self.watcher())?;
            project.hooks_folder();
            Ok((store, open))
        });
        match record.transpose() {
            Ok(record) => Ok(OpenCall { authorized, record, ran, started: Instant::now() }),
            Err(error) => {
                ran.note_failure(Err(ExecError::Snapshot(error)));
                Err(Box::new(ran))
            }
        }
    }

    pub(crate) fn close_call(&self, call: OpenCall, ending: Ending, reply: Option<Output>) -> RunReport {
        let OpenCall { record, mut ran, started, .. } = call;
        let milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        ran.take_in((Outcome { milliseconds, stdout: reply, ..Outcome::new(ending) }, Default::default()));
        if let Some((project, (mut store, open))) = self.host_env.project.as_ref().zip(record) {
            let closed = self.close(&mut store, &open.record, project, &mut ran).map_err(ExecError::Afterwards);
            let counted = closed.map(|changes| ran.note_changes(&changes));
            ran.note_failure(counted);
            // What cannot be collected now is collected later, and `aforge gc` says why.
            let _ = self.snapshots.collect_if_due(&store);
        }
        ran
    }
}
