//! Paths outside the project, which a record takes in only when a person has approved changing them.
//!
//! They have no mirror. They are looked at when the record opens and again when it is settled.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::Project;

use crate::claims::Claim;
use crate::scan::{Extent, Scan};
use crate::{Change, Node, Record, SnapshotError, Store};

const MAX_ENTRIES: usize = 10_000;
const MAX_BYTES: u64 = 1 << 30;
/// Beyond this much, a file's change time stands for its contents.
const MAX_HASHED: u64 = 16 << 20;

/// Leaves out each path that lies beneath another.
pub fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}

/// Changes whenever anything at or beneath the paths does. `None` if they hold over 10,000 entries or 1 GiB.
pub fn state_of(paths: &[PathBuf]) -> Option<Digest> {
    let (mut waiting, mut hasher, mut entries, mut bytes) = (paths.to_vec(), blake3::Hasher::new(), paths.len(), 0);
    while let Some(path) = waiting.pop() {
        let Ok(file) = path.symlink_metadata() else { continue };
        bytes += if file.is_file() { file.len() } else { 0 };
        let contents = (file.is_file() && bytes <= MAX_HASHED).then(|| contents_of(&path)).flatten();
        let stamp = (contents.is_none() && file.is_file()).then(|| (file.ino(), file.ctime(), file.ctime_nsec()));
        hasher.update(format!("{:?}", (&path, file.mode(), path.read_link().ok(), contents, stamp)).as_bytes());
        if file.is_dir() {
            let listed = std::fs::read_dir(&path).into_iter().flatten().flatten().take(MAX_ENTRIES + 1);
            let mut inner: Vec<PathBuf> = listed.map(|entry| entry.path()).collect();
            inner.sort();
            entries += inner.len();
            waiting.extend(inner);
        }
        if entries > MAX_ENTRIES || bytes > MAX_BYTES {
            return None;
        }
    }
    Some(hasher.finalize().into())
}

/// The path may have become a pipe or a link since it was looked at.
fn contents_of(path: &Path) -> Option<blake3::Hash> {
    let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::CLOEXEC;
    let file = std::fs::File::from(rustix::fs::open(path, flags, rustix::fs::Mode::empty()).ok()?);
    Some(blake3::Hasher::new().update_reader(std::io::Read::take(file, MAX_HASHED)).ok()?.finalize())
}

impl Change {
    /// Of what the changes leave at or beneath `roots`.
    pub fn result_of(changes: &[Self], roots: &[PathBuf]) -> Digest {
        let within = changes.iter().filter(|change| roots.iter().any(|root| change.path.starts_with(root)));
        let left: Vec<_> = within.map(|change| (&change.path, &change.after)).collect();
        Digest::of_bytes(format!("{left:?}").as_bytes())
    }
}

impl Store {
    /// What is now at and beneath the paths, with its contents saved.
    pub fn survey(&self, roots: &[PathBuf]) -> Result<BTreeMap<PathBuf, Node>, SnapshotError> {
        let mut found = BTreeMap::new();
        if !roots.is_empty() {
            let mut on_change = |change: Change| {
                found.extend(change.after.map(|node| (change.path, node)));
                Ok(())
            };
            let (project, goes_on) = (Project::at(&self.root), |_| ControlFlow::Continue(()));
            Scan::run(&self.connection, (&project, Extent::Elsewhere(roots)), &goes_on, &mut on_change)?;
        }
        Ok(found)
    }

    /// Notes each such path as it now is. When the record opens, that is its state before, too.
    pub(crate) fn look_outside(&self, record: &Record, is_opening: bool) -> Result<(), SnapshotError> {
        if record.outside.is_empty() {
            return Ok(());
        }
        let mut now: BTreeMap<_, _> =
            self.survey(&record.outside)?.into_iter().map(|(path, node)| (path, Some(node))).collect();
        for known in self.changes(record)?.into_iter().filter(|known| record.is_outside(&known.path)) {
            now.entry(known.path).or_default();
        }
        let mut add = self.connection.prepare_cached(super::store::ADD_CHANGE)?;
        now.into_iter().try_for_each(|(path, node)| {
            let (before, after) =
                (postcard::to_stdvec(&node.as_ref().filter(|_| is_opening))?, postcard::to_stdvec(&node)?);
            Ok(add.execute((record.seq, path.as_os_str().as_bytes(), before, after, Claim::Own as u8)).map(drop)?)
        })
    }
}

impl Record {
    pub fn is_outside(&self, path: &Path) -> bool {
        self.outside.iter().any(|root| path.starts_with(root))
    }
}
