//! The format of a tool file. `docs/tools.md` describes it for users.

use std::collections::BTreeMap;
use std::str::FromStr;

use aforge_core::{Catastrophe, EffectKind};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tool {
    pub names: String,
    #[serde(default)]
    pub takes_value: String,
    /// With any of these flags, the tool only says what it would do.
    #[serde(default)]
    pub dry_run: String,
    /// Flags that name the folder to work in.
    #[serde(default)]
    pub folder: String,
    /// Where the tool's outward effects land. The first that has a value counts.
    #[serde(default)]
    pub host: Vec<Selector>,
    /// The port, for a host that is named without one.
    #[serde(default)]
    pub port: Vec<Selector>,
    /// The database that the tool works in. `project` stands for those that the project's settings name.
    #[serde(default)]
    pub database: Vec<Selector>,
    /// The user as whom it logs in there.
    #[serde(default)]
    pub user: Vec<Selector>,
    /// What the tool needs whenever it reaches outward. It needs its caches to run code, too.
    #[serde(default)]
    pub uses: Vec<Step>,
    /// The paths in the home that the tool reads, and that hold no secret.
    #[serde(default)]
    pub readable: String,
    /// Its files of settings that may hold a token, each with the variable that names another such file.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    /// A project with one of these files at its root uses the tool, so any of its code may need the tool's caches.
    #[serde(default)]
    pub project_files: String,
    /// The folders that it writes in ordinary use and that the person's own copy trusts, each with the variable that names
    /// another such folder.
    #[serde(default)]
    pub redirects: BTreeMap<String, String>,
    pub rules: Vec<Rule>,
    pub examples: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    /// Narrows the rule to some of the tool's names.
    #[serde(default)]
    pub names: String,
    #[serde(default)]
    pub when: String,
    pub does: Vec<Step>,
    #[serde(default)]
    pub why: String,
    #[serde(default)]
    pub instead: String,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Step {
    pub verb: Verb,
    pub object: Option<Selector>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Verb {
    #[strum(disabled)]
    Effect(EffectKind),
    #[strum(disabled)]
    Void(Catastrophe),
    /// Reads a file without showing it.
    Look,
    /// Looks at a path's name or size, without reading it.
    Glance,
    /// Writes files somewhere under a folder.
    Fill,
    /// Deletes files somewhere under a folder.
    Empty,
    /// Installs for every project, into the folders that the object's package manager uses.
    Install,
    /// Makes a commit or a tag, which git may sign.
    Sign,
    /// Writes raw data to the object, which is a catastrophe if that is a disk.
    Format,
    /// Runs the command that begins at an operand.
    Exec,
    /// The same, in a container or on the tool's host.
    ExecRemote,
    /// The same, where the command is one of the project's own dependencies.
    ExecPackage,
    /// Runs a script named in `package.json`.
    Script,
    Shell,
    /// Runs SQL given as text, in a file, or on standard input if there is no object.
    Sql,
    SqlFile,
    /// Judges the call by the verbs among its words.
    Guess,
    /// What the call prints: a `name`, the project's `files`, or a `download`.
    Prints,
}

/// Picks words out of a call.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum Selector {
    /// `$1`, `$2..`, `$*`: counted after the operands that the rule matched.
    Operands {
        first: usize,
        only: bool,
    },
    /// `$last`
    Last,
    /// `-o|--output`: the values of these flags.
    Flags(String),
    /// `env:NAME`. In a step it comes from the caller's environment, never from the command, since rights follow it.
    Variable(String),
    Literal(String),
}

impl Tool {
    /// Says whether the tool works in the databases that the project's settings name.
    pub(super) fn migrates(&self) -> bool {
        matches!(self.database.as_slice(), [Selector::Literal(word)] if word == "project")
    }

    /// Yields the paths of the caches that the tool uses.
    pub(super) fn caches(&self) -> impl Iterator<Item = &str> {
        self.uses.iter().filter_map(|step| match (step.verb, &step.object) {
            (Verb::Effect(EffectKind::UseCache), Some(Selector::Literal(path))) => Some(path.as_str()),
            _ => None,
        })
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some(position) = text.strip_prefix('$') else {
            return Ok(match text.strip_prefix("env:") {
                Some(name) => Self::Variable(name.to_owned()),
                None if text.starts_with('-') => Self::Flags(text.replace('|', " ")),
                None => Self::Literal(text),
            });
        };
        match (position, position.trim_end_matches("..").parse::<usize>()) {
            ("*", _) => Ok(Self::Operands { first: 0, only: false }),
            ("last", _) => Ok(Self::Last),
            (_, Ok(number @ 1..)) => Ok(Self::Operands { first: number - 1, only: !position.ends_with("..") }),
            _ => Err(format!("`{text}` picks no operand; write $1, $2.., $* or $last")),
        }
    }
}

impl TryFrom<String> for Step {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (verb, object) =
            text.split_once(' ').map_or((text.as_str(), None), |(verb, object)| (verb, Some(object.trim())));
        if let ("void", Some(kind)) = (verb, object) {
            let catastrophe =
                kind.parse().map_err(|_| format!("`{kind}` is not a kind of catastrophe; see docs/tools.md"))?;
            return Ok(Self { verb: Verb::Void(catastrophe), object: None });
        }
        let known = EffectKind::from_str(verb).map(Verb::Effect).or_else(|_| verb.parse());
        let verb = known.map_err(|_| {
            format!("`{verb}` is not an effect; use one such as read, edit, delete, fetch, change or destroy")
        })?;
        Ok(Self { verb, object: object.map(|object| object.to_owned().try_into()).transpose()? })
    }
}
