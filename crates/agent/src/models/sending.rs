//! One request to one model: the choke point, then the stream, then the receipt.

use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

use aforge_core::{Action, Actor, Digest, Ending, ModelCall, ModelCard, Operation, Output, wildcard};
use aforge_federation::{http_client, root_cause};
use aforge_forge::{Cleared, DEGRADED_RULE, RATE_RULE, Vault, Workplace, screen_reply};
use futures_util::StreamExt;
use genai::chat::{ChatOptions, ChatRequest, ChatStreamEvent, StopReason};
use genai::resolver::AuthData;
use genai::{Client, ModelIden, ServiceTarget};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::{Models, Question, Reply, Stop, Trouble, wire};
use crate::budget::Tab;
use crate::message::tokens_in;
use crate::{AgentError, Masker, Message, News, ToolSpec};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const HALT_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Providers refuse a limit above what a model can give, so a larger allowance is kept only by cutting the stream.
const SAFE_OUTPUT_LIMIT: u64 = 4096;
const MAX_REPLY_LEN: usize = 8 << 20;

pub(super) struct Sending<'a> {
    pub models: &'a Models,
    pub workplace: &'a Workplace,
    pub question: &'a Question<'a>,
    pub model: &'a str,
    pub card: &'a ModelCard,
    pub endpoint: &'a Endpoint,
}

