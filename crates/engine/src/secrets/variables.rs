//! Secret variables: the stand-in that a command gets for each, and the one question about those that the project's own
//! files name, for which a stand-in would give wrong results.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aforge_core::{Decision, Disclosure, Operation, Secret, is_secret_variable};
use aforge_inspect::{Project, bytes_up_to};
use aforge_vault::{Ticket, Vault};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::notes::{note_path, store_note};
use crate::{Engine, EngineError, ProjectContext, Refusal, Reply, Request, RunOptions};

pub(super) const FOLDER: &str = "named-variables";
/// Unlike the notes beside it, this is a person's word, and is never collected.
const DENIED_FOLDER: &str = "denied-variables";
const MAX_FILES_SEARCHED: usize = 5000;
const MAX_FILE_BYTES: u64 = 256 * 1024;
/// These name the way to a secret, or are aforge's own. A stand-in for one would serve no program.
const WITHHELD: [&str; 3] = ["SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS", "GPG_AGENT_INFO"];

/// Which of the names that were looked for are in the project's files.
#[derive(Default, Serialize, Deserialize)]
struct Note {
    sought: BTreeSet<String>,
    found: BTreeSet<String>,
    /// No file that last changed before this second needs to be read again.
    searched: i64,
}

/// Says whether a variable with a secret's name holds one, and not a switch or a path.
pub(super) fn holds_secret(name: &str, value: &str) -> bool {
    let is_switch =
        ["", "0", "1", "true", "false", "yes", "no", "on", "off"].iter().any(|it| value.eq_ignore_ascii_case(it));
    let is_path = value.starts_with('/') && Path::new(value).exists();
    !is_switch && !is_path && !WITHHELD.contains(&name)
}

/// What one command gets of the secret variables.
#[derive(Default)]
pub(crate) struct Variables {
    /// These are added to its environment.
    pub values: Vec<(String, String)>,
    pub stand_ins: Vec<Secret>,
}

impl ProjectContext {
    /// Returns the variables of a command that is `granted` some by name. Every other secret one has a stand-in.
    pub(crate) fn secret_variables(&self, granted: &[String]) -> Variables {
        let mut variables = Variables::default();
        for (name, value) in &self.host_env.env {
            if self.host_env.concealed.contains(name)
                || name.starts_with("AFORGE_")
                || WITHHELD.contains(&name.as_str())
            {
                continue;
            }
            let is_secret = is_secret_variable(name);
            let is_given = granted.contains(name) || self.is_loaded_from_project(name, value);
            let is_replaced = |secret: &&Secret| {
                let is_own = secret.file.is_none() && secret.name == *name;
                is_own && !is_given && if is_secret { secret.value == *value } else { secret.is_for_registry }
            };
            let replaced: Vec<&Secret> = self.secrets().known().iter().filter(is_replaced).collect();
            if !replaced.is_empty() || (is_secret && (is_given || !holds_secret(name, value))) {
                let given = replaced.iter().fold(value.clone(), |text, it| text.replace(&it.value, &it.stand_in()));
                variables.values.push((name.clone(), given));
                variables.stand_ins.extend(replaced.into_iter().cloned());
            }
        }
        variables
    }

    /// Says whether the environment has a secret variable that a person might have to be asked about.
    pub fn may_ask_for_variables(&self) -> bool {
        let is_of_no_service = |(name, value): (&String, &String)| {
            is_secret_variable(name) && holds_secret(name, value) && Secret::new(name, value, None).hosts.is_empty()
        };
        self.host_env.env.iter().any(is_of_no_service)
    }

    /// Says whether the project's own `.env` has this very variable, as after direnv has loaded it. The code can read it
    /// there anyway, and a stand-in would override it.
    fn is_loaded_from_project(&self, name: &str, value: &str) -> bool {
        let is_in_project = |file: &PathBuf| self.project().is_some_and(|root| file.starts_with(root));
        let mut known = self.secrets().known().iter();
        known.any(|secret| {
            secret.name == name && secret.value == value && secret.file.as_ref().is_some_and(is_in_project)
        })
    }

    /// Returns the secret variables of no known service that the project's files name, and that nobody has denied it.
    fn variables_named(&self) -> BTreeSet<String> {
        let Some(root) = self.project() else { return BTreeSet::new() };
        let stand_ins = self.secret_variables(&self.policy.settings.given_variables).stand_ins;
        let mut sought: BTreeSet<String> =
            stand_ins.into_iter().filter(|it| it.hosts.is_empty()).map(|it| it.name).collect();
        if sought.is_empty() {
            return sought;
        }
        let denied = self.denied_file().and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
        sought.retain(|name| denied.lines().all(|line| line != name));

        let path = note_path(FOLDER, root, &self.host_env).unwrap_or_default();
        let stored: Option<Note> = std::fs::read(&path).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
        let mut note = stored.filter(|note| note.sought.is_superset(&sought)).unwrap_or_default();
        if !note.found.is_superset(&sought) {
            let started = Timestamp::now().as_second() - 2;
            note.sought.extend(sought.iter().cloned());
            search(root, &mut note);
            store_note(&path, &Note { searched: started, sought: note.sought.clone(), found: note.found.clone() });
        }
        &sought & &note.found
    }

    fn denied_file(&self) -> Option<PathBuf> {
        note_path(DENIED_FOLDER, self.project()?, &self.host_env)
    }
}

