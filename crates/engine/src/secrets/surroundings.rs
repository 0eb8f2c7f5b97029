//! Works out what lies around an action that it must not come upon: what a sandbox conceals, and what holds an agent's
//! own tool.

use std::io;
use std::path::{Path, PathBuf};

use aforge_core::{Action, Effect, EffectKind, Operation, Place, Secret, ToolStep};
use aforge_inspect::{bytes_up_to, real_path, settings_text};
use aforge_sandbox::Concealment;
use aforge_snapshot::outermost;
use ignore::gitignore::GitignoreBuilder;
use ignore::overrides::OverrideBuilder;

use super::{former, settings, survey, variables};
use crate::{Engine, EngineError, ProjectContext};

const MAX_READ_BYTES: u64 = 4 << 20;

impl ProjectContext {
    /// Returns what the sandbox of an action with these effects must conceal.
    pub(crate) fn concealment(&self, action: &Action, effects: &[Effect], state: &Path) -> io::Result<Concealment> {
        let mut concealment = Concealment {
            forbidden: self.forbidden_paths(&action.actor, effects).map_err(io::Error::other)?,
            ..Concealment::default()
        };
        concealment.forbidden.extend(self.paths_denied_to_agent(&action.actor, effects).map_err(io::Error::other)?);
        concealment.forbidden = outermost(concealment.forbidden);
        for settings in &self.discovered().settings {
            concealment.substitutes.push(settings.substitute(state, effects)?);
        }
        let outside_reads =
            effects.iter().filter(|effect| effect.kind == EffectKind::Read && effect.place == Place::Outside);
        for path in outside_reads.map(|effect| PathBuf::from(&effect.target)) {
            // A tool file can make a path readable by a pattern, which only a named path is matched against.
            if path.is_file() && !self.host_env.is_private(&path) && !self.host_env.is_secret(&path) {
                concealment.named.push(path);
            }
        }
        if !self.stays_in_project(effects) {
            concealment.others_secrets = self.others_secrets();
        }
        Ok(concealment)
    }

    /// Returns the secrets in tools' settings, for which a sandboxed command has stand-ins.
    pub(crate) fn secrets_in_settings(&self) -> impl Iterator<Item = &Secret> {
        self.discovered().settings.iter().flat_map(|settings| &settings.secrets)
    }

    /// Says whether the command is understood and names nothing elsewhere, so that it need not wait for the search.
    fn stays_in_project(&self, effects: &[Effect]) -> bool {
        let Some(root) = self.project() else { return false };
        let leads_away = |word: &String| {
            let is_elsewhere = word.find('/').is_some_and(|at| {
                (at == 0 || word.starts_with('-')) && !Path::new(word.get(at..).unwrap_or_default()).starts_with(root)
            });
            is_elsewhere || word.contains("..") || word.contains('…') || word.contains('R') && word.starts_with('-')
        };
        effects.iter().all(|effect| {
            let is_here = !matches!(effect.place, Place::Outside | Place::Unknown) && !effect.kind.is_opaque();
            is_here && effect.callers().all(|words| words != ["cd"] && !words.iter().any(leads_away))
        })
    }

    /// Returns the repository's main work tree. A linked one often borrows its `.env`, so that is readable, and is masked.
    pub(super) fn main_tree(&self) -> Option<&Path> {
        let git = self.host_env.project.as_ref()?.git.as_ref()?;
        git.common.parent().filter(|_| git.common.ends_with(".git"))
    }

    fn others_secrets(&self) -> Vec<PathBuf> {
        let host_env = &self.host_env;
        let mut files = survey::of_others(self.home(), host_env);
        if let Some(parent) = self.project().and_then(Path::parent)
            && !parent.starts_with(self.home())
            && parent.parent().is_some()
            && !host_env.scratch.iter().any(|scratch| scratch == parent)
        {
            files.extend(survey::of_others(parent, host_env));
        }
        files.retain(|file| !self.project().into_iter().chain(self.main_tree()).any(|own| file.starts_with(own)));
        files.retain(|file| file.symlink_metadata().is_ok_and(|status| status.is_file()));
        files
    }
}

