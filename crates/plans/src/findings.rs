//! The step that merges scanners' findings, and raises a hold for the severe ones.

use std::path::PathBuf;

use aforge_core::{Digest, Finding, Operation, RuleId, Verdict};
use aforge_engine::{Reply, RunOptions};
use serde::{Deserialize, Serialize};

use crate::manifest::{OnSevere, Report, Step};
use crate::sarif::{self, Found};
use crate::{Attempt, PlanError, Runner, StepResult, StepState};

const MAX_SHOWN: usize = 50;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Audit {
    pub scanners: Vec<Scanned>,
    /// The worst of them. The SARIF log has all.
    pub findings: Vec<Found>,
    pub total: usize,
    pub severe: usize,
    pub sarif: PathBuf,
    pub ticket: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scanned {
    pub name: String,
    /// `ran`, `missing` or `failed`.
    pub status: String,
    pub problem: Option<String>,
}

impl Scanned {
    fn of(state: &StepState) -> Self {
        let (status, problem) = match (&state.output, state.is_missing()) {
            (Some(_), _) => ("ran", None),
            (None, true) => ("missing", Some("it is not installed".to_owned())),
            _ => {
                let last_words = state.printed.lines().next_back().map(|line| aforge_core::start_of(line.trim(), 200));
                ("failed", Some(state.cause.iter().cloned().chain(last_words).collect::<Vec<_>>().join(": ")))
            }
        };
        Self { name: state.name.clone(), status: status.to_owned(), problem }
    }
}

impl Runner {
    pub(crate) fn merge_findings(&self, step: &Step, on_severe: OnSevere) -> Result<Attempt, PlanError> {
        let (plan_context, record, mut scanners, mut found) =
            (&self.plan_context, self.record(), Vec::new(), Vec::new());
        let needed =
            step.after.iter().filter_map(|place| plan_context.plan.steps().get(*place).zip(record.steps.get(*place)));
        for (_, state) in needed.filter(|(step, _)| step.prints == Some(Report::Sarif)) {
            let own: Vec<Found> = serde_json::from_str(state.output.as_deref().unwrap_or("[]"))?;
            let from_here = |path: &str| {
                path.strip_prefix(&format!("file://{}/", plan_context.folder.display())).unwrap_or(path).to_owned()
            };
            found.extend(own.into_iter().map(|it| Found {
                scanner: state.name.clone(),
                path: from_here(&it.path),
                ..it
            }));
            scanners.push(Scanned::of(state));
        }
        found.sort();
        found.dedup();
        let sarif = self.write_report(step, "sarif", &sarif::write(&scanners, &found))?;
        let (total, severe) = (found.len(), found.get(..found.partition_point(Found::is_severe)).unwrap_or_default());
        let fate = if severe.is_empty() { StepResult::Done } else { self.raise(severe)? };
        let ticket = if let StepResult::Held { ticket, .. } = &fate { ticket.clone() } else { None };
        let (severe, findings) = (severe.len(), found.into_iter().take(MAX_SHOWN).collect());
        self.journal()
            .change(|record| record.audit = Some(Audit { scanners, findings, total, severe, sarif, ticket }))?;
        Ok(if on_severe == OnSevere::Wait { fate } else { StepResult::Done }.into())
    }

    /// An action that does nothing, so that the ledger, the queue and the channels hear of them as of any other hold.
    fn raise(&self, severe: &[Found]) -> Result<StepResult, PlanError> {
        let (plan_context, context) = (&self.plan_context, self.plan_context.context()?);
        let lines =
            severe.iter().take(MAX_SHOWN).fold("accept these findings".to_owned(), |text, it| format!("{text}\n{it}"));
        let operation = Operation::Plan { text: lines, digest: Digest::of_json(&severe)?, covers: Vec::new() };
        let reason = format!("the audit has HIGH or CRITICAL findings: {}", severe.len());
        let finding = Finding::new(Verdict::Hold888, RuleId::AuditSevere, reason);
        let request = plan_context.request(&context, operation)?.objecting([finding]);
        Ok(match plan_context.engine.execute(&context, request, &RunOptions::default())? {
            Reply::Refused(refusal) => StepResult::of_refusal(&refusal),
            Reply::Completed(_) => StepResult::Done,
        })
    }

    /// In aforge's state, where no command can change it.
    pub(crate) fn write_report(
        &self,
        step: &Step,
        ending: &str,
        report: &serde_json::Value,
    ) -> Result<PathBuf, PlanError> {
        let folder = self.plan_context.engine.folders.state.join("reports");
        let path = folder.join(format!("{}-{}.{ending}", self.plan_context.id, step.place + 1));
        std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, format!("{report}\n")))?;
        Ok(path)
    }
}
