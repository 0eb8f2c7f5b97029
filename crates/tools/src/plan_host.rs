//! The tools and aforge's own agent as the host of a plan.

use std::sync::{Arc, Mutex, PoisonError};

use aforge_agent::{Agent, AgentEvent, Conversation, Limits, Message, Observer, Outcome, Records};
use aforge_core::{Actor, Band, Language, Profile};
use aforge_engine::{Evaluation, PERSON, Principal, Request, Waited};
use aforge_federation::{CallControl, FederatedRequest};
use aforge_plans::{Attempt, Host, PlanError, StepOptions, StepResult};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{Call, Caller, ChatHost, ToolError, ToolReply, Tools, files};

const GO_ON: &str = "Try the call that was held again, and finish the task. Repeat nothing that has been done.";

/// Who runs a plan or a script from this machine's command line.
pub enum LocalCaller {
    /// The person, who has the user's own authority. No model reads what their commands print.
    Person,
    /// A coding agent of this name, through its hook.
    Agent(String),
}

/// Gives one caller's plan its tools and its agent.
pub struct PlanHost {
    tools: Arc<Tools>,
    runtime: Handle,
    caller: Caller,
    is_person: bool,
}

/// Keeps the ticket of the last call that was held.
#[derive(Default)]
struct Unattended(Mutex<Option<String>>);

impl Tools {
    /// Runs `work` for this process's own caller, on a thread that may block. A signal to end cancels the token.
    pub fn host_local<T: Send + 'static>(
        self: Arc<Self>,
        who: LocalCaller,
        work: impl FnOnce(PlanHost, CancellationToken) -> T + Send + 'static,
    ) -> Result<T, ToolError> {
        let is_person = matches!(who, LocalCaller::Person);
        let mut caller = match who {
            LocalCaller::Person => Caller::local(PERSON, Band::Full)?,
            LocalCaller::Agent(name) => Caller::local(&name, Band::LimitedMutate)?,
        };
        let stop = CancellationToken::new();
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
            self.close().await;
            Ok(done?)
        })
    }
}

impl PlanHost {
    /// Call this only on a thread of the runtime.
    pub fn new(tools: &Arc<Tools>, caller: Caller) -> Self {
        Self { tools: tools.clone(), runtime: Handle::current(), caller, is_person: false }
    }

    /// Runs a script in code mode, as the host's caller.
    pub fn run_code(&self, language: Option<Language>, source: String) -> Result<ToolReply, ToolError> {
        let language = language.map(|language| language.to_string());
        let work = move |call: &mut Call| crate::code::run(call, language.as_deref(), source);
        self.runtime.block_on(self.tools.blocking(self.caller.clone(), work))
    }

    /// A plan can outlast the key that started it, so the key is checked before each step.
    fn current_principal(&self) -> Result<Principal, ToolError> {
        if self.caller.has_key {
            let keys = self.tools.keys.as_ref().ok_or(ToolError::Unauthorized("no key counts here".to_owned()))?;
            keys.check(&self.caller)?;
        }
        if self.is_person {
            return Ok(Principal::person());
        }
        Ok(self.caller.principal())
    }

    fn evaluate(&self, name: &str, arguments: &Value) -> Result<Evaluation, ToolError> {
        let tools = &self.tools;
        if self.runtime.block_on(tools.discovers(name)) {
            let request = FederatedRequest::Tool { name: name.to_owned(), arguments: arguments.clone() };
            return Ok(self.runtime.block_on(tools.federation.evaluate(request, self.caller.principal()))?);
        }
        let context = tools.engine.context(&tools.cwd)?;
        let (operation, objection) = files::proposed(&context, name, arguments)?;
        let request = Request::new(self.caller.principal(), &context, operation).objecting(objection);
        Ok(tools.engine.evaluate(&context, request)?)
    }

