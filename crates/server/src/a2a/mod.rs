//! A2A 1.0 over JSON-RPC. A task is one call of a tool, which takes the same path as any other.

mod answers;
mod card;
mod records;
mod work;

use std::convert::Infallible;
use std::sync::Arc;

use a2a::{
    A2AError, GetTaskRequest, JsonRpcId, JsonRpcRequest, JsonRpcResponse, ListTasksRequest, ListTasksResponse,
    SendMessageRequest, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent, methods,
};
use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) use self::card::card;
pub(crate) use self::records::Tasks;
use crate::{ApiError, Server};
use aforge_tools::Caller;

const DEFAULT_PAGE: i32 = 50;
const MAX_PAGE_BYTES: i32 = 100;

enum RpcResult {
    Whole(Value),
    /// A stream of one.
    Event(Value),
    /// The task as it now is, and then each change until it ends.
    Stream(Box<Task>),
}

impl From<ApiError> for A2AError {
    fn from(fault: ApiError) -> Self {
        match fault {
            ApiError::Invalid(why) => Self::invalid_params(why),
            other => Self::internal(other.to_string()),
        }
    }
}

pub(crate) async fn answer(server: Arc<Server>, caller: Caller, version: &str, body: &[u8]) -> Response {
    let request = serde_json::from_slice::<Value>(body)
        .map_err(|error| A2AError::parse_error(format!("the body is not JSON: {error}")));
    let request = request.and_then(|json| {
        serde_json::from_value::<JsonRpcRequest>(json).map_err(|error| A2AError::invalid_request(error.to_string()))
    });
    let id = request.as_ref().map_or(JsonRpcId::Null, |request| request.id.clone());
    let answer = match request {
        Ok(request) if request.jsonrpc != "2.0" => Err(A2AError::invalid_request("`jsonrpc` must be \"2.0\"")),
        // With no header, the protocol says that a client means 0.3.
        Ok(_) if version != a2a::VERSION && !version.starts_with("1.0.") => Err(A2AError::new(
            a2a::error_code::VERSION_NOT_SUPPORTED,
            "this agent speaks only A2A 1.0; send `A2A-Version: 1.0`",
        )),
        Ok(request) => dispatch(&server, &caller, request).await,
        Err(error) => Err(error),
    };
    match answer {
        Ok(RpcResult::Whole(result)) => Json(JsonRpcResponse::success(id, result)).into_response(),
        Err(error) => Json(JsonRpcResponse::error(id, error.to_jsonrpc_error())).into_response(),
        Ok(RpcResult::Event(result)) => {
            let event = Event::default().data(json!(JsonRpcResponse::success(id, result)).to_string());
            Sse::new(stream::iter([Ok::<_, Infallible>(event)])).into_response()
        }
        Ok(RpcResult::Stream(task)) => {
            let first = stream::iter([StreamResponse::Task(*task.clone())]);
            let later = stream::unfold(*task, move |known| next_events(server.clone(), known)).flat_map(stream::iter);
            let framed = move |event| {
                Ok::<_, Infallible>(
                    Event::default().data(json!(JsonRpcResponse::success(id.clone(), json!(event))).to_string()),
                )
            };
            Sse::new(first.chain(later).map(framed)).keep_alive(KeepAlive::default()).into_response()
        }
    }
}

