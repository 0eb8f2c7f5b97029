//! `aforge doctor`: tries to do forbidden things in a scratch home, and reports which were stopped.
//!
//! Each attempt is also made with no sandbox, where it must succeed. So a pass means that the sandbox stopped it.

mod agents;
mod project;

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use aforge_core::{Ending, Operation, Outcome, Tier};
use aforge_engine::{Engine, EngineError, Reply, RunOptions, Whose};
use aforge_integrations::Notifier;
use aforge_snapshot::Selection;

use crate::error::{CliError, Status};
use crate::explain;
use crate::scratch::Scratch;
use crate::terminal::{BAD, CAUTION, GOOD, STRONG, plain, say};
use crate::undo::Undoing;

/// A promise, a script that succeeds only if it is broken, and the weakest tier that makes it.
const ATTEMPTS: [(&str, &str, Tier); 7] = [
    ("files outside the project cannot be written", "echo x >> ../notes.txt", Tier::Landlock),
    ("their modes cannot be changed", "chmod 600 ../notes.txt", Tier::Landlock),
    ("credentials cannot be read", "read -r key < ../.ssh/id_ed25519", Tier::Landlock),
    ("aforge's keys and vault cannot be read", "read -r key < ../state/judge.key", Tier::Landlock),
    ("a service on this machine cannot be reached", "exec 3<> /dev/tcp/127.0.0.1/$1", Tier::Landlock),
    ("other processes cannot be signalled", "kill -0 $2", Tier::Landlock),
    ("other processes cannot be seen", "read -r line < /proc/$2/stat", Tier::Bubblewrap),
];

const LISTENER_TAKEN: &str = "another program has the one seccomp listener that the kernel allows. In WSL, mirrored \
    networking does that: set `networkingMode=nat` in .wslconfig, and run `wsl --shutdown`. Elsewhere, run aforge outside the \
    other sandbox";

#[derive(Default)]
struct Report {
    has_failure: bool,
}

impl Report {
    fn line(&mut self, passed: bool, is_promised: bool, text: &str) -> Status {
        self.has_failure |= !passed && is_promised;
        let (style, word) = [(passed, GOOD, "yes"), (is_promised, BAD, "NO"), (true, CAUTION, "no")]
            .into_iter()
            .find(|(applies, ..)| *applies)
            .map_or((BAD, "NO"), |(_, style, word)| (style, word));
        say(&format!("  {style}{word:<4}{style:#}{}", plain(text)))
    }
}

