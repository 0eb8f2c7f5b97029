//! `aforge log`.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use aforge_core::{Event, Receipt, Verdict, plain_json, start_of};
use aforge_engine::{Engine, Filter, Line, Row, local_time, moment};
use aforge_inspect::real_path;
use anstyle::Style;
use clap::Args;
use jiff::Timestamp;

use crate::error::{CliError, Status};
use crate::terminal::{BAD, CAUTION, FAINT, GOOD, STRONG, counted, out};

const DEFAULT_LENGTH: u32 = 50;
const COMMAND_WIDTH: usize = 100;
/// Enough of an id to give to `undo --session`.
const SESSION_WIDTH: usize = 18;

#[derive(Args, Default)]
pub(crate) struct Wanted {
    /// From this date or time, or from this long ago, such as 2h or 7d
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, false))]
    since: Option<Timestamp>,
    /// Up to this time, or to the end of this date
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, true))]
    until: Option<Timestamp>,
    /// What this caller or member of the team asked for, or this person answered
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// The session with this id, or the start of it
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// allow, hold, deny, or verdicts such as PARTIAL,VOID
    #[arg(long, value_parser = Filter::verdicts_named)]
    verdict: Vec<Vec<Verdict>>,
    /// What named, changed or started in this file or folder
    #[arg(long)]
    path: Option<PathBuf>,
    /// What has this text in its command or its reason, in any case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,
}

impl Wanted {
    pub(crate) fn filter(&self) -> Result<Filter, CliError> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            return Err(CliError::Other("--since is later than --until; swap them".to_owned()));
        }
        // No shell expands the `~` in `--path=~/notes`.
        let from_home = |path: &PathBuf| Some(std::env::home_dir()?.join(path.strip_prefix("~").ok()?));
        let path = self.path.as_ref().map(|path| std::path::absolute(from_home(path).as_ref().unwrap_or(path)));
        let path = path.transpose()?.map(|path| real_path(&path));
        let (actor, session) = (self.actor.clone(), self.session.clone());
        Ok(Filter {
            since: self.since,
            until: self.until,
            actor,
            session,
            verdicts: self.verdict.concat(),
            path,
            text: self.grep.clone(),
        })
    }
}

pub(crate) fn log(engine: &Engine, wanted: &Wanted, json: bool, last: Option<u32>) -> Status {
    let (timeline, filter) = (engine.timeline()?, wanted.filter()?);
    if json {
        let first = last.map_or(Ok(0), |count| timeline.start_of_last(&filter, count, |_| true))?;
        let mut out = BufWriter::new(std::io::stdout().lock());
        timeline.each_oldest(&filter, first, |_, stored| {
            Ok::<_, CliError>(writeln!(out, "{}", plain_json(stored.to_owned()))?)
        })?;
        return Ok(out.flush().map(|()| 0)?);
    }
    let is_filtered = filter != Filter::default();
    // Whoever searches for a preview's own command is shown it.
    let is_listed = |it: &Receipt| {
        Row::is_made_of(it) || (filter.text.is_some() && it.event.request().is_some_and(|it| it.is_for_preview))
    };
    let last = last.or((!is_filtered).then_some(DEFAULT_LENGTH));
    let first = last.map_or(Ok(0), |count| timeline.start_of_last(&filter, count, is_listed))?;
    let (mut out, mut is_empty) = (out(), true);
    let mut previews: HashMap<Option<String>, u32> = HashMap::new();
    timeline.each_oldest(&filter, first, |receipt, _| {
        let session = receipt.event.request().map(|request| request.session.clone());
        if !is_listed(&receipt) {
            if let Some(session) = session {
                *previews.entry(session).or_default() += 1;
            }
            return Ok(());
        }
        is_empty = false;
        let previewed = session.filter(|_| receipt.event.ticket().is_some()).and_then(|it| previews.remove(&it));
        Ok::<_, CliError>(writeln!(out, "{}", described(&timeline.row(&receipt)?, &receipt.event, previewed))?)
    })?;
    if is_empty {
        let none = if is_filtered { "No receipt matches." } else { "Nothing is recorded yet. Try `aforge run -c ls`." };
        writeln!(out, "{none}")?;
    }
    Ok(out.flush().map(|()| 0)?)
}

fn style_of_word(word: &str) -> Style {
    match word {
        "deleted" | "denied" => BAD,
        "held" | "failed" | "pushed" | "sent" => CAUTION,
        "changed" => GOOD,
        "upstream" => FAINT,
        "ran" | "judged" => Style::new(),
        _ => STRONG,
    }
}

/// `previewed` counts the commands that aforge ran for the preview on the row's ticket.
fn described(row: &Row, event: &Event, previewed: Option<u32>) -> String {
    let Line { id, actor, verdict, .. } = &row.line;
    let (line, style) = (&row.line, style_of_word(row.word));
    let start = format!("{id} {FAINT}{}{FAINT:#} {style}{:<8}{style:#}", local_time(line.time), row.word);
    if event.request().is_none() && !matches!(event, Event::Imported(_)) {
        return format!("{start} {}", format!("{} by {actor}", line.text).trim_start());
    }
    let member = row.member.as_ref().map(|member| format!("{member}: ")).unwrap_or_default();
    let caller = match format!("{member}{actor} {:.SESSION_WIDTH$}", line.session).trim() {
        "cli" | "" => String::new(),
        caller => format!("{FAINT}[{caller}]{FAINT:#} "),
    };
    let mut notes = vec![verdict.clone(), line.tier.clone()];
    notes.extend((!line.ticket.is_empty()).then(|| format!("ticket {}", line.ticket)));
    notes.extend(previewed.map(|count| format!("previewed by {}", counted(count, "command"))));
    notes.extend(row.ending.as_ref().map(|ending| ending.text.clone()));
    notes.extend((row.is_undone == Some(true)).then(|| "undone".to_owned()));
    notes.extend(row.job.as_ref().map(|job| format!("then {}: {}", job.run, job.text)));
    notes.extend(matches!(event, Event::Imported(record) if !record.breaks.is_empty()).then(|| "broken".to_owned()));
    notes.retain(|note| !note.is_empty());
    format!("{start} {caller}{} {FAINT}({}){FAINT:#}", start_of(&line.text, COMMAND_WIDTH), notes.join(", "))
}
