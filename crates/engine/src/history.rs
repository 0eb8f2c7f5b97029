//! Finds the run that `undo` or `diff` means.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use aforge_core::{Digest, Event, Operation, RecordedRequest, Secrets, Span, some_of};
use aforge_databases::{WholePlan, table_changes};
use aforge_inspect::{Project, has_secret_name};
use aforge_snapshot::{
    Change, Database, DatabaseState, Left, Reason, Record, Selection, SnapshotError, Store, UndoPlan,
};
use jiff::Timestamp;

use crate::{Engine, EngineError, ProjectContext, RunOptions, RunReport};

/// Runs outside any project share the store that has this root.
const NO_PROJECT: &str = "/";
const MAX_SECRET_FILE_BYTES: u64 = 1 << 20;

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

/// Says whose runs may be meant.
#[derive(Clone, Copy)]
pub enum Whose<'a> {
    /// A person may mean any run.
    Anyones,
    /// An agent may mean only the runs of its own session. With no session, it may mean only its runs that had none.
    Own { actor: &'a str, session: Option<&'a str> },
}

/// What the ledger says about a run.
struct RecordedRun {
    id: String,
    command: String,
    request: RecordedRequest,
    began: Timestamp,
}

impl Whose<'_> {
    fn includes(self, request: &RecordedRequest) -> bool {
        match self {
            Self::Anyones => true,
            Self::Own { actor, session } => request.actor.name == actor && request.session.as_deref() == session,
        }
    }
}

/// What was done to one database, or what an undo would do to it.
pub struct DatabaseDiff {
    /// This is `created`, `changed` or `deleted`.
    pub word: &'static str,
    pub name: String,
    /// Each line tells of one table.
    pub tables: Vec<String>,
}

impl PastRun {
    /// Plans the undo of the files and the databases. This takes a checkpoint of each database as it is now.
    pub fn plan_undo(&self, selection: Selection<'_>) -> Result<WholePlan, SnapshotError> {
        self.context.databases(&|_| ControlFlow::Continue(())).plan_undo(&self.store, &self.record, selection)
    }

    /// Returns what the run or the session did to databases.
    pub fn database_diffs(&self) -> Result<Vec<DatabaseDiff>, SnapshotError> {
        let changes = self.store.database_changes(&self.record)?.into_iter().filter(|change| !change.is_empty());
        Ok(changes.map(|change| self.database_diff(&change.database, &change.before, &change.after)).collect())
    }

    /// Compares two states of a database.
    pub fn database_diff(&self, database: &Database, before: &DatabaseState, after: &DatabaseState) -> DatabaseDiff {
        let word = match (before, after) {
            (DatabaseState::Absent, _) => "created",
            (_, DatabaseState::Absent) => "deleted",
            _ => "changed",
        };
        DatabaseDiff { word, name: self.context.database_name(database), tables: table_changes(before, after) }
    }

    /// Says whether the undo would change something that only a person may change.
    pub fn touches_guarded(&self, plan: &UndoPlan) -> bool {
        let context = &self.context;
        let in_repository =
            |path: &Path| context.host_env.project.iter().flat_map(Project::folders).any(|it| path.starts_with(it));
        let is_open_to_agents = |path: &Path| context.includes(path) || context.is_scratch(path) || in_repository(path);
        let needs_person =
            |path: &Path| context.guards(path) || self.record.is_outside(path) || !is_open_to_agents(path);
        self.record.id.contains("-guard") || plan.steps.iter().any(|step| needs_person(&step.path))
    }

    /// Returns those of the project's folders in which something changed: its root, and a repository that lies elsewhere.
    ///
    /// A database counts as the root's.
    pub fn changed_folders(&self) -> Result<Vec<PathBuf>, SnapshotError> {
        let changes = self.store.changes(&self.record)?;
        let has_database = !self.database_diffs()?.is_empty();
        let has_changed = |folder: &&Path| {
            changes.iter().any(|change| change.path.starts_with(folder))
                || (has_database && *folder == self.store.root())
        };
        let folders = self.context.host_env.project.iter().flat_map(Project::folders);
        Ok(folders.filter(has_changed).map(Path::to_owned).collect())
    }