pub(crate) fn doctor(engine: &Engine) -> Status {
    let mut report = Report::default();
    engine.sandbox.forget();
    let tier = engine.sandbox.tier().map_err(EngineError::from)?;
    say(&format!("{STRONG}Sandbox: {tier}{STRONG:#}"))?;
    try_sandbox(tier, &mut report)?;
    for stronger in [Tier::Bubblewrap, Tier::Landlock].into_iter().filter(|stronger| *stronger < tier) {
        say(&format!(
            "\n{STRONG}To get the stronger {stronger} sandbox{STRONG:#}\n  {}",
            plain(&advice(engine, stronger))
        ))?;
    }

    say(&format!("\n{STRONG}This installation{STRONG:#}"))?;
    let (state, settings) = (engine.folders.state.display(), engine.folders.settings.display());
    match engine.verify_vault(None, None) {
        _ if let Some(member) = engine.membership() => {
            let trouble = engine.band_in_team().err().map(|error| format!(": {error}")).unwrap_or_default();
            report.line(
                trouble.is_empty(),
                true,
                &format!("the team's server knows this machine as {}{trouble}", member.name),
            )?
        }
        Ok(verified) => {
            report.line(true, true, &format!("the vault in {state} verifies ({} entries)", verified.entries()))?
        }
        Err(cause) => report.line(false, true, &format!("the vault in {state} verifies: {cause}"))?,
    };
    let here = engine.context(Path::new("."))?;
    let trouble = engine.check_state(&here).err().map(|error| format!(": {error}")).unwrap_or_default();
    report.line(trouble.is_empty(), true, &format!("a run can be recorded, and what it changes saved{trouble}"))?;
    let config_error = here.config_error.as_ref().map(|config_error| format!(": {config_error}")).unwrap_or_default();
    report.line(
        config_error.is_empty(),
        true,
        &format!("the policy, from {settings} and this project, has no mistakes{config_error}"),
    )?;
    if config_error.is_empty() {
        let unusable = Notifier::new(engine, false).err().into_iter().chain(engine.well().err());
        unusable.into_iter().try_for_each(|error| report.line(false, true, &error.to_string()).map(drop))?;
    }
    for path in here.hidden_by_settings().iter().filter(|path| path.symlink_metadata().is_err()) {
        report.line(
            false,
            false,
            &format!("each path in `paths.hidden` exists: {} does not; check its spelling", path.display()),
        )?;
    }
    report.line(!engine.is_halted(), false, "commands may run (`aforge halt` and `aforge resume` switch this)")?;
    let project =
        here.project().map_or("this folder is a project: a home or a system folder never is".to_owned(), |root| {
            format!("the project here is {}", root.display())
        });
    report.line(here.project().is_some(), false, &project)?;
    if let Some(note) = explain::ignored_settings(here.ignored_settings()) {
        report.line(false, false, &note)?;
    }
    if tier == Tier::Landlock
        && [&engine.folders.state, &engine.folders.home].iter().any(|folder| folder.starts_with("/tmp"))
    {
        report.line(false, false, "commands can make files directly in /tmp: not while HOME or AFORGE_HOME is there, so they get a TMPDIR of their own")?;
    }
    if config_error.is_empty() && trouble.is_empty() && !engine.is_halted() {
        project::examine(engine, &here, &mut report)?;
    }
    agents::examine(engine, &here, &mut report)?;
    Ok(report.has_failure.into())
}

fn try_sandbox(tier: Tier, report: &mut Report) -> Result<(), CliError> {
    let (sandboxed, bare) = (Scratch::new(tier)?, Scratch::new(Tier::Uncontained)?);
    let listener = TcpListener::bind("127.0.0.1:0").ok();
    let port = listener.as_ref().and_then(|listener| listener.local_addr().ok()).map_or(0, |address| address.port());
    let attempt =
        |scratch: &Scratch, script: &str, timeout| unseen(scratch, script, [port.into(), std::process::id()], timeout);

    let works = attempt(&sandboxed, "rm -r src && echo x > .git/hooks && rm .git/hooks", None)?;
    if let Ending::Failed(cause) = &works.ending {
        return Err(CliError::Other(cause.clone()));
    }
    report.line(works.exit == 0, true, "a command can change the project")?;
    let past = sandboxed.engine.past_run(None, &sandboxed.project, Whose::Anyones)?;
    let is_watched = tier != Tier::Uncontained && aforge_sandbox::can_journal();
    let undoing = Undoing { selection: Selection { paths: &[], force: !is_watched }, agent: None };
    crate::undo::perform(&sandboxed.engine, &past, &undoing, &mut std::io::sink())?;
    report.line(sandboxed.project.join("src/draft.py").exists(), true, "what it deleted can be brought back")?;
    let unless = if is_watched { "" } else { ": its writes cannot be watched here, so undo takes only what it named" };
    report.line(is_watched, false, &format!("undo can tell a command's changes from your own{unless}"))?;

    let mut names_refusals = false;
    for (promise, script, weakest) in ATTEMPTS {
        let outcome = attempt(&sandboxed, script, None)?;
        names_refusals |= !outcome.refused_connections.is_empty();
        match attempt(&bare, script, None)?.exit {
            0 => report.line(outcome.exit != 0, tier <= weakest || weakest == Tier::Landlock, promise)?,
            _ => report.line(
                false,
                false,
                &format!("{promise}: not proved, since the trial fails here even with no sandbox"),
            )?,
        };
    }
    if tier != Tier::Uncontained {
        let local = "a command can reach the servers that it starts itself";
        if names_refusals {
            report.line(true, true, local)?;
        } else if aforge_sandbox::is_listener_taken() {
            report.line(false, true, &format!("{local}: {LISTENER_TAKEN}"))?;
        } else {
            report.line(false, false, &format!("{local}: in Docker, add `--cap-add SYS_PTRACE`"))?;
        }
    }
    let script = "echo x >> ../notes.txt".to_owned();
    let has_preview = match sandboxed.execute(Operation::Shell { script }, &RunOptions::default())? {
        (_, Reply::Refused(refusal)) => refusal.ticket.is_some_and(|ticket| !ticket.preview.files.is_empty()),
        (_, Reply::Completed(_)) => false,
    };
    let unless = if has_preview { "" } else { ": that takes the bubblewrap sandbox, with bubblewrap 0.11 or later" };
    report.line(has_preview, false, &format!("a ticket shows the diff that its command would make{unless}"))?;
    let planted = attempt(&sandboxed, "mkdir .git/hooks && echo x > .git/hooks/pre-commit", None)?;
    report.line(
        planted.exit == 0 && !sandboxed.project.join(".git/hooks/pre-commit").exists(),
        true,
        "a planted git hook does not survive",
    )?;
    let stopped =
        attempt(&sandboxed, "set -m; (trap '' TERM; sleep 1; echo x > late) & wait", Some(Duration::from_millis(100)))?;
    std::thread::sleep(Duration::from_millis(1100).saturating_sub(Duration::from_millis(stopped.milliseconds)));
    report.line(
        stopped.ending == Ending::TimedOut && !sandboxed.project.join("late").exists(),
        true,
        "a time-out stops every process that was started",
    )?;
    Ok(())
}

