//! Finds the user's and the project's policy files, and remembers which projects the person trusts.

use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::Catalog;
use aforge_judge::{Policy, PolicyError, Source};

use crate::{EngineError, Folders, read_text};

const SETTINGS_FILE: &str = "aforge.toml";
const TRUST_HEADER: &str = "aforge trust v1";

/// The files of one owner.
#[derive(Default, Clone)]
pub(crate) struct PolicyFiles {
    pub rules: Vec<Source>,
    pub tools: Vec<Source>,
}

impl PolicyFiles {
    /// Relative paths start at the project, so that one line can hide the same folder in every project.
    pub(crate) fn of_user(folders: &Folders, project: Option<&Path>) -> Result<Self, EngineError> {
        Self::read(&folders.settings.join(SETTINGS_FILE), &folders.settings, project.unwrap_or(&folders.home))
    }

    /// They are trusted only while all of them are exactly as the person last saw them.
    pub(crate) fn of_project(root: &Path, folders: &Folders) -> Result<Self, EngineError> {
        let mut files = Self::read(&root.join(SETTINGS_FILE), &root.join(".aforge"), root)?;
        let is_trusted = files.all().next().is_some()
            && std::fs::read_to_string(trust_file(root, folders)).is_ok_and(|note| note == files.trust_note());
        files.set_trusted(is_trusted);
        Ok(files)
    }

    fn read(settings: &Path, folder: &Path, base: &Path) -> Result<Self, EngineError> {
        let source = |path: PathBuf| {
            Ok::<_, EngineError>(Source { text: read_text(&path)?, path, base: base.to_owned(), trusted: true })
        };
        let settings = settings.symlink_metadata().is_ok().then(|| settings.to_owned());
        Ok(Self {
            rules: settings.into_iter().chain(files_in(folder, "cedar")?).map(source).collect::<Result<_, _>>()?,
            tools: files_in(&folder.join("tools"), "toml")?.into_iter().map(source).collect::<Result<_, _>>()?,
        })
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Source> {
        self.rules.iter().chain(&self.tools)
    }

    pub(crate) fn set_trusted(&mut self, is_trusted: bool) {
        self.rules.iter_mut().chain(&mut self.tools).for_each(|source| source.trusted = is_trusted);
    }

    pub(crate) fn and(mut self, later: Self) -> Self {
        self.rules.extend(later.rules);
        self.tools.extend(later.tools);
        self
    }

    /// A tool file can call anything harmless, so an untrusted one is left out.
    pub(crate) fn compile(&self, home: &Path) -> Result<(Policy, Catalog), PolicyError> {
        let (mut policy, mut catalog) = (Policy::new(&self.rules, home)?, Catalog::default());
        for source in &self.tools {
            match source.trusted {
                true => catalog.add(&source.text).map_err(|error| PolicyError::in_toml(source, &error))?,
                false => policy
                    .ignored
                    .push(format!("the tool file {}", source.path.file_name().unwrap_or_default().display())),
            }
        }
        Ok((policy, catalog))
    }

    fn trust_note(&self) -> String {
        let contents: String =
            self.all().map(|source| format!("{}\0{}\0", source.path.display(), source.text)).collect();
        format!("{TRUST_HEADER}\n{}\n", Digest::of_bytes(contents.as_bytes()))
    }

    /// Changes with their text and with their trust.
    pub(crate) fn fingerprint(&self) -> Digest {
        Digest::of_bytes(
            format!("{}{}", self.trust_note(), self.all().filter(|source| source.trusted).count()).as_bytes(),
        )
    }

    pub(crate) fn digest(&self) -> Digest {
        Digest::of_bytes(self.trust_note().as_bytes())
    }

    pub(crate) fn remember_trust(&self, root: &Path, folders: &Folders, is_trusted: bool) -> Result<(), EngineError> {
        let (file, note) = (trust_file(root, folders), if is_trusted { self.trust_note() } else { String::new() });
        std::fs::create_dir_all(file.parent().unwrap_or(&file))
            .and_then(|()| std::fs::write(&file, note))
            .map_err(EngineError::state(&file))
    }
}

fn trust_file(root: &Path, folders: &Folders) -> PathBuf {
    folders.state.join("trusted").join(Digest::of_bytes(root.as_os_str().as_encoded_bytes()).as_str())
}

/// Editors' hidden lock and backup files are passed over.
pub fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>, EngineError> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let listed = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(EngineError::read(folder))?;
    paths.retain(|path| {
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden && path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(extension))
    });
    paths.sort();
    Ok(paths)
}
