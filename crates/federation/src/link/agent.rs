//! An A2A agent, offered as three tools. It is sent the caller's authority, and never the caller's key.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use a2a::{AgentCard, JsonRpcResponse, Message, Part, PartContent, Role, StreamResponse, Task, TaskState, methods};
use aforge_engine::DelegatedScope;
use futures_util::StreamExt;
use reqwest::{Method, Response, Url};
use rmcp::model::{CallToolResult, ContentBlock, ServerResult, Tool};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::bounds::parsed;
use super::http::{Web, is_event_stream, status_in_words};
use super::{Failure, Listing, Outgoing, fit_to_show};
use crate::Progress;

const CARD_PATH: &str = "/.well-known/agent-card.json";
const POLLS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
const CANCELLING_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Agent {
    web: Web,
    known: Mutex<Option<Known>>,
}

#[derive(Clone)]
struct Known {
    endpoint: Url,
    tenant: Option<String>,
    streams: bool,
    identity: (String, String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    message: Option<String>,
    data: Option<Value>,
    task_id: Option<String>,
    context_id: Option<String>,
}

enum Reply {
    Task(Box<Task>),
    Message(Message),
}

impl Agent {
    pub(super) fn new(web: Web) -> Self {
        Self { web, known: Mutex::default() }
    }

    fn known(&self) -> Option<Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn identity(&self) -> Option<(String, String)> {
        self.known().map(|known| known.identity)
    }

    pub(super) async fn list(&self) -> Result<Listing, String> {
        let mut address = self.web.url.clone();
        if !address.path().ends_with(".json") {
            address.set_path(&format!("{}{CARD_PATH}", self.web.url.path().trim_end_matches('/')));
        }
        let response =
            self.web.send(self.web.request(Method::GET, address).header(a2a::SVC_PARAM_VERSION, a2a::VERSION)).await?;
        if !response.status().is_success() {
            return Err(status_in_words(response.status()));
        }
        let card: AgentCard =
            self.web.json(response).await.map_err(|cause| format!("it has no A2A 1.0 card: {cause}"))?;
        let mut interfaces = card.supported_interfaces.iter();
        let interface = interfaces.find(|way| {
            way.protocol_binding == a2a::TRANSPORT_PROTOCOL_JSONRPC && way.protocol_version.starts_with("1.")
        });
        let interface = interface.ok_or("its card offers no JSON-RPC interface for A2A 1.0")?;
        // A card cannot send the user's token, or the work, to another host.
        let mut endpoint = self.web.url.clone();
        endpoint.set_path(self.web.url.join(&interface.url).map_err(|_| "its card's interface has no URL")?.path());
        let (tenant, streams) = (interface.tenant.clone(), card.capabilities.streaming == Some(true));
        let known = Known { endpoint, tenant, streams, identity: (card.name.clone(), card.version.clone()) };
        *self.known.lock().unwrap_or_else(PoisonError::into_inner) = Some(known);
        Ok(Listing { tools: tools_of(&card), ..Listing::default() })
    }

    pub(super) async fn send(
        &self,
        outgoing: Outgoing,
        progress: Option<&mpsc::Sender<Progress>>,
        stopped: impl Future<Output = Failure>,
    ) -> Result<ServerResult, Failure> {
        let arguments: Arguments = serde_json::from_value(outgoing.arguments.into())
            .map_err(|error| Failure::Refused(format!("the arguments do not fit the schema: {error}")))?;
        let mut begun = None;
        let work = async {
            match outgoing.name.as_str() {
                "get_task" => self.ask(methods::GET_TASK, json!({"id": arguments.task_id})).await.map(Reply::Task),
                "cancel_task" => {
                    self.ask(methods::CANCEL_TASK, json!({"id": arguments.task_id})).await.map(Reply::Task)
                }
                _ => self.delegate(arguments, &outgoing.authority, progress, &mut begun).await,
            }
        };
        let failure = tokio::select! {
            biased;
            reply = work => return reply.map(|reply| ServerResult::CallToolResult(result_of(reply))),
            failure = stopped => failure,
        };
        if let Some(id) = begun {
            // An agent that cannot be told has gone.
            let _ = timeout(CANCELLING_TIMEOUT, self.ask::<Value>(methods::CANCEL_TASK, json!({"id": id}))).await;
        }
        Err(failure)
    }

