//! Starts git on a repository that a run may have tampered with, and gives it none of that repository's settings.

use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// The search path is not used, since a governed command may be able to write to a folder on it.
const PLACES: [&str; 4] = ["/usr/bin/git", "/usr/local/bin/git", "/bin/git", "/run/current-system/sw/bin/git"];

/// An empty repository of aforge's own, through which another's objects are read.
pub(crate) struct PlainGit {
    program: &'static str,
    repository: TempDir,
    objects: PathBuf,
}

impl PlainGit {
    /// Makes the repository in `state`, where no command can change it, for the repository whose folder is `common`.
    pub(crate) fn new(common: &Path, state: &Path) -> io::Result<Self> {
        let program = PLACES.into_iter().find(|path| Path::new(path).is_file()).ok_or(io::ErrorKind::NotFound)?;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state)?;
        let repository = TempDir::with_prefix_in("git-", state)?;
        let settings = aforge_inspect::settings_text(&common.join("config")).unwrap_or_default().to_ascii_lowercase();
        let is_set = |key: &str, value: &str| {
            settings.lines().any(|line| line.split(['=', ' ', '\t']).filter(|word| !word.is_empty()).eq([key, value]))
        };
        let mut config = "[core]\nrepositoryformatversion = 1\nbare = true\n[extensions]\n".to_owned();
        for (key, value) in [("objectformat", "sha256"), ("refstorage", "reftable")] {
            if is_set(key, value) {
                config.push_str(&format!("{key} = {value}\n"));
            }
        }
        std::fs::write(repository.path().join("config"), config)?;
        std::fs::write(repository.path().join("HEAD"), "ref: refs/heads/main\n")?;
        std::fs::create_dir(repository.path().join("refs"))?;
        Ok(Self { program, repository, objects: common.join("objects") })
    }

    /// Lets git see the remote-tracking refs too.
    pub(crate) fn with_remote_refs(self, common: &Path) -> io::Result<Self> {
        for name in ["refs/remotes", "packed-refs", "reftable"] {
            // Git would wait for ever on a pipe.
            if common.join(name).metadata().is_ok_and(|file| file.is_dir() || file.is_file()) {
                symlink(common.join(name), self.repository.path().join(name))?;
            }
        }
        Ok(self)
    }

    /// Returns git's command, with no arguments yet.
    #[expect(
        clippy::disallowed_methods,
        reason = "git only reads objects here, with no setting that a run could choose"
    )]
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command.current_dir(self.repository.path()).env_clear().stderr(Stdio::null());
        command.env("GIT_DIR", self.repository.path()).env("GIT_OBJECT_DIRECTORY", &self.objects);
        command.env("GIT_CONFIG_NOSYSTEM", "1");
        command
    }
}
