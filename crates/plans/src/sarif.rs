//! Reads scanners' SARIF 2.1.0 onto one scale of severity, and writes it back as one log.
//!
//! Snippets are left out and messages are masked, so that a finding does not spread the secret that it found.

use std::collections::{BTreeSet, HashMap};

use aforge_core::{mask_secrets, start_of};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::{Display, EnumString};

use crate::Scanned;

/// Ruff calls everything an error. Bandit, whose rules these are, rates them HIGH.
const RUFFS_HIGH: &str =
    "S201 S202 S304 S312 S321 S324 S401 S402 S411 S412 S413 S415 S501 S502 S505 S507 S602 S605 S609 S701";
const MAX_MESSAGE_LEN: usize = 500;

/// Worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Severity {
    Critical,
    High,
    Medium,
    Low,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Found {
    pub severity: Severity,
    /// As a URI reference.
    pub path: String,
    pub line: Option<u64>,
    pub rule: String,
    pub message: String,
    #[serde(default)]
    pub scanner: String,
}

impl Found {
    pub(crate) fn is_severe(&self) -> bool {
        self.severity <= Severity::High
    }
}

impl std::fmt::Display for Found {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { severity, path, rule, scanner, .. }, line) = (self, self.line.map(|line| format!(":{line}")));
        let message = start_of(&self.message.split_whitespace().collect::<Vec<_>>().join(" "), 120);
        write!(f, "{severity} {path}{} {message} ({scanner} {rule})", line.unwrap_or_default())
    }
}

fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default()
}

fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn read(report: &str) -> Result<Vec<Found>, String> {
    let unreadable = |why: &str| format!("it did not print a SARIF log of up to 64 MiB: {why}");
    let log: Value = serde_json::from_str(report).map_err(|error| unreadable(&error.to_string()))?;
    let (runs, mut found) = (items(&log, "/runs"), Vec::new());
    let has_failed =
        |run: &Value| items(run, "/invocations").iter().any(|it| it.get("executionSuccessful") == Some(&false.into()));
    if runs.is_empty() || runs.iter().any(|run| has_failed(run) || !run.get("results").is_some_and(Value::is_array)) {
        return Err(unreadable("it has no run that finished"));
    }
    for run in runs {
        let rules: HashMap<&str, &Value> =
            items(run, "/tool/driver/rules").iter().map(|rule| (text(rule, "/id"), rule)).collect();
        let tool = text(run, "/tool/driver/name").to_lowercase();
        for result in items(run, "/results").iter().filter(|result| items(result, "/suppressions").is_empty()) {
            let (rule, place) =
                (text(result, "/ruleId"), result.pointer("/locations/0/physicalLocation").unwrap_or(&Value::Null));
            let described = rules.get(rule).copied().unwrap_or(&Value::Null);
            // Trivy's message is a list of particulars, and its rule has the headline.
            let headline = if tool == "trivy" {
                format!("{}. ", text(described, "/shortDescription/text"))
            } else {
                String::new()
            };
            found.push(Found {
                severity: severity_of(&tool, described, result),
                path: text(place, "/artifactLocation/uri").to_owned(),
                line: place.pointer("/region/startLine").and_then(Value::as_u64).filter(|line| *line > 0),
                rule: start_of(rule, MAX_MESSAGE_LEN),
                message: start_of(&mask_secrets(&(headline + text(result, "/message/text"))), MAX_MESSAGE_LEN),
                scanner: String::new(),
            });
        }
    }
    Ok(found)
}

