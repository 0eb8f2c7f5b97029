//! The file system of a throw-away run: it may write what the real run could, and all of that lands in a folder of ours.

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::{Rights, Tier};
use aforge_inspect::HostEnv;
use rustix::fs::Access;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{Layout, SandboxError};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overlay {
    /// The real folder, which is not changed.
    pub lower: PathBuf,
    pub upper: PathBuf,
    pub work: PathBuf,
}

/// Holds the upper layers, and removes them when it is dropped.
pub struct Layers(TempDir);

impl Layers {
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Layers {
    /// The kernel leaves its work folders with no access at all, and a command can do the same.
    fn drop(&mut self) {
        let mut waiting = vec![self.path().to_owned()];
        while let Some(folder) = waiting.pop() {
            // What cannot be opened is only litter.
            let _ = rustix::fs::chmod(&folder, rustix::fs::Mode::RWXU);
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            waiting.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        }
    }
}

impl Layout {
    /// It reveals no secret, whatever `rights` would.
    pub fn throw_away(rights: &Rights, host_env: &HostEnv) -> Result<(Self, Layers), SandboxError> {
        let mut layout = Self { is_throw_away: true, ..Self::of(&Rights::default(), host_env, Tier::Bubblewrap, &[])? };
        let project = host_env.project.iter().flat_map(|project| project.folders()).filter(|_| rights.write_project);
        let replaced_in = rights.replace.iter().filter_map(|path| existing(path.parent()?));
        let folders =
            layout.writable.iter().chain(&rights.caches).map(PathBuf::as_path).chain(project).chain(replaced_in);
        let files = rights.write.iter().map(|path| (path.clone(), false));
        let mut writable: Vec<(PathBuf, bool)> = folders.map(|path| (path.to_owned(), true)).chain(files).collect();
        // The top of an overlay is the user's own, so one that the user could not write would mislead.
        writable.retain(|(path, _)| {
            let is_hidden = layout.hidden.iter().any(|hidden| path.starts_with(hidden));
            let is_open = path.ancestors().find(|it| it.exists()).is_some_and(may_write);
            is_open && !is_hidden
        });
        // bubblewrap makes a new /dev.
        let mut lowers: Vec<&Path> =
            writable.iter().filter_map(|(path, _)| existing(path)).filter(|path| !path.starts_with("/dev")).collect();
        lowers.sort();
        lowers.dedup();

        let places = host_env.own.iter().take(1).map(PathBuf::as_path).chain(["/var/tmp", "/dev/shm"].map(Path::new));
        let mut apart = places.filter(|place| !lowers.iter().any(|lower| place.starts_with(lower)));
        let layers = apart.find_map(|place| private_folder(place).ok());
        let layers = Layers(layers.ok_or(io::Error::other("there is no folder to hold what it would write"))?);
        for (number, lower) in lowers.iter().enumerate() {
            let [upper, work] = ["upper", "work"].map(|name| layers.path().join(format!("{name}-{number}")));
            [&upper, &work].into_iter().try_for_each(std::fs::create_dir)?;
            std::fs::set_permissions(&upper, lower.metadata()?.permissions())?;
            // A right can only be attached to something that exists.
            for (path, is_folder) in writable.iter().filter(|(path, _)| !path.exists() && existing(path) == Some(lower))
            {
                let made = upper.join(path.strip_prefix(lower).map_err(io::Error::other)?);
                std::fs::create_dir_all(made.ancestors().nth((!is_folder).into()).unwrap_or(&upper))?;
                (!is_folder).then(|| std::fs::File::create(&made)).transpose()?;
            }
            layout.overlays.push(Overlay { lower: lower.to_path_buf(), upper, work });
        }
        layout.frozen = host_env.hook_files.iter().filter(|file| file.exists()).cloned().collect();
        layout.frozen.retain(|file| host_env.project.as_ref().is_none_or(|project| project.guarded(file).is_none()));
        layout.writable = writable.into_iter().map(|(path, _)| path).collect();
        Ok((layout, layers))
    }
}

fn existing(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.is_dir())
}

fn may_write(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}

fn private_folder(place: &Path) -> io::Result<TempDir> {
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().prefix("aforge-preview-").permissions(mode).tempdir_in(place)
}
