//! Ollama's own chat protocol. The client library cannot send `num_ctx`, without which Ollama silently drops the
//! oldest messages.

use futures_util::{Stream, StreamExt, stream};
use genai::chat::{ChatStreamEvent, ContentPart, MessageContent, StreamChunk, StreamEnd, ToolCall, Usage};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::endpoint::Endpoint;
use super::failures::{of_answer, of_error_in_stream, of_transport};
use super::{MAX_REPLY_LEN, ModelError};
use crate::ToolSpec;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    message: Said,
    done: bool,
    done_reason: Option<String>,
    prompt_eval_count: Option<i32>,
    eval_count: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Said {
    content: String,
    thinking: String,
    tool_calls: Vec<Call>,
}

#[derive(Deserialize)]
struct Call {
    #[serde(default)]
    id: String,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub(super) fn request(
    endpoint: &Endpoint,
    messages: Vec<Value>,
    tools: &[&ToolSpec],
    max_tokens: Option<u32>,
) -> Value {
    let described = |ToolSpec { name, description, schema, .. }: &ToolSpec| json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}});
    let mut options = serde_json::Map::from_iter([("num_ctx".to_owned(), json!(endpoint.context_tokens))]);
    options.extend(max_tokens.map(|max| ("num_predict".to_owned(), json!(max))));
    let tools: Vec<Value> = tools.iter().copied().map(described).collect();
    // Without `truncate`, a request that is too long is cut, and not refused.
    json!({"model": endpoint.id, "messages": messages, "tools": tools, "options": options, "stream": true, "truncate": false})
}

/// Sends the request. `on_frame` sees each line of the answer.
pub(super) async fn stream<F: Fn(&Value)>(
    client: &reqwest::Client,
    endpoint: &Endpoint,
    request: &Value,
    on_frame: F,
) -> Result<impl Stream<Item = Result<ChatStreamEvent, ModelError>> + use<F>, ModelError> {
    let post = client.post(format!("{}api/chat", endpoint.url)).json(request);
    let post = endpoint.key.iter().fold(post, |post, key| post.bearer_auth(key));
    let response = post.send().await.map_err(|error| of_transport(&error))?;
    if !response.status().is_success() {
        let (status, headers) = (response.status(), response.headers().clone());
        return Err(of_answer(status, &headers, &response.text().await.unwrap_or_default()));
    }
    let bytes = StreamReader::new(response.bytes_stream().map(|chunk| chunk.map_err(std::io::Error::other)));
    let mut calls = Vec::new();
    Ok(FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_REPLY_LEN)).flat_map(move |line| {
        let events =
            line.map_err(|error| of_transport(&error)).and_then(|line| events_in(&line, &mut calls, &on_frame));
        stream::iter(events.map_or_else(|error| vec![Err(error)], |events| events.into_iter().map(Ok).collect()))
    }))
}

fn events_in(
    line: &str,
    calls: &mut Vec<ContentPart>,
    on_frame: impl Fn(&Value),
) -> Result<Vec<ChatStreamEvent>, ModelError> {
    if line.trim().is_empty() {
        return Ok(Vec::new());
    }
    let unreadable = |error| ModelError::passing(format!("its stream cannot be read ({error})"));
    let frame: Value = serde_json::from_str(line).map_err(unreadable)?;
    if frame.get("error").is_some() {
        return Err(of_error_in_stream(&frame));
    }
    on_frame(&frame);
    let Line { message, done, done_reason, prompt_eval_count, eval_count } =
        Line::deserialize(frame).map_err(unreadable)?;
    calls.extend(message.tool_calls.into_iter().map(|Call { id, function: Function { name, arguments } }| {
        ContentPart::ToolCall(ToolCall {
            call_id: id,
            fn_name: name,
            fn_arguments: arguments,
            thought_signatures: None,
        })
    }));
    let mut events = Vec::new();
    if !message.thinking.is_empty() {
        events.push(ChatStreamEvent::ReasoningChunk(StreamChunk { content: message.thinking }));
    }
    if !message.content.is_empty() {
        events.push(ChatStreamEvent::Chunk(StreamChunk { content: message.content }));
    }
    if done {
        let usage = Usage { prompt_tokens: prompt_eval_count, completion_tokens: eval_count, ..Usage::default() };
        events.push(ChatStreamEvent::End(StreamEnd {
            captured_usage: Some(usage),
            captured_stop_reason: done_reason.map(Into::into),
            captured_content: Some(MessageContent::from_parts(std::mem::take(calls))),
            ..StreamEnd::default()
        }));
    }
    Ok(events)
}