/// Returns an effect for each secret, and each forbidden file, that an agent's own tool would show without naming it.
pub(super) fn unmasked_reads(context: &ProjectContext, action: &Action, effects: &[Effect]) -> Vec<Effect> {
    let (Operation::Tool { steps, .. }, Some(first)) = (&action.operation, effects.first()) else { return Vec::new() };
    let mut further = Vec::new();
    let mut add = |kind, target: &Path, detail: Option<String>, instead: &str| {
        let place = if context.includes(target) { Place::Project } else { Place::Outside };
        let target = target.to_string_lossy().into_owned();
        further.push(Effect { kind, target, place, detail, instead: Some(instead.to_owned()), ..first.clone() });
    };
    let by_shell = "use a shell command, whose output has its secrets masked";
    let first_secret = |bytes: &[u8]| context.secrets().find(bytes).first().map(aforge_core::Found::name);
    let is_masked = || context.integrations.masks_reads(&action.actor.name, context.home(), context.project());
    for step in steps {
        let path = if let ToolStep::Read(path) = step { real_path(&action.cwd.join(path)) } else { PathBuf::new() };
        match step {
            ToolStep::Fetch(url) if let Some(name) = first_secret(url.as_bytes()) => {
                add(
                    EffectKind::ReadSecret,
                    Path::new(&name),
                    Some(format!("has {name} in its address")),
                    "leave it out",
                );
            }
            ToolStep::Call(arguments) if let Some(name) = first_secret(arguments.as_bytes()) => {
                add(
                    EffectKind::ReadSecret,
                    Path::new(&name),
                    Some(format!("has {name} in its arguments")),
                    "leave it out",
                );
            }
            ToolStep::Read(_) if path.is_dir() => {
                let forbidden = context.forbidden_paths(&action.actor, &[]).unwrap_or_default();
                if let Some(inner) = forbidden.iter().find(|inner| inner.starts_with(&path)) {
                    let inner = if inner.is_dir() { inner.join("…") } else { inner.clone() };
                    add(
                        EffectKind::Read,
                        &inner,
                        None,
                        "search with a shell command, which passes over what is forbidden",
                    );
                }
                let mut files = context.secrets().known().iter().filter_map(|secret| secret.file.as_deref());
                let is_searched = |file: &&Path| {
                    let is_taken = || {
                        is_included(steps, &path, file).unwrap_or_else(|| !is_ignored(context, file) && !is_masked())
                    };
                    file.starts_with(&path) && context.includes(file) && is_taken()
                };
                if let Some(file) = files.find(|file| is_searched(file) && context.is_secret(file)) {
                    add(
                        EffectKind::ReadSecret,
                        file,
                        None,
                        "leave that file out by .gitignore or by the search's pattern, or search with a shell command",
                    );
                }
            }
            ToolStep::Read(_) if !context.is_secret(&path) => {
                let held = bytes_up_to(&path, MAX_READ_BYTES).and_then(|bytes| first_secret(&bytes));
                if let Some(name) = held.filter(|_| !is_masked()) {
                    add(EffectKind::ReadSecret, &path, Some(format!("reads a file that holds {name}")), by_shell);
                }
            }
            _ => {}
        }
    }
    further
}

/// Says whether a search of `folder` takes `file` by its own patterns, which override what git ignores, as in ripgrep.
/// Returns `None` if they say nothing of it.
fn is_included(steps: &[ToolStep], folder: &Path, file: &Path) -> Option<bool> {
    let mut builder = OverrideBuilder::new(folder);
    for step in steps {
        let ToolStep::Include(patterns) = step else { continue };
        let parted_by_commas = |word| if patterns.contains('{') { vec![word] } else { str::split(word, ',').collect() };
        for pattern in patterns.split_whitespace().flat_map(parted_by_commas) {
            builder.add(pattern).ok()?;
        }
    }
    let patterns = builder.build().ok()?;
    let answer = patterns.matched(file, false);
    (!answer.is_none()).then(|| answer.is_whitelist())
}

/// Says whether git ignores `file`, as agents' own searches then do.
fn is_ignored(context: &ProjectContext, file: &Path) -> bool {
    let Some(root) = context.project() else { return false };
    let folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(root));
    let lists = folders.map(|folder| (folder, folder.join(".gitignore")));
    let own_lists = [root.join(".git/info/exclude"), context.home().join(".config/git/ignore")];
    for (folder, list) in lists.chain(own_lists.map(|list| (root, list))) {
        let mut builder = GitignoreBuilder::new(folder);
        for line in settings_text(&list).unwrap_or_default().trim_start_matches('\u{feff}').lines() {
            // As in git, a line that is no pattern matches nothing.
            let _ = builder.add_line(None, line);
        }
        let Ok(rules) = builder.build() else { continue };
        let answer = rules.matched_path_or_any_parents(file, false);
        if !answer.is_none() {
            return answer.is_ignore();
        }
    }
    false
}

impl Engine {
    /// Removes the notes about secrets and their files, and the copies of tools' settings.
    pub(crate) fn forget_secret_notes(&self) -> Result<(), EngineError> {
        for name in [survey::FOLDER, former::FOLDER, variables::FOLDER, settings::FOLDER] {
            let folder = self.folders.state.join(name);
            if folder.exists() {
                std::fs::remove_dir_all(&folder).map_err(EngineError::state(&folder))?;
            }
        }
        Ok(())
    }
}
