//! `aforge log`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use aforge_core::{Event, Verdict, plain_json, start_of};
use aforge_engine::{Engine, Filter, Line, each_matching, local_time, moment};
use aforge_inspect::real_path;
use clap::Args;
use jiff::Timestamp;

use crate::error::{CliError, Status};
use crate::terminal::{FAINT, STRONG, out, style_of};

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
    /// What this caller asked for, or this person answered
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
    let (vault, filter) = (engine.vault()?, wanted.filter()?);
    let is_filtered = filter != Filter::default();
    let last = last.or((!json && !is_filtered).then_some(DEFAULT_LENGTH));
    let first = last.map_or(Ok(0), |count| filter.start_of_last(&vault, count))?;
    let (mut out, mut is_empty): (Box<dyn Write>, _) =
        (if json { Box::new(BufWriter::new(std::io::stdout().lock())) } else { Box::new(out()) }, true);
    each_matching(&vault, (&filter, first), |receipt, stored| {
        is_empty = false;
        let text = match json {
            true => plain_json(String::from_utf8_lossy(stored).into_owned()),
            false => described(&Line::of(&receipt), &receipt.event),
        };
        Ok::<_, CliError>(writeln!(out, "{text}")?)
    })?;
    if is_empty && !json {
        writeln!(
            out,
            "{}",
            if is_filtered { "No receipt matches." } else { "Nothing is recorded yet. Try `aforge run -c ls`." }
        )?;
    }
    Ok(out.flush().map(|()| 0)?)
}

fn described(line: &Line, event: &Event) -> String {
    let Line { id, event: word, actor, verdict, .. } = line;
    let (start, text) =
        (format!("{id} {FAINT}{}{FAINT:#}", local_time(line.time)), start_of(&line.text, COMMAND_WIDTH));
    let style = match event.request() {
        _ if event.outcome().is_some() => {
            return format!("{start} {FAINT}{word:<8} {}: {}{FAINT:#}", line.run, line.text);
        }
        Some(_) if *word == "ran" => style_of(aforge_core::Decision::Allow),
        Some(request) => style_of(request.ruling.decision),
        None if matches!(event, Event::Imported(_)) => FAINT,
        None => {
            return format!("{start} {STRONG}{word:<8}{STRONG:#} {}", format!("{} by {actor}", line.text).trim_start());
        }
    };
    let caller = match format!("{actor} {:.SESSION_WIDTH$}", line.session).trim() {
        "cli" | "" => String::new(),
        caller => format!("{FAINT}[{caller}]{FAINT:#} "),
    };
    let ticket = if line.ticket.is_empty() { String::new() } else { format!("ticket {}", line.ticket) };
    let is_broken = matches!(event, Event::Imported(record) if !record.breaks.is_empty());
    let notes = [verdict.as_str(), &line.tier, &ticket, if is_broken { "broken" } else { "" }];
    let notes: Vec<&str> = notes.into_iter().filter(|note| !note.is_empty()).collect();
    format!("{start} {style}{word:<8}{style:#} {caller}{text} {FAINT}({}){FAINT:#}", notes.join(", "))
}
