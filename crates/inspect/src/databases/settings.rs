//! Finds the databases that a project's variables and files of settings name for development and for tests.
//!
//! Settings that are code are read as lines of `key: value`, and are never run. What is missed here is asked about.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use aforge_core::DATABASE_URL_VARIABLE;
use regex::Regex;

use super::{DatabaseAddress, ServerAddress, ServerKind};
use crate::hazards::matches_any;
use crate::text::among;
use crate::{HostEnv, Project, settings_text, words_of};

const MAX_FOLDERS: usize = 200;
const MAX_DEPTH: usize = 3;
/// A later file overrides an earlier one.
const VARIABLE_FILES: &str =
    ".env .env.local .env.dev .env.development .env.development.local .env.test .env.test.local";
const SETTINGS_FILES: &str =
    "alembic.ini schema.prisma database.yml settings.py knexfile.* drizzle.config.* data-source.* ormconfig.*";
const FOLDERS_OF_SETTINGS: &str = "prisma config src db";
/// These words mark settings that are not for development.
pub(super) const DEPLOYED: &str = "prod production staging stage live";
/// Each prefix begins a set of variables such as `DB_HOST` and `DB_PORT`.
const VARIABLE_PREFIXES: [&str; 6] = ["DB_", "DATABASE_", "POSTGRES_", "PG", "MYSQL_", "MARIADB_"];

type Variables = BTreeMap<String, String>;

/// A database, and the folder of the application whose settings name it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NamedDatabase {
    pub address: DatabaseAddress,
    pub folder: PathBuf,
}

/// The parts of an address, where settings give them one by one.
#[derive(Default, Clone)]
struct Parts(BTreeMap<&'static str, String>);

/// Returns the databases that the caller's variables name, and then those that the project's files do.
pub fn named_databases(host_env: &HostEnv) -> Vec<NamedDatabase> {
    let Some(root) = host_env.project.as_ref().map(|project| &project.root) else { return Vec::new() };
    let mut named = Vec::new();
    let mut add = |addresses: Vec<DatabaseAddress>, folder: &Path| {
        named.extend(addresses.into_iter().map(|address| NamedDatabase { address, folder: folder.to_owned() }));
    };
    add(in_variables(&host_env.env, root), root);
    let mut loaded = Variables::new();
    for file in settings_files(root) {
        let Some(text) = settings_text(&file) else { continue };
        let text = text.trim_start_matches('\u{feff}');
        let folder = application_folder(&file, root);
        if among(&file.file_name().unwrap_or_default().to_string_lossy(), VARIABLE_FILES) {
            let variables: Variables = dotenvy::from_read_iter(text.as_bytes()).flatten().collect();
            add(in_variables(&variables, folder), folder);
            for (name, value) in variables {
                loaded.entry(name).or_insert(value);
            }
        } else {
            let variable = |name: &str| host_env.env.get(name).or(loaded.get(name)).cloned();
            add(in_settings(text, folder, &variable), folder);
        }
    }
    named.dedup();
    named
}

/// Lists the files that may name a database, nearest first.
fn settings_files(root: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut waiting = VecDeque::from([(root.to_owned(), 0)]);
    let mut folders_left = MAX_FOLDERS;
    while let Some((folder, depth)) = waiting.pop_front() {
        let mut entries: Vec<_> = std::fs::read_dir(&folder).into_iter().flatten().flatten().collect();
        entries.sort_by_cached_key(std::fs::DirEntry::file_name);
        for entry in entries {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let is_of_folder = (folder.ends_with("settings")
                    && among(&name, "base.py dev.py development.py local.py"))
                    || (folder.ends_with("config") && among(&name, "config.json config.js"));
                if is_of_folder || among(&name, VARIABLE_FILES) || matches_any(SETTINGS_FILES, &name) {
                    files.push(path);
                }
            } else if depth < MAX_DEPTH
                && folders_left > 0
                && !name.starts_with('.')
                && !Project::is_named_like_build_output(&path)
            {
                folders_left -= 1;
                waiting.push_back((path, depth + 1));
            }
        }
    }
    files
}

/// Returns the folder in which the tool that reads `file` is run.
fn application_folder<'a>(file: &'a Path, root: &'a Path) -> &'a Path {
    let mut folders = file.ancestors().skip(1).take_while(|folder| *folder != root);
    if file.extension().is_some_and(|ending| ending == "py") {
        return folders.find(|folder| folder.join("manage.py").exists()).unwrap_or(root);
    }
    folders
        .find(|folder| !among(&folder.file_name().unwrap_or_default().to_string_lossy(), FOLDERS_OF_SETTINGS))
        .unwrap_or(root)
}

fn in_variables(variables: &Variables, folder: &Path) -> Vec<DatabaseAddress> {
    let mut addresses = Vec::new();
    for (name, value) in variables.iter().filter(|(name, value)| value.contains(':') && *name != DATABASE_URL_VARIABLE)
    {
        if words_of(name).iter().any(|word| among(word, DEPLOYED)) {
            continue;
        }
        let is_main = among(name, "DATABASE_URL DB_URL SQLALCHEMY_DATABASE_URI");
        match DatabaseAddress::parse(value, folder) {
            Some(address @ DatabaseAddress::Server(_)) => addresses.push(address),
            Some(address) if is_main => addresses.push(address),
            _ => {}
        }
    }
    for prefix in VARIABLE_PREFIXES {
        let mut parts = Parts::default();
        if ServerKind::named(prefix.to_ascii_lowercase().trim_end_matches('_')).is_some() {
            parts.set("engine", prefix.trim_end_matches('_'));
        }
        for (name, value) in variables {
            if let Some(key) = name.strip_prefix(prefix) {
                parts.set(key, value);
            }
        }
        addresses.extend(parts.address(folder));
    }
    addresses
}

