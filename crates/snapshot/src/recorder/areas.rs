//! Says how the files in each place are saved.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aforge_inspect::Project;

use crate::disk::FolderCursor;
use crate::{Record, SnapshotError, Store};

/// The Cache Directory Tagging Specification has a folder's owner mark it with this file.
const CACHE_TAG: &str = "CACHEDIR.TAG";

/// The kinds of place that a run can write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Area {
    /// This is the project's own work, or a path outside it that a person approved. Contents go into the store.
    Source,
    /// This is build output, which can be huge. Files are kept whole, and are not read.
    Output,
    /// This is anywhere else. Files are kept whole, and only what was there before the run matters.
    Scratch,
    /// This is inside the given large cache folder, whose owner can make it again. Nothing is saved.
    Cache(PathBuf),
}

/// Works out and remembers the area of each folder.
pub(super) struct Areas {
    pub project: Option<Project>,
    by_folder: HashMap<OsString, Area>,
}

impl Areas {
    /// With no project, every path is scratch.
    pub(super) fn new(project: Option<Project>) -> Self {
        Self { project, by_folder: HashMap::new() }
    }

    /// Returns the area that `path` lies in. A folder of build output or a cache does not lie in itself.
    pub(super) fn of(&mut self, path: &Path, store: &Store, record: &Record) -> Result<Area, SnapshotError> {
        let area = self.inside(path.parent().unwrap_or(path), store, record)?;
        if area == Area::Scratch && self.is_root(path, record) {
            return Ok(Area::Source);
        }
        Ok(area)
    }

    fn is_root(&self, path: &Path, record: &Record) -> bool {
        self.project.as_ref().is_some_and(|project| project.folders().contains(&path))
            || record.outside.iter().any(|root| root == path)
    }

    fn inside(&mut self, folder: &Path, store: &Store, record: &Record) -> Result<Area, SnapshotError> {
        if let Some(known) = self.by_folder.get(folder.as_os_str()) {
            return Ok(known.clone());
        }
        let mut area = if folder.parent().is_none() { Area::Scratch } else { self.of(folder, store, record)? };
        if area == Area::Source && self.project.as_ref().is_some_and(|project| is_output(project, folder)) {
            area =
                if is_disposable_cache(folder, store, record)? { Area::Cache(folder.to_owned()) } else { Area::Output };
        }
        self.by_folder.insert(folder.into(), area.clone());
        Ok(area)
    }
}

/// A guarded folder is never output, whatever its name, since the guard must see all that happens in it.
fn is_output(project: &Project, folder: &Path) -> bool {
    project.is_regenerable(folder)
        && project.guarded(folder).is_none()
        && !project.hooks_folder().is_some_and(|hooks| hooks.starts_with(folder))
}

/// Returns whether a folder is large and is tagged as a cache.
///
/// A run could tag the person's own work and then destroy it. So the tag must be older than the session, unless the
/// session made the whole folder.
fn is_disposable_cache(folder: &Path, store: &Store, record: &Record) -> Result<bool, SnapshotError> {
    let tag = folder.join(CACHE_TAG);
    let Some(tagged) = FolderCursor::default().find(&tag)?.map(|found| found.changed()) else { return Ok(false) };
    if Project::is_small(folder) {
        return Ok(false);
    }
    if tagged < store.first_in_session(record)?.opened {
        return Ok(true);
    }
    // The folder's tag is looked at too, since a folder that was renamed into place brings the person's files along.
    let sql = "SELECT 1 FROM records JOIN changes ON record = seq
               WHERE session = ?1 AND path IN (?2, ?3) AND before = x'00' AND claim = 0
               GROUP BY seq HAVING count(*) = 2
               AND NOT EXISTS (SELECT 1 FROM changes WHERE record = seq AND after = x'00')";
    let paths = (&record.session, folder.as_os_str().as_bytes(), tag.as_os_str().as_bytes());
    Ok(store.connection.prepare(sql)?.exists(paths)?)
}
