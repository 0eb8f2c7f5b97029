//! `aforge hook AGENT`: answers an agent's question about one tool call.
//!
//! Agents run the call when a hook crashes, hangs or prints nonsense. So every failure here is a denial, and the work
//! is done on a second thread while the first keeps the deadline.

use std::io::Read;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use aforge_core::{Action, Actor, Decision, Ending, Operation, STACK_BYTES, shell_quote};
use aforge_engine::{
    Engine, Principal, ProjectContext, Refusal, Request, RunOptions, TimedWait, Waited, retry_while_held,
};
use aforge_inspect::literal_words;
use aforge_integrations::{Agent, AgentCall, Intent, Launcher, Reply};
use clap::Parser;

use crate::arguments::proposed::{Proposed, Run};
use crate::arguments::{Arguments, Command, jobs};
use crate::error::{CliError, Status};
use crate::output::write_json;
use crate::plan;

/// Every agent blocks the call on this status.
pub(crate) const BLOCKING_STATUS: u8 = 2;
const MAX_CALL_BYTES: u64 = 8 << 20;
/// With the default wait for a person, this stays under the shortest time-out that any agent has by default.
const DECIDING_TIME: Duration = Duration::from_secs(9);
const SNAPSHOT_TIME: Duration = Duration::from_secs(500);
/// The installed time-out is an hour.
const MAX_WAIT: Duration = Duration::from_secs(3000);
const CHANGE_FOLDER: &str = " && { cd -- ";

enum Message {
    Needs(Duration),
    Answer(Option<serde_json::Value>),
}

pub(crate) fn hook(engine: Engine, agent: Agent, is_after: bool) -> Status {
    let (sender, messages) = mpsc::channel();
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let call = read_call(agent);
        let reply = match &call {
            Ok(call) if is_after => finalize_edits(&engine, call, &sender).map(|()| Reply::NoOpinion),
            Ok(call) => Hook { engine, agent, call, clock: &sender }.decide(),
            Err(problem) => Err(CliError::Other(problem.clone())),
        };
        let reply = reply.unwrap_or_else(|failure| failed(&failure.to_string()));
        sender.send(Message::Answer(agent.reply(reply, call.as_ref().ok())))
    })?;
    let mut deadline = Instant::now() + DECIDING_TIME;
    let answer = loop {
        match messages.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Message::Needs(more)) => deadline += more,
            Ok(Message::Answer(answer)) => break answer,
            Err(_) => {
                break agent.reply(failed("it could not decide in time; try again, or run `aforge doctor`"), None);
            }
        }
    };
    // An edit that could not be taken in now is taken in by the next command.
    answer.filter(|_| !is_after).iter().try_for_each(|answer| write_json(&mut std::io::stdout().lock(), answer))?;
    Ok(0)
}

fn failed(cause: &str) -> Reply {
    Reply::Deny(format!("aforge failed, so this call is refused and nothing has run: {cause}"))
}

fn read_call(agent: Agent) -> Result<AgentCall, String> {
    let mut payload = Vec::new();
    match std::io::stdin().take(MAX_CALL_BYTES + 1).read_to_end(&mut payload) {
        Ok(length) if length as u64 > MAX_CALL_BYTES => Err("the call is larger than the limit of 8 MiB".to_owned()),
        Ok(_) => AgentCall::parse(agent, &payload),
        Err(error) => Err(format!("the call could not be read: {error}")),
    }
}

fn finalize_edits(engine: &Engine, call: &AgentCall, clock: &Sender<Message>) -> Result<(), CliError> {
    if let Ok(Intent::Tool(operation)) = call.intent()
        && let Operation::Tool { input, .. } = &operation
        && clock.send(Message::Needs(SNAPSHOT_TIME)).is_ok()
    {
        engine.finalize_edit(&call.folder_for(&operation), input)?;
    }
    Ok(())
}

struct Hook<'a> {
    engine: Engine,
    agent: Agent,
    call: &'a AgentCall,
    clock: &'a Sender<Message>,
}

