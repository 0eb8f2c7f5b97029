//! What the person sees of a run, and how they answer a hold. Replies go to standard output, and all else to the error stream.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aforge_agent::{AgentEvent, Observer, ToolResult};
use aforge_core::{Decision, start_of};
use aforge_engine::{Engine, Waited, Whose};
use aforge_integrations::acknowledgement;
use aforge_snapshot::Change;
use aforge_tools::Interrupts;
use aforge_vault::{Answer, Ticket, TicketStatus};

use super::markdown::Markdown;
use crate::error::CliError;
use crate::terminal::{
    BAD, CAUTION, FAINT, STRONG, discard_typed_ahead, has_input, plain, style_of, tell, tell_styled,
};
use crate::{diff, explain, tickets};

const LINES_OF_OUTPUT: usize = 5;
const LINES_OF_DIFF: usize = 60;

pub(super) struct Screen {
    engine: Engine,
    folder: PathBuf,
    interrupts: Interrupts,
    has_person: bool,
    is_silent: bool,
    timeout: Option<Duration>,
    /// Held while anything is written or asked, so that workers take turns.
    pen: Mutex<Pen>,
}

#[derive(Default)]
struct Pen {
    markdown: Markdown,
    is_in_reply: bool,
    is_in_thought: bool,
    has_explained: bool,
}

impl Screen {
    pub(super) fn new(
        engine: &Engine,
        folder: &Path,
        interrupts: Interrupts,
        (has_person, is_silent): (bool, bool),
        timeout: Option<Duration>,
    ) -> Self {
        let (engine, folder) = (engine.clone(), folder.to_owned());
        Self { engine, folder, interrupts, has_person, is_silent, timeout, pen: Mutex::default() }
    }

    fn pen(&self) -> MutexGuard<'_, Pen> {
        self.pen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether it has shown why the last run was refused.
    pub(super) fn has_explained(&self) -> bool {
        std::mem::take(&mut self.pen().has_explained)
    }

    pub(super) fn show_whole(&self, result: &ToolResult) {
        self.show_result("", result, usize::MAX);
    }

    fn show_result(&self, who: &str, result: &ToolResult, max_lines: usize) {
        let (style, text) = match result {
            _ if result.is_held() => (style_of(Decision::Hold), result.in_words()),
            ToolResult::Done(output) if !output.is_error => (FAINT, output.transcript.clone().unwrap_or_default()),
            _ => (BAD, result.in_words()),
        };
        let lines: Vec<&str> = text.lines().filter(|line| !line.is_empty()).collect();
        let left_out = lines.len().saturating_sub(max_lines);
        let mark = (left_out > 0).then(|| format!("… {left_out} earlier lines"));
        for line in mark.iter().map(String::as_str).chain(lines.into_iter().skip(left_out)) {
            tell_styled(&format!("{who}  {style}{}{style:#}\n", plain(&start_of(line, 600))));
        }
        if matches!(result, ToolResult::Done(output) if output.is_flagged) {
            tell(CAUTION, "note", "that text seems to give orders to a model; sending anything out now needs you");
        }
        if let Some(Err(failure)) = result.changing_run().filter(|_| self.has_person).map(|run| self.show_diff(run)) {
            tell(CAUTION, "note", &format!("its changes cannot be shown: {failure}"));
        }
    }

    fn show_diff(&self, run: &str) -> Result<(), CliError> {
        let (past, mut text) = (self.engine.past_run(Some(run), &self.folder, Whose::Anyones)?, Vec::new());
        let changes = past.store.changes(&past.record)?;
        for change in Change::real_among(&changes).filter(|change| !change.is_in_git()).take(LINES_OF_DIFF) {
            diff::write_change(&mut text, &past.store, change, &plain(&past.context.relative(&change.path)))?;
        }
        let text = String::from_utf8_lossy(&text);
        let is_header =
            |line: &str| ["--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null"].iter().any(|it| line.contains(it));
        let mut lines = text.lines().filter(|line| !is_header(line));
        lines.by_ref().take(LINES_OF_DIFF).for_each(|line| tell_styled(&format!("  {line}\n")));
        lines.next().inspect(|_| tell_styled(&format!("  {FAINT}… `aforge diff {run}` shows the rest{FAINT:#}\n")));
        Ok(())
    }

