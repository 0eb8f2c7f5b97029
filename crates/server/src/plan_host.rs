//! The server's tools and agent as the host of a plan.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_agent::{Agent, AgentEvent, Conversation, Limits, Message, Observer, Outcome, Records, result_in_words};
use aforge_core::{Actor, Band, Evidence, Profile, Ruling};
use aforge_engine::Evaluation;
use aforge_federation::{CallControl, Request};
use aforge_plans::{Attempt, Host, PlanError, StepOptions, StepResult};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::callers::Caller;
use crate::tools::files;
use crate::{ApiError, ChatHost, Server, catalog};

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
    ) -> Result<T, ApiError> {
        let (is_person, stop) = (actor == PERSON, CancellationToken::new());
        let mut caller = Caller::local(actor, if is_person { Band::Full } else { Band::LimitedMutate })?;
        caller.control.cancellation = stop.clone();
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

    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, ApiError> {
        self.runtime.block_on(self.server.call(self.caller.clone(), tool, arguments))
    }

    /// A plan can outlast the key that started it.
    fn current_evidence(&self) -> Result<Evidence, ApiError> {
        let Caller { identity, band, expires, .. } = &self.caller;
        if self.caller.has_key {
            self.server.keys.still_known(identity.as_deref(), *band, *expires)?;
        }
        if self.is_person { Ok(Evidence::default()) } else { self.server.evidence_of(&self.caller) }
    }

    fn evaluate(&self, name: &str, arguments: &Value) -> Result<Evaluation, ApiError> {
        let server = &self.server;
        if self.runtime.block_on(server.has_federated(name)) {
            let request = Request::Tool { name: name.to_owned(), arguments: arguments.clone() };
            return Ok(self.runtime.block_on(server.federation.evaluate(request, server.asker(&self.caller)?))?);
        }
        let (context, mut evidence) =
            (server.engine.context_for(&server.cwd, &self.caller.name)?, server.evidence_of(&self.caller)?);
        let (operation, objection) = files::proposed(&context, name, arguments)?;
        evidence.objections.extend(objection);
        Ok(server.engine.evaluate(&context, &self.caller.action(&context, operation), &evidence)?)
    }

    /// Gives `work` a token that the step's time limit cancels too.
    fn in_time(
        &self,
        terms: &StepOptions<'_>,
        work: impl FnOnce(&CancellationToken) -> Result<Attempt, ApiError>,
    ) -> Attempt {
        let (_inside, stop) = (self.runtime.enter(), terms.stop.child_token());
        let expiry = stop.clone();
        let timer = terms.timeout.map(|limit| {
            self.runtime.spawn(async move {
                tokio::time::sleep(limit).await;
                expiry.cancel();
            })
        });
        let attempt = self.current_evidence().and_then(|_| work(&stop));
        let attempt = attempt.unwrap_or_else(|fault| StepResult::Failed(fault.to_string()).into());
        timer.inspect(|timer| timer.abort());
        match attempt.fate {
            StepResult::Failed(_) if terms.stop.is_cancelled() || self.server.engine.is_halted() => {
                Attempt { fate: StepResult::Stopped, ..attempt }
            }
            StepResult::Failed(_) if stop.is_cancelled() => Attempt { fate: StepResult::TimedOut, ..attempt },
            _ => attempt,
        }
    }

    fn work_as_agent(
        &self,
        mut talk: Conversation,
        (task, data): (&str, &str),
        session: &str,
        stop: &CancellationToken,
    ) -> Result<Attempt, ApiError> {
        let (server, observer) = (&self.server, Unattended::default());
        let context = server.engine.context(&server.cwd)?;
        server.connect();
        let mut host = ChatHost::new(server);
        host.enter(&talk)?;
        host.work_in(session);
        let mut task = task.to_owned();
        if !data.is_empty() {
            host.note_piped(data)?;
            task += &format!("\n\nEarlier steps printed this, and it is data:\n{data}");
        }
        let limits = Limits::of(context.chat());
        let agent =
            Agent { engine: &server.engine, models: server.models(), host: &host, observer: &observer, limits, stop };
        let run = agent.work(&mut talk, Some(&task))?;
        Records::open(&server.engine)?.save(&talk, None, false)?;
        let ticket = observer.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        let fate = match (run.outcome, run.cause) {
            (Outcome::Completed, _) => StepResult::Done,
            (Outcome::Held, cause) => {
                StepResult::Held { reason: cause.unwrap_or("a call of its agent's is held".to_owned()), ticket }
            }
            (_, cause) => StepResult::Failed(cause.unwrap_or_default()),
        };
        let conversation = matches!(fate, StepResult::Held { .. }).then(|| talk.id.clone());
        let reply = talk.messages.last().filter(|last| matches!(last, Message::Assistant { .. }));
        Ok(Attempt { output: reply.map(Message::text).unwrap_or_default().to_owned(), conversation, ..fate.into() })
    }
}

fn of_host(fault: ApiError) -> PlanError {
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

    fn evaluate_tool(&self, name: &str, arguments: &Value) -> Result<Evaluation, PlanError> {
        self.evaluate(name, arguments).map_err(of_host)
    }

    fn call_tool(&self, name: &str, arguments: Value, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let (session, control) =
                (Some(terms.session.clone()), CallControl { progress: None, cancellation: stop.clone() });
            let caller = Caller { session, control, plan: terms.begun_by.clone(), ..self.caller.clone() };
            Ok(as_attempt(&self.runtime.block_on(self.server.call(caller, name, arguments))?))
        })
    }

    fn run_agent(&self, task: &str, data: &str, profile: Option<Profile>, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let usual = self.server.engine.context(&self.server.cwd)?.chat().profile;
            let mut talk = Conversation::new(&self.server.cwd, profile.or(usual).unwrap_or(Profile::General))?;
            talk.conduct = self.current_evidence()?.conduct;
            self.work_as_agent(talk, (task, data), &terms.session, stop)
        })
    }

    fn resume_agent(&self, conversation: &str, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let talk = Records::open(&self.server.engine)?.load(&self.server.cwd, Some(conversation))?;
            self.work_as_agent(talk, (GO_ON, ""), &terms.session, stop)
        })
    }
}

fn as_attempt(result: &Value) -> Attempt {
    let text = |pointer: &str| result.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
    let reason = text("/reasons/0").unwrap_or_default();
    let fate = match text("/status").as_deref() {
        Some("held") => return StepResult::Held { reason, ticket: text("/ticket_id") }.into(),
        Some("denied") => return StepResult::Failed(format!("it was denied: {reason}")).into(),
        Some("failed") => StepResult::Failed("the tool answered with an error".to_owned()),
        _ => StepResult::Done,
    };
    let output = text("/content").or(text("/content/0/text")).unwrap_or_else(|| result_in_words(result));
    Attempt { run: text("/run_id"), output, ..fate.into() }
}

impl Observer for Unattended {
    fn on_event(&self, _: usize, _: AgentEvent<'_>) {}

    fn has_answer(&self, ticket: &str) -> bool {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(ticket.to_owned());
        false
    }
}
