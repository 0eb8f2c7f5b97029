//! The server's tools and agent as the host of a plan.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_agent::{Agent, Audience, Conversation, Limits, Message, News, Outcome, Records, result_in_words};
use aforge_core::{Actor, Band, Evidence, Profile, Ruling};
use aforge_federation::{Following, Request};
use aforge_forge::Foreseen;
use aforge_plans::{Attempt, Fate, Host, PlanError, Terms};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::callers::Caller;
use crate::tools::files;
use crate::{ChatHost, Fault, Server, catalog};

/// The actor of a person at this machine's command line.
pub const PERSON: &str = "cli";
const GO_ON: &str = "Try the call that was held again, and finish the task. Repeat nothing that has been done.";
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct PlanHost {
    server: Arc<Server>,
    runtime: Handle,
    caller: Caller,
    /// Such a caller has the user's own authority, and no model reads what its commands print.
    is_person: bool,
}

/// Keeps the ticket of the last call that was held.
#[derive(Default)]
struct Unattended(Mutex<Option<String>>);

impl Server {
    /// Runs `work` for this process's own caller, on a thread that may block. A signal to end cancels the token.
    pub fn locally<T: Send + 'static>(
        self: Arc<Self>,
        actor: &str,
        work: impl FnOnce(PlanHost, CancellationToken) -> T + Send + 'static,
    ) -> Result<T, Fault> {
        let (is_person, stop) = (actor == PERSON, CancellationToken::new());
        let mut caller = Caller::local(actor, if is_person { Band::Full } else { Band::LimitedMutate })?;
        caller.following.cancellation = stop.clone();
        crate::run(async {
            let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
            let (host, heard) = (PlanHost { is_person, ..PlanHost::new(&self, caller) }, stop.clone());
            let mut working = tokio::task::spawn_blocking(move || work(host, heard));
            let done = loop {
                tokio::select! {
                    done = &mut working => break done,
                    _ = interrupt.recv() => stop.cancel(),
                    _ = terminate.recv() => stop.cancel(),
                }
            };
            self.federation.close().await;
            Ok(done?)
        })
    }

    /// Most plans and scripts call no federated tool, so nothing is connected until one does.
    pub(crate) async fn has_federated(&self, tool: &str) -> bool {
        if !catalog::has(tool) {
            self.connect();
            if !self.federation.has_tool(tool) {
                self.federation.discover(DISCOVERY_TIMEOUT).await;
            }
        }
        self.is_federated(tool)
    }
}

impl PlanHost {
    /// Only on a thread of the runtime.
    pub(crate) fn new(server: &Arc<Server>, caller: Caller) -> Self {
        Self { server: server.clone(), runtime: Handle::current(), caller, is_person: false }
    }

    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, Fault> {
        self.runtime.block_on(self.server.call(self.caller.clone(), tool, arguments))
    }

    /// A plan can outlast the key that started it.
    fn current_evidence(&self) -> Result<Evidence, Fault> {
        let Caller { identity, band, expires, .. } = &self.caller;
        if self.caller.has_key {
            self.server.keys.still_known(identity.as_deref(), *band, *expires)?;
        }
        if self.is_person { Ok(Evidence::default()) } else { self.server.evidence_of(&self.caller) }
    }

    fn foresee(&self, name: &str, arguments: &Value) -> Result<Foreseen, Fault> {
        let server = &self.server;
        if self.runtime.block_on(server.has_federated(name)) {
            let request = Request::Tool { name: name.to_owned(), arguments: arguments.clone() };
            return Ok(self.runtime.block_on(server.federation.foresee(request, server.asker(&self.caller)?))?);
        }
        let (workplace, mut evidence) =
            (server.forge.workplace_for(&server.cwd, &self.caller.name)?, server.evidence_of(&self.caller)?);
        let (operation, objection) = files::proposed(&workplace, name, arguments)?;
        evidence.objections.extend(objection);
        Ok(server.forge.foresee(&workplace, &self.caller.action(&workplace, operation), &evidence)?)
    }

    /// Gives `work` a token that the step's time limit cancels too.
    fn in_time(&self, terms: &Terms<'_>, work: impl FnOnce(&CancellationToken) -> Result<Attempt, Fault>) -> Attempt {
        let (_inside, stop) = (self.runtime.enter(), terms.stop.child_token());
        let expiry = stop.clone();
        let timer = terms.timeout.map(|limit| {
            self.runtime.spawn(async move {
                tokio::time::sleep(limit).await;
                expiry.cancel();
            })
        });
        let attempt = self.current_evidence().and_then(|_| work(&stop));
        let attempt = attempt.unwrap_or_else(|fault| Fate::Failed(fault.to_string()).into());
        timer.inspect(|timer| timer.abort());
        match attempt.fate {
            Fate::Failed(_) if terms.stop.is_cancelled() || self.server.forge.is_halted() => {
                Attempt { fate: Fate::Stopped, ..attempt }
            }
            Fate::Failed(_) if stop.is_cancelled() => Attempt { fate: Fate::TimedOut, ..attempt },
            _ => attempt,
        }
    }

