//! Builds the file system of a throw-away run. The run may write what the real run could, and all of that lands in a
//! temporary folder.

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::{Rights, Tier};
use aforge_inspect::HostEnv;
use rustix::fs::Access;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::layout::{PathKind, is_guarded_in_project, is_under_any};
use crate::{Layout, SandboxError};

/// Describes one overlayfs mount.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overlay {
    /// The run sees this real folder, and never changes it.
    pub lower: PathBuf,
    /// The run's changes land in this folder.
    pub upper: PathBuf,
    /// Overlayfs needs this empty folder for its own use.
    pub work: PathBuf,
}

/// Holds the upper layers, and removes them when it is dropped.
pub struct Layers(TempDir);

impl Layers {
    /// Returns the temporary folder that holds the layers.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes the temporary folder in a place that none of the `lowers` covers.
    fn outside(lowers: &[&Path], host_env: &HostEnv) -> io::Result<Self> {
        let own_folder = host_env.own.first().map(PathBuf::as_path);
        for place in own_folder.into_iter().chain([Path::new("/var/tmp"), Path::new("/dev/shm")]) {
            if is_under_any(place, lowers) {
                continue;
            }
            match private_folder(place) {
                Ok(folder) => return Ok(Self(folder)),
                Err(error) => tracing::debug!(?place, %error, "could not make a folder for a preview's layers"),
            }
        }
        Err(io::Error::other("there is no folder to hold what it would write"))
    }

    /// Makes the folders of an overlay on `lower`, and creates in it the writable paths that `lower` lacks.
    fn add_overlay(&self, number: usize, lower: &Path, writable: &[WritablePath]) -> io::Result<Overlay> {
        let upper = self.path().join(format!("upper-{number}"));
        let work = self.path().join(format!("work-{number}"));
        std::fs::create_dir(&upper)?;
        std::fs::create_dir(&work)?;
        std::fs::set_permissions(&upper, lower.metadata()?.permissions())?;
        // A right can only be attached to something that exists.
        for WritablePath { path, kind } in writable {
            if path.exists() || nearest_folder(path) != Some(lower) {
                continue;
            }
            let in_upper = upper.join(path.strip_prefix(lower).map_err(io::Error::other)?);
            match kind {
                PathKind::Folder => std::fs::create_dir_all(&in_upper)?,
                PathKind::File => {
                    std::fs::create_dir_all(in_upper.parent().unwrap_or(&upper))?;
                    std::fs::File::create(&in_upper)?;
                }
            }
        }
        Ok(Overlay { lower: lower.to_owned(), upper, work })
    }
}

impl Drop for Layers {
    /// The kernel leaves its work folders with no access at all, and a command can do the same.
    fn drop(&mut self) {
        let mut pending = vec![self.path().to_owned()];
        while let Some(folder) = pending.pop() {
            // A folder that cannot be opened is left behind, which does no harm.
            let _ = rustix::fs::chmod(&folder, rustix::fs::Mode::RWXU);
            let Ok(entries) = std::fs::read_dir(folder) else {
                continue;
            };
            for entry in entries.flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(entry.path());
                }
            }
        }
    }
}

/// Names a path that the run may write, and what to create there if it is missing.
struct WritablePath {
    path: PathBuf,
    kind: PathKind,
}

impl Layout {
    /// Returns the layout of a throw-away run, and the layers that receive its writes.
    ///
    /// The layout reveals no secret, whatever `rights` would reveal.
    pub fn throw_away(rights: &Rights, host_env: &HostEnv) -> Result<(Self, Layers), SandboxError> {
        let mut layout = Self::of(&Rights::default(), host_env, Tier::Bubblewrap, &[])?;
        layout.is_throw_away = true;
        let writable = writable_paths(&layout, rights, host_env);
        let mut lowers: Vec<&Path> = writable.iter().filter_map(|entry| nearest_folder(&entry.path)).collect();
        // bubblewrap makes a new /dev.
        lowers.retain(|path| !path.starts_with("/dev"));
        lowers.sort();
        lowers.dedup();

        let layers = Layers::outside(&lowers, host_env)?;
        for (number, lower) in lowers.iter().enumerate() {
            layout.overlays.push(layers.add_overlay(number, lower, &writable)?);
        }
        layout.frozen = host_env.hook_files.iter().filter(|file| file.exists()).cloned().collect();
        layout.frozen.retain(|file| !is_guarded_in_project(file, host_env));
        layout.writable = writable.into_iter().map(|entry| entry.path).collect();
        Ok((layout, layers))
    }
}

/// Returns the paths that the real run could write.
fn writable_paths(layout: &Layout, rights: &Rights, host_env: &HostEnv) -> Vec<WritablePath> {
    let mut folders = layout.writable.clone();
    folders.extend(rights.caches.iter().cloned());
    if rights.write_project
        && let Some(project) = &host_env.project
    {
        folders.extend(project.folders().into_iter().map(Path::to_owned));
    }
    for path in &rights.replace {
        if let Some(folder) = path.parent().and_then(nearest_folder) {
            folders.push(folder.to_owned());
        }
    }
    let mut writable = Vec::new();
    for path in folders {
        writable.push(WritablePath { path, kind: PathKind::Folder });
    }
    for path in &rights.write {
        writable.push(WritablePath { path: path.clone(), kind: PathKind::File });
    }
    // The top of an overlay is the user's own, so one that the user could not write would mislead.
    writable.retain(|entry| {
        let nearest = entry.path.ancestors().find(|path| path.exists());
        nearest.is_some_and(may_write) && !is_under_any(&entry.path, &layout.hidden)
    });
    writable
}

/// Returns `path` if it is a folder, and otherwise the nearest folder above it that exists.
fn nearest_folder(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.is_dir())
}

fn may_write(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}

fn private_folder(place: &Path) -> io::Result<TempDir> {
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().prefix("aforge-preview-").permissions(mode).tempdir_in(place)
}
