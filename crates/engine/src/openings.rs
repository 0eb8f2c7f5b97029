//! Turns what the sandbox has refused into a ticket for that exact thing, and gives it to a later run once it is approved.
//!
//! Programs try many writes that they can do without, so the command does not wait. A note for each ticket says what it is
//! for. The note grants nothing: each use is an action of its own, which the gate checks against the person's answer.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use aforge_core::{Decision, Opening, Operation, Outcome, Place, Rights, split_port, start_of};
use aforge_sandbox::{CapturedOutput, RefusedWrite, ServiceAnswer, ServiceAuthorizer};
use aforge_vault::{Ticket, TicketStatus, Vault};
use jiff::Timestamp;
use rustix::fs::Access;

use crate::notes::{note_path, store_note};
use crate::{Engine, EngineError, Principal, ProjectContext, Reply, Request, RunOptions};

const FOLDER: &str = "refusals-v1";
const MAX_TICKETS_FOR_RUN: usize = 3;
/// A new file in one of these folders of the home is asked for alone, since the folder is many programs'.
const SHARED_FOLDERS: [&str; 7] = ["", ".config", ".cache", ".local", ".local/bin", ".local/share", ".local/state"];
/// Whoever reaches a socket with one of these in its path has the user's keys, or the whole machine.
const POWERFUL_SOCKETS: [&str; 8] = ["tmux", "docker", "podman", "containerd", "agent", "ssh", "gnupg", "keyring"];

/// What a person has opened for one command.
#[derive(Clone, Default)]
pub(crate) struct Opened {
    pub always: Vec<Opening>,
    /// If the command is now refused something else, the new ticket is for these too. Otherwise it could never have both.
    pub once: Vec<Opening>,
}

/// What came of asking for one thing.
struct Asked {
    /// These say what was refused, and the next step.
    words: String,
    ticket: Option<String>,
    request: Request,
}

/// Remembers what one running command has asked about, and what has been opened for it since.
struct ServiceGate {
    engine: Engine,
    root: PathBuf,
    principal: Principal,
    running: Operation,
    used_up: Vec<Opening>,
    asked: HashMap<String, Asked>,
    opened: HashSet<String>,
}

impl ServiceGate {
    fn answer(&mut self, service: &str) -> Result<ServiceAnswer, EngineError> {
        let engine = &self.engine;
        if self.opened.contains(service) {
            return Ok(ServiceAnswer::Allowed);
        }
        let Some(asked) = self.asked.get(service) else {
            let what = engine.opening_for_connection(service).filter(|_| self.asked.len() < MAX_TICKETS_FOR_RUN);
            let Some(what) = what else { return Ok(ServiceAnswer::Refused(None)) };
            let context = engine.context(&self.root)?;
            let asked = engine.ask_to_open(&context, (&self.principal, &self.running), what, &self.used_up)?;
            let words = asked.words.clone();
            self.asked.insert(service.to_owned(), asked);
            return Ok(ServiceAnswer::Refused(Some(words)));
        };
        // A server may try many times a second, and the gate would record each refusal.
        let Some(id) = &asked.ticket else { return Ok(ServiceAnswer::Refused(None)) };
        let is_granted = |ticket: Ticket| [TicketStatus::Approved, TicketStatus::Leased].contains(&ticket.status);
        if !engine.vault()?.ticket(id)?.is_some_and(is_granted) {
            return Ok(ServiceAnswer::Refused(None));
        }
        match engine.execute(&engine.context(&self.root)?, asked.request.clone(), &RunOptions::default())? {
            Reply::Completed(_) => {
                self.opened.insert(service.to_owned());
                Ok(ServiceAnswer::Allowed)
            }
            Reply::Refused(_) => Ok(ServiceAnswer::Refused(None)),
        }
    }
}

/// Says whether a ticket is for a socket that is opened for one run at most.
pub fn is_only_for_once(ticket: &Ticket) -> bool {
    let own_agent = std::env::var("SSH_AUTH_SOCK").ok().map(|path| aforge_inspect::real_path(Path::new(&path)));
    ticket.request.ruling.effects.iter().any(|effect| {
        let is_powerful = POWERFUL_SOCKETS.iter().any(|sign| effect.target.contains(sign));
        effect.kind == aforge_core::EffectKind::Connect
            && effect.target.starts_with('/')
            && (is_powerful || own_agent.as_deref() == Some(Path::new(&effect.target)))
    })
}

/// Adds to `rights` what a person has opened.
pub(crate) fn add_to(rights: &mut Rights, opening: &Opening) {
    match opening {
        Opening::Port(port) => rights.network.local.push(format!("localhost:{port}")),
        Opening::Socket(path) => rights.sockets.push(path.into()),
        Opening::Folder(path) => rights.caches.push(path.into()),
        Opening::File(path) => rights.write.push(path.into()),
        Opening::Signing => rights.git.signs = true,
        // The command has the server already, and waits for the answer.
        Opening::Database { .. } => {}
    }
}

