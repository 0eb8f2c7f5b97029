//! Runs the user's own programs outside the sandbox, with no program or setting that a command could have chosen.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aforge_inspect::{absolute_paths_in, real_path};

const MAX_OUTPUT_LEN: u64 = 16 << 20;
/// A program that asks nobody anything is stopped after this long.
pub(super) const QUICK_TIMEOUT: Duration = Duration::from_secs(10);
/// One that may ask for a passphrase or a touch of a key gets this long.
pub(super) const PROMPT_TIMEOUT: Duration = Duration::from_secs(300);
/// A variable that begins with one of these can make a program load code, or choose git's repository.
const DROPPED_PREFIXES: [&str; 9] =
    ["PYTHON", "NODE_", "RUBY", "PERL", "BASH_", "GIT_DIR", "GIT_WORK_TREE", "GIT_EXEC_PATH", "GIT_COMMON_DIR"];
/// These files in the home have settings that can name programs.
const SETTINGS_IN_HOME: [&str; 3] = [".gnupg/gpg.conf", ".gnupg/gpg-agent.conf", ".gitconfig"];

/// With one of these settings, git logs in or connects in a way that the proxy cannot repeat.
const OWN_CONNECTION_KEYS: [&str; 4] = [".sslcert", ".emptyauth", ".cookiefile", ".pinnedpubkey"];

/// The user, as whom the broker logs in and signs.
pub struct User {
    pub(super) home: PathBuf,
    /// Git's settings are read as they apply in this folder.
    project: Option<PathBuf>,
    /// Commands can change what is in these folders.
    writable: Vec<PathBuf>,
    settings: OnceLock<Result<Vec<Setting>, String>>,
}

/// One of git's settings.
struct Setting {
    key: String,
    value: String,
    /// A command can change the repository's own settings for a moment, before the guard puts them back.
    is_repositorys: bool,
}

impl User {
    /// Describes the user for a run in `project`. `writable` are the real paths that commands can change.
    pub fn new(home: PathBuf, project: Option<PathBuf>, writable: Vec<PathBuf>) -> Self {
        Self { home, project, writable, settings: OnceLock::new() }
    }

    /// Says whether a command could choose what is at `path`. A home that lies in `/tmp` is not writable for that.
    pub fn is_writable(&self, path: &Path) -> bool {
        let covers = |path: &Path, folder: &PathBuf| {
            path.starts_with(folder) && !(path.starts_with(&self.home) && self.home.starts_with(folder))
        };
        let real = real_path(path);
        self.writable.iter().any(|folder| covers(&real, folder) || covers(path, folder))
    }

    /// Yields the folders on the search path that no command can change.
    pub fn search_path(&self) -> Vec<PathBuf> {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let folders = std::env::split_paths(&search_path).chain(["/usr/bin".into(), "/bin".into()]);
        folders.filter(|folder| folder.is_absolute() && !self.is_writable(folder)).collect()
    }

