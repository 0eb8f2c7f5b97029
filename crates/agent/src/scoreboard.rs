//! What each run cost, and how it ended.

use std::path::PathBuf;

use aforge_core::Profile;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::message::BYTES_PER_TOKEN;
use crate::{AgentError, Records, Spent};

/// In joules for each kelvin. The SI defines it exactly.
const BOLTZMANN: f64 = 1.380_649e-23;
const ROOM_KELVIN: f64 = 300.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Completed,
    /// Something that it wanted still waits for a person.
    Held,
    Refused,
    OverBudget,
    Interrupted,
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub time: Timestamp,
    pub session: String,
    pub folder: PathBuf,
    /// The start of it.
    pub task: String,
    pub profile: Profile,
    /// The last one that answered.
    pub model: Option<String>,
    #[serde(flatten)]
    pub spent: Spent,
    pub milliseconds: u64,
    pub turns: u32,
    pub tool_calls: u32,
    pub holds: u32,
    pub outcome: Outcome,
    /// Why it ended early.
    pub cause: Option<String>,
    /// The least energy that physics allows for erasing the run's text. Real hardware takes vastly more.
    pub landauer_joules_estimate: f64,
}

pub(crate) fn landauer_joules(tokens: u64) -> f64 {
    let bits = tokens as f64 * BYTES_PER_TOKEN as f64 * 8.0;
    bits * BOLTZMANN * ROOM_KELVIN * std::f64::consts::LN_2
}

impl Records {
    pub(crate) fn add_run(&self, run: &Run) -> Result<(), AgentError> {
        Ok(self.connection.execute("INSERT INTO runs (run) VALUES (?1)", [serde_json::to_string(run)?]).map(drop)?)
    }

    /// The newest runs, oldest first.
    pub fn runs(&self, max: u32) -> Result<Vec<Run>, AgentError> {
        let newest = "SELECT run FROM (SELECT seq, run FROM runs ORDER BY seq DESC LIMIT ?1) ORDER BY seq";
        let mut query = self.connection.prepare(newest)?;
        query.query_map([max], |row| row.get::<_, String>(0))?.map(|run| Ok(serde_json::from_str(&run?)?)).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn erasing_a_bit_at_300_kelvin_takes_2_87_zeptojoules() {
        assert!((super::landauer_joules(1) / 32.0 - 2.871e-21).abs() < 1e-24);
    }
}