fn covers(one: &Opening, other: &Opening) -> bool {
    match (one, other) {
        (Opening::Folder(folder), Opening::Folder(path) | Opening::File(path)) => Path::new(path).starts_with(folder),
        _ => one == other,
    }
}

pub(crate) fn request_for(
    context: &ProjectContext,
    principal: &Principal,
    running: &Operation,
    what: Vec<Opening>,
) -> Request {
    let operation = Operation::Open { what, during: start_of(&running.command_line(), 2000) };
    let root = context.project().unwrap_or(&context.cwd);
    Request::new(principal.clone(), context, operation).in_folder(root.to_owned())
}

fn notes_folder(context: &ProjectContext) -> Option<PathBuf> {
    note_path(FOLDER, context.project().unwrap_or(&context.cwd), &context.host_env)
}

/// Notes what a ticket is for, so that later commands get that once it is approved.
pub(crate) fn note_ticket(context: &ProjectContext, ticket: &Ticket, what: &[Opening]) -> Result<(), EngineError> {
    if let Some(folder) = notes_folder(context) {
        std::fs::create_dir_all(&folder).map_err(EngineError::state(&folder))?;
        store_note(&folder.join(&ticket.id), &what);
    }
    Ok(())
}

impl Engine {
    /// Returns what a person has opened for this command, or for every command of its caller in the project.
    pub(crate) fn openings_for(
        &self,
        vault: &Vault,
        context: &ProjectContext,
        request: &Request,
    ) -> Result<Opened, EngineError> {
        let mut opened = Opened::default();
        let running = &request.action.operation;
        if !matches!(running, Operation::Shell { .. } | Operation::Program { .. }) {
            return Ok(opened);
        }
        let notes = notes_folder(context).and_then(|folder| folder.read_dir().ok());
        let mut is_unseen = None;
        for note in notes.into_iter().flatten().flatten() {
            let Some(what) =
                std::fs::read(note.path()).ok().and_then(|bytes| postcard::from_bytes::<Vec<Opening>>(&bytes).ok())
            else {
                continue;
            };
            let is_live = |ticket: &Ticket| {
                ticket.expires > Timestamp::now()
                    && [TicketStatus::Open, TicketStatus::Approved, TicketStatus::Leased].contains(&ticket.status)
            };
            let Some(ticket) = vault.ticket(&note.file_name().to_string_lossy())?.filter(is_live) else {
                // A note that stays is only looked at again.
                let _ = std::fs::remove_file(note.path());
                continue;
            };
            let asking = request_for(context, &request.principal, running, what.clone());
            let is_same_command =
                ticket.request.command == aforge_core::mask_secrets(&asking.action.operation.command_line());
            let is_wanted = match ticket.status {
                TicketStatus::Approved => is_same_command,
                TicketStatus::Leased if is_same_command => true,
                // An understood command gets what it needs from its own effects.
                TicketStatus::Leased => match is_unseen {
                    Some(known) => known,
                    None => *is_unseen.insert(!self.evaluate(context, request.clone())?.judgement.rights.transparent),
                },
                _ => false,
            };
            if is_wanted
                && ticket.request.actor == request.action.actor
                && let Reply::Completed(_) = self.execute(context, asking, &RunOptions::default())?
            {
                let list = if ticket.status == TicketStatus::Leased { &mut opened.always } else { &mut opened.once };
                list.extend(what);
            }
        }
        Ok(opened)
    }

    /// Opens a ticket for each thing that a command was refused, and returns a sentence about each.
    pub(crate) fn ask_about_refusals(
        &self,
        context: &ProjectContext,
        (principal, running): (&Principal, &Operation),
        outcome: &Outcome,
        captured: &CapturedOutput,
        used_up: &[Opening],
    ) -> Result<Vec<String>, EngineError> {
        let by_proxy = |name: &&String| captured.refused_hosts.iter().any(|(host, _)| host == *name);
        let connections = outcome.refused_connections.iter().filter(|name| !by_proxy(name));
        let mut wanted: Vec<Opening> = connections.filter_map(|name| self.opening_for_connection(name)).collect();
        // A pipeline hides a failure's status, but not its words.
        let is_named = |write: &&RefusedWrite| {
            let name = write.path.file_name().unwrap_or_default().to_string_lossy();
            let is_error =
                |line: &str| ["ead-only", "ermission denied", "EROFS", "EACCES"].iter().any(|sign| line.contains(sign));
            captured.stderr.lines().chain(captured.stdout.lines()).any(|line| line.contains(&*name) && is_error(line))
        };
        let named = captured.refused_writes.iter().filter(is_named);
        let writes = named.chain(captured.refused_writes.iter().rev().filter(|_| outcome.exit != 0));
        for opening in writes.filter_map(|write| opening_for_write(context, write)) {
            if !wanted.iter().any(|earlier| covers(earlier, &opening)) {
                wanted.push(opening);
            }
        }

        wanted.retain(|opening| !used_up.contains(opening));

        let mut sentences = Vec::new();
        for what in wanted.into_iter().take(MAX_TICKETS_FOR_RUN) {
            sentences.push(self.ask_to_open(context, (principal, running), what, used_up)?.words);
        }
        Ok(sentences)
    }

