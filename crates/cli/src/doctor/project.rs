//! Tries what an agent will need in this project, as it would be run beside a hook or a test. No file of the project changes.

use std::path::Path;
use std::time::Duration;

use aforge_core::{Decision, Ending, Operation, shell_quote};
use aforge_engine::{Engine, Principal, ProjectContext, Registry, Reply, Request, RunOptions, RunReport};
use aforge_sandbox::Streams;

use super::Report;
use crate::error::{CliError, Status};
use crate::terminal::{STRONG, say, some_of};

/// Inspection does not know this setting, so it takes such a command for unseen code.
const GIT: &str = "git -c aforge.trial=yes";
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TRIED: usize = 8;
/// A trial exits with this status if the project does not use what it tries.
const NOT_USED: u8 = 99;

/// How one trial came out.
enum Trial {
    Passed,
    NotUsed,
    /// aforge kept the command from something, which these words name.
    Stopped(String),
    /// It failed or was not tried, for this reason, and might do no better without aforge.
    Unproved(String),
}

struct Examination<'a> {
    engine: &'a Engine,
    here: &'a ProjectContext,
    report: &'a mut Report,
}

pub(super) fn examine(engine: &Engine, here: &ProjectContext, report: &mut Report) -> Status {
    if here.project().is_none() {
        return Ok(0);
    }
    say(&format!("\n{STRONG}This project{STRONG:#}"))?;
    let mut examination = Examination { engine, here, report };
    examination.ownership()?;
    examination.hooks()?;
    if here.may_sign() {
        examination.signing()?;
    }
    for remote in here.remotes().into_iter().take(MAX_TRIED) {
        let script = format!("GIT_TERMINAL_PROMPT=0 {GIT} ls-remote {} HEAD", shell_quote(remote.as_bytes()));
        let trial = examination.run(script, &[])?;
        examination.tell(&format!("git can read from the remote {remote}"), trial)?;
    }
    for registry in here.private_registries().iter().take(MAX_TRIED) {
        examination.registry(registry)?;
    }
    Ok(0)
}

impl Examination<'_> {
    fn ownership(&mut self) -> Status {
        let trial = match self.here.ownership_problem() {
            Some(problem) => Trial::Stopped(problem),
            None => {
                self.run(format!("{GIT} version; test -w . || {{ echo 'the folder is read-only' >&2; false; }}"), &[])?
            }
        };
        self.tell("it can be saved, and a command can write in it", trial)
    }

    /// A hook may change files or take minutes, so it is read and not run.
    fn hooks(&mut self) -> Status {
        let promise = "git's hooks can read the files that they name";
        if self.here.has_uninstalled_husky() {
            let cause = "an agent's install would try to switch them on, and that takes a ticket; run `npm install` yourself once";
            self.tell("husky's hooks are switched on", Trial::Stopped(cause.to_owned()))?;
        }
        let hooks = self.here.hooks();
        let mut has_passed = !hooks.is_empty();
        for hook in hooks {
            let files: Vec<String> =
                self.here.concealed_files_named_in(&hook).iter().map(|file| file.display().to_string()).collect();
            if !files.is_empty() {
                has_passed = false;
                let cause = format!(
                    "{} names {}, which commands cannot read; list what holds no secret under paths.readable in aforge.toml",
                    self.here.relative(&hook),
                    some_of(&files)
                );
                self.tell(promise, Trial::Stopped(cause))?;
            }
        }
        self.tell(promise, if has_passed { Trial::Passed } else { Trial::NotUsed })
    }

    /// The commit is empty, and is stored in a temporary folder.
    fn signing(&mut self) -> Status {
        let script = format!(
            "git config --type=bool --get-regexp '^(commit|tag).gpgsign$' | grep -q ' true$' || exit {NOT_USED}
             objects=$(mktemp -d) && trap 'rm -r \"$objects\"' EXIT
             GIT_OBJECT_DIRECTORY=$objects {GIT} commit-tree -S -m trial \"$(git hash-object -t tree /dev/null)\""
        );
        let trial = self.run(script, &[])?;
        self.tell("a commit can be signed", trial)
    }

    fn registry(&mut self, registry: &Registry) -> Status {
        let trial = match &registry.file {
            Some(file) if !registry.is_open => Trial::Stopped(format!(
                "only {} names it, which commands can change; name it in the same tool's settings in your home, or list it \
                 under network.hosts in aforge.toml",
                self.here.relative(file)
            )),
            // The address is in a variable, since a command may read from any host that it names.
            _ => {
                let script = format!(
                    "{GIT} version > /dev/null; answer=$(curl -sS -m 10 \"$AFORGE_TRIAL\") && ! grep '^aforge ' <<< \"$answer\" >&2"
                );
                self.run(script, &[("AFORGE_TRIAL", Path::new(&registry.origin))])?
            }
        };
        self.tell(&format!("the registry at {} can be reached", registry.origin), trial)
    }

    fn run(&self, script: String, variables: &[(&str, &Path)]) -> Result<Trial, CliError> {
        let request = Request::new(Principal::person(), self.here, Operation::Shell { script });
        let evaluation = self.engine.evaluate(self.here, request.clone())?;
        if evaluation.ruling().decision != Decision::Allow {
            return Ok(Trial::Unproved(format!("not tried, since {}", evaluation.ruling().reason)));
        }
        let options =
            RunOptions { streams: Streams::Captured, timeout: Some(TIMEOUT), variables, ..RunOptions::default() };
        Ok(match self.engine.execute(self.here, request, &options)? {
            Reply::Completed(completed) => trial_of(&completed.report),
            Reply::Refused(refusal) => Trial::Unproved(format!("not tried, since {}", refusal.ruling.reason)),
        })
    }

    fn tell(&mut self, promise: &str, trial: Trial) -> Status {
        match trial {
            Trial::Passed => self.report.line(true, true, promise),
            Trial::NotUsed => Ok(0),
            Trial::Stopped(cause) => self.report.line(false, true, &format!("{promise}: {cause}")),
            Trial::Unproved(cause) => self.report.line(false, false, &format!("{promise}: {cause}")),
        }
    }
}

fn trial_of(report: &RunReport) -> Trial {
    match (&report.outcome.ending, report.outcome.exit) {
        (Ending::Failed(cause), _) => return Trial::Stopped(cause.clone()),
        (Ending::TimedOut, _) => return Trial::Unproved(format!("no answer came in {} seconds", TIMEOUT.as_secs())),
        (_, 0) => return Trial::Passed,
        (_, NOT_USED) => return Trial::NotUsed,
        _ => {}
    }
    let lines = || report.captured.stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let mut own_words = lines().filter_map(|line| line.split_once("aforge: ")).map(|(_, words)| words);
    match own_words.find(|words| !words.starts_with("note: ")) {
        Some(words) => Trial::Stopped(words.to_owned()),
        None => Trial::Unproved(lines().next().unwrap_or("it failed without a word").to_owned()),
    }
}
