//! The arguments that describe a command to judge, and the action that they make.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use aforge_core::{Actor, Asks, Operation, Order, shell_quote};
use aforge_engine::{PERSON, Principal, ProjectContext, Request};
use clap::{ArgGroup, Args};

use super::common::{Folder, seconds};
use crate::error::CliError;

#[derive(Args)]
pub(crate) struct Proposed {
    #[command(flatten)]
    pub folder: Folder,
    /// A command for bash
    #[arg(short = 'c', value_name = "SHELL", group = "what", allow_hyphen_values = true)]
    pub script: Option<String>,
    /// A program and its arguments, with no shell
    #[arg(value_name = "PROGRAM", group = "what", trailing_var_arg = true)]
    pub argv: Vec<OsString>,
    #[command(flatten)]
    asked: Asked,
    /// Who is asking, for the receipt. An agent's name also brings in that agent's own rules
    #[arg(long, value_name = "NAME", default_value = PERSON)]
    pub actor: String,
    /// The model that proposed the command, which must be listed in aforge.toml
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The caller's session, for the receipt
    #[arg(long, value_name = "ID")]
    session: Option<String>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true))]
pub(crate) struct Run {
    #[command(flatten)]
    pub proposed: Proposed,
    /// If the command is held, wait this long for a person
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    pub wait: Option<Duration>,
    /// Stop the command after this long
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Run it on a worker with this label, in that worker's folder and with no input
    #[arg(long, value_name = "LABEL", value_parser = Order::label)]
    pub on: Option<String>,
    /// Say what would be decided, as `check` does
    #[arg(long)]
    pub dry_run: bool,
    /// Say so if the agent's hook must be installed again
    #[arg(long, hide = true)]
    pub check_hook: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true))]
pub(crate) struct Check {
    #[command(flatten)]
    pub proposed: Proposed,
    /// Decide as if no sandbox and no snapshot will surround the command
    #[arg(long)]
    pub uncontained: bool,
    /// Answer with one JSON object
    #[arg(long)]
    pub json: bool,
    /// Answer each line {"id": …, "command": …} of a file, or of - for standard input
    #[arg(long, value_name = "FILE", group = "what")]
    pub batch: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Wrap {
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    asked: Asked,
    /// Afterwards, list the changed paths without their contents
    #[arg(long)]
    pub stat: bool,
    /// The agent and its arguments
    #[arg(value_name = "AGENT", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
}

#[derive(Args, Clone, Default)]
struct Asked {
    /// Ask to read a hidden path
    #[arg(long, value_name = "PATH")]
    allow_read: Vec<String>,
    /// Ask to write a path outside the project. One that is missing is made as a folder
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<String>,
    /// Ask to reach a host. With a port, such as localhost:5432, it need not speak HTTP
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Ask to see a secret variable
    #[arg(long, value_name = "NAME")]
    allow_env: Vec<String>,
}

impl Wrap {
    pub(crate) fn proposed(&self) -> Proposed {
        let (folder, argv, asked) = (self.folder.clone(), self.argv.clone(), self.asked.clone());
        Proposed { folder, argv, asked, script: None, ..Proposed::of_script("") }
    }
}

impl Proposed {
    pub(crate) fn of_script(script: &str) -> Self {
        let (folder, script, actor) = (Folder { cwd: ".".into() }, Some(script.to_owned()), PERSON.to_owned());
        Self { folder, script, argv: Vec::new(), asked: Asked::default(), actor, model: None, session: None }
    }

    /// A whole command in one word would be judged as an unknown program, and so allowed.
    pub(crate) fn refuse_forgotten_flag(&self) -> Result<(), CliError> {
        match self.argv.first().map(|program| (program.to_string_lossy(), self.folder.cwd.join(program))) {
            Some((program, path))
                if program.contains([' ', '\t', '\n', ';', '|', '&', '>', '$']) && !path.is_file() =>
            {
                Err(CliError::Other(
                    "there is no program with that name; to give a shell command, put -c before it".to_owned(),
                ))
            }
            _ => Ok(()),
        }
    }

    /// An argument that is not text can be written only in the shell's own notation.
    pub(crate) fn operation(&self) -> Operation {
        let quoted = || self.argv.iter().map(|word| shell_quote(word.as_encoded_bytes())).collect::<Vec<_>>().join(" ");
        match (&self.script, self.argv.iter().map(|word| word.to_str().map(str::to_owned)).collect()) {
            (Some(script), _) => Operation::Shell { script: script.clone() },
            (None, Some(argv)) => Operation::Program { argv },
            (None, None) => Operation::Shell { script: format!("exec -- {}", quoted()) },
        }
    }

    /// Returns the caller that the flags name. It has the authority of this machine's user.
    pub(crate) fn principal(&self) -> Principal {
        Principal::local(Actor { model: self.model.clone(), ..Actor::named(&self.actor) }, self.session.clone())
    }

    /// Returns the rights that the flags ask for.
    pub(crate) fn asks(&self) -> Asks {
        let Asked { allow_read: read, allow_write: write, allow_host: hosts, allow_env: variables } =
            self.asked.clone();
        Asks { read, write, hosts, variables }
    }

    pub(crate) fn request(&self, principal: Principal, context: &ProjectContext, operation: Operation) -> Request {
        Request::new(principal, context, operation).asking(self.asks())
    }
}
