//! Decides on a call before the agent carries it out, and wraps a command in `aforge run`.

use std::cell::{Cell, LazyCell};
use std::path::Path;
use std::time::Duration;

use aforge_core::{Action, Decision, Ending, Operation, shell_quote};
use aforge_engine::{Principal, ProjectContext, Refusal, Request, RunOptions, TimedWait, Waited, retry_while_held};
use aforge_inspect::literal_words;
use aforge_integrations::{Agent, Intent, Launcher, Reply};
use clap::Parser;
use serde_json::json;

use super::{Hook, SNAPSHOT_TIME};
use crate::arguments::proposed::{Proposed, Run};
use crate::arguments::{Arguments, Command, jobs};
use crate::error::CliError;
use crate::plan;

/// The installed time-out is an hour.
const MAX_WAIT: Duration = Duration::from_secs(3000);
const CHANGE_FOLDER: &str = " && { cd -- ";

/// Says that a hook is out of date, and how to mend that.
pub(crate) fn update_notice(command: &str) -> String {
    format!(
        "this agent's hook is not as this aforge would write it, so calls may go round it; a person should run `{command}`"
    )
}

impl Hook<'_> {
    pub(super) fn decide(&self) -> Result<Option<String>, CliError> {
        let (agent, here) = (self.call.agent, self.engine.context(&self.call.cwd)?);
        let (home, project) = (here.home(), here.project());
        // Reading the agent's settings takes half as long as the decision, so it is done meanwhile.
        std::thread::scope(|scope| {
            let reading = std::thread::Builder::new().spawn_scoped(scope, || agent.command_to_update(home, project))?;
            self.decide_in(&here, &LazyCell::new(|| reading.join().unwrap_or_default()))
        })
    }

    /// `update` is the command that would bring the hook up to date, if it is not.
    fn decide_in(
        &self,
        here: &ProjectContext,
        update: &LazyCell<Option<String>, impl FnOnce() -> Option<String>>,
    ) -> Result<Option<String>, CliError> {
        let agent = self.call.agent;
        let intent = self.call.intent(here).map_err(CliError::Other)?;
        let scripts = intent.scripts().to_vec();
        let mut reply = match intent {
            Intent::Nothing => Reply::NoOpinion,
            // aforge's own server judges the call, and would otherwise ask the person a second time.
            Intent::Tool(operation) if self.is_for_aforges_server(&operation, here) => Reply::NoOpinion,
            Intent::Tool(operation) => self.tool(&operation, here)?,
            Intent::Shell { scripts, folder } => {
                let flags =
                    Vec::from_iter((!agent.shows_messages() && update.is_some()).then(|| "--check-hook".to_owned()));
                self.commands(&scripts, &folder, &flags, here)?
            }
        };
        if let Reply::Deny(reason) = &mut reply {
            reason.extend(self.late_answers(&scripts).map(|news| format!("\n{news}")));
        }
        let mut answer = agent.reply(reply, Some(self.call));
        // The other agents take no context before a call, and are told with its result.
        if agent == Agent::Claude
            && let Some(news) = self.late_answers(&scripts)
            && let Some(answer) = answer
                .get_or_insert_with(|| json!({"hookSpecificOutput": {"hookEventName": "PreToolUse"}}))
                .get_mut("hookSpecificOutput")
            && let Some(fields) = answer.as_object_mut()
        {
            fields.insert("additionalContext".to_owned(), news.into());
        }
        if let Some(command) = update.as_ref().filter(|_| agent.shows_messages())
            && let Some(fields) = answer.get_or_insert_with(|| json!({})).as_object_mut()
        {
            fields.insert("systemMessage".to_owned(), format!("aforge: {}", update_notice(command)).into());
        }
        Ok(answer.map(|answer| answer.to_string()))
    }

    pub(super) fn is_for_aforges_server(&self, operation: &Operation, here: &ProjectContext) -> bool {
        operation.tool().is_some_and(|name| name.starts_with("mcp__aforge__"))
            && self.call.agent.is_aforge("aforge", here)
    }

    fn request(&self, proposed: &Proposed, context: &ProjectContext) -> Request {
        proposed.request(self.principal(), context, proposed.operation())
    }

    fn tool(&self, operation: &Operation, here: &ProjectContext) -> Result<Reply, CliError> {
        let has_snapshot_time = Cell::new(false);
        let on_progress = |_| {
            if !has_snapshot_time.replace(true) {
                self.needs(SNAPSHOT_TIME);
            }
        };
        let edits = self.call.edits(operation);
        let options = RunOptions { on_progress: &on_progress, edits: &edits, ..RunOptions::default() };
        self.with_wait(&self.call.folder_for(operation), here, |context| {
            let mut request = Request::new(self.principal(), context, operation.clone());
            request.arguments = Some(self.call.arguments_to_show());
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

    /// If one of a call's commands is refused, none of them runs.
    fn commands(
        &self,
        scripts: &[String],
        folder: &Path,
        flags: &[String],
        here: &ProjectContext,
    ) -> Result<Reply, CliError> {
        let mut lines = Vec::new();
        for script in scripts {
            match self.command(script, folder, flags.to_vec(), here)? {
                Reply::Run(wrapped) => lines.extend(wrapped),
                refusal => return Ok(refusal),
            }
        }
        Ok(Reply::Run(lines))
    }

    /// The command is only previewed here. The `aforge run` that replaces it takes it down the one path.
    fn command(
        &self,
        script: &str,
        folder: &Path,
        mut extra: Vec<String>,
        here: &ProjectContext,
    ) -> Result<Reply, CliError> {
        let launcher = Launcher::current()?;
        let mut proposed = Proposed::of_script(script);
        let own_words = words_of_aforge(script, &launcher, &self.engine.folders.home);
        match own_words.as_ref().map(|words| (Arguments::try_parse_from(words).map(|parsed| parsed.command), words)) {
            // Only its worker can tell what it would do.
            Some((Ok(Command::Run(Run { on: Some(label), proposed, dry_run: false, timeout, wait, .. })), _)) => {
                let context = self.engine.context(&folder.join(&proposed.folder.cwd))?;
                let extra = [time_flags(timeout, wait), vec![format!("--on={label}")]].concat();
                let words = run_words(self.request(&proposed, &context).action(), &extra);
                return Ok(Reply::Run(vec![launcher.line(words.iter().map(String::as_str))]));
            }
            Some((Ok(Command::Run(run)), _)) if !run.dry_run => {
                extra.extend(time_flags(run.timeout, run.wait));
                proposed = run.proposed;
            }
            // An agent's undo reaches only its own session. If it has claimed another, the flags clash and it fails.
            Some((Ok(Command::Undo(undo)), words)) => {
                let mut flags = Vec::new();
                if undo.as_agent != Some(self.call.agent.to_string()) || undo.agent_session != self.call.session {
                    flags.push(format!("--as-agent={}", self.call.agent));
                    flags.extend(self.call.session.iter().map(|session| format!("--agent-session={session}")));
                }
                if undo.agent_session.is_some() && self.call.session.is_none() {
                    return Ok(Reply::Deny("aforge denied this call: an agent can undo only its own runs.".to_owned()));
                }
                // The flags come first, since after `--` they would be taken for a run's id.
                let (command, rest) = words.split_at_checked(2).unwrap_or_default();
                return Ok(Reply::Run(vec![
                    launcher.line(command.iter().skip(1).chain(&flags).chain(rest).map(String::as_str)),
                ]));
            }
            Some((command, words)) if let Some(flag) = self.flag_for_own_command(command.as_ref().ok()) => {
                let words = words.iter().skip(1).map(String::as_str).chain(flag.as_deref());
                return Ok(Reply::Run(vec![launcher.line(words)]));
            }
            _ => {}
        }
        self.with_wait(&folder.join(&proposed.folder.cwd), here, |context| {
            let request = self.request(&proposed, context);
            let neighbour = self.engine.neighbour_for(context, &request)?;
            let context = neighbour.as_ref().unwrap_or(context);
            // Most commands are allowed, and finding that out needs neither the vault nor a signature. What the session
            // has read bears only on one that reaches outward.
            let without_history = Principal { session: None, ..self.principal() };
            let evaluation =
                self.engine.evaluate(context, proposed.request(without_history, context, proposed.operation()))?;
            let reaches_out = evaluation.ruling().effects.iter().any(|effect| effect.kind.is_outward());
            let may_ask = !evaluation.judgement.rights.transparent && context.may_ask_for_variables();
            if evaluation.ruling().decision != Decision::Allow || may_ask || reaches_out {
                self.needs(context.preview_timeout());
                if let Some(refusal) = self.engine.preflight(context, &request)? {
                    return Ok(Err(refusal));
                }
            }
            let words = run_words(request.action(), &extra);
            let line = launcher.line(words.iter().map(String::as_str));
            Ok(Ok(Reply::Run(vec![line + &self.folder_to_hand_back(context, request.action()).unwrap_or_default()])))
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
            Some(Command::Jobs { as_agent, .. }) => Some(
                (*as_agent != Some(self.call.agent.to_string())).then(|| format!("--as-agent={}", self.call.agent)),
            ),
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
        let agent = self.call.agent.to_string();
        output.is_none_or(|file| file == "-").then(|| (caller.actor != agent).then(|| format!("--actor={agent}")))
    }

    /// Claude Code's next command starts where this one ended, and only its own shell can tell it where.
    fn folder_to_hand_back(&self, context: &ProjectContext, action: &Action) -> Option<String> {
        let Operation::Shell { script } = &action.operation else { return None };
        let may_move = self.call.agent == Agent::Claude
            && ["cd", "pushd", "source", ". "].iter().any(|word| script.contains(word));
        let folder =
            may_move.then(|| context.final_shell_state(script).folder)?.filter(|folder| *folder != context.cwd)?;
        Some(format!("{CHANGE_FOLDER}{} 2> /dev/null || true; }}", shell_quote(folder.as_os_str().as_encoded_bytes())))
    }

    /// Tries, and while that is held, waits for a person and tries again.
    fn with_wait(
        &self,
        folder: &Path,
        here: &ProjectContext,
        attempt: impl Fn(&ProjectContext) -> Result<Result<Reply, Refusal>, CliError>,
    ) -> Result<Reply, CliError> {
        // Cline gives its plugin three seconds.
        let max_wait = if self.call.agent == Agent::Cline { Duration::ZERO } else { MAX_WAIT };
        let mut wait = TimedWait::new(self.engine, here.agent_wait().min(max_wait));
        let mut unused = Some(here).filter(|_| folder == self.call.cwd);
        let retried = retry_while_held(
            || match unused.take() {
                Some(context) => attempt(context),
                None => attempt(&self.engine.context(folder)?),
            },
            |held| {
                self.needs(wait.remaining());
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