    fn ask(&self, id: &str) -> Result<Waited, CliError> {
        let Some(ticket) = self.engine.vault()?.ticket(id)? else { return Ok(Waited::Unanswered) };
        let (_pen, started) = (self.pen(), Instant::now());
        match (self.has_person, self.timeout) {
            (false, None) => return Ok(Waited::Unanswered),
            (false, Some(_)) => tell(
                CAUTION,
                "held",
                &format!("{}; this waits for `aforge approve {id}`", ticket.request.ruling.reason),
            ),
            (true, _) => {
                let card = tickets::shown(&self.engine, &ticket, self.engine.well().ok().flatten().as_ref());
                discard_typed_ahead();
                tell_styled(&format!("{card}{STRONG}Run it? [y/N]{STRONG:#} "));
            }
        }
        while !self.interrupts.has_come()
            && (self.has_person || self.timeout.is_some_and(|max| started.elapsed() < max))
        {
            if self.has_person && has_input(tickets::POLL_INTERVAL) {
                return self.take_answer(&ticket);
            }
            let timeout = if self.has_person { Duration::ZERO } else { tickets::POLL_INTERVAL };
            match self.engine.wait_for(&ticket, timeout)? {
                Waited::Unanswered if !self.engine.is_halted() => {}
                waited => {
                    tell_styled(if self.has_person { "\nIt no longer waits.\n" } else { "" });
                    return Ok(waited);
                }
            }
        }
        tell_styled(if self.has_person { "\n" } else { "" });
        Ok(Waited::Unanswered)
    }

    fn take_answer(&self, ticket: &Ticket) -> Result<Waited, CliError> {
        let mut typed = String::new();
        io::stdin().read_line(&mut typed)?;
        let is_approved = ["y", "yes"].contains(&typed.trim().to_lowercase().as_str());
        let answered = self.engine.answer(&ticket.id, if is_approved { Answer::Approve } else { Answer::Deny })?;
        if answered.status == TicketStatus::Open {
            tell_styled(&format!("{}\n", acknowledgement(&answered)));
            return Ok(Waited::Unanswered);
        }
        Ok(Waited::Answered)
    }
}

impl Pen {
    /// With nobody reading, the run still ends in good order, so a failed write is let go.
    fn write(&mut self, text: &str) {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
        let is_coloured = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
        let shown = match size.filter(|_| is_coloured && io::stdout().is_terminal()) {
            Some(size) => self.markdown.feed(text, (size.ws_row.into(), size.ws_col.into())),
            None => plain_lines(text),
        };
        self.is_in_reply = if text.is_empty() { self.is_in_reply } else { !text.ends_with('\n') };
        let mut out = io::stdout().lock();
        let _ = out.write_all(shown.as_bytes()).and_then(|()| out.flush());
    }

    fn end_thought(&mut self) {
        tell_styled(if std::mem::take(&mut self.is_in_thought) { "\n" } else { "" });
    }

    fn end_reply(&mut self) {
        self.end_thought();
        if self.is_in_reply {
            self.write("\n");
        }
        self.markdown = Markdown::default();
    }
}

fn plain_lines(text: &str) -> String {
    text.replace('\r', "").split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

impl Observer for Screen {
    fn on_event(&self, worker: usize, news: AgentEvent<'_>) {
        let (mut pen, is_heard) = (self.pen(), worker == 0 && !self.is_silent);
        let who = if worker == 0 { String::new() } else { format!("{FAINT}[{worker}]{FAINT:#} ") };
        match news {
            AgentEvent::Text(text) if is_heard => {
                pen.end_thought();
                pen.write(text);
            }
            AgentEvent::Thought(text) if is_heard => {
                pen.is_in_thought = true;
                tell_styled(&format!("{FAINT}{}{FAINT:#}", plain_lines(text)));
            }
            AgentEvent::Replied if is_heard => pen.end_reply(),
            AgentEvent::Withdrawn if is_heard => {
                pen.end_reply();
                tell_styled(&format!("{FAINT}(that reply was cut off, and nothing in it is acted on){FAINT:#}\n"));
            }
            AgentEvent::Notice(notice) => tell(CAUTION, "note", &notice),
            AgentEvent::Refused(refusal) => {
                let (mut text, ticket) = (explain::briefly(&refusal.ruling), refusal.ticket.as_ref());
                let ticket = ticket.filter(|_| refusal.ruling.decision == Decision::Hold);
                let next =
                    ticket.map(|ticket| format!("; after `aforge approve {}`, the same request goes once", ticket.id));
                let is_about_words = refusal.ruling.findings.first().is_some_and(|worst| worst.rule.is_about_speech());
                let reword =
                    is_about_words.then_some("; the rules match words, so if you meant something else, reword it");
                let next = next.as_deref().or(reword).unwrap_or_default();
                explain::detail(&mut text, "next", &format!("nothing was sent to the model{next}"));
                tell_styled(&format!("aforge: {text}"));
                pen.has_explained = true;
            }
            AgentEvent::Calling(call) => {
                let [name, object] = [&call.name, &call.object()].map(|text| plain(&start_of(text, 300)));
                tell_styled(&format!("{who}{STRONG}• {name}{STRONG:#} {object}\n"));
            }
            AgentEvent::Called(result) => self.show_result(&who, result, LINES_OF_OUTPUT),
            AgentEvent::Text(_) | AgentEvent::Thought(_) | AgentEvent::Replied | AgentEvent::Withdrawn => {}
        }
    }

    fn wait_for_answer(&self, ticket: &str) -> Waited {
        self.ask(ticket).inspect_err(|failure| tell(BAD, "failed", &failure.to_string())).unwrap_or(Waited::Unanswered)
    }
}