    /// Returns what is masked in a diff of `changes`: the known secrets, and those that the changed files held.
    pub fn secrets_in(&self, changes: &[Change]) -> Result<Secrets, SnapshotError> {
        let (mut secret_files, mut with_keys) = (Vec::new(), Vec::new());
        for change in changes.iter().filter(|change| !change.is_in_git()) {
            let is_secret = has_secret_name(&change.path.to_string_lossy());
            // Only the diff of a file that stays can show a part of a key.
            if !is_secret && (change.before.is_none() || change.after.is_none()) {
                continue;
            }
            for node in change.before.iter().chain(&change.after) {
                let text = self.store.lossy_text(Some(node), MAX_SECRET_FILE_BYTES)?;
                if is_secret {
                    secret_files.push(text);
                } else if text.contains("PRIVATE KEY") {
                    with_keys.push(text);
                }
            }
        }
        Ok(self.context.secrets_with(&secret_files, &with_keys))
    }

    /// Says in one sentence for each reason which paths an undo leaves, and why.
    pub fn describe_left(&self, left: &[Left]) -> Vec<String> {
        let mut by_reason: BTreeMap<&Reason, Vec<String>> = BTreeMap::new();
        for Left { path, reason } in left {
            by_reason.entry(reason).or_default().push(self.context.relative(path));
        }
        by_reason.into_iter().map(|(reason, paths)| format!("{}: {reason}", some_of(&paths))).collect()
    }

    /// Returns the operation that undoes this record, or its changes beneath `paths`.
    pub fn undoing(&self, force: bool, paths: &[PathBuf]) -> Operation {
        let paths = paths.iter().map(|path| path.to_string_lossy().into_owned()).collect();
        Operation::Undo { run: self.record.id.clone(), force, paths }
    }
}

impl Engine {
    /// Opens the run whose id starts with `id`. With no id, opens the last run in the project around `cwd` that changed
    /// files and has not been undone.
    pub fn past_run(&self, id: Option<&str>, cwd: &Path, whose: Whose<'_>) -> Result<PastRun, EngineError> {
        self.snapshots.release_reserve_if_full();
        let Some(id) = id else {
            return self.last_run(cwd, whose);
        };
        let run = self.run_named(&id.trim().to_lowercase())?;
        if !whose.includes(&run.request) {
            return Err(EngineError::NotOwnRun);
        }
        let mut root = run.request.project.unwrap_or_else(|| NO_PROJECT.into());
        // The ledger has the path that the project had then, and it may have been renamed since.
        if let Ok(here) = self.nearest_snapshotted(cwd)
            && here != root
            && self.snapshots.open(&here)?.find(&run.id).is_ok()
        {
            root = here;
        }
        if !self.snapshots.has(&root) {
            return Err(SnapshotError::Missing(run.id).into());
        }
        let (context, store, recovered) = self.reopen(&root, None)?;
        let record = store.find(&run.id)?;
        Ok(PastRun { context, store, record, command: run.command, recovered })
    }

    /// A command that started in this project and worked in a neighbouring tree counts too.
    fn last_run(&self, cwd: &Path, whose: Whose<'_>) -> Result<PastRun, EngineError> {
        let here = self.context(cwd)?;
        let own = self.nearest_snapshotted(cwd).ok().map(|root| (root, None));
        let visited = self.visited_from(&here).into_iter().map(|root| (root, here.project()));
        let mut candidates = Vec::new();
        for (root, started_in) in own.into_iter().chain(visited) {
            candidates.extend(self.last_run_in(&root, started_in, whose)?);
        }
        candidates.into_iter().max_by_key(|(began, _)| *began).map(|(_, past)| past).ok_or(EngineError::NothingToUndo)
    }

