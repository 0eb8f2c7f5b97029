//! Watches over what a command left running. It keeps the command's sandbox, limits and proxy.

use std::fs::File;
use std::io::{self, Write};

use aforge_sandbox::{Signals, Supervised};

use super::journal::{Recording, RunJournal};
use super::{ExecError, Executor, RunReport};

const MAX_REFUSALS_TOLD: usize = 3;

/// The processes that a command left running, with their log. They are stopped if this is dropped.
pub struct LiveJob {
    supervised: Supervised,
    log: File,
    recording: Box<Recording>,
}

impl LiveJob {
    pub(super) fn new(mut supervised: Supervised, recording: Recording) -> io::Result<Self> {
        let log = supervised.entry.jobs.new_log(&supervised.entry.job.id)?;
        supervised.redirect(&log)?;
        supervised.entry.publish()?;
        Ok(Self { supervised, log, recording: recording.into() })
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
        let LiveJob { supervised, log, recording } = job;
        let mut journal = RunJournal::new(self, recording, signals, report, None).guarding(log);
        let watched = supervised.watch(signals, self.halt, &mut journal);
        drop(journal);
        let watched = watched.map(|(outcome, captured)| report.set_outcome(outcome, captured));
        for write in report.captured.refused_writes.iter().rev().take(MAX_REFUSALS_TOLD) {
            let path = write.path.to_string_lossy();
            let next = "if the job needs that, run it without `&`, and it gets a ticket";
            // The job has ended all the same.
            let _ = writeln!(log, "aforge: refused: a write to {}; {next}", path.escape_debug());
        }
        let finished = self.finish_databases(recording, report);
        if let Some(recorder) = &mut recording.recorder {
            let changes = self.close(recorder, false, report).map_err(ExecError::Afterwards)?;
            report.note_changes(&changes);
        }
        finished.map_err(ExecError::Afterwards)?;
        Ok(watched?)
    }
}
