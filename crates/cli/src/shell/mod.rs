//! `aforge shell`. Each line is a run of its own; the folder and the variables that it sets carry over to the next.

mod editor;

use std::collections::BTreeMap;
use std::io::{self, BufRead, IsTerminal};
use std::path::PathBuf;

use aforge_core::{Operation, shell_quote};
use aforge_engine::{Engine, Principal, ProjectContext, Refusal, Request, Waited};
use aforge_inspect::{LeftVariable, is_unfinished, literal_words};
use aforge_sandbox::Streams;
use aforge_vault::Answer;
use clap::Parser;

use self::editor::Editor;
use crate::arguments::{Arguments, Command, Dispatch};
use crate::attempt::{Attempt, refused};
use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, say, tell, tell_styled};

struct Shell<'a> {
    engine: &'a Engine,
    session: String,
    has_person: bool,
    /// The statement that brings each variable back, by its name.
    variables: BTreeMap<String, String>,
    /// Lines such as `source .venv/bin/activate`, which are run again before each command.
    sourced: Vec<String>,
    previous_folder: Option<PathBuf>,
}

pub(crate) fn shell(engine: &Engine, dispatch: Dispatch) -> Status {
    let (session, has_person) =
        (crate::attempt::new_session("shell"), io::stdin().is_terminal() && io::stderr().is_terminal());
    // The history is kept with the state, which must be there first.
    drop(engine.vault()?);
    let mut editor = has_person.then(|| Editor::new(&engine.folders)).transpose()?;
    if has_person {
        say(
            "Each command is judged, contained and undoable. `aforge undo` takes the last one back, and `exit` leaves.",
        )?;
    }
    let (variables, sourced) = Default::default();
    let (mut shell, mut status) = (Shell { engine, session, has_person, variables, sourced, previous_folder: None }, 0);
    while let Some(line) = editor.as_mut().map_or_else(next_piped_command, |editor| editor.read(status))? {
        let words = literal_words(&line, &engine.folders.home).unwrap_or_default();
        let result = match words.first().map(String::as_str) {
            _ if line.trim().is_empty() => continue,
            Some("exit") => return Ok(words.get(1).map_or(status, |status| status.parse().unwrap_or(2))),
            Some("aforge") => control(&words, dispatch),
            Some("deactivate") if !shell.sourced.is_empty() => {
                shell.sourced.retain(|statement| !statement.contains("/activate"));
                Ok(0)
            }
            _ => shell.run(&line, &words, status),
        };
        status = result.unwrap_or_else(|failure| {
            tell(BAD, "failed", &failure.to_string());
            aforge_core::Ending::FAILURE_STATUS
        });
    }
    Ok(status)
}

/// A byte at a time, so that what follows is left for the command, as in any shell.
fn next_piped_command() -> io::Result<Option<String>> {
    let input = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?);
    let mut command: Option<String> = None;
    for line in io::BufReader::with_capacity(1, input).lines() {
        let line = line?.trim_start_matches('\u{feff}').to_owned();
        let so_far = command.take().map_or(line.clone(), |before| format!("{before}\n{line}"));
        if !is_unfinished(command.insert(so_far)) {
            break;
        }
    }
    Ok(command)
}

/// The person's own controls, which no sandboxed command could reach.
fn control(words: &[String], dispatch: Dispatch) -> Status {
    match Arguments::try_parse_from(words).map(|parsed| parsed.command) {
        Ok(Command::Shell | Command::Chat(_) | Command::Hook(_)) => {
            Err(CliError::Other("that command is not for use in this shell".to_owned()))
        }
        Ok(command) => dispatch(command),
        Err(error) => Ok(error.print().map(|()| error.use_stderr().into())?),
    }
}

