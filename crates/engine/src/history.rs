//! Finds the run that `undo` or `diff` means.

use std::path::{Path, PathBuf};

use aforge_core::{Event, Operation};
use aforge_inspect::Project;
use aforge_snapshot::{Change, Node, Record, SnapshotError, Store, UndoPlan};

use crate::{Engine, EngineError, ProjectContext, RunOptions, RunReport};

pub struct PastRun {
    /// At the root of the project that the run changed, which may be gone.
    pub context: ProjectContext,
    pub store: Store,
    pub record: Record,
    pub command: String,
    /// What came of closing the records of runs that were killed.
    pub recovered: RunReport,
}

impl PastRun {
    /// The files that undoing it changes and that it did not name, and so may hold somebody else's edit.
    pub fn unnamed_among(&self, plan: &UndoPlan) -> Vec<String> {
        let is_file = |step: &&Change| ![&step.before, &step.after].into_iter().flatten().all(Node::is_folder);
        let steps =
            plan.steps.iter().filter(is_file).filter(|step| !step.is_in_git() && !self.record.is_outside(&step.path));
        steps.filter(|step| !self.record.names(&step.path)).map(|step| self.context.relative(&step.path)).collect()
    }

    /// Whether undoing it would change what only a person may.
    pub fn touches_guarded(&self, plan: &UndoPlan) -> bool {
        let needs_person = |path: &Path| self.context.guards(path) || self.record.is_outside(path);
        self.record.id.contains("-guard") || plan.steps.iter().any(|step| needs_person(&step.path))
    }
}

impl Engine {
    /// With no id, the last run in the project around `cwd` that changed files and has not been undone.
    pub fn past_run(&self, id: Option<&str>, cwd: &Path) -> Result<PastRun, EngineError> {
        let named = id.map(|id| self.run_named(&id.trim().to_lowercase())).transpose()?;
        let root = match &named {
            Some((id, project, _)) => project.clone().ok_or_else(|| SnapshotError::Missing(id.clone()))?,
            None => self.nearest_snapshotted(cwd)?,
        };
        let (context, store, recovered) = self.reopen(&root)?;
        let (record, command) = match named {
            Some((id, _, command)) => (store.find(&id)?, command),
            None => {
                let record = store.last_run()?.ok_or(EngineError::NothingToUndo)?;
                let (.., command) = self.run_named(&record.id)?;
                (record, command)
            }
        };
        Ok(PastRun { context, store, record, command, recovered })
    }

    /// All that one session changed in the project around `cwd`. With an empty id, the last session that changed files.
    pub fn past_session(&self, id: &str, cwd: &Path) -> Result<PastRun, EngineError> {
        let (context, store, recovered) = self.reopen(&self.nearest_snapshotted(cwd)?)?;
        let record = store.find(&format!("{}{}", Operation::SESSION, id.trim()))?;
        let command = record.id.replacen(':', " ", 1);
        Ok(PastRun { context, store, record, command, recovered })
    }

    /// Closes the records of edits that agents have made, so that no later edit is taken for theirs.
    pub fn finalize_edits(&self, cwd: &Path) -> Result<(), EngineError> {
        match self.context(cwd)?.project().filter(|root| self.snapshots.has(root)) {
            Some(root) => self.reopen(root).map(drop),
            None => Ok(()),
        }
    }

    fn reopen(&self, root: &Path) -> Result<(ProjectContext, Store, RunReport), EngineError> {
        let (mut context, mut recovered) = (self.context_with(root.to_owned(), |_| {})?, RunReport::unfinished());
        // The run may have removed the `.git` that made this folder a project.
        context.host_env.project = Some(Project::at(root));
        let store =
            self.executor(&context, &RunOptions::default()).recovered_store(&Project::at(root), &mut recovered)?;
        Ok((context, store, recovered))
    }

    fn nearest_snapshotted(&self, cwd: &Path) -> Result<PathBuf, EngineError> {
        let here = self.context(cwd)?;
        let repository = here
            .host_env
            .project
            .as_ref()
            .filter(|project| project.git.is_some())
            .map(|project| project.root.as_path());
        let candidates = repository.map_or_else(|| here.cwd.ancestors().collect(), |root| vec![root]);
        candidates
            .into_iter()
            .find(|root| self.snapshots.has(root))
            .map(Path::to_owned)
            .ok_or(EngineError::NothingToUndo)
    }

    /// A run's id, project and command, from the start of its intent's or its outcome's id.
    fn run_named(&self, id: &str) -> Result<(String, Option<PathBuf>, String), EngineError> {
        if let Some((run, suffix)) = id.split_once('-') {
            let (run, project, command) = self.run_named(run)?;
            let what = if suffix == "job" { "the job left by" } else { "the guard's reversal after" };
            return Ok((format!("{run}-{suffix}"), project, format!("{what} {command}")));
        }
        let mut receipts = self.vault()?.receipts_starting_with(id)?;
        match receipts.pop().filter(|_| !id.is_empty()).map(|receipt| (receipt.id, receipt.event)) {
            Some(_) if !receipts.is_empty() => Err(EngineError::AmbiguousRun(id.to_owned())),
            Some((run, Event::Intent { request, .. })) => Ok((run, request.project, request.command)),
            Some((_, Event::Outcome { run, .. })) => self.run_named(&run),
            _ => Err(EngineError::NoSuchRun(id.to_owned())),
        }
    }
}
