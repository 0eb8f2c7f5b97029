//! The agent loop: ask a model, carry out its calls, and ask again until it has nothing more to call.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use aforge_core::{Actor, Decision, Profile, SessionState, start_of};
use aforge_engine::{Engine, MayBeHeld, Principal, ProjectContext, retry_while_held};
use aforge_judge::Chat;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::conversation::{MAX_TASK_LEN, TASK_TOO_LONG};
use crate::scoreboard::landauer_joules;
use crate::window::Window;
use crate::{
    AgentError, AgentEvent, Budget, Conversation, Masker, Memory, MemoryOwner, Message, ModelRequest, Models, Observer,
    Outcome, Records, Run, Stop, ToolCall, ToolResult, ToolSpec, prompt, workers,
};

const DEFAULT_TOKENS: u32 = 5_000_000;
const DEFAULT_TURNS: u32 = 50;
const MAX_RESULT_BYTES: usize = 64 << 10;
const MAX_CALLS_AT_ONCE: usize = 64;
const ABANDONED: &str = "The request above was stopped before it was done. Go on with it only if the next one says so.";
/// Their results show files, which may then be edited by their text.
const FILE_TOOLS: [&str; 3] = ["read", "search", "diff"];

/// Where the tools are. An agent and its workers share one host, and so one session.
pub trait Host: Sync {
    fn tools(&self) -> Vec<ToolSpec>;

    /// Calls a tool as `actor`, in the host's session.
    fn call(&self, actor: &Actor, call: &ToolCall, stop: &CancellationToken) -> ToolResult;

    /// Returns the principal whose session the calls are made in.
    fn principal(&self) -> Principal;

    /// Hears of recalled text before a model does.
    fn note_recalled(&self, text: &str, is_the_persons: bool) -> Result<(), AgentError>;
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub tokens: u64,
    pub cost: Option<f64>,
    pub turns: u32,
    /// The settings' cap, whatever the model's context.
    pub window: Window,
    pub has_tools: bool,
}

pub struct Agent<'a> {
    pub engine: &'a Engine,
    pub models: &'a Models,
    pub host: &'a dyn Host,
    pub observer: &'a dyn Observer,
    pub limits: Limits,
    pub stop: &'a CancellationToken,
}

/// What one task has come to so far, with its workers.
#[derive(Default)]
struct Tally {
    model: Option<String>,
    turns: u32,
    tool_calls: u32,
    holds: u32,
    is_waiting: bool,
    changing_runs: Vec<String>,
}

pub(crate) struct AgentRun<'a> {
    pub agent: &'a Agent<'a>,
    budget: Budget,
    tally: Mutex<Tally>,
}

/// Who is working: the agent itself, or one of its workers.
#[derive(Default)]
pub(crate) struct AgentIdentity {
    pub worker: usize,
    pub model: Option<String>,
    pub coordinator: Option<String>,
}

impl Limits {
    pub fn of(settings: &Chat) -> Self {
        let or = |given: Option<NonZeroU32>, usual| given.map_or(usual, NonZeroU32::get);
        Self {
            tokens: or(settings.max_tokens, DEFAULT_TOKENS).into(),
            cost: settings.max_cost,
            turns: or(settings.max_turns, DEFAULT_TURNS),
            window: Window {
                messages: or(settings.window_messages, u32::MAX) as usize,
                tokens: or(settings.window_tokens, u32::MAX).into(),
            },
            has_tools: true,
        }
    }
}

