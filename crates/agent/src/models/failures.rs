//! Tells from a provider's error whether to try again, wait, shrink the request or give up.

use std::error::Error;

use aforge_core::start_of;
use aforge_engine::retry_after;
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::ModelError;

/// How providers and local servers say that a request is too long.
const OVERFLOW_PHRASES: [&str; 15] = [
    "maximum model length",
    "maximum prompt length",
    "reduce the length of the messages",
    "model token limit",
    "`max_new_tokens` must be",
    "context_length_exceeded",
    "context length",
    "context size",
    "context window",
    "context limit",
    "exceed_context_size",
    "prompt is too long",
    "input is too long",
    "input token count",
    "request_too_large",
];

pub(super) fn of_library(error: &genai::Error) -> ModelError {
    match error {
        genai::Error::WebStream { error, .. } => match error.downcast_ref::<genai::Error>() {
            Some(inner) => of_library(inner),
            None => of_transport(&**error),
        },
        genai::Error::HttpError { status, body, headers, .. } => of_answer(*status, headers, body),
        genai::Error::ChatResponse { body, .. } => of_error_in_stream(body),
        genai::Error::StreamParse { serde_error, .. } => {
            ModelError::passing(format!("its stream cannot be read ({serde_error})"))
        }
        other => ModelError::Unusable(start_of(&other.to_string(), 300)),
    }
}

pub(super) fn of_transport(error: &(dyn Error + 'static)) -> ModelError {
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    let cause = causes().last().map(ToString::to_string).unwrap_or_default();
    if causes().filter_map(|cause| cause.downcast_ref()).any(reqwest::Error::is_connect) {
        ModelError::Down(format!("it cannot be reached ({cause})"))
    } else {
        ModelError::passing(format!("its stream broke ({cause})"))
    }
}

pub(super) fn of_answer(status: StatusCode, headers: &HeaderMap, body: &str) -> ModelError {
    let cause = format!("it answered {status}: {}", problem(&serde_json::from_str(body).unwrap_or(json!(body))));
    match (status.as_u16(), retry_after(headers)) {
        (413, _) => ModelError::Overflow(cause),
        (400 | 422 | 500, _) if is_overflow(body) => ModelError::Overflow(cause),
        (429, _) if body.contains("insufficient_quota") => ModelError::Unusable(cause),
        (429 | 503 | 529, None) => ModelError::Busy(cause),
        (408 | 429 | 500.., after) => ModelError::Transient { cause, after },
        _ => ModelError::Unusable(cause),
    }
}

pub(super) fn of_error_in_stream(body: &Value) -> ModelError {
    let (cause, text) = (format!("it sent an error: {}", problem(body)), body.to_string());
    if is_overflow(&text) {
        ModelError::Overflow(cause)
    } else if text.contains("overloaded_error") {
        ModelError::Busy(cause)
    } else {
        ModelError::passing(cause)
    }
}

fn is_overflow(body: &str) -> bool {
    let body = body.to_lowercase();
    OVERFLOW_PHRASES.iter().any(|phrase| body.contains(phrase))
}

fn problem(body: &Value) -> String {
    let text = ["/error/message", "/message", "/error", ""].iter().find_map(|at| body.pointer(at)?.as_str());
    start_of(text.map_or_else(|| body.to_string(), str::to_owned).trim(), 300)
}
