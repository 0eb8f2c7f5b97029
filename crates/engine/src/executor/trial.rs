//! A held command's throw-away run, and what it would have changed.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aforge_core::{Digest, Ending, Network, Rights};
use aforge_sandbox::{
    JobEntry, Layout, Masking, NoJournal, Overlay, SandboxError, SandboxSpec, Signals, SpecInput, StartInput, Streams,
    Supervised,
};
use aforge_snapshot::{Change, Node, Store, outermost, state_of};

use super::{ExecError, Executor, argv_of};
use crate::PreviewPermit;

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_DIFFS: usize = 50;

/// How a throw-away run ended, and what it would have changed.
pub(crate) struct PreviewResult {
    /// How the run ended.
    pub ending: Ending,
    /// The end of the run's error stream.
    pub stderr: String,
    /// The changes outside the project, and in the project's guarded files. The first few have their diffs.
    pub changes: Vec<(Change, Option<String>)>,
}

impl PreviewResult {
    /// Returns a digest of the changes under `roots`, with which the real run can be compared.
    pub(crate) fn result(&self, roots: &[PathBuf]) -> Digest {
        Change::result_of(&self.changes.iter().map(|(change, _)| change.clone()).collect::<Vec<_>>(), roots)
    }
}

impl Executor<'_> {
    /// Runs a held command with no network, no secret and no input, and throws away all that it writes. An
    /// error says why
    /// there could be no such run.
    pub(crate) fn try_out(&self, permit: PreviewPermit) -> Result<PreviewResult, String> {
        match self.run_in_overlay(permit) {
            Ok(result) => Ok(result),
            Err(ExecError::Sandbox(SandboxError::Lost(_))) => {
                Err("bubblewrap could not lay an overlay there; that takes version 0.11, and no other mount beneath"
                    .into())
            }
            Err(error) => Err(error.to_string()),
        }
    }

    fn run_in_overlay(&self, permit: PreviewPermit) -> Result<PreviewResult, ExecError> {
        let PreviewPermit(pass) = permit;
        let action = pass.action();
        let granted = pass.rights();
        let (mut layout, layers) = Layout::throw_away(granted, self.host_env)?;
        let concealment = self.context.concealment(action, pass.effects(), &self.engine.folders.state)?;
        let writing =
            Rights { replace: granted.replace.clone(), transparent: granted.transparent, ..Rights::default() };
        layout.conceal(concealment, &writing, self.host_env, pass.tier());
        let overlays = layout.overlays.clone();
        let concealed = granted.concealed.clone();
        let rights = Rights { limits: granted.limits, concealed, ..Rights::default() };
        let mut spec = SandboxSpec::new(SpecInput {
            argv: argv_of(&action.operation),
            cwd: action.cwd.clone(),
            rights: &rights,
            tier: pass.tier(),
            layout,
            proxy: None,
            streams: Streams::Captured,
            timeout: self.timeout,
        });
        let stand_ins = self.context.secret_variables(&[]).values;
        spec.env.extend(stand_ins.into_iter().map(|(name, value)| (name.into(), value.into())));
        let entry = JobEntry::new(self.jobs, pass.run(), None, String::new(), pass.tier());
        let input = StartInput {
            spec: &spec,
            streams: Streams::Captured,
            connection: None,
            proxy: None,
            broker: None,
            service_authorizer: None,
            masking: Masking { secrets: self.context.secrets().clone(), covers_terminal: false },
            network: Network::default(),
            entry,
            log: None,
        };
        let (outcome, captured) = Supervised::start(input, || Ok(()))?.watch(
            &Signals::hold(Streams::Captured)?,
            self.halt,
            &mut NoJournal,
        )?;

        let store = Store::open(&layers.path().join("contents.db"), layers.path())?;
        let mut changes = Vec::new();
        for change in self.shown_changes(&store, &overlays, &granted.unguarded)? {
            let diff = if changes.len() < MAX_DIFFS { store.hunks(&change, MAX_TEXT_BYTES)? } else { None };
            changes.push((change, diff));
        }
        Ok(PreviewResult { ending: outcome.ending, stderr: captured.stderr.clone(), changes })
    }

    fn shown_changes(
        &self,
        store: &Store,
        overlays: &[Overlay],
        guarded: &[PathBuf],
    ) -> Result<Vec<Change>, ExecError> {
        let folders = self.host_env.project.iter().flat_map(|project| project.folders());
        let own: Vec<&Path> = folders.chain(self.host_env.scratch.iter().map(PathBuf::as_path)).collect();
        let mut changes = Vec::new();
        for overlay in overlays {
            if !own.contains(&overlay.lower.as_path()) {
                changes.extend(changes_in(store, overlay)?);
            } else if guarded.iter().any(|path| path.starts_with(&overlay.lower)) {
                let is_guarded = |change: &Change| guarded.iter().any(|path| change.path.starts_with(path));
                changes.extend(changes_in(store, overlay)?.into_iter().filter(is_guarded));
            }
        }
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }
}

/// An upper layer has a copy of each file that was written, and a whiteout for each that was removed.
fn changes_in(store: &Store, overlay: &Overlay) -> Result<Vec<Change>, ExecError> {
    let Overlay { lower, upper, .. } = overlay;
    let survey = |roots: &[PathBuf]| {
        if state_of(roots).is_none() {
            return Err(ExecError::TooLarge);
        }
        Ok(store.survey(roots)?)
    };
    let mut after = BTreeMap::new();
    let mut replaced = Vec::new();
    let mut changes = Vec::new();
    for (copy, node) in survey(std::slice::from_ref(upper))? {
        let path: PathBuf = lower.iter().chain(copy.strip_prefix(upper).unwrap_or(&copy)).collect();
        let is_within_replaced = replaced.last().is_some_and(|folder| path.starts_with(folder));
        if !is_within_replaced {
            if let Node::Folder(access) = &node
                && let Ok(real) = path.symlink_metadata()
                && real.is_dir()
                && !is_opaque(&copy)
            {
                // Such a folder adds to the real one, and only its own mode can differ.
                let mut before = *access;
                before.mode = real.mode() & 0o7777;
                changes.push(Change { path, before: Some(Node::Folder(before)), after: Some(node) });
                continue;
            }
            replaced.push(path.clone());
        }
        let is_whiteout = copy.symlink_metadata().is_ok_and(|file| file.file_type().is_char_device());
        if !is_whiteout {
            after.insert(path, node);
        }
    }
    for (path, node) in survey(&outermost(replaced))? {
        changes.push(Change { before: Some(node), after: after.remove(&path), path });
    }
    changes.extend(after.into_iter().map(|(path, node)| Change { path, before: None, after: Some(node) }));
    changes.retain(|change| change.before != change.after);
    Ok(changes)
}

/// Whether a folder was removed and made again, so that nothing of the real one shows through.
fn is_opaque(folder: &Path) -> bool {
    ["user.overlay.opaque", "trusted.overlay.opaque"].into_iter().any(|name| {
        let mut value = [0];
        rustix::fs::lgetxattr(folder, name, &mut value).is_ok() && value == *b"y"
    })
}
