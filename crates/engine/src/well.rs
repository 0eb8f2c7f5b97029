//! WELL: how far a person's consent can be relied on today, from the data that they supply.
//!
//! It never vetoes. A low reading adds holds, and the same person can approve them.

use std::path::{Path, PathBuf};

use aforge_core::{Action, Capability, Effect, Finding, Operation, RuleId, Verdict};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::Display;

use crate::{Engine, EngineError, read_text};

const TTL: SignedDuration = SignedDuration::from_hours(24);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Metrics {
    hrv: Option<f64>,
    hrv_trend: Vec<f64>,
    sleep_deep_min: Option<f64>,
    sleep_rem_min: Option<f64>,
    sleep_efficiency: Option<f64>,
    decision_reserve_pct: Option<f64>,
    strain_debt: f64,
    acute_stress_active: bool,
    timestamp: Option<Timestamp>,
}

/// The band in which a person's consent reliability falls, from worst to best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Readiness {
    Degraded,
    LowCapacity,
    Functional,
    Optimal,
}

/// A reading of how far the person's consent can be relied on.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Well {
    /// A number from 0 to 1, which is absent unless all that it is computed from was given.
    pub consent_reliability: Option<f64>,
    /// The band in which the consent reliability falls.
    pub band: Option<Readiness>,
    /// The warning signs in the data, such as "little deep sleep".
    pub signs: Vec<&'static str>,
    /// Whether the data shows acute stress, or two signs together.
    pub alert: bool,
    /// The time at which the reading expires.
    pub until: Timestamp,
}

impl Metrics {
    /// The fields may stand at the top, or under `metrics` as upstream has them.
    fn read(path: &Path) -> Result<Self, EngineError> {
        let unusable = |problem: String| EngineError::Well { path: path.to_owned(), problem };
        let mut fields: serde_json::Map<String, Value> =
            serde_json::from_str(&read_text(path)?).map_err(|error| unusable(error.to_string()))?;
        if let Some(Value::Object(inner)) = fields.remove("metrics") {
            fields.extend(inner);
        }
        let fields = fields.into_iter().filter(|(_, value)| !value.is_null());
        let fields: Value = fields.map(|(name, value)| (name.trim().to_lowercase(), value)).collect();
        if let Some((given, meant)) = misspelling(&fields) {
            return Err(unusable(format!("there is no field `{given}`; did you mean `{meant}`?")));
        }
        let mut metrics = Self::deserialize(fields).map_err(|error| unusable(error.to_string()))?;
        let ranges = [
            ("hrv", metrics.hrv, 500.0),
            ("sleep_deep_min", metrics.sleep_deep_min, 1440.0),
            ("sleep_rem_min", metrics.sleep_rem_min, 1440.0),
            ("sleep_efficiency", metrics.sleep_efficiency, 1.0),
            ("decision_reserve_pct", metrics.decision_reserve_pct, 1.0),
            ("strain_debt", Some(metrics.strain_debt), 1000.0),
        ];
        let mut missing = Vec::new();
        for (name, value, max) in ranges {
            let Some(value) = value else {
                missing.push(name);
                continue;
            };
            if !(0.0..=max).contains(&value) {
                return Err(unusable(format!("`{name}` must be from 0 to {max}")));
            }
        }
        if !missing.is_empty() && !metrics.assess().alert {
            return Err(unusable(format!("it lacks {}", missing.join(", "))));
        }
        let saved = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.try_into().ok());
        metrics.timestamp = metrics.timestamp.into_iter().chain(saved).min();
        Ok(metrics)
    }

    fn reliability(&self) -> Option<f64> {
        let hrv = ((self.hrv? - 45.0) / 15.0).clamp(0.2, 1.0);
        let sleep = 0.5 * (self.sleep_deep_min? / 60.0).min(1.0)
            + 0.3 * (self.sleep_rem_min? / 90.0).min(1.0)
            + 0.2 * self.sleep_efficiency?;
        let stress = if self.acute_stress_active { 0.6 } else { 1.0 };
        let strain = if self.strain_debt >= 2.5 { 0.7 } else { 1.0 - 0.08 * self.strain_debt };
        let whole = (0.40 * hrv + 0.25 * sleep + 0.25 * self.decision_reserve_pct? + 0.10) * stress * strain;
        Some((whole.clamp(0.0, 1.0) * 1000.0).round() / 1000.0)
    }

    fn assess(&self) -> Well {
        let is_below = |value: Option<f64>, limit: f64| value.is_some_and(|value| value < limit);
        let signs = [
            (matches!(self.hrv_trend[..], [.., _, before, last] if last - before < -3.0), "falling HRV"),
            (is_below(self.sleep_deep_min, 36.0), "little deep sleep"),
            (is_below(self.sleep_rem_min, 54.0), "little REM sleep"),
            (is_below(self.decision_reserve_pct, 0.30), "low reserve"),
            (self.strain_debt > 2.5, "high strain"),
            (self.acute_stress_active, "acute stress"),
        ];
        let signs: Vec<&str> = signs.into_iter().filter(|(shows, _)| *shows).map(|(_, sign)| sign).collect();
        let band = self.reliability().map(|reliability| match reliability {
            0.85.. => Readiness::Optimal,
            0.65.. => Readiness::Functional,
            0.30.. => Readiness::LowCapacity,
            _ => Readiness::Degraded,
        });
        let until = self.timestamp.and_then(|time| time.checked_add(TTL).ok()).unwrap_or_default();
        let alert = self.acute_stress_active || signs.len() >= 2;
        Well { consent_reliability: self.reliability(), band, signs, alert, until }
    }
}

