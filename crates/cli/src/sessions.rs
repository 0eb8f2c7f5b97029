//! `aforge sessions`.

use std::io::Write;

use aforge_engine::{Engine, SessionSummary, local_time};
use unicode_width::UnicodeWidthStr;

use crate::error::Status;
use crate::output::write_json;
use crate::terminal::{FAINT, out, plain, say};

const HEADINGS: [&str; 9] = ["SESSION", "AGENT", "PROJECT", "BEGAN", "TOOK", "RUNS", "FILES", "HOLDS", "FAILURES"];

pub(crate) fn sessions(engine: &Engine, last: u32, json: bool) -> Status {
    let sessions = engine.timeline()?.sessions(i64::MAX, last)?;
    if json {
        return Ok(sessions.iter().try_for_each(|it| write_json(&mut std::io::stdout().lock(), it)).map(|()| 0)?);
    }
    if sessions.is_empty() {
        return say("No agent has had a session yet. `aforge install` sets up the agents that you have.");
    }
    let rows: Vec<[String; 9]> =
        [HEADINGS.map(str::to_owned)].into_iter().chain(sessions.iter().map(cells_of)).collect();
    let width_of =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..HEADINGS.len()).map(width_of).collect();
    let mut out = out();
    for row in &rows {
        let padded =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width() + 2)));
        writeln!(out, "{}", padded.collect::<String>().trim_end())?;
    }
    writeln!(
        out,
        "{FAINT}`aforge review SESSION` tells what happened in one. The start of its id is enough.{FAINT:#}"
    )?;
    Ok(out.flush().map(|()| 0)?)
}

fn cells_of(session: &SessionSummary) -> [String; 9] {
    [
        plain(&session.id),
        agent_of(session),
        project_of(session),
        local_time(session.began),
        length_of(session),
        session.runs.to_string(),
        session.files_changed.map_or_else(|| "unknown".to_owned(), |count| count.to_string()),
        session.holds.to_string(),
        session.failures.to_string(),
    ]
}

pub(crate) fn agent_of(session: &SessionSummary) -> String {
    plain(
        &session.member.as_ref().map_or_else(|| session.agent.clone(), |member| format!("{member}: {}", session.agent)),
    )
}

pub(crate) fn project_of(session: &SessionSummary) -> String {
    let names: Vec<_> = session.projects().filter_map(|root| Some(root.file_name()?.to_string_lossy())).collect();
    if names.is_empty() { "no project".to_owned() } else { plain(&names.join(", ")) }
}

pub(crate) fn length_of(session: &SessionSummary) -> String {
    match session.ended.duration_since(session.began).as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min", seconds / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}
