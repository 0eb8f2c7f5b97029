//! What aforge knows about programs, kept as data: one TOML file for each tool, with examples that are its tests.

mod apply;
mod format;

use std::sync::OnceLock;

pub(crate) use format::Tool;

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
