//! Where aforge keeps its state and its settings.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use aforge_inspect::real_path;
use etcetera::BaseStrategy;

use crate::EngineError;

/// The user's home and aforge's own folders. Each is a real path, with no symlink in it.
#[derive(Debug, Clone)]
pub struct Folders {
    /// The user's home folder.
    pub home: PathBuf,
    /// The folder that holds the vault, the keys and the snapshots.
    pub state: PathBuf,
    /// The folder that holds the user's own policy files.
    pub settings: PathBuf,
}

impl Folders {
    /// Finds the folders from `AFORGE_HOME`, or else by the XDG conventions.
    pub(crate) fn locate() -> Result<Self, EngineError> {
        let xdg = etcetera::choose_base_strategy().map_err(|_| EngineError::NoHome)?;
        let home = real_path(xdg.home_dir());
        if let Some(folder) = std::env::var_os("AFORGE_HOME")
            && !folder.is_empty()
        {
            let folder = PathBuf::from(folder);
            let absolute = std::path::absolute(&folder).map_err(EngineError::state(&folder))?;
            return Ok(Self::all_in(&absolute, &home));
        }
        let state = xdg.state_dir().unwrap_or_else(|| xdg.data_dir());
        Ok(Self {
            home,
            state: real_path(&state.join("aforge")),
            settings: real_path(&xdg.config_dir().join("aforge")),
        })
    }

    /// Keeps both the state and the settings in one folder.
    pub fn all_in(folder: &Path, home: &Path) -> Self {
        Self { home: real_path(home), state: real_path(folder), settings: real_path(folder) }
    }

    /// Returns the state folder, and the settings folder if that is a different one.
    pub(crate) fn own(&self) -> Vec<PathBuf> {
        let mut own = vec![self.state.clone(), self.settings.clone()];
        own.dedup();
        own
    }

    /// Makes the state and settings folders. Both must exist before a command runs, or it could make one itself.
    pub fn create(&self) -> Result<(), EngineError> {
        let create = |folder: &Path| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
        if !self.settings.is_dir() {
            // Where aforge may not make it, nor may a command.
            let _ = create(&self.settings);
        }
        if self.state.is_dir() {
            return Ok(());
        }
        create(&self.state).map_err(EngineError::state(&self.state))
    }
}
