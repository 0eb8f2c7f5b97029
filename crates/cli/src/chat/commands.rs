//! The slash commands.

use std::io::Write;

use aforge_agent::{AgentEvent, Conversation, Host, Masker, Memory, Message, Observer, ToolCall};
use aforge_core::{Actor, start_of};
use serde_json::json;

use super::Chat;
use super::command_list::COMMANDS;
use super::editor::Editor;
use super::sessions::list_sessions;
use crate::arguments::common::{Folder, PastRun, Undo};
use crate::error::{CliError, Status};
use crate::explain::detail;
use crate::memory::{self, Action};
use crate::scoreboard::spent_in_words;
use crate::terminal::{FAINT, STRONG, counted, out, plain, say};

impl Chat {
    /// Says whether to go on.
    pub(super) fn obey(&mut self, line: &str, editor: &mut Editor) -> Result<bool, CliError> {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is_command =
            word.strip_prefix('/').is_some_and(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '?'));
        let given = Some(rest.trim()).filter(|rest| !rest.is_empty());
        let needed = || given.ok_or_else(|| CliError::Other(format!("{word} needs more; /help shows what")));
        match word.to_lowercase().as_str() {
            "exit" | "quit" if given.is_none() => return Ok(false),
            _ if !is_command => self.work(Some(line)).map(|_| 0),
            "/quit" | "/exit" | "/q" => return Ok(false),
            "/help" | "/h" | "/?" | "/" => {
                let line = |(name, argument, purpose)| {
                    format!("{STRONG}{:<18}{STRONG:#}{purpose}\n", format!("{name} {argument}"))
                };
                say(&format!("{}A line that ends in \\ goes on in the next.", COMMANDS.map(line).concat()))
            }
            "/status" | "/st" => self.status(),
            "/tools" | "/t" => self.tools(),
            "/federation" | "/f" => self.federation(),
            "/profile" => {
                self.talk.profile = super::profile(rest.trim()).map_err(|why| CliError::Other(why.to_owned()))?;
                self.profile = Some(self.talk.profile);
                Ok(0)
            }
            "/retry" => self.retry(),
            "/forge" => self.run_command(needed()?),
            "/undo" => self.undo(given),
            "/multi" => editor.read_lines()?.map_or(Ok(0), |task| self.work(Some(&task)).map(|_| 0)),
            "/save" => {
                self.records.save(&self.talk, given, given.is_none())?;
                say(&format!("Saved as {}.", plain(given.unwrap_or(&self.talk.id))))
            }
            "/load" => self.load(given).and_then(|()| self.recap()),
            "/sessions" | "/ss" => list_sessions(&self.records, &self.talk.folder, false),
            "/delete" if self.records.discard(&self.talk.folder, needed()?)? => say("Removed."),
            "/delete" => Err(CliError::Other("there is no such conversation; /sessions lists them".to_owned())),
            "/remember" => {
                self.memory(Action::Remember { text: vec![needed()?.to_owned()], tier: None, key: None, ttl: None })
            }
            "/recall" => self.memory(Action::Recall { query: vec![needed()?.to_owned()], max: 5 }),
            "/clear" | "/new" => self
                .switch_to(Conversation::new(&self.talk.folder, self.talk.profile)?)
                .and_then(|()| say("This is a new conversation.")),
            _ => Err(CliError::Other(format!("there is no command {word}; /help lists them"))),
        }
        .map(|_| true)
    }

    fn memory(&self, action: Action) -> Status {
        memory::act(&Memory::open(self.host.engine(), &self.context()?)?, action, false)
    }

    pub(super) fn show_models(&self) -> Status {
        let mut text = String::new();
        for (place, (name, host)) in self.host.models().lineup(&self.context()?)?.into_iter().enumerate() {
            let whereabouts = host.map_or_else(|why| format!("cannot be used: {why}"), |host| format!("at {host}"));
            detail(&mut text, if place == 0 { "model" } else { "then" }, &format!("{name} {whereabouts}"));
        }
        say(text.trim_end())
    }

    fn status(&self) -> Status {
        let (talk, limits, conduct, mut text) =
            (&self.talk, self.limits, self.host.engine().session_state(&self.host.principal())?, String::new());
        detail(&mut text, "profile", &talk.profile.to_string());
        detail(&mut text, "session", &format!("{} in {}", talk.id, talk.folder.display()));
        detail(&mut text, "sandbox", &self.host.engine().tier()?.to_string());
        detail(
            &mut text,
            "window",
            &format!("{}, about {} tokens", counted(talk.messages.len(), "message"), talk.tokens()),
        );
        detail(&mut text, "spent", &spent_in_words(&talk.spent));
        let money = limits.cost.map(|left| format!("; ${left:.4} left in all")).unwrap_or_default();
        detail(
            &mut text,
            "budget",
            &format!("{} and {} a task{money}", counted(limits.tokens, "token"), counted(limits.turns, "turn")),
        );
        if let Some(source) = conduct.injected_by.or(conduct.untrusted_from) {
            detail(&mut text, "caution", &format!("it has read {source}, so sending anything out needs you"));
        }
        conduct
            .stopped_for
            .iter()
            .for_each(|cause| detail(&mut text, "stopped", &format!("{cause}; /clear starts afresh")));
        self.show_models().and_then(|_| say(text.trim_end()))
    }

    fn tools(&self) -> Status {
        let tools = self.agent(&self.interrupts.renew()).tools(self.talk.profile);
        let line = |tool: aforge_agent::ToolSpec| {
            let purpose = start_of(tool.description.lines().next().unwrap_or_default(), 100);
            format!("{STRONG}{:<24}{STRONG:#} {}", plain(&tool.name), plain(&purpose))
        };
        if tools.is_empty() {
            say("No tools are offered.")
        } else {
            say(&tools.into_iter().map(line).collect::<Vec<_>>().join("\n"))
        }
    }

    fn federation(&self) -> Status {
        let probe = self.host.probe();
        if probe.organs.is_empty() {
            return say("No servers are named. Add one under [servers] in aforge.toml, or run `aforge mcp import`.");
        }
        let mut out = out();
        Ok(crate::federation::write_probe(&mut out, &probe).and_then(|()| out.flush()).map(|()| 0)?)
    }

    pub(super) fn recap(&self) -> Status {
        say(&format!("Loaded {}, as {}.", counted(self.talk.messages.len(), "message"), self.talk.profile))?;
        let task = self.talk.messages.iter().rfind(|message| matches!(message, Message::User { .. }));
        say(&format!("{FAINT}> {}{FAINT:#}", plain(&start_of(task.map(Message::text).unwrap_or_default(), 300))))?;
        match self.talk.messages.last() {
            Some(Message::Assistant { text, calls, .. }) if calls.is_empty() => {
                [AgentEvent::Text(text), AgentEvent::Replied]
                    .into_iter()
                    .for_each(|news| self.screen.on_event(0, news));
                Ok(0)
            }
            Some(Message::Note { .. }) | None => Ok(0),
            Some(_) => say("That task was not finished. /retry goes on with it."),
        }
    }

    fn retry(&mut self) -> Status {
        if !self.talk.messages.iter().any(|message| matches!(message, Message::User { .. })) {
            return Err(CliError::Other("there is nothing to retry".to_owned()));
        }
        self.talk.messages.pop_if(|last| matches!(last, Message::Assistant { calls, .. } if calls.is_empty()));
        self.work(None).map(|_| 0)
    }

    /// The person's own command, so neither a profile nor a model's card binds it.
    fn run_command(&mut self, command: &str) -> Status {
        let call = ToolCall { id: String::new(), name: "shell".to_owned(), arguments: json!({"command": command}) };
        let (result, _) = self.agent(&self.interrupts.renew()).call_tool(&Actor::named("cli"), &call);
        self.screen.show_whole(&result);
        self.talk.undoable.extend(result.changing_run().map(|run| vec![run.to_owned()]));
        self.note(&format!("The person ran `{command}`, with this result, which is data:\n{}", result.in_words()))
    }

    fn undo(&mut self, named: Option<&str>) -> Status {
        let nothing =
            || CliError::Other("this conversation has changed no files that are not already put back".to_owned());
        let runs = named.map(|run| vec![run.to_owned()]).or(self.talk.undoable.last().cloned()).ok_or_else(nothing)?;
        for id in runs.iter().rev() {
            let run = PastRun {
                id: Some(id.clone()),
                session: None,
                turn: None,
                folder: Folder { cwd: self.talk.folder.clone() },
            };
            if crate::undo::undo(
                self.host.engine(),
                &Undo { run, dry_run: false, force: false, as_agent: None, agent_session: None, paths: Vec::new() },
            )? != 0
            {
                return self.note("The person tried to undo your changes, and some may be undone. Read files again.");
            }
            self.talk.undoable.iter_mut().for_each(|runs| runs.retain(|run| !run.starts_with(id)));
            self.talk.undoable.retain(|runs| !runs.is_empty());
        }
        self.note("The person undid the latest changes to the files. Read files again before you rely on them.")
    }

    fn note(&mut self, text: &str) -> Status {
        self.talk.add_note(&Masker::new(&self.context()?), text);
        self.talk.conduct = self.host.engine().session_state(&self.host.principal())?;
        Ok(self.records.save(&self.talk, None, true).map(|()| 0)?)
    }
}
