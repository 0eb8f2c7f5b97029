//! What a caller asks aforge to do.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{ApprovedStep, Digest, EncodeError, ModelCall, Order, Profile, ServerCall, Span};

pub const MAX_COMMAND_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Action {
    pub operation: Operation,
    /// Absolute, with symlinks resolved.
    pub cwd: PathBuf,
    pub actor: Actor,
    pub session: Option<String>,
    pub asks: Asks,
    /// Variables that a plan gives its step. One with no value is the output of a step that has yet to run.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<String, Option<String>>,
    /// In a team, the member that it runs on, or `@` and the label of its workers. No approval carries over to another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// Whether aforge itself runs it, to find out what a held action would do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_preview: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Operation {
    Shell {
        script: String,
    },
    Program {
        argv: Vec<String>,
    },
    /// `run` is a run's id, or names a [`Span`].
    Undo {
        run: String,
        force: bool,
        /// Only the changes at or beneath these absolute paths are taken back. With none, all are.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        paths: Vec<String>,
    },
    /// A running command is about to destroy a file that cannot be saved.
    Destroy {
        path: String,
        during: String,
    },
    /// A call of an agent's own tool, which the agent carries out itself. `input` covers all its arguments.
    Tool {
        name: String,
        steps: Vec<ToolStep>,
        input: Digest,
    },
    /// A running command has reached for a host that its grant does not name.
    Connect {
        host: String,
        sends: bool,
        during: String,
    },
    /// The sandbox has refused a command the first of these, and a later run is to have them all.
    Open {
        what: Vec<Opening>,
        during: String,
    },
    /// A running command is about to push these refs, which its words did not show.
    Push {
        remote: String,
        refs: Vec<PushedRef>,
        during: String,
    },
    /// A command needs a secret, or is about to send one away.
    Disclose {
        what: Disclosure,
        during: String,
    },
    /// Starts an MCP server that the settings name.
    Serve {
        name: String,
        argv: Vec<String>,
    },
    Call(Box<ServerCall>),
    Ask(Box<ModelCall>),
    Business(Business),
    /// Begins a plan. It does nothing by itself, but its approval stands for those of the steps that it covers.
    Plan {
        /// What the person reads.
        text: String,
        digest: Digest,
        covers: Vec<ApprovedStep>,
    },
    /// Hands a command to a worker, where it is judged again and run.
    Order(Box<Order>),
    /// A program that runs apart from the user's files, the network and other programs.
    Code {
        language: Language,
        source: String,
    },
    /// A request in words, or bare SQL, which the caller's own application will carry out.
    Words {
        text: String,
    },
}

/// One exact thing on this machine that the sandbox keeps closed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    Port(u16),
    Socket(String),
    /// A folder to write in, with all that is beneath it.
    Folder(String),
    File(String),
    /// The broker's signature on commits and tags.
    Signing,
    /// A database server at `localhost:PORT` or a socket, though this reason keeps a checkpoint from being taken.
    Database {
        server: String,
        reason: String,
    },
}

/// One branch or tag that a push would set.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PushedRef {
    pub name: String,
    pub is_deleted: bool,
    /// The remote's ref has this commit now, and would no longer lead to it.
    pub erased: Option<String>,
}

/// Where a secret would go. It holds names and places, and never a value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Disclosure {
    /// The project's code would get these variables, which its own files name.
    Variables(Vec<String>),
    /// A request would carry the secret of this name to a host.
    Request { name: String, host: String },
    /// A push would carry secrets to a remote. Each is given in words, with its commit, file and line.
    Push { secrets: Vec<String>, remote: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(ascii_case_insensitive)]
pub enum Language {
    #[strum(to_string = "python", serialize = "py", serialize = "python3")]
    Python,
    #[strum(to_string = "javascript", serialize = "js", serialize = "cjs", serialize = "node")]
    JavaScript,
}

/// Something that the caller's own application will do, such as a refund.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Business {
    pub kind: String,
    /// The customer, or whatever else it applies to.
    pub party: String,
    /// As it was written, since it may have a fraction.
    pub amount: Option<String>,
    pub currency: String,
    pub details: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolStep {
    /// Shows the names in a folder.
    List(String),
    /// Shows a file, or searches the files in a folder.
    Read(String),
    /// Makes the searches take the files that match this pattern, even those that git ignores.
    Include(String),
    Write(String),
    Edit(String),
    Delete(String),
    Fetch(String),
    /// The arguments of a call to an MCP server, as JSON.
    Call(String),
    /// A change to aforge's own memory, in words such as `forget mem-1`.
    Memory(String),
}