/// Reads settings in YAML, JSON, INI, Python or JavaScript. An environment's section inherits from the first.
fn in_settings(text: &str, folder: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Vec<DatabaseAddress> {
    static SETTING: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let value = r#"(?:"[^"\n]*"|'[^'\n]*'|\([^)\n]*\)|[^,{}\n"'(])*"#;
        Regex::new(&format!(r#"(?m)(?:^|[{{,])\s*["']?([A-Za-z_.]+)["']?[ \t]*[:=]({value})"#)).ok()
    });
    let mut addresses = Vec::new();
    let (mut first, mut parts, mut is_deployed) = (None, Parts::default(), false);
    for setting in SETTING.iter().flat_map(|pattern| pattern.captures_iter(text)) {
        let (_, [key, expression]) = setting.extract();
        let key = key.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let is_section = expression.trim().is_empty() || expression.trim().starts_with('&');
        // In Django's settings, other things than databases have a `NAME`.
        let is_next_setting = is_section || expression.trim() == "[";
        let is_environment = among(&key, "default development test") || among(&key, DEPLOYED);
        if (is_section && is_environment) || (is_next_setting && key.contains('_')) {
            addresses.extend(parts.address(folder).filter(|_| !is_deployed));
            if parts.0.contains_key("engine") {
                first.get_or_insert(parts);
            }
            parts = first.clone().filter(|_| is_environment).unwrap_or_default();
            parts.0.remove("name");
            is_deployed = among(&key, DEPLOYED);
            continue;
        }
        let Some(value) = value_of(expression, variable).filter(|_| !is_deployed) else { continue };
        match DatabaseAddress::parse(&value, folder) {
            // Alembic writes a sample URL, which many projects override in code.
            Some(DatabaseAddress::Other) => {}
            Some(address) => addresses.push(address),
            None => parts.set(&key, &value),
        }
    }
    addresses.extend(parts.address(folder).filter(|_| !is_deployed));
    addresses
}

/// Returns the value of the variable that an expression reads, or else its last literal text.
fn value_of(expression: &str, variable: &dyn Fn(&str) -> Option<String>) -> Option<String> {
    let is_name = |word: &&str| word.len() > 3 && word.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let literals: Vec<&str> = expression.split(['"', '\'']).skip(1).step_by(2).collect();
    if expression.to_ascii_lowercase().contains("env") || expression.contains("config(") {
        let mut names = expression.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(is_name);
        let default = || literals.last().filter(|text| !is_name(text)).map(|text| (*text).to_owned());
        return names.find_map(variable).or_else(default);
    }
    let bare = expression.split(" #").next().unwrap_or_default().trim();
    Some(literals.last().copied().unwrap_or(bare).to_owned()).filter(|value| !value.is_empty())
}

impl Parts {
    fn set(&mut self, key: &str, value: &str) {
        let part = match key.to_ascii_lowercase().as_str() {
            "engine" | "adapter" | "client" | "dialect" | "connection" | "type" => "engine",
            "name" | "database" | "db" | "filename" | "storage" => "name",
            "user" | "username" => "user",
            "password" | "pass" => "password",
            "host" | "socket" => "host",
            "port" => "port",
            _ => return,
        };
        if !value.is_empty() {
            self.0.insert(part, value.to_owned());
        }
    }

    fn address(&self, folder: &Path) -> Option<DatabaseAddress> {
        let part = |name: &str| self.0.get(name).cloned();
        let engine = part("engine").unwrap_or_default().to_ascii_lowercase();
        let (name, port) = (part("name")?, part("port").and_then(|port| port.parse().ok()));
        if engine.contains("sqlite") {
            return Some(DatabaseAddress::Sqlite(folder.join(name)));
        }
        let by_port = [ServerKind::Postgres, ServerKind::Mysql].into_iter().find(|it| port == Some(it.usual_port()));
        let kind = ServerKind::named(&engine).or(by_port)?;
        Some(DatabaseAddress::Server(ServerAddress {
            kind,
            host: part("host").unwrap_or_else(|| "localhost".to_owned()),
            port: port.unwrap_or(kind.usual_port()),
            user: part("user"),
            password: part("password"),
            name: Some(name),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Table {
        cases: Vec<Case>,
    }

    #[derive(serde::Deserialize)]
    struct Case {
        files: BTreeMap<String, String>,
        names: Vec<String>,
    }

    fn names_in(files: &BTreeMap<String, String>, save: fn(&str) -> String) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for (name, text) in files {
            std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            std::fs::write(root.join(name), save(text)).unwrap();
        }
        let mut host_env = HostEnv::survey(&root, Path::new("/nonexistent"), &[], Variables::new());
        host_env.project = Some(Project::at(&root));
        let describe = |named: NamedDatabase| match named.address {
            DatabaseAddress::Sqlite(path) => path.strip_prefix(&root).unwrap_or(&path).display().to_string(),
            DatabaseAddress::Server(server) => format!("{server:?} {}", server.password.clone().unwrap_or_default()),
            DatabaseAddress::Other => "other".to_owned(),
        };
        named_databases(&host_env).into_iter().map(describe).map(|name| name.trim().to_owned()).collect()
    }

    #[test]
    fn settings_yield_their_databases_however_they_are_saved() {
        let table: Table = toml::from_str(include_str!("settings_cases.toml")).unwrap();
        assert!(!table.cases.is_empty());
        let mut misses = Vec::new();
        for Case { files, names } in &table.cases {
            for save in [str::to_owned, |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"))] {
                let found = names_in(files, save);
                misses.extend((found != *names).then(|| format!("{:?}: {found:?}", files.keys())));
            }
        }
        assert!(misses.is_empty(), "{}", misses.join("\n"));
    }
}
