//! Finds the files that a rule forbids reading, so that the sandbox can keep them from code that does not name them.

use std::path::{Path, PathBuf};

use aforge_core::{Actor, Effect, EffectKind, Place};
use aforge_judge::ReadRules;
use aforge_snapshot::outermost;

use crate::ProjectContext;

pub(super) const MAX_ENTRIES_WALKED: usize = 500_000;
/// After this many forbidden files in a folder that a rule covers, the rest of it is taken to be forbidden too.
const MAX_FILES_ASKED_IN_FOLDER: usize = 200;
/// Each forbidden path costs a mount.
const MAX_FORBIDDEN_PATHS: usize = 1000;
/// These show no file's contents, and would take a file that they cannot read for changed.
const BLIND_PROGRAMS: &str = "rm ls cd mkdir touch echo true test [";
const BLIND_GIT_COMMANDS: &str =
    "add commit status switch checkout pull push fetch merge rebase reset restore rm branch";
/// These show a file on disk only if it differs from what git has.
const COMPARING_GIT_COMMANDS: &str = "diff stash log show";

/// The files that a rule forbids reading are too many to keep back one by one.
#[derive(Debug, thiserror::Error)]
#[error(
    "a rule forbids reading more than {MAX_FORBIDDEN_PATHS} separate paths, or covers more than {MAX_ENTRIES_WALKED}; make it name whole folders"
)]
pub(crate) struct TooManyForbidden;

impl ProjectContext {
    /// Says whether a Cedar rule would hold or deny `actor` reading the file at `path`.
    pub fn forbids_reading(&self, actor: &Actor, path: &Path) -> bool {
        self.policy.read_rules(actor, self.project()).is_some_and(|rules| rules.forbids(path))
    }

    /// Returns the forbidden files and folders, as they are now. What the effects name has been ruled on, and is left out.
    pub(crate) fn forbidden_paths(&self, actor: &Actor, effects: &[Effect]) -> Result<Vec<PathBuf>, TooManyForbidden> {
        let Some(rules) = self.policy.read_rules(actor, self.project()) else { return Ok(Vec::new()) };
        if shows_no_file(effects) {
            return Ok(Vec::new());
        }
        let reads = effects.iter().filter(|effect| matches!(effect.kind, EffectKind::Read | EffectKind::ReadSecret));
        let is_ruled_on = |effect: &&Effect| effect.program == "aforge" || rules.forbids(Path::new(&effect.target));
        let allowed = reads.filter(is_ruled_on).map(|effect| PathBuf::from(&effect.target)).collect();
        let mut walk = Walk { rules: &rules, allowed, entries: 0, forbidden: Vec::new() };
        let top_of = |prefix: &str| match prefix.rsplit_once('/') {
            Some((folder, _)) if !folder.is_empty() => Some(PathBuf::from(folder)),
            _ => self.project().map(Path::to_owned),
        };
        for top in outermost(rules.prefixes().filter_map(top_of).collect()) {
            if walk.is_all_forbidden(&top) && self.project() != Some(&top) {
                walk.forbidden.retain(|path| !path.starts_with(&top));
                walk.forbidden.push(top);
            }
        }
        self.worth_concealing(walk.forbidden, walk.entries, effects)
    }

    /// Checks the limits of a search that looked at `entries`, and leaves out the files that git would not show.
    pub(super) fn worth_concealing(
        &self,
        mut forbidden: Vec<PathBuf>,
        entries: usize,
        effects: &[Effect],
    ) -> Result<Vec<PathBuf>, TooManyForbidden> {
        if entries > MAX_ENTRIES_WALKED || forbidden.len() > MAX_FORBIDDEN_PATHS {
            return Err(TooManyForbidden);
        }
        if let Some(project) = &self.host_env.project
            && runs_only(effects, &[BLIND_GIT_COMMANDS, COMPARING_GIT_COMMANDS])
        {
            forbidden.retain(|path| project.has_unstaged_edits(path) || !project.tracks(path));
        }
        Ok(forbidden)
    }
}

pub(super) fn shows_no_file(effects: &[Effect]) -> bool {
    runs_only(effects, &[BLIND_GIT_COMMANDS])
}

/// Says whether every program is a blind one, or git with a command from one of `git_commands`.
fn runs_only(effects: &[Effect], git_commands: &[&str]) -> bool {
    let is_among = |word: &str, list: &str| list.split(' ').any(|listed| listed == word);
    let is_blind = |words: &[String]| match words {
        [git, command, ..] if git == "git" => git_commands.iter().any(|list| is_among(command, list)),
        // With no file named, these only pass on their input.
        [program, flags @ ..] if is_among(program, "head tail cat wc") => {
            flags.iter().all(|flag| flag.starts_with('-') || flag.parse::<u32>().is_ok())
        }
        [program, ..] => is_among(program, BLIND_PROGRAMS),
        [] => true,
    };
    effects
        .iter()
        .all(|effect| !effect.kind.is_opaque() && effect.place != Place::Unknown && effect.callers().all(is_blind))
        && effects.iter().any(|effect| effect.kind == EffectKind::Invoke)
}

struct Walk<'a> {
    rules: &'a ReadRules<'a>,
    allowed: Vec<PathBuf>,
    entries: usize,
    forbidden: Vec<PathBuf>,
}

impl Walk<'_> {
    /// Adds the forbidden paths in `folder`, and says whether it can be kept back as a whole.
    fn is_all_forbidden(&mut self, folder: &Path) -> bool {
        let is_on_way =
            |prefix: &str| Path::new(prefix).starts_with(folder) || folder.to_string_lossy().starts_with(prefix);
        if self.allowed.iter().any(|allowed| folder.starts_with(allowed)) || !self.rules.prefixes().any(is_on_way) {
            return false;
        }
        let has_allowed = self.allowed.iter().any(|allowed| allowed.starts_with(folder));
        let mut is_all = !has_allowed && self.rules.forbids(&folder.join("…"));
        for (position, entry) in std::fs::read_dir(folder).into_iter().flatten().flatten().enumerate() {
            self.entries += 1;
            if self.entries > MAX_ENTRIES_WALKED || (is_all && position > MAX_FILES_ASKED_IN_FOLDER) {
                break;
            }
            let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
            if entry.file_name() == ".git" || kind.is_symlink() {
                continue;
            }
            let is_forbidden = if kind.is_dir() {
                self.is_all_forbidden(&path)
            } else {
                self.rules.forbids(&path) && !self.allowed.contains(&path)
            };
            is_all &= is_forbidden;
            if is_forbidden {
                while self.forbidden.last().is_some_and(|inner| inner.starts_with(&path)) {
                    self.forbidden.pop();
                }
                self.forbidden.push(path);
            }
        }
        is_all && folder.is_dir()
    }
}