    /// Returns the command for one of the user's programs, with its three streams piped.
    #[expect(clippy::disallowed_methods, reason = "the broker runs the user's own git, ssh and signing programs")]
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, value) in std::env::vars_os() {
            let is_dropped = DROPPED_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix));
            if is_dropped
                || std::env::split_paths(&value).any(|path| self.project.iter().any(|root| path.starts_with(root)))
            {
                command.env_remove(name);
            }
        }
        command.env("PATH", std::env::join_paths(self.search_path()).unwrap_or_default());
        command.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Returns git's settings, or the reason why nothing may be run with them.
    fn settings(&self) -> Result<&[Setting], String> {
        self.settings.get_or_init(|| self.read_settings()).as_deref().map_err(String::clone)
    }

    /// Fails, with the reason, if a command could have changed the settings with which git would run.
    pub(super) fn check_settings(&self) -> Result<(), String> {
        self.settings().map(drop)
    }

    fn read_settings(&self) -> Result<Vec<Setting>, String> {
        let exposed =
            |file: &Path| format!("commands can change {}, so the broker runs nothing with it", file.display());
        if let Some(file) = SETTINGS_IN_HOME.map(|name| self.home.join(name)).iter().find(|it| self.is_writable(it)) {
            return Err(exposed(file));
        }
        let mut git = self.command("git");
        let folder = self.project.as_deref().unwrap_or(Path::new("/"));
        git.current_dir(folder).args(["config", "--list", "-z", "--show-scope", "--show-origin"]);
        let listed = run(&mut git, b"", QUICK_TIMEOUT, &AtomicBool::new(false));
        let listed = listed.map_err(|error| format!("git's settings could not be read: {error}"))?;
        let listed = String::from_utf8_lossy(&listed.stdout);
        let mut settings = Vec::new();
        for [scope, origin, entry] in listed.split('\0').collect::<Vec<_>>().as_chunks().0 {
            let is_repositorys = !["system", "global", "command"].contains(scope);
            if let Some(file) = origin.strip_prefix("file:").map(|file| folder.join(file))
                && !is_repositorys
                && self.is_writable(&file)
            {
                return Err(exposed(&file));
            }
            let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            settings.push(Setting { key: key.to_owned(), value: value.to_owned(), is_repositorys });
        }
        Ok(settings)
    }

    /// Returns the last of these settings, if it names a program or a command that the broker may run.
    ///
    /// The repository's own word counts only if `is_harmless` says so. The error says why nothing may be run.
    pub(super) fn program(&self, keys: &[&str], is_harmless: fn(&str) -> bool) -> Result<Option<&str>, String> {
        let last = self.settings()?.iter().rfind(|setting| keys.contains(&setting.key.as_str()));
        let Some(Setting { key, value, is_repositorys }) = last.filter(|setting| !setting.value.is_empty()) else {
            return Ok(None);
        };
        if (*is_repositorys && !is_harmless(value)) || self.names_writable_path(value) {
            return Err(format!(
                "a command could have chosen what {key} runs; move it from the repository's git settings to your global ones"
            ));
        }
        Ok(Some(value))
    }

    /// Says whether any word of a shell command is a path that commands can change.
    pub(super) fn names_writable_path(&self, command: &str) -> bool {
        absolute_paths_in(command, &self.home).iter().any(|path| self.is_writable(path))
    }

    /// Returns what the user's `insteadOf` rules make of `addresses`, and the remotes that their own settings add.
    pub(super) fn rewritten(&self, addresses: &[String], trusts_repository: bool) -> Vec<String> {
        let mut rewritten = Vec::new();
        for Setting { key, value, is_repositorys } in self.settings().unwrap_or_default() {
            let base = key
                .strip_prefix("url.")
                .and_then(|rest| rest.strip_suffix(".insteadof").or(rest.strip_suffix(".pushinsteadof")));
            if let Some(base) = base.filter(|_| trusts_repository || !is_repositorys) {
                rewritten.extend(
                    addresses
                        .iter()
                        .filter_map(|it| it.strip_prefix(value.as_str()))
                        .map(|rest| format!("{base}{rest}")),
                );
            } else if !is_repositorys && key.starts_with("remote.") && key.ends_with("url") {
                rewritten.push(value.clone());
            }
        }
        rewritten
    }

    /// Asks the credential helpers for the login at `address`, and returns it as `user:password`.
    ///
    /// Unless `may_prompt` is set, they are told to give only what they have stored.
    pub(super) fn login_for(&self, address: &str, may_prompt: bool, has_ended: &AtomicBool) -> Option<String> {
        let mut git = self.command("git");
        if !may_prompt {
            git.env("GCM_INTERACTIVE", "never").env("GIT_ASKPASS", "").env_remove("SSH_ASKPASS");
        }
        git.env("GIT_TERMINAL_PROMPT", "0").args(["-c", "credential.helper="]);
        for setting in self.settings().ok()? {
            if setting.key.starts_with("credential.") && self.is_safe_for_login(setting) {
                git.arg("-c").arg(format!("{}={}", setting.key, setting.value));
            }
        }
        let question = format!("url={address}\n\n");
        let answer = run(git.args(["credential", "fill"]), question.as_bytes(), PROMPT_TIMEOUT, has_ended).ok()?;
        let answer = String::from_utf8(answer.stdout).ok()?;
        let field = |name: &str| answer.lines().find_map(|line| line.strip_prefix(name));
        Some(format!("{}:{}", field("username=")?, field("password=")?))
    }

    fn is_safe_for_login(&self, setting: &Setting) -> bool {
        // A helper that is only a name is one of git's own, or is on the search path.
        let is_only_name = setting.value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        (is_only_name || !setting.is_repositorys) && !self.names_writable_path(&setting.value)
    }

    /// Says whether the broker can do all that the user's git does to log in, so that git needs no credential of its own.
    pub fn is_served_by_broker(&self) -> bool {
        let is_beyond_broker = |setting: &Setting| {
            let is_of_proxy =
                setting.key.starts_with("http.") && OWN_CONNECTION_KEYS.iter().any(|it| setting.key.ends_with(it));
            is_of_proxy || (setting.key.starts_with("credential.") && !self.is_safe_for_login(setting))
        };
        self.ssh_command().is_ok() && self.settings().is_ok_and(|settings| !settings.iter().any(is_beyond_broker))
    }

    /// Yields the keys of the settings by which Git LFS remembers that a server wants a password.
    pub(super) fn lfs_access_keys(&self) -> impl Iterator<Item = &str> {
        let settings = self.settings().unwrap_or_default().iter().filter(|setting| setting.value == "basic");
        settings.map(|setting| setting.key.as_str()).filter(|key| key.starts_with("lfs.") && key.ends_with(".access"))
    }

    /// Returns the token with which `gh` is logged in to github.com, wherever it keeps that.
    pub fn github_token(&self) -> Option<String> {
        let mut gh = self.command("gh");
        let answer =
            run(gh.args(["auth", "token", "--hostname", "github.com"]), b"", QUICK_TIMEOUT, &AtomicBool::new(false))
                .ok()?;
        let token = String::from_utf8(answer.stdout).ok().filter(|_| answer.status.success())?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }
}

