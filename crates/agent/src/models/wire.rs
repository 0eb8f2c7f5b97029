//! Requests in a provider's terms, and its replies in ours.

use std::collections::HashSet;

use genai::adapter::AdapterKind;
use genai::chat::{CacheControl, ChatMessage, ChatRequest, ContentPart, StreamEnd, Tool, ToolResponse};
use serde_json::{Map, Value, json};

use super::endpoint::Endpoint;
use crate::message::Thought;
use crate::{Message, ToolCall, ToolSpec};

/// A message as every provider takes it.
pub(super) enum Turn<'a> {
    User(String),
    Assistant { text: &'a str, thoughts: &'a [Thought], calls: &'a [ToolCall] },
    Result { call: &'a str, text: &'a str },
}

/// Several providers refuse two user messages in a row, or any other at the start. A model gets only its own thoughts.
pub(super) fn turns<'a>(model: &str, messages: &'a [Message]) -> Vec<Turn<'a>> {
    let runs = messages.chunk_by(|one, next| one.is_said_to_model() && next.is_said_to_model());
    let turns = runs.map(|run| match run {
        [Message::Result { call, text }] => Turn::Result { call, text },
        [Message::Assistant { model: author, text, thoughts, calls }] => Turn::Assistant {
            text: if text.is_empty() && calls.is_empty() { "(nothing)" } else { text },
            thoughts: if author == model { thoughts } else { &[] },
            calls,
        },
        users => Turn::User(users.iter().map(Message::text).collect::<Vec<_>>().join("\n\n")),
    });
    let lacks_start = messages.first().is_some_and(|first| !first.is_said_to_model());
    lacks_start.then(|| Turn::User("Go on.".to_owned())).into_iter().chain(turns).collect()
}

