//! Adds the hook to an agent's settings, and takes it out again. Comments, order and all else in a file are kept.
//!
//! What each file was before is remembered, so that if nobody has touched it since, it comes back byte for byte.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_engine::read_text;
use aforge_inspect::real_path;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table};

use super::hook_entries::{codex_trust, is_ours, opencode_plugin, unguessable_name};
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

impl Agent {
    /// With no launcher, the edits that take the hook out. `exempts` lets aforge run outside the agent's own sandbox.
    pub(super) fn edits(
        self,
        level: Level<'_>,
        home: &Path,
        launcher: Option<&Launcher>,
        exempts: bool,
    ) -> Result<Vec<FileEdit>, EngineError> {
        let (folder, exempt) = (self.folder(level, home), launcher.filter(|_| exempts));
        let hook = FileEdit::new(self.hook_file(level, home), |text| match (self, launcher) {
            (Self::Opencode, _) => Ok(launcher.map(opencode_plugin).unwrap_or_default()),
            (Self::Copilot, None) => Ok(String::new()),
            _ => edit_json(text, |settings| self.edit_hooks(settings, level, launcher, exempt)),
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
        if self == Self::Copilot && settings.get("version").is_none() {
            settings.append("version", 1.into());
        }
        let mut entries = launcher.map_or([None, None], |launcher| self.entries(launcher).map(Some));
        if self == Self::Gemini
            && let Some(hook) = entries[0].as_mut().and_then(|entry| entry.pointer_mut("/hooks/0")?.as_object_mut())
        {
            hook.insert("name".to_owned(), unguessable_name(&settings.to_string())?.into());
        }
        edit_object(settings, "hooks", |hooks| {
            let is_hook = |item: &Value| is_ours(self, &item.to_string());
            self.events()
                .into_iter()
                .zip(entries)
                .try_for_each(|(event, entry)| put_in_list(hooks, event, entry.as_ref(), is_hook))
        })?;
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

const WRONG_SHAPE: &str = "a setting that aforge must add to is not of the kind that the agent expects";

fn edit_json(text: &str, edit: impl FnOnce(&CstObject) -> Option<()>) -> Result<String, String> {
    let root = CstRootNode::parse(text, &Default::default()).map_err(|error| error.to_string())?;
    let before = root.to_serde_value().unwrap_or(json!({}));
    root.object_value_or_create().and_then(|settings| edit(&settings)).ok_or(WRONG_SHAPE)?;
    Ok(if root.to_serde_value() == Some(before) { text.to_owned() } else { root.to_string() })
}

/// The object is made if need be, and removed if the edit leaves it empty.
fn edit_object(outer: &CstObject, key: &str, edit: impl FnOnce(&CstObject) -> Option<()>) -> Option<()> {
    let was_empty = outer.object_value(key).is_some_and(|inner| inner.properties().is_empty());
    let inner = outer.object_value_or_create(key)?;
    edit(&inner)?;
    if inner.properties().is_empty() && !was_empty {
        outer.get(key)?.remove();
    }
    Some(())
}

/// Leaves `wanted` as the only one of aforge's items in a list.
fn put_in_list(outer: &CstObject, key: &str, wanted: Option<&Value>, is_ours: impl Fn(&Value) -> bool) -> Option<()> {
    let was_empty = outer.array_value(key).is_some_and(|list| list.elements().is_empty());
    let (list, mut missing) = (outer.array_value_or_create(key)?, wanted);
    for (item, value) in list.elements().into_iter().filter_map(|item| item.to_serde_value().map(|value| (item, value)))
    {
        if missing.take_if(|wanted| **wanted == value).is_none() && is_ours(&value) {
            item.remove();
        }
    }
    missing.into_iter().for_each(|wanted| _ = list.append(as_input(wanted)));
    if list.elements().is_empty() && !was_empty {
        outer.get(key)?.remove();
    }
    Some(())
}

fn as_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(*value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(as_input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(key, field)| (key.clone(), as_input(field))).collect())
        }
    }
}

fn edit_toml(text: &str, edit: impl FnOnce(&mut Item) -> Option<()>) -> Result<String, String> {
    let mut document: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| error.to_string())?;
    let before = document.to_string();
    edit(document.as_item_mut()).ok_or(WRONG_SHAPE)?;
    Ok(Some(document.to_string()).filter(|after| *after != before).unwrap_or_else(|| text.to_owned()))
}

/// Sets or removes a key in nested tables, which are made if need be, and removed if that leaves them empty.
fn set(outer: &mut Item, tables: &[&str], key: &str, value: Option<toml_edit::Value>) -> Option<()> {
    let outer = outer.as_table_like_mut()?;
    let Some((first, rest)) = tables.split_first() else {
        match value {
            Some(value) => outer.insert(key, Item::Value(value)),
            None => outer.remove(key),
        };
        return Some(());
    };
    let mut unnamed = Table::new();
    unnamed.set_implicit(true);
    let inner = outer.entry(first).or_insert(Item::Table(unnamed));
    set(inner, rest, key, value)?;
    if inner.as_table_like()?.is_empty() {
        outer.remove(first);
    }
    Some(())
}

/// Returns the files that changed, or with `only_plans` would. If any cannot be read, none is written.
pub fn install(
    engine: &Engine,
    agent: Agent,
    level: Level<'_>,
    exempts: bool,
    only_plans: bool,
) -> Result<Vec<FileEdit>, EngineError> {
    let mut edits = agent.edits(level, &engine.folders.home, Some(&Launcher::current()?), exempts)?;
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
    let mut edits = agent.edits(level, &engine.folders.home, None, false)?;
    let mut made_folders = Vec::new();
    for edit in &mut edits {
        let (note, earlier) = earlier_edit(engine, &edit.path);
        // Codex's one file of settings holds the trust for the hooks of every level.
        let is_shared = |earlier: &FileEdit| {
            earlier.text().matches("trusted_hash").count()
                > earlier.before.as_deref().unwrap_or_default().matches("trusted_hash").count() + 2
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