/// Runs a program with `input`, and returns what it printed.
pub(super) fn run(
    command: &mut Command,
    input: &[u8],
    timeout: Duration,
    has_ended: &AtomicBool,
) -> io::Result<Output> {
    // A daemon that the program starts would keep a pipe open, so its output goes to files in memory.
    let in_memory = |contents| crate::files::in_memory(contents, rustix::fs::MemfdFlags::CLOEXEC);
    let (stdin, stdout, stderr) = (in_memory(input)?, in_memory(b"")?, in_memory(b"")?);
    let mut child = command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let started = Instant::now();
    let status = wait(&mut child, || has_ended.load(Ordering::Relaxed) || started.elapsed() > timeout)?;
    let contents = |mut file: std::fs::File| {
        let mut bytes = Vec::new();
        io::Seek::rewind(&mut file)?;
        file.take(MAX_OUTPUT_LEN).read_to_end(&mut bytes).map(|_| bytes)
    };
    Ok(Output { status, stdout: contents(stdout)?, stderr: contents(stderr)? })
}

/// Waits for `child`, and kills it as soon as `should_stop` says so.
pub(super) fn wait(child: &mut Child, should_stop: impl Fn() -> bool) -> io::Result<ExitStatus> {
    let mut pause = Duration::from_micros(500);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if should_stop() {
            child.kill()?;
            child.wait()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(pause);
        pause = (pause + pause / 4).min(Duration::from_millis(20));
    }
}
