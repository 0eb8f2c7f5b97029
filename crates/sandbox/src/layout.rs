//! Turns a grant's rights into what the file system looks like from inside.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aforge_core::{Rights, Tier};
use aforge_inspect::{HostEnv, real_path};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::{Overlay, SandboxError};

/// Each read-only file costs a mount.
const MAX_FILES_FROZEN: usize = 64;

/// Every path is real and exists. Of the paths that cover a file, the deepest decides.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    pub writable: Vec<PathBuf>,
    /// Not writable, though they may lie beneath something that is.
    pub frozen: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// Readable, though they lie beneath something hidden.
    pub revealed: Vec<PathBuf>,
    /// Stands in for `/tmp` where Landlock cannot open that without opening something frozen in it.
    pub spare_scratch: Option<PathBuf>,
    pub overlays: Vec<Overlay>,
    /// Then no real folder is mounted writable, and there is no network at all.
    pub is_throw_away: bool,
}

impl Layout {
    /// `unsaved` are the project's files that its snapshot could not take.
    pub fn of(rights: &Rights, host_env: &HostEnv, tier: Tier, unsaved: &[PathBuf]) -> Result<Self, SandboxError> {
        let folders_to_replace_in: Vec<&Path> =
            rights.replace.iter().filter_map(|path| path.ancestors().skip(1).find(|folder| folder.exists())).collect();
        let files = rights.write.iter().filter_map(|path| made(path, false));
        let folders = rights.caches.iter().filter_map(|path| made(path, true));
        let opened = folders_to_replace_in.iter().copied().chain(host_env.scratch.iter().map(PathBuf::as_path));
        let mut layout = Self {
            writable: files.chain(folders).chain(opened.map(Path::to_owned)).collect(),
            frozen: host_env.own.iter().chain([&host_env.home]).cloned().collect(),
            ..Self::default()
        };
        let is_writable = rights.write_project || Self::cannot_freeze_project(host_env, tier);
        let project = host_env.project.iter().flat_map(|project| project.folders()).map(Path::to_owned);
        if is_writable {
            layout.writable.extend(project)
        } else {
            layout.frozen.extend(project)
        }
        if tier == Tier::Landlock && rights.transparent {
            // Landlock cannot allow a new entry in a folder and forbid one beneath it. Understood commands get both.
            layout.frozen.retain(|path| !folders_to_replace_in.iter().any(|folder| path.starts_with(folder)));
        }
        if tier == Tier::Bubblewrap && rights.write_project {
            let hooks = host_env.project.iter().filter_map(|project| Some(project.git.as_ref()?.common.join("hooks")));
            let is_unguarded =
                |path: &PathBuf| rights.unguarded.iter().any(|free| path.starts_with(free) || free.starts_with(path));
            let guarded = hooks.chain(unsaved.iter().take(MAX_FILES_FROZEN).cloned());
            layout.frozen.extend(guarded.filter(|path| !is_unguarded(path) && real_path(path) == *path));
        }
        // Those in the project are left to the guard, which lets git replace them.
        let is_in_project =
            |file: &&PathBuf| host_env.project.as_ref().is_some_and(|project| project.guarded(file).is_some());
        layout.frozen.extend(host_env.hook_files.iter().filter(|file| !is_in_project(file)).cloned());
        layout.hide(rights, host_env);
        if tier == Tier::Bubblewrap && !rights.network.direct.is_empty() && !rustix::process::geteuid().is_root() {
            // In a user namespace root's files seem to be nobody's, and ssh refuses to start if it reads one of these.
            layout.hidden.extend(Some(PathBuf::from("/etc/ssh/ssh_config.d")).filter(|folder| folder.is_dir()));
        }
        if rights.transparent {
            // Tools write a new file beside the old one, and read it back. Under Landlock that takes the whole folder.
            let is_in_the_way = |hidden: &PathBuf, folder: &&Path| {
                folder.starts_with(hidden) || (tier == Tier::Landlock && hidden.starts_with(folder))
            };
            layout.hidden.retain(|hidden| !folders_to_replace_in.iter().any(|folder| is_in_the_way(hidden, folder)));
        }
        for paths in [&mut layout.writable, &mut layout.frozen] {
            paths.retain(|path| path.exists());
            paths.sort();
            paths.dedup();
        }
        let writable = layout.writable.clone();
        layout.frozen.retain(|path| !writable.contains(path) && writable.iter().any(|folder| path.starts_with(folder)));
        if let Some(scratch) = host_env.scratch.first().filter(|_| tier == Tier::Landlock)
            && layout.frozen.iter().any(|path| path.starts_with(scratch))
        {
            layout.spare_scratch = Some(spare_scratch(scratch)?);
        }
        Ok(layout)
    }

