//! `aforge build`: the project's own build, and then the digests of what it made.

use std::path::Path;

use aforge_engine::read_text;
use serde_json::Value;
use strum::{Display, EnumString};

use super::{Chain, quoted};
use crate::manifest::{Report, Step};
use crate::{Plan, PlanError};

/// A project of several kinds is taken for the first.
const MARKS: [(Kind, &[&str]); 5] = [
    (Kind::Cargo, &["Cargo.toml"]),
    (Kind::Npm, &["package.json"]),
    (Kind::Pip, &["pyproject.toml", "setup.py"]),
    (Kind::Make, &["GNUmakefile", "makefile", "Makefile"]),
    (Kind::Docker, &["Dockerfile"]),
];
const SOURCE: &str = "git describe --always --abbrev=40 --dirty --exclude '*' 2> /dev/null";
const HASH_ALL: &str = "-exec sha256sum {} +";
/// Only a file that was made or written after the first step began is an artifact. A new mode or name is not enough.
const HASH: &str = r#"-newerct "@$OUT_START" -exec stat --printf '%.9W\0%.9Y\0%n\0' {} + |
while read -rd '' made && read -rd '' written && LC_ALL=C IFS= read -rd '' file; do
if [[ $made > $OUT_START || $written > $OUT_START ]]; then printf '%s\0' "$file"; fi; done |
xargs -0r sha256sum"#;
const HASH_CLAIMED: &str = r#"-newerct "@$OUT_START" -exec sha256sum {} +"#;
/// Cargo leaves an artifact that is up to date as it is. This renews the change time of each that it answers for.
const CLAIM_FOR_CARGO: &str =
    r#"--message-format json | grep -oP '(?<=")[^"]*/release/[^"/]+(?=")' | xargs -rd '\n' chmod u+r"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Kind {
    Cargo,
    Npm,
    Pip,
    Make,
    Docker,
}

impl Kind {
    pub fn of(folder: &Path) -> Option<Self> {
        MARKS.into_iter().find(|(_, files)| files.iter().any(|file| folder.join(file).is_file())).map(|(kind, _)| kind)
    }
}

/// `artifacts` are files or folders, in place of those that the kind usually makes.
pub fn build_plan(folder: &Path, kind: Option<Kind>, artifacts: &[String]) -> Result<Plan, PlanError> {
    let unknown = "there is no Cargo.toml, package.json, pyproject.toml, setup.py, Makefile or Dockerfile here; go to the project's folder";
    let (mut chain, kind) =
        (Chain::default(), kind.or(Kind::of(folder)).ok_or(PlanError::Invalid(unknown.to_owned()))?);
    add_build(&mut chain, folder, kind, Subjects::Written(artifacts));
    chain.named(&format!("build ({kind})"))
}

pub(super) fn local_image(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    ["aforge-build"].into_iter().chain(words).collect::<Vec<_>>().join("-")
}

/// The files or folders that a build's provenance covers. With none named, it covers what the kind usually makes.
#[derive(Clone, Copy)]
pub(super) enum Subjects<'a> {
    /// Only what the build wrote there counts.
    Written(&'a [String]),
    /// All that is there counts, since a release ships it.
    Shipped(&'a [String]),
}

pub(super) fn add_build(chain: &mut Chain, folder: &Path, kind: Kind, subjects: Subjects<'_>) {
    let (artifacts, hash) = match subjects {
        Subjects::Written(artifacts) => (artifacts, if kind == Kind::Cargo { HASH_CLAIMED } else { HASH }),
        Subjects::Shipped(artifacts) => (artifacts, HASH_ALL),
    };
    let has = |file: &str| folder.join(file).is_file();
    if kind != Kind::Docker || !artifacts.is_empty() {
        chain.then(Step::new("start", "date +%s.%N"));
    }
    let cargo = format!("cargo build --release{}", if has("Cargo.lock") { " --locked" } else { "" });
    let (build, usual) = match kind {
        Kind::Cargo => (
            format!("{cargo} && {cargo} --quiet {CLAIM_FOR_CARGO}"),
            format!(
                r#"find "${{CARGO_TARGET_DIR:-target}}/release" -maxdepth 1 -type f ! -name '.*' ! -name '*.d' {HASH_CLAIMED}"#
            ),
        ),
        Kind::Npm => {
            chain.then(Step::new("install", if has("package-lock.json") { "npm ci" } else { "npm install" }));
            match has_build_script(folder) {
                true => {
                    ("npm run build".to_owned(), format!("find dist build out .next 2> /dev/null -type f {HASH}; true"))
                }
                false => ("npm pack".to_owned(), format!("find . -maxdepth 1 -name '*.tgz' {HASH}")),
            }
        }
        Kind::Pip => {
            ("python3 -m pip wheel --no-deps --wheel-dir dist .".to_owned(), format!("find dist -name '*.whl' {HASH}"))
        }
        // A Makefile does not say what it makes, so all is made afresh, and what is new is the artifacts.
        Kind::Make => (
            "make --always-make --old-file=Makefile".to_owned(),
            format!("find . -name .git -prune -o -type f ! -name '*.[od]' {HASH}"),
        ),
        Kind::Docker => {
            let image = local_image(folder);
            (
                format!("docker build --tag {image} ."),
                format!("docker image inspect --format '{{{{.Id}}}}  {image}' {image}"),
            )
        }
    };
    let named: Vec<String> =
        artifacts.iter().map(|path| quoted(&Path::new(".").join(path).to_string_lossy())).collect();
    let digests = if named.is_empty() { usual } else { format!("find {} -type f {hash}", named.join(" ")) };
    chain.then(Step::new("build", &build));
    chain.then(Step { prints: Some(Report::Digests), ..Step::new("provenance", &format!("{SOURCE}; {digests}")) });
}

/// If the file cannot be read, npm says why.
fn has_build_script(folder: &Path) -> bool {
    let package =
        read_text(&folder.join("package.json")).ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
    package.is_some_and(|package| package.pointer("/scripts/build").is_some())
}
