//! Which parts of the home a command may read.
//!
//! No list of credential files is ever complete, so the home's dot-files are private. Readable are the programs on the
//! search path with their toolchains, and the caches and settings that tool files name.

use std::path::{Path, PathBuf};

use aforge_core::{may_be_secret, secrets_in, shape_markers};

use crate::project::{GitConfig, bytes_up_to};
use crate::text::among;
use crate::{HostEnv, real_path};

/// Snap keeps each program's home here, browsers' profiles included.
const PRIVATE_WITHOUT_DOT: &str = "snap";
/// These folders belong to many tools, so a program in one does not bring all of it along.
const SHARED_FOLDERS: &str = ".local .local/share .local/state .config .cache";
/// Of a tool's own dot-folder, these parts are its toolchain. Its logins lie beside them.
const TOOLCHAIN_PARTS: &str = "bin sbin lib lib64 libexec include share shims versions installs toolchains plugins \
    packages pkgs envs tools current sdk sdks runtime node_modules env";
const TOOLCHAIN_VARIABLES: &str = "CARGO_HOME RUSTUP_HOME JAVA_HOME GOROOT GOPATH GOMODCACHE GOCACHE VIRTUAL_ENV \
    CONDA_PREFIX MAMBA_ROOT_PREFIX NVM_DIR FNM_DIR PYENV_ROOT RBENV_ROOT ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR VOLTA_HOME \
    PNPM_HOME BUN_INSTALL SDKMAN_DIR DOTNET_ROOT ANDROID_HOME GEM_HOME GEM_PATH NODE_PATH PYTHONPATH PERL5LIB \
    LD_LIBRARY_PATH PKG_CONFIG_PATH TERMINFO SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE \
    CURL_CA_BUNDLE RIPGREP_CONFIG_PATH PLAYWRIGHT_BROWSERS_PATH";
/// Git stops, or works otherwise, if it cannot read a file that one of these settings names.
const GIT_PATH_KEYS: &str = "excludesfile attributesfile hookspath template templatedir allowedsignersfile \
    ignorerevsfile sslcainfo sslcapath";
const SIGNING_KEYS: &str = "gpgsign signingkey showsignature verifysignatures";
const MAX_GIT_FILES: usize = 16;
const MAX_LINKS_IN_FOLDER: usize = 256;
const MAX_SETTINGS_BYTES: u64 = 1 << 20;

/// What is private in the home, and what is readable within that. Every path is real.
#[derive(Debug, Default)]
pub struct HomeView {
    pub private: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    /// Git checks signatures against these files, which hold only public keys, though they often lie in `~/.ssh`.
    pub signers: Vec<PathBuf>,
    /// Whether the user's git settings mention signing.
    mentions_signing: bool,
}

/// A file in the home that holds a tool's settings, and may hold a token among them.
#[derive(Debug, Clone)]
pub struct SettingsFile {
    /// Its path from the home.
    pub path: String,
    /// The variable that tells the tool of another such file, then any `=` and the text to put before that file's path.
    pub redirect: String,
}

/// Reads a file of settings, unless it is missing, too large or not a plain file.
pub fn settings_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&bytes_up_to(path, MAX_SETTINGS_BYTES)?).into_owned())
}

impl HostEnv {
    /// Returns the view, which is worked out when it is first needed.
    pub fn home_view(&self) -> &HomeView {
        self.home_view.get_or_init(|| self.survey_home())
    }

    /// Says whether git's settings, the user's or the project's, suggest that it signs or checks signatures.
    pub fn uses_signatures(&self) -> bool {
        let mut keys = self.project.iter().flat_map(|project| project.config().entries()).map(|(key, _)| key);
        self.home_view().mentions_signing || keys.any(|key| among(key.rsplit('.').next().unwrap_or(key), SIGNING_KEYS))
    }

    /// Says whether `path` is in a private part of the home.
    pub fn is_private(&self, path: &Path) -> bool {
        let is_in_project = self.project.iter().flat_map(|it| it.folders()).any(|folder| path.starts_with(folder));
        if is_in_project || !path.starts_with(&self.home) {
            return false;
        }
        let view = self.home_view();
        let is_under = |folders: &[PathBuf]| folders.iter().any(|folder| path.starts_with(folder));
        let in_home = path.strip_prefix(&self.home).unwrap_or(path).to_string_lossy();
        let matches = |pattern: &String| pattern.contains('*') && aforge_core::wildcard(pattern, &in_home);
        is_under(&view.private) && !is_under(&view.readable) && !self.readable_in_home.iter().any(matches)
    }

    /// Says whether `path` is a tool's settings with a token among them. Commands get a copy without the token.
    pub(crate) fn is_settings_with_token(&self, path: &Path) -> bool {
        if !path.starts_with(&self.home) || self.project.as_ref().is_some_and(|it| path.starts_with(&it.root)) {
            return false;
        }
        if !self.settings_files.iter().any(|file| real_path(&self.home.join(&file.path)) == path) {
            return false;
        }
        let text = settings_text(path).unwrap_or_default();
        let is_token = |range| text.get(range).is_some_and(may_be_secret);
        secrets_in(&text, false).into_iter().any(|found| found.host.is_some() || is_token(found.range))
            || (shape_markers().any(|marker| text.contains(marker))
                && !aforge_core::Secrets::default().find(text.as_bytes()).is_empty())
    }

