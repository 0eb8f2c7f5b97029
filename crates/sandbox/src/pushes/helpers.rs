//! Makes the folder of git's helpers in which `git` itself is the script that shows aforge each push.

use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::real_path;

const SCRIPT: &str = include_str!("git.sh");
/// Git's own helpers lie in one of these, beneath the folder that it is installed in.
const HELPER_FOLDERS: [&str; 2] = ["lib/git-core", "libexec/git-core"];

/// Returns the folder, which is made under `state` once for each installation of git. There is none without git.
pub(super) fn folder(state: &Path) -> io::Result<Option<PathBuf>> {
    let Some((program, helpers)) = installed_git() else { return Ok(None) };
    let version = format!("{SCRIPT}{program:?}{helpers:?}{:?}", helpers.metadata()?.modified()?);
    let all = state.join("git-helpers");
    let folder = all.join(Digest::of_bytes(version.as_bytes()).as_str().get(..16).unwrap_or_default());
    if folder.is_dir() {
        return Ok(Some(folder));
    }
    std::fs::create_dir_all(&all)?;
    let draft = tempfile::tempdir_in(&all)?;
    for helper in helpers.read_dir()? {
        let helper = helper?;
        if helper.file_name() != "git" {
            symlink(helper.path(), draft.path().join(helper.file_name()))?;
        }
    }
    symlink(program, draft.path().join("git-itself"))?;
    std::fs::write(draft.path().join("git"), SCRIPT)?;
    std::fs::set_permissions(draft.path().join("git"), PermissionsExt::from_mode(0o755))?;
    // Another run may have made the same folder meanwhile.
    match std::fs::rename(draft.path(), &folder) {
        Err(error) if !folder.is_dir() => Err(error),
        _ => Ok(Some(folder)),
    }
}

/// Returns the first git on the search path whose helpers can be found, and their folder. Nothing is run.
fn installed_git() -> Option<(PathBuf, PathBuf)> {
    let named = std::env::var_os("GIT_EXEC_PATH").map(PathBuf::from).filter(|folder| folder.is_dir());
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&search_path).chain(["/usr/bin".into()]);
    folders.filter(|folder| folder.is_absolute() && folder.join("git").is_file()).find_map(|folder| {
        let program = real_path(&folder.join("git"));
        let prefix = program.parent()?.parent()?;
        let own = HELPER_FOLDERS.map(|name| prefix.join(name)).into_iter().find(|folder| folder.is_dir());
        Some((program.clone(), named.clone().or(own)?))
    })
}
