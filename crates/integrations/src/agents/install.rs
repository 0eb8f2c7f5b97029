//! Adds the hook to an agent's settings, and takes it out again. Comments, order and all else in a file are kept.
//!
//! What each file was before is remembered, so that if nobody has touched it since, it comes back byte for byte.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_engine::read_text;
use aforge_inspect::real_path;
use jsonc_parser::cst::CstObject;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::hook_entries::{codex_trust, is_ours, unguessable_name};
use super::settings_edits::{edit_json, edit_object, edit_toml, put_in_list, set};
use super::{Agent, Launcher, Level};
use crate::{Engine, EngineError};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// `None` is no file.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileEdit {
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
    /// The outermost folder that had to be made.
    made_folder: Option<PathBuf>,
}

impl FileEdit {
    /// `change` gets the text, which is empty if there is no file. If it leaves nothing, there will be none.
    fn new(path: PathBuf, change: impl FnOnce(&str) -> Result<String, String>) -> Result<Self, EngineError> {
        let raw = || read_text(&path).and_then(|_| std::fs::read_to_string(&path).map_err(EngineError::read(&path)));
        let before = path.exists().then(raw).transpose()?;
        let text = before.as_deref().unwrap_or_default();
        let (mark, text) = text.strip_prefix(BYTE_ORDER_MARK).map_or(("", text), |rest| (BYTE_ORDER_MARK, rest));
        let after = match change(text).map_err(EngineError::agent_settings(&path))? {
            same if same == text => before.clone(),
            after => {
                Some(after).filter(|after| !["", "{}"].contains(&after.trim())).map(|after| format!("{mark}{after}"))
            }
        };
        let made_folder = path.ancestors().skip(1).take_while(|folder| !folder.exists()).last().map(Path::to_owned);
        Ok(Self { path, before, after, made_folder })
    }

    fn text(&self) -> &str {
        self.after.as_deref().unwrap_or_default().trim_start_matches(BYTE_ORDER_MARK)
    }
}