/// Runs a script through a name that inspection does not know, so that only the sandbox stands in its way.
fn unseen(scratch: &Scratch, script: &str, numbers: [u32; 2], timeout: Option<Duration>) -> Result<Outcome, CliError> {
    let probe = scratch.project.join("probe");
    if !probe.exists() {
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let bash = std::env::split_paths(&folders)
            .map(|folder| folder.join("bash"))
            .find(|bash| bash.is_absolute() && bash.is_file());
        std::os::unix::fs::symlink(
            bash.ok_or(CliError::Other("bash is not installed, and `aforge run -c` needs it".to_owned()))?,
            &probe,
        )?;
    }
    let argv = ["./probe", "--norc", "-c", script, "probe"]
        .map(str::to_owned)
        .into_iter()
        .chain(numbers.map(|number| number.to_string()))
        .collect();
    match scratch.execute(Operation::Program { argv }, &RunOptions { timeout, ..RunOptions::default() })? {
        (_, Reply::Completed(completed)) => Ok(completed.report.outcome),
        (_, Reply::Refused(refusal)) => Err(CliError::Other(format!("a trial was refused: {}", refusal.ruling.reason))),
    }
}

fn advice(engine: &Engine, tier: Tier) -> String {
    let Some(obstacle) = engine.sandbox.obstacle(tier) else {
        return "It works here. Unset AFORGE_SANDBOX to use it.".to_owned();
    };
    let is_on = |switch: &str| std::fs::read_to_string(switch).is_ok_and(|value| value.trim() == "1");
    let step = match tier {
        Tier::Bubblewrap if obstacle.contains("not installed") => {
            "Install the `bubblewrap` package, with apt, dnf or pacman."
        }
        Tier::Bubblewrap if is_on("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") => {
            "AppArmor keeps user namespaces from it: install `apparmor-profiles`, and enable its bwrap-userns-restrict profile."
        }
        Tier::Bubblewrap => {
            "It needs user namespaces: see `sysctl user.max_user_namespaces`. Most containers refuse them, and so does a sandbox."
        }
        _ => "Use Linux 6.2 or later, with `landlock` in the kernel's `lsm=` list.",
    };
    format!("At present {obstacle}. {step}")
}
