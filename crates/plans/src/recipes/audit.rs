//! `aforge audit`: the scanners side by side, and then their findings.

use std::path::Path;

use super::Chain;
use crate::manifest::{Length, OnSevere, Report, Step};
use crate::{Plan, PlanError};

const SEMGREPS_RULES: [&str; 4] = [".semgrep.yml", ".semgrep.yaml", ".semgrep", "semgrep.yml"];
const MAX_SCAN_SECONDS: f64 = 1200.0;

pub fn audit_plan(folder: &Path) -> Result<Plan, PlanError> {
    let mut chain = Chain::default();
    add_audit(&mut chain, folder, OnSevere::Continue);
    chain.named("audit")
}

pub(super) fn add_audit(chain: &mut Chain, folder: &Path, on_severe: OnSevere) {
    let rules = SEMGREPS_RULES.into_iter().find(|name| folder.join(name).exists()).unwrap_or("p/default");
    // Semgrep keeps its own files in the home, which is read-only.
    let semgrep = format!(
        "SEMGREP_SETTINGS_FILE=/tmp/semgrep-$PLAN_ID.yml SEMGREP_LOG_FILE=/tmp/semgrep-$PLAN_ID.log \
         semgrep scan --config {rules} --sarif --metrics off --disable-version-check"
    );
    // Only Trivy's check of packages needs its database, so the rest works with no network.
    let trivy = "TRIVY_SKIP_VERSION_CHECK=true TRIVY_DISABLE_TELEMETRY=true trivy fs --quiet --cache-backend memory --format sarif";
    let scanners: [(&str, &str); 5] = [
        ("trivy", &format!("{trivy} --skip-check-update --scanners secret,misconfig .")),
        ("trivy-packages", &format!("{trivy} --scanners vuln .")),
        ("semgrep", &semgrep),
        (
            "gitleaks",
            "gitleaks detect --no-git --no-banner --redact --exit-code 0 --report-format sarif --report-path /dev/stdout",
        ),
        // A project's `preview` makes Ruff name its rules otherwise, and with `fix-only` it reports nothing.
        (
            "ruff",
            "ruff check --no-cache --no-fix --no-fix-only --no-preview --exit-zero --select S --ignore S101 --output-format sarif",
        ),
    ];
    let (prints, timeout) = (Some(Report::Sarif), Some(Length::Seconds(MAX_SCAN_SECONDS)));
    chain.at_once(scanners.map(|(name, run)| Step {
        prints,
        optional: true,
        timeout: timeout.clone(),
        ..Step::new(name, run)
    }));
    chain.then(Step { name: "findings".to_owned(), findings: Some(on_severe), ..Step::default() });
}