impl Shell<'_> {
    fn run(&mut self, line: &str, words: &[String], last_status: u8) -> Status {
        let came_from = self.previous_folder.iter().filter(|_| line.contains("cd -"));
        let came_from =
            came_from.map(|folder| format!("OLDPWD={}", shell_quote(folder.as_os_str().as_encoded_bytes())));
        let status = (last_status != 0 && line.contains("$?")).then(|| format!("(exit {last_status})"));
        let earlier = self.variables.values().chain(&self.sourced).cloned().chain(came_from).chain(status);
        let script = earlier.chain([line.to_owned()]).collect::<Vec<_>>().join("; ");
        let before = self.engine.context(".".as_ref())?;
        let (final_shell_state, cwd) = (before.final_shell_state(&script), before.cwd.clone());

        let principal = Principal { session: Some(self.session.clone()), ..Principal::person() };
        let build = |context: &ProjectContext| {
            Request::new(principal.clone(), context, Operation::Shell { script: script.clone() })
        };
        let attempt = Attempt { cwd: &before.cwd, build: &build, streams: Streams::Inherited, timeout: None, on: None };
        let ended = attempt.carry_out(self.engine, &mut |context, refusal| self.ask_person(context, refusal))?;
        if !ended.has_run {
            return Ok(ended.status);
        }
        match final_shell_state.folder {
            Some(folder) if folder != before.cwd && std::env::set_current_dir(&folder).is_ok() => {
                self.previous_folder = Some(before.cwd)
            }
            Some(_) => {}
            None => {
                tell(CAUTION, "note", "that folder is not known beforehand, so the next command does not start there")
            }
        }
        if let ["source" | ".", file, ..] = words.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
            let rest = words.iter().skip(2).map(|word| format!(" {}", shell_quote(word.as_bytes())));
            let statement = format!(
                "source {}{}",
                shell_quote(cwd.join(file).as_os_str().as_encoded_bytes()),
                rest.collect::<String>()
            );
            self.sourced.retain(|earlier| *earlier != statement);
            self.sourced.extend((ended.status == 0).then_some(statement));
        } else {
            if line.contains("source ") && line.contains("/activate") {
                tell(CAUTION, "note", "`source` carries over to the next command only from a line of its own");
            }
            final_shell_state
                .variables
                .into_iter()
                .filter(|left| left.name != "OLDPWD" && line.contains(&left.name))
                .for_each(|left| self.keep(left));
        }
        Ok(ended.status)
    }

    fn keep(&mut self, LeftVariable { name, values, exported }: LeftVariable) {
        let statement = match values.as_deref() {
            Some([]) => format!("unset {name}"),
            Some([value]) => {
                format!("{}{name}={}", if exported { "export " } else { "" }, shell_quote(value.as_bytes()))
            }
            _ => {
                if exported {
                    tell(CAUTION, "note", &format!("{name} is not known beforehand, so it does not carry over"));
                }
                return drop(self.variables.remove(&name));
            }
        };
        self.variables.insert(name, statement);
    }

    /// Says whether to try again.
    fn ask_person(&self, context: &ProjectContext, refusal: &Refusal) -> Result<Waited, CliError> {
        let Some(ticket) = refusal.holding_ticket().filter(|_| self.has_person) else {
            tell_styled(&format!("aforge: {}", refused(context, refusal, false)));
            return Ok(Waited::Unanswered);
        };
        let (question, mut typed) =
            (crate::tickets::shown(self.engine, ticket, self.engine.well().ok().flatten().as_ref()), String::new());
        crate::terminal::discard_typed_ahead();
        tell_styled(&format!("aforge: {question}Run it? [y/N] "));
        io::stdin().read_line(&mut typed)?;
        let is_approved = ["y", "yes"].contains(&typed.trim().to_lowercase().as_str());
        // A denial is taken back down the path too, so that it is used up and the next try is asked afresh.
        let answered = self.engine.answer(&ticket.id, if is_approved { Answer::Approve } else { Answer::Deny })?;
        if answered.status == aforge_vault::TicketStatus::Open {
            tell_styled(&format!("aforge: {}\n", aforge_integrations::acknowledgement(&answered)));
            return Ok(Waited::Unanswered);
        }
        Ok(Waited::Answered)
    }
}
