//! Turns a grant's rights into what the file system looks like from inside.

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aforge_core::{Rights, Tier};
use aforge_inspect::{HostEnv, real_path};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use crate::{Overlay, SandboxError};

/// Each read-only file costs a mount.
const MAX_FILES_FROZEN: usize = 64;

/// Says which paths a command may write and which it cannot read.
///
/// Every path is real and exists. When several paths cover a file, the deepest decides.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    pub writable: Vec<PathBuf>,
    /// These paths are read-only, though they may lie beneath a writable one.
    pub frozen: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// These paths are readable, though they lie beneath a hidden one.
    pub revealed: Vec<PathBuf>,
    /// These paths cannot be read either, but their names show. Landlock keeps them back, which costs no mount.
    pub private: Vec<PathBuf>,
    /// These paths are readable, though they lie beneath a private one.
    pub readable: Vec<PathBuf>,
    /// Reading these fails loudly, so that git does not take them for deleted.
    pub forbidden: Vec<PathBuf>,
    /// Each pair is a file, and the copy that is read in its place. Without mounts, the supervisor hands that over.
    pub substitutes: Vec<(PathBuf, PathBuf)>,
    /// This folder replaces `/tmp` when Landlock cannot open `/tmp` without opening something frozen in it.
    pub spare_scratch: Option<PathBuf>,
    /// These granted folders were missing, and have been made. The command's own `mkdir` of each succeeds once.
    pub made_for_command: Vec<PathBuf>,
    pub overlays: Vec<Overlay>,
    /// In a throw-away run no real folder is mounted writable, and there is no network at all.
    pub is_throw_away: bool,
}

impl Layout {
    /// Works out the layout for `rights`, and creates the granted paths that are missing.
    ///
    /// `unsaved` are the project's files that its snapshot could not take.
    pub fn of(rights: &Rights, host_env: &HostEnv, tier: Tier, unsaved: &[PathBuf]) -> Result<Self, SandboxError> {
        let folders_to_replace_in: Vec<&Path> =
            rights.replace.iter().filter_map(|path| path.ancestors().skip(1).find(|folder| folder.exists())).collect();
        let mut layout = Self::default();
        layout.open_granted_paths(rights, host_env, &folders_to_replace_in);
        layout.frozen.extend(host_env.own.iter().cloned());
        layout.frozen.push(host_env.home.clone());
        if let Some(project) = &host_env.project {
            let folders = project.folders().into_iter().map(Path::to_owned);
            if rights.write_project || Self::cannot_freeze_project(host_env, tier) {
                layout.writable.extend(folders);
            } else {
                layout.frozen.extend(folders);
            }
        }
        if tier == Tier::Landlock && rights.transparent {
            // Landlock cannot allow a new entry in a folder and forbid one beneath it. Understood commands get both.
            layout.frozen.retain(|path| !is_under_any(path, &folders_to_replace_in));
        }
        if tier == Tier::Bubblewrap && rights.write_project {
            layout.freeze_hooks_and_unsaved(rights, host_env, unsaved);
        }
        for file in &host_env.hook_files {
            // Hook files in the project are left to the check on protected paths, which lets git replace them.
            if !is_guarded_in_project(file, host_env) {
                layout.frozen.push(file.clone());
            }
        }

        layout.hide(rights, host_env);
        if tier == Tier::Bubblewrap && !rights.network.direct.is_empty() && !rustix::process::geteuid().is_root() {
            // In a user namespace root's files seem to be nobody's, and ssh refuses to start if it reads one of these.
            let ssh_settings = PathBuf::from("/etc/ssh/ssh_config.d");
            if ssh_settings.is_dir() {
                layout.hidden.push(ssh_settings);
            }
        }
        if rights.transparent {
            // Tools write a new file beside the old one, and read it back. Under Landlock that takes the whole folder.
            for folder in &folders_to_replace_in {
                layout.hidden.retain(|hidden| !folder.starts_with(hidden));
                if tier == Tier::Landlock {
                    layout.hidden.retain(|hidden| !hidden.starts_with(folder));
                }
            }
        }

        layout.remove_needless_paths();
        if tier == Tier::Landlock
            && let Some(scratch) = host_env.scratch.first()
            && layout.frozen.iter().any(|path| path.starts_with(scratch))
        {
            layout.spare_scratch = Some(spare_scratch(scratch)?);
        }
        Ok(layout)
    }

    /// Makes the granted paths and the scratch folders writable, and creates the granted paths that are missing.
    fn open_granted_paths(&mut self, rights: &Rights, host_env: &HostEnv, folders_to_replace_in: &[&Path]) {
        for path in &rights.write {
            if ensure_exists(path, PathKind::File) {
                self.writable.push(path.clone());
            }
        }
        for path in &rights.caches {
            let was_missing = !path.exists();
            if ensure_exists(path, PathKind::Folder) {
                self.made_for_command.extend(was_missing.then(|| path.clone()));
                self.writable.push(path.clone());
            }
        }
        for folder in folders_to_replace_in {
            self.writable.push(folder.to_path_buf());
        }
        self.writable.extend(host_env.scratch.iter().cloned());
        if !rights.transparent {
            self.writable.extend(crate::devices::gpu_devices());
        }
    }

    /// Freezes git's hooks and the files that no snapshot holds, unless a person allowed them to change.
    fn freeze_hooks_and_unsaved(&mut self, rights: &Rights, host_env: &HostEnv, unsaved: &[PathBuf]) {
        let mut guarded = Vec::new();
        if let Some(project) = &host_env.project
            && let Some(git) = &project.git
        {
            guarded.push(git.common.join("hooks"));
        }
        guarded.extend(unsaved.iter().take(MAX_FILES_FROZEN).cloned());
        for path in guarded {
            let is_unguarded = rights.unguarded.iter().any(|free| path.starts_with(free) || free.starts_with(&path));
            if !is_unguarded && real_path(&path) == path {
                self.frozen.push(path);
            }
        }
    }