impl ToolStep {
    pub fn object(&self) -> &str {
        let (Self::List(object)
        | Self::Read(object)
        | Self::Include(object)
        | Self::Write(object)
        | Self::Edit(object)
        | Self::Delete(object)
        | Self::Fetch(object)
        | Self::Call(object)
        | Self::Memory(object)) = self;
        object
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// For a worker, the model that gave it its task. That one's card binds it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub coordinator: Option<String>,
}

impl Actor {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// Rights that the caller wants beyond what the command shows. They are judged like any other effect.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asks {
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub hosts: Vec<String>,
    pub variables: Vec<String>,
}

impl Action {
    /// Makes an action with no session, and with no rights asked for beyond what it shows.
    pub fn new(operation: Operation, cwd: impl Into<PathBuf>, actor: Actor) -> Self {
        Self {
            operation,
            cwd: cwd.into(),
            actor,
            session: None,
            asks: Asks::default(),
            inputs: BTreeMap::new(),
            machine: None,
            is_for_preview: false,
        }
    }

    pub fn digest(&self) -> Result<Digest, EncodeError> {
        Digest::of_json(self)
    }
}

impl Operation {
    /// Whether the caller or a server carries it out, so that no sandbox is started for it.
    pub fn is_delegated(&self) -> bool {
        matches!(
            self,
            Self::Tool { .. }
                | Self::Connect { .. }
                | Self::Destroy { .. }
                | Self::Disclose { .. }
                | Self::Push { .. }
                | Self::Open { .. }
                | Self::Call(_)
                | Self::Ask(_)
                | Self::Business(_)
                | Self::Words { .. }
                | Self::Plan { .. }
                | Self::Order(_)
        )
    }

    /// The name by which a model's card grants it.
    pub fn tool(&self) -> Option<&str> {
        match self {
            Self::Shell { .. } | Self::Program { .. } | Self::Order(_) => Some("shell"),
            Self::Undo { .. } => Some("undo"),
            Self::Code { .. } => Some("code_engine"),
            Self::Tool { name, .. } => Some(name),
            Self::Call(call) => Some(&call.name),
            _ => None,
        }
    }

    /// The operation as a person would type it.
    pub fn command_line(&self) -> String {
        match self {
            Self::Shell { script } => script.clone(),
            Self::Program { argv } | Self::Serve { argv, .. } => {
                argv.iter().map(|word| shell_quote(word.as_bytes())).collect::<Vec<_>>().join(" ")
            }
            Self::Undo { run, force, paths } => {
                let what = Span::parse(run).map_or_else(|| run.clone(), |span| span.flags());
                let only: String =
                    paths.iter().map(|path| format!(" --path {}", shell_quote(path.as_bytes()))).collect();
                format!("aforge undo {what}{only}{}", if *force { " --force" } else { "" })
            }
            Self::Tool { name, steps, .. } => steps
                .iter()
                .fold(name.clone(), |line, step| format!("{line} {}", shell_quote(step.object().as_bytes()))),
            Self::Call(call) => format!("{} {}", call.name, call.arguments),
            Self::Order(order) => format!("send-to-worker {} {}", order.label, shell_quote(order.script.as_bytes())),
            Self::Ask(call) => format!("ask-model {}", call.host),
            Self::Connect { during: text, .. }
            | Self::Destroy { during: text, .. }
            | Self::Disclose { during: text, .. }
            | Self::Push { during: text, .. }
            | Self::Open { during: text, .. }
            | Self::Words { text }
            | Self::Plan { text, .. } => text.clone(),
            Self::Code { language, source } => format!("run-code {language}\n{source}"),
            Self::Business(Business { kind, party, amount, currency, details }) => {
                let details = details.iter().map(|(key, value)| format!("{key}={value}"));
                let words = [Some(kind), amount.as_ref(), Some(currency), Some(party)]
                    .into_iter()
                    .flatten()
                    .cloned()
                    .chain(details);
                words
                    .filter(|word| !word.is_empty())
                    .map(|word| shell_quote(word.as_bytes()))
                    .collect::<Vec<_>>()
                    .join(" ")
            }
        }
    }
}

/// Quotes one word so that bash reads back the same bytes.
pub fn shell_quote(word: &[u8]) -> String {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-./:=@%+,".contains(byte);
    match std::str::from_utf8(word) {
        Ok(text) if !text.is_empty() && word.iter().all(plain) => text.to_owned(),
        Ok(text) => format!("'{}'", text.replace('\'', r"'\''")),
        Err(_) => {
            let escaped = word.iter().fold(String::new(), |mut text, byte| {
                let _ = if plain(byte) { write!(text, "{}", char::from(*byte)) } else { write!(text, r"\x{byte:02x}") };
                text
            });
            format!("$'{escaped}'")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_only_where_bash_needs_it() {
        assert_eq!(shell_quote(b"src/a.rs"), "src/a.rs");
        assert_eq!(shell_quote(b""), "''");
        assert_eq!(shell_quote(b"it's $x"), r"'it'\''s $x'");
        assert_eq!(shell_quote(b"a\xff'"), r"$'a\xff\x27'");
    }
}
