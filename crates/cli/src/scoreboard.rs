//! `aforge scoreboard`.

use std::io::Write;

use aforge_agent::{Outcome, Records, Run, Spent};
use aforge_core::start_of;
use aforge_engine::{Engine, local_time};
use indicatif::HumanCount;

use crate::error::Status;
use crate::output::write_json;
use crate::terminal::{BAD, CAUTION, FAINT, GOOD, STRONG, counted, out, plain, say};

pub(crate) fn cost_in_words(spent: &Spent) -> String {
    match (spent.has_unpriced, spent.cost > 0.0) {
        (true, false) => "cost unknown".to_owned(),
        (true, true) => format!("over ${:.4}", spent.cost),
        (false, _) => format!("${:.4}", spent.cost),
    }
}

pub(crate) fn spent_in_words(spent: &Spent) -> String {
    format!("{}, {}", counted(spent.tokens(), "token"), cost_in_words(spent))
}

pub(crate) fn scoreboard(engine: &Engine, last: u32, json: bool) -> Status {
    let (runs, mut out) = (Records::open(engine)?.runs(last)?, out());
    if json {
        return Ok(runs.iter().try_for_each(|run| write_json(&mut out, run)).and_then(|()| out.flush()).map(|()| 0)?);
    } else if runs.is_empty() {
        drop(out);
        return say("There are no runs yet. `aforge chat` makes one for each task.");
    }
    let mut all = Spent::default();
    writeln!(
        out,
        "{STRONG}{:<19} {:<11} {:>9} {:>12} {:>8} {:>5}  {:<20} task{STRONG:#}",
        "time", "outcome", "tokens", "cost", "seconds", "holds", "model"
    )?;
    for Run { time, outcome, spent, milliseconds, holds, model, task, .. } in &runs {
        let style = match outcome {
            Outcome::Completed => GOOD,
            Outcome::Refused | Outcome::Failed => BAD,
            _ => CAUTION,
        };
        let (tokens, cost, seconds) =
            (HumanCount(spent.tokens()).to_string(), cost_in_words(spent), *milliseconds as f64 / 1e3);
        let [model, task] =
            [(model.as_deref().unwrap_or("-"), 19), (task, 50)].map(|(text, max)| plain(&start_of(text, max)));
        let time = local_time(*time);
        writeln!(
            out,
            "{time:<19} {style}{outcome:<11}{style:#} {tokens:>9} {cost:>12} {seconds:>8.1} {holds:>5}  {model:<20} {task}"
        )?;
        all.add(*spent);
    }
    let joules: f64 = runs.iter().map(|run| run.landauer_joules_estimate).sum();
    writeln!(out, "{}: {}", counted(runs.len(), "run"), spent_in_words(&all))?;
    let floor = "is Landauer's floor for erasing their text at 300 K; real hardware takes vastly more";
    writeln!(out, "{FAINT}Thermodynamic estimate: {joules:.1e} J {floor}.{FAINT:#}")?;
    Ok(out.flush().map(|()| 0)?)
}