    /// Removes missing and repeated paths, and frozen paths that are also writable or lie beneath nothing writable.
    fn remove_needless_paths(&mut self) {
        for paths in [&mut self.writable, &mut self.frozen] {
            paths.retain(|path| path.exists());
            paths.sort();
            paths.dedup();
        }
        self.frozen.retain(|path| !self.writable.contains(path) && is_under_any(path, &self.writable));
    }

    /// Returns whether the project is writable whatever the grant says.
    ///
    /// With Landlock alone a project in `/tmp` is as writable as `/tmp`, so every command there needs a snapshot.
    pub fn cannot_freeze_project(host_env: &HostEnv, tier: Tier) -> bool {
        if tier != Tier::Landlock {
            return false;
        }
        let Some(project) = &host_env.project else {
            return false;
        };
        is_under_any(&project.root, &host_env.scratch) && !is_under_any(&host_env.home, &host_env.scratch)
    }

    /// Hides the secrets that the grant does not reveal, and always aforge's own files.
    fn hide(&mut self, rights: &Rights, host_env: &HostEnv) {
        let secrets = host_env.hidden.iter().filter(|secret| !is_revealed(secret, rights));
        for path in secrets.chain(&host_env.own) {
            // What the user cannot read needs no hiding.
            if rustix::fs::access(path, Access::READ_OK).is_ok() {
                self.hidden.push(real_path(path));
            }
        }
        self.hidden.sort();
        self.hidden.dedup_by(|inner, outer| inner.starts_with(outer));
        for path in rights.reveal.iter().chain(&rights.sockets) {
            if is_under_any(path, &self.hidden) && path.exists() && !is_under_any(path, &host_env.own) {
                self.revealed.push(path.clone());
            }
        }
    }

    /// Freezes those of the project's protected files that exist.
    ///
    /// Nothing checks these files between the calls to a server, so mounts must protect them.
    pub fn freeze_guarded_files(&mut self, host_env: &HostEnv) {
        let Some(project) = &host_env.project else {
            return;
        };
        let mut exposed = Vec::new();
        for path in project.guarded_paths() {
            if !path.exists() {
                continue;
            }
            let path = real_path(&path);
            if self.allows_change(&path) {
                exposed.push(path);
            }
        }
        self.writable.retain(|path| !exposed.contains(path));
        self.frozen.extend(exposed);
    }

    /// Returns whether a writable path covers `path` more closely than any frozen path does.
    pub(crate) fn allows_change(&self, path: &Path) -> bool {
        let Some(writable) = longest_prefix(path, &self.writable) else {
            return false;
        };
        let Some(frozen) = longest_prefix(path, &self.frozen) else {
            return true;
        };
        writable > frozen
    }
}

/// Says what to create at a granted path that does not exist yet.
#[derive(Clone, Copy)]
pub(crate) enum PathKind {
    File,
    Folder,
}

/// Returns whether `path` is one of `folders` or lies beneath one.
pub(crate) fn is_under_any(path: &Path, folders: &[impl AsRef<Path>]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// Returns whether `file` is one of the project's protected paths.
pub(crate) fn is_guarded_in_project(file: &Path, host_env: &HostEnv) -> bool {
    host_env.project.as_ref().is_some_and(|project| project.guarded(file).is_some())
}

/// Returns the length in bytes of the longest of `folders` that covers `path`.
pub(crate) fn longest_prefix(path: &Path, folders: &[PathBuf]) -> Option<usize> {
    folders.iter().filter(|folder| path.starts_with(folder)).map(|folder| folder.as_os_str().len()).max()
}

/// A secret is revealed by its own path. For an understood command, a folder above it reveals it too.
pub(crate) fn is_revealed(secret: &Path, rights: &Rights) -> bool {
    if rights.reveal.iter().any(|path| path == secret) {
        return true;
    }
    rights.transparent && is_under_any(secret, &rights.reveal)
}

/// Creates `path` if it is missing, because a right can only be attached to something that exists.
///
/// Returns false for a path that cannot be made, or that has become a symlink since it was judged. Such a path gets no
/// right, and the command meets the same refusal by itself.
fn ensure_exists(path: &Path, kind: PathKind) -> bool {
    if real_path(path) != path {
        tracing::debug!(?path, "a granted path leads through a symlink, so it stays read-only");
        return false;
    }
    if path.exists() {
        return true;
    }
    if let Err(error) = create(path, kind) {
        tracing::debug!(?path, %error, "could not create a granted path, so it stays read-only");
        return false;
    }
    true
}

fn create(path: &Path, kind: PathKind) -> io::Result<()> {
    match kind {
        PathKind::Folder => std::fs::create_dir_all(path),
        PathKind::File => {
            std::fs::create_dir_all(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
            std::fs::File::create_new(path)?;
            Ok(())
        }
    }
}

/// Returns this user's own folder in `scratch`, and makes it if it is missing. Fails if another user owns that path.
pub fn spare_scratch(scratch: &Path) -> Result<PathBuf, SandboxError> {
    let user = rustix::process::geteuid().as_raw();
    let path = scratch.join(format!("aforge-scratch-{user}"));
    let created = std::fs::DirBuilder::new().mode(0o700).create(&path);
    if let Ok(folder) = path.symlink_metadata()
        && folder.is_dir()
        && folder.uid() == user
    {
        return Ok(path);
    }
    let source = created.err().unwrap_or(io::ErrorKind::Other.into());
    Err(SandboxError::Prepare { path, source })
}