async fn dispatch(server: &Arc<Server>, caller: &Caller, request: JsonRpcRequest) -> Result<RpcResult, A2AError> {
    fn read<T: DeserializeOwned>(params: Option<Value>) -> Result<T, A2AError> {
        serde_json::from_value(params.unwrap_or(json!({}))).map_err(|error| A2AError::invalid_params(error.to_string()))
    }
    let whole = |result| Ok(RpcResult::Whole(result));
    match request.method.as_str() {
        method @ (methods::SEND_MESSAGE | methods::SEND_STREAMING_MESSAGE) => {
            let SendMessageRequest { message, configuration, .. } = read(request.params)?;
            if configuration.as_ref().is_some_and(|wanted| wanted.task_push_notification_config.is_some()) {
                return Err(A2AError::push_notification_not_supported());
            }
            if let Some(reply) = answers::take(server, caller, &message).await? {
                return Ok(if method == methods::SEND_MESSAGE {
                    RpcResult::Whole(reply)
                } else {
                    RpcResult::Event(reply)
                });
            }
            let mut task = server.take_message(caller, message).await?;
            if method == methods::SEND_STREAMING_MESSAGE {
                return Ok(RpcResult::Stream(task.into()));
            }
            let waits = configuration.as_ref().is_none_or(|wanted| wanted.return_immediately != Some(true));
            while waits
                && matches!(task.status.state, TaskState::Submitted | TaskState::Working)
                && let Some(changed) = server.next_state(&task).await
            {
                task = changed;
            }
            whole(json!({"task": with_history(task, configuration.and_then(|wanted| wanted.history_length))}))
        }
        methods::GET_TASK => {
            let GetTaskRequest { id, history_length, .. } = read(request.params)?;
            whole(json!(with_history(server.task(caller, &id).await?, history_length)))
        }
        methods::CANCEL_TASK => {
            whole(json!(server.cancel_task(caller, &read::<GetTaskRequest>(request.params)?.id).await?))
        }
        methods::SUBSCRIBE_TO_TASK => match server.task(caller, &read::<GetTaskRequest>(request.params)?.id).await? {
            task if task.status.state.is_terminal() => {
                Err(A2AError::unsupported_operation("the task has ended; call GetTask"))
            }
            task => Ok(RpcResult::Stream(task.into())),
        },
        methods::LIST_TASKS => whole(json!(list(server, caller, read(request.params)?).await?)),
        methods::GET_EXTENDED_AGENT_CARD => Err(A2AError::unsupported_operation("there is no extended card")),
        method if methods::is_valid(method) => Err(A2AError::push_notification_not_supported()),
        method => Err(A2AError::method_not_found(&format!("{method:.100}"))),
    }
}

/// A stream stays open while its task waits for a person, as the protocol asks.
async fn next_events(server: Arc<Server>, known: Task) -> Option<(Vec<StreamResponse>, Task)> {
    if known.status.state.is_terminal() || known.status.state == TaskState::InputRequired {
        return None;
    }
    let task = server.next_state(&known).await?;
    let (task_id, context_id, status) = (task.id.clone(), task.context_id.clone(), task.status.clone());
    let made = task.artifacts.iter().flatten().cloned().map(|artifact| {
        let (task_id, context_id) = (task_id.clone(), context_id.clone());
        StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
            task_id,
            context_id,
            artifact,
            append: None,
            last_chunk: Some(true),
            metadata: None,
        })
    });
    let mut events: Vec<_> = made.collect();
    events.push(StreamResponse::StatusUpdate(TaskStatusUpdateEvent { task_id, context_id, status, metadata: None }));
    Some((events, task))
}

fn with_history(mut task: Task, length: Option<i32>) -> Task {
    if let Some((history, length)) = task.history.as_mut().zip(length) {
        history.drain(..history.len().saturating_sub(length.max(0) as usize));
    }
    task
}

async fn list(server: &Server, caller: &Caller, wanted: ListTasksRequest) -> Result<ListTasksResponse, A2AError> {
    let page_size = wanted.page_size.filter(|size| *size != 0).unwrap_or(DEFAULT_PAGE);
    let start = wanted.page_token.as_deref().filter(|token| !token.is_empty()).unwrap_or("0").parse::<i32>().ok();
    let Some(start) = start.filter(|start| *start >= 0 && (1..=MAX_PAGE_BYTES).contains(&page_size)) else {
        return Err(A2AError::invalid_params("give a pageSize from 1 to 100, and a pageToken from the last page"));
    };
    let empty = ListTasksResponse { tasks: Vec::new(), next_page_token: String::new(), page_size, total_size: 0 };
    let add = move |page: &mut ListTasksResponse, mut task: Task| {
        let fits = wanted.context_id.as_ref().is_none_or(|id| id.is_empty() || *id == task.context_id)
            && wanted
                .status
                .as_ref()
                .is_none_or(|state| *state == TaskState::Unspecified || *state == task.status.state)
            && task.status.timestamp >= wanted.status_timestamp_after;
        page.total_size += i32::from(fits);
        match page.total_size - start {
            place if !fits || place < 1 => {}
            place if place > page_size => page.next_page_token = (start + page_size).to_string(),
            _ => {
                task.artifacts.take_if(|_| wanted.include_artifacts != Some(true));
                page.tasks.push(with_history(task, wanted.history_length));
            }
        }
    };
    Ok(server.tasks.fold(Some(caller.name.clone()), empty, move |page, record| add(page, record.task)).await?)
}
