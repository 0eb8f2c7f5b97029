//! `aforge jobs`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::shell_quote;
use aforge_engine::{Engine, EngineError, local_time};
use aforge_plans::Store;
use aforge_sandbox::Detached;
use clap::Parser;
use serde_json::json;

use crate::arguments::jobs::Action;
use crate::arguments::{Arguments, Command, Dispatch};
use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::output::write_json;
use crate::plan;
use crate::terminal::{GOOD, STRONG, plain, say, tell};

const OWN_COMMANDS: [&str; 7] = ["run", "plan", "build", "audit", "deploy", "code", "chat"];
/// Nobody is there to try again, so a job waits for as long as its ticket lasts.
const TIMEOUT: Duration = Duration::from_secs(365 * 86_400);
const FOLLOWING_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn jobs(
    engine: &Engine,
    action: Option<Action>,
    json: bool,
    agent: Option<&str>,
    dispatch: Dispatch,
) -> Status {
    if let (Some(agent), Some(Action::Cancel { id } | Action::Log { id } | Action::Follow { id })) = (agent, &action) {
        refuse_a_persons_job(engine, agent, &id.trim().to_lowercase())?;
    }
    match action {
        None | Some(Action::List) => list(engine, json),
        Some(Action::Start { work }) => start(engine, work, json, dispatch),
        Some(Action::Cancel { id }) => say(&format!("{GOOD}stopped:{GOOD:#} {}", plain(&engine.cancel(&id)?.command))),
        Some(Action::Log { id }) => show(&mut open_log(engine, &id)?.1, &mut Vec::new(), true).map(|()| 0),
        Some(Action::Follow { id }) => follow(engine, &id),
    }
}

/// An agent may deal with what commands have left running, and with its own plans.
fn refuse_a_persons_job(engine: &Engine, agent: &str, prefix: &str) -> Result<(), CliError> {
    let logs = engine.jobs.logs(prefix).into_iter().filter_map(|log| Some(log.file_name()?.to_str()?.to_owned()));
    for id in engine.jobs.list().into_iter().map(|job| job.id).filter(|id| id.starts_with(prefix)).chain(logs) {
        let is_own_plan = id.starts_with("plan-") && Store::open(engine)?.find(&id)?.actor == agent;
        if !is_own_plan && engine.vault()?.receipt(&id)?.is_none() {
            return Err(CliError::Other("that job is another's, and only a person can read or stop it".to_owned()));
        }
    }
    Ok(())
}

fn start(engine: &Engine, mut work: Vec<OsString>, json: bool, dispatch: Dispatch) -> Status {
    if !work.first().is_some_and(|first| OWN_COMMANDS.iter().any(|own| first == own)) {
        work.insert(0, "run".into());
    }
    let title: Vec<String> = work.iter().map(|word| shell_quote(word.as_encoded_bytes())).collect();
    let mut command = match Arguments::try_parse_from(["aforge".into()].into_iter().chain(work)) {
        Ok(arguments) => arguments.command,
        Err(error) => return Ok(error.print().map(|()| error.use_stderr().into())?),
    };
    let folder = prepare(engine, &mut command)?;
    match engine.detach(&engine.context(&folder)?, &format!("aforge {}", title.join(" ")))? {
        Detached::Worker => dispatch(command),
        Detached::Caller(id) if json => Ok(write_json(&mut io::stdout().lock(), &json!({"id": id})).map(|()| 0)?),
        Detached::Caller(id) => {
            tell(
                GOOD,
                "started",
                &format!("`aforge jobs follow {id}` shows its output, and `aforge jobs cancel {id}` stops it"),
            );
            say(&id)
        }
    }
}

