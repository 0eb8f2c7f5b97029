//! The machine as an action finds it: whose home it is, which project, and what must stay out of sight.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use aforge_core::Place;

use crate::{Catalog, DatabaseProbe, HomeView, Project, SettingsFile, hazards};

/// The kernel's own limit on symlinks in one path.
const MAX_LINKS: usize = 40;

#[derive(Debug)]
pub struct HostEnv {
    pub home: PathBuf,
    pub project: Option<Project>,
    /// aforge's own state and settings.
    pub own: Vec<PathBuf>,
    /// Credentials, and whatever the settings hide. Some may not exist.
    pub hidden: Vec<PathBuf>,
    pub scratch: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
    /// Agents' settings that hold aforge's hook, or that could switch it off.
    pub hook_files: Vec<PathBuf>,
    pub jobs: Jobs,
    /// Variables whose value no command gets, so that expanding one shows nothing.
    pub concealed: Vec<String>,
    /// Says whether commands' writes are watched, so that a file of any size is saved before it is destroyed.
    pub has_journal: fn() -> bool,
    /// Says whether a file of the project is just as a remote's branch has it.
    pub is_upstream: fn(&Self, &Path) -> bool,
    /// Without this, no database on a server counts as saved.
    pub database_probe: Option<Arc<dyn DatabaseProbe>>,
    /// The paths that the settings make readable, though they would be private.
    pub readable: Vec<PathBuf>,
    /// The paths from the home that tool files make readable. `*` matches any text.
    pub(crate) readable_in_home: Vec<String>,
    pub settings_files: Vec<SettingsFile>,
    pub(crate) home_view: OnceLock<HomeView>,
    pub(crate) executable: Option<PathBuf>,
}

/// What governed commands still have running in the project.
#[derive(Debug, Default)]
pub struct Jobs {
    /// The outermost process of each one's sandbox.
    pub sandboxes: Vec<i32>,
    pub ports: Vec<u16>,
}

impl HostEnv {
    /// `cwd`, `home` and `own` must be real paths.
    pub fn survey(cwd: &Path, home: &Path, own: &[PathBuf], env: BTreeMap<String, String>) -> Self {
        let hidden = hazards::credential_paths(home, &env);
        let temporary = env.get("TMPDIR").map(|folder| real_path(Path::new(folder)));
        let temporary =
            temporary.filter(|folder| folder.is_absolute() && !hazards::is_system(folder) && !home.starts_with(folder));
        let scratch: Vec<PathBuf> =
            [real_path(Path::new("/tmp")), "/dev/shm".into()].into_iter().chain(temporary).collect();
        let can_be_project = |root: &Path| {
            !(home.starts_with(root)
                || hazards::is_system(root)
                || scratch.iter().take(2).any(|folder| folder == root)
                || own.iter().any(|path| root.starts_with(path))
                || hidden
                    .iter()
                    .any(|path| root.starts_with(path) || (path.starts_with(root) && root.starts_with(home))))
        };
        let executable = std::env::current_exe().ok();
        // Without a repository, a folder of settings or of installed programs is no project.
        let holds_settings = |root: &Path| {
            let in_home =
                root.strip_prefix(home).is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."));
            (in_home || executable.as_deref().and_then(Path::parent) == Some(root)) && !root.join(".git").exists()
        };
        let project = Project::around(cwd, |root| can_be_project(root) && !holds_settings(root));
        let (home, own, hook_files, jobs) = (home.to_owned(), own.to_vec(), Vec::new(), Jobs::default());
        Self {
            home,
            project,
            own,
            hidden,
            scratch,
            env,
            hook_files,
            jobs,
            concealed: Vec::new(),
            has_journal: || false,
            is_upstream: |_, _| false,
            database_probe: None,
            readable: Vec::new(),
            readable_in_home: Vec::new(),
            settings_files: Vec::new(),
            home_view: OnceLock::new(),
            executable,
        }
    }

    /// Takes from the tool files what their programs read in the home.
    pub fn learn_from(&mut self, tools: &Catalog) {
        self.readable_in_home = tools.readable_in_home();
        self.settings_files = tools.settings_files();
    }

    pub fn place(&self, path: &Path) -> Place {
        if let Some(place) = self.project.as_ref().and_then(|project| project.place(path)) {
            return place;
        }
        // A home or a project inside /tmp does not become scratch, and nor do the folders that lead to it.
        let kept = || self.own.iter().chain([&self.home]).chain(self.project.iter().map(|project| &project.root));
        let in_scratch = |folder: &PathBuf| {
            path.starts_with(folder)
                && path != folder
                && !kept().any(|kept| kept.starts_with(path) || (kept.starts_with(folder) && path.starts_with(kept)))
        };
        if self.scratch.iter().any(in_scratch) { Place::Scratch } else { Place::Outside }
    }

    /// Returns the folder in which the person's own programs keep their caches.
    pub fn users_cache(&self) -> PathBuf {
        let named = self.env.get("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        real_path(&named.unwrap_or_else(|| self.home.join(".cache")))
    }

    /// Returns the folder that commands get as theirs instead, since the person's holds code that runs outside the sandbox.
    pub fn run_cache(&self) -> PathBuf {
        self.users_cache().join("aforge-runs")
    }

    /// Whether showing this file would need a person.
    pub fn is_secret(&self, path: &Path) -> bool {
        self.is_hidden(path) || self.is_own(path) || self.is_project_secret(path)
    }

    /// Says whether a file is named like one that holds secrets. What is committed upstream is no secret.
    pub fn is_project_secret(&self, path: &Path) -> bool {
        hazards::has_secret_name(&path.to_string_lossy()) && !(self.is_upstream)(self, path)
    }

    pub(crate) fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden)) || self.is_settings_with_token(path)
    }

    pub(crate) fn is_own(&self, path: &Path) -> bool {
        self.own.iter().any(|own| path.starts_with(own))
    }
}

/// A process chooses its own name, which may hold brackets and need not be text.
pub fn parent_of(pid: i32) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&status).rsplit(')').next()?.split(' ').nth(2)?.parse().ok()
}

/// Resolves every symlink in a path that need not exist.
pub fn real_path(path: &Path) -> PathBuf {
    resolve(path, true, |path| std::fs::read_link(path).ok())
}

pub(crate) fn resolve(path: &Path, follow_last: bool, read_link: impl Fn(&Path) -> Option<PathBuf>) -> PathBuf {
    let reversed = |path: &Path| -> Vec<OsString> {
        let wanted = path.components().filter(|part| *part != Component::CurDir);
        wanted.rev().map(|part| part.as_os_str().to_owned()).collect()
    };
    let (mut resolved, mut waiting, mut links) = (PathBuf::new(), reversed(path), 0);
    while let Some(name) = waiting.pop() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        resolved.push(name);
        let may_follow = (follow_last || !waiting.is_empty()) && links < MAX_LINKS && resolved.as_os_str().len() < 4096;
        if let Some(target) = may_follow.then(|| read_link(&resolved)).flatten() {
            links += 1;
            resolved.pop();
            waiting.extend(reversed(&target));
        }
    }
    resolved
}
