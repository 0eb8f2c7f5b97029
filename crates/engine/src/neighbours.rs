//! Lets a command work in a linked work tree, or in a second repository that the user has named.
//!
//! Such a command runs with that tree as its project, so it is saved, guarded and undone as it would be if it had started
//! there. A note says which trees a project's commands have gone to, so that undo finds their runs.

use std::path::{Path, PathBuf};

use aforge_core::{Decision, Effect, EffectKind, Operation, Place, RuleId};
use aforge_inspect::{Project, real_path};

use crate::notes::{note_path, store_note};
use crate::{Engine, EngineError, ProjectContext, Request};

const FOLDER: &str = "neighbours-v1";

impl Engine {
    /// Returns the context of the tree in which `request` does all its work, if that is another than the project's own.
    ///
    /// The project's own rules are asked first, so that nothing escapes them by going next door.
    pub fn neighbour_for(
        &self,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<Option<ProjectContext>, EngineError> {
        let Some(project) = &context.host_env.project else { return Ok(None) };
        let named = self.integrations.further_folders(&request.action.actor.name, context.home());
        let trees: Vec<PathBuf> =
            named.iter().map(|folder| real_path(folder)).chain(project.other_work_trees()).collect();
        if trees.is_empty() || request.action.asks != Default::default() {
            return Ok(None);
        }
        let evaluation = self.evaluate(context, request.clone())?;
        let ruling = evaluation.ruling();
        let is_objected_to = ruling.findings.iter().any(|finding| {
            finding.verdict.decision() != Decision::Allow
                && !matches!(finding.rule, RuleId::OutsideTheProject | RuleId::Floor(1))
        });
        let Some(places) =
            places_of_work(context, &request.action.operation, &ruling.effects).filter(|_| !is_objected_to)
        else {
            return Ok(None);
        };
        let Some(first) = places.first().filter(|place| trees.iter().any(|tree| place.starts_with(tree))) else {
            return Ok(None);
        };
        let Some(folder) = first.ancestors().find(|folder| folder.is_dir()) else { return Ok(None) };
        let mut neighbour = self.context(folder)?;
        let is_all_there = |root: &Path| {
            trees.iter().any(|tree| root.starts_with(tree)) && places.iter().all(|place| place.starts_with(root))
        };
        if !neighbour.project().is_some_and(|root| root != project.root && is_all_there(root)) {
            return Ok(None);
        }
        neighbour.cwd.clone_from(&context.cwd);
        neighbour.came_from = Some(project.root.clone());
        Ok(Some(neighbour))
    }

    /// Notes that a command of another project's is about to run in this one.
    pub(crate) fn note_visit(&self, context: &ProjectContext) -> Result<(), EngineError> {
        let (Some(origin), Some(root)) = (&context.came_from, context.project()) else { return Ok(()) };
        let Some(folder) = note_path(FOLDER, origin, &context.host_env) else { return Ok(()) };
        std::fs::create_dir_all(&folder).map_err(EngineError::state(&folder))?;
        if let Some(name) = note_path(FOLDER, root, &context.host_env).as_deref().and_then(Path::file_name) {
            store_note(&folder.join(name), &root);
        }
        Ok(())
    }

    /// Returns the trees with snapshots in which this project's commands have worked.
    pub(crate) fn visited_from(&self, context: &ProjectContext) -> Vec<PathBuf> {
        let notes = context.project().and_then(|root| note_path(FOLDER, root, &context.host_env)?.read_dir().ok());
        let roots = notes
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|note| postcard::from_bytes::<PathBuf>(&std::fs::read(note.path()).ok()?).ok());
        roots.filter(|root| self.snapshots.has(root)).collect()
    }
}

/// Returns the paths outside the project that an action changes, and the folder in which its unseen code runs. Returns
/// `None` if it works in the project too, or if that cannot be told.
fn places_of_work(context: &ProjectContext, operation: &Operation, effects: &[Effect]) -> Option<Vec<PathBuf>> {
    let changes = || effects.iter().filter(|effect| effect.kind.changes_files());
    if changes().any(|effect| effect.place.is_in_project()) {
        return None;
    }
    let outside = changes().filter(|effect| effect.place == Place::Outside);
    let mut places: Vec<PathBuf> =
        outside.map(|effect| effect.known_folder().unwrap_or(&effect.target).into()).collect();
    // Git's hooks run in the repository that it changes.
    if effects.iter().any(|effect| effect.kind.is_opaque() && effect.program != "git") {
        let Operation::Shell { script } = operation else { return None };
        let moves = script
            .split(|c: char| c.is_whitespace() || ";&|()".contains(c))
            .filter(|word| ["cd", "pushd", "popd"].contains(word));
        if !script.trim_start().starts_with("cd ") || moves.count() > 1 {
            return None;
        }
        places.insert(0, context.final_shell_state(script).folder?);
    }
    // Removing a whole tree is not work in it.
    let is_tree =
        |effect: &Effect| effect.kind == EffectKind::Delete && Project::at(Path::new(&effect.target)).git.is_some();
    (!changes().any(is_tree)).then_some(places)
}
