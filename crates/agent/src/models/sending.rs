//! One request to one model: the choke point, then the stream, then the receipt.

use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

use aforge_core::{Digest, Ending, ModelCall, ModelCard, Operation, Output, RuleId, wildcard};
use aforge_engine::{Authorized, ProjectContext, Request, RunOptions, WorkResult, retry_while_held};
use aforge_federation::{http_client, root_cause};
use aforge_judge::screen_reply;
use aforge_vault::Vault;
use futures_util::StreamExt;
use genai::chat::{ChatOptions, ChatRequest, ChatStreamEvent, StopReason};
use genai::resolver::AuthData;
use genai::{Client, ModelIden, ServiceTarget};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::{ModelError, ModelRequest, Models, Reply, Stop, wire};
use crate::budget::BudgetReservation;
use crate::message::tokens_in;
use crate::{AgentError, AgentEvent, Masker, Message, ToolSpec};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const HALT_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Providers refuse a limit above what a model can give, so a larger allowance is kept only by cutting the stream.
const SAFE_OUTPUT_LIMIT: u64 = 4096;
const MAX_REPLY_LEN: usize = 8 << 20;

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
        let request = wire::request(self.model, question.system, question.messages, &tools);
        let sent = Output::of_json(&json!(request));
        let input = tokens_in(question.system.len() + json!(tools).to_string().len())
            + question.messages.iter().map(Message::tokens).sum::<u64>();
        if let Some(max) = self.card.context_tokens.filter(|max| input > max.get().into()) {
            return Err(ModelError::Unusable(format!("about {input} tokens do not fit its context of {max}")));
        }
        let mut reservation = question.budget.open(self.endpoint.price, input).map_err(ModelError::OverBudget)?;

        let mut vault = engine.vault_for(self.context).map_err(AgentError::from)?;
        let authorized = self.authorize(&mut vault, sent.digest).inspect_err(|_| reservation.correct(Some(0), None))?;
        let running = authorized.begin(&mut vault, self.context).map_err(AgentError::from)?;
        let mut has_begun = false;
        let reply = self.models.runtime.block_on(self.stream(request, &mut reservation, &mut has_begun));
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
        reply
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

    fn client(&self) -> Result<Client, ModelError> {
        let mut clients = self.models.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&self.endpoint.url) {
            return Ok(client.clone());
        }
        let web = http_client(&self.endpoint.url).build().map_err(|error| ModelError::Unusable(root_cause(error)))?;
        let client = Client::builder().with_reqwest(web).build().map_err(|error| wire::model_error(&error))?;
        Ok(clients.entry(self.endpoint.url.clone()).or_insert(client).clone())
    }

    fn target(&self) -> ServiceTarget {
        let Endpoint { adapter, url, key, id, .. } = self.endpoint;
        // The library always sends a key, and a server that wants none ignores it.
        let auth = AuthData::from_single(key.as_deref().unwrap_or("none"));
        let endpoint = genai::resolver::Endpoint::from_owned(url.as_str());
        ServiceTarget { endpoint, auth, model: ModelIden::new(*adapter, id.as_str()) }
    }

    fn options(&self, allowance: u64, named: Arc<OnceLock<String>>) -> ChatOptions {
        let limit = self.card.output_tokens.map(|max| allowance.min(max.get().into()));
        let max_tokens = limit.or((allowance <= SAFE_OUTPUT_LIMIT).then_some(allowance)).map(|limit| limit as u32);
        let options = ChatOptions { max_tokens, ..ChatOptions::default() };
        let options =
            options.with_capture_usage(true).with_capture_tool_calls(true).with_capture_reasoning_content(true);
        options.with_raw_frame_fn(move |_, frame| {
            let name = named.get().is_none().then(|| wire::model_named_in(&frame.json()?)).flatten();
            name.into_iter().for_each(|name| _ = named.set(name));
        })
    }

    /// Tool calls come out only with the end of a whole reply, so a broken stream has had no effect.
    async fn stream(
        &self,
        request: ChatRequest,
        reservation: &mut BudgetReservation<'_>,
        has_begun: &mut bool,
    ) -> Result<Reply, ModelError> {
        let (question, named) = (self.question, Arc::new(OnceLock::new()));
        let (client, options) = (self.client()?, self.options(reservation.allowance, named.clone()));
        let started = client.exec_chat_stream(self.target(), request, Some(&options)).await;
        let mut events = started.map_err(|error| wire::model_error(&error))?.stream;
        let chat = self.context.chat();
        let timeout = chat.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()));
        let (mut text, mut heard, mut bytes, mut chunks) = (String::new(), Instant::now(), 0, 0);
        let (mut ticks, is_shown) = (tokio::time::interval(HALT_POLL_INTERVAL), chat.check_replies != Some(true));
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
            let event = event.ok_or_else(|| ModelError::passing("its stream ended before the reply did".to_owned()))?;
            let event = event.map_err(|error| wire::model_error(&error))?;
            if matches!(event, ChatStreamEvent::Start | ChatStreamEvent::Heartbeat) {
                continue;
            }
            (heard, *has_begun) = (Instant::now(), true);
            self.check_identity(named.get())?;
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
                let count =
                    |tokens: Option<i32>| tokens.and_then(|tokens| u64::try_from(tokens).ok()).filter(|n| *n > 0);
                let (usage, reason) =
                    (end.captured_usage.clone().unwrap_or_default(), end.captured_stop_reason.clone());
                let message = wire::message(self.model, text, end);
                let estimate = message.tokens().max(tokens_in(bytes));
                reservation.correct(count(usage.prompt_tokens), count(usage.completion_tokens).or(Some(estimate)));
                let is_cut = matches!(reason, Some(StopReason::MaxTokens(_)));
                return match options.max_tokens.filter(|limit| is_cut && u64::from(*limit) == reservation.allowance) {
                    Some(_) => {
                        Err(ModelError::Stop(Stop::OverBudget("the budget ran out during the reply".to_owned())))
                    }
                    None => Ok(Reply { model: self.model.to_owned(), message, is_cut }),
                };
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
        if let ModelError::Unusable(cause) | ModelError::Down(cause) | ModelError::Transient { cause, .. } =
            &mut model_error
        {
            *cause = Masker::new(self.context).mask(cause).to_string();
        }
        model_error
    }
}