/// Upstream's files have other fields too, so an unknown one counts only if it is much like one that is missing.
fn misspelling(fields: &Value) -> Option<(&String, String)> {
    let known = serde_json::json!(Metrics::default());
    let missing = known.as_object()?.keys().filter(|name| fields.get(name).is_none());
    let unknown = || fields.as_object().into_iter().flat_map(|all| all.keys()).filter(|name| known.get(name).is_none());
    let mut pairs = missing.flat_map(|meant| unknown().map(move |given| (given, meant.clone())));
    pairs.find(|(given, meant)| strsim::jaro_winkler(given, meant) > 0.92)
}

impl Well {
    /// Returns the lowest capability for which an action is held, or `None` if the reading holds nothing.
    pub fn holds_from(&self) -> Option<Capability> {
        if self.alert {
            return Some(Capability::Write);
        }
        match self.band? {
            Readiness::Degraded => Some(Capability::Write),
            Readiness::LowCapacity => Some(Capability::Outward),
            Readiness::Functional | Readiness::Optimal => None,
        }
    }

    /// Returns the hold that this reading adds to an action, if any. The caller and the ledger see its reason, so that
    /// says nothing of the data.
    pub(crate) fn objection(&self, action: &Action, effects: &[Effect]) -> Option<Finding> {
        if matches!(action.operation, Operation::Undo { .. } | Operation::Serve { .. }) {
            return None;
        }
        let threshold = self.holds_from()?;
        if Capability::needed_for(effects) < threshold {
            return None;
        }
        let reason = "the person has asked to look at such changes first, for now";
        Some(Finding::new(Verdict::Hold, RuleId::WellReview, reason))
    }
}

impl std::fmt::Display for Well {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.consent_reliability.zip(self.band) {
            Some((number, band)) => write!(f, "consent reliability {number:.3}, {band}")?,
            None => write!(f, "too little data for a number")?,
        }
        f.write_str(if self.alert { ", with an alert" } else { "" })
    }
}

impl Engine {
    fn well_file(&self) -> PathBuf {
        self.folders.state.join("well-v1.json")
    }

    /// Returns the current reading, or `None` if there is no data from the last day. Data that was set by hand comes
    /// before `WELL_STATE_PATH`.
    pub fn well(&self) -> Result<Option<Well>, EngineError> {
        let mut files = vec![self.well_file()];
        if let Some(path) = std::env::var_os("WELL_STATE_PATH") {
            files.push(PathBuf::from(path));
        }
        for file in files {
            if !file.exists() {
                continue;
            }
            let well = Metrics::read(&file)?.assess();
            if Timestamp::now() < well.until {
                return Ok(Some(well));
            }
        }
        Ok(None)
    }

    /// Stores the data in the file `from`. With no file, forgets the stored data.
    pub fn set_well(&self, from: Option<&Path>) -> Result<(), EngineError> {
        let file = self.well_file();
        let Some(path) = from else {
            self.folders.create()?;
            if !file.exists() {
                return Ok(());
            }
            return std::fs::remove_file(&file).map_err(EngineError::state(&file));
        };
        let metrics = Metrics::read(path)?;
        if metrics.assess().until <= Timestamp::now() {
            return Err(EngineError::Well { path: path.to_owned(), problem: "it is more than a day old".to_owned() });
        }
        self.folders.create()?;
        std::fs::write(&file, serde_json::json!(metrics).to_string()).map_err(EngineError::state(&file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_the_band_and_the_alert_follow_the_formula() {
        let rested = serde_json::json!({"hrv": 60, "sleep_deep_min": 60, "sleep_rem_min": 90, "sleep_efficiency": 1, "decision_reserve_pct": 1});
        let cases = [
            ("{}", 1.0, Readiness::Optimal, None),
            (r#"{"hrv": 52.5, "strain_debt": 1}"#, 0.736, Readiness::Functional, None),
            (r#"{"hrv": 46}"#, 0.68, Readiness::Functional, None),
            (r#"{"hrv": 30, "strain_debt": 2.5}"#, 0.476, Readiness::LowCapacity, Some(Capability::Outward)),
            (r#"{"acute_stress_active": true}"#, 0.6, Readiness::LowCapacity, Some(Capability::Write)),
            (r#"{"hrv_trend": [70, 65, 60], "sleep_rem_min": 36}"#, 0.955, Readiness::Optimal, Some(Capability::Write)),
            (r#"{"hrv_trend": [65, 60], "sleep_rem_min": 36}"#, 0.955, Readiness::Optimal, None),
            (
                r#"{"hrv": 30, "decision_reserve_pct": 0, "sleep_efficiency": 0, "strain_debt": 2.5}"#,
                0.266,
                Readiness::Degraded,
                Some(Capability::Write),
            ),
        ];
        for (changes, number, band, holds) in cases {
            let mut fields = rested.as_object().unwrap().clone();
            fields.extend(serde_json::from_str::<serde_json::Map<_, _>>(changes).unwrap());
            let well = Metrics::deserialize(Value::from(fields)).unwrap().assess();
            assert_eq!(
                (well.consent_reliability, well.band, well.holds_from()),
                (Some(number), Some(band), holds),
                "{changes}"
            );
        }
    }
}
