//! Facts about how a project is set up, from which `doctor` works out what to try.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_inspect::{absolute_paths_in, real_path, settings_text};

use crate::ProjectContext;

/// Husky keeps a team's hooks in this folder, and has git run them through the folder `_` in it.
const HUSKY: &str = ".husky";

impl ProjectContext {
    /// Returns the names of the project's git remotes.
    pub fn remotes(&self) -> Vec<&str> {
        self.host_env.project.iter().flat_map(|project| project.remotes()).collect()
    }

    /// Says whether the project is a git repository in which commits or tags may be signed.
    pub fn may_sign(&self) -> bool {
        self.host_env.project.as_ref().is_some_and(|project| project.git.is_some()) && self.host_env.uses_signatures()
    }

    /// Says whether the project has husky's hooks, and git has not been told of them yet.
    pub fn has_uninstalled_husky(&self) -> bool {
        let Some(project) = &self.host_env.project else { return false };
        let husky = project.root.join(HUSKY);
        husky.is_dir() && project.hooks_folder().is_some_and(|folder| !folder.starts_with(&husky))
    }

    /// Returns the git hooks that are switched on.
    pub fn hooks(&self) -> Vec<PathBuf> {
        let Some(folder) = self.host_env.project.as_ref().and_then(|project| project.hooks_folder()) else {
            return Vec::new();
        };
        let folder = folder.parent().filter(|above| above.ends_with(HUSKY)).unwrap_or(folder);
        let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_hook = |file: &PathBuf| {
            file.is_file() && file.file_name().is_some_and(|name| !name.to_string_lossy().contains('.'))
        };
        let mut hooks: Vec<PathBuf> = files.filter(is_hook).collect();
        hooks.sort();
        hooks
    }

    /// Returns the files in the home that a script names, and that commands are kept from reading.
    pub fn concealed_files_named_in(&self, script: &Path) -> Vec<PathBuf> {
        let text = settings_text(script).unwrap_or_default();
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#') || line.starts_with("#!"));
        let mut files = Vec::new();
        for path in lines.flat_map(|line| absolute_paths_in(line, self.home())) {
            let real = real_path(&path);
            let is_concealed = || self.host_env.is_private(&real) || self.hides(&real);
            if real.is_file() && is_concealed() && !files.contains(&real) {
                files.push(real);
            }
        }
        files
    }

    /// Explains why root cannot write the project in the sandbox, if that is because another user owns it.
    pub fn ownership_problem(&self) -> Option<String> {
        const WRITABLE_BY_GROUP: u32 = 0o020;
        const WRITABLE_BY_ALL: u32 = 0o002;
        let root = self.project().filter(|_| rustix::process::geteuid().is_root())?;
        let git = self.host_env.project.as_ref()?.git.as_ref().map(|git| git.common.as_path());
        [root].into_iter().chain(git).find_map(|folder| {
            let status = folder.metadata().ok()?;
            let is_roots_group = status.gid() == rustix::process::getegid().as_raw();
            let needed = if is_roots_group { WRITABLE_BY_GROUP } else { WRITABLE_BY_ALL };
            (status.uid() != 0 && status.mode() & needed == 0).then(|| {
                format!(
                    "user {} owns {}, and in the sandbox root has no power over other users' files; run the agent as that \
                     user, which in a dev container `remoteUser` sets",
                    status.uid(),
                    folder.display()
                )
            })
        })
    }
}
