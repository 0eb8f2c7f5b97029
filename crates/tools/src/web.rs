//! The modes of `arif_observe` that reach the web. Each request is a `curl` in the sandbox, judged like any other.

use std::time::Duration;

use aforge_agent::Fetched;
use aforge_core::{Operation, start_of};
use aforge_judge::Content;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{Call, ToolAnswer, ToolError, ToolReply, shell};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LISTED: u32 = 20;

pub(crate) fn searxng(call: &Call) -> Option<String> {
    let given = std::env::var("AFORGE_SEARXNG_URL").ok().or(call.context.chat().searxng_url.clone())?;
    Some(given.trim().trim_end_matches('/').trim_end_matches("/search").to_owned()).filter(|url| !url.is_empty())
}

fn text_at<'a>(answer: &'a Value, field: &str) -> &'a str {
    answer.get(field).and_then(Value::as_str).unwrap_or_default()
}

pub(crate) fn fetch(call: &mut Call, url: Option<String>) -> Result<ToolReply, ToolError> {
    call.caller.needs(!call.caller.is_anonymous(), "a fetch runs a program, which takes a key")?;
    let url = url.filter(|url| url.starts_with("https://") || url.starts_with("http://"));
    let url = url.ok_or(ToolError::Invalid("`url` must begin with https:// or http://".to_owned()))?;
    call.timeout = Some(TIMEOUT);
    let argv = vec!["curl".to_owned(), "-fsSLg".to_owned(), url.clone()];
    let mut answer = match shell::run(call, call.request(Operation::Program { argv }))? {
        ToolReply::Answered(answer) => answer,
        refused => return Ok(refused),
    };
    if let Some(run) = &answer.run
        && let Some(command) = &answer.command
        && command.exit_code == 0
    {
        let body = &command.stdout;
        let fetched = Fetched {
            url: aforge_core::mask_secrets(&url),
            sha256: Fetched::hash_of(body),
            time: jiff::Timestamp::now(),
            run_id: run.id.clone(),
            is_whole: !command.is_truncated && !body.contains(char::REPLACEMENT_CHARACTER),
        };
        let (memory, owner) = call.memory()?;
        memory.records.keep_evidence(owner.owner(), &fetched, body)?;
        answer.fields.insert("evidence".to_owned(), json!(fetched));
    }
    Ok(ToolReply::Answered(answer))
}

pub(crate) fn search(call: &mut Call, query: &str, limit: usize) -> Result<ToolReply, ToolError> {
    let how = "no search engine is named; set AFORGE_SEARXNG_URL, or `searxng_url` under [chat], to a SearXNG endpoint";
    let engine = searxng(call).ok_or(ToolError::Unavailable(how.to_owned()))?;
    let query = aforge_core::mask_certain_secrets(query, false);
    let mut answer = match fetch(
        call,
        Some(format!("{engine}/search?format=json&q={}", utf8_percent_encode(&query, NON_ALPHANUMERIC))),
    )? {
        ToolReply::Answered(answer) => answer,
        refused => return Ok(refused),
    };
    let (stdout, stderr) = answer.command.take().map(|command| (command.stdout, command.stderr)).unwrap_or_default();
    let page: Value = serde_json::from_str(&stdout).unwrap_or_default();
    let results = page.get("results").and_then(Value::as_array).ok_or_else(|| {
        let cause = start_of(stderr.trim(), 200);
        let next = if cause.contains("429") {
            "its limiter allows few such requests, so add this machine to its pass_ip"
        } else {
            "check its address, and that `json` is among its search.formats"
        };
        ToolError::Unavailable(format!("SearXNG gave no results as JSON; {next}. {cause}"))
    })?;
    let listed = |field: &str| page.get(field).and_then(Value::as_array).into_iter().flatten();
    let failed: Vec<String> = listed("unresponsive_engines").map(|engine| start_of(&engine.to_string(), 100)).collect();
    let answers =
        listed("answers").map(|found| ["", text_at(found, "url"), found.as_str().unwrap_or(text_at(found, "answer"))]);
    let boxes = listed("infoboxes").map(|found| ["infobox", "id", "content"].map(|field| text_at(found, field)));
    let pages = results.iter().map(|found| ["title", "url", "content"].map(|field| text_at(found, field)));
    let results: Vec<[&str; 3]> = answers.chain(boxes).chain(pages).take(limit).collect();
    if results.is_empty() && !failed.is_empty() {
        return Err(ToolError::Unavailable(format!("SearXNG's engines did not answer: {}", failed.join(", "))));
    }
    call.tools.engine.note_reading(&call.caller.principal(), "a web search", &[Content::Untrusted])?;
    let shown: Vec<Value> =
        results.iter().map(|[title, url, content]| json!({"title": title, "url": url, "snippet": content})).collect();
    let found = json!({"results": shown, "unresponsive_engines": failed, "evidence": answer.fields.get("evidence")});
    let injection_signs = call.scan("a web search", &results.concat().join("\n"))?;
    Ok(ToolAnswer { run: answer.run, injection_signs, ..ToolAnswer::unjudged(found) }.into())
}

/// Lists what has been fetched, or gives one page back.
pub(crate) fn archive(call: &Call, wanted: Option<String>) -> Result<ToolReply, ToolError> {
    let (memory, owner) = call.memory()?;
    let Some(wanted) = wanted else {
        let all = memory.records.evidence(owner.owner(), None, MAX_LISTED)?;
        return Ok(ToolAnswer::unjudged(
            json!({"evidence": all.into_iter().map(|(fetched, _)| fetched).collect::<Vec<_>>()}),
        )
        .into());
    };
    let (fetched, body) = kept(call, &wanted)?;
    call.tools.engine.note_reading(&call.caller.principal(), &fetched.url, &[Content::Untrusted])?;
    let injection_signs = call.scan(&fetched.url, &body)?;
    Ok(ToolAnswer { injection_signs, ..ToolAnswer::unjudged(json!({"evidence": fetched, "content": body})) }.into())
}

/// Checks a kept page against its hash and against the ledger, and says whether it holds the quote.
pub(crate) fn verify(call: &Call, wanted: Option<String>, quote: Option<String>) -> Result<ToolReply, ToolError> {
    let (fetched, body) = kept(call, &wanted.ok_or(ToolError::missing("sha256"))?)?;
    let receipts = call.tools.engine.vault()?.receipts_about(&fetched.run_id, MAX_LISTED)?;
    let recorded = receipts.iter().find_map(|receipt| receipt.event.outcome()?.1.stdout.as_ref());
    let is_recorded = recorded.map(|output| output.digest == aforge_core::Digest::of_bytes(body.as_bytes()));
    let spaced = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let checks = json!({
        "intact": Fetched::hash_of(&body) == fetched.sha256,
        "matches_ledger": is_recorded.filter(|_| fetched.is_whole),
        "has_quote": quote.map(|quote| spaced(&body).contains(&spaced(&quote))),
        "evidence": fetched,
    });
    Ok(ToolAnswer::unjudged(checks).into())
}

fn kept(call: &Call, wanted: &str) -> Result<(Fetched, String), ToolError> {
    let (memory, owner) = call.memory()?;
    let found = memory.records.evidence(owner.owner(), Some(wanted.trim().trim_start_matches("sha256:")), 1)?.pop();
    found.ok_or(ToolError::NotFound("you have no evidence with that hash or address; fetch it first".to_owned()))
}