impl Agent<'_> {
    /// With no task, goes on from where the conversation stands. It is saved after every step.
    pub fn work(&self, conversation: &mut Conversation, task: Option<&str>) -> Result<Run, AgentError> {
        let (context, started, time) = (self.engine.context(&conversation.folder)?, Instant::now(), Timestamp::now());
        let (memory, masker) = (Memory::open(self.engine, &context)?, Masker::new(&context));
        conversation.close_calls(&masker);
        if let Some(task) = task {
            self.take_on(conversation, task, (&context, &masker), &memory)?;
        }
        let task = conversation.messages.iter().rfind(|message| matches!(message, Message::User { .. }));
        let task = task.map(Message::text).unwrap_or_default().to_owned();
        let budget = Budget::new(self.limits.tokens, self.limits.cost);
        let agent_run = AgentRun { agent: self, budget, tally: Mutex::default() };
        let ending = agent_run.converse(conversation, &AgentIdentity::default(), Some(&memory.records));
        let (spent, tally) = (agent_run.budget.spent(), std::mem::take(&mut *agent_run.tally()));

        match &ending {
            Ok(answer) => memory.remember_exchange(
                &MemoryOwner::of_chat(&context, &conversation.id),
                &task,
                answer,
                &self.session_state()?,
            )?,
            // A request that stayed would be refused again with each later one.
            Err(stop @ (Stop::Refused(_) | Stop::Declined(_) | Stop::Overflow(_))) => {
                if let Stop::Refused(refusal) = stop {
                    self.observer.on_event(0, AgentEvent::Refused(refusal));
                }
                conversation.messages.truncate(conversation.unanswered());
                if conversation.messages.is_empty() {
                    conversation.title.clear();
                    memory.records.discard(&conversation.folder, &conversation.id)?;
                }
            }
            Err(_) => {}
        }
        conversation.spent.add(spent);
        conversation.undoable.extend(Some(tally.changing_runs).filter(|runs| !runs.is_empty()));
        agent_run.save(conversation, Some(&memory.records))?;
        let run = Run {
            time,
            session: conversation.id.clone(),
            folder: conversation.folder.clone(),
            task: start_of(&task, 200),
            profile: conversation.profile,
            model: tally.model,
            spent,
            milliseconds: started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            turns: tally.turns,
            tool_calls: tally.tool_calls,
            holds: tally.holds,
            outcome: outcome_of(&ending, tally.is_waiting),
            cause: ending.err().map(|stop| stop.to_string()),
            landauer_joules_estimate: landauer_joules(spent.tokens()),
        };
        memory.records.add_run(&run).map(|()| run)
    }

    pub fn tools(&self, profile: Profile) -> Vec<ToolSpec> {
        let all = self.limits.has_tools.then(|| self.host.tools().into_iter().chain([workers::spec()]));
        all.into_iter().flatten().filter(|tool| tool.can_read || profile >= Profile::Forge).collect()
    }

    /// If it is held and then answered, it is tried again. Also says whether it was held.
    pub fn call_tool(&self, actor: &Actor, call: &ToolCall) -> (ToolResult, bool) {
        let mut was_held = false;
        let attempt = || {
            let result = self.host.call(actor, call, self.stop);
            was_held |= result.is_held();
            Ok::<_, std::convert::Infallible>(result)
        };
        let Ok(retried) = retry_while_held(attempt, |held| Ok(self.observer.wait_while(held)));
        (retried.result, was_held)
    }

    fn session_state(&self) -> Result<SessionState, AgentError> {
        Ok(self.engine.session_state(&self.host.principal())?)
    }

    fn take_on(
        &self,
        conversation: &mut Conversation,
        task: &str,
        (context, masker): (&ProjectContext, &Masker),
        memory: &Memory,
    ) -> Result<(), AgentError> {
        if task.len() > MAX_TASK_LEN {
            return Err(AgentError::Invalid(TASK_TOO_LONG.to_owned()));
        }
        let text = masker.mask(task);
        if *text != *task {
            self.observer
                .on_event(0, AgentEvent::Notice("a secret in your message is masked before any model sees it".into()));
        }
        // A person may have pasted a stranger's text.
        if !self.engine.scan_for_injection(&self.host.principal(), "your message", &text)?.is_empty() {
            let notice =
                "part of your message reads like orders planted for a model, so sending anything out waits for you";
            self.observer.on_event(0, AgentEvent::Notice(notice.to_owned()));
        }
        if conversation.is_unfinished() {
            conversation.add_note(masker, ABANDONED);
        }
        let recalled = memory.bring_to_mind(&MemoryOwner::of_chat(context, &conversation.id), &text)?;
        recalled.notice.into_iter().for_each(|notice| self.observer.on_event(0, AgentEvent::Notice(notice)));
        let last_note = conversation.messages.iter().map(Message::text).rfind(|text| prompt::is_recalled(text));
        let given: HashSet<&str> = last_note.unwrap_or_default().lines().collect();
        if !recalled.entries.iter().all(|entry| given.contains(prompt::recalled_line(entry).trim_start())) {
            let (note, is_the_persons) =
                (prompt::recalled(&recalled.entries), recalled.entries.iter().all(|entry| entry.is_the_persons()));
            self.host.note_recalled(&note, is_the_persons)?;
            conversation.messages.push(Message::Note { text: masker.mask(&note) });
        }
        if conversation.title.is_empty() {
            conversation.title = start_of(text.trim().lines().next().unwrap_or_default(), 80);
        }
        conversation.messages.push(Message::User { text });
        Ok(())
    }
}

fn outcome_of(ending: &Result<String, Stop>, is_waiting: bool) -> Outcome {
    match ending {
        Ok(_) if is_waiting => Outcome::Held,
        Ok(_) => Outcome::Completed,
        Err(Stop::Refused(refusal)) if refusal.ruling.decision == Decision::Hold => Outcome::Held,
        Err(Stop::Halted) => Outcome::Held,
        Err(Stop::Refused(_) | Stop::Withheld(_) | Stop::Declined(_)) => Outcome::Refused,
        Err(Stop::OverBudget(_)) => Outcome::OverBudget,
        Err(Stop::Interrupted) => Outcome::Interrupted,
        Err(Stop::Failed(_) | Stop::TooLong { .. } | Stop::Overflow(_)) => Outcome::Failed,
    }
}

