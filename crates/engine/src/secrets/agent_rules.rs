//! Makes an agent's own rules against reading, editing and fetching bind the code that its commands run.
//!
//! People write such rules for `.env`, `node_modules` and lock files too, and mean only the agent's own hands. So the
//! project's programs keep those.

use std::path::{Path, PathBuf};

use aforge_core::{Actor, Decision, Effect, EffectKind, host_matches};
use aforge_inspect::Project;
use aforge_judge::{AgentRule, PathPattern, Subject};
use aforge_snapshot::outermost;

use super::read_rules::{MAX_ENTRIES_WALKED, TooManyForbidden, shows_no_file};
use crate::ProjectContext;

/// Outside the project, a pattern is followed this many folders below its fixed start.
const MAX_DEPTH_OUTSIDE: usize = 3;
/// These rewrite tracked files as a commit has them.
const CHECKOUTS: [&str; 11] =
    ["switch", "checkout", "pull", "merge", "rebase", "reset", "restore", "stash", "cherry-pick", "revert", "bisect"];

/// The rules against editing that bind one command.
#[derive(Default)]
pub(crate) struct DeniedEdits(Vec<AgentRule>);

/// Returns the rule that denies `path`, unless a later one allows it.
fn denying<'a>(
    rules: &'a [AgentRule],
    paths: fn(&AgentRule) -> Option<&PathPattern>,
    path: &Path,
) -> Option<&'a AgentRule> {
    let deciding = rules.iter().rfind(|rule| paths(rule).is_some_and(|paths| paths.covers(path)));
    deciding.filter(|rule| rule.decision == Decision::Deny)
}

/// Says whether git is run with one of `commands`.
fn runs_git(effects: &[Effect], commands: &[&str]) -> bool {
    let names_one = |words: &[String]| words.iter().any(|word| commands.contains(&word.as_str()));
    effects
        .iter()
        .any(|effect| effect.program == "git" && effect.kind.changes_files() && effect.callers().take(1).any(names_one))
}

