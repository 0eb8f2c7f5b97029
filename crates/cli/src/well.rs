//! `aforge well`.

use std::path::PathBuf;

use aforge_core::Capability;
use aforge_engine::{Engine, local_time};
use clap::Subcommand;

use crate::error::Status;
use crate::explain::detail;
use crate::output::write_json;
use crate::terminal::say;

#[derive(Subcommand)]
pub(crate) enum Change {
    /// Take today's data from a JSON file
    ///
    /// Its fields are hrv (ms), sleep_deep_min, sleep_rem_min, sleep_efficiency (0 to 1) and decision_reserve_pct (0 to 1),
    /// and if you have them strain_debt, acute_stress_active, hrv_trend and timestamp.
    Set { file: PathBuf },
    /// Forget the data
    Clear,
}

pub(crate) fn well(engine: &Engine, change: Option<&Change>, json: bool) -> Status {
    match change {
        Some(Change::Set { file }) => engine.set_well(Some(file))?,
        Some(Change::Clear) => engine.set_well(None)?,
        None => {}
    }
    let well = engine.well()?;
    if json {
        return Ok(write_json(&mut std::io::stdout().lock(), &well).map(|()| 0)?);
    }
    let Some(well) = well else { return say("There is no data from the last day, so WELL shows and holds nothing.") };
    let mut text = format!("{well}\n");
    if !well.signs.is_empty() {
        detail(&mut text, "signs", &well.signs.join(", "));
    }
    let held = match well.holds_from() {
        None => "nothing more than usual",
        Some(Capability::Outward) => "pushes and other outward changes too, for you to approve",
        Some(_) => "every change too, for you to approve",
    };
    detail(&mut text, "holds", held);
    detail(&mut text, "until", &local_time(well.until));
    say(text.trim_end())
}