    /// The message is sent once. If its stream breaks, the task is followed by asking, which has no effect.
    async fn delegate(
        &self,
        arguments: Arguments,
        authority: &DelegatedScope,
        progress: Option<&mpsc::Sender<Progress>>,
        begun: &mut Option<String>,
    ) -> Result<Reply, Failure> {
        let parts: Vec<Part> =
            arguments.message.map(Part::text).into_iter().chain(arguments.data.map(Part::data)).collect();
        if parts.is_empty() {
            return Err(Failure::Refused("give a `message`, or `data`".to_owned()));
        }
        let metadata = Some([("aforge".to_owned(), json!(authority))].into());
        let message = Message {
            task_id: arguments.task_id,
            context_id: arguments.context_id,
            metadata,
            ..Message::new(Role::User, parts)
        };
        let method = if self.known().is_some_and(|known| known.streams) {
            methods::SEND_STREAMING_MESSAGE
        } else {
            methods::SEND_MESSAGE
        };
        let response = self
            .post(
                method,
                json!({"message": message, "configuration": {"returnImmediately": method == methods::SEND_MESSAGE}}),
            )
            .await?;
        let mut events = match is_event_stream(&response) {
            true => self
                .web
                .events::<JsonRpcResponse>(response, true)
                .filter_map(async |event| parsed(event.ok()?.data?.as_bytes()).ok())
                .boxed(),
            false => futures_util::stream::iter([self.web.json(response).await.map_err(Failure::Broken)?]).boxed(),
        };
        let mut count = 0.0;
        while let Some(event) = events.next().await {
            let (id, status) = match result_in(event)? {
                StreamResponse::Message(message) => return Ok(Reply::Message(message)),
                StreamResponse::Task(task) if is_at_rest(&task.status.state) => return Ok(Reply::Task(task.into())),
                StreamResponse::Task(task) => (task.id, task.status),
                StreamResponse::StatusUpdate(update) => (update.task_id, update.status),
                StreamResponse::ArtifactUpdate(_) => continue,
            };
            (*begun, count) = (Some(id), count + 1.0);
            let message = status.message.as_ref().and_then(Message::text).map(fit_to_show);
            // A caller that cannot keep up misses some.
            let _ = progress.map(|follower| follower.try_send(Progress { done: count, total: None, message }));
            if is_at_rest(&status.state) {
                break;
            }
        }
        let (id, [mut pause, longest]) =
            (begun.clone().ok_or(Failure::Broken("its reply ended before it named a task".to_owned()))?, POLLS);
        loop {
            match self.ask::<Box<Task>>(methods::GET_TASK, json!({"id": id})).await {
                Ok(task) if is_at_rest(&task.status.state) => return Ok(Reply::Task(task)),
                Err(Failure::Broken(cause) | Failure::Refused(cause)) if pause == longest => {
                    return Err(Failure::Refused(format!(
                        "its task {id:.100} could not be followed, and may still be running: {cause}"
                    )));
                }
                _ => {}
            }
            sleep(pause).await;
            pause = longest.min(pause * 2);
        }
    }

    async fn post(&self, method: &str, mut params: Value) -> Result<Response, Failure> {
        let known = self.known().ok_or(Failure::Broken("its card has not been read".to_owned()))?;
        if let Some((params, tenant)) = params.as_object_mut().zip(known.tenant) {
            params.insert("tenant".to_owned(), tenant.into());
        }
        let request = self.web.request(Method::POST, known.endpoint).header(a2a::SVC_PARAM_VERSION, a2a::VERSION);
        self.web
            .send(request.json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})))
            .await
            .map_err(Failure::Broken)
    }

    async fn ask<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, Failure> {
        result_in(self.web.json(self.post(method, params).await?).await.map_err(Failure::Broken)?)
    }
}

fn result_in<T: DeserializeOwned>(response: JsonRpcResponse) -> Result<T, Failure> {
    match response.error {
        Some(error) => Err(Failure::Refused(format!("{:.4000} ({})", error.message, error.code))),
        None => serde_json::from_value(response.result.unwrap_or_default())
            .map_err(|_| Failure::Broken("its result does not have the form that A2A gives it".to_owned())),
    }
}

fn is_at_rest(state: &TaskState) -> bool {
    state.is_terminal() || matches!(state, TaskState::InputRequired | TaskState::AuthRequired)
}

fn tools_of(card: &AgentCard) -> Vec<Tool> {
    let skills: String = card.skills.iter().map(|skill| format!("\n- {}: {}", skill.name, skill.description)).collect();
    let text = |description: &str| json!({"type": "string", "description": description});
    let tool = |name: &'static str, description: String, schema: Value| {
        Tool::new(name, description, schema.as_object().cloned().unwrap_or_default())
    };
    let by_id = json!({"type": "object", "properties": {"task_id": text("From delegate.")}, "required": ["task_id"]});
    let delegation = json!({"type": "object", "properties": {
        "message": text("What the agent should do."),
        "data": {"type": "object", "description": "Sent as a data part."},
        "task_id": text("To answer a task that waits for input."),
        "context_id": text("To go on from an earlier task."),
    }});
    vec![
        tool(
            "delegate",
            format!("Hand work to the agent {}, and wait for it. {}{skills}", card.name, card.description),
            delegation,
        ),
        tool(
            "get_task",
            "Learn the state and the results of a task that was handed to this agent.".to_owned(),
            by_id.clone(),
        ),
        tool("cancel_task", "Stop a task that was handed to this agent.".to_owned(), by_id),
    ]
}

fn result_of(reply: Reply) -> CallToolResult {
    let (mut fields, parts, has_failed) = match reply {
        Reply::Message(message) => (json!({"context_id": message.context_id}), message.parts, false),
        Reply::Task(task) => {
            let Task { id, context_id, status, artifacts, .. } = *task;
            let has_failed = matches!(status.state, TaskState::Failed | TaskState::Rejected);
            let made = artifacts.into_iter().flatten().flat_map(|artifact| artifact.parts);
            let parts = made.chain(status.message.into_iter().flat_map(|message| message.parts)).collect();
            (json!({"task_id": id, "context_id": context_id, "state": status.state}), parts, has_failed)
        }
    };
    let as_text =
        |part: &Part| if let PartContent::Text(text) = &part.content { text.clone() } else { json!(part).to_string() };
    let content = parts.iter().map(as_text).chain([fields.to_string()]).map(ContentBlock::text).collect();
    fields.as_object_mut().into_iter().for_each(|fields| drop(fields.insert("parts".to_owned(), json!(parts))));
    let mut result = if has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) };
    result.structured_content = Some(fields);
    result
}