    fn last_run_in(
        &self,
        root: &Path,
        started_in: Option<&Path>,
        whose: Whose<'_>,
    ) -> Result<Option<(Timestamp, PastRun)>, EngineError> {
        let (context, store, recovered) = self.reopen(root, None)?;
        for record in store.undoable_runs()? {
            if matches!(whose, Whose::Own { session, .. } if record.session.as_deref() != session) {
                continue;
            }
            let run = self.run_named(&record.id)?;
            if whose.includes(&run.request) && started_in.is_none_or(|folder| run.request.cwd.starts_with(folder)) {
                return Ok(Some((run.began, PastRun { context, store, record, command: run.command, recovered })));
            }
        }
        Ok(None)
    }

    /// Returns the roots of the neighbouring trees in which the project's commands have worked.
    pub fn neighbours_worked_in(&self, cwd: &Path) -> Result<Vec<PathBuf>, EngineError> {
        Ok(self.visited_from(&self.context(cwd)?).into_iter().filter(|root| root.is_dir()).collect())
    }

    /// Returns the trees besides the one around `cwd` in which a session may have changes.
    ///
    /// An agent may undo only in its neighbours. For a person, each project that the session worked in counts.
    pub fn other_trees_of(&self, session: &str, cwd: &Path, whose: Whose<'_>) -> Result<Vec<PathBuf>, EngineError> {
        let mut roots = self.neighbours_worked_in(cwd)?;
        if matches!(whose, Whose::Own { .. }) || session.is_empty() {
            return Ok(roots);
        }
        // Undo must work on a full disk, where the index cannot be brought up to date.
        match self.timeline().and_then(|timeline| timeline.session(session)) {
            Ok(summary) => roots.extend(summary.projects().filter(|root| root.is_dir()).cloned()),
            Err(error) => tracing::debug!(%error, "could not list the session's projects"),
        }
        let own = self.nearest_snapshotted(cwd).ok();
        roots.retain(|root| Some(root) != own.as_ref() && self.snapshots.has(root));
        roots.sort();
        roots.dedup();
        Ok(roots)
    }

    /// Opens all that one session or turn changed in the project around `cwd`. An empty id means the last session that
    /// changed files, or for an agent its own.
    pub fn past_span(&self, span: &Span, cwd: &Path, whose: Whose<'_>) -> Result<PastRun, EngineError> {
        let session = match whose {
            Whose::Anyones => span.session.trim(),
            Whose::Own { session: Some(own), .. } if own.starts_with(span.session.trim()) => own,
            Whose::Own { .. } => return Err(EngineError::NotOwnRun),
        };
        let span = Span { session: session.to_owned(), turn: span.turn };
        let past = self.span_in_store(&span, &self.nearest_snapshotted(cwd)?, true)?;
        if matches!(whose, Whose::Own { session, .. } if past.record.session.as_deref() != session) {
            return Err(SnapshotError::NoSession.into());
        }
        Ok(past)
    }

    /// Opens what a span changed in the project at `root`. Without `ends_calls`, an agent's call that is still going on
    /// is left out.
    pub fn span_in_store(&self, span: &Span, root: &Path, ends_calls: bool) -> Result<PastRun, EngineError> {
        if !self.snapshots.has(root) {
            return Err(EngineError::NothingToUndo);
        }
        let context = self.context_of_store(root)?;
        let mut recovered = RunReport::unfinished();
        let store = self.executor(&context, &RunOptions::default()).recovered_store(None, &mut recovered)?;
        if ends_calls {
            store.take_in_calls()?;
        }
        let record = store.find(&span.to_string())?;
        let command = Span { session: record.session.clone().unwrap_or_default(), turn: span.turn }.in_words();
        Ok(PastRun { context, store, record, command, recovered })
    }

