//! Carries out an undo: puts back what is clean, and reports what is left.

use std::path::PathBuf;
use std::time::Instant;

use aforge_core::{Ending, Outcome};
use aforge_databases::WholePlan;
use aforge_sandbox::CapturedOutput;
use aforge_snapshot::{Kind, Left, Purpose, Selection};

use super::{ExecError, Executor, RunReport};
use crate::gate::GatePass;

impl Executor<'_> {
    /// Undoes the record `run`, or only its changes beneath `paths`. The status is 1 if anything had to be left.
    pub(super) fn undo(
        &self,
        pass: &GatePass,
        run: &str,
        force: bool,
        paths: &[String],
        report: &mut RunReport,
    ) -> Result<(), ExecError> {
        let started = Instant::now();
        if pass.project().map(PathBuf::as_path) != self.context.project() {
            return Err(ExecError::NoProject);
        }
        let store = self.recovered_store(None, report)?;
        let record = store.find(run)?;
        let paths: Vec<PathBuf> = paths.iter().map(PathBuf::from).collect();
        let watcher = self.watcher();
        let databases = self.context.databases(&watcher);
        let WholePlan { files: mut plan, databases: mut steps } =
            databases.plan_undo(&store, &record, Selection { paths: &paths, force })?;
        let purpose = Purpose {
            kind: Kind::Reversal,
            is_watched: true,
            undoes: Some(run),
            outside: &record.outside,
            session: pass.action().session.as_deref(),
            ..Purpose::default()
        };
        let mut restored = Vec::new();
        let changes = self.reverse(store.reopen()?, pass.run(), &purpose, |recorder| {
            for step in &mut steps {
                match databases.restore(recorder, step)? {
                    Some(reason) => plan.left.push(Left { path: step.database.to_string().into(), reason }),
                    None => restored.push(self.context.database_name(&step.database)),
                }
            }
            recorder.restore(&plan)
        })?;
        if !plan.is_partial && !plan.left.iter().any(|left| left.reason.is_passing()) {
            store.mark_undone(run)?;
        }
        let falls_short = plan.left.iter().any(|left| left.reason.is_failure());
        report.set_outcome(Outcome::new(Ending::Exited(falls_short.into())), CapturedOutput::default());
        report.note_changes(&changes);
        report.outcome.databases = restored;
        report.keeps_remote_refs = plan.keeps_remote_refs;
        report.left = plan.left;
        report.outcome.milliseconds = started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        Ok(())
    }
}
