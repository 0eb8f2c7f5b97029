//! Watches over what a command left running. It keeps the command's sandbox, limits and proxy.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use aforge_sandbox::{Signals, Supervised};
use aforge_snapshot::{OpenRecord, Store};

use super::{ExecError, Executor, RunReport};
use crate::guard;

const GUARDING_INTERVAL: Duration = Duration::from_millis(500);

/// The processes that a command left running, with their log. They are stopped if this is dropped.
pub struct LiveJob {
    supervised: Supervised,
    log: File,
    record: Option<(Store, OpenRecord)>,
}

impl LiveJob {
    pub(super) fn new(mut supervised: Supervised, record: Option<(Store, OpenRecord)>) -> io::Result<Self> {
        let log = supervised.entry.jobs.new_log(&supervised.entry.job.id)?;
        supervised.redirect(&log)?;
        supervised.entry.publish()?;
        Ok(Self { supervised, log, record })
    }
}

impl Executor<'_> {
    /// Watches a job to its end. Calls `record` when the job's last process has gone, and before others can see that it
    /// has.
    pub(crate) fn keep<T>(&self, mut job: LiveJob, record: impl FnOnce(RunReport) -> T) -> T {
        let mut report = RunReport::unfinished();
        let signals = Signals::hold(self.streams);
        let result = match &signals {
            Ok(signals) => self.watch_job(&mut job, signals, &mut report),
            Err(error) => Err(io::Error::from(error.kind()).into()),
        };
        report.note_failure(result);
        record(report)
    }

    fn watch_job(&self, job: &mut LiveJob, signals: &Signals, report: &mut RunReport) -> Result<(), ExecError> {
        let LiveJob { supervised, log, record } = job;
        let mut guarded = self.host_env.project.as_ref().zip(record.as_mut());
        let mut last_check = Instant::now();
        let mut last_fingerprint = None;
        // A job can last all day, which is too long to leave a planted hook in place.
        let watched = supervised.watch(signals, self.halt, &mut || {
            let Some((project, (store, open))) = guarded.as_mut() else {
                return;
            };
            if last_check.elapsed() <= GUARDING_INTERVAL {
                return;
            }
            let fingerprint = Some(guard::fingerprint(project));
            if fingerprint != last_fingerprint
                && let Ok(None) = self.guard(store, &open.record, project, false, report)
                && let Some(id) = report.guard_records.pop()
            {
                // The job's receipt names the files too.
                let _ = writeln!(log, "aforge: put back: a guarded file changed; `aforge undo {id}` keeps the change");
            }
            last_check = Instant::now();
            last_fingerprint = fingerprint;
        });
        let watched = watched.map(|(outcome, captured)| report.set_outcome(outcome, captured));
        if let Some((project, (store, open))) = guarded {
            let changes = self.close(store, &open.record, project, report).map_err(ExecError::Afterwards)?;
            report.note_changes(&changes);
        }
        Ok(watched?)
    }
}