/// Finds the mistakes that the person should hear of now, makes the work wait for holds, and returns its folder.
fn prepare(engine: &Engine, command: &mut Command) -> Result<PathBuf, CliError> {
    let as_job = |options: &mut plan::Options| {
        (options.is_job, options.wait) = (true, options.wait.or(Some(TIMEOUT)));
        options.caller.folder.cwd.clone()
    };
    let unfit = |why: &str| Err(CliError::Other(why.to_owned()));
    match command {
        Command::Run(run) => {
            run.wait.get_or_insert(TIMEOUT);
            run.proposed.refuse_forgotten_flag().map(|()| run.proposed.folder.cwd.clone())
        }
        Command::Chat(chat) if chat.task.as_ref().is_none_or(|task| task == "-") => {
            unfit("a job has no input; give its task with -p")
        }
        Command::Chat(chat) => {
            chat.wait.get_or_insert(TIMEOUT);
            Ok(chat.cwd.clone())
        }
        Command::Plan(plan::Command::Run { file, .. }) if file == "-" => {
            unfit("a job has no input; put the plan in a file")
        }
        Command::Plan(plan::Command::Run { file, options, .. }) => {
            plan::read(&engine.context(&options.caller.folder.cwd)?, file).map(|_| as_job(options))
        }
        Command::Plan(plan::Command::Resume { options, .. }) => Ok(as_job(options)),
        Command::Build(build) => Ok(as_job(&mut build.options)),
        Command::Audit(audit) => Ok(as_job(&mut audit.options)),
        Command::Deploy(deploy) => Ok(as_job(&mut deploy.options)),
        Command::Code(code) => Ok(code.caller.folder.cwd.clone()),
        _ => unfit("that ends at once, and needs no job"),
    }
}

/// With the job's whole id.
fn open_log(engine: &Engine, id: &str) -> Result<(String, BufReader<File>), CliError> {
    match engine.jobs.logs(&id.trim().to_lowercase()).as_slice() {
        [] if id.starts_with("plan-") => {
            Err(CliError::Other(format!("that plan has no log; `aforge plan status {id}` shows its steps")))
        }
        [] => Err(EngineError::NoSuchJob(id.to_owned()).into()),
        [log] => {
            let id = log.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok((id, BufReader::new(File::open(log).map_err(EngineError::read(log))?)))
        }
        _ => Err(EngineError::AmbiguousRun(id.to_owned()).into()),
    }
}

fn follow(engine: &Engine, id: &str) -> Status {
    let ((id, mut log), mut line) = (open_log(engine, id)?, Vec::new());
    while engine.jobs.list().iter().any(|job| job.id == id) {
        show(&mut log, &mut line, false)?;
        std::thread::sleep(FOLLOWING_INTERVAL);
    }
    show(&mut log, &mut line, true)?;
    let by_receipt = engine.vault()?.receipts_about(&id, 8)?.into_iter().find_map(|receipt| match receipt.event {
        aforge_core::Event::JobEnded { outcome, .. } => Some(outcome.exit),
        _ => None,
    });
    let lost =
        || CliError::Other("the job was killed, and left no exit status; `aforge log` shows how far it got".to_owned());
    engine.jobs.ending(&id).or(by_receipt).ok_or_else(lost)
}

/// `line` keeps what has no ending yet, unless this is the last time.
fn show(log: &mut impl BufRead, line: &mut Vec<u8>, is_last: bool) -> Result<(), CliError> {
    let mut out = io::stdout().lock();
    if !out.is_terminal() {
        return Ok(io::copy(log, &mut out).and_then(|_| out.flush())?);
    }
    while log.read_until(b'\n', line).map(|_| line.ends_with(b"\n") || (is_last && !line.is_empty()))? {
        writeln!(out, "{}", plain(String::from_utf8_lossy(&std::mem::take(line)).trim_end_matches('\n')))?;
    }
    Ok(())
}

fn list(engine: &Engine, json: bool) -> Status {
    let (jobs, mut text) = (engine.jobs.list(), String::new());
    for job in &jobs {
        let ports: Vec<u16> = job.ports().collect();
        if json {
            let fields = json!({"id": job.id, "command": job.command, "project": job.project, "started": job.started, "ports": ports});
            write_json(&mut io::stdout().lock(), &fields)?;
            continue;
        }
        text += &format!("{STRONG}{}{STRONG:#} {}\n", job.id, plain(&job.command));
        job.project.iter().for_each(|root| detail(&mut text, "in", &root.to_string_lossy()));
        detail(&mut text, "since", &local_time(job.started));
        ports.iter().for_each(|port| detail(&mut text, "serves", &format!("localhost:{port}")));
    }
    match jobs.is_empty() {
        _ if json => Ok(0),
        true => say("No job is running."),
        false => {
            say(&format!("{text}`aforge jobs follow ID` shows a job's output, and `aforge jobs cancel ID` stops it."))
        }
    }
}