impl Hook<'_> {
    fn decide(&self) -> Result<Reply, CliError> {
        match self.call.intent().map_err(CliError::Other)? {
            Intent::Nothing => Ok(Reply::NoOpinion),
            // aforge's own server judges the call, and would otherwise ask the person a second time.
            Intent::Tool(Operation::Tool { name, .. })
                if name.starts_with("mcp__aforge__")
                    && self.agent.is_aforge("aforge", &self.context(Path::new(""))?) =>
            {
                Ok(Reply::NoOpinion)
            }
            Intent::Tool(operation) => self.tool(&operation),
            Intent::Shell(script) => self.shell(&script),
        }
    }

    fn context(&self, folder: &Path) -> Result<ProjectContext, CliError> {
        Ok(self.engine.context(&self.call.cwd.join(folder))?)
    }

    /// The agent cannot call itself something else.
    fn principal(&self) -> Principal {
        Principal::local(Actor::named(self.agent.to_string()), self.call.session.clone())
    }

    fn request(&self, proposed: &Proposed, context: &ProjectContext) -> Request {
        proposed.request(self.principal(), context, proposed.operation())
    }

    fn tool(&self, operation: &Operation) -> Result<Reply, CliError> {
        let first_progress = std::cell::Cell::new(Some(Message::Needs(SNAPSHOT_TIME)));
        let on_progress = |_| {
            if let Some(needs) = first_progress.take() {
                // If the deadline has passed, the call has been refused already.
                let _ = self.clock.send(needs);
            }
        };
        let edits = self.call.edits(operation);
        let options = RunOptions { on_progress: &on_progress, edits: &edits, ..RunOptions::default() };
        self.with_wait(&self.call.folder_for(operation), |context| {
            let mut request = Request::new(self.principal(), context, operation.clone());
            request.arguments = Some(self.call.arguments.clone());
            let neighbour = self.engine.neighbour_for(context, &request)?;
            let context = neighbour.as_ref().unwrap_or(context);
            let completed = match self.engine.execute(context, request, &options)? {
                aforge_engine::Reply::Completed(completed) => completed,
                aforge_engine::Reply::Refused(refusal) => return Ok(Err(refusal)),
            };
            if let Ending::Failed(cause) = &completed.report.outcome.ending {
                return Ok(Ok(Reply::Deny(format!("aforge stopped this call, and nothing has run: {cause}"))));
            }
            Ok(Ok(Reply::NoOpinion))
        })
    }

    /// The command is only previewed here. The `aforge run` that replaces it takes it down the one path.
    fn shell(&self, script: &str) -> Result<Reply, CliError> {
        let launcher = Launcher::current()?;
        let (mut proposed, mut extra) = (Proposed::of_script(script), Vec::new());
        let own_words = words_of_aforge(script, &launcher, &self.engine.folders.home);
        match own_words.as_ref().map(|words| (Arguments::try_parse_from(words).map(|parsed| parsed.command), words)) {
            // Only its worker can tell what it would do.
            Some((Ok(Command::Run(Run { on: Some(label), proposed, dry_run: false, timeout, wait })), _)) => {
                let context = self.context(&proposed.folder.cwd)?;
                let extra = [time_flags(timeout, wait), vec![format!("--on={label}")]].concat();
                let words = run_words(self.request(&proposed, &context).action(), &extra);
                return Ok(Reply::Run(launcher.line(words.iter().map(String::as_str))));
            }
            Some((Ok(Command::Run(run)), _)) if !run.dry_run => {
                extra = time_flags(run.timeout, run.wait);
                proposed = run.proposed;
            }
            // An agent's undo reaches only its own session. If it has claimed another, the flags clash and it fails.
            Some((Ok(Command::Undo(undo)), words)) => {
                let mut flags = Vec::new();
                if undo.as_agent != Some(self.agent.to_string()) || undo.agent_session != self.call.session {
                    flags.push(format!("--as-agent={}", self.agent));
                    flags.extend(self.call.session.iter().map(|session| format!("--agent-session={session}")));
                }
                if undo.agent_session.is_some() && self.call.session.is_none() {
                    return Ok(Reply::Deny("aforge denied this call: an agent can undo only its own runs.".to_owned()));
                }
                // The flags come first, since after `--` they would be taken for a run's id.
                let (command, rest) = words.split_at_checked(2).unwrap_or_default();
                return Ok(Reply::Run(
                    launcher.line(command.iter().skip(1).chain(&flags).chain(rest).map(String::as_str)),
                ));
            }
            Some((command, words)) if let Some(flag) = self.flag_for_own_command(command.as_ref().ok()) => {
                let words = words.iter().skip(1).map(String::as_str).chain(flag.as_deref());
                return Ok(Reply::Run(launcher.line(words)));
            }
            _ => {}
        }
        self.with_wait(&proposed.folder.cwd, |context| {
            let request = self.request(&proposed, context);
            let neighbour = self.engine.neighbour_for(context, &request)?;
            let context = neighbour.as_ref().unwrap_or(context);
            // Most commands are allowed, and finding that out needs neither the vault nor a signature.
            let evaluation = self.engine.evaluate(context, request.clone())?;
            let may_ask = !evaluation.judgement.rights.transparent && context.may_ask_for_variables();
            if (evaluation.ruling().decision != Decision::Allow || may_ask)
                && self.clock.send(Message::Needs(context.preview_timeout())).is_ok()
                && let Some(refusal) = self.engine.preflight(context, &request)?
            {
                return Ok(Err(refusal));
            }
            let words = run_words(request.action(), &extra);
            let line = launcher.line(words.iter().map(String::as_str));
            Ok(Ok(Reply::Run(line + &self.folder_to_hand_back(context, request.action()).unwrap_or_default())))
        })
    }

    /// aforge's own commands cannot work in the sandbox. Those that an agent may use run outside it, some with a flag
    /// that narrows them.
    fn flag_for_own_command(&self, command: Option<&Command>) -> Option<Option<String>> {
        match command {
            // A diff could show the project's secrets.
            Some(Command::Diff { stat, .. }) => Some((!stat).then(|| "--stat".to_owned())),
            Some(Command::Check(check)) if check.batch.is_some() => None,
            // So could a ticket's preview.
            Some(Command::Holds { watch: false, as_agent, .. }) => Some((!as_agent).then(|| "--as-agent".to_owned())),
            Some(Command::Run(_) | Command::Check(_) | Command::Log { .. }) => Some(None),
            Some(Command::Jobs { action: Some(jobs::Action::Start { .. }), .. }) => None,
            Some(Command::Jobs { as_agent, .. }) => {
                Some((*as_agent != Some(self.agent.to_string())).then(|| format!("--as-agent={}", self.agent)))
            }
            // Only a person can say that a step took effect.
            Some(Command::Plan(plan::Command::Resume { done, .. })) if !done.is_empty() => None,
            Some(Command::Plan(command)) => self.flag_for_caller(command.caller(), None),
            Some(Command::Build(build)) => self.flag_for_caller(&build.options.caller, build.output.as_deref()),
            Some(Command::Audit(audit)) => self.flag_for_caller(&audit.options.caller, audit.output.as_deref()),
            Some(Command::Deploy(deploy)) => self.flag_for_caller(&deploy.options.caller, None),
            Some(Command::Code(code)) => self.flag_for_caller(&code.caller, None),
            _ => None,
        }
    }

    /// aforge would write an output file itself, with no sandbox.
    fn flag_for_caller(&self, caller: &plan::Caller, output: Option<&Path>) -> Option<Option<String>> {
        let agent = self.agent.to_string();
        output.is_none_or(|file| file == "-").then(|| (caller.actor != agent).then(|| format!("--actor={agent}")))
    }

    /// Claude Code's next command starts where this one ended, and only its own shell can tell it where.
    fn folder_to_hand_back(&self, context: &ProjectContext, action: &Action) -> Option<String> {
        let Operation::Shell { script } = &action.operation else { return None };
        let may_move =
            self.agent == Agent::Claude && ["cd", "pushd", "source", ". "].iter().any(|word| script.contains(word));
        let folder =
            may_move.then(|| context.final_shell_state(script).folder)?.filter(|folder| *folder != context.cwd)?;
        Some(format!("{CHANGE_FOLDER}{} 2> /dev/null || true; }}", shell_quote(folder.as_os_str().as_encoded_bytes())))
    }

    /// Tries, and while that is held, waits for a person and tries again.
    fn with_wait(
        &self,
        folder: &Path,
        attempt: impl Fn(&ProjectContext) -> Result<Result<Reply, Refusal>, CliError>,
    ) -> Result<Reply, CliError> {
        let first = self.context(folder)?;
        let mut wait = TimedWait::new(&self.engine, first.agent_wait().min(MAX_WAIT));
        let mut unused = Some(first);
        let retried = retry_while_held(
            || match unused.take() {
                Some(context) => attempt(&context),
                None => attempt(&self.context(folder)?),
            },
            |held| {
                if self.clock.send(Message::Needs(wait.remaining())).is_err() {
                    return Ok(Waited::Unanswered);
                }
                Ok(wait.wait(held, &|| false)?)
            },
        )?;
        if retried.waited == Some(Waited::Expired) {
            return Ok(Reply::Deny(
                "aforge denied this call: its ticket expired with no answer. Nothing has run.".to_owned(),
            ));
        }
        Ok(retried.result.unwrap_or_else(|refusal| Reply::Deny(for_the_model(&refusal))))
    }
}

