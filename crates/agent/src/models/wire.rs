//! Requests in the client library's terms, and its errors and replies in ours.

use std::collections::HashSet;
use std::error::Error;
use std::time::Duration;

use aforge_core::start_of;
use genai::chat::{ChatMessage, ChatRequest, ChatRole, ContentPart, StreamEnd, Tool, ToolResponse};
use jiff::Timestamp;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::ModelError;
use crate::message::Thought;
use crate::{Message, ToolCall, ToolSpec};

pub(super) fn request(model: &str, system: &str, messages: &[Message], tools: &[&ToolSpec]) -> ChatRequest {
    let mut sent: Vec<ChatMessage> = Vec::new();
    // Several providers refuse two user messages in a row, or any other at the start.
    let is_users = |message: &Message| matches!(message, Message::User { .. } | Message::Note { .. });
    for run in messages.chunk_by(|one, next| is_users(one) && is_users(next)) {
        sent.push(match run {
            [Message::Result { call, text }] => ToolResponse::new(call, &**text).into(),
            [Message::Assistant { model: author, text, thoughts, calls }] => {
                let thoughts = thoughts.iter().filter(|_| author == model).map(|thought| match thought {
                    Thought::Text(text) => ContentPart::ReasoningContent(text.clone()),
                    Thought::Signature(signature) => ContentPart::ThoughtSignature(signature.clone()),
                });
                let text = if text.is_empty() { calls.is_empty().then_some("(nothing)") } else { Some(text.as_str()) };
                let parts = thoughts.chain(text.map(ContentPart::from_text)).chain(calls.iter().map(call_part));
                ChatMessage::assistant(parts.collect::<Vec<_>>())
            }
            users => ChatMessage::user(users.iter().map(Message::text).collect::<Vec<_>>().join("\n\n")),
        });
    }
    if sent.first().is_some_and(|first| first.role != ChatRole::User) {
        sent.insert(0, ChatMessage::user("Go on."));
    }
    let described = |tool: &&ToolSpec| {
        Tool::new(tool.name.as_str()).with_description(&tool.description).with_schema(tool.schema.clone())
    };
    let tools = (!tools.is_empty()).then(|| tools.iter().map(described).collect());
    ChatRequest { tools, ..ChatRequest::new(sent).with_system(system) }
}

fn call_part(call: &ToolCall) -> ContentPart {
    let fn_arguments = if call.arguments.is_object() { call.arguments.clone() } else { json!({}) };
    let (call_id, fn_name) = (call.id.clone(), call.name.clone());
    ContentPart::ToolCall(genai::chat::ToolCall { call_id, fn_name, fn_arguments, thought_signatures: None })
}

pub(super) fn message(model: &str, text: String, end: StreamEnd) -> Message {
    let (mut thoughts, mut calls) = (Vec::new(), Vec::<ToolCall>::new());
    for part in end.captured_content.map(|content| content.into_parts()).unwrap_or_default() {
        match part {
            ContentPart::ReasoningContent(text) => thoughts.push(Thought::Text(text)),
            ContentPart::ThoughtSignature(signature) => thoughts.push(Thought::Signature(signature)),
            ContentPart::ToolCall(call) => {
                let is_empty = call.fn_arguments.is_null() || call.fn_arguments == "";
                let arguments = if is_empty { json!({}) } else { call.fn_arguments };
                calls.push(ToolCall { id: call.call_id, name: call.fn_name, arguments });
            }
            _ => {}
        }
    }
    // Where a stream skips an index, the library fills the gap with a copy of the next call.
    calls.dedup_by(|next, filler| {
        let is_copy = next.id == filler.id && (next.arguments == filler.arguments || filler.arguments == json!({}));
        is_copy.then(|| std::mem::swap(next, filler)).is_some()
    });
    let mut ids = HashSet::new();
    for (place, call) in
        calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty() || !ids.insert(call.id.clone()))
    {
        call.id = format!("call_{place}_{}", call.id);
    }
    if !thoughts.iter().any(|thought| matches!(thought, Thought::Text(_))) {
        thoughts.extend(end.captured_reasoning_content.map(Thought::Text));
    }
    thoughts.retain(|_| !calls.is_empty());
    Message::Assistant { model: model.to_owned(), text, thoughts, calls }
}

/// The name that a frame of the stream gives its model.
pub(super) fn model_named_in(frame: &Value) -> Option<String> {
    let named = frame.get("model").or(frame.pointer("/message/model"))?.as_str()?;
    (!named.is_empty()).then(|| named.to_owned())
}

pub(super) fn model_error(error: &genai::Error) -> ModelError {
    let passing = |cause: String| ModelError::Transient { cause, after: None };
    match error {
        genai::Error::WebStream { error, .. } => match error.downcast_ref::<genai::Error>() {
            Some(inner) => model_error(inner),
            None => {
                let causes =
                    || std::iter::successors(Some(&**error as &(dyn Error + 'static)), |error| (*error).source());
                let cause = causes().last().map(ToString::to_string).unwrap_or_default();
                match causes().filter_map(|cause| cause.downcast_ref()).any(reqwest::Error::is_connect) {
                    true => ModelError::Down(format!("it cannot be reached ({cause})")),
                    false => passing(format!("its stream broke ({cause})")),
                }
            }
        },
        genai::Error::HttpError { status, body, headers, .. } => {
            let cause =
                format!("it answered {status}: {}", problem(&serde_json::from_str(body).unwrap_or(json!(body))));
            match status.as_u16() {
                408 | 429 | 500.. => ModelError::Transient { cause, after: retry_after(headers) },
                _ => ModelError::Unusable(cause),
            }
        }
        genai::Error::ChatResponse { body, .. } => passing(format!("it sent an error: {}", problem(body))),
        genai::Error::StreamParse { serde_error, .. } => passing(format!("its stream cannot be read ({serde_error})")),
        other => ModelError::Unusable(start_of(&other.to_string(), 300)),
    }
}

fn problem(body: &Value) -> String {
    let text = ["/error/message", "/message", "/error", ""].iter().find_map(|at| body.pointer(at)?.as_str());
    start_of(text.map_or_else(|| body.to_string(), str::to_owned).trim(), 300)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let given = headers.get("retry-after")?.to_str().ok()?.trim();
    let until = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(given).ok();
    let seconds = given.parse().ok().or_else(|| Some(until()?.duration_since(Timestamp::now()).as_secs_f64()))?;
    Duration::try_from_secs_f64(f64::clamp(seconds, 0.0, 86_400.0)).ok()
}
