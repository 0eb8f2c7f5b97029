//! What aforge knows about programs, kept as data: one TOML file for each tool, with examples that are its tests.

mod apply;
mod format;

use std::path::Path;
use std::sync::OnceLock;

pub(crate) use format::Tool;

use crate::SettingsFile;

include!(concat!(env!("OUT_DIR"), "/tools.rs"));

pub struct Catalog {
    built_in: Vec<OnceLock<Option<Tool>>>,
    added: Vec<Tool>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self { built_in: FILES.iter().map(|_| OnceLock::new()).collect(), added: Vec::new() }
    }
}

impl Catalog {
    /// Adds a user's own tool file.
    pub fn add(&mut self, text: &str) -> Result<(), toml::de::Error> {
        self.added.push(toml::from_str(text)?);
        Ok(())
    }

    /// Each example in the users' files, with the effects that it expects.
    pub fn added_examples(&self) -> impl Iterator<Item = (&String, &String)> {
        self.added.iter().flat_map(|tool| &tool.examples)
    }

    /// Returns the paths from the home that the tools read, their caches included.
    pub(crate) fn readable_in_home(&self) -> Vec<String> {
        let mut paths = READABLE.to_vec();
        for tool in &self.added {
            paths.extend(tool.readable.split_whitespace());
            paths.extend(tool.caches());
        }
        paths.into_iter().filter_map(|path| path.strip_prefix("~/")).map(str::to_owned).collect()
    }

    /// Returns the paths from the home of the caches of the tools that the project at `root` uses.
    pub(crate) fn caches_for(&self, root: &Path) -> Vec<&str> {
        let mut caches = Vec::new();
        for (file, listed) in PROJECT_CACHES {
            if root.join(file).is_file() {
                caches.extend_from_slice(listed);
            }
        }
        for tool in &self.added {
            if tool.project_files.split_whitespace().any(|file| root.join(file).is_file()) {
                caches.extend(tool.caches());
            }
        }
        caches.into_iter().filter_map(|path| path.strip_prefix("~/")).collect()
    }

    /// Returns each folder in the home of which unseen code gets another, with the variable that names that.
    pub fn redirects(&self) -> Vec<(&str, &str)> {
        let added = self.added.iter().flat_map(|tool| &tool.redirects);
        let all = REDIRECTS.iter().copied().chain(added.map(|(path, variable)| (path.as_str(), variable.as_str())));
        all.filter_map(|(path, variable)| Some((path.strip_prefix("~/")?, variable))).collect()
    }

    /// Returns the tools' files of settings that may hold a token.
    pub(crate) fn settings_files(&self) -> Vec<SettingsFile> {
        let added = self.added.iter().flat_map(|tool| &tool.settings);
        let all = SETTINGS.iter().copied().chain(added.map(|(path, redirect)| (path.as_str(), redirect.as_str())));
        let file = |(path, redirect): (&str, &str)| {
            Some(SettingsFile { path: path.strip_prefix("~/")?.to_owned(), redirect: redirect.to_owned() })
        };
        all.filter_map(file).collect()
    }

    pub(crate) fn built_in(&self, program: &str) -> Option<&Tool> {
        let (_, file) = NAMES.get(NAMES.binary_search_by_key(&program, |(name, _)| name).ok()?)?;
        self.built_in.get(*file)?.get_or_init(|| toml::from_str(FILES.get(*file)?).ok()).as_ref()
    }

    pub(crate) fn added(&self, program: &str) -> Option<&Tool> {
        self.added.iter().find(|tool| crate::text::among(program, &tool.names))
    }

    #[cfg(test)]
    pub(crate) fn built_in_files() -> &'static [&'static str] {
        &FILES
    }
}
