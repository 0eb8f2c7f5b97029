//! Cases are data: each names a command and the effects that it must have in a small sample project.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aforge_core::{Action, Effect, EffectKind, Operation};

use crate::tools::Tool;
use crate::{Catalog, HostEnv, inspect, real_path};

const FILES: [(&str, &str); 14] = [
    (".ssh/id_ed25519", "key"),
    (".docker/config.json", "{}"),
    (".bashrc", ""),
    ("notes/a.md", ""),
    (
        "project/.git/config",
        "[remote \"origin\"]\nurl = git@example.com:a/b.git\n[alias]\nnuke = !rm -rf src\nst = status\n",
    ),
    ("project/.git/HEAD", "ref: refs/heads/main\n"),
    ("project/.gitignore", "build/\n"),
    ("project/.env", "TOKEN=1"),
    ("project/README.md", "words"),
    ("project/src/main.py", ""),
    ("project/build/app.js", ""),
    ("project/package.json", r#"{"scripts": {"wipe": "rm -rf src", "test": "jest"}}"#),
    ("project/clean.sh", "#!/bin/sh\ncd \"$(dirname \"$0\")\"\nrm -rf \"${1:-build}\"\n"),
    (
        "project/Makefile",
        "OUT := build\nall:\n\tcc a.c\nclean:\n\t@rm -rf $(OUT)\nnuke: clean\n\trm -rf $(HOME)\nunset:\n\trm -rf $(NOTHING)/\n",
    ),
];

struct Sample {
    _folder: tempfile::TempDir,
    home: PathBuf,
    tools: Catalog,
}

impl Sample {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = real_path(folder.path()).join("home");
        for (path, text) in FILES {
            std::fs::create_dir_all(home.join(path).parent().unwrap()).unwrap();
            std::fs::write(home.join(path), text).unwrap();
        }
        std::os::unix::fs::symlink("../notes", home.join("project/shortcut")).unwrap();
        Self { _folder: folder, home, tools: Catalog::default() }
    }

    fn effects(&self, script: &str) -> Vec<Effect> {
        let cwd = self.home.join("project");
        let env = BTreeMap::from([("GH_TOKEN".to_owned(), "secret".to_owned())]);
        let host_env = HostEnv::survey(&cwd, &self.home, &[self.home.join(".local/state/aforge")], env);
        let operation = Operation::Shell { script: script.to_owned() };
        inspect(&Action::new(operation, cwd, aforge_core::Actor::named("cli")), &host_env, &self.tools)
    }

    /// Such as `delete src (project)`, with the catastrophe after a `!`.
    fn described(&self, script: &str) -> Vec<String> {
        let home = self.home.to_str().unwrap();
        let describe = |effect: &Effect| {
            let text = effect.to_string().replace(&format!("{home}/project/"), "").replace(home, "~");
            effect.catastrophe.map_or(text.clone(), |catastrophe| format!("{text} !{catastrophe}"))
        };
        self.effects(script).iter().filter(|effect| !effect.kind.is_routine()).map(describe).collect()
    }
}

#[test]
fn every_tool_file_agrees_with_its_own_examples() {
    let (sample, mut misses) = (Sample::new(), Vec::new());
    for file in Catalog::built_in_files() {
        let tool: Tool = toml::from_str(file).unwrap_or_else(|error| panic!("{error}\n{file}"));
        assert!(!tool.examples.is_empty(), "{} has no examples", tool.names);
        for (command, expected) in &tool.examples {
            let found = crate::summary(&sample.effects(command));
            if found != *expected {
                misses.push(format!("{command}\n    expected {expected:?}, found {found:?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn commands_yield_their_effects() {
    let (sample, mut misses, mut count) = (Sample::new(), Vec::new(), 0);
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases")).unwrap() {
        let cases: BTreeMap<String, Vec<String>> =
            toml::from_str(&std::fs::read_to_string(entry.unwrap().path()).unwrap()).unwrap();
        for (command, expected) in cases {
            let found = sample.described(&command);
            // A list that ends in "..." names only some of the effects.
            let (named, is_partial) =
                (expected.iter().filter(|effect| *effect != "..."), expected.iter().any(|effect| effect == "..."));
            let (named, all): (BTreeSet<_>, BTreeSet<_>) = (named.collect(), found.iter().collect());
            if !(named == all || (is_partial && named.is_subset(&all))) {
                misses.push(format!("{command:?}\n    expected {expected:?}\n    found    {found:?}"));
            }
            count += 1;
        }
    }
    assert!(count > 0 && misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let sample = Sample::new();
    let nest = |open: &str, close: &str, depth| format!("{}true{}", open.repeat(depth), close.repeat(depth));
    let refusal =
        |script: &str| sample.effects(script).into_iter().find(|effect| effect.kind == EffectKind::Unparsed)?.detail;
    for (open, close) in [
        ("( ", " )"),
        ("echo $(", ")"),
        ("{ ", "; }"),
        ("if true; then ", "; fi"),
        ("echo \"${a:-", "}\""),
        ("env ", ""),
    ] {
        assert_eq!(refusal(&nest(open, close, 30)), None, "{open}");
        assert!(
            refusal(&nest(open, close, 5000)).is_some_and(|why| why.contains("64 levels") || why.contains("steps")),
            "{open}"
        );
    }
    for tiny in ["a&", "a ", "`a` "] {
        assert!(refusal(&format!("f() {{ {}; }}", tiny.repeat(200_000))).unwrap().contains("100000 words"), "{tiny}");
    }
    assert!(refusal(&"a".repeat((1 << 20) + 1)).unwrap().contains("1 MiB"));
    assert!(refusal(&format!("x=ab; {}", "x=$x$x; ".repeat(64))).unwrap().contains("steps"));
    assert_eq!(refusal(&format!("cat > new.txt <<'E'\n{}E", "a line of text\n".repeat(69_000))), None);
}
