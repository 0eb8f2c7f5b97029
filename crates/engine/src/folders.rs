//! Where aforge keeps its state and its settings.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use aforge_inspect::real_path;
use etcetera::BaseStrategy;

use crate::EngineError;

/// All are real paths.
#[derive(Debug, Clone)]
pub struct Folders {
    pub home: PathBuf,
    pub state: PathBuf,
    pub settings: PathBuf,
}

impl Folders {
    pub(crate) fn locate() -> Result<Self, EngineError> {
        let xdg = etcetera::choose_base_strategy().map_err(|_| EngineError::NoHome)?;
        let (home, state) = (real_path(xdg.home_dir()), xdg.state_dir().unwrap_or_else(|| xdg.data_dir()));
        match std::env::var_os("AFORGE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from) {
            Some(folder) => {
                Ok(Self::all_in(&std::path::absolute(&folder).map_err(EngineError::state(&folder))?, &home))
            }
            None => Ok(Self {
                home,
                state: real_path(&state.join("aforge")),
                settings: real_path(&xdg.config_dir().join("aforge")),
            }),
        }
    }

    pub fn all_in(folder: &Path, home: &Path) -> Self {
        Self { home: real_path(home), state: real_path(folder), settings: real_path(folder) }
    }

    pub(crate) fn own(&self) -> Vec<PathBuf> {
        let mut own = vec![self.state.clone(), self.settings.clone()];
        own.dedup();
        own
    }

    /// Both must exist before a command runs, or it could make one of them itself.
    pub fn create(&self) -> Result<(), EngineError> {
        let create = |folder: &Path| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
        if !self.settings.is_dir() {
            // Where aforge may not make it, nor may a command.
            let _ = create(&self.settings);
        }
        if self.state.is_dir() { Ok(()) } else { create(&self.state).map_err(EngineError::state(&self.state)) }
    }
}