impl Sending<'_> {
    pub(super) fn send(&self) -> Result<Reply, Trouble> {
        let (forge, question) = (&self.models.forge, self.question);
        let tools: Vec<&ToolSpec> = question.tools.iter().filter(|tool| self.card.grants(&tool.name)).collect();
        let request = wire::request(self.model, question.system, question.messages, &tools);
        let sent = Output::of_json(&json!(request));
        let input = tokens_in(question.system.len() + json!(tools).to_string().len())
            + question.messages.iter().map(Message::tokens).sum::<u64>();
        if let Some(max) = self.card.context_tokens.filter(|max| input > max.get().into()) {
            return Err(Trouble::Unusable(format!("about {input} tokens do not fit its context of {max}")));
        }
        let mut tab = question.budget.open(self.endpoint.price, input).map_err(Trouble::Dear)?;

        let mut vault = forge.vault_for(self.workplace).map_err(AgentError::from)?;
        let cleared = self.clear(&mut vault, sent.digest).inspect_err(|_| tab.correct(Some(0), None))?;
        let open = forge.open_call((&mut vault, self.workplace), cleared).map_err(AgentError::from)?;
        let mut has_begun = false;
        let reply = self.models.runtime.block_on(self.stream(request, &mut tab, &mut has_begun));
        let reply = reply.and_then(|reply| self.checked(reply)).map_err(|trouble| self.masked(trouble));
        match (&reply, has_begun) {
            (Ok(_), _) => question.tell(News::Replied),
            (Err(_), true) => question.tell(News::Withdrawn),
            (Err(_), false) => tab.correct(Some(0), None),
        }
        let outcome = match &reply {
            Ok(reply) => (Ending::Exited(0), Some(Output::of_json(&json!(reply.message)))),
            Err(Trouble::Stop(Stop::Interrupted)) => (Ending::Signalled(2), None),
            Err(Trouble::Stop(Stop::Halted)) => (Ending::Halted, None),
            Err(trouble) => (Ending::Failed(trouble.to_string()), None),
        };
        let outcome = (outcome.0, outcome.1, Some(tab.tokens()));
        forge.close_call((&mut vault, self.workplace), open, outcome).map_err(AgentError::from)?;
        reply
    }

    fn clear(&self, vault: &mut Vault, input: Digest) -> Result<Cleared, Trouble> {
        let (question, host) = (self.question, self.endpoint.host.clone());
        let action = Action {
            actor: Actor { model: Some(self.model.to_owned()), ..question.actor.clone() },
            session: question.session.map(str::to_owned),
            ..self.workplace.action(Operation::Ask(ModelCall { host, input, said: question.said() }.into()))
        };
        loop {
            let passage = self.models.forge.clear_call((vault, self.workplace), action.clone(), question.evidence);
            let refusal = match passage.map_err(AgentError::from)? {
                Ok((cleared, _)) => return Ok(cleared),
                Err(refusal) => refusal,
            };
            let cause = refusal.ruling.reason.clone();
            match (refusal.ruling.findings.first().map(|worst| worst.rule.as_str()), self.card.calls_per_minute) {
                (Some(DEGRADED_RULE), _) => return Err(Trouble::Degraded(refusal.into())),
                (Some(RATE_RULE), Some(max)) => {
                    let wait =
                        vault.wait_for_model(self.model, max.get(), Timestamp::now()).map_err(AgentError::from)?;
                    return Err(Trouble::Passing { cause, after: Some(wait.unwrap_or_default().unsigned_abs()) });
                }
                _ if refusal.ticket.as_ref().is_some_and(|ticket| question.audience.has_answer(&ticket.id)) => {}
                _ => return Err(Trouble::Stop(Stop::Refused(refusal.into()))),
            }
        }
    }

    fn client(&self) -> Result<Client, Trouble> {
        let mut clients = self.models.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&self.endpoint.url) {
            return Ok(client.clone());
        }
        let web = http_client(&self.endpoint.url).build().map_err(|error| Trouble::Unusable(root_cause(error)))?;
        let client = Client::builder().with_reqwest(web).build().map_err(|error| wire::trouble(&error))?;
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
    async fn stream(&self, request: ChatRequest, tab: &mut Tab<'_>, has_begun: &mut bool) -> Result<Reply, Trouble> {
        let (question, named) = (self.question, Arc::new(OnceLock::new()));
        let (client, options) = (self.client()?, self.options(tab.allowance, named.clone()));
        let started = client.exec_chat_stream(self.target(), request, Some(&options)).await;
        let mut events = started.map_err(|error| wire::trouble(&error))?.stream;
        let chat = self.workplace.chat();
        let timeout = chat.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()));
        let (mut text, mut heard, mut bytes, mut chunks) = (String::new(), Instant::now(), 0, 0);
        let (mut ticks, is_shown) = (tokio::time::interval(HALT_POLL_INTERVAL), chat.check_replies != Some(true));
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = question.stop.cancelled() => return Err(Trouble::Stop(Stop::Interrupted)),
                _ = ticks.tick() => match heard.elapsed() > timeout {
                    _ if self.models.forge.was_seen_halted() => return Err(Trouble::Stop(Stop::Halted)),
                    true => return Err(Trouble::passing(format!("it sent nothing for {} seconds", timeout.as_secs()))),
                    false => continue,
                },
            };
            let event = event.ok_or_else(|| Trouble::passing("its stream ended before the reply did".to_owned()))?;
            let event = event.map_err(|error| wire::trouble(&error))?;
            if matches!(event, ChatStreamEvent::Start | ChatStreamEvent::Heartbeat) {
                continue;
            }
            (heard, *has_begun) = (Instant::now(), true);
            self.check_identity(named.get())?;
            let (news, length) = match &event {
                ChatStreamEvent::Chunk(chunk) => (Some(News::Text(&chunk.content)), chunk.content.len()),
                ChatStreamEvent::ReasoningChunk(chunk) => (Some(News::Thought(&chunk.content)), chunk.content.len()),
                _ => (None, 0),
            };
            if let Some(News::Text(more)) = news {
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
                tab.correct(count(usage.prompt_tokens), count(usage.completion_tokens).or(Some(estimate)));
                let is_cut = matches!(reason, Some(StopReason::MaxTokens(_)));
                return match options.max_tokens.filter(|limit| is_cut && u64::from(*limit) == tab.allowance) {
                    Some(_) => Err(Trouble::Stop(Stop::OverBudget("the budget ran out during the reply".to_owned()))),
                    None => Ok(Reply { model: self.model.to_owned(), message, is_cut }),
                };
            }
            let counted = tokens_in(bytes).max(chunks);
            (bytes, chunks) = (bytes + length, chunks + 1);
            tab.add_output(tokens_in(bytes).max(chunks) - counted)
                .map_err(|why| Trouble::Stop(Stop::OverBudget(why)))?;
            if bytes > MAX_REPLY_LEN {
                return Err(Trouble::Unusable("its reply is over the limit of 8 MiB".to_owned()));
            }
        }
    }

    fn check_identity(&self, named: Option<&String>) -> Result<(), Trouble> {
        match &self.card.identity {
            Some(expected) if !named.is_some_and(|named| wildcard(expected, named)) => {
                let named = named.map_or("no model", String::as_str);
                Err(Trouble::Unusable(format!("its server answers as {named:.100}, and its card expects {expected}")))
            }
            _ => Ok(()),
        }
    }

    /// With the check on, this is the first that anyone sees of the reply.
    fn checked(&self, reply: Reply) -> Result<Reply, Trouble> {
        if self.workplace.chat().check_replies == Some(true) {
            if let Some(objection) = screen_reply(reply.message.text()) {
                return Err(Trouble::Stop(Stop::Withheld(objection.reason)));
            }
            self.question.tell(News::Text(reply.message.text()));
        }
        Ok(reply)
    }

    /// A provider's complaint may quote the key.
    fn masked(&self, mut trouble: Trouble) -> Trouble {
        if let Trouble::Unusable(cause) | Trouble::Down(cause) | Trouble::Passing { cause, .. } = &mut trouble {
            *cause = Masker::new(self.workplace).mask(cause).to_string();
        }
        trouble
    }
}
