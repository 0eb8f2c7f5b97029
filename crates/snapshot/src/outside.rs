//! Paths outside the project, which a record includes only when a person has approved changing them.
//!
//! These paths have no mirror. If the run is not watched, they are scanned when its record opens and when it is settled.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::Project;
use rustix::fs::{Mode, OFlags};

use crate::rows::Author;
use crate::scan::{Extent, Scan};
use crate::{Change, Node, Record, SnapshotError, Store, readable_entries};

const MAX_ENTRIES: usize = 10_000;
const MAX_BYTES: u64 = 1 << 30;
/// Once the files total more than this, each further file's inode and change time stand for its contents.
const MAX_HASHED_BYTES: u64 = 16 << 20;

/// The point in a record's life at which its outside paths are scanned.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    /// The run has not started, so what is found is also the state before the run.
    Opening,
    /// The run has started, so a path that is not yet in the record did not exist before it.
    Settling,
}

/// Sorts the paths, and removes each one that repeats another or lies beneath another.
pub fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}

/// Returns a digest that changes whenever anything at or beneath the paths does.
///
/// Returns `None` if the paths hold more than 10,000 entries or 1 GiB.
pub fn state_of(paths: &[PathBuf]) -> Option<Digest> {
    let mut pending = paths.to_vec();
    let mut hasher = blake3::Hasher::new();
    let mut entries = paths.len();
    let mut bytes: u64 = 0;
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        let mut contents = None;
        let mut stamp = None;
        if metadata.is_file() {
            bytes = bytes.saturating_add(metadata.len());
            if bytes <= MAX_HASHED_BYTES {
                contents = hash_contents(&path);
            }
            if contents.is_none() {
                stamp = Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
            }
        }
        hasher.update(format!("{:?}", (&path, metadata.mode(), path.read_link().ok(), contents, stamp)).as_bytes());
        if metadata.is_dir() {
            let listed = readable_entries(&path).take(MAX_ENTRIES + 1);
            let mut children: Vec<PathBuf> = listed.map(|entry| entry.path()).collect();
            children.sort();
            entries += children.len();
            pending.extend(children);
        }
        if entries > MAX_ENTRIES || bytes > MAX_BYTES {
            tracing::debug!(entries, bytes, "the paths hold too much to digest");
            return None;
        }
    }
    Some(hasher.finalize().into())
}

fn hash_contents(path: &Path) -> Option<blake3::Hash> {
    // The path may have become a pipe or a symlink since its metadata was read.
    let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file.take(MAX_HASHED_BYTES)).ok()?;
    Some(hasher.finalize())
}

impl Change {
    /// Returns a digest of what the changes leave at or beneath `roots`, so that a run can be compared with its
    /// preview.
    pub fn result_of(changes: &[Self], roots: &[PathBuf]) -> Digest {
        let mut results = Vec::new();
        for change in changes {
            if roots.iter().any(|root| change.path.starts_with(root)) {
                results.push((&change.path, change.after.as_ref().map(Node::as_scanned)));
            }
        }
        Digest::of_bytes(format!("{results:?}").as_bytes())
    }
}

impl Store {
    /// Returns what is now at and beneath `roots`, and saves the contents of the files. The mirror is not changed.
    pub fn survey(&self, roots: &[PathBuf]) -> Result<BTreeMap<PathBuf, Node>, SnapshotError> {
        let mut found = BTreeMap::new();
        if roots.is_empty() {
            return Ok(found);
        }
        let mut on_change = |change: Change| {
            if let Some(node) = change.after {
                found.insert(change.path, node);
            }
            Ok(())
        };
        let project = Project::at(&self.root);
        Scan::run(&self.connection, &project, Extent::Outside(roots), &|_| ControlFlow::Continue(()), &mut on_change)?;
        Ok(found)
    }

    /// Stores the current state of the record's outside paths among its changes.
    pub(crate) fn record_outside_paths(&self, record: &Record, phase: Phase) -> Result<(), SnapshotError> {
        if record.outside.is_empty() {
            return Ok(());
        }
        let mut current = BTreeMap::new();
        for (path, node) in self.survey(&record.outside)? {
            current.insert(path, Some(node));
        }
        // A path that the record holds, and that the scan did not find, has been deleted.
        for known in self.changes(record)? {
            if record.is_outside(&known.path) {
                current.entry(known.path).or_insert(None);
            }
        }
        for (path, after) in current {
            let before = match phase {
                Phase::Opening => after.clone(),
                Phase::Settling => None,
            };
            self.add_scanned(record, &Change { path, before, after }, Author::Own)?;
        }
        Ok(())
    }
}

impl Record {
    /// Returns whether `path` is at or beneath one of the record's paths outside the project.
    pub fn is_outside(&self, path: &Path) -> bool {
        self.outside.iter().any(|root| path.starts_with(root))
    }
}