impl ProjectContext {
    /// Returns the files and folders that the agent's own rules keep from a command with these effects.
    pub(super) fn paths_denied_to_agent(
        &self,
        actor: &Actor,
        effects: &[Effect],
    ) -> Result<Vec<PathBuf>, TooManyForbidden> {
        let rules = self.own_rules(actor, |rule| rule.read_paths().is_some());
        if rules.is_empty() || shows_no_file(effects) {
            return Ok(Vec::new());
        }
        let starts_of = |decision| {
            let patterns = rules.iter().filter(move |rule| rule.decision == decision).filter_map(AgentRule::read_paths);
            patterns.map(PathPattern::fixed_start)
        };
        let project = self.host_env.project.as_ref();
        let mut tops: Vec<PathBuf> =
            starts_of(Decision::Deny).filter(|top| top.parent().is_some()).map(Path::to_owned).collect();
        tops = outermost(tops);
        // A search from above would not go deep enough into the project.
        let is_beneath_a_start = |root: &&Path| starts_of(Decision::Deny).any(|start| root.starts_with(start));
        tops.extend(
            self.project()
                .filter(is_beneath_a_start)
                .filter(|root| !tops.iter().any(|top| top == root))
                .map(Path::to_owned),
        );

        let runs_code = effects.iter().any(|effect| effect.kind.is_opaque() || effect.origin.is_some());
        let is_needed = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_programs = name.starts_with(".env") || name.ends_with(".log");
            project.is_some_and(|it| path.starts_with(&it.root) && (is_programs || it.is_kept_by_tools(path)))
        };
        // Git would leave a file that it cannot read out of a commit, and fail to stash any.
        let is_gits = runs_git(effects, &CHECKOUTS) || runs_git(effects, &["add", "commit"]);
        let is_needed_by_git = |path: &Path| is_gits && project.is_some_and(|it| it.tracks(path));
        let (mut denied, mut entries) = (Vec::new(), 0);
        let mut waiting: Vec<(PathBuf, bool, usize)> =
            tops.into_iter().map(|top| (top.clone(), top.is_dir(), 0)).collect();
        while let Some((path, is_folder, depth)) = waiting.pop().filter(|_| entries <= MAX_ENTRIES_WALKED) {
            entries += 1;
            let is_root = self.project().is_some_and(|root| root.starts_with(&path));
            let has_exceptions =
                is_folder && starts_of(Decision::Allow).any(|it| it.starts_with(&path) || path.starts_with(it));
            if !is_root
                && !has_exceptions
                && !is_needed_by_git(&path)
                && denying(&rules, AgentRule::read_paths, &path).is_some()
            {
                let is_plain = path.symlink_metadata().is_ok_and(|file| !file.is_symlink());
                denied
                    .extend((is_plain && !path.ends_with(".git") && !(runs_code && is_needed(&path))).then_some(path));
                continue;
            }
            let is_searched = || match project.filter(|project| path.starts_with(&project.root)) {
                Some(project) if path == project.root => depth == 0,
                Some(project) => depth == 0 || !(path.ends_with(".git") || project.is_regenerable(&path)),
                None => depth < MAX_DEPTH_OUTSIDE && !Project::is_named_like_build_output(&path),
            };
            if is_folder && is_searched() {
                let inside = path.read_dir().into_iter().flatten().flatten();
                waiting.extend(
                    inside.map(|entry| (entry.path(), entry.file_type().is_ok_and(|it| it.is_dir()), depth + 1)),
                );
            }
        }
        self.worth_concealing(denied, entries, effects)
    }

    /// Returns the agent's own rules against editing. None binds a command in which git checks files out.
    pub(crate) fn edits_denied_to_agent(&self, actor: &Actor, effects: &[Effect]) -> DeniedEdits {
        if runs_git(effects, &CHECKOUTS) {
            return DeniedEdits::default();
        }
        DeniedEdits(self.own_rules(actor, |rule| rule.edited_paths().is_some()))
    }

    /// Returns the patterns of the hosts that the proxy must ask about, whatever the grant says.
    pub(crate) fn hosts_denied_to_agent(&self, actor: &Actor, effects: &[Effect]) -> Vec<String> {
        let is_ruled_on = |pattern: &str| {
            effects
                .iter()
                .any(|it| it.kind.is_outward() && it.kind != EffectKind::Connect && host_matches(pattern, &it.target))
        };
        let pattern_of = |rule: AgentRule| if let Subject::Host(pattern) = rule.subject { Some(pattern) } else { None };
        let rules = self.own_rules(actor, |rule| rule.decision != Decision::Allow);
        rules.into_iter().filter_map(pattern_of).filter(|pattern| !is_ruled_on(pattern)).collect()
    }

    /// Settings that cannot be read have held the command already.
    fn own_rules(&self, actor: &Actor, is_wanted: fn(&AgentRule) -> bool) -> Vec<AgentRule> {
        self.agent_rules(actor).as_deref().unwrap_or_default().iter().filter(|rule| is_wanted(rule)).cloned().collect()
    }
}

impl DeniedEdits {
    /// Returns the paths at or beneath which all that is denied lies.
    pub(crate) fn places(&self) -> Vec<PathBuf> {
        let denying = self.0.iter().filter(|rule| rule.decision == Decision::Deny);
        denying.filter_map(AgentRule::edited_paths).map(|paths| Path::new("/").join(paths.fixed_start())).collect()
    }

    /// Returns the reason why a command may not write `path`. With `moves`, it would take what is beneath it away.
    pub(crate) fn objection(&self, context: &ProjectContext, path: &Path, moves: bool) -> Option<String> {
        let holds_denied = |rule: &&AgentRule| {
            let start = rule.edited_paths().map(PathPattern::fixed_start);
            moves
                && rule.decision == Decision::Deny
                && start.is_some_and(|start| start.starts_with(path) && start.exists())
        };
        let rule = denying(&self.0, AgentRule::edited_paths, path).or_else(|| self.0.iter().find(holds_denied))?;
        if context.host_env.project.as_ref().is_some_and(|project| project.is_kept_by_tools(path)) {
            return None;
        }
        let (path, text) = (context.relative(path), &rule.text);
        Some(format!(
            "a write to {path}: it matches \"{text}\", which the agent's own settings deny; a person can change those"
        ))
    }
}
