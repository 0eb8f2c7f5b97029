//! One span for each action, as OTLP over HTTP in its JSON form, with the attributes of the GenAI conventions.

use aforge_core::{Digest, Ending, Receipt, split_port, start_of};
use aforge_engine::Engine;
use aforge_vault::{Vault, VaultError};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{Endpoint, Finished, Sink, Unsent, UnsentKind};
use crate::FleetError;

const MAX_TEXT_LEN: usize = 1000;
const INTERNAL_SPAN: u8 = 1;
const CLIENT_SPAN: u8 = 3;
const ERROR_STATUS: u8 = 2;

pub(super) struct Traces(&'static str, Endpoint);

impl Traces {
    pub(super) fn named(engine: &Engine) -> Result<Vec<Self>, FleetError> {
        let mut all = Vec::new();
        if let Some(url) = engine.variable("AFORGE_OTLP_URL", &["OTEL_EXPORTER_OTLP_ENDPOINT"]) {
            let listed = engine.variable("AFORGE_OTLP_HEADERS", &["OTEL_EXPORTER_OTLP_HEADERS"]).unwrap_or_default();
            let header = |pair: &str| {
                let (name, value) = pair.split_once('=')?;
                Some((name.trim().to_owned(), percent_decode_str(value.trim()).decode_utf8_lossy().into_owned()))
            };
            let headers = listed.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect::<Option<_>>();
            let headers = headers.ok_or(FleetError::Invalid("AFORGE_OTLP_HEADERS is NAME=VALUE,NAME=VALUE".into()))?;
            let file = engine.variable("AFORGE_OTLP_CERTIFICATE", &["OTEL_EXPORTER_OTLP_CERTIFICATE"]);
            let authorities = file.map(|file| aforge_engine::read_text(file.as_ref())).transpose()?;
            all.push(Self(
                "otlp",
                Endpoint::new("AFORGE_OTLP_URL", (&url, "/v1/traces"), headers, authorities.as_deref())?,
            ));
        }
        if let Some(url) = engine.variable("AFORGE_LANGFUSE_URL", &["LANGFUSE_BASE_URL"]) {
            let key = |half| {
                let name = format!("LANGFUSE_{half}_KEY");
                let missing = FleetError::Invalid(format!("AFORGE_LANGFUSE_URL is set, so set AFORGE_{name} too"));
                engine.variable(&format!("AFORGE_{name}"), &[&name]).ok_or(missing)
            };
            let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", key("PUBLIC")?, key("SECRET")?)));
            let headers = vec![("authorization".into(), login), ("x-langfuse-ingestion-version".into(), "4".into())];
            all.push(Self(
                "langfuse",
                Endpoint::new("AFORGE_LANGFUSE_URL", (&url, "/api/public/otel/v1/traces"), headers, None)?,
            ));
        }
        Ok(all)
    }
}

impl Sink for Traces {
    fn name(&self) -> &'static str {
        self.0
    }

    fn address(&self) -> &str {
        &self.1.url
    }

    fn items(&self, vault: &Vault, receipt: &Receipt) -> Result<Vec<Value>, VaultError> {
        Ok(Finished::with(vault, receipt)?.iter().map(span).collect())
    }

    fn send(&self, spans: &[Value]) -> Result<(), Unsent> {
        let resource = attributes(json!({"service.name": "aforge", "service.version": env!("CARGO_PKG_VERSION")}));
        let scopes = json!([{"scope": {"name": "aforge"}, "spans": spans}]);
        let answer =
            self.1.post(&json!({"resourceSpans": [{"resource": {"attributes": resource}, "scopeSpans": scopes}]}))?;
        // Protobuf's JSON may give a 64-bit number as text.
        let rejected = answer.pointer("/partialSuccess/rejectedSpans");
        match rejected.and_then(|count| count.as_i64().or_else(|| count.as_str()?.parse().ok())) {
            Some(count @ 1..) => {
                let why = answer.pointer("/partialSuccess/errorMessage").and_then(Value::as_str).unwrap_or_default();
                Err(Unsent { cause: format!("it rejected some spans: {why:.400}"), kind: UnsentKind::Partly(count) })
            }
            _ => Ok(()),
        }
    }
}

fn span(call: &Finished) -> Value {
    let (request, outcome, host) = (&call.request, call.outcome.as_ref(), call.model_host().map(split_port));
    let (operation, object, kind) = match (host, &request.actor.model) {
        (Some(_), Some(model)) => ("chat", model.as_str(), CLIENT_SPAN),
        _ => ("execute_tool", call.tool(), INTERNAL_SPAN),
    };
    let error = match outcome.map(|outcome| &outcome.ending) {
        Some(Ending::Exited(0) | Ending::Delegated) => None,
        Some(ending) => Some(ending.name()),
        None => (request.ruling.decision != aforge_core::Decision::Allow).then(|| request.ruling.decision.word()),
    };
    let tokens = outcome.and_then(|outcome| outcome.tokens);
    let known = attributes(json!({
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": request.actor.name,
        "gen_ai.conversation.id": request.session,
        "gen_ai.request.model": host.map(|_| object),
        "gen_ai.usage.input_tokens": tokens.map(|tokens| tokens.input),
        "gen_ai.usage.output_tokens": tokens.map(|tokens| tokens.output),
        "gen_ai.tool.name": host.is_none().then_some(object),
        "gen_ai.tool.call.id": host.is_none().then_some(&call.id),
        "server.address": host.map(|(name, _)| name),
        "session.id": request.session,
        "error.type": error,
        "process.exit.code": outcome.filter(|_| object == "shell").map(|outcome| outcome.exit),
        "aforge.receipt": call.id,
        "aforge.command": start_of(&request.command, MAX_TEXT_LEN),
        "aforge.verdict": request.ruling.verdict,
        "aforge.reason": start_of(&request.ruling.reason, MAX_TEXT_LEN),
        "aforge.machine": request.machine,
    }));
    let id = Digest::of_bytes(call.id.as_bytes());
    json!({
        "traceId": id.as_str().get(..32),
        "spanId": id.as_str().get(32..48),
        "name": format!("{operation} {object}"),
        "kind": kind,
        "startTimeUnixNano": call.began.as_nanosecond().to_string(),
        "endTimeUnixNano": call.ended.as_nanosecond().to_string(),
        "attributes": known,
        "status": {"code": error.map_or(0, |_| ERROR_STATUS)},
    })
}

/// What is null is left out. OTLP writes a 64-bit number as a string.
fn attributes(fields: Value) -> Vec<Value> {
    let attribute = |(key, value): (&String, &Value)| match value {
        Value::String(text) => Some(json!({"key": key, "value": {"stringValue": text}})),
        Value::Number(number) => Some(json!({"key": key, "value": {"intValue": number.to_string()}})),
        _ => None,
    };
    fields.as_object().into_iter().flatten().filter_map(attribute).collect()
}
