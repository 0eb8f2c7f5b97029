//! Finds the run that `undo` or `diff` means.

use std::path::{Path, PathBuf};

use aforge_core::{Event, Operation};
use aforge_inspect::Project;
use aforge_snapshot::{Node, Record, SnapshotError, Store, UndoPlan};

use crate::{Engine, EngineError, ProjectContext, RunOptions, RunReport};

/// An earlier run or session, opened so that it can be shown or undone.
pub struct PastRun {
    /// The context at the root of the project that the run changed. That folder may be gone.
    pub context: ProjectContext,
    /// The project's snapshot store.
    pub store: Store,
    /// The run's record in the store.
    pub record: Record,
    /// The command that ran, or the name of the session.
    pub command: String,
    /// The result of closing the records of runs that were killed.
    pub recovered: RunReport,
}

/// What the ledger says about a run.
struct RecordedRun {
    id: String,
    project: Option<PathBuf>,
    command: String,
}

impl PastRun {
    /// Returns the files that the undo would change and that the run did not name. They may hold somebody else's edit.
    pub fn unnamed_among(&self, plan: &UndoPlan) -> Vec<String> {
        let mut unnamed = Vec::new();
        for step in &plan.steps {
            let is_folder = step.before.iter().chain(&step.after).all(Node::is_folder);
            if is_folder || step.is_in_git() || self.record.is_outside(&step.path) {
                continue;
            }
            if !self.record.names(&step.path) {
                unnamed.push(self.context.relative(&step.path));
            }
        }
        unnamed
    }

    /// Says whether the undo would change something that only a person may change.
    pub fn touches_guarded(&self, plan: &UndoPlan) -> bool {
        let needs_person = |path: &Path| self.context.guards(path) || self.record.is_outside(path);
        self.record.id.contains("-guard") || plan.steps.iter().any(|step| needs_person(&step.path))
    }
}

impl Engine {
    /// Opens the run whose id starts with `id`. With no id, opens the last run in the project around `cwd` that changed
    /// files and has not been undone.
    pub fn past_run(&self, id: Option<&str>, cwd: &Path) -> Result<PastRun, EngineError> {
        let Some(id) = id else {
            return self.last_run(cwd);
        };
        let run = self.run_named(&id.trim().to_lowercase())?;
        let Some(root) = run.project else {
            return Err(SnapshotError::Missing(run.id).into());
        };
        let (context, store, recovered) = self.reopen(&root)?;
        let record = store.find(&run.id)?;
        Ok(PastRun { context, store, record, command: run.command, recovered })
    }

    fn last_run(&self, cwd: &Path) -> Result<PastRun, EngineError> {
        let root = self.nearest_snapshotted(cwd)?;
        let (context, store, recovered) = self.reopen(&root)?;
        let record = store.last_run()?.ok_or(EngineError::NothingToUndo)?;
        let command = self.run_named(&record.id)?.command;
        Ok(PastRun { context, store, record, command, recovered })
    }

    /// Opens all that one session changed in the project around `cwd`. An empty id means the last session that changed
    /// files.
    pub fn past_session(&self, id: &str, cwd: &Path) -> Result<PastRun, EngineError> {
        let (context, store, recovered) = self.reopen(&self.nearest_snapshotted(cwd)?)?;
        let record = store.find(&format!("{}{}", Operation::SESSION, id.trim()))?;
        let command = record.id.replacen(':', " ", 1);
        Ok(PastRun { context, store, record, command, recovered })
    }

    /// Closes the records of edits that agents have made, so that no later edit is taken for theirs.
    pub fn finalize_edits(&self, cwd: &Path) -> Result<(), EngineError> {
        let context = self.context(cwd)?;
        if let Some(root) = context.project()
            && self.snapshots.has(root)
        {
            self.reopen(root)?;
        }
        Ok(())
    }

    fn reopen(&self, root: &Path) -> Result<(ProjectContext, Store, RunReport), EngineError> {
        let mut context = self.context_with(root.to_owned(), |_| {})?;
        let mut recovered = RunReport::unfinished();
        // The run may have removed the `.git` that made this folder a project.
        context.host_env.project = Some(Project::at(root));
        let store =
            self.executor(&context, &RunOptions::default()).recovered_store(&Project::at(root), &mut recovered)?;
        Ok((context, store, recovered))
    }

    /// Finds the folder around `cwd` that has snapshots. Inside a git repository, only its root counts.
    fn nearest_snapshotted(&self, cwd: &Path) -> Result<PathBuf, EngineError> {
        let here = self.context(cwd)?;
        let candidates = match &here.host_env.project {
            Some(project) if project.git.is_some() => vec![project.root.as_path()],
            _ => here.cwd.ancestors().collect(),
        };
        for root in candidates {
            if self.snapshots.has(root) {
                return Ok(root.to_owned());
            }
        }
        Err(EngineError::NothingToUndo)
    }

    /// Finds a run in the ledger, from the start of its intent's or its outcome's id.
    fn run_named(&self, id: &str) -> Result<RecordedRun, EngineError> {
        if let Some((prefix, suffix)) = id.split_once('-') {
            let run = self.run_named(prefix)?;
            let what = if suffix == "job" { "the job left by" } else { "the guard's reversal after" };
            return Ok(RecordedRun {
                id: format!("{}-{suffix}", run.id),
                project: run.project,
                command: format!("{what} {}", run.command),
            });
        }
        let mut receipts = self.vault()?.receipts_starting_with(id)?;
        if id.is_empty() {
            return Err(EngineError::NoSuchRun(id.to_owned()));
        }
        let Some(receipt) = receipts.pop() else {
            return Err(EngineError::NoSuchRun(id.to_owned()));
        };
        if !receipts.is_empty() {
            return Err(EngineError::AmbiguousRun(id.to_owned()));
        }
        match receipt.event {
            Event::Intent { request, .. } => {
                Ok(RecordedRun { id: receipt.id, project: request.project, command: request.command })
            }
            Event::Outcome { run, .. } => self.run_named(&run),
            _ => Err(EngineError::NoSuchRun(id.to_owned())),
        }
    }
}