/// Adds to the note the names that are in files which have changed since its last search.
fn search(root: &Path, note: &mut Note) {
    let mut waiting = VecDeque::from([root.to_owned()]);
    let mut files = 0;
    while files < MAX_FILES_SEARCHED
        && let Some(folder) = waiting.pop_front()
    {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_FILES_SEARCHED) {
            let (path, Ok(status)) = (entry.path(), entry.metadata()) else { continue };
            // What only the CI service or a reader is told of is not the code's.
            if [".git", ".github"].iter().any(|name| path.ends_with(name))
                || path.extension().is_some_and(|it| it == "md")
            {
                continue;
            }
            if status.is_dir() && !Project::is_named_like_build_output(&path) {
                waiting.push_back(path);
            } else if status.is_file() {
                files += 1;
                let bytes = (status.ctime() >= note.searched).then(|| bytes_up_to(&path, MAX_FILE_BYTES)).flatten();
                note.found.extend(
                    note.sought.iter().filter(|name| has_word(bytes.as_deref().unwrap_or_default(), name)).cloned(),
                );
            }
        }
    }
}

fn has_word(bytes: &[u8], word: &str) -> bool {
    let is_in_word = |at: usize| bytes.get(at).is_some_and(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    memchr::memmem::find_iter(bytes, word).any(|at| !is_in_word(at.wrapping_sub(1)) && !is_in_word(at + word.len()))
}

/// The question whether the project's code may have some variables. It is an action of its own, so that its answer is
/// remembered for the project and not for one command.
struct Question {
    names: Vec<String>,
    request: Request,
}

impl Question {
    /// Returns the refusal that stops the command. A person's denial does not: the code runs on stand-ins from then on.
    fn stops_command(&self, context: &ProjectContext, refusal: Refusal) -> Result<Option<Refusal>, EngineError> {
        // With nobody to ask, the command must not run on stand-ins and seem to pass.
        if refusal.ruling.decision == Decision::Hold || refusal.ticket.is_none() {
            return Ok(Some(refusal));
        }
        remember_denial(context, &self.names)?;
        Ok(None)
    }
}

impl Engine {
    /// Returns the variables that the project's code has been given, or the hold if a person must first be asked.
    pub(crate) fn give_variables(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<Result<Vec<String>, Refusal>, EngineError> {
        let mut given = Vec::new();
        for question in self.variable_questions(vault, context, request)? {
            let Reply::Refused(refusal) = self.execute(context, question.request.clone(), &RunOptions::default())?
            else {
                given.extend(question.names);
                continue;
            };
            if let Some(refusal) = question.stops_command(context, refusal)? {
                return Ok(Err(refusal));
            }
        }
        Ok(Ok(given))
    }

    /// Returns the refusal that [`Self::give_variables`] would give, and gives nothing.
    pub(crate) fn preflight_variables(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<Option<Refusal>, EngineError> {
        for question in self.variable_questions(vault, context, request)? {
            if let Some(refusal) = self.preflight(context, &question.request)?
                && let Some(refusal) = question.stops_command(context, refusal)?
            {
                return Ok(Some(refusal));
            }
        }
        Ok(None)
    }

    /// Returns one question for each lease that the command needs, and one for the names that no lease covers.
    fn variable_questions(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<Vec<Question>, EngineError> {
        let is_command = matches!(request.action.operation, Operation::Shell { .. } | Operation::Program { .. });
        if !is_command || !context.may_ask_for_variables() || !self.is_contained(request)? {
            return Ok(Vec::new());
        }
        let evaluation = self.evaluate(context, request.clone())?;
        let rights = &evaluation.judgement.rights;
        if rights.transparent || evaluation.ruling().decision == Decision::Deny || self.is_halted() {
            return Ok(Vec::new());
        }
        let mut needed = context.variables_named();
        needed.retain(|name| !rights.variables.contains(name));
        if needed.is_empty() {
            return Ok(Vec::new());
        }
        let root = context.project().unwrap_or(&context.cwd);
        let is_for_caller = |lease: &Ticket| {
            lease.gives_variables() && lease.request.cwd == root && lease.request.actor == request.action.actor
        };
        let mut questions: Vec<Vec<String>> =
            vault.leases(Timestamp::now())?.into_iter().filter(is_for_caller).map(|it| it.rights.variables).collect();
        questions.retain(|names| names.iter().any(|name| needed.contains(name)));
        needed.retain(|name| !questions.iter().flatten().any(|asked| asked == name));
        questions.extend((!needed.is_empty()).then(|| Vec::from_iter(needed)));

        let during = aforge_core::start_of(&request.action.operation.command_line(), 2000);
        let ask = |names: Vec<String>| {
            let operation = Operation::Disclose { what: Disclosure::Variables(names.clone()), during: during.clone() };
            let request = Request::new(request.principal.clone(), context, operation).in_folder(root.to_owned());
            Question { names, request }
        };
        Ok(questions.into_iter().map(ask).collect())
    }
}

fn remember_denial(context: &ProjectContext, names: &[String]) -> Result<(), EngineError> {
    let Some(file) = context.denied_file() else { return Ok(()) };
    let earlier = std::fs::read_to_string(&file).unwrap_or_default();
    std::fs::create_dir_all(file.parent().unwrap_or(&file))
        .and_then(|()| std::fs::write(&file, format!("{earlier}{}\n", names.join("\n"))))
        .map_err(EngineError::state(&file))
}