fn severity_of(tool: &str, rule: &Value, result: &Value) -> Severity {
    let rated = text(rule, "/properties/security-severity");
    let level =
        [text(result, "/level"), text(rule, "/defaultConfiguration/level")].into_iter().find(|it| !it.is_empty());
    let is_ruffs_high = || {
        RUFFS_HIGH.split(' ').any(|id| id == text(result, "/ruleId"))
            && !text(result, "/message/text").contains("seems safe")
    };
    match (tool, rated.parse::<f64>(), level) {
        ("gitleaks", ..) => Severity::High,
        ("ruff", ..) if is_ruffs_high() => Severity::High,
        ("ruff", ..) => Severity::Medium,
        // Trivy's number is the CVSS score, which may be lower than its rating.
        ("trivy", ..)
            if let Some(own) = items(rule, "/properties/tags").iter().find_map(|tag| tag.as_str()?.parse().ok()) =>
        {
            own
        }
        (_, Ok(9.0..), _) => Severity::Critical,
        (_, Ok(7.0..), _) => Severity::High,
        (_, Ok(4.0..), _) => Severity::Medium,
        (_, Ok(_), _) => Severity::Low,
        _ if let Ok(named) = rated.parse() => named,
        (.., Some("error")) => Severity::High,
        (.., Some("note" | "none")) => Severity::Low,
        _ => Severity::Medium,
    }
}

/// A scanner that did not run has no `results`, which in SARIF is not the same as none found.
pub(crate) fn write(scanners: &[Scanned], found: &[Found]) -> Value {
    let run = |scanned: &Scanned| {
        let own = || found.iter().filter(|found| found.scanner == scanned.name);
        let rules: BTreeSet<&str> = own().map(|found| found.rule.as_str()).collect();
        let rules: Vec<Value> = rules.into_iter().map(|id| json!({"id": id})).collect();
        let tool = json!({"driver": {"name": scanned.name, "rules": rules}});
        match &scanned.problem {
            None => {
                json!({"tool": tool, "invocations": [{"executionSuccessful": true}], "results": own().map(as_result).collect::<Vec<_>>()})
            }
            Some(problem) => {
                let notice = json!({"level": "error", "message": {"text": format!("{}: {problem}", scanned.status)}});
                json!({"tool": tool, "invocations": [{"executionSuccessful": false, "toolExecutionNotifications": [notice]}]})
            }
        }
    };
    let runs: Vec<Value> = scanners.iter().map(run).collect();
    json!({"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": runs})
}

fn as_result(found: &Found) -> Value {
    let level = match found.severity {
        Severity::Critical | Severity::High => "error",
        Severity::Medium => "warning",
        Severity::Low => "note",
    };
    let place = json!({"artifactLocation": {"uri": found.path}, "region": {"startLine": found.line.unwrap_or(1)}});
    json!({
        "ruleId": found.rule,
        "level": level,
        "message": {"text": found.message},
        "locations": [{"physicalLocation": place}],
        "properties": {"severity": found.severity},
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scanners_own_rating_is_put_on_one_scale() {
        let cases = [
            (
                "Trivy",
                json!({"properties": {"security-severity": "9.5"}}),
                json!({"level": "error"}),
                Severity::Critical,
            ),
            ("Trivy", json!({"properties": {"security-severity": "5.5"}}), json!({"level": "error"}), Severity::Medium),
            (
                "Trivy",
                json!({"properties": {"security-severity": "6.5", "tags": ["vulnerability", "security", "HIGH"]}}),
                json!({"level": "error"}),
                Severity::High,
            ),
            ("Semgrep OSS", json!({"defaultConfiguration": {"level": "error"}}), json!({}), Severity::High),
            ("Semgrep OSS", json!({"properties": {"security-severity": "Low"}}), json!({}), Severity::Low),
            ("gitleaks", json!({}), json!({}), Severity::High),
            ("ruff", json!({}), json!({"ruleId": "S602", "level": "error"}), Severity::High),
            ("ruff", json!({}), json!({"ruleId": "S311", "level": "error"}), Severity::Medium),
        ];
        for (tool, rule, result, severity) in cases {
            assert_eq!(severity_of(&tool.to_lowercase(), &rule, &result), severity, "{tool} {rule} {result}");
        }
    }

    #[test]
    fn a_scan_that_did_not_finish_is_not_clean() {
        let failed = r#"{"runs": [{"results": [], "invocations": [{"executionSuccessful": false}]}]}"#;
        assert!(["", "{}", r#"{"runs": [{}]}"#, failed].iter().all(|report| read(report).is_err()));
        assert_eq!(read(r#"{"runs": [{"results": []}]}"#), Ok(Vec::new()));
    }
}