/// One call can reach aforge twice, so what an earlier hook wrapped is recognised too.
fn words_of_aforge(script: &str, launcher: &Launcher, home: &Path) -> Option<Vec<String>> {
    let wrapped = script.strip_prefix(&launcher.line([])).map(|rest| {
        rest.rsplit_once(CHANGE_FOLDER).filter(|(_, tail)| tail.ends_with("|| true; }")).map_or(rest, |(own, _)| own)
    });
    let script = wrapped.map_or_else(|| script.trim().to_owned(), |rest| format!("aforge{rest}"));
    script.starts_with("aforge ").then(|| literal_words(&script, home))?
}

fn run_words(action: &Action, extra: &[String]) -> Vec<String> {
    let (asks, cwd) = (&action.asks, [action.cwd.to_string_lossy().into_owned()]);
    let named: [(&str, &[String]); 7] = [
        ("actor", std::slice::from_ref(&action.actor.name)),
        ("session", action.session.as_slice()),
        ("cwd", &cwd),
        ("allow-read", &asks.read),
        ("allow-write", &asks.write),
        ("allow-host", &asks.hosts),
        ("allow-env", &asks.variables),
    ];
    let flags =
        named.into_iter().flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag}={value}")));
    let command = match &action.operation {
        Operation::Program { argv } => [&["--".to_owned()], argv.as_slice()].concat(),
        operation => vec!["-c".to_owned(), operation.command_line()],
    };
    ["run".to_owned()].into_iter().chain(flags).chain(extra.iter().cloned()).chain(command).collect()
}