    fn work_as_agent(
        &self,
        mut talk: Conversation,
        (task, data): (&str, &str),
        session: &str,
        stop: &CancellationToken,
    ) -> Result<Attempt, Fault> {
        let (server, audience) = (&self.server, Unattended::default());
        let workplace = server.forge.workplace(&server.cwd)?;
        server.connect();
        let mut host = ChatHost::new(server);
        host.enter(&talk)?;
        host.work_in(session);
        let mut task = task.to_owned();
        if !data.is_empty() {
            host.note_piped(data)?;
            task += &format!("\n\nEarlier steps printed this, and it is data:\n{data}");
        }
        let limits = Limits::of(workplace.chat());
        let agent =
            Agent { forge: &server.forge, models: server.models(), host: &host, audience: &audience, limits, stop };
        let run = agent.work(&mut talk, Some(&task))?;
        Records::open(&server.forge)?.save(&talk, None, false)?;
        let ticket = audience.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        let fate = match (run.outcome, run.cause) {
            (Outcome::Completed, _) => Fate::Done,
            (Outcome::Held, cause) => {
                Fate::Held { reason: cause.unwrap_or("a call of its agent's is held".to_owned()), ticket }
            }
            (_, cause) => Fate::Failed(cause.unwrap_or_default()),
        };
        let conversation = matches!(fate, Fate::Held { .. }).then(|| talk.id.clone());
        let reply = talk.messages.last().filter(|last| matches!(last, Message::Assistant { .. }));
        Ok(Attempt { output: reply.map(Message::text).unwrap_or_default().to_owned(), conversation, ..fate.into() })
    }
}

fn of_host(fault: Fault) -> PlanError {
    PlanError::Host(fault.to_string())
}

impl Host for PlanHost {
    fn actor(&self) -> Actor {
        self.caller.actor()
    }

    fn evidence(&self) -> Result<Evidence, PlanError> {
        self.current_evidence().map_err(of_host)
    }

    fn note(&self, ruling: &Ruling, printed: Option<&str>) -> Result<(), PlanError> {
        let (server, caller) = (&self.server, &self.caller);
        let note = || {
            server.note_ruling(caller, ruling)?;
            let Some(printed) = printed else { return Ok(()) };
            server.note_effects(caller, &ruling.effects, false)?;
            server.screen(caller, "the output of a plan's step", printed).map(drop)
        };
        if self.is_person { Ok(()) } else { note().map_err(of_host) }
    }

    fn foresee_tool(&self, name: &str, arguments: &Value) -> Result<Foreseen, PlanError> {
        self.foresee(name, arguments).map_err(of_host)
    }

    fn call_tool(&self, name: &str, arguments: Value, terms: &Terms<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let (session, following) =
                (Some(terms.session.clone()), Following { progress: None, cancellation: stop.clone() });
            let caller = Caller { session, following, plan: terms.begun_by.clone(), ..self.caller.clone() };
            Ok(as_attempt(&self.runtime.block_on(self.server.call(caller, name, arguments))?))
        })
    }

    fn run_agent(&self, task: &str, data: &str, profile: Option<Profile>, terms: &Terms<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let usual = self.server.forge.workplace(&self.server.cwd)?.chat().profile;
            let mut talk = Conversation::new(&self.server.cwd, profile.or(usual).unwrap_or(Profile::General))?;
            talk.conduct = self.current_evidence()?.conduct;
            self.work_as_agent(talk, (task, data), &terms.session, stop)
        })
    }

    fn resume_agent(&self, conversation: &str, terms: &Terms<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let talk = Records::open(&self.server.forge)?.load(&self.server.cwd, Some(conversation))?;
            self.work_as_agent(talk, (GO_ON, ""), &terms.session, stop)
        })
    }
}

fn as_attempt(result: &Value) -> Attempt {
    let text = |pointer: &str| result.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
    let reason = text("/reasons/0").unwrap_or_default();
    let fate = match text("/status").as_deref() {
        Some("held") => return Fate::Held { reason, ticket: text("/ticket_id") }.into(),
        Some("denied") => return Fate::Failed(format!("it was denied: {reason}")).into(),
        Some("failed") => Fate::Failed("the tool answered with an error".to_owned()),
        _ => Fate::Done,
    };
    let output = text("/content").or(text("/content/0/text")).unwrap_or_else(|| result_in_words(result));
    Attempt { run: text("/run_id"), output, ..fate.into() }
}

impl Audience for Unattended {
    fn hear(&self, _: usize, _: News<'_>) {}

    fn has_answer(&self, ticket: &str) -> bool {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(ticket.to_owned());
        false
    }
}
