//! Says after a run what was kept from it or from its output, so that nothing is withheld in silence.

use std::path::{Path, PathBuf};

use aforge_core::{Tier, some_of};
use aforge_inspect::real_path;
use aforge_sandbox::Layout;

use super::{Executor, RunReport};
use crate::{GatePass, PERSON};

const MAX_HIDDEN_NAMED: usize = 3;
const MAX_WORDS_TRIED: usize = 200;
/// The filter refuses a new namespace with no word to the supervisor, so only Chromium's own words tell of that.
const BROWSER_SANDBOX_SIGNS: [&str; 3] = ["No usable sandbox", "setuid sandbox", "SUID sandbox"];

impl Executor<'_> {
    /// Adds to the report of a command that has ended.
    pub(super) fn explain_concealment(&self, pass: &GatePass, layout: &Layout, report: &mut RunReport) {
        let (action, rights) = (pass.action(), pass.rights());
        let has_failed = report.outcome.exit != 0;
        let last_lines = report.captured.stderr.lines().rev();
        let errors = last_lines.filter(|line| has_failed || line.contains("ermission denied"));
        report.hidden_files = self.hidden_files_in(errors, layout, &action.cwd);

        if report.captured.has_masks && action.actor.name == PERSON {
            let note =
                "secrets in the output were masked; to keep them, put the pipe or the redirection inside the command";
            report.notes.push(note.to_owned());
        }
        if rights.write_project && action.operation.command_line().contains("[masked:") {
            let note = "a mask is restored only in the file that held its value; anywhere else it stays a mask";
            report.notes.push(note.to_owned());
        }
        if has_failed && rights.write_project && pass.tier() != Tier::Uncontained {
            report.notes.extend(self.context.ownership_problem());
            let errors = &report.captured.stderr;
            if BROWSER_SANDBOX_SIGNS.iter().any(|sign| errors.contains(sign)) {
                let note = "Chromium cannot make its own sandbox inside aforge's; start it with `--no-sandbox`";
                report.notes.push(note.to_owned());
            }
        }
        if has_failed && !rights.transparent && !rights.isolated && pass.tier() != Tier::Uncontained {
            let given = [rights.variables.as_slice(), &self.given.variables].concat();
            let stand_ins = self.context.secret_variables(&given).stand_ins.into_iter();
            let names: Vec<String> = stand_ins.filter(|secret| secret.hosts.is_empty()).map(|it| it.name).collect();
            if !names.is_empty() {
                report.notes.push(format!(
                    "the command had stand-ins for {}; if it needs one, ask with `aforge run --allow-env NAME`",
                    some_of(&names)
                ));
            }
        }
    }

    /// Returns the concealed paths that these lines name.
    fn hidden_files_in<'a>(&self, lines: impl Iterator<Item = &'a str>, layout: &Layout, cwd: &Path) -> Vec<PathBuf> {
        let words = lines.flat_map(|line| line.rsplit(|c: char| c.is_whitespace() || "'\"`‘’:()[],=".contains(c)));
        let mut hidden = Vec::new();
        for word in words.filter(|word| word.contains('/') || word.starts_with('.')).take(MAX_WORDS_TRIED) {
            let word = word.trim_end_matches('.');
            let path = word.strip_prefix("~/").map_or_else(|| cwd.join(word), |rest| self.host_env.home.join(rest));
            let path = real_path(&path);
            let is_new = !hidden.contains(&path) && !self.context.is_aforges(&path);
            if hidden.len() < MAX_HIDDEN_NAMED && is_new && layout.conceals(&path) && path.exists() {
                hidden.push(path);
            }
        }
        hidden
    }
}