/// What an agent's settings are to become.
#[derive(Clone, Copy)]
pub(super) enum Wanted<'a> {
    /// With `exempts`, aforge may run outside the agent's own sandbox.
    Hooked { launcher: &'a Launcher, exempts: bool },
    /// `original` is what the hook's file held before aforge was installed, as far as that is known.
    Unhooked { original: &'a Value },
}

impl Agent {
    pub(super) fn edits(self, level: Level<'_>, home: &Path, wanted: Wanted<'_>) -> Result<Vec<FileEdit>, EngineError> {
        let (launcher, exempts) = match wanted {
            Wanted::Hooked { launcher, exempts } => (Some(launcher), exempts),
            Wanted::Unhooked { .. } => (None, false),
        };
        let (folder, exempt, file) =
            (self.folder(level, home), launcher.filter(|_| exempts), self.hook_file(level, home));
        // In this file of Factory's, the events stand at the top.
        let holds_only_events = self == Self::Factory && file.ends_with("hooks.json");
        let hook = FileEdit::new(file, |text| match (self, launcher) {
            (Self::Opencode | Self::Cline, _) => Ok(launcher.map(|launcher| self.plugin(launcher)).unwrap_or_default()),
            (Self::Copilot, None) => Ok(String::new()),
            _ => edit_json(text, |settings| {
                if holds_only_events && settings.get("hooks").is_none() {
                    return self.edit_events(settings, launcher);
                }
                self.edit_hooks(settings, level, launcher, exempt)?;
                match wanted {
                    Wanted::Hooked { .. } => self.close_other_ways(settings),
                    Wanted::Unhooked { original } if is_ours(self, text) => self.reopen_other_ways(settings, original),
                    Wanted::Unhooked { .. } => Some(()),
                }
            }),
        })?;
        let mut more = Vec::new();
        match (self, level) {
            (Self::Codex, Level::System) => more.push(FileEdit::new(folder.join("requirements.toml"), |text| {
                edit_toml(text, |settings| {
                    launcher.map_or(Some(()), |_| set(settings, &["features"], "hooks", Some(true.into())))
                })
            })?),
            (Self::Codex, _) => more.push(trust_for_codex(&hook, self.folder(Level::User, home).join("config.toml"))?),
            (Self::Opencode, Level::System) => more.push(FileEdit::new(folder.join("opencode.json"), |text| {
                let plugin = json!(format!("file://{}", hook.path.display()));
                edit_json(text, |settings| {
                    put_in_list(settings, "plugin", launcher.map(|_| &plugin), |item| *item == plugin)
                })
            })?),
            _ => {}
        }
        if self == Self::Codex && (exempts || launcher.is_none()) {
            let rule = exempt
                .map(|launcher| format!("prefix_rule(pattern=[{}], decision=\"allow\")\n", json!(launcher.binary)));
            more.push(FileEdit::new(folder.join("rules/aforge.rules"), |_| Ok(rule.unwrap_or_default()))?);
        }
        Ok([hook].into_iter().chain(more).collect())
    }

    fn edit_hooks(
        self,
        settings: &CstObject,
        level: Level<'_>,
        launcher: Option<&Launcher>,
        exempt: Option<&Launcher>,
    ) -> Option<()> {
        if matches!(self, Self::Copilot | Self::Cursor) && launcher.is_some() && settings.get("version").is_none() {
            settings.append("version", 1.into());
        }
        edit_object(settings, "hooks", |hooks| self.edit_events(hooks, launcher))?;
        if self == Self::Claude && (exempt.is_some() || launcher.is_none()) {
            let wanted = exempt.map(|launcher| json!(launcher.line([]) + " *"));
            let is_exemption =
                |item: &Value| item.as_str().is_some_and(|text| text.contains("/aforge") && text.ends_with(" *"));
            edit_object(settings, "sandbox", |sandbox| {
                put_in_list(sandbox, "excludedCommands", wanted.as_ref(), is_exemption)
            })?;
        }
        if self == Self::Gemini && level == Level::System && launcher.is_some() {
            let switches = settings.object_value_or_create("hooksConfig")?;
            switches.get("enabled").unwrap_or_else(|| switches.append("enabled", true.into())).set_value(true.into());
        }
        Some(())
    }

    fn edit_events(self, hooks: &CstObject, launcher: Option<&Launcher>) -> Option<()> {
        for &(event, moment) in self.events() {
            let mut entry = launcher.map(|launcher| self.entry(launcher, moment));
            if self == Self::Gemini
                && let Some(hook) = entry.as_mut().and_then(|entry| entry.pointer_mut("/hooks/0")?.as_object_mut())
            {
                let listed = hooks.get(event).map(|listed| listed.to_string()).unwrap_or_default();
                hook.insert("name".to_owned(), unguessable_name(&listed)?.into());
            }
            put_in_list(hooks, event, entry.as_ref(), |item| is_ours(self, &item.to_string()))?;
        }
        Some(())
    }
}

/// Replaces the hashes for the hooks as they were with those for the hooks as they will be.
fn trust_for_codex(hook: &FileEdit, config: PathBuf) -> Result<FileEdit, EngineError> {
    let [old, new] = [hook.before.as_deref().unwrap_or_default(), hook.text()].map(|text| {
        let settings =
            jsonc_parser::parse_to_serde_value(text.trim_start_matches(BYTE_ORDER_MARK), &Default::default());
        codex_trust(&hook.path, &settings.unwrap_or_default())
    });
    FileEdit::new(config, |text| {
        edit_toml(text, |settings| {
            let mut stale = old.iter().filter(|(key, _)| new.iter().all(|(kept, _)| kept != key));
            stale.try_for_each(|(key, _)| set(settings, &["hooks", "state", key], "trusted_hash", None))?;
            new.iter()
                .try_for_each(|(key, hash)| set(settings, &["hooks", "state", key], "trusted_hash", Some(hash.into())))
        })
    })
}

/// Returns the files that changed, or with `only_plans` would. If any cannot be read, none is written.
pub fn install(
    engine: &Engine,
    agent: Agent,
    level: Level<'_>,
    exempts: bool,
    only_plans: bool,
) -> Result<Vec<FileEdit>, EngineError> {
    let wanted = Wanted::Hooked { launcher: &Launcher::current()?, exempts };
    let mut edits = agent.edits(level, &engine.folders.home, wanted)?;
    edits.retain(|edit| edit.before != edit.after);
    for edit in edits.iter().filter(|_| !only_plans) {
        engine.folders.create()?;
        let (note, earlier) = earlier_edit(engine, &edit.path);
        let made_folder = earlier.as_ref().map_or(edit.made_folder.clone(), |earlier| earlier.made_folder.clone());
        // If the file was changed after an earlier install, there is no text to go back to.
        let (before, after) = match earlier {
            Some(earlier) => (earlier.before, edit.after.clone().filter(|_| earlier.after == edit.before)),
            None => (
                edit.before.clone(),
                edit.after.clone().filter(|_| !edit.before.as_ref().is_some_and(|text| is_ours(agent, text))),
            ),
        };
        let remembered = json!(FileEdit { path: edit.path.clone(), before, after, made_folder });
        write(&edit.path, edit.after.as_deref()).map_err(EngineError::write(&edit.path))?;
        write(&note, Some(&remembered.to_string())).map_err(EngineError::state(&note))?;
    }
    Ok(edits)
}

pub fn uninstall(
    engine: &Engine,
    agent: Agent,
    level: Level<'_>,
    only_plans: bool,
) -> Result<Vec<FileEdit>, EngineError> {
    let home = &engine.folders.home;
    let original = earlier_edit(engine, &agent.hook_file(level, home)).1.and_then(|earlier| earlier.before);
    let original = original.as_deref().unwrap_or_default().trim_start_matches(BYTE_ORDER_MARK);
    let original = jsonc_parser::parse_to_serde_value(original, &Default::default()).unwrap_or_default();
    let mut edits = agent.edits(level, home, Wanted::Unhooked { original: &original })?;
    let mut made_folders = Vec::new();
    for edit in &mut edits {
        let (note, earlier) = earlier_edit(engine, &edit.path);
        // Codex's one file of settings holds the trust for the hooks of every level.
        let is_shared = |earlier: &FileEdit| {
            earlier.text().matches("trusted_hash").count()
                > earlier.before.as_deref().unwrap_or_default().matches("trusted_hash").count()
                    + Agent::Codex.events().len()
        };
        if let Some(earlier) = earlier
            .as_ref()
            .filter(|earlier| earlier.after.is_some() && earlier.after == edit.before && !is_shared(earlier))
            && (edit.before != edit.after || level == Level::System)
        {
            edit.after.clone_from(&earlier.before);
        }
        if !only_plans && edit.before != edit.after {
            write(&edit.path, edit.after.as_deref()).map_err(EngineError::write(&edit.path))?;
            write(&note, None).map_err(EngineError::state(&note))?;
            made_folders.extend(earlier.and_then(|earlier| Some((earlier.path, earlier.made_folder?))));
        }
    }
    for (file, outermost) in made_folders.iter().rev() {
        // A folder that now holds something else stays.
        let _ = file
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(outermost))
            .try_for_each(std::fs::remove_dir);
    }
    edits.retain(|edit| edit.before != edit.after);
    Ok(edits)
}

fn earlier_edit(engine: &Engine, path: &Path) -> (PathBuf, Option<FileEdit>) {
    let note =
        engine.folders.state.join("installed-v1").join(Digest::of_bytes(path.as_os_str().as_encoded_bytes()).as_str());
    let earlier = std::fs::read(&note).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    (note, earlier)
}

/// Replaces a file whole, through a symlink if it is one, and keeps its mode and its owner.
fn write(path: &Path, text: Option<&str>) -> io::Result<()> {
    let real = real_path(path);
    let Some(text) = text.or((path.is_symlink())
        .then_some(if path.extension().is_some_and(|ending| ending == "json") { "{}\n" } else { "" }))
    else {
        return if real.exists() { std::fs::remove_file(real) } else { Ok(()) };
    };
    let folder = real.parent().unwrap_or(&real);
    std::fs::create_dir_all(folder)?;
    let (mut file, old) = (tempfile::NamedTempFile::new_in(folder)?, real.metadata().ok());
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(old.as_ref().map_or(PermissionsExt::from_mode(0o644), |old| old.permissions()))?;
    // Only root can give a file away, and only root needs to.
    let _ = old.map(|old| std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid())));
    file.as_file().sync_all()?;
    Ok(file.persist(real).map(drop)?)
}