    /// With Landlock alone a project in `/tmp` is as writable as `/tmp`, so every command there needs a snapshot.
    pub fn cannot_freeze_project(host_env: &HostEnv, tier: Tier) -> bool {
        let in_scratch = |path: &Path| host_env.scratch.iter().any(|scratch| path.starts_with(scratch));
        tier == Tier::Landlock
            && host_env.project.as_ref().is_some_and(|project| in_scratch(&project.root) && !in_scratch(&host_env.home))
    }

    fn hide(&mut self, rights: &Rights, host_env: &HostEnv) {
        let is_lent = |hidden: &PathBuf| {
            rights.reveal.iter().any(|path| path == hidden || (rights.transparent && hidden.starts_with(path)))
        };
        let secrets = host_env.hidden.iter().filter(|hidden| !is_lent(hidden));
        // What the user cannot read needs no hiding.
        let readable = secrets.chain(&host_env.own).filter(|path| rustix::fs::access(*path, Access::READ_OK).is_ok());
        self.hidden = readable.map(|path| real_path(path)).collect();
        self.hidden.sort();
        self.hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        let is_under_cover =
            |path: &&PathBuf| self.hidden.iter().any(|hidden| path.starts_with(hidden)) && path.exists();
        let is_own = |path: &&PathBuf| host_env.own.iter().any(|own| path.starts_with(own));
        self.revealed = rights
            .reveal
            .iter()
            .chain(&rights.sockets)
            .filter(is_under_cover)
            .filter(|path| !is_own(path))
            .cloned()
            .collect();
    }

    /// No guard watches a server between its calls, so mounts protect those of the files that exist.
    pub fn freeze_guarded_files(&mut self, host_env: &HostEnv) {
        let guarded = host_env.project.iter().flat_map(|project| project.guarded_paths()).filter(|path| path.exists());
        let exposed: Vec<PathBuf> =
            guarded.map(|path| real_path(&path)).filter(|path| self.allows_change(path)).collect();
        self.writable.retain(|path| !exposed.contains(path));
        self.frozen.extend(exposed);
    }

    pub(crate) fn allows_change(&self, path: &Path) -> bool {
        let deepest = |paths: &[PathBuf]| {
            paths.iter().filter(|folder| path.starts_with(folder)).map(|folder| folder.as_os_str().len()).max()
        };
        deepest(&self.writable) > deepest(&self.frozen)
    }
}

/// A right can only be attached to something that exists. A path that cannot be made, or that has become a symlink
/// since it was judged, gets no right, and the command meets the same refusal by itself.
fn made(path: &Path, is_folder: bool) -> Option<PathBuf> {
    if real_path(path) != path {
        return None;
    }
    if !path.exists() {
        std::fs::create_dir_all(if is_folder { path } else { path.parent()? }).ok()?;
        if !is_folder {
            std::fs::File::create_new(path).ok()?;
        }
    }
    Some(path.to_owned())
}

/// A folder of this user's own in `/tmp`.
pub fn spare_scratch(scratch: &Path) -> Result<PathBuf, SandboxError> {
    let user = rustix::process::geteuid().as_raw();
    let path = scratch.join(format!("aforge-scratch-{user}"));
    let created = std::fs::DirBuilder::new().mode(0o700).create(&path);
    match (path.symlink_metadata(), created) {
        (Ok(folder), _) if folder.is_dir() && folder.uid() == user => Ok(path),
        (_, created) => {
            Err(SandboxError::Prepare { path, source: created.err().unwrap_or(std::io::ErrorKind::Other.into()) })
        }
    }
}
