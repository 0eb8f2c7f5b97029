//! A project to inspect commands in. Nothing is ever run there.

use std::path::PathBuf;

use aforge_core::{Action, Actor, Operation};
use aforge_inspect::{Catalog, HostEnv, inspect};
use tempfile::TempDir;

pub struct Sample {
    home: TempDir,
    pub project: PathBuf,
    pub tools: Catalog,
}

thread_local! {
    static SAMPLE: Sample = {
        let home = TempDir::with_prefix("aforge-fuzz-").unwrap();
        let project = home.path().join("project");
        for file in [".git/HEAD", "src/main.py", "build/app.js", ".env"].map(|name| project.join(name)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "ref: refs/heads/main\n").unwrap();
        }
        Sample { home, project, tools: Catalog::default() }
    };
}

pub fn with(work: impl FnOnce(&Sample)) {
    SAMPLE.with(work);
}

impl Sample {
    pub fn host_env(&self) -> HostEnv {
        HostEnv::survey(&self.project, self.home.path(), &[], Default::default())
    }

    #[allow(dead_code, reason = "not every target inspects a script")]
    pub fn inspect(&self, script: &str, host_env: &HostEnv, tools: &Catalog) {
        self.inspect_as(Operation::Shell { script: script.to_owned() }, host_env, tools);
    }

    pub fn inspect_as(&self, operation: Operation, host_env: &HostEnv, tools: &Catalog) {
        inspect(&Action::new(operation, &self.project, Actor::named("fuzz")), host_env, tools);
    }
}