pub(super) fn request(endpoint: &Endpoint, system: &str, turns: &[Turn<'_>], tools: &[&ToolSpec]) -> ChatRequest {
    let mut messages = vec![ChatMessage::system(system)];
    messages.extend(turns.iter().map(|turn| match turn {
        Turn::User(text) => ChatMessage::user(text),
        Turn::Result { call, text } => ToolResponse::new(*call, *text).into(),
        Turn::Assistant { text, thoughts, calls } => {
            let mut parts: Vec<ContentPart> = thoughts.iter().filter_map(thought_part).collect();
            parts.extend((!text.is_empty()).then(|| ContentPart::from_text(*text)));
            parts.extend(calls.iter().map(|call| call_part(call, thoughts)));
            ChatMessage::assistant(parts)
        }
    }));
    if endpoint.wants_cache_marks && endpoint.adapter != AdapterKind::OpenAI {
        // The first mark covers the tools and the system prompt, and the last the whole conversation.
        let last = messages.len() - 1;
        for (_, message) in messages.iter_mut().enumerate().filter(|(place, _)| [0, last].contains(place)) {
            message.options = Some(CacheControl::Ephemeral.into());
        }
    }
    let described = |tool: &&ToolSpec| {
        Tool::new(tool.name.as_str()).with_description(&tool.description).with_schema(tool.schema.clone())
    };
    let tools = (!tools.is_empty()).then(|| tools.iter().map(described).collect());
    ChatRequest { tools, ..ChatRequest::new(messages) }
}

/// Returns the fields of a request in OpenAI's protocol that the client library cannot make.
pub(super) fn extra_fields(endpoint: &Endpoint, system: &str, turns: &[Turn<'_>]) -> Option<Value> {
    let is_signed = |turn: &Turn<'_>| matches!(turn, Turn::Assistant { thoughts, calls, .. } if calls.iter().any(|call| signature_of(call, thoughts).is_some()));
    match endpoint.adapter {
        AdapterKind::OpenAI if turns.iter().any(is_signed) => {
            Some(json!({"messages": plain_messages(AdapterKind::OpenAI, system, turns)}))
        }
        AdapterKind::OpenAI if endpoint.wants_cache_marks => Some(json!({"cache_control": {"type": "ephemeral"}})),
        _ => None,
    }
}

/// Returns the messages in OpenAI's form, or in Ollama's, whose calls have their arguments as an object.
pub(super) fn plain_messages(protocol: AdapterKind, system: &str, turns: &[Turn<'_>]) -> Vec<Value> {
    let (mut messages, mut last_calls) = (vec![json!({"role": "system", "content": system})], &[][..]);
    for turn in turns {
        let mut message = Map::new();
        let mut set = |name: &str, value: Value| message.insert(name.to_owned(), value);
        let (role, content) = match turn {
            Turn::User(text) => ("user", text.as_str()),
            Turn::Result { call, text } => {
                set("tool_call_id", json!(call));
                if protocol == AdapterKind::Ollama {
                    set(
                        "tool_name",
                        json!(last_calls.iter().find(|made: &&ToolCall| made.id == *call).map(|made| &made.name)),
                    );
                }
                ("tool", *text)
            }
            Turn::Assistant { text, thoughts, calls } => {
                last_calls = calls;
                if !calls.is_empty() {
                    set("tool_calls", calls.iter().map(|call| plain_call(protocol, call, thoughts)).collect());
                }
                ("assistant", *text)
            }
        };
        set("role", json!(role));
        set("content", json!(content));
        messages.push(message.into());
    }
    messages
}

fn plain_call(protocol: AdapterKind, call: &ToolCall, thoughts: &[Thought]) -> Value {
    let arguments = arguments_of(call);
    let arguments = if protocol == AdapterKind::Ollama { arguments } else { arguments.to_string().into() };
    let function = json!({"name": call.name, "arguments": arguments});
    match signature_of(call, thoughts) {
        Some(signature) => {
            let extra = json!({"google": {"thought_signature": signature}});
            json!({"id": call.id, "type": "function", "function": function, "extra_content": extra})
        }
        None => json!({"id": call.id, "type": "function", "function": function}),
    }
}

fn arguments_of(call: &ToolCall) -> Value {
    if call.arguments.is_object() { call.arguments.clone() } else { json!({}) }
}

fn signature_of<'a>(call: &ToolCall, thoughts: &'a [Thought]) -> Option<&'a String> {
    thoughts.iter().find_map(|thought| match thought {
        Thought::OfCall { call: id, signature } if *id == call.id => Some(signature),
        _ => None,
    })
}

fn thought_part(thought: &Thought) -> Option<ContentPart> {
    match thought {
        Thought::Text(text) => Some(ContentPart::ReasoningContent(text.clone())),
        Thought::Signature(signature) => Some(ContentPart::ThoughtSignature(signature.clone())),
        Thought::Block(block) => Some(ContentPart::from_custom(block.clone(), None)),
        Thought::OfCall { .. } => None,
    }
}

fn call_part(call: &ToolCall, thoughts: &[Thought]) -> ContentPart {
    ContentPart::ToolCall(genai::chat::ToolCall {
        call_id: call.id.clone(),
        fn_name: call.name.clone(),
        fn_arguments: arguments_of(call),
        thought_signatures: signature_of(call, thoughts).map(|signature| vec![signature.clone()]),
    })
}

/// `thoughts` are those that the stream's raw frames had.
pub(super) fn message(
    model: &str,
    protocol: AdapterKind,
    text: String,
    end: StreamEnd,
    mut thoughts: Vec<Thought>,
) -> Message {
    let mut calls = Vec::<ToolCall>::new();
    for part in end.captured_content.map(|content| content.into_parts()).unwrap_or_default() {
        match part {
            ContentPart::ReasoningContent(text) => thoughts.push(Thought::Text(text)),
            ContentPart::ThoughtSignature(signature) => thoughts.push(Thought::Signature(signature)),
            ContentPart::Custom(block) => thoughts.push(Thought::Block(block.data)),
            ContentPart::ToolCall(call) => {
                let signatures =
                    call.thought_signatures.filter(|_| protocol == AdapterKind::Gemini).unwrap_or_default();
                thoughts.extend(
                    signatures.into_iter().map(|signature| Thought::OfCall { call: call.call_id.clone(), signature }),
                );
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
    // Some providers want each id to differ from all the others in the conversation.
    let mut ids = HashSet::new();
    for (place, call) in
        calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty() || !ids.insert(call.id.clone()))
    {
        call.id = crate::new_id("call_").unwrap_or_else(|_| format!("call_{place}"));
    }
    if !thoughts.iter().any(|thought| matches!(thought, Thought::Text(_))) {
        thoughts.extend(end.captured_reasoning_content.map(Thought::Text));
    }
    thoughts.retain(|_| !calls.is_empty());
    Message::Assistant { model: model.to_owned(), text, thoughts, calls }
}
