//! What a script leaves behind in its shell, for callers whose next command should start from there.

use std::path::{Path, PathBuf};

use crate::text::is_known;
use crate::walk::Walk;
use crate::{Catalog, HostEnv};

pub struct FinalShellState {
    /// `None` if that is not known until the script runs.
    pub folder: Option<PathBuf>,
    pub variables: Vec<LeftVariable>,
}

pub struct LeftVariable {
    pub name: String,
    /// Empty if it was unset, and `None` if it is not known until the script runs.
    pub values: Option<Vec<String>>,
    pub exported: bool,
}

pub fn final_shell_state(script: &str, cwd: &Path, host_env: &HostEnv, tools: &Catalog) -> FinalShellState {
    let mut walk = Walk::new(host_env, tools, &cwd.to_string_lossy(), script);
    walk.script(script, None);
    // Where a folder did not exist beforehand, the first candidate is the one for a `cd` that succeeded.
    let folder = walk.scope.folders.first().filter(|folder| is_known(folder)).map(PathBuf::from);
    let variables = walk.scope.variables.iter().map(|(name, variable)| LeftVariable {
        name: name.clone(),
        values: variable.values.iter().all(|value| is_known(value)).then(|| variable.values.to_vec()),
        exported: variable.exported,
    });
    FinalShellState { folder, variables: variables.collect() }
}
