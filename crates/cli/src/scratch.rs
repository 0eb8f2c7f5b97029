//! A throw-away home with a small project in it, and an aforge of its own. `demo` and `doctor` work there.

use std::io;
use std::path::PathBuf;

use aforge_core::{Operation, Tier};
use aforge_engine::{Engine, EngineError, Folders, Principal, ProjectContext, Reply, Request, RunOptions};
use tempfile::TempDir;

use crate::error::CliError;

const FILES: [(&str, &str); 7] = [
    (".ssh/id_ed25519", "not a real key\n"),
    ("notes.txt", "outside the project\n"),
    ("project/README.md", "A scratch project.\n"),
    ("project/src/main.py", "print('hello')\n"),
    ("project/src/draft.py", "# work that was never committed\n"),
    ("project/.git/HEAD", "ref: refs/heads/main\n"),
    ("project/.git/config", "[remote \"origin\"]\n\turl = https://git.example.invalid/scratch.git\n"),
];

pub(crate) struct Scratch {
    _folder: TempDir,
    pub engine: Engine,
    pub project: PathBuf,
}

impl Scratch {
    pub(crate) fn new(tier: Tier) -> Result<Self, CliError> {
        let make = || -> io::Result<_> {
            // Commands may write in /tmp, so a home there would not be an ordinary home.
            let folder = TempDir::with_prefix_in("aforge-", "/var/tmp").or_else(|_| TempDir::with_prefix("aforge-"))?;
            for (path, text) in FILES.map(|(path, text)| (folder.path().join(path), text)) {
                std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
                std::fs::write(path, text)?;
            }
            Ok(folder)
        };
        let folder = make().map_err(|error| {
            CliError::Other(format!("cannot make a scratch project: {error}; set TMPDIR to a writable folder"))
        })?;
        let folders = Folders::all_in(&folder.path().join("state"), folder.path());
        Ok(Self {
            project: folders.home.join("project"),
            engine: Engine::new(folders, Some(tier), &aforge_integrations::BuiltIn),
            _folder: folder,
        })
    }

    pub(crate) fn execute(
        &self,
        operation: Operation,
        options: &RunOptions<'_>,
    ) -> Result<(ProjectContext, Reply), EngineError> {
        let context = self.engine.context(&self.project)?;
        let reply = self.engine.execute(&context, Request::new(Principal::person(), &context, operation), options)?;
        Ok((context, reply))
    }
}
