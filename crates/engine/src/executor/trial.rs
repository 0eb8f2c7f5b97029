//! A held command's throw-away run, and what it would have changed.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use aforge_core::{Digest, Ending, Network, Rights};
use aforge_sandbox::{
    JobEntry, Layout, Overlay, SandboxError, SandboxSpec, Signals, SpecInput, StartInput, Streams, Supervised,
};
use aforge_snapshot::{Change, Node, Store, outermost, state_of};

use super::{ExecError, Executor, argv_of};
use crate::PreviewPermit;

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_DIFFS: usize = 50;

pub(crate) struct PreviewResult {
    pub ending: Ending,
    /// The end of its error stream.
    pub stderr: String,
    /// Outside the project, and in the project's guarded files. The first few have their diffs.
    pub changes: Vec<(Change, Option<String>)>,
}

impl PreviewResult {
    pub(crate) fn result(&self, roots: &[PathBuf]) -> Digest {
        Change::result_of(&self.changes.iter().map(|(change, _)| change.clone()).collect::<Vec<_>>(), roots)
    }
}

impl Executor<'_> {
    /// It has no network, no secret and no input. An error says why there could be no such run.
    pub(crate) fn try_out(&self, PreviewPermit(pass): PreviewPermit) -> Result<PreviewResult, String> {
        let attempt = || {
            let (action, granted) = (pass.action(), pass.rights());
            let (layout, layers) = Layout::throw_away(granted, self.host_env)?;
            let (overlays, concealed) = (layout.overlays.clone(), granted.concealed.clone());
            let rights = Rights { limits: granted.limits, concealed, ..Rights::default() };
            let spec = SandboxSpec::new(SpecInput {
                argv: argv_of(&action.operation),
                cwd: action.cwd.clone(),
                rights: &rights,
                tier: pass.tier(),
                layout,
                proxy: None,
                streams: Streams::Captured,
                timeout: self.timeout,
            });
            let entry = JobEntry::new(self.jobs, pass.run(), None, String::new(), pass.tier());
            let (outcome, captured) = Supervised::start(
                StartInput {
                    spec: &spec,
                    streams: Streams::Captured,
                    connection: None,
                    proxy: None,
                    network: Network::default(),
                    entry,
                },
                || Ok(()),
            )?
            .watch(&Signals::hold(Streams::Captured)?, self.halt, &mut || {})?;

            let store = Store::open(&layers.path().join("contents.db"), layers.path())?;
            let changes = self.shown_changes(&store, &overlays, &granted.unguarded)?;
            let diffs = changes.iter().take(MAX_DIFFS).map(|change| store.hunks(change, MAX_TEXT_BYTES));
            let diffs = diffs.collect::<Result<Vec<_>, _>>()?.into_iter().chain(std::iter::repeat(None));
            let changes = changes.into_iter().zip(diffs).collect();
            Ok(PreviewResult { ending: outcome.ending, stderr: captured.stderr.clone(), changes })
        };
        attempt().map_err(|failure| match failure {
            ExecError::Sandbox(SandboxError::Lost(_)) => {
                "bubblewrap could not lay an overlay there; that takes version 0.11, and no other mount beneath".into()
            }
            other => other.to_string(),
        })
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
fn changes_in(store: &Store, Overlay { lower, upper, .. }: &Overlay) -> Result<Vec<Change>, ExecError> {
    let survey = |roots: &[PathBuf]| state_of(roots).ok_or(ExecError::TooLarge).and_then(|_| Ok(store.survey(roots)?));
    let (mut after, mut replaced, mut changes) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (copy, node) in survey(std::slice::from_ref(upper))? {
        let path: PathBuf = lower.iter().chain(copy.strip_prefix(upper).unwrap_or(&copy)).collect();
        let is_within_replaced = replaced.last().is_some_and(|folder| path.starts_with(folder));
        match (&node, path.symlink_metadata()) {
            _ if is_within_replaced => {}
            // Such a folder adds to the real one, and only its own mode can differ.
            (Node::Folder(access), Ok(real)) if real.is_dir() && !is_opaque(&copy) => {
                let mut before = *access;
                before.mode = real.mode() & 0o7777;
                changes.push(Change { path, before: Some(Node::Folder(before)), after: Some(node) });
                continue;
            }
            _ => replaced.push(path.clone()),
        }
        let is_whiteout = copy.symlink_metadata().is_ok_and(|file| file.file_type().is_char_device());
        after.extend((!is_whiteout).then_some((path, node)));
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