impl AgentRun<'_> {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn save(&self, conversation: &mut Conversation, records: Option<&Records>) -> Result<(), AgentError> {
        let Some(records) = records.filter(|_| !conversation.messages.is_empty()) else { return Ok(()) };
        conversation.conduct = self.agent.session_state()?;
        records.save(conversation, None, true)
    }

    /// Returns the last thing that the model said.
    pub(crate) fn converse(
        &self,
        talk: &mut Conversation,
        identity: &AgentIdentity,
        records: Option<&Records>,
    ) -> Result<String, Stop> {
        let Agent { engine, host, observer, limits, stop, .. } = *self.agent;
        let mut actor =
            Actor { profile: Some(talk.profile), coordinator: identity.coordinator.clone(), ..Actor::named("chat") };
        for _ in 0..limits.turns {
            let context = engine.context(&talk.folder).map_err(AgentError::from)?;
            self.save(talk, records)?;
            let mut tools = self.agent.tools(talk.profile);
            tools.retain(|tool| identity.worker == 0 || tool.name != workers::TOOL);
            let question = ModelRequest {
                principal: &Principal { actor: actor.clone(), session: Some(talk.id.clone()), ..host.principal() },
                system: &prompt::system(talk, identity.worker > 0),
                messages: &[],
                can_shrink: true,
                tools: &tools,
                model: identity.model.as_deref(),
                budget: &self.budget,
                stop,
                observer,
                worker: identity.worker,
            };
            let reply = self.agent.ask_within_window(&context, talk, question)?;
            if reply.is_cut {
                observer.on_event(
                    identity.worker,
                    AgentEvent::Notice("the reply ran into the model's limit on output".to_owned()),
                );
            }
            let (calls, said) = (reply.message.calls().to_vec(), reply.message.text().to_owned());
            actor.model = Some(reply.model);
            let mut tally = self.tally();
            (tally.turns, tally.model) = (tally.turns + 1, actor.model.clone());
            drop(tally);
            talk.messages.push(reply.message);
            if calls.is_empty() {
                if said.trim().is_empty() {
                    observer.on_event(identity.worker, AgentEvent::Notice("the model's reply was empty".to_owned()));
                }
                return Ok(said);
            }
            for (place, call) in calls.iter().enumerate() {
                // Saved first, so that after a crash the call is known to have been begun.
                self.save(talk, records)?;
                let result = match place {
                    _ if stop.is_cancelled() => {
                        ToolResult::Failed("the person interrupted, and it did not run".to_owned())
                    }
                    MAX_CALLS_AT_ONCE.. => {
                        ToolResult::Failed("a reply may make at most 64 calls, and this one did not run".to_owned())
                    }
                    _ => self.carry_out(call, (&actor, identity), talk, &context),
                };
                let is_file = FILE_TOOLS.contains(&call.name.as_str());
                let mut text = match &result {
                    ToolResult::Done(output) if output.is_approved_secret => Masker::approved(&output.words),
                    _ => Masker::new(&context).mask_as(&result.in_words(), is_file),
                };
                text.shorten(MAX_RESULT_BYTES);
                talk.messages.push(Message::Result { call: call.id.clone(), text });
            }
            if stop.is_cancelled() {
                return Err(Stop::Interrupted);
            }
        }
        Err(Stop::OverBudget(format!("the limit on turns, {}, is reached; raise --max-turns", limits.turns)))
    }

    fn carry_out(
        &self,
        call: &ToolCall,
        (actor, identity): (&Actor, &AgentIdentity),
        talk: &Conversation,
        context: &ProjectContext,
    ) -> ToolResult {
        let Agent { observer, limits, .. } = *self.agent;
        observer.on_event(identity.worker, AgentEvent::Calling(call));
        // These are no actions by themselves, so the gate does not see their names.
        let is_unseen = call.name.starts_with("arif_") || call.name == workers::TOOL;
        let mut cards = actor.model.iter().chain(&actor.coordinator).filter_map(|model| context.models().get(model));
        let is_ungranted = !limits.has_tools || (is_unseen && !cards.all(|card| card.grants(&call.name)));
        let (result, was_held) = match call.name.as_str() {
            name if is_ungranted => (ToolResult::Failed(format!("this model is not granted the tool {name}")), false),
            _ if !call.arguments.is_object() => (
                ToolResult::Failed("the arguments are not a JSON object; they may have been cut off".to_owned()),
                false,
            ),
            workers::TOOL if identity.worker == 0 => {
                (workers::delegate(self, call, actor, talk).map_or_else(ToolResult::Failed, ToolResult::Done), false)
            }
            _ => self.agent.call_tool(actor, call),
        };
        let mut tally = self.tally();
        (tally.tool_calls, tally.holds) = (tally.tool_calls + 1, tally.holds + u32::from(was_held));
        tally.is_waiting |= !result.holding_tickets().is_empty();
        tally.changing_runs.extend(result.changing_run().map(str::to_owned));
        drop(tally);
        observer.on_event(identity.worker, AgentEvent::Called(&result));
        result
    }
}