    fn survey_home(&self) -> HomeView {
        let mut view = HomeView::default();
        let mut names = Vec::new();
        for entry in std::fs::read_dir(&self.home).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.starts_with('.') && name != PRIVATE_WITHOUT_DOT {
                continue;
            }
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let path = if is_link { real_path(&entry.path()) } else { entry.path() };
            if path.starts_with(&self.home) && path != self.home {
                view.private.push(path);
            }
            names.push(name);
        }

        let mut readable = self.readable.clone();
        let settings = self.settings_files.iter().map(|file| &file.path);
        for listed in self.readable_in_home.iter().chain(settings) {
            let (top, rest) = listed.split_once('/').unwrap_or((listed, ""));
            for name in names.iter().filter(|name| !rest.contains('*') && aforge_core::wildcard(top, name)) {
                readable.push(self.home.join(name).join(rest).components().collect());
            }
        }
        self.add_toolchains(&mut readable);
        self.add_files_named_by_git(&mut readable, &mut view);
        for path in readable.iter().filter(|path| path.is_absolute() && path.exists()) {
            let real = real_path(path);
            if view.private.iter().any(|private| real.starts_with(private)) {
                view.readable.push(real);
            }
        }
        view
    }

    fn add_toolchains(&self, readable: &mut Vec<PathBuf>) {
        let paths_in = |name: &str| self.env.get(name).into_iter().flat_map(std::env::split_paths);
        for name in TOOLCHAIN_VARIABLES.split_whitespace() {
            readable.extend(paths_in(name).filter(|path| !self.is_shared(path)));
        }
        for folder in paths_in("PATH").filter(|folder| folder.is_absolute()).map(|folder| real_path(&folder)) {
            if !folder.starts_with(&self.home) || self.is_shared(&folder) || self.is_in_reach_of_commands(&folder) {
                continue;
            }
            self.add_toolchain_of(&folder, readable);
            // Installers such as pipx put a link on the search path, and the program elsewhere.
            let entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
            let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            for link in links.take(MAX_LINKS_IN_FOLDER) {
                let program = real_path(&link.path());
                if !readable.iter().any(|known| program.starts_with(known)) {
                    self.add_toolchain_of(program.parent().unwrap_or(&program), readable);
                    readable.push(program);
                }
            }
        }
    }

    /// A link that a command can plant must not open anything.
    fn is_in_reach_of_commands(&self, folder: &Path) -> bool {
        self.project.as_ref().is_some_and(|project| folder.starts_with(&project.root))
    }

    fn add_toolchain_of(&self, programs: &Path, readable: &mut Vec<PathBuf>) {
        let Ok(in_home) = programs.strip_prefix(&self.home) else { return };
        if self.is_shared(programs) {
            return;
        }
        let has_toolchain = programs.file_name().is_some_and(|name| among(&name.to_string_lossy(), "bin sbin shims"));
        let toolchain = programs.parent().filter(|_| has_toolchain).unwrap_or(programs);
        if toolchain == self.home.join(".local") {
            readable.extend(["bin", "lib", "lib64", "include", "libexec"].map(|part| toolchain.join(part)));
        } else if has_toolchain && in_home.components().count() <= 2 {
            readable.extend(TOOLCHAIN_PARTS.split_whitespace().map(|part| toolchain.join(part)));
        } else if self.is_shared(toolchain) {
            readable.push(programs.to_owned());
        } else {
            readable.push(toolchain.to_owned());
        }
    }

    fn is_shared(&self, folder: &Path) -> bool {
        folder == self.home || SHARED_FOLDERS.split(' ').any(|shared| folder == self.home.join(shared))
    }

    /// Only the user's own settings count, since a run can change a repository's for a moment.
    fn add_files_named_by_git(&self, readable: &mut Vec<PathBuf>, view: &mut HomeView) {
        let mut waiting = vec![self.home.join(".gitconfig"), self.home.join(".config/git/config")];
        for _ in 0..MAX_GIT_FILES {
            let Some(file) = waiting.pop() else { return };
            for (key, value) in GitConfig::read(&file).entries() {
                let name = key.rsplit('.').next().unwrap_or_default();
                let path =
                    value.strip_prefix("~/").map_or_else(|| file.with_file_name(value), |rest| self.home.join(rest));
                let is_include = key.starts_with("include") && name == "path";
                if is_include {
                    waiting.push(path.clone());
                }
                if name == "allowedsignersfile" && path.is_file() {
                    view.signers.push(real_path(&path));
                }
                view.mentions_signing |= among(name, SIGNING_KEYS);
                if (is_include || among(name, GIT_PATH_KEYS)) && !self.is_shared(&path) {
                    readable.push(path);
                }
            }
        }
    }
}