fn for_the_model(refusal: &Refusal) -> String {
    let ruling = &refusal.ruling;
    let safer = ruling
        .findings
        .first()
        .and_then(|finding| finding.instead.as_ref())
        .map(|instead| format!(" A safer way: {instead}."));
    let next = match (&refusal.ticket, ruling.decision) {
        (Some(ticket), Decision::Hold) => format!(
            "It waits for a person as ticket {0}; tell the user that `aforge approve {0}` allows it. Carry on with other \
             work, and try exactly the same call again after it is approved.",
            ticket.id
        ),
        (_, Decision::Hold) => "Tell the user, and carry on with other work.".to_owned(),
        _ => "Do not try to get the same effect another way.".to_owned(),
    };
    let (word, reason) = (ruling.decision.word(), aforge_core::mask_secrets(&ruling.reason));
    format!(
        "aforge {word} this call: {reason} ({}). Nothing has run.{} {next}",
        ruling.verdict,
        safer.unwrap_or_default()
    )
}

fn time_flags(timeout: Option<Duration>, wait: Option<Duration>) -> Vec<String> {
    let flag = |(flag, time): (&str, Option<Duration>)| Some(format!("--{flag}={}", time?.as_secs_f64()));
    [("timeout", timeout), ("wait", wait)].into_iter().filter_map(flag).collect()
}
