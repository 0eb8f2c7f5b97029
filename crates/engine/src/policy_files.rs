//! Finds the user's and the project's policy files, and remembers which projects the person trusts.

use std::path::{Path, PathBuf};

use aforge_core::Digest;
use aforge_inspect::Catalog;
use aforge_judge::{Policy, PolicyError, Source};

use crate::{EngineError, Folders, read_text};

const SETTINGS_FILE: &str = "aforge.toml";
const TRUST_HEADER: &str = "aforge trust v1";

/// The text of some policy files, before they are compiled.
#[derive(Default, Clone)]
pub(crate) struct PolicyFiles {
    /// The aforge.toml and Cedar files.
    pub rules: Vec<Source>,
    /// The files that describe programs.
    pub tools: Vec<Source>,
}

impl PolicyFiles {
    /// Reads the user's own files. Their relative paths start at the project, so that one line can hide the same folder
    /// in every project.
    pub(crate) fn of_user(folders: &Folders, project: Option<&Path>) -> Result<Self, EngineError> {
        Self::read(&folders.settings.join(SETTINGS_FILE), &folders.settings, project.unwrap_or(&folders.home))
    }

    /// Reads a project's files. They are trusted only while all of them are exactly as the person last saw them.
    pub(crate) fn of_project(root: &Path, folders: &Folders) -> Result<Self, EngineError> {
        let mut files = Self::read(&root.join(SETTINGS_FILE), &root.join(".aforge"), root)?;
        let is_trusted = files.all().next().is_some()
            && std::fs::read_to_string(trust_file(root, folders)).is_ok_and(|note| note == files.trust_note());
        files.set_trusted(is_trusted);
        Ok(files)
    }

    /// Reads the rules that the project had before a checkout changed them. They go on tightening, and never loosen.
    pub(crate) fn superseded(root: &Path, folders: &Folders) -> Result<Self, EngineError> {
        let folder = superseded_folder(root, folders);
        let mut files = Self::default();
        for path in [files_in(&folder, "toml")?, files_in(&folder, "cedar")?].concat() {
            files.rules.push(Source { text: read_text(&path)?, path, base: root.to_owned(), trusted: false });
        }
        Ok(files)
    }

    /// Keeps the rules in `text`, which the file at `path` held before a checkout, in force until the person next says
    /// whether they trust the project. Returns whether that file is one with rules.
    pub(crate) fn keep_in_force(root: &Path, folders: &Folders, path: &Path, text: &[u8]) -> Result<bool, EngineError> {
        let is_cedar = path.parent() == Some(&root.join(".aforge"))
            && path.extension().is_some_and(|it| it.eq_ignore_ascii_case("cedar"));
        if !is_cedar && path != root.join(SETTINGS_FILE) {
            return Ok(false);
        }
        let folder = superseded_folder(root, folders);
        let file = folder.join(Digest::of_bytes(text).as_str()).with_extension(if is_cedar { "cedar" } else { "toml" });
        std::fs::create_dir_all(&folder)
            .and_then(|()| std::fs::write(&file, text))
            .map_err(EngineError::state(&file))?;
        Ok(true)
    }

    fn read(settings: &Path, folder: &Path, base: &Path) -> Result<Self, EngineError> {
        let source = |path: PathBuf| {
            Ok::<_, EngineError>(Source { text: read_text(&path)?, path, base: base.to_owned(), trusted: true })
        };
        let mut rule_paths = Vec::new();
        if settings.symlink_metadata().is_ok() {
            rule_paths.push(settings.to_owned());
        }
        rule_paths.extend(files_in(folder, "cedar")?);

        let mut files = Self::default();
        for path in rule_paths {
            files.rules.push(source(path)?);
        }
        for path in files_in(&folder.join("tools"), "toml")? {
            files.tools.push(source(path)?);
        }
        Ok(files)
    }

    /// Returns the rule files and then the tool files.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Source> {
        self.rules.iter().chain(&self.tools)
    }

    /// Marks every file as trusted or untrusted, in memory only.
    pub(crate) fn set_trusted(&mut self, is_trusted: bool) {
        for source in self.rules.iter_mut().chain(&mut self.tools) {
            source.trusted = is_trusted;
        }
    }

    /// Returns these files followed by `later`.
    pub(crate) fn and(mut self, later: Self) -> Self {
        self.rules.extend(later.rules);
        self.tools.extend(later.tools);
        self
    }

    /// Builds the policy and the tool catalog. A tool file can call anything harmless, so an untrusted one is left out.
    pub(crate) fn compile(&self, home: &Path) -> Result<(Policy, Catalog), PolicyError> {
        let mut policy = Policy::new(&self.rules, home)?;
        let mut catalog = Catalog::default();
        for source in &self.tools {
            if !source.trusted {
                let name = source.path.file_name().unwrap_or_default();
                policy.ignored.push(format!("the tool file {}", name.display()));
                continue;
            }
            catalog.add(&source.text).map_err(|error| PolicyError::in_toml(source, &error))?;
        }
        Ok((policy, catalog))
    }

    fn trust_note(&self) -> String {
        let contents: String =
            self.all().map(|source| format!("{}\0{}\0", source.path.display(), source.text)).collect();
        format!("{TRUST_HEADER}\n{}\n", Digest::of_bytes(contents.as_bytes()))
    }

    /// Returns a digest that changes when the files' text changes, and when their trust does.
    pub(crate) fn fingerprint(&self) -> Digest {
        let trusted = self.all().filter(|source| source.trusted).count();
        Digest::of_bytes(format!("{}{trusted}", self.trust_note()).as_bytes())
    }

    /// Returns the digest of the files' paths and text, for the receipt that records their trust.
    pub(crate) fn digest(&self) -> Digest {
        Digest::of_bytes(self.trust_note().as_bytes())
    }

    /// Stores that the person trusts these files as they stand for the project at `root`, or that they trust none.
    pub(crate) fn remember_trust(&self, root: &Path, folders: &Folders, is_trusted: bool) -> Result<(), EngineError> {
        let file = trust_file(root, folders);
        let note = if is_trusted { self.trust_note() } else { String::new() };
        std::fs::create_dir_all(file.parent().unwrap_or(&file)).map_err(EngineError::state(&file))?;
        std::fs::write(&file, note).map_err(EngineError::state(&file))?;
        let superseded = superseded_folder(root, folders);
        if superseded.exists() {
            std::fs::remove_dir_all(&superseded).map_err(EngineError::state(&superseded))?;
        }
        Ok(())
    }
}

fn superseded_folder(root: &Path, folders: &Folders) -> PathBuf {
    trust_file(root, folders).with_extension("superseded")
}

fn trust_file(root: &Path, folders: &Folders) -> PathBuf {
    folders.state.join("trusted").join(Digest::of_bytes(root.as_os_str().as_encoded_bytes()).as_str())
}

/// Lists a folder's files that have the extension, in order. Hidden files, such as editors' locks and backups, are left
/// out.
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