    /// Opens a ticket for one thing, unless there is one already.
    fn ask_to_open(
        &self,
        context: &ProjectContext,
        (principal, running): (&Principal, &Operation),
        what: Opening,
        used_up: &[Opening],
    ) -> Result<Asked, EngineError> {
        let refused = match &what {
            Opening::Port(port) => format!("a connection to localhost:{port}"),
            Opening::Socket(path) | Opening::Database { server: path, .. } => format!("a connection to {path}"),
            Opening::Folder(path) | Opening::File(path) => format!("a write to {path}"),
            Opening::Signing => "a signature".to_owned(),
        };
        let what: Vec<Opening> = [what].into_iter().chain(used_up.iter().cloned()).collect();
        let request = request_for(context, principal, running, what.clone());
        let asked =
            |next: &str, ticket| Asked { words: format!("{refused}; {next}"), ticket, request: request.clone() };
        if self.evaluate(context, request.clone())?.ruling().decision != Decision::Hold {
            return Ok(asked("it is outside what this command was granted, and no ticket can open it", None));
        }
        let Some(refusal) = self.preflight(context, &request)? else { return Ok(asked("try again", None)) };
        let Some(ticket) = refusal.holding_ticket() else { return Ok(asked(&refusal.ruling.reason, None)) };
        note_ticket(context, ticket, &what)?;
        let always = if is_only_for_once(ticket) { "" } else { ", with `--always` for the whole project" };
        let next = format!("a person can run `aforge approve {}`{always}, and then it can be tried again", ticket.id);
        Ok(asked(&next, Some(ticket.id.clone())))
    }

    /// Returns the function that is asked about each port or socket that a command is refused while it runs.
    pub(crate) fn service_authorizer(
        &self,
        context: &ProjectContext,
        (principal, running): (&Principal, &Operation),
        used_up: &[Opening],
    ) -> ServiceAuthorizer {
        let mut gate = ServiceGate {
            engine: self.clone(),
            root: context.project().unwrap_or(&context.cwd).to_owned(),
            principal: principal.clone(),
            running: running.clone(),
            used_up: used_up.to_vec(),
            asked: HashMap::new(),
            opened: HashSet::new(),
        };
        Box::new(move |service| {
            gate.answer(service).unwrap_or_else(|error| {
                tracing::debug!(%error, "could not ask about a local service");
                ServiceAnswer::Refused(None)
            })
        })
    }

    /// The session bus and aforge's own servers get no ticket, since each is a way round the person.
    fn opening_for_connection(&self, name: &str) -> Option<Opening> {
        if name.starts_with('/') {
            let is_bus = name.ends_with("/bus") || name.contains("dbus");
            return (!is_bus && !Path::new(name).starts_with(&self.folders.state))
                .then(|| Opening::Socket(name.to_owned()));
        }
        let ("localhost", Some(port)) = split_port(name) else { return None };
        let servers = self.folders.state.join("cockpit-v1").read_dir().into_iter().flatten().flatten();
        let mut addresses = servers.filter_map(|server| std::fs::read_to_string(server.path()).ok());
        (!addresses.any(|address| address.ends_with(&format!(":{port}")))).then_some(Opening::Port(port))
    }
}

/// A new file is often a temporary one, whose name would differ next time, so its folder is asked for.
fn opening_for_write(context: &ProjectContext, write: &RefusedWrite) -> Option<Opening> {
    let path = write.path.as_path();
    let folder = path.parent()?;
    let is_possible = rustix::fs::access(if path.is_file() { path } else { folder }, Access::WRITE_OK).is_ok();
    let is_kernels = path.starts_with("/proc") || path.starts_with("/sys");
    if !is_possible
        || is_kernels
        || context.host_env.place(path) != Place::Outside
        || context.is_aforges(path)
        || context.is_secret(path)
        // The sandbox would have to make such a file beforehand, and it would then lock everybody out.
        || (path.extension().is_some_and(|ending| ending == "lock") && SHARED_FOLDERS.iter().any(|it| folder == context.home().join(it)))
    {
        return None;
    }
    let is_shared = !folder.starts_with(context.home()) && folder.components().count() <= 2
        || context.home().starts_with(folder)
        || SHARED_FOLDERS.iter().any(|shared| folder == context.home().join(shared));
    let text = |path: &Path| path.to_string_lossy().into_owned();
    Some(match path.symlink_metadata() {
        Ok(status) if status.is_dir() => Opening::Folder(text(path)),
        Err(_) if write.is_folder => Opening::Folder(text(path)),
        Err(_) if !is_shared => Opening::Folder(text(folder)),
        _ => Opening::File(text(path)),
    })
}
