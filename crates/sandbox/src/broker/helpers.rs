//! Makes the folder in which git finds the shims. It stands in for the folder of git's own helpers too.

use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aforge_inspect::real_path;

use super::{PROGRAM_VARIABLE, SHIM_ARGUMENT, User};
use crate::files::folder_for_version;

/// Git's own helpers lie in one of these, beneath the folder that it is installed in.
const HELPER_FOLDERS: [&str; 2] = ["lib/git-core", "libexec/git-core"];
/// This path in the folder leads to git itself.
pub(super) const REAL_GIT: &str = "shims/git";

/// Returns each script's path in the folder, and its text.
fn scripts() -> Vec<(String, String)> {
    let shim = format!("exec \"${PROGRAM_VARIABLE}\" {SHIM_ARGUMENT}");
    // Git starts its own helpers as `git`, and finds this first.
    let git =
        format!("case $1 in pack-objects | send-pack) {shim} \"$@\" ;; esac\nexec \"${{0%/*}}/{REAL_GIT}\" \"$@\"");
    let mut scripts =
        vec![("git".to_owned(), git), ("git-receive-pack".to_owned(), format!("{shim} receive-pack \"$@\""))];
    for name in ["ssh", "sign-openpgp", "sign-x509", "sign-ssh"] {
        scripts.push((format!("shims/{name}"), format!("{shim} {name} \"$@\"")));
    }
    scripts
}

/// Returns the folder, which is made under `state` once for each installation of git. There is none without git.
pub(super) fn folder(state: &Path, user: &User) -> io::Result<Option<PathBuf>> {
    let Some((program, helpers)) = installed_git(user) else { return Ok(None) };
    let scripts = scripts();
    let version = format!("{scripts:?}{program:?}{helpers:?}{:?}", helpers.metadata()?.modified()?);
    let all = state.join("git-helpers");
    let folder = folder_for_version(&all, &version);
    if folder.is_dir() {
        return Ok(Some(folder));
    }
    std::fs::create_dir_all(&all)?;
    let draft = tempfile::tempdir_in(&all)?;
    std::fs::create_dir(draft.path().join("shims"))?;
    symlink(program, draft.path().join(REAL_GIT))?;
    for (name, text) in &scripts {
        std::fs::write(draft.path().join(name), format!("#!/bin/sh\n{text}\n"))?;
        std::fs::set_permissions(draft.path().join(name), PermissionsExt::from_mode(0o755))?;
    }
    for helper in helpers.read_dir()? {
        let helper = helper?;
        if !draft.path().join(helper.file_name()).exists() {
            symlink(helper.path(), draft.path().join(helper.file_name()))?;
        }
    }
    // Another run may have made the same folder meanwhile.
    match std::fs::rename(draft.path(), &folder) {
        Err(error) if !folder.is_dir() => Err(error),
        _ => Ok(Some(folder)),
    }
}

/// Returns the first git on the search path whose helpers can be found, and their folder. Nothing is run.
pub(super) fn installed_git(user: &User) -> Option<(PathBuf, PathBuf)> {
    // Inside another aforge's sandbox, that one's folder of shims is named and is on the search path.
    let has_shims = |folder: &PathBuf| folder.join(REAL_GIT).exists();
    let named = std::env::var_os("GIT_EXEC_PATH").map(PathBuf::from).filter(|it| it.is_dir() && !has_shims(it));
    user.search_path().into_iter().filter(|folder| folder.join("git").is_file() && !has_shims(folder)).find_map(
        |folder| {
            let program = real_path(&folder.join("git"));
            let prefix = program.parent()?.parent()?;
            let own = HELPER_FOLDERS.map(|name| prefix.join(name)).into_iter().find(|folder| folder.is_dir());
            Some((program.clone(), named.clone().or(own)?))
        },
    )
}
