//! Turns an action into its effects: what it reads, writes, deletes and contacts, and what stays unknown.
//!
//! Inspection looks at the disk but runs nothing and changes nothing. It can misread a command; the sandbox is
//! what makes that safe.

mod args;
mod arguments;
mod business;
mod code;
mod consequences;
mod databases;
mod delegated;
mod disclosures;
mod files;
mod final_shell_state;
mod hazards;
mod home;
mod host_env;
mod injection;
mod named_paths;
mod openings;
mod programs;
mod project;
mod prose;
mod servers;
mod shell;
mod text;
mod tools;
mod walk;
mod words;

use aforge_core::{Action, Effect, EffectKind, MAX_COMMAND_BYTES, Operation, Place};

pub use code::forbidden_in;
pub use databases::{
    Coverage, DatabaseAddress, DatabaseProbe, NamedDatabase, ServerAddress, ServerKind, named_databases,
};
pub use final_shell_state::{FinalShellState, LeftVariable, final_shell_state};
pub use hazards::has_secret_name;
pub use home::{HomeView, SettingsFile, settings_text};
pub use host_env::{HostEnv, Jobs, parent_of, real_path};
pub use injection::injection_signs;
pub use named_paths::absolute_paths_in;
pub use project::{
    Guarded, MAX_SAVED_FILE_BYTES, Project, SMALL_FOLDER_ENTRIES, addresses_in, bytes_up_to,
    is_harmless_git_config_change, remotes_in, stage_the_same,
};
pub use prose::is_prose;
pub use shell::{is_unfinished, literal_words};
pub use tools::Catalog;
pub use words::{kind_by_name, words_of};

use crate::walk::Walk;

pub fn inspect(action: &Action, host_env: &HostEnv, tools: &Catalog) -> Vec<Effect> {
    let command = action.operation.command_line();
    let mut walk = Walk::new(host_env, tools, &action.cwd.to_string_lossy(), &command);
    for (name, value) in &action.inputs {
        walk.assign(name, vec![value.as_deref().unwrap_or(text::UNKNOWN).to_owned()], true);
    }
    match &action.operation {
        // Each step of a plan is inspected by itself, and an order by its worker, and isolated code can reach nothing.
        Operation::Plan { .. } => walk.inert(&["begin-plan"]),
        Operation::Order(order) => walk.inert(&["send-to-worker", &order.label]),
        Operation::Code { language, .. } => walk.inert(&["run-code", &language.to_string()]),
        _ if command.len() > MAX_COMMAND_BYTES => walk.unreadable("is longer than the limit of 1 MiB"),
        _ if command.contains(['\0', '\u{1}', '\u{2}']) => {
            walk.unreadable("contains a NUL or another raw control byte")
        }
        Operation::Shell { script } => {
            walk.script(script, None);
            walk.use_project_caches();
        }
        Operation::Program { argv } => {
            walk.program(argv, None);
            walk.use_project_caches();
        }
        Operation::Undo { run, .. } => drop(walk.emit(EffectKind::Restore, run, Place::Project)),
        Operation::Destroy { path, .. } => walk.blaming(path, |walk| {
            walk.emit(EffectKind::Overwrite, path, Place::Unsaved);
        }),
        Operation::Open { what, .. } => what.iter().for_each(|opening| walk.opening(opening)),
        Operation::Push { remote, refs, .. } => walk.pushed_refs(remote, refs),
        Operation::Disclose { what, .. } => walk.disclosure(what),
        Operation::Business(business) => walk.business(business),
        Operation::Words { text } => walk.request_in_words(text.trim_start_matches('\u{feff}').trim()),
        Operation::Tool { name, steps, .. } => walk.tool(name, steps),
        Operation::Serve { name, argv } => walk.server(name, argv),
        Operation::Call(call) => walk.federated_call(call),
        // The person chose where the model is, so asking it is no outward effect.
        Operation::Ask(call) => {
            walk.inert(&["ask-model", &call.host, action.actor.model.as_deref().unwrap_or_default()])
        }
        Operation::Connect { host, sends, .. } if host.contains('/') => walk.strange_remote(host, *sends),
        Operation::Connect { host, sends, .. } => walk.blaming(host, |walk| {
            walk.emit(if *sends { EffectKind::Send } else { EffectKind::Connect }, host, Place::Remote).web = true;
        }),
    }
    walk.asked_rights(&action.asks);
    walk.finish()
}

/// The paths inside a folder that an effect destroys, moves or asks to read, nearest first. `…` stands for those past the limit.
pub fn paths_within(effect: &Effect) -> Vec<String> {
    const MAX_LISTED: usize = 2000;
    let moves = effect.kind == EffectKind::Edit && effect.program == "mv";
    let is_asked_read = effect.kind == EffectKind::Read && effect.program == "aforge";
    if !effect.place.is_in_project() || !(effect.kind.destroys_files() || moves || is_asked_read) {
        return Vec::new();
    }
    let (mut paths, mut waiting) =
        (Vec::new(), std::collections::VecDeque::from([std::path::PathBuf::from(effect.target.trim_end_matches('…'))]));
    while let Some(folder) = waiting.pop_front() {
        let entries =
            std::fs::read_dir(&folder).into_iter().flatten().flatten().filter(|entry| entry.file_name() != ".git");
        for entry in entries.take(MAX_LISTED.saturating_sub(paths.len())) {
            paths.push(entry.path().to_string_lossy().into_owned());
            waiting.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
        paths.extend((paths.len() >= MAX_LISTED).then(|| format!("{}/…", folder.display())));
    }
    paths
}

/// The kinds of effect that matter, in alphabetical order, as the examples in a tool file list them.
pub fn summary(effects: &[Effect]) -> String {
    let kinds = effects.iter().filter(|effect| !effect.kind.is_routine()).map(|effect| effect.kind.into());
    let void = effects.iter().filter_map(|effect| effect.catastrophe.map(|_| "void"));
    kinds.chain(void).collect::<std::collections::BTreeSet<&str>>().into_iter().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests;