    /// Returns a session's last turn that has changes left to undo, in any tree that it worked in.
    pub fn last_turn(&self, session: &str, cwd: &Path, whose: Whose<'_>) -> Result<Span, EngineError> {
        let mut span = Span::whole(session);
        if session.is_empty()
            && matches!(whose, Whose::Anyones)
            && let Ok(root) = self.nearest_snapshotted(cwd)
        {
            span.session = self.session_in_view(&root)?.unwrap_or_default();
        }
        self.raise_to_last_turn(&mut span, cwd, whose)?;
        for root in self.other_trees_of(&span.session, cwd, whose)? {
            self.raise_to_last_turn(&mut span, &root, whose)?;
        }
        span.turn.map(|_| span).ok_or(SnapshotError::NoSession.into())
    }

    /// Returns the session that a person means if they name none: the one in which they are undoing one turn after another,
    /// or else the one that `review` shows, if that has turns.
    fn session_in_view(&self, root: &Path) -> Result<Option<String>, EngineError> {
        if let Some(undone) = self.snapshots.open(root)?.turn_just_undone()? {
            return Ok(Some(undone.session));
        }
        let last = match self.timeline()?.last_session(Some(root)) {
            Err(EngineError::NoSessionHere) => return Ok(None),
            last => last?.id,
        };
        let has_turns = self.snapshots.transcript(&last).prompts().next().is_some();
        Ok(has_turns.then_some(last))
    }

    fn raise_to_last_turn(&self, span: &mut Span, folder: &Path, whose: Whose<'_>) -> Result<(), EngineError> {
        let past = match self.past_span(&Span::whole(&span.session), folder, whose) {
            Err(error) if error.means_no_changes() => return Ok(()),
            past => past?,
        };
        span.turn = span.turn.max(Some(past.store.last_turn(&past.record)?));
        span.session = past.record.session.unwrap_or_default();
        Ok(())
    }

    /// Closes the record of an edit that an agent says that it has made. `call` is the digest of its arguments.
    pub fn finalize_edit(&self, context: &ProjectContext, call: &Digest) -> Result<(), EngineError> {
        let root = context.project().unwrap_or(Path::new(NO_PROJECT));
        if self.snapshots.has(root) {
            self.reopen(root, Some(call))?;
        }
        for neighbour in self.visited_from(context) {
            self.reopen(&neighbour, Some(call))?;
        }
        Ok(())
    }

    /// Returns the context in which a store's records are undone. Its folder may be gone.
    pub fn context_of_store(&self, root: &Path) -> Result<ProjectContext, EngineError> {
        let mut context = self.context_with(root.to_owned(), |_| {})?;
        // The run may have removed the `.git` that made this folder a project.
        context.host_env.project = (root != Path::new(NO_PROJECT)).then(|| Project::at(root));
        Ok(context)
    }

    /// Returns the command of the run whose id is `id`.
    pub(crate) fn command_of(&self, id: &str) -> Result<String, EngineError> {
        Ok(self.run_named(id)?.command)
    }

    fn reopen(
        &self,
        root: &Path,
        reported: Option<&Digest>,
    ) -> Result<(ProjectContext, Store, RunReport), EngineError> {
        let context = self.context_of_store(root)?;
        let mut recovered = RunReport::unfinished();
        let store = self.executor(&context, &RunOptions::default()).recovered_store(reported, &mut recovered)?;
        if reported.is_none() {
            store.take_in_calls()?;
        }
        Ok((context, store, recovered))
    }

    /// Finds the folder around `cwd` that has snapshots. Inside a git repository, only its root counts.
    fn nearest_snapshotted(&self, cwd: &Path) -> Result<PathBuf, EngineError> {
        let here = self.context(cwd)?;
        let candidates = match &here.host_env.project {
            Some(project) if project.git.is_some() => vec![project.root.as_path()],
            Some(_) => here.cwd.ancestors().filter(|folder| *folder != Path::new(NO_PROJECT)).collect(),
            None => here.cwd.ancestors().collect(),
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
                command: format!("{what} {}", run.command),
                ..run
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
                Ok(RecordedRun { id: receipt.id, command: request.command.clone(), request, began: receipt.time })
            }
            Event::Outcome { run, .. } => self.run_named(&run),
            _ => Err(EngineError::NoSuchRun(id.to_owned())),
        }
    }
}
