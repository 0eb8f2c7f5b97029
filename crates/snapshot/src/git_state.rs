//! Detects whether a repository has moved on since a run changed it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};

use crate::disk::FolderCursor;
use crate::git::{GitPart, repository_of};
use crate::mirror::Listing;
use crate::node::Hash;
use crate::recorder::unstoppable;
use crate::rows::Row;
use crate::store::Durability;
use crate::{Record, SnapshotError, Store};

/// A file's times come from a clock that lags the real one by up to this many microseconds.
const FILE_CLOCK_LAG: i64 = 10_000;

/// A digest for each repository, by the path of its `.git` folder. It is stored with postcard.
type Digests = BTreeMap<Vec<u8>, Hash>;

/// Returns the state of each repository that the rows change, or `None` if they change none.
pub(crate) fn state_after(rows: &[Row]) -> Result<Option<Vec<u8>>, SnapshotError> {
    let changed = rows.iter().filter(|row| row.moves_repository());
    let repositories: BTreeSet<&Path> = changed.filter_map(|row| repository_of(&row.change.path)).collect();
    let mut digests = Digests::new();
    for repository in repositories {
        digests.insert(repository.as_os_str().as_bytes().to_vec(), digest_of(&paths_in(repository)?)?);
    }
    Ok((!digests.is_empty()).then(|| postcard::to_stdvec(&digests)).transpose()?)
}

/// Returns a repository's folders and files, without its objects, which are only ever added to.
fn paths_in(repository: &Path) -> Result<Vec<PathBuf>, SnapshotError> {
    let (mut cursor, mut paths, mut next) = (FolderCursor::default(), vec![repository.to_owned()], 0);
    while let Some(path) = paths.get(next).cloned() {
        let children = cursor.children(&path)?.into_iter().map(|name| path.join(name));
        paths.extend(children.filter(|child| GitPart::of(child) != Some(GitPart::Object)));
        next += 1;
    }
    Ok(paths)
}

/// The index is left out, because any `git status` rewrites it. A log only grows, so its size stands for it.
fn digest_of(paths: &[PathBuf]) -> Result<Hash, SnapshotError> {
    let (mut cursor, mut hasher) = (FolderCursor::default(), blake3::Hasher::new());
    for path in paths {
        let part = GitPart::of(path);
        let Some(found) = cursor.find(path)?.filter(|_| part != Some(GitPart::Index)) else { continue };
        hasher.update(path.as_os_str().as_bytes());
        if found.file_type() != FileType::RegularFile {
            continue;
        }
        hasher.update(&found.status.stx_size.to_le_bytes());
        let is_log = path.iter().skip_while(|name| *name != ".git").any(|name| name == "logs");
        if !is_log
            && part != Some(GitPart::Other)
            && let Ok(opened) = found.open(OFlags::NONBLOCK)
        {
            // A file that cannot be read counts as far as it was.
            let _ = io::copy(&mut &opened.file, &mut hasher);
        }
    }
    Ok(hasher.finalize().into())
}

impl Store {
    /// Returns whether anybody but the record's runs has changed one of their repositories since they began.
    pub(crate) fn git_has_moved_on(&self, record: &Record, rows: &[&Row]) -> Result<bool, SnapshotError> {
        let Some(last_state) = &record.git_state else { return Ok(false) };
        let mut at_close = Digests::new();
        if last_state.len() == size_of::<Hash>() {
            if self.digest_of_mirror()? != *last_state {
                return Ok(true);
            }
        } else {
            let mut parts: Vec<&Record> = record.parts.iter().chain([record]).collect();
            parts.sort_by_key(|part| part.closed);
            let states = parts.into_iter().filter_map(|part| part.git_state.as_ref());
            for state in states.filter(|state| state.len() != size_of::<Hash>()) {
                at_close.extend(postcard::from_bytes::<Digests>(state)?);
            }
        }
        let own: HashSet<&Path> = rows.iter().map(|row| row.change.path.as_path()).collect();
        for repository in own.iter().filter_map(|path| repository_of(path)).collect::<BTreeSet<_>>() {
            let paths = paths_in(repository)?;
            if let Some(digest) = at_close.get(repository.as_os_str().as_bytes())
                && *digest != digest_of(&paths)?
            {
                return Ok(true);
            }
            if has_changed_meanwhile(record, paths.iter().filter(|path| !own.contains(path.as_path())))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A record from a store of format 3 has one digest, of the mirror's listings of every repository.
    fn digest_of_mirror(&self) -> Result<Vec<u8>, SnapshotError> {
        let transaction = self.lock(Durability::Deferred)?;
        self.sync(&unstoppable)?;
        transaction.commit()?;
        let sql = "SELECT path, listing FROM folders WHERE instr(path, CAST('/.git' AS BLOB)) ORDER BY path";
        let (mut query, mut hasher) = (self.connection.prepare(sql)?, blake3::Hasher::new());
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let folder: Vec<u8> = row.get(0)?;
            if GitPart::of(Path::new(std::ffi::OsStr::from_bytes(&folder))).is_some_and(|part| part != GitPart::Object)
            {
                let listing: Listing = postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?)?;
                let entries = listing.iter().filter(|(name, _)| *name != b"index");
                let nodes: Vec<_> = entries.map(|(name, entry)| (name, &entry.node)).collect();
                hasher.update(&postcard::to_stdvec(&(folder.as_slice(), nodes))?);
            }
        }
        Ok(hasher.finalize().as_bytes().to_vec())
    }
}

/// The digest was taken when the run ended, so it does not show what somebody else did while it ran.
fn has_changed_meanwhile<'a>(record: &Record, paths: impl Iterator<Item = &'a PathBuf>) -> Result<bool, SnapshotError> {
    let during_run = record.opened.saturating_sub(FILE_CLOCK_LAG)..=record.closed.unwrap_or(i64::MAX);
    let mut cursor = FolderCursor::default();
    for path in paths {
        let suspect_times = match GitPart::of(path) {
            Some(GitPart::History | GitPart::RemoteRef) => during_run.clone(),
            // The digest leaves out the indexes, and that of another work tree may stage the same file.
            Some(GitPart::Index) => *during_run.start()..=i64::MAX,
            _ => continue,
        };
        let file = cursor.find(path)?.filter(|found| found.file_type() == FileType::RegularFile);
        if file.is_some_and(|file| suspect_times.contains(&file.changed())) {
            return Ok(true);
        }
    }
    Ok(false)
}
