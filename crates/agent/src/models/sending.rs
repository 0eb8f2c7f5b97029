//! One request to one model: the choke point, then the stream, then the receipt.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aforge_core::{Digest, Ending, ModelCall, ModelCard, Operation, Output, RuleId, wildcard};
use aforge_engine::{Authorized, ProjectContext, Request, RunOptions, WorkResult, retry_while_held};
use aforge_federation::{http_client, root_cause};
use aforge_judge::screen_reply;
use aforge_vault::Vault;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use genai::adapter::AdapterKind;
use genai::chat::{ChatOptions, ChatStreamEvent, StopReason, StreamEnd};
use genai::resolver::AuthData;
use genai::{Client, ModelIden, ServiceTarget};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::capacity::Capacity;
use super::endpoint::Endpoint;
use super::frames::Frames;
use super::{MAX_REPLY_LEN, ModelError, ModelRequest, Models, Reply, Stop, failures, ollama, wire};
use crate::budget::BudgetReservation;
use crate::message::{Thought, tokens_in};
use crate::{AgentError, AgentEvent, Masker, Message, ToolSpec};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const HALT_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Providers refuse a limit above what a model can give, so a larger allowance is kept only by cutting the stream.
const SAFE_OUTPUT_LIMIT: u64 = 4096;
/// Pings show that a model is at work, but not for longer than this.
const MAX_TIME_WITH_ONLY_PINGS: Duration = Duration::from_secs(30 * 60);
/// OpenRouter and Gemini end a reply that has gone wrong with one of these.
const FAILED_ENDINGS: [&str; 4] = ["error", "MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "OTHER"];
/// Anthropic's prices for writing and reading its cache, as shares of that for input.
const CACHE_PRICES: (f64, f64) = (1.25, 0.1);

type Events<'a> = Pin<Box<dyn Stream<Item = Result<ChatStreamEvent, ModelError>> + 'a>>;

pub(super) struct Sending<'a> {
    pub models: &'a Models,
    pub context: &'a ProjectContext,
    pub question: &'a ModelRequest<'a>,
    pub model: &'a str,
    pub card: &'a ModelCard,
    pub endpoint: &'a Endpoint,
}

