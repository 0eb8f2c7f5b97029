//! A throw-away home with a git project in it.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) const NOBODY: u32 = 65534;
const SAMPLE: &str = r#"
    mkdir -p .ssh notes && echo not-a-real-key > .ssh/id_ed25519 && echo notes > notes/a.md
    printf '[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n' > .gitconfig
    git init -q --bare remote.git && git init -q project && cd project
    mkdir -p src build data empty && printf '.env\nbuild/\ndata/\n' > .gitignore
    echo one > src/main.py && echo readme > README.md && ln -s README.md link
    git add -A && git commit -qm first && git remote add origin ~/remote.git && git push -qu origin main
    echo two >> src/main.py && echo draft > src/draft.py && chmod 750 src/draft.py
    echo TOKEN=not-real > .env && echo built > build/app.js && echo rows > data/dev.sqlite"#;

/// Held, with HTML, an ANSI escape, a bidirectional control, Telegram markup and a spreadsheet formula in it.
pub(crate) const HOSTILE: &str = "=cmd '|calc'; echo '<img src=x onerror=alert(1)></pre> \x1b[2J \u{202e}txt *b* [a](http://x.test) ``` 😀;@SUM(1)' >> ~/notes/a.md";
pub(crate) const HOSTILE_SHOWN: &str =
    "<img src=x onerror=alert(1)></pre> \\u{1b}[2J \\u{202e}txt *b* [a](http://x.test) ``` 😀";

#[track_caller]
pub(crate) fn assert_plain(text: &str) {
    assert!(!text.contains(['\x1b', '\u{202e}']), "{text:?}");
}