    /// Gives `work` a token that the step's time limit cancels too.
    fn in_time(
        &self,
        terms: &StepOptions<'_>,
        work: impl FnOnce(&CancellationToken) -> Result<Attempt, ToolError>,
    ) -> Attempt {
        let (_inside, stop) = (self.runtime.enter(), terms.stop.child_token());
        let expiry = stop.clone();
        let timer = terms.timeout.map(|limit| {
            self.runtime.spawn(async move {
                tokio::time::sleep(limit).await;
                expiry.cancel();
            })
        });
        let attempt = self.current_principal().and_then(|_| work(&stop));
        let attempt = attempt.unwrap_or_else(|fault| StepResult::Failed(fault.to_string()).into());
        timer.inspect(|timer| timer.abort());
        match attempt.fate {
            StepResult::Failed(_) if terms.stop.is_cancelled() || self.tools.engine.is_halted() => {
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
    ) -> Result<Attempt, ToolError> {
        let (tools, observer) = (&self.tools, Unattended::default());
        let context = tools.engine.context(&tools.cwd)?;
        tools.connect();
        let mut host = ChatHost::new(tools);
        host.enter(&talk)?;
        host.work_in(session);
        let mut task = task.to_owned();
        if !data.is_empty() {
            host.note_piped(data)?;
            task += &format!("\n\nEarlier steps printed this, and it is data:\n{data}");
        }
        let limits = Limits::of(context.chat());
        let agent =
            Agent { engine: &tools.engine, models: tools.models(), host: &host, observer: &observer, limits, stop };
        let run = agent.work(&mut talk, Some(&task))?;
        Records::open(&tools.engine)?.save(&talk, None, false)?;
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

fn of_host(fault: ToolError) -> PlanError {
    match fault {
        ToolError::Invalid(why) => PlanError::Invalid(why),
        ToolError::NotFound(why) => PlanError::NotFound(why),
        _ => PlanError::Host(fault.to_string()),
    }
}

impl Host for PlanHost {
    fn actor(&self) -> Actor {
        self.caller.actor()
    }

    fn principal(&self) -> Result<Principal, PlanError> {
        self.current_principal().map_err(of_host)
    }

    fn evaluate_tool(&self, name: &str, arguments: &Value) -> Result<Evaluation, PlanError> {
        self.evaluate(name, arguments).map_err(of_host)
    }

    fn call_tool(&self, name: &str, arguments: Value, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let (session, control) =
                (Some(terms.session.clone()), CallControl { cancellation: stop.clone(), ..CallControl::default() });
            let caller = Caller { session, control, plan: terms.begun_by.clone(), ..self.caller.clone() };
            Ok(as_attempt(self.runtime.block_on(self.tools.call(caller, name, arguments))?))
        })
    }

    fn run_agent(&self, task: &str, data: &str, profile: Option<Profile>, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let usual = self.tools.engine.context(&self.tools.cwd)?.chat().profile;
            let mut talk = Conversation::new(&self.tools.cwd, profile.or(usual).unwrap_or(Profile::General))?;
            talk.conduct = self.tools.engine.session_state(&self.current_principal()?)?;
            self.work_as_agent(talk, (task, data), &terms.session, stop)
        })
    }

    fn resume_agent(&self, conversation: &str, terms: &StepOptions<'_>) -> Attempt {
        self.in_time(terms, |stop| {
            let talk = Records::open(&self.tools.engine)?.load(&self.tools.cwd, Some(conversation))?;
            self.work_as_agent(talk, (GO_ON, ""), &terms.session, stop)
        })
    }
}

fn as_attempt(reply: ToolReply) -> Attempt {
    let answer = match reply {
        ToolReply::Answered(answer) => answer,
        ToolReply::Refused(refusal) => return StepResult::of_refusal(&refusal).into(),
        ToolReply::Unavailable(why) => return StepResult::Failed(why).into(),
    };
    let result = if answer.is_error {
        StepResult::Failed("the tool answered with an error".to_owned())
    } else {
        StepResult::Done
    };
    // A file's text, or the first block of a server's answer, is what a later step wants.
    let text = answer.fields.get("content").and_then(|content| content.pointer("/0/text").unwrap_or(content).as_str());
    let output = text.map_or_else(|| answer.in_words(), str::to_owned);
    Attempt { run: answer.run.map(|run| run.id), output, ..result.into() }
}

impl Observer for Unattended {
    fn on_event(&self, _: usize, _: AgentEvent<'_>) {}

    fn wait_for_answer(&self, ticket: &str) -> Waited {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(ticket.to_owned());
        Waited::Unanswered
    }
}