impl Sending<'_> {
    pub(super) fn send(&self) -> Result<Reply, ModelError> {
        let (engine, question) = (&self.models.engine, self.question);
        let tools: Vec<&ToolSpec> = question.tools.iter().filter(|tool| self.card.grants(&tool.name)).collect();
        let sent = Output::of_json(&json!([question.system, question.messages, tools]));
        let fixed = tokens_in(question.system.len() + json!(tools).to_string().len());
        let input = fixed + question.messages.iter().map(Message::tokens).sum::<u64>();
        let room = || self.with_capacity(|capacity| capacity.for_input(self.card, self.endpoint));
        let too_long = || ModelError::Stop(Stop::TooLong { room: room().saturating_sub(fixed) });
        if question.can_shrink && input > room() {
            return Err(too_long());
        }
        if let Some(max) = self.card.context_tokens.filter(|max| input > max.get().into()) {
            return Err(ModelError::Overflow(format!("about {input} tokens do not fit its context of {max}")));
        }
        let mut reservation = question.budget.open(self.endpoint.price, input).map_err(ModelError::OverBudget)?;

        let mut vault = engine.vault_for(self.context).map_err(AgentError::from)?;
        let authorized = self.authorize(&mut vault, sent.digest).inspect_err(|_| reservation.correct(Some(0), None))?;
        let running = authorized.begin(&mut vault, self.context).map_err(AgentError::from)?;
        let mut has_begun = false;
        let reply = self.models.runtime.block_on(self.stream(&tools, &mut reservation, &mut has_begun));
        let reply = reply.and_then(|reply| self.checked(reply)).map_err(|model_error| self.masked(model_error));
        match (&reply, has_begun) {
            (Ok(_), _) => question.tell(AgentEvent::Replied),
            (Err(_), true) => question.tell(AgentEvent::Withdrawn),
            (Err(_), false) => reservation.correct(Some(0), None),
        }
        let (ending, output) = match &reply {
            Ok(reply) => (Ending::Exited(0), Some(Output::of_json(&json!(reply.message)))),
            Err(ModelError::Stop(Stop::Interrupted)) => (Ending::Signalled(2), None),
            Err(ModelError::Stop(Stop::Halted)) => (Ending::Halted, None),
            Err(model_error) => (Ending::Failed(model_error.to_string()), None),
        };
        let result = WorkResult { ending, output, tokens: Some(reservation.tokens()), shown: None };
        running.finish(&mut vault, self.context, result).map_err(AgentError::from)?;
        match reply {
            Ok(_) => self.with_capacity(|capacity| capacity.note_count(input, reservation.tokens().input)),
            Err(ModelError::Overflow(_)) if question.can_shrink => {
                self.with_capacity(|capacity| capacity.note_overflow(input));
                return Err(too_long());
            }
            Err(_) => {}
        }
        reply
    }

    fn with_capacity<T>(&self, work: impl FnOnce(&mut Capacity) -> T) -> T {
        let mut capacities = self.models.capacities.lock().unwrap_or_else(PoisonError::into_inner);
        work(capacities.entry(self.model.to_owned()).or_default())
    }

    fn authorize(&self, vault: &mut Vault, input: Digest) -> Result<Box<Authorized>, ModelError> {
        let question = self.question;
        let mut principal = question.principal.clone();
        principal.actor.model = Some(self.model.to_owned());
        let call = ModelCall { host: self.endpoint.host.clone(), input, said: question.said() };
        let request = Request::new(principal, self.context, Operation::Ask(call.into()));
        let attempt = || {
            let admission =
                self.models.engine.authorize(vault, self.context, request.clone(), &RunOptions::default())?;
            Ok::<_, AgentError>(admission.allowed())
        };
        let refusal = match retry_while_held(attempt, |held| Ok(question.observer.wait_while(held)))?.result {
            Ok(authorized) => return Ok(authorized),
            Err(refusal) => refusal,
        };
        match (refusal.ruling.findings.first().map(|worst| &worst.rule), self.card.calls_per_minute) {
            (Some(RuleId::GateModelDegraded), _) => Err(ModelError::Degraded(refusal.into())),
            (Some(RuleId::GateModelRate), Some(max)) => {
                let wait = vault.wait_for_model(self.model, max.get(), Timestamp::now()).map_err(AgentError::from)?;
                let after = Some(wait.unwrap_or_default().unsigned_abs());
                Err(ModelError::Transient { cause: refusal.ruling.reason, after })
            }
            _ => Err(ModelError::Stop(Stop::Refused(refusal.into()))),
        }
    }

    fn client(&self) -> Result<reqwest::Client, ModelError> {
        let mut clients = self.models.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&self.endpoint.url) {
            return Ok(client.clone());
        }
        let client =
            http_client(&self.endpoint.url).build().map_err(|error| ModelError::Unusable(root_cause(error)))?;
        Ok(clients.entry(self.endpoint.url.clone()).or_insert(client).clone())
    }

    fn output_limit(&self, allowance: u64) -> Option<u32> {
        let limit = self.card.output_tokens.map(|max| allowance.min(max.get().into()));
        limit.or((allowance <= SAFE_OUTPUT_LIMIT).then_some(allowance)).map(|limit| limit as u32)
    }

    async fn open(
        &self,
        tools: &[&ToolSpec],
        max_tokens: Option<u32>,
        frames: Arc<Mutex<Frames>>,
    ) -> Result<Events<'static>, ModelError> {
        let Endpoint { adapter, url, key, id, .. } = self.endpoint;
        let (system, turns) = (self.question.system, wire::turns(self.model, self.question.messages));
        let read = move |frame: &Value| frames.lock().unwrap_or_else(PoisonError::into_inner).read(frame);
        if *adapter == AdapterKind::Ollama {
            let request =
                ollama::request(self.endpoint, wire::plain_messages(*adapter, system, &turns), tools, max_tokens);
            return Ok(Box::pin(ollama::stream(&self.client()?, self.endpoint, &request, read).await?));
        }
        let extra_body = wire::extra_fields(self.endpoint, system, &turns);
        let options = ChatOptions { max_tokens, extra_body, ..ChatOptions::default() }
            .with_capture_usage(true)
            .with_capture_tool_calls(true)
            .with_capture_reasoning_content(true)
            .with_raw_frame_fn(move |_, frame| frame.json().iter().for_each(&read));
        let target = ServiceTarget {
            endpoint: genai::resolver::Endpoint::from_owned(url.as_str()),
            // The library always sends a key, and a server that wants none ignores it.
            auth: AuthData::from_single(key.as_deref().unwrap_or("none")),
            model: ModelIden::new(*adapter, id.as_str()),
        };
        let failed = |error| failures::of_library(&error);
        let client = Client::builder().with_reqwest(self.client()?).build().map_err(failed)?;
        let request = wire::request(self.endpoint, system, &turns, tools);
        Ok(Box::pin(
            client.exec_chat_stream(target, request, Some(&options)).await.map_err(failed)?.stream.map_err(failed),
        ))
    }

    /// Tool calls come out only with the end of a whole reply, so a broken stream has had no effect.
    async fn stream(
        &self,
        tools: &[&ToolSpec],
        reservation: &mut BudgetReservation<'_>,
        has_begun: &mut bool,
    ) -> Result<Reply, ModelError> {
        let (question, frames) = (self.question, Arc::new(Mutex::new(Frames::default())));
        let seen = || frames.lock().unwrap_or_else(PoisonError::into_inner);
        // Opening is part of the stream, so that it too can be interrupted and timed out.
        let opening = self.open(tools, self.output_limit(reservation.allowance), frames.clone());
        let mut events = Box::pin(stream::once(opening).try_flatten());
        let chat = self.context.chat();
        let timeout = chat.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()));
        let (mut text, mut heard, mut bytes, mut chunks) = (String::new(), Instant::now(), 0, 0);
        let (mut ticks, is_shown) = (tokio::time::interval(HALT_POLL_INTERVAL), chat.check_replies != Some(true));
        let mut progressed = Instant::now();
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = question.stop.cancelled() => return Err(ModelError::Stop(Stop::Interrupted)),
                _ = ticks.tick() => match heard.elapsed() > timeout {
                    _ if self.models.engine.was_seen_halted() => return Err(ModelError::Stop(Stop::Halted)),
                    true => return Err(ModelError::passing(format!("it sent nothing for {} seconds", timeout.as_secs()))),
                    false => continue,
                },
            };
            if let Some(reason) = seen().block_reason.take() {
                return Err(ModelError::Stop(Stop::Declined(reason)));
            }
            let event =
                event.ok_or_else(|| ModelError::passing("its stream ended before the reply did".to_owned()))??;
            if matches!(event, ChatStreamEvent::Heartbeat) && progressed.elapsed() < MAX_TIME_WITH_ONLY_PINGS {
                heard = Instant::now();
            }
            if matches!(event, ChatStreamEvent::Start | ChatStreamEvent::Heartbeat) {
                continue;
            }
            (heard, progressed, *has_begun) = (Instant::now(), Instant::now(), true);
            self.check_identity(seen().model.as_ref())?;
            let (news, length) = match &event {
                ChatStreamEvent::Chunk(chunk) => (Some(AgentEvent::Text(&chunk.content)), chunk.content.len()),
                ChatStreamEvent::ReasoningChunk(chunk) => {
                    (Some(AgentEvent::Thought(&chunk.content)), chunk.content.len())
                }
                _ => (None, 0),
            };
            if let Some(AgentEvent::Text(more)) = news {
                text += more;
            }
            news.into_iter().filter(|_| is_shown).for_each(|news| question.tell(news));
            if let ChatStreamEvent::End(end) = event {
                return self.conclude(text, end, std::mem::take(&mut seen().thoughts), (reservation, bytes));
            }
            let counted = tokens_in(bytes).max(chunks);
            (bytes, chunks) = (bytes + length, chunks + 1);
            reservation
                .add_output(tokens_in(bytes).max(chunks) - counted)
                .map_err(|why| ModelError::Stop(Stop::OverBudget(why)))?;
            if bytes > MAX_REPLY_LEN {
                return Err(ModelError::Unusable("its reply is over the limit of 8 MiB".to_owned()));
            }
        }
    }

    /// Settles what the reply cost, given the `bytes` that were streamed, and reads why it ended.
    fn conclude(
        &self,
        text: String,
        end: StreamEnd,
        thoughts: Vec<Thought>,
        (reservation, bytes): (&mut BudgetReservation<'_>, usize),
    ) -> Result<Reply, ModelError> {
        let count = |tokens: Option<i32>| tokens.and_then(|tokens| u64::try_from(tokens).ok()).filter(|n| *n > 0);
        let (usage, reason) = (end.captured_usage.clone().unwrap_or_default(), end.captured_stop_reason.clone());
        let message = wire::message(self.model, self.endpoint.adapter, text, end, thoughts);
        let estimate = message.tokens().max(tokens_in(bytes));
        reservation.correct(count(usage.prompt_tokens), count(usage.completion_tokens).or(Some(estimate)));
        if let Some(cache) = usage.prompt_tokens_details.filter(|_| self.endpoint.wants_cache_marks) {
            let [written, read] = [cache.cache_creation_tokens, cache.cached_tokens].map(|n| f64::from(n.unwrap_or(0)));
            reservation.adjust_cost(written * (CACHE_PRICES.0 - 1.0) + read * (CACHE_PRICES.1 - 1.0));
        }
        let is_at_allowance = self.output_limit(reservation.allowance).map(u64::from) == Some(reservation.allowance);
        match reason {
            Some(StopReason::ContentFilter(why)) => Err(ModelError::Stop(Stop::Declined(why))),
            Some(StopReason::Other(why)) if FAILED_ENDINGS.contains(&why.as_str()) => {
                Err(ModelError::passing(format!("its reply ended with {why}")))
            }
            Some(StopReason::MaxTokens(_)) if is_at_allowance => {
                Err(ModelError::Stop(Stop::OverBudget("the budget ran out during the reply".to_owned())))
            }
            _ => Ok(Reply {
                model: self.model.to_owned(),
                message,
                is_cut: matches!(reason, Some(StopReason::MaxTokens(_))),
            }),
        }
    }

    fn check_identity(&self, named: Option<&String>) -> Result<(), ModelError> {
        match &self.card.identity {
            Some(expected) if !named.is_some_and(|named| wildcard(expected, named)) => {
                let named = named.map_or("no model", String::as_str);
                Err(ModelError::Unusable(format!(
                    "its server answers as {named:.100}, and its card expects {expected}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// With the check on, this is the first that anyone sees of the reply.
    fn checked(&self, reply: Reply) -> Result<Reply, ModelError> {
        if self.context.chat().check_replies == Some(true) {
            if let Some(objection) = screen_reply(reply.message.text()) {
                return Err(ModelError::Stop(Stop::Withheld(objection.reason)));
            }
            self.question.tell(AgentEvent::Text(reply.message.text()));
        }
        Ok(reply)
    }

    /// A provider's complaint may quote the key.
    fn masked(&self, mut model_error: ModelError) -> ModelError {
        if let ModelError::Unusable(cause)
        | ModelError::Down(cause)
        | ModelError::Busy(cause)
        | ModelError::Overflow(cause)
        | ModelError::Transient { cause, .. } = &mut model_error
        {
            *cause = Masker::new(self.context).mask(cause).to_string();
        }
        model_error
    }
}