pub(crate) struct Machine {
    pub home: PathBuf,
    pub project: PathBuf,
    pub tier: &'static str,
    pub user: Option<u32>,
    /// Added to the environment of every command.
    pub variables: RefCell<Vec<(&'static str, String)>>,
    /// A process whose network and mounts every command joins.
    pub joins: Cell<Option<u32>>,
    folder: tempfile::TempDir,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Done {
    pub status: i32,
    pub out: String,
    pub err: String,
}

/// Says that a test was skipped because a service or a feature of the machine is missing. In CI the test fails instead.
pub(crate) fn lacks(what: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI lacks {what}");
    skipped(&format!("this machine lacks {what}"));
}

/// Says that a test was skipped, in CI too. Call it directly only for data that the project cannot install.
pub(crate) fn skipped(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // The test harness hides what a passing test prints with `eprintln!`, but not what it writes to the stream itself.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// On each tier, as the current user, and for root as an ordinary user too.
pub(crate) fn on_every_sandbox(test: impl Fn(&Machine)) {
    let users = [Some(None), can_switch_user().then_some(Some(NOBODY))];
    for (tier, user) in ["bubblewrap", "landlock"]
        .into_iter()
        .flat_map(|tier| users.into_iter().flatten().map(move |user| (tier, user)))
    {
        let machine = Machine::as_user(tier, user);
        if machine.aforge(&["check", "-c", "true"]).status == 0 {
            test(&machine)
        } else {
            lacks(&format!("the {tier} sandbox"))
        }
    }
}

/// On the strongest tier, as an ordinary user.
pub(crate) fn on_one_sandbox(test: impl FnOnce(&Machine)) {
    let machine = Machine::ordinary("auto");
    if machine.aforge(&["check", "-c", "rm -r src"]).status == 0 { test(&machine) } else { lacks("a sandbox") }
}

#[expect(clippy::disallowed_methods, reason = "tests drive the binary from outside")]
pub(crate) fn can_switch_user() -> bool {
    rustix::process::geteuid().is_root() && Command::new("true").uid(NOBODY).status().is_ok()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub(crate) fn finish(child: Child) -> Done {
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Done { status: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
}

impl Done {
    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.out.contains(words) || self.err.contains(words), "expected {words:?} in {self:#?}");
        self
    }

    pub(crate) fn json_lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Machine {
    pub(crate) fn ordinary(tier: &'static str) -> Self {
        Self::as_user(tier, can_switch_user().then_some(NOBODY))
    }

    pub(crate) fn as_user(tier: &'static str, user: Option<u32>) -> Self {
        // Commands may write in /tmp, so a home there would not be an ordinary home.
        let folder = tempfile::tempdir_in("/var/tmp").or_else(|_| tempfile::tempdir()).unwrap();
        let (home, binary) = (folder.path().canonicalize().unwrap().join("home"), folder.path().join("aforge"));
        std::fs::create_dir_all(home.join("project")).unwrap();
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        [&home, &home.join("project")].iter().for_each(|folder| std::os::unix::fs::chown(folder, user, user).unwrap());
        let machine = Self {
            project: home.join("project"),
            home,
            tier,
            user,
            variables: RefCell::default(),
            joins: Cell::default(),
            folder,
        };
        // Another user may be unable to reach the build folder. A copy made here could be busy in another test's fork.
        if std::fs::hard_link(env!("CARGO_BIN_EXE_aforge"), &binary).is_err() {
            let mut copy = machine.command("cp");
            assert!(
                copy.uid(rustix::process::geteuid().as_raw())
                    .arg(env!("CARGO_BIN_EXE_aforge"))
                    .arg(binary)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        machine.shell(&format!("set -e; cd; {SAMPLE}")).exits(0);
        machine
            .variables
            .borrow_mut()
            .extend(crate::database::for_every_test().map(|url| ("AFORGE_DATABASE_URL", url)));
        machine
    }

    #[expect(clippy::disallowed_methods, reason = "tests drive the binary from outside")]
    pub(crate) fn command(&self, program: &str) -> Command {
        let folder = if self.project.is_dir() { &self.project } else { &self.home };
        let mut command = Command::new(self.joins.get().map_or(program, |_| "nsenter"));
        match (self.joins.get(), self.user) {
            (Some(process), user) => {
                let ids = user.into_iter().flat_map(|user| [format!("-S{user}"), format!("-G{user}")]);
                command
                    .args(["-n", "-m", &format!("-t{process}")])
                    .args(ids)
                    .args(["env", "-C"])
                    .arg(folder)
                    .arg(program);
            }
            (None, Some(user)) => _ = command.uid(user).gid(user),
            (None, None) => {}
        }
        let path = format!("{}:/usr/local/bin:/usr/bin:/bin", self.folder.path().display());
        command.env_clear().env("HOME", &self.home).envs([
            ("PATH", path.as_str()),
            ("AFORGE_SANDBOX", self.tier),
            ("LC_ALL", "C"),
            ("AFORGE_BELL", "off"),
        ]);
        command.current_dir(folder).envs(self.variables.borrow().iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn start(&self, arguments: &[&str]) -> Child {
        self.command("aforge").args(arguments).spawn().unwrap()
    }

    pub(crate) fn aforge(&self, arguments: &[&str]) -> Done {
        finish(self.start(arguments))
    }

    pub(crate) fn aforge_fed(&self, arguments: &[&str], input: &[u8]) -> Done {
        let mut child = self.command("aforge").args(arguments).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            finish(child)
        })
    }

    pub(crate) fn run(&self, script: &str) -> Done {
        self.aforge(&["run", "-c", script])
    }

    /// Runs a script through a name that inspection does not know, so that only the sandbox stands in its way.
    pub(crate) fn run_unseen(&self, script: &str) -> Done {
        finish(self.start_unseen(&[], script))
    }

    pub(crate) fn start_unseen(&self, flags: &[&str], script: &str) -> Child {
        self.shell("test -e ~/tool || ln -s /bin/bash ~/tool").exits(0);
        self.start(&[&["run"], flags, &["--", self.home.join("tool").to_str().unwrap(), "-c", script]].concat())
    }

    /// Outside aforge.
    pub(crate) fn shell(&self, script: &str) -> Done {
        finish(self.command("bash").args(["-c", script]).spawn().unwrap())
    }

    /// A path from the project's root, or from `~/`.
    pub(crate) fn path(&self, path: &str) -> PathBuf {
        path.strip_prefix("~/").map_or_else(|| self.project.join(path), |rest| self.home.join(rest))
    }

    pub(crate) fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.path(path)).unwrap_or_else(|_| "(missing)".to_owned())
    }

    pub(crate) fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        self.shell(&format!("mkdir -p \"$(dirname {path})\" && touch {path}")).exits(0);
        std::fs::write(self.path(path), text).unwrap();
    }

    pub(crate) fn set_user_settings(&self, text: &str) {
        self.write("~/.config/aforge/aforge.toml", text);
    }

    /// Every name, kind, mode, link target and checksum in the project, `.git` included.
    pub(crate) fn tree(&self) -> String {
        self.shell("cd ~/project && find . -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort").exits(0).out
    }

    pub(crate) fn receipts(&self) -> Vec<Value> {
        self.aforge(&["log", "--json"]).exits(0).json_lines()
    }

    pub(crate) fn open_tickets(&self) -> Vec<String> {
        self.aforge(&["holds", "--json"])
            .exits(0)
            .json_lines()
            .iter()
            .map(|ticket| ticket["id"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Returns the id of the last run that ended.
    pub(crate) fn last_run(&self) -> String {
        self.last_receipt("outcome")["run"].as_str().unwrap().to_owned()
    }

    /// Runs a script as a coding agent would in `session`.
    pub(crate) fn run_as(&self, session: &str, script: &str) -> Done {
        self.aforge(&["run", "--actor", "claude", "--session", session, "-c", script])
    }

    /// Has the command held, and returns its ticket.
    #[track_caller]
    pub(crate) fn hold(&self, script: &str) -> Value {
        self.run(script).exits(75);
        let id = self.last_receipt("refusal")["ticket"].take();
        self.aforge(&["holds", "--json"]).json_lines().into_iter().find(|ticket| ticket["id"] == id).unwrap()
    }

    #[track_caller]
    pub(crate) fn approve(&self, ticket: &Value) -> Done {
        self.aforge(&["approve", ticket["id"].as_str().unwrap()])
    }

    /// Waits for a ticket to be raised, and returns its id.
    pub(crate) fn next_ticket(&self) -> String {
        eventually("a ticket is raised", || !self.open_tickets().is_empty());
        self.open_tickets().pop().unwrap()
    }

    pub(crate) fn last_receipt(&self, kind: &str) -> Value {
        self.receipts().into_iter().rfind(|receipt| receipt["kind"] == kind).unwrap()
    }

    /// Has the command held, approves it, and runs it again.
    pub(crate) fn run_approved(&self, attempt: impl Fn() -> Done) -> Done {
        attempt().exits(75);
        self.aforge(&["approve", self.open_tickets().last().unwrap()]).exits(0);
        attempt()
    }
}
